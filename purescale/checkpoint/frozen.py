"""Frozen parameters that a save leaves out. Their fingerprints tell whether a restore has the same ones."""

import zlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from purescale.checkpoint.names import NamedTree, nodes_in
from purescale.comm import Backend
from purescale.comm.agreement import raising_together
from purescale.layout.sharded import Sharded, describe, local_pieces
from purescale.layout.split import Share, share_of
from purescale.trees.outline import PyTree, join
from purescale.trees.params import Params

_AT_ONCE = 2**20


def frozen_names(tree: PyTree) -> set[str]:
    models = ((path, node) for path, node in nodes_in(tree) if isinstance(node, Params | Sharded))
    return {join(path, name) for path, node in models for name in describe(node).frozen}


def fingerprints(tree: NamedTree, names: Collection[str], backend: Backend) -> dict[str, str]:
    """Of these tensors' shapes and values, the same in every layout. Every rank calls it."""
    shapes = {name: getattr(tree.claims[name].value, "shape", ()) for name in sorted(names)}
    places = {name: place for place, name in enumerate(shapes)}

    def add_up() -> Tensor:
        sums = torch.zeros(len(shapes), dtype=torch.int64, device=backend.device)
        for name, values, share, start in _first_copies(tree, backend):
            if name in shapes:
                if values.is_meta:
                    raise ValueError(f"the frozen {name!r} is a meta tensor, which has no values")
                sums[places[name]] += _weighted_sum(values, share, start).to(sums.device)
        return sums

    totals = backend.all_reduce(raising_together(backend, add_up)).tolist() if shapes else []
    return {
        name: f"{(total + zlib.crc32(str(list(shape)).encode())) % 2**64:016x}"
        for (name, shape), total in zip(shapes.items(), totals, strict=True)
    }


def _first_copies(tree: NamedTree, backend: Backend) -> Iterator[tuple[str, Tensor, Share, int]]:
    """Each element is on one rank's list."""
    for path, node in tree.nodes:
        if isinstance(node, Sharded):
            layout = node.layout
            for bucket, piece, values in local_pieces(node):
                is_first = layout.position("pipe") == layout.devices(bucket)[0]
                if is_first and layout.position(*layout.copy_axes(bucket)) == 0:
                    yield join(path, piece.path), values, piece.share, piece.span.start
        elif isinstance(node, Tensor) and backend.rank == 0:
            yield path, node, share_of(tuple(node.shape)), 0


def _weighted_sum(values: Tensor, share: Share, start: int) -> Tensor:
    """Of each element's bits in float32 times an odd number for its place, so any one change shows."""
    total, flat = values.new_zeros((), dtype=torch.int64), values.detach().reshape(-1)
    for first in range(0, len(flat), _AT_ONCE):
        part = flat[first : first + _AT_ONCE]
        bits = (part.real + part.imag if part.is_complex() else part).float().contiguous().view(torch.int32)
        total += (bits * (2 * share.places(start + first, len(part), part.device) + 1)).sum()
    return total
