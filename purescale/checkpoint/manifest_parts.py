"""A manifest has an entry on each line, so ranks can each read some, and check its checksum together."""

import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from purescale.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, VERSION, Manifest, canonical, decoded
from purescale.checkpoint.storage import Place, byte_range, size_of


class ManifestPart(NamedTuple):
    manifest: Manifest
    """With just this part's entries."""
    head: dict[str, Any]
    crc: tuple[int, int]
    """That of those entries' text, and its length."""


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
            return ManifestPart(decoded(head | {"entries": entries}), head, (zlib.crc32(text), len(text)))
    return None


def is_whole(head: dict[str, Any], crcs: Iterable[tuple[int, int]]) -> bool:
    """Whether all parts together have the manifest's checksum. This is zlib's crc32_combine."""
    before, _, after = canonical({k: x for k, x in head.items() if k != "crc32"}).partition(b'"entries":[]')
    total = zlib.crc32(before + b'"entries":[')
    for crc, length in crcs:  # A CRC is linear, so zeros can stand in for the text.
        total = crc ^ zlib.crc32(zeros := bytes(length), total) ^ zlib.crc32(zeros)
    return f"{zlib.crc32(after, total):08x}" == head.get("crc32")
