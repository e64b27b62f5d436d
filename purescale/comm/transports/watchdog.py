"""Explains a hang. A thread of each rank puts a heartbeat in the store, a few times in a timeout.

Over gloo, calls that differ never meet. So in a long wait it also compares the rank's calls with the peer's.
"""

import json
import sys
import threading
import time
from contextlib import suppress

import torch
import torch.distributed as dist

from purescale.comm.failure import PeerLost
from purescale.comm.group import Call, CollectiveError, Wait
from purescale.comm.transports.gloo import GlooTransport
from purescale.comm.transports.heartbeats import Heartbeat, explain_hang, place_of
from purescale.comm.transports.history import CallHistory, first_mismatch

_TICKS = 1200  # In a timeout, as far as these limits in seconds allow.
_SHORTEST_TICK, _LONGEST_TICK = 0.05, 0.5
_LONG_WAIT_TICKS = 4


class Watchdog:
    """It watches the thread that made it."""

    def __init__(self, store: dist.Store, timeout: float, history: CallHistory, gloo: GlooTransport) -> None:
        self.nccl_device: torch.device | None = None
        self.unwaited: dict[Wait, None] = {}
        """gloo forgets a transfer whose handle is dropped, so calls are kept until they are waited for."""
        self._waits_in: Call | None = None
        self._last_call_at = time.monotonic()
        self._store, self._timeout, self._history, self._gloo = store, timeout, history, gloo
        self._tick = min(max(timeout / _TICKS, _SHORTEST_TICK), _LONGEST_TICK)
        self._rank = dist.get_rank()
        self._keys = [f"purescale/heartbeat/{rank}" for rank in range(dist.get_world_size())]
        self._watched, self._stopped = threading.get_ident(), threading.Event()
        self.publish()
        self._thread = threading.Thread(target=self._watch, daemon=True, name="purescale-watchdog")
        self._thread.start()

    def watched(self, call: Call, finish: Wait) -> Wait:
        """`finish`, whose error says why the ranks are stuck."""
        self.unwaited[finish] = None
        began = self._last_call_at = time.monotonic()

        def wait() -> None:
            self._waits_in = call
            try:
                finish()
            except CollectiveError as error:
                raise self._explained(error, time.monotonic() - began) from error.__cause__
            finally:
                self._waits_in, self._last_call_at = None, time.monotonic()
                self.unwaited.pop(finish, None)

        return wait

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1)  # Python aborts if it ends while a thread is in torch's store.

    def everyone(self) -> list[Heartbeat]:
        notes = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
        return [Heartbeat(*json.loads(note)) for note in notes]

    def publish(self) -> Heartbeat:
        idle, awaits = time.monotonic() - self._last_call_at, self._awaited()[0]
        if not awaits and self.nccl_device and idle > self._timeout / 4:
            awaits = "" if torch.accelerator.current_stream(self.nccl_device).query() else "for the GPU"
        own = Heartbeat(time.time(), idle, awaits, *place_of(self._watched), self._history.calls())
        self._store.set(self._keys[self._rank], json.dumps(own))
        return own

    def _explained(self, error: CollectiveError, seconds: float) -> CollectiveError:
        """The mismatch that made a peer hang up or, after a long wait, the error and where all ranks are."""
        with suppress(RuntimeError):  # The store may be gone.
            if isinstance(error, PeerLost) and seconds > self._tick and (cause := self._read("mismatch")):
                return CollectiveError(cause)
            if seconds >= self._timeout / 2:
                self.stop()
                self.publish()
                # The first answer serves all: no rank had left by then, and each costs all ranks' notes.
                if not self._read("hang"):
                    self._store.set("purescale/hang", explain_hang(self.everyone(), self._timeout))
                return type(error)(f"{error}\n{self._read('hang')}".rstrip())
        return error

    def _read(self, name: str) -> str:
        """Empty if it is not there. `get` alone would wait, and block all use of the store."""
        return self._store.get(key).decode() if self._store.check([key := f"purescale/{name}"]) else ""

    def _awaited(self) -> tuple[str, bool]:
        """The call in words, and whether it is on the host. To keep the call would keep its tensors."""
        return (f"in {call}", call.input.is_cpu) if (call := self._waits_in) else ("", False)

    def _watch(self) -> None:
        noted_at, since, ticks = time.monotonic(), 0.0, 0
        with suppress(RuntimeError):  # The rank that serves the store may end first.
            while not self._stopped.wait(self._tick):
                ticks = ticks + 1 if self._waits_in and since == self._last_call_at else 0
                since = self._last_call_at
                if ticks >= _LONG_WAIT_TICKS and ticks.bit_count() == 1:  # Ever more seldom.
                    self._compare(self.publish())
                if time.monotonic() - noted_at >= self._timeout / 8:
                    noted_at = time.monotonic()
                    self._report_gpu_wait(self.publish())

    def _compare(self, own: Heartbeat) -> None:
        """Of two ranks whose calls differ and who wait, the later finds the other's heartbeat."""
        for peer in set(self._gloo.awaited.values()):
            if not (theirs := self._read(f"heartbeat/{peer}")):
                continue
            pair = dict(sorted({self._rank: own, peer: Heartbeat(*json.loads(theirs))}.items()))
            if difference := first_mismatch({rank: each.calls for rank, each in pair.items()}):
                places = [f"  rank {rank}: at {each.line}" for rank, each in pair.items()]
                self._store.set("purescale/mismatch", "\n".join([difference, *places]))
                self._gloo.hang_up(peer)

    def _report_gpu_wait(self, own: Heartbeat) -> None:
        """A host that waits for NCCL cannot be made to raise. torch ends its process a little later."""
        is_on_nccl = self.nccl_device and own.awaits and not self._awaited()[1]
        if is_on_nccl and own.idle_seconds > self._timeout and self._store.add("purescale/said", 1) == 1:
            text = explain_hang(self.everyone(), self._timeout)
            print(f"Rank {self._rank} has waited {self._timeout:g} s for its GPU.\n{text}", file=sys.stderr)
