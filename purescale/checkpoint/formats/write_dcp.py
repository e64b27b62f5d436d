"""Writing any layout as torch.distributed.checkpoint would, with no process group and no DTensor."""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor

from purescale.checkpoint.formats.dcp_files import UPDATES
from purescale.checkpoint.lookup import routed
from purescale.checkpoint.manifest import DCP_METADATA, MANIFEST, ManifestEntry, StoredTensor
from purescale.checkpoint.names import Claim, NamedTree, unpacked
from purescale.checkpoint.save import with_lags_as_numbers
from purescale.checkpoint.save_plan import agree_on_entries, claims_to_save, held_slices
from purescale.checkpoint.steps import agreed, checked_backend
from purescale.checkpoint.storage import Location, Place, for_each, make_folder, names_in, written_whole
from purescale.comm import Backend
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.layout.sharded import Sharded
from purescale.optim import Optimizer, flatten_state
from purescale.sharding.unshard import whole_lags
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, walk
from purescale.trees.params import Params

Keys: TypeAlias = tuple[str | int, ...]
"""The way to a value in torch's nested state dict. Its name there joins them with dots."""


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
        optimizers: For each top-level key that holds an optimizer's state, the optimizer and its parameters.
            The state is then written as `get_optimizer_state_dict` gives it, with `param_groups`.

    Raises:
        ValueError, TypeError: On every rank, for a leaf that cannot be stored or that differs by rank, or if
            there is a checkpoint already.

    Example:
        >>> opt, params = ps.optim.adamw(), ps.functional(nn.Linear(2, 2))[1]
        >>> tree = {"model": params, "optim": opt.init(params)}
        >>> ps.checkpoint.write_dcp("to-fsdp", tree, None, optimizers={"optim": (opt, params)})
    """
    (folder,) = agreed(backend := checked_backend(backend), directory)
    tree = unpacked(tree)
    keys: dict[str, Keys] = {}
    for key, (opt, params) in (optimizers or {}).items():
        if not isinstance(tree, Mapping) or key not in tree:
            raise ValueError(f"optimizers= names {key!r}, which is no key of the tree")
        flat, renamed = _as_torch_state(key, opt, params, tree[key], backend)
        tree, keys = {**tree, key: flat}, keys | renamed
    tree = with_lags_as_numbers(tree, backend)
    values: dict[str, Any] = {}

    def check() -> tuple[NamedTree, dict[str, Claim]]:
        backend.checks.require()
        nodes = {}
        for way, node in _flattened(tree, ()):
            if (path := ".".join(map(str, way))) in nodes:
                raise ValueError(f"two leaves of the tree have the name {path!r}; rename one of them")
            nodes[path], own = node, NamedTree({path: node})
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
                    chunk = box.view(flat, region.start).to(
                        "cpu", copy=True, memory_format=torch.contiguous_format
                    )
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
) -> tuple[PyTree, dict[str, Keys]]:
    """The state as torch's dict, but for its sharded slots; and the keys that torch has for those, if any."""

    def outlined(node: Any) -> Any:
        if isinstance(node, Sharded):
            return (outline := node.layout.outline).build(
                {path: outline.meta(path) for path in outline.paths}
            )
        return whole_lags(node, backend) if isinstance(node, Lags) else node

    # A state of meta tensors gives the dict's form with no gather.
    both: PyTree = params, state
    form = optree.tree_map(outlined, both, is_leaf=lambda node: isinstance(node, Sharded | Lags))
    flat: Any = flatten_state(opt, *form, by_name=True)
    slots = {slot: node for slot, node in walk(state, stop_at=Sharded) if isinstance(node, Sharded)}
    keys: dict[str, Keys] = dict.fromkeys(NamedTree({key: {"slots": slots}}).names, ())
    for path, entry in flat["state"].items():
        for slot in [slot for slot, value in entry.items() if isinstance(value, Tensor) and value.is_meta]:
            if (name := f"{key}.slots.{slot}.{path}") not in keys:
                raise ValueError(f"{slot!r} of {path!r} is no slot: write flatten_state(..., by_name=True)")
            keys[name] = (key, "state", path, slot)
            del entry[slot]
    counted = {UPDATES: getattr(flat, "updates", 0)} if hasattr(flat, "updates") or not flat["state"] else {}
    return {**flat, **counted, "slots": slots}, keys


def _flattened(node: Any, way: Keys) -> Iterator[tuple[Keys, Any]]:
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
    folder: Place, entries: Sequence[ManifestEntry], keys: Mapping[str, Keys], written: Sequence[Any]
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
