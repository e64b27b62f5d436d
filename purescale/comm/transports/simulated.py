"""All ranks in one process, as threads that take turns, under NCCL's rules at their strictest.

Each rank has one queue for all its groups, and only the call at its head makes progress. Nothing is buffered:
a call ends once its peers, and theirs in turn, all have their side of it at the head of their queues.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import starmap
from threading import current_thread
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend, Engine, RecordedCall
from purescale.comm.devices import make_current
from purescale.comm.failure import describe_failure, mismatch
from purescale.comm.group import COMBINE, Call, CollectiveError, Group, Wait, as_bytes
from purescale.comm.private import shared_forward_ad_level
from purescale.comm.transports.scheduler import Scheduler
from purescale.trees.generators import ambient_generators

T = TypeVar("T")
POISON = 0xFF  # NaN in every floating type, -1 in signed integers


def simulate(fn: Callable[[Backend], T], seeds: Sequence[int], device: torch.device) -> list[T]:
    """Run `fn` on one simulated rank for each seed."""
    simulation = _Simulation(fn, seeds, device)
    with shared_forward_ad_level():
        simulation.scheduler.run(simulation.stuck)
    for rank, error in simulation.errors.items():
        raise CollectiveError(describe_failure(rank, error)) from error
    if not simulation.has_raised and any(simulation.queues):
        raise CollectiveError(simulation.stuck("A call was started that its peers never joined."))
    return [simulation.results[rank] for rank in range(len(seeds))]


def _on_host(result: Any) -> Any:
    """As from real processes. Tensors that are one stay one."""
    moved = {id(x): x.cpu() for x in optree.tree_leaves(result) if isinstance(x, Tensor) and x.is_cuda}
    return optree.tree_map(lambda x: moved.get(id(x), x), result) if moved else result


class _InFlight:
    """A call in flight: it works on copies of its inputs, and watches the caller's tensors until the wait."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.arrived: list[Tensor] | None = None
        """Once the call has ended: what each receive gets, or all ranks' inputs, in a list they share."""
        reads, self._writes = call.memory()
        self.values = [x.clone() for x in reads]
        for x in self._writes:
            as_bytes(x).fill_(1 if x.dtype == torch.bool else POISON)
        watched = [as_bytes(x) for x in {*reads, *self._writes} if x.numel()]
        self._watched = [(x, x.clone()) for x in watched]
        self._synchronize()

    def is_untouched(self) -> bool:
        return all(starmap(torch.equal, self._watched))

    def deliver(self, arrived: list[Tensor]) -> None:
        call = self.call
        if call.uneven:
            for target, value in zip(self._writes, arrived, strict=True):
                target.copy_(value)
        elif call.output.numel():
            if len(arrived) > 1:
                # The first rank to wait works the result out for all. Autocast leaves joined bytes alone.
                whole = reduce(COMBINE[call.op], arrived) if call.op else torch.cat([*map(as_bytes, arrived)])
                self._synchronize()
                arrived[:] = [whole.view(call.output.dtype)]
            start = call.group.rank * len(call.output) if call.kind == "reduce_scatter" else 0
            call.output.copy_(arrived[0][start : start + len(call.output)])
        self._synchronize()

    def _synchronize(self) -> None:
        """A call's copies are made, read and freed on whichever streams its ranks use."""
        if self.call.input.is_cuda:
            torch.cuda.synchronize(self.call.input.device)


class _Simulation:
    """The ranks' queues of calls, and how each rank has ended."""

    def __init__(self, fn: Callable[[Backend], Any], seeds: Sequence[int], device: torch.device) -> None:
        self._fn, self._seeds, self._device = fn, seeds, device
        self._everyone = tuple(range(len(seeds)))
        self.queues = [deque[_InFlight]() for _ in self._everyone]
        self.results: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}  # by rank, first to last
        self.has_raised = False
        self._failure = ""
        self.scheduler = Scheduler(device)
        for rank in self._everyone:
            self.scheduler.add(rank, self._live)

    def _live(self, rank: int) -> None:
        record: list[RecordedCall] = []
        engine = Engine(self._device, lambda ranks: _SimulatedGroup(ranks, rank, self, record), record)
        try:
            make_current(self._device)
            for generator in ambient_generators(self._device):
                generator.seed(self._seeds[rank])
            # A GPU's backward would otherwise run on one thread for all ranks, and block it in a collective.
            with torch.autograd.set_multithreading_enabled(False):
                result = self._fn(Backend(engine, self._everyone))
            length = len(record)
            engine.checks.require()
            del record[length:]  # It is of the function's own calls.
            self.results[rank] = result if self._device.type == "cpu" else _on_host(result)
        except BaseException as error:
            self.errors[rank] = error

    def post(self, rank: int, pending: _InFlight) -> None:
        self.queues[rank].append(pending)
        fresh_heads = {rank} if len(self.queues[rank]) == 1 else set()
        while fresh_heads and not self._failure:
            party: dict[int, _InFlight] = {}
            if self._gather_party(fresh := min(fresh_heads), party):
                _hand_over(party)
                for me in party:
                    self.queues[me].popleft()
                fresh_heads.update(party)
            else:  # These all lack one call. To ask each again would cost the square of the ranks.
                fresh_heads -= {fresh, *party}

    def _gather_party(self, rank: int, party: dict[int, _InFlight]) -> bool:
        """Collect the calls that end together with `rank`'s first. True if all are first, and match."""
        if not self.queues[rank]:
            return False
        party[rank], unchecked = self.queues[rank][0], [rank]
        while unchecked:
            call = party[me := unchecked.pop()].call
            group = call.group
            # In a collective each rank need only ask the next, as that one does in turn.
            for peer in call.flows if call.uneven else [(group.rank + 1) % group.size]:
                queue = self.queues[other := group.ranks[peer]]
                theirs = queue[0].call if queue else None
                if theirs is None or theirs.group.ranks != group.ranks:
                    return False
                if (signature := theirs.signature_with(group.rank)) != call.signature_with(peer):
                    if signature:  # Else that call is with others, and this one may be next.
                        self._fail(mismatch(me, call.signature_with(peer), other, signature))
                    return False
                if other not in party:
                    party[other] = queue[0]
                    unchecked.append(other)
        return True

    def stuck(self, reason: str) -> str:
        """Fail with the first two calls that meet and differ, or else for `reason`."""
        for rank in self._everyone:
            self._gather_party(rank, {})
        return self._fail(reason)

    def _fail(self, reason: str) -> str:
        """Make every wait raise from now on, with the first reason and what each rank was doing."""
        self._failure = self._failure or "\n".join([reason, *map(self._describe, self._everyone)])
        return self._failure

    def _describe(self, rank: int) -> str:
        queue, state = self.queues[rank], ["has returned"] if rank in self.results else []
        state += [f"has raised {type(self.errors[rank]).__name__}"] if rank in self.errors else []
        state += [f"is in {queue[0].call}"] if queue else []
        state += [f"has {len(queue) - 1} more queued, next {queue[1].call}"] if len(queue) > 1 else []
        return f"  rank {rank} {', and '.join(state) or 'has no call pending'}"

    def wait(self, rank: int, pending: _InFlight) -> None:
        if pending.arrived is None and not self._failure:
            if self._device.type == "cuda" and current_thread() is not self.scheduler.threads[rank]:
                raise CollectiveError(
                    f"Simulated rank {rank} waits for its peers on autograd's thread for the GPU, which they "
                    "need too. torch.inference_mode(False) turns that thread on: inside it, run backward "
                    "under torch.autograd.set_multithreading_enabled(False)."
                )
            self.scheduler.wait(rank, lambda: pending.arrived is not None or self._failure)
        if not pending.is_untouched():
            self._fail(f"rank {rank} wrote to a tensor of {pending.call} before waiting for it.")
        elif pending.arrived is not None:
            return pending.deliver(pending.arrived)
        self.has_raised = True
        raise CollectiveError(self._failure)


def _hand_over(party: dict[int, _InFlight]) -> None:
    """Give each call of a party the values that the others sent it."""
    inputs = [x for rank in sorted(party) for x in party[rank].values]
    sent: dict[tuple[int, int], deque[Tensor]] = defaultdict(deque)
    for each in party.values():
        for (peer, _), x in zip(each.call.uneven[0], each.values, strict=True) if each.call.uneven else ():
            sent[each.call.group.rank, peer].append(x)
    for each in party.values():
        uneven, rank = each.call.uneven, each.call.group.rank
        each.arrived = [sent[peer, rank].popleft() for peer, _ in uneven[1]] if uneven else inputs
        each.values = []


class _SimulatedGroup(Group):
    def __init__(
        self, ranks: tuple[int, ...], me: int, world: _Simulation, record: list[RecordedCall]
    ) -> None:
        super().__init__(ranks, ranks.index(me))
        self._me, self._world, self._record = me, world, record

    def start(self, call: Call) -> Wait:
        self._world.post(self._me, pending := _InFlight(call))
        return recorded(self._record, call, partial(self._world.wait, self._me, pending))


def recorded(record: list[RecordedCall], call: Call, finish: Wait) -> Wait:
    """Note that a call has started, and later that it is waited for."""
    record.append(start := RecordedCall("start", call.kind, call.label, call.group.ranks, _sent(call)))

    def wait() -> None:
        record.append(start._replace(phase="wait", bytes=0))
        finish()

    return wait


def _sent(call: Call) -> int:
    """The bytes that this rank sends. An all-reduce counts as a reduce-scatter, then an all-gather."""
    if call.uneven:
        return sum(x.nbytes for _, x in call.uneven[0])
    rank, size = call.group.rank, call.group.size
    sent = (size - 1) * min(call.input.nbytes, call.output.nbytes) * (call.src in (-1, rank))
    return 2 * sent // size if call.kind == "all_reduce" else sent
