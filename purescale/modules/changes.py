"""Attributes that a call leaves changed on its clone. The next clone starts afresh, so they must not matter.

One that forward sets before it reads it does not. Nor does a cache that is made again. To tell a cache from
state, the module is tried once with the change and without.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from operator import is_, itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purescale.comm.scope import LOSS_SCOPE
from purescale.modules.attributes import Place
from purescale.modules.cloner import Clone
from purescale.modules.comparing import are_close, parts_of
from purescale.modules.private import MADE_AGAIN, TORCHS_OWN
from purescale.modules.replaying import Replay
from purescale.modules.state import survey_arguments
from purescale.modules.weights import Weight, value_of
from purescale.spmd.tensor import SplitTensor
from purescale.trees.generators import seeded
from purescale.trees.private import BUFFERS, CHILDREN, PARAMETERS
from purescale.trees.templates import ATOMS, Opaque, Survey

NOT_KEPT = object()
"""Stands for a value that would keep a clone, or much memory, alive."""
_WATCH = "_purescale_watch"
_tables_of = itemgetter(PARAMETERS, BUFFERS, CHILDREN)


class Baseline:
    """What a clone's attributes refer to before it runs."""

    def __init__(self, clone: Clone) -> None:
        states: list[dict[str, Any]] = list(map(vars, clone.modules))
        self._tables = [*states, *chain.from_iterable(map(_tables_of, states))]
        for number in clone.lazy_tables:  # Each knows of its own changes.
            self._tables[len(states) + 3 * number] = {}
        self._copies = list(map(dict.copy, self._tables))
        self._objects = [
            vars(x) if isinstance(x, SimpleNamespace) else getattr(x, "__dict__", None) or x
            for x in clone.mutable
        ]
        self._clone, self._contents = clone, list(map(gc.get_referents, self._objects))

    def changes(self) -> Iterator[Place]:
        count, snapshot = len(self._clone.modules), self._clone.snapshot
        for number, lazy in self._clone.lazy_tables.items():
            if lazy.is_edited:
                own = snapshot.submodules[number].parameters
                yield from ((number, x) for x in {*own, *lazy} if own.get(x) or lazy.get(x) is not None)
        if not _are_same(_values(self._tables), _values(self._copies)):
            for index, (table, before) in enumerate(zip(self._tables, self._copies, strict=True)):
                if not _are_same(list(table.values()), list(before.values())):
                    number = index if index < count else (index - count) // 3
                    names = (x for x in table | before if not _is_same(table.get(x), before.get(x)))
                    yield from ((number, name) for name in names if name not in TORCHS_OWN | MADE_AGAIN)
        if not _are_same(gc.get_referents(*self._objects), list(chain.from_iterable(self._contents))):
            for place, x, held in zip(snapshot.mutable, self._objects, self._contents, strict=True):
                if place[1] not in MADE_AGAIN and not _are_same(gc.get_referents(x), held):
                    yield place


def _values(tables: list[dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, tables)))


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


def value_at(clone: Clone, place: Place) -> Any:
    state = vars(clone.modules[place[0]])
    return next((table.get(place[1]) for table in (state, *_tables_of(state)) if place[1] in table), NOT_KEPT)


def to_keep(value: Any) -> Any:
    """The value, without its graph."""
    survey = Survey(value, lambda x: isinstance(x, Tensor | nn.Module))
    return survey.map(Tensor.detach) if all(type(x) is Tensor for x in survey.holes) else NOT_KEPT


class Watch(Opaque):
    """Learns whether one call reads these attributes before it sets them.

    Attributes:
        first_read: For each such attribute, the arguments of the calls to try: its module's, by that
            module's number, and the whole call's, as None.
    """

    def __init__(self, clone: Clone, places: list[Place], inputs: Any) -> None:
        self.first_set: set[Place] = set()
        self.first_read: dict[Place, dict[int | None, Survey]] = {}
        self.running: dict[int | None, Any] = {None: ((inputs,), {})}
        self._sharers = clone.snapshot.sharers
        self._places = {x: place for place in places for x in self._sharers.get(place, [place])}
        for number in {number for number, _ in self._places}:
            module, names = clone.modules[number], frozenset(name for n, name in self._places if n == number)
            module.__class__ = _watching(type(module), names)  # type: ignore[arg-type]
            vars(module)[_WATCH] = self, number
        for place in filter(clone.snapshot.rebuilt.unwatched.__contains__, places):
            self.note_read(place)

    def __deepcopy__(self, _: Any) -> "Watch":
        return self

    def note_read(self, read: Place) -> None:
        place, running = self._places[read], self.running
        if running and read not in self.first_set and place not in self.first_read:
            # One module alone would not show what it passes to another through an object that they share.
            numbers = (None, place[0]) if place in self._sharers else (place[0], None)
            self.first_read[place] = {n: survey_arguments(*running[n]) for n in numbers if n in running}


@cache
def _watching(cls: Any, names: frozenset[str]) -> Any:
    def get(name: str, module: nn.Module) -> Any:
        watch, number = (state := vars(module))[_WATCH]
        watch.note_read((number, name))
        return state[name] if name in state else getattr(super(watching, module), name)

    def put(name: str, module: nn.Module, value: Any) -> None:
        vars(module)[name] = value

    def delete(name: str, module: nn.Module) -> None:
        if vars(module).pop(name, NOT_KEPT) is NOT_KEPT:
            raise AttributeError(name)

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        watch, number = vars(module)[_WATCH]
        watch.first_set.add((number, name))
        cls.__setattr__(module, name, value)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        watch, number = vars(module)[_WATCH]
        if not watch.running or number in watch.running:
            return cls.__call__(module, *args, **kwargs)
        watch.running[number] = args, kwargs
        try:
            return cls.__call__(module, *args, **kwargs)
        finally:
            del watch.running[number]

    members = {x: property(partial(get, x), partial(put, x), partial(delete, x)) for x in names}
    methods = {"__setattr__": set_attribute, "__call__": call, "__module__": cls.__module__}
    watching: Any = type(cls.__name__, (cls,), members | methods)
    return watching


class Trial(NamedTuple):
    """Tells whether a used clone would act otherwise than a fresh one. `left` is what earlier calls left."""

    make: Callable[[], Clone]
    work: Callable[..., Any]
    left: dict[Place, Any]

    def matters(self, place: Place, readers: dict[int | None, Survey]) -> bool:
        token = LOSS_SCOPE.set(None)  # Other ranks may not be trying.
        try:
            for reader, arguments in readers.items():
                # A module that is cut into stages, for one, cannot run on its own.
                with suppress(Exception), torch.no_grad():
                    return self._acts_otherwise(place, reader, arguments)
            return True
        finally:
            LOSS_SCOPE.reset(token)

    def _acts_otherwise(self, place: Place, reader: int | None, arguments: Survey) -> bool:
        used, fresh = self.make(), self.make()
        draws = Replay(used.device)
        draws.note(*used.modules)

        def run(clone: Clone, change: Callable[[Tensor], Tensor], key: int | None = None) -> list[Any]:
            args, kwargs = arguments.map(lambda x: change(x) if type(x) in (Tensor, SplitTensor) else x)
            target = partial(self.work, clone) if reader is None else clone.modules[reader]
            with draws.again(), seeded(key, clone.device):
                return list(parts_of(clone.run(partial(target, *args, **kwargs))))

        def state(clone: Clone) -> list[Any]:
            parts = parts_of(value_at(clone, place), opens_objects=True)
            return [x.clone() if isinstance(x, Tensor) else x for x in parts]

        try:
            with _OtherWeights():
                run(used, _other_values, key=0)
        except Exception:
            run(used := self.make(), Tensor.clone, key=0)
        if are_close(state(used), state(fresh)):  # Something else changed it.
            if self.left[place] is NOT_KEPT:
                return True
            for (number, name), value in self.left.items():
                if number == place[0] and value is not NOT_KEPT:
                    setattr(used.modules[number], name, *survey_arguments(value).map(Tensor.clone))
        before = state(used)
        if not are_close(run(used, Tensor.clone), run(fresh, Tensor.clone)):
            return True
        return not (are_close(state(used), before) or are_close(state(used), state(fresh)))


def _other_values(x: Tensor) -> Tensor:
    x = x.flip(0) if x.dim() and x.layout == torch.strided else x.clone()
    return x / 2 + 0.25 if x.is_floating_point() else x


class _OtherWeights(TorchFunctionMode):
    """An earlier step had other values of the weights that train. Each use makes its own, to save memory."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [x * 0.875 + 0.01 if isinstance(x, Weight) and value_of(x).requires_grad else x for x in args]
        return func(*args, **kwargs or {})
