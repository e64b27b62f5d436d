"""Unedited transformers models. They compute norms and losses in float32, which sets the tolerance."""

import pytest
import torch
import torch.nn.functional as F

import purescale as ps
from tests.helpers import simulate
from tests.spmd.law import check, check_module, exhaustive, plain_module, require_equal
from tests.spmd.models import WORDS, batch_for, build, own_loss

CONTEXT, CLOSE = {"context": 2}, 1e-5
TEXT = ["llama", "gpt2", "bert", "t5"]


def each_text_model(quick):
    return pytest.mark.parametrize("name", [quick, *exhaustive(*(name for name in TEXT if name != quick))])


@pytest.mark.parametrize("name", [*TEXT, "qwen3", "vit"])
def test_the_automatic_plan_halves_the_weights_and_gathers_nothing(name):
    model = build(name)
    assert not check_module(model, own_loss, batch_for(name), {"tensor": 2}, tolerance=CLOSE).fallbacks
    params = ps.functional(model)[1]
    held = simulate(lambda backend: sum(map(len, ps.shard(params, backend.mesh(tensor=2)).leaves)), 2)
    assert max(held) <= 0.55 * sum(x.numel() for x in params.values())


@each_text_model("llama")
def test_both_axes_beside_data_with_sizes_that_do_not_divide(name):
    axes, batch = {"data": 2, "context": 2, "tensor": 2}, batch_for(name, rows=3)
    check_module(build(name), own_loss, batch, axes, tolerance=CLOSE, microbatches=2)


@each_text_model("t5")
@pytest.mark.parametrize("side", [slice(None, 5), slice(2, None)], ids=["left", "right"])
def test_padding_that_masks_all_labels_of_a_rank(name, side):
    batch = batch_for(name) | {"attention_mask": torch.ones(2, 7, dtype=torch.long)}
    batch["attention_mask"][0, side], batch["labels"][:, side] = 0, -100
    assert not check_module(build(name), own_loss, batch, CONTEXT, tolerance=CLOSE).fallbacks


@pytest.mark.parametrize(("name", "ranks"), [("llama", 2), *exhaustive(("llama", 5), ("mistral", 3))])
def test_documents_packed_across_a_boundary(name, ranks):
    batch = batch_for(name) | {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1], [0, 1, 0, 1, 2, 3, 4]])}
    model = build(name, use_cache=False)
    assert not own_loss(model, batch).isclose(own_loss(model, batch_for(name)))
    check_module(model, own_loss, batch, {"context": ranks}, tolerance=CLOSE)


@each_text_model("gpt2")
def test_lengths_that_change_or_are_shorter_than_the_axis_with_a_mean_by_hand(name):
    model, batches = build(name), [batch_for(name, length=length) for length in (7, 7, 2, 10)]

    def summed(model, batch):
        logits = model(**batch).logits[:, :-1]
        return F.cross_entropy(logits.reshape(-1, WORDS), batch["labels"][:, 1:].flatten(), reduction="sum")

    def run(backend):
        mesh, (apply, params) = backend.mesh(context=3), ps.functional(model)

        def loss_fn(params, batch):
            return ps.Mean(summed(lambda **x: apply(params, **x), batch), batch["labels"][:, 1:].numel())

        params, grad_fn = ps.shard(params, mesh), ps.value_and_grad(loss_fn, mesh)
        return [
            (loss, dict(ps.unshard(grads, mesh))) for loss, grads in (grad_fn(params, x) for x in batches)
        ]

    for batch, *results in zip(batches, *simulate(run, 3), strict=True):

        def mean(model, x):
            return summed(model, x) / x["labels"][:, 1:].numel()

        require_equal(results, plain_module(model, mean, batch), CLOSE)


@pytest.mark.parametrize("axes", [{"tensor": 3}, CONTEXT])
def test_eager_attention(axes):
    model = build("llama", attn_implementation="eager")
    assert not check_module(model, own_loss, batch_for("llama"), axes, tolerance=CLOSE).fallbacks


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_layers(batch_first):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    model = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).double()

    def run(model, x):
        return model(x).sin().sum()

    found = check_module(model, run, torch.randn(4, 6, 8).double(), {"context": 2, "tensor": 2})
    assert not found.fallbacks


def test_the_reference_model():
    torch.manual_seed(0)
    model = ps.models.language_model(vocabulary=11, width=8, heads=2, layers=2).double()

    def run(model, ids):
        return F.cross_entropy(model(ids).mT, ids)

    found = check_module(model, run, torch.randint(11, (2, 6)), {"tensor": 2})
    assert not found.fallbacks and found.plan["blocks.0.attention.qkv.weight"] == ps.Split(0, 3)


def sent_in_a_step(model, batch, axes):
    """The kinds and sizes of the transfers of activations, in bytes that a rank sends."""

    def run(backend):
        mesh, (apply, params) = backend.mesh(**axes), ps.functional(model)
        grad_fn = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh)
        params = ps.shard(params, mesh)
        grad_fn(params, batch)
        before = len(backend.record)
        grad_fn(params, batch)
        calls = [x for x in backend.record[before:] if x.phase == "start"]
        return [(x.kind, x.bytes) for x in calls if x.label.startswith(("parts", "sum of", "dim"))]

    return sorted(simulate(run, 2)[0])


@pytest.mark.parametrize("name", ["llama", *exhaustive("gpt2", "bert")])
def test_a_block_sends_what_megatrons_does(name):
    batch, layers = batch_for(name, rows=3, length=8), "n_layer" if name == "gpt2" else "num_hidden_layers"
    one, two = (sent_in_a_step(build(name, **{layers: n}), batch, {"tensor": 2}) for n in (1, 2))
    activation = 3 * 8 * 48 * 8
    assert two == sorted(one + [("all_gather", activation // 2), ("reduce_scatter", activation // 2)] * 4)


def test_a_block_trades_positions_for_heads():
    batch = batch_for("llama", length=8)
    one, two = (sent_in_a_step(build("llama", num_hidden_layers=n), batch, CONTEXT) for n in (1, 2))
    assert [kind for kind, _ in two] == sorted([kind for kind, _ in one] + ["all_to_all"] * 8)


@pytest.mark.parametrize("hidden", [24, 20], ids=["aligned", "not aligned"])
def test_each_expert_is_split(hidden):
    model = build("mixtral", intermediate_size=hidden).float()
    found = check_module(model, own_loss, batch_for("mixtral"), {"tensor": 2}, tolerance=1e-4)
    plan = [found.plan[f"model.layers.0.mlp.experts.{name}_proj"] for name in ("gate_up", "down")]
    assert plan == [ps.Split(1, 2), ps.Split(2)]
    assert any(x.weight for x in found.fallbacks) == (hidden == 20)


def test_a_table_that_is_indexed_is_not_gathered():
    params, ids = {"table": torch.randn(5, 3).double()}, torch.tensor([[4, -1, 0], [-5, 2, 2]])
    plan = {"table": ps.Split(0)}
    found = check(lambda p, ids: p["table"][ids].sin().sum(), params, ids, {"tensor": 2}, tensor_plan=plan)
    assert not any(x.weight for x in found.fallbacks)
