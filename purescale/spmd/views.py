"""Rules for views. Each is first taken of a meta tensor, which checks the arguments and gives the shape."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from purescale.spmd.aliases import note_view
from purescale.spmd.fallback import for_each_result
from purescale.spmd.shardings import COPY, Cut, Sharding, cached
from purescale.spmd.tensor import RULES, NoRule, Part, Rule, SplitTensor, meta_tensor, part_of, rule_for, wrap
from purescale.trees.private import shares_memory, unwatched

F = TypeVar("F", bound=Rule)
_View = tuple[Tensor, Sharding, bool]
"""A view's part and its sharding, and whether it took communication."""


def _view_rule(names: str) -> Callable[[F], F]:
    """For a function of the part, the view on meta, and the call. It gives a `_View` for each result."""

    def register(take: F) -> F:
        def rule(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(x, SplitTensor) or not _is_basic((*args, *kwargs.values())):
                raise NoRule
            part = part_of(x)
            with unwatched():
                metas = (_leniently if func is Tensor.view else func)(part.meta, *args, **kwargs)
            if metas is part.meta:
                return x
            needs_rule = take in (_reshape, _contiguous) or any(isinstance(y, Cut) for y in part.sharding)
            views: Any = (take if needs_rule else _directly)(part, metas, func, *args, **kwargs)
            rest: Iterator[_View] = iter(views if isinstance(views, list) else [views])

            def finish(meta: Tensor, make: Callable[[], Any]) -> Tensor:
                local, sharding, gathers = next(rest)
                is_alias = shares_memory(meta, part.meta) or func is Tensor.view
                own = Part(local, part.mesh, sharding, tuple(meta.shape), meta.stride(), part.is_weight)
                if is_alias and part.path is not None:
                    own.path, own.offset = part.path, (part.offset or 0) + int(meta.storage_offset())
                view = wrap(own)
                if is_alias:
                    note_view(view, x, make, gathers=gathers, detaches=take is _detach)
                return view

            return for_each_result(metas, partial(func, x, *args, **kwargs), finish)

        rule_for(names)(rule)
        return take

    return register


def _is_basic(values: Sequence[Any]) -> bool:
    """Whether they are sizes, dims and slices. Tensors, lists of indices and types make other things."""
    return all(
        x is None
        or x is ...
        or type(x) is int
        or (type(x) is slice and _is_basic((x.start, x.stop, x.step)))
        or (isinstance(x, tuple | list) and _is_basic(x))
        for x in values
    )


def _directly(x: Part, _: Any, func: Any, *args: Any, **kwargs: Any) -> list[_View]:
    views = func(x.local, *args, **kwargs)
    return [(y, x.sharding, False) for y in ([views] if isinstance(views, Tensor) else views)]


def _leniently(meta: Tensor, *args: Any, size: Any = None) -> Tensor:
    """The strides are a guess at those that a kernel would have given."""
    return meta.reshape(*args or [size])


@_view_rule("view reshape flatten unflatten squeeze unsqueeze ravel")
def _reshape(x: Part, meta: Tensor, *_: Any, **__: Any) -> _View:
    before, after = x.mesh.grid.reshaped(x.sharding, x.shape, shape := tuple(meta.shape))
    return x.to(before).reshape(x.mesh.grid.local_shape(after, shape)), after, before != x.sharding


@_view_rule("contiguous")
def _contiguous(x: Part, *_: Any) -> _View:
    return x.local.contiguous().view_as(x.local), x.sharding, False  # Its hooks must be its own.


@_view_rule("detach data")
def _detach(x: Part, _: Tensor, func: Any) -> _View:
    return func(x.local), x.sharding, False


@_view_rule("view_as_complex view_as_real")
def _as_pairs(x: Part, meta: Tensor, func: Any) -> _View:
    before = _without_cuts(x.sharding, lambda dim: dim >= meta.dim())
    return func(x.to(before)), before, before != x.sharding


@_view_rule("transpose swapaxes swapdims t T mT permute movedim moveaxis")
def _permute(x: Part, _: Tensor, func: Any, *args: Any, **kwargs: Any) -> _View:
    numbered = meta_tensor((2,) * len(x.shape), tuple(range(len(x.shape))), torch.uint8)
    with unwatched():
        order = func(numbered, *args, **kwargs).stride()
    return x.local.permute(order), _moved(x.sharding, order.index), False


@_view_rule("expand broadcast_to")
def _expand(x: Part, meta: Tensor, *_: Any, **__: Any) -> _View:
    before = _without_cuts(x.sharding, lambda dim: x.shape[dim] == 1)
    after = _moved(before, lambda dim: dim + meta.dim() - len(x.shape))
    shape = x.mesh.grid.local_shape(after, tuple(meta.shape))
    return x.to(before).expand(shape), after, before != x.sharding


@_view_rule("__getitem__")
def _index(x: Part, meta: Tensor, _: Any, index: Any) -> _View:
    items = [item for item in (index if isinstance(index, tuple) else [index]) if item is not None]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (len(x.shape) - len(items) + (... in items))
    before = _without_cuts(x.sharding, lambda dim: getattr(items[dim], "step", None) not in (None, 1))
    has_gathered, x = before != x.sharding, Part(x.to(before), x.mesh, before, x.shape)
    for dim, (item, size) in enumerate(zip(items, x.shape, strict=True)):
        kept = range(size)[item] if isinstance(item, slice) else range(item % size, item % size + 1)
        if len(kept) < size:
            start, stop = (_count_before(x, dim, end) for end in (kept.start, kept.stop))
            local = x.local[(*[slice(None)] * dim, slice(start, stop, kept.step))]
            x = _narrowed(x, local, dim, kept.start, len(kept))
    local, sharding, gathers = _reshape(x, meta)
    return local, sharding, gathers or has_gathered


_sliced = RULES[Tensor.__getitem__]


@rule_for("__getitem__")
def _item(func: Any, x: Tensor, index: Any) -> Any:
    """Reading rows of a table of weights is an embedding. Other lists of indices gather."""
    is_ids = isinstance(index, Tensor) and index.dtype == torch.long and index.dim() > 0
    if (
        is_ids
        and index.device == x.device
        and isinstance(x, SplitTensor)
        and x._part.is_weight
        and x.dim() == 2
    ):
        return torch.nn.functional.embedding(index + len(x) * (index < 0), x)
    if any(isinstance(item, list | tuple) for item in (index if type(index) is tuple else [index])):
        raise NoRule
    return _sliced(func, x, index)


@_view_rule("narrow")
def _narrow(x: Part, meta: Tensor, func: Any, dim: int, start: int, length: int) -> _View:
    start += x.shape[dim] * (start < 0)
    return _index(x, meta, func, (*[slice(None)] * (dim % len(x.shape)), slice(start, start + length)))


@_view_rule("select")
def _select(x: Part, meta: Tensor, func: Any, dim: int, index: int) -> _View:
    return _index(x, meta, func, (*[slice(None)] * (dim % len(x.shape)), index))


@_view_rule("split split_with_sizes chunk")
def _split(x: Part, metas: Sequence[Tensor], _: Any, *args: Any, dim: int = 0, **kwargs: Any) -> list[_View]:
    dim = (args[1] if len(args) > 1 else dim) % len(x.shape)
    return [(y.local, y.sharding, False) for y in _pieces(x, dim, [meta.size(dim) for meta in metas])]


@_view_rule("unbind")
def _unbind(x: Part, metas: Sequence[Tensor], _: Any, dim: int = 0) -> list[_View]:
    return list(map(_reshape, _pieces(x, dim % len(x.shape), [1] * len(metas)), metas))


@rule_for("view_as reshape_as expand_as")
def _like(func: Any, x: Tensor, other: Tensor) -> Any:
    return getattr(x, func.__name__.removesuffix("_as"))(other.shape)


RULES[torch.ops.aten.alias.default] = lambda _, x: x.view(x.shape)


def _pieces(x: Part, dim: int, lengths: list[int]) -> list[Part]:
    edges = list(accumulate(lengths, initial=0))
    own = [stop - start for start, stop in pairwise(_count_before(x, dim, edge) for edge in edges)]
    parts = zip(x.local.split_with_sizes(own, dim), edges, lengths, strict=False)
    return [_narrowed(x, local, dim, start, length) for local, start, length in parts]


def _count_before(x: Part, dim: int, index: int) -> int:
    return x.mesh.grid.count_before(x.sharding, dim, x.shape[dim], index)


def _narrowed(x: Part, local: Tensor, dim: int, start: int, length: int) -> Part:
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    return Part(local, x.mesh, _within(x.sharding, dim, start, start + length), shape)


@cached
def _within(sharding: Sharding, dim: int, start: int, stop: int) -> Sharding:
    return tuple(
        Cut.of(dim, x.owners[start:stop]) if isinstance(x, Cut) and x.dim == dim else x for x in sharding
    )


def _without_cuts(sharding: Sharding, is_needed: Callable[[int], bool]) -> Sharding:
    return tuple(COPY if isinstance(x, Cut) and is_needed(x.dim) else x for x in sharding)


def _moved(sharding: Sharding, new_dim: Callable[[int], int]) -> Sharding:
    return tuple(Cut(new_dim(x.dim), x.packed) if isinstance(x, Cut) else x for x in sharding)
