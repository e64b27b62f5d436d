"""Recording a real run, and reading costs from it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from statistics import fmean, median
from typing import TypeAlias

import torch

from purescale.comm import Backend
from purescale.comm.collectives import all_gather_json
from purescale.schedules import Action, Costs, Event, Schedule, Timeline

Timer: TypeAlias = Callable[[Action], AbstractContextManager[object]] | None


def timeline_of(run: Callable[[Timer], object], backend: Backend, pipe: Backend) -> Timeline:
    """The first replica's. All ranks' clocks start as they leave a barrier."""
    backend.barrier()
    events, origin = {}, now(backend.device)

    @contextmanager
    def timer(action: Action) -> Iterator[None]:
        start = now(backend.device) - origin
        yield
        events[action] = Event(action, pipe.rank, start, now(backend.device) - origin)  # It may run twice.

    run(timer)
    rows = all_gather_json(backend.group, (pipe.group.ranks, [*events.values()]))
    first = [event for ranks, theirs in rows if ranks == rows[0][0] for event in theirs]
    return Timeline([Event(Action(*action), *rest) for action, *rest in first])


def now(device: torch.device) -> float:
    """The time, once the device has done its computing. Transfers on other streams may still be pending."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
    return time.perf_counter()


def with_split_backward(schedule: Schedule) -> Schedule:
    rows = [[(kind, *a[1:]) for a in row for kind in a.kind.replace("B", "IW")] for row in schedule.actions]
    return Schedule(schedule.placement, rows)


def costs_of(timelines: Sequence[Timeline], schedule: Schedule) -> Costs:
    """Each cost is the median over the runs."""
    runs = [{tuple(event.action): event for event in timeline.events} for timeline in timelines]
    stages, microbatches = range(schedule.stages), range(schedule.microbatches)

    def seconds(kind: str, stage: int) -> float:
        events = [[run[kind, stage, n] for n in microbatches] for run in runs]
        return median(fmean(event.end - event.start for event in row) for row in events)

    def link(stage: int) -> float:
        """The shortest gap between an action and the one that waits for it, as a reader may be busy."""
        ways = ("F", stage, stage + 1), ("I", stage + 1, stage)
        pairs = [((kind, a, n), (kind, b, n)) for kind, a, b in ways for n in microbatches]
        return median(max(0.0, min(run[b].start - run[a].end for a, b in pairs)) for run in runs)

    forward, inputs, weights = (tuple(seconds(kind, stage) for stage in stages) for kind in "FIW")
    return Costs(forward, inputs, weights, link=(*map(link, stages[:-1]), 0.0))
