"""What a clone has for a Parameter: a tensor that acts as one, and never changes the value that it was given.

Each torch function is handed the plain value, so autograd's graph is what it would be without this class.
A write goes to a copy, which is made only then, and which the weight and its views all move to.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from purescale.modules import private
from purescale.modules.autocast import IS_MIXED, widened
from purescale.modules.cells import Cell, Memory
from purescale.modules.lazy import UnitWeight
from purescale.modules.writes import with_values
from purescale.trees.mutation import may_write, written_by
from purescale.trees.private import (
    as_plain_tensors,
    break_graph,
    never_compile,
    run_when_ready,
    swap_contents,
)
from purescale.trees.split_value import whole
from purescale.trees.strides import span_of

T = TypeVar("T")
Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Weight(Tensor):
    """A weight, or a view of one. An `autograd.Function` sees the object itself, an alias of the value."""

    _cell: Cell

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (torch.compiler.is_compiling() and private.is_compiling_here()):
            return _rule_for(func)(func, args, kwargs or {})
        if _runs_eagerly(func):
            break_graph("the function may write to a weight")
        return func(*_traced(args), **{name: _traced(x) for name, x in (kwargs or {}).items()})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        (cell := self._cell).arrive()
        twin = whole(cell.value.detach()).clone().requires_grad_(cell.requires_grad)
        if cell.cls is not None:
            twin = nn.Parameter.__new__(cell.cls, twin, cell.requires_grad)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch hands this one to no `__torch_function__`."""
        return _assign(Tensor.set_, (self, *args), kwargs)

    def detach(self) -> Tensor:
        view = super().detach()
        if not torch.compiler.is_dynamo_compiling() and private.is_called_by_parameter():
            view.__class__, view._cell.cls = type(self), self._cell.cls  # type: ignore[attr-defined]
        return view

    numpy = Tensor.numpy  # Before any that the value's class has.


never_compile(Weight.__torch_function__)


def _make_own(memory: Memory) -> None:
    """Copy it, and move the weight and its views to the copy."""
    memory.require_writable()
    base, memory.is_own = memory.base.detach(), True
    flat = base.as_strided([span_of(base)], [1]).clone()
    for weight in (reference() for reference in memory.holders):
        if weight is not None and (cell := weight._cell).memory is memory:
            offset, cell.is_written = cell.value.storage_offset() - base.storage_offset(), True
            values = flat.as_strided(cell.live.shape, cell.live.stride(), offset)
            _rebind(weight, with_values(cell.live, values))


def as_parameter(value: Tensor, cls: type[nn.Parameter], requires_grad: bool) -> Tensor:
    """`value` as a Parameter of this class."""
    return _wrap(Cell(value, cls, requires_grad)) if value.layout == torch.strided else value


def read_only(path: str, value: Tensor, arrival: Callable[[], object] | None) -> Tensor:
    """For plain tensor code."""
    weight = _wrap(Cell(value, None, False))
    weight._cell.memory, weight._cell.arrivals = Memory(value, path), (arrival,) if arrival else ()
    return weight


def attributes_of(weight: Tensor) -> dict[str, Any]:
    """Those that the module gave it."""
    own = {"_cell", "_is_exposed", *vars(value_of(weight))}
    return {name: value for name, value in vars(weight).items() if name not in own}


def value_of(leaf: T) -> T:
    """A `Weight` as a plain tensor, and anything else as it is."""
    return leaf._cell.value if isinstance(leaf, Weight) else leaf  # type: ignore[return-value]


def is_touched(weight: Tensor) -> bool:
    """Whether it was written, or its flags were set."""
    return isinstance(weight, Weight) and weight._cell.is_touched


def _wrap(cell: Cell) -> Weight:
    value = cell.value
    weight: Weight = _alias(value)
    if (node := weight.grad_fn) is not None:
        run_when_ready(node)  # Or a Function's gradient would wait here until the backward pass ends.
    if isinstance(weight, UnitWeight):
        weight.expose()
    weight.__class__ = _weight_class(type(value), cell.cls)
    weight._cell = cell
    return weight


_alias = torch.ops.aten.alias.default


@cache
def _weight_class(base: type, cls: type | None) -> type[Weight]:
    """It goes by the name of the class that the module expects."""
    bases = [x for x in dict.fromkeys((cls, base)) if x not in (None, Tensor)]
    return type((cls or Tensor).__name__, (Weight, *filter(None, bases)), {})


def _rebind(weight: Weight, live: Tensor) -> None:
    """Give it another value. What autograd has saved keeps the old one."""
    cell, attributes = weight._cell, attributes_of(weight)
    old = Cell(cell.value, cell.cls, cell.requires_grad)
    cell.live, cell.value, cell.is_touched = live, live.detach() if cell.is_off else live, True
    with torch.enable_grad():
        other = _wrap(cell)
    swap_contents(weight, other)
    vars(weight).update(attributes)
    other._cell = old


def _memory_of(weight: Weight) -> Memory:
    if (cell := weight._cell).memory is None:
        cell.memory = Memory(cell.value)
        cell.memory.holders.append(weakref.ref(weight))
    return cell.memory


def _values(items: Any, cells: list[Cell]) -> list[Any]:
    values = list(items)
    for place, item in enumerate(values):
        if isinstance(item, Weight):
            cells.append(cell := item._cell)
            values[place], cell.is_used = cell.value, True
            if cell.arrivals:
                cell.arrive()
        elif type(item) in (list, tuple):
            values[place] = type(item)(_values(item, cells))
    return values


def _traced(value: Any) -> Any:
    return type(value)([_traced(x) for x in value]) if type(value) in (list, tuple) else value_of(value)


def _compute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs and not _MAY_WRITE.isdisjoint(kwargs):
        _own_written(func, args, kwargs)
    cells: list[Cell] = []
    keywords = dict(zip(kwargs, _values(kwargs.values(), cells), strict=True)) if kwargs else kwargs
    values = _values(args, cells)
    if not cells:  # It lies in some other container, and stands for itself.
        with as_plain_tensors():
            return func(*args, **kwargs)
    try:
        result = func(*values, **keywords)
    except RuntimeError as error:
        is_written = any(isinstance(x, Weight) for x in written_by(func, args, kwargs))
        if type(error) is not RuntimeError or is_written or not IS_MIXED.get():
            raise
        # A kernel that autocast leaves alone may take one type only. There the weight would be float32.
        wide = [widened(x) if isinstance(arg, Weight) else x for arg, x in zip(args, values, strict=True)]
        result = func(*wide, **keywords)
    if not args or not isinstance(args[0], Weight):
        return result
    if type(result) in (list, tuple):
        return type(result)(_guarded(x, args[0]) for x in result)
    return _guarded(result, args[0])


_MAY_WRITE = frozenset({"out", "inplace", "max_norm", "momentum"})


def _guarded(result: Any, source: Weight) -> Any:
    """A view must not be a way around the copy."""
    value = source._cell.value
    if result is value:
        return source
    if isinstance(result, UnitWeight):
        result.expose()
    return (
        _view(result, source) if isinstance(result, Tensor) and private.is_view_of(result, value) else result
    )


def _view(value: Tensor, source: Weight) -> Weight:
    view = _wrap(Cell(value, None, False))
    view._cell.memory = memory = _memory_of(source)
    view._cell.arrivals = source._cell.arrivals
    memory.holders.append(weakref.ref(view))
    return view


def _own_written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for target in written_by(func, args, kwargs):
        if isinstance(target, Weight) and not (memory := _memory_of(target)).is_own:
            target._cell.arrive()
            _make_own(memory)


def _write(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _own_written(func, args, kwargs)
    return _compute(func, args, kwargs)


def _describe(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*map(value_of, args), **kwargs)


def _detach(_: Any, args: tuple[Any, ...], __: dict[str, Any]) -> Weight:
    return _view(args[0]._cell.value.detach(), args[0])


def _assign(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`weight.data = values`, and `weight.set_(values)`."""
    weight, values = args[0], args[-1]
    if not isinstance(weight, Weight) or not isinstance(values, Tensor) or len(args) != 2:
        return _write(func, args, kwargs)
    _memory_of(weight).require_writable()
    if values is not weight:
        cell = weight._cell
        cell.is_written = True
        cell.memory, cell.arrivals = None, ()
        if isinstance(values, Weight):
            cell.memory, cell.arrivals = _memory_of(values), values._cell.arrivals
        _rebind(weight, with_values(cell.live, value_of(values)))
        _memory_of(weight).holders.append(weakref.ref(weight))
    return weight


def _toggle(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Weight:
    weight: Weight = args[0]
    cell, flag = weight._cell, bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    cell.note_toggle()
    if cell.cls is None:
        _rebind(weight, cell.value.requires_grad_(flag))
    elif flag != cell.requires_grad:
        cell.requires_grad, cell.is_off = flag, not flag
        needs_leaf = flag and not cell.live.requires_grad
        _rebind(weight, cell.live.detach().requires_grad_() if needs_leaf else cell.live)
    return weight


def _requires_grad(_: Any, args: tuple[Any, ...], __: dict[str, Any]) -> bool:
    cell: Cell = args[0]._cell
    return cell.value.requires_grad if cell.cls is None else cell.requires_grad


def _as_leaf(func: Any, args: tuple[Any, ...], _: dict[str, Any]) -> Any:
    """A Parameter has no history, and torch's containers refuse one that shows any."""
    cell = args[0]._cell
    return func(cell.value if cell.cls is None else torch.empty(0, device="cpu", requires_grad=True))


def _register_hook(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On a Parameter's given tensor, a hook would outlast the call. Any other's must see earlier uses too."""
    if (weight := args[0])._cell.cls is not None:
        with torch.enable_grad():
            _rebind(weight, _alias(weight._cell.live))
    live = weight._cell.live
    return func(live if live.requires_grad else torch.empty(0, requires_grad=True), *args[1:], **kwargs)


def _origin(weight: Weight) -> int:
    """Where the weight begins, in a buffer that it shares with others."""
    memory = _memory_of(weight)
    return 0 if memory.is_own else int(memory.base.storage_offset())


def _storage_offset(func: Any, args: tuple[Any, ...], _: dict[str, Any]) -> Any:
    return func(args[0]._cell.value) - _origin(args[0])


def _as_strided(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = dict(zip(("input", "size", "stride", "storage_offset"), args, strict=False)) | kwargs
    weight, offset = named["input"], named.get("storage_offset")
    offset = None if offset is None else offset + _origin(weight)
    return _compute(func, (weight, named["size"], named["stride"], offset), {})


def _numpy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Nothing would see a write to the array, so it is of a copy."""
    args[0]._cell.arrive()
    if (memory := _memory_of(args[0])).read_only is not None:
        return func(value_of(args[0]).clone(), *args[1:], **kwargs)
    if not memory.is_own:
        _make_own(memory)
    return _describe(func, args, kwargs)


_GET = {name: x.__get__ for name, x in inspect.getmembers(Tensor, inspect.isgetsetdescriptor)}
_SET = {name: getattr(Tensor, name).__set__ for name in ("data", "requires_grad")}
_FUNCTIONS: dict[Rule, list[Any]] = {
    _describe: [
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__),
        *map(_GET.get, ("shape", "dtype", "device", "ndim", private.VIEW_BASE)),
    ],
    _detach: [Tensor.detach, torch.detach, _GET["data"]],
    _assign: [_SET["data"]],
    _toggle: [Tensor.requires_grad_, _SET["requires_grad"]],
    _requires_grad: [_GET["requires_grad"]],
    _as_leaf: [Tensor.retain_grad, _GET["is_leaf"], _GET["grad"], _GET["grad_fn"]],
    _register_hook: [Tensor.register_hook],
    _storage_offset: [Tensor.storage_offset],
    _as_strided: [Tensor.as_strided, torch.as_strided],
    _numpy: [Tensor.numpy, Tensor.__array__],
}
_RULES = {func: rule for rule, funcs in _FUNCTIONS.items() for func in funcs}


@private.decided_while_compiling
def _runs_eagerly(func: Any) -> bool:
    return may_write(func) or func in (_GET["data"], _SET["data"])


@lru_cache(4096)
def _rule_for(func: Any) -> Rule:
    return _RULES.get(func) or (_write if may_write(func) else _compute)


def sets_flags(func: Any, args: Any) -> bool:
    """Whether a call reads or sets what a Parameter has besides its values."""
    is_parameter = bool(args) and isinstance(args[0], Weight) and args[0]._cell.cls is not None
    return is_parameter and _RULES.get(func) in (_toggle, _requires_grad, _as_leaf, _register_hook)
