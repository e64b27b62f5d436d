"""The contenders that are not purescale, each at the settings that serve it best."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import Step
from benchmarks.workloads import Batch, Workload, mean_loss
from purescale.comm import Backend

LIBRARIES = ("torch.distributed.fsdp", "torch.distributed.optim", "fairscale")


def plain(workload: Workload, backend: Backend, *, recompute: bool = False) -> Step:
    """A plain torch loop, for one rank. With `recompute`, each child of an nn.Sequential is checkpointed."""
    model = workload.build().to(backend.device)

    def recomputing(x: Any) -> Any:
        for part in model.children():
            x = checkpoint(part, x, use_reentrant=False)
        return x

    optimizer = _optimizer(workload, model.parameters())
    return _loop(workload, backend, model, optimizer, recomputing if recompute else model)


def autocast(workload: Workload, backend: Backend) -> Step:
    """A plain torch loop whose forward pass is under autocast to bfloat16."""
    model = workload.build().to(backend.device)
    forward = torch.autocast(backend.device.type, torch.bfloat16)(model)
    return _loop(workload, backend, model, _optimizer(workload, model.parameters()), forward)


def floor(workload: Workload, backend: Backend, microbatches: int = 1, *, compile: bool = False) -> Step:
    """Local forward and backward, and the update of one rank's share. It never communicates."""
    model = workload.build().to(backend.device)
    if compile:
        _compile_blocks(workload, model)
    parameters = list(model.parameters())

    def share(x: Any) -> Tensor:
        part: Tensor = x.detach().view(-1)[: -(-x.numel() // backend.size)]
        return part

    shares = [share(parameter) for parameter in parameters]
    optimizer = _optimizer(workload, shares)

    def step(number: int) -> Tensor:
        chunks = {key: x.chunk(microbatches) for key, x in _rows(workload, backend, number).items()}
        for index in range(microbatches):
            batch = {key: parts[index] for key, parts in chunks.items()}
            loss = mean_loss(model(batch["input"]), batch)
            loss.backward()  # type: ignore[no-untyped-call]
        for part, parameter in zip(shares, parameters, strict=True):
            part.grad, parameter.grad = share(parameter.grad), None
        _update(workload, shares, optimizer)
        optimizer.zero_grad()
        return loss.detach()

    return step


def ddp(workload: Workload, backend: Backend, **settings: Any) -> Step:
    """torch's DistributedDataParallel."""
    model = _replicated(workload, backend, **settings)
    return _loop(workload, backend, model, _optimizer(workload, model.parameters()), model)


def zero_redundancy(workload: Workload, backend: Backend) -> Step:
    """DistributedDataParallel with torch's ZeroRedundancyOptimizer."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = _replicated(workload, backend)
    kind, settings = _optimizer_class(workload)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, parameters_as_bucket_view=True, **settings)
    return _loop(workload, backend, model, optimizer, model)


def fairscale_oss(workload: Workload, backend: Backend) -> Step:
    """DistributedDataParallel with FairScale's OSS."""
    from fairscale.optim import OSS

    model = _replicated(workload, backend)
    kind, settings = _optimizer_class(workload)
    return _loop(workload, backend, model, OSS(model.parameters(), kind, **settings), model)


def fairscale_sharded(workload: Workload, backend: Backend) -> Step:
    """FairScale's OSS with ShardedDataParallel."""
    from fairscale.nn import ShardedDataParallel
    from fairscale.optim import OSS

    module = workload.build().to(backend.device)
    kind, settings = _optimizer_class(workload)
    optimizer = OSS(module.parameters(), kind, **settings)
    model = ShardedDataParallel(
        module, optimizer, broadcast_buffers=False, reduce_buffer_size=2**20, auto_refresh_trainable=False
    )
    return _loop(workload, backend, model, optimizer, model)


def fsdp2(workload: Workload, backend: Backend, *, reshard: bool = True, compile: bool = False) -> Step:
    """torch's `fully_shard` on each unit. Without `reshard` it keeps the weights for backward, as level 2."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # It warns of in-place changes to the output, which nothing here makes.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    model = workload.build()
    mesh = init_device_mesh(backend.device.type, (backend.size,))
    if compile:
        _compile_blocks(workload, model)
    for unit in _units(workload, model).values():
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh)
    return _loop(workload, backend, model, _optimizer(workload, model.parameters()), model)


def dtensor(workload: Workload, backend: Backend) -> Step:
    """torch's tensor parallelism on a Llama, as Megatron lays it out: the logits are never whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor import parallel as tp

    plan: dict[str, Any] = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": tp.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": tp.RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": tp.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": tp.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": tp.RowwiseParallel(),
        "lm_head": tp.ColwiseParallel(use_local_output=False),
    }
    mesh = init_device_mesh(backend.device.type, (backend.size,))
    model = tp.parallelize_module(workload.build().to(backend.device), mesh, plan)
    # A fused update takes either DTensors or plain tensors, and the norms' weights stay plain.
    kinds = groupby(sorted(model.parameters(), key=Tensor.dim), Tensor.dim)
    optimizer = _optimizer(workload, [{"params": list(group)} for _, group in kinds])
    step = _loop(workload, backend.along(), model, optimizer, model)
    return tp.loss_parallel()(step)


def deepspeed(workload: Workload, backend: Backend, *, stage: int) -> Step:
    """DeepSpeed's ZeRO, with its shared-memory path for CPUs."""
    os.environ.update(LOCAL_RANK=str(backend.rank), LOCAL_SIZE=str(backend.size))
    from deepspeed import initialize

    model = workload.build().to(backend.device)
    config = {
        "train_micro_batch_size_per_gpu": workload.rows,
        "gradient_clipping": 0.0,
        # Its default bucket is many times the model.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**23},
    }
    engine, *_ = initialize(model=model, optimizer=_optimizer(workload, model.parameters()), config=config)

    def step(number: int) -> Tensor:
        batch = _rows(workload, backend, number)
        loss = mean_loss(engine(batch["input"]), batch)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def _units(workload: Workload, model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if re.fullmatch(workload.units, path)}


def _compile_blocks(workload: Workload, model: nn.Module) -> None:
    """One whole graph for each numbered unit. FSDP2's hooks stay outside it."""
    for path, unit in _units(workload, model).items():
        if path[-1].isdigit():
            unit.forward = torch.compile(unit.forward, fullgraph=True)


def _replicated(workload: Workload, backend: Backend, **settings: Any) -> nn.Module:
    model = workload.build().to(backend.device)
    # torch 2.13 has a new name for it, which 2.11 lacks.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    return DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False, **settings)


def _optimizer_class(workload: Workload) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    # RMSprop has no fused kernel; torch's default picks the faster of its two loops for the device.
    fused = {} if workload.optimizer == "RMSprop" else {"fused": True}
    return getattr(torch.optim, workload.optimizer), {**workload.settings, **fused}


def _optimizer(workload: Workload, parameters: Iterable[Any]) -> Any:
    kind, settings = _optimizer_class(workload)
    return kind(parameters, **settings)


def _rows(workload: Workload, backend: Backend, number: int) -> Batch:
    rows = workload.rows_of(backend.rank, backend.size, number)
    return {key: x.to(backend.device) for key, x in rows.items()}


def _update(workload: Workload, parameters: Iterable[Tensor], optimizer: Any) -> None:
    if workload.clip_value is not None:
        nn.utils.clip_grad_value_(parameters, workload.clip_value)
    optimizer.step()


def _loop(
    workload: Workload, backend: Backend, model: nn.Module, optimizer: Any, forward: Callable[[Tensor], Any]
) -> Step:
    def step(number: int) -> Tensor:
        batch = _rows(workload, backend, number)
        loss = mean_loss(forward(batch["input"]), batch)
        loss.backward()
        _update(workload, model.parameters(), optimizer)
        model.zero_grad()
        return loss.detach()

    return step
