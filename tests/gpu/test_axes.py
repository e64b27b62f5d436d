"""The tensor and context axes on GPUs: the law, dropout, different rows, and no wait in a steady step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import purescale as ps
from tests.gpu.helpers import launch, never_waiting
from tests.spmd.law import plain_module, require_equal

pytestmark = pytest.mark.gpu
TENSOR, CONTEXT, BOTH = {"tensor": 2}, {"context": 2}, {"context": 2, "tensor": 2}
IDS = torch.randint(11, (4, 7), generator=torch.Generator().manual_seed(0))


def model_of(heads=2):
    torch.manual_seed(0)
    return ps.models.language_model(vocabulary=11, width=8, heads=heads, hidden=13, layers=2).double()


def next_token(logits, ids):
    return F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], label_smoothing=0.1)


def started(backend, model, axes, remat=None, **layout):
    mesh, (apply, params) = backend.mesh(**axes), ps.functional(model, remat=remat)
    if "pipe" not in axes:
        grad_fn = ps.value_and_grad(lambda p, ids: next_token(apply(p, ids), ids), mesh, microbatches=2)
        return mesh, ps.shard(params, mesh, **layout), grad_fn
    schedule = ps.schedule_microbatches("zb_h1", devices=2, microbatches=2)
    pipe = ps.pipeline(ps.split(apply, at=[r"blocks\.1"]), next_token, schedule, mesh)
    return mesh, ps.shard(params, mesh, placement=pipe.param_placement, **layout), pipe.value_and_grad


# With one head, a rank attends with its own queries to gathered keys.
ON_TWO = [(2, TENSOR, {}), (2, CONTEXT, {"zero": 1}), (1, CONTEXT, {}), (1, TENSOR, {"remat": r"blocks\.\d"})]
ON_FOUR = [(2, BOTH, {}), (2, {"pipe": 2} | TENSOR, {}), (1, {"pipe": 2} | CONTEXT, {"zero": 2})]


@pytest.mark.parametrize(
    ("cases", "ranks"), [(ON_TWO, 2), pytest.param(ON_FOUR, 4, marks=pytest.mark.exhaustive)], ids=["2", "4"]
)
def test_the_law_holds_and_a_steady_step_does_not_wait(cases, ranks):
    def run(backend):
        results, opt = [], ps.optim.chain(ps.optim.clip_by_global_norm(1.0), ps.optim.adamw(0.0))
        for number, (heads, axes, options) in enumerate(cases):
            mesh, params, grad_fn = started(backend, model_of(heads), axes, **options)
            ids = IDS.pin_memory() if number % 2 else IDS.cuda()
            params, state = ps.step(opt, params, opt.init(params), grad_fn(params, ids)[1], mesh)
            with never_waiting():
                loss, grads = grad_fn(params, ids)
                ps.step(opt, params, state, grads, mesh)
            results.append((loss, dict(ps.unshard(grads, mesh))))
        return results

    for (heads, *_), *results in zip(cases, *launch(run, how="nccl", ranks=ranks), strict=True):
        require_equal(results, plain_module(model_of(heads), lambda f, ids: next_token(f(ids), ids), IDS))


@pytest.mark.parametrize("axes", [pytest.param(TENSOR, marks=pytest.mark.exhaustive), CONTEXT], ids=str)
def test_dropout_differs_between_parts_is_repeated_in_recomputation_and_does_not_wait(axes):
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout()))
    nn.init.ones_(model[0][0].weight)

    def run(backend):
        torch.manual_seed(backend.rank)
        mesh, (apply, params) = backend.mesh(**axes), ps.functional(model, remat="0")
        params, x = ps.shard(params, mesh), torch.ones(1, 2, 1, device="cuda")
        grad_fn = ps.value_and_grad(lambda p, x: (ps.Sum((y := apply(p, x)).sum()), y), mesh, has_aux=True)
        (_, first), _ = grad_fn(params, x)
        with never_waiting():
            (_, y), grads = grad_fn(params, x)
        return first[0], y[0], ps.unshard(grads, mesh)["0.0.weight"]

    (first, y, grad), other = launch(run, how="nccl")
    torch.testing.assert_close(other, (first, y, grad))
    assert grad.flatten().equal(y.sum(0)) and not first.equal(y)
    assert not y[0].equal(y[1]) and not y[:, :32].equal(y[:, 32:])


def test_rows_that_differ_on_the_gpu_raise_on_every_rank_before_they_are_saved(tmp_path):
    refusal = "rank 0 and rank 1 were given different rows"

    def run(backend):
        same, own = IDS.cuda(), IDS.roll(backend.rank, 0).cuda()
        for axes in TENSOR, CONTEXT:
            mesh, params, grad_fn = started(backend, model_of(), axes)
            with pytest.raises(ValueError, match=refusal):
                grad_fn(params, own)
            grad_fn(params, same if backend.rank else IDS)
            grad_fn(params, own)[0].item()  # Now the GPUs have compared the rows.
            with pytest.raises(ValueError, match=refusal):
                grad_fn(params, same)
            grad_fn(params, own)
            with pytest.raises(ValueError, match=refusal):
                ps.save(tmp_path, params, mesh, step=0)

    launch(run, how="nccl")
    assert ps.latest_step(tmp_path) is None
