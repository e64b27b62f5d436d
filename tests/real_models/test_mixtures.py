"""transformers' mixtures of experts on several ranks, against the plain model on the whole batch."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import purescale as ps
from tests.real_models.families import DECODER, FAMILIES
from tests.real_models.training import assert_same, rows, simulate
from tests.real_models.walk import EXPERTS


@functools.cache
def case(name):
    """In float64, though the routers and the loss stay in float32."""
    model = FAMILIES[name].build().double()
    model.set_experts_implementation("eager")
    return model, FAMILIES[name].batch()


def plain(model, loss):
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return {
        "loss": {"loss": loss.double()},
        "grads": dict(zip(dict(model.named_parameters()), grads, strict=True)),
    }


def sharded(backend, model, batch, axes, *, zero=3, remat=None, experts=EXPERTS, **options):
    mesh = backend.mesh(**axes)
    apply, params = ps.functional(model, remat=remat)
    params = ps.shard(params, mesh, zero=zero, experts=experts if "expert" in axes else None)
    grad_fn = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh, **options)
    loss, grads = grad_fn(params, rows(batch, mesh.rank, mesh.size))
    return {"loss": {"loss": loss.cpu()}, "grads": dict(ps.unshard(grads, mesh, device="cpu"))}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "axes", "options"),
    [
        ("qwen3_moe", {"data": 2, "expert": 2}, {"remat": r"model\.layers\.\d+"}),
        ("deepseek_v3", {"expert": 4}, {"zero": 0}),
        slow("mixtral", {"expert": 4}, {"zero": 1}),
        slow("mixtral", {"data": 2}, {}),
        slow("gpt_oss", {"expert": 2}, {"zero": 2, "remat": EXPERTS}),
    ],
    ids=str,
)
def test_gradients_are_those_of_the_plain_model(name, axes, options):
    model, batch = case(name)
    found = simulate(sharded, model, batch, axes, ranks=torch.Size(axes.values()).numel(), **options)
    assert_same(found[0], plain(model, model(**batch).loss), 1e-5)


@pytest.mark.parametrize("axes", [{"expert": 2}, slow({"data": 2}), slow({"data": 2, "expert": 2})], ids=str)
def test_ranks_may_lack_rows_and_experts_tokens(axes):
    model, batch = case("mixtral")
    batch = {name: x[:1, :2] for name, x in batch.items()}
    found = simulate(sharded, model, batch, axes, ranks=2 ** len(axes))
    assert_same(found[0], plain(model, model(**batch).loss), 1e-5)


def test_a_patched_forward_runs_and_balances_over_all_ranks():
    model, batch = copy.deepcopy(case("mixtral"))
    original = model.forward
    model.forward = lambda **inputs: original(**inputs | {"input_ids": inputs["input_ids"].flip(1)})
    found = simulate(sharded, model, batch, {"data": 2})
    assert_same(found[0], plain(model, model(**batch).loss), 1e-5)


def test_microbatches_need_their_own_balancing_loss():
    model, batch = case("mixtral")
    batch = {"input_ids": batch["input_ids"], "labels": batch["input_ids"]}
    with pytest.raises(ps.CollectiveError, match=r"balancing loss.*local_statistics=True"):
        simulate(sharded, model, batch, {"expert": 2}, microbatches=2)
    found = simulate(sharded, model, batch, {"expert": 2}, microbatches=2, local_statistics=True)
    assert_same(found[0], plain(model, sum(model(**rows(batch, n, 4)).loss for n in range(4)) / 4), 1e-5)


def test_all_stacks_of_a_layer_must_be_selected():
    with pytest.raises(ps.CollectiveError, match=r"gate_up_proj.*select every stacked parameter"):
        simulate(sharded, *case("mixtral"), {"expert": 2}, experts=r".*experts\.down_proj")


@pytest.mark.parametrize(("chosen", "rows"), [(1, 4), slow(2, 4), slow(1, 1)])
def test_llama_4s_experts_which_take_no_indices(chosen, rows):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": chosen, "intermediate_size_mlp": 8}
    model = hf.Llama4ForCausalLM(hf.Llama4TextConfig(**DECODER, head_dim=8, **sizes)).double()
    batch = {name: x[:rows, : 2 * rows] for name, x in case("mixtral")[1].items()}
    found = simulate(sharded, model, batch, {"expert": 2})
    assert_same(found[0], plain(model, model(**batch).loss), 1e-5)


def test_a_model_that_this_process_did_not_construct_keeps_its_balancing_loss():
    model, batch = case("mixtral")
    expected, (apply, params) = model(**batch).loss, ps.functional(model)
    with mock.patch.dict(hf.utils.output_capturing._CAN_RECORD_REGISTRY, clear=True):
        assert_close(apply(params, **batch).loss, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_gradients_on_real_processes(name):
    model, batch = case.__wrapped__(name)  # Once it has run, it has hooks that do not pickle.
    found = ps.launch(sharded, model, batch, {"expert": 2}, ranks=2)
    assert_same(found[0], plain(model, model(**batch).loss), 1e-5)


@pytest.mark.parametrize(
    ("cls", "elementwise"), [(torch.optim.Adafactor, False), slow(torch.optim.Adagrad, True)]
)
def test_a_torch_optimizer_steps_experts_and_resumes_on_another_mesh(tmp_path, cls, elementwise):
    def run(backend, axes, start):
        mesh, (apply, params) = backend.mesh(**axes), ps.functional(model)
        params = ps.shard(params, mesh, zero=3, experts=EXPERTS)
        tree = {"params": params, "state": opt.init(params)}
        params, state = map((ps.restore(tmp_path, tree, mesh)[0] if start else tree).get, tree)
        grad_fn = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh)
        params, state = ps.step(
            opt, params, state, grad_fn(params, rows(batch, mesh.rank, mesh.size))[1], mesh
        )
        ps.save(tmp_path, {"params": params, "state": state}, mesh, step=start + 1)
        return dict(ps.unshard(params, mesh))

    (model, batch), opt = case("mixtral"), ps.optim.from_torch(cls, 0.01, elementwise=elementwise)
    optimizer = cls((reference := copy.deepcopy(model)).parameters(), 0.01)
    for start, axes in enumerate([{"expert": 2}, {"data": 2, "expert": 2}]):
        found = simulate(run, axes, start, ranks=2 ** len(axes))[0]
        optimizer.zero_grad()
        reference(**batch).loss.backward()
        optimizer.step()
    assert_close(found, dict(reference.named_parameters()), rtol=1e-4, atol=1e-5)


def test_generation_on_the_expert_axis():
    model, batch = case("mixtral")
    prompts, options = batch["input_ids"][:2], {"min_new_tokens": 2, "max_new_tokens": 2}

    def generate(backend):
        mesh, (apply, params) = backend.mesh(expert=2), ps.functional(model)
        params = ps.shard(params, mesh, experts=EXPERTS)
        return ps.with_weights(apply.method("generate"), mesh)(params, prompts[None, mesh.rank], **options)

    assert_close(torch.cat(simulate(generate)), model.generate(prompts, **options))


@pytest.mark.exhaustive
def test_a_pipeline_whose_stages_have_an_expert_axis():
    model, batch = case("mixtral")

    def run(backend):
        mesh, (apply, params) = backend.mesh(pipe=2, expert=2), ps.functional(model)
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=1)
        stages = ps.split(apply, at=r"model\.layers\.1", example=batch)
        pipe = ps.pipeline(stages, lambda output, _: output.loss, schedule, mesh)
        params = ps.shard(params, mesh, experts=EXPERTS, placement=pipe.param_placement)
        loss, grads = pipe.value_and_grad(params, rows(batch, mesh["expert"].rank, 2))
        return {"loss": {"loss": loss}, "grads": dict(ps.unshard(grads, mesh))}

    assert_same(simulate(run, ranks=4)[0], plain(model, model(**batch).loss), 1e-5)
