"""Whether a new step may take a stored one's place: it must be of the same model, and not have diverged."""

import cmath
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from purescale.checkpoint.files import Reader, memory_of
from purescale.checkpoint.manifest import Entry, Manifest, Stored, describe

MODELS = ("params", "model")
Flaws = Mapping[str, Counter[str]]
"""How many "NaN" and "infinities" each tensor holds, if any. An infinity may be meant, as in a mask."""


def flaws_of(block: Tensor) -> dict[str, int]:
    """Of a flat, contiguous CPU tensor."""
    if not (block.is_floating_point() or block.is_complex()) or _is_surely_finite(block):
        return {}
    block = block.float() if block.itemsize == 1 else block
    nans, finite = int(block.isnan().count_nonzero()), int(block.isfinite().count_nonzero())
    return {} if finite == len(block) else {"NaN": nans, "infinities": len(block) - finite - nans}


def _is_surely_finite(block: Tensor) -> bool:
    if (size := block.itemsize) > 2:
        return cmath.isfinite(block.sum().item())
    # Narrow floats are slow to add. But as integers, those that are not finite are the greatest or least.
    bits, is_finite = np.frombuffer(memory_of(block), f"i{size}"), _finite_by_bits(block.dtype)
    ends = [bits.max(), bits.view(f"u{size}").max(), bits.min() if size == 1 else 0]
    return all(is_finite[end] for end in ends)


@cache
def _finite_by_bits(dtype: torch.dtype) -> list[bool]:
    patterns = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().isfinite().tolist()


def divergence(new: Manifest, flaws: Flaws, old: Reader) -> str | None:
    """Words for a tensor whose share of NaN or infinities has more than doubled, or of the rest halved."""
    for name, counts in flaws.items():
        entry = old.manifest.by_name.get(name)
        if entry is None or not (size := _size(entry)):
            continue
        before: Counter[str] = Counter()
        for stored in (copy for copy in entry.copies if isinstance(copy, Stored)):
            for piece in stored.slices:
                for block in old.blocks(name, stored, piece):
                    before.update(flaws_of(block))
        new_size = _size(new.by_name[name])
        has_halved = 2 * (new_size - counts.total()) * size < (size - before.total()) * new_size
        for kind, count in counts.most_common():
            if has_halved or count * size > 2 * before[kind] * new_size:
                return f"{name!r} now holds {'more ' * bool(before[kind])}{kind}"
    return None


def other_model(new: Iterable[Entry], old: Iterable[Entry]) -> str | None:
    """Words for how two steps' models differ, if they do. docs/checkpoints.md states the rule."""
    ours, theirs = _tensors(new), _tensors(old)
    entries, tensors = set(map(_top, theirs)), ours | theirs
    named = entries.intersection(MODELS)

    def is_of_the_model(name: str) -> bool:
        top, stored = _top(name), tensors[name]
        if named:
            return top in named or (top in entries and top != "state" and _is_weight_matrix(name, stored))
        now = ours.get(name) if top in entries else None
        may_have_grown = now and (now.dtype, now.shape[1:]) == (stored.dtype, stored.shape[1:])
        return _is_weight_matrix(name, stored) or (bool(stored.shape) and not may_have_grown)

    changed = [name for name in tensors if ours.get(name) != theirs.get(name)]
    if not changed or not theirs:
        return None
    if (name := next(filter(is_of_the_model, changed), None)) is None:
        # Something must show that it is histories that grew, and not the model.
        floats = {_top(name) for name, x in theirs.items() if x.shape and x.dtype.is_floating_point}
        has_model = named or any(_is_weight_matrix(*pair) for pair in theirs.items())
        if has_model or not floats or floats - set(map(_top, changed)):
            return None
        name = changed[0]
    if name in ours and name in theirs:
        return f"{name!r} is {describe(theirs[name])} there, and {describe(ours[name])} here"
    return f"only one of them has {name!r}"


def _tensors(entries: Iterable[Entry]) -> dict[str, Stored]:
    return {
        name: Stored(stored.dtype, stored.shape)
        for names, (stored, *_) in entries
        if isinstance(stored, Stored)
        for name in names
    }


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_weight_matrix(name: str, stored: Stored) -> bool:
    return len(stored.shape) > 1 and "weight" in name.rpartition(".")[2].split("_")


def _size(entry: Entry) -> int:
    return sum(math.prod(copy.shape) for copy in entry.copies if isinstance(copy, Stored))
