"""The one protocol of all optimizers, as in optax: `init` makes a state, `update` transforms gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.optim import private
from purescale.optim.rates import Rate
from purescale.optim.trees import leaves_of
from purescale.trees.devices import to_device
from purescale.trees.lags import Lags
from purescale.trees.outline import Outline, PyTree

Paths: TypeAlias = frozenset[str]


class Updates(NamedTuple):
    """What goes into a transform and what comes out: gradients at first, and in the end what to add."""

    tree: PyTree
    scale: Tensor | None = None
    limit: float | None = None
    """With `scale`, clipping that is decided but not done, so that a kernel can do it as it reads."""
    is_writable: bool = False

    def clipped(self) -> PyTree:
        tree = self.tree
        if (scale := self.scale) is not None:
            tree = optree.tree_map(lambda g: (g * scale.to(g.device)).to(g.dtype), tree)
        if (limit := self.limit) is not None:
            tree = optree.tree_map(lambda g: g.clamp(-limit, limit), tree)
        return tree


Updated: TypeAlias = tuple[Updates, PyTree]


class Context(NamedTuple):
    """What else a transform may need to know about one step."""

    backend: Backend | None = None
    is_staged: bool = False
    """Stages update at different times, so a collective over all ranks would pair up the wrong updates."""
    unused: Paths = frozenset()
    """The parameters that the loss did not reach. Their updates must be zero, and their state must stay."""
    when: Tensor | None = None
    """Whether the step counts, if the host cannot know. Only `writes` need to heed it."""
    writes: list[Callable[[], object]] | None = None
    """Given to the last transform of a step in place. It may queue its kernels here, and return updates of
    None. They run once nothing can fail any more."""
    norm: tuple[PyTree, Tensor] | None = None
    """The gradients that the step was given, with their global norm, if that is known."""

    def queue_add(self, params: PyTree, updates: Updates) -> None:
        """Queue the write that moves the weights, unless the transform has queued its own."""
        if self.writes is not None and updates.tree is not None and (leaves := leaves_of(updates.clipped())):
            self.writes.append(partial(_add_, leaves_of(params), leaves, self.when))


def _add_(params: list[Tensor], updates: list[Tensor], when: Tensor | None) -> None:
    private.add_(params, updates if when is None else [torch.where(when.to(x.device), x, 0) for x in updates])


class Transform:
    """An optimizer from the inside. It sees only trainable parameters, and a tied weight once."""

    name: str
    """Tells its slots from another's of the same name."""
    is_stateless = False
    is_built_in = True
    """Whether no user's code makes its state, which so shares memory with nothing."""
    rates: Sequence[Rate] = ()
    """Those of the built-in optimizers that it consists of."""
    has_direction = False
    family = "other"
    """The kind of its direction, which an asynchronous schedule may ask for."""

    def bind(self, outline: Outline, paths: Paths) -> "Transform":
        """This transform for `paths`, with its selectors matched against the model. Only such a one runs."""
        return self

    def init(self, params: PyTree) -> PyTree:
        return {}

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        raise NotImplementedError

    def direction(self, state: PyTree, params: PyTree, context: Context, *, at_rate: bool) -> PyTree:
        """The step that the state gives now: for each unit of rate, or else at the next update's rate."""
        raise NotImplementedError


def choose(when: Tensor | None, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `when` holds, else `old`, without reading `when` unless a Python value differs."""
    if when is None or new is old:
        return new
    if isinstance(new, Lags):
        return replace(new, behind=choose(when, new.behind, old.behind))
    if isinstance(new, Tensor):
        device = new.device if when.is_cpu else when.device
        return torch.where(*(to_device(torch.as_tensor(x), device) for x in (when, new, old)))
    if optree.tree_is_leaf(new):
        return new if new == old or when else old
    return optree.tree_map(partial(choose, when), new, old, is_leaf=lambda node: isinstance(node, Lags))
