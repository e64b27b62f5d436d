"""Batch norm in training, with the statistics of all ranks' rows."""

import math
from itertools import compress
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from purescale.comm.backend import Backend
from purescale.comm.scope import LOSS_SCOPE, CutScope, refuse
from purescale.comm.undispatched import requiring_dispatch
from purescale.trees.private import is_transformed


def batch_norm(x: Tensor, *arguments: Any) -> Any:
    """A torch function mode, such as the one that replays a stage, sees it as one operation."""
    if has_torch_function((x,)):
        return handle_torch_function(batch_norm, (x,), x, *arguments)
    running_mean, running_var, weight, bias, momentum, eps, name = arguments
    scope = cast(CutScope, LOSS_SCOPE.get())
    rows, had_communicated = scope.share_statistic(name), scope.has_communicated
    is_composite = is_transformed()
    count, mean, variance = _statistics(x if is_composite else x.detach(), rows, is_composite)
    scope.has_communicated = had_communicated  # It sends nothing in a rerun, so it need not prevent one.
    if x.is_cpu and not is_composite and count == 1:
        refuse(f"{name} needs more than one value for each channel in training, and the whole batch has one")
    with torch.no_grad():
        unbiased = variance * (count / (count - 1).clamp(min=1))
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            if running is not None and not scope.is_rerun:
                running.copy_(running + (value - running) * (count.clamp(max=1) * momentum))
    if is_composite:
        return _normalised(x, weight, bias, mean, variance, eps)
    return _Normalise.apply(x, weight, bias, count, mean, variance, eps, rows)  # type: ignore[no-untyped-call]


def _statistics(x: Tensor, rows: Backend, is_composite: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The count, means and variances. Ranks share their own moments, since sums of squares would cancel."""
    dtype, dims = torch.promote_types(x.dtype, torch.float32), [0, *range(2, x.dim())]
    if not (size := math.prod(map(x.size, dims))):
        mean = variance = x.sum(dims, dtype=dtype)
    elif is_composite:
        variance, mean = torch.var_mean(x.to(dtype), dims, correction=0)
    else:  # Unlike var_mean, it gives float32 results without a float32 copy of x.
        unused = x.new_zeros(2, x.size(1), dtype=dtype)
        mean, variance = torch.batch_norm_update_stats(x, unused[0], unused[1], 0)
    own = torch.stack([torch.full_like(mean, size, dtype=torch.float64), mean.double(), variance.double()])
    with requiring_dispatch(False):  # Statistics are not tokens on their way to experts.
        counts, means, variances = rows.all_gather(own[None], even=True).unbind(1)
    count = counts[:, 0].sum()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return count, mean.to(dtype), variance.to(dtype)


def _normalised(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    """In operations that have every derivative."""
    y = (x.movedim(1, -1) - mean) * (variance + eps).rsqrt()
    return (y * _filled(weight, 1, mean) + _filled(bias, 0, mean)).to(x.dtype).movedim(-1, 1)


class _Normalise(torch.autograd.Function):
    """Like torch's kernel, it keeps only `x` for backward, and makes no wider copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any) -> Tensor:
        count, mean, variance, ctx.eps, ctx.rows = others
        ctx.save_for_backward(x, weight, bias, count, mean, variance)
        return F.batch_norm(x, mean, variance, _filled(weight, 1, mean), _filled(bias, 0, mean), eps=ctx.eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, count, mean, variance = ctx.saved_tensors
        wanted, eps = ctx.needs_input_grad, ctx.eps
        if torch.is_grad_enabled():  # The gradient will be differentiated, as in a gradient penalty.
            y = _normalised(x, weight, bias, *_statistics(x, ctx.rows, True)[1:], eps)
            inputs = list(compress((x, weight, bias), wanted))
            grads = iter(torch.autograd.grad(y, inputs, grad, create_graph=True))
            return tuple(next(grads) if is_wanted else None for is_wanted in wanted)
        scale, inverse, result = _filled(weight, 1, mean), (variance + eps).rsqrt(), None
        sums = [torch.zeros_like(mean), torch.zeros_like(mean)]
        if len(x) == 1:  # A CPU's kernel misreads some strides of one row, which the whole batch has not.
            grad, x = grad.contiguous(), x.contiguous()
        if x.numel():
            _, *sums = torch.ops.aten.native_batch_norm_backward(
                grad, x, scale, None, None, mean, inverse, True, eps, [False, True, True]
            )
        if wanted[0]:
            slope, offset = ctx.rows.all_reduce(torch.stack(sums)) * (scale * inverse / -count.clamp(min=1))
            result = F.batch_norm(x, mean, variance, slope, offset, eps=eps)
            result.addcmul_(grad, (scale * inverse).view(-1, *[1] * (x.dim() - 2)))
        return result, sums[0] if wanted[1] else None, sums[1] if wanted[2] else None, *[None] * 5


def _filled(weight: Tensor | None, default: float, like: Tensor) -> Tensor:
    """A copy, so that a rank with no rows gathers the weight just when the others do."""
    return torch.full_like(like, default) if weight is None else weight.to(like.dtype, copy=True)
