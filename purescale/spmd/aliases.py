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

from purescale.spmd.shardings import PARTIAL, Sharding
from purescale.spmd.tensor import SplitTensor, link, part_of
from purescale.trees.mutation import written_error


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


def note_view(view: SplitTensor, source: SplitTensor, make: Callable[[], Any], *, gathers: bool) -> None:
    """`make` takes it from the source again."""
    if source._part.path is None:
        family, base = _alias_of(source)[:2]
        view._part.aliases = _Alias(family, source if base is None else base, make, torch.is_grad_enabled())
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
            order = part.meta.dim_order()
            copy = part.to(sharding).permute(order).clone(memory_format=torch.contiguous_format)
            part.local, part.sharding = copy.permute(*map(order.index, range(len(order)))), sharding
        family.is_whole, part.is_weight = sharding == part.mesh.whole, False
        for view in views:
            with torch.set_grad_enabled(view._part.aliases.has_graph):
                again = view._part.aliases.make()._part
            view._part.local, view._part.sharding = again.local, again.sharding
    yield
    for each in (base, *views):
        each._part.resharded = {}
        increment_version(each)
        link(each)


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
