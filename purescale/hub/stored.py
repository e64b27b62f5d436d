"""The tensors in safetensors files, listed from their headers and read one at a time."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_COMPARED_AT_ONCE = 2**18


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it, such as BF16 or F8_E4M3."""

    @property
    def is_floating(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    @property
    def is_narrow(self) -> bool:
        """Whether it is of a type that quantised weights have."""
        return self.dtype.startswith(("F8", "F6_", "F4", "I8", "U8"))

    def read(self) -> Tensor:
        with _open(self.file) as tensors:
            tensor: Tensor = tensors.get_tensor(self.key)
        return tensor

    def equals(self, other: "Stored") -> bool:
        """Whether two tensors of one shape hold the same values. Neither is read whole."""
        if len(self.shape) < 2:
            return torch.equal(self.read(), other.read())
        rows = max(1, _COMPARED_AT_ONCE // max(1, torch.Size(self.shape[1:]).numel()))
        parts = (slice(start, min(start + rows, self.shape[0])) for start in range(0, self.shape[0], rows))
        return all(torch.equal(self.read_rows(part), other.read_rows(part)) for part in parts)

    def read_rows(self, rows: slice) -> Tensor:
        with _open(self.file) as tensors:
            tensor: Tensor = tensors.get_slice(self.key)[rows]
        return tensor


def list_tensors(path: Path) -> dict[str, Stored]:
    """The tensors of a file, an index, or a folder that holds either. Only headers are read."""
    if path.is_dir():
        path = _choose_file(path)
    if path.suffix != ".json":
        return _list_file(path)
    weight_map = read_index(path)
    files = {name: _list_file(path.parent / name) for name in sorted(set(weight_map.values()))}
    for key, name in weight_map.items():
        if key not in files[name]:
            raise ValueError(f"{path} puts {key!r} in {name}, which lacks it. Are they from different saves?")
    # What the index leaves out is listed too, so that it is used or reported.
    unindexed = {key: stored for tensors in files.values() for key, stored in tensors.items()}
    return unindexed | {key: files[name][key] for key, name in weight_map.items()}


def _choose_file(folder: Path) -> Path:
    def named(pattern: str) -> list[Path]:
        return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))

    usual = [*named("model.safetensors"), *named("model.safetensors.index.json")]
    candidates = usual or named("*.safetensors.index.json") or named("*.safetensors")
    if not candidates:
        raise ValueError(f"{folder} holds no .safetensors file. Convert other formats with save_pretrained")
    if len(candidates) > 1:
        names = [path.name for path in candidates]
        raise ValueError(f"{folder} holds {names[:4]}; pass the one to load, or the index that joins them")
    return candidates[0]


def read_index(path: Path) -> dict[str, str]:
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the index {path}: {error}") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{path} is not a safetensors index: it has no weight_map")
    for key, name in weight_map.items():
        if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{path} puts {key!r} in {name!r}, which is not a file in its folder")
    return weight_map


def _list_file(path: Path) -> dict[str, Stored]:
    with _open(path) as tensors:
        slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
        return {
            key: Stored(path, key, tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()
        }


def _open(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"there is no file or folder {path}. Download a hub model with snapshot_download")
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). It may be cut short, a Git LFS pointer, "
            "or in another format"
        ) from None
