"""Writes never reach the caller, and what `apply` could not follow is refused."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.helpers import simulate
from tests.modules.helpers import perturbed
from tests.modules.oddities import Block

X = torch.ones(2, 4)
WRITES = {
    "method": lambda w: w.add_(1),
    "function": lambda w: torch.clamp_(w, 5, 6),
    "operator": lambda w: torch.ops.aten.add_.Tensor(w, 1),
    "item": lambda w: w.__setitem__(0, 7),
    "view": lambda w: w.view(-1)[3:].mul_(3),
    "part": lambda w: w.data.chunk(2)[1].zero_(),
    "out": lambda w: torch.ones(4, 4, out=w.data),
    "inplace": lambda w: F.hardtanh(w.detach(), 5, 6, inplace=True),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "init": lambda w: nn.init.normal_(w),
    "data": lambda w: setattr(w, "data", w.data + 1),
    "set": lambda w: w.set_(torch.ones(4, 4)),
}


class Writer(nn.Linear):
    def forward(self, x, write):
        with torch.no_grad():
            write(self.weight)
        return super().forward(x)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_is_refused_and_reaches_nobody(write, mode):
    apply, params = ps.functional(Writer(4, 4))
    before = copy.deepcopy(params)
    with mode():
        with pytest.raises(ValueError, match="changed its weight 'weight'"):
            apply(params, X, write)
        with pytest.raises(ValueError, match="wrote to the weight 'weight'"), torch.no_grad():
            ps.with_weights(lambda weights: write(weights["weight"]))(params)
    assert_close(params, before, rtol=0, atol=0)


def test_a_write_through_numpy_is_refused():
    apply, params = ps.functional(Writer(4, 4))
    with pytest.raises(ValueError, match="changed its weight"):
        apply(params, X, lambda w: w.detach().numpy().fill(7))
    assert params["weight"].abs().max() < 7


def test_a_bound_module_keeps_its_writes_to_itself():
    apply, params = ps.functional(nn.Linear(4, 4))
    bound, before = apply.bind(params), params["weight"].clone()
    bound.weight.data += 1
    assert type(bound.state_dict()["weight"]) is torch.Tensor
    assert_close((bound.state_dict()["weight"], params["weight"]), (before + 1, before))


class Merging(nn.Linear):
    """As loralib's layers, it merges an adapter for evaluation. It also freezes a part in training."""

    is_merged = False

    def __init__(self):
        super().__init__(4, 4)
        self.adapter = nn.Parameter(torch.randn(4, 4))

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
        self.is_merged = not mode
        self.bias.requires_grad = False
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.adapter.T)


@pytest.mark.parametrize("training", [False, True])
def test_an_override_of_train_takes_effect(training):
    apply, params = ps.functional(Merging())
    params, oracle = perturbed(params), Merging()
    oracle.load_state_dict(params)
    oracle.train(training)(X).square().mean().backward()

    def run(backend):
        grad_fn = ps.value_and_grad(lambda p, x: apply.with_training(training)(p, x).square().mean(), backend)
        return ps.unshard(grad_fn(ps.shard(params, backend), X)[1], backend)

    expected = {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in oracle.named_parameters()}
    assert_close(dict(simulate(run, 2)[0]), expected)


def test_an_override_of_train_on_the_instance_takes_effect():
    module = nn.Sequential(nn.Dropout(1.0))
    module.train = lambda _: module
    apply, params = ps.functional(module)
    assert_close(apply.with_training(False)(params, X), module.eval()(X))


def test_a_write_reaches_nobody_while_another_thread_compiles():
    apply, params = ps.functional(Writer(4, 4))
    before, errors = copy.deepcopy(params), []

    def backend(graph, _):
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(apply, params, X, WRITES["method"]).exception())
        return graph.forward

    torch.compile(lambda x: x + 1, backend=backend)(X)
    assert "changed its weight" in str(errors)
    assert_close(params, before)


def test_a_pipeline_switches_to_evaluation_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.9), nn.Linear(4, 4), nn.Dropout(0.9))

    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(ps.split(model, at="2"), lambda y, _: y.square().mean(), schedule, backend)
        params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
        return [line.evaluate(params, X, key=0) for line in (pipe, pipe.with_training(False), pipe)]

    before, evaluated, after = simulate(run, 2)[0]
    assert before == after != evaluated
    assert_close(evaluated, model.eval()(X).square().mean())


@pytest.mark.parametrize("how", ["hook", "forward"])
def test_a_cut_sequential_keeps_a_hook_or_a_forward_that_refers_to_it(how):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if how == "hook":
        model.register_forward_hook(lambda _, __, y: y * model[1].bias)
    else:
        model.forward = lambda x: 2 * nn.Sequential.forward(model, x)
    (first, second), params = ps.split(model, at="1", example=X), ps.functional(model)[1]
    assert_close(second.fn(params, first.fn(params, X)), model(X))


class Tempered(nn.Linear):
    temperature = 1.0

    def cool(self):
        self.temperature = 0.5

    def forward(self, x):
        return super().forward(x) / self.temperature


def test_a_setting_that_another_method_changed_is_refused():
    apply, params = ps.functional(Tempered(4, 4))
    apply.method("cool")(params)
    with pytest.raises(ValueError, match="Tempered's attribute 'temperature' is changed by one call"):
        apply(params, X)


def test_a_setting_that_changes_on_the_original_is_refused_if_it_matters():
    module = Tempered(4, 4)
    module.note = "first"
    apply, params = ps.functional(module)
    expected = apply(params, X)
    module.note = "second"
    assert_close(apply(params, X), expected)
    module.eval()
    assert_close(apply(params, X), expected)
    module.cool()
    with pytest.raises(ValueError, match="'temperature' was changed on the module"):
        apply(params, X)
    assert_close(ps.functional(module)[0](params, X), 2 * expected)


def test_a_hook_follows_a_setting_in_its_closure_that_is_also_an_attribute():
    module = nn.Linear(4, 4)
    module.settings = settings = {"scale": 1}
    module.register_forward_hook(lambda m, _, y: y * settings["scale"] + m.settings["scale"])
    module.handle = module.register_forward_pre_hook(print)  # It refers to a table that is now empty.
    module.handle.remove()
    apply, params = ps.functional(module)
    for settings["scale"] in (2, 3, 4):
        assert_close(apply(params, X), module(X))
        assert_close(torch.compile(apply, backend="eager")(params, X), module(X))
    module.settings = {"scale": 5}
    with pytest.raises(ValueError, match="'settings' was changed on the module"):
        apply(params, X)


def test_a_context_of_the_clone_is_refused():
    module = nn.Linear(4, 4)
    module.quietly = torch.no_grad
    apply, params = ps.functional(module)
    with pytest.raises(ValueError, match=r"with module.quietly\(\)"):
        apply.method("quietly")(params)


MODELS = []


class ThroughGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(MODELS[0].weight.dtype)) + MODELS[0].bias.detach()


def test_a_read_of_the_originals_weights_is_refused():
    MODELS[:] = [ThroughGlobal(4, 4)]
    apply, params = ps.functional(MODELS[0])
    with pytest.raises(ValueError, match="'bias' was read from the module"):
        apply(params, X)

    apply, params = ps.functional(module := nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"write params\['weight'\]"):
        ps.value_and_grad(lambda p, x: apply(p, x).mean() + module.weight.square().sum())(params, X)
    reference = torch.no_grad()(module)
    assert ps.value_and_grad(lambda p, x: F.mse_loss(apply(p, x), reference(x)))(params, X)[0] == 0


def test_parameters_that_share_memory_are_refused_unless_they_share_no_element():
    module, both = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 8)
    module[0].weight.data, module[1].weight.data = both.chunk(2, dim=1)
    apply, params = ps.functional(module)
    assert_close(apply(params, X), module(X))
    module[1].weight.data = both[:, 3:7]
    with pytest.raises(ValueError, match=r"'0.weight' and '1.weight' share memory"):
        ps.functional(module)


def test_a_hook_that_needs_a_grad_attribute_is_refused():
    module = nn.Linear(4, 4)
    module.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ValueError, match="'bias' has a post-accumulate-grad hook"):
        ps.functional(module)


def test_a_hook_sees_the_sum_over_all_calls_or_is_refused():
    module = nn.Linear(4, 4)
    module.weight.register_hook(lambda grad: grad.clamp(max=0.3))
    apply, params = ps.functional(module)
    loss_fn = lambda p, x: apply(p, x).mean() + apply(p, x).mean()  # noqa: E731
    (module(X).mean() + module(X).mean()).backward()
    assert_close(ps.value_and_grad(loss_fn)(params, X)[1]["weight"], module.weight.grad)
    with pytest.raises(ValueError, match="hook"):
        ps.value_and_grad(loss_fn, microbatches=2)(params, X)


@pytest.mark.parametrize("name", ["tagged", "asks_what_it_is", "toggled", "harmless_writes", "stores"])
@pytest.mark.parametrize("remat", [None, Block])
def test_under_torch_func(name, remat):
    module = nn.Sequential(Block(name.replace("toggled", "frozen_in_each_call")))
    apply, params = ps.functional(module, remat=remat)
    grads = torch.func.grad(lambda p: apply(p, X.double()).sum())(params)
    module(X.double()).sum().backward()
    for path, weight in module.named_parameters():
        if weight.grad is not None:
            assert_close(grads[path], weight.grad)


@pytest.mark.parametrize("zero", [2, 3])
def test_compiled_blocks(zero):
    torch.compiler.reset()
    graphs, module = [], nn.Sequential(Block("plain"), Block("plain"))
    module(X.double()).square().mean().backward()
    for block in module:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=zero < 3)
    apply, params = ps.functional(module)
    grad_fn = ps.value_and_grad(lambda p, x: apply(p, x).square().mean())
    params = ps.shard(params, None, zero=zero, offload=zero == 3)
    for _ in range(3):
        grads = ps.unshard(grad_fn(params, X.double().requires_grad_(False))[1], None)
    assert_close(dict(grads), {name: weight.grad for name, weight in module.named_parameters()})
    assert zero == 3 or len(graphs) == 2  # Only the second block's input needs a gradient.


def test_a_function_s_weight_gradients_arrive_layer_by_layer():
    events = []

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda _, x, w: x + w)
        backward = staticmethod(lambda _, grad: events.append("layer") or (grad, grad))

    class Layer(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.bias)

    apply, params = ps.functional(nn.Sequential(Layer(2, 2), Layer(2, 2)))
    params = {name: x.clone().requires_grad_() for name, x in params.items()}
    for name in ("0.bias", "1.bias"):
        params[name].register_hook(lambda _: events.append("weight"))
    apply(params, torch.ones(2)).sum().backward()
    assert events == ["layer", "weight"] * 2


def test_a_max_norm_that_forward_sets_does_not_reach_the_caller():
    class Limiting(nn.Sequential):
        def forward(self, tokens):
            self[0].max_norm = 0.1
            return super().forward(tokens)

    apply, params = ps.functional(Limiting(nn.Embedding.from_pretrained(torch.ones(2, 4))))
    with pytest.raises(ValueError, match=r"changed its weight '0\.weight'"):
        apply(params, torch.tensor([0]))
    assert_close(params["0.weight"], torch.ones(2, 4))
