"""Running part of any module's forward: replay up to one cut, compute and record, and stop at the next.

Each stage calls the whole module. The modules that hold a cut are *opened*: every torch operation in their
own code, and every call of a child, is an event, whose result is recorded in a trace. The next stage replays
the trace in place of those events, and so reaches its cut with the same local variables. Tensors that a later
stage needs travel with the trace; the others become placeholders. Each operation thus runs once, in one
stage, whatever the shapes, the control flow and the random draws.

A microbatch may skip a cut. So a stage also stops before any event that needs a later stage's weights, or at
the end of the forward, and the next one takes over from there.
"""

import inspect
import json
import math
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from purescale.gradients.batches.rows import batch_tensors
from purescale.modules.cloner import Clone
from purescale.modules.weights import sets_flags
from purescale.modules.writes import RedirectGradient
from purescale.pipelining.serialization import Pickled, flatten, to_json, unflatten
from purescale.pipelining.splitting.module_stage import expect_gradient, placeholder
from purescale.pipelining.splitting.untraced import HostDraws, UntracedTensors
from purescale.trees import dtypes
from purescale.trees.outline import tensors_in
from purescale.trees.private import captured_outputs, is_transformed, keywords_of

_PROPERTIES = "shape dtype device ndim layout is_cpu is_cuda is_meta is_nested is_sparse"
READS_NO_VALUE = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {torch.is_floating_point}
READS_NO_VALUE |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_INPUTS, _CAPTURED, _END = "the inputs", "the captured outputs", "the end"
_PLUMBING = ("purescale.", "torch.overrides", "torch.nn.modules.module")
_PROBE = (torch.empty(0, device="cpu"),)

TensorKey: TypeAlias = tuple[str, str, int, int]
"""Which tensor this is, in terms that hold from run to run: the latest child that was called, the event's
name, how many such events there have been, and the tensor's place in the result."""
Trace: TypeAlias = tuple[str, dict[int, Pickled], dict[int, Tensor]]
"""What one stage hands the next: its many small parts as one text, the specs that are pickles by event, and
the tensors by slot. It is a plain tuple, as a checkpoint around the next stage looks into those."""
EMPTY_TRACE: Trace = "[[], [], [], {}, [], null]", {}, {}


class SplitSpec(NamedTuple):
    """How a module is cut. Modules go by their number in the snapshot."""

    paths: Mapping[int, str]
    """The modules whose calls are events: the children of opened ones, and the cuts."""
    opened: frozenset[int]
    arguments: Callable[[Any], Any]
    ahead: Sequence[Collection[int | str]] = ((),)
    """For each stage but the last, the modules, weights and buffers that it stops at."""
    last_use: Mapping[TensorKey, int] = {}
    """The last stage that read each tensor, for the example."""
    calls: Sequence[int] = ()
    """The example's calls of modules, in order."""
    variables: Sequence[Collection[tuple[str, TensorKey]]] = ()
    """At each cut, the tensors that the example left in each local variable."""


def run_stage(split: SplitSpec, stage: int, clone: Clone, x: Any) -> Any:
    """The trace at the stage's end or, for the last stage, the module's output."""
    mode = ReplayMode(split, clone, stage, x if stage else EMPTY_TRACE)
    try:
        return mode.finish(mode.forward(x))
    except _Stop as stop:
        return stop.args[0]


class _Stop(BaseException):
    """Leaves the module's forward, with the trace. Its `except Exception` clauses let this pass."""


class ReplayMode(TorchFunctionMode):
    """One stage's pass through the module's forward.

    An event is a name, the numbers among the arguments, the result's spec unless that is one tensor, and each
    tensor's slot or, for a weight or buffer, its name. Each slot has a shape, a dtype and a flag for the CPU.
    """

    def __init__(self, split: SplitSpec, clone: Clone, stage: int, trace: Trace) -> None:
        super().__init__()
        self.split, self.clone, self.stage, self.is_replaying = split, clone, stage, stage > 0
        self.events, self._metadata, self._left_with_grad, draws, written, self._stopped_at = json.loads(
            trace[0]
        )
        self._is_last = stage == len(split.ahead)
        self._has_grad, self._is_transformed = torch.is_grad_enabled(), is_transformed()
        self._draws, self.calls, self._read_again = HostDraws(draws), list[int](), list[Tensor]()
        self._pickles, self._received = dict(trace[1]), trace[2]
        self._numbers = {id(clone.modules[number]): number for number in split.paths}
        for table in clone.lazy_tables.values():
            table.fill()
        self.names = {id(tensor): name for name, tensor in clone.tensors.items()}
        self.keys: list[TensorKey] = []
        self._tensors: list[weakref.ref[Tensor]] = []
        self._slots: dict[int, int] = {}
        self._latest, self._counts, self._position = "", Counter[tuple[str, str]](), 0
        self._replayed: list[Tensor] = []
        self._placeholders: set[int] = set()
        self._untraced, self._unread = UntracedTensors(written), set[int]()
        self._sources = [(x, x.grad_fn, x.clone()) for x in self._received.values() if x.requires_grad]

    def forward(self, microbatch: Any) -> Any:
        for module in map(self.clone.modules.__getitem__, self.split.paths):
            module.__class__ = _traced_class(type(module))  # type: ignore[arg-type]
        if self.is_replaying:
            args, kwargs, had_grad = self._replay(_INPUTS)
        else:
            args, kwargs = self.split.arguments(microbatch)
            self.record(_INPUTS, "", (args, kwargs, had_grad := self._has_grad))
            self._draws.resume()
        # The path may depend on this mode. The code that would put it back may lie beyond the stage's end.
        with torch.set_grad_enabled(self._has_grad or had_grad), self:
            return self.clone.root(*args, **kwargs)

    def finish(self, output: Any) -> Any:
        self._arrive(_END, None, [output])
        if self.is_replaying:
            raise _other_path(f"it ended before {self._stopped_at!r}, where the stage before stopped")
        return output

    def slot_of(self, tensor: Tensor) -> int | None:
        slot = self._slots.get(id(tensor))
        return slot if slot is not None and self._tensors[slot]() is tensor else None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = keywords_of(func, kwargs)
        number = self._numbers.get(id(args[0])) if hasattr(func, "is_module_call") else None
        if func in READS_NO_VALUE or sets_flags(func, args) or _is_checkpoint_probe(func, args):
            return func(*args, **kwargs)
        leaves: list[Any] = optree.tree_leaves([args, kwargs])  # type: ignore[arg-type]
        if is_transformed() and not self._is_transformed:
            # No mode sees what vmap gives back, so each stage computes that again, as for attention masks.
            self._read_again += map(torch.func.debug_unwrap, tensors_in(leaves))
            return func(*args, **kwargs)
        name = event_name(func) if number is None else self.split.paths[number]
        self._arrive(name, number, leaves)
        self._unread.difference_update(map(id, leaves))
        for place, x in enumerate(leaves if self.is_replaying or not self._is_last else ()):
            if isinstance(x, Tensor) and id(x) not in self.names and self.slot_of(x) is None:
                self._untraced.note(x, self._position, place)
        if number in self.split.opened:
            self._replay(name) if self.is_replaying else self.record(name, "", None)
            with self:
                return func.__wrapped__(*args, **kwargs)
        self._latest = self._latest if number is None else name
        # A call with no tensor on either side, such as that of no_grad, is made in every stage.
        is_event = number is not None or any(isinstance(leaf, Tensor) for leaf in leaves)
        captured = {} if number is None else captured_outputs()
        if not self.is_replaying:
            lengths = {key: len(items) for key, items in captured.items()}
            output = func(*args, **kwargs)
            if is_event or tensors_in(output):
                self.record(name, _numbers_in(leaves), output)
            if captured:
                self.record(_CAPTURED, "", {key: captured[key][n:] for key, n in lengths.items()})
            if number is not None and not self._is_last:
                self._draws.resume()
            return output
        if not is_event and self._expected() != name:
            return func(*args, **kwargs)
        output = self._replay(name, _numbers_in(leaves))
        for key, items in self._replay(_CAPTURED).items() if captured else ():
            captured[key] += items
        return output

    def before_call(self, number: int) -> None:
        self.calls.append(number)

    def variables(self) -> Iterator[tuple[str, int]]:
        """The local variables of the forward that is running, with the slot of each tensor in them."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is ReplayMode.forward.__code__:
                return
            if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
                for name, value in frame.f_locals.items():
                    slots = map(self.slot_of, batch_tensors(value))
                    yield from ((f"{frame.f_code.co_qualname}.{name}", x) for x in slots if x is not None)

    def _arrive(self, name: str, number: int | None, leaves: list[Any]) -> None:
        """Before an event: take over if the stage before stopped here, and stop if it is a later stage's."""
        if number is not None:
            self.before_call(number)
        if self.is_replaying and self._expected() is None and name == self._stopped_at:
            self._end_replay()
        if self._untraced.stale:
            self._untraced.refuse_stale(batch_tensors(leaves))
        if self.is_replaying or self._is_last:
            return
        self._draws.pause(self._position)
        needs = [self.names.get(id(leaf)) for leaf in leaves] if number is None else [number]
        if name == _END or any(need in self.split.ahead[self.stage] for need in needs):
            wanted = set(map(self.slot_of, self._read_again))
            if number is None or self.calls != self.split.calls[: len(self.calls)]:
                # Off the example's path, a tensor may have taken the place of one that was skipped.
                usual = self.split.variables[self.stage]
                wanted.update(
                    slot for where, slot in self.variables() if (where, self.keys[slot]) not in usual
                )
                wanted.update(map(self.slot_of, batch_tensors(leaves)))
                # No variable holds the left side of `scale[n] * layer(x)`.
                wanted.update(map(self._slots.get, self._unread))
            raise _Stop(self._trace(name, wanted))

    def _expected(self) -> str | None:
        return self.events[self._position][0] if self._position < len(self.events) else None

    def _end_replay(self) -> None:
        self._draws.end_replay()
        self._untraced.end_replay()
        torch.set_grad_enabled(self._has_grad and torch.is_grad_enabled())
        # A replayed autograd.Function takes a tensor for its own output, and so changes its history.
        for tensor, source, copy in self._sources:
            if tensor.grad_fn is not source:
                with torch.enable_grad():
                    RedirectGradient.apply(copy, [tensor])  # type: ignore[no-untyped-call]
        for slot in self._left_with_grad:
            expect_gradient(self._replayed[slot], True)
        self.is_replaying, self._replayed, self._sources, self._received = False, [], [], {}

    def _trace(self, stopped_at: str, wanted: Collection[int | None]) -> Trace:
        """Masks and indices go as long as Python holds them: their use varies with the data."""
        values = {}
        for slot, (reference, key) in enumerate(zip(self._tensors, self.keys, strict=True)):
            if (tensor := reference()) is None or slot in self._placeholders:
                continue
            is_read_later = slot in wanted or self.split.last_use.get(key, math.inf) > self.stage
            if is_read_later or not tensor.is_floating_point():
                values[slot] = tensor
            elif tensor.requires_grad:
                self._left_with_grad.append(slot)
        untraced = self._draws.states, self._untraced.written()
        text = to_json([self.events, self._metadata, self._left_with_grad, *untraced, stopped_at])
        return text, self._pickles, values

    def record(self, name: str, numbers: str, output: Any) -> None:
        if self._is_last:  # No stage will replay it.
            return
        try:
            spec, tensors = (None, [output]) if isinstance(output, Tensor) else flatten(output)
        except TypeError as error:
            raise _cannot_replay(name, f"its result does not pickle ({error})") from error
        references: list[int | str] = []
        self._counts[self._latest, name] += 1
        for place, tensor in enumerate(tensors):
            known = self.names.get(id(tensor), self.slot_of(tensor))
            if known is None:
                self._metadata.append((list(tensor.shape), dtypes.name_of(tensor.dtype), tensor.is_cpu))
            elif isinstance(known, int) and list(tensor.shape) != self._metadata[known][0]:
                raise _cannot_replay(name, "it changes a tensor's shape in place")
            references.append(self._add(tensor, name, place) if known is None else known)
        if isinstance(spec, Pickled):
            self._pickles[self._position], spec = spec, None
        self.events.append((name, numbers, spec, references))
        self._position += 1

    def _replay(self, name: str, numbers: str = "") -> Any:
        if self._expected() != name:
            raise _other_path(f"it called {name!r} where the stage before did not")
        _, before, spec, references = self.events[self._position]
        if numbers != before:
            raise _other_path(f"it called {name!r} with {numbers}, and the stage before with {before}")
        spec = self._pickles.get(self._position, spec)
        self._position += 1
        self._draws.replay(self._position)
        self._counts[self._latest, name] += 1
        for place, slot in enumerate(references):
            if slot == len(self._replayed):
                self._replayed.append(self._tensor_for(slot, name))
                self._add(self._replayed[-1], name, place)
        tensors = [self.clone.tensors[x] if isinstance(x, str) else self._replayed[x] for x in references]
        return tensors[0] if spec is None else unflatten(spec, tensors)

    def _tensor_for(self, slot: int, name: str) -> Tensor:
        if slot in self._received:
            return self._received[slot]
        shape, dtype, is_cpu = self._metadata[slot]
        self._placeholders.add(slot)
        device = torch.device("cpu") if is_cpu else self.clone.device
        tensor = placeholder(f"a result of {name}", shape, dtypes.dtype_named(dtype), device)
        return expect_gradient(tensor, slot in self._left_with_grad)

    def _add(self, tensor: Tensor, name: str, place: int) -> int:
        self._slots[id(tensor)] = len(self._tensors)
        self._unread.update([id(tensor)] if name != self._latest else ())
        self._tensors.append(weakref.ref(tensor))
        self.keys.append((self._latest, name, self._counts[self._latest, name], place))
        return self._slots[id(tensor)]


def event_name(func: Any) -> str:
    """A property goes by its own name, not by that of its getter."""
    name = getattr(func, "__name__", "an operation")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


@cache
def _traced_class(cls: type[nn.Module]) -> type[nn.Module]:
    """A subclass whose calls, with their hooks, are one operation to a torch function mode."""

    @wraps(cls.__call__)
    def call(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(_PROBE):
            return handle_torch_function(call, (), *args, **kwargs)
        return cls.__call__(*args, **kwargs)

    vars(call)["is_module_call"] = True
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), {"__call__": call, **names})


def _numbers_in(leaves: list[Any]) -> str:
    """Each stage runs the Python code again, and one that draws or counts would get other numbers."""
    parts = [x for leaf in leaves for x in ((leaf.start, leaf.stop) if type(leaf) is slice else (leaf,))]
    return repr([x for x in parts if isinstance(x, int | float | np.number)])


def _is_checkpoint_probe(func: Any, args: Any) -> bool:
    """torch 2.11's checkpoint learns whether gradients are on from the `grad_fn` of an empty tensor."""
    return func == Tensor.grad_fn.__get__ and not args[0].numel()  # type: ignore[union-attr]


def _cannot_replay(name: str, reason: str) -> ValueError:
    return ValueError(f"a later stage cannot replay {name!r}, as {reason}. Cut before it, or use ps.Stage")


def _other_path(what: str) -> ValueError:
    return ValueError(
        f"the module's forward took another path than in the stage before: {what}. In the modules that hold "
        "a cut, only tensors and the global generators of torch, NumPy and random may decide the path. "
        "Cut elsewhere, or use ps.Stage"
    )
