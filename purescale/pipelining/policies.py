"""Which weights an asynchronous pipeline computes with."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from purescale.layout.sharded import Sharded
from purescale.optim import Optimizer
from purescale.optim.clipping import ClipByNorm
from purescale.optim.combinators import innermost
from purescale.optim.optimizer import bind, transform_of
from purescale.optim.step import require_direction
from purescale.schedules import Schedule

DIRECTIONS = {"momentum": "sgd with momentum", "adam": "adam, adamw or nadam"}


class Moment(NamedTuple):
    """Where in the schedule a microbatch's forward pass stands.

    Attributes:
        stage: The stage, from 0.
        stages: The number of stages.
        microbatches: The number of microbatches in an update.
        staleness: The updates that this stage will make between the forward pass and its backward pass.

    Example:
        >>> ps.pipelining.Moment(stage=0, stages=4, microbatches=1, staleness=3).staleness
        3
    """

    stage: int
    stages: int
    microbatches: int
    staleness: int


class WeightPolicy(NamedTuple):
    """How far ahead of a stage's present weights each pass computes, in `predict_weights`' steps.

    Attributes:
        forward: The steps for a forward pass, given its `Moment`. At 0 it uses the weights as they are.
        backward: Likewise for its backward pass, from the weights at that time. With None, the forward pass's
            weights are kept and used again.
        once_an_update: Whether an update's later microbatches reuse the forward weights of its first.
        direction: "momentum" if it suits only SGD with momentum, "adam" if only Adam's kin, or None.

    Example:
        >>> halfway = ps.pipelining.WeightPolicy(forward=lambda at: at.staleness / 2)
        >>> halfway.forward(ps.pipelining.Moment(stage=0, stages=4, microbatches=1, staleness=3))
        1.5
    """

    forward: Callable[[Moment], float]
    backward: Callable[[Moment], float] | None = None
    once_an_update: bool = False
    direction: Literal["momentum", "adam"] | None = None


def _round_halves_down(x: float) -> int:
    return math.ceil(x - 0.5)


POLICIES = {
    "naive": WeightPolicy(lambda at: 0, lambda at: 0),
    "stash": WeightPolicy(lambda at: 0),
    "spectrain": WeightPolicy(
        lambda at: at.stage // 2 + at.stages - at.stage - 1, lambda at: at.stage // 2, direction="momentum"
    ),
    "xpipe": WeightPolicy(
        lambda at: _round_halves_down((at.stages + at.microbatches - at.stage / 2 - 2) / at.microbatches),
        lambda at: _round_halves_down((at.microbatches + at.stage // 2 - 1) / at.microbatches),
        once_an_update=True,
        direction="adam",
    ),
    "predict": WeightPolicy(lambda at: at.staleness),
}
Lookahead: TypeAlias = dict[tuple[int, int], tuple[float, float | None, int]]
"""For each stage and microbatch: the steps ahead of its forward pass and of its backward pass, and how many
microbatches in a row share their forward weights."""


def lookahead(weights: str | WeightPolicy, schedule: Schedule, opt: Optimizer, params: Sharded) -> Lookahead:
    """It refuses a policy that does not suit the optimizer."""
    policy = POLICIES.get(weights) if isinstance(weights, str) else weights
    if not isinstance(policy, WeightPolicy):
        raise ValueError(f"weights must be one of {', '.join(POLICIES)}, or a WeightPolicy, not {weights!r}")
    if policy.direction not in (None, *DIRECTIONS):
        raise ValueError(f"a policy's direction is 'momentum', 'adam' or None, not {policy.direction!r}")
    count, plan, predicts = schedule.microbatches, Lookahead(), weights == "predict"
    updates = [0] * schedule.stages
    for kind, stage, n in (action for row in schedule.actions for action in row):
        updates[stage] += kind == "U"
        if kind == "F":
            at = Moment(stage, schedule.stages, count, staleness=n // count - updates[stage])
            forward, backward = policy.forward(at), None if policy.backward is None else policy.backward(at)
            for x in (forward,) if policy.backward is None else (forward, backward):
                if not isinstance(x, int | float) or not 0 <= x < math.inf:
                    raise ValueError(f"a policy must give a number of steps from 0, but gives {x!r} for {at}")
            plan[stage, n] = forward, backward, count if policy.once_an_update else 1
            predicts |= bool(forward or backward)
    name = repr(weights) if isinstance(weights, str) else "this policy"
    if predicts or policy.direction:
        try:
            require_direction(bind(opt, params).transform)
        except ValueError as error:
            raise ValueError(f"{name} predicts weights, but {error}; or pass weights='stash'") from None
    if policy.direction and families(opt) - {policy.direction}:
        raise ValueError(
            f"{name} is made for {DIRECTIONS[policy.direction]}, and does not suit {opt}. "
            "weights='predict' follows any optimizer's own direction"
        )
    return plan


def families(opt: Optimizer) -> set[str]:
    """The kinds of the optimizer's directions: "momentum" for sgd's, "adam" for Adam's kin, else "other"."""
    return {x.family for x in innermost(transform_of(opt)) if x.has_direction and opt.direction}


def couples_stages(opt: Optimizer) -> bool:
    """Whether one parameter's update depends on the gradients of others, which may be on other stages."""
    return any(isinstance(transform, ClipByNorm) for transform in innermost(transform_of(opt)))
