"""Every schedule and layout gives what one process computes."""

import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import purescale as ps
from purescale.testing import synchronous_schedules
from tests.helpers import simulate, swept
from tests.pipelining.helpers import (
    assert_exact,
    in_one_process,
    in_pipeline,
    joined,
    layers,
    masked_error,
    noise,
    rows,
    t,
)

KINDS = [kind for kind in ps.schedules.KINDS if kind != "ampnet"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def check(stages, loss_fn, schedule, params, batch, **options):
    expected = in_one_process(stages, loss_fn, params, batch)
    run = lambda backend: in_pipeline(backend, stages, loss_fn, schedule, params, batch, **options)  # noqa: E731
    for found in simulate(run, schedule.devices):
        assert_exact(found, expected)
    return found


def padded(stages, schedule):
    """The stages, followed by as many without parameters as the schedule needs."""
    return stages + [ps.Stage(lambda _, x: x, [])] * (schedule.stages - len(stages))


@each_kind
@pytest.mark.parametrize(("sizes", "counts"), [((1, 3), (1, 7)), swept(range(1, 5), range(1, 10))])
def test_named_kinds_at_every_size(kind, sizes, counts):
    def run(backend, schedules, stages, params, expected):
        pipes = [ps.pipeline(stages, masked_error, schedule, backend) for schedule in schedules]
        placed = ps.shard(params, backend, placement=pipes[0].param_placement)
        for pipe in pipes:
            loss, grads = pipe.value_and_grad(placed, batch)
            assert_exact(flat(loss, ps.unshard(grads, backend)), expected)

    def flat(loss, grads):
        return torch.cat([loss[None], *(grads[name].flatten() for name in sorted(grads))])

    batch = rows(11)
    for devices in sizes:
        schedules = [ps.schedule_microbatches(kind, devices=devices, microbatches=n) for n in counts]
        stages, params = layers(schedules[0].stages, tied=True)
        expected = flat(*in_one_process(stages, masked_error, params, batch))
        ps.launch(run, schedules, stages, params, expected, ranks=devices, engine="simulated")


@given(
    schedule=synchronous_schedules(max_devices=3, max_stages=5),
    zero=st.integers(0, 3),
    offload=st.booleans(),
    counts=st.lists(st.integers(0, 6), min_size=1, max_size=2).filter(any),
)
def test_any_schedule_on_any_mesh(schedule, zero, offload, counts):
    stages, params = layers(schedule.stages, tied=True)
    steps = [[rows(count + step, seed) for seed, count in enumerate(counts)] for step in range(2)]
    results = [in_one_process(stages, masked_error, params, joined(batches)) for batches in steps]

    def run(backend):
        mesh = backend.mesh(data=len(counts), pipe=schedule.devices)
        pipe = ps.pipeline(stages, masked_error, schedule, mesh)
        placed = ps.shard(params, mesh, placement=pipe.param_placement, zero=zero, offload=offload)
        # The second call posts its receives ahead, and follows the learnt plans.
        for batches, expected in zip(steps, results, strict=True):
            loss, grads = pipe.value_and_grad(placed, batches[mesh["data"].rank])
            assert_exact((loss, ps.unshard(grads, mesh)), expected)
        assert_exact(pipe.evaluate(placed, batches[mesh["data"].rank]), expected[0])

    simulate(run, len(counts) * schedule.devices)


@given(synchronous_schedules())
def test_a_device_holds_the_activations_that_simulate_says(schedule):
    def run(backend):
        held, counts = [], []

        def fn(params, x, name):
            inner = torch.tanh(x)
            held.append(weakref.ref(inner.untyped_storage()))
            counts.append(sum(reference() is not None for reference in held))
            return inner @ params[name]

        names = [f"w{n}" for n in range(schedule.stages)]
        stages = [ps.Stage(lambda params, x, name=name: fn(params, x, name), [name]) for name in names]
        params = {name: noise(3, 3, seed=0) for name in names}
        in_pipeline(backend, stages, lambda y, _: y.mean(), schedule, params, noise(4, 3, seed=1))
        assert not any(reference() for reference in held)
        return max(counts)

    gc.disable()  # Memory must not wait for a collection.
    try:
        assert tuple(simulate(run, schedule.devices)) == ps.simulate(schedule).peak_activations
    finally:
        gc.enable()


def test_a_tied_weight_counts_once_in_the_norm():
    stages = [
        ps.Stage(lambda p, x: x * (3 * p["a"] + 5 * p["tied"]), ["a", "tied"]),
        ps.Stage(lambda p, x: x + 4 * p["b"] + 7 * p["tied"], ["b", "tied"]),
    ]
    opt = ps.optim.chain(ps.optim.clip_by_global_norm(6.5), ps.optim.sgd(1.0))

    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda y, _: y.mean(), schedule, backend)
        params = ps.shard({"a": t(0), "b": t(0), "tied": t(0)}, backend, placement=pipe.param_placement)
        _, grads = pipe.value_and_grad(params, t(1, 1))
        moved, _ = ps.step(opt, params, opt.init(params), grads, backend)
        return ps.global_norm(grads, backend), ps.unshard(moved, backend)

    for norm, moved in simulate(run, 2):
        assert norm == pytest.approx(13)
        torch.testing.assert_close(moved, {"a": t(-1.5), "b": t(-2), "tied": t(-6)}, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["gpipe", "zb_v"])
def test_shapes_change_with_each_step_and_microbatch(kind):
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=3)
    # The number of tokens that are kept depends on the data.
    first = ps.Stage(lambda p, x: (F.embedding(x[x > 2], p["table"]), F.embedding(x, p["table"])), ["table"])
    last = ps.Stage(lambda p, x: ((x[0] @ p["w"]).square().sum() + x[1].sum(), len(x[1])), ["w"])
    stages = [*padded([first], schedule)[:-1], last]
    params = {"table": noise(7, 4, seed=0), "w": noise(4, 4, seed=1)}
    loss_fn = lambda y, _: ps.Mean(*y)  # noqa: E731

    def run(backend):
        pipe = ps.pipeline(stages, loss_fn, schedule, backend)
        placed = ps.shard(params, backend, placement=pipe.param_placement)
        for seed, shape in enumerate([(8, 5), (8, 9), (8, 2), (2, 6), (3, 4), (8, 300), (8, 1)]):
            batch = torch.randint(7, shape, generator=torch.Generator().manual_seed(seed))
            loss, grads = pipe.value_and_grad(placed, batch)
            assert_exact((loss, ps.unshard(grads, backend)), in_one_process(stages, loss_fn, params, batch))

    simulate(run, 2)


@pytest.mark.each_once
@each_kind
@pytest.mark.parametrize("frozen", [None, "a"])
def test_stages_pass_anything(kind, frozen):
    Pair = namedtuple("Pair", "left right")

    @dataclass
    class Box:
        value: torch.Tensor
        note: str

    def first(params, batch):
        y = batch["x"] @ params["a"]
        return {
            "turned": y.T,
            "mask": batch["keep"].long(),
            "nothing": None,
            "pair": Pair(y, Box(y * 2, "hi")),
        }

    def second(params, x):
        assert (x["nothing"], x["pair"].right.note, x["mask"].dtype) == (None, "hi", torch.int64)
        y = (x["turned"].T.view(-1) * x["mask"].view(-1)).view(-1, 3)
        wanted = x["mask"][:, :1] > 0
        if wanted.any():
            y = y + x["pair"].right.value.relu_() * wanted
        return y @ params["b"]

    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=6)
    stages = padded([ps.Stage(first, ["a"]), ps.Stage(second, ["b"])], schedule)
    params, batch = {"a": noise(3, 3, seed=0), "b": noise(3, 3, seed=1)}, rows(6)
    assert 0 < batch["keep"][:, 0].sum() < 6
    loss, grads = in_one_process(stages, masked_error, params, batch)
    if frozen:
        grads["a"].zero_()
    for found in simulate(
        lambda b: in_pipeline(b, stages, masked_error, schedule, params, batch, frozen=frozen), 2
    ):
        assert_exact(found, (loss, grads))


def test_both_results_of_one_operation_count_in_a_split_backward():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w, x):
            ctx.save_for_backward(w, x)
            return w * x, 2 * w * x

        @staticmethod
        def backward(ctx, first, second):
            w, x = ctx.saved_tensors
            return ((first + 2 * second) * x).sum(0, keepdim=True), (first + 2 * second) * w

    stages = [ps.Stage(lambda p, x: x * p["v"], ["v"]), ps.Stage(lambda p, x: Both.apply(p["w"], x), ["w"])]
    schedule = ps.schedule_microbatches("zb_h1", devices=2, microbatches=2)
    _, grads = check(
        stages, lambda y, _: (y[0] + 10 * y[1]).mean(), schedule, {"v": t(1), "w": t(5)}, t(1, 1)
    )
    assert grads["w"] == 21


@each_kind
def test_an_auxiliary_loss_passes_through_a_stage_without_parameters(kind):
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=3)
    stages = padded([ps.Stage(lambda p, x: (p["w"] * x, p["w"].square().sum() / 2), ["w"])], schedule)
    _, grads = check(stages, lambda y, _: y[0].mean() + y[1], schedule, {"w": t(3)}, t(1, 2, 3, 6))
    assert_exact(grads["w"], t(3 + 3))


def test_a_stage_hands_on_its_weight_and_its_input():
    stages = [
        ps.Stage(lambda p, x: (x["x"] @ p["a"], p["a"]), ["a"]),
        ps.Stage(lambda p, x: x, []),
        ps.Stage(lambda p, x: x[0] @ x[1].T, []),
    ]
    schedule = ps.schedule_microbatches("zb_h1", devices=3, microbatches=2)
    for offload in (False, True):
        check(stages, masked_error, schedule, {"a": noise(3, 3, seed=0)}, rows(5), offload=offload)


def test_receives_are_posted_ahead_and_nothing_is_sent_twice():
    stages, params = layers(2)

    def run(backend):
        pipe = ps.pipeline(
            stages, masked_error, ps.schedule_microbatches("gpipe", devices=2, microbatches=4), backend
        )
        placed = ps.shard(params, backend, placement=pipe.param_placement)
        pipe.value_and_grad(placed, rows(8))
        backend.record.clear()
        pipe.value_and_grad(placed, rows(8))
        return [
            (event.phase, int(event.label.split()[1]))
            for event in backend.record
            if "activation" in event.label
        ]

    _, received = simulate(run, 2)
    assert received.count(("start", 1)) == 2  # A description and a payload.
    assert received.index(("start", 1)) < received.index(("wait", 0))
