"""Noticing that a run of `purescale train` has diverged, before it saves over its good checkpoints."""

import math
import sys
from typing import Any

from torch import Tensor

import purescale as ps
from purescale.cli.job import Job

CHECK_STEPS = 10
GUESSING_LOSS = math.log(256)


class Diverged(ValueError):
    """The run is not worth going on with. Every rank raises it after the same step."""


class Divergence:
    """Looks at the weights every few steps and before each save, since a look waits for the GPU."""

    def __init__(self, job: Job, mesh: ps.Backend, first_step: int) -> None:
        self._job, self._mesh = job, mesh
        self._checked = self._saved = first_step
        self._first_loss: Tensor | None = None

    def begin(self, loss: Tensor) -> None:
        """Note the run's first loss."""
        if self._first_loss is None:
            self._first_loss = loss

    def is_sound(self, step: int, params: Any, loss: Tensor, *, saving: bool, last: bool) -> bool:
        """Whether these weights may be saved. Raises if they are beyond hope, or unsound and the last."""
        if not (saving or last or step >= self._checked + CHECK_STEPS):
            return True
        self._checked = step
        if not ps.all_finite(params, self._mesh):
            raise self._diverged(f"by step {step} its weights are not finite")
        # Weights are ruined long before they overflow, and --keep would delete good ones for them.
        if saving and self._job.keep and not float(loss) < self._limit():
            problem = f"at step {step} its loss is {float(loss):.3g}, far worse than guessing"
            if last:
                raise self._diverged(problem)
            if self._mesh.rank == 0:
                print(f"The run is not saved, since {problem}.", file=sys.stderr)
            return False
        if saving:
            self._saved = step
        return True

    def _limit(self) -> float:
        return 2 * max(GUESSING_LOSS, 0 if self._first_loss is None else float(self._first_loss))

    def _diverged(self, problem: str) -> Diverged:
        kept = (
            f" The newest checkpoint in {self._job.checkpoint} is step {self._saved}." if self._saved else ""
        )
        return Diverged(f"the run has diverged: {problem}. Give a lower --lr than {self._job.lr:g}.{kept}")
