"""`dry_run`: one rank's part in a job of any size, through the real code, on tensors with no data."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.transports.dry import DryWorld
from purescale.planning.operators import DryOperators
from purescale.planning.reads import ReadGuard
from purescale.planning.report import Report
from purescale.trees.dry import IS_DRY, IS_STAND_IN, allocation_of


def dry_run(fn: Callable[..., Any], *args: Any, ranks: int, rank: int = 0) -> Report:
    """Run `fn(backend, *args)` as one of `ranks` ranks would, and report its memory, FLOPs and transfers.

    Its tensors hold no data, so the model and the job may be of any size. The other ranks are taken to do as
    this one does, and experts get an even load. If `fn` makes a pipeline, it is also called for each other
    rank of that pipeline. Tensors from before the run are neither counted nor written. Each rank has a thread
    of its own, so enter `no_grad` or `autocast` inside `fn`, and set signal handlers outside.

    Raises:
        ValueError: `fn` reads a value that depends on weights, data or other ranks.

    Example:
        >>> def step(backend):
        ...     apply, params = ps.functional(nn.Linear(100_000, 100_000, bias=False))
        ...     grad_fn = ps.value_and_grad(lambda params, x: apply(params, x).mean(), backend)
        ...     grad_fn(ps.shard(params, backend), torch.randn(8, 100_000))
        >>> ps.dry_run(step, ranks=1024).flops
        320000000000
    """
    if not callable(fn):
        raise TypeError(f"dry_run takes a function of a backend, not {type(fn).__name__}")
    if type(ranks) is not int or ranks < 1:
        raise ValueError(f"ranks must be a whole number from 1, not {ranks!r}")
    if type(rank) is not int or not 0 <= rank < ranks:
        raise ValueError(f"there is no rank {rank!r} among {ranks}: choose from 0 to {ranks - 1}")

    def as_rank(backend: Backend) -> Report:
        IS_DRY.set(True)
        IS_STAND_IN.set(backend.rank != rank)
        with ReadGuard() as guard, DryOperators(guard) as operators:
            result = fn(backend, *args)
        memory, result = operators.memory.at_peak(), optree.tree_map(_without_false_values, result)
        return Report(backend.rank, ranks, memory, operators.flops, backend.record, result)

    report: Report = DryWorld(as_rank, ranks).run(rank)
    return report


def _without_false_values(x: Any) -> Any:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided
    if not is_dense or (allocation := allocation_of(x.untyped_storage())) is None or allocation.has_values:
        return x
    return torch.empty(x.shape, dtype=x.dtype, device="meta")
