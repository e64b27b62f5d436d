import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import purescale as ps
from tests.moe.reference import mixture, randn


def small_layer(**options):
    torch.manual_seed(0)
    return ps.moe.Layer(3, ps.moe.FeedForward(4, 3, 5), **options).double()


@pytest.mark.parametrize("shape", [(3,), (7, 3), (2, 4, 3), (0, 4, 3)])
def test_a_layer_equals_the_loop(shape):
    layer, x = small_layer(), randn(*shape)
    before = dict(vars(layer))
    y, routing = layer(x)
    assert_close((y, routing.balance_loss, routing.load), mixture(dict(layer.named_parameters()), x))
    assert vars(layer) == before


def test_padding_gets_zeros_and_counts_for_nothing():
    layer, x, mask = small_layer(), randn(6, 3), torch.arange(6) % 2 == 0
    y, routing = layer(x, mask=mask)
    assert_close(
        (y[mask], routing.balance_loss, routing.load), mixture(dict(layer.named_parameters()), x[mask])
    )
    assert not y[~mask].any()


@pytest.mark.parametrize("router", [partial(ps.moe.top_k, noise=1.0), ps.moe.top2_gate])
def test_noise_is_drawn_in_training_only_and_recomputed_alike(router):
    layer, x = small_layer(router=router), randn(64, 3).requires_grad_()
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert torch.equal(layer(x, key=1)[0], layer(x, key=1)[0])

    def gradient(fn):
        torch.manual_seed(1)
        return torch.autograd.grad(fn(x)[0].sin().sum(), x)

    assert_close(gradient(ps.remat(layer)), gradient(layer))
    layer.eval()
    assert torch.equal(layer(x)[0], layer(x, key=1)[0])


def test_a_router_without_noise_draws_nothing():
    layer, state = small_layer(), torch.get_rng_state()
    layer(randn(4, 3))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_gate_stays_in_float32_under_autocast():
    layer, x = small_layer().float(), randn(64, 3).float()
    expected, exact = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        y, routing = layer(x)
    assert_close(routing, exact, rtol=0, atol=0)
    assert_close(y, expected.bfloat16(), rtol=0, atol=0.02)


def test_gated_experts():
    experts, x = ps.moe.FeedForward(2, 3, 5, activation=F.silu, gated=True, bias=False).double(), randn(4, 3)
    up, multiplier, down = (weight[1].T for weight in experts.parameters())
    assert_close(experts(x, [1, 3])[1:], ((F.silu(x @ up) * (x @ multiplier)) @ down)[1:])


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.again = nn.Linear(3, 3)
        self.norm = nn.LayerNorm(3).requires_grad_(False)

    def forward(self, x):
        return self.norm(checkpoint(self.again, self.first(x).tanh(), use_reentrant=False))


@pytest.mark.parametrize("remat", [None, Awkward])
def test_a_stack_runs_each_module_on_its_rows(remat):
    modules, x, counts = [Awkward().double() for _ in range(3)], randn(5, 3), [2, 0, 3]
    expected = torch.cat([module(rows) for module, rows in zip(modules, x.split(counts), strict=True)])
    expected.sin().sum().backward()

    apply, params = ps.functional(ps.moe.Stack(modules), remat=remat)
    assert params.structure.frozen == {"expert.norm.weight", "expert.norm.bias"}
    weight = params["expert.first.weight"].requires_grad_()
    y = apply(params, x, counts)
    y.sin().sum().backward()
    assert_close(y, expected)
    assert_close(weight.grad, torch.stack([module.first.weight.grad for module in modules]))


def test_a_stack_works_under_torch_func_and_with_parametrizations():
    modules = [nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)).double() for _ in range(2)]
    x = randn(3, 3)
    torch.cat([modules[0](x[:1]), modules[1](x[1:])]).sin().sum().backward()
    apply, params = ps.functional(ps.moe.Stack(modules))
    grads = torch.func.grad(lambda params: apply(params, x, [1, 2]).sin().sum())(params)
    pairs = zip(*(module.parameters() for module in modules), strict=True)
    assert_close(list(grads.values()), [torch.stack([a.grad, b.grad]) for a, b in pairs])


def test_a_stack_follows_the_training_mode():
    stack, x = ps.moe.Stack(nn.Sequential(nn.Linear(3, 3), nn.Dropout(1)) for _ in range(2)), torch.ones(2, 3)
    assert not stack(x, [1, 1]).any()
    assert stack.eval()(x, [1, 1]).all()


def equal_to_fairscale(backend):
    from fairscale.nn.moe import MOELayer, Top2Gate, top2gate

    torch.manual_seed(0)
    gate = Top2Gate(6, 4)
    experts = [nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6)) for _ in range(4)]
    own = slice(2 * backend.rank, 2 * backend.rank + 2)
    theirs = MOELayer(gate, nn.ModuleList(copy.deepcopy(experts[own])))
    x = (randn(2, 8, 6, seed=backend.rank) + 2).float().requires_grad_()
    gumbel = randn(16, 4, seed=2 + backend.rank).float()
    top2gate.gumbel_rsample = lambda shape, device: gumbel
    expected = theirs(x)

    stack = ps.moe.Stack(experts[own])
    params = dict(stack.named_parameters())
    routing = ps.moe.top2_gate(gate.wg(x), gumbel=gumbel.view(2, 8, 4))
    y = ps.moe.run_experts(lambda _, *args: stack(*args), params, x, routing, backend.mesh(expert=2))
    assert_close((y, routing.balance_loss), (expected, theirs.l_aux))

    ours = torch.autograd.grad(y.sin().sum(), [x, gate.wg.weight, params["expert.0.weight"]])
    expected.sin().sum().backward()
    assert_close(ours, [x.grad, gate.wg.weight.grad, torch.stack([e[0].weight.grad for e in theirs.experts])])
    return routing.dropped.item()


def test_top2_layer_equals_fairscales_on_real_ranks():
    assert min(ps.launch(equal_to_fairscale, ranks=2, device="cpu")) > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: small_layer(router=partial(ps.moe.top_k, k=5)), "k=5 of 4 experts.* from 1 to 4"),
        (lambda: ps.moe.Layer(3, [nn.Linear(3, 3)]), "wrap a list in ps.moe.Stack"),
        (lambda: ps.moe.Layer(3, nn.Linear(3, 3)), r"forward\(rows, counts\)"),
        (lambda: ps.moe.FeedForward(0, 3, 3), "at least 1"),
        (lambda: ps.moe.Stack([]), "at least one module"),
        (lambda: ps.moe.Stack([nn.Linear(3, 3), nn.Linear(3, 4)]), "Expert 1 differs"),
        (lambda: ps.moe.Stack([nn.BatchNorm1d(3)]), "buffers, such as 'running_mean'"),
    ],
)
def test_bad_layers_are_refused_when_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_experts_must_divide_over_the_axis():
    def rank(backend):
        with pytest.raises(
            ValueError, match=r"Use 3 or 6 experts, or an axis of one of these sizes: 1, 2, 4"
        ):
            small_layer(backend=backend.mesh(expert=3))

    ps.launch(rank, ranks=3, engine="simulated")
