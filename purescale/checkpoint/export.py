"""A checkpoint's weights as whole tensors in safetensors files, named and indexed as transformers expects."""

import json
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from purescale.checkpoint.data_files import StepReader
from purescale.checkpoint.formats.dcp_files import DcpReader
from purescale.checkpoint.manifest import DTYPES, SAFETENSORS_TYPES, Manifest, StoredTensor
from purescale.checkpoint.model_files import file_names, into_files, model_writer
from purescale.checkpoint.names import is_within, top_of
from purescale.checkpoint.steps import read_step
from purescale.checkpoint.storage import Location, locate
from purescale.files import local_path
from purescale.trees.dtypes import cast_in_range, name_of
from purescale.trees.outline import without_wrappers

CONFIG = "config.json"


class _ExportedWeight(NamedTuple):
    name: str
    source: str
    stored: StoredTensor
    dtype: torch.dtype


def export(
    directory: Location,
    out: Location,
    *,
    step: int | None = None,
    parts: Sequence[str] | None = None,
    exclude: str | None = None,
    module: torch.nn.Module | None = None,
    dtype: torch.dtype | None = None,
    config: Location | None = None,
    max_file_bytes: int = 50 * 10**9,
) -> list[Path | str]:
    """Write a checkpoint's model for `load_state_dict` and `from_pretrained`, and return the files.

    It runs in one process, and holds a few megabytes at a time. A tied weight is written under each name.

    Args:
        directory: The folder or URL that `save` was given, one step's, or torch.distributed.checkpoint's.
        out: A folder or URL that holds no model yet.
        step: By default the newest.
        parts: The entries of the saved tree to write, without their own names. By default "params", or
            else "model", and "buffers" if it was saved. "" is the whole tree.
        exclude: A regex. Tensors whose exported names it matches in full are left out.
        module: Write exactly the names of this module's state dict, which leaves out buffers that are not
            persistent. Its values are not read, so it may be on the meta device.
        dtype: A floating type to round the floating tensors to, except for those in "buffers".
        config: A JSON file to write as config.json. By default the string saved as "config", if any. With
            `dtype`, the types that it names become that one.
        max_file_bytes: A larger model is cut into several files, with an index.

    Raises:
        ValueError: For a damaged checkpoint, a part that is absent or differs by rank, or a file in the way.

    Example:
        >>> ps.save("trained", {"params": {"w": torch.ones(2)}}, None, step=0)
        >>> [path.name for path in ps.checkpoint.export("trained", "model", dtype=torch.bfloat16)]
        ['model.safetensors']
    """
    if dtype is not None and not (dtype in SAFETENSORS_TYPES and dtype.is_floating_point and dtype.is_signed):
        raise ValueError(f"dtype must be a floating type such as torch.bfloat16, not {dtype!r}")
    folder = locate(out)

    def write(reader: StepReader) -> list[Path | str]:
        chosen = _without(exclude, _weights(reader.manifest, parts, dtype))
        weights = {x.name: x for x in (chosen if module is None else _fitted(chosen, module))}
        _require_storable(reader.manifest, list(weights.values()))
        metas = {k: torch.empty(x.stored.shape, dtype=x.dtype, device="meta") for k, x in weights.items()}
        files, configs = into_files(metas, max_file_bytes), _config(reader.manifest, config, dtype)
        if configs and (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != configs[CONFIG]:
            raise ValueError(f"{folder / CONFIG} is in the way: delete it, or write to another folder")
        with model_writer(folder, files, configs) as append:
            for name, source, stored, target in map(weights.__getitem__, chain(*files.values())):
                append(name, (cast_in_range(x, target, repr(source)) for x in reader.chunks(source, stored)))
        names = file_names(files, configs)
        return [folder / name if isinstance(folder, Path) else str(folder / name) for name in names]

    return read_step(directory, None, step, write, DcpReader)[0]


def _weights(
    manifest: Manifest, parts: Sequence[str] | None, dtype: torch.dtype | None
) -> list[_ExportedWeight]:
    if parts is None:
        saved = set(map(top_of, manifest.by_name))
        parts = ["model" if "model" in saved and "params" not in saved else "params", *saved & {"buffers"}]
    weights: dict[str, _ExportedWeight] = {}
    for part in [parts] if isinstance(parts, str) else parts:
        sources = [name for name in manifest.by_name if is_within(name, part) and name != part]
        if not sources and part != "buffers":
            tops = list(dict.fromkeys(map(top_of, manifest.by_name)))
            raise ValueError(f"the checkpoint has no part {part!r}: choose from {tops[:10]}, or '' for all")
        for source in sources:
            name = without_wrappers(source.removeprefix(f"{part}.") if part else source)
            stored = manifest.by_name[source].copies[0]
            if name in weights:
                raise ValueError(f"{weights[name].source!r} and {source!r} would both be named {name!r}")
            if isinstance(stored, StoredTensor):
                rounded = stored.dtype.is_floating_point and not is_within(source, "buffers")
                weights[name] = _ExportedWeight(name, source, stored, (rounded and dtype) or stored.dtype)
    return list(weights.values())


def _without(exclude: str | None, weights: list[_ExportedWeight]) -> list[_ExportedWeight]:
    if exclude is None:
        return weights
    try:
        kept = [weight for weight in weights if not re.fullmatch(exclude, weight.name)]
    except re.error as error:
        raise ValueError(f"exclude={exclude!r} is not a regex: {error}") from None
    if len(kept) == len(weights):
        raise ValueError(f"exclude={exclude!r} matches no tensor's whole name")
    return kept


def _fitted(weights: list[_ExportedWeight], module: torch.nn.Module) -> list[_ExportedWeight]:
    state = module.state_dict(keep_vars=True)
    known = set(map(without_wrappers, (*state, *dict(module.named_buffers(remove_duplicate=False)))))
    if strays := [weight.source for weight in weights if weight.name not in known]:
        raise ValueError(f"the module has no place for {strays[0]!r}: pass the module that was trained")
    by_name = {weight.name: weight for weight in weights}
    by_name |= {name: by_name[without_wrappers(name)] for name in state if without_wrappers(name) in by_name}
    by_tensor = {id(tensor): by_name[name] for name, tensor in state.items() if name in by_name}
    fitted = []
    for name, tensor in state.items():
        weight = by_name.get(name) or by_tensor.get(id(tensor))
        if weight is None or weight.stored.shape != tensor.shape:
            raise ValueError(
                f"the checkpoint lacks the module's {name!r}, or has it in another shape. "
                'Save buffers beside the parameters, as "buffers"'
            )
        fitted.append(weight._replace(name=name))
    return fitted


def _require_storable(manifest: Manifest, weights: list[_ExportedWeight]) -> None:
    if not weights:
        raise ValueError("there is no tensor to export")
    for weight in weights:
        if len(manifest.by_name[weight.source].copies) > 1:
            raise ValueError(f"{weight.source!r} differs by rank, so no one value is the model's: exclude it")
        if weight.dtype not in SAFETENSORS_TYPES:
            raise ValueError(f"{weight.source!r} is {weight.dtype}, which safetensors lacks: exclude it")
        if weight.name == "__metadata__":
            raise ValueError(f"safetensors reserves the name of {weight.source!r}: exclude it")


def _config(manifest: Manifest, path: Location | None, dtype: torch.dtype | None) -> dict[str, bytes]:
    if path is not None:
        text = local_path(path).read_bytes()
    else:
        saved = manifest.by_name["config"].copies[0] if "config" in manifest.by_name else None
        if not isinstance(saved, str):
            return {}
        text = saved.encode()
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path is None:
            return {CONFIG: text}
        raise ValueError(f"{path} is not JSON: {error}") from None
    if path is not None and not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, as a model's {CONFIG} does")
    retyped = _retyped(config, dtype) if dtype else config
    return {CONFIG: text if path is None and retyped == config else json.dumps(retyped, indent=2).encode()}


def _retyped(config: Any, dtype: torch.dtype) -> Any:
    """from_pretrained casts the weights to the type that a model's, or a part's, configuration names."""
    if not isinstance(config, dict):
        return config
    retyped = {key: v if key == "quantization_config" else _retyped(v, dtype) for key, v in config.items()}
    for key in config.keys() & {"dtype", "torch_dtype"}:
        if DTYPES.get(str(config[key]), torch.bool).is_floating_point:
            retyped[key] = name_of(dtype)
    return retyped
