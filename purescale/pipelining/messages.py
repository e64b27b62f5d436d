"""What stages hand each other: any Python value, with its tensors set apart."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import optree
import torch
from torch import Tensor

from purescale.gradients.placeholders import materialise
from purescale.pipelining.aliases import extent

_ALIGNMENT = 256  # Bytes. Some GPU kernels need aligned inputs.
_GAP = 8  # Elements, for the same reason.


class Message(NamedTuple):
    skeleton: bytes
    """The pickled value, with a number in place of each tensor."""
    tensors: Sequence[Tensor]
    wants_gradient: Sequence[bool]
    is_read_only: Sequence[bool]

    def value(self) -> Any:
        return put_together(self.skeleton, self.tensors)

    def copy_of_value(self) -> Any:
        """For users. Tensors of several types in one payload could be neither saved nor pickled."""
        return put_together(self.skeleton, [tensor.clone() for tensor in self.tensors])


def message_of(value: Any) -> Message:
    """A message whose tensors want no gradient, and are only read."""
    skeleton, tensors = take_apart(value)
    return Message(skeleton, list(map(materialise, tensors)), [False] * len(tensors), [True] * len(tensors))


def leaves_of(tree: Any) -> list[Any]:
    return optree.tree_leaves(tree)


def tensor_leaves(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(trees) if isinstance(leaf, Tensor)]


def take_apart(value: Any) -> tuple[bytes, list[Tensor]]:
    """The skeleton of a value, and its tensors, each once. Unlike a pytree, this sees into any class."""
    try:
        return _take_apart(value, pickle.Pickler)
    except (pickle.PicklingError, AttributeError):  # Its class is local, and cannot be found by name.
        return _take_apart(value, cloudpickle.Pickler)


def put_together(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpickler(skeleton, tensors).load()


def _take_apart(value: Any, pickler: type[pickle.Pickler]) -> tuple[bytes, list[Tensor]]:
    file = io.BytesIO()
    writer = _PICKLERS[pickler](file)
    writer.numbers, writer.tensors = {}, []
    writer.dump(value)
    return file.getvalue(), writer.tensors


def _number(writer: Any, value: Any) -> int | None:
    if not isinstance(value, Tensor):
        return None
    if id(value) not in writer.numbers:
        writer.numbers[id(value)] = len(writer.tensors)
        writer.tensors.append(value)
    return int(writer.numbers[id(value)])


_PICKLERS = {
    base: type("Pickler", (base,), {"persistent_id": _number})
    for base in (pickle.Pickler, cloudpickle.Pickler)
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]


class _Place(NamedTuple):
    """Where a tensor lies in the payload."""

    dtype: torch.dtype
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, payload: Tensor) -> Tensor:
        # A plain view would share its version counter with the other tensors.
        tensor = torch.empty(0, dtype=self.dtype, device=payload.device)
        return tensor.set_(
            payload.untyped_storage(), self.start // self.dtype.itemsize, self.shape, self.strides
        )


def encode(message: Message, device: torch.device, room: int) -> tuple[bytes, Tensor, int]:
    """A description for the host, a payload of at least `room` bytes on the device, and the bytes in use."""
    places: list[_Place | Tensor] = []
    size = 0
    for tensor, is_read_only in zip(message.tensors, message.is_read_only, strict=True):
        if tensor.device.type != device.type or tensor.layout != torch.strided:
            places.append(tensor.clone())
            continue
        strides = _packed_strides(tensor, keeps_gaps=not is_read_only)
        places.append(_Place(tensor.dtype, size, tuple(tensor.shape), strides))
        size += extent(tensor.shape, strides) * tensor.itemsize
        size += -size % _ALIGNMENT
    payload = torch.empty(max(size, room), dtype=torch.uint8, device=device)
    for place, tensor in zip(places, message.tensors, strict=True):
        if isinstance(place, _Place):
            place.within(payload).copy_(tensor)
    description = message.skeleton, places, message.wants_gradient, message.is_read_only
    return pickle.dumps(description), payload, size


def decode(description: bytes, payload: Tensor) -> Message:
    skeleton, places, *flags = pickle.loads(description)
    tensors = [place.within(payload) if isinstance(place, _Place) else place for place in places]
    return Message(skeleton, tensors, *flags)


def _packed_strides(tensor: Tensor, *, keeps_gaps: bool) -> tuple[int, ...]:
    """The order of dimensions is kept, as later views may depend on it.

    A slice's gaps shrink, but with `keeps_gaps` none closes: they decide whether `reshape` and `contiguous`
    give a copy, and so where a write goes.
    """
    if tensor.is_contiguous():
        return tensor.stride()
    if not keeps_gaps:
        return torch.empty_like(tensor, device="meta").stride()
    strides, packed, dense = list(tensor.stride()), 1, 1
    for dim in sorted((dim for dim, n in enumerate(tensor.shape) if n > 1), key=strides.__getitem__):
        packed += min(packed, _GAP) * (strides[dim] != dense)
        dense, strides[dim] = strides[dim] * tensor.shape[dim], packed
        packed *= tensor.shape[dim]
    return tuple(strides)
