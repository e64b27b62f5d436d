"""What a save holds, and which rank writes which slice."""

import hashlib
import heapq
from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from purescale.checkpoint.data_files import checksums_of
from purescale.checkpoint.manifest import DTYPES, ManifestEntry, StoredTensor
from purescale.checkpoint.names import Claim, NamedTree, nodes_in
from purescale.checkpoint.regions import Region, region_of
from purescale.comm import Backend
from purescale.comm.agreement import Difference, require_same
from purescale.layout.sharded import Sharded, bucket_leaves
from purescale.sharding.unshard import whole_lags
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, join
from purescale.trees.private import untransformed

SHARED = 0
"""The number of an entry's only copy. Where ranks differ, each copy has its rank's number."""
_DTYPES = list(DTYPES.values())
_NOT_HELD = -(1 << 62)


class HeldSlice(NamedTuple):
    """Elements of one copy of an entry that this rank holds, with their flattened values."""

    name: str
    copy: int
    region: Region
    values: Tensor
    written: bool
    """False if another holder writes it. This rank then vouches for it with a checksum."""


def lags_in(tree: PyTree, backend: Backend) -> dict[int, dict[str, int]]:
    """The numbers of each `Lags`, by id. Every rank calls it: a pipeline's devices know only their own."""
    nodes = sorted(nodes_in(tree), key=itemgetter(0))  # Ranks may have filled their dicts in several orders.
    return {id(node): whole_lags(node, backend).numbers() for _, node in nodes if isinstance(node, Lags)}


def claims_to_save(tree: NamedTree, backend: Backend) -> dict[str, Claim]:
    """The tree's claims, with checksums. Tensors on the same memory, as in a state dict, are tied."""
    claims = dict(tree.claims)
    first_names: dict[Hashable, str] = {}
    for path, node in tree.nodes:
        if isinstance(node, Sharded):
            _require_own(path, node, backend)
        elif isinstance(node, Tensor):
            _require_values(path, node)
            place = (node.device, node.data_ptr(), node.stride(), node.is_conj(), node.is_neg())
            key = (*place, node.dtype, node.shape) if node.numel() else id(node)
            first = first_names.setdefault(key, path)
            if first != path:
                claims[first] = claims[first]._replace(names=claims[first].names + claims.pop(path).names)
            elif backend.size > 1:
                claims[path] = claims[path]._replace(checksums=checksums_of(node))
    return claims


def agree_on_entries(own: dict[str, Claim], backend: Backend) -> list[ManifestEntry]:
    """The entries, still without slices. Where ranks differ, this rank's copy stands for each of theirs."""
    if backend.size == 1:
        return [ManifestEntry(claim.names, (claim.value,)) for claim in own.values()]
    facts = {
        name: (sorted(x.names), x.sharded and getattr(x.value, "shape", None)) for name, x in own.items()
    }
    require_same(backend, facts, _another_tree)
    names = sorted(own)
    with untransformed():
        marks = [(mark := _mark(own[name]), -mark) if own[name].held else (_NOT_HELD,) * 2 for name in names]
        extremes = torch.tensor([(0, 0), *marks], device="cpu")
        backend.group.all_reduce(extremes, "max", label="saved values").wait()
        found = dict(zip(names, extremes[1:].tolist(), strict=True))
    if strays := [name for name in names if own[name].sharded and sum(found[name])]:
        raise ValueError(f"sharded {strays[0]!r} has another type on some ranks")
    entries = []
    for name, (tied, value, sharded, *_) in own.items():
        if sharded and isinstance(value, StoredTensor):  # Only its holders know its type.
            value = value._replace(dtype=_DTYPES[found[name][0]])
        entries.append(ManifestEntry(tied, (value,) * (backend.size if sum(found[name]) else 1)))
    return entries


def _mark(claim: Claim) -> int:
    """A number that ranks with the same value share."""
    if claim.sharded and isinstance(claim.value, StoredTensor):
        return _DTYPES.index(claim.value.dtype)
    # As text, NaN equals itself, and 0 differs from 0.0 and -0.0.
    return int.from_bytes(hashlib.sha256(repr((claim.value, claim.checksums)).encode()).digest()[:7])


def _another_tree(difference: Difference) -> str:
    (name,), first, other, rank = difference
    if "missing" not in (first, other):
        return f"{name!r} is tied or sharded in another way, or has another shape, on rank {rank}"
    return (
        f"every rank must save a tree with the same names and ties, but ranks 0 and {rank} "
        f"differ at {name!r}. Values may differ by rank"
    )


def held_slices(tree: NamedTree, entries: Sequence[ManifestEntry], backend: Backend) -> list[HeldSlice]:
    """The slices that this rank writes or vouches for. Each goes to the holder that has had least."""
    slices: list[HeldSlice] = []
    loads: dict[Hashable, list[tuple[int, int]]] = {}

    def turn_among(holders: Hashable, count: int, size: int) -> int:
        if (key := holders if count < backend.size else ()) not in loads:
            loads[key] = list(zip(repeat(0), range(count)))
        load, chosen = loads[key][0]
        heapq.heapreplace(loads[key], (load + size, chosen))
        return chosen

    # Turns need one order on all ranks, and their dicts may have been filled in several.
    sharded = [(path, node) for path, node in tree.nodes if isinstance(node, Sharded)]
    for path, node in sorted(sharded, key=lambda pair: (pair[0], sorted(pair[1].layout.outline.paths))):
        layout = node.layout
        for (bucket, leaf), pieces in zip(bucket_leaves(node), layout.held_pieces, strict=True):
            axes, devices, leaf = layout.copy_axes(bucket), layout.devices(bucket), leaf.detach()
            own = layout.position(*axes) * len(devices) + devices.index(layout.position("pipe"))
            for piece in pieces:
                values = leaf[piece.in_leaf]
                turn = turn_among(
                    (layout.axes, axes, devices), layout.size(*axes) * len(devices), values.nbytes
                )
                slices.append(
                    HeldSlice(join(path, piece.path), SHARED, region_of(piece), values, turn == own)
                )
    counts = {entry.names[0]: len(entry.copies) for entry in entries}
    whole = {path: x for path, x in tree.nodes if isinstance(x, Tensor) and x.numel() and path in counts}
    for name, values in sorted(whole.items()):
        if counts[name] > 1 or turn_among((), backend.size, values.nbytes) == backend.rank:
            copy = backend.rank if counts[name] > 1 else SHARED
            slices.append(HeldSlice(name, copy, Region(0, values.numel()), values, True))
    return slices


def _require_own(path: str, node: Sharded, backend: Backend) -> None:
    layout = node.layout
    if (layout.rank, layout.ranks) != (backend.rank, backend.size):
        raise ValueError(
            f"{path or 'the tree'!r} was sharded for rank {layout.rank} of {layout.ranks}, but this is "
            f"rank {backend.rank} of {backend.size}: save it with the backend that it was sharded with"
        )
    for bucket, leaf in bucket_leaves(node):
        _require_values(join(path, bucket.entries[0].path), leaf)


def _require_values(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"{name!r} is a meta tensor, which has no values to save")
