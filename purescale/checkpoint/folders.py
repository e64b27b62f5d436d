"""What a run's folder holds. A step is complete when its manifest is there; nothing here writes."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from purescale.checkpoint.lookup import read_part
from purescale.checkpoint.manifest import DATA_FILE, DCP_METADATA, MANIFEST, read_manifest
from purescale.checkpoint.storage import Damaged, Place, listdir, listings_below

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_FEW_STEPS = 16
"""So many are listed one by one. A listing of the whole run would also page through its logs."""
SAVING = re.compile(r"\.saving-(?P<token>[0-9a-f]{8})")
"""Marks a save in progress. The manifest is written into it."""
DELETING = re.compile(r"\.deleting-(?P<token>[0-9a-f]{8})")
"""Marks the data files with that token as no part of a step, unless the manifest lists them."""


class StepFolder(NamedTuple):
    """A step's folder, as it was when it was listed."""

    step: int
    path: Place
    names: list[str] | None
    """None if it cannot be listed."""
    is_link: bool

    @property
    def is_complete(self) -> bool:
        return MANIFEST in (self.names or ())

    @property
    def is_unfinished(self) -> bool:
        """Whether it is ours to pass over and to clear. What a link points to never is."""
        if self.names is None or self.is_link or self.is_complete:
            return False
        return not self.names or bool(self.marks(SAVING) or self.marks(DELETING))

    @property
    def is_protected(self) -> bool:
        """Whether its owner took away the right to write, which root and an unlink would not notice."""
        if not isinstance(self.path, Path):
            return False
        paths = [self.path, *[self.path / MANIFEST] * self.is_complete]
        may_write = os.access(self.path, os.W_OK, effective_ids=True)
        return not may_write or any(not path.stat().st_mode & 0o222 for path in paths)

    def marks(self, kind: re.Pattern[str]) -> list[re.Match[str]]:
        return [mark for name in self.names or () if name[0] == "." and (mark := kind.fullmatch(name))]


def step_path(directory: Place, step: int) -> Place:
    return directory / f"step-{step}"


def look_at(path: Place, names: list[str] | None = None) -> StepFolder | None:
    """The step's folder, unless there is none. It is listed unless its `names` are known."""
    is_link = isinstance(path, Path) and os.path.islink(path)
    try:
        names = names or listdir(path)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not is_link:
            return None
    return StepFolder(int(path.name.removeprefix("step-")), path, names, is_link)


def scan(directory: Place) -> list[StepFolder]:
    """Every step's folder, oldest first, the unfinished ones included."""
    numbers = _numbers(directory)
    while True:
        known = listings_below(directory) if len(numbers) > _FEW_STEPS else {}
        paths = (step_path(directory, step) for step in numbers)
        found = [folder for path in paths if (folder := look_at(path, known.get(path.name)))]
        if found and found[-1].step == numbers[-1] and found[-1].is_complete:
            return found
        # A run that is saving may have pruned all that was listed, once a step that was not listed appeared.
        listed, numbers = set(numbers), _numbers(directory)
        if listed.issuperset(numbers):
            return found


def find_steps(directory: Place) -> dict[int, Place]:
    """The steps' folders, oldest first, those that cannot be read included: none is skipped in silence.

    A step's own folder is a directory of that one step.
    """
    steps = {folder.step: folder.path for folder in scan(directory) if not folder.is_unfinished}
    if not steps and is_one_step(directory):
        if is_dcp(directory):  # It does not record its step.
            return {int(number[0]) if (number := re.search(r"[0-9]+$", directory.name)) else 0: directory}
        first = read_part(directory, 0, 1 << 20)
        return {(first.manifest if first else read_manifest(directory)).step: directory}
    return steps


def is_one_step(directory: Place) -> bool:
    with suppress(FileNotFoundError, Damaged):
        names = listdir(directory)
        has_data = any(map(DATA_FILE.fullmatch, names)) or DCP_METADATA in names
        return has_data or (MANIFEST in names and bool(read_manifest(directory)))
    return False


def is_dcp(folder: Place) -> bool:
    """Whether torch.distributed.checkpoint wrote it."""
    with suppress(OSError):
        return not (folder / MANIFEST).exists() and (folder / DCP_METADATA).exists()
    return False


def _numbers(directory: Place) -> list[int]:
    try:
        names = listdir(directory)
    except NotADirectoryError:
        raise ValueError(f"{directory} is a file, or within one: give a folder for checkpoints") from None
    except FileNotFoundError:
        for path in (directory, *directory.parents) if isinstance(directory, Path) else ():
            if path.is_symlink() and not path.exists():
                raise ValueError(
                    f"{path} is a link to {path.readlink()}, which is not there: mount or make that folder"
                ) from None
        return []
    return sorted(int(match[1]) for match in map(_STEP.fullmatch, names) if match)
