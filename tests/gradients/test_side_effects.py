"""No gradient is lost, added or bent on the side, and statistics are the whole batch's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.gradients.helpers import t
from tests.gradients.losses import PARAMS, Cut, batch_of, ce, functions_of, hidden, refusals, tokens
from tests.helpers import simulate
from tests.moe.reference import mixture

each_cut = pytest.mark.parametrize(
    "cut", [Cut(), Cut((5,), 3, schedule="zb_h1"), Cut((5,), 2, schedule="1f1b", is_early=True)]
)


def hooked(hook):
    def wrap(x):
        if (x := x.clone()).requires_grad:
            x.register_hook(hook)
        return x

    return wrap


class Injecting(torch.autograd.Function):
    """Gives a side loss a gradient of its own, as some mixtures of experts do."""

    @staticmethod
    def forward(ctx, x, side):
        ctx.shape = side.shape
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_full(ctx.shape, 0.01)


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros_like(grad).add_(-grad * ctx.saved_tensors[0].abs().clamp(max=1))


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x + weight[0]

    @staticmethod
    def backward(ctx, grad):
        return grad, F.pad(grad.sum((0, 1))[None], (0, 0, 0, 3)).clamp(max=0.01)


class InEightBits(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        scale = grad.abs().max()
        return (grad / scale).to(torch.float8_e4m3fn).to(grad.dtype) * scale


BENT = {
    "clamp": hooked(lambda g: g.clamp(-0.02, 0.02)),
    "shift": hooked(lambda g: g + 0.01),
    "injected": lambda x: Injecting.apply(x, x.sin()),
    "injected into a sum": lambda x: Injecting.apply(x, x.sin().sum()),
}


@pytest.mark.each_once
@each_cut
@pytest.mark.parametrize("name", BENT)
def test_a_backward_pass_that_is_not_linear_starts_from_the_true_count(name, cut):
    assert not refusals(lambda p, out, b: ce(BENT[name](out), b), cut, calls=2)


@pytest.mark.parametrize("cut", [Cut((2, 2), 1), Cut((4,), 2, schedule="1f1b", is_early=True)])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, out, b: ce(Injecting.apply(out, out.sin().mean()), b),
        lambda p, out, b: ce(hooked(lambda g: g / g.norm())(out), b),
        lambda p, out, b: ce(Clipping.apply(out, p["outer"]), b),
        lambda p, out, b: ce(out @ hooked(lambda g: g.clamp(max=0.01))(p["outer"].T @ p["outer"]), b),
    ],
    ids=["injected into a mean", "normalised", "a weight's", "a product of weights"],
)
def test_a_backward_pass_that_mixes_rows_is_refused_in_each_call(loss, cut):
    def run(backend):
        params, grad_fn, _, _, place = functions_of(loss, cut, backend)
        for _ in range(2):
            with pytest.raises(ValueError, match="each rank and microbatch would do apart"):
                grad_fn(params, batch_of(cut.rows[place]))

    simulate(run, 2)


def product_with(weight_gradient):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, grad):
            return None, weight_gradient(grad, *ctx.saved_tensors)

    return Product.apply


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: hooked(lambda g: None)(x * w.logcumsumexp(0)),
        lambda x, w: (
            x * w + product_with(lambda g, x, w: torch.from_numpy((g.numpy() * x.numpy()).sum(0)))(x, w)
        ),
        lambda x, w: product_with(lambda g, x, w: w.new_tensor((g * x).sum().item()))(x, w.sum().exp()),
        product_with(lambda g, x, w: torch.full_like(w, 0).add_((g * x).sum(0))),
        product_with(lambda g, x, w: (x * g.where(g.isfinite(), 0) * (g != 0)).sum(0)),
    ],
    ids=["torch's own logarithms", "NumPy", "item", "filled with 0", "guards"],
)
def test_a_linear_backward_pass_is_not_refused_for_its_kernels(layer):
    x, w = PARAMS["inner"], t(1, 2, 3, 4).requires_grad_()
    layer(x, w).sin().mean().backward()
    grad_fn = ps.value_and_grad(lambda p, x: layer(x, p["w"]).sin().mean(), microbatches=3)
    assert_close(grad_fn({"w": w}, x)[1]["w"], w.grad)


@pytest.mark.parametrize("own", [lambda g, x: (g * x).sum(0), lambda g, x: 0])
def test_a_decay_in_a_weights_gradient_is_refused_once_it_is_not_zero(own):
    layer = product_with(lambda g, x, w: own(g, x) + decay * w)
    grad_fn, decay = ps.value_and_grad(lambda p, x: layer(x, p["w"]).mean(), microbatches=2), 0.0
    grad_fn({"w": t(1)}, torch.ones(2, 1).double())
    decay = 0.1
    with pytest.raises(ValueError, match="each rank and microbatch would do apart"):
        grad_fn({"w": t(1)}, torch.ones(2, 1).double())


def test_a_clamp_is_noticed_before_it_first_takes_effect():
    def loss_fn(p, x):
        return ps.Mean((hooked(lambda g: g.clamp(max=1))(p["w"] * x) * x).sum(), len(x))

    grad_fn = ps.value_and_grad(loss_fn, microbatches=2)
    grad_fn({"w": t(1)}, t(0.1, 0.1))
    assert_close(grad_fn({"w": t(1)}, t(6, 6, 6))[1]["w"], t(18))


@pytest.mark.parametrize(
    "through",
    [Reversing.apply, InEightBits.apply, hooked(lambda g: [g.norm()] and -2 * g), ps.remat(torch.sin)],
)
def test_a_linear_backward_pass_costs_no_second_call(through):
    calls = []
    loss_fn = lambda p, x: calls.append(x) or through(p["w"] * x).mean()  # noqa: E731
    ps.value_and_grad(loss_fn, microbatches=2)({"w": t(1)}, t(1, 2, 3))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("loss", "is_padded", "message"),
    [
        (lambda y, b: ce(y, b), True, None),
        (lambda y, b: ce(BENT["clamp"](y), b), False, None),
        (
            lambda y, b: ps.Mean(ce(y, b, reduction="sum"), tokens(b)) + ps.Mean(0 * y.sum(), len(y)),
            False,
            None,
        ),
        (lambda y, b: ce(y, b, reduction="sum"), True, "ps.Sum"),
        (lambda y, b: ce(y, b) + y.mean(), True, "no one count"),
        (lambda y, b: ce(BENT["clamp"](y), b), True, "not linear"),
        (lambda y, b: ps.Mean(ce(y, b, reduction="sum"), tokens(b)) + ps.Sum(y.sum()), True, "cannot know"),
    ],
)
def test_an_asynchronous_pipeline_is_right_or_refuses(loss, is_padded, message):
    batch, opt = batch_of(4, is_padded=is_padded), ps.optim.sgd(1.0)
    params = {name: PARAMS[name] for name in ("inner", "outer")}
    stages = [ps.Stage(hidden, ["inner"]), ps.Stage(lambda p, x: x @ p["outer"], ["outer"])]

    def run(backend):
        schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=2, updates=1)
        pipe = ps.pipeline(stages, loss, schedule, backend)
        placed = ps.shard(params, backend, placement=pipe.param_placement)
        try:
            moved, *_ = pipe.train_async(opt, placed, opt.init(placed), [batch], weights="stash")
        except ValueError as error:
            return str(error)
        return dict(ps.unshard(moved, backend))

    if message:
        assert [message in text for text in simulate(run, 2)] == [True, True]
        return
    leaves = {name: x.clone().requires_grad_() for name, x in params.items()}
    value = loss(hidden(leaves, batch) @ leaves["outer"], batch)
    (value if isinstance(value, torch.Tensor) else value.means[0].total / tokens(batch)).backward()
    assert_close(simulate(run, 2), [{name: (x - x.grad).detach() for name, x in leaves.items()}] * 2)


def critic(weights, y):
    return (y * weights["d"]).tanh().mean()


JUDGE = {"d": t(2)}


@pytest.mark.parametrize("cut", [Cut((3,), 1), Cut((3,), schedule="1f1b")])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, out, b: ps.with_weights(critic)(JUDGE, out),
        lambda p, out, b: ps.with_weights(lambda d: critic(d, out))(JUDGE),
        lambda p, out, b: ps.evaluate(lambda d, _: critic(d, out))(JUDGE, t(1)),
        lambda p, out, b: ps.value_and_grad(lambda d, _: critic(d, out))(JUDGE, t(1))[0],
        lambda p, out, b: ps.value_and_grad(critic)({"d": p["inner"][0, 0]}, b["x"])[1]["d"] * out.mean(),
    ],
)
def test_a_call_inside_a_loss_that_would_lose_a_gradient_is_refused(loss, cut):
    def run(backend):
        params, grad_fn, *_ = functions_of(loss, cut, backend)
        grad_fn(params, batch_of(3))

    with pytest.raises(ps.CollectiveError, match=r"ValueError: .* called inside a loss.*torch\.func\.grad"):
        simulate(run, 2 if cut.schedule else 1)


def test_a_teacher_may_be_called_inside_a_loss():
    def loss(p, out, b):
        with torch.no_grad():
            held = ps.with_weights(lambda d, y: y * d["d"])(JUDGE, out)
        taught = ps.with_weights(lambda d, x: x * d["d"])(ps.shard(JUDGE, None), b["soft"])
        return F.mse_loss(out, taught + held)

    assert not refusals(loss, Cut(), oracle=lambda p, out, b: F.mse_loss(out, 2 * (b["soft"] + out.detach())))


@each_cut
def test_a_batch_that_needs_a_gradient_is_refused_but_may_be_evaluated(cut):
    batch = batch_of(sum(cut.rows))
    batch["x"] = batch["x"] * t(1).requires_grad_()
    (text,) = refusals(lambda p, out, b: ce(out, b), cut, batch)
    assert "the batch's 'x' requires a gradient" in text


@pytest.mark.parametrize("is_piped", [False, True])
def test_backward_runs_outside_the_callers_autocast(is_piped):
    def wide(p, x):
        with torch.autocast("cpu", enabled=False):
            return x @ p["w"]

    x, weight = 1000 * torch.randn(4, 4), torch.randn(4, 2, requires_grad=True)
    wide({"w": weight}, x).square().mean().backward()

    def run(backend):
        grad_fn, placement = ps.value_and_grad(lambda p, x: wide(p, x).square().mean(), backend), None
        if is_piped:
            schedule = ps.schedule_microbatches("zb_h1", devices=1, microbatches=2)
            pipe = ps.pipeline(
                [ps.Stage(lambda p, x: wide({"w": p["w"] * 1}, x), ["w"])],
                lambda y, _: y.square().mean(),
                schedule,
                backend,
            )
            grad_fn, placement = pipe.value_and_grad, pipe.param_placement
        with torch.autocast("cpu", torch.float16):
            return ps.unshard(grad_fn(ps.shard({"w": weight}, backend, placement=placement), x)[1], backend)[
                "w"
            ]

    assert_close(simulate(run, 1)[0], weight.grad, rtol=1e-4, atol=1)


def by_frequency(p, out, b):
    return F.embedding(b["y"].clamp(min=0), p["outer"], scale_grad_by_freq=True).square().mean()


@each_cut
def test_an_embedding_that_scales_by_frequency_is_refused_in_training(cut):
    (text,) = refusals(by_frequency, cut)
    assert "scale_grad_by_freq" in text
    assert "local_statistics=True" in text


def test_with_local_statistics_each_microbatch_has_its_own_frequencies():
    def oracle(p, out, b):
        return sum(by_frequency(p, out, {"y": y}) for y in b["y"].chunk(4)) / 4

    assert not refusals(by_frequency, Cut((4, 4)), oracle=oracle, local_statistics=True)


def balance_of(logits):
    chosen = F.one_hot(logits.argmax(-1), 3).double()
    return 3 * (logits.softmax(-1).mean((0, 1)) * chosen.mean((0, 1))).sum()


def balanced(p, out, b):
    return out.square().mean() + 0.1 * ps.moe.top_k(out, k=1).balance_loss


@pytest.mark.parametrize("cut", [Cut((2, 3), 1), Cut((2, 3), 1, schedule="1f1b", is_early=True)])
def test_the_balancing_loss_covers_all_ranks_rows(cut):
    assert not refusals(balanced, cut, oracle=lambda p, out, b: out.square().mean() + 0.1 * balance_of(out))


@each_cut
def test_with_microbatches_the_balancing_loss_is_refused_or_local(cut):
    def oracle(p, out, b):
        parts = [x for rows in out.split(cut.rows) for x in rows.tensor_split(cut.microbatches)]
        return out.square().mean() + 0.1 * sum(len(x) * balance_of(x) for x in parts) / len(out)

    found = refusals(balanced, cut)
    assert ["balancing loss" in text and "local_statistics=True" in text for text in found] == [True, True]
    assert not refusals(balanced, cut, oracle=oracle, local_statistics=True)
    assert not refusals(lambda p, out, b: ps.moe.top_k(out, k=1).weights.mean(), cut)


@pytest.mark.parametrize("remat", [None, ps.moe.Layer])
def test_a_layer_with_no_backend_runs_on_a_rank_with_no_rows(remat):
    model, x = (
        nn.Sequential(ps.moe.Layer(3, ps.moe.FeedForward(4, 3, 5))).double(),
        torch.randn(5, 3).double(),
    )
    apply, params = ps.functional(model, remat=remat)
    leaves = {name: weight.detach().requires_grad_() for name, weight in params.items()}
    y, balance, _ = mixture(leaves, x, 2, "0.")
    (y.square().mean() + balance).backward()

    def loss_fn(params, x):
        y, routing = apply(params, x)
        return y.square().mean() + routing.balance_loss

    def run(backend):
        return dict(ps.value_and_grad(loss_fn, backend)(params, x.split([2, 0, 3])[backend.rank])[1])

    assert_close(simulate(run, 3), [{name: leaf.grad for name, leaf in leaves.items()}] * 3)


def contrastive(own, everyone, first):
    return F.cross_entropy(own @ everyone.T, first + torch.arange(len(own)))


GATHERING = {
    "own rows against all": lambda b, z: contrastive(z, b.all_gather(z), b.rank * len(z)),
    "all against all": lambda b, z: contrastive(z := b.all_gather(z), z, 0) / 2,
    "a shared sum": lambda b, z: b.all_gather(z).square().sum(),
    "a shared sum, divided": lambda b, z: b.all_gather(z).square().sum() / b.size,
    "a mean of means": lambda b, z: b.all_reduce(z.square().mean()) / b.size,
}


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("name", GATHERING)
def test_a_loss_that_gathers_rows_is_right_or_refused(name, microbatches):
    class Alone:
        rank, size, all_gather, all_reduce = 0, 1, torch.clone, torch.clone

    def loss_fn(backend, p, x):
        return GATHERING[name](backend, x @ p["inner"])

    def run(backend):
        made = [
            f(partial(loss_fn, backend), backend, microbatches=microbatches)
            for f in (ps.value_and_grad, ps.evaluate)
        ]
        results = []
        for fn in made:
            try:
                results.append(fn(params, x.chunk(2)[backend.rank]))
            except ValueError as error:
                results.append(str(error))
        return results

    params, x = {"inner": PARAMS["inner"]}, batch_of(8)["x"][:, 0]
    grads, loss = torch.func.grad_and_value(partial(loss_fn, Alone))(params, x)
    for results in simulate(run, 2):
        if microbatches > 1 or name in ("a shared sum, divided", "a mean of means"):
            advice = "local_statistics=True" if microbatches > 1 else "Do not divide by backend.size"
            assert [advice in text for text in results] == [True, True]
        else:
            assert_close(results, [(loss, grads), loss])


@pytest.mark.parametrize("name", ["own rows against all", "all against all", "a shared sum"])
def test_a_loss_gathers_uneven_rows(name):
    def loss_fn(gather, p, x):
        z = x @ p["inner"]
        if name == "own rows against all":
            return ((z @ gather(z).T).logsumexp(1) - z.square().sum(1)).mean()
        return (
            contrastive(z := gather(z), z, 0) / 2 if name == "all against all" else gather(z).square().sum()
        )

    def run(backend):
        own, fn = x.split([5, 0, 3])[backend.rank], partial(loss_fn, backend.all_gather)
        return [f(fn, backend, run_empty=True)(params, own) for f in (ps.value_and_grad, ps.evaluate)]

    params, x = {"inner": PARAMS["inner"]}, batch_of(8)["x"][:, 0]
    grads, loss = torch.func.grad_and_value(partial(loss_fn, torch.clone))(params, x)
    assert_close(simulate(run, 3), [[(loss, grads), loss]] * 3)


def test_the_functions_show_no_internals():
    assert repr(ps.value_and_grad(critic)) == "value_and_grad(critic)"
    assert repr(ps.with_weights(critic)) == "with_weights(critic)"
    with pytest.raises(TypeError, match=r"^GlobalLoss\.__call__\(\) missing .* 'batch'"):
        ps.evaluate(critic)(JUDGE)


def test_the_call_s_own_joins_ignore_the_caller_s_autocast():
    def loss_fn(params, x):
        return (params["a"] * params["b"] * x).mean(), x.half()

    params, x = {"a": torch.ones(1).half(), "b": torch.ones(1).half()}, torch.arange(4.0)
    with torch.autocast("cpu", torch.bfloat16):
        (_, aux), grads = ps.value_and_grad(loss_fn, microbatches=2, has_aux=True)(params, x)
    torch.testing.assert_close([aux, grads["a"]], [x.half(), x.mean()[None].half()])
