"""Data-parallel training at each ZeRO level, beside torch, FairScale and DeepSpeed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import ours, peers, workloads
from benchmarks.harness import Benchmark, Options, Step, Table, compare
from benchmarks.harness.plots import bars
from benchmarks.workloads import Workload
from purescale.comm import Backend

Contenders = Mapping[str, Callable[..., Step]]


def levels(*chosen: int) -> Contenders:
    return {f"purescale, level {zero}": partial(ours.sharded, zero=zero) for zero in chosen}


def race(
    workload: Workload,
    contenders: Contenders,
    options: Options,
    *,
    ranks: int,
    shares_rows: bool = False,
    **rules: Any,
) -> Table:
    """Compare contenders on a workload. The first is the baseline. Ranks may all take the same rows."""
    baseline = next(iter(contenders))
    rows = compare(
        {name: partial(setup, workload) for name, setup in contenders.items()},
        options,
        ranks=ranks,
        baseline=baseline,
        items=(1 if shares_rows else ranks) * workload.rows * workload.items_per_row,
        unit=workload.unit,
        other_loss=[name for name in contenders if "floor" in name],
        preload=[*peers.LIBRARIES, *workload.preload],
        **rules,
    )
    where = f"{ranks} ranks" if ranks > 1 else "one rank"
    return Table(f"{workload.description}, {workload.optimizer}, {where}. Ratios are to: {baseline}.", rows)


def pace(options: Options, *, steps: int) -> dict[str, Any]:
    """The rules for `compare`: so many steps in turns, or at full size a few for each contender apart."""
    return {"steps": 3, "warmup": 1, "apart": True} if options.full else {"steps": steps, "warmup": 2}


def zero(options: Options) -> Table:
    """Every level beside every peer, and the floor."""
    contenders: Contenders = {
        "floor": peers.floor,
        "DDP": peers.ddp,
        "ZeroRedundancyOptimizer": peers.zero_redundancy,
        "FairScale OSS + ShardedDDP": peers.fairscale_sharded,
        "FSDP2, no resharding": partial(peers.fsdp2, reshard=False),
        "FSDP2": peers.fsdp2,
        **levels(0, 1, 2, 3),
    }
    workload = workloads.language(options.width or 512, data=options.data)
    return race(workload, contenders, options, ranks=options.ranks or 2)


def zero_wide(options: Options) -> Table:
    """Levels 2 and 3 on a wider model, where parameters fill the memory."""
    contenders = {"FairScale OSS + ShardedDDP": peers.fairscale_sharded, "FSDP2": peers.fsdp2, **levels(2, 3)}
    workload = workloads.language(options.width or 1024, data=options.data)
    return race(workload, contenders, options, ranks=options.ranks or 2, steps=10, warmup=2)


def deepspeed(options: Options) -> Table:
    """Levels 1 to 3 beside DeepSpeed's."""
    stages = {f"DeepSpeed, stage {stage}": partial(peers.deepspeed, stage=stage) for stage in (1, 2, 3)}
    workload = workloads.language(options.width or 512, data=options.data)
    workload = replace(workload, preload=("deepspeed",))
    return race(
        workload, {"floor": peers.floor, **stages, **levels(1, 2, 3)}, options, ranks=options.ranks or 2
    )


def oss(options: Options) -> Table:
    """FairScale's OSS benchmark: ResNet-101 under RMSprop."""
    contenders: Contenders = {
        "DDP": peers.ddp,
        "DDP, find_unused_parameters": partial(peers.ddp, find_unused_parameters=True),
        "FairScale OSS + DDP": peers.fairscale_oss,
        "FairScale OSS + ShardedDDP": peers.fairscale_sharded,
        **levels(1),
    }
    workload = workloads.resnet101(256 if options.full else 16)
    # Changing the weights' last bits after the first step moves plain torch's third loss by 3%.
    rules = pace(options, steps=10) | {"stable_steps": 2}
    return race(workload, contenders, options, ranks=options.ranks or 2, **rules)


def fsdp(options: Options) -> Table:
    """FairScale's FSDP benchmark. Its own FSDP needs a GPU, so its successor stands in."""
    width, ranks = (2048, 4) if options.full else (512, 2)
    workload = workloads.fairscale_language(options.width or width, data=options.data)
    contenders = {"FSDP2": peers.fsdp2, **levels(3)}
    return race(workload, contenders, options, ranks=options.ranks or ranks, **pace(options, steps=15))


def distilgpt2(options: Options) -> Table:
    """An unmodified Hugging Face model at level 3."""
    workload = workloads.distilgpt2(data=options.data)
    contenders = {"FSDP2": peers.fsdp2, **levels(3)}
    return race(workload, contenders, options, ranks=options.ranks or 2, steps=10, warmup=2)


def llama(options: Options) -> Table:
    """An unmodified Llama at level 3, eager and compiled."""
    contenders: Contenders = {
        "floor, compiled": partial(peers.floor, compile=True),
        "floor": peers.floor,
        "FSDP2": peers.fsdp2,
        "FSDP2, compiled": partial(peers.fsdp2, compile=True),
        **levels(3),
        "purescale, level 3, compiled": partial(ours.sharded, zero=3, compile=True),
    }
    workload = workloads.llama(options.width or 512, data=options.data)
    workload = replace(workload, preload=(*workload.preload, _start_compiler))
    return race(workload, contenders, options, ranks=options.ranks or 2)


def _start_compiler(backend: Backend) -> None:
    """The compiler's imports are the same for any model, so they are in every contender's idle size."""
    torch.compile(lambda x: x.sin().sum())(
        torch.ones(64, device=backend.device, requires_grad=True)
    ).backward()


def one_rank(options: Options) -> Table:
    """What the library costs where there is nothing to share."""
    return _alone({"plain torch": peers.plain, **levels(3)}, options)


def one_rank_bf16(options: Options) -> Table:
    """The same in bfloat16, beside autocast."""
    narrow = partial(ours.sharded, zero=3, compute_dtype=torch.bfloat16)
    contenders = {"plain torch under autocast": peers.autocast, "purescale, level 3, bfloat16": narrow}
    return _alone(contenders, options, tolerance=0.02, stable_steps=10)


def _alone(contenders: Contenders, options: Options, **rules: Any) -> Table:
    workload = workloads.language(options.width or (2048 if options.full else 512), data=options.data)
    return race(workload, contenders, options, ranks=1, steps=10 if options.full else 100, **rules)


BENCHMARKS = [
    Benchmark("zero", zero, plot=bars),
    Benchmark("zero-wide", zero_wide),
    Benchmark("oss", oss, has_full_size=True),
    Benchmark("fsdp", fsdp, has_full_size=True),
    Benchmark("distilgpt2", distilgpt2),
    Benchmark("llama", llama),
    Benchmark("one-rank", one_rank, has_full_size=True),
]
if torch.cuda.is_available():  # A CPU without bfloat16 instructions takes over ten minutes.
    BENCHMARKS.append(Benchmark("one-rank-bf16", one_rank_bf16, has_full_size=True))
if find_spec("deepspeed"):
    BENCHMARKS.append(Benchmark("deepspeed", deepspeed))
