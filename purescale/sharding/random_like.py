"""Noise in the shape of a tree. An element is a hash of its place, so a rank makes only its own."""

import math

import optree
import torch
from torch import Tensor

from purescale.layout.sharded import Sharded, bucket_leaves, is_sharded
from purescale.layout.split import Share, share_of
from purescale.trees.generators import fold_key
from purescale.trees.outline import PyTree, join, walk

_AT_ONCE = 2**20
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)
"""The shifts and factors of SplitMix64, as signed integers."""


def random_like(tree: PyTree, key: int) -> PyTree:
    """Standard normal values, laid out like `tree`. Nothing is communicated, and no generator is moved.

    A value depends only on `key`, its parameter's path and its index there, so it is the same in every layout
    and, to rounding, on every device. Tensors of integers get zeros.

    Example:
        >>> tree = {"w": torch.zeros(3)}
        >>> noise = ps.unshard(ps.random_like(ps.shard(tree, None), key=0), None)
        >>> torch.equal(noise["w"], ps.random_like(tree, key=0)["w"])
        True
    """
    made: dict[int, Tensor | Sharded] = {}  # A tied weight has the values of its first name.
    for path, node in walk(tree, stop_at=Sharded):
        if not isinstance(node, Tensor | Sharded):
            raise TypeError(f"random_like takes a tree of tensors, but {path!r} is {type(node).__name__}")
        if id(node) not in made:
            made[id(node)] = _like(node, key, path)
    return optree.tree_map(lambda node: made[id(node)], tree, is_leaf=is_sharded)


def _like(node: Tensor | Sharded, key: int, path: str) -> Tensor | Sharded:
    if isinstance(node, Tensor):
        out = torch.zeros(node.shape, dtype=node.dtype, device=node.device)
        _fill(out.view(-1), fold_key(key, path), share_of(tuple(out.shape)), 0)
        return out
    leaves = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for _, x in bucket_leaves(node)]
    for leaf, pieces in zip(leaves, node.layout.held_pieces, strict=True):
        for piece in pieces:
            _fill(leaf[piece.in_leaf], fold_key(key, join(path, piece.path)), piece.share, piece.span.start)
    return Sharded(node.layout, leaves)


def _fill(out: Tensor, key: int, share: Share, start: int) -> None:
    """Write the values of the flattened share, from `start` on."""
    for first in range(0, len(out) if out.is_floating_point() or out.is_complex() else 0, _AT_ONCE):
        part = out[first : first + _AT_ONCE]
        places = share.places(start + first, len(part), out.device)
        real = _normal(key, places)
        part.copy_(torch.complex(real, _normal(~key, places)) / math.sqrt(2) if out.is_complex() else real)


def _normal(key: int, places: Tensor) -> Tensor:
    bits = places * _GAMMA + key
    for shift, factor in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))) * factor
    return torch.erfinv(((bits >> 12).double() + 0.5) / 2**51) * math.sqrt(2)
