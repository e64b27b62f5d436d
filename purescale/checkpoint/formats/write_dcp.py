"""Writing any layout as torch.distributed.checkpoint would, with no process group and no DTensor."""

import io
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from purescale.checkpoint.formats.dcp_files import UPDATES, Way, swapped
from purescale.checkpoint.lookup import routed
from purescale.checkpoint.manifest import DCP_METADATA, MANIFEST, ManifestEntry, StoredTensor
from purescale.checkpoint.names import Claim, NamedTree, unpacked
from purescale.checkpoint.save import host_copy, with_lags_as_numbers
from purescale.checkpoint.save_plan import agree_on_entries, claims_to_save, held_slices
from purescale.checkpoint.steps import agreed, checked_backend
from purescale.checkpoint.storage import Location, Place, for_each, make_folder, names_in, written_whole
from purescale.comm import Backend
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.layout.sharded import Sharded
from purescale.optim import Optimizer, flatten_state
from purescale.optim.built_in import BuiltIn
from purescale.optim.combinators import with_states
from purescale.optim.from_torch import FromTorch
from purescale.optim.optimizer import bind
from purescale.optim.param_groups import param_groups
from purescale.optim.rates import rate_at
from purescale.optim.schedulers import ScheduledRate
from purescale.optim.state import COUNT
from purescale.sharding.unshard import whole_lags
from purescale.trees.dry import refuse_in_dry_run
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, walk
from purescale.trees.params import Params


def write_dcp(
    directory: Location,
    tree: PyTree,
    backend: Backend | None,
    *,
    optimizers: Mapping[str, tuple[Optimizer, PyTree]] | None = None,
) -> None:
    """Write a tree so that `torch.distributed.checkpoint.load` reads it, on any number of ranks.

    Every rank calls this, and writes only its own slices. `.metadata` appears last.

    Args:
        directory: A folder or URL that all ranks share, and that holds no checkpoint yet.
        tree: As for `save`. Parameters stand for a module's state dict.
        backend: The ranks that hold the tree; None for one process.
        optimizers: For each dotted key that holds an optimizer's state, the optimizer and its parameters.
            The state is then written as `get_optimizer_state_dict` gives it, with `param_groups`.

    Raises:
        ValueError, TypeError: On every rank, for a leaf that cannot be stored or that differs by rank, or if
            there is a checkpoint already.

    Example:
        >>> opt, params = ps.optim.adamw(), ps.functional(nn.Linear(2, 2))[1]
        >>> tree = {"model": params, "optim": opt.init(params)}
        >>> ps.checkpoint.write_dcp("to-fsdp", tree, None, optimizers={"optim": (opt, params)})
    """
    refuse_in_dry_run("write_dcp")
    (folder,) = agreed(backend := checked_backend(backend), directory)
    tree = unpacked(tree)
    keys: dict[str, Way] = {}
    for key, (opt, params) in (optimizers or {}).items():
        flat, renamed = _as_torch_state(key, opt, params, swapped(tree, key, None)[1], backend)
        tree, keys = swapped(tree, key, flat)[0], keys | renamed
    tree = with_lags_as_numbers(tree, backend)
    values: dict[str, Any] = {}

    def check() -> tuple[NamedTree, dict[str, Claim]]:
        backend.checks.require()
        nodes = {}
        for way, node in _flattened(tree, ()):
            if (path := ".".join(map(str, way))) in nodes:
                raise ValueError(f"two leaves of the tree have the name {path!r}; rename one of them")
            nodes[path], own, way = node, NamedTree({path: node}), keys.get(path, way)
            if not isinstance(node, Tensor | np.ndarray | Params | Sharded):
                values[path] = own.map(lambda _, leaf: leaf)[path]
                nodes[path], keys[path] = repr(values[path]), way
            for name in own.names:
                keys.setdefault(name, way if name == path else (*way, name.removeprefix(f"{path}.")))
        return (named := NamedTree(nodes)), claims_to_save(named, backend)

    def write() -> list[Any]:
        chunks: list[tuple[str, Any, Any, int, int]] = []
        make_folder(folder)
        with written_whole(folder / _file_of(backend.rank)) as file:

            def add(name: str, value: Any, offsets: Any = None, sizes: Any = None) -> None:
                torch.save(value, data := io.BytesIO())
                chunks.append((name, offsets, sizes, file.tell(), file.write(data.getbuffer())))

            for name, _, region, own, written in held_slices(named, entries, backend):
                flat = own.detach().reshape(-1).contiguous()
                for box in region.boxes(shapes[name]) if written and keys[name] else ():
                    chunk = host_copy(box.view(flat, region.start))
                    add(name, chunk, [indices.start for indices in box.ranges], box.shape)
            for name, value in values.items() if backend.rank == 0 else ():
                add(name, value)
        return chunks

    named, claims = raising_together(backend, check)
    entries = agree_on_entries(claims, backend)
    if strays := [entry.names[0] for entry in entries if len(entry.copies) > 1]:
        raise ValueError(f"{strays[0]!r} differs by rank, and this format has room for one: leave it out")
    shapes = {entry.names[0]: stored.shape for entry in entries for stored in entry.tensors}
    on_first_rank(backend, lambda: _require_free(folder))
    written = list(routed({0: raising_together(backend, write)}, backend).values())
    on_first_rank(backend, lambda: _write_metadata(folder, entries, keys, written))


def _as_torch_state(
    key: str, opt: Optimizer, params: PyTree, state: PyTree, backend: Backend
) -> tuple[PyTree, dict[str, Way]]:
    """The state as torch's dict, but for its sharded slots; and the keys that torch has for those, if any."""

    def outlined(node: Any) -> Any:
        if isinstance(node, Sharded):
            outline = node.layout.outline
            return outline.build({path: outline.meta(path) for path in outline.paths})
        return whole_lags(node, backend) if isinstance(node, Lags) else node

    # A state of meta tensors gives the dict's form with no gather.
    both: PyTree = params, state
    form = optree.tree_map(outlined, both, is_leaf=lambda node: isinstance(node, Sharded | Lags))
    flat: Any = flatten_state(opt, *form, by_name=True)
    slots = {slot: node for slot, node in walk(state, stop_at=Sharded) if isinstance(node, Sharded)}
    keys: dict[str, Way] = dict.fromkeys(NamedTree({key: {"slots": slots}}).names, ())
    places: dict[Way, str] = {
        (re.sub("(_whole)?(@.*)?$", "", slot), path): f"{key}.slots.{slot}.{path}"
        for slot, node in slots.items()
        for path in node.layout.outline.paths
    }
    others = {}
    for (path, *way), value in _flattened(flat.pop("state"), ()):
        slot, full = ".".join(map(str, way)), (*key.split("."), "state", path, *way)
        if not (isinstance(value, Tensor) and value.is_meta):
            others[f"state.{path}.{slot}"], keys[f"{key}.state.{path}.{slot}"] = value, full
        elif (slot, path) in places:
            keys[places[slot, path]] = full
        else:
            raise ValueError(f"{slot!r} of {path!r} is no slot: write flatten_state(..., by_name=True)")
    bound = bind(opt, params)
    states = with_states(bound.transform, form[1], bound.trainable(params))
    count = max((int(own[COUNT]) for x, own, _ in states if isinstance(x, BuiltIn | FromTorch)), default=0)
    for own, group in zip(param_groups(bound.transform, bound.outline), flat["param_groups"], strict=True):
        group |= _scheduler_options(own.lr, group, count) | {"param_names": group["params"]}
    return {**flat, **others, UPDATES: count, "slots": slots}, keys


def _scheduler_options(lr: Any, group: Mapping[str, Any], count: int) -> dict[str, Any]:
    """torch's load fails if an optimizer's group has a key that the checkpoint lacks, and ignores others."""
    if isinstance(lr, ScheduledRate):
        return lr.added
    counts = range(0, count + 1, count // 1000 + 1)
    return {"initial_lr": max(float(rate_at(lr, n)) for n in counts) if callable(lr) else group.get("lr")}


def _flattened(node: Any, way: Way) -> Iterator[tuple[Way, Any]]:
    """As torch does, it leaves whole a list or tuple of plain values."""
    leaves: list[Any] = optree.tree_leaves(node, is_leaf=lambda x: isinstance(x, Mapping | Sharded))
    is_plain = not any(isinstance(x, Tensor | np.ndarray | Mapping | Sharded) for x in leaves)
    if is_plain or isinstance(node, Params | Sharded) or optree.tree_is_leaf(node):
        yield way, node
    elif isinstance(node, list | tuple):
        for index, child in enumerate(node):
            yield from _flattened(child, (*way, getattr(node, "_fields", range(len(node)))[index]))
    else:
        children, _, names, _ = optree.tree_flatten_one_level(node)
        for name, child in zip(names, children, strict=True):
            yield from _flattened(child, way if name == "" else (*way, str(name)))


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _require_free(folder: Place) -> None:
    if {DCP_METADATA, MANIFEST}.intersection(names_in(folder)):
        raise ValueError(f"{folder} holds a checkpoint already: delete it, or write to another folder")


def _write_metadata(
    folder: Place, entries: Sequence[ManifestEntry], keys: Mapping[str, Way], written: Sequence[Any]
) -> None:
    # It takes a second to import. The private name is part of the format: the pickle must spell it.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    if not all(for_each(folder, lambda rank: (folder / _file_of(rank)).exists(), range(len(written)))):
        raise ValueError(f"{folder} is not the same folder on every rank: give one on a shared file system")
    chunks: dict[str, list[Any]] = {entry.names[0]: [] for entry in entries}
    for rank, own in enumerate(written):
        for name, offsets, sizes, offset, length in own:
            chunks[name].append((offsets, sizes, _StorageInfo(_file_of(rank), offset, length)))
    metadata = dcp.Metadata({}, {}, {}, dcp.StorageMeta())
    for names, (stored,) in entries:
        own = chunks[names[0]]
        for way in filter(None, map(keys.__getitem__, names)):  # Tied names point at the same bytes.
            metadata.planner_data[name := ".".join(map(str, way))] = way
            metadata.storage_data |= {dcp.MetadataIndex(name, offsets): place for offsets, _, place in own}
            metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            if isinstance(stored, StoredTensor):
                boxes = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, sizes, _ in own]
                properties, shape = dcp.TensorProperties(stored.dtype), torch.Size(stored.shape)
                metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, shape, boxes)
    with written_whole(folder / DCP_METADATA) as file:
        file.write(pickle.dumps(metadata))
