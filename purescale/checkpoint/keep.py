"""What a save may replace and `keep=` may delete: only steps of its own model, and none better than it."""

import cmath
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from purescale.checkpoint import commit
from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.folders import SAVING, StepFolder, is_one_step, scan, step_path
from purescale.checkpoint.manifest import Damaged, Manifest, ManifestEntry, StoredTensor, read_manifest
from purescale.checkpoint.names import top_of
from purescale.checkpoint.storage import Place, file_size, for_each, make_folder, sync_folder
from purescale.trees.outline import without_wrappers

CHECKED_STEPS = 2
"""So many of the steps that `keep` leaves are opened, so that damaged ones do not push out the last good."""
MODELS = ("params", "model")
Flaws = Mapping[str, Counter[str]]
"""How many "NaN" and "infinities" each tensor holds, if any. An infinity may be meant, as in a mask."""


def require_newest(directory: Place, folders: Sequence[StepFolder], step: int | None) -> None:
    """Refuse a folder in which a restart would not resume from what a run at `step` saves."""
    if not folders and is_one_step(directory):
        raise ValueError(f"{directory} is one step's folder: save into the folder above it")
    if step is not None and (later := [folder.step for folder in _later(folders, step)]):
        raise ValueError(
            f"{directory} already holds step {later[-1]}, which a restart would resume in place of this run, "
            f"now at step {step}. Resume from it, or save to another folder. To go back on purpose, move the "
            "later steps away, or delete them with ps.checkpoint.rollback"
        )


def begin_step(directory: Place, step: int, entries: Sequence[ManifestEntry]) -> tuple[str, bool]:
    """The name of a new save's mark, and whether it replaces a step. A refusal comes before any change."""
    folders, path = scan(directory), step_path(directory, step)
    require_newest(directory, folders, step)
    old = next((folder for folder in folders if folder.step == step), None)
    if old is None and path.exists():
        raise ValueError(f"{path} is a file, where the step's folder must go: move it away")
    if old and old.is_link:
        raise ValueError(
            f"{path} is a link, and a save would change what it points to: remove it, or save a later step"
        )
    if old and _is_taken(old) and (difference := _other_model(entries, _require_ours(old).entries)):
        raise ValueError(f"{path} holds another model ({difference}): move it away, or use another folder")
    make_folder(directory)
    commit.clear_remains(directory, folders)
    return commit.begin(path).name, bool(old and old.is_complete)


def require_no_worse(path: Place, new: Manifest, flaws: Flaws) -> None:
    """Refuse to replace the step at `path` with one that has diverged since."""
    with suppress(Damaged):
        if flaw := _divergence(new, flaws, StepReader(path)):
            raise ValueError(f"{path} is not replaced, since {flaw}: restore it, or save a later step")


def prune(directory: Place, new: Manifest, flaws: Flaws, keep: int, every: int | None) -> None:
    """Delete earlier steps until `keep` remain, but none from the first that `new` does not supersede.

    Those whose number is a multiple of `every` stay as well.
    """
    earlier = [
        folder
        for folder in reversed(scan(directory))
        if folder.step < new.step and folder.is_complete and not folder.is_link and not folder.marks(SAVING)
    ]
    if len(earlier) < keep:
        return
    kept = 0
    for folder in earlier:
        if kept < keep - 1:
            kept += kept >= CHECKED_STEPS or _has_its_files(folder)
            continue
        if every and folder.step % every == 0:
            continue
        # Without a manifest that we can read, a folder is not known to be ours. And two saves may both prune.
        with suppress(Damaged, FileNotFoundError):
            if folder.is_protected:
                warnings.warn(f"keep= leaves {folder.path}, which is write-protected", stacklevel=1)
            elif reason := _why_to_spare(StepReader(folder.path), new, flaws):
                warnings.warn(f"keep= leaves {folder.path} and earlier steps, since {reason}", stacklevel=1)
                return
            else:
                commit.delete(folder)


def delete_later(directory: Place, step: int) -> list[int]:
    """Delete the steps after this one, or none of them, and return their numbers."""
    later = _later(scan(directory), step)
    for folder in later:
        if not folder.is_link:
            _require_ours(folder)
    for folder in reversed(later):
        if folder.is_link:
            folder.path.unlink()
        else:
            commit.delete(folder)
    sync_folder(directory)
    return [folder.step for folder in later]


def _why_to_spare(old: StepReader, new: Manifest, flaws: Flaws) -> str | None:
    if difference := _other_model(new.entries, old.manifest.entries):
        return f"it holds another model ({difference})"
    return _divergence(new, flaws, old)


def _is_taken(folder: StepFolder) -> bool:
    return not folder.is_unfinished or commit.is_being_saved(folder)


def _later(folders: Sequence[StepFolder], step: int) -> list[StepFolder]:
    return [folder for folder in folders if folder.step > step and _is_taken(folder)]


def _require_ours(folder: StepFolder) -> Manifest:
    """The manifest of a step that may be replaced or deleted."""
    if commit.is_being_saved(folder):
        raise ValueError(
            f"step {folder.step} is still being saved to {folder.path.parent}: wait for that save first"
        )
    try:
        manifest = read_manifest(folder.path)
    except Damaged as error:
        raise ValueError(f"{error}, so {folder.path} is left alone: move it away") from None
    if folder.is_protected:
        raise ValueError(f"{folder.path} is write-protected: make it writable, or move it away")
    return manifest


def _has_its_files(folder: StepFolder) -> bool:
    with suppress(Damaged, OSError):
        files = read_manifest(folder.path).files
        return all(
            for_each(folder.path, lambda name: file_size(folder.path / name) == files[name].bytes, files)
        )
    return False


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


def _divergence(new: Manifest, flaws: Flaws, old: StepReader) -> str | None:
    """Words for a tensor whose share of NaN or infinities has more than doubled, or of the rest halved."""
    entries = {without_wrappers(name): entry for name, entry in old.manifest.by_name.items()} if flaws else {}
    for name, counts in flaws.items():
        entry = entries.get(without_wrappers(name))
        if entry is None or not (size := _size(entry)):
            continue
        before: Counter[str] = Counter()
        for stored in entry.tensors:
            for block in old.blocks(name, stored, in_order=False):
                before.update(flaws_of(block))
        new_size = _size(new.by_name[name])
        has_halved = 2 * (new_size - counts.total()) * size < (size - before.total()) * new_size
        for kind, count in counts.most_common():
            if has_halved or count * size > 2 * before[kind] * new_size:
                return f"{name!r} now holds {'more ' * bool(before[kind])}{kind}"
    return None


def _other_model(new: Iterable[ManifestEntry], old: Iterable[ManifestEntry]) -> str | None:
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
