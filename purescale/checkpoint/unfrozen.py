"""Parameters that a checkpoint has without any optimizer state, since they were frozen when it was saved."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from torch import Tensor

from purescale.checkpoint.manifest import StoredTensor
from purescale.checkpoint.names import NamedTree, is_within
from purescale.layout.sharded import Sharded, local_pieces
from purescale.optim.state import COUNT, INITIAL, MOMENTS
from purescale.trees.outline import join

_Slots = dict[str, list[tuple[str, tuple[str, ...]]]]
"""For each parameter, its slots, each with the names of that value."""


def unfrozen_moments(like: NamedTree, stored: Mapping[str, Any], prefix: str) -> dict[str, list[str]]:
    """Of the built-in optimizer whose slots' names start with `prefix`: each with its moments' names."""
    slots: _Slots = defaultdict(list)
    for slot in MOMENTS if prefix + COUNT in stored and not stored.keys() >= like.claims.keys() else ():
        for name, claim in like.claims.items():
            if is_within(name, prefix + slot) and isinstance(claim.value, StoredTensor):
                slots[name[len(prefix + slot) + 1 :]].append((slot, claim.names))
    return _absent(slots, stored)


def unfrozen_values(like: NamedTree, stored: Mapping[str, Any]) -> dict[str, Any]:
    """By name, the number that a user's `init` has started each such parameter's slots from.

    Any other values were made from the weights of `like`, which may not be those of the checkpoint.
    """
    slots: _Slots = defaultdict(list)
    values: dict[str, Tensor] = {}
    for path, node in like.nodes if not stored.keys() >= like.claims.keys() else ():
        leaf: Any = next(iter(node.leaves), None) if isinstance(node, Sharded) else node
        if (paths := getattr(leaf, INITIAL, None)) is None or leaf.is_meta:
            continue
        if isinstance(node, Sharded):
            names = [join(path, name) for name in node.layout.outline.paths]
            values |= {join(path, piece.path): own for _, piece, own in local_pieces(node)}
        else:
            names, values[path] = [path], node
        for name in names:
            if owner := max((part for part in _parts_of(name) if part in paths), key=len, default=None):
                slots[owner].append(("".join(name.rsplit(owner, 1)), like.claims[name].names))
    found = {name: values.get(name) for names in _absent(slots, stored).values() for name in names}
    firsts = {name: 0 if x is None or not x.numel() else x.flatten()[0].item() for name, x in found.items()}
    return {name: firsts[name] for name, x in found.items() if x is None or (x == firsts[name]).all()}


def _absent(slots: _Slots, stored: Mapping[str, Any]) -> dict[str, list[str]]:
    """Those whose weights are stored but none of their slots, though other parameters' are."""
    has_some = {slot for own in slots.values() for slot, names in own if not stored.keys().isdisjoint(names)}
    absent = {
        path: [names[0] for _, names in own]
        for path, own in slots.items()
        if all(slot in has_some and stored.keys().isdisjoint(names) for slot, names in own)
    }
    endings = {name.split(".", dots)[-1] for name in stored if absent for dots in range(name.count(".") + 1)}
    return {path: names for path, names in absent.items() if path in endings}


def _parts_of(name: str) -> Iterator[str]:
    words = name.split(".")
    return (".".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2))
