"""What a rank has called, to compare with its peers once something has gone wrong."""

import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from purescale.comm.failure import mismatch
from purescale.comm.group import Call

MODULUS = 2**31 - 1  # A prime, and so small that a sum over all ranks is exact in float64.
_REMEMBERED = 256


class PastCall(NamedTuple):
    sequence: str
    """A group's collectives, or its transfers from one rank to another. Its ranks must agree on all."""
    number: int
    signature: str
    checksum: int
    """Of the sequence's calls so far."""


class CallHistory:
    def __init__(self) -> None:
        self._recent: deque[PastCall] = deque(maxlen=_REMEMBERED)
        self._last: dict[str, PastCall] = {}

    def note(self, call: Call) -> int:
        """Returns this rank's term of a sum over the call's ranks, which is 0 if their histories agree."""
        group, where = call.group, "" if call.input.is_cpu else " on the GPU"
        if not call.uneven:
            checksum = self._add(group.name, call.signature(call.input) + where)
            return -checksum if group.rank else checksum * (group.size - 1)
        term = 0
        for sign, transfers in zip((1, -1), call.uneven, strict=True):
            for peer, x in transfers:
                src, dst = (group.ranks[group.rank], group.ranks[peer])[::sign]
                term += sign * self._add(f"{src} to {dst} in {group.name}", call.signature(x) + where)
        return term

    def calls(self) -> list[PastCall]:
        return [*self._recent, *self._last.values()]

    def _add(self, sequence: str, signature: str) -> int:
        _, number, _, checksum = self._last.get(sequence, (sequence, 0, "", 0))
        checksum = zlib.crc32(signature.encode(), checksum)
        self._last[sequence] = past = PastCall(sequence, number + 1, signature, checksum)
        self._recent.append(past)
        return checksum


def first_mismatch(histories: Mapping[int, Iterable[Sequence[Any]]]) -> str | None:
    """Names the earliest place at which two ranks' `calls()` differ. One may be behind the other."""
    seen: dict[tuple[str, int], tuple[int, PastCall]] = {}
    found = []
    for rank, calls in histories.items():
        for own in map(PastCall._make, calls):
            first, theirs = seen.setdefault(own[:2], (rank, own))
            if theirs.signature != own.signature:
                found.append((0, own.number, mismatch(first, theirs.signature, rank, own.signature)))
            elif theirs.checksum != own.checksum:
                text = f"Mismatch: ranks {first} and {rank} made different calls long before {own.signature}."
                found.append((1, own.number, f"{text} To find them, pass check_calls=True."))
    return min(found)[-1] if found else None
