"""What a strict restore may leave out: whole entries of the saved tree, and no part of a model."""

import re
from collections.abc import Callable

from torch import Tensor

from purescale.checkpoint.manifest import Entry, Manifest, Stored
from purescale.checkpoint.naming import NamedTree
from purescale.trees.outline import ancestors

USUAL_PARTS = ("params", "buffers", "state")
_LISTED = "_purescale_listed"


def listed(tensor: Tensor) -> Tensor:
    """Mark an item of `contents`. Whoever picks some of those has seen the rest."""
    setattr(tensor, _LISTED, True)
    return tensor


def left_over(like: NamedTree, manifest: Manifest) -> str | None:
    """The name of a stored value that `like` lacks, although it asks for the entry or the model around it."""
    asked = set(like.top_level)
    absent = [entry for entry in manifest.entries if like.names.isdisjoint(entry.names)]
    if not absent:
        return None
    in_flat_model, in_layers = _flat_model(like, manifest), _numbered_layers(like)
    for entry in absent:
        for name in entry.names:
            if not asked.isdisjoint([*ancestors(name), name]):
                return name
            if _is_weight(name, entry) and (in_flat_model(name) or in_layers(name)):
                return name
    return None


def _flat_model(like: NamedTree, manifest: Manifest) -> Callable[[str], bool]:
    """If `like` is a state dict, whose keys are no entries of their own: whether a name belongs in it."""
    keys = [
        path
        for path, node in like.nodes
        if path in like.top_level and isinstance(node, Tensor) and not hasattr(node, _LISTED)
    ]
    is_dotted = any("." in key for key in keys)
    if not keys or like.is_tuple or (like.parts and not is_dotted):
        return lambda _: False
    parts = {*USUAL_PARTS, *(manifest.parts or ())}
    if manifest.parts is None and not is_dotted:  # The first release did not record them.
        parts |= {name.partition(".")[0] for name in manifest.by_name if "." in name}

    def part_of(name: str) -> str | None:
        return next((path for path in (*ancestors(name), name) if path in parts), None)

    # One tensor out of a part is a choice. Tensors that were saved outside any part make one model together.
    found = [part_of(key) for key in keys if _is_weight(key, manifest.by_name[key])]
    touched = {part for part in found if part is None or len(keys) > 1}
    return lambda name: part_of(name) in touched


def _numbered_layers(like: NamedTree) -> Callable[[str], bool]:
    """If `like` is a list or dict of plain layers: whether a name is that of one more such layer."""

    def pattern(name: str) -> tuple[str, str]:
        layer, _, rest = name.partition(".")
        return re.sub(r"[0-9]+", "0", layer), rest

    tensors = [path for path, node in like.nodes if isinstance(node, Tensor) and path not in like.top_level]
    patterns = set() if like.is_tuple else set(map(pattern, tensors))
    return lambda name: pattern(name) in patterns


def _is_weight(name: str, entry: Entry) -> bool:
    """Unlike a count, a generator's state or a number, which are entries of their own."""
    stored = entry.copies[0]
    if not isinstance(stored, Stored) or len(entry.copies) > 1:
        return False
    return "." in name or (bool(stored.shape) and (stored.dtype.is_floating_point or stored.dtype.is_complex))
