"""Noticing that a run of `purescale train` has diverged, before it saves over its good checkpoints."""

import math
import sys
from collections.abc import Callable
from typing import Any

import purescale as ps
from purescale.cli.job import Job

CHECK_STEPS = 10
RUINOUS_RISE = 1.0
"""In nats a byte. Weights are ruined long before they overflow."""


class Diverged(ValueError):
    """The run is not worth going on with. Every rank raises it after the same step."""


class Divergence:
    """Looks at the weights every few steps and before each save, since a look waits for the GPU."""

    def __init__(self, job: Job, mesh: ps.Backend, loss_of: Callable[[Any], float]) -> None:
        """`loss_of` scores weights on rows that never change, so that two scores can be compared."""
        self._job, self._mesh, self._loss_of = job, mesh, loss_of
        self._checked = self._saved = 0
        self._best = math.inf

    def start_from(self, step: int, params: Any) -> None:
        """Note weights that later ones must live up to."""
        self._checked = self._saved = step
        self._best = min(self._best, self._loss_of(params))

    def is_sound(self, step: int, params: Any, *, saving: bool, last: bool) -> bool:
        """Whether these weights may be saved. Raises if they are beyond hope, or unsound and the last."""
        if not (saving or last or step >= self._checked + CHECK_STEPS):
            return True
        self._checked = step
        if not ps.all_finite(params, self._mesh):
            raise self._diverged(f"by step {step} its weights are not finite")
        if not saving:
            return True
        if (loss := self._loss_of(params)) < self._best + RUINOUS_RISE:
            self._saved, self._best = step, min(self._best, loss)
            return True
        problem = f"by step {step} its loss has risen from {self._best:.3g} to {loss:.3g}"
        if last:
            raise self._diverged(problem)
        if self._mesh.rank == 0:
            print(f"The run is not saved, since {problem}.", file=sys.stderr)
        return False

    def _diverged(self, problem: str) -> Diverged:
        kept = (
            f" The newest checkpoint in {self._job.checkpoint} is step {self._saved}." if self._saved else ""
        )
        return Diverged(f"the run has diverged: {problem}. Give a lower --lr than {self._job.lr:g}.{kept}")
