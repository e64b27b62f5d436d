"""What a strict restore may leave out: whole entries of the saved tree, and no part of a model."""

import re
from collections.abc import Callable

from torch import Tensor

from purescale.checkpoint.manifest import Entry, Manifest, Stored
from purescale.checkpoint.naming import NamedTree
from purescale.trees.outline import ancestors, join

USUAL_PARTS = ("params", "buffers", "state")
_KEY = re.compile(r".*\..*|weight(_.*)?")
"""A key that only a state dict would have."""
_LISTED = "_purescale_listed"


def listed(tensor: Tensor) -> Tensor:
    """Mark an item of `contents`. Whoever picks some of those has seen the rest."""
    setattr(tensor, _LISTED, True)
    return tensor


def left_over(like: NamedTree, manifest: Manifest) -> str | None:
    """The name of a stored value that `like` lacks, although it asks for the entry around it."""
    if not (absent := [name for name in manifest.by_name if name not in like.names]):
        return None
    in_state_dict, in_list = _state_dict(like, manifest), _numbered(like)
    for name in absent:
        entry = manifest.by_name[name]
        is_lost = like.names.isdisjoint(entry.names)  # A tied weight needs only one of its names.
        if is_lost and not like.top_level.isdisjoint([*ancestors(name), name]):
            return name
        if _is_weight(name, entry) and (in_list(name) or (is_lost and in_state_dict(name))):
            return name
    return None


def _state_dict(like: NamedTree, manifest: Manifest) -> Callable[[str], bool]:
    """If `like` is a flat state dict, whose keys make one entry together: whether a name belongs in it."""
    # The first release did not record the parts.
    parts = {*(USUAL_PARTS if manifest.parts is None else manifest.parts), *like.parts}

    def is_flat(name: str) -> bool:
        return parts.isdisjoint([*ancestors(name), name])

    keys = (path for path, node in like.nodes if isinstance(node, Tensor) and not hasattr(node, _LISTED))
    return is_flat if any(is_flat(key) and _KEY.fullmatch(key) for key in keys) else lambda _: False


def _numbered(like: NamedTree) -> Callable[[str], bool]:
    """If `like` is a list, or its keys count up as layer0 or fc1, fc2 do: whether a name goes on with it."""
    keys = like.top_level - {path for path, node in like.nodes if hasattr(node, _LISTED)}
    stems = {
        key[:-1]
        for key in keys
        if re.fullmatch(r"\D*0", key) or (re.fullmatch(r"\D*2", key) and f"{key[:-1]}1" in keys)
    }

    def belongs(name: str) -> bool:
        top, _, rest = name.partition(".")
        stem = top.rstrip("0123456789")
        # One item, as in (params,), is no list of layers unless the others are like it.
        return stem != top and stem in stems and (len(keys) > 1 or join(f"{stem}0", rest) in like.names)

    return belongs


def _is_weight(name: str, entry: Entry) -> bool:
    """Unlike a count, a generator's state or a number, which are entries of their own."""
    stored = entry.copies[0]
    if not isinstance(stored, Stored) or len(entry.copies) > 1:
        return False
    return "." in name or stored.dtype.is_floating_point or stored.dtype.is_complex
