"""Reading plain and sharded trees alike: their paths, their parts, and whether one fits another."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.layout.sharded import Sharded, is_sharded, put_parts, take_part
from purescale.trees.outline import PyTree, walk
from purescale.trees.params import Params, Structure
from purescale.trees.private import is_transformed

leaves_of: Callable[[PyTree], list[Tensor]] = optree.tree_leaves
_select = lru_cache(maxsize=1024)(Structure.select)


def named(tree: PyTree) -> Params | Sharded:
    """The tree as one node that knows its paths."""
    if isinstance(tree, Params | Sharded):
        return tree
    leaves, treespec = optree.tree_flatten(tree)
    return Params.tree_unflatten(_structure_of(treespec), leaves)


@lru_cache(maxsize=256)
def _structure_of(treespec: optree.PyTreeSpec) -> Structure:
    return Structure(tuple(leaf_names(treespec)))


def leaf_names(treespec: optree.PyTreeSpec) -> list[str]:
    names = {index: name for name, index in walk(treespec.unflatten(range(treespec.num_leaves)))}
    return [names[index] for index in range(treespec.num_leaves)]


def paths_of(tree: PyTree) -> tuple[str, ...]:
    """Every parameter of the tree, also those that other ranks hold."""
    node = named(tree)
    return node.layout.outline.paths if isinstance(node, Sharded) else node.structure.names


def by_path(plain: PyTree) -> dict[str, Tensor]:
    return dict(zip(paths_of(plain), leaves_of(plain), strict=True))


def one_level(tree: PyTree) -> tuple[list[PyTree], optree.PyTreeSpec]:
    return optree.tree_flatten(tree, is_leaf=lambda node: node is not tree)


def part(tree: PyTree, paths: frozenset[str]) -> Params | Sharded:
    """Views of those of these parameters that the tree has."""
    node = named(tree)
    if isinstance(node, Sharded):
        return take_part(node, paths)
    structure = _select(node.structure, paths)
    return Params.tree_unflatten(structure, [node[name] for name in structure.names])


def with_parts(tree: PyTree, parts: Sequence[PyTree]) -> PyTree:
    """A new tree with the values of these disjoint parts."""
    if isinstance(tree, Sharded):
        return put_parts(tree, parts)
    values = {path: leaf for p in parts for path, leaf in by_path(p).items()}
    leaves, treespec = optree.tree_flatten(tree)
    return treespec.unflatten(map(values.get, paths_of(tree), leaves))


def union(params: PyTree, parts: Sequence[PyTree]) -> PyTree:
    """Disjoint parts of trees like `params` as one tree, which has just their parameters."""
    paths = frozenset(path for p in parts for path in paths_of(p))
    return with_parts(params if len(paths) == len(paths_of(params)) else part(params, paths), parts)


def on_one_layout(tree: PyTree, params: PyTree) -> PyTree:
    """Layouts equal to that of `params` become that very object, which torch.compile compares at once."""
    nodes, treespec = optree.tree_flatten(tree, is_leaf=is_sharded)
    layout = params.layout if isinstance(params, Sharded) else None
    return treespec.unflatten(
        Sharded(params.layout, x.leaves) if isinstance(x, Sharded) and x.layout == layout else x
        for x in nodes
    )


def times(factor: float | Tensor, tree: PyTree) -> PyTree:
    return optree.tree_map(lambda leaf: factor * leaf, tree)


def zeros_like(tree: PyTree) -> PyTree:
    """They take no memory."""
    return optree.tree_map(lambda x: x.new_zeros(()).expand(x.shape), tree)


def is_traced(tree: PyTree) -> bool:
    """Whether autograd or torch.func follows what is done with the tree, so that nothing may be in place."""
    leaves = leaves_of(tree) if torch.is_grad_enabled() else []
    return is_transformed() or any(x.requires_grad for x in leaves if isinstance(x, Tensor))


def apart_from(given: PyTree, result: PyTree) -> PyTree:
    """`result` without any tensor object of `given`, so that donating one tree leaves the other alone."""
    taken = {id(leaf) for leaf in leaves_of(given) if isinstance(leaf, Tensor)}

    def renew(leaf: Tensor) -> Tensor:
        return leaf.view_as(leaf) if leaf.requires_grad or is_transformed() else leaf.detach()

    leaves, treespec = optree.tree_flatten(result)
    return treespec.unflatten([renew(leaf) if id(leaf) in taken else leaf for leaf in leaves])


def is_like(tree: PyTree, params: PyTree) -> bool:
    """Whether the tree has a tensor of the same shape for each leaf of `params`."""
    return optree.tree_structure(tree) == optree.tree_structure(params) and shapes(tree) == shapes(params)


def shapes(tree: PyTree) -> list[Any]:
    return [leaf.shape if isinstance(leaf, Tensor) else None for leaf in leaves_of(tree)]


def checked_like(tree: PyTree, params: PyTree, what: str, *, any_dtype: bool = False) -> PyTree:
    """`arranged_like`, with every leaf checked too: the fused kernels would misread one that differs."""
    (leaves, found), (wanted, treespec) = optree.tree_flatten(tree), optree.tree_flatten(params)
    if found != treespec:
        leaves = leaves_of(tree := arranged_like(tree, params, what))
    for index, (leaf, param) in enumerate(zip(leaves, wanted, strict=True)):
        is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided and leaf.device == param.device
        if not (is_dense and leaf.shape == param.shape and (any_dtype or leaf.dtype is param.dtype)):
            is_flat = isinstance(params, Sharded)
            path = params.layout.held[index].entries[0].path if is_flat else paths_of(params)[index]
            raise ValueError(
                f"{what} must match the parameters, but {path!r} is {_kind(param)} and got {_kind(leaf)}"
            )
    return tree


def arranged_like(tree: PyTree, params: PyTree, what: str) -> PyTree:
    """The tree in the structure of `params`, or an error that says how it differs."""
    if optree.tree_structure(tree) == (treespec := optree.tree_structure(params)):
        return tree
    if isinstance(node := named(tree), Sharded) or isinstance(params, Sharded):
        found, wanted = (t.layout if isinstance(t, Sharded) else "a plain tree" for t in (tree, params))
        raise ValueError(
            f"{what} must be laid out like the parameters, but got {found} for {wanted}. "
            "Make them from these very parameters; ps.save and ps.restore change a layout"
        )
    paths = paths_of(params)
    if missing := [path for path in paths if path not in node.structure.positions]:
        raise ValueError(f"{what} must match the parameters, but there is no tensor for {missing[0]!r}")
    if len(node) != len(paths):
        extra = sorted(set(node).difference(paths))
        raise ValueError(f"{what} must match the parameters, but {extra[:1]} is not among them")
    return treespec.unflatten([node[path] for path in paths])


def _kind(leaf: object) -> str:
    if not isinstance(leaf, Tensor):
        return f"a {type(leaf).__name__}"
    kind = "dense" if leaf.layout == torch.strided else "sparse"
    return f"a {kind} {tuple(leaf.shape)} {leaf.dtype} tensor on {leaf.device}"
