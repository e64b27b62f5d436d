"""Integer keys that fix random streams."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b

import torch

from purescale.trees.generators import Stream, ambient_streams


def fold_key(key: int, *parts: int | str) -> int:
    """A new key below 2**63, the same in every process and version, and unrelated to that of other parts."""
    try:
        words = [operator.index(key), *(p if isinstance(p, str) else operator.index(p) for p in parts)]
    except TypeError:
        raise TypeError(f"a key is an integer, folded with integers and strings: {(key, *parts)}") from None
    return int.from_bytes(blake2b(ascii(words).encode(), digest_size=8).digest(), "little") >> 1


@contextmanager
def seeded(key: int | None, device: torch.device | str) -> Iterator[None]:
    """Draw from `key` in torch (on the CPU and `device`), NumPy and `random`, then put their states back.

    None does nothing.
    """
    streams = [] if key is None else ambient_streams(torch.device(device))
    with forked(streams):
        for stream in streams:
            stream.seed(seed_for(stream, key or 0))
        yield


def seed_for(stream: Stream, key: int) -> int:
    """NumPy and torch have the same algorithm, so one seed would give them the same bits."""
    return key if stream.library == "torch" else fold_key(key, stream.library)


@contextmanager
def forked(streams: Sequence[Stream]) -> Iterator[None]:
    states = [stream.get_state() for stream in streams]
    try:
        yield
    finally:
        for stream, state in zip(streams, states, strict=True):
            stream.set_state(state)
