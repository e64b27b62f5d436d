"""Weights that have memory only while their unit is gathered, and gather it when an operation reads them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from purescale.modules.lazy import GatheredUnit, UnitWeight
from purescale.modules.weights import read_only, value_of
from purescale.modules.writes import with_values
from purescale.trees.devices import outside_inference_mode
from purescale.trees.mutation import written_error
from purescale.trees.private import (
    NO_TORCH_FUNCTION,
    is_profiling,
    never_compile,
    point_at,
    tensor_without_memory,
    unrecorded,
    written_arguments,
)
from purescale.trees.split_value import SplitValue, whole
from purescale.trees.strides import reordered

_aten = torch.ops.aten
_EMPTY = torch.empty(0, device="meta")
_ALIASES = {_aten.alias.default, _aten.detach.default}
# Autograd saves views such as `weight.t()`. Were they real, they would keep their unit gathered.
_VIEWS = {
    *(*_ALIASES, _aten.expand.default, _aten.view.default),
    *(_aten.permute.default, _aten.t.default, _aten.transpose.int, _aten.unsqueeze.default),
    *(_aten.squeeze.default, _aten.squeeze.dim, _aten.squeeze.dims, _aten.select.int, _aten.slice.Tensor),
    *(_aten.split.Tensor, _aten.split_with_sizes.default, _aten.unbind.int),
}
_VIEW_IDS, _ALIAS_IDS = frozenset(map(id, _VIEWS)), frozenset(map(id, _ALIASES))


class LazyBuffer:
    """A flat buffer that `fetch` gives on demand. From `hold` to `release`, exposed views point into it."""

    def __init__(
        self,
        fetch: Callable[[], Tensor],
        device: torch.device,
        unit: GatheredUnit | None = None,
        compute: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """With `compute`, it is that function of what is fetched."""
        self._fetch, self._device, self.unit, self._compute = fetch, device, unit, compute or _from_its_start
        self._held: Tensor | None = None
        self._copies: dict[object, LazyBuffer] = {}
        self._exposed: list[weakref.ref[LazyWeight]] = []
        self._pointing: list[LazyWeight] = []

    def view(self, path: str, meta: Tensor) -> "LazyWeight":
        """`meta` lies in its buffer as the weight does."""
        view = tensor_without_memory(LazyWeight, meta, self._device)
        view._lazy = path, meta, self
        return view

    def expose(self, view: "LazyWeight") -> None:
        self._exposed.append(weakref.ref(view))
        if self._held is not None:
            self._point(view, self._held)

    def reordered(self, meta: Tensor, order: tuple[int, ...]) -> "LazyBuffer":
        """A copy of one view in another order, which is held whenever this is."""
        if (key := (meta.shape, meta.stride(), meta.storage_offset(), order)) not in self._copies:
            self._copies[key] = LazyBuffer(self._fetch, self._device, self.unit, partial(_copy, meta, order))
            if self._held is not None:
                self._copies[key].hold(self._held)
        return self._copies[key]

    def read(self) -> Tensor:
        flat = self._fetch()
        return self._compute(flat) if self._held is None else self._held

    def hold(self, flat: Tensor) -> None:
        self._held = self._compute(flat)
        self._exposed = [reference for reference in self._exposed if self._owns(reference())]
        for reference in self._exposed:
            self._point(reference(), self._held)
        for copy in self._copies.values():
            copy.hold(flat)

    def release(self) -> None:
        nothing = tensor_without_memory(LazyWeight, _EMPTY, self._device) if self._pointing else _EMPTY
        for view in filter(self._owns, self._pointing):
            point_at(view, nothing)
        self._held, self._pointing = None, []
        for copy in self._copies.values():
            copy.release()

    def _point(self, view: Any, buffer: Tensor) -> None:
        point_at(view, buffer)
        self._pointing.append(view)

    def _owns(self, view: Any) -> bool:
        """A module may have given its weight other values since."""
        return isinstance(view, LazyWeight) and view._lazy[2] is self


class LazyWeight(UnitWeight):
    """A view of a `LazyBuffer`.

    It works below autograd, so the backward pass, recomputation and plain tensor code all need no hooks.
    """

    __torch_function__ = NO_TORCH_FUNCTION
    _lazy: tuple[str, Tensor, LazyBuffer]
    _is_exposed = False

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if id(operator) in _VIEW_IDS:  # An operator's own hash is a Python call.
            # A view of a normal tensor is one too, also in inference mode.
            if torch.is_inference_mode_enabled() and not args[0].is_inference():
                with outside_inference_mode():
                    return _view(operator, *args, **kwargs)
            return _view(operator, *args, **kwargs)
        for written in written_arguments(operator, args, kwargs):
            for target in written if isinstance(written, list | tuple) else [written]:
                if isinstance(target, LazyWeight):
                    raise written_error(target._lazy[0])
        run = partial(unrecorded, operator) if is_profiling() else operator
        return run(*map(_read, args), **dict(zip(kwargs, map(_read, kwargs.values()), strict=True)))

    def place(self) -> tuple[GatheredUnit | None, str]:
        return self._lazy[2].unit, self._lazy[0]

    def expose(self) -> None:
        if not self._is_exposed:
            self._is_exposed = True
            self._lazy[2].expose(self)

    def gathered(self) -> Tensor:
        return _read(self)  # type: ignore[no-any-return]

    def reordered(self, order: tuple[int, ...]) -> Tensor:
        path, meta, buffer = self._lazy
        return with_values(self, buffer.reordered(meta, order).view(path, reordered(meta, order)))

    # These reach for memory without going through an operator.
    def data_ptr(self) -> int:
        return int(_read(self).data_ptr())

    def tolist(self) -> Any:
        return _read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _read(self).numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialise(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return materialise(self)

    def __format__(self, spec: str) -> str:
        return format(_read(self), spec) if self.dim() == 0 else super().__format__(spec)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<weight {self._lazy[0]!r} of shape {tuple(self.shape)}, gathered on use>"


# The compiler leaves code that reads a lazy weight to run eagerly, and would then trace the gathering.
never_compile(LazyWeight.__torch_dispatch__)


def guarded(path: str, weight: Tensor, arrival: Callable[[], object] | None = None) -> Tensor:
    """A gathered weight that refuses writes, as a lazy one does."""
    if isinstance(weight, SplitValue):
        return weight
    if not isinstance(weight, LazyWeight):
        return read_only(path, weight, arrival)
    weight.expose()
    return weight


def materialise(leaf: Any) -> Any:
    """A leaf of a result, cut off from the graph and from the call that gathers weights."""
    if isinstance(leaf := whole(value_of(leaf)), LazyWeight):
        return _read(leaf).clone()
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _view(operator: Any, weight: LazyWeight, *args: Any, **kwargs: Any) -> Any:
    path, meta, buffer = weight._lazy
    views = meta if id(operator) in _ALIAS_IDS else operator(meta, *args, **kwargs)
    made = [buffer.view(path, x) for x in ([views] if isinstance(views, Tensor) else views)]
    for view in made if weight._is_exposed else ():
        view.expose()
    return made[0] if isinstance(views, Tensor) else made


def _read(value: Any) -> Any:
    if isinstance(value, LazyWeight):
        _, meta, buffer = value._lazy
        # A buffer gathered in inference mode could neither have views nor serve a later backward pass.
        read = outside_inference_mode()(buffer.read) if torch.is_inference_mode_enabled() else buffer.read
        return _within(read(), meta)
    return type(value)(map(_read, value)) if type(value) in (list, tuple) else value


def _within(flat: Tensor, meta: Tensor) -> Tensor:
    return flat.as_strided(meta.shape, meta.stride(), meta.storage_offset())


def _copy(meta: Tensor, order: tuple[int, ...], flat: Tensor) -> Tensor:
    return _from_its_start(_within(flat, meta).permute(order).contiguous().view(-1))


def _from_its_start(flat: Tensor) -> Tensor:
    """The views' offsets are fixed, and count from the start of a storage."""
    return flat.clone() if flat.storage_offset() else flat
