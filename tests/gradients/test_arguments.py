"""Further arguments of a loss, and a second model among them."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from types import SimpleNamespace

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.helpers import simulate

X = torch.randn(3, 7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, seed, blocks=3, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.gain = nn.Parameter(torch.rand(width))
        self.double()

    def forward(self, x, skip=None):
        for number, block in enumerate(self.blocks):
            x = x if number == skip else block(x).tanh()
        return x * self.gain


def expected(loss_of):
    """The loss and the first model's gradients, from plain torch."""
    model, other = Net(0), Net(1, blocks=4)
    (loss := loss_of(model, other)).backward()
    return loss.detach(), {name: x.grad for name, x in model.named_parameters()}


def both(backend, own, other):
    (apply, params), (critic, weights) = ps.functional(Net(0)), ps.functional(Net(1, blocks=4))
    params = params if own is None else ps.shard(params, backend, **own)
    return apply, params, critic, weights if other is None else ps.shard(weights, backend, **other)


def whole(grads, backend):
    return dict(ps.unshard(grads, backend) if isinstance(grads, ps.Sharded) else grads)


LEVELS = [None, *({"zero": zero} for zero in range(4)), {"offload": True}]
QUICK = [(0, 4), (4, 4), (4, 2), (3, 5)]
PAIRS = [
    pytest.param(a, b, marks=() if (i, j) in QUICK else pytest.mark.exhaustive, id=f"{a}-{b}")
    for i, a in enumerate(LEVELS)
    for j, b in enumerate(LEVELS)
]


def teach_and_criticise(backend, own, other):
    def loss_fn(params, x, extra, scale):
        y, (weights,) = apply(params, x), extra["critic"]
        return scale * (critic(weights, y) - critic(weights, x)).square().mean()

    apply, params, critic, weights = both(backend, own, other)
    grad_fn, eval_fn = (make(loss_fn, backend, microbatches=2) for make in (ps.value_and_grad, ps.evaluate))
    results, args = [], ({"critic": [weights]}, torch.tensor(3.0))
    for x in X:
        rows = x.tensor_split(backend.size)[backend.rank]
        loss, grads = grad_fn(params, rows, *args)
        results.append((loss, whole(grads, backend), eval_fn(params, rows, *args)))
    return results


def check_teaching(results):
    for x, (loss, grads, evaluated) in zip(X, results, strict=True):
        wanted = expected(lambda model, other, x=x: 3 * (other(model(x)) - other(x)).square().mean())
        assert_close((loss, grads, evaluated), (*wanted, wanted[0]), check_device=False)


@pytest.mark.parametrize(("own", "other"), PAIRS)
def test_gradients_flow_through_a_second_model(own, other):
    check_teaching(simulate(lambda backend: teach_and_criticise(backend, own, other), 2)[1])


@pytest.mark.exhaustive
def test_on_processes():
    check_teaching(ps.launch(teach_and_criticise, {"zero": 1}, {"zero": 3}, ranks=2)[0])


@pytest.mark.parametrize("zero", [0, *(pytest.param(zero, marks=pytest.mark.exhaustive) for zero in (2, 3))])
def test_ranks_take_other_paths_or_have_no_rows(zero):
    # Each step has the block that each rank skips, or "all" of the critic, or "rows".
    steps = [(0, 0, 0)] * 3 + [(0, 1, "all"), ("rows", 2, 0)] + [(0, "all", 0)] * 5 + [(1, None, "rows")]

    def part(model, other, x, skip):
        return (model(x) if skip == "all" else other(model(x), skip)).sum(1).square().sum()

    def run(backend):
        def loss_fn(params, x, weights, skip):
            return ps.Sum(part(lambda x: apply(params, x), lambda *x: critic(weights, *x), x, skip))

        apply, params, critic, weights = both(backend, {"zero": zero}, {})
        grad_fn, results = ps.value_and_grad(loss_fn, backend, microbatches=2), []
        for skip in (skips[backend.rank] for skips in steps):
            loss, grads = grad_fn(params, X[backend.rank, : 0 if skip == "rows" else None], weights, skip)
            results.append((loss, whole(grads, backend)))
        return results

    for skips, result in zip(steps, simulate(run, 3)[0], strict=True):
        parts = [(x, skip) for x, skip in zip(X, skips, strict=True) if skip != "rows"]
        assert_close(result, expected(lambda *nets, parts=parts: sum(part(*nets, *x) for x in parts)))


def test_a_distance_between_trees_gathers_each_unit_once():
    def run(backend):
        def loss_fn(params, x, start):
            return apply(params, x).mean() + sum((params[k] - start[k]).square().sum() for k in params)

        apply, params = ps.functional(Net(0))
        params, start = (ps.shard(x, backend) for x in (params, ps.functional(Net(1))[1]))
        eval_fn = ps.evaluate(loss_fn, backend)
        for _ in range(3):  # The first call probes the loss, and the second still follows its order.
            before, loss = len(backend.record), eval_fn(params, X[backend.rank], start)
        return loss, [
            x for x in backend.record[before:] if x.label.startswith("gather") and x.phase == "start"
        ]

    loss, gathers = simulate(run, 2)[0]
    assert len(gathers) == 3 * 4 - 1  # The model runs, and then both trees are read. The root stays.
    model, start = Net(0), Net(1)
    distance = sum(
        (a - b).square().sum() for a, b in zip(model.parameters(), start.parameters(), strict=True)
    )
    assert_close(loss, (model(X[:2]).mean() + distance).detach())


def test_with_weights_takes_trees_by_keyword_and_keeps_the_callers_containers():
    def run(backend):
        def fn(params, x, log, *, weights):
            log.append(1)
            return critic(weights, apply(params, x))

        apply, params, critic, weights = both(backend, {"zero": 1}, {})
        return ps.with_weights(fn, backend)(params, X[backend.rank], log := [], weights=weights), log

    assert_close(simulate(run, 2)[1], (Net(1, blocks=4)(Net(0)(X[1])).detach(), [1]))


@dataclass(frozen=True, slots=True)
class Teacher:
    run: object


def test_trees_are_found_in_objects_which_keep_what_is_set_on_them():
    def run(backend):
        def loss_fn(params, x, held, by_name):
            held.rows, held.log[:] = len(x), ["ran"]
            return (held.teacher.run(apply(params, x)) - apply(by_name["a"], apply(by_name["b"], x))).mean()

        apply, params, critic, weights = both(backend, {}, {})
        held = SimpleNamespace(teacher=(teacher := Teacher(partial(critic, weights))), log=[])
        pairs = [(name, ps.shard(ps.functional(model)[1], backend)) for name, model in others.items()]
        by_name = dict(pairs[:: 1 if backend.rank else -1])
        loss, grads = ps.value_and_grad(loss_fn, backend)(params, X[backend.rank], held, by_name)
        assert held.teacher is teacher and held.rows and held.log == ["ran"]
        return loss, whole(grads, backend)

    others = {"a": Net(2), "b": Net(3)}
    wanted = expected(lambda model, other: (other(model(X[:2])) - others["a"](others["b"](X[:2]))).mean())
    assert_close(simulate(run, 2)[0], wanted)


def test_a_tree_that_is_closed_over_says_how_to_pass_it():
    apply, params, critic, weights = both(None, {}, {})
    grad_fn = ps.value_and_grad(lambda params, x, fn: fn(apply(params, x)).mean())
    with pytest.raises(TypeError, match=r"grad_fn\(params, batch, other\)"):
        grad_fn(params, X[0], lambda y: critic(weights, y))


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"zero": 0, "offload": True}, marks=pytest.mark.exhaustive)]
)
def test_a_generator_and_a_critic_with_buffers_take_turns(options):
    models = [Net(0), nn.Sequential(Net(1), nn.BatchNorm1d(4), Net(2)).double()]

    def run(backend):
        def loss_fn(turn, own, buffers, x, other):
            first, second = (other, own) if turn else (own, other)
            y, buffers = critic.with_buffers(second, buffers, generator(first, x))
            return (y - turn).square().mean(), buffers

        (generator, critic), trees = zip(*map(ps.functional, models), strict=True)
        trees, opt = [ps.shard(x, backend, **options) for x in trees], ps.optim.sgd(0.1, momentum=0.9)
        states, buffers = list(map(opt.init, trees)), critic.buffers
        grad_fns = [ps.value_and_grad(partial(loss_fn, turn), backend) for turn in (0, 1)]
        for x, n in product(X, (0, 1)):
            rows = x.tensor_split(2)[backend.rank]
            _, grads, buffers = grad_fns[n](trees[n], rows, trees[1 - n], buffers=buffers)
            trees[n], states[n] = ps.step(opt, trees[n], states[n], grads, backend, donate=True)
        return [whole(trees[0], backend), whole(trees[1], backend) | buffers]

    found, opts = simulate(run, 2)[0], [torch.optim.SGD(x.parameters(), 0.1, 0.9) for x in models]
    for x, turn in product(X, (0, 1)):
        opts[turn].zero_grad()
        (models[1](models[0](x)) - turn).square().mean().backward()
        opts[turn].step()
    assert_close(found, [dict(x.state_dict()) for x in models])


def test_ranks_pass_the_same_trees():
    def run(backend):
        trees = [ps.shard({"w": torch.ones(size)}, backend) for size in (2, 4)]
        eval_fn = ps.evaluate(lambda params, x, other: other["w"].mean(), backend)
        with pytest.raises(ValueError, match="ranks disagree about the parameter 'w'"):
            eval_fn(trees[0], torch.ones(1), trees[backend.rank])

    simulate(run, 2)


def test_a_second_model_is_not_written():
    params, other = {"w": torch.ones(2)}, ps.shard({"v": torch.ones(2)}, None)
    grad_fn = ps.value_and_grad(lambda params, x, other: (params["w"] * other["v"].mul_(2)).mean())
    with pytest.raises(ValueError, match="'v'"):
        grad_fn(params, torch.ones(1), other)
    assert_close(other.leaves[0], torch.ones(2))


@pytest.mark.parametrize("kind", [pytest.param("1f1b", marks=pytest.mark.exhaustive), "zb_h1"])
def test_in_a_pipeline(kind):
    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        (apply, params), (critic, weights) = ps.functional(Net(0)), ps.functional(Net(1, blocks=4))
        stages = ps.split(apply, at=["blocks.1"], example=X[0])
        schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda y, _, w, k: k * critic(w, y).square().mean(), schedule, mesh)
        params, rows = ps.shard(params, mesh, zero=1, placement=pipe.param_placement), X[mesh["data"].rank]
        with pytest.raises(ValueError, match="placed on a pipeline"):
            pipe.evaluate(params, rows, params, 2)
        weights = ps.shard(weights, mesh.along("data"))
        loss, grads = [pipe.value_and_grad(params, rows, weights, 2) for _ in range(3)][-1]
        return loss, whole(grads, mesh), pipe.evaluate(params, rows, weights, 2)

    wanted = expected(lambda model, other: 2 * other(model(X[:2])).square().mean())
    assert_close(simulate(run, 4)[0], (*wanted, wanted[0]))


@pytest.mark.parametrize("make", [ps.value_and_grad, ps.evaluate])
def test_a_reference_costs_its_share_and_two_units(make):
    def step(backend, has_reference):
        def loss_fn(params, x, *others):
            y = apply(params, x)
            return (y - sum(apply(other, x) for other in others)).square().mean()

        with ps.meta_parameters():
            apply, params = ps.functional(Net(0, blocks=16, width=256))
        params = ps.shard(params, backend, init=lambda _, x, __: torch.zeros_like(x, device=backend.device))
        others = [optree.tree_map(torch.clone, params)] if has_reference else []
        fn = make(loss_fn, backend)
        for _ in range(2):
            fn(params, torch.ones(1, 256, dtype=torch.float64, device=backend.device), *others)

    unit = 257 * 256 * 8
    without, with_it = (ps.dry_run(step, has, ranks=8).peak_bytes for has in (False, True))
    share, activations = 16 * unit / 8, 2**14
    assert share <= with_it - without <= share + 2 * unit + activations
