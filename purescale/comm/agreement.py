"""Asking whether the ranks agree, and raising on all of them. What travels between them is JSON."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from purescale.comm.collectives import all_gather_json, broadcast_json, vote
from purescale.comm.group import Group
from purescale.trees.dry import IS_DRY

T = TypeVar("T")
Kinds = Sequence[type[Exception]]


class HasGroup(Protocol):
    """A `Backend`, which cannot be imported here, since it needs this file for its meshes."""

    group: Group


class Difference(NamedTuple):
    """What rank 0 and the lowest rank that disagrees with it have at one place in nested dicts."""

    keys: tuple[str, ...]
    first: Any
    other: Any
    rank: int


def require_same(
    backend: HasGroup, facts: Any, explain: Callable[[Difference], str], kind: type[ValueError] = ValueError
) -> None:
    """Raise a ValueError on every rank unless all have these `facts`, which must be JSON.

    Ranks that agree pay for one all-reduce of a digest. A key that a rank lacks has the value "missing".
    """
    if backend.group.size == 1:
        return
    digest = int.from_bytes(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:7])
    if not sum(vote(backend.group, [digest, -digest], "max", "agreement")):
        return
    first, *others = all_gather_json(backend.group, facts)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise kind(explain(_narrowed(Difference((), first, other, rank))))


def _narrowed(difference: Difference) -> Difference:
    keys, first, other, rank = difference
    if isinstance(first, Mapping) and isinstance(other, Mapping):
        for key in {**first, **other}:
            if (ours := first.get(key, "missing")) != (theirs := other.get(key, "missing")):
                return _narrowed(Difference((*keys, key), ours, theirs, rank))
    return difference


def on_any_rank(backend: HasGroup, claims: Sequence[object], label: str) -> list[bool]:
    """For each claim, whether some rank makes it. The hosts vote, so no GPU is waited for."""
    votes = torch.tensor(list(map(bool, claims)), dtype=torch.uint8, device="cpu")
    backend.group.all_reduce(votes, "max", label=label).wait()
    return votes.bool().tolist()


def raising_together(backend: HasGroup, work: Callable[[], T], *, kinds: Kinds = ()) -> T:
    """This rank's own result of `work`, which must not communicate. If none fails, it costs one vote.

    If `work` raised on any rank, all raise the lowest such rank's error: as the first of `kinds`, OSError,
    ValueError and TypeError that it is, and else as a RuntimeError.
    """
    group, kinds = backend.group, (*kinds, OSError, ValueError, TypeError)
    if group.size == 1:
        return work()
    failure = cause = None
    try:
        result = work()
    except Exception as error:
        cause, failure = error, _described(error, kinds)
    if not any(vote(group, [failure is not None], "sum", "failures")):
        return result
    rank, (index, errno, text) = next(pair for pair in enumerate(all_gather_json(group, failure)) if pair[1])
    kind, text = (*kinds, RuntimeError)[index], f"{text} (on rank {rank})"
    raise (kind(errno, text) if errno else kind(text)) from cause


def on_every_rank(backend: HasGroup, work: Callable[[], Any], *, kinds: Kinds = ()) -> list[Any]:
    """Each rank's result of `work`, as JSON gives it back: tuples are lists. Errors are raised on all."""
    return all_gather_json(backend.group, raising_together(backend, work, kinds=kinds))


def on_first_rank(backend: HasGroup, work: Callable[[], Any], *, kinds: Kinds = ()) -> Any:
    """The result of `work` on rank 0, as JSON gives it back, or its error, on every rank."""
    works = not backend.group.rank or IS_DRY.get()  # In a dry run, this rank stands for all.
    result = raising_together(backend, lambda: work() if works else None, kinds=kinds)
    return broadcast_json(backend.group, result)


def _described(error: Exception, kinds: Kinds) -> tuple[int, int | None, str]:
    errno = error.errno if isinstance(error, OSError) else None
    for index, kind in enumerate(kinds):
        if isinstance(error, kind):
            return index, errno, str(error).removeprefix(f"[Errno {errno}] ")
    return len(kinds), None, f"{type(error).__name__}: {error}"
