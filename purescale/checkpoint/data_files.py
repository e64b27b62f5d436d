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
    Damaged,
    Manifest,
    Slice,
    StoredTensor,
    checksum,
    read_manifest,
    size_of,
    unreadable,
)
from purescale.checkpoint.regions import Region
from purescale.checkpoint.storage import REQUEST_BYTES, Place, byte_range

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
        """For each name, the rank that knows all its slices, if several ranks have read the manifest."""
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

    def flat(self, name: str, stored: StoredTensor, most: int = sys.maxsize) -> Tensor:
        out = torch.empty(min(math.prod(stored.shape), most), dtype=stored.dtype, device="cpu")
        self.read_into(out, name, stored, Region(0, len(out)))
        return out

    def blocks(self, name: str, stored: StoredTensor, *, in_order: bool = True) -> Iterator[Tensor]:
        """A tensor's values, a few blocks at a time: in row-major order, or else as its slices hold them."""
        is_split = in_order and any(piece.share for piece in stored.slices)
        size = self.manifest.block_bytes
        size *= 1 if isinstance(self.folder, Path) and not is_split else max(REQUEST_BYTES // size, 1)
        runs = [(Region(0, math.prod(stored.shape)), stored)] if is_split else []
        runs = runs or [(piece.region, stored._replace(slices=(piece,))) for piece in stored.slices]
        for run, source in runs:
            for start in range(run.start, run.stop, length := size // stored.dtype.itemsize):
                block = torch.empty(min(length, run.stop - start), dtype=stored.dtype, device="cpu")
                self.read_into(block, name, source, Region(start, start + len(block), run.share))
                yield block

    def read_slice(self, out: Tensor, name: str, piece: Slice, start: int) -> None:
        """Fill `out` with the slice's elements from `start` on, which it must have."""
        stop, length = start + len(out), self.manifest.block_bytes // out.itemsize
        first, path = (start - piece.start) // length, self.folder / piece.file
        lows = range(piece.start + first * length, stop, length)
        ends = (
            piece.offset + (x - piece.start) * out.itemsize
            for x in (lows[0], min(lows[-1] + length, piece.stop))
        )
        try:
            with self._open(piece.file, *ends) as file:
                for index, low in enumerate(lows, first):
                    high = min(low + length, piece.stop)
                    wanted = range(max(low, start), min(high, stop))
                    target = out[wanted.start - start : wanted.stop - start]
                    direct = out.is_cpu and len(wanted) == high - low
                    block = target if direct else torch.empty(high - low, dtype=out.dtype, device="cpu")
                    whole = file.readinto(memory := memory_of(block)) == block.nbytes
                    if not whole or checksum(memory) != piece.crc32[8 * index : 8 * index + 8]:
                        raise Damaged(f"{path} is damaged: the checksum of {name!r} does not match")
                    if not direct:
                        target.copy_(block[wanted.start - low : wanted.stop - low])
        except OSError as error:
            raise unreadable(path, error) from error

    def _open(self, name: str, start: int, stop: int) -> AbstractContextManager[BufferedReader]:
        if held := self._held.get(name):
            held.seek(start)
            return nullcontext(held)
        path, expected = self.folder / name, self.manifest.files[name]
        if name not in self._checked:
            if (size := size_of(path)) != expected.bytes:
                problem = "truncated" if size < expected.bytes else "damaged"
                raise Damaged(f"{path} is {problem}: it has {size} bytes, not {expected.bytes}")
            with byte_range(path, 0, expected.header_bytes) as file:
                if checksum(file.read(expected.header_bytes)) != expected.header_crc32:
                    raise Damaged(f"{path} is damaged: the checksum of its header does not match")
            self._checked.add(name)
        return byte_range(path, start, stop)
