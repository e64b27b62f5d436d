import numpy as np
import pytest
import torch
import torch.nn.functional as F

import purescale as ps
from tests.helpers import simulate

WEIGHT = torch.ones(6, 4)
PARAMS = ps.Params({"embed.weight": WEIGHT, "head.weight": WEIGHT, "head.bias": torch.ones(6)})


def errors_of(fn, **axes):
    def run(backend):
        with pytest.raises((ValueError, TypeError, IndexError)) as caught:
            fn(backend.mesh(**axes))
        return str(caught.value)

    return simulate(run, torch.Size(axes.values()).numel())


def loss_fn(params, ids):
    return F.cross_entropy(F.linear(F.embedding(ids, params["embed.weight"]), params["head.weight"]).mT, ids)


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({".*weight": ps.Split(2)}, "'embed.weight' has the shape (6, 4), so it cannot be split along dim 2"),
        ({".*weight": ps.Split(0, 4)}, "'embed.weight' has size 6, which parts=4 does not fit"),
        ({".*weight": ps.Split(0, 0)}, "which parts=0 does not fit"),
        ({".*weight": ps.Split(1, (3, 3))}, "which parts=(3, 3) does not fit"),
        ({"embed": ps.Split(0), "head": ps.Split(1)}, "'embed.weight' and 'head.weight' are one tied weight"),
        ({"tail": ps.Split(0)}, "tensor_plan: the selector 'tail' matches nothing"),
        ({"head": 0}, "neither a ps.Split nor None"),
    ],
)
def test_a_bad_plan(plan, words):
    assert all(
        words in error for error in errors_of(lambda mesh: ps.shard(PARAMS, mesh, tensor_plan=plan), tensor=2)
    )


def test_plans_that_differ_between_ranks():
    errors = errors_of(
        lambda mesh: ps.shard(PARAMS, mesh, tensor_plan={"embed": ps.Split(mesh.rank)}), tensor=2
    )
    assert all("ranks disagree about the split of 'embed.weight'" in error for error in errors)


def test_a_plan_needs_its_axis_and_experts_cannot_have_one():
    assert (
        "needs a mesh with a tensor axis"
        in errors_of(lambda mesh: ps.shard(PARAMS, mesh, tensor_plan={}), data=1)[0]
    )
    for error in errors_of(lambda mesh: ps.shard(PARAMS, mesh), expert=2, context=2):
        assert "the expert axis does not combine with the context axis" in error


@pytest.mark.parametrize("axis", ["tensor", "context"])
@pytest.mark.parametrize("change", [lambda ids: ids + 1, lambda ids: ids[:, 1:], lambda ids: ids[:0]])
@pytest.mark.parametrize("make", [ps.value_and_grad, ps.with_weights])
def test_ranks_with_different_rows_raise_everywhere_even_in_a_steady_loop(axis, change, make):
    def run(mesh):
        params, fn, ids = ps.shard(PARAMS, mesh), make(loss_fn, mesh), torch.zeros(2, 4, dtype=torch.long)
        for step in range(4):
            fn(params, change(ids) if (step, mesh.rank) == (3, 3) else ids)

    assert all(
        "rank 2 and rank 3 were given different rows" in x for x in errors_of(run, data=2, **{axis: 2})
    )


def test_a_batch_without_the_sequence_dim():
    def run(mesh):
        ps.value_and_grad(loss_fn, mesh, sequence_dim=2)(
            ps.shard(PARAMS, mesh), torch.zeros(2, 4, dtype=torch.long)
        )

    assert all("cuts dim 2, which no tensor of the batch has" in error for error in errors_of(run, context=2))


@pytest.mark.parametrize(
    ("word", "target", "words"),
    [(6, 0, "index out of range"), (-1, 0, "index out of range"), (0, 6, "Target 6 is out of bounds")],
)
def test_a_word_beyond_a_split_vocabulary(word, target, words):
    def loss_fn(params, ids):
        logits = F.linear(F.embedding(ids[:, 0], params["embed.weight"]), params["head.weight"])
        return F.cross_entropy(logits, ids[:, 1])

    def run(mesh):
        params = ps.shard(PARAMS, mesh, tensor_plan={"embed": ps.Split(0)})
        ps.value_and_grad(loss_fn, mesh)(params, torch.tensor([[word, target]]))

    assert all(words in error for error in errors_of(run, tensor=2))


def test_a_write_through_a_view_of_a_weight():
    def run(mesh):
        ps.evaluate(lambda p, _: p["embed.weight"].T[0].zero_().sum(), mesh)(ps.shard(PARAMS, mesh), None)

    assert all("wrote to the weight 'embed.weight'" in error for error in errors_of(run, tensor=2))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64])
def test_large_batches_are_compared_in_every_value(dtype):
    x = (torch.arange(400_001) % 251).to(dtype)[1:]  # It does not start at a whole word.
    others = [x.clone() for _ in range(4)]
    others[0][1] += 1
    others[1][-1] += 1
    others[2][[1, 2]] = x[[2, 1]]
    others[3] *= -1

    def run(backend):
        mesh = backend.mesh(tensor=2)
        params, fn = ps.shard(PARAMS, mesh), ps.with_weights(lambda params, x: None, mesh)
        fn(params, x.clone() if mesh.rank else x)
        for other in others:
            with pytest.raises(ValueError, match="rank 0 and rank 1 were given different rows"):
                fn(params, other if mesh.rank else x)

    ps.launch(run, ranks=2, engine="simulated")


@pytest.mark.parametrize("axis", ["tensor", "pipe"])
@pytest.mark.parametrize(
    "hold", [list, np.array, lambda xs: [{"text": x} for x in xs], lambda xs: [[x.encode()] for x in xs]]
)
def test_rows_that_no_tensor_holds_are_compared_too(axis, hold):
    def run(backend):
        mesh, weights = backend.mesh(**{axis: 2}), {"w": torch.ones(1)}
        if axis == "tensor":
            fn, params = ps.evaluate(lambda p, _: ps.Sum(p["w"].sum()), mesh), ps.shard(weights, mesh)
        else:
            schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=1)
            stages = [ps.Stage(lambda p, _: p["w"].sum(), ["w"]), ps.Stage(lambda _, y: y, [])]
            pipe = ps.pipeline(stages, lambda y, _: ps.Sum(y), schedule, mesh)
            fn, params = pipe.evaluate, ps.shard(weights, mesh, placement=pipe.param_placement)
        assert fn(params, hold(["a", "b"])) == 1
        with pytest.raises(ValueError, match=r"rank 0 and rank 1 .*were given different"):
            fn(params, hold(["a", "bc"[mesh.rank]]))

    ps.launch(run, ranks=2, engine="simulated")


def test_equal_lists_need_not_be_one_object():
    def run(backend):
        mesh = backend.mesh(tensor=2)
        fn, params = (
            ps.evaluate(lambda p, _: ps.Sum(p["w"].sum()), mesh),
            ps.shard({"w": torch.ones(1)}, mesh),
        )
        assert fn(params, [[1, "a"]] * 2 if mesh.rank else [[1, "a"], [1, "a"]]) == 1

    ps.launch(run, ranks=2, engine="simulated")
