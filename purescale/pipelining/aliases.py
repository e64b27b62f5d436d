"""Tensors that share memory, and the writes that a pipeline must therefore refuse.

Stages get their inputs as separate tensors, and each device has its own batch. So a write that one process
would see through another tensor is lost to the values, to the gradients, or to both.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from purescale.comm.scope import refuse
from purescale.trees.private import write_count
from purescale.trees.strides import span_of


class ReadOnly:
    """Tensors that must stay as they are."""

    def __init__(self, tensors: Iterable[Tensor], complaint: str) -> None:
        self.tensors, self._complaint = list(tensors), complaint
        self._counts = list(map(write_count, self.tensors))

    def require_unwritten(self) -> None:
        if list(map(write_count, self.tensors)) != self._counts:
            refuse(self._complaint)


def sharing(tensors: Sequence[Tensor], others: Iterable[Tensor]) -> list[bool]:
    """For each tensor, whether it may overlap itself, another of them, or one of `others`."""
    spans = list(map(_span, (*tensors, *others)))
    shares = [not tensor.is_nested and _overlaps_itself(tensor) for tensor in tensors]
    shares += [True] * (len(spans) - len(shares))
    reach = farthest = 0
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[index]
        if start < reach:
            shares[index] = shares[farthest] = True
        if stop > reach:
            reach, farthest = stop, index
    return shares[: len(tensors)]


def _span(tensor: Tensor) -> tuple[int, int]:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return 0, 0
    return (start := tensor.data_ptr()), start + span_of(tensor) * tensor.itemsize


def _overlaps_itself(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False
