"""A clone's tables of parameters. One is filled when code looks into it, which spares most of the work."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules.autocast import widened
from purescale.modules.private import is_compiler_running
from purescale.modules.weights import Weight
from purescale.trees.devices import outside_inference_mode

_NORMS = nn.LayerNorm, nn.RMSNorm, nn.GroupNorm
STOCK_LAYERS = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_NORMS
_STOCK_CODE = frozenset(cls.forward.__code__ for cls in STOCK_LAYERS)
_LOOKUP = nn.Embedding.forward.__code__


class RoundedTable(dict[str, Any]):
    """A layer's weights. Code that turns autocast off, or reruns a layer in backward, expects float32."""

    def __getitem__(self, name: str) -> Any:
        return _as_expected(super().__getitem__(name))


class LazyTable(dict[str, Any]):
    """It holds values, perhaps still on their way from other ranks, until code asks for a Parameter.

    The forward of one of torch's stock layers only reads its weights, so it gets the values themselves.

    Attributes:
        arrivals: They wait for the values' all-gathers.
        make: Gives the Parameter for an attribute. It is None once they are made.
        filled_class: That of the table for which it stands: a dict, or a `RoundedTable`.
        is_bare: Whether the values lack nothing that compiled code would find on the Parameters.
        is_seen: Whether Python has looked. Compiled code reads a dict without calling its methods.
        is_traced: Whether the compiler has looked.
        is_edited: Whether an entry was set or deleted.
    """

    arrivals: tuple[Callable[[], object], ...] = ()
    make: Callable[[str], Tensor] | None
    filled_class: type = dict
    is_bare = is_stock = is_seen = is_traced = is_edited = False

    def __getitem__(self, name: str) -> Any:
        # Its caller is Module.__getattr__. With a max_norm, which a parent may have set, a lookup writes.
        if (
            self.is_stock
            and self.make is not None
            and (code := sys._getframe(2).f_code) in _STOCK_CODE
            and (code is not _LOOKUP or sys._getframe(2).f_locals["self"].max_norm is None)
        ):
            self.arrive()
        else:
            self.fill()
        weight = super().__getitem__(name)
        return weight if self.filled_class is dict else _as_expected(weight)

    def arrive(self) -> None:
        self.is_seen = True
        for wait in self.arrivals:
            wait()

    def fill(self) -> None:
        if self.is_traced and torch.compiler.is_dynamo_compiling():
            return  # The compiler filled it when it first looked, and now traces a lookup.
        was_read, make, self.make = self.is_seen, self.make, None
        self.arrive()
        self.is_traced |= is_compiler_running()
        if make is None:
            return
        with outside_inference_mode(), torch.enable_grad():
            dict.update(self, {name: make(name) for name, x in dict.items(self) if x is not None})
        for weight in dict.values(self):
            if isinstance(weight, Weight):
                weight._cell.is_used, weight._cell.arrivals = was_read, self.arrivals

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # So that dict(table) goes through __getitem__.

    def __reduce_ex__(self, _: Any) -> Any:
        return self.filled_class, (list(self.items()),)


def _looking(name: str, edits: bool) -> Callable[..., Any]:
    def method(table: LazyTable, *args: Any, **kwargs: Any) -> Any:
        table.is_edited |= edits
        table.fill()
        return getattr(dict, name)(table, *args, **kwargs)

    return method


for _name in ("get", "items", "values", "copy"):
    setattr(LazyTable, _name, _looking(_name, edits=False))
for _name in ("__setitem__", "__delitem__", "pop", "popitem", "clear", "update", "setdefault"):
    setattr(LazyTable, _name, _looking(_name, edits=True))


def rounded(table: dict[str, Any]) -> dict[str, Any]:
    if isinstance(table, LazyTable):
        table.filled_class = RoundedTable
        return table
    return RoundedTable(table)


def _as_expected(weight: Any) -> Any:
    is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return weight if is_autocast else widened(weight)
