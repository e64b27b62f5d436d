"""The rule for attention: by heads where there are enough, and else by queries, on gathered keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purescale.spmd.propagation import LocalCall, Policy
from purescale.spmd.resharding import opaque
from purescale.spmd.shardings import COPY, WHOLE, Cut
from purescale.spmd.tensor import NoRule, SplitTensor, rule_for
from purescale.trees.private import without_dispatch_modes

_BY_HEADS = "...h**,...h**,...h**,...h**->...h**"
_BY_QUERIES = "...hq*,...h**,...h**,...hq*->...hq*"


@rule_for("scaled_dot_product_attention")
def _attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    has_own_mask = attn_mask is not None and (is_causal or not _is_ordinary(attn_mask))
    if has_own_mask or min(query.dim(), key.dim(), value.dim()) < 3:
        raise NoRule
    mask = None if attn_mask is None else attn_mask[(None,) * max(3 - attn_mask.dim(), 0)]
    grouped = "h" * enable_gqa
    operation = LocalCall(func, _BY_HEADS, [query, key, value, mask], Policy(prefers="h", grouped=grouped))
    if _gathers(operation, query):
        heads = query.size(-3)
        repeated = [x.repeat_interleave(heads // x.size(-3), -3) if enable_gqa else x for x in (key, value)]
        operation = LocalCall(func, _BY_HEADS, [query, *repeated, mask], Policy(prefers="h"))
        if _gathers(operation, query):
            policy = Policy(prefers="hq", grouped=grouped)
            operation = LocalCall(func, _BY_QUERIES, [query, *repeated, mask], policy)
    *inputs, mask = operation.locals(autocasts=True)
    attend = partial(func, dropout_p=dropout_p, scale=scale, enable_gqa=enable_gqa)
    if is_causal and operation.axes_along("q"):
        attend = partial(_causally, attend, operation.own("q"))
    else:
        attend, inputs = partial(attend, is_causal=is_causal), [*inputs, mask]
    return operation.result_like_first((operation.drawing(attend) if dropout_p else attend)(*inputs))


def _is_ordinary(mask: Tensor) -> bool:
    """torch's own causal masks are tensors only in name."""
    return isinstance(mask, SplitTensor) or not type(mask).__module__.startswith("torch.nn.attention")


def _gathers(operation: LocalCall, query: Tensor) -> bool:
    before = query._part.sharding if isinstance(query, SplitTensor) else ()
    pairs = zip(before, operation.cuts, strict=False)
    return any(isinstance(old, Cut) and new in (COPY, WHOLE) for old, new in pairs)


@opaque
def _causally(
    attend: Callable[..., Tensor], positions: tuple[range, ...], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Attention of the queries at these positions."""
    results = []
    for own, queries in zip(positions, query.split_with_sizes(list(map(len, positions)), -2), strict=True):
        keys, values = key[..., : own.stop, :], value[..., : own.stop, :]
        if not own.start:
            results.append(attend(queries, keys, values, is_causal=True))
        elif query.is_cuda and keys.size(-2) == own.stop:
            from torch.nn.attention.bias import causal_lower_right  # It loads the compiler.

            with without_dispatch_modes():  # Under one, torch cannot make this subclass.
                bias = causal_lower_right(len(own), own.stop)
            results.append(attend(queries, keys, values, bias))
        else:
            # With the queries reversed, each row of the mask is the last one shifted: views of one vector.
            line = query.new_zeros(len(own) + keys.size(-2))
            line[own.stop :] = -torch.inf
            mask = line.as_strided((len(own), keys.size(-2)), (1, 1))
            results.append(attend(queries.flip(-2), keys, values, mask).flip(-2))
    return torch.cat(results, -2) if len(results) > 1 else results[0]
