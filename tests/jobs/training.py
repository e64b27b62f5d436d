"""The user's loop, for any job and plan."""

from functools import partial

import optree
import torch

import purescale as ps
from tests.jobs.model import (
    BALANCE_WEIGHT,
    FIRST_SCALE,
    GROWTH_INTERVAL,
    MAX_STAGES,
    Block,
    build,
    build_teacher,
    rows_of,
    token_losses,
)
from tests.jobs.rules import optimizer_of


def loss_of(has_aux, teach, output, batch, *teacher):
    logits, balance = output
    total = token_losses(logits, batch, partial(teach, *teacher) if teacher else None)
    loss = ps.Mean(total, (batch["target"] != -100).sum()) + BALANCE_WEIGHT * balance
    return (loss, ps.Mean(logits.double().square().sum(), logits.numel())) if has_aux else loss


def rows_axis(plan, mesh):
    """The ranks that take different rows."""
    return mesh.rows if plan.named or not plan.schedule else mesh.along()


def lay_out(job, plan, mesh):
    """This rank's parameters, and a gradient function or a pipeline."""
    module = build(job, mesh if plan.named else rows_axis(plan, mesh))
    transforms = {"remat": plan.remat, "remat_policy": plan.remat_policy} if plan.remat else {}
    if plan.compile:
        whole = not (job.top_k and plan.compile is Block)
        transforms |= {
            "compile": plan.compile,
            "compile_options": {"backend": plan.compiler, "fullgraph": whole},
        }
    apply, params = ps.functional(module, frozen=job.frozen if plan.zero is None else None, **transforms)
    loss = partial(loss_of, plan.has_aux, ps.functional(build_teacher(job))[0] if job.distils else None)
    names = "zero", "offload", "compute_dtype", "reduce_dtype", "units", "bucket_bytes", "prefetch"
    options = {name: getattr(plan, name) for name in names}
    experts = r".*\.experts" if job.top_k and "expert" in plan.mesh and plan.spread_experts else None
    shard = partial(
        ps.shard, params, mesh, frozen=job.frozen, experts=experts, tensor_plan=plan.tensor_plan, **options
    )
    how = {"has_aux": plan.has_aux, "local_statistics": bool(job.top_k) and plan.microbatches > 1}
    if plan.schedule is None:

        def loss_fn(params, batch, *teacher):
            return loss(apply(params, batch), batch, *teacher)

        grad_fn = ps.value_and_grad(loss_fn, mesh, microbatches=plan.microbatches, **how)
        return optree.tree_map(lambda x: x.to(mesh.device), params) if plan.zero is None else shard(), grad_fn
    count, example = plan.schedule.stages, rows_of(plan._replace(rows=(2,)), 0, 0)
    cuts = [str(n * MAX_STAGES // count) for n in range(1, count)]
    where = {"at": cuts} if cuts else {"stages": 1}
    stages = ps.split(apply, **where, example=example, inputs=None if job.chained else lambda x: (x,))
    pipe = ps.pipeline(stages, loss, plan.schedule, mesh, **how)
    return shard(placement=pipe.param_placement), pipe


def teacher_of(job, plan, mesh):
    """It has a level of its own, and lies whole on each device of a pipeline."""
    params = ps.functional(build_teacher(job))[1]
    if plan.zero is None:
        return params
    ranks = mesh.along(*plan.mesh.keys() - {"pipe"}) if plan.schedule else mesh
    return ps.shard(params, ranks, zero=3 - plan.zero, offload=plan.offload)


def train(backend, job, plan, steps, folder):
    """Go on from the folder's checkpoint, if any, and save there.

    Returns what each step gave, whole. The ranks take turns to return the gradients and the state.
    """
    mesh = backend.mesh(**plan.mesh) if plan.named else backend
    params, grad_fn = lay_out(job, plan, mesh)
    grad_fn = grad_fn.value_and_grad if plan.schedule else grad_fn
    opt, teacher = optimizer_of(job), [teacher_of(job, plan, mesh)] if job.distils else []
    scale = ps.LossScale(FIRST_SCALE, growth_interval=GROWTH_INTERVAL) if job.scaled else None
    state, first, results = opt.init(params), 0, []
    if ps.latest_step(folder, mesh) is not None:
        (params, state, scale), first = ps.restore(folder, (params, state, scale), mesh, donate=plan.donate)

    def whole(to_rank=None, **trees):
        # Plain leaves come back as they are, and may be donated later.
        return optree.tree_map(torch.clone, ps.unshard(trees, mesh, to_rank=to_rank) or {})

    for step in range(first, first + steps):
        batch = rows_of(plan, rows_axis(plan, mesh).rank, step, job.overflow)
        loss, grads = grad_fn(params, batch, *teacher, loss_scale=scale)
        witness = -step % mesh.size
        result = whole(witness, grads=grads) | {"loss": loss, "norm": ps.global_norm(grads, mesh)}
        finite = ps.all_finite(grads, mesh) if job.scaled else None
        params, state = ps.step(opt, params, state, grads, mesh, donate=plan.donate, when=finite)
        scale = scale.adjust(finite) if job.scaled else None
        results.append(result | whole(witness, state=state) | whole(weights=params, scale=scale))
    saving = ps.save(folder, (params, state, scale), mesh, step=first + steps, wait=plan.waits_for_save)
    if not plan.waits_for_save:
        saving.wait()
    return results
