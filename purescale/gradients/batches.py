"""Cutting a batch into microbatches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree, walk


class Microbatches:
    """A batch, cut along its first dimension into parts that differ by at most one row.

    Scalars and leaves that are not tensors go to every part. Parts are moved to the device when asked for.
    """

    def __init__(self, batch: PyTree, count: int, device: torch.device) -> None:
        require_count(count)
        self.whole, self._count, self._device = optree.tree_map(_readable, batch), count, device
        self._lengths = {path: len(leaf) for path, leaf in walk(self.whole) if _has_rows(leaf)}
        if count > 1 and not self._lengths:
            raise ValueError(f"the batch holds no tensor with rows to cut into {count} microbatches")
        if count > 1:
            self.rows(0)

    def rows(self, index: int) -> int:
        """The number of rows in one part. A batch with no tensors counts as one row."""
        (first, total), *others = self._lengths.items() or [("", 1)]
        for path, length in others:
            if length != total:
                raise ValueError(
                    f"the batch's {first!r} has {total} rows and its {path!r} has {length}. Give every "
                    "tensor one row for each example, and close over those that are shared"
                )
        return total // self._count + (index < total % self._count)

    def is_empty(self, index: int) -> bool:
        return bool(self._lengths) and max(self._lengths.values()) <= index

    def __getitem__(self, index: int) -> PyTree:
        def part(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if self._count > 1 and _has_rows(leaf):
                size, longer = divmod(len(leaf), self._count)
                leaf = leaf.narrow(0, index * size + min(index, longer), size + (index < longer))
            return to_device(leaf.detach(), self._device)

        return optree.tree_map(part, self.whole)


def require_count(microbatches: int) -> None:
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"microbatches must be a whole number from 1, not {microbatches!r}")


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def _readable(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, np.ndarray):
        return torch.tensor(leaf)
    if isinstance(leaf, Mapping):  # A tokenizer's output, for one.
        return {key: optree.tree_map(_readable, value) for key, value in leaf.items()}
    if any(map(_has_rows, getattr(leaf, "__dict__", {}).values())):
        raise TypeError(
            f"the batch holds a {type(leaf).__name__}, whose tensors cannot be counted, cut or moved. "
            "Use a dict or a tuple, or register the class with optree"
        )
    return leaf
