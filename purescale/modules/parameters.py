"""What a module's Parameters have besides their values: class, attributes, hooks and order in memory."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from purescale.modules.lazy import UnitWeight
from purescale.modules.private import gradient_hooks
from purescale.modules.weights import Weight, as_parameter, value_of
from purescale.trees.strides import reordered

_HOOKED_BY = "_purescale_hooked_by"
_ORIGIN = np.zeros(1, np.uint8)


class ParameterSpec(NamedTuple):
    cls: type[nn.Parameter]
    requires_grad: bool
    order: tuple[int, ...] | None
    """The dims from the outermost in memory, unless it is contiguous."""

    @classmethod
    def of(cls, parameter: Tensor) -> "ParameterSpec":
        is_plain = parameter.layout != torch.strided or parameter.is_contiguous()
        # A module from `apply.bind` has Weights.
        own = parameter._cell.cls if isinstance(parameter, Weight) else type(parameter)
        kind = own if own and issubclass(own, nn.Parameter) else nn.Parameter
        return cls(kind, parameter.requires_grad, None if is_plain else parameter.dim_order())

    def make(self, value: Tensor) -> Tensor:
        """A weight for one clone."""
        if (order := self.order) is not None and not value.permute(order).is_contiguous():
            value = value.reordered(order) if isinstance(value, UnitWeight) else reordered(value, order)
        return as_parameter(value, self.cls, self.requires_grad)


def hooks_of(weights: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """The gradient hooks of each parameter that has any."""
    found = {}
    for name, parameter in weights.items():
        hooks, late_hooks = gradient_hooks(parameter)
        if late_hooks:
            raise ValueError(
                f"the parameter {name!r} has a post-accumulate-grad hook, but no .grad is accumulated here. "
                "Remove the hook, and apply it to the gradients that ps.value_and_grad returns"
            )
        if hooks:
            found[name] = hooks
    return found


def hooked(value: Tensor, hooks: list[Any], owner: object) -> Tensor:
    """They see the sum over all of a loss's uses. None is put on a leaf, which outlasts the loss."""
    value = value_of(value)
    if not value.requires_grad:
        return value
    value = value.view_as(value) if value.grad_fn is None else value
    if vars(value).get(_HOOKED_BY) is not owner:
        vars(value)[_HOOKED_BY] = owner
        for hook in hooks:
            value.register_hook(hook)
    return value


def require_separate_memory(module: nn.Module) -> None:
    """In torch, an update of a parameter also moves whatever shares its memory."""
    by_storage = defaultdict(list)
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        if type(x.data) is Tensor and x.layout == torch.strided and x.numel():
            by_storage[x.untyped_storage()].append((name, x))
    for sharers in by_storage.values():
        for (first, x), (second, y) in combinations(sharers, 2):
            if (x.requires_grad or y.requires_grad) and np.shares_memory(_bytes_of(x), _bytes_of(y)):
                raise ValueError(
                    f"{first!r} and {second!r} share memory but are two tensors, so training would pull them "
                    "apart. Tie them by assigning the Parameter itself, as in `b.weight = a.weight`, and "
                    "take any view of it in forward; or give one a .clone()"
                )


def _bytes_of(x: Tensor) -> Any:
    """An array, never read, whose bytes lie in `_ORIGIN` as the tensor's do in its storage."""
    strides = [stride * x.itemsize for stride in (int(x.storage_offset()), *x.stride())]
    return np.lib.stride_tricks.as_strided(_ORIGIN, (2, *x.shape, x.itemsize), (*strides, 1))[1]
