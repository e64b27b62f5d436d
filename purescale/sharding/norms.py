"""Norms and dot products of trees, with each element counted once wherever it lies."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.layout.axes import AXES
from purescale.layout.sharded import Sharded, bucket_leaves, is_sharded
from purescale.layout.unreached import unmarked
from purescale.sharding.mesh import along, require_fit
from purescale.trees.outline import PyTree, walk
from purescale.trees.private import break_graph, never_compile

_ROW = 2**14
_SMALL = 2**10
"""Copying so few elements together costs less than a norm of their own."""
_UNLIKE = (
    "vdot takes two trees with the same paths, laid out alike: shard both with the same zero, units, frozen "
    "and types, or make one from the other with optree.tree_map or ps.random_like"
)
vector_norm: Callable[..., Tensor] = torch.linalg.vector_norm


def global_norm(grads: PyTree, backend: Backend | None = None) -> Tensor:
    """The 2-norm of all the elements of a tree, in float32 or wider, the same on each rank.

    Every rank calls it on a sharded tree. A plain tree is whole already, so nothing is communicated for it.

    Example:
        >>> ps.global_norm({"a": torch.tensor([3.0]), "b": torch.tensor([4.0])})
        tensor(5.)
    """
    found, small = [], defaultdict(list)
    for node in optree.tree_leaves(grads, is_leaf=is_sharded):
        if isinstance(node, Tensor) and node.numel() <= _SMALL:
            small[node.device, node.dtype].append(node.flatten())
        else:
            found.append(_sharded_norm(node, backend) if isinstance(node, Sharded) else _norm(node))
    found += [_norm(torch.cat(alike)) for alike in small.values()]
    return _combine(found) if found else torch.zeros(())


def norms(tree: PyTree, backend: Backend | None = None) -> PyTree:
    """The whole tree, with each parameter's 2-norm in its place. Ranks call it as they do `global_norm`.

    Example:
        >>> ps.norms(ps.shard({"a": torch.tensor([3.0, 4.0]), "b": torch.ones(1)}, None))
        {'a': tensor(5.), 'b': tensor(1.)}
    """
    return optree.tree_map(
        lambda x: _sharded_norms(x, backend) if is_sharded(x) else _norm(x), tree, is_leaf=is_sharded
    )


def vdot(a: PyTree, b: PyTree, backend: Backend | None = None) -> Tensor:
    """The sum of `a.conj() * b` over two trees laid out alike. Ranks call it as they do `global_norm`.

    Example:
        >>> tree = ps.shard({"a": torch.tensor([3.0, 4.0]), "b": torch.ones(1)}, None)
        >>> ps.vdot(tree, tree)
        tensor(26.)
    """
    ours, theirs = (sorted(walk(tree, stop_at=Sharded), key=itemgetter(0)) for tree in (a, b))
    if [path for path, _ in ours] != [path for path, _ in theirs]:
        raise ValueError(_UNLIKE)
    pairs = [(x, y) for (_, x), (_, y) in zip(ours, theirs, strict=True)]
    terms = [_sharded_dot(x, y, backend) if is_sharded(x) or is_sharded(y) else _dot(x, y) for x, y in pairs]
    return torch.stack(terms).sum() if terms else torch.zeros(())


class CountedOnce:
    """The `leaves` that this rank counts of a tree, by number, and the `peers` that count the rest.

    Only ranks that differ on the axes `over` take part.
    """

    def __init__(self, tree: Sharded, backend: Backend | None, over: Iterable[str] = AXES) -> None:
        if torch.compiler.is_dynamo_compiling():
            break_graph("a sum over a sharded tree is a collective")
        layout = tree.layout
        backend = require_fit(layout, backend)
        # Ranks that hold the very same slices each find the sum for themselves.
        axes = [axis for axis in over if not all(axis in layout.copy_axes(x) for x in layout.buckets)]
        self.leaves = {
            number: leaf
            for number, (bucket, leaf) in enumerate(bucket_leaves(tree))
            if layout.position(*(axis for axis in layout.copy_axes(bucket) if axis in axes)) == 0
            and ("pipe" not in axes or layout.position("pipe") == layout.devices(bucket)[0])
        }
        device = tree.leaves[0].device if tree.leaves else "cpu" if layout.offload else backend.device
        self.zero = torch.zeros((), dtype=layout.scalar_dtype, device=device)
        self.peers = along(backend, layout, axes)

    def norms(self, *trees: Sharded) -> tuple[list[str], Tensor]:
        """The parameters' paths, and a row of their norms for each of these trees of that one layout."""
        layout, rows = trees[0].layout, []
        paths = [entry.path for bucket in layout.buckets for entry in bucket.entries]
        for tree in trees:
            pieces = (
                (unmarked(tree.leaves[n]), piece) for n in self.leaves for piece in layout.held_pieces[n]
            )
            own = {piece.path: _norm(leaf[piece.in_leaf]) for leaf, piece in pieces}
            rows += [own.get(path, self.zero) for path in paths]
        return paths, self.joined(torch.stack(rows)).view(len(trees), -1)

    def joined(self, own: Tensor) -> Tensor:
        """Norms of all peers' parts, from those of this rank's."""
        if self.peers.size == 1:
            return own.to(self.zero.dtype)
        squares = self.peers.all_reduce(own.double().square())
        # At zero a norm's derivative is zero, and a root's is not finite.
        return squares.where(squares != 0, 1).sqrt().where(squares != 0, 0).to(self.zero.dtype)


def _sharded_norm(tree: Sharded, backend: Backend | None) -> Tensor:
    own = CountedOnce(tree, backend)
    return own.joined(_combine(list(map(_norm, own.leaves.values())) or [own.zero]))


def _sharded_norms(tree: Sharded, backend: Backend | None) -> PyTree:
    paths, (found,) = CountedOnce(tree, backend).norms(tree)
    return tree.layout.outline.build(dict(zip(paths, found, strict=True)))


def _sharded_dot(a: PyTree, b: PyTree, backend: Backend | None) -> Tensor:
    if not (is_sharded(a) and is_sharded(b)) or (a.layout is not b.layout and _cut(a) != _cut(b)):
        raise ValueError(_UNLIKE)
    own, others = CountedOnce(a, backend), bucket_leaves(b)
    total = sum((_dot(leaf, others[number][1]) for number, leaf in own.leaves.items()), own.zero)
    is_complex = any(bucket.dtype.is_complex for x in (a, b) for bucket in x.layout.buckets)
    return own.peers.all_reduce(total.to(own.zero.dtype.to_complex() if is_complex else own.zero.dtype))


def _cut(tree: Sharded) -> object:
    """All that decides which elements a leaf holds."""
    layout = tree.layout
    buckets = [(bucket.buffers, layout.cut_axes(bucket), layout.devices(bucket)) for bucket in layout.buckets]
    return layout.axes, layout.rank, buckets


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (a, b)]
        raise ValueError(
            f"vdot takes trees of tensors with the same shapes, but found {found[0]} and {found[1]}"
        )
    # Unlike torch.vdot, `sum` adds pairwise, which keeps the digits of a large buffer.
    terms: Tensor = unmarked(a).to(torch.promote_types(a.dtype, torch.float32)).conj() * unmarked(b)
    return terms.sum()


never_compile(global_norm)
never_compile(norms)
never_compile(vdot)


def _combine(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else vector_norm(torch.stack(parts))


def _norm(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"a norm takes a tree of tensors, but found {type(x).__name__}")
    if not (x.is_floating_point() or x.is_complex()):
        x = x.float()
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.numel() > 1 and not any(x.stride()):  # The zero gradient of a frozen parameter.
        return vector_norm(x[(0,) * x.dim()], dtype=dtype) * math.sqrt(x.numel())
    if x.is_cpu and x.numel() > _ROW:
        # The CPU kernel adds in one long run, which loses three digits on a large buffer.
        rows, rest = x.reshape(-1).tensor_split([x.numel() - x.numel() % _ROW])
        by_row = vector_norm(rows.view(-1, _ROW), dim=1, dtype=dtype)
        return vector_norm(torch.cat([by_row, vector_norm(rest, dtype=dtype)[None]]))
    return vector_norm(x, dtype=dtype)
