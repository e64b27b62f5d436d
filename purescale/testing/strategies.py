"""Hypothesis strategies for layouts, parameter trees and pipeline schedules."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st
from torch import Tensor

from purescale.layout.split import Split
from purescale.layout.tensor_plan import TensorPlan
from purescale.schedules import Action, Schedule
from purescale.schedules.data import positive_count
from purescale.trees.outline import PyTree, outline_of
from purescale.trees.params import Params

_NAMES = st.sampled_from(["w", "b", "head", "2", "10"])
_SHAPES = st.lists(st.integers(1, 5), max_size=3).map(tuple) | st.just((0, 2))


class Layout(NamedTuple):
    """One way to train: the arguments of `backend.mesh`, and options of `shard` and `value_and_grad`.

    Example:
        >>> ps.testing.Layout({"replica": 2, "data": 3}, zero=2).ranks
        6
    """

    mesh: Mapping[str, int]
    zero: int = 3
    microbatches: int = 1
    offload: bool = False
    bucket_bytes: int | None = None
    tensor_plan: TensorPlan | None = None

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())


@st.composite
def meshes(
    draw: st.DrawFn, *, max_ranks: int = 8, axes: tuple[str, ...] = ("replica", "data", "context", "tensor")
) -> dict[str, int]:
    """Arguments for `backend.mesh`: these axes in any order, on up to `max_ranks` ranks in all.

    Example:
        >>> from hypothesis import find
        >>> find(ps.testing.meshes(axes=("data",)), lambda mesh: mesh["data"] > 2)
        {'data': 3}
    """
    sizes: dict[str, int] = {}
    for axis in draw(st.permutations(axes)):
        sizes[axis] = draw(st.integers(1, max_ranks // math.prod(sizes.values())))
    return sizes


@st.composite
def layouts(
    draw: st.DrawFn, params: PyTree = None, *, max_ranks: int = 8, max_microbatches: int = 3
) -> Layout:
    """Any ZeRO level on any of `meshes`, with or without microbatches, offload and tiny buckets.

    Given `params`, it also draws `tensor_plans` for them.

    Example:
        >>> from hypothesis import find
        >>> find(ps.testing.layouts(), lambda layout: layout.zero > 1).zero
        2
    """
    return Layout(
        mesh=draw(meshes(max_ranks=max_ranks)),
        zero=draw(st.integers(0, 3)),
        microbatches=draw(st.integers(1, max_microbatches)),
        offload=draw(st.booleans()),
        bucket_bytes=draw(st.sampled_from([None, 100, 8])),
        tensor_plan=None if params is None else draw(st.none() | tensor_plans(params)),
    )


@st.composite
def tensor_plans(draw: st.DrawFn, params: PyTree) -> dict[str, Split | None]:
    """Any `tensor_plan` for these parameters: each whole, or split along any dim, in one part or several.

    Example:
        >>> from hypothesis import find
        >>> find(ps.testing.tensor_plans({"w": torch.ones(4)}), lambda plan: plan["w"])
        {'w': Split(dim=0, parts=1)}
    """
    outline, plan = outline_of(params)[0], dict[str, Split | None]()
    for path, names in outline.names_of.items():
        split, shape = None, outline.shape(path)
        if shape and draw(st.integers(0, 3)) > 0:
            dim = draw(st.integers(0, len(shape) - 1))
            first = draw(st.integers(0, size := shape[dim]))
            parts: list[Any] = [*(count for count in (1, 2, 3) if not size % count), (first, size - first)]
            split = Split(dim, draw(st.sampled_from(parts)))
        plan |= dict.fromkeys(map(re.escape, names), split)
    return plan


@st.composite
def parameter_trees(draw: st.DrawFn, *, dtype: torch.dtype = torch.float64, max_leaves: int = 6) -> PyTree:
    """Nested dicts, lists and tuples of small random tensors, or a `Params` with ties and frozen parts.

    A tree has from 1 to `max_leaves` distinct tensors, among them scalars and empty ones.

    Example:
        >>> from hypothesis import find
        >>> params = find(ps.testing.parameter_trees(), lambda tree: isinstance(tree, ps.Params))
        >>> len(params)
        1
    """
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def tensor(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype)

    if draw(st.booleans()):
        paths = st.tuples(st.sampled_from(["root", "h.0", "h.1", "h.10"]), _NAMES).map(".".join)
        names = draw(st.lists(paths, min_size=1, max_size=max_leaves, unique=True))
        tensors = {name: tensor(draw(_SHAPES)) for name in names}
        if draw(st.booleans()):
            tensors["tied"] = tensors[draw(st.sampled_from(names))]
        return Params(tensors, frozen=[name for name in names[1:] if draw(st.integers(0, 3)) == 3])

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        lists = st.lists(children, min_size=1, max_size=3)
        return st.dictionaries(_NAMES, children, min_size=1) | lists | lists.map(tuple)

    tree = draw(st.recursive(_SHAPES.map(tensor), containers, max_leaves=max_leaves))
    return [tree] if isinstance(tree, Tensor) else tree


def synchronous_schedules(
    *, devices: int | None = None, max_devices: int = 4, max_stages: int = 6, max_microbatches: int = 4
) -> st.SearchStrategy[Schedule]:
    """Draw any valid synchronous schedule within the given sizes.

    Stages lie on any devices, microbatches run in any order that may differ from stage to stage, and each
    backward is whole or split by itself. Examples shrink towards few stages and whole backwards.

    Args:
        devices: The exact number of devices. By default it is drawn, from 1 to `max_devices`.
        max_devices: The most devices.
        max_stages: The most stages. Each device holds at least one.
        max_microbatches: The most microbatches.

    Raises:
        ValueError: A count is below 1, or there are more `devices` than `max_stages`.

    Example:
        >>> from hypothesis import find
        >>> find(ps.testing.synchronous_schedules(devices=2), lambda _: True).stages
        2
    """
    max_stages = positive_count("max_stages", max_stages)
    if devices is None:
        device_counts = st.integers(1, min(positive_count("max_devices", max_devices), max_stages))
    elif positive_count("devices", devices) > max_stages:
        raise ValueError(f"each of {devices} devices needs a stage: raise max_stages from {max_stages}")
    else:
        device_counts = st.just(devices)
    return _schedules(device_counts, max_stages, positive_count("max_microbatches", max_microbatches))


@st.composite
def _schedules(
    draw: st.DrawFn, device_counts: st.SearchStrategy[int], max_stages: int, max_microbatches: int
) -> Schedule:
    devices = draw(device_counts)
    extra = draw(st.lists(st.integers(0, devices - 1), max_size=max_stages - devices))
    placement = tuple(draw(st.permutations([*range(devices), *extra])))

    def backward(stage: int, microbatch: int) -> Action:
        return Action(draw(st.sampled_from("BI")), stage, microbatch)

    # A schedule is valid just if its actions can run one at a time in some order, so draw that order.
    ready = [Action("F", 0, microbatch) for microbatch in range(draw(st.integers(1, max_microbatches)))]
    rows: list[list[Action]] = [[] for _ in range(devices)]
    while ready:
        kind, stage, microbatch = action = ready.pop(draw(st.integers(0, len(ready) - 1)))
        rows[placement[stage]].append(action)
        if kind == "F":
            is_last = stage == len(placement) - 1
            ready.append(backward(stage, microbatch) if is_last else Action("F", stage + 1, microbatch))
        if kind in "BI" and stage > 0:
            ready.append(backward(stage - 1, microbatch))
        if kind == "I":
            ready.append(Action("W", stage, microbatch))
    return Schedule(placement, tuple(map(tuple, rows)))
