"""Reading a step into the layout of a given tree, which is resharding if it was saved in another."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.frozen import fingerprints, frozen_names
from purescale.checkpoint.lookup import slices_for
from purescale.checkpoint.manifest import Damaged, Manifest, ManifestEntry, Scalar, StoredTensor
from purescale.checkpoint.names import LISTED, Claim, NamedTree, is_within, repacked, top_of, unpacked
from purescale.checkpoint.regions import Region, region_of
from purescale.checkpoint.steps import checked_backend, read_step
from purescale.checkpoint.storage import Location
from purescale.checkpoint.unfrozen import unfrozen_moments, unfrozen_values
from purescale.comm import Backend
from purescale.comm.agreement import raising_together
from purescale.layout.ownership import empties_like, is_adoptable, release
from purescale.layout.sharded import Sharded, local_pieces
from purescale.optim.state import COUNT, LAGS
from purescale.trees.dry import refuse_in_dry_run
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, ancestors, join, without_wrappers

USUAL_PARTS = ("params", "buffers", "state")
_KEY = re.compile(r".*\..*|weight(_.*)?")
"""A key that only a state dict would have."""
T = TypeVar("T")


class View(NamedTuple):
    """A checkpoint under the names that a tree uses."""

    manifest: Manifest
    stored_names: dict[str, str]
    fills: dict[str, int]
    """Tensors that it lacks, with the number that stands for their elements."""


def restore(
    directory: Location,
    like: PyTree,
    backend: Backend | None = None,
    *,
    step: int | None = None,
    strict: bool = True,
    missing: Literal["error", "keep"] = "error",
    donate: bool = False,
) -> tuple[PyTree, int]:
    """Read a checkpoint into a new tree that is laid out as `like`, and return it with its step.

    Every rank calls this, and reads only what it needs. The checkpoint may come from any layout, and a run
    may be saving to the folder meanwhile.

    Args:
        directory: The folder or URL that `save` was given, or one step's folder.
        like: Gives names, shapes, types, devices and sharding. It may leave out top-level entries of the
            saved tree, but no part of a model. Meta tensors are restored to the backend's device. Any number,
            string, bytes or None stands for the saved one.
        backend: The ranks that restore together; None for one process.
        step: By default the newest.
        strict: With False, `like` may leave out anything, such as some of a model's layers.
        missing: With "keep", what the checkpoint lacks keeps the value that it has in `like`. Parameters
            that `save(frozen=False)` left out must have the values that they had then.
        donate: Read into the memory of `like`, so that none is needed twice. That consumes its tensors once
            they are known to fit, even if a file then proves damaged.

    Raises:
        ValueError: On every rank, if there is no such step, if `like` does not fit, or if a file is damaged
            (the error then names the last good step). Also if a value that differs by rank is asked for on
            another number of ranks.

    Example:
        >>> ps.save("resumed", {"w": torch.ones(2), "epoch": 3}, None, step=100)
        >>> ps.restore("resumed", {"w": torch.zeros(2), "epoch": 0})
        ({'w': tensor([1., 1.]), 'epoch': 3}, 100)
    """
    backend = checked_backend(backend)
    if missing not in ("error", "keep"):
        raise ValueError(f"missing must be 'error' or 'keep', not {missing!r}")
    open_step = partial(read_step, directory, backend, step)
    return restore_from(open_step, like, backend, strict, donate, as_compiled_here, missing == "keep")[:2]


def restore_from(
    open_step: Callable[[Callable[[StepReader], PyTree]], T],
    like: PyTree,
    backend: Backend,
    strict: bool,
    donate: bool,
    view: Callable[[NamedTree, Manifest], View],
    keeps: bool = False,
) -> T:
    """`open_step` runs a function on a step's reader. `view` gives its entries the names that `like` uses."""
    refuse_in_dry_run("reading a checkpoint")
    like, written_to = unpacked(like), False

    def fill(reader: StepReader) -> PyTree:
        nonlocal written_to

        def match() -> _Restore:
            named, frozen = NamedTree(like), set(frozen_names(like)) if keeps else None
            return _Restore(named, reader, view(named, reader.manifest), backend, strict, donate, frozen)

        job = raising_together(backend, match)
        job.require_same_base()
        job.locate()
        written_to = donate
        return repacked(raising_together(backend, job.read, kinds=[Damaged]))

    try:
        return open_step(fill)
    finally:
        if written_to:
            release(*(x for x in optree.tree_leaves(like) if type(x) is Tensor and not x.is_meta))


def as_compiled_here(like: NamedTree, manifest: Manifest) -> View:
    """A stored name stands for the one in `like` that differs from it only by torch.compile's wrappers."""
    free = {without_wrappers(name): name for name in like.names if name not in manifest.by_name}

    def renamed(name: str) -> str:
        bare = without_wrappers(name)
        return name if bare != name and bare in manifest.by_name else free.get(bare, bare)

    names = {name: name if name in like.names else renamed(name) for name in manifest.by_name}
    if any(old != new for old, new in names.items()):
        entries = (
            entry._replace(names=tuple(map(names.__getitem__, entry.names))) for entry in manifest.entries
        )
        manifest = replace(manifest, entries=tuple(entries))
    return View(manifest, {new: old for old, new in names.items()}, {})


class _Restore:
    """Reads this rank's part of a tree. Making one raises unless all of the tree fits."""

    def __init__(
        self,
        like: NamedTree,
        reader: StepReader,
        view: View,
        backend: Backend,
        strict: bool,
        donate: bool,
        frozen: set[str] | None,
    ) -> None:
        """`frozen` names the frozen parameters of `like`, if what the checkpoint lacks is to be kept."""
        self._like, self._reader, self._backend, self._donate = like, reader, backend, donate
        manifest, self._stored_names, fills = view
        self._entries = manifest.by_name
        self._omitted = {without_wrappers(name): mark for name, mark in manifest.omitted.items()}
        self._tensors: dict[tuple[int, str], Tensor] = {}
        # By first name in the tree: the stored name with this rank's copy, or else a number to start from.
        self._sources: dict[str, tuple[str, Any]] = {}
        known = self._omitted | self._entries
        self._fills = unfrozen_values(like, known) | fills
        self._unfrozen: dict[str, dict[str, list[str]]] = {}
        for path in (path for path, node in like.nodes if isinstance(node, Lags)):
            for name in (name for name in self._entries if is_within(name, path)):
                like.claims[name] = Claim((name,), 0)
                like.names.add(name)
            self._unfrozen[path] = unfrozen_moments(like, known, path.removesuffix(LAGS))
            self._fills = dict.fromkeys(chain(*self._unfrozen[path].values()), 0) | self._fills
        absent = {name for name, claim in like.claims.items() if self._entries.keys().isdisjoint(claim.names)}
        self._kept = set() if frozen is None else absent - self._fills.keys()
        tops = set(map(top_of, self._omitted))
        for name in sorted(self._kept.intersection(frozen or ())) if strict else ():
            if top_of(name) in tops and without_wrappers(name) not in self._omitted:
                raise self._misfit(f"it was trained on another base, which has no {name!r}")
        for name, node in like.nodes:
            if name in self._kept and isinstance(node, Tensor) and node.is_meta:
                raise self._misfit(f"it has no {name!r}, and a meta tensor has no values to keep")
        for name, claim in like.claims.items():
            if claim.held and name not in self._fills and name not in self._kept:
                self._sources[name] = self._match(claim)
        if strict and (extra := _left_over(like, manifest)) is not None:
            raise self._misfit(f"it also has {extra!r}. To leave that out, pass strict=False")

    def require_same_base(self) -> None:
        """Every rank calls it."""
        names = [name for name in self._kept if without_wrappers(name) in self._omitted]
        ours = fingerprints(self._like, names, self._backend)
        if others := [name for name, mark in ours.items() if mark != self._omitted[without_wrappers(name)]]:
            raise self._misfit(
                f"it was trained on another base, whose {others[0]!r} had other values ({len(others)} of "
                f"{len(ours)} frozen parameters differ). Load the same base, rounded to the same type"
            )

    def locate(self) -> None:
        """Learn where the elements lie that this rank holds. Every rank calls it."""
        regions: dict[str, Region] = {}
        for path, node in self._like.nodes:
            if isinstance(node, Sharded):
                regions |= {join(path, x.path): region_of(x) for x in chain(*node.layout.held_pieces)}
            elif isinstance(node, Tensor) and node.numel():
                regions[path] = Region(0, node.numel())
        sources = {path: self._sources[path][0] for path in regions if path in self._sources}
        wanted = [(self._stored_names[name], regions[path]) for path, name in sources.items()]
        found = slices_for(self._reader, wanted, self._backend)
        self._sources |= zip(sources, zip(sources.values(), found, strict=True), strict=True)

    def read(self) -> PyTree:
        # What is made in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad():
            return self._like.map(self._read)

    def _match(self, claim: Claim) -> tuple[str, StoredTensor | Scalar]:
        """This rank's copy of the entry that has any of a tied weight's names."""
        present = [name for name in claim.names if name in self._entries]
        if not present and without_wrappers(claim.names[0]) in self._omitted:
            raise self._misfit(
                f"it was saved with frozen=False, so it has no {claim.names[0]!r}. Load the base into the "
                "tree, and pass missing='keep'"
            )
        if not present:
            held = [name for name in self._entries if is_within(name, top_of(claim.names[0]))]
            some = ", ".join(map(repr, (held or list(self._entries))[:3]))
            raise self._misfit(f"it has no {claim.names[0]!r}; its names are like {some or 'nothing'}")
        name, entry = present[0], self._entries[present[0]]
        if untied := [other for other in present if self._entries[other] is not entry]:
            raise self._misfit(f"{name!r} and {untied[0]!r} are tied here, but are two values there")
        if (count := len(entry.copies)) not in (1, self._backend.size):
            raise self._misfit(
                f"{name!r} differs by rank and was saved by {count} ranks, not {self._backend.size}. "
                "Leave it out, and make it afresh"
            )
        copy = entry.copies[self._backend.rank if count > 1 else 0]
        theirs = StoredTensor(copy.dtype, copy.shape) if isinstance(copy, StoredTensor) else None
        if theirs != (claim.value if isinstance(claim.value, StoredTensor) else None):
            raise self._misfit(f"{name!r} is {copy!r} there, and {claim.value!r} here")
        if claim.sharded and count > 1:
            raise self._misfit(f"{name!r} differs by rank there, so it cannot be sharded here")
        return name, copy

    def _misfit(self, reason: str) -> ValueError:
        return ValueError(f"the tree does not fit the checkpoint in {self._reader.folder}: {reason}")

    def _read(self, path: str, like: Any) -> Any:
        if isinstance(like, Lags):
            return self._read_lags(path, like)
        if isinstance(like, Tensor):
            return self._read_tensor(path, like)
        if not isinstance(like, Sharded):
            return like if path in self._kept else self._sources[path][1]
        tree = Sharded(like.layout, self._allocate(like.leaves))
        for (_, piece, values), (*_, given) in zip(local_pieces(tree), local_pieces(like), strict=True):
            if source := self._sources.get(join(path, piece.path)):
                self._reader.read_into(values, *source, region_of(piece))
            elif join(path, piece.path) in self._kept:
                values.copy_(given)
            else:
                values.fill_(self._fills[join(path, piece.path)])
        return tree

    def _read_lags(self, path: str, like: Lags) -> Lags:
        names = {own: join(path, own) for own in like.paths}
        lags = {own: self._sources[name][1] for own, name in names.items() if name in self._sources}
        if unfrozen := self._unfrozen[path]:  # They start as in torch.optim, with a count of 0.
            count = self._reader.flat(*self._sources[path.removesuffix(LAGS) + COUNT])
            lags |= dict.fromkeys(unfrozen, int(count))
        return like.holding(lags)

    def _read_tensor(self, path: str, like: Tensor) -> Tensor:
        if path in self._kept:  # A value may be shared, unless it is about to be consumed.
            return like.detach().requires_grad_(like.requires_grad) if self._donate else like
        if path not in self._sources:
            return self._allocate([like])[0].fill_(self._fills[path])
        name, stored = self._sources[path]
        key = id(like), self._entries[name].names[0]
        if key not in self._tensors:  # Leaves that are one tensor both here and there stay one.
            (out,) = self._allocate([like])
            self._reader.read_into(out.view(-1), name, stored, Region(0, out.numel()))
            if not like.is_contiguous():
                # A memory format chooses kernels, and so decides the last bits of a resumed run.
                out = torch.empty_like(like, device=out.device).copy_(out)
            self._tensors[key] = out.requires_grad_(like.requires_grad)
        return self._tensors[key]

    def _allocate(self, likes: Sequence[Tensor]) -> list[Tensor]:
        found = {}
        for index, like in enumerate(likes):
            if like.is_meta:
                found[index] = torch.empty(like.shape, dtype=like.dtype, device=self._backend.device)
            elif self._donate and not like.is_inference() and is_adoptable(like):
                found[index] = like.detach()
        new = iter(empties_like([like for index, like in enumerate(likes) if index not in found]))
        return [found[index] if index in found else next(new) for index in range(len(likes))]


def _left_over(like: NamedTree, manifest: Manifest) -> str | None:
    """The name of a stored value that `like` lacks, although it asks for the entry around it."""
    if not (absent := [name for name in manifest.by_name if name not in like.names]):
        return None
    listed = {path for path, node in like.nodes if hasattr(node, LISTED)}
    # The first release did not record the parts.
    parts = {*(USUAL_PARTS if manifest.parts is None else manifest.parts), *like.parts}
    # The keys of a flat state dict make one entry together.
    tensors = {path for path, node in like.nodes if isinstance(node, Tensor) and path in like.keys} - listed
    is_state_dict = any(not _is_under(key, parts) and _KEY.fullmatch(key) for key in tensors)
    # So do the items of a list, and keys that count up as layer0 or fc1, fc2 do.
    keys = like.top_level - listed
    stems = {key[:-1] for key in keys if re.fullmatch(r"\D*0", key)}
    stems |= {key[:-1] for key in keys if re.fullmatch(r"\D*2", key) and f"{key[:-1]}1" in keys}
    for name in absent:
        entry, (top, _, rest) = manifest.by_name[name], name.partition(".")
        is_lost = like.names.isdisjoint(entry.names)  # A tied weight needs only one of its names.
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
