"""Who may write to a tensor's memory: donation, and a slice's room for its neighbours."""

from collections.abc import Sequence
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor

from purescale.layout.pinning import pinned_storages
from purescale.layout.unreached import FrozenGradient, Unreached
from purescale.trees.private import count_tensors_on

_ROOM = "_purescale_room"
_PACKED = "_purescale_packed"


class Consumed(Tensor):
    """What a donated tensor turns into, so that any later use of it raises."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "this tensor was consumed by a call with donate=True. Use the values that the call returned, "
            "or leave donate off"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<tensor consumed by donate=True>"


def is_exclusive(tensor: Tensor) -> bool:
    """Whether a write to the tensor would be seen through no other tensor, array or module."""
    storage = tensor.untyped_storage()
    is_own = storage.resizable() or hasattr(storage, _PACKED)  # Not borrowed from numpy or a file.
    return type(tensor) in (Tensor, Unreached) and is_own and count_tensors_on(storage) == 1


def is_adoptable(tensor: Tensor) -> bool:
    """Whether it is exclusive, and its memory holds just its values, in order."""
    return is_exclusive(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def release(*tensors: Tensor) -> None:
    """Consume donated tensors, and let go of their memory. A module's own parameter is left as it is."""
    empties: dict[tuple[torch.device, torch.layout], Tensor] = {}
    for tensor in tensors:
        if type(tensor) in (Tensor, Unreached, FrozenGradient):
            tensor.__class__ = Tensor
            if (kind := (tensor.device, tensor.layout)) not in empties:
                empties[kind] = tensor.new_empty(0, dtype=torch.float32)
            tensor.data = empties[kind]
            tensor.__class__ = Consumed


def view_of(storage: torch.UntypedStorage, dtype: torch.dtype, start: int, size: int) -> Tensor:
    """A flat tensor on this memory that, unlike a slice, keeps no base tensor alive."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, start, (size,), (1,))


def empty_in_room(span: range, room: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A slice of a new buffer of `room` elements, whose other elements are scratch for gathering in place."""
    storage = torch.empty(room, dtype=dtype, device=device).untyped_storage()
    setattr(storage, _ROOM, True)
    return view_of(storage, dtype, span.start, len(span))


def room_around(leaf: Tensor, span: range, room: int) -> Tensor | None:
    """The buffer that `empty_in_room` made the leaf a slice of, unless it is in use."""
    storage = leaf.untyped_storage()
    fits = leaf.storage_offset() == span.start and storage.nbytes() == room * leaf.itemsize
    if fits and hasattr(storage, _ROOM) and is_exclusive(leaf):
        return view_of(storage, leaf.dtype, 0, room)
    return None


def mark_packed(storage: torch.UntypedStorage) -> None:
    """Say that it is cut from a larger block, of which nothing else reads this part."""
    setattr(storage, _PACKED, True)


def empty_pinned(forms: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
    """A pinned tensor of each shape and type. They pack best if all are asked for at once."""
    tensors = []
    storages = pinned_storages([prod(shape) * dtype.itemsize for shape, dtype in forms])
    for storage, (shape, dtype) in zip(storages, forms, strict=True):
        mark_packed(storage)
        tensors.append(view_of(storage, dtype, 0, prod(shape)).view(shape).data)
    return tensors


def empties_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """New contiguous memory for each tensor: pinned if it is, and with the same room around it."""
    pinned = {index: (x.shape, x.dtype) for index, x in enumerate(tensors) if x.is_pinned()}
    packed = dict(zip(pinned, empty_pinned(list(pinned.values())), strict=True))
    return [packed[index] if index in packed else _empty_like(x) for index, x in enumerate(tensors)]


def _empty_like(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    if hasattr(storage, _ROOM) and tensor.dim() == 1 and tensor.is_contiguous():
        start = int(tensor.storage_offset())
        span = range(start, start + len(tensor))
        return empty_in_room(span, storage.nbytes() // tensor.itemsize, tensor.dtype, tensor.device)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
