"""A module without its tensors, from which any number of independent clones can be built."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from purescale.collector import collector_paused
from purescale.modules.naming import by_path, named_modules
from purescale.modules.parameters import ParameterSpec, hooked, hooks_of
from purescale.modules.private import (
    COMPILED_CALL,
    IS_INITIALISED,
    NON_PERSISTENT,
    STATE_DICT_HOOKS,
    TORCHS_OWN,
    unwrapped,
)
from purescale.modules.replaying import is_state
from purescale.modules.tables import STOCK_LAYERS, LazyTable
from purescale.modules.weights import value_of
from purescale.trees.outline import join
from purescale.trees.params import Arrivals
from purescale.trees.private import BUFFERS, CHILDREN, PARAMETERS
from purescale.trees.templates import ATOMS, Opaque, Survey

_CONTAINERS = (dict, OrderedDict, list, set)
_LONG = 4096
SMALL = 2**14
"""Up to this many elements, copying or comparing an array at every call costs next to nothing."""

Place: TypeAlias = tuple[int, str]
"""A submodule's number, and the name of an attribute."""


@dataclass
class Submodule:
    """One module. Its tables lead from an attribute to a tensor's first name, or to a submodule's number."""

    path: str
    cls: type[nn.Module]
    attributes: dict[str, Any]
    parameters: dict[str, str | None]
    buffers: dict[str, str]
    """A buffer that is None goes by its own path."""
    children: dict[str, int | None]
    containers: list[str] = field(default_factory=list)
    """The attributes of which each clone gets a shallow copy."""

    is_bare: bool = False
    """Whether its weights have no attributes, and no order of their own in memory."""
    is_stock: bool = False
    """Whether it is one of torch's layers that only read their weights."""

    @property
    def is_called(self) -> bool:
        """A container such as a ModuleList is not."""
        return self.cls.forward is not nn.Module.forward


class Snapshot(Opaque):
    """The structure and settings of a module as they are now. It refers to none of its weights or submodules.

    A clone shares nothing with the module that its forward could change. Building one makes no reference
    cycle that the module does not have, so a clone lets go of its weights as soon as it is dropped.

    Attributes:
        numbers: The number of the submodule at each path. A module with two names is one submodule.
        constants: The tensors and small arrays among the attributes, under names of their own.
        holders: The attribute that holds each of those.
        mutable: The attribute that holds each object that `build` lists.
        may_be_lazy: The submodules whose weights can be reached only through their own tables.
    """

    def __init__(self, module: nn.Module) -> None:
        parts, weights = named_modules(module), by_path(module.named_parameters())
        numbers = {id(part): number for number, part in enumerate(parts.values())}
        numbers |= {id(part): numbers[id(unwrapped(part))] for part in module.modules()}
        parameters = {id(tensor): name for name, tensor in weights.items()}
        buffers = {id(tensor): name for name, tensor in by_path(module.named_buffers()).items()}

        named = named_modules(module, remove_duplicate=False)
        self.numbers = {path: numbers[id(part)] for path, part in named.items()}
        self.submodules = [
            Submodule(
                path,
                _class_for(part, path),
                {
                    k: v
                    for k, v in vars(part).items()
                    if k not in (PARAMETERS, BUFFERS, CHILDREN, COMPILED_CALL)
                },
                {name: parameters.get(id(tensor)) for name, tensor in vars(part)[PARAMETERS].items()},
                {k: buffers.get(id(x), join(path, k)) for k, x in vars(part)[BUFFERS].items()},
                {name: numbers.get(id(child)) for name, child in vars(part)[CHILDREN].items()},
            )
            for path, part in parts.items()
        ]
        self.parameters = {name: ParameterSpec.of(tensor) for name, tensor in weights.items()}
        self.buffer_names = {name for part in self.submodules for name in part.buffers.values()}
        self.persistent = {
            name
            for part in self.submodules
            for attribute, name in part.buffers.items()
            if attribute not in part.attributes[NON_PERSISTENT]
        }
        self.constants: dict[str, Any] = {}
        self.holders: dict[str, Place] = {}
        known: dict[int, str | int] = {**numbers, **parameters, **buffers}
        survey = Survey(hooks := hooks_of(weights), lambda value: id(value) in known)
        self._hooks, self._has_hooks = (survey.template(), [known[id(x)] for x in survey.holes]), bool(hooks)
        self._make_template(weights, known)
        uses = Counter(name for part in self.submodules for name in part.parameters.values() if name)
        shared = {name for name, count in uses.items() if count > 1}.union(self._holes, self._attributed)
        self.may_be_lazy = frozenset(
            number
            for number, part in enumerate(self.submodules)
            if not hooks and any(part.parameters.values()) and shared.isdisjoint(part.parameters.values())
        )

    def _make_template(self, weights: Mapping[str, Tensor], known: dict[int, str | int]) -> None:
        """Move to it the attributes that lead back into the module, or hold more than plain values."""
        storages = {id(p.untyped_storage()): name for name, p in weights.items() if not p.is_sparse}
        values: dict[Place, Any] = {}
        copied: dict[int, tuple[Place, Any]] = {}
        for number, part in enumerate(self.submodules):
            names = list(filter(None, part.parameters.values()))
            is_dense = not any(self.parameters[name].order for name in names)
            part.is_bare = is_dense and all(vars(weights[name]).keys() <= {IS_INITIALISED} for name in names)
            part.is_stock = part.cls in STOCK_LAYERS and is_dense
            if issubclass(part.cls, nn.RNNBase):
                part.attributes["flatten_parameters"] = _leave_weights
            for name, value in part.attributes.items():
                if is_flat(value):
                    continue
                values[number, name] = value
                if name not in TORCHS_OWN:
                    found = self._find_state((number, name), value, known, storages)
                    copied |= {id(x): ((number, name), x) for x in found if id(x) not in copied}

        def survey(root: Any) -> Survey:
            return Survey(root, lambda x: id(x) in known, is_copied=lambda x: id(x) in copied)

        is_rebuilt = survey(list(values.values())).is_rebuilt
        self._links = [place for place, value in values.items() if is_rebuilt(value)]
        linked = [self.submodules[number].attributes.pop(name) for number, name in self._links]
        own = {name: dict(vars(x)) for name, x in weights.items() if vars(x) and type(x.data) is Tensor}
        self._has_attributes = any(key[0] != "_" for attributes in own.values() for key in attributes)
        self._flat_attributes = {name: own.pop(name) for name in list(own) if is_flat(own[name])}
        self._attributed = list(own)
        rest = survey((linked, own, [x for _, x in copied.values()]))
        self._template, self._holes = rest.template(), [known[id(hole)] for hole in rest.holes]
        self._flat: list[Place] = []
        for number, part in enumerate(self.submodules):
            for name, value in part.attributes.items():
                if type(value) in _CONTAINERS and name not in STATE_DICT_HOOKS:
                    part.attributes[name] = value.copy()
                    part.containers.append(name)
                    self._flat += [] if name in TORCHS_OWN else [(number, name)]
        self.mutable = [*self._flat, *(place for place, _ in copied.values())]

    def _find_state(
        self, place: Place, value: Any, known: dict[int, Any], storages: dict[int, str]
    ) -> list[Any]:
        """The objects in an attribute that forward might change. Its tensors become constants."""
        objects: list[Any] = []

        def opens(x: Any) -> bool:
            if is_opened := id(x) not in known and _is_own_state(x):
                objects.extend([] if isinstance(x, tuple) else [x])
            return is_opened

        for x in Survey(value, _is_array, opens=opens).holes:
            if id(x) not in known and not (isinstance(x, Tensor) and x.requires_grad and x.is_leaf):
                known[id(x)] = name = f"#{len(self.constants)}"
                path = join(self.submodules[place[0]].path, place[1])
                self.constants[name] = _detached(x, path, storages) if isinstance(x, Tensor) else x
                self.holders[name] = place
        return objects

    @collector_paused()
    def build(
        self, tensors: dict[str, Any], given: Mapping[str, Tensor], lazy: Collection[int], arrivals: Arrivals
    ) -> tuple[list[nn.Module], list[Any], dict[int, LazyTable]]:
        """A new module for each submodule, the objects in them that `mutable` describes, and the lazy tables.

        `tensors` has the buffers, the constants and any finished weights. Those made from `given` are added.
        """
        tensors.update(given)
        tables, eager = {}, dict(given)
        for number in lazy:
            part = self.submodules[number]
            if values := [eager.pop(name) for name in part.parameters.values() if name in eager]:
                tables[number] = table = LazyTable(_look_up(part.parameters, tensors))
                table.make = partial(self._make, tensors, part)
                table.is_bare, table.is_stock = part.is_bare, part.is_stock
                if arrivals:
                    table.arrivals = tuple(dict.fromkeys(filter(None, map(arrivals.get, map(id, values)))))
        for wait in filter(None, map(arrivals.get, map(id, eager.values()))):
            wait()
        if self._has_hooks:
            eager = self._hooked(tensors, eager)
        with torch.enable_grad():
            tensors.update(zip(eager, map(self.weight, eager, eager.values()), strict=True))
        modules, attributes, objects = self._modules_on(tensors, tables)
        for name in attributes.keys() & given.keys():
            vars(tensors[name]).update(attributes[name])
        return modules, [*(vars(modules[number])[name] for number, name in self._flat), *objects], tables

    def _make(self, tensors: dict[str, Any], part: Submodule, attribute: str) -> Tensor:
        name = str(part.parameters[attribute])
        tensors[name] = weight = self.weight(name, tensors[name])
        return weight

    @property
    def has_only_tables(self) -> bool:
        """Whether its weights have no hooks or attributes, and only their modules' tables refer to them."""
        is_linked = any(hole in self.parameters for hole in self._holes)
        return not (self._has_hooks or self._has_attributes or is_linked)

    def weight(self, name: str, value: Tensor) -> Tensor:
        """The value as that Parameter."""
        weight = self.parameters[name].make(value_of(value))
        if name in self._flat_attributes:
            vars(weight).update(self._flat_attributes[name])
        return weight

    def _modules_on(
        self, tensors: Mapping[str, Any], tables: Mapping[int, LazyTable]
    ) -> tuple[list[nn.Module], dict[str, Any], list[Any]]:
        modules = [object.__new__(part.cls) for part in self.submodules]
        for number, (module, part) in enumerate(zip(modules, self.submodules, strict=True)):
            state = part.attributes.copy()
            for name in part.containers:
                container = state[name]
                state[name] = container.copy() if container else type(container)()
            state[PARAMETERS] = tables.get(number) or (
                _look_up(part.parameters, tensors) if part.parameters else {}
            )
            state[BUFFERS] = _look_up(part.buffers, tensors) if part.buffers else {}
            state[CHILDREN] = {name: None if n is None else modules[n] for name, n in part.children.items()}
            object.__setattr__(module, "__dict__", state)
        linked, attributes, objects = self._template.fill(_for_holes(self._holes, modules, tensors))
        for (number, name), value in zip(self._links, linked, strict=True):
            vars(modules[number])[name] = value
        return modules, attributes, objects

    @torch.enable_grad()
    def _hooked(self, tensors: Mapping[str, Any], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A hook reads detached weights. A cycle through autograd's graph would never be collected."""
        template, holes = self._hooks
        detached = {**tensors, **{name: value.detach() for name, value in given.items()}}
        modules = self._modules_on(detached, {})[0] if any(isinstance(hole, int) for hole in holes) else []
        hooks = template.fill(_for_holes(holes, modules, detached))
        return {name: hooked(x, hooks[name], self) if name in hooks else x for name, x in given.items()}


def _for_holes(holes: list[str | int], modules: list[nn.Module], tensors: Mapping[str, Any]) -> list[Any]:
    return [modules[hole] if isinstance(hole, int) else tensors[hole] for hole in holes]


def is_flat(value: Any) -> bool:
    if type(value) in _CONTAINERS or type(value) is tuple:
        return ATOMS.issuperset(map(type, (*value, *value.values()) if isinstance(value, dict) else value))
    return type(value) in ATOMS


def copy_of_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Its lists, dicts and sets are copies too."""
    return {name: x.copy() if type(x) in _CONTAINERS else x for name, x in state.items()}


def _is_own_state(value: Any) -> bool:
    """Long lists are data, and an installed package's objects, such as a tokenizer, are tools."""
    home = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    is_long = isinstance(value, list | dict | tuple) and len(value) > _LONG
    return is_state(value) and not is_long and "-packages" not in home


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (type(value) is np.ndarray and value.size <= SMALL)


def _leave_weights() -> None:
    """On a GPU, an RNN would move the weights that it is given into a buffer of its own, in place."""


def _look_up(table: Mapping[str, str | None], tensors: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    return {attribute: tensors.get(name) for attribute, name in table.items()}  # type: ignore[arg-type]


def _class_for(module: nn.Module, path: str) -> type[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"{path or 'the module'} is TorchScript, which keeps its weights out of reach. "
            "Pass the module that it was made from"
        )
    if not parametrize.is_parametrized(module):
        return type(module)
    # torch's properties hold on to the module, and under `parametrize.cached` give all clones one value.
    names: Any = module.parametrizations
    properties = {name: property(partial(_parametrized, name)) for name in names}
    return type(type(module).__name__, (parametrize.type_before_parametrizations(module),), properties)


def _parametrized(name: str, module: Any) -> Any:
    return module.parametrizations[name]()


def _detached(tensor: Tensor, path: str, storages: Mapping[int, str]) -> Any:
    """What a clone gets for a tensor that is neither parameter nor buffer."""
    if tensor.layout == torch.strided and (name := storages.get(id(tensor.untyped_storage()))):
        return _Stale(path, name)
    return tensor.detach()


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
