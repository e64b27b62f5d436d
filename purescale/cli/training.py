"""The loop of `purescale train`, as each rank runs it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purescale as ps
from purescale.cli.checkpoints import Checkpoints
from purescale.cli.job import BYTES, Job
from purescale.cli.quality import show_quality
from purescale.cli.reporting import Reporter
from purescale.cli.speed import Speedometer
from purescale.models import Text
from purescale.pipelining import Pipeline

BLOCKS = r"blocks\.\d+"
WARMUP_STEPS = 10
BALANCE_WEIGHT = 0.01
SCORED_TOKENS = 1024
TRACED_STEPS = 3
DRAIN_STEPS = 50  # An asynchronous pipeline can save, or answer SIGTERM, only when it has drained.


def run(backend: ps.Backend, job: Job, text: Text) -> int:
    """Train from the newest checkpoint, or from the start, up to `job.steps`. Returns the step reached."""
    mesh = backend.mesh(**job.axes)
    apply, params = ps.functional(
        _model(job, mesh),
        remat=None if job.remat == "none" else BLOCKS,
        remat_policy="selective" if job.remat == "selective" else "full",
        compile=BLOCKS if job.compile else False,
        compile_options={"fullgraph": not job.experts} if job.compile else None,
    )
    params, grad_fn = _lay_out(job, apply, params, mesh)
    opt = _optimizer(job)

    def rows_at(step: int, rows: int = job.batch) -> dict[str, Tensor]:
        batch = text.batch(rows, seed=job.seed, step=step)
        return {name: x[mesh.rows.rank :: mesh.rows.size] for name, x in batch.items()}

    scored = rows_at(0, max(job.batch, SCORED_TOKENS // job.length))
    checkpoints = Checkpoints(job, text, mesh, lambda params: float(grad_fn(params, scored)[0]))
    with ExitStack() as stack:
        params, state, step = checkpoints.resume(params, opt.init(params), stack)
        report: Callable[..., None]
        reporter = Reporter(job, backend, step, Speedometer(job, backend))
        report = stack.enter_context(reporter) if backend.rank == 0 else lambda *_: None
        is_traced = job.profile and backend.rank == 0
        profiler = stack.enter_context(_profiler(job, job.steps - step)) if is_traced else None
        is_done = step >= job.steps
        while not is_done:
            if job.weights:  # Only an asynchronous pipeline has a policy.
                periods = DRAIN_STEPS, job.save_every or DRAIN_STEPS
                steps = range(step, min(job.steps, *(step - step % period + period for period in periods)))
                train = partial(_pipeline(job, apply, mesh, len(steps)).train_async, opt, weights=job.weights)
                params, state, _ = train(params, state, map(rows_at, steps), report=report, donate=True)
                step = steps.stop
            else:
                loss, grads = grad_fn(params, rows_at(step))
                params, state, metrics = ps.step(opt, params, state, grads, mesh, donate=True, metrics=True)
                report(step, loss, metrics["grad_norm"])
                step += 1
            if profiler is not None:
                profiler.step()
            is_done = checkpoints.after_step(step, params, state)

    if step >= job.steps and not job.json:
        weights = ps.unshard(params, mesh, to_rank=0)
        if backend.rank == 0:
            with torch.device("meta"):
                local_apply, _ = ps.functional(_model(job, None))
            show_quality(local_apply, weights, text, job)
    return step


def _profiler(job: Job, steps: int) -> torch.profiler.profile:
    """It passes over the first steps, which learn their order. An asynchronous run goes by its drains."""
    open(file := str(job.profile), "w").close()  # Better to fail now than after the steps.
    warmup, active = (0, 1) if job.weights else (min(2, max(steps - 1, 0)), TRACED_STEPS)
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=active, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(file),
    )


def _model(job: Job, mesh: ps.Backend | None) -> nn.Module:
    torch.manual_seed(job.seed)
    sizes: dict[str, Any] = {"vocabulary": BYTES, "width": job.width, "layers": job.layers}
    if job.experts:
        return ps.models.expert_language_model(mesh, experts=job.experts, **sizes)
    return ps.models.language_model(**sizes)


def _loss(output: Any, batch: dict[str, Tensor]) -> ps.Mean:
    logits, *usage = output if isinstance(output, tuple) else (output,)
    total = F.cross_entropy(logits.flatten(0, 1), batch["target"].flatten(), reduction="sum")
    loss = ps.Mean(total, batch["target"].numel())
    for balance, _, _ in usage:
        loss += BALANCE_WEIGHT * balance / len(usage)
    return loss


def _lay_out(job: Job, apply: ps.Apply, params: Any, mesh: ps.Backend) -> tuple[Any, Callable[..., Any]]:
    """This rank's parameters and the gradient function: all that a layout changes."""
    experts = ps.moe.FeedForward if job.experts else None
    dtype = torch.bfloat16 if job.dtype == "bfloat16" else None
    shard = partial(
        ps.shard, params, mesh, zero=job.zero, experts=experts, offload=job.offload, compute_dtype=dtype
    )
    if job.pipeline:
        pipe = _pipeline(job, apply, mesh)
        return shard(placement=pipe.param_placement), pipe.value_and_grad

    def loss_fn(params: Any, batch: dict[str, Tensor]) -> ps.Mean:
        return _loss(apply(params, batch["input"]), batch)

    # The balancing loss of a whole batch is known only after its last microbatch.
    is_cut = job.microbatches > 1
    return shard(), ps.value_and_grad(loss_fn, mesh, microbatches=job.microbatches, local_statistics=is_cut)


def _pipeline(job: Job, apply: ps.Apply, mesh: ps.Backend, updates: int | None = None) -> Pipeline:
    schedule = job.schedule(updates)
    # With bytes for tokens the embedding and head cost little, so it is the blocks that are shared out.
    count, places = schedule.stages, [*(rf"blocks\.{n}" for n in range(job.layers)), "head"]
    spread = [places[n * job.layers // count] for n in range(1, count)]
    cuts = spread if count <= job.layers else places[1 - count :]
    stages = ps.split(apply, at=cuts or None, stages=None if cuts else 1, inputs=itemgetter("input"))
    return ps.pipeline(stages, _loss, schedule, mesh, local_statistics=job.microbatches > 1)


def _optimizer(job: Job) -> ps.optim.Optimizer:
    # No decay toward --steps: a finished run that is given more steps equals one that had them all along.
    lr = ps.optim.warmup(job.lr, WARMUP_STEPS)
    if job.weights == "spectrain":
        return ps.optim.sgd(lr, momentum=0.9)
    adamw = ps.optim.adamw(lr, betas=(0.9, 0.95))
    return adamw if job.weights else ps.optim.chain(ps.optim.clip_by_global_norm(1.0), adamw)
