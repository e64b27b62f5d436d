from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from purescale.schedules import Action, Costs, Schedule, lower_bound, schedule_microbatches, search, simulate
from purescale.testing import synchronous_schedules
from tests.schedules.helpers import costs_for, written

RAMP = [26, 24, 22, 20, 20, 18, 16, 14]


def auto(devices, microbatches, stages, limit, costs):
    return schedule_microbatches(
        "auto",
        devices=devices,
        microbatches=microbatches,
        stages_per_device=stages,
        max_activations=limit,
        costs=costs,
    )


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(search, "_BUDGET", 10_000)
    monkeypatch.setattr(search, "_SAVING_BUDGET", 2_000)


@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 2), st.data())
def test_auto_fits_and_lies_between_the_bound_and_the_named_kinds(small_budget, p, m, stages, data):
    limit, costs = data.draw(st.integers(stages, 3 * p * stages)), data.draw(costs_for(p * stages))
    schedule = auto(p, m, stages, limit, costs)
    timeline = simulate(schedule, costs)
    assert schedule.placement == (*range(p), *reversed(range(p)))[: p * stages]
    assert schedule.microbatches == m
    assert max(timeline.peak_activations) <= limit
    assert lower_bound(schedule, costs, max_activations=limit) <= timeline.makespan
    for kind in ["gpipe", "1f1b", "zb_h1", "zb_h2"] if stages == 1 else ["zb_v", "v_half", "dualpipe_v"]:
        named = simulate(schedule_microbatches(kind, devices=p, microbatches=m), costs)
        assert timeline.makespan <= named.makespan or max(named.peak_activations) > limit


def test_auto_picks_dualpipe_v_where_it_is_shortest(small_budget):
    expected = schedule_microbatches("dualpipe_v", devices=2, microbatches=6)
    assert auto(2, 6, 2, 5, Costs(6, 8, 9, 0)) == expected


# Each optimum was proven with OR-Tools' CP-SAT. No named kind reaches any of them.
@pytest.mark.parametrize(
    ("sizes", "costs", "optimum"),
    [
        ((3, 6, 2, 6), Costs(5, 6, 4, 1), 198),
        ((4, 8, 2, 16), Costs(5, 6, 4, 1), 258),
        ((4, 8, 2, 16), Costs(5, 5, 5, 5), 270),
        ((8, 16, 1, 16), Costs(RAMP, RAMP, [16, 14, 14, 12, 12, 10, 10, 8], 6), 1088),
    ],
)
def test_auto_finds_known_optima_and_the_bound_proves_them(sizes, costs, optimum):
    schedule = auto(*sizes, costs)
    assert simulate(schedule, costs).makespan == optimum
    assert lower_bound(schedule, costs, max_activations=sizes[3]) == optimum


@settings(max_examples=8)
@given(costs_for(2, least=1), st.integers(1, 2))
def test_auto_equals_trying_every_schedule(small_budget, costs, limit):
    def rows(stage):
        for row in permutations(Action(kind, stage, n) for n in range(2) for kind in "FIW"):
            if all([a.kind for a in row if a.microbatch == n] == list("FIW") for n in range(2)):
                yield row

    makespans = []
    for actions in product(rows(0), rows(1)):
        try:
            timeline = simulate(Schedule((0, 1), actions), costs)
        except ValueError:
            continue
        if max(timeline.peak_activations) <= limit:
            makespans.append(timeline.makespan)
    assert simulate(auto(2, 2, 1, limit, costs), costs).makespan == min(makespans)


@settings(max_examples=150)
@given(synchronous_schedules(), st.data())
def test_no_schedule_beats_the_bound(schedule, data):
    costs = data.draw(costs_for(schedule.stages))
    timeline = simulate(schedule, costs)
    tightest = lower_bound(schedule, costs, max_activations=max(timeline.peak_activations))
    assert lower_bound(schedule, costs) <= tightest <= timeline.makespan


def test_the_bound_allows_for_a_first_stage_that_briefly_takes_all_the_memory():
    schedule = written([0, 1, 0], "0F0 2F0 2B0 0F1 0B0 2F1 2B1 0B1", "1F0 1B0 1F1 1B1")
    costs = Costs([5, 1, 1], [1, 9, 1], 0)
    timeline = simulate(schedule, costs)
    assert (timeline.makespan, max(timeline.peak_activations)) == (30, 2)
    assert lower_bound(schedule, costs, max_activations=2) <= 30


def test_the_search_repeats_itself_in_any_unit(small_budget):
    times = [[16, 24, 18, 22], [22, 18, 26, 16], [14, 10, 8, 14], [2] * 4]
    found = {
        auto(4, 8, 1, 8, Costs(*([t * unit for t in row] for row in times))) for unit in (1, 1, 1e-6, 1e9)
    }
    assert len(found) == 1


def test_memory_that_buys_nothing_is_left_free():
    timeline = simulate(auto(4, 32, 1, None, Costs(2, 2, 2, 1)), Costs(2, 2, 2, 1))
    assert timeline.makespan == 32 * 6 + 3 * 3
    assert max(timeline.peak_activations) <= 12
