"""Views of split values, and writes through them.

A view may have had to gather, and parts may share memory where the wholes would not. So a write goes to a new
copy of the base, of which every view is then taken again.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from purescale.spmd.private import is_view
from purescale.spmd.shardings import PARTIAL, Sharding
from purescale.spmd.tensor import SplitTensor, link, part_of
from purescale.trees.mutation import written_error
from purescale.trees.private import is_in_function, tensor_without_memory, unwatched, write_count


@dataclass(slots=True)
class _Family:
    """A base's views. What decides on communication is noted as they are made, not as they are collected."""

    views: list[weakref.ref[SplitTensor]] = field(default_factory=list)
    has_gathered: bool = False
    is_whole: bool = False
    """Whether the base is a whole copy already."""


class _Alias(NamedTuple):
    family: _Family
    base: SplitTensor | None = None
    make: Callable[[], Any] | None = None
    has_graph: bool = False
    """Whether autograd would join it to the base, which takes gradients to be on when it is made."""


def note_view(
    view: SplitTensor, source: SplitTensor, make: Callable[[], Any], *, gathers: bool, detaches: bool = False
) -> None:
    """`make` takes it from the source again."""
    if source._part.path is None:
        family, base = _alias_of(source)[:2]
        has_graph = torch.is_grad_enabled() and not detaches
        view._part.aliases = _Alias(family, source if base is None else base, make, has_graph)
        family.views.append(weakref.ref(view))
        family.has_gathered |= gathers


@contextmanager
def writing(x: SplitTensor, *, on_parts: bool = False, summed: Sharding | None = None) -> Iterator[None]:
    """Write to its `local` in here. That is whole, unless `on_parts` and all its aliases can follow.

    `summed` is the sharding to give a partial sum.
    """
    if x._part.path is not None:
        raise written_error(x._part.path)
    family, base = _alias_of(x)[:2]
    views = [view for view in map(weakref.ref.__call__, family.views) if view is not None]
    base = x if base is None else base
    if not family.is_whole:
        with torch.enable_grad():
            part = part_of(base)
            sharding = part.sharding if on_parts and not family.has_gathered else part.mesh.whole
            if PARTIAL in sharding:
                sharding = summed if summed and not family.views else part.mesh.whole
            local, order = part.to(sharding), part.meta.dim_order()
            copy = torch.empty_permuted(local.shape, order, dtype=local.dtype, device=x.device)
            _move(base, copy.copy_(local), sharding)
        family.is_whole = sharding == part.mesh.whole
        for view in views:
            with torch.set_grad_enabled(view._part.aliases.has_graph):
                again = view._part.aliases.make()._part
            _move(view, again.local, again.sharding)
    counts = [write_count(part_of(each).local) for each in (base, *views)]
    yield
    for each, count in zip((base, *views), counts, strict=True):
        (part := each._part).resharded = {}
        form = tuple(part.local.shape), part.local.stride(), part.local.dtype
        if family.is_whole and form != (part.shape, each.stride(), each.dtype):  # As after `transpose_`.
            part.shape, part.strides = form[:2]
            with unwatched():
                each.data = tensor_without_memory(SplitTensor, part.meta, part.local.device)
        if write_count(part.local) != count:
            increment_version(each)
            # A Function gives its node only to the one that it returns, even if none had a graph before.
            part.is_stale = is_in_function() and any(view._part.aliases.has_graph for view in views)
            if each is base or part.aliases.has_graph or not is_view(part.local):
                link(each)


def _move(x: SplitTensor, local: Tensor, sharding: Sharding) -> None:
    """If the new part has no graph, as that of a detached view has not, it is to adopt the value's own."""
    part = x._part
    part.local, part.sharding, part.is_weight, part.resharded = local, sharding, False, {}
    if not local.requires_grad:
        part.node = None


def are_aliases(values: Sequence[Tensor]) -> list[bool]:
    """For each, whether it is split, and a write to it would reach a weight or another of them."""
    families = [id(_alias_of(x).family) if isinstance(x, SplitTensor) else None for x in values]
    return [
        isinstance(x, SplitTensor) and (x._part.path is not None or families.count(family) > 1)
        for x, family in zip(values, families, strict=True)
    ]


def _alias_of(x: SplitTensor) -> _Alias:
    x._part.aliases = alias = x._part.aliases or _Alias(_Family())
    return alias
