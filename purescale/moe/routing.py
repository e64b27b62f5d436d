"""Routers: pure functions from a gate's logits to each token's experts. None of them syncs with the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.scope import LOSS_SCOPE
from purescale.trees.generators import fold_key
from purescale.trees.private import outside_graphs

NOWHERE = -1
Key = int | torch.Generator | None


class Routing(NamedTuple):
    """Where each token goes, and how evenly the experts are used.

    The last three fields cover all ranks' tokens if the router was given a backend, and else this rank's.
    But in the loss of `value_and_grad`, `evaluate` or a pipeline, `balance_loss` always covers all ranks',
    unless `local_statistics=True` makes it this rank's own.

    Attributes:
        experts: Shape (..., k), int64: each token's experts, best first; -1 where dropped or masked.
        weights: Shape (..., k): what each expert's output is multiplied by.
        balance_loss: A differentiable scalar that is least when the experts are used evenly.
        load: Shape (experts,), int64: how many tokens each expert takes.
        dropped: An int64 scalar: how many choices found their expert full.

    Example:
        >>> routing = ps.moe.top_k(torch.ones(3, 2), k=1, capacity_factor=1.0)
        >>> routing.load, routing.dropped
        (tensor([2, 0]), tensor(1))
    """

    experts: Tensor
    weights: Tensor
    balance_loss: Tensor
    load: Tensor
    dropped: Tensor


@outside_graphs
def top_k(
    logits: Tensor,
    backend: Backend | None = None,
    *,
    k: int = 2,
    capacity_factor: float | None = None,
    normalize: bool | None = None,
    noise: float = 0.0,
    key: Key = None,
    mask: Tensor | None = None,
) -> Routing:
    """Send each token to its `k` likeliest experts; a tie goes to the lower number.

    The balancing loss is E x the sum over E experts of (mean probability x share of choices): 1 when even.

    Args:
        logits: Shape (..., experts). The softmax is taken in float32 or wider.
        backend: Makes the balancing loss and counts cover all ranks that take different rows. They must all
            call this together.
        k: From 1 to the number of experts.
        capacity_factor: Each expert takes at most this many times its even share of this call's choices,
            rounded up: first choices before second, then in token order. With None, nothing is dropped.
        normalize: Whether a token's weights are scaled to sum to 1, before dropping. By default they are
            unless k is 1, where the gate would be left with no gradient.
        noise: The standard deviation of normal noise that is added to the logits, to choose experts only.
        key: An integer, or a CPU generator to draw one from. With None there is no noise.
        mask: Shape (...), bool: False for padding, which goes to no expert and counts for nothing.

    Example:
        >>> ps.moe.top_k(torch.tensor([[1.0, 3.0, 2.0]]), k=2).experts
        tensor([[1, 2]])
    """
    logits, count = _checked(logits, mask, k)
    if capacity_factor is not None and not 0 < capacity_factor < math.inf:
        raise ValueError(f"capacity_factor must be positive, or None to drop nothing, not {capacity_factor}.")
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise is a standard deviation, so it must be 0 or more, not {noise}.")
    probabilities = logits.softmax(-1)
    scores = logits.detach()
    if noise and key is not None:
        generator = _generator(key, backend, logits.device)
        scores = scores + noise * torch.randn(scores.shape, generator=generator, device=scores.device)
    # Unlike topk, a stable sort breaks ties the same way for any number of tokens.
    choices = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
    weights = probabilities.gather(-1, choices)
    if normalize or (normalize is None and k > 1):
        weights = _normalized(weights)
    choices = choices if mask is None else choices.masked_fill(~mask[..., None], NOWHERE)
    experts = choices if capacity_factor is None else _within_capacity(choices, count, capacity_factor)
    loss, load, dropped = _balance(probabilities, choices, experts, backend, voting=k)
    # A product, unlike a fill, keeps the NaN of a token that was dropped.
    return Routing(experts, weights * (experts != NOWHERE), loss * count, load, dropped)


@outside_graphs
def top2_gate(
    logits: Tensor,
    backend: Backend | None = None,
    *,
    key: Key = None,
    gumbel: Tensor | None = None,
    mask: Tensor | None = None,
) -> Routing:
    """FairScale's (GShard's) top-2 gate, for any number of tokens.

    The first expert is the likeliest, and the second is sampled from the rest. Each of E experts takes at
    most 2S/E of this call's S tokens, rounded up, and weights are scaled to sum to 1 after dropping. The
    balancing loss is the mean over experts of (mean probability x share of first choices): 1/E² when even.

    Args:
        logits: Shape (..., experts), with at least 2 experts.
        backend: As for `top_k`.
        key: An integer, or a CPU generator to draw one from. With None the second likeliest is taken.
        gumbel: Noise of the logits' shape, to use in place of a key's.
        mask: As for `top_k`.

    Example:
        >>> ps.moe.top2_gate(torch.tensor([[1.0, 3.0, 2.0]])).experts
        tensor([[1, 2]])
    """
    logits, count = _checked(logits, mask, 2)
    if gumbel is not None and (key is not None or gumbel.shape != logits.shape):
        raise ValueError(f"Give either a key, or gumbel noise of the logits' shape {tuple(logits.shape)}.")
    if key is not None:
        generator = _generator(key, backend, logits.device)
        uniform = torch.rand(logits.shape, generator=generator, device=logits.device)
        gumbel = -(-uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()).log()
    probabilities = logits.softmax(-1)
    first = probabilities.argmax(-1, keepdim=True)
    scores = logits.detach() if gumbel is None else logits.detach() + gumbel
    second = scores.scatter(-1, first, -math.inf).argmax(-1, keepdim=True)
    choices = torch.cat([first, second], -1)
    weights = probabilities.gather(-1, choices)
    choices = choices if mask is None else choices.masked_fill(~mask[..., None], NOWHERE)
    experts = _within_capacity(choices, count, 1.0)
    weights = _normalized(weights * (experts != NOWHERE))
    loss, load, dropped = _balance(probabilities, choices, experts, backend, voting=1)
    return Routing(experts, weights, loss / count, load, dropped)


def count_choices(experts: Tensor, count: int) -> Tensor:
    """How often each of `count` experts is named. torch.bincount would sync with the host."""
    bins = experts.flatten() - NOWHERE
    return bins.new_zeros(count + 1).scatter_add(0, bins, torch.ones_like(bins))[1:]


def _checked(logits: Tensor, mask: Tensor | None, k: int) -> tuple[Tensor, int]:
    """The logits in float32 or wider, with zeros for padding, and the number of experts."""
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.ndim == 0:
        raise TypeError("A router takes floating-point logits of shape (..., experts).")
    count = logits.shape[-1]
    if not isinstance(k, int) or not 1 <= k <= count:
        raise ValueError(f"Got k={k!r} of {count} experts: k must be a whole number from 1 to {count}.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if mask is not None and (mask.dtype != torch.bool or mask.shape != logits.shape[:-1]):
        raise ValueError(
            f"mask must be a bool tensor of shape {tuple(logits.shape[:-1])}, True for real tokens, "
            f"not {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return logits if mask is None else logits.masked_fill(~mask[..., None], 0), count


def _normalized(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps)


def _rows(backend: Backend) -> Backend:
    """The ranks that take different rows."""
    if not isinstance(backend, Backend):
        raise TypeError(f"A router's second argument is the backend, not {backend!r}: give k by keyword.")
    return backend.rows


def _generator(key: int | torch.Generator, backend: Backend | None, device: torch.device) -> torch.Generator:
    if isinstance(key, torch.Generator):
        key = int(torch.randint(2**62, (), generator=key, device="cpu"))
    if not isinstance(key, int):
        raise TypeError(f"key must be an integer, a torch.Generator or None, not {type(key).__name__}.")
    rank = 0 if backend is None else _rows(backend).rank
    return torch.Generator(device).manual_seed(fold_key(key, rank))


def _within_capacity(choices: Tensor, count: int, factor: float) -> Tensor:
    """`choices`, with NOWHERE for those that find their expert full."""
    # Rounding first keeps 1.1 x 10 from becoming 12.
    capacity = math.ceil(round(min(factor, count) * choices.numel() / count, 6))
    by_priority = choices.movedim(-1, 0)
    queues, order = by_priority.flatten().sort(stable=True)
    ahead = torch.arange(len(order), device=order.device) - torch.searchsorted(queues, queues)
    full = torch.empty_like(order).scatter(0, order, ahead) >= capacity
    return choices.masked_fill(full.view(by_priority.shape).movedim(0, -1), NOWHERE)


def _balance(
    probabilities: Tensor, choices: Tensor, experts: Tensor, backend: Backend | None, *, voting: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum over experts of (mean probability x share of the first `voting` choices), load and drops."""
    count, counted = probabilities.shape[-1], choices[..., :voting]
    mass = (probabilities * (choices[..., :1] != NOWHERE)).reshape(-1, count).sum(0)
    counts = torch.stack([count_choices(each, count) for each in (counted, choices, experts)])
    # One collective carries all four; float32 would miscount past 2^24 tokens.
    own = torch.cat([mass[None].double(), counts.double()])
    scope, given = LOSS_SCOPE.get(), None if backend is None else _rows(backend)
    # Its derivative sums the ranks' cotangents. Each is that rank's share of the batch, so they make 1.
    sums = for_loss = own if given is None else given.all_reduce(own)
    if scope is not None and scope.has_local_statistics:
        for_loss = own
    elif scope is not None and scope.rows.size > (1 if given is None else given.size):
        for_loss = scope.running_rows().all_reduce(own)
    votes, (wanted, load) = for_loss[1].detach(), sums[2:].detach()
    all_votes = votes.sum().clamp(min=1)
    tokens = all_votes / voting
    loss = (for_loss[0] / tokens * votes / all_votes).sum().to(probabilities.dtype)
    if scope is not None:
        scope.note_statistic(loss, probabilities, "the experts' balancing loss")
    return loss, load.long(), (wanted - load).sum().long()
