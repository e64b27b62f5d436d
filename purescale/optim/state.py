"""Taking a state apart into named slots, so that no key depends on an optimizer's position."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import optree
from torch import Tensor

from purescale.layout.sharded import Sharded, is_sharded
from purescale.optim.trees import is_like, leaf_names, one_level
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree
from purescale.trees.params import Params
from purescale.trees.private import register_node

ByPath: TypeAlias = dict[str, dict[str, Any]]
"""For each parameter, its entry or its group in a state dict of torch.optim."""
Fetch: TypeAlias = Callable[[Tensor], Tensor]
"""Gives the values of a tensor of such a dict, which may be on another rank or in a file."""
COUNT = "step"
"""The slot in which the built-in optimizers count their updates."""
LAGS = "step_lag"
"""The slot that says how far each parameter's own count is behind that."""
MOMENTS = ("exp_avg", "exp_avg_sq", "grad_avg", "max_exp_avg_sq", "momentum_buffer", "square_avg")
"""The built-in optimizers' other slots, which all start from zero."""
INITIAL = "_purescale_initial"
"""The parameters' paths, on each tensor that a user's `init` made. `ps.restore` so knows it for a state."""
IS_UNREAD = "_purescale_is_unread"
"""On the count that `init` made, if no rate is a function of it. torch's SGD and Muon keep none."""
LOADER = "_purescale_loader"
"""On a meta tensor in a dict for `unflatten_state`: the function that reads its values."""


class Slots(dict[str, PyTree]):
    """Slots by name, as a pytree node. `forms` tell an optimizer of this `kind` whose each slot is."""

    def __init__(self, values: Mapping[str, PyTree], kind: str, forms: tuple[Any, ...]) -> None:
        super().__init__({name: values[name] for name in sorted(values)})
        self.kind, self.forms = kind, forms

    def __or__(self, changes: Mapping[str, PyTree]) -> Self:  # type: ignore[override]
        return type(self)({**self, **changes}, self.kind, self.forms)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Hashable, tuple[str, ...]]:
        return tuple(self.values()), (tuple(self), self.kind, self.forms), tuple(self)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[PyTree]) -> Self:
        return cls(dict(zip(static[0], values, strict=True)), *static[1:])


register_node(Slots)


class Form(NamedTuple):
    """One transform's state is `treespec`, filled with the slots `keys`."""

    treespec: optree.PyTreeSpec
    keys: tuple[str, ...]
    converted: frozenset[str] = frozenset()
    """The slots that it does not get as they are: a group has only its part, and a number is no tensor."""

    def build(self, slots: Mapping[str, PyTree], convert: Callable[..., PyTree], *args: Any) -> PyTree:
        values = [convert(slots[key], *args) if key in self.converted else slots[key] for key in self.keys]
        return self.treespec.unflatten(values)

    def slots_in(self, state: PyTree, name: str) -> dict[str, PyTree]:
        try:
            return dict(zip(self.keys, self.treespec.flatten_up_to(state), strict=True))
        except ValueError as error:
            raise ValueError(f"{name}'s update must return a state like that of its init: {error}") from None

    def renamed(self, names: Mapping[Any, str]) -> "Form":
        keys, converted = (map(names.__getitem__, own) for own in (self.keys, self.converted))
        return Form(self.treespec, tuple(keys), frozenset(converted))


def forms_of(state: PyTree, kind: str, count: int | None = None) -> tuple[Any, ...]:
    if not isinstance(state, Slots) or state.kind != kind or count not in (None, len(state.forms)):
        raise ValueError(f"this state is not that of this {kind}: make it with the same optimizer's init")
    return state.forms


def named_slots(state: PyTree, params: PyTree) -> tuple[optree.PyTreeSpec, dict[str, PyTree]]:
    """One optimizer's state as named slots, and the structure that rebuilds it from them, in order.

    A dict or a named tuple names its own slots. Any other state is the one slot "".
    """
    if not optree.tree_leaves(state, is_leaf=is_sharded):
        return optree.tree_structure(state), {}
    if not (isinstance(state, dict) or optree.is_namedtuple(state)) or is_like(state, params):
        return optree.treespec_leaf(), {"": state}
    values, form = one_level(state)
    return form, dict(zip(leaf_names(form), values, strict=True))


def fields_of(state: PyTree, params: PyTree) -> tuple[list[tuple[str, PyTree, bool]], optree.PyTreeSpec]:
    """Each tree of per-parameter values in a state, and each other value, as (name, value, is_tree)."""

    def is_tree(node: PyTree) -> bool:
        if isinstance(node, Tensor):  # A count may have the shape of a scalar parameter, but not its type.
            return isinstance(params, Tensor) and (node.shape, node.dtype) == (params.shape, params.dtype)
        return isinstance(node, Params | Sharded) or is_like(node, params)

    nodes, treespec = optree.tree_flatten(state, is_leaf=lambda node: isinstance(node, Lags) or is_tree(node))
    return list(zip(leaf_names(treespec), nodes, map(is_tree, nodes), strict=True)), treespec
