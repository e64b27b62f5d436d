import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from purescale.schedules import Action, Costs, Schedule, schedule_microbatches, simulate, validate
from purescale.schedules.validation import checked
from purescale.testing import synchronous_schedules
from tests.schedules.helpers import reference_times, written

schedules = synchronous_schedules() | st.builds(
    schedule_microbatches,
    st.just("ampnet"),
    devices=st.integers(1, 3),
    microbatches=st.integers(1, 3),
    updates=st.integers(2, 3),
)


def pick(data, schedule):
    rows = [list(row) for row in schedule.actions]
    device = data.draw(st.integers(0, len(rows) - 1))
    return rows, device, data.draw(st.integers(0, len(rows[device]) - 1))


@given(schedules, st.data())
def test_a_missing_action_is_named(schedule, data):
    rows, device, position = pick(data, schedule)
    action = rows[device].pop(position)
    only_update = action.kind == "U" and schedule.stages == 1 and action.microbatch == schedule.updates - 1
    message = "U" if only_update else re.escape(f"{action} is missing from device {device}")
    with pytest.raises(ValueError, match=message):
        validate(Schedule(schedule.placement, rows))


@given(schedules, st.data())
def test_a_doubled_action_is_named(schedule, data):
    rows, device, position = pick(data, schedule)
    action = rows[device][position]
    rows[device].insert(data.draw(st.integers(0, len(rows[device]))), action)
    with pytest.raises(ValueError, match=re.escape(f"{action} is doubled")):
        validate(Schedule(schedule.placement, rows))


@given(synchronous_schedules(devices=3), st.data())
def test_an_action_on_the_wrong_device_is_named(schedule, data):
    rows, device, position = pick(data, schedule)
    action = rows[device].pop(position)
    rows[device - 1].append(action)
    with pytest.raises(ValueError, match=re.escape(f"{action} is on the wrong device")):
        validate(Schedule(schedule.placement, rows))


@settings(max_examples=100)
@given(synchronous_schedules(max_stages=4, max_microbatches=3), st.data())
def test_a_moved_action_is_refused_just_if_it_makes_a_cycle(schedule, data):
    rows, device, position = pick(data, schedule)
    rows[device].insert(data.draw(st.integers(0, len(rows[device]) - 1)), rows[device].pop(position))
    moved = Schedule(schedule.placement, rows)
    try:
        reference_times(moved, Costs())
    except RecursionError:
        with pytest.raises(ValueError, match="deadlocks"):
            validate(moved)
    else:
        validate(moved)


def test_a_deadlock_gives_the_cycle_without_those_who_merely_wait_on_it():
    schedule = written([0, 1, 2], "0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1", "2F0 2F1 2B0 2B1")
    for check in (validate, simulate):
        with pytest.raises(ValueError) as raised:
            check(schedule)
        assert str(raised.value).split("\n  ")[1:] == [
            "device 1 is at B(stage 1, microbatch 0), which needs B(stage 2, microbatch 0) on device 2",
            "device 2 is at F(stage 2, microbatch 1), which needs F(stage 1, microbatch 1) on device 1",
        ]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (written([0], "0F0 0W0 0I0"), "needs I(stage 0, microbatch 0) later on the same device"),
        (written([0], "0F0 0B0 0W0"), "B(stage 0, microbatch 0) includes W(stage 0, microbatch 0)"),
        (written([0], "0F0 0B0 1F0"), "placement has only stages 0 to 0"),
        (written([0, 0], "0F0 0B0"), "F(stage 1, microbatch 0) is missing"),
        (written([0], ""), "F(stage 0, microbatch 0) is missing"),
        (written([], ""), "no stages"),
        (written([1], "0F0 0B0"), "stage 0 is placed on device 1, but there are actions for 1 devices"),
        (written([-1], "0F0 0B0"), "stage 0 is placed on device -1"),
        (written([0], "0F0 0B0", ""), "device 1 holds no stage"),
        (written([0], "0F0 0X0"), "action 1 of device 0 has the kind 'X'"),
        (Schedule([0], [[Action("F", 0, -1)]]), "count from 0"),
        (Schedule([0], [[Action("F", 0, 10**15)]]), "F(stage 0, microbatch 0) is missing"),
        (written([0], "0F0 0U0 0B0"), "B(stage 0, microbatch 0) must come before U(stage 0, update 0)"),
        (
            written([0], "0F0 0B0 0F1 0B1 0U0 0U1"),
            "B(stage 0, microbatch 1) must come after U(stage 0, update 0)",
        ),
        (written([0], "0F0 0B0 0U0 0U1"), "1 microbatches cannot be shared equally among 2 updates"),
        (Schedule([0], [(Action("F", 0, 0),) * 10_000_001]), "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(schedule, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        validate(schedule)


@pytest.mark.parametrize(
    "schedule",
    [
        "1f1b",
        Schedule(2, []),
        Schedule([0], [["0F0"]]),
        Schedule([0], [[Action("F", 0, 0.0)]]),
        Schedule([0], [[None]]),
    ],
)
def test_what_is_not_made_of_actions_is_a_type_error(schedule):
    with pytest.raises(TypeError, match=r"Schedule|schedule needs|write it as Action"):
        validate(schedule)


def test_lists_and_bare_triples_will_do():
    loose = checked(Schedule(np.array([0]), [[("F", np.int64(0), 0), ["B", 0, 0]]]))
    assert loose == written([0], "0F0 0B0")
    assert type(loose.actions[0][0].stage) is int


def test_a_schedule_written_with_lists_is_the_same_value():
    by_hand = Schedule([0], [[("F", 0, 0), Action("B", 0, 0)]])
    assert {by_hand} == {written([0], "0F0 0B0")}
