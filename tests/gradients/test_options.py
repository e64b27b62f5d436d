"""Auxiliary results, buffers, keys, precision, generation, and bad input."""

import collections
from collections import UserDict

import numpy as np
import optree
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import purescale as ps
from tests.gradients.helpers import each_level, t
from tests.helpers import simulate


def linear(params, x):
    return (params["w"] * x).mean()


@pytest.mark.each_once
@each_level
@pytest.mark.parametrize("microbatches", [1, 2])
def test_means_in_aux_are_global_even_on_a_rank_with_no_rows(level, microbatches):
    def loss_fn(params, x):
        by_sign = ps.Mean(torch.stack([x[x < 0].sum(), x[x > 0].sum()]), torch.stack([x < 0, x > 0]).sum(1))
        return linear(params, x), {
            "sign": by_sign,
            "hits": ps.Mean((x > 1).sum(), len(x)),
            "x": x,
            "w": params["w"],
        }

    def run(backend):
        grad_fn = ps.value_and_grad(loss_fn, backend, has_aux=True, microbatches=microbatches)
        return grad_fn(ps.shard({"w": t(2)}, backend, **level), [t(), t(-1, 2, 4), t(-3)][backend.rank])[0]

    results = simulate(run, 3)
    for loss, aux in results:
        assert_close((loss, aux["sign"], aux["hits"]), (t(1)[0], t(-2, 3), torch.tensor(0.5)))
    assert results[0][1]["x"] is None
    assert_close((results[1][1]["x"], results[1][1]["w"]), (t(-1, 2, 4), t(2).repeat(microbatches)))


def test_a_term_added_to_a_mean_counts_once():
    def loss_fn(params, batch):
        x, mask = batch
        return 2 * ps.Mean((params["w"] * x * mask).sum(), mask.sum()) + params["w"].square().sum() - 1

    def run(backend):
        batch = [(t(1, 7), t(1, 0)), (t(5, 5, 5), t(1, 1, 1))][backend.rank]
        return ps.value_and_grad(loss_fn, backend, microbatches=2)({"w": t(3)}, batch)

    assert_close(simulate(run, 2)[1], (t(24 + 9 - 1)[0], {"w": t(8 + 6)}))


def test_nothing_counted_gives_zero():
    loss_fn = lambda p, x: ps.Mean((p["w"] * x * 0).sum(), 0)  # noqa: E731
    assert_close(ps.value_and_grad(loss_fn)({"w": t(3)}, t(1)), (t(0)[0], {"w": t(0)}))


def test_a_token_mean_that_is_nan_on_a_masked_microbatch_counts_for_nothing():
    def mean_loss(params, batch):
        return torch.nn.functional.cross_entropy(batch[0] * params["w"], batch[1])

    def loss_fn(params, batch):
        tokens = (batch[1] != -100).sum()
        total = mean_loss(params, batch) * tokens
        return ps.Mean(total, tokens), [ps.Mean(total, tokens), ps.Mean(total, int(tokens))]

    params, batch = {"w": t(1, 2)}, (torch.randn(4, 2).double(), torch.tensor([-100, -100, 0, 1]))
    grads, loss = torch.func.grad_and_value(mean_loss)(params, batch)
    result = ps.value_and_grad(loss_fn, microbatches=2, has_aux=True)(params, batch)
    assert_close(result, ((loss, [loss, loss]), grads))


def test_a_total_counts_even_where_its_count_is_zero():
    loss_fn = lambda p, x: ps.Mean((p["w"] * x).sum(), (x > 2).sum())  # noqa: E731
    assert_close(ps.value_and_grad(loss_fn, microbatches=2)({"w": t(1)}, t(1, 3)), (t(4)[0], {"w": t(4)}))


def test_a_term_keeps_its_value_beside_a_narrow_total():
    half = torch.tensor(3, dtype=torch.float16)
    assert (ps.Mean(half, torch.tensor(100_000)) + half).total == 300_003
    assert (ps.Mean(torch.tensor(1), 3) + 0.5).total == 2.5


def test_a_loss_that_communicates_runs_on_empty_microbatches():
    def run(backend):
        def loss_fn(params, x):
            centre = backend.all_reduce((params["w"] * x).sum()) / 2
            return (x * centre).mean()

        grad_fn = ps.value_and_grad(loss_fn, backend, run_empty=True)
        return grad_fn({"w": t(1)}, t(2, 4) if backend.rank else t())

    assert_close(simulate(run, 2), [(t(9)[0], {"w": t(9)})] * 2)


def test_local_buffers_pass_through_the_microbatches_and_the_first_rank_wins():
    def loss_fn(params, buffers, x):
        return linear(params, x), {"seen": 10 * buffers["seen"] + x, "n": buffers["n"] + 1}

    def run(backend):
        start = {"seen": t(0), "n": torch.tensor(2**24)}
        grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=3, local_statistics=True)
        return grad_fn({"w": t(1)}, t(1, 2, 3) + backend.rank, buffers=start)[2]

    assert_close(simulate(run, 2), [{"seen": t(123), "n": torch.tensor(2**24 + 3)}] * 2, rtol=0, atol=0)


def test_a_key_fixes_distinct_streams_and_leaves_the_ambient_one_alone():
    def run(backend):
        loss_fn = lambda p, x: (linear(p, x), torch.rand(()))  # noqa: E731
        eval_fn = ps.evaluate(loss_fn, backend, microbatches=2, has_aux=True)
        state = torch.get_rng_state()
        draws = [eval_fn({"w": t(1)}, t(1, 2), key=key)[1].tolist() for key in (0, 1, 0)]
        assert torch.equal(state, torch.get_rng_state())
        assert draws[0] == draws[2]
        return [*draws[0], *draws[1]]

    first, second = simulate(run, 2)
    assert len({*first, *second}) == 8


@each_level
def test_half_precision_gradients_add_up_in_the_shards_type(level):
    def loss_fn(params, x):
        assert params["w"].dtype == torch.bfloat16
        late = params["late"].sum() if x == 1 else 0
        return ps.Mean((params["w"] * x).sum() + late, 0.5)

    def run(backend):
        params = ps.shard(
            {"w": torch.ones(1), "late": torch.ones(1)}, backend, compute_dtype=torch.bfloat16, **level
        )
        _, grads = ps.value_and_grad(loss_fn, backend, microbatches=2)(params, t(256, 1).bfloat16())
        return ps.unshard(grads, backend)

    assert_close(simulate(run, 2)[0], {"w": torch.tensor([257.0]), "late": torch.ones(1)}, rtol=0, atol=0)


@each_level
def test_a_half_precision_reduction_does_not_overflow(level):
    def run(backend):
        params = ps.shard({"w": torch.ones(4)}, backend, reduce_dtype=torch.float16, **level)
        _, grads = ps.value_and_grad(lambda p, x: (p["w"].sum() * x).mean(), backend)(
            params, torch.tensor([4e4])
        )
        assert sum(event.bytes for event in backend.record if event.label == "reduce w") <= 8
        return ps.unshard(grads, backend)["w"]

    assert_close(simulate(run, 2)[0], torch.full([4], 4e4))


@each_level
def test_a_loss_scale_saves_small_gradients_and_shows_overflow(level):
    def run(backend):
        params = ps.shard({"w": torch.ones(1)}, backend, compute_dtype=torch.float16, **level)
        grad_fn = ps.value_and_grad(lambda p, x: (p["w"].float() * x).mean(), backend)
        grads = [grad_fn(params, torch.tensor([2.0**-30]), loss_scale=s)[1] for s in (None, 2.0**16, 2.0**60)]
        return [whole["w"].item() for whole in ps.unshard(grads, backend)]

    assert simulate(run, 2)[0] == [0, 2.0**-30, float("inf")]


@each_level
def test_ranks_generate_for_different_lengths(level):
    def generate(params, x, *, steps):
        for _ in range(steps):
            for block in params["h"]:
                x = (x @ block["w"]).tanh()
        return {"x": x, "first": params["h"][0]["w"]}

    def run(backend):
        sample = ps.with_weights(generate, backend)
        with torch.inference_mode():
            return sample(ps.shard(tree, backend, **level), x, steps=2 * backend.rank)

    tree, x = {"h": [{"w": torch.randn(3, 3)} for _ in range(4)]}, torch.randn(3)
    assert_close(simulate(run, 3), [generate(tree, x, steps=steps) for steps in (0, 2, 4)])


def test_batches_may_hold_arrays_mappings_and_constants():
    loss_fn = lambda p, b: linear(p, b["tokens"]["x"]) * b["weight"] * len(b["name"])  # noqa: E731
    batch = {"tokens": UserDict(x=np.array([1.0, 2, 6])), "weight": torch.tensor(2), "name": "ab"}
    assert_close(ps.value_and_grad(loss_fn, microbatches=2)({"w": t(1)}, batch)[1]["w"], t(12))


def test_nothing_gets_a_grad_attribute():
    params, teacher, x = ({"w": t(1).requires_grad_()}, t(2).requires_grad_(), t(3))
    _, grads = ps.value_and_grad(lambda p, x: linear(p, x * teacher))(params, x)
    assert (grads["w"], params["w"].grad, teacher.grad) == (6, None, None)


def test_running_out_of_batches_is_an_error_not_a_hang():
    def run(backend):
        params, grad_fn = ps.shard({"w": t(1, 2)}, backend), ps.value_and_grad(linear, backend)
        for _ in range(5 - backend.rank):
            grad_fn(params, t(1))
        ps.unshard(params, backend)

    with pytest.raises(ps.CollectiveError, match="unshard"):
        simulate(run, 2)


def reentrant(params, x):
    return checkpoint(lambda x: linear(params, x), x.requires_grad_(), use_reentrant=True)


def renormalise(params, x):
    return torch.nn.functional.embedding(torch.tensor([0]), params["w"][None], max_norm=0.1).sum()


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("loss_fn", "batch", "options", "message"),
    [
        (lambda p, x: p["w"] * x, t(1, 2), {}, r"floating scalar.*\(2,\)"),
        (lambda p, x: (linear(p, x), 1), t(1), {}, "has_aux=True"),
        (linear, t(1), {"has_aux": True}, r"pair \(loss, aux\)"),
        (lambda p, x: sum(ps.Mean(x.sum(), n) for n in range(32)), t(1), {}, "at most 31 Means"),
        (linear, {"x": t(1, 2), "y": t(1)}, {"microbatches": 2}, "'x' has 2 rows and its 'y' has 1"),
        (linear, None, {"microbatches": 2}, "no tensor"),
        (linear, t(1), {"microbatches": 0}, "whole number"),
        (lambda p, x: ps.Mean(x.sum(), p["w"].sum()), t(1), {}, r"count\.detach"),
        (reentrant, t(1), {}, "reentrant"),
        (renormalise, t(1), {}, "wrote to the weight 'w'"),
    ],
)
def test_bad_input(loss_fn, batch, options, message, offload):
    with pytest.raises((ValueError, TypeError), match=message):
        ps.value_and_grad(loss_fn, **options)(ps.shard({"w": t(1)}, None, offload=offload), batch)


def test_a_streamed_weight_cannot_be_read_after_the_call():
    kept = []
    ps.evaluate(lambda p, x: kept.append(p["w"]) or linear(p, x))(
        ps.shard({"w": t(1)}, None, offload=True), t(1)
    )
    with pytest.raises(ValueError, match="after the call"):
        kept[0] + 1


def test_plain_parameters_must_be_equal_on_all_ranks_and_tied_in_params():
    with pytest.raises(ps.CollectiveError, match="'w' differs between rank 0 and rank 1"):
        simulate(lambda backend: ps.value_and_grad(linear, backend)({"w": t(backend.rank)}, t(1)), 2)
    with pytest.raises(ValueError, match=r"ps\.Params"):
        ps.value_and_grad(linear)(dict.fromkeys("vw", t(1)), t(1))


def test_torch_func_transforms_are_refused():
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(lambda p: ps.value_and_grad(linear)(p, t(1))[0])({"w": t(1)})


def test_gradients_map_with_their_parameters():
    params = ps.shard({"w": t(1, 2)}, None)
    stepped = optree.tree_map(torch.sub, params, ps.value_and_grad(linear)(params, t(2))[1])
    assert ps.unshard(stepped, None)["w"].tolist() == [0, 1]


def test_a_rank_with_no_rows_learns_the_containers_of_aux_from_data(monkeypatch):
    monkeypatch.delattr(ps.Backend, "all_gather_object")
    Scores = collections.namedtuple("Scores", "hits rows")

    def loss_fn(params, x):
        return linear(params, x), {
            1: Scores(ps.Mean((x > 1).sum(), len(x)), x),
            "all": [(ps.Mean(x.sum(), 2),)],
        }

    def run(backend):
        return ps.evaluate(loss_fn, backend, has_aux=True)({"w": t(1)}, [t(), t(1, 5)][backend.rank])[1]

    aux = simulate(run, 2)[0]
    assert aux == {1: (0.5, None), "all": [(3,)]}
    assert (aux[1].hits.dtype, aux["all"][0][0].dtype) == (torch.float32, torch.float64)
