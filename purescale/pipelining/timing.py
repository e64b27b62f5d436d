"""Recording a real run, and reading costs from it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median

import torch

from purescale.comm import Backend
from purescale.comm.collectives import all_gather_json
from purescale.schedules import Action, Costs, Event, Schedule, Timeline


class Stopwatch:
    """Times this rank's actions. All ranks' clocks start as they leave a barrier."""

    def __init__(self, backend: Backend, pipe: Backend) -> None:
        self._backend, self._pipe = backend, pipe
        self._events: list[Event] = []
        backend.barrier()
        self._origin = now(backend.device)

    @contextmanager
    def watch(self, action: Action) -> Iterator[None]:
        start = now(self._backend.device) - self._origin
        yield
        self._events.append(Event(action, self._pipe.rank, start, now(self._backend.device) - self._origin))

    def timeline(self) -> Timeline:
        rows = all_gather_json(self._backend.group, (self._pipe.group.ranks, self._events))
        first = [event for ranks, events in rows if ranks == rows[0][0] for event in events]
        return Timeline([Event(Action(*action), *rest) for action, *rest in first])


def now(device: torch.device) -> float:
    """The time, once the device has done its computing. Transfers on other streams may still be pending."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
    return time.perf_counter()


def with_split_backward(schedule: Schedule) -> Schedule:
    def halves(action: Action) -> list[Action]:
        return [action._replace(kind=kind) for kind in ("IW" if action.kind == "B" else action.kind)]

    return schedule._replace(
        actions=tuple(tuple(h for a in row for h in halves(a)) for row in schedule.actions)
    )


def costs_of(timelines: Sequence[Timeline], schedule: Schedule) -> Costs:
    """Each cost is a mean over the microbatches, and the median of those over the runs."""
    runs: dict[tuple[str, int], list[float]] = defaultdict(list)
    for timeline in timelines:
        seconds = defaultdict(list)
        for (kind, stage, _), _, start, end in timeline.events:
            seconds[kind, stage].append(end - start)
        for key, values in seconds.items():
            runs[key].append(fmean(values))
    stages = range(schedule.stages)
    links = [_link(timelines, stage, schedule.microbatches) for stage in stages[:-1]]
    forward, inputs, weights = (tuple(median(runs[kind, stage]) for stage in stages) for kind in "FIW")
    return Costs(forward, inputs, weights, link=(*links, 0.0))


def _link(timelines: Sequence[Timeline], stage: int, microbatches: int) -> float:
    """The shortest time from the end of an action to the start of the one that waited for it."""
    gaps = []
    for timeline in timelines:
        events = {event.action: event for event in timeline.events}
        each_way = [
            min(
                events[Action(kind, reader, n)].start - events[Action(kind, writer, n)].end
                for n in range(microbatches)
            )
            for kind, writer, reader in (("F", stage, stage + 1), ("I", stage + 1, stage))
        ]
        # In one direction the reader may always have been busy.
        gaps.append(max(0.0, min(each_way)))
    return median(gaps)
