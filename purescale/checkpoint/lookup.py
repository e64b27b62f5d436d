"""A manifest grows with ranks x parameters. So each rank reads some lines, and says where slices lie."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    VERSION,
    Manifest,
    ManifestEntry,
    StoredTensor,
    canonical,
    decode_copy,
    decoded,
    encode_copy,
    head_of,
)
from purescale.checkpoint.regions import Region, as_ranges
from purescale.checkpoint.storage import Damaged, Place, byte_range, size_of
from purescale.comm import Backend
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.trees.private import untransformed

_POLYNOMIAL, _ONE, _ALL = 0xEDB88320, 1 << 31, (1 << 32) - 1
_FEW_SLICES = 2
"""So many are told to all. Every rank may need such a tensor, and one rank may have read all of those."""


class ManifestPart(NamedTuple):
    manifest: Manifest
    """With just this part's entries."""
    head: dict[str, Any]
    crc: tuple[int, int]
    """That of those entries, and the factor by which so many bytes shift that of what comes before."""


def read_part(folder: Place, index: int, count: int) -> ManifestPart | None:
    """The lines that begin in the `index`th of `count` runs of bytes. For a None, ask `read_manifest` why."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, OSError, RecursionError):
        size, entries, texts = size_of(path := folder / MANIFEST), [], []
        if size > MAX_MANIFEST_BYTES:
            return None
        start, stop, ahead = size * index // count, size * (index + 1) // count, size // count + (1 << 14)
        with byte_range(path, 0, size, ahead) as file:
            head = json.loads(file.readline() + b"]}")
        with byte_range(path, start, size, ahead) as file:
            file.readline()
            while file.tell() <= stop and (line := file.readline().rstrip()):
                ending = b"]}" if line.endswith(b"}]}") and file.tell() == size else b","
                entries.append(json.loads(line.removesuffix(ending) if line.endswith(ending) else b""))
                texts += [canonical(entries[-1]), ending[:1]]
        if head["version"] <= VERSION:
            text = b"".join(texts)
            factor = zlib.crc32(bytes(len(text)), _ONE ^ _ALL) ^ _ALL
            return ManifestPart(decoded(head | {"entries": entries}), head, (zlib.crc32(text), factor))
    return None


def _is_whole(head: dict[str, Any], crcs: Iterable[tuple[int, int]]) -> bool:
    """Whether all parts together have the manifest's checksum. This is zlib's crc32_combine."""
    before, _, after = canonical({k: x for k, x in head.items() if k != "crc32"}).partition(b'"entries":[]')
    total = zlib.crc32(before + b'"entries":[')
    for crc, factor in crcs:  # A product of polynomials, so that the cost does not follow the text's length.
        for bit in reversed(range(32)):
            crc ^= total * (factor >> bit & 1)
            total = total >> 1 ^ _POLYNOMIAL * (total & 1)
        total = crc
    return f"{zlib.crc32(after, total):08x}" == head.get("crc32")


def opened_together(kind: type[StepReader], folder: Place, backend: Backend) -> StepReader:
    """Its manifest has all entries, but in full only those that this rank has read."""
    if backend.size <= 2:  # Telling the other would cost more than reading it all.
        return raising_together(backend, lambda: kind(folder), kinds=[Damaged])
    part = read_part(folder, backend.rank, backend.size) if kind is StepReader else None
    own = part and part.manifest
    told = routed({0: part and (part.crc, _outline(part.manifest))}, backend).values()

    def join_parts() -> Any:
        nonlocal own
        if part and all(told) and _is_whole(part.head, (crc for crc, _ in told)):
            names = [name for _, rows in told for row in rows for name in row[0]]
            if len(names) == len(set(names)):
                return head_of(part.manifest), [rows for _, rows in told]
        own = kind(folder).manifest  # It is torch's, damaged, or was laid out in other lines.
        return head_of(own), [_outline(own)]

    head, parts = on_first_rank(backend, join_parts, kinds=[Damaged])
    known = {x.names[0]: x for x in own.entries} if own and backend.rank < len(parts) else {}
    # Of a value that differs by rank, each is told only its own copy.
    by_rank = {name: x.copies for name, x in known.items() if len(x.copies) == backend.size}
    theirs = {r: {k: encode_copy(x[r]) for k, x in by_rank.items()} for r in range(backend.size) if by_rank}
    mine = {name: copy for copies in routed(theirs, backend).values() for name, copy in copies.items()}
    entries = tuple(
        known.get(names[0]) or ManifestEntry(tuple(names), (decode_copy(mine.get(names[0], copy)),) * count)
        for rows in parts
        for names, count, copy in rows
    )
    reader = kind(folder, replace(decoded(head | {"entries": []}), entries=entries))
    reader.read_by = {row[0][0]: rank for rank, rows in enumerate(parts) for row in rows}
    return reader


def _outline(manifest: Manifest) -> list[Any]:
    def bare(copy: Any) -> Any:
        return copy._replace(slices=()) if len(getattr(copy, "slices", ())) > _FEW_SLICES else copy

    return [(names, len(copies), encode_copy(bare(copies[0]))) for names, copies in manifest.entries]


def slices_for(
    reader: StepReader, wanted: Sequence[tuple[str, Region]], backend: Backend
) -> list[StoredTensor]:
    """For each entry's first name and region that this rank wants, its copy with the slices that meet it."""

    def own_copy(name: str) -> Any:
        return reader.manifest.by_name[name].copy_of(backend.rank)

    @cache
    def extents(name: str) -> Any:
        return np.array([x.region.extent(own_copy(name).shape) for x in own_copy(name).slices]).T

    def meeting(name: str, ends: Any) -> Any:
        stored, (starts, stops) = own_copy(name), extents(name)
        region = Region(ends[0], ends[1], as_ranges(ends[2]))
        start, stop = region.extent(stored.shape)
        near = (stored.slices[index] for index in np.flatnonzero((starts < stop) & (stops > start)))
        met = (x for x in near if x.share == region.share or x.region.overlaps(region, stored.shape))
        return encode_copy(stored._replace(slices=tuple(met)))

    found, requests = [own_copy(name) for name, _ in wanted], defaultdict(list)
    for index, (name, region) in enumerate(wanted):
        if not found[index].slices:
            requests[reader.read_by[name]].append((index, name, region))
    asked = routed(requests, backend)
    answers = {rank: [(index, meeting(*what)) for index, *what in rows] for rank, rows in asked.items()}
    for index, copy in (row for rows in routed(answers, backend).values() for row in rows):
        found[index] = decode_copy(copy)
    return found


def slices_to_verify(reader: StepReader, backend: Backend) -> list[tuple[str, Any]]:
    """Those of this rank's share of the files."""
    ranks = {file: number % backend.size for number, file in enumerate(reader.manifest.files)}
    shares = defaultdict(list)
    for entry in reader.manifest.entries:
        for stored in entry.tensors if reader.read_by.get(name := entry.names[0], 0) == backend.rank else ():
            for piece in stored.slices:
                shares[ranks[piece.file]].append((name, encode_copy(stored._replace(slices=(piece,)))))
    return [(name, decode_copy(copy)) for rows in routed(shares, backend).values() for name, copy in rows]


def routed(messages: Mapping[int, Any], backend: Backend) -> dict[int, Any]:
    """By sender, the JSON that ranks have addressed to this one. It travels in hops of 1, 2, 4... ranks."""
    rank, size = backend.rank, backend.size
    held = [(target, rank, json.dumps(message)) for target, message in messages.items()]
    for hop in (1 << power for power in range((size - 1).bit_length())):
        staying, going = ([x for x in held if ((x[0] - rank) % size & hop) == bit] for bit in (0, hop))
        ahead, behind = (rank + hop) % size, (rank - hop) % size
        with untransformed():
            text = torch.frombuffer(bytearray(json.dumps(going).encode()), dtype=torch.uint8)
            ours, theirs = (torch.tensor([len(text)], device="cpu") for _ in range(2))
            backend.group.exchange([(ahead, ours)], [(behind, theirs)], label="slice sizes").wait()
            buffer = text.new_empty(int(theirs))
            backend.group.exchange([(ahead, text)], [(behind, buffer)], label="slices").wait()
            held = [*staying, *map(tuple, json.loads(buffer.numpy().tobytes()))]
    return {sender: json.loads(text) for _, sender, text in sorted(held)}
