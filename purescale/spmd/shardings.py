"""How a value lies along the tensor and context axes. These are cached functions of sizes alone."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from purescale.layout.split import Shape

cached = lru_cache(4096)
_MOST_RUNS, _LARGEST_GROUP = 2**14, 2**24


class Cut(NamedTuple):
    """Each index along `dim` belongs to one rank, which keeps its own in order.

    That covers uneven sizes, fused matrices, slices, and rows that were merged with positions.
    """

    dim: int
    packed: bytes
    """The `owners`. Bytes keep their hash."""

    @classmethod
    def of(cls, dim: int, owners: NDArray[np.generic]) -> "Cut":
        return cls(dim, owners.astype(np.uint16).tobytes())

    @property
    def owners(self) -> NDArray[np.uint16]:
        """The rank of each index."""
        return np.frombuffer(self.packed, np.uint16)

    @cached
    def runs(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The owner and the length of each run of neighbours."""
        starts = np.flatnonzero(np.diff(owners := self.owners.astype(int), prepend=-1))
        return tuple(owners[starts].tolist()), tuple(np.diff(starts, append=len(owners)).tolist())

    @cached
    def counts(self, ranks: int) -> tuple[int, ...]:
        """How many indices each rank has."""
        return tuple(np.bincount(self.owners, minlength=ranks).tolist())


AxisSharding: TypeAlias = Cut | Literal["whole", "copy", "partial"]
Sharding: TypeAlias = tuple[AxisSharding, ...]
WHOLE: AxisSharding = "whole"
"""Each rank has the value, and gets its gradient. So it is with every plain tensor."""
COPY: AxisSharding = "copy"
"""Each rank has the value, and gets a term of its gradient. So it is with a weight that is not split."""
PARTIAL: AxisSharding = "partial"
"""Each rank has a term of the value, and gets its gradient."""


class Grid(NamedTuple):
    """The axes that split values, and this rank's place on them."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    ranks: tuple[int, ...]
    sequence_dim: int

    def own_mask(self, sharding: Sharding, dim: int, size: int) -> NDArray[np.bool_]:
        """Which indices along `dim` this rank has."""
        mask = np.ones(size, bool)
        for axis, owners in _owners_along(sharding, dim).items():
            mask &= owners == self.ranks[axis]
        return mask

    @cached
    def own_ranges(self, sharding: Sharding, dim: int, size: int) -> tuple[range, ...]:
        edges = np.flatnonzero(np.diff(self.own_mask(sharding, dim, size), prepend=False, append=False))
        return tuple(map(range, edges[::2].tolist(), edges[1::2].tolist()))

    @cached
    def local_shape(self, sharding: Sharding, shape: Shape) -> Shape:
        return tuple(self.count_before(sharding, dim, size, size) for dim, size in enumerate(shape))

    @cached
    def count_before(self, sharding: Sharding, dim: int, size: int, index: int) -> int:
        """How many of the earlier indices along `dim` this rank has."""
        is_cut = bool(_owners_along(sharding, dim))
        return int(self.own_mask(sharding, dim, size)[:index].sum()) if is_cut else index

    def serves_all(self, sharding: Sharding, dim: int) -> bool:
        """Whether no rank's part is empty along `dim`."""
        owners = _owners_along(sharding, dim)
        sizes = [self.sizes[axis] for axis in owners]
        return len(np.unique(np.ravel_multi_index(tuple(owners.values()), sizes))) == math.prod(sizes)

    def even_cut(self, sharding: Sharding, axis: int, dim: int, size: int, unit: int = 1) -> Cut | None:
        """One that cuts evenly, in whole units, what the other axis leaves each rank, if that is enough."""
        others = _owners_along(with_axis(sharding, axis, COPY), dim)
        holders = next(iter(others.values()))[::unit] if others else np.zeros(size // unit, np.uint16)
        owners, ranks = np.empty(size // unit, np.uint16), self.sizes[axis]
        for holder in range(math.prod(self.sizes[other] for other in others)):
            each, longer = divmod(int((is_held := holders == holder).sum()), ranks)
            if not each:
                return None
            owners[is_held] = np.arange(ranks).repeat([each + (rank < longer) for rank in range(ranks)])
        return Cut.of(dim, owners.repeat(unit))

    @cached
    def reshaped(self, sharding: Sharding, old: Shape, new: Shape) -> tuple[Sharding, Sharding]:
        """The sharding that a value must have for each rank to reshape its own part, and the result's."""
        after: Sharding = tuple(_carried(x, old, new) or COPY if isinstance(x, Cut) else x for x in sharding)
        for axis, cut in enumerate(sharding):
            if isinstance(cut, Cut) and after[axis] == COPY:
                sharding = with_axis(sharding, axis, COPY)
                # Features that end in the middle of a head are cut anew, by heads.
                for dim in _groups(cut.dim, old, new)[1][:-1]:
                    even = self.even_cut(after, axis, dim, new[dim])
                    if even and (back := _carried(even, new, old)):
                        sharding, after = with_axis(sharding, axis, back), with_axis(after, axis, even)
                        break
        return sharding, after


def of_gradient(sharding: Sharding) -> Sharding:
    return tuple(PARTIAL if x == COPY else COPY if x == PARTIAL else x for x in sharding)


def is_split(sharding: Sharding) -> bool:
    return any(x not in (WHOLE, COPY) for x in sharding)


def with_axis(sharding: Sharding, axis: int, new: AxisSharding) -> Sharding:
    return (*sharding[:axis], new, *sharding[axis + 1 :])


def _owners_along(sharding: Sharding, dim: int) -> dict[int, NDArray[np.uint16]]:
    return {axis: x.owners for axis, x in enumerate(sharding) if isinstance(x, Cut) and x.dim == dim}


def _groups(dim: int, old: Shape, new: Shape) -> tuple[range, range]:
    """The fewest dims around `dim` that hold the same elements as some dims of the new shape, and those."""
    if old[dim] == 1 or 0 in old:
        return range(0), range(0)
    before, after = ([math.prod(shape[:end]) for end in range(len(shape) + 1)] for shape in (old, new))
    start = max(end for end in range(dim + 1) if before[end] in after)
    stop = min(end for end in range(dim + 1, len(before)) if before[end] in after)
    first = max(end for end, count in enumerate(after) if count == before[start])
    return range(start, stop), range(first, after.index(before[stop]))


def _carried(cut: Cut, old: Shape, new: Shape) -> Cut | None:
    """The same elements' owners as a cut of the new shape, if they are one."""
    sources, targets = _groups(cut.dim, old, new)
    sizes = [old[dim] for dim in sources]
    if not sources or math.prod(sizes) > _LARGEST_GROUP:
        return None
    column = cut.owners.reshape([-1 if dim == cut.dim else 1 for dim in sources])
    owners = np.broadcast_to(column, sizes).reshape([new[dim] for dim in targets])
    for dim in targets:
        line = owners[tuple(slice(None if other == dim else 1) for other in targets)]
        if (owners == line).all() and len((carried := Cut.of(dim, line)).runs()[0]) <= _MOST_RUNS:
            return carried
    return None
