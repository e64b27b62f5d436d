"""Making sure that ranks which compute one batch together were given the same one."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.group import as_bytes
from purescale.trees.devices import to_device
from purescale.trees.dry import IS_DRY
from purescale.trees.generators import fold_key

_COLUMNS = 257  # Odd, or the signs of a row of float64s would cancel.
_OTHER_ROWS = (
    "were given different rows, but the ranks along the tensor and context axes compute one batch together"
)


class BatchComparison:
    """This rank's part in comparing the batches of `peers`, on a vote of the hosts that adds up `ballot`s.

    Equal batches' ballots cancel. If any batch is on a GPU, the vote covers only the shapes and the `listed`
    checksums of Python's lists, and the `checksum`s are left to `differing_pair`.
    """

    def __init__(
        self, peers: Backend, tensors: Sequence[Tensor], listed: Sequence[int], *, may_wait: bool = False
    ) -> None:
        checksum = checksum_of(tensors, peers.device)
        self._peers, self.checksum = peers, checksum.cpu() if may_wait else checksum
        facts = repr(([x.shape for x in tensors], *listed)), int(self.checksum) if self.checksum.is_cpu else 0
        self._hashes = [fold_key(peers.group.ranks[0], fact) % 2**31 for fact in facts]
        weight = 1 if peers.rank else 1 - peers.size
        self.ballot = [*(weight * x for x in self._hashes), not self.checksum.is_cpu]

    def read(self, sums: Sequence[int], voters: Backend) -> tuple[int, Tensor | None]:
        """The `differing_pair` that the hosts know of, and the checksum if the GPUs must still compare it."""
        shapes, values, is_on_gpu = sums
        left = to_device(self.checksum, voters.device) if is_on_gpu else None
        if not shapes and (is_on_gpu or not values):
            return 0, left
        known = torch.tensor(self._hashes[: 1 if is_on_gpu else 2], device="cpu")
        return int(differing_pair(known, self._peers, voters)), left


def differing_pair(values: Tensor, peers: Backend, voters: Backend) -> Tensor:
    """On all `voters`: 0, or two ranks that are peers and have different values, as one number."""
    first, ranks = values.clone(), peers.group.ranks
    peers.group.broadcast(first, 0, label="batch").wait()
    pair = (first != values).any() * (ranks[0] << 32 | ranks[peers.rank])
    voters.group.all_reduce(pair, "max", label="batch").wait()
    return pair


def verdict_on_pair(fault: str, pair: int) -> str | None:
    first, other = divmod(pair, 2**32)
    return f"rank {first} and rank {other} {fault}. Choose the rows by mesh.rows.rank" if pair else None


def require_same_rows(
    sharers: Backend, tensors: Sequence[Tensor], listed: Sequence[int], seeds: list[int], *, may_wait: bool
) -> list[int]:
    """For the ranks along the tensor and context axes, before they compute. All get the first one's seeds.

    Unless `may_wait`, values on a GPU are compared there, and a difference is raised by a later call.
    """
    if IS_DRY.get():
        return seeds
    comparison = BatchComparison(sharers, tensors, listed, may_wait=may_wait)
    vote = torch.tensor([*comparison.ballot, *([0] * len(seeds) if sharers.rank else seeds)], device="cpu")
    sharers.group.all_reduce(vote, "sum", label="rows").wait()
    pair, left = comparison.read(vote[:3].tolist(), sharers)
    if pair:
        raise ValueError(verdict_on_pair(_OTHER_ROWS, pair))
    if left is not None:
        sharers.checks.add(differing_pair(left, sharers, sharers), partial(verdict_on_pair, _OTHER_ROWS))
    return vote[3:].tolist()


def checksum_of(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Of all their values. It is the same on any device, and stays on the host if they all are."""
    parts = [_folded(x) for x in tensors if x.layout == torch.strided and x.numel()]
    if not parts:
        return torch.zeros((), dtype=torch.int64, device="cpu")
    if not all(part.is_cpu for part in parts):
        parts = [to_device(part, device) for part in parts]
    values = torch.cat(parts)
    # Scrambled weights, so that swapped rows count. The products may wrap around.
    weights = torch.arange(1, len(values) + 1, device=values.device) * 0x2545F4914F6CDD1D
    return (values * (weights ^ (weights >> 29))).sum()


def _folded(x: Tensor) -> Tensor:
    """A large tensor's bytes, as a table of words, give way to the sums of its rows and of its columns."""
    data = as_bytes(x.detach().resolve_conj().resolve_neg().contiguous())
    if not (size := len(data) - len(data) % (8 * _COLUMNS)):
        return data
    data = data.clone() if data.storage_offset() % 8 else data
    table = data[:size].view(torch.int64).view(-1, _COLUMNS)
    return torch.cat([as_bytes(table.sum(0)), as_bytes(table.sum(1)), data[size:]])
