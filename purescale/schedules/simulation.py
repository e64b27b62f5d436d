"""`simulate`, and the timelines that it gives or that a real run records."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import NamedTuple

from purescale.schedules.clock import run_clock
from purescale.schedules.data import Action, Costs, Schedule, stage_costs
from purescale.schedules.validation import as_actions, complete

_ACTIVATION_CHANGE = {"F": 1, "I": 0, "W": -1, "B": -1, "U": 0}


class Event(NamedTuple):
    """An action, the device that ran it, and when it started and ended.

    Example:
        >>> ps.simulate(ps.schedule_microbatches("gpipe", devices=2, microbatches=1)).events[0]
        Event(action=Action(kind='F', stage=0, microbatch=0), device=0, start=0.0, end=1.0)
    """

    action: Action
    device: int
    start: float
    end: float


class Timeline:
    """When each action ran. `simulate` returns one; `Timeline(events)` makes one from a real run.

    Args:
        events: Every device's events, in any order, timed on one clock in any one unit.

    Raises:
        ValueError: There are no events, or one ends before it starts or has a time that is not finite.

    Example:
        >>> ps.schedules.Timeline([(("F", 0, 0), 0, 0.0, 1.0), (("B", 0, 0), 0, 2.0, 4.0)]).bubble
        0.25
    """

    def __init__(self, events: Iterable[Event]) -> None:
        ordered = sorted(events, key=lambda event: tuple(event[2:]))
        if not ordered:
            raise ValueError("a timeline needs at least one event")
        rows: list[list[Event]] = [[] for _ in range(1 + max(event[1] for event in ordered))]
        actions = as_actions((event[0] for event in ordered), "the events")
        for action, (_, device, start, end) in zip(actions, ordered, strict=True):
            if device < 0 or not -math.inf < start <= end < math.inf:
                raise ValueError(
                    f"{action} runs on device {device} from {start} to {end}: "
                    "devices count from 0, and times must be finite, and start before end"
                )
            rows[device].append(Event(action, device, float(start), float(end)))
        self._actions: Sequence[Sequence[Action]] = [[event.action for event in row] for row in rows]
        self._starts = [[event.start for event in row] for row in rows]
        self._ends = [[event.end for event in row] for row in rows]

    @cached_property
    def events(self) -> tuple[Event, ...]:
        """All events: device by device, and in order of time on each."""
        devices = chain(*(repeat(device, len(row)) for device, row in enumerate(self._actions)))
        return tuple(map(Event, chain(*self._actions), devices, chain(*self._starts), chain(*self._ends)))

    @property
    def devices(self) -> int:
        """The number of devices."""
        return len(self._actions)

    @cached_property
    def stages(self) -> int:
        """The number of stages."""
        return 1 + max(action.stage for action in chain(*self._actions))

    @cached_property
    def start(self) -> float:
        """When the first action starts: 0 in a simulation."""
        return min(starts[0] for starts in self._starts if starts)

    @cached_property
    def makespan(self) -> float:
        """The time from the first start to the last end on any device."""
        return max(chain(*self._ends)) - self.start

    @cached_property
    def bubble(self) -> float:
        """The share of the devices' time that is idle: 1 - work / (devices x makespan)."""
        rows = zip(self._starts, self._ends, strict=True)
        work = sum(math.fsum(map(operator.sub, ends, starts)) for starts, ends in rows)
        return max(0.0, 1 - work / (self.devices * self.makespan)) if self.makespan else 0.0

    @cached_property
    def peak_activations(self) -> tuple[int, ...]:
        """For each device, the most activations that it holds. One stage's microbatch counts as 1."""
        return tuple(max(held_activations(actions), default=0) for actions in self._actions)

    @cached_property
    def staleness(self) -> tuple[int, ...]:
        """For each stage, the most updates by which a forward's weights are old: 0 if synchronous."""
        return self._staleness_and_versions()[0]

    @cached_property
    def weight_versions(self) -> tuple[int, ...]:
        """For each stage, the most versions of its weights that stashing keeps, the newest included."""
        return self._staleness_and_versions()[1]

    def _staleness_and_versions(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        ages, kept, newest = [0] * self.stages, [1] * self.stages, [0] * self.stages
        stashed: list[dict[int, int]] = [{} for _ in newest]  # the version of each microbatch in flight
        for kind, stage, microbatch in chain(*self._actions):
            if kind == "F":
                stashed[stage][microbatch] = newest[stage]
            elif kind == "U":
                newest[stage] += 1
                kept[stage] = max(kept[stage], 1 + len(set(stashed[stage].values())))
            elif kind != "I" and microbatch in stashed[stage]:
                ages[stage] = max(ages[stage], newest[stage] - stashed[stage].pop(microbatch))
        return tuple(ages), tuple(kept)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Timeline) and self.events == other.events

    def __repr__(self) -> str:
        return (
            f"Timeline(makespan={self.makespan:g}, bubble={self.bubble:.4f}, "
            f"peak_activations={self.peak_activations})"
        )


def simulate(schedule: Schedule, costs: Costs | None = None) -> Timeline:
    """Work out when each action of a schedule runs.

    An action starts when its device is free and what it needs has ended, plus `link` if that was on another
    device. `F` needs the previous stage's `F`; `I` and `B` need their own `F` and the next stage's `I` or
    `B`; `W` needs its `I`. `U` takes no time.

    Args:
        schedule: Any valid schedule.
        costs: How long each stage takes. By default `F`, `I` and `W` take 1 and links nothing.

    Raises:
        ValueError: `validate` refuses the schedule, or a cost is negative, not finite or of the wrong length.

    Example:
        >>> schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=4)
        >>> ps.simulate(schedule)
        Timeline(makespan=15, bubble=0.2000, peak_activations=(2, 1))
    """
    schedule = complete(schedule)
    timeline = Timeline.__new__(Timeline)  # The clock's columns need no checks or sorting.
    timeline._actions = schedule.actions
    timeline._starts, timeline._ends = run_clock(schedule, stage_costs(costs, schedule.placement))
    if timeline.makespan == math.inf:
        raise ValueError("the costs add up to more than a float can hold: give them in a larger unit")
    return timeline


def global_order(schedule: Schedule, costs: Costs | None = None) -> list[Action]:
    """All actions by their start. Each comes after all that it needs, and after its device's earlier ones."""
    # The sort is stable, which keeps a U, the one action that takes no time, before its successor.
    return [
        event.action for event in sorted(simulate(schedule, costs).events, key=operator.attrgetter("start"))
    ]


def held_activations(actions: Iterable[Action]) -> Iterable[int]:
    """How many activations a device holds after each of its actions."""
    return accumulate(_ACTIVATION_CHANGE[action[0]] for action in actions)
