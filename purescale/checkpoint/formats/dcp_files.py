"""The files of torch.distributed.checkpoint, read as one of our steps. No code that they name is run."""

import io
import math
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purescale.checkpoint.data_files import StepReader, checksums_of
from purescale.checkpoint.manifest import (
    DCP_METADATA,
    DTYPES,
    Manifest,
    ManifestEntry,
    Scalar,
    Slice,
    StoredTensor,
)
from purescale.checkpoint.names import children_of
from purescale.checkpoint.regions import Ranges, Region, shape_of
from purescale.checkpoint.storage import Damaged, Place, for_each, read_range, reading

KeyPath: TypeAlias = tuple[str | int, ...]
"""The keys that lead to a value in torch's nested state dict. Its name joins them with dots."""
_UNREAD = "<not read: "
"""Begins the string that stands for a value which only an unrestricted pickle could load."""
_COMPARED = 1 << 20
_BLOCK_BYTES = 1 << 24
_DCP = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_DCP}.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
    "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo",
    "torch.distributed._shard.sharded_tensor.metadata": "MEM_FORMAT_ENCODING TensorProperties",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "builtins": "getattr",  # Some Pythons pickle a member of an enum with it.
}


class _MetadataRecord:
    """Stands in for each class and function that the metadata may name."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, "").split():
            return _MetadataRecord
        if (module, name) in (("torch", "Size"), ("collections", "OrderedDict")):
            return tuple if name == "Size" else dict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r}, which is no part of the format")


class DcpReader(StepReader):
    """A tensor's chunks are its slices. Each is a file of torch.save within a file, and is read whole."""

    def __init__(self, folder: Place, manifest: Manifest | None = None) -> None:
        super().__init__(folder, manifest or read_metadata(folder)[0])

    def chunks(self, name: str, stored: StoredTensor) -> Iterator[Tensor]:
        return (block for block in self.flat(name, stored).split(_BLOCK_BYTES) if len(block))

    def read_slice(self, out: Tensor, name: str, piece: Slice, start: int) -> None:
        chunk = _loaded(path := self.folder / piece.file, piece.offset, piece.length)
        require_read(name, chunk)
        if not isinstance(chunk, Tensor) or (chunk.dtype, chunk.numel()) != (
            out.dtype,
            piece.stop - piece.start,
        ):
            raise Damaged(f"{path} is damaged: a chunk of {name!r} is not as {DCP_METADATA} describes it")
        out.copy_(chunk.detach().reshape(-1)[start - piece.start :][: len(out)])

    def is_repeated(self, first: ManifestEntry, second: ManifestEntry) -> bool:
        """A state dict has a tied weight under each name. Ranks that know the slices compare the starts."""
        copies = [(entry.names[0], stored) for entry in (first, second) for stored in entry.tensors]
        return len({checksums_of(self.flat(name, x, most=_COMPARED)) for name, x in copies if x.slices}) <= 1


def dotted(keys: KeyPath) -> str:
    return ".".join(map(str, keys))


def flattened(node: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """As torch does, it leaves whole a list or tuple of plain values."""
    if (children := children_of(node)) is None or _is_plain(node):
        yield keys, node
        return
    for key, child in children.items():
        step = key if isinstance(node, list | tuple) else str(key)
        yield from flattened(child, keys if key == "" else (*keys, step))


def _is_plain(node: Any) -> bool:
    return (
        all(map(_is_plain, node)) if isinstance(node, list | tuple) else isinstance(node, Scalar | np.generic)
    )


def require_read(name: str, value: Any) -> None:
    if isinstance(value, str) and value.startswith(_UNREAD):
        raise ValueError(f"{name!r} is {value.strip('<>')}, which could run any code. Leave it out")


def read_metadata(folder: Place) -> tuple[Manifest, dict[KeyPath, Any]]:
    """The folder as a step, and its values by the keys that lead to them."""
    with reading(path := folder / DCP_METADATA):
        data = path.read_bytes()
    try:
        metadata = _MetadataUnpickler(io.BytesIO(data)).load()
        places = {(key.fqn, vars(key).get("offset")): _checked(x) for key, x in metadata.storage_data.items()}
        described = metadata.state_dict_metadata
        tensors = {name: _tensor(name, x, places) for name, x in described.items() if hasattr(x, "chunks")}
        others = {name: places[name, None] for name in described if name not in tensors}
        nested = vars(metadata).get("planner_data") or {}
        key_paths = {name: nested.get(name, (name,)) for name in described}
        parts = tuple(sorted({str(keys[0]) for keys in key_paths.values() if len(keys) > 1}))
    except (pickle.UnpicklingError, ValueError) as error:
        raise ValueError(f"{path} is not read: {error}") from None
    except Exception as error:  # A damaged pickle raises almost anything.
        raise ValueError(f"{path} is not read: it is damaged ({error!r})") from None
    loaded = for_each(
        folder, lambda x: _loaded(folder / x.relative_path, x.offset, x.length), others.values()
    )
    values = tensors | dict(zip(others, loaded, strict=True))
    entries = (ManifestEntry((leaf,), (x,)) for name in described for leaf, x in _leaves(name, values[name]))
    by_keys = {key_paths[name]: values[name] for name in described}
    return Manifest(0, 1, _BLOCK_BYTES, {}, tuple(entries), parts), by_keys


def _checked(place: Any) -> Any:
    if not re.fullmatch(r"[\w-][\w.-]*", place.relative_path):
        raise ValueError(f"{place.relative_path!r} is not the name of a file in its own folder")
    if vars(place).get("transform_descriptors"):
        raise ValueError(
            f"its data is transformed by {place.transform_descriptors}: save it with no extension"
        )
    return place


def _tensor(name: str, described: Any, places: dict[tuple[str, Any], Any]) -> StoredTensor:
    shape, dtype, slices = described.size, described.properties.dtype, []
    if dtype not in DTYPES.values():
        raise ValueError(f"{name!r} has type {dtype}, which is not read")
    for chunk in (chunk for chunk in described.chunks if all(chunk.sizes)):
        share: Ranges = tuple(((at, at + size),) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
        if any(not 0 <= start < stop <= size for ((start, stop),), size in zip(share, shape, strict=True)):
            raise ValueError(f"a chunk of {name!r} reaches beyond its shape {shape}")
        region, place = Region(0, size := math.prod(shape_of(share)), share), places[name, chunk.offsets]
        start, stop = region.extent(shape)
        start, stop, share = Region(start, stop) if stop - start == size else region
        slices.append(Slice(start, stop, place.relative_path, place.offset, "", share, place.length))
    if (size := sum(piece.stop - piece.start for piece in slices)) != math.prod(shape):
        raise ValueError(f"the chunks of {name!r} hold {size} elements, but its shape is {shape}")
    return StoredTensor(dtype, shape, tuple(slices))


def _loaded(path: Place, offset: int, length: int) -> Any:
    """An object that is more than tensors and plain data gives a string that says so."""
    data = io.BytesIO(read_range(path, offset, length))
    try:
        with zipfile.ZipFile(data) as archive:  # torch.load does not look at the checksums.
            if all(member.CRC or not member.file_size for member in archive.infolist()) and archive.testzip():
                raise ValueError("a checksum does not match")
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        return f"{_UNREAD}it is a pickle of {named[1] if named else 'an unknown kind'}>"
    except Exception as error:
        raise Damaged(f"{path} is damaged or cut short, after byte {offset}: {error}") from None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, StoredTensor | Scalar]]:
    """torch pickles a list of numbers or names whole, and we name each item."""
    if isinstance(value, StoredTensor | Scalar):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)
    else:
        yield name, f"{_UNREAD}it is a {type(value).__name__}>"
