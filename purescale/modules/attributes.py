"""The attributes that each clone gets anew: those that lead back into the module, or hold state."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import CellType
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from purescale.modules.private import TORCHS_OWN
from purescale.modules.state import CONTAINERS, SMALL, is_flat, is_module_state
from purescale.trees.outline import join
from purescale.trees.templates import ATOMS, Survey

Place: TypeAlias = tuple[int, str]
"""A submodule's number, and the name of an attribute."""
Known: TypeAlias = dict[int, Any]
"""Each submodule's number and each tensor's first name, by identity. Anything else has what makes it."""


class ModuleTemplate:
    """A value with holes for the submodules and tensors that it refers to."""

    def __init__(self, value: Any, known: Known, copied: Collection[int] = ()) -> None:
        survey = Survey(value, lambda x: id(x) in known, is_copied=lambda x: id(x) in copied)
        self._template, self.holes = survey.template(), [known[id(x)] for x in survey.holes]

    def fill(self, modules: list[nn.Module], tensors: Mapping[str, Any]) -> Any:
        return self._template.fill(
            x() if callable(x) else modules[x] if isinstance(x, int) else tensors[x] for x in self.holes
        )


class RebuiltAttributes:
    """They are made together, so that what two of them shared is still shared.

    Attributes:
        places: Where they lie.
        template: Of their values, the weights' attributes, and the objects in them that forward might change.
        mutable: For each of those objects, the attributes that hold it.
        constants: The tensors and small arrays in them, under names of their own.
        holders: The attribute that holds each constant.
        enclosed: By identity, the containers of plain values that a function holds too, as a hook may in its
            closure. Like all in a closure, each call finds them as they are then.
        unwatched: An attribute that holds each of those. The function may read it unseen.
    """

    def __init__(
        self,
        states: dict[str, dict[str, Any]],
        of_weights: dict[str, dict[str, Any]],
        weights: Mapping[str, Tensor],
        known: Known,
    ) -> None:
        """`states` has each submodule's attributes, by its path."""
        self.constants: dict[str, Any] = {}
        self.holders: dict[str, Place] = {}
        values, self.enclosed = _candidates(list(states.values()), known)
        paths, known = list(states), dict(known)
        storages = {id(x.untyped_storage()): name for name, x in weights.items() if not x.is_sparse}
        objects, holders = {}, defaultdict(list)

        def opens(x: Any) -> bool:
            return id(x) not in known and not isinstance(x, Tensor) and is_module_state(x)

        for place in (place for place in values if place[1] not in TORCHS_OWN):
            for x in Survey(values[place], _is_constant, opens=opens).reached.values():
                if _is_constant(x) and id(x) not in known:
                    known[id(x)] = name = f"#{len(self.constants)}"
                    self.constants[name] = _detached(x, join(paths[place[0]], place[1]), storages)
                    self.holders[name] = place
                elif opens(x) and not isinstance(x, tuple):
                    objects[id(x)] = x
                    holders[id(x)].append(place)
        known |= {identity: x.copy for identity, x in self.enclosed.items()}
        survey = Survey(list(values.values()), lambda x: id(x) in known, is_copied=lambda x: id(x) in objects)
        self.places = [place for place, value in values.items() if survey.is_rebuilt(value)]
        everything = [values[place] for place in self.places], of_weights, list(objects.values())
        self.template, self.mutable = ModuleTemplate(everything, known, objects), list(holders.values())
        self.unwatched = {holders[identity][0] for identity in self.enclosed}


def _candidates(states: list[dict[str, Any]], known: Known) -> tuple[dict[Place, Any], dict[int, Any]]:
    """With the `enclosed`. A container of plain values needs only a shallow copy, unless it is shared."""
    values = {(n, k): x for n, state in enumerate(states) for k, x in state.items() if type(x) not in ATOMS}
    deep = {place: x for place, x in values.items() if not is_flat(x)}

    def reached(opens: Callable[[Any], bool]) -> Collection[int]:
        return Survey(list(deep.values()), lambda x: id(x) in known, opens=opens).reached.keys()

    uses, as_state = Counter(map(id, values.values())), reached(is_module_state)
    uses.update(anyhow := reached(lambda x: callable(x) or type(x) is CellType or is_module_state(x)))
    shared = {place: x for place, x in values.items() if type(x) in CONTAINERS and uses[id(x)] > 1}
    own = (x for (_, name), x in shared.items() if name not in TORCHS_OWN and is_module_state(x))
    return deep | shared, {id(x): x for x in own if id(x) in anyhow and id(x) not in as_state}


def _is_constant(x: Any) -> bool:
    if isinstance(x, Tensor):
        return not (x.requires_grad and x.is_leaf)
    return type(x) is np.ndarray and x.size <= SMALL


def _detached(x: Any, path: str, storages: Mapping[int, str]) -> Any:
    if not isinstance(x, Tensor):
        return x
    name = x.layout == torch.strided and storages.get(id(x.untyped_storage()))
    return _Stale(path, name) if name else x.detach()


@dataclass
class _Stale:
    """Stands for a stored view of a parameter. Hooks such as spectral_norm's overwrite it before any use."""

    path: str
    parameter: str

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"the attribute {self.path!r} is a stored view of the parameter {self.parameter!r}, so it cannot "
            "follow other values of it. Take the view in forward"
        )

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        stale: _Stale = Survey([args, kwargs], lambda value: isinstance(value, cls)).holes[0]
        stale._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()
