import copy
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import purescale as ps
from tests.helpers import simulate
from tests.modules.helpers import gradients, perturbed


@dataclass
class Result:
    value: torch.Tensor
    index: torch.Tensor
    note: str


def make_loss(wrap, dropout=0.0):
    def loss(w, x):
        shift = w.sum()

        def layer(x, *, power, options):
            y = F.dropout(torch.tanh(x @ options["w"] + shift), dropout) ** power
            return Result(y, y.argmax(), "done"), None, x

        result, nothing, same = wrap(layer)(x * w[0], power=2, options={"w": w, "name": "a"})
        assert (result.note, nothing, result.index.dtype) == ("done", None, torch.int64)
        return result.value.sin().sum() + same.square().sum()

    return loss


def autograd(f):
    def gradient(w, x):
        w = w.clone().requires_grad_()
        return torch.autograd.grad(f(w, x), w)

    return gradient


TRANSFORMS = {
    "autograd": autograd,
    "grad": lambda f: grad(f, (0, 1)),
    "vmap": lambda f: vmap(f, (None, 0), randomness="different"),
    "vmap of grad": lambda f: vmap(grad(f), (None, 0), randomness="different"),
    "grad of vmap": lambda f: grad(lambda w, x: vmap(f, (None, 0), randomness="same")(w, x).sum()),
    "autograd of vmap": lambda f: autograd(lambda w, x: vmap(f, (None, 0), randomness="same")(w, x).sum()),
    "grad of grad": lambda f: grad(lambda w, x: grad(f)(w, x).square().sum()),
    "jvp": lambda f: lambda w, x: jvp(f, (w, x), (w.cos(), x.cos())),
    "jvp of grad": lambda f: lambda w, x: jvp(grad(f), (w, x), (w.cos(), x.cos())),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("nested", [False, True])
def test_equals_the_plain_function_with_its_random_draws(transform, nested):
    w, x = torch.randn(4, 4, dtype=torch.float64), torch.randn(3, 4, dtype=torch.float64)

    def result(wrap):
        torch.manual_seed(0)
        return TRANSFORMS[transform](make_loss(wrap, dropout=0.3))(w, x), torch.rand(1)

    assert_close(result((lambda f: ps.remat(ps.remat(f))) if nested else ps.remat), result(lambda f: f))


@pytest.mark.parametrize("differentiate", [autograd, grad])
def test_activations_are_dropped_and_made_again(differentiate):
    storages = []

    def block(w, x):
        hidden = (x @ w).exp()
        storages.append(torch.func.debug_unwrap(hidden).untyped_storage()._weak_ref())
        return hidden.sin()

    def alive():
        return sum(not torch.UntypedStorage._expired(storage) for storage in storages)

    def loss(wrap, w, x):
        x = x * w.sum()
        x.register_hook(lambda _: counts.append(len(storages)))
        for _ in range(3):
            x = wrap(block)(w, x)
        counts.append(alive())
        return x.sum()

    for wrap, expected in [(lambda f: f, [3, 3]), (ps.remat, [0, 6])]:
        counts = []
        storages.clear()
        differentiate(lambda w, x: loss(wrap, w, x))(torch.eye(2), torch.ones(2))  # noqa: B023
        assert counts == expected


@pytest.mark.parametrize("differentiate", [autograd, grad])
def test_autocast_is_replayed(differentiate):
    def loss(wrap):
        def run(w, x):
            with torch.autocast("cpu", torch.bfloat16):
                y = wrap(lambda x: (x @ w).sin())(x)
            return y.float().sum()

        return differentiate(run)(torch.linspace(0, 9, 16).view(4, 4), torch.linspace(0, 3, 4)[None])

    assert_close(loss(ps.remat), loss(lambda f: f), rtol=0, atol=0)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(1.0))

    def forward(self, x):
        self.calls = self.calls + 1
        return (x * self.calls).sin()


class Stateful(nn.Module):
    def __init__(self, call=lambda model, x: model.block(x)):
        super().__init__()
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), spectral, Counter())
        self.call = call

    def step(self, x):
        return self.block(x)

    def forward(self, x):
        return self.call(self, self.call(self, x))


CALLS = {
    "selector": lambda model, x: model.block(x),
    "module": lambda model, x: ps.remat(model.block)(x),
    "method": lambda model, x: ps.remat(model.step)(x),
    "closure": lambda model, x: ps.remat(lambda: model.block(x))(),
}


@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize("transformed", [False, True])
def test_statistics_move_once_and_gradients_are_as_without(how, transformed):
    apply, params = ps.functional(Stateful(CALLS[how]).double(), remat="block" if how == "selector" else None)
    params, x = perturbed(params), torch.randn(6, 4, dtype=torch.float64)
    oracle = Stateful().double()
    oracle.load_state_dict(apply.state_dict(params))
    torch.manual_seed(0)
    oracle(x).square().sum().backward()

    def loss(params):
        output, loss.buffers = apply.with_buffers(params, apply.buffers, x)
        return output.square().sum(), loss.buffers

    torch.manual_seed(0)
    if transformed:
        grads, buffers = grad(loss, has_aux=True)(params)
    else:
        grads, buffers = gradients(lambda p: loss(p)[0], params), loss.buffers
    assert_close(dict(grads), {name: parameter.grad for name, parameter in oracle.named_parameters()})
    assert_close(buffers, dict(oracle.named_buffers()))


@pytest.mark.parametrize("how", ["module", "method", "closure"])
def test_statistics_of_an_ordinary_module_move_once(how):
    oracle = Stateful()
    module = Stateful(CALLS[how])
    module.load_state_dict(oracle.state_dict())
    for model in (oracle, module):
        torch.manual_seed(0)
        model(torch.randn(6, 4)).sum().backward()
    assert_close(module.state_dict(), oracle.state_dict())


def test_a_models_own_checkpoint_moves_the_returned_statistics_once():
    class Own(nn.BatchNorm1d):
        def forward(self, x):
            return checkpoint(lambda x: nn.BatchNorm1d.forward(self, x).sin(), x, use_reentrant=False)

    module, x = Own(2), torch.randn(4, 2, requires_grad=True)
    apply, params = ps.functional(module)
    output, buffers = apply.with_buffers(params, apply.buffers, x)
    output.sum().backward()
    oracle = copy.deepcopy(module)
    oracle(x)
    assert_close(buffers, dict(oracle.named_buffers()))


def test_a_rerun_finds_a_buffer_that_the_first_run_added():
    class Late(nn.BatchNorm1d):
        is_ready = False

        def forward(self, x):
            if not self.is_ready:
                self.register_buffer("scale", torch.tensor(2.0))
                self.is_ready = True
            return (x * self.scale).sin()

    x = torch.ones(2, requires_grad=True)
    assert_close(torch.autograd.grad(ps.remat(Late(2))(x).sum(), x)[0], 2 * (2 * x).cos())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot make TorchScript modules")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_function_may_call_a_torchscript_module(how):
    oracle = nn.Sequential(nn.BatchNorm1d(2) if how == "script" else nn.Softmax(1), nn.Tanh())
    x, module = torch.randn(4, 2, requires_grad=True), copy.deepcopy(oracle)
    module = torch.jit.script(module) if how == "script" else torch.jit.trace(module, x)
    loss, expected = ps.remat(lambda x: module(x).sin().sum()), torch.autograd.grad(oracle(x).sin().sum(), x)
    assert_close(torch.autograd.grad(loss(x), x), expected)
    assert_close(dict(module.named_buffers()), dict(oracle.named_buffers()))
    if how == "trace":
        assert_close(grad(loss)(x), expected[0])


def test_a_rerun_may_start_in_a_loop_over_an_attribute():
    class Descent(nn.Linear):
        def forward(self, x):
            for rate in self.rates.values():
                x = x - rate * torch.autograd.grad(super().forward(x).sin().sum(), x, create_graph=True)[0]
            return x

    model, x = nn.Sequential(Descent(2, 2)), torch.ones(2, requires_grad=True)
    model[0].rates = OrderedDict(coarse=0.5, fine=0.1)
    apply, params = ps.functional(model, remat=Descent)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (apply(params, x), model(x))))


def test_arguments_are_replayed_as_they_were():
    def join(features):
        return torch.cat(features).sin()

    def loss(wrap):
        features = [x := torch.ones(2, requires_grad=True)]
        for _ in range(2):
            features.append(wrap(join)(features))
        return torch.autograd.grad(features[-1].sum(), x)

    assert_close(loss(ps.remat), loss(lambda f: f))


def test_selectors_that_would_recompute_nothing_are_refused():
    module = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(2, 2)])})
    for selector, message in [
        ("layer", "matches nothing"),
        ("layers", "select its children"),
        (r"layers\.0\.bias", "select the module that holds it"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.functional(module, remat=selector)


def test_a_global_weight_that_would_get_no_gradient_is_refused():
    fn = eval("lambda x: x * weights[0]", {"weights": [torch.ones(2, requires_grad=True)]})
    for transformed in (vmap(ps.remat(fn)), grad(lambda x: ps.remat(fn)(x).sum())):
        with pytest.raises(ValueError, match="Pass it as an argument"):
            transformed(torch.ones(3, 2))


def test_a_bound_module_that_recomputes_can_be_split_again():
    apply, params = ps.functional(nn.Sequential(nn.Linear(2, 2)), remat="0")
    bound = apply.bind(params)
    other, x = perturbed(params), torch.ones(2)
    assert_close(ps.functional(bound)[0](other, x), F.linear(x, *other.values()))


@pytest.mark.parametrize("selected", ["0", "[0-3]"])
def test_a_part_may_end_in_a_torchscript_function_that_has_never_run(selected):
    class Gated(nn.Linear):
        def forward(self, x):
            return gate(super().forward(x), x)

    gate = torch.jit.CompilationUnit("def gate(x, y):\n    return x.tanh() * y.sigmoid()\n").gate
    model, x = nn.Sequential(*(Gated(4, 4) for _ in range(4))), torch.randn(2, 4, requires_grad=True)
    apply, params = ps.functional(model, remat=selected)
    found = torch.autograd.grad(apply(params, x).sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), x))


def test_a_rerun_finds_the_settings_and_hooks_that_the_parent_gave_for_one_call():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x * self.scales["own"] * (1 + self.training)).sin()

    class Parent(nn.Sequential):
        def forward(self, x):
            layer = self[0][0].eval()
            layer.scales["own"] *= 2
            with layer.register_forward_pre_hook(lambda _, args: args[0] + 1):
                y = self[0](x)
            layer.train().scales["own"] /= 2
            return y + self[0](x)

    model, x = Parent(nn.Sequential(Scaled(4, 4))), torch.randn(2, 4, requires_grad=True)
    model[0][0].scales = {"own": 1.0}
    apply, params = ps.functional(model, remat="0")
    found = torch.autograd.grad(apply(params, x).sum(), x)
    assert_close(found, torch.autograd.grad(model(x).sum(), x))
    assert_close(torch.func.grad(lambda x: apply(params, x).sum())(x), found[0])


@pytest.mark.parametrize("zero", [0, 3])
def test_selective_recomputation_repeats_only_products_that_were_edited(zero):
    layers = nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 6), nn.ReLU(inplace=True), nn.Linear(6, 4), nn.Tanh()
    model, x = nn.Sequential(nn.Sequential(*layers)).double(), torch.randn(4, 4).double()

    def run(backend, **options):
        apply, params = ps.functional(model, **options)
        params, grad_fn = ps.shard(params, backend, zero=zero), ps.value_and_grad(loss_of(apply), backend)
        grad_fn(params, x.chunk(2)[backend.rank])
        with FlopCounterMode(display=False) as counter:
            grads = grad_fn(params, x.chunk(2)[backend.rank])[1]
        return counter.get_total_flops(), dict(ps.unshard(grads, backend))

    def loss_of(apply):
        return lambda p, x: ps.Mean(apply(p, x).sum(), len(x))

    plain = simulate(run, 2)[0][0]
    flops, grads = simulate(lambda backend: run(backend, remat="0", remat_policy="selective"), 2)[0]
    (model(x).sum() / 4).backward()
    assert_close(grads, {name: weight.grad for name, weight in model.named_parameters()})
    assert flops - plain == 2 * 2 * 5 * 6
