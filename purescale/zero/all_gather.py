"""The all-gather of weights: all at once or, for ZeRO-3, unit by unit with the next one prefetched."""

from collections import Counter, deque
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.accelerator import current_stream

from purescale.comm.group import DONE, Handle
from purescale.layout.ownership import room_around
from purescale.trees.devices import outside_inference_mode
from purescale.trees.private import untransformed, without_function_modes
from purescale.trees.templates import Opaque
from purescale.zero.lazy_weights import LazyBuffer
from purescale.zero.ordering import Sequencer, Transfer
from purescale.zero.workspace import Unit, Workspace


class Gathered(NamedTuple):
    buffer: Tensor
    handle: Handle[None]


class _Prefetched(NamedTuple):
    unit: int
    turn: int
    buckets: dict[int, Gathered]


def gather(space: Workspace, index: int, leaf: Tensor) -> Gathered:
    """Start to gather one bucket, in its compute type and on the device."""
    route, pool = space.routes[index], space.pool
    dtype, group, source, size = route.bucket.compute_dtype, route.shards, route.source, route.padded_size
    label, offload = f"gather {route.paths[0]}", space.offload if route.layout.offload else None
    if leaf.dtype == dtype and offload is None and source is None:
        if group.size == 1:
            return Gathered(leaf.data.contiguous(), DONE)
        if (room := room_around(leaf, route.span, size)) is not None:
            return Gathered(room, group.all_gather(room, label=label))
    buffer = (
        pool.scratch(size, dtype) if route.is_streamed else pool.lasting((route.tree, label), size, dtype)
    )
    own, start = buffer[route.span.start : route.span.stop], partial(group.all_gather, buffer, label=label)
    if source is not None:
        if source == space.pipe.rank:
            own.copy_(leaf.detach(), non_blocking=True)
        sent = space.pipe.group.broadcast(own, source, label=label)
        if group.size == 1:
            return Gathered(buffer, sent)
        sent.wait()
    elif offload is not None:
        return Gathered(buffer, offload.upload(own, leaf, start))
    else:
        own.copy_(leaf.detach())
    # With no peer to wait for, other streams must still wait for the copy.
    return Gathered(buffer, Handle(start().wait, buffer.device))


def _stand_in(space: Workspace, index: int) -> Gathered:
    """Made-up weights, the same on all ranks. Unlike zeros, they seldom lead to NaN."""
    route = space.routes[index]
    with untransformed():
        buffer = space.pool.scratch(route.padded_size, route.bucket.compute_dtype).zero_()
        if buffer.is_floating_point() and buffer.itemsize > 1:
            buffer.uniform_(-0.02, 0.02, generator=torch.Generator(buffer.device).manual_seed(index))
        return Gathered(buffer, Handle(DONE.wait, buffer.device))


class Streamer:
    """Holds the next few units, and of each tree the one in use and those that enclose it, like the root."""

    def __init__(self, space: Workspace, leaves: Sequence[Tensor], stream: Any) -> None:
        self._space, self._leaves, self._stream = space, leaves, stream
        self._gathered: dict[int, dict[int, Gathered]] = {}  # By unit, then by bucket.
        self._ahead = deque[_Prefetched]()
        self._lazy = WeakValueDictionary[int, LazyBuffer]()  # They refer to this streamer.
        self._units = WeakValueDictionary[int, _StreamedUnit]()
        self.running = Counter[int]()
        """The units whose modules are running."""
        self._sequencer: Sequencer | None = None
        self._latest: int | None = None
        self._guesses: dict[int, int] = {}

    def views(self, index: int) -> tuple[Tensor, ...]:
        """A bucket's lazy weights."""
        space, number, route = self._space, self._space.unit_of[index], self._space.routes[index]
        unit = self._units.setdefault(number, _StreamedUnit(self, number, space.units[number]))
        self._lazy[index] = buffer = LazyBuffer(partial(self.fetch, index), space.backend.device, unit)
        return tuple(map(buffer.view, route.paths, route.meta_views))

    def begin(self, sequencer: Sequencer, *, backward: bool, has_plan: bool) -> None:
        self._sequencer, self._latest = sequencer, None
        self._guesses = {} if has_plan else _following_units(self._space, backward)

    def end(self, *, keep: bool = False) -> None:
        """End a phase. Every unit is freed, but with `keep` those of the parameters."""
        self._drop_ahead(0)
        self._sequencer = None
        for unit in list(self._gathered):
            if self._space.units[unit].tree or not keep:
                self._free(unit)

    def is_due(self, number: int) -> bool:
        return len(self._ahead) < self._space.prefetch

    def start(self, number: int, turn: int) -> None:
        self._drop_ahead(max(self._space.prefetch - 1, 0))
        buckets = {i: gather(self._space, i, self._leaves[i]) for i in self._space.units[number].buckets}
        self._ahead.append(_Prefetched(number, turn, buckets))

    def fetch(self, index: int) -> Tensor:
        """The flat buffer of a bucket that an operation is about to read."""
        unit, stream = self._space.unit_of[index], self._stream
        if stream is not None and (reader := current_stream(stream.device)) != stream:
            with stream:  # The model reads on a side stream. Transfers still run from the call's own.
                self.fetch(index)
            for gathered in self._gathered[unit].values():
                gathered.handle.wait()
                gathered.buffer.record_stream(reader)
        elif unit != self._latest:
            self._enter(unit, self._space.routes[index].paths[0])
        return self._gathered[unit][index].buffer

    def _enter(self, unit: int, path: str) -> None:
        if (sequencer := self._sequencer) is None:
            raise ValueError(
                f"the weight {path!r}, or one beside it, was read after the call that gathers it had ended. "
                "Use ps.unshard to keep weights"
            )
        if is_new := unit not in self._gathered:
            self._take(unit, sequencer)
        self._latest = unit
        try:
            sequencer.advance()
            may_guess = not self._ahead and self._space.prefetch
            if may_guess and (guess := self._guesses.get(unit, unit)) not in self._gathered:
                sequencer.require(Transfer(guess, is_gather=True))
        finally:  # A model may catch a prefetch's lack of memory, and read this unit again.
            for index, (buffer, handle) in self._gathered[unit].items() if is_new else ():
                handle.wait()
                if (lazy := self._lazy.get(index)) is not None:
                    lazy.hold(buffer)

    def _take(self, unit: int, sequencer: Sequencer) -> None:
        """Free the units that this one replaces, and take it from those prefetched, or gather it now."""
        units = self._space.units
        # The root has parts at both ends of the model, so reading it says nothing about the others.
        for other in list(self._gathered) if units[unit].path else ():
            if not self.running[other] and _replaces(units[unit], units[other]):
                self._free(other)
        if unit not in [x.unit for x in self._ahead] and not sequencer.require(
            Transfer(unit, is_gather=True)
        ):
            self._gathered[unit] = {index: _stand_in(self._space, index) for index in units[unit].buckets}
            return
        while self._ahead[0].unit != unit:  # This rank has passed it by.
            _wait(self._ahead.popleft().buckets)
        _, turn, self._gathered[unit] = self._ahead.popleft()
        sequencer.useful.add(turn)

    def _free(self, unit: int) -> None:
        self._latest = None
        for lazy in filter(None, map(self._lazy.get, self._gathered.pop(unit))):
            lazy.release()

    def _drop_ahead(self, kept: int) -> None:
        while len(self._ahead) > kept:
            _wait(self._ahead.popleft().buckets)


class _StreamedUnit(Opaque):
    def __init__(self, streamer: Streamer, number: int, unit: Unit) -> None:
        self._streamer, self._number, self._bucket, self.path = streamer, number, unit.buckets[0], unit.path

    def __deepcopy__(self, _: object) -> "_StreamedUnit":
        return self

    def __enter__(self) -> None:
        plain = outside_inference_mode() if torch.is_inference_mode_enabled() else nullcontext()
        with plain, without_function_modes():  # A stage's trace would take the gather for the model's work.
            self._streamer.fetch(self._bucket)
        self._streamer.running[self._number] += 1

    def __exit__(self, *_: object) -> None:
        self._streamer.running[self._number] -= 1


def _following_units(space: Workspace, backward: bool) -> dict[int, int]:
    """What to prefetch with no plan yet: the next unit as registered, or in backward the one before."""
    units = space.units
    first = {n: (x.tree, space.routes[x.buckets[0]].position) for n, x in enumerate(units) if x.path}
    pairs = pairwise(sorted(first, key=first.__getitem__, reverse=backward))
    return {a: b for a, b in pairs if (units[a].tree, units[a].stages) == (units[b].tree, units[b].stages)}


def _replaces(new: Unit, old: Unit) -> bool:
    """Code that reads two trees side by side, such as a distance, would else gather both for each weight."""
    return new.tree == old.tree and bool(old.path) and not f"{new.path}.".startswith(f"{old.path}.")


def _wait(buckets: dict[int, Gathered]) -> None:
    """A buffer may be freed only once its gather has ended."""
    for gathered in buckets.values():
        gathered.handle.wait()
