"""Whether a new step is as good as an old one: of the same model, and with no more NaN or infinities."""

import cmath
import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.manifest import Manifest, ManifestEntry, StoredTensor
from purescale.checkpoint.names import top_of
from purescale.trees.outline import without_wrappers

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
    if block.dtype == torch.float16:  # Its sum may overflow.
        return all(map(math.isfinite, block.aminmax()))
    if block.itemsize > 1:
        return cmath.isfinite(block.sum().item())
    # 8-bit floats have no reductions. But as integers, those that are not finite are the greatest or least.
    ends = torch.stack([*block.view(torch.int8).aminmax(), block.view(torch.uint8).max().view(torch.int8)])
    return bool(ends.view(block.dtype).float().isfinite().all())


def divergence(new: Manifest, flaws: Flaws, old: StepReader) -> str | None:
    """Words for a tensor whose share of NaN or infinities has more than doubled, or of the rest halved."""
    entries = {without_wrappers(name): entry for name, entry in old.manifest.by_name.items()} if flaws else {}
    for name, counts in flaws.items():
        entry = entries.get(without_wrappers(name))
        if entry is None or not (size := _size(entry)):
            continue
        before: Counter[str] = Counter()
        for stored in entry.tensors:
            for block in old.chunks(name, stored):
                before.update(flaws_of(block))
        new_size = _size(new.by_name[name])
        has_halved = 2 * (new_size - counts.total()) * size < (size - before.total()) * new_size
        for kind, count in counts.most_common():
            if has_halved or count * size > 2 * before[kind] * new_size:
                return f"{name!r} now holds {'more ' * bool(before[kind])}{kind}"
    return None


def other_model(new: Iterable[ManifestEntry], old: Iterable[ManifestEntry]) -> str | None:
    """Words for how two steps' models differ, if they do. docs/checkpoints.md states the rule."""
    ours, theirs = _tensors(new), _tensors(old)
    entries, tensors = set(map(top_of, theirs)), ours | theirs
    named = entries.intersection(MODELS)

    def is_of_the_model(name: str) -> bool:
        top, stored = top_of(name), tensors[name]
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
        floats = {top_of(name) for name, x in theirs.items() if x.shape and x.dtype.is_floating_point}
        has_model = named or any(_is_weight_matrix(*pair) for pair in theirs.items())
        if has_model or not floats or floats - set(map(top_of, changed)):
            return None
        name = changed[0]
    if name in ours and name in theirs:
        return f"{name!r} is {theirs[name]} there, and {ours[name]} here"
    return f"only one of them has {name!r}"


def _tensors(entries: Iterable[ManifestEntry]) -> dict[str, StoredTensor]:
    return {
        without_wrappers(name): StoredTensor(stored.dtype, stored.shape)
        for names, (stored, *_) in entries
        if isinstance(stored, StoredTensor)
        for name in names
    }


def _is_weight_matrix(name: str, stored: StoredTensor) -> bool:
    return len(stored.shape) > 1 and "weight" in name.rpartition(".")[2].split("_")


def _size(entry: ManifestEntry) -> int:
    return sum(math.prod(copy.shape) for copy in entry.tensors)
