"""What stages hand each other: any Python value, with its tensors set apart."""

import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purescale.pipelining.serialization import Pickled, Spec, flatten, to_json, unflatten
from purescale.trees.devices import to_device
from purescale.trees.dtypes import dtype_named, name_of
from purescale.trees.strides import span_of
from purescale.zero.lazy_weights import materialise

_ALIGNMENT = 256  # Bytes. Some GPU kernels need aligned inputs.
_GAP = 8  # Elements, for the same reason.
_LARGEST_ITEM = 16
_PARTS = {"jagged": ("values", "offsets", "lengths"), "sparse_coo": ("indices", "values")}
_PARTS |= dict.fromkeys(["sparse_csr", "sparse_bsr"], ("crow_indices", "col_indices", "values"))
_PARTS |= dict.fromkeys(["sparse_csc", "sparse_bsc"], ("ccol_indices", "row_indices", "values"))


class StageMessage(NamedTuple):
    spec: Spec
    tensors: Sequence[Tensor]
    wants_gradient: Sequence[bool]
    is_read_only: Sequence[bool]
    shardings: Sequence[Any] = ()
    """On the tensor and context axes, what each tensor is a part of, if anything."""

    def value(self, *, copy: bool = False) -> Any:
        """Users get a copy, as tensors of several types in one payload could be neither saved nor pickled."""
        return unflatten(self.spec, [tensor.clone() for tensor in self.tensors] if copy else self.tensors)


VOID = StageMessage(flatten(None)[0], [], [], [])
"""It stands for an activation or a gradient that was not computed, in a call that will be run again."""


def message_of(value: Any) -> StageMessage:
    """A message whose tensors want no gradient, and are only read."""
    spec, tensors = flatten(value)
    return StageMessage(spec, list(map(materialise, tensors)), [False] * len(tensors), [True] * len(tensors))


def encode(message: StageMessage, device: torch.device, room: int) -> tuple[bytes, Tensor, int]:
    """A description for the host, a payload of at least `room` bytes on the device, and the bytes in use.

    The description is a line of JSON, the values of the tensors that are not on the device, and any pickle.
    """
    places: list[tuple[Any, ...]] = []
    numbers: dict[Tensor, int] = {}  # Jagged tensors go together only if their offsets are one tensor.
    sizes = [0, 0]  # In the payload, and in the description.

    def place(x: Tensor, keeps_gaps: bool = False) -> int:
        if numbers.setdefault(x, len(places)) == len(places):
            is_off, like = x.device.type != device.type, _packed(x, keeps_gaps=keeps_gaps)
            places.append((name_of(x.dtype), sizes[is_off], x.shape, like.stride(), str(x.device) * is_off))
            sizes[is_off] += 0 if x.is_meta else span_of(like) * x.itemsize
            sizes[is_off] += -sizes[is_off] % (_LARGEST_ITEM if is_off else _ALIGNMENT)
        return numbers[x]

    tensors = [
        place(x, not is_read_only) if x.layout == torch.strided else _in_parts(x, place)
        for x, is_read_only in zip(message.tensors, message.is_read_only, strict=True)
    ]
    payload, others = torch.empty(max(sizes[0], room), dtype=torch.uint8, device=device), bytearray(sizes[1])
    for target, tensor in zip(_views(places, payload, others), numbers, strict=True):
        target.copy_(tensor)
    text, pickle = (None, message.spec) if isinstance(message.spec, Pickled) else (message.spec, b"")
    head = to_json([text, len(others), places, tensors, *message[2:]])
    return b"".join([head.encode(), b"\n", others, pickle]), payload, sizes[0]


def decode(description: bytes, payload: Tensor, takes_objects: bool) -> StageMessage | None:
    """The message, or None if it is a pickle and no objects are taken."""
    head, _, rest = description.partition(b"\n")
    text, length, places, tensors, *flags = json.loads(head.decode())
    if text is None and not takes_objects:
        return None
    for module in text.partition("\n")[0].split() if text and takes_objects else ():
        importlib.import_module(module)
    views = zip(_views(places, payload, bytearray(rest[:length])), places, strict=True)
    dense = [to_device(x, torch.device(where), copy=True) if where else x for x, (*_, where) in views]
    tensors = [dense[x] if type(x) is int else _joined(dense, *x) for x in tensors]
    return StageMessage(Pickled(rest[length:]) if text is None else text, tensors, *flags)


def _views(places: Sequence[Sequence[Any]], payload: Tensor, others: bytearray) -> Iterator[Tensor]:
    """The tensors that lie at these places: in the payload or, for those of another device, in `others`."""
    on_host = torch.frombuffer(others, dtype=torch.uint8) if others else None
    for name, start, shape, strides, where in places:
        dtype, memory = dtype_named(name), on_host if where else payload
        if memory is None or where == "meta":
            yield torch.empty_strided(shape, strides, dtype=dtype, device=where)
        else:
            # A plain view would share its version counter with the other tensors.
            tensor = torch.empty(0, dtype=dtype, device=memory.device)
            yield tensor.set_(memory.untyped_storage(), start // dtype.itemsize, shape, strides)


def _in_parts(x: Any, place: Callable[[Tensor], int]) -> tuple[Any, ...]:
    """A sparse or jagged tensor, as `_joined` takes it: its layout, shape or jagged dim, and parts."""
    layout, x = str(x.layout).removeprefix("torch."), x.coalesce() if x.is_sparse else x
    about = next(n for n, size in enumerate(x.shape) if not isinstance(size, int)) if x.is_nested else x.shape
    parts = [getattr(x, name)() for name in _PARTS[layout]]
    return layout, about, *(place(part) for part in parts if part is not None)


def _joined(dense: Sequence[Tensor], name: str, about: Any, *numbers: int) -> Tensor:
    layout, parts = vars(torch)[name], list[Any](dense[number] for number in numbers)
    if layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(*parts, jagged_dim=about)  # type: ignore[misc]
    # Indices are checked only where that costs no wait for a device.
    options: dict[str, Any] = {"size": about, "check_invariants": parts[0].is_cpu}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=True, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _packed(tensor: Tensor, *, keeps_gaps: bool) -> Tensor:
    """One with the strides to send it in. The order of dimensions is kept, as later views may depend on it.

    A slice's gaps shrink, but with `keeps_gaps` none closes: they decide whether `reshape` and `contiguous`
    give a copy, and so where a write goes.
    """
    if tensor.is_contiguous():
        return tensor
    if not keeps_gaps:
        return torch.empty_like(tensor, device="meta")
    strides, packed, dense = list(tensor.stride()), 1, 1
    for dim in sorted((dim for dim, n in enumerate(tensor.shape) if n > 1), key=strides.__getitem__):
        packed += min(packed, _GAP) * (strides[dim] != dense)
        dense, strides[dim] = strides[dim] * tensor.shape[dim], packed
        packed *= tensor.shape[dim]
    return torch.empty_strided(tensor.shape, strides, device="meta")
