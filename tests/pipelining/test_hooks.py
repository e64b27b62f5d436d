"""A gradient hook does what it does in one process, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

import purescale as ps
from purescale.comm.backend import local_backend
from tests.helpers import simulate
from tests.pipelining.helpers import assert_exact, in_one_process, in_pipeline, noise

PARAMS = {"scale": noise(4, seed=0), "w": noise(4, 4, seed=1), "b": noise(4, seed=2)}
BATCH, ROWS = noise(4, 4, seed=3), torch.tensor([2])
each_kind = pytest.mark.parametrize("kind", ["looped_bfs", "zb_h1"])


def loss_fn(y, _):
    return y.sin().mean()


def tripled(grads, _=None):
    return tuple(None if grad is None else 3 * grad for grad in grads)


def hook(tensor):
    tensor.register_hook(lambda grad: 3 * grad)
    return tensor


def before(tensor, node=lambda node: node):
    node(get_gradient_edge(tensor).node).register_prehook(tripled)
    return tensor


def after(tensor, node=lambda node: node):
    node(get_gradient_edge(tensor).node).register_hook(tripled)
    return tensor


def in_a_module(w, b, x):
    layer = nn.Linear(4, 4, device="meta")
    layer.register_full_backward_hook(lambda _, inputs, outputs: tripled(inputs))
    layer.register_full_backward_pre_hook(lambda _, outputs: tripled(outputs))
    return torch.func.functional_call(layer, {"weight": w, "bias": b}, x)


HOOKED = {
    "a transpose": lambda w, b, x: x @ hook(w.T),
    "a transpose, after its product": lambda w, b, x: (x @ (turned := w.t()), hook(turned))[0],
    "a transpose beside a constant": lambda w, b, x: x + x.detach() @ hook(w.T),
    "a transpose of a transpose": lambda w, b, x: F.linear(x, hook(w.T)),
    "a cast": lambda w, b, x: F.linear(x, hook(w.to(w.dtype, copy=True))),
    "a transpose's node": lambda w, b, x: x @ before(w.T) + x @ after(w.T),
    "linear's own transpose": lambda w, b, x: before(F.linear(x, w, b), lambda n: n.next_functions[2][0]),
    "a product": lambda w, b, x: hook(x @ w),
    "a product's node, before": lambda w, b, x: before(F.linear(x, w, b)),
    "a product's node, after": lambda w, b, x: after(x @ w) + x @ w,
    "an embedding's node": lambda w, b, x: x + after(F.embedding(ROWS, w)),
    "an input": lambda w, b, x: hook(x) @ w,
    "a module": in_a_module,
}
REFUSED = {
    "'w' has a gradient hook": [
        lambda w, b, x: x @ hook(w),
        lambda w, b, x: (x @ w, hook(w))[0],
        lambda w, b, x: before(x @ w.T, lambda node: node.next_functions[1][0].next_functions[0][0]),
        lambda w, b, x: after(x @ w, lambda node: node.next_functions[1][0]),
        lambda w, b, x: (w.register_post_accumulate_grad_hook(print), x @ w)[1],
        lambda w, b, x: (register_multi_grad_hook([w], print), x @ w)[1],
    ],
    "'b' has a gradient hook": [lambda w, b, x: F.linear(x, w, hook(b))],
    "an input's grad_fn": [lambda w, b, x: after(x) @ w],
}


def two_stages(use):
    first = ps.Stage(lambda p, x: x * p["scale"], ["scale"])
    return [first, ps.Stage(lambda p, x: use(p["w"], p["b"], x), ["w", "b"])]


def run(stages, kind, **options):
    schedule = ps.schedule_microbatches(kind, devices=1, microbatches=2, stages_per_device=2)
    return in_pipeline(local_backend(), stages, loss_fn, schedule, PARAMS, BATCH, **options)


@pytest.mark.parametrize("name", HOOKED)
def test_hooks_run_as_in_one_process(name):
    stages = two_stages(HOOKED[name])
    for kind, offload in (("looped_bfs", False), ("zb_h1", False), ("zb_h1", True)):
        assert_exact(run(stages, kind, offload=offload), in_one_process(stages, loss_fn, PARAMS, BATCH))


def test_a_hook_on_an_input_that_gets_no_gradient_does_not_run():
    stages = [
        ps.Stage(lambda p, x: (x * p["scale"], x @ p["w"] + p["b"]), PARAMS),
        ps.Stage(lambda _, x: (hook(x[0]), x[1])[1], []),
    ]
    assert_exact(run(stages, "zb_h1"), in_one_process(stages, loss_fn, PARAMS, BATCH))


@each_kind
def test_a_transpose_retains_its_gradient(kind):
    kept = []

    def use(w, b, x):
        kept.append(w.T)
        kept[-1].retain_grad()
        return x @ kept[-1]

    _, grads = run(two_stages(use), kind)
    assert_exact(sum(turned.grad for turned in kept).T, grads["w"])


@each_kind
@pytest.mark.parametrize("message", REFUSED)
def test_a_hook_that_cannot_run_as_in_one_process_is_refused(message, kind):
    for use in REFUSED[message]:
        with pytest.raises(ValueError, match=message):
            run(two_stages(use), kind)


@pytest.mark.parametrize("other", [lambda y, p: 2 * y, lambda y, p: p["w"].sum()])
@pytest.mark.parametrize("handed", [lambda y, p: y, lambda y, p: p["w"][:1], lambda y, p: p["b"]])
def test_a_hook_on_an_input_must_see_its_whole_gradient(handed, other):
    def first(params, x):
        y = x * params["scale"]
        return handed(y, params), other(y, params)

    stages = [
        ps.Stage(first, PARAMS),
        ps.Stage(lambda _, x: x, []),
        ps.Stage(lambda _, x: hook(x[0]) * x[1], []),
    ]
    schedule = ps.schedule_microbatches("1f1b", devices=3, microbatches=1)
    hooked, beside = first({name: x.clone().requires_grad_() for name, x in PARAMS.items()}, BATCH)

    def run():
        return simulate(lambda backend: in_pipeline(backend, stages, loss_fn, schedule, PARAMS, BATCH), 3)[0]

    if hooked.is_leaf or hooked.grad_fn is beside.grad_fn.next_functions[0][0]:
        with pytest.raises(ps.CollectiveError, match=r"(?s)would miss a part.*B\(stage 0"):
            run()
    else:
        assert_exact(run(), in_one_process(stages, loss_fn, PARAMS, BATCH))
