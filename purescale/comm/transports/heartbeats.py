"""Where each rank is, as it notes in the store, and the report of a hang that is made from those notes."""

import os
import sys
import sysconfig
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from traceback import FrameSummary, StackSummary
from typing import NamedTuple

import torch

from purescale.collector import collector_paused
from purescale.comm.transports.history import PastCall, first_mismatch

_LAUNCHER = str(Path(__file__).parents[1] / "launch" / "supervisor.py")
_LIBRARIES = (
    *(f"{folder}{os.sep}" for folder in (Path(__file__).parents[2], Path(torch.__file__).parent)),
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib")),
    "<frozen",
)
_SHORTEST_SILENCE = 2.0  # A busy host may starve a thread, and hosts' clocks differ.


class Heartbeat(NamedTuple):
    noted_at: float
    idle_seconds: float
    awaits: str
    """Empty if the rank is in no call."""
    line: str
    stack: str
    calls: list[PastCall]


def place_of(thread: int) -> tuple[str, str]:
    """The user's innermost line, and the stack without the frames of `launch`."""
    stack = StackSummary()
    # In Python 3.11, a collection while another thread's frames are read can deadlock, or give freed memory.
    with collector_paused():
        frame = sys._current_frames().get(thread)
        while frame and (code := frame.f_code).co_filename != _LAUNCHER:
            stack.insert(0, FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False))
            frame = frame.f_back
    del frame  # It keeps its tensors, and reading the source takes a while.
    users = [each for each in stack if not each.filename.startswith(_LIBRARIES)] or stack
    line = f"{users[-1].filename}:{users[-1].lineno} `{users[-1].line}`" if users else "no line"
    return line, "".join(stack.format())


def explain_hang(everyone: list[Heartbeat], timeout: float) -> str:
    places: dict[str, list[int]] = defaultdict(list)
    missing = []
    for rank, each in enumerate(everyone):
        if time.time() - each.noted_at > max(timeout * 3 / 4, _SHORTEST_SILENCE):
            places[f"silent (ended, stopped, or holding the GIL), last seen at {each.line}"].append(rank)
            missing.append(rank)
        elif each.awaits:
            places[f"at {each.line}, waiting {each.awaits}"].append(rank)
        else:
            places[f"at {each.line}, in no call"].append(rank)
            missing.append(rank)
    lines = [first_mismatch({rank: each.calls for rank, each in enumerate(everyone)})]
    lines += [f"Missing: {_listed(missing)}."] if missing else []
    lines += [f"  {_listed(ranks)}: {place}" for place, ranks in places.items()]
    if missing:
        stuck = max(missing, key=lambda rank: everyone[rank].idle_seconds - everyone[rank].noted_at)
        lines += [f"The stack of rank {stuck}:", everyone[stuck].stack.rstrip()]
    return "\n".join(filter(None, lines))


def _listed(ranks: list[int]) -> str:
    """As in "ranks 0-6, 8"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {text}"
