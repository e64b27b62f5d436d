"""Draw timelines. Each kind of picture loads its library only when it is asked for."""

import json
import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from purescale.files import local_path, written_whole
from purescale.schedules.chart import NAMES, Chart
from purescale.schedules.data import Schedule
from purescale.schedules.files import short_name
from purescale.schedules.simulation import Timeline, simulate


def draw(timelines: Timeline | Mapping[str, Timeline], path: str | os.PathLike[str] | None = None) -> None:
    """Draw a Gantt chart of a timeline, or of several to one scale of time and of memory.

    In a notebook, a `Timeline` or a `Schedule` also shows as a picture by itself.

    Args:
        timelines: One timeline, or several by name: `{"simulated": ..., "measured": ...}`.
        path: With none, the chart is printed. A `.svg` or `.png` file gets the chart with a memory curve
            (this needs matplotlib), and a `.json` file a Chrome trace for Perfetto.

    Raises:
        ValueError: There is no timeline, or the path has another suffix.
        ModuleNotFoundError: The picture needs matplotlib, which is not installed.

    Example:
        >>> schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=4)
        >>> ps.schedules.draw(ps.simulate(schedule), "trace.json")
    """
    named = {str(k): v for k, v in timelines.items()} if isinstance(timelines, Mapping) else {"": timelines}
    if not named:
        raise ValueError("there is nothing to draw: pass at least one timeline")
    for timeline in named.values():
        if not isinstance(timeline, Timeline):
            raise TypeError(f"draw takes what simulate(schedule) returns, not a {type(timeline).__name__}")
    # An activation is smaller where a device's share of the model is cut into more stages.
    coarsest = max(t.devices / t.stages for t in named.values())
    charts = [Chart(name, t, t.devices / t.stages / coarsest) for name, t in named.items()]
    if path is None:
        from purescale.schedules.terminal import print_charts

        print_charts(charts)
        return
    suffix = (path := local_path(path)).suffix.lower()
    if suffix not in (".svg", ".png", ".json"):
        raise ValueError(f"{path}: a picture's file ends in .svg or .png, or in .json for a Chrome trace")
    data = _trace(charts) if suffix == ".json" else _figure(charts, suffix[1:])
    with written_whole(path) as file:
        file.write(data)


def _figure(charts: list[Chart], file_format: str) -> bytes:
    if not find_spec("matplotlib"):
        raise ModuleNotFoundError("SVG and PNG pictures need matplotlib: pip install 'purescale[plot]'")
    from purescale.schedules.figure import render

    return render(charts, file_format)


def _trace(charts: list[Chart]) -> bytes:
    """A Chrome trace: a process for each timeline, and a thread and a memory counter for each device."""
    # The format counts microseconds and viewers keep only three decimals. Times that are this small are
    # taken to be seconds or milliseconds, or have no unit.
    longest = max(chart.timeline.makespan for chart in charts)
    scale = 1e6 if longest < 10 else 1e3 if longest < 10_000 else 1.0
    entries = [e | {"pid": pid} for pid, chart in enumerate(charts, 1) for e in _trace_entries(chart, scale)]
    return json.dumps({"traceEvents": entries, "otherData": {"microseconds_per_unit": scale}}).encode()


def _trace_entries(chart: Chart, scale: float) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": chart.name or "schedule"}}
    for device, bars in chart.rows.items():
        thread, title = device + 1, f"device {device}"
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": title}}
        for action, left, right, _, held in bars:
            # Whole nanoseconds, since a viewer drops a bar that rounding makes overlap its neighbour.
            start, end = round(left * scale * 1000), round(right * scale * 1000)
            bar = {"ph": "X", "name": short_name(action), "cat": NAMES[action.kind], "tid": thread}
            numbers = {"stage": action.stage, "update" if action.kind == "U" else "microbatch": action[2]}
            yield bar | {"ts": start / 1000, "dur": (end - start) / 1000, "args": numbers}
            if action.kind in "FBW":
                time = start if action.kind == "F" else end
                yield {"ph": "C", "name": title, "ts": time / 1000, "args": {"activations": held}}


def _inline_svg(shown: Schedule | Timeline) -> str | None:
    """The picture for a notebook, or None to have it show text, as for a faulty schedule."""
    try:
        timeline = simulate(shown) if isinstance(shown, Schedule) else shown
        return _figure([Chart("", timeline)], "svg").decode()
    except (TypeError, ValueError, ModuleNotFoundError):
        return None


# Given here, so that the data depends on none of the code that simulates and draws it.
Schedule._repr_svg_ = Timeline._repr_svg_ = _inline_svg  # type: ignore[attr-defined]
