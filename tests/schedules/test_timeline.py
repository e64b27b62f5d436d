import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from purescale.schedules import Action, Costs, Event, Timeline, schedule_microbatches, simulate
from purescale.schedules.simulation import global_order
from purescale.testing import synchronous_schedules
from tests.schedules.helpers import costs_for, needs, reference_times, written


@settings(max_examples=60)
@given(synchronous_schedules(), st.data())
def test_any_schedule_follows_the_model(schedule, data):
    costs = data.draw(costs_for(schedule.stages))
    timeline, expected = simulate(schedule, costs), reference_times(schedule, costs)
    assert {event.action: (event.start, event.end) for event in timeline.events} == expected
    assert all(event.device == schedule.placement[event.action.stage] for event in timeline.events)
    assert timeline.makespan == max(end for _, end in expected.values())
    work = sum(end - start for start, end in expected.values())
    assert (1 - timeline.bubble) * schedule.devices * timeline.makespan == pytest.approx(work)
    assert set(timeline.staleness) == {0}
    assert set(timeline.weight_versions) == {1}


def test_a_worked_example():
    schedule = written([0, 1], "0F0 0F1 0B0 0B1", "1F0 1I0 1F1 1I1 1W0 1W1")
    timeline = simulate(schedule, Costs(forward=[1, 2], backward_input=3, backward_weight=[1, 5], link=0.5))
    assert [event.end for event in timeline.events] == [1, 2, 11, 16, 3.5, 6.5, 8.5, 11.5, 16.5, 21.5]
    assert timeline.bubble == pytest.approx(1 - 30 / 43)
    assert timeline.peak_activations == (2, 2)


def test_costs_may_be_arrays_or_tensors():
    schedule = schedule_microbatches("zb_h1", devices=2, microbatches=3)
    costs = Costs(np.array([1, 2]), torch.tensor([3.0, 4.0]), np.float32(2), torch.tensor(0.5))
    assert (
        simulate(schedule, costs) == simulate(schedule, Costs([1, 2], (3, 4), 2, 0.5)) != simulate(schedule)
    )


@pytest.mark.parametrize(
    ("costs", "error", "message"),
    [
        (Costs(forward=-1), ValueError, "forward is -1: give a finite time of 0 or more"),
        (Costs(backward_input=[1, math.nan]), ValueError, "backward_input of stage 1 is nan"),
        (Costs(link=math.inf), ValueError, "link is inf"),
        (Costs(backward_weight=[1, 2, 3]), ValueError, "has 3 entries, but there are 2 stages"),
        (Costs(forward=1e308), ValueError, "larger unit"),
        (Costs(forward="12"), TypeError, "must be a number"),
        (Costs(link=None), TypeError, "must be a number"),
        ({"forward": 1}, TypeError, "must be a Costs"),
    ],
)
def test_bad_costs(costs, error, message):
    with pytest.raises(error, match=message):
        simulate(schedule_microbatches("1f1b", devices=2, microbatches=2), costs)


@pytest.mark.parametrize("stages", [1, 2, 5])
def test_staleness_with_one_microbatch_an_update(stages):
    schedule = schedule_microbatches("ampnet", devices=stages, microbatches=1, updates=8)
    versions = [0] * stages
    for kind, k, j in global_order(schedule):
        assert j - versions[k] == (min(j, stages - 1 - k) if kind == "F" else 0)
        versions[k] += kind == "U"
    assert simulate(schedule).staleness == tuple(stages - 1 - k for k in range(stages))
    assert simulate(schedule).weight_versions == tuple(stages - k for k in range(stages))


def test_staleness_with_several_microbatches_an_update():
    timeline = simulate(schedule_microbatches("ampnet", devices=6, microbatches=2, updates=9))
    assert timeline.staleness == (3, 2, 2, 1, 1, 0)
    assert timeline.weight_versions == (4, 3, 3, 2, 2, 1)


@given(
    synchronous_schedules() | st.just(schedule_microbatches("ampnet", devices=3, microbatches=2, updates=3))
)
def test_the_global_order_respects_devices_and_dependencies(schedule):
    order = global_order(schedule)
    for device, row in enumerate(schedule.actions):
        assert tuple(action for action in order if schedule.placement[action.stage] == device) == row
    for position, action in enumerate(order):
        assert set(needs(schedule, action)) <= set(order[:position])


def test_a_recorded_run_gives_the_same_figures():
    simulated = simulate(schedule_microbatches("ampnet", devices=3, microbatches=2, updates=4), Costs(link=1))
    events = [Event(e.action, e.device, 1000 + e.start / 4, 1000 + e.end / 4) for e in simulated.events]
    random.Random(0).shuffle(events)
    recorded = Timeline(events)
    assert (recorded.start, recorded.makespan) == (1000, simulated.makespan / 4)
    for figure in ("devices", "stages", "bubble", "peak_activations", "staleness", "weight_versions"):
        assert getattr(recorded, figure) == getattr(simulated, figure)
    assert Timeline(simulated.events) == simulated


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([], "at least one event"),
        ([(0, 2, 1)], "start before end"),
        ([(0, 0, math.nan)], "finite"),
        ([(-1, 0, 1)], "from 0"),
    ],
)
def test_bad_events(times, message):
    with pytest.raises(ValueError, match=message):
        Timeline(Event(Action("F", 0, 0), *entry) for entry in times)
