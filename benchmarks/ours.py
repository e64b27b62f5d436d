"""purescale as a contender: the loop that the README shows."""

from typing import Any

from torch import Tensor

import purescale as ps
from benchmarks.harness import Step
from benchmarks.workloads import Batch, Workload, mean_loss
from purescale.comm import Backend


def sharded(workload: Workload, backend: Backend, *, recompute: str | None = None, **layout: Any) -> Step:
    """Train with `ps.shard(**layout)`, recomputing the modules that `recompute` selects.

    `compile` and `compile_options` go to `ps.functional`.
    """
    layout.setdefault("units", workload.units)
    compiling = {name: layout.pop(name) for name in ("compile", "compile_options") if name in layout}
    params: Any
    apply, params = ps.functional(workload.build(), remat=recompute, **compiling)
    params = ps.shard(params, backend, **layout)
    opt = optimizer(workload)
    state, buffers = opt.init(params), apply.buffers

    def loss_fn(params: Any, batch: Batch) -> Tensor:
        return mean_loss(apply(params, batch["input"]), batch)

    def loss_and_buffers(params: Any, buffers: Any, batch: Batch) -> tuple[Tensor, Any]:
        output, buffers = apply.with_buffers(params, buffers, batch["input"])
        return mean_loss(output, batch), buffers

    # The peers' batch norm sees only its own rank's rows.
    local = {"local_statistics": True} if any(name.endswith("running_mean") for name in buffers) else {}
    grad_fn = ps.value_and_grad(loss_and_buffers if buffers else loss_fn, backend, **local)

    def step(number: int) -> Any:
        nonlocal params, state, buffers
        rows = getattr(backend, "rows", backend)  # The checkout of --against may have no such axes.
        batch = workload.rows_of(rows.rank, rows.size, number)
        if buffers:
            loss, grads, buffers = grad_fn(params, batch, buffers=buffers)
        else:
            loss, grads = grad_fn(params, batch)
        params, state = ps.step(opt, params, state, grads, backend, donate=True)
        return loss

    return step


def optimizer(workload: Workload) -> ps.optim.Optimizer:
    """The namesake of the workload's torch optimizer, after its clipping."""
    opt: ps.optim.Optimizer = getattr(ps.optim, workload.optimizer.lower())(**workload.settings)
    if workload.clip_value is None:
        return opt
    return ps.optim.chain(ps.optim.clip_by_value(workload.clip_value), opt)
