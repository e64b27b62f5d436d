"""Pipeline schedules: how good the search is, and how fast the tools are.

`schedule-search --data FILE` reads its cases from a JSON list, or from the list under "search". A case has
devices, microbatches, stages_per_device, max_activations and costs.
It may have name, best_peer and best_known.
"""

import json
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import Benchmark, Options, Table
from purescale.schedules import (
    Action,
    Costs,
    Schedule,
    lower_bound,
    schedule_microbatches,
    simulate,
    validate,
)

TORCH_CLASSES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved_1f1b": "ScheduleInterleaved1F1B",
    "looped_bfs": "ScheduleLoopedBFS",
    "zb_h1": "ScheduleInterleavedZeroBubble",
    "zb_v": "ScheduleZBVZeroBubble",
    "dualpipe_v": "ScheduleDualPipeV",
}
_IN_V = ("zb_v", "dualpipe_v")
_PROFILES = ("even", "heavy head", "one slow device", "ramp", "mixed")
_SIZES = ((4, 8), (4, 16), (8, 24), (16, 48))
_SIZE_KEYS = ("devices", "microbatches", "stages_per_device", "max_activations")


def torch_schedule(kind: str, devices: int, microbatches: int, stages_per_device: int) -> Schedule:
    """torch's schedule of this kind, as data. Raises ValueError for the sizes that torch refuses."""
    from torch.distributed import pipelining

    # torch plans every rank's order from these few facts, so the stages need no modules or process group.
    stage = SimpleNamespace(
        num_stages=devices * stages_per_device, group_size=devices, group_rank=0, stage_index=0, submod=None
    )
    build = getattr(pipelining, TORCH_CLASSES[kind])
    if kind in ("gpipe", "1f1b"):
        order = build(stage, microbatches)._get_pipeline_order()
    else:
        order = build([stage] * stages_per_device, microbatches).pipeline_order

    # Microbatches are numbered afresh, since the order that torch reports for 1F1B counts some from 1.
    seen: Counter[tuple[str, int]] = Counter()
    placement, rows = {}, []
    for device in range(devices):
        rows.append([])
        for action in (part for x in order[device] if x is not None for part in x.sub_actions or [x]):
            if action.is_compute_op:
                letter, number = action.computation_type.value, action.stage_index
                lanes = [(half, number) for half in letter.replace("B", "IW")]
                rows[-1].append(Action(letter, number, seen[lanes[0]]))
                seen.update(lanes)
                placement[action.stage_index] = device
    return Schedule(tuple(placement[s] for s in sorted(placement)), tuple(map(tuple, rows)))


def make_cases() -> list[dict[str, Any]]:
    """Seeded cases with costs like a transformer's, in once and twice 1F1B's memory."""
    generator = random.Random(0)
    cases = []
    for profile, (devices, microbatches), parts, memory in product(_PROFILES, _SIZES, (1, 2), (1, 2)):
        heavy = {"heavy head": devices - 1, "one slow device": generator.randrange(devices)}.get(profile)
        excess, slope = generator.uniform(0.1, 0.5), generator.uniform(-0.5, 0.5) * (profile == "ramp")
        loads = [1 + excess * (d == heavy) + slope * (d / (devices - 1) - 0.5) for d in range(devices)]
        noise = 0.25 * (profile == "mixed")
        costs: dict[str, Any] = {"link": generator.choice([0, 2, 4, 10, 25])}
        for name, low, high in [
            ("forward", 100, 100),
            ("backward_input", 95, 125),
            ("backward_weight", 45, 100),
        ]:
            typical = generator.uniform(low, high) / parts
            times = [round(typical * load * (1 + generator.uniform(-noise, noise))) for load in loads]
            costs[name] = times if parts == 1 else times + times[::-1]
        sizes = zip(_SIZE_KEYS, (devices, microbatches, parts, memory * devices * parts), strict=True)
        cases.append({"group": profile, **dict(sizes), "costs": costs})
    return cases


def search(options: Options) -> Table:
    """The makespan that `auto` finds, beside torch's schedules and a lower bound."""
    cases = make_cases() if options.data is None else _read_cases(options.data)
    groups = defaultdict(list)
    for case in cases:
        groups[case.get("group") or case.get("name", "cases").split("_")[0]].append(_solve(case))
    peers = "the best of torch's schedules that fits and is placed alike"
    if options.data is None:
        caption = (
            f"4 to 16 devices, 1 or 2 stages each, in once and twice 1F1B's memory. The peer is {peers}."
        )
    else:
        caption = f"The cases of {options.data.name}. The peer is a case's best_peer, or else {peers}."
    return Table(caption, [_summary(group, results) for group, results in groups.items()])


def _read_cases(path: Path) -> list[dict[str, Any]]:
    document = json.loads(path.read_text(encoding="utf-8-sig"))
    cases = document.get("search") if isinstance(document, dict) else document
    keys = {*_SIZE_KEYS, "costs"}
    if not isinstance(cases, list) or not all(isinstance(c, dict) and c.keys() >= keys for c in cases):
        raise ValueError(f"{path} must hold a list of cases, each with {', '.join(sorted(keys))}.")
    return cases


def _solve(case: dict[str, Any]) -> dict[str, float | None]:
    costs, limit = Costs(**case["costs"]), case["max_activations"]
    began = time.perf_counter()
    schedule = schedule_microbatches("auto", costs=costs, **{key: case[key] for key in _SIZE_KEYS})
    seconds = time.perf_counter() - began
    timeline = simulate(schedule, costs)
    if max(timeline.peak_activations) > limit:
        raise RuntimeError(f"auto broke the memory limit of {case}")
    others = {
        "bound": lower_bound(schedule, costs, max_activations=limit),
        "peer": case.get("best_peer") or _best_of_torch(schedule, costs, limit),
        "known": case.get("best_known"),
    }
    return {"seconds": seconds} | {k: v and timeline.makespan / v - 1 for k, v in others.items()}


def _best_of_torch(like: Schedule, costs: Costs, limit: int) -> float | None:
    parts = like.stages // like.devices
    makespans = []
    for kind in [kind for kind in TORCH_CLASSES if (kind in _IN_V) == (parts == 2)]:
        try:
            timeline = simulate(torch_schedule(kind, like.devices, like.microbatches, parts), costs)
        except ValueError:
            continue
        if max(timeline.peak_activations) <= limit:
            makespans.append(timeline.makespan)
    return min(makespans, default=None)


def _summary(group: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    bound, peer, known = (
        [r[key] for r in results if r[key] is not None] for key in ("bound", "peer", "known")
    )
    row = {
        "costs": group,
        "cases": len(results),
        "proven optimal": sum(excess < 1e-9 for excess in bound),
        "worst over the bound": f"{max(bound):.2%}",
        "beat the peer": sum(excess < -1e-9 for excess in peer),
        "makespan against the peer": f"{min(peer):+.1%} to {max(peer):+.1%}" if peer else None,
        "slowest, s": round(max(result["seconds"] for result in results), 1),
    }
    return row | ({"worst over the best known": f"{max(known):+.2%}"} if known else {})


def speed(options: Options) -> Table:
    """The time to generate, validate and simulate large schedules, and to answer on the command line."""
    rows = []
    for kind, microbatches in [
        ("1f1b", 1024),
        ("v_half", 1024),
        ("zb_v", 256),
        ("zb_v", 1024),
        ("zb_v", 2048),
    ]:
        seconds, actions = sorted(_make_and_simulate(kind, microbatches) for _ in range(3))[1]
        rows.append(
            {
                "task": f"`{kind}`, 64 devices x {microbatches:,} microbatches",
                "actions": actions,
                "seconds": round(seconds, 2),
                "µs an action": round(seconds / actions * 1e6, 1),
            }
        )
    answers = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "purescale", "schedule", "zb_v"], check=True, capture_output=True
        )
        answers.append(time.perf_counter() - began)
    command = {"task": "`purescale schedule zb_v`, median of 5", "seconds": round(sorted(answers)[2], 2)}
    rows.append(dict.fromkeys(rows[0]) | command)
    return Table("Each schedule is generated, validated and simulated: the median of 3.", rows)


def _make_and_simulate(kind: str, microbatches: int) -> tuple[float, int]:
    began = time.perf_counter()
    schedule = schedule_microbatches(kind, devices=64, microbatches=microbatches)
    validate(schedule)
    repr(simulate(schedule))  # makespan, bubble and peaks
    return time.perf_counter() - began, sum(map(len, schedule.actions))


BENCHMARKS = [Benchmark("schedule-search", search), Benchmark("schedule-speed", speed)]
