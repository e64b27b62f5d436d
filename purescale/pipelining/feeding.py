"""Taking batches from an iterator, in step with the other ranks."""

from collections.abc import Iterable, Sized

import optree
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.collectives import all_gather_json
from purescale.gradients.batches import Microbatches
from purescale.pipelining.same_batch import DeviceCheck, Roll
from purescale.trees.outline import PyTree

_NOTHING = object()


class Feed:
    """Batches from an iterator, read one update ahead. If a rank has none, all raise at the same step."""

    def __init__(
        self,
        batches: Iterable[PyTree],
        updates: int,
        microbatches: int,
        backend: Backend,
        pipe: Backend,
        check: DeviceCheck,
    ) -> None:
        shortest = min(
            all_gather_json(backend.group, len(batches) if isinstance(batches, Sized) else updates)
        )
        if shortest < updates:
            raise _too_few_batches(shortest, updates)
        self._batches, self._updates, self._microbatches = iter(batches), updates, microbatches
        self._backend, self._pipe, self._check = backend, pipe, check
        self._taken: list[Roll] = []
        self._failure: Exception | None = None
        self._read(0)

    def take(self, update: int) -> Microbatches:
        batch = self._next
        if self._roll.has_absentee() or batch is None:
            reasons = all_gather_json(self._backend.group, self._failure and str(self._failure))
            rank, reason = next(pair for pair in enumerate(reasons) if pair[1] is not None)
            raise self._failure or ValueError(f"rank {rank} has no batch for update {update}: {reason}")
        self._taken.append(self._roll)
        if not update:
            self._check.compare(self._taken, self._backend)
        if update + 1 < self._updates:
            self._read(update + 1)
        return batch

    def compare(self) -> Tensor | None:
        """Compare the batches on GPUs, once the pipeline has drained. Any sooner, it would act as a flush."""
        return self._check.compare(self._taken, self._backend)

    def _read(self, update: int) -> None:
        self._next: Microbatches | None = None
        try:
            if (batch := next(self._batches, _NOTHING)) is _NOTHING:
                raise _too_few_batches(update, self._updates)
            self._next = Microbatches(batch, self._microbatches, self._backend.device)
            # A loader may fill the same memory again, and this batch is in use until after the next is read.
            self._next.whole = optree.tree_map(
                lambda x: x.clone() if isinstance(x, Tensor) else x, self._next.whole
            )
        except Exception as error:
            self._failure = error
        self._roll = Roll(self._backend, self._pipe, self._next)


def _too_few_batches(found: int, updates: int) -> ValueError:
    return ValueError(
        f"the schedule makes {updates} updates, but there are only {found} batches. "
        f"Give one batch for each update, or make the schedule with updates={max(found, 1)}"
    )
