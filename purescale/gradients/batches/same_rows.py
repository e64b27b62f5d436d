"""Making sure that ranks which compute one batch together were given the same one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.group import as_bytes
from purescale.trees.devices import to_device
from purescale.trees.dry import IS_DRY
from purescale.trees.generators import fold_key

_SAMPLED = 1 << 14  # Elements of each tensor.


def require_same_rows(
    sharers: Backend, tensors: Sequence[Tensor], seeds: list[int], *, may_wait: bool
) -> list[int]:
    """For the ranks along the tensor and context axes, before they compute. All get the first one's seeds.

    Unless `may_wait`, values on a GPU are compared there, and a difference is raised by a later call.
    """
    if IS_DRY.get():
        return seeds
    checksum, group = checksum_of(tensors, sharers.device), sharers.group
    is_late = not (checksum.is_cpu or may_wait)
    own = [fold_key(0, repr([x.shape for x in tensors])), 0 if is_late else int(checksum), is_late, *seeds]
    group.all_gather(table := torch.tensor([own] * group.size, device="cpu"), label="rows").wait()

    def verdict(facts: list[object]) -> str | None:
        rank = next((rank for rank, fact in zip(group.ranks, facts, strict=True) if fact != facts[0]), None)
        return rank and (  # type: ignore[return-value]
            f"rank {group.ranks[0]} and rank {rank} were given different rows, but the ranks along the "
            "tensor and context axes compute one batch together. Choose the rows by mesh.rows.rank"
        )

    if any_is_late := bool(table[:, 2].any()):
        checksums = to_device(checksum, sharers.device).repeat(group.size)
        group.all_gather(checksums, label="rows").wait()
        sharers.checks.add(checksums, verdict)
    if problem := verdict(table[:, : 1 if any_is_late else 2].tolist()):
        raise ValueError(problem)
    return table[0, 3:].tolist()


def checksum_of(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Of a sample of the values. It is the same on any device, and stays on the host if they all are."""
    samples = [_sample(x) for x in tensors if x.layout == torch.strided and x.numel()]
    if not samples:
        return torch.zeros((), dtype=torch.int64, device="cpu")
    if not all(sample.is_cpu for sample in samples):
        samples = [to_device(sample, device) for sample in samples]
    values = torch.cat(samples)
    # Scrambled weights, so that swapped rows count. The products may wrap around.
    weights = torch.arange(1, len(values) + 1, device=values.device) * 0x2545F4914F6CDD1D
    return (values * (weights ^ (weights >> 29))).sum()


def _sample(x: Tensor) -> Tensor:
    stride = x.numel() // _SAMPLED | 1  # Odd, or it might see only some columns of rows of 2**n.
    return as_bytes(x.detach().flatten()[::stride].resolve_conj().resolve_neg().contiguous())
