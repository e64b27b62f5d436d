"""One rank of a job of any size, whose peers are taken to say what it says.

A pipeline's devices differ, and learn the shapes of their inputs from each other. So once the rank makes a
pipeline, that pipeline's other ranks run too, as threads that take turns. Each stands for its whole stage.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purescale.comm.backend import Backend, Engine, RecordedCall
from purescale.comm.group import COMBINE, Call, CollectiveError, Group, Wait
from purescale.comm.transports.scheduler import Scheduler
from purescale.comm.transports.simulated import recorded
from purescale.trees.dry import SMALL_BYTES, has_values, lose_values
from purescale.trees.private import unwatched

Mail = dict[tuple[int, int, int], Tensor | None]
"""What one group's ranks have sent: by sender, receiver and place in line. None holds no data."""


class _Over(BaseException):
    """Ends the ranks that ran only for the sake of the first."""


class DryWorld:
    """Runs `fn` as one rank."""

    def __init__(self, fn: Callable[[Backend], Any], size: int) -> None:
        self._fn, self._everyone = fn, tuple(range(size))
        self._scheduler = Scheduler(torch.device("cpu"))
        self._ending: BaseException | None = None
        self.pipeline: tuple[int, ...] = ()
        self.in_pipeline: set[int] = set()
        """The ranks that have come to it. Until then each is on its own, as the first one was."""
        self.mail: dict[tuple[int, ...], Mail] = defaultdict(dict)

    def run(self, rank: int) -> Any:
        self._first = rank
        self._scheduler.add(rank, self._live)
        self._scheduler.run(self._fail)
        if self._ending and not isinstance(self._ending, _Over):
            raise self._ending
        return self._result

    def join_pipeline(self, me: int, ranks: tuple[int, ...]) -> None:
        if not self.pipeline:
            self.pipeline = ranks
            for rank in set(ranks) - {me}:
                self._scheduler.add(rank, self._live)
        if ranks != self.pipeline:
            raise ValueError("A dry run's pipelines must lie on the same ranks: make one run for each mesh.")
        self.in_pipeline.add(me)

    def wait(self, me: int, condition: Callable[[], object]) -> None:
        self._scheduler.wait(me, lambda: self._ending or condition())
        if self._ending:
            raise self._ending

    def _live(self, rank: int) -> None:
        record: list[RecordedCall] = []
        engine = Engine(torch.device("cpu"), lambda ranks: _DryGroup(ranks, rank, self, record), record)
        try:
            result = None if self._ending else self._fn(Backend(engine, self._everyone))
            if rank == self._first:
                self._result, self._ending = result, _Over()
        except BaseException as error:
            if not self._ending and rank != self._first:
                error.add_note(f"That was on rank {rank}, which is in the same pipeline.")
            self._ending = self._ending or error

    def _fail(self, reason: str) -> None:
        self._ending = CollectiveError(f"{reason} Ranks {sorted(self._scheduler.waiting)} are waiting.")


class _DryGroup(Group):
    def __init__(self, ranks: tuple[int, ...], me: int, world: DryWorld, record: list[RecordedCall]) -> None:
        super().__init__(ranks, ranks.index(me))
        self._me, self._world, self._record, self._mail = me, world, record, world.mail[ranks]
        self._sent, self._expected, self._is_alone = Counter[int](), Counter[int](), True
        self._set_stand_ins(np.full(self.size, self.rank))

    def join_pipeline(self) -> None:
        self._world.join_pipeline(self._me, self.ranks)

    def start(self, call: Call) -> Wait:
        if self._is_alone and self._me in self._world.in_pipeline:
            self._meet_pipeline()
        sends, recvs = call.uneven or ([(peer, call.input) for peer in self._running],) * 2
        arrivals = []
        with unwatched():
            for peer, x in (pair for pair in sends if pair[0] in self._running):
                self._sent[peer] += 1
                is_text = x.dtype in (torch.uint8, torch.int64) and has_values(x)
                is_read = is_text or x.untyped_storage().nbytes() <= SMALL_BYTES
                self._mail[self.rank, peer, self._sent[peer]] = x.clone() if is_read else None
        for peer, x in (pair for pair in recvs if pair[0] in self._running):
            self._expected[peer] += 1
            arrivals.append(((peer, self.rank, self._expected[peer]), x))

        def wait() -> None:
            self._world.wait(self._me, lambda: all(place in self._mail for place, _ in arrivals))
            values = [(value, x) for place, x in arrivals if (value := self._mail.pop(place)) is not None]
            with unwatched(), torch.autocast("cpu", enabled=False):
                for value, x in values if call.uneven else ():
                    x.copy_(value)
                if not call.uneven and len(values) == len(arrivals):
                    self._combine(call, torch.stack([value for value, _ in values]))
                for x in call.memory()[1]:
                    lose_values(x)

        return recorded(self._record, call, wait)

    def _combine(self, call: Call, values: Tensor) -> None:
        """End a collective, given the input of each rank that runs."""
        if call.kind == "all_gather":
            result = values[self._stand_ins]
        elif call.kind == "broadcast":
            result = values[self._stand_ins[call.src]]
        else:
            terms = [x * n for x, n in zip(values, self._counts, strict=True)] if call.op == "sum" else values
            result = reduce(COMBINE[call.op], terms)
        start = self.rank * len(call.output) * (call.kind == "reduce_scatter")
        call.output.copy_(result.flatten()[start : start + len(call.output)])

    def _meet_pipeline(self) -> None:
        self._is_alone, ranks, pipeline = False, np.array(self.ranks), np.array(self._world.pipeline)
        alike = pipeline[ranks // (pipeline[1] - pipeline[0]) % len(pipeline)]
        self._set_stand_ins(np.where(np.isin(alike, ranks), ranks.searchsorted(alike), self.rank))

    def _set_stand_ins(self, stand_ins: Any) -> None:
        """Each of the group's ranks is taken to say what the one at its place in `stand_ins` does."""
        running, self._stand_ins, counts = np.unique(stand_ins, return_inverse=True, return_counts=True)
        self._running: list[int] = running.tolist()
        self._counts: list[int] = counts.tolist()
