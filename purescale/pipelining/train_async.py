"""Training without a flush: each stage updates as soon as its own backward passes are done."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import CollectiveError
from purescale.comm.collectives import all_gather_json
from purescale.gradients.accumulation import Outcome
from purescale.gradients.batches.microbatches import Microbatches
from purescale.layout.axes import SHARD_AXES
from purescale.layout.layout import ShardLayout
from purescale.layout.ownership import release
from purescale.layout.sharded import Sharded
from purescale.modules.autocast import outside_autocast
from purescale.optim import Optimizer
from purescale.optim.trees import apart_from, part, with_parts
from purescale.pipelining.base import Buffers, PipelineBase
from purescale.pipelining.interpreter import Interpreter
from purescale.pipelining.policies import WeightPolicy, couples_stages, lookahead
from purescale.pipelining.program import Step
from purescale.pipelining.same_batch import SameBatchCheck
from purescale.pipelining.versions import WeightVersions, join_states
from purescale.schedules import Action
from purescale.trees.outline import PyTree
from purescale.zero.lazy_weights import materialise
from purescale.zero.reach import Reach

_NO_BATCH = object()


def train_async(
    self: PipelineBase,
    opt: Optimizer,
    params: Sharded,
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    weights: str | WeightPolicy = "predict",
    key: int | None = None,
    buffers: Buffers | None = None,
    report: Callable[[int, Any], None] | None = None,
    donate: bool = False,
    loss_scale: Any = None,
) -> Any:
    """Make all the schedule's updates without a flush, drain, and return `params, state, losses`.

    `losses` is a tensor with one entry for each update; with `has_aux`, a pair of it and a list of each
    update's aux. Given `buffers`, the new ones come fourth.

    Args:
        batches: One for each update. It takes exactly that many, one update ahead of need.
        weights: "naive", "stash", "spectrain", "xpipe", "predict", or a `WeightPolicy`.
        report: Called as `report(update, loss)` on every rank, as each update ends.
        donate: Consume `params` and `state`, and save the memory of a copy. An error then loses them.
        loss_scale: Refused, as all stages would have to wait to learn whether to skip an update.

    Raises:
        ValueError: Before the first step, for a synchronous schedule, weights tied across stages, clipping by
            the global norm, `zero=3` with a data axis, or a policy that the optimizer does not suit. On every
            rank, if there are too few batches.

    Example:
        >>> def run(backend, opt=ps.optim.sgd(0.25)):
        ...     stages = [ps.Stage(lambda params, x: params["w"] * x, ["w"]), ps.Stage(lambda _, x: x, [])]
        ...     schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=1, updates=3)
        ...     pipe = ps.pipeline(stages, lambda y, batch: y.mean(), schedule, backend)
        ...     params = ps.shard({"w": torch.tensor(1.0)}, backend, placement=pipe.param_placement)
        ...     return pipe.train_async(opt, params, opt.init(params), [torch.ones(2)] * 3, weights="naive")
        >>> ps.launch(run, ranks=2, engine="simulated")[0][2]  # The first stage is one update behind.
        tensor([1.0000, 1.0000, 0.7500])
    """
    if not self.updates:
        raise ValueError(
            "this schedule is synchronous: use pipe.value_and_grad with ps.step, "
            "or make the schedule with ps.schedule_microbatches('ampnet', ..., updates=N)"
        )
    if isinstance(batches, Mapping | Tensor) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a list or an iterator of batches, not a {type(batches).__name__}")
    with self.new_call(params, True, key=key, buffers=buffers) as call, ExitStack() as ending:
        with call.draws:
            _refuse_stalls(params.layout, opt, loss_scale)
            plan, reach = lookahead(weights, self.schedule, opt, params), Reach(call.space)
            length = len(batches) if isinstance(batches, Sized) else self.updates
            if (shortest := min(all_gather_json(self.backend.group, length))) < self.updates:
                raise _too_few_batches(shortest, self.updates)
            trees: PyTree = params, state
            stages = {n: WeightVersions(self, n, opt, trees, plan, reach) for n in self.own_stages}
            for stage in stages.values():
                ending.callback(stage.hold, [])  # A failed call's graphs would keep the weights for good.
            whole: PyTree = optree.tree_map(materialise, trees) if len(stages) > 1 else None
            leaves, loader = {n: stage.leaves for n, stage in stages.items()}, iter(batches)
            runner = _AsyncInterpreter(self, call, leaves, {}, versions=stages, loader=loader, report=report)
            for leaf in (*params.leaves, *optree.tree_leaves(state)) if donate else ():
                release(leaf)
            runner.run(self.program)
        more = () if buffers is None else (runner.shared_buffers(),)
        losses = runner.losses()
    reach.require_any()
    params, state = stage.params, stage.state
    if whole:  # Lay them out as they came.
        moved = [part(stage.params, whole[0].layout.outline.trainable) for stage in stages.values()]
        params = apart_from(whole[0], with_parts(whole[0], moved))
        state = join_states(opt, whole[0], whole[1], [stage.state for stage in stages.values()])
    if self.objective.has_aux:
        return params, state, (torch.stack([loss for loss, _ in losses]), [aux for _, aux in losses]), *more
    return params, state, torch.stack(losses), *more


@dataclass(kw_only=True)
class _AsyncInterpreter(Interpreter):
    """It also fetches batches, chooses each pass's weights, updates them, and reports losses."""

    versions: Mapping[int, WeightVersions]
    loader: Iterator[PyTree]
    report: Callable[[int, Any], None] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check, self._outcomes = SameBatchCheck(self.call, self.pipeline.pipe), list[Outcome]()
        self._failure: Exception | None = None
        self._prefetch(0)

    def losses(self) -> Any:
        """Each update's, once the ranks have agreed that the run was right."""
        agreed = self.call.vote.start(self.call.backend).wait()
        self.call.draws.use_up(agreed.drawn)
        self.call.require_right(self._outcomes[-1]._replace(faults=None, agreed=agreed))
        factors = [outcome.factor for outcome in self._outcomes if outcome.factor is not None]
        if agreed.is_nonlinear and factors and ((torch.stack(factors) - 1).abs() > 1e-9).any():
            raise ValueError(
                "a gradient hook or an autograd.Function is not linear in its gradient, so it needs the "
                "loss's true count, which an asynchronous pipeline knows only after an update's last "
                "microbatch. Give all microbatches the same count, or use a synchronous schedule"
            )
        return self._check.on_device([outcome.loss for outcome in self._outcomes])[0]

    def _step(self, step: Step) -> None:
        if isinstance(step, Action) or not isinstance(update := step[1], int):
            super()._step(step)
            return
        self.call.draws.restore()
        try:
            if step[0] == "fetch":
                self._fetch(update)
                return
            self.call.require_right(outcome := self.result(update))
        except Exception as error:  # All ranks raise it at this step, and so may go on to use the backend.
            if not isinstance(error, CollectiveError):
                self._p2p.drain()
            raise
        del self._messages["result", len(self._stages) - 1, update], self.batches[update]
        self._outcomes.append(outcome)
        if self.report is not None:
            self.report(update, outcome.loss)

    def _act(self, action: Action) -> None:
        if action.kind == "U":
            self.call.draws.restore()
            with outside_autocast(self.call.backend.device):
                self.versions[action.stage].update(self.result(action.microbatch).factor, self.call.vote)
        else:
            self.versions[action.stage].choose_for(action)
            super()._act(action)

    def _prefetch(self, update: int) -> None:
        """Read one update ahead, and vote meanwhile. If a rank has no batch, all raise at the same step."""
        self.call.draws.restore()
        try:
            if (batch := next(self.loader, _NO_BATCH)) is _NO_BATCH:
                raise _too_few_batches(update, self.pipeline.updates)
        except Exception as error:
            batch, self._failure = Microbatches([]), error
            self.call.vote.refuse(f"rank {self.call.backend.rank} has no batch for update {update}: {error}")
        # A loader may fill the same memory again, and this batch is in use until after the next is read.
        self.batches[update] = self.call.cut(batch, copies=True)
        self._check.note(self.batches[update])
        self._vote = self._check.vote()

    def _fetch(self, update: int) -> None:
        agreed, difference = self._vote.wait()
        if agreed.problem or difference:
            raise self._failure or ValueError(agreed.problem or difference)
        self.batches[update].agree()
        if not update:
            self._check.on_device(())  # In the middle of a run, this would act as a flush.
        if update + 1 < self.pipeline.updates:
            self._prefetch(update + 1)


def _too_few_batches(found: int, updates: int) -> ValueError:
    return ValueError(
        f"the schedule makes {updates} updates, but there are only {found} batches. "
        f"Give one batch for each update, or make the schedule with updates={max(found, 1)}"
    )


def _refuse_stalls(layout: ShardLayout, opt: Optimizer, loss_scale: Any) -> None:
    stall = "in train_async, whose stages update at different times"
    if loss_scale is not None:
        raise ValueError(
            "train_async cannot scale the loss, as every stage would wait to learn whether to skip an "
            "update. Use compute_dtype=torch.bfloat16, or a synchronous schedule"
        )
    for bucket in layout.buckets:
        if len(bucket.stages) > 1 and not bucket.frozen:
            raise ValueError(
                f"{bucket.entries[0].path!r} is tied across the stages {list(bucket.stages)}, which cannot "
                f"be {stall}. Untie or freeze it, or use a synchronous schedule"
            )
    if couples_stages(opt):
        raise ValueError(f"there is no global norm {stall}. Use clip_by_value, or a synchronous schedule")
    if layout.zero == 3 and layout.size(*SHARD_AXES) > 1:
        raise ValueError(
            "train_async keeps whole versions of a stage's weights, so it cannot shard them over a data axis "
            "at zero=3. Pass zero=0, 1 or 2 to ps.shard"
        )
