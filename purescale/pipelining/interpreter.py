"""The one interpreter: it runs a device's program, for any schedule."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from purescale.gradients.accumulation import LossAccumulator, Outcome
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.buffers import BufferUpdates, call_with_buffers, share_faults
from purescale.gradients.calls import LossCall
from purescale.gradients.losses.finding import call_stage
from purescale.modules.writes import differs
from purescale.pipelining.backward import Gradients, StageGraph
from purescale.pipelining.base import PipelineBase
from purescale.pipelining.leaves import LeafWeights
from purescale.pipelining.messages import VOID, StageMessage, message_of
from purescale.pipelining.program import Address, SendRecv, Step, broadcast_buffers
from purescale.pipelining.timing import Timer
from purescale.schedules import Action
from purescale.trees.devices import to_device


@dataclass
class Interpreter:
    """One call's state on one device. It has `leaves` for each of its stages, and a batch for each update."""

    pipeline: PipelineBase
    call: LossCall
    leaves: Mapping[int, LeafWeights]
    batches: dict[int, CutBatch]
    has_backward: bool = True
    timer: Timer = None

    def __post_init__(self) -> None:
        self._stages, self._p2p = self.pipeline.stages, self.pipeline.p2p
        self._p2p.begin(self.call.path, self.has_backward, self.batches.get(0))
        self._messages: dict[Address, StageMessage] = {}
        self._graphs: dict[tuple[int, int], tuple[StageGraph, Tensor | None]] = {}
        self._accumulators: dict[int, LossAccumulator] = {}
        self._updates: dict[int, BufferUpdates] = {}
        self._done: Counter[tuple[str, int]] = Counter()
        for stage in self.pipeline.own_stages:
            if self.call.buffers and (names := self._stages[stage].buffers):
                own = {name: to_device(self.call.buffers[name], self.call.backend.device) for name in names}
                self._updates[stage] = BufferUpdates(self.call, own)

    def run(self, program: Iterable[Step]) -> None:
        for step in program:
            self._step(step)
        self._p2p.drain()

    def result(self, update: int) -> Outcome:
        outcome: Outcome = self._messages["result", len(self._stages) - 1, update].value(copy=True)
        return outcome

    def shared_buffers(self) -> dict[str, Tensor] | None:
        """Every stage's buffers, as one process would have them, if the call was given any."""
        if (given := self.call.buffers) is None:
            return None
        holders = [number for number, stage in enumerate(self._stages) if stage.buffers]
        for stage, updates in self._updates.items():
            self._messages["buffers", stage, 0] = message_of(dict(updates.finish()))
        self.run(broadcast_buffers(self.pipeline.schedule, holders, self.pipeline.pipe.rank))
        share_faults(self.call, self._updates.values())
        found, changes, device = dict[str, Tensor](), dict[str, Tensor](), self.call.backend.device
        for stage in holders:
            for name, buffer in self._messages.pop(("buffers", stage, 0)).value(copy=True).items():
                for copy in (found[name], buffer) if name in found else ():
                    has_changed = to_device(differs(to_device(given[name], device), copy), device)
                    changes[name] = has_changed | changes.get(name, False)
                found[name] = buffer
        fns = [fn for stage in holders if hasattr(fn := self._stages[stage].fn, "note_buffers")]

        def finish(call: LossCall) -> None:
            if changes:
                call.check("shared buffers", torch.stack([*changes.values()]), partial(_written, [*changes]))
            for fn in fns:
                fn.note_buffers(given, found)

        self.call.afterwards.append(finish)
        return {**given, **found}

    def _step(self, step: Step) -> None:
        match step:
            case Action():
                was_refused = self.call.vote.problem is not None
                try:
                    with self.timer(step) if self.timer and self.has_backward else nullcontext():
                        self._act(step)
                except Exception as error:
                    self._p2p.is_out_of_step = self.pipeline.pipe.size > 1
                    error.add_note(f"The pipeline was running {step}.")
                    raise
                if self.call.vote.problem is not None and not was_refused:
                    self.call.vote.problem += f"\nThe pipeline was running {step}."
            case "start", SendRecv(address, source, _) as transfer:
                is_for_all = address[0] in ("result", "buffers")
                take = self._messages.__getitem__ if is_for_all else self._messages.pop
                self._p2p.start(transfer, take(address) if source == self.pipeline.pipe.rank else None)
            case "wait", SendRecv(address, _, _) as transfer:
                if (message := self._p2p.wait(transfer)) is not None:
                    self._messages[address] = message

    def _act(self, action: Action) -> None:
        kind, stage, number = action
        self.call.draws.seed(self.call.rows.rank, number, stage, *[kind] * (kind != "F"))
        (self._forward if kind == "F" else self._backward)(action)

    def _forward(self, action: Action) -> None:
        call, (_, stage, number) = self.call, action
        update, index = divmod(number, call.objective.microbatches)
        batch, leaves, is_last = self.batches[update], self.leaves[stage], stage == len(self._stages) - 1
        runs, message = call.runs(batch, index), VOID
        if is_last and update not in self._accumulators:
            self._accumulators[update] = call.accumulator(batch)
        with call.forward(leaves.session, leaves.wholes.values(), batch, index, stage) as scope:
            graph, output, updates = StageGraph(leaves, scope), None, self._updates.get(stage)
            address: Address = "activation", stage, number
            x = graph.input_from(self._messages.pop(address)) if stage else None
            if runs:
                x = x if stage else graph.read_only(batch[index])
                fn, weights = self._stages[stage].fn, leaves.named(self._stages[stage].names)
                fn = fn if updates is None else getattr(fn, "with_buffers", fn)
                output, _ = call_with_buffers(call_stage, scope, fn, weights, x, updates)
                call.caller.refuse_lost_gradient(output, own=(leaves.weights, x))
            if runs and is_last:
                fn, inputs = call.loss_fn(leaves.session), (output, graph.read_only(batch[index]))
                loss = scope.call(fn, *inputs)
                call.caller.refuse_lost_gradient(loss, own=output)
                output = self._accumulators[update].add(loss, scope, fn, *inputs)
                leaves.session.reach.note(output)
            message = graph.message_for(output, updates.latest.values() if updates else (), is_loss=is_last)
        if self.has_backward:
            self._graphs[stage, number] = graph, self._accumulators[update].seed() if is_last else None
        if not is_last:
            self._messages["activation", stage + 1, number] = VOID if call.path.skips else message
        elif self._completes("F", update):
            outcome = self._accumulators.pop(update).finish(call.space.layout.scalar_dtype)
            self._messages["result", stage, update] = message_of(outcome)

    def _backward(self, action: Action) -> None:
        kind, stage, number = action
        is_last = kind != "I" and self._completes("B", stage)
        graph, seed = self._graphs[stage, number] if kind == "I" else self._graphs.pop((stage, number))
        grads: Gradients = [], []  # What a refused pass hands on, if it stops short.
        with self.call.backward(self.leaves[stage].session, graph.scope, kind, is_last=is_last):
            if kind == "W":
                graph.backward_weights()
            else:
                address: Address = "gradient", stage, number
                given: Any = self._messages.pop(address).value() if seed is None else ([seed], [])
                grads = graph.backward(given or grads, is_whole=kind == "B")
        if stage and kind != "W":
            self._messages["gradient", stage - 1, number] = message_of(grads)

    def _completes(self, kind: str, number: int) -> bool:
        """Count a microbatch, and say whether it is the last of its update."""
        self._done[kind, number] += 1
        return self._done[kind, number] % self.call.objective.microbatches == 0


def _written(names: list[str], changes: list[bool]) -> str | None:
    name = next(compress(names, changes), None)
    return name and (
        f"the buffer {name!r} is written, and several stages each have a copy. "
        "Cut where one stage holds all its uses"
    )
