"""Which weights an asynchronous pipeline computes with, and the versions of them that a stage keeps."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from purescale.gradients.closing import ClosingVote
from purescale.layout.sharded import Sharded
from purescale.optim import Optimizer, predict_weights, step
from purescale.optim.clipping import ClipByNorm
from purescale.optim.combinators import innermost
from purescale.optim.optimizer import bind, optimizer_of, transform_of
from purescale.optim.state import fields_of
from purescale.optim.step import require_direction
from purescale.optim.trees import apart_from, part, with_parts
from purescale.pipelining.base import PipelineBase
from purescale.pipelining.leaves import LeafWeights
from purescale.schedules import Action, Schedule
from purescale.schedules.passes import versions_seen
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree
from purescale.zero.all_gather import gather
from purescale.zero.lazy_weights import LazyBuffer, materialise
from purescale.zero.reach import Reach
from purescale.zero.session import Session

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
    for (kind, stage, n), version in versions_seen(a for row in schedule.actions for a in row).items():
        if kind == "F":
            at = Moment(stage, schedule.stages, count, n // count - version)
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


class WeightVersions:
    """The stage sees lazy weights, which read whichever version is held when an operation runs.

    So a backward pass can be given other weights than its forward pass had, and a graph keeps no version
    alive. A step works in place, unless the version that it would overwrite is stashed. A version is a flat
    buffer for each bucket.
    """

    def __init__(
        self, pipeline: PipelineBase, stage: int, opt: Optimizer, trees: PyTree, plan: Lookahead, reach: Reach
    ) -> None:
        """`trees` are the device's parameters and optimizer state. `reach` is that of the whole run."""
        params, state = trees
        if len(pipeline.own_stages) > 1:
            paths = frozenset(map(params.layout.outline.first_name, pipeline.stages[stage].names))
            trees = part(params, paths), take_state(opt, params, state, paths)
        # A donated step copies memory that another tensor shares, so the caller's values stay good.
        trees = optree.tree_map(materialise, trees)
        self.params, self.state = trees
        self._space = space = pipeline.workspace(self.params.layout)
        self._opt, self._plan, self._reach = for_stages(opt, params), plan, reach
        self._held: list[Tensor] = []
        self._predicted: dict[float, list[Tensor]] = {}
        self._stashed: dict[int, list[Tensor]] = {}
        self._for_update: dict[int, list[list[Tensor]]] = {}
        weights, self._buffers = dict[str, Tensor](), list[LazyBuffer]()
        for index, bucket in enumerate(space.layout.held):
            flat = torch.empty(bucket.entries[-1].stop, dtype=bucket.compute_dtype, device="meta")
            lazy = LazyBuffer(partial(self._held.__getitem__, index), space.backend.device)
            self._buffers.append(lazy)
            weights |= {entry.path: lazy.view(entry.path, entry.view(flat)) for entry in bucket.entries}
        self.leaves = LeafWeights(space, weights, Session(self.params, space, gathers=False))

    def choose_for(self, action: Action) -> None:
        """Hold the version that the policy gives this pass."""
        kind, stage, microbatch = action
        forward, backward, sharing = self._plan[stage, microbatch]
        if kind == "F":
            # A stage's leaves outlive each version, so an enclosing autocast would keep casts of the first.
            torch.clear_autocast_cache()
            uses = self._for_update.setdefault(microbatch // sharing, [])
            uses += [] if uses else [self._ahead(forward)] * sharing
            self.hold(uses.pop())
            if backward is None:
                self._stashed[microbatch] = list(self._held)
        elif kind != "W":
            self.hold(self._stashed.pop(microbatch) if backward is None else self._ahead(backward))

    def hold(self, version: list[Tensor]) -> None:
        self._held[:] = version
        for buffer in self._buffers:
            buffer.release()
        for buffer, flat in zip(self._buffers, version, strict=False):
            buffer.hold(flat)

    def update(self, factor: Tensor | None, vote: ClosingVote) -> None:
        """Apply the stage's gradients, times the factor. A refused step is left out, for all to raise."""
        session, backend = self.leaves.session, self._space.backend
        grads = session.finish(factor, is_whole=False)
        self._predicted.clear()
        self.hold([])
        try:
            self.params, self.state = step(self._opt, self.params, self.state, grads, backend, donate=True)
        except ValueError as error:
            vote.refuse(str(error))
        self.leaves.session = Session(self.params, self._space, gathers=False)
        self._reach.missing -= set(self._space.layout.outline.paths) - session.reach.missing
        self._reach.is_astray |= session.reach.is_astray

    def _ahead(self, steps: float) -> list[Tensor]:
        """The whole weights, predicted so many steps from the present ones."""
        if steps not in self._predicted:
            values = self.params
            if steps:
                values = predict_weights(self._opt, values, self.state, self._space.backend, steps=steps)
            gathered = [gather(self._space, index, leaf) for index, leaf in enumerate(values.leaves)]
            for _, handle in gathered:
                handle.wait()
            self._predicted[steps] = [buffer for buffer, _ in gathered]
        return self._predicted[steps]


def families(opt: Optimizer) -> set[str]:
    """The kinds of the optimizer's directions: "momentum" for sgd's, "adam" for Adam's kin, else "other"."""
    return {x.family for x in innermost(transform_of(opt)) if x.has_direction and opt.direction}


def couples_stages(opt: Optimizer) -> bool:
    """Whether one parameter's update depends on the gradients of others, which may be on other stages."""
    return any(isinstance(transform, ClipByNorm) for transform in innermost(transform_of(opt)))


def for_stages(opt: Optimizer, params: PyTree) -> Optimizer:
    """The optimizer for any part of `params`, with its selectors matched against all of them."""
    return optimizer_of(bind(opt, params).transform, is_staged=True)


def take_state(opt: Optimizer, params: PyTree, state: PyTree, paths: frozenset[str]) -> PyTree:
    """Views of the state of just these parameters, with a count of their own. `params` is the whole tree."""
    fields, treespec = fields_of(state, bind(opt, params).trainable(params))
    return apart_from(state, treespec.unflatten(part(x, paths) if is_tree else x for _, x, is_tree in fields))


def join_states(opt: Optimizer, params: PyTree, state: PyTree, parts: Sequence[PyTree]) -> PyTree:
    """The whole state again, from disjoint parts of `state` that have taken equally many updates."""
    (fields, treespec), joined = fields_of(state, bind(opt, params).trainable(params)), []
    for (_, node, is_tree), *column in zip(fields, *map(treespec.flatten_up_to, parts), strict=True):
        if isinstance(node, Lags):
            joined.append(node.holding(*(lags.numbers() for lags in column)))
        else:
            joined.append(with_parts(node, column) if is_tree else column[0])
    return apart_from(state, treespec.unflatten(joined))
