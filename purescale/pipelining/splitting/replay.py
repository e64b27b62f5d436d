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
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from purescale.gradients.batches.rows import batch_tensors
from purescale.modules.buffers import read_buffers
from purescale.modules.cloner import Clone
from purescale.modules.weights import sets_flags
from purescale.pipelining.splitting.module_stage import not_in_example
from purescale.pipelining.splitting.trace import ForwardTrace, PackedTrace, TensorKey, other_path
from purescale.trees.outline import tensors_in
from purescale.trees.private import captured_outputs, is_transformed, keywords_of

_PROPERTIES = "shape dtype device ndim layout is_cpu is_cuda is_meta is_nested is_sparse"
READS_NO_VALUE = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {torch.is_floating_point}
READS_NO_VALUE |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_INPUTS, _CAPTURED, _END = "the inputs", "the captured outputs", "the end"
_PLUMBING = ("purescale.", "torch.overrides", "torch.nn.modules.module")
_MOST_PATHS = 256
_PROBE = (torch.empty(0, device="cpu"),)


@dataclass(frozen=True)
class SplitSpec:
    """How a module is cut. Modules go by their number in the snapshot."""

    paths: Mapping[int, str]
    """The modules whose calls are events: the children of opened ones, and the cuts."""
    opened: frozenset[int]
    arguments: Callable[[Any], Any]
    ahead: Sequence[Collection[int | str]] = ((),)
    """For each stage but the last, the modules, weights and buffers that it stops at."""
    last_use: Mapping[TensorKey, int] = field(default_factory=dict)
    """The last stage that read each tensor, for the example."""
    variables: Sequence[Collection[tuple[str, TensorKey]]] = ()
    """At each cut, the tensors that the example left in each local variable."""
    behind: Sequence[Collection[str]] = ((),)
    """For each stage, the buffers that only earlier ones hold."""
    unusual: dict[Hashable, set[int]] = field(default_factory=dict)
    """For some paths through a stage, the slots that are not in the example's variables at its end."""


def run_stage(split: SplitSpec, stage: int, clone: Clone, x: Any) -> Any:
    """The trace at the stage's end or, for the last stage, the module's output."""
    mode = ReplayMode(split, clone, stage, x if stage else None)
    try:
        output = mode.finish(mode.forward(x))
    except _Stop as stop:
        output = stop.args[0]
    if split.behind[stage] and (lost := mode.assigned_buffers().intersection(split.behind[stage])):
        raise not_in_example(f"assigned the buffer {min(lost)!r}")
    return output


class _Stop(BaseException):
    """Leaves the module's forward, with the trace. Its `except Exception` clauses let this pass."""


class ReplayMode(TorchFunctionMode):
    """One stage's pass through the module's forward."""

    def __init__(self, split: SplitSpec, clone: Clone, stage: int, packed: PackedTrace | None) -> None:
        super().__init__()
        self.split, self.clone, self.stage = split, clone, stage
        self._is_replaying, self._is_last = stage > 0, stage == len(split.ahead)
        self._has_grad, self._is_transformed = torch.is_grad_enabled(), is_transformed()
        self._numbers = {id(clone.modules[number]): number for number in split.paths}
        for table in clone.lazy_tables.values():
            table.fill()
        self.trace, self._read_again = ForwardTrace(clone, packed), list[Tensor]()
        self._buffers: dict[str, Tensor] = {}

    def forward(self, microbatch: Any) -> Any:
        for module in map(self.clone.modules.__getitem__, self.split.paths):
            module.__class__ = _traced_class(type(module))  # type: ignore[arg-type]
        if self._is_replaying:
            args, kwargs, had_grad = self.trace.replay(_INPUTS)
        else:
            args, kwargs = self.split.arguments(microbatch)
            self.trace.record(_INPUTS, "", (args, kwargs, had_grad := self._has_grad))
            self.trace.draws.resume()
        # The path may depend on this mode. The code that would put it back may lie beyond the stage's end.
        with torch.set_grad_enabled(self._has_grad or had_grad), self:
            return self.clone.root(*args, **kwargs)

    def finish(self, output: Any) -> Any:
        self.arrive(_END, None, [output])
        if self._is_replaying:
            raise other_path(f"it ended before {self.trace.stopped_at!r}, where the stage before stopped")
        return output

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
        self.arrive(name, number, leaves)
        is_traced = self._is_replaying or not self._is_last  # No stage replays the last one's own events.
        if number not in self.split.opened:
            call = partial(func, *args, **kwargs)
            return self.event(name, number, leaves, call) if is_traced else call()
        if is_traced:
            self.trace.replay(name) if self._is_replaying else self.trace.record(name, "", None)
        with self:
            return func.__wrapped__(*args, **kwargs)

    def event(self, name: str, number: int | None, leaves: list[Any], call: Callable[[], Any]) -> Any:
        """Replay an operation or a child's call, or make and record it."""
        (trace := self.trace).note_arguments(leaves)
        trace.latest_child = trace.latest_child if number is None else name
        # A call with no tensor on either side, such as that of no_grad, is made in every stage.
        is_event = number is not None or any(isinstance(leaf, Tensor) for leaf in leaves)
        captured = {} if number is None else captured_outputs()
        if self._is_replaying:
            output = (
                trace.replay(name, _numbers_in(leaves)) if is_event or trace.expected() == name else call()
            )
            for key, items in trace.replay(_CAPTURED).items() if captured else ():
                captured[key] += items
            return output
        lengths, output = {key: len(items) for key, items in captured.items()}, call()
        if is_event or tensors_in(output):
            trace.record(name, _numbers_in(leaves), output)
        if captured:
            trace.record(_CAPTURED, "", {key: captured[key][n:] for key, n in lengths.items()})
        if number is not None:
            trace.draws.resume()
        return output

    def assigned_buffers(self) -> set[str]:
        """Those that the module has replaced since this was last asked."""
        before, self._buffers = self._buffers, read_buffers(self.clone)
        return {name for name in before | self._buffers if before.get(name) is not self._buffers.get(name)}

    def variables(self, arguments: list[Any]) -> list[tuple[str, int]]:
        """The running forward's local variables, with the slot of each tensor in them."""
        # No variable need hold the next event's arguments, or the left side of `scale[n] * layer(x)`.
        held = [("an unread result", slot) for slot in self.trace.unread()]
        values = [("an argument", arguments)]
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is ReplayMode.forward.__code__ or frame.f_code is ReplayMode.finish.__code__:
                break
            if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
                values += [(f"{frame.f_code.co_qualname}.{name}", x) for name, x in frame.f_locals.items()]
        held += [(where, self.trace.slot_of(x)) for where, value in values for x in batch_tensors(value)]
        return [(where, slot) for where, slot in held if slot is not None]

    def arrive(self, name: str, number: int | None, leaves: list[Any]) -> None:
        """Before an event: take over if the stage before stopped here, and stop if it is a later stage's."""
        trace, split = self.trace, self.split
        if self._is_replaying and trace.expected() is None and name == trace.stopped_at:
            self._is_replaying = False
            torch.set_grad_enabled(self._has_grad and torch.is_grad_enabled())
            trace.end_replay()
            self._buffers = read_buffers(self.clone) if split.behind[self.stage] else {}
        if trace.untraced.stale:
            trace.untraced.refuse_stale(batch_tensors(leaves))
        if self._is_replaying or self._is_last:
            return
        trace.draws.pause(trace.position)
        needs = [trace.names.get(id(leaf)) for leaf in leaves] if number is None else [number]
        if name == _END or any(need in split.ahead[self.stage] for need in needs):
            wanted = {*map(trace.slot_of, self._read_again), *self._unusual(name, leaves)}
            raise _Stop(trace.pack(name, self.stage, split.last_use, wanted))

    def _unusual(self, name: str, leaves: list[Any]) -> set[int]:
        """A tensor may have taken the place of one that the example made, as where dropout is off."""
        keys, usual, known = self.trace.keys, self.split.variables[self.stage], self.split.unusual
        if (slots := known.get(path := (self.stage, name, self.trace.latest_child, *keys))) is None:
            if len(known) >= _MOST_PATHS:
                known.clear()
            slots = known[path] = {x for where, x in self.variables(leaves) if (where, keys[x]) not in usual}
        return slots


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
