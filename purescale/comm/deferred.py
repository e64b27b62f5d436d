"""Checks of values on a GPU, which the host reads once they have arrived, so that it never waits."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Verdict = Callable[[Any], str | None]
"""What is wrong with the values, given as by `tolist`, if anything is."""


class DeferredChecks:
    """One rank's checks, oldest first. The ranks that a check concerns must all add it, on equal values.

    Their GPUs get there at different times. So a rank tells the others of `has_failed` on a message that it
    sends anyway, and if any has, all call `require`. `unshard`, `save` and the end of a launch call it too.
    """

    def __init__(self) -> None:
        self._checks: deque[tuple[Tensor, torch.Event | None, Verdict]] = deque()

    def add(self, values: Tensor, verdict: Verdict) -> None:
        on_host = values.to("cpu", non_blocking=True)
        arrival = None if values.is_cpu else torch.accelerator.current_stream(values.device).record_event()
        self._checks.append((on_host, arrival, verdict))

    def mark(self) -> Callable[[], None]:
        """A function that forgets the checks that are added from now on."""
        return partial(setattr, self, "_checks", self._checks.copy())

    def has_failed(self) -> bool:
        """Whether a check has failed, among those whose values are here."""
        while self._checks:
            values, arrival, verdict = self._checks[0]
            if arrival is not None and not arrival.query():
                return False
            if verdict(values.tolist()):
                return True
            self._checks.popleft()
        return False

    def require(self) -> None:
        """Wait for all values, and raise the first failure."""
        checks, self._checks = self._checks, deque()
        for values, arrival, verdict in checks:
            if arrival is not None:
                arrival.synchronize()
            if problem := verdict(values.tolist()):
                raise ValueError(problem)
