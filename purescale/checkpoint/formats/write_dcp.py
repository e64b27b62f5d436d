"""Writing any layout as torch.distributed.checkpoint would, with no process group and no DTensor."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purescale.checkpoint.data_files import host_copy
from purescale.checkpoint.formats.dcp_files import KeyPath, dotted
from purescale.checkpoint.formats.dcp_optimizers import as_torch_state, refuse_from_torch, swapped
from purescale.checkpoint.formats.dcp_slots import by_parameter
from purescale.checkpoint.formats.private import storage_info
from purescale.checkpoint.lookup import routed
from purescale.checkpoint.manifest import DCP_METADATA, MANIFEST, ManifestEntry, StoredTensor
from purescale.checkpoint.names import Claim, NamedTree
from purescale.checkpoint.save_plan import agree_on_entries, claims_to_save, held_slices, lags_in
from purescale.checkpoint.steps import agreed, checked_backend, unshared
from purescale.checkpoint.storage import Location, Place, for_each, make_folder, names_in, written_whole
from purescale.comm import Backend
from purescale.comm.agreement import on_first_rank, raising_together
from purescale.layout.sharded import Sharded
from purescale.optim import Optimizer
from purescale.trees.dry import refuse_in_dry_run
from purescale.trees.outline import PyTree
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
        tree: As for `save`. Parameters stand for a module's state dict. A built-in optimizer's state gets
            torch's names, `state.<parameter>.<slot>`, and each parameter its `step`.
        backend: The ranks that hold the tree; None for one process.
        optimizers: For each dotted key that holds an optimizer's state, the optimizer and its parameters.
            The state is then written as `get_optimizer_state_dict` gives it, with `param_groups`.
            One of `from_torch` needs this. So does torch, to load NAdam's or your own optimizer's.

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
    key_paths: dict[str, KeyPath] = {}
    for key, (opt, params) in sorted((optimizers or {}).items()):
        flat, renamed = as_torch_state(key, opt, params, swapped(tree, key, None)[1], backend)
        tree, key_paths = swapped(tree, key, flat)[0], key_paths | renamed
    lags, values = lags_in(tree, backend), dict[str, Any]()

    def check() -> tuple[NamedTree, dict[str, Claim]]:
        backend.checks.require()
        refuse_from_torch(tree)
        nodes = {}
        for keys, node in by_parameter(tree, lags, key_paths):
            if (path := dotted(keys)) in nodes:
                raise ValueError(f"two leaves of the tree have the name {path!r}; rename one of them")
            nodes[path], own, keys = node, NamedTree({path: node}), key_paths.get(path, keys)
            if not isinstance(node, Tensor | np.ndarray | Params | Sharded):
                values[path] = own.map(lambda _, leaf: leaf)[path]
                nodes[path], key_paths[path] = repr(values[path]), keys
            for name in own.names:
                key_paths.setdefault(name, keys if name == path else (*keys, name.removeprefix(f"{path}.")))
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
                for box in region.boxes(shapes[name]) if written and key_paths[name] else ():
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
    on_first_rank(backend, lambda: _write_metadata(folder, entries, key_paths, written))


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _require_free(folder: Place) -> None:
    if {DCP_METADATA, MANIFEST}.intersection(names_in(folder)):
        raise ValueError(f"{folder} holds a checkpoint already: delete it, or write to another folder")


def _write_metadata(
    folder: Place, entries: Sequence[ManifestEntry], key_paths: Mapping[str, KeyPath], written: Sequence[Any]
) -> None:
    from torch.distributed.checkpoint import metadata as dcp  # It takes a second to import.

    if not all(for_each(folder, lambda rank: (folder / _file_of(rank)).exists(), range(len(written)))):
        raise ValueError(unshared(folder))
    chunks: dict[str, list[Any]] = {entry.names[0]: [] for entry in entries}
    for rank, own in enumerate(written):
        for name, offsets, sizes, offset, length in own:
            chunks[name].append((offsets, sizes, storage_info(_file_of(rank), offset, length)))
    metadata = dcp.Metadata({}, {}, {}, dcp.StorageMeta())
    for names, (stored,) in entries:
        own = chunks[names[0]]
        for keys in filter(None, map(key_paths.__getitem__, names)):  # Tied names point at the same bytes.
            metadata.planner_data[name := dotted(keys)] = keys
            metadata.storage_data |= {dcp.MetadataIndex(name, offsets): place for offsets, _, place in own}
            metadata.state_dict_metadata[name] = dcp.BytesStorageMetadata()
            if isinstance(stored, StoredTensor):
                boxes = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, sizes, _ in own]
                properties, shape = dcp.TensorProperties(stored.dtype), torch.Size(stored.shape)
                metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, shape, boxes)
    with written_whole(folder / DCP_METADATA) as file:
        file.write(pickle.dumps(metadata))
