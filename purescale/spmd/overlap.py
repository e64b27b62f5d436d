"""A linear layer whose weight's gradient is computed while its input's is reduce-scattered."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from purescale.spmd.resharding import SplitMesh
from purescale.trees.private import run_at


def linear(mesh: SplitMesh, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of parts."""
    turn = getattr(x.grad_fn, "turn_in_flight", None)
    if turn is None or not _is_plain_product(x, weight):
        return F.linear(x, weight, bias)
    later = _ForWeight.apply(weight, [x])  # type: ignore[no-untyped-call]
    # An input that was gathered long before would hold up the weight's gradient until then. Recomputation
    # may find it so where the first run did not, so what is saved must not depend on that.
    if turn == mesh.latest_turn:
        run_at(later.grad_fn, turn)
    return _ForInput.apply(x, bias, later, [weight])  # type: ignore[no-any-return,no-untyped-call]


def _is_plain_product(x: Tensor, weight: Tensor) -> bool:
    """Whether it has a weight's gradient, needs no cast, and is not being recorded for the compiler."""
    is_cast = torch.is_autocast_enabled(kind := x.device.type) and x.dtype != torch.get_autocast_dtype(kind)
    has_gradient = torch.is_grad_enabled() and weight.requires_grad and weight.is_floating_point()
    return has_gradient and x.dtype == weight.dtype and not (is_cast or has_torch_function([x, weight]))


class _ForInput(torch.autograd.Function):
    """The product. Each node saves the other factor without being linked to it, so neither waits for both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, _: Tensor, weight: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*weight)
        return F.linear(x, weight[0], bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = _as_matrix(grad).sum(0) if ctx.needs_input_grad[1] else None
        return grad @ ctx.saved_tensors[0], of_bias, grad, None


class _ForWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*x)
        ctx.is_transposed = not weight.is_contiguous()
        return x[0].new_empty(()).expand(*x[0].shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, grad = _as_matrix(ctx.saved_tensors[0]), _as_matrix(grad)
        return (x.T @ grad).T if ctx.is_transposed else grad.T @ x, None


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.size(-1))
