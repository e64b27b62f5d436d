"""What the tensor and context axes save, in bytes of tensors."""

import functools

import pytest
import torch
import transformers as hf

import purescale as ps
from tests.helpers import simulate
from tests.spmd.models import build

LONG = 4096


def llama_step(backend, model, axes, shape):
    mesh, (apply, params) = backend.mesh(**axes), ps.functional(model)
    grad_fn = ps.value_and_grad(lambda params, ids: apply(params, input_ids=ids, labels=ids).loss, mesh)
    return functools.partial(grad_fn, ps.shard(params, mesh), torch.zeros(shape, dtype=torch.long))


@functools.cache
def activations(axis, ranks, shape, heads, words):
    """At the peak of a step on the last rank, which has the most keys to read."""
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6, "vocab_size": words}
    config = hf.LlamaConfig(**sizes, num_attention_heads=heads, use_cache=False)

    def step(backend):
        llama_step(backend, hf.LlamaForCausalLM(config), {axis: ranks}, shape)()

    return ps.dry_run(step, ranks=ranks, rank=ranks - 1).memory["activations"]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("axis", "ranks", "heads", "words", "most"),
    [
        ("tensor", 4, 8, 10_000, 0.35),
        ("context", 4, 8, 10_000, 0.35),
        slow("tensor", 4, 8, 256, 0.35),
        slow("context", 2, 8, 10_000, 0.6),
        slow("context", 2, 8, 256, 0.6),
        slow("context", 4, 8, 256, 0.35),
        slow("context", 2, 1, 10_000, 0.6),
        slow("context", 4, 1, 10_000, 0.35),
    ],
)
def test_a_ranks_share_of_the_activations(axis, ranks, heads, words, most):
    job = (1, LONG), heads, words
    share = activations(axis, ranks, *job) / activations("data", 1, *job)
    assert 0.9 / ranks < share <= most


@pytest.mark.parametrize("heads", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_causal_attention_builds_no_mask_even_inside_a_kernel(heads):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = build("llama", **sizes, num_attention_heads=heads, num_key_value_heads=1).float()

    def run(backend):
        step = llama_step(backend, model, {"context": 2}, (1, LONG))
        if backend.rank == 0:
            return step()
        with torch.profiler.profile(profile_memory=True) as profiler:
            step()
        return max(x.nbytes() for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]")

    # A quarter of the queries, at a byte for each key, would take 4 MiB.
    assert 2**18 < simulate(run, 2)[1] < 2**21
