"""Saving a tree, at once or in the background."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, overload

import torch

from purescale.checkpoint import commit, data_files
from purescale.checkpoint.comparing import flaws_of
from purescale.checkpoint.folders import step_path
from purescale.checkpoint.frozen import fingerprints, frozen_names
from purescale.checkpoint.keep import begin_step, prune, require_no_worse
from purescale.checkpoint.manifest import (
    File,
    Manifest,
    ManifestEntry,
    Slice,
    StoredTensor,
    checksum,
    decode_copy,
    encode,
    encode_copy,
)
from purescale.checkpoint.names import Claim, NamedTree, map_nodes
from purescale.checkpoint.regions import as_ranges
from purescale.checkpoint.save_plan import HeldSlice, agree_on_entries, claims_to_save, held_slices, lags_in
from purescale.checkpoint.steps import agreed, checked_backend, on_any_rank
from purescale.checkpoint.storage import Location, Place, durably, for_each, listdir, rename
from purescale.comm import Backend, CollectiveError, Handle
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.sharding.unshard import with_only
from purescale.trees.dry import refuse_in_dry_run
from purescale.trees.outline import PyTree


@overload
def save(
    directory: Location,
    tree: PyTree,
    backend: Backend | None,
    *,
    step: int,
    keep: int | None = ...,
    keep_every: int | None = ...,
    frozen: bool = ...,
    wait: Literal[True] = ...,
) -> None: ...
@overload
def save(
    directory: Location,
    tree: PyTree,
    backend: Backend | None,
    *,
    step: int,
    keep: int | None = ...,
    keep_every: int | None = ...,
    frozen: bool = ...,
    wait: Literal[False],
) -> Handle[None]: ...
def save(
    directory: Location,
    tree: PyTree,
    backend: Backend | None,
    *,
    step: int,
    keep: int | None = None,
    keep_every: int | None = None,
    frozen: bool = True,
    wait: bool = True,
) -> Handle[None] | None:
    """Save a tree as `directory/step-<step>`, from which any layout can restore it.

    Every rank calls this, and writes only its own slices. The step appears whole and synced to disk, or not
    at all. The newest step may be saved again, which replaces it.

    Args:
        directory: A folder or fsspec URL that all ranks share, and that no other run saves to.
        tree: Any pytree or dataclass of sharded trees, tensors, NumPy arrays, numbers, strings, bytes and
            None. A plain value that differs by rank is stored for each rank.
        backend: The ranks that hold the tree; None for one process.
        step: The checkpoint's number, from 0.
        keep: Once this step is whole, delete earlier ones so that `keep` remain. It spares steps of another
            model, write-protected ones, and the last good ones if this one has diverged.
        keep_every: `keep` also spares the steps whose number is a multiple of this.
        frozen: With False, frozen parameters such as an adapter's base are left out, but for a fingerprint
            of each. Restore with `missing="keep"`.
        wait: With False, copy the values, write them in the background and return a handle. The step appears
            as soon as it is written. Every rank must call the handle's `wait()`, which raises any error.

    Raises:
        ValueError, TypeError: On every rank, for a leaf that cannot be stored, or if ranks' trees differ.
            Also if the folder holds a later step (see `checkpoint.rollback`), or if this step is a link, has
            no manifest, or is one that `keep` would spare.
        OSError: On every rank, if any cannot write. Saved steps are then as they were.

    Example:
        >>> for step in range(3):
        ...     ps.save("run", {"params": {"w": torch.ones(2)}, "epoch": 0}, None, step=step, keep=2)
    """
    refuse_in_dry_run("ps.save")
    backend = checked_backend(backend)
    folder, number, keep, keep_every = agreed(backend, directory, step=step, keep=keep, keep_every=keep_every)
    if number is None:
        raise TypeError("step must be an integer, not None")
    folder = folder.absolute() if isinstance(folder, Path) else folder
    lags = lags_in(tree, backend)
    tree = map_nodes(lambda node: lags.get(id(node), node), tree)

    def check() -> tuple[NamedTree, dict[str, Claim]]:
        backend.checks.require()
        named = NamedTree(
            tree if frozen else map_nodes(lambda x: with_only(x, attrgetter("trainable")), tree)
        )
        return named, claims_to_save(named, backend)

    def take_slices() -> list[HeldSlice]:
        held = held_slices(named, entries, backend)
        return held if wait else [each._replace(values=data_files.host_copy(each.values)) for each in held]

    named, claims = raising_together(backend, check)
    entries = agree_on_entries(claims, backend)
    slices = raising_together(backend, take_slices)
    omitted = {} if frozen else fingerprints(NamedTree(tree), frozen_names(tree), backend)
    mark, replaces = on_first_rank(backend, lambda: begin_step(folder, number, entries))
    draft = Manifest(number, backend.size, data_files.BLOCK_BYTES, {}, tuple(entries), named.parts, omitted)
    job = Save(step_path(folder, number) / mark, draft, replaces, keep, keep_every)
    if wait:
        job.finish(backend, lambda: job.write(backend.rank, slices))
        return None

    def write_and_commit() -> bool:
        try:
            job.write(backend.rank, slices)
            return job.commit_if_last()
        except Exception as error:
            # The loop may not wait for hours, and should not believe itself saved until then.
            warnings.warn(f"the background save of step {number} failed: {error}", stacklevel=1)
            raise
        finally:
            slices.clear()

    pool = ThreadPoolExecutor(1, "purescale-save")
    future = pool.submit(write_and_commit)
    pool.shutdown(wait=False)
    return Handle(lambda: job.finish(backend, future.result))


@dataclass(frozen=True)
class Save:
    """A save that has begun. Its ranks meet through files until `finish`, so a thread may do the rest."""

    mark: Place
    draft: Manifest
    """Still without files and slices."""
    replaces: bool
    keep: int | None
    keep_every: int | None

    def write(self, rank: int, held: Sequence[HeldSlice]) -> None:
        """Put this rank's file on the disk, and then leave a receipt that says what is in it."""
        self._require_mark()
        own = sorted((each for each in held if each.written), key=lambda each: -each.values.itemsize)
        files, slices, flaws = {}, [], []
        if own:
            name = f"rank-{rank}-{commit.token_of(self.mark)}.safetensors"
            with durably(self.mark.with_name(name)) as file:
                file.write(header := data_files.header_of(map(_in_header, own)))
                for each in own:
                    offset, sums = file.tell(), []
                    for block in data_files.blocks_of(each.values):
                        sums.append(checksum(memory := data_files.memory_of(block)))
                        # Before the write, which would push the block out of the cache.
                        if (self.replaces or self.keep) and (counts := flaws_of(block)):
                            flaws.append((each.name, counts))
                        file.write(memory)
                    start, stop, share = each.region
                    slices.append((each.name, each.copy, share, start, stop, name, offset, "".join(sums)))
                files[name] = File(file.tell(), len(header), checksum(header))
        vouched = [(x.name, x.region, data_files.checksums_of(x.values)) for x in held if not x.written]
        values = {names[0]: encode_copy(copies[0]) for names, copies in self.draft.entries if len(copies) > 1}
        receipt = {"files": files, "slices": slices, "vouched": vouched, "flaws": flaws, "values": values}
        (draft := self._scratch(f"draft-{rank}")).write_bytes(json.dumps(receipt).encode())
        rename(draft, self._scratch(f"receipt-{rank}"))

    def commit_if_last(self) -> bool:
        """Commit, if every rank has written and no other has begun to."""
        claim = self._scratch("committing")
        try:
            names, ending = listdir(self.mark.parent), f"-{commit.token_of(self.mark)}"
            if len([x for x in names if x[:9] == ".receipt-" and x[-9:] == ending]) < self.draft.ranks:
                return False
            claim.touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return False
        if not self.mark.exists():  # Another rank has committed, and cleared its claim.
            claim.unlink(missing_ok=True)
            return False
        self._commit()
        return True

    def finish(self, backend: Backend, write: Callable[[], bool | None]) -> None:
        """Run or await `write`, which tells whether it also committed, and end the save on all ranks."""
        try:
            if not on_any_rank(backend, write):
                on_first_rank(backend, self._commit)
        except Exception as error:
            # Unless all ranks have met, one may still write or commit. The next save then clears the remains.
            if backend.rank == 0 and not isinstance(error, CollectiveError):
                commit.abandon(self.mark)
            raise
        finally:
            commit.end(self.mark)

    def _commit(self) -> None:
        """Publish the step from all ranks' receipts, and only then delete old steps."""
        folder, flaws = self.mark.parent, defaultdict[str, Counter[str]](Counter)
        try:
            paths = (self._scratch(f"receipt-{rank}") for rank in range(self.draft.ranks))
            receipts = for_each(folder, lambda path: json.loads(path.read_bytes()), paths)
            manifest = _completed(self.draft, receipts)
            for name, counts in (pair for receipt in receipts for pair in receipt["flaws"]):
                flaws[name].update(counts)
            if self.replaces and flaws:
                require_no_worse(folder, manifest, flaws)
            commit.publish(self.mark, encode(manifest))
        except FileNotFoundError:
            self._require_mark()
            raise
        try:
            commit.sweep(folder)
            if self.keep is not None:
                prune(folder.parent, manifest, flaws, self.keep, self.keep_every)
        except OSError as error:
            warnings.warn(f"step {manifest.step} is saved, but old files remain: {error}", stacklevel=1)

    def _scratch(self, name: str) -> Place:
        return self.mark.with_name(f".{name}-{commit.token_of(self.mark)}")

    def _require_mark(self) -> None:
        if not self.mark.exists():
            raise ValueError(
                f"the save that rank 0 began in {self.mark.parent} is not there: all ranks must save to one "
                "folder on a shared file system, and no other run may save to it"
            )


def _completed(draft: Manifest, receipts: Sequence[dict[str, Any]]) -> Manifest:
    files = {name: File(*fields) for receipt in receipts for name, fields in receipt["files"].items()}
    slices: dict[tuple[str, int], list[Slice]] = defaultdict(list)
    for name, copy, share, *fields in sorted(each for receipt in receipts for each in receipt["slices"]):
        slices[name, copy].append(Slice(*fields)._replace(share=as_ranges(share)))
    sums = {
        (name, piece.start, piece.share): piece.crc32
        for (name, _), pieces in slices.items()
        for piece in pieces
    }
    for rank, receipt in enumerate(receipts):
        for name, (start, _, share), crc32 in receipt["vouched"]:
            if sums.get((name, start, as_ranges(share))) != crc32:
                raise ValueError(
                    f"rank {rank}'s copy of sharded {name!r} differs from another holder's, so one "
                    "would be lost. Save values that differ by rank as plain tensors"
                )
    entries = []
    for names, copies in draft.entries:
        if len(copies) > 1:
            copies = tuple(decode_copy(receipt["values"][names[0]]) for receipt in receipts)
        located = (
            copy._replace(slices=tuple(slices[names[0], number])) if isinstance(copy, StoredTensor) else copy
            for number, copy in enumerate(copies)
        )
        entries.append(ManifestEntry(names, tuple(located)))
    return replace(draft, files=files, entries=tuple(entries))


def _in_header(held: HeldSlice) -> tuple[str, torch.dtype, list[int]]:
    """A slice is flat. A complex one is pairs of reals, since safetensors has no complex128."""
    length, dtype = held.values.numel(), held.values.dtype
    key = f"{held.name}[{held.region.start}:{held.region.stop}]"
    return (key, dtype.to_real(), [length, 2]) if dtype.is_complex else (key, dtype, [length])
