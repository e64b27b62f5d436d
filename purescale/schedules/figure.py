"""A Gantt chart over a memory curve, drawn with matplotlib."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from purescale.schedules.chart import Chart, colours, legend, printable

_ROW, _TITLE, _MOST_IN_COLUMN = 0.27, 0.45, 4
# Inches of width, of the tallest chart and of a memory curve, and dots an inch. A screen is 1920 x 1080.
_PAGE, _SCREEN = (11.0, 5.0, 0.65, 160), (16.0, 0.75, 0.45, 120)
_DIGIT = 0.065  # the width of one in a bar's label, in inches
_MOST_SHAPES = 5_000  # past this an SVG holds the bars as an image, or it would be slow to open
_DEVICE_COLOURS = LinearSegmentedColormap.from_list("devices", ["#3b1f70", "#b5498f", "#e8b2c4"])
_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "purescale",
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
}


@rc_context(_SETTINGS)
def render(charts: list[Chart], file_format: str) -> bytes:
    """Return the bytes of an `svg` or `png` picture. Equal timelines give equal bytes."""
    timelines, columns = [chart.timeline for chart in charts], 1 + (len(charts) > _MOST_IN_COLUMN)
    rows, devices = -(-len(charts) // columns), max(timeline.devices for timeline in timelines)
    width, tallest, memory, dpi = _PAGE if columns == 1 else _SCREEN
    heights = [height := min(_ROW * devices, tallest), memory] * rows
    size = width, sum(heights) + _TITLE * rows + 0.7 if columns == 1 else width * 9 / 16
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(2 * rows, columns, sharex=True, squeeze=False, height_ratios=heights)
    axes, longest = grid.T.ravel(), max(timeline.makespan for timeline in timelines) or 1.0
    for chart, upper, lower in zip(charts, axes[::2], axes[1::2], strict=False):
        upper.set_title(printable(chart.name), loc="left", fontweight="bold", fontsize=10)
        upper.set_title(chart.caption, loc="right", fontsize=9)
        _draw_bars(upper, chart, height, inches_per_unit=(width / columns - 0.8) / longest)
        _draw_memory(lower, chart)
        lower.set_ylim(0, 1.15 * max(1, *(chart.peak for chart in charts)))
    for unused in axes[2 * len(charts) :]:
        unused.set_axis_off()
    for lowest in grid[-1]:
        lowest.set(xlim=(0, longest), xlabel="time")
    keys: list[Artist] = [Patch(color=colours(k, dark)[0], label=name) for k, dark, name in legend(charts)]
    keys.append(Line2D([], [], color=_DEVICE_COLOURS(0.0), label="first device"))
    if any(timeline.devices > 1 for timeline in timelines):
        keys.append(Line2D([], [], color=_DEVICE_COLOURS(1.0), label="last device"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.align_ylabels()
    figure.savefig(picture := io.BytesIO(), format=file_format, dpi=dpi, metadata={"Date": None})
    return picture.getvalue()


def _draw_bars(axes: Axes, chart: Chart, height: float, inches_per_unit: float) -> None:
    has_room, is_crowded = _ROW * chart.timeline.devices <= 2 * height, len(chart.bars) > _MOST_SHAPES
    for device, bars in chart.rows.items():
        spans = [(bar.start, bar.end - bar.start) for bar in bars]
        faces = [colours(bar.action.kind, bar.is_dark)[0] for bar in bars]
        edges = [0.6 * (length * inches_per_unit > 0.03) for _, length in spans]
        shapes = axes.broken_barh(spans, (device - 0.44, 0.88), facecolors=faces, ec="white", lw=edges)
        shapes.set(rasterized=is_crowded, antialiased=not is_crowded)
        if updates := [bar.end for bar in bars if bar.action.kind == "U"]:
            lines = axes.vlines(updates, device - 0.5, device + 0.5, colours("U", False)[0])
            lines.set(rasterized=is_crowded, linewidth=0.2 if is_crowded else 1.8)
        for (kind, _, microbatch), start, end, is_dark, _ in bars:
            if has_room and (end - start) * inches_per_unit > _DIGIT * len(str(microbatch)) + 0.02:
                text = axes.text((start + end) / 2, device, str(microbatch), color=colours(kind, is_dark)[1])
                text.set(size=7, ha="center", va="center_baseline", in_layout=False)
    axes.set(ylim=(chart.timeline.devices - 0.5, -0.5), ylabel="device")
    axes.yaxis.set_major_locator(
        MaxNLocator(min(16, int(6 * height) + 1), integer=True, steps=[1, 2, 4, 8, 10], min_n_ticks=1)
    )
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_memory(axes: Axes, chart: Chart) -> None:
    for device, bars in chart.rows.items():
        # One point a moment, so a swap makes no spike.
        curve = {bar.start if bar.action.kind == "F" else bar.end: bar.held for bar in bars}
        colour = _DEVICE_COLOURS(device / max(chart.timeline.devices - 1, 1))
        (line,) = axes.step([0.0, *curve], [0, *curve.values()], where="post", color=colour, linewidth=1.1)
        line.set(zorder=3 - device / chart.timeline.devices, rasterized=len(chart.bars) > _MOST_SHAPES)
    axes.set_ylabel("activations", fontsize=8)
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 4, 5, 10]))
    axes.grid(axis="y", color="#e6e6e6")
