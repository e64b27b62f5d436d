"""The tensor and context axes, on which all ranks compute one batch together."""

from dataclasses import replace
from functools import partial

from benchmarks import ours, peers, workloads
from benchmarks.harness import Benchmark, Options, Step, Table
from benchmarks.sharding import race
from benchmarks.workloads import VOCABULARY, Batch, Workload
from purescale.comm import Backend

POSITIONS = 4096


def tensor(options: Options) -> Table:
    """An unmodified Llama on the tensor axis, beside DTensor and the floor."""
    ranks = options.ranks or 2
    llama = partial(workloads.llama, options.width or 512, rows=4, length=128, data=options.data)
    contenders = {
        "floor": partial(_floor, llama(parts=ranks)),
        "DTensor, loss_parallel": peers.dtensor,
        "purescale, tensor axis": partial(_along, "tensor"),
    }
    workload = replace(llama(), preload=(*llama().preload, "torch.distributed.tensor.parallel"))
    return race(workload, contenders, options, ranks=ranks, shares_rows=True, steps=15)


def context(options: Options) -> Table:
    """One long row on the context axis, beside one rank that has it all."""
    workload = workloads.llama(options.width or 256, layers=3, rows=1, length=POSITIONS, data=options.data)
    contenders = {"plain torch, one rank": _first_rank, "purescale, context axis": partial(_along, "context")}
    return race(workload, contenders, options, ranks=options.ranks or 2, shares_rows=True, steps=5, warmup=1)


def _along(axis: str, workload: Workload, backend: Backend) -> Step:
    return ours.sharded(workload, backend.mesh(**{axis: backend.size}))


def _floor(narrow: Workload, workload: Workload, backend: Backend) -> Step:
    """Each rank trains a model of its share's size on the whole batch, and never communicates."""

    def batch(rows: int, step: int) -> Batch:
        return {key: x % (VOCABULARY // backend.size) for key, x in workload.batch(rows, step).items()}

    return peers.plain(replace(narrow, batch=batch), backend.along())


def _first_rank(workload: Workload, backend: Backend) -> Step:
    """It has one rank's threads, while the others wait."""
    return (lambda _: None) if backend.rank else peers.plain(workload, backend.along())


BENCHMARKS = [Benchmark("tensor", tensor), Benchmark("context", context)]
