"""One rank's writing, and the commit. Ranks meet here only through files, so a thread may do both."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from purescale.checkpoint import files, folders
from purescale.checkpoint.manifest import Entry, File, Manifest, Scalar, Slice, Stored, checksum, encode
from purescale.checkpoint.planning import Part


@dataclass(frozen=True)
class Save:
    """A save that the ranks have agreed on."""

    staging: Path
    step: int
    keep: int | None
    ranks: int
    entries: Sequence[Entry]

    def write(self, rank: int, parts: Sequence[Part]) -> None:
        """Put this rank's file on the disk, and then leave a receipt that says what is in it."""
        if not self.staging.is_dir():
            raise ValueError(
                f"{self.staging} is not there: all ranks must save to one folder on a shared file system, "
                "and no other run may save to it"
            )
        own = sorted((part for part in parts if part.written), key=lambda part: -part.values.itemsize)
        slices, described = [], {}
        if own:
            name = f"rank-{rank}-{self.staging.name[-8:]}.safetensors"
            header = files.header_of(map(_in_header, own))
            with files.durably(self.staging / "step" / name) as file:
                file.write(header)
                for part in own:
                    offset, sums = file.tell(), []
                    for block in files.blocks_of(part.values):
                        sums.append(checksum(block))
                        file.write(block)
                    piece = Slice(part.start, part.start + part.values.numel(), name, offset, "".join(sums))
                    slices.append((part.name, part.copy, piece))
                described[name] = File(file.tell(), len(header), checksum(header))
        vouched = [(p.name, p.start, files.checksums_of(p.values)) for p in parts if not p.written]
        draft = self.staging / f"draft-{rank}"
        with files.durably(draft) as file:
            file.write(json.dumps({"files": described, "slices": slices, "vouched": vouched}).encode())
        draft.rename(self.staging / f"receipt-{rank}")

    def commit_if_last(self) -> bool:
        """Commit, if every rank has written and no other has begun to."""
        try:
            if sum(name.startswith("receipt-") for name in os.listdir(self.staging)) < self.ranks:
                return False
            (self.staging / "committing").mkdir()
        except (FileExistsError, FileNotFoundError):
            return False
        self.commit()
        return True

    def commit(self) -> None:
        """Publish the step from all ranks' receipts, and only then delete old steps."""
        folders.publish(self.staging, self.step, encode(self._manifest()))
        try:
            folders.discard(self.staging)
            if self.keep is not None:
                folders.prune(self.staging.parent, self.step, self.keep)
        except OSError as error:
            warnings.warn(f"step {self.step} is saved, but old files remain: {error}", stacklevel=1)

    def _manifest(self) -> Manifest:
        receipts = [json.loads((self.staging / f"receipt-{rank}").read_bytes()) for rank in range(self.ranks)]
        slices: dict[tuple[str, int], list[Slice]] = defaultdict(list)
        for receipt in receipts:
            for name, copy, fields in receipt["slices"]:
                slices[name, copy].append(Slice(*fields))
        sums = {(name, piece.start): piece.crc32 for (name, _), pieces in slices.items() for piece in pieces}
        for rank, receipt in enumerate(receipts):
            for name, start, crc32 in receipt["vouched"]:
                if sums.get((name, start)) != crc32:
                    raise ValueError(
                        f"rank {rank}'s copy of sharded {name!r} differs from another holder's, so one "
                        "would be lost. Save values that differ by rank as plain tensors"
                    )

        def located(name: str, number: int, copy: Stored | Scalar) -> Stored | Scalar:
            pieces = tuple(sorted(slices[name, number]))
            return copy._replace(slices=pieces) if isinstance(copy, Stored) else copy

        entries = [
            Entry(names, tuple(located(names[0], number, copy) for number, copy in enumerate(copies)))
            for names, copies in self.entries
        ]
        described = {name: File(*fields) for receipt in receipts for name, fields in receipt["files"].items()}
        return Manifest(self.step, self.ranks, files.BLOCK_BYTES, described, tuple(entries))


def _in_header(part: Part) -> tuple[str, torch.dtype, list[int]]:
    """A slice is flat. A complex one is pairs of reals, since safetensors has no complex128."""
    length, dtype = part.values.numel(), part.values.dtype
    key = f"{part.name}[{part.start}:{part.start + length}]"
    return (key, dtype.to_real(), [length, 2]) if dtype.is_complex else (key, dtype, [length])
