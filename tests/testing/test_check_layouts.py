import math
import random
from contextlib import nullcontext

import optree
import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import cross_entropy

import purescale as ps
from purescale.testing import Layout, check_layouts, layouts, meshes, parameter_trees

CUT = [Layout({"data": 2}, microbatches=2)]
X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def model_and_batch(dtype=torch.float64, dropout=0.0):
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(5, 4), torch.nn.Dropout(dropout), torch.nn.Linear(4, 5)]
    tokens = torch.randint(5, (9, 6))
    targets = tokens.roll(1).where(torch.rand(9, 6) < 0.6, -100)
    return *ps.functional(torch.nn.Sequential(*layers).to(dtype)), (tokens, targets)


def token_loss(apply, reduction="sum"):
    def loss_fn(params, batch):
        loss = cross_entropy(apply(params, batch[0]).flatten(0, 1), batch[1].flatten(), reduction=reduction)
        return ps.Mean(loss, (batch[1] != -100).sum() if reduction == "sum" else 1)

    return loss_fn


def normalised_sgd(lr=0.1):
    def update(grads, state, params, *, backend=None):
        return optree.tree_map(lambda g: -lr * g / (g.norm() + 1e-12), grads), state

    return ps.optim.Optimizer(lambda params: (), update)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_right_loss_and_optimizer_pass(dtype):
    apply, params, batch = model_and_batch(dtype)
    check_layouts(
        token_loss(apply), params, batch, opt=ps.optim.per_tensor(normalised_sgd()), frozen="2.bias"
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_mean_of_means_is_found(dtype):
    apply, params, batch = model_and_batch(dtype)
    with pytest.raises(AssertionError, match=r"gradient of '0\.weight' differs.*ps\.Mean.*\+ penalty"):
        check_layouts(token_loss(apply, "mean"), params, batch)


def test_whole_tensor_maths_on_slices_is_found():
    apply, params, batch = model_and_batch()
    with pytest.raises(AssertionError, match=r"not elementwise.*'0.weight'.*per_tensor.*global_norm"):
        check_layouts(token_loss(apply), params, batch, opt=normalised_sgd())


@pytest.mark.parametrize(("dtype", "lr"), [(torch.float64, 0.1), (torch.float32, 1e-4)])
def test_an_optimizer_that_counts_leaves_is_found_at_any_rate(dtype, lr):
    def update(grads, state, params, *, backend=None):
        return optree.tree_map(lambda g: -lr * g / len(optree.tree_leaves(grads)), grads), state

    apply, params, batch = model_and_batch(dtype)
    with pytest.raises(AssertionError, match=r"updated weight '.*' differs.*global_norm.*per_tensor"):
        check_layouts(token_loss(apply), params, batch, opt=ps.optim.Optimizer(lambda params: (), update))


def test_an_unused_parameter_passes_but_a_loss_that_uses_none_does_not():
    apply, params, batch = model_and_batch()
    loss_fn = token_loss(apply)
    with_spare = {"model": params, "spare": torch.ones(3).double()}
    check_layouts(lambda p, batch: loss_fn(p["model"], batch), with_spare, batch, opt=ps.optim.adamw(0.1))
    with pytest.raises(ValueError, match=r"depends on no parameter.*apply\(params, x\)"):
        check_layouts(lambda _, batch: loss_fn(params, batch), params, batch)


def test_dropout_neither_fails_a_check_nor_hides_a_fault():
    apply, params, batch = model_and_batch(dropout=0.5)
    check_layouts(token_loss(apply), params, batch, layouts=CUT)
    with pytest.raises(AssertionError, match="gradient of"):
        check_layouts(token_loss(apply, "mean"), params, batch, layouts=CUT)
    with pytest.raises(ValueError, match=r"run to run.*NumPy or random"):
        check_layouts(lambda p, batch: random.random() * token_loss(apply)(p, batch), params, batch)


def test_buffers_are_checked():
    apply, params = ps.functional(
        torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).double()
    )

    def loss_fn(params, buffers, x):
        y, buffers = apply.with_buffers(params, buffers, x)
        return y.sin().mean(), buffers

    def counting(w, buffers, x, backend):
        return (x @ w).mean(), {"seen": buffers["seen"] + backend.all_reduce(x.mean(0))}

    check_layouts(loss_fn, params, X, buffers=apply.buffers, opt=ps.optim.sgd(0.1), layouts=CUT)
    with pytest.raises(AssertionError, match="The buffer 'seen' differs"):
        check_layouts(counting, X[0], X, buffers={"seen": X[1]})


@pytest.mark.parametrize(
    ("aux", "message"),
    [
        (lambda y: {"rows": y, "mean": ps.Mean(y.sum(), len(y)), "own": y.max()}, None),
        (lambda y: {"rows": y - y.mean()}, "The output 'rows' differs"),
        (lambda y: {"mean": ps.Mean(y.mean(), 1)}, "The aux 'mean' differs"),
    ],
)
def test_aux_is_checked(aux, message):
    with pytest.raises(AssertionError, match=message) if message else nullcontext():
        check_layouts(lambda w, x: ((x @ w).mean(), aux(x @ w)), X[0], X, has_aux=True, layouts=CUT)


def test_a_loss_may_gather_rows_with_the_backend():
    def contrastive(w, x, backend):
        y = x * w
        return (y @ backend.all_gather(y).T).logsumexp(1).mean()

    def without_their_gradient(w, x, backend):
        y = x * w
        parts = list(backend.all_gather(y.detach()).chunk(backend.size))
        parts[backend.rank] = y
        return (y @ torch.cat(parts).T).logsumexp(1).mean()

    check_layouts(contrastive, X[0], X)
    with pytest.raises(AssertionError, match="The gradient of"):
        check_layouts(without_their_gradient, X[0], X)


@pytest.mark.parametrize("opt", [ps.optim.adamw(1e-4), ps.optim.lamb(0.1), ps.optim.nadam(1e-7)])
def test_rounding_is_no_fault_at_any_rate(opt):
    apply, params, batch = model_and_batch(torch.float32)
    opt = ps.optim.chain(ps.optim.clip_by_global_norm(0.1), opt)
    check_layouts(token_loss(apply), params, batch, opt=opt, layouts=[Layout({"data": 3})])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layouts": []}, "one or more Layouts"),
        ({"layouts": Layout({"data": 2})}, "a list of"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"loss_fn": lambda params, batch: (params["2.bias"].sum(), "aux")}, "nothing else"),
    ],
)
def test_a_check_of_nothing_is_refused(options, message):
    apply, params, batch = model_and_batch()
    with pytest.raises((ValueError, TypeError), match=message):
        check_layouts(**{"loss_fn": token_loss(apply), "params": params, "batch": batch} | options)


@given(parameter_trees(max_leaves=2), meshes(max_ranks=5, axes=("pipe", "expert", "data")))
def test_draws_keep_to_their_sizes(params, mesh):
    assert 1 <= len(optree.tree_leaves(params)) <= 2
    assert sorted(mesh) == ["data", "expert", "pipe"] and math.prod(mesh.values()) <= 5


@settings(max_examples=settings().max_examples // 2)
@given(parameter_trees(), layouts())
def test_any_tree_trains_alike_in_any_layout(params, layout):
    def loss_fn(params, x):
        for leaf in optree.tree_leaves(params):
            x = x + (x[..., None] * leaf.flatten()).sin().sum(-1) / 8
        return x.square().mean()

    opt = ps.optim.chain(ps.optim.clip_by_global_norm(0.5), ps.optim.adamw(0.1))
    batch = torch.linspace(-1, 2, 88).double().view(11, 8)
    check_layouts(loss_fn, params, batch, opt=opt, layouts=[layout], steps=2)


def test_a_batch_with_no_positions_is_checked_on_the_context_axis_too():
    params, batch = {"w": torch.ones(()).double()}, torch.arange(6.0).double()
    layouts = [ps.testing.Layout({"data": 2, "context": 2})]
    ps.testing.check_layouts(lambda p, x: (p["w"] * x).sin().mean(), params, batch, layouts=layouts)
    with pytest.raises(AssertionError, match="differs from one process's"):
        ps.testing.check_layouts(lambda p, x: ps.Mean((p["w"] * x).mean(), 1), params, batch, layouts=layouts)
