"""The split value: a tensor of the whole shape that has no memory, and holds this rank's part.

Rules run above autograd, so the graph is one of plain operations on parts. What goes around
`__torch_function__`, as an `autograd.Function` does, meets the value's own node, which leads into that graph.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from purescale.layout.split import Shape
from purescale.spmd.private import is_redispatched, is_write_to_view
from purescale.spmd.resharding import SplitMesh, reshard
from purescale.spmd.shardings import COPY, Sharding, cached, is_split, of_gradient
from purescale.trees.private import (
    as_plain_tensors,
    is_transformed,
    keywords_of,
    never_compile,
    run_when_ready,
    tensor_without_memory,
    unwatched,
)
from purescale.trees.split_value import SplitValue

Rule = Callable[..., Any]
"""It takes the function, then the function's arguments."""
RULES: dict[Any, Rule] = {}
FALLBACK, BELOW_AUTOGRAD = "fallback", "below autograd"
"""The keys of the rules for everything else."""
METADATA: set[Any] = set()
"""The functions that need no values."""
_NATIVE, _NUMPY_NAMES = (BuiltinFunctionType, MethodDescriptorType), {"axis": "dim", "keepdims": "keepdim"}
_STALE = (
    "an autograd.Function, TorchScript or torch.func wrote to another view of this split value. Let it write "
    "to a new tensor, or give it wholes with ps.spmd.rule"
)
_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)


class NoRule(Exception):
    """A rule does not cover this call, and has done nothing yet. The arguments are then gathered."""


@dataclass(slots=True, eq=False)
class Part:
    """One rank's part of a value, and all that is known of the whole."""

    local: Tensor
    mesh: SplitMesh
    sharding: Sharding
    shape: Shape
    strides: Shape | None = None
    """Those of the whole, unless it is contiguous. They tell all ranks alike which results are views."""
    is_weight: bool = False
    """Whether it is made of weights alone. Rules then move the other operands."""
    path: str | None = None
    """That of the weight which it is, or is a view of."""
    offset: int | None = None
    """For such a view, where it begins in the whole weight."""
    node: Any = None
    """The `grad_fn` that the split value had when `local` was made."""
    is_adopted: bool = False
    """Whether `local` leads to that node, as when it is a Function's."""
    is_stale: bool = False
    """Whether a write went around the rules, so that its values or its graph are no longer right."""
    aliases: Any = None
    resharded: dict[Any, Tensor] = field(default_factory=dict)

    @property
    def meta(self) -> Tensor:
        return meta_tensor(self.shape, self.strides, self.local.dtype)

    def on(self, local: Tensor) -> "Part":
        """One of the same form, that has no views."""
        return Part(
            local, self.mesh, self.sharding, self.shape, self.strides, self.is_weight, self.path, self.offset
        )

    def to(self, sharding: Sharding, dtype: torch.dtype | None = None) -> Tensor:
        """The part under another sharding, sent in `dtype`. Queries, keys and values share one all-gather."""
        if sharding == self.sharding:
            return self.local
        key = sharding, dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if (local := self.resharded.get(key)) is None:
            local = reshard(self.local.to(dtype) if dtype else self.local, self.mesh, self.sharding, sharding)
            if not self.is_weight and self.sharding != self.mesh.whole:  # A kernel may write to a whole.
                self.resharded[key] = local
        return local


class SplitTensor(SplitValue):
    _part: Part

    @property
    def weight_path(self) -> str | None:
        return self._part.path

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.func's own tensors know only operators. And a dispatch mode, which may run on one rank alone,
        # must not change what is sent.
        if func in METADATA or is_transformed() or is_redispatched(func):
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        if (kwargs := keywords_of(func, kwargs)) and type(func) in _NATIVE:
            kwargs = {_NUMPY_NAMES.get(name, name): x for name, x in kwargs.items()}
        if (rule := RULES.get(func)) is not None and kwargs.get("out") is None:
            try:
                return rule(func, *args, **kwargs)
            except NoRule:
                pass
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:  # Else the rule takes no such call.
                    raise
        return RULES[FALLBACK](func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.no_grad():
            return RULES[BELOW_AUTOGRAD](operator, *args, **kwargs or {})


never_compile(SplitTensor.__torch_function__)
never_compile(SplitTensor.__torch_dispatch__)


def named(names: str) -> list[Any]:
    """torch's functions, methods and properties with these names."""
    found: list[Any] = [getattr(namespace, name, None) for name in names.split() for namespace in _NAMESPACES]
    return [x if callable(x) else x.__get__ for x in found if callable(x) or hasattr(x, "__get__")]


def rule_for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(named(names), rule))
        return rule

    return register


@cached
def meta_tensor(shape: Shape, strides: Shape | None, dtype: torch.dtype) -> Tensor:
    with unwatched(), torch.inference_mode(False):
        if strides is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def wrap(part: Part) -> SplitTensor:
    x = tensor_without_memory(SplitTensor, part.meta, part.local.device)
    x._part = part
    link(x)
    return x


def value_of_part(part: Part) -> Tensor:
    """A plain tensor where that loses nothing, and for scalars, whose graph tells a loss's count."""
    has_terms = COPY in part.sharding and part.local.requires_grad
    return wrap(part) if part.shape and (has_terms or is_split(part.sharding)) else part.to(part.mesh.whole)


def gradient_of(local: Tensor, mesh: SplitMesh, sharding: Sharding, shape: Shape) -> Tensor:
    """The whole gradient, given that of a part."""
    return value_of_part(Part(local, mesh, of_gradient(sharding), shape))


def link(x: SplitTensor) -> None:
    """Give it a node that leads to its part as that is now."""
    if (part := x._part).local.requires_grad and torch.is_grad_enabled():
        with as_plain_tensors():
            part.node = node = _Connect.apply(part.local, x).grad_fn  # type: ignore[no-untyped-call]
        part.is_adopted = False
        if part.path is not None:
            run_when_ready(node)  # Or a Function's gradient would wait here until the backward pass ends.


def part_of(x: Tensor, mesh: SplitMesh | None = None) -> Part:
    """With a mesh, a plain tensor counts as a whole value."""
    if not isinstance(x, SplitTensor):
        assert mesh is not None
        return Part(x, mesh, mesh.whole, tuple(x.shape))
    part = x._part
    with as_plain_tensors():
        if (node := x.grad_fn) is not part.node and torch.is_grad_enabled():  # A Function has returned it.
            part.local = _Adopt.apply(x, [part.local])  # type: ignore[no-untyped-call]
            part.node, part.is_adopted, part.resharded = node, True, {}
            part.is_stale = is_write_to_view(node)
    if part.is_stale and torch.is_grad_enabled():
        raise ValueError(_STALE)
    return part


def mesh_of(operands: Iterable[Any]) -> SplitMesh:
    return next(x._part.mesh for x in operands if isinstance(x, SplitTensor))


def local_of(x: Any) -> Any:
    """A split value's part, and anything else as it is."""
    return part_of(x).local if isinstance(x, SplitTensor) else x


class _Connect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, x: SplitTensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        ctx.mesh, ctx.sharding = x._part.mesh, x._part.sharding
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else part_of(grad, ctx.mesh).to(of_gradient(ctx.sharding)), None


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SplitTensor, holder: list[Tensor]) -> Tensor:
        ctx.form = x._part.mesh, x._part.sharding, x._part.shape
        return holder[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gradient_of(grad, *ctx.form), None


def with_local(x: Tensor, local: Tensor) -> Tensor:
    """The same value, on another tensor with the values of `local_of(x)`."""
    return wrap(x._part.on(local)) if isinstance(x, SplitTensor) else local


def forget_gathered(tensors: Iterable[Tensor]) -> None:
    """For the inputs that recomputation keeps."""
    for x in tensors:
        if isinstance(x, SplitTensor):
            x._part.resharded = {}
