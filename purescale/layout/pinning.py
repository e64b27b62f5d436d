"""Packing pinned storages into few blocks, since torch rounds each block up to a power of two."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import UntypedStorage

_ALIGNMENT = 256
_LARGEST_BLOCK = 1 << 32

_Block = tuple[int, tuple[tuple[int, int], ...]]
"""Its bytes, and the index and offset of each storage in it."""


def pinned_storages(sizes: Sequence[int]) -> list[UntypedStorage]:
    """Storages of these sizes in bytes. A block is freed with the last storage in it."""
    storages: dict[int, UntypedStorage] = {}
    for size, members in pack(tuple(sizes)):
        block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()
        storages |= {index: block[offset : offset + sizes[index]] for index, offset in members}
    return [storages[index] for index in range(len(sizes))]


@lru_cache(maxsize=16)
def pack(sizes: tuple[int, ...]) -> tuple[_Block, ...]:
    """Ever smaller blocks, each filled from the largest size down, until one for all the rest is best."""
    padded = [max(size + -size % _ALIGNMENT, _ALIGNMENT) for size in sizes]
    left = sorted(range(len(sizes)), key=padded.__getitem__, reverse=True)
    blocks: list[_Block] = []
    choices: list[tuple[_Block, ...]] = []
    while left:
        enough = _power_of_two(sum(padded[index] for index in left))
        if enough <= _LARGEST_BLOCK:
            choices.append((*blocks, _fill(enough, left, padded)[0]))
        size = max(min(enough // 2, _LARGEST_BLOCK), _power_of_two(padded[left[0]]))
        block, left = _fill(size, left, padded)
        blocks.append(block)
    return min([*choices, tuple(blocks)], key=lambda choice: sum(size for size, _ in choice))


def _fill(size: int, indices: list[int], sizes: list[int]) -> tuple[_Block, list[int]]:
    """A block with all that fits, and the indices that did not."""
    members, left, offset = [], [], 0
    for index in indices:
        if offset + sizes[index] <= size:
            members.append((index, offset))
            offset += sizes[index]
        else:
            left.append(index)
    return (size, tuple(members)), left


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
