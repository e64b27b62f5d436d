"""One batch, of any type, taken apart into the arrays that it holds."""

import marshal
from array import ArrayType
from collections import deque
from collections.abc import Callable, Iterable, KeysView, Sequence, ValuesView
from functools import cached_property, partial
from operator import add, eq, getitem
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, SupportsIndex
from zlib import crc32

import numpy as np
import optree
import torch
from torch import Tensor, nn

from purescale.comm.scope import LOSS_SCOPE
from purescale.gradients.batches.arrays import Mover, as_tensor, count_rows, is_array, take_rows, tensors_of
from purescale.gradients.batches.microbatches import Microbatches
from purescale.modules.weights import value_of
from purescale.trees.outline import PyTree
from purescale.trees.templates import Opaque, Survey

CUT_IT_YOURSELF = "Cut it yourself, and pass ps.Microbatches([first, second]) as the batch"
_CLOSED = (nn.Module, FunctionType, MethodType, partial, PurePath, Opaque)  # They hold no rows.
BYTES = (bytes, bytearray, memoryview)
_LISTS = (list, deque, range, ArrayType, ValuesView, KeysView, *BYTES)
_PLAIN = {str, bytes, int, float, bool}
_MOST_FIELDS = 6


class Batch:
    """A batch, which can be rebuilt as the type that it was around some of its rows, or on another device.

    Arrays say how many rows there are. A list does not: it may hold rows, fields or settings.

    Attributes:
        rows: Their number, unless there is a `doubt`. A batch with nothing that has a length is one row.
        doubt: Why that number cannot be told, if it cannot.
        may_be_empty: Whether its arrays have no rows, but its plain lists may: texts, say, with no boxes.
        plain_lists: Those that hold something, but no array.
        lists_like_rows: Those of them that have items for each row, by design or by chance.
        like_lists: By their depth, the lists of like arrays that may have an item for each row.
        items: If all arrays lie in such lists, their length. Were they fields, all ranks would have as many.
    """

    def __init__(self, value: PyTree) -> None:
        self.value, self._survey = value, (survey := _survey(value))
        parts = [x for x in survey.reached.values() if not isinstance(x, _CLOSED)]
        if Microbatches in map(type, parts):
            raise ValueError(f"ps.Microbatches must be the whole batch, not a part of it. {CUT_IT_YOURSELF}")
        self._arrays = [
            as_tensor(x) if isinstance(survey.holder_of(x), dict | list | tuple | None) else x
            for x in survey.holes
        ]
        counts = {id(x): n for x in survey.holes if (n := count_rows(x)) is not None}
        self.has_arrays = bool(counts)
        self.wants_gradient = any(getattr(x, "requires_grad", False) for x in self._arrays)
        lists: list[Any] = [x for x in parts if isinstance(x, _LISTS) or type(x) is tuple]
        self.plain_lists = [x for x in lists if len(x) and not (survey.is_rebuilt(x) and _arrays_in(x))]
        self.may_be_empty = bool(counts and self.plain_lists) and not any(counts.values())
        is_empty = not self.plain_lists if counts else not self._arrays and _is_hollow(parts, lists)
        self.rows = rows = next(filter(None, counts.values()), int(not is_empty))
        self.lists_like_rows = [x for x in self.plain_lists if rows > 1 and _fits(x, rows)]

        self._alike = [x for x in lists if survey.is_rebuilt(x) and len(set(map(_form, x))) == 1]
        listed = set(map(id, _arrays_in(self._alike) if self._alike else ()))
        lengths = {count for array, count in counts.items() if array not in listed}
        self.items = sum(map(len, self._alike)) if listed and not lengths else 0
        self.like_lists: dict[int, list[Sequence[Any]]] = {}
        for items in self._alike:
            if not lengths or len(items) in lengths:
                self.like_lists.setdefault(survey.depth_of(items), []).append(items)
        self.doubt = self._doubt(counts, self.plain_lists or lists) if rows else None

    def _doubt(self, counts: dict[int, int], lists: list[Any]) -> str | None:
        if lists and not any(counts.values()):
            return f"{self._name(lists[0])} is a list, with no rows of a tensor beside it"
        if len(by_count := {n: self._survey.reached[x] for x, n in reversed(counts.items())}) > 1:
            first, (count, other) = by_count.pop(self.rows), by_count.popitem()
            return (
                f"{self._name(first)} has {self.rows} rows and its {self._survey.path_to(other)!r} has "
                f"{count} (close over a tensor that all rows share)"
            )
        long = [x for alike in self.like_lists.values() for x in alike if len(x) > _MOST_FIELDS]
        return self.rows_or_fields(long[0]) if long else None

    def rows_or_fields(self, items: Sequence[Any] = ()) -> str:
        items = items or self._alike[0]
        return (
            f"{self._name(items)} is a list of {len(items)} like items, which may be rows or fields "
            "(put fields in a dict)"
        )

    def tensors(self) -> list[tuple[str, Tensor]]:
        """With their paths, and in the order of those."""
        pairs = zip(map(self._survey.path_to, self._survey.holes), map(as_tensor, self._arrays), strict=True)
        return [(path, x) for path, array in sorted(pairs, key=lambda p: p[0]) for x in tensors_of(array)]

    def list_checksums(self) -> list[int]:
        """Of the texts and numbers in each outermost plain list or array of texts, alike on any rank."""
        plain = {id(x): x for x in self.plain_lists if type(x) in (list, tuple)}
        lists: list[Any] = [x for x in plain.values() if id(self._survey.holder_of(x)) not in plain]
        lists += [x.tolist() for x in self._arrays if isinstance(x, np.ndarray) and x.dtype.kind in "OSU"]
        values = ([x for x in optree.tree_leaves(items) if type(x) in _PLAIN] for items in lists)
        # Later versions of the format also tell which equal values are one object.
        return sorted(crc32(marshal.dumps(each, 2)) for each in values)

    def whole(self, device: torch.device | None = None, *, copy: bool = False) -> PyTree:
        return _filled(self._survey, map(Mover(device, copy=copy), self._arrays))

    def take(self, start: int, stop: int, device: torch.device, *, copy: bool = False) -> PyTree:
        """These rows. A loss that reads a list which may not be rows is refused."""
        scope, move = LOSS_SCOPE.get() if stop else None, Mover(device, copy=copy)
        offsets: dict[int, Tensor] = {}
        arrays = [x if count_rows(x) is None else take_rows(x, start, stop, offsets) for x in self._arrays]
        values = dict(zip(map(id, self._survey.holes), map(move, arrays), strict=True))
        for items in self.lists_like_rows:
            width, sliced = len(items) // self.rows, isinstance(items, (list, tuple, *BYTES))
            part = (items if sliced else list(items))[start * width : stop * width]
            # A fast tokenizer's notes on each row are known to be that.
            if scope is not None and type(next(iter(items))).__module__ != "tokenizers":
                part = WatchedList(part, partial(setattr, scope, "problem", self.misread(items)))
            values[id(items)] = part
        return _filled(self._cutting, [values[id(hole)] for hole in self._cutting.holes])

    @cached_property
    def _cutting(self) -> Survey:
        return _survey(self.value, self.lists_like_rows) if self.lists_like_rows else self._survey

    def misread(self, items: Sequence[Any]) -> str:
        array = (
            "frombuffer(items, np.uint8).reshape(rows, -1)" if isinstance(items, BYTES) else "array(items)"
        )
        return (
            f"the loss read {self._name(items)}, a {type(items).__name__} of {len(items)} items beside "
            f"{self.rows} rows, so it cannot be told whether to cut it. If it has items for each row, pass "
            f"np.{array} in its place; if not, close over it. Or: {CUT_IT_YOURSELF}"
        )

    def _name(self, value: Any) -> str:
        return "the batch" if value is self.value else f"the batch's {self._survey.path_to(value)!r}"


def batch_tensors(batch: PyTree) -> list[Tensor]:
    return [x for array in _survey(batch).holes for x in tensors_of(array)]


def repeat_rows(
    value: Any, rows: int, times: int, lists: Sequence[Any] = (), *, kept: Iterable[Tensor] = ()
) -> tuple[Any, list[Any]]:
    """A copy in which `lists`, and all else that is `rows` long, is repeated; and what those lists became."""
    plain = [x for x in Batch(value).plain_lists if len(x) == rows and type(x) in (list, tuple)]
    survey, same, copy = _survey(value, [*lists, *plain]), set(map(id, kept)), Mover(None, copy=True)

    def repeated(x: Any) -> Any:
        if not is_array(x):
            return type(x)(Batch(item).whole(copy=True) for _ in range(times) for item in x)
        if times > 1 and count_rows(x) == rows and isinstance(x, Tensor | np.ndarray):
            return torch.cat([x] * times) if isinstance(x, Tensor) else np.concatenate([x] * times)
        return copy(x)

    made = {id(x): x if id(value_of(x)) in same else repeated(x) for x in survey.holes}
    return survey.template().fill(list(made.values())), [made[id(x)] for x in lists if id(x) in made]


def _survey(value: Any, lists: Sequence[Any] = ()) -> Survey:
    """Its holes are the arrays, and these lists."""
    ids = set(map(id, lists))
    is_hole = (lambda x: id(x) in ids or is_array(x)) if ids else is_array
    return Survey(value, is_hole, opens=lambda x: not isinstance(x, _CLOSED))


def _is_hollow(parts: list[Any], lists: list[Any]) -> bool:
    """Whether it has an empty list, and no value that may be a row, such as a text beside its tags."""
    fields = (x if isinstance(x, dict) else getattr(x, "__dict__", {}) for x in parts)
    return (
        not all(map(len, lists))
        and all(isinstance(x, list | tuple | dict) for items in lists for x in items)
        and not any(isinstance(x, str | bytes | int | float) for named in fields for x in named.values())
    )


def _fits(items: Sequence[Any], rows: int) -> bool:
    """A row may have several bytes."""
    return len(items) == rows or (isinstance(items, BYTES) and not len(items) % rows)


def _arrays_in(value: Any) -> list[Any]:
    return [x for x in _survey(value).holes if count_rows(x) is not None]


def _form(item: Any) -> tuple[Any, ...]:
    return type(item), *((getattr(x, "dtype", None), getattr(x, "ndim", None)) for x in _arrays_in(item))


def _filled(survey: Survey, values: Iterable[Any]) -> PyTree:
    # Even the dicts and lists with no array in them are new, since a loss may pop from them.
    return optree.tree_map(lambda leaf: leaf, survey.template().fill(list(values)))


def _reading(operation: Callable[..., Any]) -> Any:
    return lambda watched, *others: operation(watched._read(), *others)


class WatchedList(Opaque, Sequence[Any]):
    """Passes for a list, a tuple or bytes. A subclass of list could be read from C unseen."""

    def __init__(self, items: Any, on_read: Callable[[], None]) -> None:
        self._items, self._on_read = items, on_read

    def _read(self) -> Any:
        self._on_read()
        return self._items

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._items)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._items, name):
            raise AttributeError(name)
        return getattr(self._read(), name)

    __len__, __getitem__, __repr__ = _reading(len), _reading(getitem), _reading(repr)
    __eq__, __add__, __radd__ = _reading(eq), _reading(add), _reading(lambda items, other: other + items)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return type(self._items), (self._read(),)
