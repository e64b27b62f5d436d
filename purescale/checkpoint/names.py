"""The names under which a tree's leaves are stored. No name depends on a layout."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import optree
import torch
from torch import Tensor

from purescale.checkpoint.manifest import DTYPES, Scalar, StoredTensor
from purescale.layout.sharded import Sharded, bucket_leaves
from purescale.layout.unreached import FrozenGradient, Unreached
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join, walk
from purescale.trees.params import Params, Structure
from purescale.trees.private import register_node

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
        keys: The paths of the nodes that are not in a `Params`.
    """

    def __init__(self, tree: PyTree) -> None:
        self._leaves, treespec = optree.tree_flatten(
            tree, is_leaf=lambda node: isinstance(node, Sharded | Lags), none_is_leaf=True
        )
        self._numbered = treespec.unflatten(range(len(self._leaves)))
        self._positions: list[int] = []
        self.nodes: list[tuple[str, Any]] = []
        self.claims: dict[str, Claim] = {}
        self.names: set[str] = set()
        self.keys: set[str] = set()
        for path, place in walk(self._numbered, stop_at=Params):
            if isinstance(place, Params):
                for names, position in zip(_names_in(path, place.structure), place.values(), strict=True):
                    _require_plain(names[0], self._leaves[position])
                    self._add(names, int(position))
            else:
                self.keys.add(path)
                self._add((path,), place)

    @cached_property
    def top_level(self) -> set[str]:
        """The paths of the tree's top-level entries. Parameters at the root count as one, named ""."""
        root = self._numbered
        if isinstance(root, Params) or optree.tree_is_leaf(root):
            return {""}
        return {str(key) for key in getattr(root, "_fields", optree.tree_flatten_one_level(root)[2])}

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """Those of the top-level entries that have names within them, unlike the keys of a state dict."""
        return tuple(sorted(self.top_level - self.names - {""}))

    def map(self, fn: Callable[[str, Any], Any]) -> PyTree:
        """The tree with `fn(path, node)` in the place of each node."""
        by_position = {at: fn(*node) for at, node in zip(self._positions, self.nodes, strict=True)}
        for at, leaf in enumerate(self._leaves):
            if isinstance(leaf, np.ndarray):
                by_position[at] = by_position[at].numpy().astype(leaf.dtype, copy=False)
        return optree.tree_map(by_position.__getitem__, self._numbered)

    def _add(self, names: tuple[str, ...], position: int) -> None:
        node = self._leaves[position]
        node = node.item() if isinstance(node, np.generic) else node
        node = _as_tensor(names[0], node) if type(node) in (np.ndarray, np.memmap) else node
        self._positions.append(position)
        self.nodes.append((names[0], node))
        for claim in _claims_of(names, node):
            for name in claim.names:
                if name in self.names:
                    raise ValueError(f"two leaves of the tree have the name {name!r}; rename one of them")
                self.names.add(name)
            self.claims[claim.names[0]] = claim


class _Unpacked(dict[Any, Any]):
    """A pytree node in the place of a dataclass, or of a kind of dict, that is none."""

    def __init__(self, original: Any, values: Iterable[tuple[Any, Any]]) -> None:
        super().__init__(values)
        self.original = original

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, tuple[Any, ...]], tuple[Any, ...]]:
        return tuple(self.values()), (self.original, tuple(self)), tuple(self)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[Any]) -> Self:
        return cls(static[0], zip(static[1], values, strict=True))


register_node(_Unpacked)


def unpacked(tree: PyTree) -> PyTree:
    """The tree with its dataclasses, and dicts such as a scheduler's Counter, as nodes."""

    def unpack(leaf: Any) -> Any:
        if optree.tree_is_leaf(leaf) and isinstance(leaf, dict):
            return _Unpacked(leaf, unpacked(dict(leaf)).items())
        if optree.tree_is_leaf(leaf) and dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            names = (field.name for field in dataclasses.fields(leaf) if hasattr(leaf, field.name))
            return _Unpacked(leaf, ((name, unpacked(getattr(leaf, name))) for name in names))
        return leaf

    return optree.tree_map(unpack, tree, is_leaf=lambda node: isinstance(node, Lags | Params | Sharded))


def repacked(tree: PyTree) -> PyTree:
    """The inverse of `unpacked`. As in unpickling, no `__init__` or `__post_init__` runs."""

    def pack(node: Any) -> Any:
        if not isinstance(node, _Unpacked):
            return node
        packed = copy.copy(node.original)
        for key, value in node.items():
            put = type(packed).__setitem__ if isinstance(packed, dict) else object.__setattr__
            put(packed, key, repacked(value))
        return packed

    return optree.tree_map(pack, tree, is_leaf=lambda x: isinstance(x, _Unpacked | Lags | Params | Sharded))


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


def _as_tensor(name: str, array: Any) -> Tensor:
    try:
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise TypeError(f"{name!r} is an array of {array.dtype}, which is not stored: use tolist()") from None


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
