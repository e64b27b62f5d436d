"""Rules for a split vocabulary: the lookup, and cross-entropy that never builds whole logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purescale.spmd.propagation import LocalCall, Policy
from purescale.spmd.resharding import opaque
from purescale.spmd.shardings import is_split
from purescale.spmd.tensor import NoRule, SplitTensor, rule_for
from purescale.trees.split_value import whole

_IGNORED = -(2**62)


@rule_for("embedding")
def _embedding(
    func: Any, ids: Tensor, weight: Tensor, /, padding_idx: int | None = None, **options: Any
) -> Any:
    is_plain = options.get("max_norm") is None and not options.get("scale_grad_by_freq")
    if func is not F.embedding or not is_plain:
        raise NoRule
    operation = LocalCall(func, "...,vo->...o", [ids, weight], Policy(starts=True))
    ids, table = operation.locals()
    if not operation.axes_along("v"):
        return operation.result(func(ids, table, padding_idx))
    own, words = operation.own("v"), len(weight)
    rows, is_own = _local_indices(ids, own)
    rows = rows.masked_fill((ids < 0) | (ids >= words), len(table))  # So that torch refuses them.
    padding = None
    if padding_idx is not None and any(padding_idx % words in part for part in own):
        padding = sum(len(range(part.start, min(part.stop, padding_idx % words))) for part in own)
    return operation.result(func(rows, table, padding).masked_fill(~is_own[..., None], 0))


def _local_indices(ids: Tensor, own: tuple[range, ...]) -> tuple[Tensor, Tensor]:
    """Each id's place among this rank's, or 0, and whether it has one."""
    places, is_own, before = torch.zeros_like(ids), torch.zeros_like(ids, dtype=torch.bool), 0
    for part in own:
        is_inside = (ids >= part.start) & (ids < part.stop)
        places, is_own = places.where(~is_inside, ids - (part.start - before)), is_own | is_inside
        before += len(part)
    return places, is_own


@rule_for("cross_entropy nll_loss")
def _cross_entropy(
    func: Any,
    logits: Tensor,
    target: Tensor,
    /,
    *,
    ignore_index: int,
    label_smoothing: float = 0.0,
    **options: Any,
) -> Any:
    is_usual = options["weight"] is None and target.dtype == torch.int64 and 0 <= label_smoothing <= 1
    has_form = target.shape == logits.shape[:1] + logits.shape[2:]
    if not (is_usual and has_form and isinstance(logits, SplitTensor) and is_split(logits._part.sharding)):
        raise NoRule
    target = whole(target)
    operation = LocalCall(func, "nc...,n...->n...**", [logits, target], Policy(prefers="n"))
    (local, own_target), classes, grid = operation.locals(), logits.size(1), operation.mesh.grid
    places, is_own = _local_indices(own_target, operation.own("c"))
    normaliser, picked = _scores(local, places.unsqueeze(1))
    score = picked.where(is_own, 0)
    if label_smoothing:
        score = score * (1 - label_smoothing) + local.sum(1, dtype=score.dtype) * (label_smoothing / classes)
    # Each rank has a slot of its own, so that one sum of a few numbers for each token brings them all.
    slot, slots = 0, 1
    for axis in operation.axes_along("c"):
        slot, slots = slot * grid.sizes[axis] + grid.ranks[axis], slots * grid.sizes[axis]
    own = F.pad(torch.stack([normaliser, score], -1).unsqueeze(-1), (slot, slots - slot - 1))
    normalisers, scores = whole(operation.result(own)).unbind(-2)
    log_likelihood = scores.sum(-1) - (normalisers.logsumexp(-1) if func is F.cross_entropy else 0)
    # torch's own loss comes last, so that it counts the tokens and refuses a target that is out of range.
    target = target.where((target < 0) | (target >= classes), 0).where(target != ignore_index, _IGNORED)
    loss = F.nll_loss(log_likelihood.unsqueeze(1), target, ignore_index=_IGNORED, **options)
    return loss if torch.is_autocast_enabled(local.device.type) else loss.to(local.dtype)


class _Scores(torch.autograd.Function):
    """The log of the sum of exponentials along dim 1, and the logits at some places, in at least float32.

    Autograd's own backward pass would hold four tensors of the logits' size.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        normaliser = wide.logsumexp(1).clamp_min(torch.finfo(wide.dtype).min)  # All of a part may be -inf.
        ctx.save_for_backward(logits, places, normaliser)
        return normaliser, wide.gather(1, places).squeeze(1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        logits, places, normaliser = ctx.saved_tensors
        of_normaliser, of_picked = (grad.unsqueeze(1) for grad in grads)
        grad = (logits - normaliser.unsqueeze(1)).exp_()
        grad = grad * of_normaliser if torch.is_grad_enabled() else grad.mul_(of_normaliser)
        return grad.scatter_add_(1, places, of_picked), None


_scores: Any = opaque(_Scores.apply)
