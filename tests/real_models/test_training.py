import copy
import functools

import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from tests.real_models import zoo
from tests.real_models.generation import assert_generates, generate
from tests.real_models.training import (
    assert_same,
    in_one_process,
    on_ranks,
    prepare,
    rows,
    simulate,
    with_values,
)

# T5 and Llama normalise in float32, whatever their type.
TOLERANCE = {"gpt2": 1e-10, "t5": 1e-5, "llama": 1e-5, "resnet": 1e-10, "awkward": 1e-10}


@functools.cache
def small(name, ranks=2):
    case = zoo.SMALL[name]
    module, values = prepare(case)
    return (case, module, values), in_one_process(case, module, values, ranks=ranks)


@pytest.mark.each_once
@pytest.mark.parametrize("name", zoo.SMALL)
@pytest.mark.parametrize("zero", [3, 2, 1, 0])
def test_each_level_equals_one_process(name, zero):
    ranks = 2 if name == "resnet" else 3
    job, expected = small(name, ranks)
    before = copy.deepcopy(job[1].state_dict())
    assert_same(simulate(on_ranks, *job, ranks=ranks, zero=zero)[0], expected, TOLERANCE[name])
    assert_close(job[1].state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {"zero": 3}) for name in zoo.SMALL), ("t5", {"zero": 2}), ("awkward", {"offload": True})],
    ids=str,
)
def test_recomputing_each_block_equals_one_process(name, options):
    job, expected = small(name)
    blocks = job[0].blocks
    assert_same(simulate(on_ranks, *job, units=blocks, remat=blocks, **options)[0], expected, TOLERANCE[name])


@pytest.mark.parametrize(
    ("name", "ranks", "zero"), [("t5", 1, 3), ("llama", 2, 0), ("resnet", 2, 1), ("gpt2", 2, 2)]
)
def test_offload_equals_one_process(name, ranks, zero):
    job, expected = small(name, ranks)
    assert_same(simulate(on_ranks, *job, ranks=ranks, zero=zero, offload=True)[0], expected, TOLERANCE[name])


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_hybrid_sharding_equals_one_process(zero):
    job, expected = small("gpt2")
    results = simulate(lambda backend: on_ranks(backend.mesh(replica=2, data=2), *job, zero=zero), ranks=4)
    assert_same(results[0], expected, TOLERANCE["gpt2"])


@pytest.mark.parametrize(
    ("name", "zero", "reentrant"), [("gpt2", 3, False), ("t5", 3, True), ("t5", 0, False), ("llama", 1, True)]
)
def test_a_models_own_checkpointing_is_taken_over(name, zero, reentrant):
    (case, module, values), expected = small(name)
    module, runs = copy.deepcopy(module), []
    enable = getattr(module, "activation_checkpointing_enable", module.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    norm = next(part for path, part in module.named_modules() if ".0." in path and "Norm" in str(type(part)))
    norm.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_same(simulate(on_ranks, case, module, values, zero=zero)[0], expected, TOLERANCE[name])
    assert len(runs) == 2 * (2 * 2 * 2)  # Twice for each rank, step and microbatch.


@pytest.mark.parametrize("how", ["own", "selector", "both"])
def test_recomputing_works_under_torch_func(how):
    (case, module, values), _ = small("gpt2")
    expected = in_one_process(case, module, values, steps=1)["grads"]
    module = copy.deepcopy(module)
    if how != "selector":
        getattr(module, "activation_checkpointing_enable", module.gradient_checkpointing_enable)()
    apply, _ = ps.functional(module, remat=None if how == "own" else case.blocks)
    grads = torch.func.grad(lambda p: torch.div(*case.loss(functools.partial(apply, p), case.batch())))(
        values
    )
    assert_close(dict(grads), expected)
    assert module.config.use_cache


def test_recomputing_replays_dropout_and_a_cache():
    case = zoo.SMALL["gpt2"]._replace(build=lambda: zoo.gpt2(dropout=0.3))
    module, values = prepare(case)

    def cached_loss(call, batch):
        first = call(input_ids=batch["ids"][:, :2], use_cache=True)
        logits = call(batch["ids"][:, 2:], first.past_key_values, use_cache=True).logits
        return zoo.summed(logits, batch["ids"][:, 2:])

    for job in (case, case._replace(loss=cached_loss)):
        expected = simulate(on_ranks, job, module, values, zero=0, key=7)[0]
        assert_same(simulate(on_ranks, job, module, values, key=7, remat=case.blocks)[0], expected, 1e-10)


@pytest.mark.parametrize(("name", "zero"), [*((name, 3) for name in zoo.SMALL), ("gpt2", 1), ("resnet", 1)])
def test_mixed_precision_is_as_near_to_float32_as_autocast_is(name, zero):
    case = zoo.SMALL[name]._replace(build=lambda: zoo.SMALL[name].build().float())
    module, values = prepare(case)
    batch = {k: x.float() if x.is_floating_point() else x for k, x in case.batch().items()}

    def gradients(is_narrow):
        model = with_values(module, values)
        for microbatch in range(4):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_narrow):
                total = case.loss(model, rows(batch, microbatch, 4))[0]
            (total / (batch["target"] != -100).sum()).backward()
        return {path: p.grad for path, p in model.named_parameters() if p.grad is not None}

    def error(grads):
        return torch.cat([(grads[path] - grad).flatten() for path, grad in exact.items()]).norm()

    exact = gradients(False)
    actual = simulate(on_ranks, case, module, values, steps=1, zero=zero, compute_dtype=torch.bfloat16)[0]
    assert 0 < error(actual["grads"]) < 2 * error(gradients(True))
    assert [x.dtype for x in actual["state"].values()] == [x.dtype for x in module.state_dict().values()]


@functools.lru_cache(maxsize=1)
def pretrained(name):
    cls, case = zoo.HUB[name]
    case = case._replace(build=lambda: cls.from_pretrained(zoo.download(name)))
    module, values = prepare(case, scale=0.002)
    return (case, module, values), in_one_process(case, module, values, steps=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("name", zoo.HUB, scope="module")
def test_hub_models_equal_one_process(name, zero):
    job, expected = pretrained(name)
    assert_same(simulate(on_ranks, *job, steps=1, parts=1, zero=zero)[0], expected, 1e-3)


def test_real_processes_equal_one_process():
    def train(backend):
        jobs, results = {name: (case, *prepare(case)) for name, case in zoo.SMALL.items()}, []
        for name, zero in [*((name, 3) for name in jobs), ("gpt2", 0), ("resnet", 1), ("awkward", 2)]:
            extras = {"remat": jobs[name][0].blocks} if zero == 3 else {"offload": zero == 1}
            results.append((name, on_ranks(backend, *jobs[name], zero=zero, **extras)))
        return results, generate(backend, *jobs["t5"][1:], beams=3)

    trained, generated = zip(*ps.launch(train, ranks=2, device="cpu"), strict=True)
    assert_generates(generated, *prepare(zoo.SMALL["t5"]), beams=3)
    for name, result in trained[0]:
        assert_same(result, small(name)[1], TOLERANCE[name])


def teardown_module():
    pretrained.cache_clear()
