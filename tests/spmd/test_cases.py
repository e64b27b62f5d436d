"""Faults that other libraries have had, with values worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purescale as ps
from tests.helpers import simulate
from tests.spmd.law import check, check_module, on_mesh
from tests.spmd.models import build, own_loss

TENSOR, CONTEXT = {"tensor": 2}, {"context": 2}


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)


def outputs(fn, params, batch, axes, **options):
    """What `fn` gives on each rank, as aux."""

    def run(backend):
        mesh = backend.mesh(**axes)
        eval_fn = ps.evaluate(lambda *x: (ps.Sum((y := fn(*x)).sum()), y), mesh, has_aux=True)
        return eval_fn(ps.shard(params, mesh, **options), batch)[1]

    results = simulate(run, math.prod(axes.values()))
    assert {type(x) for x in results} == {torch.Tensor}
    return [x.flatten().tolist() for x in results]


def test_a_bias_after_a_split_sum_counts_once():
    params = {"weight": values([1, 1]), "bias": values(10)}

    def loss_fn(p, x):
        return F.linear(x, p["weight"], p["bias"]).sum()

    for loss, grads, _ in on_mesh(
        loss_fn, params, values([1, 2]), TENSOR, tensor_plan={"weight": ps.Split(1)}
    ):
        assert (loss, grads["bias"]) == (13, 1)


@pytest.mark.parametrize("parts", [1, 2, (1, 3)])
def test_a_fused_matrix_pairs_gates_with_their_ups(parts, tmp_path):
    params, plan = {"w": values([1], [2], [3], [4])}, {"w": ps.Split(0, parts)}

    def gated(p, x):
        return torch.mul(*F.linear(x, p["w"]).chunk(2, -1))

    assert outputs(gated, params, values([1]), TENSOR, tensor_plan=plan) == [[3, 8]] * 2

    def save(backend):
        mesh = backend.mesh(**TENSOR)
        ps.save(tmp_path, {"params": ps.shard(params, mesh, tensor_plan=plan)}, mesh, step=1)

    simulate(save, 2)
    assert ps.restore(tmp_path, {"params": {"w": torch.empty(4, 1).double()}}, None)[0]["params"]["w"].equal(
        params["w"]
    )


@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_scale_between_split_heads_gets_all_their_gradients(microbatches):
    params = {"heads": values([1], [2]), "scale": values(1)}

    def loss_fn(p, x):
        return (F.linear(x, p["heads"]) * p["scale"]).sum(1).mean()

    options = {"tensor_plan": {"heads": ps.Split(0)}, "microbatches": microbatches, "zero": 0}
    for _, grads, _ in on_mesh(loss_fn, params, values([1], [1], [1]), TENSOR, **options):
        assert grads["scale"] == pytest.approx(3)


def test_a_norm_counts_a_whole_gradient_once():
    def run(backend):
        mesh = backend.mesh(**TENSOR)
        grads = ps.shard(
            {"whole": values(12), "split": values(3, 4)}, mesh, tensor_plan={"split": ps.Split(0)}
        )
        return ps.global_norm(grads, mesh)

    assert simulate(run, 2) == [pytest.approx(13)] * 2


@pytest.mark.parametrize(
    ("logits", "prepare", "smoothing", "expected"),
    [(values(4, 2, 1, 1).log(), torch.clone, 0.2, 1.25), (values(0, 0, 0, 0), torch.fliplr, 0, 2)],
)
def test_cross_entropy_over_a_split_vocabulary(logits, prepare, smoothing, expected):
    def loss_fn(p, x):
        return F.cross_entropy(prepare(F.linear(x, p["w"])), torch.tensor([0]), label_smoothing=smoothing)

    for loss, *_ in on_mesh(
        loss_fn, {"w": logits[:, None]}, values([1]), TENSOR, tensor_plan={"w": ps.Split(0)}
    ):
        assert loss == pytest.approx(expected * math.log(2))


def test_a_whole_input_gets_the_gradient_of_every_part():
    def loss_fn(p, x):
        (grad,) = torch.autograd.grad(F.linear(x.requires_grad_(), p["w"]).sum(), x, create_graph=True)
        return grad.sum()

    for loss, *_ in on_mesh(
        loss_fn, {"w": values([2], [3])}, values([1]), TENSOR, tensor_plan={"w": ps.Split(0)}
    ):
        assert loss == 5


def test_a_meta_weight_is_the_same_under_any_plan():
    def run(backend):
        mesh, params = backend.mesh(**TENSOR), {"w": torch.empty(4, 4, device="meta")}

        def init(path, like, generator):
            return torch.randn(like.shape, generator=generator)

        trees = [
            ps.shard(params, mesh, init=init, tensor_plan={"w": x}) for x in (ps.Split(0), ps.Split(1), None)
        ]
        return [ps.unshard(tree, mesh)["w"] for tree in trees]

    first, *others = simulate(run, 2)[1]
    assert all(first.equal(x) for x in others) and not first[:2].equal(first[2:])


@pytest.mark.parametrize("key", [None, 7])
@pytest.mark.parametrize("wrap", [lambda fn: fn, ps.remat])
def test_dropout_has_one_mask_for_a_whole_value_and_others_for_parts(key, wrap):
    def run(backend):
        torch.manual_seed(backend.rank)
        mesh, ones = backend.mesh(data=2, tensor=2), torch.ones(64).double()
        params = ps.shard(
            {"whole": ones, "split": torch.ones(129).double()}, mesh, tensor_plan={"split": ps.Split(0)}
        )

        def loss_fn(p, x):
            masks = [wrap(F.dropout)(y) for y in (p["split"], p["whole"], x[0])]
            return ps.Sum(sum(mask.sum() for mask in masks)), masks

        (_, masks), grads = ps.value_and_grad(loss_fn, mesh, has_aux=True)(params, ones[None], key=key)
        return masks, ps.unshard(grads, mesh)

    (first, grads), (second, _), (third, _), (fourth, _) = simulate(run, 4)
    for a, b, c, d in zip(first, second, third, fourth, strict=True):
        assert a.equal(b) and c.equal(d) and not a.equal(c)
    assert not first[0][:64].equal(first[0][65:])
    assert grads["split"].equal(first[0] + third[0]) and grads["whole"].equal(first[1] + third[1])


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_key_head_and_a_tied_table_of_13_words_with_padding(ranks):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 1, "vocab_size": 13}
    model = build("llama", **sizes, tie_word_embeddings=True, pad_token_id=9, num_hidden_layers=1)
    ids = torch.arange(14).view(2, 7) % 13
    found = check_module(
        model, own_loss, {"input_ids": ids, "labels": ids}, {"tensor": ranks}, tolerance=1e-5
    )
    assert not found.fallbacks


def test_shifted_labels_cross_the_ranks():
    def count(p, ids):
        logits = F.embedding(ids, p["w"])[:, :-1]
        return F.cross_entropy(logits.mT, ids[:, 1:], reduction="none") / math.log(4)

    assert (
        outputs(count, {"w": torch.zeros(4, 4).double()}, torch.arange(4)[None], CONTEXT) == [[1, 1, 1]] * 2
    )


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (None, [1, 2, 3, 4]),
        (torch.block_diag(torch.ones(3, 3), torch.ones(1, 1)).tril(), [1, 2, 3, 7]),
        (torch.ones(4, 4).tril().triu(-1), [1, 2, 4, 6]),
    ],
)
def test_attention_keeps_its_mask(heads, allowed, expected):
    def attend(p, x):
        v = F.linear(x, p["w"]).mT[..., None]
        mask = None if allowed is None else allowed.bool()
        return F.scaled_dot_product_attention(0 * v, v, v, mask, is_causal=mask is None)[:, -1]

    found = outputs(attend, {"w": torch.ones(heads, 1).double()}, values([[1], [3], [5], [7]]), CONTEXT)
    assert found == [pytest.approx(expected)] * 2


def test_a_causal_convolution_sees_the_rank_before():
    def convolve(p, x):
        return F.conv1d(F.pad(F.linear(x, p["one"]).mT, (1, 0)), p["kernel"])

    params = {"one": values([1]), "kernel": values([[1, 1]])}
    assert outputs(convolve, params, values([[1], [2], [3], [4]]), CONTEXT) == [[1, 3, 5, 7]] * 2


def test_a_recurrence_along_the_sequence():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.LSTM(4, 4, batch_first=True)).double()
    found = check_module(
        model, lambda model, x: model(x)[0].square().mean(), torch.randn(2, 5, 3).double(), CONTEXT
    )
    assert "lstm" in [x.operation for x in found.fallbacks]


@pytest.mark.parametrize("given", [False, True])
def test_positions_in_three_planes_and_an_image_beside_the_tokens(given):
    torch.manual_seed(0)
    shapes = {"words": (7, 4), "places": (5, 4), "patch": (4, 3, 2, 2), "head": (7, 4)}
    params = {name: torch.randn(shape).double() for name, shape in shapes.items()}
    batch = {
        "ids": torch.randint(7, (2, 5)),
        "places": torch.randint(5, (3, 2, 5)),
        "image": torch.randn(2, 3, 2, 2).double(),
    }

    def loss_fn(p, batch):
        batch = next(iter(batch)) if isinstance(batch, ps.Microbatches) else batch
        x = F.embedding(batch["ids"], p["words"]) + F.embedding(batch["places"], p["places"]).sum(0)
        x = x + F.conv2d(batch["image"], p["patch"]).flatten(1)[:, None]
        return F.cross_entropy(F.linear(x, p["head"]).mT, batch["ids"])

    check(loss_fn, params, ps.Microbatches([batch]) if given else batch, CONTEXT)
