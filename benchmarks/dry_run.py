"""What a dry run of a large job costs the one process that makes it."""

import time

import torch
from torch import Tensor

import purescale as ps
from benchmarks.harness import Benchmark, Options, PeakMemory, Row, Table
from benchmarks.workloads import mean_loss, tokens, tokens_of
from purescale.comm import Backend

SIZES = {"vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
PIPE, DATA, MICROBATCHES, LENGTH = 8, 128, 16, 4096


def llama_70b(options: Options) -> Table:
    """The time and memory that a dry run of Llama 70B on 1,024 ranks takes."""
    caption = (
        f"What it takes to dry-run a step at level 3 on `pipe={PIPE}, data={DATA}`, "
        f"with {MICROBATCHES} microbatches of {LENGTH:,} tokens."
    )
    return Table(caption, ps.launch(_measure, ranks=1, device="cpu"))


def _measure(backend: Backend) -> Row:
    peak, start = PeakMemory(backend.device), time.process_time()
    ps.dry_run(_step, ranks=PIPE * DATA)
    seconds = time.process_time() - start
    return {"model": "Llama 70B", "CPU seconds": seconds, "peak MiB": [peak.bytes() >> 20]}


def _step(backend: Backend) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    mesh = backend.mesh(pipe=PIPE, data=DATA)
    with ps.meta_parameters():
        config = LlamaConfig(**SIZES, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
        apply, params = ps.functional(LlamaForCausalLM(config))
    cuts = [rf"model\.layers\.{n}" for n in range(10, 80, 10)]
    stages = ps.split(apply, at=cuts, example=tokens(16)(1, 0), inputs=tokens_of)
    schedule = ps.schedule_microbatches("1f1b", devices=PIPE, microbatches=MICROBATCHES)
    pipe = ps.pipeline(stages, mean_loss, schedule, mesh)
    layout = {"placement": pipe.param_placement, "compute_dtype": torch.bfloat16, "init": _noise}
    params, opt = ps.shard(params, mesh, zero=3, **layout), ps.optim.adamw(1e-4)
    state = opt.init(params)
    _, grads = pipe.value_and_grad(params, tokens(LENGTH)(MICROBATCHES, 0))
    ps.step(opt, params, state, grads, mesh, donate=True)


def _noise(path: str, like: Tensor, generator: torch.Generator) -> Tensor:
    return 0.02 * torch.randn(like.shape, generator=generator)


BENCHMARKS = [Benchmark("dry-run", llama_70b)]
