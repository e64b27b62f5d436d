"""What one rank refuses inside a call, all ranks raise at its end, and they can then go on."""

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import purescale as ps
from purescale.comm.backend import local_backend
from purescale.comm.scope import refuse
from tests.gradients.helpers import t
from tests.gradients.losses import Cut, batch_of, functions_of
from tests.helpers import simulate

X = t(1, 2, 3, 6)
TRAINING = ["zero0", "zero3", "zb_h1", "ampnet"]
WAYS = [*TRAINING, "evaluate", "pipe.evaluate", "with_weights"]


def make_call(way, backend, first, second, microbatches=2):
    """`call(x)` gives the mean of `second(b, first(a, x))`, where a is 2 and b is 5."""
    params = {"a": t(2), "b": t(5)}
    if way in ("zb_h1", "ampnet", "pipe.evaluate"):
        mesh = backend.mesh(pipe=min(backend.size, 2), data=max(backend.size // 2, 1))
        stages = [
            ps.Stage(lambda p, x: first(p["a"], x), ["a"]),
            ps.Stage(lambda p, x: second(p["b"], x), ["b"]),
        ]
        kind, sizes = ("ampnet", {"updates": 3}) if way == "ampnet" else ("zb_h1", {})
        schedule = ps.schedule_microbatches(kind, devices=2, microbatches=microbatches, **sizes)
        pipe = ps.pipeline(stages, lambda y, _: ps.Mean(y.sum(), len(y)), schedule, mesh, run_empty=True)
        placed, opt = ps.shard(params, mesh, placement=pipe.param_placement, zero=1), ps.optim.sgd(0.0)
        return {
            "zb_h1": lambda x: pipe.value_and_grad(placed, x)[0],
            "pipe.evaluate": lambda x: pipe.evaluate(placed, x),
            "ampnet": lambda x: pipe.train_async(opt, placed, opt.init(placed), [x] * 3, weights="stash")[2][
                0
            ],
        }[way]

    def loss_fn(p, x):
        return ps.Mean(second(p["b"], first(p["a"], x)).sum(), len(x))

    sharded = ps.shard(params, backend, zero=3 if way == "zero3" else 0)
    if way == "with_weights":
        return lambda x: ps.with_weights(loss_fn, backend)(sharded, x).total / len(x)
    make = ps.evaluate if way == "evaluate" else ps.value_and_grad
    fn = make(loss_fn, backend, microbatches=microbatches, run_empty=True)
    return lambda x: fn(sharded, x) if way == "evaluate" else fn(sharded, x)[0]


def assert_raised_by_all(way, fault, message, *, stage, ranks=4, x=X, engine="simulated", **options):
    """The stage is `fault` on one of its ranks, for one call."""

    def run(backend):
        is_faulty = [backend.rank == (ranks - 1 if stage else 0)]
        fns = [torch.mul, torch.mul]
        fns[stage] = lambda w, x: fault(w, x) if is_faulty[0] else w * x
        call = make_call(way, backend, *fns, **options)
        with pytest.raises(ValueError, match=message):
            call(x)
        is_faulty[0] = False
        assert_close(call(X), 10 * X.mean())

    ps.launch(run, ranks=ranks, engine=engine)


def refusing(w, x):
    refuse("not this")
    return w * x


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stage", [0, 1])
def test_a_problem_of_one_forward_pass(way, stage):
    assert_raised_by_all(way, refusing, "not this", stage=stage)


@pytest.mark.parametrize("way", WAYS)
def test_a_problem_on_no_rows(way):
    assert_raised_by_all(way, refusing, "not this", stage=0, ranks=2, x=X[:0])


@pytest.mark.parametrize("way", ["zero0", "evaluate", "with_weights"])
def test_a_problem_where_nothing_is_cut(way):
    assert_raised_by_all(way, refusing, "not this", stage=0, ranks=1, microbatches=1)


def stray(w, x):
    y = (w * x).sin()
    y.sum().backward()  # It frees the graph.
    return y


def in_backward(w, x):
    y = w * x
    y.register_hook(lambda _: refuse("not this"))
    return y


@pytest.mark.parametrize("way", TRAINING)
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (stray, r"a \.backward\(\) inside"),
        (in_backward, "not this"),
        (lambda w, x: checkpoint(torch.mul, w, x, use_reentrant=True), "reentrant"),
    ],
    ids=["stray", "hook", "reentrant"],
)
def test_a_problem_of_one_backward_pass(way, stage, fault, message):
    assert_raised_by_all(way, fault, message, stage=stage, ranks=2)


@pytest.mark.parametrize("way", ["zero3", "zb_h1"])
def test_a_stray_backward_on_one_real_process(way):
    assert_raised_by_all(way, stray, r"a \.backward\(\) inside", stage=1, ranks=2, engine="auto")


def lone_pipeline(fn):
    backend = local_backend()
    schedule = ps.schedule_microbatches("1f1b", devices=1, microbatches=1)
    pipe = ps.pipeline([ps.Stage(fn, ["c"])], lambda y, _: y.mean(), schedule, backend)
    return lambda x: pipe.evaluate(ps.shard(C, backend, placement=pipe.param_placement), x)


C = {"c": t(1)}
NESTED = {
    "weights": lambda w, x: ps.evaluate(lambda p, x: (p["w"] * x).mean())({"w": w}, X),
    "batch": lambda w, x: ps.evaluate(lambda p, y: (p["c"] * y).mean())(C, w * x),
    "closure": lambda w, x: ps.value_and_grad(lambda p, x: (p["c"] * w * x).mean())(C, X)[1]["c"],
    "aux": lambda w, x: ps.evaluate(lambda p, x: (p["c"].sum(), w * 1), has_aux=True)(C, X)[1],
    "twice": lambda w, x: ps.with_weights(lambda _: ps.with_weights(lambda p: p["c"] * w)(C))(C),
    "pipeline's batch": lambda w, x: lone_pipeline(lambda p, y: p["c"] * y)(w * x),
    "pipeline's closure": lambda w, x: lone_pipeline(lambda p, x: p["c"] * w * x)(X),
}


@pytest.mark.parametrize("way", ["zero3", "zb_h1"])
@pytest.mark.parametrize("inner", NESTED.values(), ids=NESTED)
def test_a_nested_call_that_would_lose_a_gradient(way, inner):
    message = "called inside a loss|requires a gradient"
    assert_raised_by_all(way, lambda w, x: w * x * inner(w, x), message, stage=1, ranks=2)


def test_a_nested_call_may_use_a_module_s_own_weights():
    teacher = nn.Linear(1, 1, dtype=torch.float64)

    def loss_fn(params, x):
        target = ps.with_weights(lambda p, x: p["c"] * teacher(x))(C, x)
        scale = ps.evaluate(lambda p, x: teacher(p["c"] * x).mean())(C, x)
        return (params["w"] * x - target).square().mean() * scale

    x, w = X[:, None], t(2).requires_grad_()
    ((w * x - teacher(x)).square().mean() * teacher(x).mean()).backward()
    assert_close(ps.value_and_grad(loss_fn)({"w": t(2)}, x)[1]["w"], w.grad)


def test_aux_whose_structure_changes_on_one_rank():
    def run(backend):
        fn = ps.evaluate(
            lambda p, x: ((p["c"] * x).mean(), {str(x.item() > 5): x}), backend, microbatches=2, has_aux=True
        )
        with pytest.raises(ValueError, match="aux must have one structure"):
            fn(C, X.chunk(2)[backend.rank])

    simulate(run, 2)


@pytest.mark.parametrize("kind", ["value_and_grad", "1f1b"])
def test_a_steady_call_votes_only_at_its_end(kind):
    def run(backend):
        params = {"a": t(2), "tied": t(5)}
        if kind == "1f1b":
            stages = [
                ps.Stage(lambda p, x: p["a"] * p["tied"] * x, params),
                ps.Stage(lambda p, x: p["tied"] * x, ["tied"]),
            ]
            schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2)
            pipe = ps.pipeline(stages, lambda y, _: y.mean(), schedule, backend)
            fn, params = pipe.value_and_grad, ps.shard(params, backend, placement=pipe.param_placement)
        else:
            fn = ps.value_and_grad(lambda p, x: (p["a"] * p["tied"] * x).mean(), backend, microbatches=2)
        fn(params, X)
        start = len(backend.record)
        fn(params, X)
        events = [e for e in backend.record[start:] if e.phase == "start" and e.kind != "exchange"]
        return [e.label for e in events if not e.label.startswith(("loss", "reduce"))]

    compared = ["the batch's description"] * (kind == "1f1b")  # A pipeline's devices must have one batch.
    assert simulate(run, 2) == [[*compared, "end of call"]] * 2


@pytest.mark.parametrize("schedule", [None, "1f1b"])
def test_a_loss_that_is_no_scalar_raises_on_ranks_that_did_not_see_it(schedule):
    def run(backend):
        cut = Cut((2, 0, 1), 1, schedule=schedule)
        params, *fns, _, place = functions_of(lambda p, out, b: out.mean((1, 2)), cut, backend)
        for fn in fns:
            with pytest.raises(TypeError, match=r"floating scalar.*\(2,\)"):
                fn(params, batch_of(cut.rows[place]))

    simulate(run, 6 if schedule else 3)


def test_an_optimizer_that_one_asynchronous_stage_refuses():
    def update(grads, state, params, *, backend=None):
        return optree.tree_map(lambda g: -g / g.norm(), grads), state

    def run(backend):
        mesh, schedule = backend.mesh(pipe=2, data=2), ps.schedule_microbatches("ampnet", **sizes)
        stages = [ps.Stage(lambda p, x, name=name: p[name] * x, [name]) for name in "ab"]
        pipe = ps.pipeline(stages, lambda y, _: y.mean(), schedule, mesh)
        params = ps.shard({"a": X, "b": -X}, mesh, placement=pipe.param_placement, zero=1)
        opt = ps.optim.partition({"b": ps.optim.Optimizer(lambda _: {}, update)}, default=ps.optim.sgd(0.1))
        with pytest.raises(ValueError, match="per_tensor"):
            pipe.train_async(opt, params, opt.init(params), [X[None]] * 3, weights="stash")
        return backend.all_reduce(t(1))

    sizes = {"devices": 2, "microbatches": 1, "updates": 3}
    assert simulate(run, 4) == [4] * 4


def test_a_batch_with_no_rows_reaches_no_weight_even_where_experts_communicate():
    def run(backend):
        torch.manual_seed(0)
        apply, params = ps.functional(ps.moe.Layer(4, ps.moe.FeedForward(2, 4, 4)))
        params, opt = ps.shard(params, backend), ps.optim.sgd(0.5, weight_decay=0.5)
        _, grads = ps.value_and_grad(lambda p, x: apply(p, x)[0].mean(), backend)(params, torch.ones(0, 4))
        assert_close(ps.step(opt, params, opt.init(params), grads, backend)[0].leaves, params.leaves)

    for ranks in 1, 2:
        simulate(run, ranks)
