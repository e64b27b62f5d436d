"""A module without its tensors, from which any number of independent clones can be built."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from purescale.collector import collector_paused
from purescale.modules import private
from purescale.modules.attributes import Known, ModuleTemplate, Place, RebuiltAttributes
from purescale.modules.naming import by_path, named_modules
from purescale.modules.parameters import ParameterSpec, hooked, hooks_of
from purescale.modules.state import CONTAINERS, is_flat
from purescale.modules.tables import STOCK_LAYERS, LazyTable
from purescale.modules.weights import Weight, value_of
from purescale.trees.outline import join
from purescale.trees.params import Arrivals
from purescale.trees.private import BUFFERS, CHILDREN, PARAMETERS
from purescale.trees.templates import Opaque

_NOT_ATTRIBUTES = PARAMETERS, BUFFERS, CHILDREN, private.COMPILED_CALL


@dataclass
class Submodule:
    """One module. Its tables lead from an attribute to a tensor's first name, or to a submodule's number."""

    path: str
    cls: type[nn.Module]
    attributes: dict[str, Any]
    """`...` stands for a value that is rebuilt for each clone."""
    parameters: dict[str, str | None]
    buffers: dict[str, str]
    """A buffer that is None goes by its own path."""
    children: dict[str, int | None]
    is_bare: bool
    """Whether its weights have no attributes, and no order of their own in memory."""
    is_stock: bool
    """Whether it is one of torch's layers that only read their weights."""
    containers: list[str] = field(default_factory=list)
    """The attributes of which each clone gets a shallow copy."""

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
        mutable: The attribute that holds each object that `build` lists.
        sharers: For one of those, all the attributes that hold its object, if there are several.
        has_only_tables: Whether its weights have no hooks or attributes, and only their tables refer to them.
        may_be_lazy: The submodules whose weights can be reached only through their own tables.
    """

    def __init__(self, module: nn.Module) -> None:
        parts, weights = named_modules(module), by_path(module.named_parameters())
        known: Known = {id(part): number for number, part in enumerate(parts.values())}
        known |= {id(part): known[id(private.unwrapped(part))] for part in module.modules()}
        buffers = {id(x): name for name, x in by_path(module.named_buffers()).items()}
        known |= buffers | {id(x): name for name, x in weights.items()}  # A frozen one may be both.
        named = named_modules(module, remove_duplicate=False)
        self.numbers: dict[str, int] = {path: known[id(part)] for path, part in named.items()}
        self.submodules = [_describe(part, path, known, buffers) for path, part in parts.items()]
        self.parameters = {name: ParameterSpec.of(tensor) for name, tensor in weights.items()}
        self.buffer_names = {name for part in self.submodules for name in part.buffers.values()}
        self.persistent = {
            name
            for part in self.submodules
            for attribute, name in part.buffers.items()
            if attribute not in part.attributes[private.NON_PERSISTENT]
        }
        self._hooks = ModuleTemplate(hooks, known) if (hooks := hooks_of(weights)) else None

        own = {name: dict(vars(x)) for name, x in weights.items() if vars(x) and type(x.data) is Tensor}
        has_attributes = any(key[0] != "_" for attributes in own.values() for key in attributes)
        self._flat_attributes = {name: own.pop(name) for name in list(own) if is_flat(own[name])}
        self.rebuilt = RebuiltAttributes({x.path: x.attributes for x in self.submodules}, own, weights, known)
        for number, name in self.rebuilt.places:
            self.submodules[number].attributes[name] = ...
        self._flat: list[Place] = []
        for number, part in enumerate(self.submodules):
            for name, value in part.attributes.items():
                if type(value) in CONTAINERS and name not in private.STATE_DICT_HOOKS:
                    part.attributes[name] = value.copy()
                    part.containers.append(name)
                    self._flat += [] if name in private.TORCHS_OWN else [(number, name)]
        self.mutable = [*self._flat, *(places[0] for places in self.rebuilt.mutable)]
        self.sharers = {places[0]: places for places in self.rebuilt.mutable if len(places) > 1}

        linked = weights.keys() & self.rebuilt.template.holes
        self.has_only_tables = not (hooks or has_attributes or linked)
        uses = Counter(name for part in self.submodules for name in part.parameters.values() if name)
        shared = {name for name, count in uses.items() if count > 1}.union(linked, own)
        self.may_be_lazy = frozenset(
            number
            for number, part in enumerate(self.submodules)
            if not hooks and any(part.parameters.values()) and shared.isdisjoint(part.parameters.values())
        )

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
        if arrivals:
            arrivals.wait(eager.values())
        if self._hooks:
            eager = self._hooked(self._hooks, tensors, eager)
        with torch.enable_grad():
            tensors.update(zip(eager, map(self.weight, eager, eager.values()), strict=True))
        for name in eager if arrivals else ():
            if isinstance(weight := tensors[name], Weight) and (wait := arrivals.get(id(given[name]))):
                weight._cell.arrivals = (wait,)
        modules, attributes, objects = self._modules_on(tensors, tables)
        for name in attributes.keys() & given.keys():
            vars(tensors[name]).update(attributes[name])
        return modules, [*(vars(modules[number])[name] for number, name in self._flat), *objects], tables

    def _make(self, tensors: dict[str, Any], part: Submodule, attribute: str) -> Tensor:
        name = str(part.parameters[attribute])
        tensors[name] = weight = self.weight(name, tensors[name])
        return weight

    def weight(self, name: str, value: Tensor) -> Tensor:
        """The value as that Parameter."""
        weight = self.parameters[name].make(value_of(value))
        if name in self._flat_attributes:
            vars(weight).update(self._flat_attributes[name])
        return weight

    def _modules_on(self, tensors: Mapping[str, Any], tables: Mapping[int, LazyTable]) -> tuple[Any, ...]:
        """The modules, the weights' attributes, and the rebuilt objects."""
        modules = [object.__new__(part.cls) for part in self.submodules]
        for number, (module, part) in enumerate(zip(modules, self.submodules, strict=True)):
            state = part.attributes.copy()
            for name in part.containers:
                container = state[name]
                state[name] = container.copy() if container else type(container)()
            table = tables.get(number)
            state[PARAMETERS] = table or (_look_up(part.parameters, tensors) if part.parameters else {})
            state[BUFFERS] = _look_up(part.buffers, tensors) if part.buffers else {}
            state[CHILDREN] = {name: None if n is None else modules[n] for name, n in part.children.items()}
            object.__setattr__(module, "__dict__", state)
        values, attributes, objects = self.rebuilt.template.fill(modules, tensors)
        for (number, name), value in zip(self.rebuilt.places, values, strict=True):
            vars(modules[number])[name] = value
        return modules, attributes, objects

    @torch.enable_grad()
    def _hooked(self, template: ModuleTemplate, tensors: Any, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """A hook reads detached weights. A cycle through autograd's graph would never be collected."""
        detached = tensors | {name: value.detach() for name, value in given.items()}
        modules = self._modules_on(detached, {})[0] if int in map(type, template.holes) else []
        hooks = template.fill(modules, detached)
        return {name: hooked(x, hooks[name], self) if name in hooks else x for name, x in given.items()}


def _describe(module: nn.Module, path: str, known: Known, buffers: Known) -> Submodule:
    cls, state = _class_for(module, path), vars(module)
    weights = [x for x in state[PARAMETERS].values() if x is not None]
    attributes = {name: x for name, x in state.items() if name not in _NOT_ATTRIBUTES}
    if isinstance(module, nn.RNNBase):
        attributes["flatten_parameters"] = _leave_weights
    is_dense = not any(ParameterSpec.of(x).order for x in weights)
    return Submodule(
        path,
        cls,
        attributes,
        parameters={name: known.get(id(x)) for name, x in state[PARAMETERS].items()},
        buffers={name: buffers.get(id(x), join(path, name)) for name, x in state[BUFFERS].items()},
        children={name: known.get(id(x)) for name, x in state[CHILDREN].items()},
        is_bare=is_dense and all(vars(x).keys() <= {private.IS_INITIALISED} for x in weights),
        is_stock=is_dense and cls in STOCK_LAYERS,
    )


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
