"""Lowering a graph of whole values to what the rules emit, which is compiled between the collectives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from purescale.spmd.tensor import SplitTensor, local_of, with_local, wrap
from purescale.trees.generators import ambient_generators, forked
from purescale.trees.mutation import may_write
from purescale.trees.outline import tensors_in
from purescale.trees.private import are_tensors_plain, write_count

_COMPILED: dict[tuple[str, str], Callable[..., Any]] = {}
"""By code and options, so that equal blocks and equal ranks share them."""


class NotLowered(Exception):
    """The graph cannot run on parts. None of it has run."""


class _Slot:
    """The place of one tensor of the program."""


class _Step(NamedTuple):
    func: Any
    arguments: Any
    results: list[_Slot]
    modes: tuple[bool, bool, torch.dtype]
    """Whether gradients and autocast are on, and autocast's type."""


class Lowered:
    """A graph's local program, for inputs of one form. To make it, the ranks run the graph once together."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> None:
        device = next(x.device for x in inputs if isinstance(x, SplitTensor))
        parts = [x.detach().clone().requires_grad_(x.requires_grad).clone() for x in map(local_of, inputs)]
        copies = list(map(with_local, inputs, parts))
        recorder, self._kind = _Tape(device.type), device.type
        self._inputs, writes = list(map(recorder.new_slot, parts)), list(map(write_count, parts))
        self._recomputes = any(node.target is _inlined for node in graph.graph.nodes)
        with forked(ambient_generators(device)), saved_tensors_hooks(_nothing, _nothing), recorder:
            outputs = graph(*copies)
        if any(local_of(x) is not part for x, part in zip(copies, parts, strict=True)):
            raise NotLowered("it writes in place to an input that is split")
        if self._recomputes and list(map(write_count, parts)) != writes:
            raise NotLowered("it recomputes a part of itself, and writes in place to an input or a buffer")
        self._outputs = [recorder.slot(local_of(x)) for x in outputs]
        self._forms = [x._part.on(torch.empty(0)) if isinstance(x, SplitTensor) else None for x in outputs]
        self._constants, self._steps = recorder.constants, list[_Step]()
        needed = set(self._outputs)
        kinds = groupby(recorder.steps[::-1], lambda x: (hasattr(x.func, "is_opaque"), x.modes))
        for (is_opaque, _), group in kinds:
            steps = list(group)[::-1]
            self._steps[:0] = steps if is_opaque else [_compiled(steps, needed, options)]
            needed.update(x for step in steps for x in _slots_in(step.arguments))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """If a part of the graph was to be recomputed, all of it is."""
        run = partial(checkpoint, self._run, use_reentrant=False) if self._recomputes else self._run
        results = run(*map(local_of, inputs))
        return [x if form is None else wrap(form.on(x)) for x, form in zip(results, self._forms, strict=True)]

    def _run(self, *parts: Tensor) -> list[Tensor]:
        values = self._constants | dict(zip(self._inputs, parts, strict=True))
        for func, arguments, results, modes in self._steps:
            args, kwargs = _filled(arguments, values)
            with _in_modes(self._kind, modes):
                values.update(zip(results, tensors_in(func(*args, **kwargs)), strict=True))
        return [values[slot] for slot in self._outputs]


def _nothing(_: object) -> Any:
    return None


def _modes(kind: str) -> tuple[bool, bool, torch.dtype]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)


@contextmanager
def _in_modes(kind: str, modes: tuple[bool, bool, torch.dtype]) -> Iterator[None]:
    with torch.set_grad_enabled(modes[0]), torch.autocast(kind, modes[2], modes[1]):
        yield


class _Tape(TorchFunctionMode):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind, self._slots = kind, dict[Tensor, _Slot]()
        self.steps, self.constants = list[_Step](), dict[_Slot, Tensor]()

    def new_slot(self, x: Tensor) -> _Slot:
        self._slots[x] = slot = _Slot()
        return slot

    def slot(self, x: Any) -> Any:
        if isinstance(x, Tensor) and x not in self._slots:
            self.constants[self.new_slot(x)] = x
        return self._slots[x] if isinstance(x, Tensor) else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(cls, SplitTensor) for cls in types) and not are_tensors_plain():
            with self:
                return SplitTensor.__torch_function__(func, types, args, kwargs)
        results = tensors_in(result := func(*args, **kwargs))
        if (results or may_write(func)) and not any(isinstance(x, SplitTensor) for x in tensors_in(args)):
            arguments: Any = args, kwargs
            arguments = optree.tree_map(self.slot, arguments)
            self.steps.append(_Step(func, arguments, list(map(self.new_slot, results)), _modes(self._kind)))
        return result


def _slots_in(arguments: Any) -> list[_Slot]:
    return [x for x in optree.tree_leaves(arguments) if isinstance(x, _Slot)]


def _filled(arguments: Any, values: Mapping[_Slot, Any]) -> Any:
    return optree.tree_map(lambda x: values[x] if isinstance(x, _Slot) else x, arguments)


def _compiled(steps: list[_Step], needed: set[_Slot], options: Mapping[str, Any]) -> _Step:
    """One step for several, with those of their results that are `needed`."""
    graph, made = fx.Graph(), [slot for step in steps for slot in step.results]
    given = [x for x in dict.fromkeys(_slots_in([step.arguments for step in steps])) if x not in made]
    nodes = {slot: graph.placeholder(f"x{n}") for n, slot in enumerate(given)}
    for func, arguments, results, _ in steps:
        args, kwargs = _filled(arguments, nodes)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            node = graph.call_function(getattr, (args[0], func.__self__.__name__))
        elif getattr(Tensor, name, None) is func:
            node = graph.call_method(name, args, kwargs)
        else:
            node = graph.call_function(func, args, kwargs)
        node = graph.call_function(_as_list, (node,))
        nodes |= {slot: graph.call_method("__getitem__", (node, n)) for n, slot in enumerate(results)}
    kept = [slot for slot in made if slot in needed]
    graph.output([nodes[slot] for slot in kept])
    module = fx.GraphModule(torch.nn.Module(), graph)
    if (key := (module.code, repr(options))) not in _COMPILED:
        _COMPILED[key] = torch.compile(module.forward, **options)
    return _Step(_COMPILED[key], (tuple(given), {}), kept, steps[0].modes)


def _as_list(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)]


def make_lowerable(graph: fx.GraphModule) -> None:
    """Inline its checkpoints, and refuse what else is not a plain operation on known shapes."""
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            node.target, node.kwargs = _inlined, {}
        elif node.op == "get_attr" and not isinstance(inner := getattr(graph, node.target, None), Tensor):
            if not isinstance(inner, fx.GraphModule) or any(x.target is not _inlined for x in node.users):
                raise NotLowered("it calls an autograd.Function, or another function of functions")
            make_lowerable(inner)
        for x in optree.tree_leaves(node.meta.get("example_value")):
            sizes = x.shape if isinstance(x, Tensor) else [x]
            if any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes):
                raise NotLowered(f"it depends on a tensor's values, in {node.name!r}")
    graph.recompile()


def _inlined(graph: fx.GraphModule, *inputs: Any) -> Any:
    return graph(*inputs)
