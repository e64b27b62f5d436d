"""Pausing Python's garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()
_pauses: list[bool] = []  # Whether it was on as each pause began. They overlap, on the threads of a process.


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making thousands of containers, which it would scan over and over, and age into full passes."""
    with _LOCK:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _LOCK:
            if _pauses.pop():
                gc.enable()
