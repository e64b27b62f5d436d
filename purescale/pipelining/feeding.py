"""Taking batches, and making sure that the ranks agree about them."""

import zlib
from collections.abc import Iterable, Sized

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.group import as_bytes
from purescale.gradients.batches import Microbatches
from purescale.trees.outline import PyTree, walk
from purescale.trees.ownership import empty_like

_SAMPLED = 4096  # Elements of each tensor.
_NOTHING = object()


class Roll:
    """What each rank says of one batch. It goes from host to host, and is read later, so nobody stalls."""

    def __init__(self, voters: Backend, pipe: Backend, batch: Microbatches | None) -> None:
        self._voters = voters
        self._answers = torch.zeros(voters.size, 2, dtype=torch.int64, device="cpu")
        fingerprint = -1 if batch is None else _fingerprint(batch) if pipe.size > 1 else 0
        self._answers[voters.rank] = torch.tensor([pipe.group.ranks[0], fingerprint], device="cpu")
        self._handle = voters.group.all_gather(self._answers, label="batch")

    def has_absentee(self) -> bool:
        """Whether some rank has no batch. It raises if two ranks of one pipeline have different ones."""
        self._handle.wait()
        answers = self._answers.tolist()
        if any(fingerprint < 0 for _, fingerprint in answers):
            return True
        firsts: dict[int, tuple[int, int]] = {}
        for rank, (pipeline, fingerprint) in zip(self._voters.group.ranks, answers, strict=True):
            first, expected = firsts.setdefault(pipeline, (rank, fingerprint))
            if fingerprint != expected:
                raise ValueError(
                    f"rank {first} and rank {rank} are in one pipeline, but were given different batches. "
                    "Choose the rows by the position on the other axes, such as mesh['data'].rank"
                )
        return False


class Feed:
    """Batches from an iterator, read one update ahead. If a rank has none, all raise at the same step."""

    def __init__(
        self, batches: Iterable[PyTree], updates: int, microbatches: int, backend: Backend, pipe: Backend
    ) -> None:
        shortest = min(backend.all_gather_object(len(batches) if isinstance(batches, Sized) else updates))
        if shortest < updates:
            raise _too_few_batches(shortest, updates)
        self._batches, self._updates, self._microbatches = iter(batches), updates, microbatches
        self._backend, self._pipe = backend, pipe
        self._failure: Exception | None = None
        self._read(0)

    def take(self, update: int) -> Microbatches:
        batch = self._next
        if self._roll.has_absentee() or batch is None:
            reasons = self._backend.all_gather_object(self._failure and str(self._failure))
            rank, reason = next(pair for pair in enumerate(reasons) if pair[1] is not None)
            raise self._failure or ValueError(f"rank {rank} has no batch for update {update}: {reason}")
        if update + 1 < self._updates:
            self._read(update + 1)
        return batch

    def _read(self, update: int) -> None:
        self._next: Microbatches | None = None
        try:
            if (batch := next(self._batches, _NOTHING)) is _NOTHING:
                raise _too_few_batches(update, self._updates)
            self._next = Microbatches(batch, self._microbatches, self._backend.device)
            # A loader may fill the same memory again, and this batch is in use until after the next is read.
            self._next.whole = optree.tree_map(_copy, self._next.whole)
        except Exception as error:
            self._failure = error
        self._roll = Roll(self._backend, self._pipe, self._next)


def _copy(leaf: object) -> object:
    if not isinstance(leaf, Tensor):
        return leaf
    return empty_like(leaf).copy_(leaf) if leaf.is_pinned() else leaf.clone()


def _too_few_batches(found: int, updates: int) -> ValueError:
    return ValueError(
        f"the schedule makes {updates} updates, but there are only {found} batches. "
        f"Give one batch for each update, or make the schedule with updates={max(found, 1)}"
    )


def _fingerprint(batch: Microbatches) -> int:
    """A checksum of the shapes, and of a sample of the values on the host."""
    checksum = 0
    for _, tensor in sorted(pair for pair in walk(batch.whole) if isinstance(pair[1], Tensor)):
        checksum = zlib.crc32(repr(tuple(tensor.shape)).encode(), checksum)
        if tensor.is_cpu and tensor.layout == torch.strided:
            sample = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED]
            checksum = zlib.crc32(as_bytes(sample.resolve_conj().contiguous()).numpy().data, checksum)
    return checksum
