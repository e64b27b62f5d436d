"""Integer keys that fix random streams."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import torch
from torch import Tensor

from purescale.trees.private import untransformed


def fold_key(key: int, *parts: int | str) -> int:
    """A new key below 2**63, the same in every process and version, and unrelated to that of other parts."""
    try:
        words = [operator.index(key), *(p if isinstance(p, str) else operator.index(p) for p in parts)]
    except TypeError:
        raise TypeError(f"a key is an integer, folded with integers and strings: {(key, *parts)}") from None
    return int.from_bytes(blake2b(ascii(words).encode(), digest_size=8).digest(), "little") >> 1


@contextmanager
def seeded(key: int | None, device: torch.device | str) -> Iterator[None]:
    """Draw from `key` on the CPU and on `device`, then put both generators back. None does nothing."""
    if key is None:
        yield
        return
    device = torch.device(device)
    with _forked(device):
        for generator in _generators(device):
            generator.manual_seed(key)
        yield


def random_state(device: torch.device) -> list[Tensor]:
    with untransformed():
        return [generator.get_state() for generator in _generators(device)]


@contextmanager
def replayed(state: list[Tensor], device: torch.device) -> Iterator[None]:
    """Draw again what followed a `random_state`, then put the generators back."""
    with _forked(device):
        _set_state(state, device)
        yield


@contextmanager
def _forked(device: torch.device) -> Iterator[None]:
    before = random_state(device)
    try:
        yield
    finally:
        _set_state(before, device)


def _set_state(states: list[Tensor], device: torch.device) -> None:
    with untransformed():
        for generator, state in zip(_generators(device), states, strict=True):
            generator.set_state(state)


def _generators(device: torch.device) -> list[torch.Generator]:
    # torch.manual_seed would seed every GPU, and takes a hundred times as long.
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]
