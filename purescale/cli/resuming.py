"""Saving a run of `purescale train`, and going on with it only as the same run."""

import sys
import tempfile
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
        "data": job.data and f"(a text with the checksum {zlib.crc32(text.training.numpy().data):08x})",
        "optimizer": "SGD" if job.weights == "spectrain" else "AdamW",
    }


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
            f"{folder} holds a run with {_as_flags(saved, fixed)}, not {_as_flags(settings, fixed)}: "
            "give the flags that it had, or another --checkpoint."
        )
    if changed and mesh.rank == 0:
        before, now = _as_flags(saved, changed), _as_flags(settings, changed)
        print(f"{folder} was trained with {before}, and goes on with {now}.", file=sys.stderr)
    tree, step = ps.restore(folder, {"params": params, "state": state}, mesh, donate=True)
    return tree["params"], tree["state"], step


def _as_flags(settings: dict[str, Any], names: list[str]) -> str:
    def as_flag(name: str) -> str:
        if name == "optimizer":
            return f"{settings[name]} (only --weights spectrain uses SGD)"
        return f"no --{name}" if settings[name] is None else f"--{name} {settings[name]}"

    return " and ".join(map(as_flag, names))


def require_writable(folder: Path) -> None:
    """Fail now, and not at the first save, when the training would be lost."""
    if (folder / "manifest.json").exists():
        raise ValueError(f"{folder} is one step's folder: give --checkpoint the folder above it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--checkpoint {folder} must be a folder to write in: {error.strerror}.") from None
