"""The module that `functional` was given: a call must not read its weights, or miss a new setting."""

import copy
import gc
import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from purescale.comm.scope import refuse
from purescale.modules.attributes import Place
from purescale.modules.naming import by_path
from purescale.modules.private import TORCHS_OWN
from purescale.modules.snapshot import Snapshot
from purescale.modules.state import is_flat
from purescale.trees.private import BUFFERS, keywords_of
from purescale.trees.templates import Opaque


class _Seen(NamedTuple):
    identities: list[int]
    containers: list[Any]
    settings: list[dict[str, Any]]
    """It keeps the values alive, so that no other can take their identities."""
    others: list[list[int]]


class Original(Opaque):
    """It keeps neither the module nor its weights alive."""

    def __init__(self, parts: Iterable[nn.Module] = ()) -> None:
        self._references = list(map(weakref.ref, parts))
        self._seen: _Seen | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Original, ()

    def _modules(self) -> list[Any]:
        modules = list(map(weakref.ref.__call__, self._references))
        return [] if None in modules else modules

    def changed_settings(self, snapshot: Snapshot) -> dict[Place, Any]:
        """Those that changed since the last call, each with a value that is not the snapshot's.

        A change that came with one of mode, or of a tensor, is from `train` or from a run of the module.
        """
        states: list[dict[str, Any]] = list(map(vars, self._modules()))
        if not states or ((seen := self._seen) and _identities(states, seen.containers) == seen.identities):
            return {}
        followed = snapshot.rebuilt.enclosed
        flat = [
            {k: v for k, v in state.items() if k not in TORCHS_OWN and is_flat(v) and id(v) not in followed}
            for state in states
        ]
        containers = [x for own in flat for x in own.values() if isinstance(x, list | dict | set)]
        others = [
            [x["training"], *(id(v) for v in (*x.values(), *x[BUFFERS].values()) if not is_flat(v))]
            for x in states
        ]
        settings = [{name: copy.copy(value) for name, value in own.items()} for own in flat]
        self._seen, changes = _Seen(_identities(states, containers), containers, settings, others), {}
        for number, before in enumerate(seen.settings if seen else ()):
            start = snapshot.submodules[number].attributes
            for name, value in (
                settings[number].items() if seen and seen.others[number] == others[number] else ()
            ):
                if before.get(name) != value:
                    is_back = name in start and name in before and value == start[name]
                    changes[number, name] = before[name] if is_back else value
        return changes

    def names(self) -> dict[int, str]:
        """Its weights' names, by their identities."""
        weights = by_path(modules[0].named_parameters()) if (modules := self._modules()) else {}
        return {id(x): name for name, x in weights.items()}

    def guard(self, given: Iterable[Tensor]) -> TorchFunctionMode | None:
        """A mode that refuses to compute with its weights."""
        names = self.names()
        for weight in given:
            names.pop(id(weight), None)
        return _Guard(names) if names else None


def _identities(states: list[dict[str, Any]], containers: list[Any]) -> list[int]:
    return list(map(id, gc.get_referents(*states, *containers)))


class _Guard(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "is_module_call", False):  # A pipeline's stage makes a call one operation.
            with self:
                return func.__wrapped__(*args, **kwargs or {})
        result = func(*args, **keywords_of(func, kwargs))
        if not torch.compiler.is_dynamo_compiling() and (type(result) is tuple or isinstance(result, Tensor)):
            given = (*args, *(kwargs or {}).values())
            for x in chain(given, *(x for x in given if type(x) in (list, tuple))):
                if id(x) in self._names:
                    refuse(read_original(self._names[id(x)]))
        return result


def read_original(name: str) -> str:
    return (
        f"the weight {name!r} was read from the module that ps.functional was given, where it never trains. "
        f"In a module, go through self, not through a global; in a loss, write params[{name!r}]. "
        "A fixed reference is called outside apply, under torch.no_grad()"
    )
