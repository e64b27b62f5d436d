"""One rank's part of a tree of parameters, gradients or moments, as a pytree node."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from purescale.layout.buckets import Bucket, Piece
from purescale.layout.layout import ShardLayout
from purescale.trees.outline import Outline, PyTree, outline_of
from purescale.trees.private import register_node


class Sharded:
    """This rank's part of a tree, as `shard` returns it.

    Its leaves are one-dimensional slices of flat buffers, so elementwise maths maps over it with
    `optree.tree_map`. `unshard` gives the whole tensors back.

    Example:
        >>> ps.shard({"a": torch.zeros(2, 1), "b": torch.ones(2)}, None, units="a|b").leaves
        (tensor([0., 0.]), tensor([1., 1.]))
    """

    __slots__ = ("_layout", "_leaves")

    def __init__(self, layout: ShardLayout, leaves: Iterable[Tensor]) -> None:
        self._layout, self._leaves = layout, tuple(leaves)

    @property
    def layout(self) -> ShardLayout:
        """Which slice of which parameter lies where. It is hashable, and compares by value."""
        return self._layout

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return self._leaves

    def __getitem__(self, name: object) -> NoReturn:
        raise TypeError(
            f"a sharded tree holds only slices; to read {name!r}, call ps.unshard on it first. "
            "To a loss, pass it as an argument: grad_fn(params, batch, tree)"
        )

    def __repr__(self) -> str:
        return f"Sharded({self._layout!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle would write all of the buffer that a leaf is a slice of.
        return Sharded, (self._layout, [_compact(leaf) for leaf in self._leaves])

    def tree_flatten(self) -> tuple[tuple[Tensor, ...], ShardLayout, range]:
        return self._leaves, self._layout, range(len(self._leaves))

    @classmethod
    def tree_unflatten(cls, layout: ShardLayout, leaves: Iterable[Tensor]) -> Self:
        return cls(layout, leaves)


register_node(Sharded)


def is_sharded(node: object) -> bool:
    return isinstance(node, Sharded)


def _compact(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.untyped_storage().nbytes() > leaf.nbytes:
        return leaf.detach().clone()
    return leaf


def bucket_leaves(tree: Sharded) -> list[tuple[Bucket, Tensor]]:
    """Each leaf with its bucket, once it is known that the leaves still fit the layout."""
    pairs = list(zip(tree.layout.held, tree.leaves, strict=True))
    for (bucket, leaf), size in zip(pairs, tree.layout.leaf_sizes, strict=True):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (size,):
            found = f"shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ValueError(
                f"the slice that holds {bucket.entries[0].path!r} needs {size} elements, but is {found}. "
                "Only elementwise maths maps over a sharded tree; use ps.optim.per_tensor or ps.unshard"
            )
    return pairs


def local_pieces(tree: Sharded) -> Iterator[tuple[Bucket, Piece, Tensor]]:
    """Each piece of a parameter that this rank holds, with a flat view of its values."""
    for (bucket, leaf), pieces in zip(bucket_leaves(tree), tree.layout.held_pieces, strict=True):
        for piece in pieces:
            yield bucket, piece, leaf[piece.in_leaf]


def fill(leaf: Tensor, pieces: Iterable[Piece], value_of: Callable[[str], Tensor]) -> Tensor:
    """Write these pieces of whole tensors into a leaf. The tensors are asked for one at a time."""
    for piece in pieces:
        leaf[piece.in_leaf].copy_(piece.take(value_of(piece.path).detach()))
    return leaf


def cut(layout: ShardLayout, tensors: Mapping[str, Tensor]) -> Sharded:
    """This rank's part of the tree with these whole tensors, with no communication."""
    leaves = (torch.empty(len(layout.span(bucket)), dtype=bucket.dtype) for bucket in layout.held)
    return Sharded(layout, map(partial(fill, value_of=tensors.__getitem__), leaves, layout.held_pieces))


def describe(params: PyTree) -> Outline:
    """The outline of a plain or sharded tree of parameters."""
    return params.layout.outline if isinstance(params, Sharded) else outline_of(params)[0]


def take_part(tree: Sharded, paths: frozenset[str]) -> Sharded:
    """Views of those of these parameters that the tree has. All of its paths give the tree itself."""
    paths = frozenset(filter(tree.layout.outline.names_of.__contains__, paths))
    if len(paths) == len(tree.layout.outline.paths):
        return tree
    layout, sources = tree.layout.select(paths)
    return Sharded(layout, [_slice(tree.leaves[leaf], where) for leaf, where in sources])


def put_parts(tree: Sharded, parts: Sequence[Sharded]) -> Sharded:
    """A new tree like `tree`, with the values of these disjoint parts."""
    patches: list[list[tuple[slice, Tensor]]] = [[] for _ in tree.leaves]
    for part in parts:
        if len(paths := part.layout.outline.paths) == len(tree.layout.outline.paths):
            return part
        _, sources = tree.layout.select(frozenset(paths))
        for (leaf, where), patch in zip(sources, part.leaves, strict=True):
            if len(patch):
                patches[leaf].append((where, patch))
    return Sharded(tree.layout, map(_patch, tree.leaves, patches))


def _slice(leaf: Tensor, where: slice) -> Tensor:
    return leaf if where == slice(0, len(leaf)) else leaf[where]


def _patch(leaf: Tensor, patches: list[tuple[slice, Tensor]]) -> Tensor:
    if not patches:
        return leaf
    segments, done = [], 0
    for where, patch in sorted(patches, key=lambda pair: pair[0].start):
        segments += [leaf[done : where.start], patch]
        done = where.stop
    return patch if len(patch) == len(leaf) else torch.cat([x for x in (*segments, leaf[done:]) if len(x)])
