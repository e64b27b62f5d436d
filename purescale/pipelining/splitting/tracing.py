"""Finding, from runs of a module on an example, where its stages begin and what each of them needs."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purescale.modules.buffers import read_buffers
from purescale.modules.cloner import Clone
from purescale.modules.units import called_in_place_of
from purescale.pipelining.splitting.example import Example, OperationHook
from purescale.pipelining.splitting.module_stage import stage_of, tensors_under
from purescale.pipelining.splitting.replay import ReplayMode, SplitSpec, run_stage
from purescale.pipelining.splitting.trace import TensorKey
from purescale.pipelining.stage import Stage
from purescale.trees.outline import ancestors
from purescale.trees.private import open_checkpoint
from purescale.trees.templates import Survey


@torch.enable_grad()
def split_by_tracing(example: Example, cuts: Collection[str]) -> list[Stage]:
    cloner, snapshot = example.cloner, example.cloner.snapshot
    opened = frozenset({0, *(snapshot.numbers[path] for cut in cuts for path in ancestors(cut))})
    places = {snapshot.numbers[cut] for cut in cuts}
    below = (child for number in opened for child in snapshot.submodules[number].children.values() if child)
    children = {number for child in below for number in called_in_place_of(snapshot, child)} - opened
    paths = {number: snapshot.submodules[number].path for number in sorted(children | places)}
    split, usage = SplitSpec(paths, opened, example.arguments), _Usage(places)

    def run() -> list[int]:
        tracer = _UsageTracer(split, example.clone(), usage)
        with OperationHook(tracer.run):
            output = tracer.forward(example.microbatch())
        tracer.note_reads(Survey(output).holes)
        tracer.note_assignments()
        usage.reads = {key: set[int]() for key in tracer.trace.keys} | usage.reads
        return list(tracer.steps)

    order = example.order_of_calls(run, places | (children & example.layers))
    if unreached := places.difference(order):
        raise ValueError(
            f"the module never calls {paths[min(unreached)]!r} on the example, so no stage can begin there. "
            "Cut at a module that is called, such as an item of a ModuleList"
        )
    firsts, stage_of_step, is_busy = list[int](), dict[int, int](), False
    for step in order:
        if step in places and is_busy:  # No stage is empty.
            firsts, is_busy = [*firsts, step], False
        stage_of_step[step], is_busy = len(firsts), is_busy or step in usage.busy
    stages = {what: {stage_of_step[step] for step in steps} for what, steps in usage.reads.items()}
    users, stage = {name: found for name, found in stages.items() if isinstance(name, str)}, 0
    for name in tensors_under(snapshot, 0):  # An unused one goes with the one that was registered before it.
        stage = min(users.setdefault(name, {stage}))
    under = {number: set(tensors_under(snapshot, number)) for number in paths.keys() - opened}

    def ahead_of(stage: int) -> set[int | str]:
        later = {name for name, found in users.items() if stage not in found and max(found) > stage}
        return {*firsts[stage:], *later, *(number for number, names in under.items() if names & later)}

    split = replace(
        split,
        ahead=list(map(ahead_of, range(len(firsts)))),
        last_use={key: max(found, default=0) for key, found in stages.items() if not isinstance(key, str)},
        behind=[{name for name in cloner.buffers if max(users[name]) < n} for n in range(len(firsts) + 1)],
        variables=[usage.variables[first] for first in firsts],
    )
    return [
        stage_of(cloner, partial(run_stage, split, stage), {name for name in users if stage in users[name]})
        for stage in range(len(firsts) + 1)
    ]


@dataclass
class _Usage:
    """What all runs did in each *step*, which lasts from one module's first call to the next one's."""

    places: Collection[int]
    reads: dict[str | TensorKey, set[int]] = field(default_factory=dict)
    """The steps that read each weight, buffer and result."""
    busy: set[int] = field(default_factory=set)
    """Those that computed anything."""
    variables: dict[int, set[tuple[str, TensorKey]]] = field(default_factory=lambda: defaultdict(set))


class _UsageTracer(ReplayMode):
    """Goes through all cuts without stopping, and notes which step reads what."""

    def __init__(self, split: SplitSpec, clone: Clone, usage: _Usage) -> None:
        super().__init__(split, clone, 0, None)
        self._usage, self._step, self.steps = usage, 0, {0: None}
        self._buffers, self._checkpoint = read_buffers(clone), open_checkpoint()

    def arrive(self, name: str, number: int | None, leaves: list[Any]) -> None:
        if number is not None and number not in self.steps:
            self.note_assignments()
            self._step, self.steps[number] = number, None
            if number in self._usage.places:
                self._note_cut(number, leaves)
        if number is not None and number not in self.split.opened:
            for held in tensors_under(self.clone.snapshot, number):
                self._note(held)

    def event(self, name: str, number: int | None, leaves: list[Any], call: Callable[[], Any]) -> Any:
        position, output = self.trace.position, super().event(name, number, leaves, call)
        if self.trace.position > position:
            self._checkpoint = open_checkpoint()
            self._usage.busy.add(self._step)
        return output

    def run(self, _: Any, call: Any, tensors: list[Tensor]) -> Any:
        self.note_reads(tensors)
        return call()

    def note_reads(self, tensors: Collection[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self.trace.names:
                self._note(self.trace.names[id(tensor)])
            elif (slot := self.trace.slot_of(tensor)) is not None:
                self._note(self.trace.keys[slot])

    def note_assignments(self) -> None:
        """A stage holds the buffers that it replaces, even if it does not read them."""
        for name in self.assigned_buffers():
            self._note(name)

    def _note(self, what: str | TensorKey) -> None:
        self._usage.reads.setdefault(what, set()).add(self._step)

    def _note_cut(self, number: int, leaves: list[Any]) -> None:
        if self._checkpoint is not None and self._checkpoint is open_checkpoint():
            path = self.split.paths[number]
            raise ValueError(f"{path!r} lies inside a checkpoint, which is recomputed whole: cut outside it")
        self._usage.variables[number].update(
            (where, self.trace.keys[slot]) for where, slot in self.variables(leaves)
        )
