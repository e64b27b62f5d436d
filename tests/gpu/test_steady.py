"""A rank that parts from the last call's path keeps NCCL's order of transfers, and that of the streams."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import purescale as ps
from tests.gpu.helpers import launch
from tests.gradients.test_steady import check_pipeline, check_steps
from tests.pipelining import helpers as pipes
from tests.planning.jobs import LAYOUTS, train

pytestmark = pytest.mark.gpu


def test_ranks_part_in_a_steady_loop():
    usual = [("012", 4)] * 2
    steps = [usual, usual, [("012", 4), ("3210", 3)], usual, usual, usual, [("012", 4), ("012", 1)]]
    check_steps(steps, {"data": 2}, {"zero": 3}, 2, launch=lambda fn, ranks: launch(fn, how="nccl"))


def test_a_rank_passes_by_a_unit_that_was_prefetched():
    steps = [[("0123", 4)] * 2] * 2 + [[("0123", 4), ("03", 4)]]
    check_steps(
        steps, {"data": 2}, {"zero": 3, "prefetch": 2}, launch=lambda fn, ranks: launch(fn, how="nccl")
    )


def test_a_rank_whose_aux_or_buffers_change_in_a_steady_loop_still_answers_the_others():
    def loss_fn(params, buffers, x):
        return ((params * x).mean(), {"seen": ps.Sum(x.sum())}), {"calls": buffers["calls"] + 1}

    def run(backend):
        params, buffers, seen = ps.shard(torch.ones(1), backend), {"calls": torch.zeros(())}, []
        grad_fn = ps.value_and_grad(loss_fn, backend, has_aux=True)
        for rows in 2, 2, 2, 2 * backend.rank:
            (_, aux), _, buffers = grad_fn(params, torch.ones(rows), buffers=buffers)
            seen.append(aux["seen"].item())
        return seen, buffers["calls"].item()

    assert launch(run, how="nccl") == [([4, 4, 4, 2], 4)] * 2


def test_a_pipeline_parts_in_a_steady_loop():
    steps = [[("01", 4)]] * 3 + [[("01!", 4)]] + [[("01", 4)]] * 3
    check_pipeline(steps, 0, launch=lambda fn, ranks: launch(fn, how="nccl"))


def test_a_pipelines_replica_runs_out_of_rows_in_a_steady_loop():
    steps = [[("01", 4)] * 2] * 3 + [[("01", 4), ("01", 0)]]
    check_pipeline(steps, 1, launch=lambda fn, ranks: launch(fn, how="nccl", ranks=ranks))


class LookingUp(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Peeking(nn.Linear):
    """As native code may, it reads its table without calling the table's methods."""

    def forward(self, x):
        return nn.functional.linear(x, *dict.values(self._parameters))


def test_weights_on_their_way_are_waited_for_by_all_that_may_read_them():
    stock, looking, peeking, x = nn.Linear(3, 3), LookingUp(3, 3), Peeking(3, 3), torch.ones(2, 3)

    def losses(backend, module, use):
        apply, params = ps.functional(module)
        params = ps.shard(params, backend, zero=1)
        grad_fn = ps.value_and_grad(lambda p, x: use(apply, p, x).mean(), backend)
        return [grad_fn(params, x)[0] for _ in range(3)]

    cases = [(module, lambda apply, p, x: apply(p, x)) for module in (stock, looking, peeking)]
    cases += [(stock, lambda apply, p, x: apply.bind(p)(x)), (stock, lambda _, p, x: x @ p["weight"])]
    found = launch(lambda backend: [losses(backend, *case) for case in cases], how="nccl")[0]
    expected = stock(x), looking(x), peeking(x), stock(x), x @ stock.weight
    torch.testing.assert_close(found, [[y.mean()] * 3 for y in expected])


def test_weights_are_there_before_compiled_code_that_waits_for_nothing():
    layer, x = nn.Linear(3, 3, bias=False), torch.ones(2, 3)

    def run(backend):
        graphs = []

        def compiled(fn):
            return torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)

        times, looking = compiled(lambda x, w: x @ w.T), compiled(lambda layer, x: x @ layer.weight.T)

        class Compiling(nn.Linear):
            def forward(self, x):
                return looking(self, x)

        def losses(model):
            module = Compiling(3, 3, bias=False)
            module.load_state_dict(layer.state_dict())
            apply, params = ps.functional(module)
            params = ps.shard(params, backend, zero=1)
            evaluate = ps.evaluate(lambda p, x: model(apply, p, x).mean(), backend)
            return [evaluate(params, x) for _ in range(3)]

        # The second module's first call finds code that was compiled for the first.
        models = [lambda apply, p, x: apply(p, x)] * 2 + [lambda _, p, x: times(x, p["weight"])]
        return list(map(losses, models)), len(graphs)

    found, graphs = launch(run, how="nccl")[0]
    torch.testing.assert_close(found, [[layer(x).mean()] * 3] * 3)
    assert graphs >= 2


def test_weights_that_nothing_reads_are_waited_for_too():
    def run(backend):
        weights = {"a": ps.Params({"w": torch.ones(4)}), "b": ps.Params({"w": torch.ones(4)})}
        params = ps.shard(weights, backend, zero=1, bucket_bytes=16)
        return ps.evaluate(lambda p, x: (p["a"]["w"] * x).mean(), backend)(params, torch.ones(1, 4)).item()

    assert launch(run, how="nccl") == [1, 1]


def test_a_pipeline_waits_for_weights_that_come_from_other_replicas():
    stages, params = pipes.layers(2, tied=True)
    schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
    batches = [pipes.rows(2, seed) for seed in range(2)]

    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        batch = batches[mesh["data"].rank]
        return pipes.in_pipeline(mesh, stages, pipes.masked_error, schedule, params, batch, zero=1)

    expected = pipes.in_one_process(stages, pipes.masked_error, params, pipes.joined(batches))
    pipes.assert_exact(launch(run, how="nccl", ranks=4)[0], expected)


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
