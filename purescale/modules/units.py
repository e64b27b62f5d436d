"""The boundaries of units: each is gathered before its module runs, and before its backward pass.

torch's own operations gather a weight as they read it. A kernel that bypasses the dispatcher would not.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.autograd.graph import Node

from purescale.modules.cloner import Clone, wrap_forward
from purescale.modules.lazy import GatheredUnit, UnitWeight
from purescale.modules.private import is_users_function, node_number
from purescale.modules.snapshot import Snapshot
from purescale.modules.weights import value_of
from purescale.spmd.tensor import local_of
from purescale.trees.private import never_compile, nodes_made
from purescale.trees.split_value import SplitValue
from purescale.trees.templates import Opaque, Survey

Units: TypeAlias = tuple[GatheredUnit, ...]
# As many as are held anyway: the unit in use, and the next.
_LONE_WEIGHTS = 2
_KEPT_PATHS = 1024


class UnitBoundaries(Opaque):
    """A transform. It does nothing unless the weights are streamed."""

    def __init__(self) -> None:
        self._plain_paths = deque[int](maxlen=_KEPT_PATHS)
        """The sizes of the graphs that are known to have only torch's own operations."""

    def __call__(self, clone: Clone) -> None:
        members: dict[GatheredUnit, tuple[str, str]] = {}
        for name in clone.snapshot.parameters:
            if isinstance(weight := clone.tensors[name], SplitValue):
                weight = local_of(value_of(weight))
            if isinstance(weight, UnitWeight):
                unit, path = weight.place()
                if unit is not None and unit not in members:
                    members[unit] = name, path
        if not members:
            return
        units = _units_by_module(clone.snapshot, members)
        log = _Log(tuple(units.pop(0, ())))
        for number, own in units.items():
            wrap_forward(clone.modules[number], partial(_run_unit, log, tuple(own)))
        clone.around.append(partial(self._run, log))

    def _run(self, log: "_Log", work: Callable[[], Any]) -> Any:
        with _running(log.outermost):
            output = work()
        log.is_open, size = False, nodes_made() - log.starts[0]
        if size and size not in self._plain_paths and not _hook_functions(log, output):
            self._plain_paths.append(size)
        return output


def _units_by_module(
    snapshot: Snapshot, members: dict[GatheredUnit, tuple[str, str]]
) -> dict[int, list[GatheredUnit]]:
    """A unit's path is one in the sharded tree, of which the module's weights may be a part."""
    units, lone = defaultdict[int, list[GatheredUnit]](list), defaultdict[int, list[GatheredUnit]](list)
    for unit, (name, path) in members.items():
        depth = path.count(".") - unit.path.count(".") if unit.path else len(name)
        owner = snapshot.numbers[".".join(name.split(".")[: -max(depth, 1)])]
        for number in called_in_place_of(snapshot, owner):
            (units if depth else lone)[number].append(unit)
    for number, own in lone.items():
        if len(own) <= _LONE_WEIGHTS:
            units[number] += own
    return units


def called_in_place_of(snapshot: Snapshot, number: int) -> Iterator[int]:
    submodule = snapshot.submodules[number]
    if number and not submodule.is_called:
        for child in submodule.children.values():
            yield from () if child is None else called_in_place_of(snapshot, child)
    else:
        yield number


class _Log(Opaque):
    """Which units were running when autograd made each of its nodes."""

    def __init__(self, outermost: Units) -> None:
        self.outermost, self.is_open = outermost, True
        self.starts, self.units = [nodes_made()], [outermost]

    def __deepcopy__(self, _: Any) -> "_Log":
        return self

    def note(self, units: Units) -> None:
        if self.is_open:
            self.starts.append(nodes_made())
            self.units.append(units)

    def units_of(self, node: Node) -> Units:
        return self.units[bisect_right(self.starts, node_number(node)) - 1]


def _run_unit(log: _Log, units: Units, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # The compiled module around it has gathered its units.
        return forward(*args, **kwargs)
    outer = log.units[-1]
    with _running(units):
        log.note((*log.outermost, *units))
        try:
            return forward(*args, **kwargs)
        finally:
            log.note(outer)


never_compile(_run_unit)


def _hook_functions(log: _Log, output: Any) -> bool:
    """Gather before each custom Function's backward, and before its unit's, which may recompute it."""
    made = range(log.starts[0], nodes_made())
    pending: list[tuple[Node | None, object]] = [(value_of(x).grad_fn, None) for x in Survey(output).holes]
    units_of: dict[Node, Units] = {}
    entrances, functions = set(), set()
    while pending:
        node, consumer = pending.pop()
        if node is None or node_number(node) not in made:
            continue
        if node not in units_of:
            units_of[node] = log.units_of(node)
            pending += [(child, units_of[node]) for child, _ in node.next_functions]
            if is_users_function(node):
                functions.add(node)
        if units_of[node] != consumer:
            entrances.add(node)
    custom = {units_of[node] for node in functions}
    for node in functions | entrances:
        if units_of[node] in custom:
            node.register_prehook(partial(_gather, units_of[node]))
    return bool(functions)


def _gather(units: Units, _: object) -> None:
    with _running(units):
        pass


def _running(units: Units) -> AbstractContextManager[object]:
    if len(units) == 1:
        return units[0]
    with ExitStack() as stack:
        for unit in units:
            stack.enter_context(unit)
        return stack.pop_all()
