"""The names under which a tree's leaves are stored. No name depends on a layout."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from purescale.checkpoint.manifest import DTYPES, Scalar, StoredTensor
from purescale.layout.sharded import Sharded, bucket_leaves
from purescale.layout.unreached import FrozenGradient, Unreached
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join
from purescale.trees.params import Params, Structure

_PLAIN = (Tensor, torch.nn.Parameter, Unreached, FrozenGradient)
LISTED = "_purescale_listed"
"""Marks an item of `contents`. Whoever picks some of those has seen the rest."""


class Claim(NamedTuple):
    """What one rank knows of a parameter, a tensor or a scalar."""

    names: tuple[str, ...]
    """Several for a tied weight."""
    value: StoredTensor | Scalar
    """Without slices."""
    sharded: bool = False
    held: bool = True
    """Of a sharded parameter on another pipeline device, only the shape is known."""
    checksums: str = ""
    """Of a plain tensor that several ranks save."""


class NamedTree:
    """A tree cut into nodes: sharded trees, `Lags`, tensors and scalars.

    Attributes:
        nodes: Each with its path, in the tree's order.
        claims: All that the nodes hold, by first name. `Lags` have none: their names are the checkpoint's.
        top_level: The paths of the tree's top-level entries. Parameters at the root count as one, named "".
        parts: Those of them that have names within them, unlike the keys of a state dict.
    """

    def __init__(self, tree: PyTree) -> None:
        self.tree = tree
        self.nodes: list[tuple[str, Any]] = []
        self.claims: dict[str, Claim] = {}
        self.names: set[str] = set()
        for path, node in nodes_in(tree):
            if isinstance(node, Params):
                for names, tensor in zip(_names_in(path, node.structure), node.values(), strict=True):
                    _require_plain(names[0], tensor)
                    self._add(names, tensor)
            else:
                self._add((path,), _from_numpy(path, node))
        self.top_level = {""} if (children := children_of(tree)) is None else set(map(str, children))
        self.parts = tuple(sorted(self.top_level - self.names - {""}))

    def map(self, fn: Callable[[str, Any], Any]) -> PyTree:
        """The tree with `fn(path, node)` in the place of each node."""
        results = (fn(path, node) for path, node in self.nodes)

        def replaced(node: Any) -> Any:
            if isinstance(node, Params):
                return Params.tree_unflatten(node.structure, [next(results) for _ in node])
            if isinstance(node, np.ndarray):
                return next(results).numpy().astype(node.dtype, copy=False)
            return next(results)

        return map_nodes(replaced, self.tree)

    def _add(self, names: tuple[str, ...], node: Any) -> None:
        self.nodes.append((names[0], node))
        for claim in _claims_of(names, node):
            if twice := self.names.intersection(claim.names):
                raise ValueError(f"two leaves of the tree have the name {min(twice)!r}; rename one of them")
            self.names.update(claim.names)
            self.claims[claim.names[0]] = claim


def children_of(node: Any) -> dict[Any, Any] | None:
    """By key; None for a leaf or one of our nodes. Unlike optree, it enters dataclasses and any dict."""
    if node is None or isinstance(node, Lags | Params | Sharded | Tensor):
        return None
    if isinstance(node, dict):
        return dict(node)
    if not optree.tree_is_leaf(node):
        children, _, keys, _ = optree.tree_flatten_one_level(node)
        return dict(zip(getattr(node, "_fields", keys), children, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {x.name: getattr(node, x.name) for x in dataclasses.fields(node) if hasattr(node, x.name)}
    return None


def with_children(node: Any, children: dict[Any, Any]) -> Any:
    """The inverse of `children_of`. As in unpickling, a dataclass's `__post_init__` does not run."""
    if type(node) not in (dict, OrderedDict) and not optree.tree_is_leaf(node):
        _, static, _, unflatten = optree.tree_flatten_one_level(node)
        if isinstance(node, dict):  # It may flatten in another order than that of its keys.
            places: Any = unflatten(static, list[Any](range(len(node))))
            children = {key: children[key] for key in sorted(children, key=places.__getitem__)}
        return unflatten(static, list(children.values()))
    new, put = copy.copy(node), type(node).__setitem__ if isinstance(node, dict) else object.__setattr__
    for key, child in children.items():
        put(new, key, child)
    return new


def nodes_in(tree: PyTree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each node that has no children, with its dotted path."""
    if (children := children_of(tree)) is None:
        yield path, tree
    for key, child in (children or {}).items():
        yield from nodes_in(child, join(path, str(key)))


def map_nodes(fn: Callable[[Any], Any], tree: PyTree) -> PyTree:
    if (children := children_of(tree)) is None:
        return fn(tree)
    return with_children(tree, {key: map_nodes(fn, child) for key, child in children.items()})


def top_of(name: str) -> str:
    return name.partition(".")[0]


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}.")


def _names_in(path: str, structure: Structure) -> list[tuple[str, ...]]:
    """The stored names of each parameter of a node at `path`: its first, then those tied to it."""
    return [tuple(join(path, name) for name in names) for names in structure.names_of.values()]


def _claims_of(names: tuple[str, ...], node: Any) -> Iterator[Claim]:
    if isinstance(node, Sharded):
        outline, dtypes = node.layout.outline, {}
        for bucket, leaf in bucket_leaves(node):
            _require_plain(name := join(names[0], bucket.entries[0].path), leaf)
            if leaf.dim() != 1:
                raise ValueError(f"the slice that holds {name!r} must be flat, not {tuple(leaf.shape)}")
            dtypes.update({entry.path: leaf.dtype for entry in bucket.entries})
        for path, own in zip(outline.paths, _names_in(names[0], outline.structure), strict=True):
            stored = StoredTensor(dtypes.get(path, outline.dtype(path)), outline.shape(path))
            yield Claim(own, stored, sharded=True, held=path in dtypes)
    elif node is None or type(node) in (bool, int, float, str, bytes):
        yield Claim(names, node)
    elif not isinstance(node, Lags):
        _require_plain(names[0], node)
        yield Claim(names, StoredTensor(node.dtype, tuple(node.shape)))


def _from_numpy(name: str, leaf: Any) -> Any:
    if type(leaf) not in (np.ndarray, np.memmap):
        return leaf.item() if isinstance(leaf, np.generic) else leaf
    try:
        return torch.from_numpy(np.array(leaf, leaf.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise TypeError(f"{name!r} is an array of {leaf.dtype}, which is not stored: use tolist()") from None


def _require_plain(name: str, leaf: Any) -> None:
    if not isinstance(leaf, Tensor):
        raise TypeError(
            f"{name!r} is a {type(leaf).__name__}, and a checkpoint holds only tensors, arrays, numbers, "
            "strings, bytes and None, in pytrees and dataclasses: convert it, for example with json.dumps"
        )
    if leaf.layout != torch.strided or leaf.is_nested or type(leaf) not in _PLAIN:
        raise TypeError(f"{name!r} is a sparse or nested tensor, or a subclass: make it a plain, dense one")
    if leaf.dtype not in DTYPES.values():
        raise TypeError(f"{name!r} has type {leaf.dtype}, which is not stored: view it as integers")
