"""Finding steps, and reading one into the layout of a given tree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from purescale.checkpoint.agreement import Damaged, checked_backend, on_every_rank, on_first_rank
from purescale.checkpoint.files import Reader
from purescale.checkpoint.filling import Filler
from purescale.checkpoint.folders import find_steps, folder_of
from purescale.checkpoint.manifest import Stored
from purescale.checkpoint.naming import NamedTree
from purescale.checkpoint.saving import as_count
from purescale.comm import Backend
from purescale.comm.backend import local_backend
from purescale.trees.outline import PyTree


def latest_step(directory: str | os.PathLike[str], backend: Backend | None = None) -> int | None:
    """The newest step that was saved to its end, or None. Every rank calls this, and gets the same answer.

    A step that was damaged afterwards still counts, so that `restore` reports it.
    """
    folder = folder_of(directory)
    return on_first_rank(checked_backend(backend), lambda: max(find_steps(folder), default=None))


def restore(
    directory: str | os.PathLike[str],
    like: PyTree,
    backend: Backend | None = None,
    *,
    step: int | None = None,
    strict: bool = True,
    donate: bool = False,
) -> tuple[PyTree, int]:
    """Read a checkpoint into a new tree that is laid out as `like`, and return it with its step.

    Every rank calls this, and reads only what it needs. The checkpoint may come from any layout.

    Args:
        directory: The folder that `save` was given, or one step's folder.
        like: Gives names, shapes, types, devices and sharding. It may leave out top-level entries of the
            saved tree. Meta tensors are restored to the backend's device. Any number, string,
            boolean or None stands for the saved one.
        backend: The ranks that restore together; None for one process.
        step: By default the newest.
        strict: With False, `like` may leave out anything, such as some of a model's layers.
        donate: Read into the memory of `like`, so that none is needed twice. That consumes its tensors once
            they are known to fit, even if a file then proves damaged.

    Raises:
        ValueError: On every rank, if there is no such step, if `like` does not fit, or if a file is damaged
            (the error then names the last good step). Also if a value that differs by rank is asked for on
            another number of ranks.
    """
    backend = checked_backend(backend)
    # Results stay in these lists, so that they are not sent to the other ranks.
    fillers, restored = [], []
    with reading(directory, backend, step) as (step, reader):
        on_every_rank(backend, lambda: fillers.append(Filler(reader(), NamedTree(like), backend, strict)))
        on_every_rank(backend, lambda: restored.append(fillers.pop().fill(donate)))
    return restored.pop(), step


def contents(directory: str | os.PathLike[str], *, step: int | None = None) -> dict[str, Any]:
    """What a checkpoint holds, by name, without reading its tensors: a meta tensor or the value itself.

    Tied names give one tensor. A value that differs by rank gives a list with one item for each rank. The
    rest of the result serves as `like` for `restore`.
    """
    with reading(directory, local_backend(), step) as (_, reader):
        entries = reader().manifest.entries
    listing: dict[str, Any] = {}
    for names, copies in entries:
        values = [
            torch.empty(copy.shape, dtype=copy.dtype, device="meta") if isinstance(copy, Stored) else copy
            for copy in copies
        ]
        listing |= dict.fromkeys(names, values[0] if len(values) == 1 else values)
    return listing


def choose_step(
    directory: str | os.PathLike[str], backend: Backend, step: int | None
) -> tuple[dict[int, Path], int]:
    """All steps' folders as rank 0 sees them, and the step to read."""
    folder = folder_of(directory)
    asked = on_every_rank(backend, lambda: None if step is None else as_count("step", step, least=0))
    if len(set(asked)) > 1:
        raise ValueError(f"every rank must restore one step, but they asked for {asked}")
    found = on_first_rank(backend, lambda: {n: p.relative_to(folder) for n, p in find_steps(folder).items()})
    if not found:
        raise ValueError(f"there is no checkpoint in {folder}")
    chosen = max(found) if asked[0] is None else asked[0]
    if chosen not in found:
        raise ValueError(f"there is no step {chosen} in {folder}, whose newest are {list(found)[-5:]}")
    return {number: folder / path for number, path in found.items()}, chosen


@contextmanager
def reading(
    directory: str | os.PathLike[str], backend: Backend, step: int | None
) -> Iterator[tuple[int, Callable[[], Reader]]]:
    """The step to read, and a function that opens it. Damage raises with the last good step."""
    steps, step = choose_step(directory, backend, step)
    try:
        yield step, partial(_open_step, steps, step)
    except Damaged as error:
        raise ValueError(f"{error}. {_way_out(steps, step, backend)}") from None


def _open_step(steps: dict[int, Path], step: int) -> Reader:
    reader = Reader(steps[step])
    if reader.manifest.step != step:
        raise Damaged(f"{steps[step]} holds step {reader.manifest.step}: give the folder its own name back")
    return reader


def _way_out(steps: dict[int, Path], step: int, backend: Backend) -> str:
    """Names the newest earlier step that passes all its checksums."""

    def verify(earlier: int) -> None:
        _open_step(steps, earlier).verify(backend.rank, backend.size)

    for earlier in sorted((number for number in steps if number < step), reverse=True):
        with suppress(Damaged, OSError):
            on_every_rank(backend, partial(verify, earlier))
            return f"The last good step is {earlier}: ask for step={earlier}, or move {steps[step]} away"
    return f"There is no good step before {step}"
