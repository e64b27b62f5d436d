"""The results of a forward's events, which one stage records and the later ones replay."""

import json
import math
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purescale.modules.cloner import Clone
from purescale.modules.writes import RedirectGradient
from purescale.pipelining.serialization import Pickled, flatten, to_json, unflatten
from purescale.pipelining.splitting.module_stage import expect_gradient, placeholder
from purescale.pipelining.splitting.untraced import HostDraws, UntracedTensors
from purescale.trees.dtypes import dtype_named, name_of

TensorKey: TypeAlias = tuple[str, str, int, int]
"""Which tensor this is, in terms that hold from run to run: the latest child that was called, the event's
name, how many such events there have been, and the tensor's place in the result."""
PackedTrace: TypeAlias = tuple[str, dict[int, Pickled], dict[int, Tensor]]
"""What one stage hands the next: its many small parts as one text, the specs that are pickles by event, and
the tensors by slot. It is a plain tuple, as a checkpoint around the next stage looks into those."""
_EMPTY: PackedTrace = "[[], [], [], {}, [], null]", {}, {}


class ForwardTrace:
    """Each tensor that an event made has a *slot*, with a shape, a dtype and a flag for the CPU.

    An event is a name, the numbers among the arguments, the result's spec unless that is one tensor, and each
    tensor's slot or, for a weight or buffer, its name.
    """

    def __init__(self, clone: Clone, packed: PackedTrace | None) -> None:
        text, pickles, self._received = packed or _EMPTY
        self._events, self._metadata, self._left_with_grad, draws, written, self.stopped_at = json.loads(text)
        self._clone, self._pickles = clone, dict(pickles)
        self.draws, self.untraced = HostDraws(draws), UntracedTensors(written)
        self.names = {id(tensor): name for name, tensor in clone.tensors.items()}
        self.position, self.latest_child, self._counts = 0, "", Counter[tuple[str, str]]()
        self.keys: list[TensorKey] = []
        self._unread: set[int] = set()
        self._tensors: list[weakref.ref[Tensor]] = []
        self._slots: dict[int, int] = {}
        self._replayed: list[Tensor] = []
        self._placeholders: set[int] = set()
        self._sources = [(x, x.grad_fn, x.clone()) for x in self._received.values() if x.requires_grad]

    def slot_of(self, tensor: Tensor) -> int | None:
        slot = self._slots.get(id(tensor))
        return slot if slot is not None and self._tensors[slot]() is tensor else None

    def expected(self) -> str | None:
        """The name of the next event to replay, if any is left."""
        return self._events[self.position][0] if self.position < len(self._events) else None

    def unread(self) -> Iterable[int | None]:
        """The slots of the results that no event has read since."""
        return map(self._slots.get, self._unread)

    def note_arguments(self, leaves: list[Any]) -> None:
        self._unread.difference_update(map(id, leaves))
        for place, x in enumerate(leaves):
            if isinstance(x, Tensor) and id(x) not in self.names and self.slot_of(x) is None:
                self.untraced.note(x, self.position, place)

    def record(self, name: str, numbers: str, output: Any) -> None:
        try:
            spec, tensors = (None, [output]) if isinstance(output, Tensor) else flatten(output)
        except TypeError as error:
            raise _cannot_replay(name, f"its result does not pickle ({error})") from error
        references: list[int | str] = []
        self._counts[self.latest_child, name] += 1
        for place, tensor in enumerate(tensors):
            known = self.names.get(id(tensor), self.slot_of(tensor))
            if known is None:
                self._metadata.append((list(tensor.shape), name_of(tensor.dtype), tensor.is_cpu))
            elif isinstance(known, int) and list(tensor.shape) != self._metadata[known][0]:
                raise _cannot_replay(name, "it changes a tensor's shape in place")
            references.append(self._add(tensor, name, place) if known is None else known)
        if isinstance(spec, Pickled):
            self._pickles[self.position], spec = spec, None
        self._events.append((name, numbers, spec, references))
        self._unread.update(map(id, tensors))
        self.position += 1

    def replay(self, name: str, numbers: str = "") -> Any:
        if self.expected() != name:
            raise other_path(f"it called {name!r} where the stage before did not")
        _, before, spec, references = self._events[self.position]
        if numbers != before:
            raise other_path(f"it called {name!r} with {numbers}, and the stage before with {before}")
        spec = self._pickles.get(self.position, spec)
        self.position += 1
        self.draws.replay(self.position)
        self._counts[self.latest_child, name] += 1
        for place, slot in enumerate(references):
            if slot == len(self._replayed):
                self._replayed.append(self._tensor_for(slot, name))
                self._add(self._replayed[-1], name, place)
        tensors = [self._clone.tensors[x] if isinstance(x, str) else self._replayed[x] for x in references]
        self._unread.update(map(id, tensors))
        return tensors[0] if spec is None else unflatten(spec, tensors)

    def end_replay(self) -> None:
        self.draws.end_replay()
        self.untraced.end_replay()
        # A replayed autograd.Function takes a tensor for its own output, and so changes its history.
        for tensor, source, copy in self._sources:
            if tensor.grad_fn is not source:
                with torch.enable_grad():
                    RedirectGradient.apply(copy, [tensor])  # type: ignore[no-untyped-call]
        for slot in self._left_with_grad:
            expect_gradient(self._replayed[slot], True)
        self._replayed, self._sources, self._received = [], [], {}

    def pack(
        self, stopped_at: str, stage: int, last_use: Mapping[TensorKey, int], wanted: Collection[int | None]
    ) -> PackedTrace:
        """Masks and indices go as long as Python holds them: their use varies with the data."""
        values = {}
        for slot, (reference, key) in enumerate(zip(self._tensors, self.keys, strict=True)):
            if (tensor := reference()) is None or slot in self._placeholders:
                continue
            if slot in wanted or last_use.get(key, math.inf) > stage or not tensor.is_floating_point():
                values[slot] = tensor
            elif tensor.requires_grad:
                self._left_with_grad.append(slot)
        parts = self._events, self._metadata, self._left_with_grad, self.draws.states, self.untraced.written()
        return to_json([*parts, stopped_at]), self._pickles, values

    def _tensor_for(self, slot: int, name: str) -> Tensor:
        if slot in self._received:
            return self._received[slot]
        shape, dtype, is_cpu = self._metadata[slot]
        self._placeholders.add(slot)
        device = torch.device("cpu") if is_cpu else self._clone.device
        tensor = placeholder(f"a result of {name}", shape, dtype_named(dtype), device)
        return expect_gradient(tensor, slot in self._left_with_grad)

    def _add(self, tensor: Tensor, name: str, place: int) -> int:
        self._slots[id(tensor)] = slot = len(self._tensors)
        self._tensors.append(weakref.ref(tensor))
        self.keys.append((self.latest_child, name, self._counts[self.latest_child, name], place))
        return slot


def _cannot_replay(name: str, reason: str) -> ValueError:
    return ValueError(f"a later stage cannot replay {name!r}, as {reason}. Cut before it, or use ps.Stage")


def other_path(what: str) -> ValueError:
    return ValueError(
        f"the module's forward took another path than in the stage before: {what}. In the modules that hold "
        "a cut, only tensors and the global generators of torch, NumPy and random may decide the path. "
        "Cut elsewhere, or use ps.Stage"
    )
