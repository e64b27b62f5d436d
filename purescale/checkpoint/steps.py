"""The steps in a run's folder, as all ranks see them: finding, opening and deleting them."""

import operator
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from purescale.checkpoint import commit
from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.folders import find_steps, is_dcp, scan
from purescale.checkpoint.keep import delete_later, require_newest
from purescale.checkpoint.lookup import opened_together, slices_to_verify
from purescale.checkpoint.manifest import MANIFEST
from purescale.checkpoint.storage import Damaged, Location, Place, locate, make_folder, read_range, size_of
from purescale.comm import Backend, agreement
from purescale.comm.agreement import on_first_rank, raising_together, require_same
from purescale.comm.backend import local_backend
from purescale.trees.private import untransformed

T = TypeVar("T")
ATTEMPTS = 20
"""How often a reader starts over because a run that is saving took its step away."""


def latest_step(directory: Location, backend: Backend | None = None) -> int | None:
    """The newest step, or None. Every rank calls this, and gets the same answer.

    A save that has not ended is passed over. Any other step counts, even if it is damaged or has no manifest,
    so that `restore` reports it.

    Raises:
        ValueError: On every rank, if the ranks do not find the same steps.

    Example:
        >>> ps.save("latest", {"w": torch.ones(2)}, None, step=7)
        >>> ps.latest_step("latest"), ps.latest_step("elsewhere")
        (7, None)
    """
    backend = checked_backend(backend)
    return max(_survey(agreed(backend, directory)[0], backend), default=None)


def check_folder(directory: Location, backend: Backend | None = None, *, step: int | None = None) -> None:
    """Make the folder, and raise now what the first `save` to it would raise after hours of training.

    Every rank calls this.

    Args:
        directory: The folder that the run will save to.
        backend: The ranks that will save; None for one process.
        step: The step that the run starts from. The folder must hold no later one.

    Raises:
        ValueError: On every rank, if any cannot write there, or if they do not all see the same folder.

    Example:
        >>> ps.checkpoint.check_folder("new-run", step=0)
    """
    backend = checked_backend(backend)
    folder, step = agreed(backend, directory, step=step)
    probe = folder / f".probe-{commit.new_token()}"

    def leave_probe() -> None:
        try:
            if backend.rank == 0:
                require_newest(folder, scan(folder), step)
            # On every rank, since a client of NFS would go on believing that the folder is absent.
            make_folder(folder)
            probe.touch()
        except OSError as error:
            raise ValueError(f"{folder} must be a folder to write checkpoints in: {error.strerror}") from None

    def find_probe(name: str) -> None:
        if not (folder / name).exists():
            raise ValueError(unshared(folder))

    try:
        raising_together(backend, leave_probe)
        raising_together(backend, partial(find_probe, on_first_rank(backend, lambda: probe.name)))
    finally:
        with suppress(OSError):
            probe.unlink()


def rollback(directory: Location, backend: Backend | None = None, *, step: int) -> list[int]:
    """Delete the steps after `step`, so that a run can go on from it, and return their numbers.

    Every rank calls this. Of a step that is a link, only the link is deleted.

    Raises:
        ValueError: On every rank, with nothing deleted: if `step` is absent or fails a checksum, or a later
            step is write-protected, still being saved, or has no manifest that can be read.

    Example:
        >>> for step in range(3):
        ...     ps.save("diverged", {"w": torch.ones(2)}, None, step=step)
        >>> ps.checkpoint.rollback("diverged", step=0)
        [1, 2]
    """
    backend = checked_backend(backend)
    _, chosen, _ = read_step(directory, backend, step, partial(_verify, backend))
    deleted: list[int] = on_first_rank(backend, lambda: delete_later(locate(directory), chosen))
    return deleted


def checked_backend(backend: Backend | None) -> Backend:
    if backend is None:
        return local_backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a ps.Backend or None, not {backend!r}. Give a step as step=")
    return backend


def agreed(backend: Backend, directory: Location, **counts: int | None) -> tuple[Place, *tuple[Any, ...]]:
    """This rank's path to the folder, and the counts that all ranks gave. Only a step may be 0."""
    folder, counts = raising_together(
        backend,
        lambda: (locate(directory), {k: _count(k, v, least=int(k != "step")) for k, v in counts.items()}),
    )
    require_same(
        backend,
        counts,
        lambda d: f"{d.keys[0]} is {d.first} on rank 0 and {d.other} on rank {d.rank}: give one {d.keys[0]}",
    )
    return folder, *counts.values()


def on_any_rank(backend: Backend, work: Callable[[], object]) -> bool:
    """Whether `work` gives something true on any rank. Errors are raised on all."""
    found = raising_together(backend, work)
    with untransformed():
        return agreement.on_any_rank(backend, [found], "any rank")[0]


def read_step(
    directory: Location,
    backend: Backend | None,
    step: int | None,
    work: Callable[[StepReader], T],
    dcp: type[StepReader] | None = None,
) -> tuple[T, int, list[int]]:
    """Run `work` on a step, on every rank. Return its result, the step, and all steps.

    It starts over if the step is pruned or replaced meanwhile. `work` must raise `Damaged` on all ranks or on
    none. That is reported with the last good step. A reader knows only some slices: see `lookup`.
    `dcp` reads a folder of torch.distributed.checkpoint, which is otherwise refused.
    """
    folder, asked = agreed(backend := checked_backend(backend), directory, step=step)
    for _ in range(ATTEMPTS):
        steps = _survey(folder, backend)
        if not steps:
            hint = ". A copy of torch's needs its hidden file .metadata" if dcp else ""
            raise ValueError(f"there is no checkpoint in {folder}{hint}")
        chosen = max(steps) if asked is None else asked
        if chosen not in steps:
            raise ValueError(f"there is no step {chosen} in {folder}, whose newest are {list(steps)[-5:]}")
        identity = _identity(steps[chosen]) if backend.rank == 0 else None
        try:
            with _opened(steps[chosen], chosen, backend, dcp) as reader:
                return work(reader), chosen, list(steps)
        except Damaged as error:
            if on_first_rank(backend, partial(_is_unchanged, folder, chosen, identity)):
                raise ValueError(f"{error}. {_way_out(steps, chosen, backend)}") from None
    raise ValueError(
        f"{ATTEMPTS} times over, a step in {folder} was deleted or replaced before it could be read: let the "
        "run that saves there keep more steps"
    )


def _count(name: str, value: Any, *, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= (count := operator.index(value)) < 1 << 63:
        raise ValueError(f"{name} must be at least {least} and under 2**63, not {count}")
    return count


def unshared(folder: Place) -> str:
    return f"{folder} is not the same folder on every rank: give all ranks one on a shared file system"


def _survey(folder: Place, backend: Backend) -> dict[int, Place]:
    """The steps that rank 0 finds, once the others have seen the newest of them too."""

    def find() -> list[tuple[int, str]]:
        return [(step, "" if path == folder else path.name) for step, path in find_steps(folder).items()]

    def sees_the_same() -> bool:
        if not found:
            return not find_steps(folder)
        return os.path.lexists(path) if isinstance(path := folder / found[-1][1], Path) else path.exists()

    found = on_first_rank(backend, find)
    while backend.size > 1 and on_any_rank(backend, lambda: not sees_the_same()):
        before, found = found, on_first_rank(backend, find)
        if found == before:  # Else a save came between the two looks.
            raise ValueError(unshared(folder))
    return {step: folder / path for step, path in found}


def _opened(path: Place, step: int, backend: Backend, dcp: type[StepReader] | None = None) -> StepReader:
    """The step, once all ranks have seen the same manifest."""

    def look() -> tuple[type[StepReader], str | None]:
        if not (kind := dcp if is_dcp(path) else StepReader):
            raise ValueError(
                f"{path} was written by torch.distributed.checkpoint: read it with ps.checkpoint.read_dcp"
            )
        return kind, _head(path / MANIFEST) if backend.size > 1 and kind is StepReader else None

    kind, identity = raising_together(backend, look, kinds=[Damaged])
    require_same(backend, [kind.__name__, identity], lambda _: unshared(path), Damaged)
    reader = opened_together(kind, path, backend)
    if kind is StepReader and reader.manifest.step != step:
        raise Damaged(f"{path} holds step {reader.manifest.step}: give the folder its own name back")
    reader.hold_files(backend.size)
    return reader


def _head(manifest: Place) -> str:
    """Its start, whose file names or checksum change when the step is replaced."""
    return read_range(manifest, 0, min(size_of(manifest), 1024)).hex()


def _identity(path: Place) -> str | None:
    with suppress(Damaged):
        return _head(path / MANIFEST)
    return None


def _is_unchanged(folder: Place, step: int, identity: str | None) -> bool:
    path = find_steps(folder).get(step)
    return path is not None and _identity(path) == identity


def _way_out(steps: dict[int, Place], step: int, backend: Backend) -> str:
    """Names the newest earlier step that passes all its checksums."""
    for earlier in sorted((number for number in steps if number < step), reverse=True):
        with suppress(ValueError, OSError), _opened(steps[earlier], earlier, backend) as reader:
            _verify(backend, reader)
            return (
                f"The last good step is {earlier}: ask for step={earlier} to read it, and move {steps[step]} "
                "and other later steps away to train on from it"
            )
    return f"There is no good step before {step}"


def _verify(backend: Backend, reader: StepReader) -> None:
    def read() -> None:
        for name, stored in own:
            reader.verify(name, stored)

    own = slices_to_verify(reader, backend)
    raising_together(backend, read, kinds=[Damaged])
