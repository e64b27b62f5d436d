"""Turn an order of priority into a tight schedule: the inner loop of the search.

Microbatches are alike, so some shortest schedule runs them in the same order everywhere. A schedule is then
a sequence of lanes, where a lane's nth appearance is microbatch n.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from purescale.schedules.clock import NO_LANE, Lane, lanes_of
from purescale.schedules.data import Action, Schedule, StageCosts, actions_of


def sort_by(order: Sequence[int], times: Sequence[float]) -> list[int]:
    """Sort lanes by the time at the same position."""
    return [order[position] for position in sorted(range(len(order)), key=times.__getitem__)]


def repeated(starts: Mapping[int, float], period: float, microbatches: int) -> list[int]:
    """The order in which each lane has its start for the first microbatch, and runs once a period."""
    times = [start + n * period for start in starts.values() for n in range(microbatches)]
    return sort_by([lane for lane in starts for _ in range(microbatches)], times)


class Packed(NamedTuple):
    """A schedule in time: `order[n]` starts at `starts[n]`, which is sorted and as late as can be."""

    makespan: float
    order: list[int]
    starts: list[float]


class Packer:
    """Packs orders into time for one problem, whose durations are whole numbers from 1.

    Attributes:
        work: The number of actions handled so far. The search counts its budget in this, not in seconds.
    """

    def __init__(self, placement: tuple[int, ...], microbatches: int, costs: StageCosts, limit: int) -> None:
        self.placement, self.microbatches, self.costs, self.limit = placement, microbatches, costs, limit
        self.devices = max(placement) + 1
        self.work = 0
        self._forwards = lanes_of(placement, costs)
        # The same problem with time reversed: a lane needs those that needed it.
        self._backwards = [Lane(lane.device, lane.duration, -lane.memory) for lane in self._forwards]
        self._shortest = [math.inf] * self.devices
        takers: list[list[int]] = [[] for _ in range(self.devices)]  # of activations, the last stage first
        self._unblocks = [takers[lane.device] if lane.memory < 0 else [] for lane in self._forwards]
        for number, (device, duration, memory, needs, link, _) in enumerate(self._forwards):
            self._shortest[device] = min(self._shortest[device], duration)
            if memory > 0:
                takers[device].insert(0, number)
            if needs != NO_LANE:
                self._unblocks[needs].append(number)
                if memory < 0:
                    self._backwards[needs] = self._backwards[needs]._replace(also_needs=number)
                else:
                    self._backwards[needs] = self._backwards[needs]._replace(needs=number, link=link)
        # A stage leaves room for one activation of each later stage on its device, or nothing could finish.
        self._own_limit = {number: limit - later for row in takers for later, number in enumerate(row)}

    def to_schedule(self, order: Sequence[int]) -> Schedule:
        """Deal a sequence of lanes out to the devices."""
        stages, microbatches = range(len(self.placement)), range(len(order) // len(self._forwards))
        actions = [actions_of(kind, stage, microbatches) for stage in stages for kind in "FIW"]
        rows: list[list[Action]] = [[] for _ in range(self.devices)]
        for lane in order:
            rows[self._forwards[lane].device].append(next(actions[lane]))
        return Schedule(self.placement, rows)

    def repair(self, order: Sequence[int]) -> list[int]:
        """Put off each entry until what it needs, and memory for it, come before it."""
        self.work += len(order) // 2
        lanes, unblocks, own_limit = self._forwards, self._unblocks, self._own_limit
        done = [0] * len(lanes) + [self.microbatches]
        owed = [0] * len(lanes)
        room = [self.limit] * self.devices
        repaired: list[int] = []
        for asked, next_lane in enumerate(order, 1):
            owed[next_lane] += 1
            to_try = [next_lane]
            for lane in to_try:  # grows as lanes are unblocked
                if not owed[lane]:
                    continue
                device, _, memory, needs, _, _ = lanes[lane]
                if done[needs] <= done[lane]:
                    continue
                if memory > 0 and (not room[device] or done[lane] - done[lane + 2] >= own_limit[lane]):
                    continue
                room[device] -= memory
                done[lane] += 1
                owed[lane] -= 1
                repaired.append(lane)
                if len(repaired) < asked:
                    to_try += unblocks[lane]
                    to_try.append(lane)
        return repaired

    def justify(self, order: Sequence[int]) -> Packed:
        """Push every action of a repaired order as early as it fits, then as late.

        Neither pass lengthens a schedule, and each closes gaps that the other opens.
        """
        last_first = sort_by(order, self._pack(order, self._forwards))[::-1]
        before_end = self._pack(last_first, self._backwards)
        makespan = max(before_end)
        starts = [makespan - time for time in before_end]
        return Packed(makespan, sort_by(last_first, starts), sorted(starts))

    def spend_slack(self, packed: Packed, share: float) -> list[float]:
        """Move every start by `share` of the way from its latest time to its earliest."""
        ends = self._pack(packed.order, self._forwards)
        earliest = (end - self._forwards[lane].duration for lane, end in zip(packed.order, ends, strict=True))
        return [late + share * (early - late) for early, late in zip(earliest, packed.starts, strict=True)]

    def _pack(self, order: Sequence[int], lanes: list[Lane]) -> list[float]:
        """Put each action in turn into the first gap on its device that can take it. Return the ends."""
        self.work += len(order)
        lane_ends: list[list[float]] = [[] for _ in lanes] + [[0.0] * self.microbatches]
        # For each device: where its gaps start and end, and when each free place in memory became free.
        devices = [([0.0], [math.inf], [0.0] * self.limit, shortest) for shortest in self._shortest]
        states = [
            (lane_ends[number], lane_ends[needs], link, lane_ends[also], duration, memory, *devices[device])
            for number, (device, duration, memory, needs, link, also) in enumerate(lanes)
        ]
        ends = []
        # This loop is nearly all of the search's time, hence `if` where `max` would read better.
        for lane in order:
            own, needed, link, also, duration, memory, gap_starts, gap_ends, free, shortest = states[lane]
            microbatch = len(own)
            start = needed[microbatch] + link
            if microbatch and own[-1] > start:
                start = own[-1]
            other = heappop(free) if memory > 0 else also[microbatch]
            if other > start:
                start = other
            gap = bisect_left(gap_ends, start + duration)
            while gap_starts[gap] + duration > gap_ends[gap]:
                gap += 1
            opens = gap_starts[gap]
            if opens > start:
                start = opens
            elif start - opens >= shortest:
                gap_starts.insert(gap, opens)
                gap_ends.insert(gap, start)
                gap += 1
            gap_starts[gap] = end = start + duration
            if memory < 0:
                heappush(free, end)
            own.append(end)
            ends.append(end)
        return ends
