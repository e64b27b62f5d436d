"""Explains a hang. A thread of each rank notes in the store where the rank is, a few times in a timeout.

Over gloo, calls that differ never meet. So in a long wait it also compares the rank's calls with the peer's.
"""

import json
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from purescale.collector import collector_paused
from purescale.comm.group import Call
from purescale.comm.transports.gloo import GlooTransport
from purescale.comm.transports.history import CallHistory, PastCall, first_mismatch

_LAUNCHER = str(Path(__file__).parents[1] / "launch" / "supervisor.py")
_READING_FRAMES = threading.RLock()
_LIBRARIES = (
    *(f"{folder}{os.sep}" for folder in (Path(__file__).parents[2], Path(torch.__file__).parent)),
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib")),
    "<frozen",
)
_TICKS = 1200  # In a timeout, as far as these limits in seconds allow.
_SHORTEST_TICK, _LONGEST_TICK = 0.05, 0.5
_LONG_WAIT_TICKS = 4
_SHORTEST_SILENCE = 2.0  # A busy host may starve a thread, and hosts' clocks differ.


class Whereabouts(NamedTuple):
    noted_at: float
    idle_seconds: float
    awaits: str
    """Empty if the rank is in no call."""
    line: str
    stack: str
    calls: list[PastCall]


class Watchdog:
    """The rank keeps `waits_in` and `last_call_at` up to date. Its thread is the one that made this."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: float,
        history: CallHistory,
        gloo: GlooTransport,
    ) -> None:
        self.waits_in: Call | None = None
        self.last_call_at = time.monotonic()
        self.nccl_device: torch.device | None = None
        self._store, self._timeout, self._history, self._gloo = store, timeout, history, gloo
        self._tick = min(max(timeout / _TICKS, _SHORTEST_TICK), _LONGEST_TICK)
        self._rank, self._keys = rank, [f"purescale/whereabouts/{each}" for each in range(size)]
        self._watched, self._stopped = threading.get_ident(), threading.Event()
        self.publish()
        self._thread = threading.Thread(target=self._watch, daemon=True, name="purescale-watchdog")
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1)  # Python aborts if it ends while a thread is in torch's store.

    def explain_failure(self) -> str:
        """Where all ranks are, for a rank whose wait has failed. Empty if the store is gone."""
        self.stop()
        with suppress(RuntimeError):
            self.publish()
            # The first answer serves all: no rank had left by then, and each costs all ranks' notes.
            if not self._store.check(["purescale/hang"]):
                self._store.set("purescale/hang", _explanation(self.everyone(), self._timeout))
            return str(self._store.get("purescale/hang").decode())
        return ""

    def known_mismatch(self, seconds: float) -> str:
        """What made a rank hang up, if that is why a wait has failed after so long."""
        with suppress(RuntimeError):
            if seconds > self._tick and self._store.check(["purescale/mismatch"]):
                return str(self._store.get("purescale/mismatch").decode())
        return ""

    def everyone(self) -> list[Whereabouts]:
        notes = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
        return [Whereabouts(*json.loads(note)) for note in notes]

    def publish(self) -> Whereabouts:
        stack = _stack_of(self._watched)
        users = [each for each in stack if not each.filename.startswith(_LIBRARIES)] or stack
        line = f"{users[-1].filename}:{users[-1].lineno} `{users[-1].line}`" if users else "no line"
        idle, awaits = time.monotonic() - self.last_call_at, self._awaited()[0]
        if not awaits and self.nccl_device and idle > self._timeout / 4:
            awaits = "" if torch.accelerator.current_stream(self.nccl_device).query() else "for the GPU"
        own = Whereabouts(time.time(), idle, awaits, line, "".join(stack.format()), self._history.calls())
        self._store.set(self._keys[self._rank], json.dumps(own))
        return own

    def _awaited(self) -> tuple[str, bool]:
        """The call in words, and whether it is on the host. To keep the call would keep its tensors."""
        return (f"in {call}", call.input.is_cpu) if (call := self.waits_in) else ("", False)

    def _watch(self) -> None:
        noted_at, since, ticks = time.monotonic(), 0.0, 0
        with suppress(RuntimeError):  # The rank that serves the store may end first.
            while not self._stopped.wait(self._tick):
                ticks = ticks + 1 if self.waits_in and since == self.last_call_at else 0
                since = self.last_call_at
                if ticks >= _LONG_WAIT_TICKS and ticks.bit_count() == 1:  # Ever more seldom.
                    self._compare(self.publish())
                if time.monotonic() - noted_at >= self._timeout / 8:
                    noted_at = time.monotonic()
                    self._report_gpu_wait(self.publish())

    def _compare(self, own: Whereabouts) -> None:
        """Of two ranks whose calls differ and who wait, the later finds the other's note."""
        for peer in set(self._gloo.awaited.values()):
            if not self._store.check([self._keys[peer]]):  # `get` would wait, and block all use of the store.
                continue
            theirs = Whereabouts(*json.loads(self._store.get(self._keys[peer])))
            pair = dict(sorted({self._rank: own, peer: theirs}.items()))
            if difference := first_mismatch({rank: each.calls for rank, each in pair.items()}):
                places = [f"  rank {rank}: at {each.line}" for rank, each in pair.items()]
                self._store.set("purescale/mismatch", "\n".join([difference, *places]))
                self._gloo.hang_up(peer)

    def _report_gpu_wait(self, own: Whereabouts) -> None:
        """A host that waits for NCCL cannot be made to raise. torch ends its process a little later."""
        is_on_nccl = self.nccl_device and own.awaits and not self._awaited()[1]
        if is_on_nccl and own.idle_seconds > self._timeout and self._store.add("purescale/said", 1) == 1:
            text = _explanation(self.everyone(), self._timeout)
            print(f"Rank {self._rank} has waited {self._timeout:g} s for its GPU.\n{text}", file=sys.stderr)


def _stack_of(thread: int) -> traceback.StackSummary:
    """Without the frames of `launch`. Lines are read later, as a frame that is held keeps its tensors."""
    # In Python 3.11, a collection while another thread's frames are read can deadlock, or give freed memory.
    with _READING_FRAMES, collector_paused():
        frame, places = sys._current_frames().get(thread), []
        while frame and (code := frame.f_code).co_filename != _LAUNCHER:
            places.append(
                traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False)
            )
            frame = frame.f_back
    return traceback.StackSummary.from_list(places[::-1])


def _explanation(everyone: list[Whereabouts], timeout: float) -> str:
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
