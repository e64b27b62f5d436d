"""Rebuilding Python objects around other tensors and modules.

A pytree stops at anything unregistered. Weights also hide in bound methods, partials, closures, weak
references and plain objects, and a copy that missed one would compute with the wrong values. `deepcopy` and
pickle pass over closures and weak references, run a class's own hooks, and copy what needs no copy.
"""

import enum
import logging
import types
import weakref
from array import ArrayType
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from purescale.trees.outline import join
from purescale.trees.params import Structure

ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
WRITABLE_ARRAYS = (np.ndarray, bytearray, ArrayType)


class Opaque:
    """A base for objects that templates share, and never look into."""


_NEVER_OPENED = (type, ModuleType, Tensor, enum.Enum, logging.Logger, torch.fx.Graph, Structure, Opaque)


class _Recipe(NamedTuple):
    """`make(*parts)` gives the object. One that can lie on a cycle is made empty, then given to `finish`."""

    make: Callable[..., Any]
    parts: list[Any]
    finish: Callable[[Any, list[Any]], None] | None = None


class _Link(int):
    """The number of a part that is rebuilt. The holes come first."""


class Template(Opaque):
    """An object with holes. It refers neither to what was in them, nor to anything that led there."""

    def __init__(self, root: Any, recipes: dict[_Link, _Recipe]) -> None:
        self._root, self._recipes = root, recipes

    def fill(self, values: Iterable[Any]) -> Any:
        """A new object with these values in the holes. It shares whatever leads to no hole."""
        return self._build(self._root, dict(enumerate(values))) if type(self._root) is _Link else self._root

    def _build(self, link: _Link, built: dict[int, Any]) -> Any:
        if link not in built:
            make, parts, finish = self._recipes[link]
            if finish:
                built[link] = make()
            parts = [self._build(part, built) if type(part) is _Link else part for part in parts]
            if finish:
                finish(built[link], parts)
            elif link not in built:
                built[link] = make(*parts)
        return built[link]


class Survey:
    """All that `root` refers to, as far as its holes: by default, tensors. `reached` has it all by id.

    It looks only into what `opens` accepts. What `is_copied` accepts is rebuilt even if it leads to no hole.
    """

    def __init__(
        self,
        root: Any,
        is_hole: Callable[[Any], bool] = lambda x: isinstance(x, Tensor),
        *,
        opens: Callable[[Any], bool] = lambda _: True,
        is_copied: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self.holes: list[Any] = []
        self.reached = {id(root): root}
        self._recipes: dict[int, _Recipe] = {}
        self._names: dict[int, dict[int, str]] = {}
        holders: dict[int, list[int]] = defaultdict(list)
        queue, copied = [root], []
        for value in queue:
            if is_hole(value):
                self.holes.append(value)
            elif opens(value) and (recipe := _take_apart(value) or (is_copied(value) and _snapshot(value))):
                self._recipes[holder := id(value)] = recipe
                copied += [holder] if is_copied(value) else []
                for part in recipe.parts:
                    if type(part) not in ATOMS or type(part) is bytes:  # A batch's may hold rows.
                        holders[identity := id(part)].append(holder)
                        if identity not in self.reached:
                            self.reached[identity] = part
                            queue.append(part)
        self._links: dict[int, _Link] = {}
        for identity in (rebuilt := [*map(id, self.holes), *copied]):
            if identity not in self._links:
                self._links[identity] = _Link(len(self._links))
                rebuilt += holders[identity]
        self._root, self._holders = root, holders

    def holder_of(self, value: Any) -> Any:
        """What refers to `value` on the shortest way from the root, which itself has None."""
        return None if value is self._root else self.reached[self._holders[id(value)][0]]

    def depth_of(self, value: Any) -> int:
        return 0 if (holder := self.holder_of(value)) is None else 1 + self.depth_of(holder)

    def path_to(self, value: Any) -> str:
        """The keys, positions and attributes on that way, joined by dots."""
        if (holder := self.holder_of(value)) is None:
            return ""
        if id(holder) not in self._names:
            self._names[id(holder)] = _names_of_parts(holder)
        return join(self.path_to(holder), self._names[id(holder)].get(id(value), ""))

    def is_rebuilt(self, value: Any) -> bool:
        return id(value) in self._links

    def template(self) -> Template:
        links, recipes = self._links, {}
        for identity, link in list(links.items())[len(self.holes) :]:
            make, parts, finish = self._recipes[identity]
            recipes[link] = _Recipe(make, list(map(links.get, map(id, parts), parts)), finish)
        return Template(links.get(id(self._root), self._root), recipes)

    def map(self, fn: Callable[[Any], Any]) -> Any:
        """The root with `fn(hole)` in each hole."""
        return self.template().fill(map(fn, self.holes))


def _names_of_parts(holder: Any) -> dict[int, str]:
    items = items_of(holder)
    names = items[::2] if isinstance(holder, dict) else getattr(holder, "_fields", range(len(items)))
    named = zip(names, items[1::2] if isinstance(holder, dict) else items, strict=False)
    return {id(part): str(name) for name, part in (*attributes_of(holder).items(), *named)}


def _snapshot(value: Any) -> _Recipe | None:
    return _Recipe(partial(copy, copy(value)), []) if type(value) in WRITABLE_ARRAYS else None


def _take_apart(value: Any) -> _Recipe | None:
    cls: Any = type(value)
    if cls in ATOMS or isinstance(value, _NEVER_OPENED):
        return None
    if cls is list:
        return _Recipe(list, list(value), list.extend)
    if isinstance(value, tuple | set | frozenset):
        return _Recipe(partial(_collect, tuple if cls is _Global else cls), list(value))
    if cls is MappingProxyType:
        return _Recipe(partial(_make, "MappingProxyType"), [dict(value)])
    if cls is MethodType:
        return _Recipe(partial(_make, "MethodType"), [value.__func__, value.__self__])
    if cls is partial:
        return _Recipe(_make_partial, [value.func, value.args, value.keywords, vars(value)])
    if issubclass(cls, weakref.ref) and cls is not weakref.KeyedRef:
        return _Recipe(partial(_make_reference, cls), [value()])
    if cls in weakref.ProxyTypes:
        return _Recipe(weakref.proxy, [value.__repr__.__self__])
    if cls is CellType:
        with suppress(ValueError):  # The cell is empty.
            return _Recipe(CellType, [value.cell_contents], _fill_cell)
        return None
    if cls is FunctionType:
        return _take_function_apart(value)
    if cls.__module__.startswith("purescale.comm."):
        return None  # A copy of a backend would fall out of step with the other ranks.
    attributes, make = attributes_of(value), partial(blank, cls)
    if not attributes and not isinstance(value, dict | list | deque | types.SimpleNamespace):
        return None
    if attributes and isinstance(value, dict) and getattr(value, "__dict__", None) is value:
        attributes, make = {}, partial(_make_attribute_dict, cls)
    elif cls is deque:
        make = partial(deque, maxlen=value.maxlen)
    return _Recipe(make, [*attributes.values(), *items_of(value)], partial(_fill_object, tuple(attributes)))


class _Global(NamedTuple):
    """A global that may lead to a hole. If it does, it is rebuilt as a plain tuple."""

    name: str
    value: Any


class _Scope(NamedTuple):
    """A function's live globals. Only those in `names` are pickled."""

    values: dict[str, Any]
    names: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Scope, ({name: self.values[name] for name in self.names if name in self.values}, self.names)


def _take_function_apart(function: FunctionType) -> _Recipe:
    scope, names = function.__globals__, dict.fromkeys(("__name__", *names_in(function.__code__)))
    # Following other globals would lead through whole libraries.
    followed = [n for n in names if issubclass(type(scope.get(n)), nn.Module | Tensor | MethodType | partial)]
    make = partial(_make_function, function.__code__, _Scope(scope, [n for n in names if n not in followed]))
    found = [_Global(name, scope[name]) for name in followed]
    return _Recipe(
        make, [found, function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    )


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _make_attribute_dict(cls: Any) -> Any:
    """A dict whose items are its attributes, by `self.__dict__ = self`."""
    value = blank(cls)
    object.__setattr__(value, "__dict__", value)
    return value


def _fill_object(names: tuple[str, ...], value: Any, parts: list[Any]) -> None:
    fill(value, dict(zip(names, parts, strict=False)), parts[len(names) :])


def _collect(cls: Any, *items: Any) -> Any:
    return blank(cls, items) if issubclass(cls, tuple) else cls(items)


def _make(name: str, *parts: Any) -> Any:
    """A template may be pickled, and some of the `types` cannot be."""
    return getattr(types, name)(*parts)


def _make_reference(cls: Any, target: Any) -> Any:
    return None if target is None else cls(target)


def _make_partial(function: Any, args: Any, keywords: Any, attributes: dict[str, Any]) -> Any:
    return fill(partial(function, *args, **keywords), attributes, [])


def _fill_cell(cell: CellType, parts: list[Any]) -> None:
    cell.cell_contents = parts[0]


def _make_function(code: CodeType, scope: _Scope, *parts: Any) -> Any:
    found, closure, defaults, keyword_defaults, attributes = parts
    rebound = dict(pair for pair in found if type(pair) is tuple or pair.name not in scope.values)
    # With a copy, what the function writes to its globals is lost. torch.compile keeps its code there.
    made = FunctionType(code, scope.values | rebound if rebound else scope.values, None, defaults, closure)
    made.__kwdefaults__ = keyword_defaults
    return fill(made, attributes, [])


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    cls: Any = type(value)
    attributes = dict(vars(value)) if cls.__dictoffset__ else {}
    for name in _slots_of(cls):
        if hasattr(value, name):
            attributes[name] = getattr(value, name)
    return attributes


def items_of(value: Any) -> list[Any]:
    """A container's. A dict's keys and values come in turn."""
    if isinstance(value, dict):
        return [part for item in _dict_base(value).items(value) for part in item]
    return list(value) if isinstance(value, list | deque | tuple) else []


def blank(cls: Any, *items: Any) -> Any:
    """An instance to `fill`. A tuple must be given its items now."""
    try:
        return _builtin_base(cls).__new__(cls, *items)
    except TypeError:
        raise TypeError(
            f"a {cls.__qualname__} refers to the model's weights, and cannot be copied to give it others. "
            "Have it take the module as an argument instead"
        ) from None


def fill(value: Any, attributes: dict[str, Any], items: list[Any]) -> Any:
    cls: Any = type(value)
    if slots := _slots_of(cls):
        for name in attributes.keys() & slots:
            object.__setattr__(value, name, attributes[name])
        attributes = {name: x for name, x in attributes.items() if name not in slots}
    if attributes:
        vars(value).update(attributes)
    if isinstance(value, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):
            _dict_base(value).__setitem__(value, key, item)
    elif isinstance(value, list | deque):
        value.extend(items)
    return value


def _dict_base(value: Any) -> Any:
    return OrderedDict if isinstance(value, OrderedDict) else dict


@cache
def _slots_of(cls: type) -> tuple[str, ...]:
    declaring = [base for base in cls.__mro__ if "__slots__" in vars(base) or base is defaultdict]
    return tuple(k for base in declaring for k, v in vars(base).items() if type(v) is MemberDescriptorType)


@cache
def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))
