"""Whether a new step may take a stored one's place: it must be of the same model, and no less finite."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum

import torch
from torch import Tensor

from purescale.checkpoint.files import Reader
from purescale.checkpoint.manifest import Entry, Stored, describe


class Flaw(IntEnum):
    """The worst value in a tensor. An infinity may be meant, as in a mask."""

    NONE = 0
    INFINITY = 1
    NAN = 2


def flaw_of(block: Tensor) -> Flaw:
    """Of a contiguous CPU tensor."""
    if block.is_complex():
        block = torch.view_as_real(block)
    if not block.is_floating_point():
        return Flaw.NONE
    block = block.float() if block.itemsize == 1 else block
    # A sum is the quickest look, but may itself overflow.
    if math.isfinite(block.sum()):
        return Flaw.NONE
    low, high = map(float, block.aminmax())
    return Flaw.NAN if math.isnan(low) else Flaw(math.isinf(low) or math.isinf(high))


def new_flaw(flaws: Mapping[str, Flaw], old: Reader) -> str | None:
    """Words for one of a new step's flaws that the stored step does not have, if there is one."""
    for name, flaw in flaws.items():
        if entry := old.manifest.by_name.get(name):
            tensors = [copy for copy in entry.copies if isinstance(copy, Stored)]
            blocks = (
                b for stored in tensors for piece in stored.slices for b in old.blocks(name, stored, piece)
            )
            if tensors and all(flaw_of(block) < flaw for block in blocks):
                return f"{name!r} now holds {'NaN' if flaw == Flaw.NAN else 'an infinity'}"
    return None


def other_model(new: Iterable[Entry], old: Iterable[Entry]) -> str | None:
    """Words for how two steps' models differ, if they do.

    The model is the entry "params"; failing that, the one with most tensors among those that both have. So
    other entries may come, go and grow.
    """
    ours, theirs = _by_entry(new), _by_entry(old)
    shared = [top for top in theirs if top in ours]
    if not shared:
        return f"it has {next(iter(theirs))!r}, which this tree lacks" if theirs else None
    sizes = {top: sum(bool(stored.shape) for stored in theirs[top].values()) for top in shared}
    largest = ["params"] if "params" in shared else [t for t in shared if sizes[t] == max(sizes.values())]
    differences = [_difference(ours[top], theirs[top]) for top in largest]
    return differences[0] if all(differences) else None


def _by_entry(entries: Iterable[Entry]) -> dict[str, dict[str, Stored]]:
    tensors: dict[str, dict[str, Stored]] = defaultdict(dict)
    for names, (stored, *_) in entries:
        if isinstance(stored, Stored):
            for name in names:
                tensors[name.partition(".")[0]][name] = Stored(stored.dtype, stored.shape)
    return tensors


def _difference(ours: Mapping[str, Stored], theirs: Mapping[str, Stored]) -> str | None:
    if strays := sorted(ours.keys() ^ theirs.keys()):
        return f"only one of them has {strays[0]!r}"
    changed = [name for name in theirs if ours[name] != theirs[name]]
    # A few vectors among many tensors may be histories, which grow.
    if 2 * len(changed) < len(theirs) and all(len(theirs[name].shape) == 1 for name in changed):
        return None
    return f"{changed[0]!r} is {describe(theirs[changed[0]])} there, and {describe(ours[changed[0]])} here"
