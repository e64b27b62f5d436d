"""The commit protocol: every change to a run's folder. A kill at any point leaves each step whole or marked.

No folder is renamed. A file is renamed only from a mark to the manifest or back, or from one mark to another.
A bucket renames by copying and then deleting, so a kill may leave both names. The manifest then prevails.
"""

import re
import secrets
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from purescale.checkpoint.folders import DELETING, SAVING, StepFolder, look_at
from purescale.checkpoint.manifest import DATA_FILE, MANIFEST, read_manifest
from purescale.checkpoint.storage import (
    Damaged,
    Place,
    durably,
    for_each,
    listdir,
    make_folder,
    names_in,
    rename,
    sync_folder,
    written_whole,
)

SCRATCH = re.compile(r"\.(?:draft-[0-9]+|receipt-[0-9]+|committing)-(?P<token>[0-9a-f]{8})")
"""The files through which the ranks of one save meet."""
PROBE = re.compile(r"\.probe-[0-9a-f]{8}")
_DRAFT = re.compile(r"\.unfinished-[0-9a-f]{8}-[0-9a-f]{8}")
_HIDDEN_FOLDER = re.compile(r"\.unfinished-[0-9]+-[0-9a-f]+-[0-9a-f]{8}|\.deleted-[0-9a-f]{16}")
"""What a kill left of a save by the first release."""
_SPENT = ".deleting-00000000"
"""The mark that stays beside a user's files. It condemns nothing, so a step may be copied back there."""
_running: set[str] = set()
"""The marks of the saves that this process began as rank 0, and has not ended. Other saves were killed."""


def new_token() -> str:
    return secrets.token_hex(4)


def is_being_saved(folder: StepFolder) -> bool:
    return not folder.is_link and any(mark[0] in _running for mark in folder.marks(SAVING))


def token_of(mark: Place) -> str:
    """It is in the names of all the save's files."""
    return mark.name.removeprefix(".saving-")


def begin(path: Place) -> Place:
    """Make a step's folder, and the mark of a new save in it."""
    mark = path / f".saving-{new_token()}"
    _running.add(mark.name)
    try:
        make_folder(path)
        mark.touch(exist_ok=False)
        sync_folder(path)
    except OSError:
        abandon(mark)
        raise
    return mark


def end(mark: Place) -> None:
    _running.discard(mark.name)


def publish(mark: Place, manifest: bytes) -> None:
    """Make the save's files the step. If this raises, `abandon` leaves the step as it was.

    The mark itself becomes the manifest, so a save that was abandoned or cleared can no longer be published.
    """
    path = mark.parent
    previous = (path / MANIFEST).read_bytes() if (path / MANIFEST).exists() else None
    with durably(mark, existing=True) as file:
        file.write(manifest)
    if previous is not None:
        _condemn(path, _tokens(read_manifest(path).files))
    sync_folder(path)
    try:
        rename(mark, path / MANIFEST)
        sync_folder(path)
    except OSError:
        # A request that failed may yet have been done. If this fails too, the new step stays, and is whole.
        if not (path / MANIFEST).exists() or (path / MANIFEST).read_bytes() != manifest:
            raise
        if previous is None:
            rename(path / MANIFEST, mark)
        else:
            _condemn(path, [token_of(mark)])
            with written_whole(path / MANIFEST) as file:
                file.write(previous)
        raise


def abandon(mark: Place) -> None:
    """Delete what a save wrote, unless it was published. In a bucket, no rank may be writing."""
    end(mark)
    with suppress(OSError):
        _revoke(mark)
        token, names = token_of(mark), listdir(mark.parent)
        if token in _tokens(names) and f".deleting-{token}" not in names:  # Written after another had swept.
            _condemn(mark.parent, [token])
        sweep(mark.parent)


def delete(folder: StepFolder) -> None:
    """Delete a complete step. Files that no save wrote stay, and a mark with them."""
    first, *others = _tokens(folder.names or ()) or [new_token()]
    _condemn(folder.path, others)
    rename(folder.path / MANIFEST, folder.path / f".deleting-{first}")
    sweep(folder.path)


def clear_remains(directory: Place, folders: Sequence[StepFolder]) -> None:
    """Delete what killed runs left. What cannot be deleted is in nobody's way."""
    for name in names_in(directory):
        if _HIDDEN_FOLDER.fullmatch(name) and isinstance(directory, Path):
            shutil.rmtree(directory / name, ignore_errors=True)
        elif PROBE.fullmatch(name):
            with suppress(OSError):
                (directory / name).unlink()
    for folder in folders:
        has_remains = any(folder.marks(kind) for kind in (SAVING, DELETING, SCRATCH))
        if (has_remains or folder.is_unfinished) and not folder.is_link and not is_being_saved(folder):
            with suppress(OSError):
                for mark in folder.marks(SAVING):
                    _revoke(folder.path / mark[0])
                sweep(folder.path)


def sweep(path: Place) -> None:
    """Delete the files that the folder's marks condemn, then the marks, and the folder if that empties it."""
    folder = look_at(path)
    if folder is None or folder.names is None or folder.marks(SAVING):
        return
    marks = folder.marks(DELETING)
    condemned = {mark["token"] for mark in marks}
    if condemned and (path / MANIFEST).exists():
        try:
            condemned -= set(_tokens(read_manifest(path).files))
        except Damaged:
            return
    left = set(folder.names) - {mark[0] for mark in marks}
    doomed = {x for x in left if SCRATCH.fullmatch(x) or _DRAFT.fullmatch(x) or condemned & set(_tokens([x]))}
    for_each(path, lambda name: (path / name).unlink(missing_ok=True), sorted(doomed))
    left -= doomed
    for mark in marks:
        with suppress(FileNotFoundError):
            if not left or MANIFEST in left:
                (path / mark[0]).unlink()
            elif mark[0] != _SPENT:
                rename(path / mark[0], path / _SPENT)
    if not left:
        try:
            path.rmdir()
        except FileNotFoundError:
            pass
        except OSError:  # A rank that was still writing has added its file, or NFS keeps one that is open.
            _condemn(path, condemned)


def _revoke(mark: Place) -> None:
    with suppress(FileNotFoundError):
        rename(mark, mark.with_name(f".deleting-{token_of(mark)}"))


def _condemn(path: Place, tokens: Iterable[str]) -> None:
    for token in tokens:
        (path / f".deleting-{token}").touch()


def _tokens(names: Iterable[str]) -> list[str]:
    """Those of the saves that wrote the data files among these."""
    return sorted({match["token"] for match in map(DATA_FILE.fullmatch, names) if match})
