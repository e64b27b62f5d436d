"""A built-in optimizer's state under torch's names, without the optimizer. No tensor moves between ranks.

torch names a state by parameter, then slot, with a count for each. We name it by slot, with lags.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.formats.dcp_files import KeyPath, dotted, flattened
from purescale.checkpoint.formats.dcp_optimizers import UPDATES
from purescale.checkpoint.manifest import ManifestEntry
from purescale.checkpoint.names import NamedTree, is_within, top_of
from purescale.checkpoint.storage import for_each
from purescale.optim.state import COUNT, IS_UNREAD, LAGS, MOMENTS
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join, without_wrappers

_TORCH_KEYS = ("state", "param_groups", UPDATES)
_OWN_COUNT = re.compile(rf"(.*\.)?state\.(.*\.)?{COUNT}")


def by_parameter(
    tree: PyTree, lags: Mapping[int, Mapping[str, int]], key_paths: dict[str, KeyPath]
) -> Iterator[tuple[KeyPath, Any]]:
    """The flattened tree, with counts for lags. Moments stay in place, and their names join `key_paths`."""
    found = dict(nodes := list(flattened(tree, ())))
    states = [keys[:-1] for keys in found if keys[-1:] == (LAGS,) and _fits_torch(keys[:-1], found)]
    slots = {(*state, slot) for state in states for slot in (COUNT, LAGS, *MOMENTS)}
    for keys, node in nodes:
        within = next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in slots), ("",))
        state, slot = within[:-1], within[-1]
        if slot == COUNT:
            yield (*state, UPDATES), int(node)
        elif slot == LAGS:
            total = int(found[*state, COUNT])
            for path in node.paths:
                count = torch.tensor(total - lags[id(node)].get(path, 0), dtype=torch.float32, device="cpu")
                yield _key_path(state, path, COUNT), count
        elif isinstance(node, Lags):  # Its state keeps our names, as when a chain has prefixed them.
            yield from flattened(lags[id(node)], keys)
        else:
            for (name, *tied), *_ in NamedTree({dotted(keys): node}).claims.values() if slot else ():
                key_paths[name] = _key_path(state, name[len(dotted(within)) + 1 :], slot)
                key_paths |= dict.fromkeys(tied, ())
            yield keys, node


def _fits_torch(state: KeyPath, found: Mapping[KeyPath, Any]) -> bool:
    """Whether it is one optimizer's, with no slot of a user's in the way of torch's keys."""
    is_one = isinstance(found[*state, LAGS], Lags) and getattr(found.get((*state, COUNT)), "ndim", None) == 0
    return is_one and {(*state, key) for key in _TORCH_KEYS}.isdisjoint(x[: len(state) + 1] for x in found)


def _key_path(state: KeyPath, parameter: str, slot: str | int) -> KeyPath:
    return (*state, "state", *filter(None, [parameter]), slot)


def own_counts(reader: StepReader) -> dict[str, Any]:
    """Each parameter's number of updates, by stored name."""

    def count(name: str) -> Any:
        entry = stored[name]
        return reader.flat(name, entry.tensors[0]).item() if entry.tensors else entry.copies[0]

    stored = reader.manifest.by_name
    names = filter(_OWN_COUNT.fullmatch, stored)
    numbers = [name for name in names if all(math.prod(x.shape) == 1 for x in stored[name].tensors)]
    return dict(zip(numbers, for_each(reader.folder, count, numbers), strict=True))


def by_slot(
    like: NamedTree, stored: Mapping[str, ManifestEntry], counts: Mapping[str, Any], updates: int | None
) -> tuple[dict[str, ManifestEntry], dict[str, int]]:
    """The entries under the names that the states of `like` use, and numbers for what torch leaves out."""
    entries, fills = dict(stored), dict[str, int]()
    for path, lags in like.nodes:
        if isinstance(lags, Lags) and (prefix := path.removesuffix(LAGS)) + COUNT not in stored:
            keys = [prefix + key for key in _TORCH_KEYS]
            if theirs := {x: entries.pop(x) for x in stored if any(is_within(x, key) for key in keys)}:
                renamed, numbers = _state_by_slot(like, prefix, lags.paths, theirs, counts, updates)
                entries, fills = entries | renamed, fills | numbers
    return entries, fills


def _state_by_slot(
    like: NamedTree,
    prefix: str,
    paths: Collection[str],
    theirs: Mapping[str, ManifestEntry],
    counts: Mapping[str, Any],
    updates: int | None,
) -> tuple[dict[str, ManifestEntry], dict[str, int]]:
    ours = {without_wrappers(name) for name in like.names if name.startswith(prefix)}
    slots = {top_of(name.removeprefix(prefix)) for name in ours}
    entries: dict[str, ManifestEntry] = {}
    updated: dict[str, int | None] = {}  # The parameters that have an entry, with their counts, if any.
    for name, entry in theirs.items():
        if name.startswith(f"{prefix}state."):
            parameter, _, slot = without_wrappers(name).removeprefix(f"{prefix}state.").rpartition(".")
            updated[parameter] = int(counts[name]) if slot == COUNT else updated.get(parameter)
            # Any other number that torch keeps follows from the count.
            if slot != COUNT and (slot in slots or any(x.shape for x in entry.tensors)):
                entries[join(prefix + slot, parameter)] = entry
    if updates is None:
        total, known = theirs.get(prefix + UPDATES), [x for x in updated.values() if x is not None]
        updates = total.copy_of(0) if total else max(known, default=None)
    if updates is None:
        if not hasattr(dict(like.nodes).get(prefix + COUNT), IS_UNREAD):
            raise ValueError(f"torch kept no count for {prefix[:-1]!r}, which a rate may read: pass updates=")
        updates = int(bool(updated))
    fills = {prefix + COUNT: updates}
    # Unless some match, the names are another model's, and nothing may start from zero.
    is_foreign = updated and ours.isdisjoint(entries) and updated.keys().isdisjoint(paths)
    for path in () if is_foreign else paths:
        moments = {x: like.claims[name] for x in MOMENTS if (name := join(prefix + x, path)) in like.claims}
        tied = [name[len(prefix + x) + 1 :] for x, claim in moments.items() for name in claim.names]
        found = [updated[name] for name in map(without_wrappers, [path, *tied]) if name in updated]
        if moments and not found:  # torch has no entry before a parameter's first update.
            fills, found = fills | {claim.names[0]: 0 for claim in moments.values()}, [0]
        if found and found[0] is not None and found[0] != updates:
            lag = join(prefix + LAGS, path)
            entries[lag] = ManifestEntry((lag,), (updates - found[0],))
    return entries, fills
