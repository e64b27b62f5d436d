"""Random draws differ by rank, stage and microbatch, and leave the caller's streams usable."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import purescale as ps
from tests.gradients.helpers import t
from tests.gradients.holders import nested
from tests.helpers import simulate

# A bound method would take a copy of its generator to another process.
SOURCES = {
    "torch": (torch.manual_seed, lambda: torch.rand((), dtype=torch.float64).item()),
    "numpy": (np.random.seed, lambda: np.random.standard_normal()),
    "random": (lambda seed: random.seed(seed), lambda: random.gauss(0, 1)),
}
each_source = pytest.mark.parametrize(("seed", "draw"), SOURCES.values(), ids=SOURCES)


def drawing(draw, drawn):
    """The identity, which draws once forward and once backward."""

    def fn(x):
        drawn.append(draw())
        if x.requires_grad:
            x.register_hook(lambda _: drawn.append(draw()))
        return x

    return fn


def make_call(kind, backend, noisy):
    """`call(key=)`, which runs `noisy` on each of 2 microbatches (and stages) of each rank."""
    params, batch = {"a": t(1), "b": t(1)}, t(1, 2)
    if kind in ("value_and_grad", "evaluate"):
        fn = getattr(ps, kind)(lambda p, x: noisy(p["a"] * x).mean(), backend, microbatches=2)
        return lambda **options: fn(params, batch, **options)
    mesh = backend.mesh(pipe=2, data=2)
    stages = [ps.Stage(lambda p, x, name=name: noisy(p[name] * x), [name]) for name in params]
    sizes = {"updates": 2} if kind == "ampnet" else {}
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2, **sizes)
    pipe = ps.pipeline(stages, lambda y, _: y.mean(), schedule, mesh)
    placed, opt = (
        ps.shard(params, mesh, placement=pipe.param_placement, zero=1),
        ps.optim.sgd(0.1, momentum=0.9),
    )
    if kind == "ampnet":
        return lambda **options: pipe.train_async(opt, placed, opt.init(placed), [batch] * 2, **options)
    return lambda **options: pipe.value_and_grad(placed, batch, **options)


each_kind = pytest.mark.parametrize("kind", ["value_and_grad", "evaluate", "1f1b", "ampnet"])


@each_kind
@each_source
def test_ranks_seeded_alike_draw_differently_repeatably_and_stay_alike(kind, seed, draw):
    def run(backend):
        runs = []
        for number in (0, 0, 1):
            call = make_call(kind, backend, drawing(draw, drawn := []))
            seed(number)
            call(), call()
            runs.append((drawn, draw()))
        assert runs[0] == runs[1]
        return runs[1:]

    found = simulate(run, 4)
    draws = [x for runs in found for drawn, _ in runs for x in drawn]
    assert len(set(draws)) == len(draws) >= 32
    assert len({tuple(after for _, after in runs) for runs in found}) == 1


@pytest.mark.each_once
@each_kind
@each_source
def test_a_key_fixes_the_draws_and_leaves_the_caller_s_stream_alone(kind, seed, draw):
    def run(backend):
        runs = []
        for ambient, key in enumerate([7, 7, 8]):
            call = make_call(kind, backend, drawing(draw, drawn := []))
            seed(ambient)
            expected = draw(), draw()
            seed(ambient)
            first = draw()  # It leaves a spare normal value behind.
            call(key=key)
            assert (first, draw()) == expected
            runs.append(drawn)
        assert runs[0] == runs[1]
        return runs[1] + runs[2]

    draws = [x for drawn in simulate(run, 4) for x in drawn]
    assert len(set(draws)) == len(draws) >= 16


@each_kind
def test_a_stream_moves_only_if_some_rank_drew_from_it_and_then_on_all(kind):
    def run(backend):
        drawn = []
        noisy = drawing(np.random.rand, drawn) if backend.rank == 3 else lambda x: x
        call = make_call(kind, backend, noisy)
        for seed, _ in SOURCES.values():
            seed(0)
        call(), call()
        assert len(set(drawn)) == len(drawn)
        return {name: draw() for name, (_, draw) in SOURCES.items()}

    first, *others = simulate(run, 4)
    assert others == [first] * 3
    for name, (seed, draw) in SOURCES.items():
        seed(0)
        assert (draw() == first[name]) == (name != "numpy")


def test_a_loader_that_shuffles_inside_an_asynchronous_call_stays_alike():
    def run(backend):
        stages = [
            ps.Stage(lambda p, x: F.dropout(p["a"] * x) * np.random.rand(), ["a"]),
            ps.Stage(lambda p, x: p["b"] * x, ["b"]),
        ]
        schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=2, updates=4)
        pipe, opt = (
            ps.pipeline(stages, lambda y, _: y.mean(), schedule, backend),
            ps.optim.sgd(0.1, momentum=0.9),
        )
        params = ps.shard({"a": t(1), "b": t(1)}, backend, placement=pipe.param_placement, zero=1)
        torch.manual_seed(0), np.random.seed(0)
        pipe.train_async(
            opt, params, opt.init(params), (seen.append(shuffled()) or seen[-1] for _ in range(4))
        )

    def shuffled():
        return torch.randperm(8).double() + np.random.rand()

    seen = []
    simulate(run, 2)
    torch.manual_seed(0), np.random.seed(0)
    assert sorted(x.tolist() for x in seen) == sorted([shuffled().tolist() for _ in range(4)] * 2)


def test_one_key_gives_the_libraries_unrelated_bits():
    def loss_fn(params, x):
        return (params["w"] * x).mean(), (torch.randint(2**16, (8,)), np.random.randint(2**16, size=8))

    ours, numpys = ps.evaluate(loss_fn, has_aux=True)({"w": t(1)}, t(1), key=0)[1]
    assert not set(ours.tolist()) & set(numpys.tolist())


def test_a_rank_on_its_own_draws_as_plain_torch_does():
    def loss_fn(params, x):
        return F.dropout(params["w"] * x).mean() * np.random.rand()

    torch.manual_seed(0), np.random.seed(0)
    expected = loss_fn({"w": t(2)}, torch.arange(64.0))
    torch.manual_seed(0), np.random.seed(0)
    assert_close(ps.value_and_grad(loss_fn)({"w": t(2)}, torch.arange(64.0))[0], expected)


def test_holders_and_draws_on_real_processes():
    hold, read = nested("packed", "slots")
    x, w = torch.randn(6, 3, dtype=torch.float64), torch.randn(3, dtype=torch.float64)

    def loss_fn(params, batch):
        return (read(batch) @ params["w"]).square().mean(), [draw() for _, draw in SOURCES.values()]

    def run(backend):
        for seed, _ in SOURCES.values():
            seed(0)
        batch = ps.Microbatches(map(hold, x[:5].split(2))) if backend.rank else hold(x[5:])
        params = ps.shard({"w": w}, backend, zero=3)
        grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=10**9, has_aux=True)
        with pytest.raises(ValueError, match=r"ps\.Microbatches"):
            grad_fn(params, ["a", "b"] if backend.rank else batch)
        (_, draws), grads = grad_fn(params, batch)
        return ps.unshard(grads, backend)["w"], draws, [draw() for _, draw in SOURCES.values()]

    first, second = ps.launch(run, ranks=2)
    assert_close([first[0], second[0]], [torch.func.grad(lambda w: (x @ w).square().mean())(w)] * 2)
    assert len({x for draws in first[1] + second[1] for x in draws}) == 12
    assert first[2] == second[2]
