"""Experts under value_and_grad, against plain PyTorch in one process on the whole batch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.moe.reference import mixture, randn

MESHES = [
    {"expert": 1},
    {"expert": 2},
    {"expert": 4},
    {"data": 2, "expert": 2},
    {"expert": 2, "data": 2},
    {"replica": 2, "expert": 2},
    {"data": 2, "expert": 1},
]


class Model(nn.Module):
    def __init__(self, mesh=None, k=2):
        super().__init__()
        torch.manual_seed(0)
        router = partial(ps.moe.top_k, k=k)
        self.first = nn.Linear(2, 3)
        self.layers = nn.ModuleList(
            ps.moe.Layer(3, ps.moe.FeedForward(4, 3, 5), mesh, router=router) for _ in "ab"
        )
        self.last = nn.Linear(3, 1)
        self.double()

    def forward(self, x):
        x, balance = self.first(x), 0
        for layer in self.layers:
            y, routing = layer(x)
            x, balance = x + y, balance + routing.balance_loss
        return self.last(x).squeeze(-1), balance


def by_loop(params, x, k=2):
    x, balance = F.linear(x, params["first.weight"], params["first.bias"]), 0
    for layer in range(2):
        y, loss, _ = mixture(params, x, k, f"layers.{layer}.")
        x, balance = x + y, balance + loss
    return F.linear(x, params["last.weight"], params["last.bias"]).squeeze(-1), balance


def mean_loss(apply, params, batch):
    y, balance = apply(params, batch["x"])
    return ps.Mean((y.square() * batch["counts"]).sum(), batch["counts"].sum()) + balance


def batches_of(rows, spread=1.0):
    """A batch for each rank. With little spread all tokens choose alike, and leave some experts with none."""
    x = 1 + spread * randn(sum(rows), 2, 2)
    counts = randn(sum(rows), 2, seed=1) > -0.5
    return [{"x": a, "counts": b} for a, b in zip(x.split(rows), counts.split(rows), strict=True)]


def expected_gradients(params, batches, microbatches=1, k=2):
    params = {name: x.detach().requires_grad_() for name, x in params.items()}
    total = 0
    # With several microbatches, each of each rank has its own balancing loss.
    parts = [[torch.cat([b[key] for b in batches]) for key in batches[0]]]
    if microbatches > 1:
        parts = [
            x for b in batches for x in zip(*(x.tensor_split(microbatches) for x in b.values()), strict=True)
        ]
    for x, counts in parts:
        y, balance = by_loop(params, x, k)
        total += (y.square() * counts).sum() + balance * counts.sum()
    loss = total / max(1, sum(batch["counts"].sum() for batch in batches))
    return loss, dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))


def on_mesh(fn, sizes, engine="simulated"):
    return ps.launch(
        lambda b: fn(b.mesh(**sizes)), ranks=math.prod(sizes.values()), engine=engine, device="cpu"
    )


def gradients(mesh, batches, microbatches=1, k=2, remat=None, experts=ps.moe.FeedForward, **options):
    apply, params = ps.functional(Model(mesh, k), remat=remat)
    params = ps.shard(params, mesh, experts=experts, **options)
    grad_fn = ps.value_and_grad(
        partial(mean_loss, apply), mesh, microbatches=microbatches, local_statistics=microbatches > 1
    )
    # The second call follows the order of transfers that the first learnt, here with other rows.
    grad_fn(params, batches[-1 - mesh.rank])
    loss, grads = grad_fn(params, batches[mesh.rank])
    return loss, dict(ps.unshard(grads, mesh)), ps.global_norm(grads, mesh)


def norm_of(grads):
    return torch.cat([grad.flatten() for grad in grads.values()]).norm()


@settings(max_examples=settings().max_examples // 4)
@given(
    sizes=st.sampled_from(MESHES),
    rows=st.lists(st.integers(0, 4), min_size=4, max_size=4),
    spread=st.sampled_from([0.01, 3.0]),
    microbatches=st.integers(1, 3),
    k=st.integers(1, 3),
    zero=st.integers(0, 3),
    offload=st.booleans(),
    remat=st.sampled_from([None, ps.moe.Layer, ps.moe.FeedForward]),
    units=st.sampled_from([None, r"layers\.\d", ps.moe.FeedForward]),
    frozen=st.sampled_from([None, None, "first", ps.moe.FeedForward, ["first", r".*\.gate"]]),
)
@example({"expert": 2}, [4, 3], 0.01, 1, 1, 3, False, None, None, None)
@example({"expert": 2}, [3, 0], 3.0, 2, 2, 3, True, ps.moe.Layer, ps.moe.FeedForward, "first")
@example(
    {"replica": 2, "data": 2, "expert": 2}, [1, 0, 2, 3, 0, 0, 1, 2], 3.0, 1, 2, 2, False, None, None, None
)
def test_the_law(sizes, rows, spread, microbatches, k, zero, offload, remat, units, frozen):
    batches = batches_of(rows[: math.prod(sizes.values())], spread)
    _, params = ps.functional(Model(), frozen=frozen)
    loss, grads = expected_gradients(params, batches, microbatches, k)
    grads |= {name: torch.zeros_like(grads[name]) for name in params.structure.frozen}

    options = {"zero": zero, "offload": offload, "units": units, "frozen": frozen}
    for found in on_mesh(lambda mesh: gradients(mesh, batches, microbatches, k, remat, **options), sizes):
        assert_close(found, (loss, grads, norm_of(grads)), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("sizes", "zero"), [({"expert": 2}, 0), ({"expert": 2}, 3), ({"data": 2, "expert": 1}, 2)], ids=str
)
def test_experts_that_were_not_selected_give_the_same_gradients(sizes, zero):
    batches = batches_of([3, 0])
    loss, grads = expected_gradients(ps.functional(Model())[1], batches)
    for found in on_mesh(partial(gradients, batches=batches, experts=None, zero=zero), sizes):
        assert_close(found, (loss, grads, norm_of(grads)), rtol=1e-9, atol=1e-11)


def optimizer():
    return ps.optim.chain(ps.optim.clip_by_global_norm(0.5), ps.optim.sgd(0.1, momentum=0.9))


def train(mesh, params, state, apply, steps):
    grad_fn = ps.value_and_grad(partial(mean_loss, apply), mesh)
    for step in steps:
        batch = {key: x.tensor_split(mesh.size)[mesh.rank] for key, x in batches_of([3 + step])[0].items()}
        params, state = ps.step(optimizer(), params, state, grad_fn(params, batch)[1], mesh, donate=True)
    return params, state


def start(mesh, **options):
    apply, params = ps.functional(Model(mesh))
    params = ps.shard(params, mesh, experts=r".*\.experts", **options)
    return params, optimizer().init(params), apply


def expected_weights(steps):
    params = dict(Model().named_parameters())
    sgd = torch.optim.SGD(params.values(), 0.1, momentum=0.9)
    for step in range(steps):
        for name, grad in expected_gradients(params, batches_of([3 + step]))[1].items():
            params[name].grad = grad
        assert nn.utils.clip_grad_norm_(params.values(), 0.5) > 0.5
        sgd.step()
    return params


def test_clipped_training_at_each_level_on_real_ranks():
    def rank(mesh):
        return [dict(ps.unshard(train(mesh, *start(mesh, zero=z), range(2))[0], mesh)) for z in range(4)]

    assert_close(on_mesh(rank, {"expert": 2}, engine="auto"), [[expected_weights(2)] * 4] * 2)


def test_a_run_moves_through_checkpoints_between_meshes(tmp_path):
    legs = [
        ({"data": 2, "expert": 2}, 3),
        ({"expert": 1}, 0),
        ({"expert": 4}, 1),
        ({"replica": 2, "expert": 2}, 2),
    ]

    def leg(step, zero, mesh):
        *tree, apply = start(mesh, zero=zero)
        if step:
            tree, _ = ps.restore(tmp_path, tree, mesh)
        tree = list(train(mesh, *tree, apply, [step]))
        ps.save(tmp_path, tree, mesh, step=step + 1)
        return dict(ps.unshard(tree[0], mesh))

    for step, (sizes, zero) in enumerate(legs):
        assert_close(on_mesh(partial(leg, step, zero), sizes)[-1], expected_weights(step + 1))


@pytest.mark.parametrize("zero", range(4))
def test_a_replicated_gradient_counts_once_in_the_norm(zero):
    def rank(mesh):
        params = ps.shard(
            {"dense": torch.zeros(1), "stack": torch.zeros(2)}, mesh, zero=zero, experts="stack"
        )

        # Each rank's loss is half of the mean.
        def loss_fn(params, _):
            return ps.Mean((12 * params["dense"] + 2 * (3 + mesh.rank) * params["stack"]).sum(), 1)

        return ps.global_norm(ps.value_and_grad(loss_fn, mesh)(params, torch.zeros(1))[1], mesh).item()

    assert on_mesh(rank, {"expert": 2}) == pytest.approx([13, 13])


@pytest.mark.parametrize(("zero", "dtype"), [(1, torch.float16), (3, torch.bfloat16)])
def test_half_precision_follows_the_exact_gradients(zero, dtype):
    # With every expert chosen, rounding cannot change the routing.
    batches = batches_of([5, 0, 3, 4])
    loss, grads = expected_gradients(ps.functional(Model())[1], batches, k=4)
    run = partial(gradients, batches=batches, k=4, zero=zero, compute_dtype=dtype)
    for found_loss, found, _ in on_mesh(run, {"data": 2, "expert": 2}):
        assert_close(found_loss, loss, rtol=0.02, atol=0)
        for name, grad in grads.items():
            assert found[name].dtype == torch.float64
            assert 0 < (found[name] - grad).norm() < 0.1 * grad.norm(), name


def test_evaluation_with_uneven_ranks():
    batches = batches_of([4, 0], spread=0.01)

    def rank(mesh):
        params, _, apply = start(mesh)
        return ps.evaluate(partial(mean_loss, apply.with_training(False)), mesh)(params, batches[mesh.rank])

    expected, _ = expected_gradients(ps.functional(Model())[1], batches)
    assert_close(on_mesh(rank, {"expert": 2}), [expected] * 2)


@pytest.mark.parametrize("zero", [0, 3])
def test_ranks_that_choose_different_heads_raise(zero):
    def rank(mesh):
        module = Model(mesh)
        module.other = nn.Linear(3, 1).double()
        if mesh.rank:
            module.register_forward_pre_hook(lambda clone, _: setattr(clone, "last", clone.other))
        apply, params = ps.functional(module)
        params = ps.shard(params, mesh, zero=zero, units="last|other", experts=ps.moe.FeedForward)
        ps.value_and_grad(partial(mean_loss, apply), mesh)(params, batches_of([2])[0])

    with pytest.raises(ps.CollectiveError, match="next transfer"):
        on_mesh(rank, {"expert": 2})


def test_a_nan_on_one_rank_shows_in_every_ranks_loss():
    batches = batches_of([2, 2])
    batches[1]["x"][0, 0, 0] = math.nan
    assert all(loss.isnan() for loss, *_ in on_mesh(partial(gradients, batches=batches), {"expert": 2}))


@pytest.mark.parametrize(
    ("experts", "knows_mesh", "message"),
    [
        (ps.moe.Layer, True, "must select the experts alone"),
        (r".*\.up", True, "holds 2 along dim 0, but the parameter 'down.bias'"),
        (ps.moe.FeedForward, False, "Pass the mesh that was given to ps.shard"),
    ],
)
def test_a_layout_that_does_not_fit_the_layer_is_refused(experts, knows_mesh, message):
    def rank(mesh):
        apply, params = ps.functional(Model(mesh if knows_mesh else None))
        params = ps.shard(params, mesh, zero=0, experts=experts)
        with pytest.raises(ValueError, match=message):
            ps.value_and_grad(partial(mean_loss, apply), mesh)(params, batches_of([2])[0])

    on_mesh(rank, {"expert": 2})


def test_apply_takes_a_share_of_the_experts_only_from_an_expert_axis():
    apply, params = ps.functional(Model())
    name = "layers.0.experts.up.bias"
    with pytest.raises(ValueError, match=r"has shape \(2, 5\); the module's is \(4, 5\)"):
        apply(params | {name: params[name][:2]}, randn(1, 2))
