"""A timeline laid out as a Gantt chart, from which each kind of picture is made."""

from itertools import groupby
from typing import NamedTuple

from purescale.schedules.data import Action
from purescale.schedules.simulation import Timeline, held_activations

NAMES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient", "U": "update"}

# Each kind has a light and a dark shade, which alternate over a device's stages. The hues stay apart for
# the colour-blind.
_SHADES = {
    "F": ("#8cc4ec", "#1f6bb0"),
    "B": ("#f2a9a0", "#b0392e"),
    "I": ("#f7c671", "#b4690e"),
    "W": ("#8fd6bd", "#16805f"),
    "U": ("#222222", "#222222"),
}


def colours(kind: str, is_dark: bool) -> tuple[str, str]:
    """The colours of a bar and of the text on it."""
    return _SHADES[kind][is_dark], "#ffffff" if is_dark or kind == "U" else "#1a1a1a"


class Bar(NamedTuple):
    action: Action
    start: float  # since the start of its timeline
    end: float
    is_dark: bool  # on its device's second, fourth, ... stage
    held: float  # the activations on its device after it


class Chart:
    def __init__(self, name: str, timeline: Timeline, unit: float = 1) -> None:
        """One stage's microbatch counts as `unit` activations."""
        self.name, self.timeline, zero = name, timeline, timeline.start
        self.rows: dict[int, list[Bar]] = {}  # of each device that has any
        for device, events in groupby(timeline.events, lambda event: event.device):
            actions, _, starts, ends = zip(*events, strict=True)
            dark = set(sorted({action.stage for action in actions})[1::2])
            row = zip(actions, starts, ends, (n * unit for n in held_activations(actions)), strict=True)
            self.rows[device] = [Bar(a, s - zero, e - zero, a.stage in dark, held) for a, s, e, held in row]
        self.bars = [bar for bars in self.rows.values() for bar in bars]
        self.peak = max(timeline.peak_activations) * unit
        self.caption = (
            f"{timeline.stages} stage{'s' * (timeline.stages > 1)}, makespan {number(timeline.makespan)}, "
            f"bubble {timeline.bubble:.1%}, peak activations {self.peak:g}"
        )


def legend(charts: list[Chart]) -> list[tuple[str, bool, str]]:
    """Each kind and shade of bar that needs explaining, with its name."""
    shown = {(bar.action.kind, bar.is_dark) for chart in charts for bar in chart.bars}
    entries = [(kind, False, name) for kind, name in NAMES.items() if {(kind, False), (kind, True)} & shown]
    return entries + [("F", True, "a device's next stage")] * any(is_dark for _, is_dark in shown)


def printable(name: str) -> str:
    """Spell out control characters, which a terminal would obey and XML forbids."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def number(value: float) -> str:
    """A time, in whatever unit, without an exponent at the usual sizes."""
    return f"{value:,.0f}" if 1e5 <= value < 1e15 else f"{value:,.5g}"
