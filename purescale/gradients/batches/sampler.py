"""Which rows of a data set each rank takes at each step."""

from collections.abc import Iterator, Sized
from itertools import count

import numpy as np

from purescale.comm import Backend
from purescale.comm.agreement import require_same

_DIFFERS = "every rank must make the same BatchSampler, but {} is {} on rank 0, and {} on rank {}"


class BatchSampler:
    """This rank's row numbers in each global batch, for `DataLoader(data, batch_sampler=)` or `data[rows]`.

    A global batch depends only on the seed and the step, so a run resumes on any ranks. Every rank makes one.

    Args:
        data: The data set, or its number of rows.
        batch_size: The rows of all ranks together. Their shares differ by at most one.
        backend: Or a mesh, where only the ranks of `mesh.rows` take different rows.
        start: The step to begin at, counted over all epochs, as `restore` returns it.
        epochs: The passes over the data from step 0, each in a new order. None never ends.
        drop_last: Leave out the rows that do not fill each epoch's last batch.

    Example:
        >>> list(ps.BatchSampler(5, 2, None, shuffle=False, epochs=2, start=1))
        [[2, 3], [0, 1], [2, 3]]
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int,
        backend: Backend | None,
        *,
        seed: int = 0,
        start: int = 0,
        epochs: int | None = 1,
        shuffle: bool = True,
        drop_last: bool = True,
    ) -> None:
        rows = int(data) if isinstance(data, int | np.integer) else len(data)
        numbers = {
            "the length": rows,
            "batch_size": batch_size,
            "seed": seed,
            "start": start,
            "epochs": epochs,
        }
        if backend is not None:
            given = {
                key: str(x) for key, x in (numbers | {"shuffle": shuffle, "drop_last": drop_last}).items()
            }
            require_same(backend, given, lambda x: _DIFFERS.format(*x.keys, x.first, x.other, x.rank))
            backend = backend.rows
        for name, x in numbers.items():
            if not (isinstance(x, int | np.integer) and x >= 0) and not (name == "epochs" and x is None):
                raise ValueError(f"{name} must be a whole number from 0 up, not {x!r}")
        self._rank, self._ranks = (0, 1) if backend is None else (backend.rank, backend.size)
        if batch_size < self._ranks or rows < (batch_size if drop_last else 1):
            raise ValueError(f"{rows} rows make no batch of {batch_size} for {self._ranks} ranks to share")
        if not drop_last and 0 < rows % batch_size < self._ranks:  # A DataLoader cannot collate no rows.
            raise ValueError(
                f"the last batch has {rows % batch_size} rows for {self._ranks} ranks: change batch_size"
            )
        self._rows, self._batch_size, self._seed = rows, batch_size, seed if shuffle else None
        self._per_epoch = rows // batch_size if drop_last else -(-rows // batch_size)
        self._start, self._stop = start, None if epochs is None else epochs * self._per_epoch

    def __len__(self) -> int:
        """The steps that are left."""
        if self._stop is None:
            raise TypeError("a BatchSampler with epochs=None has no length")
        return max(self._stop - self._start, 0)

    def __iter__(self) -> Iterator[list[int]]:
        for step in count(self._start) if self._stop is None else range(self._start, self._stop):
            epoch, place = divmod(step, self._per_epoch)
            if step == self._start or not place:
                order = np.arange(self._rows)
                if self._seed is not None:  # Of NumPy's generators, only this keeps its stream over versions.
                    np.random.RandomState([*divmod(self._seed, 2**32), epoch]).shuffle(order)
            batch = order[place * self._batch_size :][: self._batch_size]
            yield np.array_split(batch, self._ranks)[self._rank].tolist()
