"""Rules for what looks at a split value and computes nothing: at its form, its graph or its gradient."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from purescale.spmd.aliases import writing
from purescale.spmd.fallback import on_wholes
from purescale.spmd.report import note_gather
from purescale.spmd.shardings import is_split, of_gradient
from purescale.spmd.tensor import (
    METADATA,
    RULES,
    NoRule,
    Part,
    SplitTensor,
    gradient_of,
    link,
    local_of,
    named,
    part_of,
    rule_for,
)
from purescale.trees.private import as_plain_tensors
from purescale.trees.split_value import whole

METADATA.update(
    named(
        """shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dim_order
        dtype element_size itemsize nbytes is_floating_point is_complex is_signed is_conj is_neg is_inference
        device get_device is_cpu is_cuda is_meta is_xpu is_mps layout is_sparse is_nested is_quantized
        is_mkldnn requires_grad result_type names _base _version _is_view __hash__ __dir__"""
    )
)
_PROPERTIES: Any = Tensor
_NODE_HOOK = (
    "a hook on the grad_fn of a split value would see only this rank's part. Register it on the tensor, "
    "or with the module's register_full_backward_hook"
)
RULES[whole] = lambda _, x: part_of(x).to(x._part.mesh.whole)


@rule_for("grad_fn")
def _node(_: Any, x: SplitTensor) -> Any:
    """The one that its whole gradient goes through: that of a Function which returned it, or its part's."""
    if (part := part_of(x)).is_adopted:
        return part.node
    if (node := part.local.grad_fn) is not None and part.sharding != part.mesh.whole and _is_users_read():
        _refuse_hooks(node)
    return node


def _is_users_read() -> bool:
    """This package reads nodes too, to walk graphs. Handlers between it and the reader do not count."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "grad_fn" in frame.f_code.co_names and frame.f_code.co_name not in ("_node", "__torch_function__"):
            return not frame.f_globals.get("__name__", "").startswith("purescale.")
    return True


def _refuse_hooks(node: Node) -> None:
    """They would see parts. Only a handle leads to a node's hooks, so each kind gets one that checks."""

    def check(*_: object) -> None:
        hooks = [getattr(x, "func", x) for handle in handles for x in handle.hooks_dict_ref().values()]
        if not all(str(getattr(hook, "__module__", "")).startswith("purescale.") for hook in hooks):
            raise ValueError(_NODE_HOOK)

    handles: list[Any] = [node.register_prehook(check), node.register_hook(check)]


@rule_for("is_leaf output_nr retain_grad retains_grad grad register_hook")
def _of_gradient(func: Any, x: SplitTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Other Functions may have taken what a Function returned, so only its own node sees all its gradient."""
    with torch.enable_grad():
        part = part_of(x)
    if part.is_adopted:
        with as_plain_tensors():
            return func(x, *args, **kwargs)
    if func is Tensor.register_hook:
        return _register_hook(part, *args, **kwargs)
    found = func(part.local)
    return _as_gradient(part, found) if isinstance(found, Tensor) else found


@rule_for("__repr__ __format__")
def _describe(func: Any, x: SplitTensor, *_: Any, **__: Any) -> Any:
    """It does not gather, since one rank may print alone."""
    if func is Tensor.__format__ and not x.dim():
        raise NoRule
    return f"<split value of shape {x._part.shape}, of which this rank has {tuple(x._part.local.shape)}>"


@rule_for("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
@rule_for("new new_zeros new_ones new_empty new_full new_tensor new_empty_strided")
def _new_like(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, SplitTensor):
        raise NoRule
    return func(torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape), *args, **kwargs)


@rule_for("data_ptr numpy __array__ untyped_storage as_strided")
def _memory(func: Any, x: SplitTensor, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel may read or write there at any later time, so the value becomes whole for good."""
    if is_split((part := part_of(x)).sharding):
        note_gather(func, part)
    if part.path is None:
        with writing(x):
            return func(part.local, *args, **kwargs)
    if part.offset is not None and [*args[2:], kwargs.get("storage_offset")][0] is not None:
        raise ValueError(f"as_strided takes an offset in the split weight {part.path!r}, not in its view")
    if (values := part.resharded.get(key := (func, torch.is_grad_enabled()))) is None:
        values = part.to(part.mesh.whole)
        if values.stride() != x.stride() or func.__name__ == "as_strided":
            values = values.new_empty_strided(x.shape, x.stride()).copy_(values)
        part.resharded[key] = values
    return getattr(values, func.__name__)(*args, **kwargs)  # A lazy weight has methods of its own.


@rule_for("storage_offset")
def _offset(func: Any, x: SplitTensor) -> Any:
    return _memory(func, x) if x._part.aliases and x._part.aliases.base is not None else x._part.offset or 0


def _set_data(_: Any, x: Tensor, values: Tensor) -> None:
    with writing(x) if isinstance(x, SplitTensor) else nullcontext():
        local_of(x).data = whole(values)


@rule_for("requires_grad_")
def _set_requires_grad(_: Any, x: SplitTensor, requires_grad: bool = True) -> Tensor:
    """A leaf becomes whole, so that it and its `grad` can be written in place."""
    if (part := part_of(x)).local.requires_grad == requires_grad:
        return x
    with writing(x) if requires_grad and part.path is None else nullcontext():
        part.local, part.node, part.resharded = part.local.detach().requires_grad_(requires_grad), None, {}
    with torch.enable_grad(), as_plain_tensors():
        x.detach_()
        link(x)
    return x


def _set_grad(_: Any, x: Tensor, grad: Tensor | None) -> None:
    if grad is not None and isinstance(x, SplitTensor):
        grad = part_of(grad, x._part.mesh).to(of_gradient(x._part.sharding))
    local_of(x).grad = whole(grad)


def _register_hook(x: Part, hook: Callable[[Any], Tensor | None]) -> Any:
    mesh, sharding, shape = x.mesh, x.sharding, x.shape  # The part would be a cycle.

    def on_part(grad: Tensor | None) -> Tensor | None:
        new = hook(None if grad is None else gradient_of(grad, mesh, sharding, shape))
        return None if new is None else part_of(new, mesh).to(of_gradient(sharding))

    return x.local.register_hook(on_part)


@torch.enable_grad()
def _differentiate(func: Any, outputs: Sequence[Tensor], inputs: Sequence[Tensor], **options: Any) -> Any:
    """`torch.autograd.grad`."""
    seeds = optree.tree_map(whole, options.pop("grad_outputs"))
    parts = [part_of(x) if isinstance(x, SplitTensor) else None for x in inputs]
    ends = [
        GradientEdge(part.node, x.output_nr) if part and part.is_adopted else local_of(x)
        for x, part in zip(inputs, parts, strict=True)
    ]
    pairs = zip(parts, func(list(map(whole, outputs)), ends, seeds, **options), strict=True)
    return tuple(_as_gradient(x, grad) if x and not x.is_adopted else grad for x, grad in pairs)


def _as_gradient(x: Part, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else gradient_of(grad, x.mesh, x.sharding, x.shape)


RULES[Tensor.tolist] = lambda _, x: whole(x).tolist()
RULES[Tensor.backward] = RULES[torch.autograd.backward] = torch.enable_grad()(on_wholes)
RULES[Tensor.detach_] = RULES[torch.detach_] = partial(_set_requires_grad, requires_grad=False)
RULES[torch.autograd.grad] = _differentiate
RULES[_PROPERTIES.data.__set__] = _set_data
RULES[_PROPERTIES.grad.__set__] = _set_grad
RULES[_PROPERTIES.requires_grad.__set__] = _set_requires_grad
