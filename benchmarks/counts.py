"""What a step does, counted on simulated ranks. Unlike times, these figures are the same in every run."""

import gc
import sys
from collections import Counter
from functools import partial
from types import FrameType
from typing import Any

import torch

import purescale as ps
from benchmarks import ours, pipelines, workloads
from benchmarks.harness import Benchmark, Options, Row, Setup, Table
from benchmarks.harness.gate import COUNTS
from purescale.comm import Backend
from purescale.comm.transports import scheduler, simulated
from purescale.trees.private import OperatorMode, never_compile

WARMUP = 3
SIMULATOR = scheduler.__file__, simulated.__file__
COPIES = {"copy_", "_to_copy", "clone", "cat", "stack", "_chunk_cat", "_foreach_copy_"}


def counts(_: Options) -> Table:
    """Python calls, graphs, copies and bytes in a step."""
    workload = workloads.language(64, rows=4, length=8)
    level, graphs = partial(ours.sharded, workload), []

    def compiler(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = {"compile": True, "compile_options": {"backend": compiler}}
    jobs: dict[str, tuple[Setup, int]] = {
        "one rank": (level, 1),
        **{f"level {zero}": (partial(level, zero=zero), 2) for zero in range(4)},
        "level 3, bfloat16": (partial(level, compute_dtype=torch.bfloat16), 2),
        "level 3, compiled": (partial(level, **compiled), 2),
        "1F1B": (partial(pipelines.named_kind, workload, "1f1b", 4, pipelines.CUTS[2]), 2),
    }
    rows = []
    for name, (setup, ranks) in jobs.items():
        graphs.clear()
        rows.append({"contender": f"purescale, {name}"} | count(setup, ranks) | {"graphs": len(graphs)})
    caption = (
        f"{workload.description}: one step, summed over 2 simulated ranks. Calls include torch's own. "
        "Graphs are all that were compiled."
    )
    return Table(caption, rows)


def count(setup: Setup, ranks: int) -> Row:
    """A settled step's counts, without what the simulator itself does."""
    total = sum(ps.launch(_count_on_rank, setup, ranks=ranks, engine="simulated", device="cpu"), Counter())
    return {title: total[title] for title in COUNTS}


def _count_on_rank(backend: Backend, setup: Setup) -> Counter[str]:
    step, found = setup(backend), Counter[str]()

    def count_call(frame: FrameType, event: str, _: Any) -> None:
        found["Python calls"] += event == "call" and frame.f_code.co_filename not in SIMULATOR

    never_compile(count_call)
    for number in range(WARMUP):
        step(number)
    before = len(backend.record)
    gc.collect()  # Or earlier garbage would run its finalizers in the step.
    sys.setprofile(count_call)
    try:
        step(WARMUP)
    finally:
        sys.setprofile(None)
    started = [call for call in backend.record[before:] if call.phase == "start"]
    found.update({"transfers": len(started), "bytes sent": sum(call.bytes for call in started)})
    with _CountCopies(found):
        step(WARMUP + 1)
    return found


class _CountCopies(OperatorMode):
    def __init__(self, found: Counter[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A lazy weight goes first, so that its gathering is seen too.
        result = operator(*args, **kwargs or {})
        is_simulator = sys._getframe(1).f_code.co_filename == simulated.__file__
        if operator.overloadpacket.__name__ in COPIES and not is_simulator:
            written = args[0] if result is None else [result]
            self._found.update({"copies": len(written), "bytes copied": sum(x.nbytes for x in written)})
        return result


never_compile(_CountCopies.__torch_dispatch__)
BENCHMARKS = [Benchmark("counts", counts)]
