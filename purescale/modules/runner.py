"""One call of a module, or of a pipeline stage cut from it. What it changes is harmless, or refused."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from purescale.comm.scope import LOSS_SCOPE, refuse
from purescale.modules.attributes import Place
from purescale.modules.buffers import Lender, read_buffers
from purescale.modules.changes import NOT_KEPT, Baseline, Trial, Watch, to_keep, value_at
from purescale.modules.cloner import Clone, Cloner, Tensors
from purescale.modules.precision import for_inputs
from purescale.modules.private import in_fake_mode
from purescale.modules.state import SMALL
from purescale.modules.weights import Weight, value_of
from purescale.modules.writes import WROTE_WEIGHT, require_unchanged
from purescale.trees.devices import to_device
from purescale.trees.outline import join
from purescale.trees.params import NO_ARRIVALS, Arrivals, Precision
from purescale.trees.private import is_transformed
from purescale.trees.templates import ATOMS, Opaque

Work: TypeAlias = Callable[[Clone, Any], Any]


class ModuleCall(NamedTuple):
    weights: Tensors
    inputs: Any
    device: torch.device
    precision: Precision | None
    stand_ins: Tensors = MappingProxyType({})
    """For the weights and buffers of other stages."""
    arrivals: Arrivals = NO_ARRIVALS

    def copies(self, buffers: Tensors) -> dict[str, Tensor]:
        return {name: to_device(buffer, self.device, copy=True) for name, buffer in buffers.items()}

    def clone(self, cloner: Cloner, buffers: Tensors) -> Clone:
        """One that is complete, and has its own copy of the buffers."""
        others = {**self.stand_ins, **self.copies(buffers)}
        return cloner.clone(self.weights, others, self.device, self.precision, (), self.arrivals)


class Runner(Opaque):
    """Does `work(clone, inputs)` on a new clone in each call."""

    def __init__(self, cloner: Cloner, work: Work, buffers: Collection[str], advice: str) -> None:
        """`buffers` names those that it holds, and `advice` says how its caller passes them."""
        self.cloner, self._work, self._advice = cloner, work, advice
        self._buffers = Lender({name: cloner.buffers[name] for name in buffers})
        self._constants = Lender(cloner.snapshot.rebuilt.constants)
        self._harmless: dict[Place, int] = {}
        self._lazy = cloner.snapshot.may_be_lazy
        self._kinds: set[object] = set()
        """Those of the calls that have passed. The first of each kind may wait for the device."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.cloner, self._work, list(self._buffers.originals), self._advice)

    def run(self, call: ModuleCall) -> Any:
        """The result of a call that should only read the module's buffers."""
        lent, is_new = self._buffers.lend(call.device), self._is_new(call)
        output, clone = self._run(call, lent, is_new, given=None)
        after = read_buffers(clone) if self.cloner.snapshot.buffer_names else {}
        suspects = {name: lent[name] for name in self._buffers.take_back(lent, call.device, is_new)}
        for name in self.cloner.snapshot.persistent.difference(call.stand_ins):
            if after.get(name) is not lent.get(name):
                suspects[name] = after.get(name)
        for name, buffer in suspects.items():
            problem = f"the module wrote to its buffer {name!r}. {self._advice}"
            if buffer is None or name not in lent:
                refuse(problem)
            else:
                before = to_device(self._buffers.originals[name], buffer.device)
                require_unchanged(before, buffer, problem, may_wait=is_new)
        if lent:
            self.cloner.own_buffers.require_current(may_wait=is_new)
        self.cloner.own_buffers.compare_among_ranks()
        self._pass(call)
        return output

    def run_with_buffers(self, call: ModuleCall, buffers: Tensors) -> tuple[Any, dict[str, Tensor]]:
        """The result, and the buffers afterwards. Those that were passed stay as they are."""
        output, clone = self._run(call, call.copies(buffers), self._is_new(call), given=buffers)
        after = {name: value_of(x) for name, x in read_buffers(clone).items() if name not in call.stand_ins}
        self._pass(call)
        # A checkpoint inside the module would move the clone's statistics again in backward.
        return output, {k: v.detach().clone() if v.numel() <= SMALL else v.detach() for k, v in after.items()}

    def _is_new(self, call: ModuleCall) -> bool:
        return (call.device, torch.is_grad_enabled()) not in self._kinds or is_transformed()

    def _pass(self, call: ModuleCall) -> None:
        self._kinds.add((call.device, torch.is_grad_enabled()))

    def _run(
        self, call: ModuleCall, buffers: Tensors, is_new: bool, given: Tensors | None
    ) -> tuple[Any, Clone]:
        """`buffers` are copies: of those that were `given`, or else of the module's own."""
        cloner, history = self.cloner, self.cloner.history
        call = call._replace(precision=for_inputs(call.precision, call.inputs)) if call.precision else call
        constants = self._constants.lend(None)
        others = {**call.stand_ins, **buffers, **constants}
        # The first call waits for all weights, and learns which tables Python reads.
        if is_new:
            call.arrivals.wait(call.weights.values())
        lazy = () if is_transformed() else self._lazy
        clone = cloner.clone(call.weights, others, call.device, call.precision, lazy, call.arrivals)
        if settings := cloner.original.changed_settings(cloner.snapshot):
            history.left.update(settings)
            history.settings.update(settings.keys())
        places = [x for x in list(history.left) if self._harmless.get(x) != history.settings[x]]
        watch = Watch(clone, places, call.inputs) if places else None
        # Under a mode, compiled modules would compile once more.
        guard = cloner.original.guard(call.weights.values()) if is_new and not cloner.compiled else None
        is_on_original = isinstance(next(iter(call.weights.values()), None), nn.Parameter)
        if (scope := LOSS_SCOPE.get()) is not None and not is_on_original:
            scope.originals.add(cloner.original)
        baseline = Baseline(clone)
        try:
            with guard or nullcontext():
                output = clone.run(partial(self._work, clone, call.inputs))
        finally:
            if watch is not None:
                watch.running.clear()
        self._lazy -= {n for n, table in clone.lazy_tables.items() if table.is_traced or not table.is_seen}
        self._check_weights(clone, call.weights, is_new)
        if watch is not None:
            self._check_reads(watch, call, self._buffers.originals if given is None else given)
        written = self._constants.take_back(constants, None, is_new)
        for place in (*baseline.changes(), *map(cloner.snapshot.rebuilt.holders.__getitem__, written)):
            self._note_change(clone, place, given is not None)
        return _plain(output), clone

    def _check_weights(self, clone: Clone, names: Collection[str], is_new: bool) -> None:
        left_off = self.cloner.history.left_off
        for name in names:
            weight = clone.tensors[name]
            if not isinstance(weight, Weight) or not ((cell := weight._cell).is_touched or name in left_off):
                continue
            if cell.is_written:
                if type(live := cell.live) is Tensor and live.is_cuda and not is_transformed():
                    live.data.record_stream(torch.cuda.current_stream())  # A side stream may have made it.
                require_unchanged(cell.given, cell.live, WROTE_WEIGHT.format(name), may_wait=is_new)
            cell.note_toggle()
            is_left_off = cell.required_grad and not cell.requires_grad
            would_differ = (is_left_off and cell.is_used_on) or (name in left_off and cell.is_used_as_given)
            if would_differ and torch.is_grad_enabled():
                refuse(_LEFT_OFF.format(name))
            if is_left_off:
                left_off.add(name)

    def _note_change(self, clone: Clone, place: Place, keeps_buffers: bool) -> None:
        submodule, left = clone.snapshot.submodules[place[0]], self.cloner.history.left
        value, attribute = value_at(clone, place), place[1]
        buffer = submodule.buffers.get(attribute)
        if name := submodule.parameters.get(attribute):
            if value is not clone.tensors[name]:
                refuse(_REPLACED.format(join(submodule.path, attribute)))
        elif buffer and (keeps_buffers or buffer in clone.snapshot.persistent):
            pass
        elif place not in left or type(value) in ATOMS:
            left[place] = to_keep(value)

    def _check_reads(self, watch: Watch, call: ModuleCall, buffers: Tensors) -> None:
        cloner, history = self.cloner, self.cloner.history
        for place in watch.first_set.difference(watch.first_read).intersection(history.left):
            if type(history.left[place]) not in ATOMS:
                history.left[place] = NOT_KEPT
        if is_transformed() or call.device.type == "meta" or in_fake_mode():
            return
        trial = Trial(partial(call.clone, cloner, buffers), self._work, dict(history.left))
        for place, readers in watch.first_read.items():
            if not trial.matters(place, readers):
                self._harmless[place] = history.settings[place]
                continue
            submodule = cloner.snapshot.submodules[place[0]]
            name = f"{submodule.cls.__name__}'s attribute {join(submodule.path, place[1])!r}"
            refuse((_SET_OUTSIDE if place in history.settings else _LOST).format(name))


def _plain(output: Any) -> Any:
    return tuple(map(value_of, output)) if type(output) is tuple else value_of(output)


_REPLACED = (
    "the module replaced its parameter {0!r}, and the change would be lost. Assign it before ps.functional, "
    "or keep the new tensor in a local variable"
)
_LEFT_OFF = (
    "the module uses the weight {0!r} with gradients, but also leaves its requires_grad off, which would be "
    "lost. Turn it on again before forward ends, or select it with frozen="
)
_LOST = (
    "{0} is changed by one call and read by a later one, but each call starts from the module as it was "
    "given to ps.functional. Make it a buffer, and call apply.with_buffers; or pass it as an argument"
)
_SET_OUTSIDE = (
    "{0} was changed on the module that ps.functional was given, which apply does not follow. Call "
    "ps.functional again while it has that value, and keep an apply for each; or pass it as an argument"
)
