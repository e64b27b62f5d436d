"""Splitting a parameter along an axis: each position on it gets a share, which is a smaller tensor."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]


class Split(NamedTuple):
    """Cut a parameter along `dim` as `torch.tensor_split` does, so the size need not divide.

    Attributes:
        parts: How many equal parts a fused matrix has along `dim`, or their sizes. Each is cut on its own.

    Example:
        >>> def run(backend):
        ...     plan = {"w": ps.Split(0, parts=2)}
        ...     return ps.shard({"w": torch.arange(4.0)}, backend.mesh(tensor=2), tensor_plan=plan).leaves
        >>> ps.launch(run, ranks=2, engine="simulated")
        [(tensor([0., 2.]),), (tensor([1., 3.]),)]
    """

    dim: int
    parts: int | tuple[int, ...] = 1


class Share(NamedTuple):
    """What one position has of a tensor: along each dim, the indices in some ascending ranges."""

    whole: Shape
    ranges: tuple[tuple[range, ...], ...]
    shape: Shape
    start: int | None
    """Where it begins in the flattened whole, if it is one run of neighbours there."""

    def indices(self, device: torch.device, rows: slice = slice(None)) -> tuple[Tensor, ...]:
        """They pick these of its rows out of the whole."""
        first, *others = self._along_dims(device)
        return torch.meshgrid(first[rows], *others, indexing="ij")

    def places(self, first: int, count: int, device: torch.device) -> Tensor:
        """Where a run of the flattened share's elements lie in the flattened whole."""
        at = torch.arange(first, first + count, device=device)
        if self.start is not None:
            return at + self.start
        places, stride = torch.zeros_like(at), 1
        for indices, size in zip(self._along_dims(device)[::-1], self.whole[::-1], strict=True):
            places += stride * indices[at % len(indices)]
            at, stride = at // len(indices), stride * size
        return places

    def _along_dims(self, device: torch.device) -> list[Tensor]:
        return [torch.cat([torch.arange(x.start, x.stop, device=device) for x in own]) for own in self.ranges]


def shares_of(path: str, shape: Shape, splits: Mapping[str, Split], sizes: Mapping[str, int]) -> list[Share]:
    """A parameter's share for each position along the axes of `splits`, row-major as the mesh is."""
    if strays := [axis for axis in splits if axis not in sizes or axis == "pipe"]:
        raise ValueError(f"{path!r} cannot be split along {strays[0]!r} on the mesh {dict(sizes)}")
    cuts: dict[int, list[tuple[range, ...]]] = {}
    for axis in filter(splits.__contains__, sizes):
        dim, parts = splits[axis]
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"{path!r} has the shape {shape}, so it cannot be split along dim {dim}")
        lengths = [shape[dim] // parts for _ in range(parts)] if isinstance(parts, int) else parts
        if sum(lengths) != shape[dim] or min(lengths, default=-1) < 0:
            raise ValueError(f"dim {dim} of {path!r} has size {shape[dim]}, which parts={parts} does not fit")
        if dim % len(shape) in cuts:
            raise ValueError(f"two axes split dim {dim} of {path!r}: give each a dim of its own")
        by_part = (_cut(*ends, sizes[axis]) for ends in pairwise(accumulate(lengths, initial=0)))
        cuts[dim % len(shape)] = list(zip(*by_part, strict=True))
    return [share_of(shape, *zip(cuts, own, strict=True)) for own in product(*cuts.values())]


def join_shares(shares: Sequence[Share], flats: Sequence[Tensor]) -> Tensor:
    """A new whole tensor, from all positions' shares, each flattened into dim 0. It is differentiable."""
    extra = flats[0].shape[1:]
    if len(shares) == 1:
        return flats[0].reshape(shares[0].whole + extra).clone()
    values = [flat.reshape(share.shape + extra) for share, flat in zip(shares, flats, strict=True)]
    if all(share.start is not None for share in shares):
        return torch.cat(values)
    whole = values[0].new_empty(shares[0].whole + extra)
    for share, own in zip(shares, values, strict=True):
        whole[share.indices(whole.device)] = own
    return whole


def _cut(start: int, stop: int, positions: int) -> list[range]:
    each, longer = divmod(stop - start, positions)
    edges = [start + position * each + min(position, longer) for position in range(positions + 1)]
    return list(map(range, edges, edges[1:]))


@lru_cache(maxsize=4096)  # Parameters of one shape share the result, which makes layouts quick to compare.
def share_of(whole: Shape, *cuts: tuple[int, tuple[range, ...]]) -> Share:
    """Each cut is a dim, with the ranges to take along it."""
    ranges = tuple(dict(cuts).get(dim, (range(size),)) for dim, size in enumerate(whole))
    shape = tuple(sum(map(len, parts)) for parts in ranges)
    if shape[1:] != whole[1:] or (whole and len(ranges[0]) > 1):
        return Share(whole, ranges, shape, None)
    return Share(whole, ranges, shape, ranges[0][0].start * math.prod(whole[1:]) if whole else 0)
