"""A dry run against real ones: its transfers, memory and FLOPs; and what it costs itself."""

import cProfile
import gc
import pstats
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import purescale as ps
from benchmarks.dry_run import llama_70b
from benchmarks.harness import Options
from tests.helpers import simulate
from tests.planning.jobs import EXPERTS, LAYOUTS, initial, train

QUICK = ["level 3, from meta", "1f1b"]


def most_in_sweeps(layouts):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.exhaustive) for name in layouts]


def recorded(backend, layout):
    train(backend, layout, steps=2 if "schedule" in layout else 3)
    return backend.record


@pytest.mark.parametrize("name", most_in_sweeps(LAYOUTS | EXPERTS))
def test_transfers_are_the_simulated_engines(name):
    layout = (LAYOUTS | EXPERTS)[name]
    expected = ps.launch(recorded, layout, ranks=4, engine="simulated")
    for rank in (3,) if name in QUICK else range(4):
        records = ps.dry_run(recorded, layout, ranks=4, rank=rank).record, expected[rank]
        if name in EXPERTS:
            records = [[x._replace(bytes=x.kind != "all_to_all" and x.bytes) for x in own] for own in records]
        assert records[0] == records[1]


def batch_norm_with_sgd(backend):
    torch.manual_seed(0)
    apply, params = ps.functional(nn.Sequential(nn.Conv2d(3, 1024, 3), nn.BatchNorm2d(1024)))
    params, buffers, opt = ps.shard(params, backend), apply.buffers, ps.optim.sgd(0.1, momentum=0.9)

    def loss_fn(params, buffers, x):
        y, buffers = apply.with_buffers(params, buffers, x)
        return ps.Mean(y.sum(), len(x)), buffers

    _, grads, _ = ps.value_and_grad(loss_fn, backend)(params, torch.randn(2, 3, 6, 6), buffers=buffers)
    ps.unshard(ps.step(opt, params, opt.init(params), grads, backend)[0], backend)
    return backend.record


def gpt2_with_a_mask(backend):
    transformers, tokens = pytest.importorskip("transformers"), torch.randint(512, (4, 64))
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=512)
    apply, params = ps.functional(transformers.GPT2LMHeadModel(config))
    grad_fn = ps.value_and_grad(lambda p, x: apply(p, x, attention_mask=x >= 0, labels=x).loss, backend)
    grad_fn(ps.shard(params, backend), tokens)
    return backend.record


def asynchronous(backend):
    model, opt = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), ps.optim.sgd(0.1, momentum=0.9)
    schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=2, updates=3)
    pipe = ps.pipeline(ps.split(model, at="2"), lambda y, _: y.mean(), schedule, backend)
    params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
    torch.manual_seed(0)
    batches = (torch.randint(9, (16, 128)).float() for _ in range(3))
    pipe.train_async(opt, params, opt.init(params), batches)
    return backend.record


@pytest.mark.parametrize(
    "job", [batch_norm_with_sgd, asynchronous, pytest.param(gpt2_with_a_mask, marks=pytest.mark.exhaustive)]
)
def test_other_jobs_transfers(job):
    assert ps.dry_run(job, ranks=2, rank=1).record == simulate(job, 2)[1]


@pytest.mark.exhaustive
def test_llama_70b_on_a_thousand_ranks():
    (row,) = llama_70b(Options()).rows
    assert 0 < max(row["peak MiB"]) < 1500


def allocated_peaks(backend, layouts):
    """By the events of torch's own allocator."""
    peaks = []
    for layout in layouts:
        with torch.profiler.profile(profile_memory=True) as profiler:
            train(backend, layout, 128, 128)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        peaks.append(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")))
        gc.collect()
    return peaks


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [LAYOUTS["offload"]]),
        pytest.param(4, [*LAYOUTS.values(), *EXPERTS.values()], marks=pytest.mark.exhaustive),
    ],
)
def test_the_peak_is_that_of_a_real_run(ranks, layouts):
    engine = {"engine": "simulated"} if ranks == 1 else {}  # Simulated peers would add their copies.
    measured = ps.launch(allocated_peaks, layouts, ranks=ranks, **engine)
    for rank in {0, ranks - 1}:
        peaks = [ps.dry_run(train, x, 128, 128, ranks=ranks, rank=rank).peak_bytes for x in layouts]
        for layout, peak, real in zip(layouts, peaks, measured[rank], strict=True):
            assert peak == pytest.approx(real, rel=0.03 if layout in EXPERTS.values() else 0.01), layout


def mlp_steps(backend, width, zero=3, steps=1, around_last=None):
    with ps.meta_parameters():
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))
    apply, params = ps.functional(model)
    params, opt = ps.shard(params, backend, zero=zero, init=initial), ps.optim.adamw()
    opt = ps.optim.chain(ps.optim.clip_by_global_norm(1.0), opt)
    state, grad_fn = opt.init(params), ps.value_and_grad(lambda p, x: 2 * apply(p, x).mean(), backend)

    def step():
        nonlocal params, state
        grads = grad_fn(params, torch.randn(16, width))[1]
        params, state = ps.step(opt, params, state, grads, backend, donate=True)

    for _ in range(steps):
        step()
    return around_last and around_last(step)


def test_memory_goes_by_what_it_holds():
    """The model has 4 TiB of weights, and one layer is larger than the machine's memory."""
    report, whole = ps.dry_run(mlp_steps, 2**19, 0, 2, ranks=8), 4 * 4 * 2**38
    expected = {"weights": whole, "state": 2 * whole, "activations": 0, "buffers": 0}
    assert {role: report.memory[role] for role in expected} == pytest.approx(expected, abs=whole / 100)
    assert whole <= report.memory["gradients"] <= 2 * whole  # A sum may lie beside autograd's gradient.
    assert ["weights", "4.00", "TiB"] in map(str.split, str(report).splitlines())
    report = ps.dry_run(train, LAYOUTS["level 3, from meta"], 64, 4096, ranks=8)
    assert report.memory["activations"] > 0.9 * report.peak_bytes


def test_flops_are_those_of_plain_torch():
    model, tokens = ps.models.language_model(vocabulary=64, width=64, layers=2), torch.zeros(4, 96).long()
    with FlopCounterMode(display=False) as counter, nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model(tokens)

    def forward(backend):
        with torch.inference_mode():
            model(tokens)

    assert ps.dry_run(forward, ranks=1).flops == counter.get_total_flops()
    # Forward, and two products in backward but for the first layer's input.
    one, two = (ps.dry_run(mlp_steps, 512, 3, steps, ranks=8).flops for steps in (1, 2))
    assert two - one == 11 * 2 * 16 * 512**2


def test_a_step_costs_the_same_at_a_thousand_ranks():
    def calls(step):
        (profile := cProfile.Profile()).runcall(step)
        return pstats.Stats(profile).total_calls

    few, many = (ps.dry_run(mlp_steps, 4096, 3, 2, calls, ranks=ranks).result for ranks in (8, 1024))
    assert many <= 1.1 * few


def test_small_messages_do_not_grow_with_the_ranks():
    def sent(ranks, steps):
        record = ps.dry_run(mlp_steps, 1024, 3, steps, ranks=ranks).record
        return sum(x.bytes for x in record if not x.label.startswith(("gather", "reduce")))

    # An all-reduce sends 2 * (ranks - 1) / ranks of its size.
    assert sent(1024, 3) - sent(1024, 2) <= 8 / 7 * (sent(8, 3) - sent(8, 2))


def test_a_steady_step_waits_for_one_vote():
    def run(backend):
        def waits(step):
            start = len(backend.record)
            step()
            return [(x.phase, x.label) for x in backend.record[start:] if x.kind == "all_reduce"][:-2]

        return mlp_steps(backend, 8, 3, 2, waits)

    # The count, and the norm at the end, stay on the device. The step's vote is read beside the closing one.
    assert simulate(run, 2)[0] == [
        *[("start", "loss"), ("wait", "loss")],
        *[("wait", "when"), ("start", "end of call"), ("wait", "end of call")],
        ("start", "when"),
    ]


READS = {
    "item": lambda loss: loss.item(),
    "if": lambda loss: 1 if loss > 0 else 0,
    "tolist": lambda loss: loss.tolist(),
    "numpy": lambda loss: loss.detach().numpy(),
    "print": lambda loss: print(loss),
    "format": lambda loss: f"{loss:.3f}",
    "mask": lambda loss: loss[None][loss[None] > 0],
    "size": lambda loss: torch.zeros(loss.long()),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("where", ["in the loss", "in an evaluation", "after"])
def test_reading_a_value_is_refused_by_its_line(name, where):
    def run(backend):
        def loss_fn(params, x):
            loss = (x * params["w"]).mean()
            if where != "after":
                READS[name](loss)
            return loss

        make = ps.evaluate if where != "in the loss" else ps.value_and_grad
        result = make(loss_fn, backend)(ps.shard({"w": torch.ones(4)}, backend), torch.ones(2, 4))
        if where == "after":
            READS[name](result)

    line = READS[name].__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf'test_dry_run.py, line {line}, reads .* `"{name}": lambda'):
        ps.dry_run(run, ranks=2)


def test_values_that_need_no_data_are_right():
    def run(backend):
        positions = torch.arange(100_000)
        assert torch.rand([]) < 1 and torch.ones_like(torch.randn(100_000), dtype=torch.bool).all()
        assert torch.ones(4, 10_000).cumsum(1).sub(1).long()[3, -1] == 9_999  # As OPT finds its positions.
        nn.functional.one_hot(torch.randn(3, 5).argmax(1), 5)
        return int(positions.diff().sum()), backend.all_gather_object("x"), ps.latest_step("nowhere", backend)

    assert ps.dry_run(run, ranks=3, rank=1).result == (99_999, ["x"] * 3, None)


def test_the_callers_tensors_and_generator_stay_as_they_were():
    weight, state = torch.ones(3), torch.get_rng_state()
    report = ps.dry_run(lambda _, weight: (weight.add_(torch.randn(3)), 2 * weight)[1], weight, ranks=2)
    assert weight.tolist() == [1, 1, 1]
    assert torch.equal(torch.get_rng_state(), state)
    assert (report.result.is_meta, report.result.shape) == (True, (3,))


def test_an_error_on_another_stage_ends_the_run():
    def run(backend):
        stages = [ps.Stage(lambda params, x: params["w"] * x, ["w"]), ps.Stage(lambda _, x: x, [])]
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda y, _: y.mean() * y.max().item(), schedule, backend)
        params = ps.shard({"w": torch.ones(2)}, backend, placement=pipe.param_placement)
        pipe.value_and_grad(params, torch.ones(4, 2))

    with pytest.raises(ValueError, match=r"y\.max\(\)\.item\(\)") as caught:
        ps.dry_run(run, ranks=2)
    assert "on rank 1" in caught.value.__notes__[-1]


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match=r"1024 ranks, and \{'pipe': 8, 'data': 100\}"):
        ps.dry_run(lambda backend: backend.mesh(pipe=8, data=100), ranks=1024)
    with pytest.raises(ValueError, match="ranks must be a whole number from 1, not 0"):
        ps.dry_run(print, ranks=0)
    with pytest.raises(ValueError, match="no rank 8 among 8"):
        ps.dry_run(print, ranks=8, rank=8)
    with pytest.raises(ValueError, match=r"ps\.save needs tensors' values"):
        ps.dry_run(lambda backend: ps.save(tmp_path, {"w": torch.ones(2)}, backend, step=0), ranks=2)
    assert not any(tmp_path.iterdir())
