"""Prints a dry run of a step of Llama 70B on 1,024 ranks, then this process's CPU seconds and peak GB."""

import re
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import purescale as ps
from tests.planning.jobs import initial, loss_of

SIZES = {"vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
MICROBATCHES = 16


def step(backend):
    mesh = backend.mesh(pipe=8, data=128)
    with ps.meta_parameters():
        config = LlamaConfig(**SIZES, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
        apply, params = ps.functional(LlamaForCausalLM(config))
    cuts = [rf"model\.layers\.{n}" for n in range(10, 80, 10)]
    stages = ps.split(apply, at=cuts, example=torch.randint(1000, (1, 16)))
    schedule = ps.schedule_microbatches("1f1b", devices=8, microbatches=MICROBATCHES)
    pipe = ps.pipeline(stages, lambda y, tokens: loss_of(y.logits, tokens), schedule, mesh)
    options = {"placement": pipe.param_placement, "compute_dtype": torch.bfloat16, "init": initial}
    params, opt = ps.shard(params, mesh, zero=3, **options), ps.optim.adamw(1e-4)
    state = opt.init(params)
    _, grads = pipe.value_and_grad(params, torch.randint(128_256, (MICROBATCHES, 4096)))
    ps.step(opt, params, state, grads, mesh, donate=True)


if __name__ == "__main__":
    print(ps.dry_run(step, ranks=1024))
    # ru_maxrss would count the parent's peak too.
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(round(time.process_time(), 1), int(kilobytes) * 1024 / 1e9)
