"""Joining a loss function's auxiliary results over microbatches, and its Means and Sums over ranks too."""

import zlib
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.collectives import all_gather_json
from purescale.comm.scope import refuse
from purescale.gradients.mean import Counted, as_float64, divisor_of, is_counted, terms_of, without_empty_nan
from purescale.modules.autocast import outside_autocast
from purescale.trees.devices import to_device
from purescale.trees.dtypes import dtype_named, name_of
from purescale.trees.outline import PyTree, walk
from purescale.zero.lazy_weights import materialise


@dataclass(eq=False)
class _Pending:
    """A leaf whose value needs all ranks."""

    parts: list[Tensor]
    """Totals and counts by turns, in float64."""
    dtype: torch.dtype


class Auxiliary:
    """One call's aux on one rank."""

    def __init__(self, rows: Backend, microbatches: int) -> None:
        self._rows, self._microbatches = rows, microbatches
        self._trees: list[PyTree] = []
        self._aux: PyTree = None

    def add(self, aux: PyTree) -> None:
        kept = optree.tree_map(self._kept, aux, is_leaf=is_counted)
        first, own = map(optree.tree_structure, (self._trees[0], kept)) if self._trees else (None, None)
        if first is None or own is None or first.is_prefix(own):
            self._trees.append(kept)
        else:
            refuse(f"aux must have one structure in all microbatches, but was {first}, and then {own}")

    def join(self) -> int:
        """Join the microbatches. Ranks with the same Means get the same number, and one with no rows 0."""
        if not self._trees:
            return 0
        with outside_autocast(self._rows.device):  # It cannot join the other 16-bit type.
            self._aux = optree.tree_map(self._join, *self._trees)
        return 1 + zlib.crc32(repr(_shapes(self._aux)).encode()) % 2**16

    def summed_size(self) -> int:
        """How many numbers `finish` adds up over the ranks."""
        return sum(part.numel() for leaf in _pending(self._aux).values() for part in leaf.parts)

    def finish(self, *, is_alike: bool) -> tuple[PyTree, str | None]:
        """The joined aux, and how its Means differ between ranks. Unless `is_alike`, they compare them."""
        aux, pending = self._aux, list(_pending(self._aux).values())
        if not is_alike:
            mine = [_shapes(aux), _described(aux, pending)] if self._trees else None
            told = [
                pair for pair in enumerate(all_gather_json(self._rows.group, mine)) if pair[1] is not None
            ]
            first, (expected, description) = told[0]
            for rank, (theirs, _) in told:
                if theirs != expected:
                    return aux, f"aux holds the Means {expected} on rank {first}, but {theirs} on rank {rank}"
            if not self._trees:  # It takes the others' Means, at zero.
                zeros = partial(torch.zeros, dtype=torch.float64, device=self._rows.device)
                pending = [_Pending(list(map(zeros, shapes)), torch.float32) for shapes in expected.values()]
                return _rebuilt(description, self._reduced(pending)), None
        if not pending:
            return aux, None
        values = {leaf: x.to(leaf.dtype) for leaf, x in zip(pending, self._reduced(pending), strict=True)}
        return optree.tree_map(lambda x: values[x] if isinstance(x, _Pending) else x, aux), None

    def _reduced(self, pending: list[_Pending]) -> list[Tensor]:
        if not (parts := [part for leaf in pending for part in leaf.parts]):
            return []
        flat = torch.cat([part.flatten() for part in parts])
        self._rows.group.all_reduce(flat, "sum", label="aux").wait()
        sums = map(Tensor.view_as, flat.split([part.numel() for part in parts]), parts)
        means = ((next(sums) / divisor_of(next(sums)) for _ in leaf.parts[::2]) for leaf in pending)
        return [reduce(torch.add, terms) for terms in means]

    def _kept(self, leaf: Any) -> Any:
        """A leaf, as it outlives the microbatch. A Mean's parts may come from the host."""
        if not isinstance(leaf, Counted):
            return materialise(leaf)
        kept, device = _Pending([], torch.float32), self._rows.device
        for total, count in terms_of(leaf).pairs():
            total = to_device(torch.as_tensor(materialise(total)), device)
            kept.dtype = torch.promote_types(kept.dtype, total.dtype)
            total, count = total.double(), as_float64(materialise(count), device)
            is_sum = not kept.parts and terms_of(leaf).sum is not None
            kept.parts += [total if is_sum else without_empty_nan(total, count), count]
        return kept

    def _join(self, *leaves: Any) -> Any:
        """One leaf, from all microbatches."""
        if self._microbatches == 1:
            return leaves[0]
        if isinstance(leaves[0], _Pending):
            by_part = zip(*(leaf.parts for leaf in leaves), strict=True)
            return _Pending([reduce(torch.add, parts) for parts in by_part], leaves[0].dtype)
        if isinstance(leaves[0], Tensor) and len({leaf.shape[1:] for leaf in leaves}) == 1:
            return torch.cat([torch.atleast_1d(leaf) for leaf in leaves])
        return list(leaves)


def _pending(aux: PyTree) -> dict[str, _Pending]:
    found = ((path, leaf) for path, leaf in walk(aux) if isinstance(leaf, _Pending))
    return dict(sorted(found, key=lambda pair: pair[0]))


def _shapes(aux: PyTree) -> dict[str, list[list[int]]]:
    return {path: [list(part.shape) for part in leaf.parts] for path, leaf in _pending(aux).items()}


def _described(node: PyTree, pending: list[_Pending]) -> Any:
    """The containers of a tree, and where its Means lie in them, as JSON."""
    if isinstance(node, _Pending):
        return ["mean", pending.index(node), name_of(node.dtype)]
    if node is None or optree.tree_is_leaf(node):
        return None
    children, _, keys, _ = optree.tree_flatten_one_level(node)
    if optree.is_namedtuple(node):
        kind, keys = "namedtuple", node._fields
    else:
        kinds = {"dict": Mapping, "list": list, "tuple": tuple, "record": object}
        kind = next(name for name, cls in kinds.items() if isinstance(node, cls))
    names = [key if isinstance(key, int) and kind == "dict" else str(key) for key in keys]
    return [kind, names, [_described(child, pending) for child in children]]


def _rebuilt(description: Any, values: list[Tensor]) -> PyTree:
    """A namespace stands for a node of the user's own class, which this rank may never have seen."""
    if description is None or description[0] == "mean":
        return description and values[description[1]].to(dtype_named(description[2]))
    kind, keys, children = description
    items = dict(zip(keys, (_rebuilt(child, values) for child in children), strict=True))
    if kind in ("list", "tuple"):
        return list(items.values()) if kind == "list" else tuple(items.values())
    if kind == "namedtuple":
        return namedtuple("Aux", keys)(**items)
    return items if kind == "dict" else SimpleNamespace(**items)
