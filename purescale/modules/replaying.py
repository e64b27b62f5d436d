"""The generators and modules that a function can reach, so that it can run again as it did the first time."""

import gc
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from purescale.modules.private import FORWARD_HOOKS, FORWARD_PRE_HOOKS
from purescale.modules.state import GENERATORS, LONG, is_installed, is_users
from purescale.trees.generators import ambient_generators, forked, of_torch
from purescale.trees.private import CHILDREN
from purescale.trees.templates import ATOMS, Opaque, names_in

_PLAIN_HOLDERS = ("_thread", "argparse", "builtins", "collections", "functools", "types")
_DEAD_ENDS = (Tensor, np.ndarray, ModuleType, CodeType, Opaque, random.SystemRandom)
_MODULE_TABLES = frozenset(vars(nn.Module())) - {FORWARD_HOOKS, FORWARD_PRE_HOOKS}


class Replay:
    """The states of generators, from before a function drew from them."""

    def __init__(self, device: torch.device) -> None:
        self._states = [(x, x.get_state()) for x in ambient_generators(device)]
        self._generators: set[object] = set()
        self._roots: list[Any] = []

    def note(self, *roots: Any) -> None:
        """Keep the states of the generators that these refer to. A module does not lead to its children."""
        self._roots += roots
        for generator in self._unknown_behind(roots):
            self._generators.add(generator)
            self._states.append((own := _accessors(generator), own.get_state()))

    def require_none_new(self) -> None:
        """Call it after the first run. The state that a new generator started from is not known."""
        roots, self._roots = self._roots, []
        if new := self._unknown_behind(roots):
            raise ValueError(
                f"a recomputed function made a {type(new[0]).__name__} and kept it, so its draws "
                "cannot be repeated. Make the generator before the call, or keep it in a local variable"
            )

    def _unknown_behind(self, roots: Iterable[Any]) -> list[Any]:
        return [x for x in _behind(roots) if issubclass(type(x), GENERATORS) and x not in self._generators]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Go back to those states, and then return to the present ones."""
        with forked([generator for generator, _ in self._states]):
            # One that is ambient too may have been noted late, so its earlier state is set last.
            for generator, state in reversed(self._states):
                generator.set_state(state)
            yield


def watching_calls(note: Callable[[nn.Module], None]) -> RemovableHandle:
    """A context in which `note` hears of each module that this thread calls."""
    thread = threading.get_ident()
    return register_module_forward_pre_hook(
        lambda module, _: note(module) if threading.get_ident() == thread else None
    )


def modules_run_by_name(fn: Any, arguments: Iterable[Any]) -> Iterator[nn.Module]:
    """Those with a method that `fn` or its helpers name, as in `model.encode(x)`. No hook sees these run."""
    if isinstance(fn, partial):
        yield from (x for x in fn.args if isinstance(x, nn.Module))
    if isinstance(owner := getattr(getattr(fn, "func", fn), "__self__", None), nn.Module):
        yield owner
    reached = list(_behind([fn, *arguments], enters_modules=False))
    functions = (x for x in reached if type(x) is FunctionType and (x is fn or is_users(x.__module__)))
    names = frozenset().union(*(_names(x.__code__) for x in functions))
    for root in reached:
        # `self.layers[i](x)` names only a child, and must not cost a walk over the whole model.
        if issubclass(type(root), nn.Module) and names.difference(getattr(root, CHILDREN).keys()):
            yield from (x for x in root.modules() if not names.isdisjoint(_methods(x.__class__)))


@lru_cache(1024)
def _methods(cls: Any) -> frozenset[str]:
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    return frozenset(["forward", *(k for b in bases for k, v in vars(b).items() if type(v) is FunctionType)])


def _is_searched(module_name: str | None) -> bool:
    return is_users(module_name) and _may_keep_generators((module_name or "").partition(".")[0])


@cache
def _may_keep_generators(package: str) -> bool:
    """Searching an installed package's code takes milliseconds, so it must first have a global generator."""
    if not is_installed(package):
        return True
    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package]
    values = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    return any(issubclass(type(value), GENERATORS) for value in values)


def _accessors(generator: Any) -> Any:
    """Something with `get_state` and `set_state`."""
    if isinstance(generator, torch.Generator):
        return of_torch(generator)
    if isinstance(generator, random.Random):
        return SimpleNamespace(get_state=generator.getstate, set_state=generator.setstate)
    if isinstance(generator, np.random.RandomState):
        get_state = partial(generator.get_state, legacy=False)
        return SimpleNamespace(get_state=get_state, set_state=generator.set_state)
    state = getattr(generator, "bit_generator", generator), "state"
    return SimpleNamespace(get_state=partial(getattr, *state), set_state=partial(setattr, *state))


def _behind(roots: Iterable[Any], *, enters_modules: bool = True) -> Iterable[Any]:
    """Unlike a `Survey` it follows classes and globals, and is quick enough for each block's call."""
    seen: dict[int, object] = {}
    stack = list(roots)
    while stack:
        value = stack.pop()
        cls: Any = type(value)
        if (follow := _follower(cls)) is not None and id(value) not in seen:
            seen[id(value)] = value
            stack += follow(value) if enters_modules or follow is not _in_module else ()
    return seen.values()


@lru_cache(1024)
def _follower(cls: type) -> Callable[[Any], Iterable[Any]] | None:
    """What lists the objects that a value of this class leads to."""
    if cls in ATOMS or issubclass(cls, _DEAD_ENDS):
        return None
    if issubclass(cls, GENERATORS):
        return lambda _: ()
    if issubclass(cls, type):
        return _in_class
    if cls is FunctionType:
        return _in_function
    if issubclass(cls, nn.Module):
        return _in_module
    if issubclass(cls, (list, tuple, dict, set, frozenset, deque)):
        return lambda items: gc.get_referents(items) if 0 < len(items) <= LONG else ()
    is_followed = is_users(cls.__module__) or cls.__module__ in _PLAIN_HOLDERS
    return gc.get_referents if is_followed else None


def _in_class(cls: type) -> Iterable[Any]:
    return (*cls.__bases__, *vars(cls).values()) if _is_searched(cls.__module__) else ()


def _in_module(module: nn.Module) -> Iterable[Any]:
    state = vars(module)
    return type(module), *map(state.__getitem__, state.keys() - _MODULE_TABLES)


def _in_function(function: FunctionType) -> Iterable[Any]:
    found = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if _is_searched(function.__globals__.get("__name__")):
        scopes, names = [function.__globals__], _names(function.__code__)
        for scope in scopes:  # It grows by the user's modules, as in `settings.generator`.
            for value in map(scope.__getitem__, names & scope.keys()):
                if not isinstance(value, ModuleType):
                    found.append(value)
                elif _is_searched(value.__name__) and not any(vars(value) is known for known in scopes):
                    scopes.append(vars(value))
    return found


@cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(names_in(code))
