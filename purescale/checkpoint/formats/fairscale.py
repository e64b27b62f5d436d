"""Reading the files that FairScale wrote, directly or through AllenNLP. FairScale need not be installed."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purescale.files import local_path
from purescale.layout.sharded import describe
from purescale.trees.outline import Outline, PyTree, ancestors, join, natural_order, without_wrappers
from purescale.trees.selectors import Selector, select_parts


def read_fairscale_shards(
    files: Iterable[str | os.PathLike[str]], *, rank: int | None = None
) -> dict[str, Any]:
    """The whole state dict from FSDP's shard files, on the CPU, with tied weights as one tensor.

    Args:
        files: One for each rank, in any order, each with its rank in its path, as AllenNLP's `..._w3.th` has.
            Each holds `{"weights": local_state_dict(), "metadata": local_metadata_dict()}`.
        rank: Whose buffers, extra state and unsharded experts to take. By default rank 0's, and experts that
            differ by rank are refused.

    Raises:
        ValueError: For a missing shard, or a file that is damaged, is no shard or needs more than
            `weights_only=True`.

    Example:
        >>> torch.save({"weights": {"w": torch.ones(2)}, "metadata": {"param_metadata": []}}, "model_w0.th")
        >>> ps.checkpoint.read_fairscale_shards(["model_w0.th"])
        {'w': tensor([1., 1.])}
    """
    if isinstance(files, str | os.PathLike):
        raise TypeError("give a list with each rank's file, such as Path(folder).glob('model_state_*_w*.th')")
    paths = _in_rank_order([local_path(file) for file in files])
    if rank is not None and rank not in range(len(paths)):
        raise ValueError(f"there is no rank {rank!r} among {len(paths)} shards")
    shards = [_load(path) for path in paths]
    for path, shard in zip(paths, shards, strict=True):
        if not {"weights", "metadata"} <= shard.keys():
            raise ValueError(
                f"{path} is no FSDP shard: it holds {list(shard)[:5]}, and not 'weights' and 'metadata'"
            )
        if list(shard["weights"]) != list(shards[0]["weights"]):
            raise ValueError(f"{path} and {paths[0]} are shards of different models")
    try:
        return {without_wrappers(name): value for name, value in _join_shards(shards, rank).items()}
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"the metadata of {paths[0]} does not describe the shards: {error!r}") from error


def read_fairscale_optimizer(
    source: str | os.PathLike[str] | Mapping[str, Any], params: PyTree, *, units: "Selector | None" = None
) -> dict[str, Any]:
    """OSS's or FSDP's whole optimizer state as the dict of torch.optim, ready for `unflatten_state`.

    Args:
        source: A file, or the dict itself: OSS's `state_dict()` after `consolidate_state_dict()`, or FSDP's
            `gather_full_optim_state_dict()`. It may lie under the key "optimizer".
        params: The model's parameters, plain or sharded. Only their names and shapes are read.
        units: For FSDP, a selector of the modules that had a wrapper of their own. FSDP numbers parameters
            wrapper by wrapper, and stores no names.

    Raises:
        ValueError: If the dict is not a whole optimizer state, as that in AllenNLP's
            `training_state_*_w<rank>.th` is not, or if `units` does not match its wrappers.

    Example:
        >>> saved = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
        >>> ps.checkpoint.read_fairscale_optimizer(saved, {"w": torch.zeros(2)})["state"]
        {0: {'exp_avg': tensor([1., 1.])}}
    """
    saved = source if isinstance(source, Mapping) else _load(local_path(source))
    where = "the dict" if saved is source else source
    saved = saved["optimizer"] if isinstance(saved.get("optimizer"), Mapping) else saved
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise ValueError(
            f"{where} is no optimizer's state dict: it holds {list(saved)[:5]}. If one of those is, pass it"
        )
    outline = describe(params)
    if "param_id_map" not in saved:
        _refuse_flat_slices(saved["state"], outline, where)
        return {"state": dict(saved["state"]), "param_groups": list(saved["param_groups"])}
    if saved.get("uncollected_local_ids"):
        raise ValueError(
            f"{where} has only rank 0's state for wrappers {saved['uncollected_local_ids']}, "
            "which were made with no_broadcast_optim_state: the other ranks' is not in it"
        )
    order = _fsdp_order(outline, units, saved["param_id_map"])
    state = {}
    for number, slots in saved["state"].items():
        path = order[number]
        state[outline.structure.positions[path]] = {
            slot: _slot_value(slot, value, path, outline) for slot, value in slots.items()
        }
    # FSDP has one group, whose list leaves out the parameters of wrappers that do not flatten them.
    first, *others = saved["param_groups"]
    groups = [{**first, "params": list(range(len(order)))}, *others]
    return {"state": dict(sorted(state.items())), "param_groups": groups}


def _load(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle raises almost anything.
            raise ValueError(
                f"{path} is damaged, is not from torch.save, or holds objects that weights_only=True refuses "
                f"({type(error).__name__})"
            ) from error
    if not isinstance(loaded, Mapping):
        raise ValueError(f"{path} holds a {type(loaded).__name__}, not a dict")
    return loaded


def _in_rank_order(paths: list[Path]) -> list[Path]:
    """A shard does not say whose it is, so the one number in which the paths differ must."""
    if not paths:
        raise ValueError("no shard files were given")
    paths = sorted((path.absolute() for path in paths), key=lambda path: natural_order(str(path)))
    numbers = [[int(number) for number in re.findall(r"[0-9]+", str(path))] for path in paths]
    varying = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    alike = len({re.sub(r"[0-9]+", "0", str(path)) for path in paths}) == 1
    if len(paths) > 1 and not (alike and varying == [tuple(range(len(paths)))]):
        raise ValueError(
            f"the paths of {len(paths)} shards must differ only in their rank, from 0 to {len(paths) - 1}, "
            f"but they end in {[path.name for path in paths][:8]}"
        )
    return paths


def _join_shards(shards: Sequence[Mapping[str, Any]], rank: int | None) -> dict[str, Any]:
    own = shards[rank or 0]
    state: dict[str, Any] = {}
    backing = set()
    for index, unit in enumerate(own["metadata"]["param_metadata"]):
        path = unit["fsdp_path"]
        for name, about in unit["params"].items():
            key = join(path, name)
            backing.add(key)
            pieces = []
            for shard in shards:
                padding = shard["metadata"]["param_metadata"][index]["params"][name]["padding"]
                pieces.append(shard["weights"][key].flatten()[: shard["weights"][key].numel() - padding])
            size = sum(about["numels"])
            flat = _whole(key, pieces, size, unit["no_broadcast_optim_state"], rank)
            values = zip(about["names"], flat.split(about["numels"]), about["shapes"], strict=True)
            state |= {join(path, inner): value.reshape(shape).clone() for inner, value, shape in values}
        state |= {join(path, alias): state[join(path, first)] for first, alias in unit["shared_param_info"]}
    # Without flatten_parameters, a tie shows only as two names for one piece of memory.
    by_memory = {own["weights"][key].data_ptr(): key for key in backing if key in state}
    by_memory.pop(0, None)  # An empty tensor has none.
    for key, value in own["weights"].items():
        if key not in backing:
            # What a module's get_extra_state gives may be anything.
            tied = (
                by_memory.get(value.data_ptr()) if isinstance(value, Tensor) and not value.is_sparse else None
            )
            state[key] = value if tied is None else state[tied]
    return state


def _whole(key: str, pieces: list[Tensor], size: int, is_expert: bool, rank: int | None) -> Tensor:
    if is_expert and all(len(piece) == size for piece in pieces):
        if rank is None and not all(torch.equal(piece, pieces[0]) for piece in pieces):
            raise ValueError(f"each rank has its own expert in {key!r}: read them one by one, with rank=")
        return pieces[rank or 0]
    if (held := sum(map(len, pieces))) != size:
        raise ValueError(
            f"the {len(pieces)} shards hold {held} of the {size} elements of {key!r}: "
            "give the file of every rank, from one save"
        )
    return torch.cat(pieces)


def _refuse_flat_slices(state: Mapping[int, Mapping[str, Any]], outline: Outline, where: object) -> None:
    """Under FSDP, an optimizer's own state dict has one rank's slice of each wrapper's flat buffer."""
    shapes = {
        value.shape for slots in state.values() for value in slots.values() if isinstance(value, Tensor)
    }
    if all(len(shape) <= 1 for shape in shapes) and not shapes <= {(), *outline.shapes}:
        raise ValueError(
            f"{where} holds one rank's flat slices of FSDP's optimizer state, as AllenNLP's "
            "training_state_*_w<rank>.th do, and those are not read. Save gather_full_optim_state_dict() "
            "with FairScale, or take just the weights and start the optimizer afresh"
        )


def _fsdp_order(outline: Outline, units: "Selector | None", unit_of: Mapping[int, int | None]) -> list[str]:
    """The parameters as FSDP numbers them: each wrapper's own, and then those of the wrappers inside it."""
    if len(unit_of) != len(outline.paths):
        raise ValueError(f"the state is of {len(unit_of)} parameters, but the model has {len(outline.paths)}")
    wrapped = {"", *(() if units is None else select_parts(units, outline, role="units"))}
    members: dict[str, list[str]] = {}
    for path in outline.paths:
        around = [module for module in ancestors(path) if module in wrapped]
        for module in around:
            members.setdefault(module, [])
        members[around[-1]].append(path)
    groups = [group for group in members.values() if group]
    ours = [number for number, group in enumerate(groups) for _ in group]
    # None stands for a wrapper that has no state.
    if any(unit_of[index] not in (None, number) for index, number in enumerate(ours)):
        sizes = [len(list(run)) for _, run in groupby(unit_of.values())]
        raise ValueError(
            f"FSDP's wrappers held {sizes} parameters, but units={units!r} gives "
            f"{[len(group) for group in groups]}: select the modules that had a wrapper of their own"
        )
    return [path for group in groups for path in group]


def _slot_value(slot: str, value: Any, path: str, outline: Outline) -> Any:
    if slot == "step":
        return torch.tensor(float(value))
    if isinstance(value, list):  # A scalar slot, gathered from every rank.
        if any(copy != value[0] for copy in value):
            raise ValueError(f"{slot} of {path!r} differs by rank, and torch.optim's state has room for one")
        return value[0]
    if isinstance(value, Tensor) and value.shape == (math.prod(outline.shape(path)),):
        return value.reshape(outline.shape(path))  # As a wrapper with flatten_parameters=False leaves it.
    if isinstance(value, Tensor) and value.shape != outline.shape(path):
        raise ValueError(
            f"{slot} of {path!r} has shape {tuple(value.shape)}, not {outline.shape(path)}: "
            "units must select the modules that had a wrapper of their own"
        )
    return value
