"""What the first rank prints: a progress bar, lines for a log, or JSON."""

import json
import math
import resource
import sys
import time
from collections.abc import Callable

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch import Tensor

from purescale.cli.checkpoints import Diverged
from purescale.cli.flags import print_in_any_encoding
from purescale.cli.job import Job
from purescale.cli.speed import Speedometer
from purescale.comm import Backend

BAR_SECONDS = 0.25
LOG_STEPS = 10


class Reporter:
    """Collects each step's loss and norm. Reading one waits for the GPU, so it reads them seldom."""

    def __init__(self, job: Job, backend: Backend, first_step: int, speed: Speedometer) -> None:
        self._job, self._backend, self._step, self._speed = job, backend, first_step, speed
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._unread: list[tuple[Tensor, Tensor | None]] = []
        columns = BarColumn(20), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
        self._bar = Progress(*columns, auto_refresh=False)
        self._task = self._bar.add_task("", total=max(job.steps, first_step), completed=first_step)
        self._draws = self._bar.console.is_terminal and not job.json
        self._last_read = time.perf_counter()

    def __enter__(self) -> Callable[..., None]:
        print_in_any_encoding()
        if not self._job.json:
            print(_describe(self._job, self._backend, self._step), flush=True)
        if self._draws:
            self._bar.start()
        return self._report

    def __exit__(self, error: object, *_: object) -> None:
        has_results = error in (None, Diverged)
        if self._unread and has_results:
            self._read()
        if self._draws:
            self._bar.stop()
        if self._job.json and has_results:
            numbers = {"losses": _for_json(self._losses), "grad_norms": _for_json(self._norms)}
            print(json.dumps(numbers | self._speed.figures), flush=True)
        if self._step < self._job.steps and not error:
            print(f"Saved and stopped at step {self._step}. The same command resumes.", file=sys.stderr)

    def _report(self, _step: int, loss: Tensor, norm: Tensor | None = None) -> None:
        self._step += 1
        self._unread.append((loss, norm))
        if len(self._losses) + len(self._unread) == 1:
            float(loss)  # The clock starts again once the device has done the first step.
            self._speed.update(1)
        waited = time.perf_counter() - self._last_read
        if waited > BAR_SECONDS if self._draws else self._step % LOG_STEPS == 0:
            self._read()

    def _read(self) -> None:
        self._losses += [float(loss) for loss, _ in self._unread]
        self._norms += [float(norm) for _, norm in self._unread if norm is not None]
        self._unread.clear()
        job, self._last_read = self._job, time.perf_counter()
        self._speed.update(len(self._losses))
        peak = _peak_bytes(self._backend.device) / 2**20
        status = f"loss {self._losses[-1]:.3f}  {self._speed}  peak {peak:,.0f} MiB"
        if self._draws:
            self._bar.update(self._task, completed=self._step, description=status, refresh=True)
        elif not job.json:
            print(f"step {self._step}/{job.steps}  {status}", flush=True)


def _describe(job: Job, backend: Backend, first_step: int) -> str:
    parts = [f"{job.ranks} {backend.device.type} rank{'s' * (job.ranks > 1)}", f"ZeRO level {job.zero}"]
    if job.pipeline:
        parts.append(f"{job.pipeline} pipeline of {job.pipe_devices}")
    notes = {"offloaded": job.offload, "compiled": job.compile, f"in {job.dtype}": job.dtype != "float32"}
    parts += [note for note, holds in notes.items() if holds]
    resumed = f" Resumed at step {first_step} from {job.checkpoint}." if first_step else ""
    return f"Training on {', '.join(parts)}.{resumed}"


def _for_json(values: list[float]) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values]


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
