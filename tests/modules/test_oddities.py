"""In every layout a module gives what it gives untouched, or every rank refuses it."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.helpers import swept
from tests.modules.oddities import ODDITIES, Block

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
BATCHES = torch.randn(3, 7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def build(names):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4).double(), *map(Block, names), nn.Linear(4, 4).double())


def in_torch(model):
    sgd, steps = torch.optim.SGD(model.parameters(), 0.1), []
    for x in BATCHES:
        sgd.zero_grad()
        (loss := model(x).sin().mean()).backward()
        grads = {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in model.named_parameters()}
        sgd.step()
        steps.append((loss.detach(), grads, {k: p.detach().clone() for k, p in model.named_parameters()}))
    sgd.zero_grad()
    with torch.no_grad():
        return steps, model(BATCHES[0]).sin().mean()


def train(backend, model, *, pipe=1, axis="data", kind="1f1b", microbatches=1, remat=False, **options):
    mesh = backend.mesh(pipe=pipe, **{axis: backend.size // pipe})
    apply, params = ps.functional(model, remat=Block if remat else None)
    if pipe > 1:
        schedule = ps.schedule_microbatches(kind, devices=pipe, microbatches=microbatches)
        line = ps.pipeline(ps.split(apply, at="2"), lambda y, _: y.sin().mean(), schedule, mesh)
        grad_fn, eval_fn, options["placement"] = line.value_and_grad, line.evaluate, line.param_placement
    else:
        loss_fn = lambda p, x: apply(p, x).sin().mean()  # noqa: E731
        grad_fn, eval_fn = (
            f(loss_fn, mesh, microbatches=microbatches) for f in (ps.value_and_grad, ps.evaluate)
        )
    params, opt, steps = ps.shard(params, mesh, units=Block, **options), ps.optim.sgd(0.1), []
    state, rows = opt.init(params), mesh.rows
    for x in BATCHES:
        before = [leaf.clone() for leaf in params.leaves]
        try:
            loss, grads = grad_fn(params, x.tensor_split(rows.size)[rows.rank])
        except ValueError as error:
            return steps, error
        finally:
            assert all(map(torch.equal, before, params.leaves))
        params, state = ps.step(opt, params, state, grads, mesh)
        steps.append((loss, dict(ps.unshard(grads, mesh)), dict(ps.unshard(params, mesh))))
    return steps, eval_fn(params, BATCHES[0].tensor_split(rows.size)[rows.rank])


def check(names, ranks, engine="simulated", refusals=None, **layout):
    model = build(names)
    if refusals is None:
        refusals = [ODDITIES[name].refusal for name in names if ODDITIES[name].refusal]
    results = ps.launch(lambda backend: train(backend, model, **layout), ranks=ranks, engine=engine)
    assert_close(model.state_dict(), build(names).state_dict(), rtol=0, atol=0)
    expected = in_torch(model)
    for steps, end in results:
        if refusals:
            assert any(refusal in str(end) for refusal in refusals), end
        else:
            assert not isinstance(end, ValueError), end
            assert_close((steps, end), expected)


@pytest.mark.parametrize(
    ("name", "zero"),
    [(name, 3) for name in ODDITIES]
    # The next test has the harmless ones on whole weights.
    + [(pytest.param if oddity.refusal else swept)(name, 0) for name, oddity in ODDITIES.items()],
)
def test_each_oddity(name, zero):
    check([name, name], 2, zero=zero)


@pytest.mark.parametrize("name", ["shared_dict", "list_shared_with_hook"])
def test_a_shared_container_stays_shared_in_a_rerun(name):
    check([name], 1, remat=True)


NEED_POINTERS = ("raw_kernel", "raw_kernel_in_checkpoint")


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        (pytest.param if name in ("undone_write", "first_batch") else swept)(name, axis)
        for name in ODDITIES
        for axis in ("tensor", "context")
        if name not in (*NEED_POINTERS, "offsets")
    ],
)
def test_each_oddity_on_split_values(name, axis):
    check([name, name], 2, axis=axis)


def test_a_view_of_a_split_weight_shows_no_other_elements():
    check(["offsets"], 2, refusals=["as_strided takes an offset in the split weight"], axis="tensor")


@pytest.mark.parametrize("name", [name for name, oddity in ODDITIES.items() if not oddity.refusal])
def test_plain_autograd_through_apply(name):
    model = build([name])
    apply, params = ps.functional(model)
    params = params | {
        k: v.clone().requires_grad_(k not in params.structure.frozen) for k, v in params.items()
    }
    for _ in range(2):
        apply(params, BATCHES[0]).sin().mean().backward()
    expected = in_torch(model)[0][0][1]
    assert_close({k: 0 * v.detach() if v.grad is None else v.grad / 2 for k, v in params.items()}, expected)


@st.composite
def layouts(draw):
    pipe, microbatches = draw(st.sampled_from([1, 1, 2])), draw(st.integers(1, 3))
    return {
        "ranks": pipe * draw(st.integers(1, 3 if pipe == 1 else 2)),
        "pipe": pipe,
        "kind": draw(st.sampled_from(["1f1b", "zb_h1"])),
        "microbatches": microbatches,
        "zero": draw(st.integers(0, 3)),
        "offload": draw(st.booleans()),
        "remat": draw(st.booleans()),
    }


HARMLESS = sorted(name for name, oddity in ODDITIES.items() if not oddity.refusal)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.sampled_from(HARMLESS), min_size=1, max_size=3),
    st.sampled_from(sorted(ODDITIES)),
    st.integers(0, 3),
    layouts(),
)
def test_random_modules_in_random_layouts(names, other, place, layout):
    names = [*names[:place], other, *names[place:]]
    assume(not (layout["remat"] and "inner_gradient" in names))  # torch's checkpoint refuses torch.func.
    check(names, **layout)


def test_on_real_processes():
    check(["raw_kernel", "toggled", "undone_write", "cache", "transposed"], 2, "auto", zero=3)
