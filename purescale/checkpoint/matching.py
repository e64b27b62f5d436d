"""Which stored value goes to each name of a tree, and what either side may lack."""

import re
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.frozen import fingerprints, frozen_names
from purescale.checkpoint.manifest import ManifestEntry, StoredTensor
from purescale.checkpoint.names import LISTED, Claim, NamedTree, is_within, nodes_in, top_of
from purescale.checkpoint.unfrozen import Unfrozen
from purescale.comm import Backend
from purescale.optim.state import COUNT, LAGS
from purescale.trees.lags import Lags
from purescale.trees.outline import ancestors, join, without_wrappers

USUAL_PARTS = ("params", "buffers", "state")
_KEY = re.compile(r".*\..*|weight(_.*)?")
"""A key that only a state dict would have."""


class Match:
    """Making one raises unless all of the tree fits. The wrappers of torch.compile in names do not count.

    Attributes:
        entries: The checkpoint's, by name. Another format may give them under other names than their own.
        sources: The entry for each first name in the tree that is read.
        fills: The first names that are not stored, but follow from what is, with their elements' value.
        lags: The stored ones, by name without wrappers.
        kept: The first names that keep the values that they have in the tree.
        unfrozen: For the path of each `Lags`, the parameters whose moments start from zero, with their names.
    """

    def __init__(
        self,
        like: NamedTree,
        reader: StepReader,
        backend: Backend,
        strict: bool,
        *,
        keeps: bool = False,
        entries: Mapping[str, ManifestEntry] | None = None,
        fills: Mapping[str, Any] | None = None,
    ) -> None:
        self.like, self.reader, self.backend, claims = like, reader, backend, like.claims
        self.entries = stored = reader.manifest.by_name if entries is None else entries
        self._spellings = {without_wrappers(name): name for name in stored}
        self._omitted = {without_wrappers(name): mark for name, mark in reader.manifest.omitted.items()}
        lags = [path for path, node in like.nodes if isinstance(node, Lags)]
        present = {name: self._stored(claim.names) for name, claim in claims.items()}
        self.fills, self.unfrozen = dict(fills or {}), dict[str, dict[str, list[str]]]()
        if absent := {name for name in claims if not present[name] and name not in self.fills}:
            unfrozen = Unfrozen(like, absent, [*self._spellings, *self._omitted])
            for path in lags:
                if self._stored([(prefix := path.removesuffix(LAGS)) + COUNT]):
                    self.unfrozen[path] = unfrozen.moments(prefix)
                    self.fills |= dict.fromkeys(chain(*self.unfrozen[path].values()), 0)
            self.fills |= unfrozen.initial_values()
        self.kept = absent - self.fills.keys() if keeps else set()
        self._require_keepable(strict)
        wanted = (name for name in claims if name not in self.fills and name not in self.kept)
        self.sources = {name: self._entry_for(claims[name], present[name]) for name in wanted}
        lag_names = [name for path in lags for name in stored if is_within(name, path)]
        self.lags = {
            without_wrappers(x): self._entry_for(Claim((x,), 0), [x]).copy_of(backend.rank) for x in lag_names
        }
        asked = set(chain(lag_names, *present.values()))
        if strict and (extra := _left_over(like, stored, reader.manifest.parts, asked)) is not None:
            raise self._misfit(f"it also has {extra!r}. To leave that out, pass strict=False")

    def require_same_base(self) -> None:
        """Every rank calls it."""
        names = [name for name in self.kept if without_wrappers(name) in self._omitted]
        ours = fingerprints(self.like, names, self.backend)
        if others := [name for name, mark in ours.items() if mark != self._omitted[without_wrappers(name)]]:
            raise self._misfit(
                f"it was trained on another base, whose {others[0]!r} had other values ({len(others)} of "
                f"{len(ours)} frozen parameters differ). Load the same base, rounded to the same type"
            )

    def _stored(self, names: Collection[str]) -> list[str]:
        """Those that the checkpoint has, as it spells them."""
        found = [x if x in self.entries else self._spellings.get(without_wrappers(x)) for x in names]
        return [name for name in found if name is not None]

    def _require_keepable(self, strict: bool) -> None:
        tops = set(map(top_of, self._omitted))
        for name in sorted(self.kept & frozen_names(self.like.tree)) if strict and self.kept else ():
            if top_of(name) in tops and without_wrappers(name) not in self._omitted:
                raise self._misfit(f"it was trained on another base, which has no {name!r}")
        for name, node in self.like.nodes:
            if name in self.kept and isinstance(node, Tensor) and node.is_meta:
                raise self._misfit(f"it has no {name!r}, and a meta tensor has no values to keep")

    def _entry_for(self, claim: Claim, present: list[str]) -> ManifestEntry:
        """The one that has any of a tied weight's names."""
        stored, ranks = self.entries, self.backend.size
        if not present:
            raise self._lacks(claim.names[0])
        name, entry = present[0], stored[present[0]]
        for alias in present[1:]:
            if (other := stored[alias]) is not entry and not self.reader.is_repeated(entry, other):
                raise self._misfit(f"{name!r} and {alias!r} are tied here, but are two values there")
        if (count := len(entry.copies)) not in (1, ranks):
            raise self._misfit(
                f"{name!r} differs by rank and was saved by {count} ranks, not {ranks}. "
                "Leave it out, and make it afresh"
            )
        copy = entry.copy_of(self.backend.rank)
        theirs = StoredTensor(copy.dtype, copy.shape) if isinstance(copy, StoredTensor) else None
        if claim.held and theirs != (claim.value if isinstance(claim.value, StoredTensor) else None):
            raise self._misfit(f"{name!r} is {copy!r} there, and {claim.value!r} here")
        if claim.sharded and count > 1:
            raise self._misfit(f"{name!r} differs by rank there, so it cannot be sharded here")
        return entry

    def _lacks(self, name: str) -> ValueError:
        if without_wrappers(name) in self._omitted:
            return self._misfit(
                f"it was saved with frozen=False, so it has no {name!r}. Load the base into the "
                "tree, and pass missing='keep'"
            )
        near = [other for other in self._spellings if is_within(other, top_of(name))]
        some = ", ".join(map(repr, (near or list(self._spellings))[:3]))
        return self._misfit(
            f"it has no {name!r}; its names are like {some or 'nothing'}. "
            "With missing='keep', ps.restore leaves what is new as it is"
        )

    def _misfit(self, reason: str) -> ValueError:
        return ValueError(f"the tree does not fit the checkpoint in {self.reader.folder}: {reason}")


def _left_over(
    like: NamedTree,
    entries: Mapping[str, ManifestEntry],
    saved_parts: Collection[str] | None,
    asked: set[str],
) -> str | None:
    """The name of a stored value that `like` lacks, although it asks for the entry around it."""
    if not (absent := {without_wrappers(name): x for name, x in entries.items() if name not in asked}):
        return None
    listed = {path for path, node in like.nodes if hasattr(node, LISTED)}
    # The first release did not record the parts.
    parts = {*(USUAL_PARTS if saved_parts is None else saved_parts), *like.parts}
    # The keys of a flat state dict make one entry together.
    tensors = {path for path, node in nodes_in(like.tree) if isinstance(node, Tensor | np.ndarray)} - listed
    is_state_dict = any(not _is_under(key, parts) and _KEY.fullmatch(key) for key in tensors)
    # So do the items of a list, and keys that count up as layer0 or fc1, fc2 do.
    keys = like.top_level - listed
    stems = {key[:-1] for key in keys if re.fullmatch(r"\D*0", key)}
    stems |= {key[:-1] for key in keys if re.fullmatch(r"\D*2", key) and f"{key[:-1]}1" in keys}
    for name, entry in absent.items():
        top, _, rest = name.partition(".")
        is_lost = asked.isdisjoint(entry.names)  # A tied weight needs only one of its names.
        if is_lost and _is_under(name, like.top_level):
            return name
        stem = top.rstrip("0123456789")
        # One item, as in (params,), is no list of layers unless the others are like it.
        in_list = stem != top and stem in stems and (len(keys) > 1 or join(f"{stem}0", rest) in like.names)
        in_state_dict = is_lost and is_state_dict and not _is_under(name, parts)
        if (in_list or in_state_dict) and _is_weight(name, entry):
            return name
    return None


def _is_under(name: str, paths: set[str]) -> bool:
    return name in paths or not paths.isdisjoint(ancestors(name))


def _is_weight(name: str, entry: ManifestEntry) -> bool:
    """Unlike a count, a generator's state or a number, which are entries of their own."""
    stored = entry.copies[0]
    if not isinstance(stored, StoredTensor) or len(entry.copies) > 1:
        return False
    return "." in name or stored.dtype.is_floating_point or stored.dtype.is_complex
