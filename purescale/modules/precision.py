"""What mixed precision needs of a clone, besides running under autocast."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules.autocast import mixed_precision, widened
from purescale.modules.cloner import Clone, wrap_forward
from purescale.modules.tables import rounded
from purescale.trees.outline import tensors_in
from purescale.trees.params import Precision
from purescale.trees.private import BUFFERS, PARAMETERS
from purescale.trees.templates import Survey


def for_inputs(precision: Precision | None, inputs: Any) -> Precision | None:
    if precision and any(x.dtype == torch.float64 for x in tensors_in(inputs)):
        return replace(precision, has_float64_inputs=True)
    return precision


def follow_precision(clone: Clone) -> None:
    if (precision := clone.precision) is None:
        return
    stored, gathered = precision.stored, precision.gathered
    clone.around.append(partial(_under_autocast, precision, clone.device))
    # Autocast casts only to 16 bits, and leaves float64 alone.
    has_float64 = torch.float64 in stored.values()
    is_beyond_autocast = (precision.dtype.itemsize != 2 or has_float64) and stored != gathered
    for part, module in zip(clone.snapshot.submodules, clone.modules, strict=True):
        names = [name for name in part.parameters.values() if name and name in stored]
        if "running_mean" in part.buffers and all(dtype.itemsize > 2 for dtype in stored.values()):
            _widen_statistics(module)
        if part.path in precision.exact_modules:
            wrap_forward(module, _without_autocast)
        elif is_beyond_autocast and (names or not part.path):
            dtypes = [gathered[name] for name in names] or [precision.dtype, torch.float32]
            _cast_before(module, max(dtypes, key=lambda dtype: dtype.itemsize))
        elif names and not has_float64:
            is_layer = not part.children or isinstance(module, nn.MultiheadAttention)
            if precision.has_float64_inputs and is_layer:
                _cast_before(module, torch.float32)
            if any(gathered[name].itemsize < stored[name].itemsize for name in names):
                vars(module)[PARAMETERS] = rounded(vars(module)[PARAMETERS])


def _under_autocast(precision: Precision, device: torch.device, work: Callable[[], Any]) -> Any:
    with mixed_precision(precision, device):
        return work()


def _widen_statistics(module: nn.Module) -> None:
    """`param_dtype` may have widened a 16-bit norm, whose kernel takes one type. Stand-ins have no values."""
    buffers = vars(module)[BUFFERS]
    buffers.update({name: widened(x) for name, x in buffers.items() if type(x) is Tensor})


def _without_autocast(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    weight = next(module.parameters())
    args, kwargs = _cast_inputs(weight.dtype, module, args, kwargs)
    with torch.autocast(weight.device.type, enabled=False):
        return forward(*args, **kwargs)


def _cast_before(module: nn.Module, dtype: torch.dtype) -> None:
    module.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return tuple(_cast(dtype, x) for x in args), {name: _cast(dtype, x) for name, x in kwargs.items()}


def _cast(dtype: torch.dtype, value: Any) -> Any:
    if not _is_container(value):
        return value.to(dtype) if _is_other_float(dtype, value) else value
    return Survey(value, partial(_is_other_float, dtype), opens=_is_container).map(lambda x: x.to(dtype))


def _is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | dict) or (not isinstance(value, Tensor) and is_dataclass(value))


def _is_other_float(dtype: torch.dtype, value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype
