"""Frozen parameters that a save leaves out. Their fingerprints tell whether a restore has the same ones."""

import zlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from purescale.checkpoint.names import NamedTree
from purescale.checkpoint.regions import Region, region_of, strides_of
from purescale.comm import Backend
from purescale.comm.agreement import raising_together
from purescale.layout.sharded import Sharded, describe, local_pieces
from purescale.layout.split import Shape
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join, walk
from purescale.trees.params import Params

_AT_ONCE = 2**20


def frozen_names(tree: PyTree) -> Iterator[str]:
    for path, node in walk(tree, stop_at=(Lags, Params, Sharded)):
        if isinstance(node, Params | Sharded):
            yield from (join(path, name) for name in describe(node).frozen)


def fingerprints(tree: NamedTree, names: Collection[str], backend: Backend) -> dict[str, str]:
    """Of these tensors' shapes and values, the same in every layout. Every rank calls it."""
    shapes = {name: getattr(tree.claims[name].value, "shape", ()) for name in sorted(names)}
    places = {name: place for place, name in enumerate(shapes)}

    def add_up() -> Tensor:
        sums = torch.zeros(len(shapes), dtype=torch.int64, device=backend.device)
        for name, region, values in _first_copies(tree, backend):
            if name in shapes:
                if values.is_meta:
                    raise ValueError(f"the frozen {name!r} is a meta tensor, which has no values")
                sums[places[name]] += _weighted_sum(values, region, shapes[name]).to(sums.device)
        return sums

    totals = backend.all_reduce(raising_together(backend, add_up)).tolist() if shapes else []
    return {
        name: f"{(total + zlib.crc32(str(list(shape)).encode())) % 2**64:016x}"
        for (name, shape), total in zip(shapes.items(), totals, strict=True)
    }


def _first_copies(tree: NamedTree, backend: Backend) -> Iterator[tuple[str, Region, Tensor]]:
    """Each element is on one rank's list."""
    for path, node in tree.nodes:
        if isinstance(node, Sharded):
            layout = node.layout
            for bucket, piece, values in local_pieces(node):
                is_first = layout.position("pipe") == layout.devices(bucket)[0]
                if is_first and layout.position(*layout.copy_axes(bucket)) == 0:
                    yield join(path, piece.path), region_of(piece), values
        elif isinstance(node, Tensor) and backend.rank == 0:
            yield path, Region(0, node.numel()), node


def _weighted_sum(values: Tensor, region: Region, shape: Shape) -> Tensor:
    """Of each element's bits in float32 times an odd number for its place, so any one change shows."""
    total, flat = values.new_zeros((), dtype=torch.int64), values.detach().reshape(-1)
    for start in range(region.start, region.stop, _AT_ONCE):
        part = flat[start - region.start :][:_AT_ONCE]
        part = part.real + part.imag if part.is_complex() else part
        bits = part.float().contiguous().view(torch.int32).long()
        for box in Region(start, start + len(bits), region.share).boxes(shape):
            odd = total.new_ones(())
            for indices, stride in zip(box.ranges, strides_of(shape), strict=True):
                odd = odd[..., None] + 2 * stride * torch.arange(
                    indices.start, indices.stop, device=odd.device
                )
            total += (box.view(bits, start) * odd).sum()
    return total
