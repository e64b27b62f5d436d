"""torch.compile around a step, and around a user's update. The oracles are torch.optim and plain loops."""

import optree
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import purescale as ps

exhaustive = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def no_old_graphs():
    torch.compiler.reset()


def model_and_params(**options):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    return model, ps.functional(model, **options)[1]


def noise_like(tree):
    return optree.tree_map(torch.randn_like, tree)


def signum(lr, wrap=lambda update: update):
    def update(grads, state, params, *, backend=None):
        mean = optree.tree_map(lambda m, g: m.lerp(g, 0.1), state["mean"], grads)
        return optree.tree_map(lambda m, p: -lr * (m.sign() + 0.1 * p), mean, params), {"mean": mean}

    return ps.optim.Optimizer(
        lambda params: {"mean": optree.tree_map(torch.zeros_like, params)}, wrap(update)
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=exhaustive)])
def test_a_step_is_one_graph_whatever_its_rates_and_loss_scale(backend):
    model, params = model_and_params()
    table, bias_rate, scale = [0.1, 0.3, 0.2, 0.05], torch.tensor(0.1), ps.LossScale(8, growth_interval=1)
    groups = ps.optim.partition({"bias": ps.optim.sgd(bias_rate, 0.9)}, ps.optim.adamw(table.__getitem__))
    opt = ps.optim.chain(ps.optim.clip_by_global_norm(1.0), groups)
    state, counter = opt.init(params), CompileCounterWithBackend(backend)
    twin = nn.Linear(3, 2)
    twin.load_state_dict(before := {name: x.clone() for name, x in model.state_dict().items()})
    adamw, sgd = torch.optim.AdamW([twin.weight]), torch.optim.SGD([twin.bias], momentum=0.9)

    @torch.compile(fullgraph=True, backend=counter)
    def update(params, state, scaled, scale):
        grads = optree.tree_map(lambda g: g / scale.value, scaled)
        finite = ps.all_finite(grads)
        return *ps.step(opt, params, state, grads, donate=True, when=finite, metrics=True), scale.adjust(
            finite
        )

    for count in (0, 1, None, 2, 3):
        grads = noise_like(params)
        scaled = optree.tree_map((scale.value * (torch.inf if count is None else 1)).mul, grads)
        params, state, logged, scale = update(params, state, scaled, scale)
        if count is not None:
            adamw.param_groups[0]["lr"], sgd.param_groups[0]["lr"] = table[count], float(bias_rate)
            twin.weight.grad, twin.bias.grad = grads["weight"], grads["bias"]
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
            expected = {"grad_norm": norm, "lr": bias_rate, "lr_1": torch.tensor(table[count])}
            torch.testing.assert_close(logged, expected)
            adamw.step(), sgd.step()
        bias_rate.mul_(0.5)
    torch.testing.assert_close(dict(params), twin.state_dict())
    torch.testing.assert_close(model.state_dict(), before)
    assert (counter.frame_count, state["step"], scale.value) == (1, 4, 64)


RATE = torch.tensor(0.1, dtype=torch.float64)
OPTIMIZERS = {
    "own": signum(RATE),
    "own, compiled": signum(RATE, torch.compile),
    "per_tensor": ps.optim.per_tensor(signum(0.1)),
    "adam": ps.optim.adam(ps.optim.warmup(ps.optim.cosine_decay(0.1, 3), 2), amsgrad=True),
    "nadam": ps.optim.nadam(0.1),
    "rmsprop": ps.optim.rmsprop(momentum=0.9, centered=True),
    "sgd": ps.optim.chain(ps.optim.clip_by_value(0.5), ps.optim.sgd(0.1, 0.9, dampening=0.1)),
    "lamb": ps.optim.lamb(0.1),
    "muon": ps.optim.partition({"weight": ps.optim.muon(0.1, ns_dtype=torch.float64)}, ps.optim.sgd()),
}


@pytest.mark.parametrize("name", ["own", *(pytest.param(x, marks=exhaustive) for x in [*OPTIMIZERS][1:])])
def test_a_compiled_step_equals_an_eager_one(name):
    opt, params, counter = OPTIMIZERS[name], model_and_params()[1], CompileCounterWithBackend("aot_eager")
    step = torch.compile(ps.step, fullgraph=True, backend=counter)
    ours = theirs = params, opt.init(params)
    for count in range(4):
        grads, _ = noise_like(params), RATE.fill_(0.1 / (count + 1))
        ours = step(opt, *ours, grads)
        with torch.compiler.set_stance("force_eager"):
            theirs = ps.step(opt, *theirs, grads)
    torch.testing.assert_close(*map(optree.tree_leaves, (ours, theirs)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("eager", marks=exhaustive)])
def test_a_compiled_step_skips_frozen_and_unused_parameters(backend):
    params = ps.Params({name: torch.ones(2) for name in ("used", "spare", "frozen")}, frozen=["frozen"])
    opt, counter = ps.optim.adamw(lambda count: 0.1, weight_decay=0.5), CompileCounterWithBackend(backend)
    step = torch.compile(ps.step, fullgraph=True, backend=counter)
    grad_fn = ps.value_and_grad(lambda p, x: (p["used"] * p["frozen"] * x).mean())
    state, theirs = opt.init(params), torch.optim.AdamW([used := torch.ones(2)], 0.1, weight_decay=0.5)
    for _ in range(3):
        grads = grad_fn(params, torch.randn(2))[1]
        params, state = step(opt, params, state, grads)
        used.grad = grads["used"]
        theirs.step()
    torch.testing.assert_close(dict(params), {"used": used, "spare": torch.ones(2), "frozen": torch.ones(2)})
    assert state["step_lag"] == {"spare": 3} and counter.frame_count == 2
    assert {type(x) for x in optree.tree_leaves((params, state))} == {torch.Tensor}
    grads["spare"][0] = 1
    with pytest.raises(RuntimeError, match="unreached gradient of spare was written to"):
        step(opt, params, state, grads)


def test_what_cannot_be_one_graph_is_refused():
    step, params = torch.compile(ps.step, fullgraph=True, backend="aot_eager"), {"w": torch.ones(2)}
    opt, sharded = ps.optim.sgd(torch.tensor(0.5, requires_grad=True)), ps.shard(params, None)
    with pytest.raises(Exception, match="no derivative by a rate"):
        step(opt, params, opt.init(params), params)
    with pytest.raises(Exception, match="only on a plain tree"):
        step(opt, sharded, opt.init(sharded), sharded)


@exhaustive
def test_one_compiled_step_takes_other_shapes_and_optimizers():
    step = torch.compile(ps.step, fullgraph=True, backend="aot_eager")
    for size in (2, 3, 4):
        opt, params = ps.optim.sgd(size / 8), {"w": [torch.ones(size)]}
        assert step(opt, params, opt.init(params), params)[0]["w"][0].tolist() == [1 - size / 8] * size


@exhaustive
def test_a_compiled_update_may_take_the_norm_and_miss_a_parameter():
    def update(grads, state, params, *, backend=None):
        norm = ps.global_norm(grads, backend)
        return optree.tree_map(lambda g, p: -g / norm - p, grads, params), state

    def run(backend):
        params = ps.shard({"used": torch.ones(2), "spare": torch.ones(2)}, backend, zero=1)
        _, grads = ps.value_and_grad(lambda p, x: (p["used"] * x).mean(), backend)(params, x)
        return ps.unshard(ps.step(opt, params, (), grads, backend)[0], backend)

    opt, x = (
        ps.optim.Optimizer(lambda _: (), torch.compile(update, backend="aot_eager")),
        torch.tensor([3.0, 4]),
    )
    found = ps.launch(run, ranks=2, engine="simulated")[0]
    torch.testing.assert_close(dict(found), {"used": -x / 5, "spare": torch.ones(2)})


def train(backend, opt, steps=4):
    params = ps.shard({"a": torch.arange(8.0), "b": torch.ones(2, 3)}, backend, units="a|b")
    state = opt.init(params)
    for _ in range(steps):
        params, state = ps.step(opt, params, state, optree.tree_map(torch.cos, params), backend, donate=True)
    return ps.unshard(params, backend)


def train_signum(backend, compiler):
    counter = CompileCounterWithBackend(compiler)
    found = train(backend, signum(0.1, torch.compile(fullgraph=True, backend=counter)))
    assert counter.frame_count <= 1
    for name, weight in {"a": torch.arange(8.0), "b": torch.ones(2, 3)}.items():
        mean = torch.zeros_like(weight)
        for _ in range(4):
            weight -= 0.1 * (mean.lerp_(weight.cos(), 0.1).sign() + 0.1 * weight)
        torch.testing.assert_close(found[name], weight)
    return counter.frame_count


@pytest.mark.parametrize(
    ("engine", "compiler"), [("simulated", "aot_eager"), pytest.param("auto", "inductor", marks=exhaustive)]
)
def test_a_compiled_update_runs_on_slices(engine, compiler):
    assert any(ps.launch(train_signum, compiler, ranks=2, engine=engine))


@pytest.mark.parametrize(
    ("late", "message"), [(lambda g: g / g.norm(), "not elementwise"), (torch.randn_like, "uncompiled")]
)
def test_each_new_graph_of_an_update_is_checked(late, message):
    def update(grads, count, params, *, backend=None):
        return optree.tree_map(late if count == 3 else torch.neg, grads), count + 1

    def run(backend):
        train(backend, opt, steps=3)
        with pytest.raises(ValueError, match=message):
            train(backend, opt)

    opt = ps.optim.Optimizer(lambda params: 0, torch.compile(update, backend="eager"))
    ps.launch(run, ranks=2, engine="simulated")


def test_a_compiled_function_that_an_update_calls_is_checked():
    def opaque(graph, inputs):
        def run(*args):
            with torch._C.DisableTorchFunction():  # As with the default compiler, whose kernels are C++.
                return graph(*args)

        return run

    def calling(helper):
        helper = torch.compile(helper, backend=opaque)
        return ps.optim.Optimizer(lambda _: (), lambda g, s, p, backend: (optree.tree_map(helper, g), s))

    def run(backend):
        with pytest.raises(ValueError, match="not elementwise"):
            train(backend, calling(lambda g: g / g.norm()), steps=1)
        return train(backend, calling(lambda g: -g), steps=1)["a"]

    start = torch.arange(8.0)
    torch.testing.assert_close(ps.launch(run, ranks=2, engine="simulated")[0], start - start.cos())
