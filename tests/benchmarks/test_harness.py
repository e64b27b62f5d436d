import pytest
import torch

import purescale as ps
from benchmarks.harness import Options, Trace, comparison, peak_bytes, take_turns
from benchmarks.harness.comparison import choose, require_same_loss


def test_contenders_take_turns_in_one_order_on_every_rank():
    def run(backend):
        calls = []

        def contender(name, loss):
            return lambda number: calls.append((number, name)) or loss

        local, last = torch.tensor(float(backend.rank)), 7.0 if backend.rank else None
        contenders = {"local": contender("local", local), "last": contender("last", last)}
        return calls, take_turns(backend, contenders, 6)

    (calls, traces), other = ps.launch(run, ranks=2, engine="simulated")
    assert (calls, traces) == other
    assert [number for number, _ in calls] == sorted([*range(6), *range(6)])
    assert {name for _, name in calls[::2]} == {"local", "last"}
    assert (traces["local"].losses, traces["last"].losses) == ([0.5] * 6, [7.0] * 6)


@pytest.mark.parametrize("losses", [[3.0, 2.1, 1.0], [3.0, float("nan"), 1.0], [3.0, None, 1.0]])
def test_no_time_counts_for_another_loss(losses):
    traces = {"peer": Trace([], [3.0, 2.0, 1.0]), "close": Trace([], [3.0, 2.001, 1.0])}
    require_same_loss(traces, 1e-3)
    with pytest.raises(ValueError, match=r"No time counts.*wrong"):
        require_same_loss(traces | {"wrong": Trace([], losses)}, 1e-3)


def test_an_unstable_job_must_still_begin_alike_and_stay_finite():
    peer = {"peer": Trace([], [3.0, 2.0, 1.0])}
    require_same_loss(peer | {"drifts": Trace([], [3.0, 2.0, 1.5])}, 1e-3, 2)
    for losses in [3.0, 2.1, 1.0], [3.0, 2.0, float("inf")]:
        with pytest.raises(ValueError, match="No time counts"):
            require_same_loss(peer | {"wrong": Trace([], losses)}, 1e-3, 2)


def test_rows_leave_out_the_warm_up_and_a_stall(monkeypatch):
    losses = [1.0] * 16
    traces = {"base": Trace([9.0] + [0.4] * 15, losses), "fast": Trace([9.0, 5.0] + [0.1] * 14, losses)}
    monkeypatch.setattr(comparison.ps, "launch", lambda *args, ranks: [traces])
    rules = {"ranks": 2, "baseline": "base", "items": 10, "steps": 15, "warmup": 1}
    _, fast = comparison.compare(dict.fromkeys(traces), Options(memory=False), **rules)
    assert fast["step, ms"] == pytest.approx(100)
    assert fast["words a second"] == pytest.approx({"mean": 100, "std": 0})
    assert fast["speed ratio"] == pytest.approx({"mean": 4, "std": 0})


def test_only_keeps_the_baseline():
    contenders = dict.fromkeys(["floor", "DDP", "FSDP2"])
    assert list(choose(contenders, "fsdp", "floor")) == ["floor", "FSDP2"]
    with pytest.raises(ValueError, match="floor; DDP; FSDP2"):
        choose(contenders, "horovod", "floor")


def test_peak_counts_what_a_step_has_freed():
    def setup(backend):
        held = torch.ones(50 * 2**18)
        return lambda number: torch.ones(100 * 2**18)[0].item() + held[0].item()

    (peak,) = peak_bytes(setup, ranks=1)
    assert 145 < peak / 2**20 < 165


def test_contenders_apart_run_once_each_for_time_and_memory(monkeypatch):
    runs = iter([[(Trace([9.0, 0.4, 0.4], [1.0] * 3), 2**20)], [(Trace([9.0, 0.1, 0.1], [1.0] * 3), 2**22)]])
    monkeypatch.setattr(comparison.ps, "launch", lambda *args, ranks: next(runs))
    rules = {"ranks": 1, "baseline": "base", "items": 10, "steps": 2, "warmup": 1, "apart": True}
    base, fast = comparison.compare(dict.fromkeys(["base", "fast"]), Options(), **rules)
    assert (base["peak MiB"], fast["peak MiB"]) == ([1], [4])
    assert fast["speed ratio"] == pytest.approx({"mean": 4, "std": 0})
