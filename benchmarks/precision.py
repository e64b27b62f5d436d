"""How far training in bfloat16 strays from training in float32. Nothing here is timed."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import purescale as ps
from benchmarks import ours, peers, workloads
from benchmarks.harness import Benchmark, Options, Table, take_turns
from purescale.comm import Backend

SEEDS, STEPS, WIDTH = 3, 300, 64
EXACT = "float32"
CONTENDERS = {
    EXACT: peers.plain,
    "torch.autocast": peers.autocast,
    "compute_dtype": partial(ours.sharded, compute_dtype=torch.bfloat16),
}


def precision(options: Options) -> Table:
    """The distance of the loss in bfloat16 from that in float32, beside autocast's."""
    steps, width = options.steps or STEPS, options.width or WIDTH
    curves = ps.launch(_curves, steps, width, ranks=1)[0]
    exact = curves.pop(EXACT)
    rows = [{"bfloat16 by": name, "nats": f"{(x - exact).abs().mean():.5f}"} for name, x in curves.items()]
    caption = (
        f"The loss's mean distance from float32's over {steps} steps and {SEEDS} seeds, "
        f"for 2 layers of the reference model at width {width}."
    )
    return Table(caption, rows)


def _curves(backend: Backend, steps: int, width: int) -> dict[str, Tensor]:
    text = ps.models.read_text(length=32)

    def run(seed: int) -> dict[str, list]:
        def model() -> torch.nn.Module:
            torch.manual_seed(seed)
            return ps.models.language_model(vocabulary=256, width=width, layers=2)

        workload = replace(
            workloads.language(width), model=model, batch=lambda rows, n: text.batch(rows, seed=seed, step=n)
        )
        traces = take_turns(backend, {name: x(workload, backend) for name, x in CONTENDERS.items()}, steps)
        return {name: trace.losses for name, trace in traces.items()}

    runs = [run(seed) for seed in range(SEEDS)]
    return {name: torch.tensor([losses[name] for losses in runs]) for name in CONTENDERS}


BENCHMARKS = [Benchmark("precision", precision)]
