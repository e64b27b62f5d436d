"""Search for the shortest schedule under given costs and memory.

Ranks search separately and must agree. So the budget counts work and never seconds, and the only arithmetic
is of the kind that every machine rounds alike.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import accumulate, chain

from purescale.schedules.bounds import bound, memory_limit
from purescale.schedules.clock import lane_of
from purescale.schedules.data import Action, Costs, Schedule, Shape, StageCosts, stage_costs
from purescale.schedules.packing import Packed, Packer, repeated, sort_by
from purescale.schedules.simulation import global_order, simulate

Pattern = Callable[[Shape, int], list[Action]]  # one device's actions

_BUDGET = 1_100_000  # in `Packer.work`
_SAVING_BUDGET = 150_000  # for finding as short a schedule in less memory
_NEAR_ENOUGH = 1.00001  # times the lower bound
_TOLERANCE = 0.1  # of an action's time: how much longer a schedule may be and still be explored


def search(
    shape: Shape, costs: Costs | None, limit: int | None, named: Iterable[Schedule], pattern: Pattern
) -> Schedule:
    """Return the shortest schedule found: never longer than one of `named` that fits.

    It starts from `pattern`, which is ZB-H1 or ZB-V, stretched or squeezed to the costs and the memory.
    """
    placement = shape.placement(in_v=True)
    limit = memory_limit(limit, placement, shape.microbatches)

    def rank(schedule: Schedule) -> tuple[float, int]:
        timeline = simulate(schedule, costs)
        peak = max(timeline.peak_activations)
        return timeline.makespan if peak <= limit else math.inf, peak

    packer = Packer(placement, shape.microbatches, _in_ticks(stage_costs(costs, placement)), limit)
    goal = bound(placement, shape.microbatches, packer.costs, limit) * _NEAR_ENOUGH
    best_named = [each for each in [min(named, key=rank)] if rank(each)[1] <= limit]
    seeds = chain(_seeds(packer, pattern), (_order_of(each, packer.costs) for each in best_named))
    best = _explore(packer, _best_seed(packer, seeds, goal, _BUDGET), goal)
    return min([*best_named, packer.to_schedule(_in_less_memory(packer, pattern, best).order)], key=rank)


def _in_ticks(costs: StageCosts) -> StageCosts:
    """Round to whole ticks, seven digits for the largest cost, so that sums and exact fits are exact."""
    shift = 6 - Decimal(max(map(max, costs))).adjusted()
    *durations, link = ([float(round(Decimal(cost).scaleb(shift))) for cost in column] for column in costs)
    return StageCosts._make([*([max(time, 1.0) for time in column] for column in durations), link])


def _best_seed(packer: Packer, orders: Iterable[list[int]], goal: float, budget: int) -> Packed:
    """Justify each order for as long as that helps, until one reaches the goal or the budget is spent."""
    results = []
    for order in orders:
        packed = packer.justify(packer.repair(order))
        while packed.makespan > goal and packer.work < budget:
            again = packer.justify(packed.order)
            if again.makespan >= packed.makespan:
                break
            packed = again
        results.append(packed)
        if packed.makespan <= goal or packer.work >= budget:
            break
    return min(results, key=lambda packed: packed.makespan)


def _explore(packer: Packer, best: Packed, goal: float) -> Packed:
    """Local search: perturb the start times, pack again, and go on from there unless that is much worse."""
    draw = random.Random(0).random  # the one method whose stream Python promises to keep
    action_time = sum(map(sum, packer.costs[:3])) / (3 * len(packer.placement))
    current = best
    while best.makespan > goal and packer.work < _BUDGET:
        starts = packer.spend_slack(current, draw()) if draw() < 0.5 else current.starts
        # Only the actions in one window of time move.
        begin, end = sorted(current.makespan * (1.6 * draw() - 0.3) for _ in range(2))
        shift_of = _random_move(draw, len(packer.placement), action_time)
        timed = zip(current.order, starts, strict=True)
        moved = [start + shift_of(lane) if begin < start < end else start for lane, start in timed]
        tried = packer.justify(packer.repair(sort_by(current.order, moved)))
        if tried.makespan <= current.makespan + _TOLERANCE * action_time * draw():
            current = tried
        if tried.makespan < best.makespan:
            best = tried
    return best


def _random_move(draw: Callable[[], float], stages: int, action_time: float) -> Callable[[int], float]:
    """How far to shift an action, given its lane."""
    size = action_time * (1 << int(4 * draw())) * (1 + draw()) / 2
    move, lanes = int(7 * draw()), range(3 * stages)
    if move < 2:  # each action on its own
        return lambda _: size * (draw() - 0.5)
    if move == 2:  # each lane on its own
        return [size * (draw() - 0.5) for _ in lanes].__getitem__
    if move == 3:
        moved = {int(len(lanes) * draw())}
    else:  # a run of W lanes, the start of a microbatch's path, or any stretch of that path
        forwards, inputs, weights = ([lane_of(kind, stage) for stage in range(stages)] for kind in "FIW")
        path = weights if move == 4 else forwards + inputs[::-1]
        first, last = sorted(int(len(path) * draw()) for _ in range(2))
        moved = set(path[0 if move == 5 else first : last + 1])
    shift = size if draw() >= 0.5 else -size
    return [shift if lane in moved else 0.0 for lane in lanes].__getitem__


def _in_less_memory(packer: Packer, pattern: Pattern, best: Packed) -> Packed:
    """Memory that buys no time is better left free: try the limits that might be as fast, lowest first."""
    problem = packer.placement, packer.microbatches, packer.costs
    limits = range(len(packer.placement) // packer.devices, packer.limit)
    limit = limits.start + bisect_left(limits, True, key=lambda low: bound(*problem, low) <= best.makespan)
    work = 0
    while limit < packer.limit and work < _SAVING_BUDGET:
        smaller = Packer(*problem, limit)
        packed = _best_seed(smaller, _seeds(smaller, pattern), best.makespan, _SAVING_BUDGET - work)
        if packed.makespan <= best.makespan:
            return packed
        limit += max(1, limit // 4)
        work += smaller.work
    return best


def _seeds(packer: Packer, pattern: Pattern) -> Iterator[list[int]]:
    """Yield orders of lanes, the most promising first. They may need repair."""
    devices, limit = packer.devices, packer.limit
    is_v = len(packer.placement) > devices
    if is_v:
        roomiest = min(limit // 2, 3 * devices)
        sizes = [roomiest, devices, (devices + roomiest) // 2, devices + 1, devices + 2, devices + 3]
        sizes = [size for size in sizes if devices <= size <= roomiest]
    else:
        sizes = [min(limit, size) for size in (2 * devices - 1, 6 * devices, devices, 3 * devices)]
    for size in dict.fromkeys(sizes):
        yield _order_of(_from_other_size(packer, pattern, size), packer.costs)
    yield _periodic(packer, down_pace=1, up_pace=1, weight_delay=0)
    yield _periodic(packer, down_pace=2, up_pace=2, weight_delay=1)
    yield _periodic(packer, down_pace=4, up_pace=4, weight_delay=1)
    if is_v:
        yield _periodic(packer, down_pace=2, up_pace=1, weight_delay=1)


def _order_of(schedule: Schedule, costs: StageCosts) -> list[int]:
    """The lanes of a schedule in order of time, with each B split."""
    actions = global_order(schedule, Costs(*costs))
    return [lane_of(part, stage) for kind, stage, _ in actions for part in kind.replace("B", "IW")]


def _from_other_size(packer: Packer, pattern: Pattern, size: int) -> Schedule:
    """Give each device the actions of one in a ZB-H1 or ZB-V pipeline of `size` devices.

    A longer pipeline runs further ahead, which spends memory to hide slow hops: ZB-H2 is every other device
    of a ZB-H1. The devices to skip are shared out by how slow each hop is.
    """
    devices, placement = packer.devices, packer.placement
    forward, backward_input, _, link = packer.costs
    hops = [0.0] * devices
    for stage, device in enumerate(placement):
        hops[device] += forward[stage] + backward_input[stage] + 2 * link[stage]
    distances = list(accumulate(hops[:-1], initial=0.0))
    shape = Shape(size, packer.microbatches, len(placement) // devices)
    rows = []
    for device, distance in enumerate(distances):
        if size >= devices:
            model = device + round((size - devices) * distance / max(distances[-1], 1))
        else:
            model = round((size - 1) * device / (devices - 1))
        stages = {2 * size - 1 - model: len(placement) - 1 - device, model: device}
        rows.append(tuple(Action(kind, stages[stage], n) for kind, stage, n in pattern(shape, model)))
    packer.work += 2 * sum(map(len, rows))
    return Schedule(placement, tuple(rows))


def _periodic(packer: Packer, *, down_pace: int, up_pace: int, weight_delay: int) -> list[int]:
    """Lay out one microbatch, and repeat it as often as work and memory allow.

    A pass is given `down_pace` times its cost on its first lap of the devices, and `up_pace` times on the
    second lap of a V. A `weight_delay` of 0 runs each W at once, and 1 puts it off while memory lasts.
    """
    forward, backward_input, backward_weight, link = packer.costs
    placement, devices = packer.placement, packer.devices
    stages = range(len(placement))
    offsets: dict[int, float] = {}
    now = 0.0
    for hop, stage in enumerate(stages):
        offsets[lane_of("F", stage)] = now
        now += (forward[stage] + link[stage]) * (down_pace if hop < devices else up_pace)
    for hop, stage in enumerate(reversed(stages)):
        offsets[lane_of("I", stage)] = now + link[stage]
        offsets[lane_of("W", stage)] = now + link[stage] + backward_input[stage]
        now += link[stage] + backward_input[stage] * (down_pace if hop < devices else up_pace)

    work, held = [0.0] * devices, [0.0] * devices
    for stage, device in enumerate(placement):
        work[device] += forward[stage] + backward_input[stage] + backward_weight[stage]
        held[device] += offsets[lane_of("W", stage)] + backward_weight[stage] - offsets[lane_of("F", stage)]
    period = max(*work, max(held) / packer.limit)
    for stage, device in enumerate(placement):
        spare = (packer.limit * period - held[device]) * devices / len(placement)
        offsets[lane_of("W", stage)] += weight_delay * spare
    return repeated(offsets, period, packer.microbatches)
