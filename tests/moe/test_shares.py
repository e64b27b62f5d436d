"""A module that holds a share of its experts gives one process's result, or is refused by name."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.moe.reference import randn

ROWS = randn(8, 3)


class ByHand(nn.Module):
    def __init__(self, work, mesh):
        super().__init__()
        self.work, self.mesh = work, mesh
        self.experts = nn.ParameterDict({"w": randn(4, 3, 3)})

    def forward(self, x):
        return self.work(self.experts["w"], x, self.mesh)


class First(ps.moe.Layer):
    def forward(self, x):
        return super().forward(x)[0]


def densely(w, x, _):
    return (x @ w).mean(0)


def dispatched(w, x, mesh):
    routing = ps.moe.top_k(x @ randn(3, 4))
    return ps.moe.run_experts(ps.moe.one_by_one(lambda w, rows: rows @ w), w, x, routing, mesh)


def gathered(w, x, mesh):
    return densely(w if mesh is None else mesh.all_gather(w), x, mesh)


class Scaled(nn.Linear):
    def __init__(self, number):
        super().__init__(3, 3)
        self.scale, self.shift, self.finish = 1.0 + number, torch.full([3], number), self.shifted
        self.inner = nn.LeakyReLU(0.1 * number)
        self.register_forward_hook(lambda module, inputs, y: y - number)

    def shifted(self, y):
        return y + self.shift * self.bias

    def forward(self, x):
        return self.finish(self.scale * self.inner(super().forward(x)))


def loss_of(y, _=None):
    return y.square().mean()


def gradients(backend, build, remat=None):
    mesh = backend.mesh(expert=2)
    torch.manual_seed(0)
    apply, params = ps.functional(build(mesh).double(), remat=remat)
    params = ps.shard(params, mesh, experts=r"(.*\.)?experts")
    grads = ps.value_and_grad(lambda p, x: loss_of(apply(p, x)), mesh)(params, ROWS.chunk(2)[mesh.rank])[1]
    return dict(ps.unshard(grads, mesh))


def on_two(fn, *args):
    return ps.launch(fn, *args, ranks=2, engine="simulated")[0]


@pytest.mark.parametrize("work", [dispatched, gathered])
def test_a_module_may_exchange_by_itself(work):
    loss_of((model := ByHand(work, None))(ROWS)).backward()
    assert_close(on_two(gradients, partial(ByHand, work)), {"experts.w": model.experts["w"].grad})


@pytest.mark.parametrize("has_layer", [False, True])
def test_a_module_that_exchanges_nothing_is_refused(has_layer):
    def build(mesh):
        layers = [First(3, ps.moe.FeedForward(4, 3, 3), mesh) for _ in range(2 * has_layer)]
        return nn.Sequential(*layers[:1], ByHand(densely, mesh), *layers[1:])

    def rank(backend):
        with pytest.raises(ValueError, match=rf"ByHand's parameter '{int(has_layer)}.experts.w'"):
            gradients(backend, build)

    on_two(rank)


def test_every_stage_of_a_pipeline_refuses():
    def rank(backend):
        mesh = backend.mesh(pipe=2, expert=2)
        apply, params = ps.functional(nn.Sequential(ByHand(densely, None), nn.Linear(3, 3).double()))
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(ps.split(apply, at="1"), loss_of, schedule, mesh)
        params = ps.shard(params, mesh, experts=r"0\.experts", placement=pipe.param_placement)
        with pytest.raises(ValueError, match=r"ByHand's parameter '0\.experts\.w'"):
            pipe.value_and_grad(params, ROWS)

    ps.launch(rank, ranks=4, engine="simulated")


@pytest.mark.parametrize("remat", [None, ps.moe.Stack, Scaled])
def test_each_expert_of_a_stack_keeps_its_settings(remat):
    torch.manual_seed(0)
    experts = [Scaled(number).double() for number in range(4)]
    layer = First(3, ps.moe.Stack(experts)).double()
    weights = (layer.gate(ROWS).softmax(-1)).T[..., None]
    loss_of(sum(weight * expert(ROWS) for weight, expert in zip(weights, experts, strict=True))).backward()

    def build(mesh):
        layer_on_mesh = First(3, ps.moe.Stack(experts), mesh, router=partial(ps.moe.top_k, k=4))
        layer_on_mesh.gate = layer.gate
        return layer_on_mesh

    found = on_two(gradients, build, remat)
    for name in ("weight", "bias"):
        assert_close(found[f"experts.expert.{name}"], torch.stack([getattr(x, name).grad for x in experts]))
    with pytest.raises(ValueError, match="the very counts"):
        layer.experts(ROWS, [4, 4])
