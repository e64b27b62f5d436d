"""Running a function on each whole parameter of sharded trees, with the work shared among the ranks."""

import heapq
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.axes import STAGE_AXES
from purescale.layout.buckets import Piece
from purescale.layout.layout import ShardLayout
from purescale.layout.sharded import Sharded
from purescale.optim.trees import by_path, is_traced, paths_of
from purescale.sharding.mesh import along, require_fit
from purescale.trees.outline import PyTree, natural_order

Wholes: TypeAlias = dict[str, Tensor]
_Trees: TypeAlias = Mapping[str, PyTree]
_Jobs: TypeAlias = list[tuple[str, int]]
"""Parameters, each with the peer that works on it."""

_ROUND = 1 << 22  # Elements that a rank takes on at a time, unless one tensor is larger.


def map_whole(
    fn: Callable[[str, Wholes], Wholes], inputs: _Trees, like: _Trees, params: PyTree, backend: Backend | None
) -> dict[str, PyTree]:
    """Trees like `like`, from `fn(path, whole inputs)` for each parameter. A tree may lack some of them.

    Only ranks on one pipeline device talk to each other, and each of them does a share of the work.
    """
    if not isinstance(params, Sharded):
        trees = [(key, by_path(tree)) for key, tree in inputs.items()]
        results = {path: fn(path, {k: x[path] for k, x in trees if path in x}) for path in paths_of(params)}
        leaves = {k: [results[path][k].to(x.dtype) for path, x in by_path(like[k]).items()] for k in like}
        return {key: optree.tree_structure(tree).unflatten(leaves[key]) for key, tree in like.items()}
    layout, backend = params.layout, require_fit(params.layout, backend)
    if is_traced(dict(inputs)):
        raise ValueError("a whole-tensor optimizer is differentiable only on plain trees: unshard them first")
    peers = along(backend, layout, STAGE_AXES)
    outputs = {key: optree.tree_map(torch.empty_like, tree) for key, tree in like.items()}
    for jobs in _rounds(layout):
        mine: dict[str, Wholes] = {path: {} for path, worker in jobs if worker == peers.rank}
        _exchange(jobs, inputs, mine, peers, to_workers=True)
        for path, wholes in mine.items():
            mine[path] = fn(
                path, wholes | {k: x.to(backend.device) for k, x in wholes.items() if layout.offload}
            )
        _exchange(jobs, outputs, mine, peers, to_workers=False)
    return outputs


def _exchange(
    jobs: _Jobs, trees: _Trees, mine: dict[str, Wholes], peers: Backend, *, to_workers: bool
) -> None:
    """Move one copy's slices of the trees into the workers' wholes, or those into every copy's slices."""
    held, worked, places = [], [], []
    for key, tree in trees.items():
        spreads = _spreads(tree.layout)
        for path, worker in (job for job in jobs if job[0] in spreads):
            leaf, (_, pieces, copy_of) = tree.leaves[spreads[path].leaf], spreads[path]
            pieces = [(peer, x) for peer, x in pieces if not to_workers or copy_of[peer] == copy_of[worker]]
            held += [
                (worker, leaf[piece.in_leaf].contiguous()) for peer, piece in pieces if peer == peers.rank
            ]
            if worker == peers.rank:
                whole = leaf.new_empty(tree.layout.outline.shape(path)) if to_workers else mine[path][key]
                whole = mine[path][key] = whole.to(leaf).contiguous()
                worked += [(peer, piece.take(whole)) for peer, piece in pieces]
                places += [(piece, whole) for _, piece in pieces]
    if not to_workers:
        peers.group.exchange(worked, held, label=f"hand back {jobs[0][0]}").wait()
        return
    peers.group.exchange(held, worked, label=f"collect {jobs[0][0]}").wait()
    for (piece, whole), (_, values) in zip(places, worked, strict=True):
        piece.put(whole, values)


class _Spread(NamedTuple):
    """Where one parameter lies among the ranks of this pipeline device."""

    leaf: int
    pieces: list[tuple[int, Piece]]
    """Each with the peer that holds it."""
    copy_of: list[int]
    """For each peer, which copy of the parameter it has a slice of."""


@lru_cache(maxsize=256)
def _spreads(layout: ShardLayout) -> dict[str, _Spread]:
    device = layout.position("pipe")
    ranks = [rank for rank in range(layout.ranks) if layout.position("pipe", rank=rank) == device]
    spreads: dict[str, _Spread] = {}
    for leaf, bucket in enumerate(layout.held):
        copy_of = [layout.position(*layout.copy_axes(bucket), rank=rank) for rank in ranks]
        spreads |= {entry.path: _Spread(leaf, [], copy_of) for entry in bucket.entries}
        for peer, rank in enumerate(ranks):
            for piece in layout.pieces(bucket, rank):
                spreads[piece.path].pieces.append((peer, piece))
    return spreads


@lru_cache(maxsize=256)
def _rounds(layout: ShardLayout) -> list[_Jobs]:
    """Largest first, each to the least busy peer, so that the peers finish each round together."""
    sizes = {path: math.prod(layout.outline.shape(path)) for path in _spreads(layout)}
    rounds: list[_Jobs] = []
    loads: list[tuple[int, int]] = []
    for path in sorted(sizes, key=lambda path: (-sizes[path], natural_order(path))):
        if not loads or loads[0][0] > max(0, _ROUND - sizes[path]):
            rounds.append([])
            loads = [(0, peer) for peer in range(layout.size(*STAGE_AXES))]
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + sizes[path], worker))
        rounds[-1].append((path, worker))
    return rounds
