"""A pipeline, and its synchronous calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from purescale.comm import Backend
from purescale.comm.agreement import require_same
from purescale.comm.scope import needs_peers
from purescale.gradients.accumulation import Outcome
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.calls import LossCall, Objective
from purescale.gradients.losses.passes import LossCache
from purescale.layout.sharded import Sharded
from purescale.pipelining.base import Buffers, PipelineBase
from purescale.pipelining.interpreter import Interpreter
from purescale.pipelining.leaves import LeafWeights
from purescale.pipelining.p2p import P2P
from purescale.pipelining.program import Step, lower
from purescale.pipelining.same_batch import SameBatchCheck
from purescale.pipelining.stage import Stage
from purescale.pipelining.timing import Timer, costs_of, timeline_of, with_split_backward
from purescale.pipelining.train_async import train_async
from purescale.schedules import Costs, Schedule, Timeline
from purescale.schedules.data import positive_count
from purescale.schedules.simulation import global_order
from purescale.schedules.validation import checked
from purescale.trees.outline import PyTree
from purescale.zero.session import Session


def pipeline(
    stages: Sequence[Stage],
    loss_fn: Callable[..., Any],
    schedule: Schedule,
    backend: Backend,
    *,
    has_aux: bool = False,
    run_empty: bool = False,
    local_statistics: bool = False,
    sequence_dim: int = 1,
) -> "Pipeline":
    """Put stages on the devices of the `pipe` axis, to run as the schedule says. Every rank calls it.

    Args:
        stages: All stages, on every rank: written by hand, or from `split`.
        loss_fn: `loss_fn(output, microbatch, *args)` of the last stage's output. It returns what that of
            `value_and_grad` does.
        schedule: Any valid schedule, with as many stages, and as many devices as the `pipe` axis.
        backend: A mesh with a `pipe` axis, or a backend with no named axes, which is all `pipe`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Each loss that is returned is then such a pair.
        run_empty: Run the stages even on a microbatch with no rows, as they must be if they communicate. With
            a `moe.Layer` or an `expert` axis they always are.
        local_statistics, sequence_dim: As for `value_and_grad`.

    Raises:
        ValueError: The stages, the schedule and the mesh do not match, or differ between ranks.

    Example:
        >>> stages = [ps.Stage(lambda params, x: params["w"] * x, ["w"])] * 2
        >>> schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=4)
        >>> make = lambda backend: ps.pipeline(stages, lambda y, batch: y.mean(), schedule, backend)
        >>> ps.launch(lambda backend: make(backend).param_placement.devices, ranks=2, engine="simulated")[0]
        (0, 1)
    """
    schedule = checked(schedule)
    if not isinstance(stages, Sequence) or not all(isinstance(stage, Stage) for stage in stages):
        raise TypeError("stages must be a list of ps.Stage(fn, names), or the result of ps.split")
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (output, microbatch), not {type(loss_fn).__name__}")
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a backend or a mesh, not {type(backend).__name__}")
    if len(stages := tuple(stages)) != schedule.stages:
        raise ValueError(
            f"there are {len(stages)} stages, but the schedule places {schedule.stages}. "
            f"Cut the model into {schedule.stages} stages, or change devices or stages_per_device"
        )
    pipe = backend.along("pipe") if backend.axes else backend
    if pipe.size != schedule.devices:
        raise ValueError(
            f"the schedule is for {schedule.devices} devices, but the pipe axis of {backend} has "
            f"{pipe.size}. Use devices={pipe.size}, or pass backend.mesh(pipe={schedule.devices}, data=...)"
        )
    pipe.group.join_pipeline()
    require_same(
        backend,
        {"schedules": repr(schedule), "stages": [(sorted(s.names), sorted(s.buffers)) for s in stages]},
        lambda d: (
            f"rank 0 and rank {d.rank} were given different {d.keys[0]}. Every rank passes all stages and "
            "the whole schedule; for measured costs, use ps.split(..., backend=) and pipe.profile"
        ),
    )
    cache = LossCache(local_statistics)
    objective = Objective(
        loss_fn, schedule.microbatches, has_aux, run_empty, cache, sequence_dim, is_scheduled=True
    )
    return Pipeline(stages, schedule, objective, backend, P2P(pipe, stages, has_aux=has_aux))


class Pipeline(PipelineBase):
    """Stages on devices, as `pipeline` returns them.

    Every rank makes each call. Ranks that differ only on the `pipe` axis pass the same batch, and all get the
    global loss. `params` is the result of `shard(..., placement=pipe.param_placement)`.

    Attributes:
        param_placement: Which device holds which parameter, for `shard`.
        schedule: The schedule that it runs.

    Example:
        >>> def run(backend):
        ...     stages = [ps.Stage(lambda params, x: params["w"] * x, ["w"])] * 2
        ...     schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        ...     pipe = ps.pipeline(stages, lambda y, batch: y.mean(), schedule, backend)
        ...     params = ps.shard({"w": torch.tensor(3.0)}, backend, placement=pipe.param_placement)
        ...     loss, grads = pipe.value_and_grad(params, torch.ones(4))
        ...     return loss, ps.unshard(grads, backend)
        >>> ps.launch(run, ranks=2, engine="simulated")[0]
        (tensor(9.), {'w': tensor(6.)})
    """

    def value_and_grad(
        self,
        params: Sharded,
        batch: PyTree,
        *args: Any,
        key: int | None = None,
        loss_scale: Any = None,
        buffers: Buffers | None = None,
    ) -> Any:
        """`loss, grads` of the whole global batch, and then the new buffers if `buffers` is given.

        `args`, `key` and `loss_scale` are as for `ps.value_and_grad`; a tree among `args` is sharded over the
        axes other than `pipe`. It refuses an asynchronous schedule.
        """
        options = {"args": args, "key": key, "loss_scale": loss_scale, "buffers": buffers}
        return self._run(self.program, params, batch, **options)

    def evaluate(
        self,
        params: Sharded,
        batch: PyTree,
        *args: Any,
        key: int | None = None,
        buffers: Buffers | None = None,
    ) -> Any:
        """The loss alone, from forward passes that keep nothing; with `buffers`, `loss, buffers`."""
        return self._run(None, params, batch, args=args, key=key, buffers=buffers)

    def with_training(self, training: bool) -> Self:
        """The pipeline with `apply.with_training`'s stages, for the same parameters.

        A hand-written stage stays as it is, unless its function has a `with_training`.
        """
        if (training := bool(training)) not in self._modes:
            stages = [
                replace(x, fn=x.fn.with_training(training)) if hasattr(x.fn, "with_training") else x
                for x in self.stages
            ]
            objective = replace(self.objective, cache=LossCache(self.objective.cache.has_local_statistics))
            self._modes[training] = replace(self, stages=stages, objective=objective)
        return self._modes[training]

    train_async = train_async

    def record(self, params: Sharded, batch: PyTree, *args: Any, **options: Any) -> Timeline:
        """Run `value_and_grad` with these arguments, and return when each action ran, in seconds.

        Every rank gets the first replica's timeline. It waits for the device around each action.
        """
        run = partial(self._run, self.program, params, batch, args=args, **options)
        return timeline_of(run, self.backend, self.pipe)

    def profile(self, params: Sharded, batch: PyTree, *args: Any, repeats: int = 3, **options: Any) -> Costs:
        """Measure each stage's `F`, `I`, `W` and link, in seconds, for `simulate` and the `auto` schedule.

        After a warm-up, it runs this schedule `repeats` times with every backward split. All ranks get the
        same costs. `options` are those of `value_and_grad`.
        """
        runs, halved = 1 + positive_count("repeats", repeats), with_split_backward(self.schedule)
        program = lower(halved, global_order(halved), self.pipe.rank)
        run = partial(self._run, program, params, batch, args=args, **options)
        _, *timelines = (timeline_of(run, self.backend, self.pipe) for _ in range(runs))
        return costs_of(timelines, self.schedule)

    @needs_peers
    def _run(
        self, program: list[Step] | None, params: Sharded, batch: PyTree, timer: Timer = None, **options: Any
    ) -> Any:
        """With no program, it only evaluates."""
        if program and self.updates:
            raise ValueError("this call needs a synchronous schedule, and this has updates: use train_async")

        def passes(call: LossCall, session: Session, batch: CutBatch, backward: bool) -> tuple[Outcome, Any]:
            (check := SameBatchCheck(call, self.pipe)).note(batch)
            leaves = dict.fromkeys(self.own_stages, LeafWeights(call.space, session.weights, session))
            interpreter = Interpreter(self, call, leaves, {0: batch}, backward, timer)
            interpreter.run(program if program and backward else self.forward_program)
            new_buffers, outcome = interpreter.shared_buffers(), interpreter.result(0)
            # That is the last stage's outcome. The other stages and the backward passes may have found more.
            agreed, difference = check.vote(bool(session.reach.missing)).wait()
            self.p2p.listen()
            session.reach.is_complete = not agreed.flags[-1]
            loss, factor = check.on_device(outcome.loss, outcome.factor)
            if difference:  # It makes a call void, but would in the next run too.
                agreed = agreed._replace(problem=difference, path=agreed.path._replace(is_void=0))
            return outcome._replace(loss=loss, factor=factor, agreed=agreed), new_buffers

        with self.new_call(params, program is not None, **options) as call:
            return call.run(params, batch, passes)
