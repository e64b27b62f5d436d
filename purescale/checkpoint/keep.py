"""What a save may replace and `keep=` may delete: only steps of its own model, and none better than it."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

from purescale.checkpoint import commit
from purescale.checkpoint.comparing import Flaws, divergence, other_model
from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.folders import SAVING, StepFolder, is_one_step, scan, step_path
from purescale.checkpoint.manifest import Manifest, ManifestEntry, read_manifest
from purescale.checkpoint.storage import Damaged, Place, for_each, make_folder, size_of, sync_folder

CHECKED_STEPS = 2
"""So many of the steps that `keep` leaves are opened, so that damaged ones do not push out the last good."""


def require_newest(directory: Place, folders: Sequence[StepFolder], step: int | None) -> None:
    """Refuse a folder in which a restart would not resume from what a run at `step` saves."""
    if not folders and is_one_step(directory):
        raise ValueError(f"{directory} is one step's folder: save into the folder above it")
    if step is not None and (later := [folder.step for folder in _later(folders, step)]):
        raise ValueError(
            f"{directory} already holds step {later[-1]}, which a restart would resume in place of this run, "
            f"now at step {step}. Resume from it, or save to another folder. To go back on purpose, move the "
            "later steps away, or delete them with ps.checkpoint.rollback"
        )


def begin_step(directory: Place, step: int, entries: Sequence[ManifestEntry]) -> tuple[str, bool]:
    """The name of a new save's mark, and whether it replaces a step. A refusal comes before any change."""
    folders, path = scan(directory), step_path(directory, step)
    require_newest(directory, folders, step)
    old = next((folder for folder in folders if folder.step == step), None)
    if old is None and path.exists():
        raise ValueError(f"{path} is a file, where the step's folder must go: move it away")
    if old and old.is_link:
        raise ValueError(
            f"{path} is a link, and a save would change what it points to: remove it, or save a later step"
        )
    if old and _is_taken(old) and (difference := other_model(entries, _require_ours(old).entries)):
        raise ValueError(f"{path} holds another model ({difference}): move it away, or use another folder")
    make_folder(directory)
    commit.clear_remains(directory, folders)
    return commit.begin(path).name, bool(old and old.is_complete)


def require_no_worse(path: Place, new: Manifest, flaws: Flaws) -> None:
    """Refuse to replace the step at `path` with one that has diverged since."""
    with suppress(Damaged):
        if flaw := divergence(new, flaws, StepReader(path)):
            raise ValueError(f"{path} is not replaced, since {flaw}: restore it, or save a later step")


def prune(directory: Place, new: Manifest, flaws: Flaws, keep: int, every: int | None) -> None:
    """Delete earlier steps until `keep` remain, but none from the first that `new` does not supersede.

    Those whose number is a multiple of `every` stay as well.
    """
    earlier = [
        folder
        for folder in reversed(scan(directory))
        if folder.step < new.step and folder.is_complete and not folder.is_link and not folder.marks(SAVING)
    ]
    if len(earlier) < keep:
        return
    kept = 0
    for folder in earlier:
        if kept < keep - 1:
            kept += kept >= CHECKED_STEPS or _has_its_files(folder.path)
            continue
        if every and folder.step % every == 0:
            continue
        # Without a manifest that we can read, a folder is not known to be ours. And two saves may both prune.
        with suppress(Damaged, FileNotFoundError):
            if folder.is_protected:
                warnings.warn(f"keep= leaves {folder.path}, which is write-protected", stacklevel=1)
            elif reason := _why_to_spare(StepReader(folder.path), new, flaws):
                warnings.warn(f"keep= leaves {folder.path} and earlier steps, since {reason}", stacklevel=1)
                return
            else:
                commit.delete(folder)


def delete_later(directory: Place, step: int) -> list[int]:
    """Delete the steps after this one, or none of them, and return their numbers."""
    later = _later(scan(directory), step)
    for folder in later:
        if not folder.is_link:
            _require_ours(folder)
    for folder in reversed(later):
        if folder.is_link:
            folder.path.unlink()
        else:
            commit.delete(folder)
    sync_folder(directory)
    return [folder.step for folder in later]


def _why_to_spare(old: StepReader, new: Manifest, flaws: Flaws) -> str | None:
    if difference := other_model(new.entries, old.manifest.entries):
        return f"it holds another model ({difference})"
    return divergence(new, flaws, old)


def _is_taken(folder: StepFolder) -> bool:
    return not folder.is_unfinished or commit.is_being_saved(folder)


def _later(folders: Sequence[StepFolder], step: int) -> list[StepFolder]:
    return [folder for folder in folders if folder.step > step and _is_taken(folder)]


def _require_ours(folder: StepFolder) -> Manifest:
    """The manifest of a step that may be replaced or deleted."""
    if commit.is_being_saved(folder):
        raise ValueError(
            f"step {folder.step} is still being saved to {folder.path.parent}: wait for that save first"
        )
    try:
        manifest = read_manifest(folder.path)
    except Damaged as error:
        raise ValueError(f"{error}, so {folder.path} is left alone: move it away") from None
    if folder.is_protected:
        raise ValueError(f"{folder.path} is write-protected: make it writable, or move it away")
    return manifest


def _has_its_files(path: Place) -> bool:
    with suppress(Damaged):
        files = read_manifest(path).files
        return all(for_each(path, lambda name: size_of(path / name) == files[name].bytes, files))
    return False
