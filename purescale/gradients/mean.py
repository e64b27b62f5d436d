"""A mean whose parts lie on several ranks and in several microbatches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from purescale.trees.devices import to_device
from purescale.trees.private import register_node


@dataclass(frozen=True, eq=False)
class Mean:
    """A sum and a count. Both are added up over all ranks and microbatches before they are divided.

    Use it wherever the count is not the number of rows, as with masked tokens. `mean + scalar` adds a term
    such as a penalty, weighted by the count; `mean * scalar` scales it. A mean of nothing is 0, even if
    its total is NaN. The count may be a sum of weights, but takes no gradient.
    """

    total: Tensor
    count: Tensor | float

    def __add__(self, term: "Mean | Tensor | float") -> "Mean":
        if isinstance(term, Mean):
            if term.count is not self.count:
                raise TypeError(
                    "two Means with different counts cannot be added, as a loss has one count. "
                    "Put both terms over one count, and report the other Mean in aux"
                )
            return Mean(self.total + term.total, self.count)
        # A 16-bit term would overflow or round, once multiplied by thousands of tokens.
        weighted = torch.as_tensor(term, dtype=torch.float64) * self.count
        dtypes = (torch.float32, torch.result_type(self.total, term))
        weighted = weighted.to(torch.promote_types(*dtypes))
        # Where nothing was counted, the term may be the NaN of an empty mean.
        if isinstance(self.count, Tensor):
            is_counted = to_device(self.count != 0, weighted.device)
            return Mean(self.total + weighted.where(is_counted, 0), self.count)
        return Mean(self.total + (weighted if self.count else weighted.nan_to_num()), self.count)

    def __sub__(self, term: "Mean | Tensor | float") -> "Mean":
        return self + term * -1

    def __mul__(self, factor: Tensor | float) -> "Mean":
        return Mean(self.total * factor, self.count)

    def __truediv__(self, divisor: Tensor | float) -> "Mean":
        return Mean(self.total / divisor, self.count)

    __radd__ = __add__
    __rmul__ = __mul__

    def tree_flatten(self) -> tuple[tuple[Any, ...], None, tuple[str, ...]]:
        return (self.total, self.count), None, ("total", "count")

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        return cls(*children)


register_node(Mean)


def is_mean(node: object) -> bool:
    return isinstance(node, Mean)
