"""Named parameters as a pytree node."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from purescale.trees.private import register_node


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@dataclass(frozen=True, eq=False)
class Precision:
    """What a layout's `compute_dtype` comes to. The mappings hold each name of each floating weight."""

    dtype: torch.dtype
    stored: Mapping[str, torch.dtype]
    gathered: Mapping[str, torch.dtype]
    exact_modules: frozenset[str]
    """Those whose weights are all in full precision."""
    has_float64_inputs: bool = False

    def within(self, path: str) -> "Precision":
        """As the module at this path of a larger tree names things."""
        if not path:
            return self
        names = [(name, name[len(path) + 1 :]) for name in self.stored if name.startswith(f"{path}.")]
        stored, gathered = (
            {own: types[name] for name, own in names} for types in (self.stored, self.gathered)
        )
        exact = (name[len(path) + 1 :] for name in self.exact_modules if f"{name}.".startswith(f"{path}."))
        return Precision(self.dtype, stored, gathered, frozenset(exact))


@dataclass(frozen=True)
class Structure:
    """The static half of a `Params`."""

    names: tuple[str, ...]
    """In registration order, a tied weight once."""
    ties: tuple[tuple[str, str], ...] = ()
    """Each further name of a tied weight, with its first name."""
    modules: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each module's path, with the `class_name` of its class and bases. Names always pickle."""
    frozen: frozenset[str] = frozenset()
    full_precision: frozenset[str] = field(default=frozenset(), compare=False)
    """The parameters that keep their type under mixed precision."""
    tensor_styles: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    """The matrices in the model's own tensor plan, each with transformers' word for its split."""
    precision: Precision | None = field(default=None, compare=False)
    """Set on gathered weights under mixed precision, for `apply`."""
    share_shapes: frozenset[tuple[tuple[int, ...], ...]] = field(default=frozenset(), compare=False)
    """Set on gathered weights, for `apply`: the shape of each that is split, with that of its share."""

    @cached_property
    def positions(self) -> dict[str, int]:
        first = {name: position for position, name in enumerate(self.names)}
        return first | {alias: first[name] for alias, name in self.ties}

    @cached_property
    def names_of(self) -> dict[str, list[str]]:
        """Every name of each parameter."""
        names = {name: [name] for name in self.names}
        for alias, name in self.ties:
            names[name].append(alias)
        return names

    def select(self, names: Iterable[str]) -> "Structure":
        """The structure of just those of these parameters that it has."""
        places = {self.positions[name] for name in names if name in self.positions}
        kept = tuple(self.names[place] for place in sorted(places))
        ties = tuple((alias, name) for alias, name in self.ties if self.positions[name] in places)
        frozen, exact = self.frozen.intersection(kept), self.full_precision.intersection(kept)
        return Structure(kept, ties, self.modules, frozen, exact)

    def __hash__(self) -> int:
        return hash((len(self.names), self.names[:1], self.names[-1:]))  # Python does not keep a tuple's.


class Arrivals(dict[int, Callable[[], object]]):
    """For each weight whose all-gather may be in flight, by its `id`, what waits for it."""

    def wait(self, weights: Iterable[Tensor]) -> None:
        for wait in dict.fromkeys(filter(None, map(self.get, map(id, weights)))):
            wait()


NO_ARRIVALS = Arrivals()


class Loan(NamedTuple):
    """Gathered weights. `apply` takes them as they are; other code gets them complete and read-only."""

    values: tuple[Tensor, ...]
    arrivals: Arrivals
    guard: Callable[[Tensor], Tensor]


class Params(Mapping[str, Tensor]):
    """An immutable mapping from name to tensor, and a pytree node.

    A tensor given under several names is one tied weight. It is listed once, under its first name, and can be
    read under any. `frozen` names the parameters that are never trained. `params | {name: tensor}` gives a
    copy with other values.

    Example:
        >>> weight = torch.ones(2)
        >>> params = ps.Params({"embed": weight, "head": weight})
        >>> list(params), params["head"] is weight
        (['embed'], True)
    """

    __slots__ = ("_leaves", "_structure", "loan")
    loan: Loan | None

    def __init__(self, tensors: Mapping[str, Tensor], *, frozen: Iterable[str] = ()) -> None:
        given = tensors.structure if isinstance(tensors, Params) else Structure(())
        first_names: dict[int, str] = {}
        first = {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()}
        first |= {alias: first[name] for alias, name in given.ties}
        frozen = (*frozen, *given.frozen)
        if unknown := [name for name in frozen if name not in first]:
            raise ValueError(f"frozen names {unknown[0]!r}, which is not among the parameters")
        self._leaves, self.loan = tuple(tensors[name] for name in first_names.values()), None
        self._structure = Structure(
            names=tuple(first_names.values()),
            ties=tuple((alias, name) for alias, name in first.items() if alias != name),
            modules=given.modules,
            frozen=frozenset(first[name] for name in frozen),
            full_precision=given.full_precision,
            tensor_styles=given.tensor_styles,
        )

    @property
    def structure(self) -> Structure:
        """The order, ties, module classes and frozen names."""
        return self._structure

    def __getitem__(self, name: str) -> Tensor:
        return self._leaves[self._structure.positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._structure.names)

    def __len__(self) -> int:
        return len(self._structure.names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._structure.names_of

    def __or__(self, changes: Mapping[str, Tensor]) -> Self:
        leaves = list(self._leaves)
        for name, tensor in changes.items():
            if name not in self._structure.positions:
                raise ValueError(f"there is no parameter {name!r} to replace")
            leaves[self._structure.positions[name]] = tensor
        return self.tree_unflatten(self._structure, leaves)

    def select(self, names: Iterable[str]) -> Self:
        """Just these parameters, with their ties."""
        structure = self._structure.select(names)
        return self.tree_unflatten(structure, map(self.__getitem__, structure.names))

    def __repr__(self) -> str:
        return f"Params({dict(self)!r})"

    def tree_flatten(self) -> tuple[tuple[Tensor, ...], Structure, tuple[str, ...]]:
        return self._leaves, self._structure, self._structure.names

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Iterable[Tensor]) -> Self:
        params = cls.__new__(cls)
        params._structure, params._leaves, params.loan = structure, tuple(leaves), None
        return params

    @classmethod
    def lent(cls, structure: Structure, loan: Loan) -> Self:
        params = cls.__new__(cls)
        params._structure, params.loan = structure, loan
        return params

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """A loan's leaves are made when they are first read."""
            if name != "_leaves":
                raise AttributeError(f"'Params' object has no attribute {name!r}")
            self._leaves, self.loan = tuple(map(self.loan.guard, self.loan.values)), None
            return self._leaves


register_node(Params)
