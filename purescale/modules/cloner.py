"""One clone of a module for each call, with a list of transforms applied to it."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from purescale.modules.attributes import Place
from purescale.modules.original import Original
from purescale.modules.own_buffers import OwnBuffers
from purescale.modules.snapshot import Snapshot
from purescale.modules.tables import LazyTable
from purescale.trees.outline import Outline
from purescale.trees.params import NO_ARRIVALS, Arrivals, Precision
from purescale.trees.templates import Opaque

Tensors: TypeAlias = Mapping[str, Tensor]


class History(Opaque):
    """All applies and stages that come from one `functional` share it.

    Attributes:
        left: The attributes that a call left changed, with a value that it left.
        settings: How often each was changed on the original module.
        left_off: The weights whose `requires_grad` a call left off.
    """

    def __init__(self) -> None:
        self.left: dict[Place, Any] = {}
        self.settings = Counter[Place]()
        self.left_off: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()


@dataclass(slots=True)
class Clone:
    """A new module on one call's tensors."""

    snapshot: Snapshot
    modules: list[nn.Module]
    """One for each of the snapshot's submodules."""
    mutable: list[Any]
    """The lists, dicts and plain objects among their attributes."""
    tensors: Tensors
    """Its weights and buffers, by first name. Those of a table that is not filled yet are bare values."""
    lazy_tables: dict[int, LazyTable]
    device: torch.device
    precision: Precision | None
    around: list[Callable[[Callable[[], Any]], Any]] = field(default_factory=list)
    """Each is given the call that uses the clone, and makes it."""

    @property
    def root(self) -> nn.Module:
        return self.modules[0]

    def run(self, work: Callable[[], Any]) -> Any:
        for wrapper in self.around:
            work = partial(wrapper, work)
        return work()


Transform: TypeAlias = Callable[[Clone], None]
"""Changes a clone in place, before it runs. It is called in each step, so choose its modules once."""


class SetAttributes(dict[Place, Any]):
    """The simplest transform."""

    def __call__(self, clone: Clone) -> None:
        for (number, name), value in self.items():
            vars(clone.modules[number])[name] = value


@dataclass(frozen=True, eq=False)
class Cloner(Opaque):
    """All that `functional` knows of a module."""

    snapshot: Snapshot
    original: Original
    outline: Outline
    buffers: dict[str, Tensor]
    own_buffers: OwnBuffers
    transforms: tuple[Transform, ...]
    recomputed: frozenset[int]
    """The submodules that are recomputed as one, so that no pipeline stage may begin inside them."""
    compiled: frozenset[int]
    history: History = field(default_factory=History)

    def clone(
        self,
        weights: Tensors,
        others: Mapping[str, Any],
        device: torch.device,
        precision: Precision | None = None,
        lazy: Collection[int] = (),
        arrivals: Arrivals = NO_ARRIVALS,
    ) -> Clone:
        """`others` are buffers, constants and finished weights. The `lazy` submodules get a `LazyTable`."""
        constants = self.snapshot.rebuilt.constants
        tensors = {**{name: deepcopy(x) for name, x in constants.items() if name not in others}, **others}
        modules, mutable, tables = self.snapshot.build(tensors, weights, lazy, arrivals)
        for name in constants:
            del tensors[name]
        clone = Clone(self.snapshot, modules, mutable, tensors, tables, device, precision)
        for transform in self.transforms:
            transform(clone)
        return clone

    def on_meta(self) -> Clone:
        weights = {name: self.outline.meta(name) for name in self.outline.paths}
        buffers = {name: x.to("meta") for name, x in self.buffers.items()}
        return self.clone(weights, buffers, torch.device("meta"))

    def then(self, transform: Transform) -> "Cloner":
        return replace(self, transforms=(*self.transforms, transform))


def wrap_forward(module: nn.Module, wrapper: Callable[[nn.Module, Any, Any, Any], Any]) -> None:
    """Have a clone's module call `wrapper(module, forward, args, kwargs)`. Its hooks stay outside."""
    # The compiler knows a method by its code, but would compile again for each new partial.
    vars(module)["forward"] = _Wrapping(module, wrapper, vars(module).get("forward")).forward


class _Wrapping:
    def __init__(self, module: nn.Module, wrapper: Any, own_forward: Any) -> None:
        # A strong reference would be a cycle, and keep the weights until the next garbage collection.
        self._module: Any = weakref.ref(module)
        self._wrapper, self._own_forward = wrapper, own_forward

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapping":
        # A copy of a clone, such as a stack of experts makes, must run with its own weights.
        return _Wrapping(*deepcopy((self._module(), self._wrapper, self._own_forward), memo))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        return self._wrapper(module, self._own_forward or partial(type(module).forward, module), args, kwargs)
