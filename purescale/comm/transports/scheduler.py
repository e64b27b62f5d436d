"""Ranks as threads that take turns in a fixed order, for the simulated engine and for dry runs."""

import ctypes
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch

from purescale.comm.private import global_modes, own_fake_device_guard, set_global_modes
from purescale.trees.generators import ambient_generators

_CLEANUP_SECONDS = 1.0
_raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc


class Scheduler:
    """Runs one rank at a time, until it ends or must wait. Each has its own random generators and modes."""

    def __init__(self, device: torch.device) -> None:
        self._generators = ambient_generators(device)
        self.threads: dict[int, Thread] = {}
        self.waiting: dict[int, Callable[[], object]] = {}
        self._turns: dict[int, SimpleQueue[None]] = {}
        self._yielded = SimpleQueue[None]()

    def add(self, rank: int, work: Callable[[int], None]) -> None:
        """`work(rank)` must not raise. It begins with the generators and modes of the caller of `run`."""
        self.threads[rank] = Thread(target=self._live, args=(rank, work), daemon=True)
        self.waiting[rank], self._turns[rank] = lambda: True, SimpleQueue()

    def wait(self, rank: int, condition: Callable[[], object]) -> None:
        """Let the other ranks run until `condition()`."""
        if not condition():
            self.waiting[rank] = condition
            self._yielded.put(None)
            self._turns[rank].get()

    def run(self, fail: Callable[[str], object]) -> None:
        """If the ranks cannot go on, `fail` is told why. It must make the condition of every wait true."""
        own_fake_device_guard()
        # States are swapped on this thread, where no rank's torch.func transform or mode applies.
        callers, states = self._get_state(), dict[int, list[Any]]()
        try:
            while self.waiting:
                if not (ready := sorted(rank for rank, condition in self.waiting.items() if condition())):
                    fail("Deadlock: no rank can go on.")
                for rank in ready:
                    del self.waiting[rank]
                    self._set_state(states.get(rank, callers))
                    if rank in states:
                        self._turns[rank].put(None)
                    else:
                        self.threads[rank].start()
                    self._yielded.get()
                    states[rank] = self._get_state()
            for thread in self.threads.values():
                thread.join()
        except BaseException:
            fail("The simulation was interrupted.")
            self._interrupt()
            raise
        finally:
            self._set_state(callers)

    def _interrupt(self) -> None:
        """A signal reaches only the main thread, and Python aborts if it ends while a rank is in torch."""
        for rank, thread in list(self.threads.items()):
            if thread.is_alive():
                if rank not in self.waiting:
                    _raise_in(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
                self._turns[rank].put(None)
                thread.join(_CLEANUP_SECONDS)

    def _live(self, rank: int, work: Callable[[int], None]) -> None:
        work(rank)
        self._yielded.put(None)

    def _get_state(self) -> list[Any]:
        return [global_modes(), *(generator.get_state() for generator in self._generators)]

    def _set_state(self, state: list[Any]) -> None:
        set_global_modes(state[0])
        for generator, own in zip(self._generators, state[1:], strict=True):
            generator.set_state(own)
