"""Saving a run of `purescale train`, and going on with it only as the same run."""

import sys
import zlib
from pathlib import Path
from typing import Any

import purescale as ps
from purescale.cli.job import Job
from purescale.models import Text

# With others of these it would be another run. The rest of what is saved may change, with a notice.
_FIXED = ("width", "layers", "experts", "seed", "data", "optimizer")


def settings_of(job: Job, text: Text) -> dict[str, Any]:
    """What decides the losses, to be saved with each checkpoint."""
    names = ("width", "layers", "experts", "seed", "lr", "batch", "length", "weights")
    return {name: getattr(job, name) for name in names} | {
        # By content, so that the file may move.
        "data": job.data and by_content(text),
        "optimizer": "SGD" if job.weights == "spectrain" else "AdamW",
    }


def by_content(text: Text) -> str:
    return f"(a text with the checksum {zlib.crc32(text.training.numpy().data):08x})"


def resume(
    folder: Path, settings: dict[str, Any], params: Any, state: Any, mesh: ps.Backend
) -> tuple[Any, Any, int]:
    """The parameters, state and step of the newest checkpoint; or those given, and 0."""
    if ps.latest_step(folder, mesh) is None:
        return params, state, 0
    saved = ps.restore(folder, {"settings": settings}, mesh)[0]["settings"]
    changed = [name for name in settings if saved[name] != settings[name]]
    if fixed := [name for name in changed if name in _FIXED]:
        raise ValueError(
            f"{folder} holds a run with {as_flags(saved, fixed)}, not {as_flags(settings, fixed)}: "
            "give the flags that it had, or another --checkpoint."
        )
    if changed and mesh.rank == 0:
        before, now = as_flags(saved, changed), as_flags(settings, changed)
        print(f"{folder} was trained with {before}, and goes on with {now}.", file=sys.stderr)
    tree, step = ps.restore(folder, {"params": params, "state": state}, mesh, donate=True)
    return tree["params"], tree["state"], step


def as_flags(settings: dict[str, Any], names: list[str]) -> str:
    def as_flag(name: str) -> str:
        if name == "optimizer":
            return f"{settings[name]} (only --weights spectrain uses SGD)"
        flag, value = f"--{name.removeprefix('as_').replace('_', '-')}", settings[name]
        return (
            f"no {flag}" if value is None or value is False else flag if value is True else f"{flag} {value}"
        )

    return " and ".join(map(as_flag, names))
