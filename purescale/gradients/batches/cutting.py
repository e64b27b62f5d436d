"""Cutting a batch into microbatches, in step with the other ranks."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, starmap
from typing import NamedTuple, Self

import torch
from torch import Tensor

from purescale.comm.agreement import raising_together
from purescale.comm.backend import Backend
from purescale.comm.group import Handle
from purescale.comm.scope import refuse
from purescale.gradients.batches.microbatches import Microbatches
from purescale.gradients.batches.rows import CUT_IT_YOURSELF, Batch
from purescale.trees.outline import PyTree, join

_NEVER = 1 << 62
_WANTS_GRADIENT = (
    "{} requires a gradient, but only the parameters get one. "
    "Make it inside the loss, from weights that are among the parameters, or pass its .detach()"
)


class _Vote(NamedTuple):
    """What a rank says of its batch. All learn the largest of each, so a least is negated."""

    has_failed: int
    parts: int
    asked: int
    is_idle: int
    minus_limit: int
    """The parts of a rank that cannot make an empty one."""
    items: int
    minus_items: int


Votes = tuple[_Vote, tuple[_Vote, list[PyTree]]]
"""This rank's, and its `memory`."""


class CutBatch:
    """This rank's microbatches, which differ by at most one row, or are those of a `Microbatches`.

    Every rank makes one and calls `agree`; its message goes from host to host. All then have the same `count`
    of microbatches, of which the last may be empty. Each is moved to the device when asked for.

    Args:
        count: The most parts to cut a batch into.
        is_scheduled: Whether there must be exactly `count`.
        runs_empty: Whether even the empty ones will be asked for.
        communicates: Whether they will be if any rank has rows.
        copies: Whether the batch's memory may be written before they have been used.
        check: It is given this, before it is cut. What it raises, all ranks raise.
        last: An earlier batch's `vote` and `memory`, on every rank or on none. The ranks then assume that it
            stands, and send no message. If it does not, nothing is refused, as the call will run again.
    """

    def __init__(
        self,
        batch: PyTree,
        count: int,
        backend: Backend,
        *,
        is_scheduled: bool = False,
        runs_empty: bool = False,
        communicates: bool = False,
        copies: bool = False,
        check: Callable[[Self], None] | None = None,
        last: Votes | None = None,
    ) -> None:
        self.count, self._communicates = count, communicates
        self._backend, self._is_scheduled, self.runs_empty = backend, is_scheduled, runs_empty
        self._is_given = isinstance(batch, Microbatches)
        self._batches: list[Batch] = []
        self._parts: list[range] = []
        self._failure: Exception | None = None
        try:
            self._batches = list(map(Batch, batch if self._is_given else [batch]))
            if torch.is_grad_enabled() and any(source.wants_gradient for source in self._batches):
                path = next(path for path, x in self.tensors() if x.requires_grad)
                refuse(_WANTS_GRADIENT.format(f"the batch's {path!r}" if path else "the batch"))
            if check is not None:
                check(self)
            if copies:
                self._batches = [Batch(source.whole(copy=True)) for source in self._batches]
            self._parts = self._cut()
        except (ValueError, TypeError) as error:
            self._failure = error
        self.vote = self._vote()
        if last is None:
            table = torch.tensor(self.vote, dtype=torch.int64, device="cpu")
            handle = backend.group.all_reduce(table, "max", label="microbatches")
            self._most = handle.then(lambda _: _Vote._make(table.tolist()))
        else:
            self._most = Handle(lambda: last[1][0])
            if last[0] != self.vote and (self._failure or not self._batches):
                self._batches, self._parts, self._failure = list(map(Batch, last[1][1])), [], None
        self._last_vote = self.vote if last is None else last[0]

    def agree(self) -> Self:
        """Wait for the other ranks' hosts. If any rank's batch cannot be used, all raise."""
        most = self._most.wait()
        self.has_idle_rank = bool(most.is_idle and most.parts)
        """Whether some rank skips the first microbatch, which others run."""
        # With no rows anywhere, no layout may reach a weight that another would not.
        self.runs_empty |= self._communicates and bool(most.parts)
        are_items_rows = most.items > -most.minus_items
        self._kept: list[PyTree] = []
        self.memory = (most, self._kept) if most.parts and not are_items_rows else None
        """What the next batch may assume."""
        if are_items_rows and self._failure is None and self._items():
            self._batches[0].doubt = doubt = self._batches[0].rows_or_fields()
            self._failure = uncuttable(doubt) if self.count > 1 else None
        if not self._is_scheduled:
            # Where any cutting was asked for, aux has the same form however few the rows.
            self.count = max(most.parts, min(most.asked, 2))
        if self.runs_empty and self._limit() < self.count:
            self._failure = self._failure or ValueError(
                f"the loss must run {self.count} times on every rank, but this batch has {self._limit()} "
                "parts, from which none with no rows can be made. Add those to ps.Microbatches([...])"
            )
        if most.has_failed or are_items_rows or (self.runs_empty and -most.minus_limit < self.count):
            raising_together(self._backend, self._require_usable)
        if (last := self._last_vote) != self.vote:  # The others may count on the collectives of its passes.
            self.runs_empty |= last.parts == self.count and not last.is_idle
        if not most.parts and not self._is_given and not self._batches[0].has_arrays:
            self._parts = [range(1)]  # Then its empty lists are not lists of rows.
        return self

    def keep_blank(self) -> None:
        """Add to `memory` a batch with no rows, for a loss that must run even if the next batch is unfit."""
        with suppress(Exception):  # A batch that was never cut may hold what cannot be.
            self._kept += [x.take(0, 0, self._backend.device, copy=True) for x in self._blanks()[:1]]

    def source(self, index: int) -> Batch:
        """The batch that a part is cut from."""
        return self._batches[index * self._is_given] if index < len(self._parts) else self._blanks()[0]

    def rows(self, index: int) -> int:
        """One part's rows, or a guess at them. No loss is weighted by it."""
        return len(self._parts[index]) if index < len(self._parts) else 0

    def is_empty(self, index: int) -> bool:
        return index >= len(self._parts) or not self._parts[index]

    def tensors(self) -> list[tuple[str, Tensor]]:
        """All of the batch's, as they were given, in the order of their paths."""
        return [
            (join(str(number) * self._is_given, path), tensor)
            for number, source in enumerate(self._batches)
            for path, tensor in source.tensors()
        ]

    def list_checksums(self) -> list[int]:
        return [checksum for source in self._batches for checksum in source.list_checksums()]

    def __getitem__(self, index: int) -> PyTree:
        source, rows = self.source(index), self._parts[index] if index < len(self._parts) else range(0)
        # A loss may edit its microbatch in place, and may then have to run on it again.
        device, copy = self._backend.device, self.count * self._backend.size > 1 and not self._is_scheduled
        if len(rows) >= source.rows:
            return source.whole(device, copy=copy)
        return source.take(rows.start, rows.stop, device, copy=copy)

    def _cut(self) -> list[range]:
        if self._is_given:
            if self._is_scheduled and len(self._batches) > self.count:
                raise ValueError(
                    f"ps.Microbatches holds {len(self._batches)}, but the schedule has {self.count}. "
                    f"Make it with ps.schedule_microbatches(..., microbatches={len(self._batches)})"
                )
            return [range(source.rows) for source in self._batches]
        (source,) = self._batches
        doubt = source.doubt or (None if source.has_arrays else "it holds no tensor with rows")
        if doubt and self.count > 1 and source.rows and not source.may_be_empty:
            raise uncuttable(doubt)
        size, longer = divmod(source.rows, self.count)
        starts = (index * size + min(index, longer) for index in range(min(source.rows, self.count) + 1))
        return list(starmap(range, pairwise(starts)))

    def _vote(self) -> _Vote:
        return _Vote(
            has_failed=self._failure is not None,
            parts=len(self._parts),
            asked=1 if self._is_given else min(self.count, _NEVER),
            is_idle=self.is_empty(0) and not (self.runs_empty or self._communicates),
            minus_limit=-self._limit(),
            items=(items := self._items()),
            minus_items=-(items or _NEVER),
        )

    def _items(self) -> int:
        return self._batches[0].items if self._parts and not self._is_given else 0

    def _limit(self) -> int:
        return _NEVER if self._blanks() else len(self._parts)

    def _blanks(self) -> list[Batch]:
        """The batches from which one with no rows can be made."""
        return [x for x in self._batches if not x.rows or (x.has_arrays and not x.doubt)]

    def _require_usable(self) -> None:
        if self._failure is not None:
            raise self._failure


def uncuttable(reason: str) -> ValueError:
    return ValueError(f"the batch cannot be cut by its rows, as {reason}. {CUT_IT_YOURSELF}")
