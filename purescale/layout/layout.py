"""Which slice of which parameter lies where. A layout describes every rank, and belongs to one."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate, filterfalse, groupby
from typing import NamedTuple, TypeAlias

import torch

from purescale.layout.axes import AXES, IN_MODEL_AXES, REDUCE_AXES, SHARD_AXES, STAGE_AXES, Mesh
from purescale.layout.buckets import Bucket, Piece
from purescale.layout.precision import plan_precision
from purescale.layout.split import Shape, Split
from purescale.trees.outline import Outline
from purescale.trees.params import Precision

Part: TypeAlias = tuple["ShardLayout", list[tuple[int, slice]]]
"""The layout of some parameters, and for each of its leaves, the full layout's that it is a slice of."""


class Placement(NamedTuple):
    """Where a pipeline keeps its parameters."""

    names: tuple[tuple[str, ...], ...]
    """The parameters that each stage reads."""
    devices: tuple[int, ...]
    """Each stage's position on the `pipe` axis."""


@dataclass(frozen=True)
class ShardLayout:
    """The static half of a `Sharded`. Methods that take `rank` default to this layout's own."""

    outline: Outline
    buckets: tuple[Bucket, ...]
    axes: Mesh
    rank: int
    zero: int
    stage_devices: tuple[int, ...] = ()
    compute_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    offload: bool = False
    prefetch: int = 1
    tensor_plan: tuple[tuple[str, Split], ...] = ()
    """The parameters that are split along the tensor axis."""
    _parts: dict[frozenset[str], Part] = field(default_factory=dict, init=False, compare=False, repr=False)

    @cached_property
    def ranks(self) -> int:
        return self.size(*AXES)

    @cached_property
    def precision(self) -> Precision | None:
        return None if self.compute_dtype is None else plan_precision(self.outline, self.compute_dtype)

    def size(self, *axes: str) -> int:
        return math.prod(size for axis, size in self.axes if axis in axes)

    @cached_property
    def share_shapes(self) -> frozenset[tuple[Shape, Shape]]:
        """The shape of each parameter of which the model sees only this rank's share, with that share's."""
        buckets = (x for x in self.buckets if not set(IN_MODEL_AXES).isdisjoint(x.split_axes))
        split = (entry.share for bucket in buckets for entry in bucket.entries)
        return frozenset((share.whole, share.shape) for share in split)

    @cached_property
    def scalar_dtype(self) -> torch.dtype:
        """The type of losses and norms. A rank may have no rows or no leaves to take it from."""
        is_wide = any(bucket.dtype in (torch.float64, torch.complex128) for bucket in self.buckets)
        return torch.float64 if is_wide else torch.float32

    def position(self, *axes: str, rank: int | None = None) -> int:
        """A rank's place among those that differ from it only along `axes`."""
        rest, position, stride = self.rank if rank is None else rank, 0, 1
        for axis, size in reversed(self.axes):
            rest, coordinate = divmod(rest, size)
            if axis in axes:
                position += coordinate * stride
                stride *= size
        return position

    def shard_axes(self, bucket: Bucket) -> tuple[str, ...]:
        """The axes over which the bucket's buffer is cut."""
        return tuple(filterfalse(bucket.split_axes.__contains__, SHARD_AXES)) if self.zero else ()

    def cut_axes(self, bucket: Bucket) -> tuple[str, ...]:
        """The axes along which ranks hold different parts of its parameters."""
        return (*self.shard_axes(bucket), *bucket.split_axes)

    def copy_axes(self, bucket: Bucket) -> tuple[str, ...]:
        """The axes along which a pipeline device's ranks hold the same slice."""
        cut = self.cut_axes(bucket)
        return tuple(axis for axis in STAGE_AXES if axis not in cut)

    def all_reduce_axes(self, bucket: Bucket) -> tuple[str, ...]:
        """The axes over which a slice's gradient is still to be summed after the reduce-scatter."""
        return tuple(axis for axis in self.copy_axes(bucket) if axis in REDUCE_AXES)

    def devices(self, bucket: Bucket) -> tuple[int, ...]:
        """The positions on the `pipe` axis that hold the bucket: several if it is tied across them."""
        return tuple(sorted({self.stage_devices[s] for s in bucket.stages})) if bucket.stages else (0,)

    def holds(self, bucket: Bucket, rank: int | None = None) -> bool:
        return self.position("pipe", rank=rank) in self.devices(bucket)

    def holders(self, bucket: Bucket) -> list[int]:
        """The ranks that have a leaf for the bucket."""
        return [rank for rank in range(self.ranks) if self.holds(bucket, rank)]

    @cached_property
    def held(self) -> tuple[Bucket, ...]:
        """The buckets that this rank has a leaf for, in the order of the leaves."""
        return tuple(bucket for bucket in self.buckets if self.holds(bucket))

    @cached_property
    def leaf_sizes(self) -> tuple[int, ...]:
        return tuple(len(self.span(bucket)) for bucket in self.held)

    def span(self, bucket: Bucket, rank: int | None = None) -> range:
        """The part of the bucket's buffer that is the rank's leaf, if it holds the bucket. May be empty."""
        buffer = bucket.buffers[self.position(*bucket.split_axes, rank=rank)]
        return buffer.span(self.position(*self.shard_axes(bucket), rank=rank))

    def pieces(self, bucket: Bucket, rank: int | None = None) -> list[Piece]:
        """What the rank's leaf is made of, in order and without empty pieces."""
        span, pieces = self.span(bucket, rank) if self.holds(bucket, rank) else range(0), []
        for path, share, start, stop in bucket.buffers[self.position(*bucket.split_axes, rank=rank)].entries:
            low, high = max(start, span.start), min(stop, span.stop)
            if low < high:
                in_leaf = slice(low - span.start, high - span.start)
                pieces.append(Piece(path, share, range(low - start, high - start), in_leaf))
        return pieces

    @cached_property
    def held_pieces(self) -> tuple[list[Piece], ...]:
        """Those of each of this rank's leaves."""
        return tuple(map(self.pieces, self.held))

    def select(self, paths: frozenset[str]) -> Part:
        """The layout of just these parameters, each left where it lies."""
        if paths not in self._parts:
            buckets, sources = [], []
            places = sorted(self._places[path] for path in paths if path in self._places)
            # Along a run of neighbours, an entry's place and its number here rise together.
            for (index, leaf, _), run in groupby(enumerate(places), lambda x: (*x[1][:2], x[1][2] - x[0])):
                bucket, kept = self.buckets[index], [place[2] for _, place in run]
                buffers = (x._replace(entries=x.entries[kept[0] : kept[-1] + 1]) for x in bucket.buffers)
                buckets.append(replace(bucket, buffers=tuple(buffers)))
                if self.holds(bucket):
                    origin, span = self.span(bucket).start, self.span(buckets[-1])
                    sources.append((leaf, slice(span.start - origin, span.stop - origin)))
            layout = replace(self, outline=self.outline.select(paths), buckets=tuple(buckets))
            self._parts[paths] = layout, sources
        return self._parts[paths]

    @cached_property
    def _places(self) -> dict[str, tuple[int, int, int]]:
        """Each parameter's bucket, the number of leaves before that, and its place among the entries."""
        leaves = accumulate(map(self.holds, self.buckets), initial=0)
        return {
            entry.path: (index, leaf, place)
            for (index, bucket), leaf in zip(enumerate(self.buckets), leaves, strict=False)
            for place, entry in enumerate(bucket.entries)
        }

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, ShardLayout):  # torch.compile would follow every field.
            return self is other
        return all(getattr(self, x.name) == getattr(other, x.name) for x in fields(self) if x.compare)

    def __hash__(self) -> int:
        return hash((self.outline, self.axes, self.rank, self.zero))

    def __repr__(self) -> str:
        names = ("compute_dtype", "reduce_dtype", "offload")
        options = "".join(f", {name}={getattr(self, name)}" for name in names if getattr(self, name))
        return (
            f"Layout({len(self.outline.paths)} parameters in {len(self.buckets)} buckets, zero={self.zero}, "
            f"rank {self.rank} of {dict(self.axes)}{options})"
        )
