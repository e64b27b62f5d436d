"""Parameters that a checkpoint has without any optimizer state, since they were frozen when it was saved."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any

from torch import Tensor

from purescale.checkpoint.names import NamedTree
from purescale.layout.sharded import Sharded, local_pieces
from purescale.optim.state import INITIAL, MOMENTS
from purescale.trees.outline import join, without_wrappers


class Unfrozen:
    """`absent` has the first names of `like` that the checkpoint lacks, and `known` all that it names."""

    def __init__(self, like: NamedTree, absent: set[str], known: Collection[str]) -> None:
        self._like, self._absent = like, absent
        self._endings = {name.split(".", dots)[-1] for name in known for dots in range(name.count(".") + 1)}

    def moments(self, prefix: str) -> dict[str, list[str]]:
        """Of the built-in optimizer whose slots' names start with `prefix`: each with its moments' names."""
        slots = defaultdict[str, dict[str, str]](dict)
        for name in self._like.claims:
            slot, _, path = name.removeprefix(prefix).partition(".")
            if name.startswith(prefix) and slot in MOMENTS:
                slots[path][slot] = name
        return self._without_state(slots)

    def initial_values(self) -> dict[str, Any]:
        """By name, the number that a user's `init` has started each such parameter's slots from.

        Any other values were made from the weights of `like`, which may not be those of the checkpoint.
        """
        slots, values = defaultdict[str, dict[str, str]](dict), dict[str, Tensor]()
        for path, node in self._like.nodes:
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
                    slots[owner]["".join(name.rsplit(owner, 1))] = name
        found = {name: values.get(name) for names in self._without_state(slots).values() for name in names}
        firsts = {
            name: 0 if x is None or not x.numel() else x.flatten()[0].item() for name, x in found.items()
        }
        return {name: firsts[name] for name, x in found.items() if x is None or (x == firsts[name]).all()}

    def _without_state(self, slots: dict[str, dict[str, str]]) -> dict[str, list[str]]:
        """Those whose weights are known but none of their slots, though other parameters' are stored."""
        stored = {slot for own in slots.values() for slot, name in own.items() if name not in self._absent}
        return {
            path: list(own.values())
            for path, own in slots.items()
            if self._absent.issuperset(own.values())
            and own.keys() <= stored
            and without_wrappers(path) in self._endings
        }


def _parts_of(name: str) -> Iterator[str]:
    words = name.split(".")
    return (".".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2))
