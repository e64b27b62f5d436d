"""Rules for what looks at a split value and computes nothing: at its form, its graph or its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.spmd.aliases import writing
from purescale.spmd.report import note_gather
from purescale.spmd.shardings import is_split, of_gradient
from purescale.spmd.tensor import (
    METADATA,
    RULES,
    Part,
    SplitTensor,
    gradient_of,
    link,
    local_of,
    named,
    part_of,
    rule_for,
)
from purescale.trees.split_value import whole

METADATA.update(
    named(
        """shape size dim ndim ndimension numel nelement __len__ stride storage_offset is_contiguous dim_order
        dtype element_size itemsize nbytes is_floating_point is_complex is_signed is_conj is_neg is_inference
        device get_device is_cpu is_cuda is_meta is_xpu is_mps layout is_sparse is_nested is_quantized
        is_mkldnn requires_grad result_type names _base _version _is_view __hash__ __dir__"""
    )
)
_PROPERTIES: Any = Tensor
RULES[whole] = lambda _, x: part_of(x).to(x._part.mesh.whole)


@rule_for("grad_fn")
def _node(_: Any, x: SplitTensor) -> Any:
    """The one that its whole gradient goes through: that of a Function which returned it, or its part's."""
    part = part_of(x)
    return part.node if part.is_adopted else part.local.grad_fn


@rule_for("is_leaf output_nr retain_grad retains_grad")
def _of_part(func: Any, x: SplitTensor) -> Any:
    return func(local_of(x))


@rule_for("__repr__")
def _describe(_: Any, x: SplitTensor, **__: Any) -> str:
    """It does not gather, since one rank may print alone."""
    return f"<split value of shape {x._part.shape}, of which this rank has {tuple(x._part.local.shape)}>"


@rule_for("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
@rule_for("new new_zeros new_ones new_empty new_full new_tensor new_empty_strided")
def _new_like(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, SplitTensor):
        return NotImplemented
    return func(torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape), *args, **kwargs)


@rule_for("data_ptr numpy __array__ untyped_storage")
def _memory(func: Any, x: SplitTensor, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel may read or write there at any later time, so the value becomes whole for good."""
    if is_split((part := part_of(x)).sharding):
        note_gather(func, part)
    if part.path is not None:
        return func(part.resharded.setdefault(func, part.to(part.mesh.whole)), *args, **kwargs)
    with writing(x):
        return func(part.local, *args, **kwargs)


def _set_data(_: Any, x: Tensor, values: Tensor) -> None:
    if isinstance(x, SplitTensor):
        x.data.copy_(values.detach())
    else:
        x.data = whole(values)


@rule_for("requires_grad_")
def _set_requires_grad(_: Any, x: SplitTensor, requires_grad: bool = True) -> Tensor:
    if (part := part_of(x)).local.requires_grad != requires_grad:
        part.local, part.resharded = part.local.detach().requires_grad_(requires_grad), {}
        with torch.enable_grad():
            link(x)
    return x


@rule_for("grad")
def _grad(_: Any, x: SplitTensor) -> Tensor | None:
    return _as_gradient(part_of(x), local_of(x).grad)


def _set_grad(_: Any, x: Tensor, grad: Tensor | None) -> None:
    local_of(x).grad = _as_part_of_gradient(x, grad)


@rule_for("register_hook")
def _register_hook(_: Any, x: SplitTensor, hook: Callable[[Any], Tensor | None]) -> Any:
    mesh, sharding, shape = (part := part_of(x)).mesh, part.sharding, part.shape  # The part would be a cycle.

    def on_part(grad: Tensor | None) -> Tensor | None:
        new = hook(None if grad is None else gradient_of(grad, mesh, sharding, shape))
        return None if new is None else part_of(new, mesh).to(of_gradient(sharding))

    return part.local.register_hook(on_part)


def _differentiate(func: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor], **options: Any) -> Any:
    """`torch.autograd.grad`."""
    seeds = optree.tree_map(whole, options.pop("grad_outputs"))
    grads = func(list(map(whole, outputs)), list(map(local_of, inputs)), seeds, **options)
    pairs = zip(inputs, grads, strict=True)
    return tuple(_as_gradient(x._part, grad) if isinstance(x, SplitTensor) else grad for x, grad in pairs)


def _as_gradient(x: Part, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else gradient_of(grad, x.mesh, x.sharding, x.shape)


def _as_part_of_gradient(x: Tensor, grad: Tensor | None) -> Tensor | None:
    if grad is None or not isinstance(x, SplitTensor):
        return whole(grad)
    return part_of(grad, x._part.mesh).to(of_gradient(x._part.sharding))


RULES[torch.autograd.grad] = _differentiate
RULES[_PROPERTIES.data.__set__] = _set_data
RULES[_PROPERTIES.grad.__set__] = _set_grad
RULES[_PROPERTIES.requires_grad.__set__] = _set_requires_grad
