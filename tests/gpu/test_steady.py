"""A rank that parts from the last call's path keeps NCCL's order of transfers, and that of the streams."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import purescale as ps
from tests.gpu.helpers import launch
from tests.gradients.test_steady import check_pipeline, check_steps
from tests.planning.jobs import LAYOUTS, train

pytestmark = pytest.mark.gpu


def test_ranks_part_in_a_steady_loop():
    usual = [("012", 4)] * 2
    steps = [usual, usual, [("012", 4), ("3210", 3)], usual, usual, usual, [("012", 4), ("012", 1)]]
    check_steps(steps, {"data": 2}, {"zero": 3}, 2, launch=lambda fn, ranks: launch(fn, how="nccl"))


def test_a_pipeline_parts_in_a_steady_loop():
    steps = [[("01", 4)]] * 3 + [[("01!", 4)]] + [[("01", 4)]] * 3
    check_pipeline(steps, 0, launch=lambda fn, ranks: launch(fn, how="nccl"))


class LookingUp(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_weights_on_their_way_are_waited_for_by_a_stock_layer_by_other_code_and_by_the_loss():
    stock, looking, x = nn.Linear(3, 3), LookingUp(3, 3), torch.ones(2, 3)

    def losses(backend, module, reads):
        apply, params = ps.functional(module)
        params = ps.shard(params, backend, zero=1)
        grad_fn = ps.value_and_grad(lambda p, x: (x @ p["weight"] if reads else apply(p, x)).mean(), backend)
        return [grad_fn(params, x)[0] for _ in range(3)]

    cases = [(stock, False), (looking, False), (stock, True)]
    found = launch(lambda backend: [losses(backend, *case) for case in cases], how="nccl")[0]
    torch.testing.assert_close(found, [[y.mean()] * 3 for y in (stock(x), looking(x), x @ stock.weight)])


def test_steady_steps_that_only_the_gpus_know_to_skip():
    def run(backend):
        params, opt = ps.shard({"w": torch.ones(2)}, backend), ps.optim.sgd(1.0)
        grad_fn, state = ps.value_and_grad(lambda p, x: (p["w"] * x).mean(), backend), opt.init(params)
        for is_known, value in itertools.product([True, False], [2.0, 2.0, torch.inf, 2.0]):
            grads = grad_fn(params, torch.full([1, 2], value))[1]
            finite = ps.all_finite(grads, backend)
            params, state = ps.step(opt, params, state, grads, backend, when=finite if is_known else ~~finite)
        return ps.unshard(params, backend)["w"].tolist()

    assert launch(run, how="nccl") == [[-5.0, -5.0]] * 2


def test_a_dry_run_leaves_the_gpu_alone():
    assert ps.dry_run(partial(train, layout=LAYOUTS["level 3"], steps=1), ranks=8).flops
    with pytest.raises(ValueError, match="a dry run has no cuda device"):
        ps.dry_run(lambda _: torch.ones(2).cuda(), ranks=8)


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(min=0)
        return super().forward(x)


class Chain(nn.ModuleList):
    def forward(self, x, depth):
        for layer in list(self)[:depth]:
            x = layer(x)
        return x


def test_a_write_that_changed_only_made_up_weights_is_not_refused_later():
    module = Chain([Clamped(3, 3), Clamped(3, 3)])
    for weight in module.parameters():
        nn.init.ones_(weight)

    def run(backend):
        apply, params = ps.functional(module)
        params = ps.shard(params, backend, zero=3, units=Clamped)
        grad_fn = ps.value_and_grad(lambda p, x, n: apply(p, x, n).mean(), backend, run_empty=True)
        return [grad_fn(params, torch.ones(2, 3), depth)[0].item() for depth in (1, 1, 2, 2)]

    assert launch(run, how="simulated") == [[4, 4, 13, 13]] * 2
