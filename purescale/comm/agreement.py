"""Work that each rank does alone, and whose failure all ranks raise. What travels between them is JSON."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from purescale.comm.backend import Backend
from purescale.comm.collectives import all_gather_json

T = TypeVar("T")
Kinds = Sequence[type[Exception]]


def on_every_rank(backend: Backend, work: Callable[[], Any], *, kinds: Kinds = ()) -> list[Any]:
    """Each rank's result of `work`, as JSON gives it back: tuples are lists, and keys are strings.

    If `work` raised on any rank, all raise the lowest such rank's error: as the first of `kinds`, OSError,
    ValueError and TypeError that it is, and else as a RuntimeError. `work` must not communicate.
    """
    if backend.size == 1:
        return all_gather_json(backend.group, work())
    kinds = (*kinds, OSError, ValueError, TypeError)
    cause: Exception | None = None
    try:
        outcome = {"result": work()}
    except Exception as error:
        cause, outcome = error, _described(error, kinds)
    outcomes = all_gather_json(backend.group, outcome)
    for rank, theirs in enumerate(outcomes):
        if "result" not in theirs:
            kind = {kind.__name__: kind for kind in kinds}.get(theirs["kind"], RuntimeError)
            text = f"{theirs['text']} (on rank {rank})"
            raise (kind(theirs["errno"], text) if theirs["errno"] else kind(text)) from cause
    return [theirs["result"] for theirs in outcomes]


def on_first_rank(backend: Backend, work: Callable[[], Any], *, kinds: Kinds = ()) -> Any:
    """The result of `work` on rank 0, as JSON gives it back, or its error, on every rank."""
    return on_every_rank(backend, work if backend.rank == 0 else lambda: None, kinds=kinds)[0]


def raising_together(backend: Backend, work: Callable[[], T], *, kinds: Kinds = ()) -> T:
    """This rank's own result of `work`, which may be anything and is not sent. Errors are raised on all."""
    own: list[T] = []
    on_every_rank(backend, lambda: own.append(work()), kinds=kinds)
    return own.pop()


def _described(error: Exception, kinds: Kinds) -> dict[str, Any]:
    errno = error.errno if isinstance(error, OSError) else None
    for kind in kinds:
        if isinstance(error, kind):
            text = str(error).removeprefix(f"[Errno {errno}] ")
            return {"kind": kind.__name__, "text": text, "errno": errno}
    return {"kind": None, "text": f"{type(error).__name__}: {error}", "errno": None}
