"""The manifest: what a checkpoint holds, and where. docs/checkpoint-format.md specifies it."""

import base64
import json
import math
import re
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby, pairwise
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch

from purescale.checkpoint.regions import Ranges, Region, as_ranges, shape_of
from purescale.checkpoint.storage import Damaged, Place, reading, size_of
from purescale.trees.dtypes import name_of

FORMAT = "purescale-checkpoint"
VERSION = 2
MANIFEST = "manifest.json"
DCP_METADATA = ".metadata"
"""Stands where the manifest would in a folder of torch.distributed.checkpoint."""
DATA_FILE = re.compile(r"rank-[0-9]+-(?P<token>[0-9a-f]{8})\.safetensors")
MAX_MANIFEST_BYTES = 1 << 30

SAFETENSORS_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
DTYPES = {name_of(dtype): dtype for dtype in (*SAFETENSORS_TYPES, torch.complex128)}

Scalar: TypeAlias = bool | int | float | str | bytes | None


class Slice(NamedTuple):
    """Elements `start:stop` of a flattened tensor, or of a share of it, in a file from byte `offset` on."""

    start: int
    stop: int
    file: str
    offset: int
    crc32: str
    """Eight hexadecimal digits for each block."""
    share: Ranges = ()
    length: int = 0
    """In a foreign format, how many bytes hold it."""

    @property
    def region(self) -> Region:
        return Region(self.start, self.stop, self.share)


_REQUIRED = ("start", "stop", "file", "offset", "crc32")


class StoredTensor(NamedTuple):
    """A tensor on disk. Its slices are in order, share by share, and hold each element once."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    slices: tuple[Slice, ...] = ()

    def __repr__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape}"


class File(NamedTuple):
    bytes: int
    header_bytes: int
    header_crc32: str


class ManifestEntry(NamedTuple):
    names: tuple[str, ...]
    """Several for a tied weight."""
    copies: tuple[StoredTensor | Scalar, ...]
    """One that all ranks share, or one for each rank."""

    @property
    def tensors(self) -> list[StoredTensor]:
        return [copy for copy in self.copies if isinstance(copy, StoredTensor)]

    def copy_of(self, rank: int) -> Any:
        return self.copies[rank if len(self.copies) > 1 else 0]


@dataclass(frozen=True)
class Manifest:
    step: int
    ranks: int
    block_bytes: int
    files: dict[str, File]
    entries: tuple[ManifestEntry, ...]
    parts: tuple[str, ...] | None
    """The tree's top-level entries that are not leaves. None if the writer did not say."""
    omitted: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each frozen parameter that was left out."""

    @cached_property
    def by_name(self) -> dict[str, ManifestEntry]:
        return {name: entry for entry in self.entries for name in entry.names}


def checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def encode(manifest: Manifest) -> bytes:
    """The manifest as JSON, with one line for each entry."""
    _check(manifest)
    is_new = any(
        isinstance(copy, bytes) or (isinstance(copy, StoredTensor) and any(x.share for x in copy.slices))
        for entry in manifest.entries
        for copy in entry.copies
    )
    head = {"format": FORMAT, "version": VERSION if is_new else 1} | head_of(manifest)
    entries = list(map(encode_entry, manifest.entries))
    data = head | {"crc32": checksum(canonical(head | {"entries": entries})), "entries": entries}
    text = f"{json.dumps(data)}\n".replace('{"names": ', '\n {"names": ').encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"the manifest would take {len(text)} bytes, and may take at most {MAX_MANIFEST_BYTES}: "
            "save long strings as tensors, or parts of the tree to folders of their own"
        )
    return text


def head_of(manifest: Manifest) -> dict[str, Any]:
    files = {name: file._asdict() for name, file in manifest.files.items()}
    head = {
        "step": manifest.step,
        "ranks": manifest.ranks,
        "block_bytes": manifest.block_bytes,
        "files": files,
    } | ({"omitted": manifest.omitted} if manifest.omitted else {})
    return head if manifest.parts is None else head | {"parts": manifest.parts}


def read_manifest(folder: Place) -> Manifest:
    """The manifest of a step's folder, once it is known to be whole and to point only inside the folder."""
    path = folder / MANIFEST
    if (size := size_of(path)) > MAX_MANIFEST_BYTES:
        raise Damaged(f"{path} has {size} bytes, and a manifest has at most {MAX_MANIFEST_BYTES}")
    with reading(path):
        text = path.read_bytes()
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise Damaged(f"{path} is damaged, or is not the manifest of a purescale checkpoint")
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise Damaged(
            f"{path} has format version {data['version']}, and this purescale reads versions up to "
            f"{VERSION}: upgrade purescale"
        )
    if data.pop("crc32", None) != checksum(canonical(data)):
        raise Damaged(f"{path} is damaged or was edited: its checksum does not match")
    try:
        return decoded(data)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = error if isinstance(error, ValueError) else repr(error)
        raise Damaged(f"{path} is not a valid manifest: {reason}") from None


def decoded(data: dict[str, Any]) -> Manifest:
    files = {name: File(*itemgetter(*File._fields)(file)) for name, file in data["files"].items()}
    entries = tuple(map(decode_entry, data["entries"]))
    parts = tuple(map(str, data["parts"])) if "parts" in data else None
    manifest = Manifest(data["step"], data["ranks"], data["block_bytes"], files, entries, parts)
    manifest.omitted.update(data.get("omitted", {}).items())
    _check(manifest)
    return manifest


def canonical(data: dict[str, Any]) -> bytes:
    """What the checksum covers, so that a tool that changes line ends or indentation does no damage."""
    return json.dumps(data, sort_keys=True, separators=(",", ":")).encode()


def encode_entry(entry: ManifestEntry) -> dict[str, Any]:
    values = list(map(encode_copy, entry.copies))
    return {"names": entry.names} | (values[0] if len(values) == 1 else {"by_rank": values})


def decode_entry(data: dict[str, Any]) -> ManifestEntry:
    return ManifestEntry(tuple(data["names"]), tuple(map(decode_copy, data.get("by_rank", [data]))))


def encode_copy(copy: StoredTensor | Scalar) -> dict[str, Any]:
    if isinstance(copy, StoredTensor):
        slices = [{k: v for k, v in x._asdict().items() if v or k in _REQUIRED} for x in copy.slices]
        return {"dtype": name_of(copy.dtype), "shape": copy.shape, "slices": slices}
    if isinstance(copy, bytes):
        return {"base64": base64.b64encode(copy).decode()}
    # JSON has no NaN or infinity, and its writers spell one float in several ways.
    return {"float": repr(copy)} if isinstance(copy, float) else {"value": copy}


def decode_copy(data: dict[str, Any]) -> StoredTensor | Scalar:
    if "float" in data:
        return float(data["float"])
    if "base64" in data:
        return base64.b64decode(data["base64"], validate=True)
    if "value" not in data:
        fields = itemgetter(*_REQUIRED)
        slices = (
            Slice._make((*fields(x), as_ranges(x["share"]) if "share" in x else (), x.get("length", 0)))
            for x in data["slices"]
        )
        return StoredTensor(DTYPES[data["dtype"]], tuple(data["shape"]), tuple(slices))
    if data["value"] is None or isinstance(data["value"], int | str):
        return data["value"]
    raise ValueError(f"{data['value']!r} is not an integer, a string, a boolean or null")


def _check(manifest: Manifest) -> None:
    _check_counts(manifest.step, manifest.ranks, manifest.block_bytes)
    if manifest.block_bytes == 0 or manifest.block_bytes % 16:
        raise ValueError("block_bytes must be a positive multiple of 16")
    for name, file in manifest.files.items():
        if not DATA_FILE.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a data file in its own folder")
        _check_counts(file.bytes, file.header_bytes, file.bytes - file.header_bytes)
    names = [name for entry in manifest.entries for name in entry.names]
    if len(names) != len(manifest.by_name) or not all(isinstance(name, str) for name in names):
        raise ValueError("names must be distinct strings")
    for entry in manifest.entries:
        if not entry.names or len(entry.copies) not in {1, max(manifest.ranks, 1)}:
            raise ValueError(f"entry {list(entry.names)} needs a name, and one value or one for each rank")
        for stored in entry.tensors:
            _check_slices(entry.names[0], stored, manifest)


def _check_slices(name: str, stored: StoredTensor, manifest: Manifest) -> None:
    _check_counts(*stored.shape)
    total, shares = 0, []
    for share, pieces in groupby(stored.slices, attrgetter("share")):
        done = 0
        for piece in pieces:
            _check_counts(piece.start, piece.stop, piece.offset)
            if not done == piece.start < piece.stop:
                raise ValueError(f"the slices of {name!r} leave a gap or overlap at element {done}")
            done = piece.stop
        if share and done != math.prod(shape_of(share)):
            raise ValueError(f"the slices of {name!r} do not fill their share")
        total += done
        shares.append(share)
    if any(shares) and not _is_grid(shares, stored.shape):
        raise ValueError(f"the shares of {name!r} overlap, or reach beyond its shape {stored.shape}")
    for piece in stored.slices:
        size = (piece.stop - piece.start) * stored.dtype.itemsize
        file = manifest.files.get(piece.file)
        if file is None or not file.header_bytes <= piece.offset <= file.bytes - size:
            raise ValueError(f"a slice of {name!r} points outside the checkpoint's files, in {piece.file!r}")
        if len(piece.crc32) != 8 * math.ceil(size / manifest.block_bytes):
            raise ValueError(f"a slice of {name!r} needs one checksum for each block")
    if total != math.prod(stored.shape):
        raise ValueError(f"the slices of {name!r} hold {total} elements, but its shape is {stored.shape}")


def _is_grid(shares: list[Ranges], shape: tuple[int, ...]) -> bool:
    """Whether the shares differ, and along each dim any two have the same indices or none in common."""
    if len(set(shares)) != len(shares) or any(len(share) != len(shape) for share in shares):
        return False
    for size, cuts in zip(shape, map(set, zip(*shares, strict=True)), strict=True):
        edges = [0, *chain(*sorted(chain(*cuts))), size]
        _check_counts(*edges)
        if any(low > high for low, high in pairwise(edges)):
            return False
    return True


def _check_counts(*counts: object) -> None:
    for count in counts:
        if type(count) is not int or not 0 <= count < 1 << 63:
            raise ValueError(f"{count!r} stands where a count must")
