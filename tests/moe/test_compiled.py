"""Experts inside compiled blocks: the law holds, and new token counts compile nothing."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.modules.test_compilation import Counting
from tests.moe.reference import mixture, randn
from tests.moe.test_training import on_mesh

pytestmark = pytest.mark.filterwarnings("ignore:.*is compiled in pieces")
slow = partial(pytest.param, marks=pytest.mark.exhaustive)


class Block(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.first, self.layer = nn.Linear(3, 3), ps.moe.Layer(3, ps.moe.FeedForward(4, 3, 5), mesh)

    def forward(self, x, balance):
        y, routing = self.mix(self.first(x).tanh())
        return x + y.sin(), balance + routing.balance_loss

    def mix(self, x):
        return self.layer(x)


class ByFunctions(Block):
    def mix(self, x):
        routing, experts = ps.moe.top_k(self.layer.gate(x), self.layer.backend), self.layer.experts
        stacks = dict(experts.named_parameters())
        y = ps.moe.run_experts(lambda _, *rows: experts(*rows), stacks, x, routing, self.layer.backend)
        return y, routing


class Model(nn.Module):
    def __init__(self, block=Block, mesh=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(mesh).double() for _ in range(2))

    def forward(self, x):
        balance = x.new_zeros(())
        for block in self.blocks:
            x, balance = block(x, balance)
        return x, balance


def by_loop(x):
    params, balance = dict(Model().named_parameters()), 0
    for block in ("blocks.0.", "blocks.1."):
        hidden = F.linear(x, params[f"{block}first.weight"], params[f"{block}first.bias"]).tanh()
        y, loss, _ = mixture(params, hidden, 2, f"{block}layer.")
        x, balance = x + y.sin(), balance + loss
    (loss := x.square().mean() + balance).backward()
    return loss.detach(), {name: x.grad for name, x in params.items()}


def gradients(mesh, batches, compiler, block=Block, *, zero=3, microbatches=1, **options):
    """Each batch's loss and gradients, and the number of graphs so far."""

    def loss_fn(params, x):
        y, balance = apply(params, x)
        return ps.Mean(y.square().sum(), y.numel()) + balance

    apply, params = ps.functional(Model(block, mesh), compile=True, **options, **compiler.options())
    params = ps.shard(params, mesh, zero=zero, experts=ps.moe.FeedForward)
    grad_fn, results, graphs = ps.value_and_grad(loss_fn, mesh, microbatches=microbatches), [], []
    for x in batches:
        loss, grads = grad_fn(params, x.tensor_split(mesh.size)[mesh.rank])
        results.append((loss, dict(ps.unshard(grads, mesh))))
        graphs.append(compiler.graphs)
    return results, graphs


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("block", "options"),
    [
        (Block, {}),
        slow(ByFunctions, {}),
        slow(Block, {"remat": Block}),
        slow(Block, {"remat": Block, "remat_policy": "selective"}),
    ],
)
def test_the_law_holds_and_new_counts_compile_nothing(block, options):
    # With no spread all tokens choose alike, and leave two experts with none.
    batches = [1 + spread * randn(8, 3, seed=seed) for seed, spread in enumerate([3, 0, 9])]
    expected, compiler = [by_loop(x) for x in batches], Counting()
    for zero in 0, 3:
        run = partial(gradients, batches=batches, compiler=compiler, block=block, zero=zero, **options)
        for results, graphs in on_mesh(run, {"data": 2, "expert": 2}):
            assert_close(results, expected)
            assert 0 < graphs[0] == graphs[-1]
    assert compiler.runs >= 2 * 4 * 3 * 2 * 2  # Levels, ranks, batches, blocks, and each side of the layer.


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"remat": Block, "remat_policy": "selective"}])
def test_uneven_and_empty_ranks(options):
    batches, compiler = [randn(rows, 3) for rows in (3, 8, 9, 3)], Counting()
    for zero in range(4):
        run = partial(gradients, batches=batches, compiler=compiler, zero=zero, **options)
        assert_close(on_mesh(run, {"data": 2, "expert": 2})[-1][0], [by_loop(x) for x in batches])


@pytest.mark.exhaustive
def test_microbatches_refuse_a_loss_that_uses_the_balance():
    run = partial(gradients, batches=[randn(8, 3)], compiler=Counting(), microbatches=2)
    with pytest.raises(ps.CollectiveError, match="balancing loss"):
        on_mesh(run, {"expert": 2})


@pytest.mark.exhaustive
def test_one_graph_cannot_hold_a_layer():
    apply, params = ps.functional(Model(), compile=True, **Counting().options(fullgraph=True))
    with pytest.raises(ValueError, match=r"'blocks\.0' cannot be compiled as one graph.*Layer\.forward"):
        apply(params, randn(2, 3))
