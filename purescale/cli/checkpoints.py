"""Saving and resuming `purescale train`: only as the same run, and never once it has diverged."""

import fcntl
import math
import os
import sys
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import purescale as ps
from purescale.checkpoint.storage import Place, locate
from purescale.cli.job import Job, as_flags
from purescale.comm.agreement import on_first_rank
from purescale.models import Text

CHECK_STEPS = 10
RUINOUS_RISE = 1.0  # In nats a byte. Weights are ruined long before they overflow.
# With others of these it would be another run. The rest of what is saved may change, with a notice.
_FIXED = ("width", "layers", "experts", "seed", "data", "optimizer")


class Diverged(ValueError):
    """The run is not worth going on with. Every rank raises it after the same step."""


class Checkpoints:
    """Looks at the weights every few steps and before each save, since a look waits for the GPU."""

    def __init__(self, job: Job, text: Text, mesh: ps.Backend, loss_of: Callable[[Any], float]) -> None:
        """`loss_of` scores weights on rows that never change, so that two scores can be compared."""
        self._job, self._mesh, self._loss_of = job, mesh, loss_of
        self._checked = self._saved = 0
        self._best = math.inf
        names = ("width", "layers", "experts", "seed", "lr", "batch", "length", "weights")
        self._settings = {name: getattr(job, name) for name in names} | {  # What decides the losses.
            "data": job.data and by_content(text),  # so that the file may move
            "optimizer": "SGD" if job.weights == "spectrain" else "AdamW",
        }

    def resume(self, params: Any, state: Any, stack: ExitStack) -> tuple[Any, Any, int]:
        """The newest parameters, state and step; or those given, and 0. `stack` holds the folder's lock."""
        folder, mesh, step = self._job.checkpoint, self._mesh, 0
        if folder is None:
            return params, state, 0
        on_first_rank(mesh, lambda: _lock(locate(folder), stack))
        self._best = self._loss_of(params)  # The newest checkpoint may itself be ruined.
        if ps.latest_step(folder, mesh) is not None:
            self._compare(ps.restore(folder, {"settings": self._settings}, mesh)[0]["settings"])
            tree, step = ps.restore(folder, {"params": params, "state": state}, mesh, donate=True)
            params, state, self._checked, self._saved = tree["params"], tree["state"], step, step
        if step < self._job.steps:
            ps.checkpoint.check_folder(folder, mesh, step=step)
        if 0 < step < self._job.steps:
            self._best = min(self._best, self._loss_of(params))
        mesh.stop_requested()  # From here on, SIGTERM lets the step end.
        return params, state, step

    def after_step(self, step: int, params: Any, state: Any) -> bool:
        """Save if that is due and the weights are sound. Returns whether this step is the last.

        A SIGTERM to any rank makes it the last on all. Raises if the weights are beyond hope, or unsound
        and the last.
        """
        job, mesh = self._job, self._mesh
        is_stopping = job.checkpoint is not None and mesh.stop_requested()
        is_last = is_stopping or step == job.steps
        is_due = is_last or (job.save_every is not None and step % job.save_every == 0)
        if is_due or step >= self._checked + CHECK_STEPS:
            self._checked = step
            if not ps.all_finite(params, mesh):
                raise self._diverged(f"by step {step} its weights are not finite")
        if job.checkpoint and is_due:
            loss = self._loss_of(params)
            problem = f"by step {step} its loss has risen from {self._best:.3g} to {loss:.3g}"
            if loss < self._best + RUINOUS_RISE:
                self._saved, self._best = step, min(self._best, loss)
                tree = {"settings": self._settings, "params": params, "state": state}
                ps.save(job.checkpoint, tree, mesh, step=step, keep=job.keep)
            elif is_last:
                raise self._diverged(problem)
            elif mesh.rank == 0:
                print(f"The run is not saved, since {problem}.", file=sys.stderr)
        return is_last

    def _compare(self, saved: dict[str, Any]) -> None:
        folder, settings = self._job.checkpoint, self._settings
        changed = [name for name in settings if saved[name] != settings[name]]
        if fixed := [name for name in changed if name in _FIXED]:
            raise ValueError(
                f"{folder} holds a run with {as_flags(saved, fixed)}, not {as_flags(settings, fixed)}: "
                "give the flags that it had, or another --checkpoint."
            )
        if changed and self._mesh.rank == 0:
            before, now = as_flags(saved, changed), as_flags(settings, changed)
            print(f"{folder} was trained with {before}, and goes on with {now}.", file=sys.stderr)

    def _diverged(self, problem: str) -> Diverged:
        job = self._job
        kept = f" The newest checkpoint in {job.checkpoint} is step {self._saved}." if self._saved else ""
        return Diverged(f"the run has diverged: {problem}. Give a lower --lr than {job.lr:g}.{kept}")


def by_content(text: Text) -> str:
    return f"(a text with the checksum {zlib.crc32(text.training.numpy().data):08x})"


def _lock(folder: Place, stack: ExitStack) -> None:
    """Keep a second job out while this one lives: with the same model, no save could tell them apart."""
    if not isinstance(folder, Path):
        return
    with suppress(OSError):  # Not every file system has locks, and a bad folder is reported later.
        folder.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is using {folder}: end it, or change --checkpoint.") from None
