"""All ranks in one process, under NCCL's rules at their strictest.

Each rank has one queue for all its groups, and only the call at its head makes progress. Nothing is buffered:
a call ends once its peers, and theirs in turn, all have their side of it at the head of their queues.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import starmap
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.engine import Engine, Event
from purescale.comm.failure import describe_failure, launch_error, mismatch
from purescale.comm.group import COMBINE, Call, CollectiveError, Group, Wait, as_bytes
from purescale.comm.private import shared_forward_ad_level
from purescale.comm.turns import Turns

T = TypeVar("T")
POISON = 0xFF  # NaN in every floating type, -1 in signed integers


def simulate(fn: Callable[[Backend], T], seeds: Sequence[int], device: torch.device) -> list[T]:
    """Run `fn` on one simulated rank for each seed."""
    network = _Network(Turns(device, seeds), len(seeds))
    results: dict[int, T] = {}
    errors: list[CollectiveError] = []

    def body(rank: int) -> None:
        record: list[Event] = []
        engine = Engine(device, partial(_SimulatedGroup, network, rank, record), record)
        try:
            result = fn(Backend(engine, engine.group(tuple(range(len(seeds))))))
            engine.checks.require()
            results[rank] = result if device.type == "cpu" else _on_host(result)
            network.ended[rank] = "has returned"
        except BaseException as error:
            network.ended[rank] = f"has raised {type(error).__name__}"
            errors.append(launch_error(describe_failure(rank, error), error))

    with shared_forward_ad_level():
        network.turns.run(body, network.fail)
    if errors:
        raise errors[0]
    if not network.reported and any(network.queues):
        network.fail("A call was started that its peers never joined.")
        raise CollectiveError(network.failure)
    return [results[rank] for rank in range(len(seeds))]


def _on_host(result: Any) -> Any:
    """As from real processes. Tensors that are one stay one."""
    moved = {id(x): x.cpu() for x in optree.tree_leaves(result) if isinstance(x, Tensor) and x.is_cuda}
    return optree.tree_map(lambda x: moved.get(id(x), x), result) if moved else result


class _Pending:
    """A call in flight: it works on copies, and watches the caller's tensors until the wait."""

    def __init__(self, call: Call, group: Group) -> None:
        self.call = call
        self.group = group
        self.terms = call.terms(group.ranks, group.rank)
        self.done = False
        inputs = {id(x): x for _, x in call.sends}
        if call.own is not None:
            inputs[id(call.own)] = call.own
        copies = {key: x.clone() for key, x in inputs.items()}
        self.unsent: dict[int, deque[Tensor]] = defaultdict(deque)  # by global rank
        for peer, x in call.sends:
            self.unsent[group.ranks[peer]].append(copies[id(x)])
        self.arrived: list[tuple[int, Tensor, Tensor]] = []  # source, target, value
        if call.own is not None:
            self.arrived.append((group.ranks[group.rank], call.output, copies[id(call.own)]))
            if call.own.data_ptr() == call.output.data_ptr():
                del inputs[id(call.own)]
        self.watched = [(as_bytes(x), as_bytes(copies[key])) for key, x in inputs.items() if x.numel()]
        for x in {id(x): x for _, x in call.recvs if x.numel()}.values():
            poisoned = as_bytes(x).fill_(1 if x.dtype == torch.bool else POISON)
            self.watched.append((poisoned, poisoned.clone()))
        self._synchronize()

    @property
    def text(self) -> str:
        return self.call.describe(self.group.ranks)

    def untouched(self) -> bool:
        return all(starmap(torch.equal, self.watched))

    def deliver(self) -> None:
        if self.call.op:
            values = [value for _, _, value in sorted(self.arrived, key=lambda item: item[0])]
            self.call.output.copy_(reduce(COMBINE[self.call.op], values))
        else:
            for _, target, value in self.arrived:
                target.copy_(value)
        self._synchronize()

    def _synchronize(self) -> None:
        """A call's copies are made, read and freed on whichever streams its ranks use."""
        if self.call.input.is_cuda:
            torch.cuda.synchronize(self.call.input.device)


class _Network:
    def __init__(self, turns: Turns, size: int) -> None:
        self.turns = turns
        self.queues: list[deque[_Pending]] = [deque() for _ in range(size)]
        self.ended: dict[int, str] = {}
        self.failure = ""
        self.reported = False

    def post(self, rank: int, pending: _Pending) -> None:
        self.queues[rank].append(pending)
        fresh_heads = [rank] if len(self.queues[rank]) == 1 else []
        while fresh_heads and not self.failure:
            fresh_heads += self._advance(fresh_heads.pop())

    def _advance(self, rank: int) -> list[int]:
        """End the call at the head of `rank`'s queue if it can; return the ranks whose head changed."""
        party = self._party(rank)
        for me, mine in party.items():
            for peer, target in mine.call.recvs:
                src = mine.group.ranks[peer]
                mine.arrived.append((src, target, party[src].unsent[me].popleft()))
            self.queues[me].popleft().done = True
        return list(party)

    def _party(self, rank: int) -> dict[int, _Pending]:
        """The calls that end together with `rank`'s first, by rank. Empty until all are first, and match."""
        party = {rank: self.queues[rank][0]} if self.queues[rank] else {}
        unchecked = list(party.items())
        while unchecked:
            me, mine = unchecked.pop()
            for peer, terms in mine.terms.items():
                theirs = self.queues[peer][0] if self.queues[peer] else None
                if theirs is None or theirs.group.ranks != mine.group.ranks or me not in theirs.terms:
                    return {}
                if theirs.terms[me] != terms:
                    self.fail(mismatch(me, terms, peer, theirs.terms[me]))
                    return {}
                if peer not in party:
                    party[peer] = theirs
                    unchecked.append((peer, theirs))
        return party

    def fail(self, reason: str) -> None:
        """Make every wait raise from now on, with what each rank was doing."""
        lines = [reason]
        for rank, queue in enumerate(self.queues):
            state = [self.ended[rank]] if rank in self.ended else []
            state += [f"is in {queue[0].text}"] if queue else []
            state += [f"has {len(queue) - 1} more queued, next {queue[1].text}"] if len(queue) > 1 else []
            lines.append(f"  rank {rank} {', and '.join(state) or 'has no call pending'}")
        self.failure = self.failure or "\n".join(lines)

    def wait(self, rank: int, pending: _Pending) -> None:
        self.turns.wait_until(rank, lambda: pending.done or bool(self.failure))
        if not pending.untouched():
            self.fail(f"rank {rank} wrote to a tensor of {pending.text} before waiting for it.")
        elif pending.done:
            pending.deliver()
            return
        self.reported = True
        raise CollectiveError(self.failure)


class _SimulatedGroup(Group):
    def __init__(self, network: _Network, me: int, record: list[Event], ranks: tuple[int, ...]) -> None:
        super().__init__(ranks, ranks.index(me))
        self._network = network
        self._record = record

    def start(self, call: Call) -> Wait:
        me = self.ranks[self.rank]
        sent = sum(x.nbytes for _, x in call.sends)
        if call.kind == "all_reduce":
            sent = 2 * sent // self.size  # as a reduce-scatter, then an all-gather
        event = Event("start", call.kind, call.label, self.ranks, sent)
        self._record.append(event)
        pending = _Pending(call, self)
        self._network.post(me, pending)

        def wait() -> None:
            self._record.append(event._replace(phase="wait", bytes=0))
            self._network.wait(me, pending)

        return wait
