"""The files of torch.distributed.checkpoint, read as one of our steps. No code that they name is run."""

import io
import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.manifest import (
    DCP_METADATA,
    DTYPES,
    Damaged,
    Manifest,
    ManifestEntry,
    Scalar,
    Slice,
    StoredTensor,
    unreadable,
)
from purescale.checkpoint.names import is_within
from purescale.checkpoint.regions import Ranges, Region, shape_of
from purescale.checkpoint.storage import Place, byte_range, for_each
from purescale.optim.state import LOADER

Way: TypeAlias = tuple[str | int, ...]
"""The keys that lead to a value in torch's nested state dict. Its name joins them with dots."""
_UNREAD = "<not read: "
"""Begins the string that stands for a value which only an unrestricted pickle could load."""
UPDATES = "updates"
"""Beside `param_groups`, where we keep the count of an optimizer for which torch keeps none."""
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
        super().__init__(folder, manifest or _described(folder)[0])

    def blocks(self, name: str, stored: StoredTensor, *, in_order: bool = True) -> Iterator[Tensor]:
        return (block for block in self.flat(name, stored).split(_BLOCK_BYTES) if len(block))

    def read_slice(self, out: Tensor, name: str, piece: Slice, start: int) -> None:
        path = self.folder / piece.file
        try:
            chunk = _loaded(path, piece.offset, piece.length)
        except pickle.UnpicklingError as error:
            raise Damaged(f"{path} is damaged: {name!r} {error}") from None
        if (
            not isinstance(chunk, Tensor)
            or chunk.dtype != out.dtype
            or chunk.numel() != piece.stop - piece.start
        ):
            raise Damaged(f"{path} is damaged: a chunk of {name!r} is not as {DCP_METADATA} describes it")
        out.copy_(chunk.detach().reshape(-1)[start - piece.start :][: len(out)])


def swapped(tree: Any, key: str, new: Any) -> tuple[Any, Any]:
    """Nested dicts with a new value at a dotted key, and the old one."""
    first, _, rest = key.partition(".")
    if not isinstance(tree, Mapping) or first not in tree:
        raise ValueError(f"optimizers= names {key!r}, which is no key of the tree")
    new, old = swapped(tree[first], rest, new) if rest else (new, tree[first])
    return {**tree, first: new}, old


def state_dict_in(folder: Place, key: str) -> Any:
    """The optimizer's dict that was saved under `key`. Its tensors are read when they are needed."""
    manifest, values = _described(folder)
    reader, root = DcpReader(folder, manifest), dict[Any, Any]()

    def whole(name: str, stored: StoredTensor) -> Tensor:
        return reader.flat(name, stored).view(stored.shape)

    for way, value in values.items():
        if not is_within(name := ".".join(map(str, way)), key):
            continue
        if isinstance(value, StoredTensor):
            read, value = (
                partial(whole, name, value),
                torch.empty(value.shape, dtype=value.dtype, device="meta"),
            )
            setattr(value, LOADER, read)
            value = read() if value.numel() == 1 else value
        require_read(name, value)
        reduce(lambda node, step: node.setdefault(step, {}), way[:-1], root)[way[-1]] = value
    if "param_groups" not in (found := reduce(lambda node, step: node.get(step, {}), key.split("."), root)):
        raise ValueError(f"{folder} has no {key}.param_groups, or has them flattened")
    return {"state": {}} | _with_lists(found)


def _with_lists(node: Any) -> Any:
    """In a way, the keys of a dict are strings, and the positions in a list are numbers."""
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child) for key, child in node.items()}
    return [children[n] for n in range(len(node))] if node and {*node} == {*range(len(node))} else children


def require_read(name: str, value: Any) -> None:
    if isinstance(value, str) and value.startswith(_UNREAD):
        raise ValueError(f"{name!r} is {value.strip('<>')}, which could run any code. Leave it out")


def _described(folder: Place) -> tuple[Manifest, dict[Way, Any]]:
    path = folder / DCP_METADATA
    try:
        metadata = _MetadataUnpickler(io.BytesIO(path.read_bytes())).load()
        places = {(key.fqn, vars(key).get("offset")): _checked(x) for key, x in metadata.storage_data.items()}
        described = metadata.state_dict_metadata
        tensors = {name: _tensor(name, x, places) for name, x in described.items() if hasattr(x, "chunks")}
        others = {name: places[name, None] for name in described if name not in tensors}
        ways = {name: (vars(metadata).get("planner_data") or {}).get(name, (name,)) for name in described}
        parts = tuple(sorted({str(way[0]) for way in ways.values() if len(way) > 1}))
    except OSError as error:
        raise unreadable(path, error) from None
    except Exception as error:  # A damaged pickle raises almost anything.
        reason = (
            error if isinstance(error, pickle.UnpicklingError | ValueError) else f"it is damaged ({error!r})"
        )
        raise ValueError(f"{path} is not read: {reason}") from None
    loaded = for_each(folder, lambda x: _value(folder / x.relative_path, x.offset, x.length), others.values())
    values = tensors | dict(zip(others, loaded, strict=True))
    entries = (ManifestEntry((leaf,), (x,)) for name in described for leaf, x in _leaves(name, values[name]))
    return Manifest(0, 1, _BLOCK_BYTES, {}, tuple(entries), parts), {ways[x]: values[x] for x in described}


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
    """Raises UnpicklingError, with words for the object, if it is more than tensors and plain data."""
    try:
        with byte_range(path, offset, offset + length) as file:
            data = io.BytesIO(file.read(length))
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        with zipfile.ZipFile(data) as archive:  # torch.load does not look at the checksums.
            if all(member.CRC or not member.file_size for member in archive.infolist()) and archive.testzip():
                raise ValueError("a checksum does not match")
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise pickle.UnpicklingError(f"is a pickle of {named[1] if named else 'an unknown kind'}") from None
    except Exception as error:
        raise Damaged(f"{path} is damaged or cut short, after byte {offset}: {error}") from None


def _value(path: Place, offset: int, length: int) -> Any:
    try:
        return _loaded(path, offset, length)
    except pickle.UnpicklingError as error:
        return f"{_UNREAD}it {error}>"


def _leaves(name: str, value: Any) -> Iterator[tuple[str, StoredTensor | Scalar]]:
    """torch pickles a list of numbers or names whole, and we name each item."""
    if isinstance(value, StoredTensor | Scalar):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)
    else:
        yield name, f"{_UNREAD}it is a {type(value).__name__}>"
