import math
import subprocess
import sys

import optree
import pytest
from hypothesis import given
from hypothesis import strategies as st

import purescale as ps
from purescale.schedules import KINDS, Costs, lower_bound, schedule_microbatches, simulate, validate

SYNCHRONOUS = [kind for kind in KINDS if kind not in ("auto", "ampnet")]

# Qi et al., Zero Bubble Pipeline Parallelism (arXiv 2401.10241): profiled costs in microseconds from table 9,
# and the bubble rates of 1F1B, ZB-H1 and ZB-H2 from table 5.
PUBLISHED = [
    (8, 24, Costs(18522, 18086, 9337, 601), (0.2431, 0.1585, 0.1083)),
    (8, 64, Costs(18546, 18097, 9321, 762), (0.1240, 0.0674, 0.0444)),
    (8, 32, Costs(29802, 29428, 19530, 577), (0.1898, 0.1045, 0.0559)),
    (16, 48, Costs(11347, 11248, 8132, 377), (0.2552, 0.1397, 0.0672)),
    (16, 128, Costs(11325, 11308, 8109, 378), (0.1251, 0.0576, 0.0266)),
    (32, 128, Costs(10408, 10204, 7703, 408), (0.2168, 0.1106, 0.0490)),
]


def timeline(kind, devices, microbatches, costs=None, **options):
    return simulate(schedule_microbatches(kind, devices=devices, microbatches=microbatches, **options), costs)


@pytest.mark.parametrize(("devices", "microbatches", "costs", "rates"), PUBLISHED)
def test_published_bubble_rates(devices, microbatches, costs, rates):
    for kind, rate in zip(("1f1b", "zb_h1", "zb_h2"), rates, strict=True):
        events = timeline(kind, devices, microbatches, costs).events
        first = {event.device: event.start for event in reversed(events)}
        # The paper divides by the longest span of any one device, not by the makespan.
        span = max(event.end - first[event.device] for event in events)
        assert 1 - microbatches * sum(costs[:3]) / span == pytest.approx(rate, abs=1e-4)


@pytest.mark.parametrize("kind", SYNCHRONOUS)
def test_every_small_size_is_valid(kind):
    any_stages = kind in ("interleaved_1f1b", "looped_bfs", "zb_h1")
    for devices in range(1, 6):
        for microbatches in range(1, 3 * devices + 4):
            for stages in (1, 2, 3) if any_stages else (2 if "v" in kind.split("_") else 1,):
                schedule = schedule_microbatches(
                    kind, devices=devices, microbatches=microbatches, stages_per_device=stages
                )
                validate(schedule)
                sizes = schedule.devices, schedule.stages, schedule.microbatches, schedule.updates
                assert sizes == (devices, devices * stages, microbatches, 0)


@given(st.sampled_from(SYNCHRONOUS), st.integers(6, 16), st.integers(1, 50))
def test_larger_sizes_are_valid(kind, devices, microbatches):
    schedule = schedule_microbatches(kind, devices=devices, microbatches=microbatches)
    validate(schedule)
    assert schedule.microbatches == microbatches


def test_default_placements():
    placements = {k: schedule_microbatches(k, devices=2, microbatches=1).placement for k in KINDS[:-1]}
    assert placements.pop("interleaved_1f1b") == placements.pop("looped_bfs") == (0, 1, 0, 1)
    assert placements.pop("zb_v") == placements.pop("v_half") == placements.pop("dualpipe_v") == (0, 1, 1, 0)
    assert set(placements.values()) == {(0, 1)}


@given(st.integers(1, 9), st.integers(1, 20), st.floats(0.1, 9), st.floats(0.1, 9))
def test_gpipe_and_1f1b_give_the_closed_form(p, m, forward, backward):
    for kind in ("gpipe", "1f1b"):
        bubble = timeline(kind, p, m, Costs(forward, backward, backward)).bubble
        assert bubble == pytest.approx((p - 1) / (m + p - 1), abs=1e-12)


@given(st.integers(1, 8), st.integers(1, 20))
def test_peaks_follow_theory(p, m):
    assert timeline("gpipe", p, m).peak_activations == (m,) * p
    assert timeline("looped_bfs", p, m).peak_activations == (2 * m,) * p
    assert timeline("1f1b", p, m).peak_activations == tuple(min(p - d, m) for d in range(p))
    assert timeline("zb_h1", p, m).peak_activations == (min(p, m),) * p
    assert timeline("zb_h2", p, m).peak_activations == (min(2 * p - 1, m),) * p
    assert max(timeline("zb_v", p, m).peak_activations) == 2 * min(p, m)
    assert max(timeline("v_half", p, m).peak_activations) == 2 * min(math.ceil((p + 1) / 2), m)
    assert timeline("interleaved_1f1b", p, 3 * p).peak_activations == tuple(
        3 * p - 1 - 2 * d for d in range(p)
    )


@pytest.mark.parametrize("p", [*range(3, 11), 17])
def test_idle_times_follow_theory(p):
    m = 4 * p
    assert timeline("interleaved_1f1b", p, m).makespan == 6 * m + 3 * (p - 1)
    assert timeline("dualpipe_v", p, m).peak_activations == (2 * p + 1,) * p
    assert timeline("zb_v", p, m).makespan == timeline("dualpipe_v", p, m).makespan == 6 * m + p - 1
    half = schedule_microbatches("v_half", devices=p, microbatches=m)
    peak = max(simulate(half).peak_activations)
    assert simulate(half).makespan == 6 * m + 6 * p - 3 * peak - 1 == lower_bound(half, max_activations=peak)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 7))
def test_ampnet_is_one_long_1f1b_with_updates(devices, microbatches, updates):
    schedule = schedule_microbatches("ampnet", devices=devices, microbatches=microbatches, updates=updates)
    validate(schedule)
    assert (schedule.microbatches, schedule.updates) == (microbatches, updates)
    flushless = schedule_microbatches("1f1b", devices=devices, microbatches=microbatches * updates)
    for stage, row in enumerate(schedule.actions):
        assert tuple(action for action in row if action.kind != "U") == flushless.actions[stage]
        for update in range(updates):
            assert row[row.index(("U", stage, update)) - 1] == ("B", stage, (update + 1) * microbatches - 1)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("1f2b", {}, ValueError, "use one of gpipe, 1f1b"),
        ("gpipe", {"devices": 0}, ValueError, "devices must be at least 1, not 0"),
        ("auto", {"microbatches": -2}, ValueError, "microbatches must be at least 1"),
        ("gpipe", {"devices": 2.0}, TypeError, "devices must be a whole number"),
        ("gpipe", {"microbatches": True}, TypeError, "microbatches must be a whole number"),
        ("looped_bfs", {"stages_per_device": 0}, ValueError, "stages_per_device must be at least 1"),
        ("1f1b", {"stages_per_device": 2}, ValueError, "for 2, use one of interleaved_1f1b"),
        ("auto", {"stages_per_device": 3}, ValueError, "takes stages_per_device=1 or 2"),
        ("ampnet", {}, ValueError, "pass updates=N"),
        ("ampnet", {"updates": 0}, ValueError, "updates must be at least 1"),
        ("1f1b", {"updates": 2}, ValueError, "or use ampnet"),
        ("1f1b", {"max_activations": 3}, ValueError, "raise it to 4, or use the kind 'auto'"),
        ("auto", {"max_activations": 0}, ValueError, "max_activations must be at least 1"),
        ("auto", {"max_activations": 1, "stages_per_device": 2}, ValueError, "allow at least 2"),
        ("auto", {"costs": Costs(forward=[1, 2])}, ValueError, "give one number, or 4"),
        (
            "gpipe",
            {"microbatches": 1_250_001},
            ValueError,
            "10,000,008 actions, past the limit of 10,000,000",
        ),
        ("auto", {"devices": 10**12}, ValueError, "past the limit"),
        ("ampnet", {"updates": 10**9}, ValueError, "past the limit"),
    ],
)
def test_bad_requests_say_what_would_work(kind, options, error, message):
    with pytest.raises(error, match=message):
        schedule_microbatches(kind, **{"devices": 4, "microbatches": 8, **options})


def test_schedules_and_costs_are_pytrees():
    schedule = ps.schedule_microbatches("zb_v", devices=2, microbatches=3)
    assert optree.tree_map(lambda leaf: leaf, schedule) == schedule
    assert optree.tree_map(lambda time: 2 * time, ps.Costs([1, 2], link=3)) == ps.Costs([2, 4], 2, 2, 6)


def test_nothing_heavy_is_imported():
    program = (
        "import sys, purescale as ps; from purescale.cli import main;"
        "ps.simulate(ps.schedule_microbatches('auto', devices=2, microbatches=4));"
        "main(['schedule', 'zb_v']);"
        "sys.exit(str({'torch', 'numpy', 'optree', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == "set()\n"
