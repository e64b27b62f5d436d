"""Any pytree of tensors, seen as parameters with dotted paths."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from purescale.trees.params import Params, Structure

PyTree: TypeAlias = Any


@dataclass(frozen=True)
class Outline:
    """All of a parameter tree but its values. `structure` is that of a flat `Params` of it."""

    structure: Structure
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    treespec: optree.PyTreeSpec
    leaf_paths: tuple[str, ...]
    """The parameter at each leaf of `treespec`, by its first name."""

    @property
    def paths(self) -> tuple[str, ...]:
        """In registration order, a tied weight once."""
        return self.structure.names

    @property
    def frozen(self) -> frozenset[str]:
        return self.structure.frozen

    @cached_property
    def trainable(self) -> frozenset[str]:
        return frozenset(self.paths) - self.frozen

    @property
    def names_of(self) -> dict[str, list[str]]:
        return self.structure.names_of

    @cached_property
    def names_within(self) -> dict[str, list[str]]:
        """For each name and each part that holds one, the names that it is or holds."""
        within: dict[str, list[str]] = {}
        for name in self.structure.positions:
            for path in (*ancestors(name), name):
                within.setdefault(path, []).append(name)
        return within

    def first_name(self, name: str) -> str:
        return self.paths[self.structure.positions[name]]

    def shape(self, path: str) -> tuple[int, ...]:
        return self.shapes[self.structure.positions[path]]

    def dtype(self, path: str) -> torch.dtype:
        return self.dtypes[self.structure.positions[path]]

    def meta(self, path: str) -> Tensor:
        return torch.empty(self.shape(path), dtype=self.dtype(path), device="meta")

    def build(self, values: Mapping[str, Any]) -> PyTree:
        """The tree, with these values by path."""
        return self.treespec.unflatten([values[path] for path in self.leaf_paths])

    def freeze(self, paths: Collection[str]) -> "Outline":
        return replace(self, structure=replace(self.structure, frozen=self.frozen.union(paths)))

    def select(self, paths: Collection[str]) -> "Outline":
        """The outline of a flat `Params` that holds just these parameters."""
        structure = self.structure.select(paths)
        kept = structure.names
        treespec = optree.tree_structure(Params.tree_unflatten(structure, [torch.empty(0)] * len(kept)))  # type: ignore[arg-type]
        return Outline(structure, tuple(map(self.shape, kept)), tuple(map(self.dtype, kept)), treespec, kept)

    def __hash__(self) -> int:
        return hash(self.structure)


def outline_of(tree: PyTree) -> tuple[Outline, dict[str, Tensor]]:
    """Split a plain tree into its outline and its tensors by path. One tensor at two leaves is a tie.

    Dicts keep their insertion order. Tensors that cannot have a gradient count as frozen.
    """
    leaves, treespec = optree.tree_flatten(tree)
    named: list[tuple[str, int]] = []
    frozen: list[str] = []
    exact: list[str] = []
    styles: list[tuple[str, str]] = []
    modules: list[tuple[str, tuple[str, ...]]] = []
    for path, node in walk(treespec.unflatten(range(len(leaves))), stop_at=Params):
        if not isinstance(node, Params):
            named.append((path, node))
            continue
        named += [(join(path, name), node[name]) for name in node.structure.positions]  # type: ignore[misc]
        frozen += [join(path, name) for name in node.structure.frozen]
        exact += [join(path, name) for name in node.structure.full_precision]
        styles += [(join(path, name), style) for name, style in node.structure.tensor_styles]
        modules += [(join(path, name), classes) for name, classes in node.structure.modules]

    tensors: dict[str, Tensor] = {}
    for path, index in named:
        leaf = leaves[index]
        if not isinstance(leaf, Tensor):
            raise TypeError(f"parameter {path!r} must be a tensor, not {type(leaf).__name__}")
        if path in tensors:
            raise ValueError(f"two leaves of the tree have the path {path!r}; rename one of them")
        tensors[path] = leaf
        if not (leaf.is_floating_point() or leaf.is_complex()):
            frozen.append(path)

    params = Params(tensors, frozen=frozen)
    first_names = {id(tensor): path for path, tensor in params.items()}
    exact_paths = frozenset(first_names[id(tensors[name])] for name in exact)
    outline = Outline(
        structure=replace(
            params.structure, modules=tuple(modules), full_precision=exact_paths, tensor_styles=tuple(styles)
        ),
        shapes=tuple(tuple(tensor.shape) for tensor in params.values()),
        dtypes=tuple(tensor.dtype for tensor in params.values()),
        treespec=treespec,
        leaf_paths=tuple(first_names[id(leaf)] for leaf in leaves),
    )
    return outline, dict(params)


def walk(tree: PyTree, *, stop_at: type | tuple[type, ...] = (), path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, or node of a `stop_at` class, with its dotted path. Dicts go in insertion order."""
    if isinstance(tree, stop_at) or optree.tree_is_leaf(tree):
        yield path, tree
        return
    children, _, keys, _ = optree.tree_flatten_one_level(tree)
    if isinstance(tree, dict):
        keys, children = tuple(tree), list(tree.values())
    elif optree.is_namedtuple(tree):
        keys = optree.namedtuple_fields(tree)
    for key, child in zip(keys, children, strict=True):
        yield from walk(child, stop_at=stop_at, path=join(path, str(key)))


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent and name else parent or name


TORCH_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""What DistributedDataParallel, torch.compile, FSDP and torch's checkpoint wrapper put into names."""


def without_wrappers(path: str, wrappers: Collection[str] = ("_orig_mod",)) -> str:
    """Without the steps that wrappers add to a name; by default that of `torch.compile(module)`."""
    if not any(map(path.__contains__, wrappers)):
        return path
    return ".".join(name for name in path.split(".") if name not in wrappers)


def ancestors(path: str) -> list[str]:
    """The parts that hold `path`, from the root ("") inward."""
    return ["", *accumulate(path.split(".")[:-1], "{}.{}".format)] if path else []


def natural_order(path: str) -> tuple[list[str | int], str]:
    """A sort key that puts "h.2" before "h.10"."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", path))], path


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in optree.tree_leaves(tree) if isinstance(x, Tensor)]


def cloned(tree: PyTree) -> PyTree:
    return optree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, tree)
