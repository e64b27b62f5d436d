"""Tensors' bytes to and from safetensors files, a block at a time.

The safetensors library takes whole tensors that share no memory, and cannot checksum what passes through it.
Its format is a JSON header and raw bytes, so streaming needs only the header written here.
"""

import ctypes
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from io import BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from purescale.checkpoint.manifest import (
    SAFETENSORS_TYPES,
    Manifest,
    ManifestEntry,
    Slice,
    StoredTensor,
    checksum,
    read_manifest,
)
from purescale.checkpoint.regions import Region
from purescale.checkpoint.storage import (
    REQUEST_BYTES,
    Damaged,
    Place,
    byte_range,
    read_range,
    reading,
    size_of,
)

BLOCK_BYTES = 1 << 19
"""A rank reads up to a block too much at each end of a slice, and each block adds 8 bytes to the manifest."""
MAX_HEADER_BYTES = 100_000_000
"""The safetensors library opens no file with a longer header."""
MAX_OPEN_FILES = 64
"""Over all ranks of a reader. Past this, a file is open only while a slice of it is read."""

if sys.byteorder != "little":
    raise ImportError("purescale's checkpoints need a little-endian machine")


def memory_of(block: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller must keep alive."""
    # Tensor.numpy() would mark the storage as borrowed for good, and a donated step would then copy it.
    return memoryview((ctypes.c_ubyte * block.nbytes).from_address(block.data_ptr()))


def blocks_of(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor's values in row-major order, as flat and contiguous tensors in host memory."""
    flat, size, length = tensor.detach().reshape(-1), tensor.numel(), BLOCK_BYTES // tensor.itemsize
    for start in range(0, size, length):
        block = flat if size <= length else flat[start : start + length]
        yield block.cpu().resolve_conj().resolve_neg().contiguous()


def host_copy(values: torch.Tensor) -> torch.Tensor:
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def checksums_of(tensor: Tensor) -> str:
    return "".join(checksum(memory_of(block)) for block in blocks_of(tensor))


def header_of(tensors: Iterable[tuple[str, torch.dtype, Sequence[int]]]) -> bytes:
    """The start of a safetensors file whose data follows in this order. Put the widest types first."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, shape in tensors:
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": SAFETENSORS_TYPES[dtype], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the names of {len(header) - 1} tensors take {len(text)} bytes, and a safetensors file has room "
            f"for {MAX_HEADER_BYTES}: stack small tensors, or write parts of the tree separately"
        )
    return len(text).to_bytes(8, "little") + text


class StepReader(ExitStack):
    """One step's files. Every byte that it hands out has passed its checksum."""

    def __init__(self, folder: Place, manifest: Manifest | None = None) -> None:
        super().__init__()
        self.folder, self.manifest = folder, manifest or read_manifest(folder)
        self.read_by: dict[str, int] = {}
        """By first name, the rank that knows all its slices, if several ranks have read the manifest."""
        self._checked: set[str] = set()
        self._held: dict[str, BufferedReader] = {}

    def hold_files(self, ranks: int) -> None:
        """Keep the files open until it exits, safe from a prune, unless so many readers would be too many."""
        if isinstance(self.folder, Path) and ranks * len(self.manifest.files) <= MAX_OPEN_FILES:
            for name in self.manifest.files:
                with suppress(Damaged, OSError):  # That matters only if the file is needed.
                    self._held[name] = self.enter_context(self._open(name, 0, 0))

    def read_into(self, out: Tensor, name: str, stored: StoredTensor, region: Region) -> None:
        """Fill flat, contiguous `out` with a region of a stored tensor."""
        for piece in stored.slices:
            if piece.share == region.share:
                if (start := max(piece.start, region.start)) < (stop := min(piece.stop, region.stop)):
                    self.read_slice(out[start - region.start : stop - region.start], name, piece, start)
            elif pairs := piece.region.overlaps(region, stored.shape):
                start, last = min(box.first for box, _ in pairs), max(box.last for box, _ in pairs)
                values = torch.empty(last + 1 - start, dtype=stored.dtype, device="cpu")
                self.read_slice(values, name, piece, start)
                for source, target in pairs:
                    target.view(out, region.start).copy_(source.view(values, start))

    def flat(self, name: str, stored: StoredTensor, start: int = 0, most: int = sys.maxsize) -> Tensor:
        """A tensor's values from `start` on, in row-major order."""
        out = torch.empty(min(math.prod(stored.shape) - start, most), dtype=stored.dtype, device="cpu")
        self.read_into(out, name, stored, Region(start, start + len(out)))
        return out

    def chunks(self, name: str, stored: StoredTensor) -> Iterator[Tensor]:
        """All of them, a few megabytes at a time."""
        length = self._chunk_length(stored)
        return (self.flat(name, stored, start, length) for start in range(0, math.prod(stored.shape), length))

    def verify(self, name: str, stored: StoredTensor) -> None:
        """Read the slices that `stored` lists, for the sake of their checksums."""
        length = self._chunk_length(stored)
        for piece in stored.slices:
            for start in range(piece.start, piece.stop, length):
                out = torch.empty(min(length, piece.stop - start), dtype=stored.dtype, device="cpu")
                self.read_slice(out, name, piece, start)

    def read_slice(self, out: Tensor, name: str, piece: Slice, start: int) -> None:
        """Fill `out` with the slice's elements from `start` on, which it must have."""
        length, path = self.manifest.block_bytes // out.itemsize, self.folder / piece.file
        start, size = start - piece.start, piece.stop - piece.start
        stop = start + len(out)
        lows = range(start - start % length, stop, length)
        ends = (piece.offset + x * out.itemsize for x in (lows[0], min(lows[-1] + length, size)))
        with reading(path), self._open(piece.file, *ends) as file:
            for index, low in enumerate(lows, start // length):
                high = min(low + length, size)
                target = out[max(low - start, 0) : high - start]
                direct = out.is_cpu and len(target) == high - low
                block = target if direct else torch.empty(high - low, dtype=out.dtype, device="cpu")
                whole = file.readinto(memory := memory_of(block)) == block.nbytes
                if not whole or checksum(memory) != piece.crc32[8 * index : 8 * index + 8]:
                    raise Damaged(f"{path} is damaged: the checksum of {name!r} does not match")
                if not direct:
                    target.copy_(block[max(start - low, 0) : stop - low])

    def is_repeated(self, first: ManifestEntry, second: ManifestEntry) -> bool:
        """Whether two entries are one tied weight. Our own format stores that once."""
        return False

    def _chunk_length(self, stored: StoredTensor) -> int:
        """Long where a chunk costs a request, or a block too much of each share."""
        is_cheap = isinstance(self.folder, Path) and not any(piece.share for piece in stored.slices)
        return (8 * BLOCK_BYTES if is_cheap else REQUEST_BYTES) // stored.dtype.itemsize

    def _open(self, name: str, start: int, stop: int) -> AbstractContextManager[BufferedReader]:
        if held := self._held.get(name):
            held.seek(start)
            return nullcontext(held)
        path, expected = self.folder / name, self.manifest.files[name]
        if name not in self._checked:
            if (size := size_of(path)) != expected.bytes:
                problem = "truncated" if size < expected.bytes else "damaged"
                raise Damaged(f"{path} is {problem}: it has {size} bytes, not {expected.bytes}")
            if checksum(read_range(path, 0, expected.header_bytes)) != expected.header_crc32:
                raise Damaged(f"{path} is damaged: the checksum of its header does not match")
            self._checked.add(name)
        return byte_range(path, start, stop)
