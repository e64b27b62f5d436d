"""FairScale's offload benchmarks: one rank, the model in three slices, with recomputation."""

from dataclasses import replace
from functools import partial

from torch import nn

from benchmarks import ours, peers, workloads
from benchmarks.harness import Benchmark, Options, Table
from benchmarks.sharding import pace, race
from benchmarks.workloads import Workload

SLICES = 3
SLICE, LAYER = r"\d+", r"\d+\.\d+"


def transformer(options: Options) -> Table:
    """FairScale's offload benchmark on the reference model."""
    width = options.width or (2048 if options.full else 512)
    return _race(workloads.fairscale_language(width, data=options.data), options)


def sequential(options: Options) -> Table:
    """FairScale's offload benchmark on a stack of linear layers."""
    return _race(workloads.linear_stack(1000 if options.full else 500), options)


def _race(workload: Workload, options: Options) -> Table:
    offloaded = partial(ours.sharded, offload=True, recompute=SLICE)
    contenders = {
        "plain torch, recomputing": partial(peers.plain, recompute=True),
        "purescale, offload by slice": partial(offloaded, units=SLICE),
        "purescale, offload by layer": partial(offloaded, units=LAYER),
    }
    sliced = replace(workload, model=lambda: _in_slices(workload.model()))
    return race(sliced, contenders, options, ranks=1, **pace(options, steps=15))


def _in_slices(model: nn.Module) -> nn.Sequential:
    parts = [part if isinstance(part, nn.Sequential) else [part] for part in model.children()]
    layers = [layer for part in parts for layer in part]
    size = -(-len(layers) // SLICES)
    return nn.Sequential(*(nn.Sequential(*layers[at : at + size]) for at in range(0, len(layers), size)))


BENCHMARKS = [
    Benchmark("offload", transformer, has_full_size=True),
    Benchmark("offload-sequential", sequential, has_full_size=True),
]
