"""A value as a spec and its tensors. The spec is JSON where that can be, and a pickle for a user's objects.

JSON holds Python's scalars and containers, torch's and NumPy's plain values, and *records*: classes that
are just their fields, as named tuples, dataclasses and Hugging Face's caches are. Reading it imports nothing,
and calls no function or constructor that the text names.
"""

import dataclasses
import io
import json
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from purescale.trees.devices import own_device
from purescale.trees.templates import attributes_of, blank, fill, items_of

_SCALARS = frozenset([type(None), bool, int, float, str])
_TORCH_KINDS = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS: dict[str, Any] = {str(x): x for x in vars(torch).values() if type(x) in _TORCH_KINDS}
_CONSTANTS |= {str(x): x for x in (..., list, dict, set, int, float)}
_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__del__"}
_BASES = (OrderedDict, dict, tuple, SimpleNamespace, object)
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# The same few specs come in every step, so each is parsed once.
_parsed = lru_cache(256)(json.JSONDecoder(object_pairs_hook=tuple).decode)


class Pickled(bytes):
    """A spec that is a pickle. It is no record, so nothing that holds one can pass for JSON."""


Spec: TypeAlias = str | Pickled
"""As text: a line that lists the modules of its records, and a line of JSON."""
_Codec: TypeAlias = tuple[Callable[[Any], Iterable[Any]], Callable[[list[Any]], Any]]
"""What gives a value's parts, and what builds it from them."""


def flatten(value: Any) -> tuple[Spec, list[Tensor]]:
    """A value's spec, and its tensors, each once. Unlike a pytree's, this sees into any class."""
    if isinstance(value, Tensor):
        return '\n{"tensor":0}', [value]
    try:
        text = to_json((writer := _JsonWriter()).write(value))
    except _NotData:
        try:
            return _pickled(value, pickle.Pickler)
        except (pickle.PicklingError, AttributeError):  # Its class is local, and cannot be found by name.
            return _pickled(value, cloudpickle.Pickler)
    return f"{' '.join(writer.modules)}\n{text}", writer.tensors


def unflatten(spec: Spec, tensors: Sequence[Tensor]) -> Any:
    if isinstance(spec, str):
        return _read(_parsed(spec.partition("\n")[2]), tensors, {})
    unpickler = _Unpickler(io.BytesIO(spec))
    unpickler.tensors = tensors
    return unpickler.load()


class _NotData(Exception):
    pass


class _JsonWriter:
    """Gives `{kind: parts}` for all but scalars. A value that comes again gets a "name" too."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.modules: dict[str, None] = {}
        # With each node its number, and its value, whose id could otherwise pass to another.
        self._seen: dict[int, tuple[dict[str, Any], int, Any]] = {}

    def write(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if seen := self._seen.get(id(value)):
            if not seen[0]:  # It holds itself.
                raise _NotData
            return seen[0] if "tensor" in seen[0] else {"same": seen[0].setdefault("name", seen[1])}
        node: dict[str, Any] = {}
        self._seen[id(value)] = node, len(self._seen), value
        if isinstance(value, Tensor):
            node["tensor"] = len(self.tensors)
            self.tensors.append(value)
        else:
            kind, parts = self._parts(value)
            node[kind] = [part if type(part) in _SCALARS else self.write(part) for part in parts]
        return node

    def _parts(self, value: Any) -> tuple[str, Iterable[Any]]:
        cls: Any = type(value)
        if cls in _PLAIN:
            return cls.__name__, _PLAIN[cls][0](value)
        if (codec := _codec_of(cls)) and not (isinstance(value, Enum) and value.name not in cls.__members__):
            return "record", [self._name(cls), *codec[0](value)]
        if (cls in _TORCH_KINDS or cls is type or value is ...) and str(value) in _CONSTANTS:
            return "constant", [str(value)]
        if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
            array = np.asarray(value)
            return "array", [array.dtype.str, array.shape if cls is np.ndarray else None, array.tobytes()]
        if isinstance(value, type) and _codec_of(value):
            return "class", [self._name(value)]
        raise _NotData

    def _name(self, cls: type) -> str:
        if _find(name := f"{cls.__module__}:{cls.__qualname__}") is not cls:
            raise _NotData
        self.modules[cls.__module__] = None
        return name


def _read(node: Any, tensors: Sequence[Tensor], named: dict[int, Any]) -> Any:
    if type(node) is not tuple:
        return node
    kind, parts = node[0]
    if kind in ("tensor", "same"):
        return tensors[parts] if kind == "tensor" else named[parts]
    value = _BUILD[kind]([_read(part, tensors, named) if type(part) is tuple else part for part in parts])
    if len(node) > 1:
        named[node[1][1]] = value
    return value


@lru_cache(256)
def _codec_of(cls: Any) -> _Codec | None:
    """None unless the class is a record."""
    if issubclass(cls, Enum):
        return lambda x: [x.name], lambda parts: cls[parts[0]]
    if cls.__module__ == "torch.return_types":
        return iter, cls
    if cls.__module__.startswith("purescale.") and hasattr(cls, "tree_unflatten"):
        return lambda x: [(flat := x.tree_flatten())[1], *flat[0]], lambda p: cls.tree_unflatten(p[0], p[1:])
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    is_cache = any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)
    # A ModelOutput's own way to pickle only keeps its fields and its items alike, as ours does.
    own = [vars(x) for x in cls.__mro__ if x not in _BASES and x.__module__ != "transformers.utils.generic"]
    has_hooks = any(_HOOKS & names.keys() or ("__new__" in names and not is_named_tuple) for names in own)
    has_fields = (is_named_tuple or is_cache or dataclasses.is_dataclass(cls)) and not has_hooks
    if has_fields or cls in (OrderedDict, Counter, defaultdict, SimpleNamespace):
        return lambda x: [attributes_of(x) or None, *items_of(x)], partial(_from_fields, cls)
    return None


def _from_fields(cls: type, parts: list[Any]) -> Any:
    attributes, *items = parts
    return fill(blank(cls, items) if issubclass(cls, tuple) else blank(cls), attributes or {}, items)


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # Looking up a lazy module's attribute imports.
    return found


def _record_class(name: str) -> tuple[type, _Codec]:
    if not isinstance(cls := _find(name), type) or (codec := _codec_of(cls)) is None:
        raise ValueError(
            f"a stage sent a {name}, which on this rank is not defined, or is not just its fields. "
            "Define or import it on every rank, before the pipeline runs"
        )
    return cls, codec


def _array(dtype: str, shape: tuple[int, ...] | None, data: bytes) -> Any:
    array = np.frombuffer(data, dtype).copy()  # It refuses a type that holds objects.
    return array[0] if shape is None else array.reshape(shape)


_PLAIN: dict[type, _Codec] = {
    **{cls: (iter, cls) for cls in (list, tuple, set, frozenset, torch.Size)},
    dict: (items_of, lambda parts: dict(zip(parts[::2], parts[1::2], strict=True))),
    deque: (lambda x: [x.maxlen, *x], lambda parts: deque(parts[1:], parts[0])),
    slice: (lambda x: [x.start, x.stop, x.step], lambda parts: slice(*parts)),
    range: (lambda x: [x.start, x.stop, x.step], lambda parts: range(*parts)),
    complex: (lambda x: [x.real, x.imag], lambda parts: complex(*parts)),
    bytes: (lambda x: [x.hex()], lambda parts: bytes.fromhex(*parts)),
    bytearray: (lambda x: [x.hex()], lambda parts: bytearray.fromhex(*parts)),
    torch.device: (lambda x: [str(x)], lambda parts: own_device(torch.device(*parts))),
    RemovableHandle: (lambda _: [], lambda _: RemovableHandle(OrderedDict())),  # The hook stays in its stage.
}
_BUILD: dict[str, Callable[[list[Any]], Any]] = {
    **{cls.__name__: build for cls, (_, build) in _PLAIN.items()},
    "record": lambda parts: _record_class(parts[0])[1][1](parts[1:]),
    "class": lambda parts: _record_class(parts[0])[0],
    "constant": lambda parts: _CONSTANTS[parts[0]],
    "array": lambda parts: _array(*parts),
}


def _pickled(value: Any, pickler: Any) -> tuple[Pickled, list[Tensor]]:
    numbers: dict[Tensor, int] = {}

    class Pickler(pickler):  # type: ignore[misc]
        def persistent_id(self, x: Any) -> int | None:
            return numbers.setdefault(x, len(numbers)) if isinstance(x, Tensor) else None

    Pickler(file := io.BytesIO()).dump(value)
    tensors = list(numbers)
    numbers.clear()  # The class lies on a cycle, and would keep them.
    return Pickled(file.getvalue()), tensors


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[Tensor]

    def persistent_load(self, number: int) -> Tensor:
        return self.tensors[number]
