"""Reading torch.distributed.checkpoint into any layout: a restore, with its names translated to ours."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from purescale.checkpoint.data_files import StepReader, checksums_of
from purescale.checkpoint.formats.dcp_files import UPDATES, DcpReader, require_read, state_dict_in, swapped
from purescale.checkpoint.manifest import Damaged, Manifest, ManifestEntry
from purescale.checkpoint.names import NamedTree, is_within
from purescale.checkpoint.restore import View, as_compiled_here, restore_from
from purescale.checkpoint.steps import checked_backend, read_step
from purescale.checkpoint.storage import Location, for_each
from purescale.comm import Backend
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.optim import Optimizer, unflatten_state
from purescale.optim.state import COUNT, IS_UNREAD, LAGS, MOMENTS
from purescale.optim.torch_optimizer import REST
from purescale.trees.outline import PyTree, ancestors, join, without_wrappers

_COMPARED = 1 << 20
_GROUPS = re.compile(r"(?:(.*)\.)?param_groups\..*")


def read_dcp(
    directory: Location,
    like: PyTree,
    backend: Backend | None = None,
    *,
    strict: bool = True,
    updates: int | None = None,
    optimizers: Mapping[str, tuple[Optimizer, PyTree]] | None = None,
    new_options: bool = False,
) -> PyTree:
    """Read what torch.distributed.checkpoint saved into a new tree that is laid out as `like`.

    Every rank calls this, and reads only the chunks that it needs. No code that the files name is run.

    Args:
        directory: The folder or URL that holds `.metadata`, or one with such folders named `step-<n>`.
        like: As for `restore`. Parameters stand for a module's state dict, and a built-in optimizer's
            state for the dict of `get_optimizer_state_dict`, whose `param_groups` are not read.
        backend: The ranks that read together; None for one process.
        strict: With False, `like` may leave out parts of an entry, such as a model's buffers.
        updates: The number of updates so far, if a rate reads it and torch kept none (SGD, Muon).
        optimizers: As for `write_dcp`; one of `from_torch` or of your own needs it. These states go through
            `unflatten_state`, which checks `param_groups`. Rank 0 reads them, a tensor at a time.
        new_options: As for `unflatten_state`.

    Raises:
        ValueError: On every rank, if `like` does not fit, a file is damaged, or the metadata or a value that
            is asked for is a pickle of a class that is no part of the format.

    Example:
        >>> ps.checkpoint.write_dcp("from-fsdp", {"model": {"w": torch.ones(2)}}, None)
        >>> ps.checkpoint.read_dcp("from-fsdp", {"model": {"w": torch.zeros(2)}})
        {'model': {'w': tensor([1., 1.])}}
    """
    backend, counts, readers, optimizers = checked_backend(backend), {}, [], optimizers or {}
    for key in optimizers:
        like = swapped(like, key, {})[0]

    def read(fill: Callable[[StepReader], PyTree], reader: StepReader) -> PyTree:
        if not isinstance(reader, DcpReader):
            raise ValueError(f"{reader.folder} was written by ps.save: read it with ps.restore")
        counts.update(on_first_rank(backend, partial(_counts, reader), kinds=[Damaged]))
        readers.append(reader)
        tree = fill(reader)
        for key, (opt, params) in optimizers.items():
            load = partial(state_dict_in, reader.folder, key) if backend.rank == 0 else lambda: None
            step = counts.get(join(key, UPDATES)) if updates is None else updates
            saved = raising_together(backend, load)
            state = unflatten_state(opt, params, saved, backend, step=step, new_options=new_options)
            tree = swapped(tree, key, state)[0]
        return tree

    def open_step(fill: Callable[[StepReader], PyTree]) -> PyTree:
        return read_step(directory, backend, None, partial(read, fill), DcpReader)[0]

    def view(like: NamedTree, manifest: Manifest) -> View:
        entries = tuple(x for x in manifest.entries if not any(is_within(x.names[0], k) for k in optimizers))
        found = _view(counts, updates, like, replace(manifest, entries=entries))
        return _with_ties(found, like, None if backend.rank else readers[-1])

    return restore_from(open_step, like, backend, strict, False, view)


def _counts(reader: StepReader) -> dict[str, int]:
    """The stored numbers of updates, by name."""

    def count(entry: ManifestEntry) -> int:
        stored: Any = entry.copies[0]
        return int(reader.flat(entry.names[0], stored) if entry.tensors else stored or 0)

    paths = _optimizers(reader.manifest)
    states, totals = tuple(join(path, "state.") for path in paths), {join(path, UPDATES) for path in paths}
    named = {
        name: entry
        for name, entry in reader.manifest.by_name.items()
        if name in totals or (name.startswith(states) and name.endswith(f".{COUNT}"))
    }
    return dict(zip(named, for_each(reader.folder, count, named.values()), strict=True))


def _optimizers(manifest: Manifest) -> set[str]:
    return {match[1] or "" for match in map(_GROUPS.fullmatch, manifest.by_name) if match}


def _view(counts: Mapping[str, int], updates: int | None, like: NamedTree, manifest: Manifest) -> View:
    view = as_compiled_here(like, manifest)
    for path in sorted(_optimizers(manifest)):
        asked = [name for name in like.names if is_within(name, path)]
        keys = {name.removeprefix(path and f"{path}.").partition(".")[0].partition("@")[0] for name in asked}
        if REST in keys:
            raise ValueError(
                f"{path!r} is a state of from_torch: pass optimizers={{{path!r}: (opt, params)}}"
            )
        if keys and keys.isdisjoint(("state", "param_groups")):
            view = _by_slot(view, path, like, counts, updates)
    for name in like.names.union(*map(ancestors, like.names)) & view.manifest.by_name.keys():
        require_read(name, view.manifest.by_name[name].copies[0])
    return view


def _with_ties(view: View, like: NamedTree, reader: StepReader | None) -> View:
    """A state dict has a tied weight under each of its names. `reader` compares how the copies begin."""

    def start(reader: StepReader, name: str) -> list[str]:
        return [
            checksums_of(reader.flat(view.stored_names[name], x, _COMPARED)) for x in entries[name].tensors
        ]

    entries = dict(view.manifest.by_name)
    for claim in like.claims.values():
        for alias, name in pairwise([name for name in claim.names[::-1] if name in entries]):
            if reader and start(reader, alias) != start(reader, name):
                raise ValueError(f"{name!r} and {alias!r} are tied here, but differ in {reader.folder}")
            del entries[alias]
    return view._replace(manifest=replace(view.manifest, entries=tuple(entries.values())))


def _by_slot(view: View, path: str, like: NamedTree, counts: Mapping[str, int], updates: int | None) -> View:
    """torch names a state by parameter, then slot, with a count for each. We name it by slot, with lags."""
    prefix = path and f"{path}."
    ours = {without_wrappers(name): name for name in like.names if name.startswith(prefix)}
    slots = {name.removeprefix(prefix).partition(".")[0] for name in ours}
    stored_names, fills, has_count = dict(view.stored_names), dict(view.fills), prefix + COUNT in ours
    entries: dict[str, ManifestEntry] = {}
    own_counts: dict[str, int | None] = {}
    for name, entry in view.manifest.by_name.items():
        parameter, _, slot = name.removeprefix(f"{prefix}state.").rpartition(".")
        if name == prefix + UPDATES:
            updates = counts[stored_names[name]] if updates is None else updates
        elif name.startswith(f"{prefix}state."):
            own_counts[parameter] = counts.get(stored_names[name], own_counts.get(parameter))
            # Any other number that torch keeps follows from the count.
            if (slot in slots or any(x.shape for x in entry.tensors)) and not (has_count and slot == COUNT):
                new = ours.get(new := f"{prefix}{slot}.{parameter}", new)
                entries[new], stored_names[new] = entry._replace(names=(new,)), stored_names[name]
        elif not is_within(name, f"{prefix}param_groups"):
            entries[name] = entry
    if updates is None:
        updates = max((count for count in own_counts.values() if count is not None), default=None)
    if has_count:
        if updates is None and not hasattr(dict(like.nodes)[prefix + COUNT], IS_UNREAD):
            raise ValueError(f"torch kept no count for {path!r}, which a rate may read: pass updates=")
        fills[prefix + COUNT] = updates = int(bool(own_counts)) if updates is None else updates
    # Unless some match, the names are another model's, and nothing may start from zero.
    is_ours = not own_counts or not entries.keys().isdisjoint(ours.values())
    for name, claim in like.claims.items() if has_count and is_ours else ():
        slot, _, parameter = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and slot in MOMENTS:
            tied = (without_wrappers(x.removeprefix(f"{prefix}{slot}.")) for x in claim.names)
            found = [own_counts[x] for x in tied if x in own_counts]
            fills |= {} if found else {name: 0}  # torch has no entry before a parameter's first update.
            if updates and (count := found[0] if found else 0) is not None and count < updates:
                lag = f"{prefix}{LAGS}.{parameter}"
                entries[lag] = ManifestEntry((lag,), (updates - count,))
    return View(replace(view.manifest, entries=tuple(entries.values())), stored_names, fills)
