"""The kinds of schedule, and `schedule_microbatches`.

A pattern gives one device's actions in order, whatever the costs. A new kind is one, and a row of `_KINDS`.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple

from purescale.collector import collector_paused
from purescale.schedules.clock import lane_of
from purescale.schedules.data import (
    Action,
    Costs,
    Schedule,
    Shape,
    actions_of,
    check_size,
    positive_count,
    stage_costs,
)
from purescale.schedules.packing import Packed, Packer, repeated
from purescale.schedules.search import Pattern, search
from purescale.schedules.simulation import simulate

_PERIOD = 6  # at unit costs: F, I and W on each of a device's two stages


def _gpipe(shape: Shape, device: int) -> list[Action]:
    """Every forward, stage by stage, then every backward."""
    everything = [range(shape.microbatches)]
    return _sweep("F", shape, device, everything) + _sweep("B", shape, device, everything)


def _one_f_one_b(shape: Shape, device: int, *, warmup: int = 1, is_split: bool = False) -> list[Action]:
    """`warmup` forwards for each later device, then one forward to each backward.

    A split backward puts its W off until the device holds as many activations as the first one.
    """
    # Several stages take the microbatches in near-equal rounds, each large enough to keep every device busy.
    count = max(1, shape.microbatches // shape.devices) if shape.stages_per_device > 1 else 1
    rounds = [range(*ends) for ends in pairwise(shape.microbatches * n // count for n in range(count + 1))]
    lead = warmup * (shape.devices - 1 - device) + (shape.stages_per_device - 1) * max(map(len, rounds))
    forwards = _sweep("F", shape, device, rounds)
    weights = iter(_sweep("W", shape, device, rounds) if is_split else ())
    actions = forwards[:lead]
    for position, backward in enumerate(_sweep("I" if is_split else "B", shape, device, rounds)):
        if lead + position < len(forwards):
            actions.append(forwards[lead + position])
        actions.append(backward)
        if is_split and position >= warmup * device:
            actions.append(next(weights))
    return [*actions, *weights]


def _ampnet(shape: Shape, device: int) -> list[Action]:
    """One long 1F1B, with a U straight after the last backward of each update."""
    actions = []
    for action in _one_f_one_b(shape._replace(microbatches=shape.microbatches * shape.updates), device):
        actions.append(action)
        update, position = divmod(action.microbatch, shape.microbatches)
        if action.kind == "B" and position == shape.microbatches - 1:
            actions.append(Action("U", device, update))
    return actions


def _zb_v(shape: Shape, device: int) -> list[Action]:
    """No bubble between a device's first and last action at equal costs, in 1F1B's memory."""
    devices, below = shape.devices, shape.devices - device
    phases = [
        ("f", 2 * below - 1),
        ("Ff", device),
        ("FIW", below),
        ("fiwFIW", max(shape.microbatches - devices, devices - 1)),
        ("iI", device),
        ("iw", below),
        ("W", device),
        ("w", device),
    ]
    return _take(_lanes(shape, device), _letters(shape, phases))


def _dualpipe_v(shape: Shape, device: int) -> list[Action]:
    """DeepSeek's DualPipe, folded into a V. Its overlapped forward and backward run in turn."""
    devices, below, (pairs, odd) = shape.devices, shape.devices - 1 - device, divmod(device + 1, 2)
    phases = [
        ("f", 2 * below),
        ("fF", device + 1),
        ("IWF", below),
        ("fBFb", max(shape.microbatches - 2 * devices, 0) + device + 1),
        ("BFb", below),
        ("Bb", pairs),
        ("Bi", odd),
        ("Ii", pairs),
        ("*i", below),
        ("***", devices),
    ]
    lanes = _lanes(shape, device)
    for whole, first, second in ("biw", "BIW"):
        lanes[whole] = (x._replace(kind="B") for x, _ in zip(lanes[first], lanes[second], strict=False))
    # The last Ws come in the order of their Is.
    lanes["*"] = (next(lanes[x], None) for x in _letters(shape, [("w", odd), ("Ww", pairs), ("w", below)]))
    return _take(lanes, _letters(shape, phases))


def _lanes(shape: Shape, device: int) -> dict[str, Iterator[Any]]:
    """Lower case is the device's stage on the way down the V, upper case that on the way back up."""
    everything = range(shape.microbatches)
    lanes = {kind.lower(): actions_of(kind, device, everything) for kind in "FIW"}
    return lanes | {kind: actions_of(kind, 2 * shape.devices - 1 - device, everything) for kind in "FIW"}


def _letters(shape: Shape, phases: Sequence[tuple[str, int]]) -> str:
    return "".join(motif * min(times, shape.microbatches) for motif, times in phases)


def _take(lanes: Mapping[str, Iterator[Any]], letters: str) -> list[Action]:
    """Each letter gets its next microbatch, and those that come after the last one are dropped."""
    return [action for letter in letters if (action := next(lanes[letter], None))]


def _sweep(kind: str, shape: Shape, device: int, rounds: Sequence[range]) -> list[Action]:
    """Take each round of microbatches through the device's stages: upwards for F, else downwards."""
    stages = range(device, shape.devices * shape.stages_per_device, shape.devices)
    ordered = stages if kind == "F" else stages[::-1]
    return [action for group in rounds for stage in ordered for action in actions_of(kind, stage, group)]


class _ScheduleKind(NamedTuple):
    pattern: Pattern | None  # None for those that are packed as a whole
    backward: str = "B"
    default_stages: int = 1
    allowed_stages: tuple[int, ...] | None = (1,)  # None allows any number
    in_v: bool = False


_zb_h1 = partial(_one_f_one_b, is_split=True)
# The zb kinds are from Qi et al., Zero Bubble Pipeline Parallelism. Twice the warmup hides the links in
# Megatron's interleaved 1F1B, and in ZB-H2 fills the wait for the first backward.
_KINDS = {
    "gpipe": _ScheduleKind(_gpipe),
    "1f1b": _ScheduleKind(_one_f_one_b),
    "interleaved_1f1b": _ScheduleKind(partial(_one_f_one_b, warmup=2), "B", 2, None),
    "looped_bfs": _ScheduleKind(_gpipe, "B", 2, None),
    "zb_h1": _ScheduleKind(_zb_h1, "IW", 1, None),
    "zb_h2": _ScheduleKind(partial(_zb_h1, warmup=2), "IW"),
    "zb_v": _ScheduleKind(_zb_v, "IW", 2, (2,), in_v=True),
    "v_half": _ScheduleKind(None, "IW", 2, (2,), in_v=True),
    "dualpipe_v": _ScheduleKind(_dualpipe_v, "IW", 2, (2,), in_v=True),
    "auto": _ScheduleKind(None, "IW", 1, (1, 2), in_v=True),
    "ampnet": _ScheduleKind(_ampnet),
}
KINDS = tuple(_KINDS)


def schedule_microbatches(
    kind: str,
    *,
    devices: int,
    microbatches: int,
    stages_per_device: int | None = None,
    updates: int | None = None,
    costs: Costs | None = None,
    max_activations: int | None = None,
) -> Schedule:
    """Make a pipeline schedule.

    Args:
        kind: `gpipe`, `1f1b`, `interleaved_1f1b`, `looped_bfs`, `zb_h1`, `zb_h2`, `zb_v`, `v_half`,
            `dualpipe_v`, `auto` (a deterministic search for the shortest schedule) or `ampnet` (1F1B that
            never flushes).
        devices: The number of devices.
        microbatches: The number of microbatches, from 1. For `ampnet`, those of each update.
        stages_per_device: Any number for `interleaved_1f1b` and `looped_bfs` (default 2) and for `zb_h1`
            (default 1); 2 for `zb_v`, `v_half` and `dualpipe_v`; 1 (default) or 2, in V placement, for
            `auto`; else 1.
        updates: The number of updates. `ampnet` needs it, and no other kind takes it.
        costs: What `auto` searches under. No other kind reads it.
        max_activations: The most activations that a device may hold, where one stage's microbatch counts
            as 1. `auto` searches within it; another kind is refused if it holds more.

    Raises:
        ValueError: The kind is unknown, a count is below 1 or does not suit the kind, a cost is bad, the
            memory limit cannot be met, or the schedule would have more than 10 million actions.

    Example:
        >>> ps.schedule_microbatches("zb_v", devices=2, microbatches=4).placement
        (0, 1, 1, 0)
    """
    shape = shape_of(kind, devices, microbatches, stages_per_device, updates)
    schedule = build(kind, shape, costs, max_activations)
    check_fits(kind, schedule, max_activations)
    return schedule


def build(kind: str, shape: Shape, costs: Costs | None = None, limit: int | None = None) -> Schedule:
    """The schedule of a checked shape. Only `auto` reads the costs and the limit on activations."""
    if kind == "auto":
        named = (build(name, shape) for name in KINDS if _competes_with_auto(name, shape))
        return search(shape, costs, limit, named, _zb_h1 if shape.stages_per_device == 1 else _zb_v)
    pattern, *_, in_v = _KINDS[kind]
    with collector_paused():
        if pattern is None:
            return v_half(shape)
        return Schedule(shape.placement(in_v=in_v), [pattern(shape, n) for n in range(shape.devices)])


def _competes_with_auto(kind: str, shape: Shape) -> bool:
    """Whether it is synchronous, and by default placed alike."""
    own = shape._replace(stages_per_device=_KINDS[kind].default_stages).placement(in_v=_KINDS[kind].in_v)
    return kind not in ("auto", "ampnet") and own == shape.placement(in_v=True)


def check_fits(name: str, schedule: Schedule, max_activations: int | None) -> None:
    """Refuse a schedule that holds more activations on some device than the limit, if there is one."""
    if max_activations is None:
        return
    if positive_count("max_activations", max_activations) < (
        peak := max(simulate(schedule).peak_activations)
    ):
        raise ValueError(
            f"{name} holds {peak} activations on one device, but max_activations is {max_activations}: "
            f"raise it to {peak}, or use the kind 'auto', which searches within a limit"
        )


def shape_of(
    kind: str, devices: int, microbatches: int, stages_per_device: int | None, updates: int | None
) -> Shape:
    """Check the counts against the kind and the size limit, and fill in the defaults."""
    if kind not in KINDS:
        raise ValueError(f"there is no kind of schedule called {kind!r}: use one of {', '.join(KINDS)}")
    if kind == "ampnet" and updates is None:
        raise ValueError("ampnet never flushes, so it needs to know its length: pass updates=N")
    if kind != "ampnet" and updates is not None:
        raise ValueError(f"{kind} is synchronous and covers one update: leave out updates, or use ampnet")
    recipe = _KINDS[kind]
    stages_per_device = recipe.default_stages if stages_per_device is None else stages_per_device
    sizes = devices, microbatches, stages_per_device, 1 if updates is None else updates
    shape = Shape(*map(positive_count, Shape._fields, sizes))
    if not takes_stages(kind, shape.stages_per_device):
        others = ", ".join(other for other in KINDS if takes_stages(other, shape.stages_per_device))
        raise ValueError(
            f"{kind} takes stages_per_device={' or '.join(map(str, recipe.allowed_stages or ()))}; "
            f"for {shape.stages_per_device}, use one of {others}"
        )
    each_update = shape.microbatches * (1 + len(recipe.backward)) + (kind == "ampnet")
    check_size(shape.devices * shape.stages_per_device * shape.updates * each_update)
    return shape


def takes_stages(kind: str, stages_per_device: int) -> bool:
    """Whether the kind can put that many stages on each device."""
    allowed = _KINDS[kind].allowed_stages
    return allowed is None or stages_per_device in allowed


def v_half(shape: Shape) -> Schedule:
    """About half of 1F1B's memory and bubble: Qi et al., Pipeline Parallelism with Controllable Memory.

    Only the filling and the draining need packing, so a short schedule is packed and its middle repeated.
    """
    short = min(shape.microbatches, 2 * shape.devices + 4)
    placement, peak = shape.placement(in_v=True), 2 * min(shape.devices // 2 + 1, short)
    packer = Packer(placement, short, stage_costs(None, placement), peak)
    slots = dict(entry for device in range(shape.devices) for entry in _first_slots(shape.devices, device))
    packed = packer.justify(packer.repair(repeated(slots, _PERIOD, short)))
    order = packed.order
    if short < shape.microbatches:
        first, last = _steady_period(packed, lanes=len(slots))
        order[first:first] = order[first:last] * (shape.microbatches - short)
    return packer.to_schedule(order)


def _first_slots(devices: int, device: int) -> list[tuple[int, int]]:
    """Each lane of a device, with its slot for the first microbatch.

    A microbatch takes 2 slots a hop down the V and 1 a hop back up, forward and backward alike. So a
    device's two activations together live equally long on every device.
    """
    down, up = device, 2 * devices - 1 - device
    turn = 0 if devices % 2 else 3  # keeps forward and backward out of each other's slots
    slots = {
        lane_of("F", down): 2 * device,
        lane_of("F", up): 3 * devices - 2 - device,
        lane_of("I", up): 3 * devices - 1 + turn + 2 * device,
        lane_of("I", down): 6 * devices - 2 + turn - device,
    }
    for stage in (up, down):
        taken = {slot % _PERIOD for slot in slots.values()}
        later = count(slots[lane_of("I", stage)])
        slots[lane_of("W", stage)] = next(slot for slot in later if slot % _PERIOD not in taken)
    return list(slots.items())


def _steady_period(packed: Packed, lanes: int) -> tuple[int, int]:
    """Find a period in which every lane runs once. It leaves things as it found them, so it can repeat."""
    for time in range(int(packed.makespan)):
        first, last = bisect_left(packed.starts, time), bisect_left(packed.starts, time + _PERIOD)
        if last - first == lanes == len(set(packed.order[first:last])):
            return first, last
    raise RuntimeError("v_half never reached its steady state")
