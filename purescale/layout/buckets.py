"""Buckets: parameters that lie end to end in a flat buffer, which is all-gathered and reduced as one."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from purescale.layout.split import Share


class Entry(NamedTuple):
    """One share of a parameter in a flat buffer. A parameter that is not split is its own share."""

    path: str
    share: Share
    start: int
    stop: int

    def view(self, flat: Tensor) -> Tensor:
        """Its part of a whole buffer."""
        return flat[self.start : self.stop].view(self.share.shape)


class Piece(NamedTuple):
    """What one rank holds of an entry: the elements `span` of the flattened share, at `in_leaf` in a leaf."""

    path: str
    share: Share
    span: range
    in_leaf: slice

    def take(self, whole: Tensor) -> Tensor:
        """Its values, flat. They are a view if the share is a run of a contiguous tensor."""
        if (start := self.share.start) is not None:
            return whole.reshape(-1)[start + self.span.start : start + self.span.stop]
        indices, inside = self._rows(whole.device)
        return whole[indices].reshape(-1)[inside]

    def put(self, whole: Tensor, values: Tensor) -> None:
        """Write its flat values into a contiguous whole. That costs nothing if `take` gave them as a view."""
        if self.share.start is not None:
            self.take(whole).copy_(values)
            return
        indices, inside = self._rows(whole.device)
        rows = whole[indices].contiguous()
        rows.view(-1)[inside] = values
        whole[indices] = rows

    def _rows(self, device: torch.device) -> tuple[tuple[Tensor, ...], slice]:
        """The indices of the share's rows that it touches, and where it lies in those rows."""
        first, skipped = divmod(self.span.start, row := math.prod(self.share.shape[1:]))
        rows = slice(first, self.span[-1] // row + 1)
        return self.share.indices(device, rows), slice(skipped, skipped + len(self.span))


class FlatBuffer(NamedTuple):
    entries: tuple[Entry, ...]
    chunk: int
    """Shard i holds what lies in `i * chunk : (i + 1) * chunk`. Padding is never part of a leaf."""

    def span(self, shard: int) -> range:
        start = max(shard * self.chunk, self.entries[0].start)
        return range(start, max(start, min((shard + 1) * self.chunk, self.entries[-1].stop)))


@dataclass(frozen=True)
class Bucket:
    """Its parameters have one unit and one type, and are split along the same axes."""

    unit: str
    dtype: torch.dtype
    compute_dtype: torch.dtype
    frozen: bool
    split_axes: tuple[str, ...]
    stages: tuple[int, ...]
    """The pipeline stages that read it; empty without a pipeline."""
    buffers: tuple[FlatBuffer, ...] = ()
    """One for each position along `split_axes`, since shares may differ in size."""
    position: int = 0
    """This rank's, whose buffer `entries` and `chunk` describe."""

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return self.buffers[self.position].entries

    @cached_property
    def chunk(self) -> int:
        return self.buffers[self.position].chunk

    def views(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Each parameter's part of a whole buffer."""
        shapes = [entry.share.shape for entry in self.entries]
        used = flat[self.entries[0].start : self.entries[-1].stop]
        parts = zip(used.split_with_sizes(list(map(math.prod, shapes))), shapes, strict=True)
        return tuple([x if len(shape) == 1 else x.view(shape) for x, shape in parts])
