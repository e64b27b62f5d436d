"""A model's folder as transformers expects it: safetensors files, perhaps an index, and configs."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, TypeAlias

from torch import Tensor

from purescale.checkpoint.data_files import header_of, memory_of
from purescale.checkpoint.storage import Place, make_folder, names_in, written_whole

Files: TypeAlias = dict[str, dict[str, Tensor]]
"""For each file, meta tensors like those that it holds, in their order there."""
_INDEX = "model.safetensors.index.json"
_MARK = ".unfinished-model"
"""While it is there, numbered files that have no index are remains of a killed writer."""
_WEIGHTS = re.compile(r"model.*\.safetensors.*")
_REMAINS = re.compile(r"model-\d{5}-of-\d{5}\.safetensors|\.unfinished-[0-9a-f]{8}-[0-9a-f]{8}")


def into_files(tensors: Mapping[str, Tensor], max_file_bytes: int) -> Files:
    if max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be positive, not {max_file_bytes}")
    groups: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # For alignment.
        if tensor.nbytes > room:
            groups.append({})
            room = max_file_bytes
        groups[-1][name] = tensor
        room -= tensor.nbytes
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def file_names(files: Files, configs: Iterable[str]) -> list[str]:
    return [*files, *configs, *[_INDEX] * (len(files) > 1)]


@contextmanager
def model_writer(
    out: Place, files: Files, configs: Mapping[str, bytes]
) -> Iterator[Callable[[str, Iterable[Tensor]], None]]:
    """Gives `write(name, blocks)`, for each tensor in order. The file that a loader looks for comes last."""
    found, places = set(names_in(out)), {key: name for name, tensors in files.items() for key in tensors}
    remains = set(filter(_REMAINS.fullmatch, found)) if _MARK in found and _INDEX not in found else set()
    if others := sorted(filter(_WEIGHTS.fullmatch, found - remains)):  # A loader might read the old model.
        raise ValueError(f"{out / others[0]} is in the way: delete it, or write to another folder")
    opened: dict[str, BinaryIO] = {}

    def begin(name: str, data: bytes) -> None:
        current.close()
        opened[name] = current.enter_context(written_whole(out / name))
        opened[name].write(data)

    def write(key: str, blocks: Iterable[Tensor]) -> None:
        if (name := places[key]) not in opened:
            begin(name, header_of((each, x.dtype, tuple(x.shape)) for each, x in files[name].items()))
        for block in blocks:
            opened[name].write(memory_of(block))

    make_folder(out)
    for name in remains:
        (out / name).unlink(missing_ok=True)
    (out / _MARK).touch()
    try:
        with ExitStack() as current:
            for name, text in configs.items():
                begin(name, text)
            yield write
            if len(files) > 1:
                size = sum(files[name][key].nbytes for key, name in places.items())
                begin(
                    _INDEX,
                    json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2).encode(),
                )
    except BaseException:
        with suppress(OSError):
            for name in (*reversed(file_names(files, configs.keys() - found)), _MARK):
                (out / name).unlink(missing_ok=True)
        raise
    (out / _MARK).unlink(missing_ok=True)
