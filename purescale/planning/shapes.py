"""What an operator would return and cost, from its arguments' shapes. Each question is put to torch once."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from purescale.trees.private import written_arguments
from purescale.trees.strides import span_of

_aten = torch.ops.aten
# torch counts attention only in its GPU kernels, and no product that adds in place.
_COUNTED_AS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: (_aten._scaled_dot_product_flash_attention, 3),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        _aten._scaled_dot_product_flash_attention_backward,
        4,
    ),
    _aten.addmm_: (_aten.addmm, 3),
    _aten.baddbmm_: (_aten.baddbmm, 3),
}
FILLED = {_aten.ones_like, _aten.full_like, _aten.new_ones, _aten.new_full}
"""These read only their argument's shape."""
# torch has none for these, or one for bfloat16 alone.
_META_KERNELS: dict[Any, Callable[..., Any]] = {
    _aten._grouped_mm: lambda a, b, *rest: _aten._grouped_mm(a.bfloat16(), b.bfloat16(), *rest).to(a.dtype),
    _aten._fused_sgd_: lambda *_, **__: None,
    _aten.batch_norm_update_stats: lambda x, *_: (x.new_empty(x.size(1)), x.new_empty(x.size(1))),
}


class TensorShape(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Inferred(NamedTuple):
    """Tensors among the arguments go by their place in the list that `described` has filled."""

    result: Any
    """With an `Output` for each tensor."""
    outputs: list[tuple[TensorShape, int]]
    """Each with the bytes of its storage."""
    written: dict[int, TensorShape]
    flops: int
    largest: int
    """The bytes of the largest argument or result."""
    is_floating: bool
    largest_result: int
    """In elements."""
    is_by_position: bool
    """Whether its tensors have just two dims, as a mask of rows and positions has."""


class Output(NamedTuple):
    """A place among the arguments, followed by the new tensors."""

    place: int


def described(value: Any, tensors: list[Tensor]) -> Any:
    """A hashable stand-in for arguments, whose tensors are added to `tensors`."""
    kind = type(value)
    if kind is list or kind is tuple:
        return list, *[described(item, tensors) for item in value]
    if isinstance(value, Tensor):
        tensors.append(value)
        has_strides = value.layout == torch.strided and not value.is_nested
        return (Tensor, value.shape, value.stride(), value.dtype) if has_strides else None
    return kind, None if kind is torch.Generator else value  # 1, 1.0 and True are equal, but not alike.


@lru_cache(1 << 14)
def infer(operator: Any, names: tuple[str, ...], arguments: Any, default_dtype: torch.dtype) -> Inferred:
    """Run it on the meta device. The last of the `described` arguments are keywords, with these names."""
    tensors: list[Tensor] = []
    values = _on_meta(arguments, tensors)
    args, kwargs = values[: len(values) - len(names)], dict(zip(names[::-1], values[::-1], strict=False))
    with torch.device("meta"):
        result = _META_KERNELS.get(operator.overloadpacket, operator)(*args, **kwargs)
    count = len(tensors)

    def placed(x: Tensor) -> Output:
        if not any(x is other for other in tensors):
            tensors.append(x)
        return Output(_place_of(x, tensors))

    template = mapped(placed, result, Tensor)
    targets: list[Tensor] = []
    mapped(targets.append, list(written_arguments(operator, args, kwargs)), Tensor)
    touched = tensors[count:] if operator.overloadpacket in FILLED else tensors
    return Inferred(
        template,
        [(_shape_of(x), span_of(x) * x.itemsize) for x in tensors[count:]],
        {_place_of(x, tensors): _shape_of(x) for x in targets},
        flops_of(operator, args, kwargs, result),
        max((x.nbytes for x in touched), default=0),
        any(x.is_floating_point() or x.is_complex() for x in touched),
        max((x.numel() for x in [*tensors[count:], *targets]), default=0),
        all(x.dim() in (0, 2) for x in touched),
    )


def flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if operator.overloadpacket is _aten._grouped_mm:
        return int(2 * args[0].numel() * args[1].size(-1))
    packet, used = _COUNTED_AS.get(operator.overloadpacket, (operator.overloadpacket, None))
    options = {} if used else {name: x for name, x in kwargs.items() if name != "out"}
    return flop_registry[packet](*args[:used], **options, out_val=result) if packet in flop_registry else 0


def mapped(fn: Callable[[Any], Any], value: Any, kind: type) -> Any:
    """An operator's result, with `fn` of each item of this kind."""
    if isinstance(value, kind):
        return fn(value)
    return type(value)(mapped(fn, x, kind) for x in value) if type(value) in (list, tuple) else value


def _on_meta(description: Any, tensors: list[Tensor]) -> Any:
    kind, *parts = description
    if kind is list:
        return [_on_meta(part, tensors) for part in parts]
    if kind is Tensor:
        tensors.append(torch.empty_strided(parts[0], parts[1], dtype=parts[2], device="meta"))
        return tensors[-1]
    return torch.device("meta") if kind is torch.device else parts[0]


def _shape_of(x: Tensor) -> TensorShape:
    return TensorShape(x.shape, x.stride(), x.dtype)


def _place_of(x: Tensor, tensors: list[Tensor]) -> int:
    return next(place for place, other in enumerate(tensors) if other is x)
