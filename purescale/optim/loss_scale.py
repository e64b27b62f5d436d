"""Dynamic loss scaling as a value."""

from collections.abc import Iterable
from typing import Self

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.sharded import Sharded, is_sharded
from purescale.layout.unreached import unmarked
from purescale.optim.agreement import agreed
from purescale.optim.rates import require
from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree
from purescale.trees.private import register_node

_SMALLEST = 2.0**-24
"""At zero, no gradient would ever be finite again."""


class LossScale:
    """The factor that keeps float16 gradients from underflowing. It is a pytree, so it saves like any value.

    Args:
        value: The scale to start from.
        growth_factor: What the scale is multiplied by after `growth_interval` finite steps in a row.
        backoff_factor: What it is multiplied by after an overflow.

    Attributes:
        value: The scale, a float32 scalar tensor.
        clean_steps: The finite steps since it last changed.

    Example:
        >>> ps.LossScale(1024).adjust(False).value
        tensor(512.)
    """

    __slots__ = ("_options", "clean_steps", "value")

    def __init__(
        self,
        value: float = 2.0**16,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        require("value", value, least=_SMALLEST, below=torch.finfo(torch.float32).max)
        require("growth_factor", growth_factor, least=1)
        require("backoff_factor", backoff_factor, least=_SMALLEST, below=1)
        require("growth_interval", growth_interval, least=1)
        self.value = torch.tensor(value, dtype=torch.float32)
        self.clean_steps = torch.zeros((), dtype=torch.int64)
        self._options = (growth_factor, backoff_factor, growth_interval)

    def adjust(self, finite: Tensor | bool) -> Self:
        """The scale for the next step, given whether this one's gradients were finite. No host sync."""
        growth_factor, backoff_factor, growth_interval = self._options
        finite = torch.as_tensor(finite)
        if finite.dtype != torch.bool or finite.dim():
            raise TypeError(f"adjust takes one boolean, as from ps.all_finite, not a {finite.dtype} tensor")
        value, clean_steps = (to_device(x, finite.device) for x in self.tree_flatten()[0])
        clean_steps = (clean_steps + 1) * finite
        due = clean_steps >= growth_interval
        grown = value * growth_factor
        if_finite = torch.where(due & grown.isfinite(), grown, value)
        value = torch.where(finite, if_finite, (value * backoff_factor).clamp(min=_SMALLEST))
        return self.tree_unflatten(self._options, (value, clean_steps * ~due))

    def __repr__(self) -> str:
        return f"LossScale(value={self.value}, clean_steps={self.clean_steps})"

    def tree_flatten(self) -> tuple[tuple[Tensor, Tensor], tuple[float, float, int], tuple[str, str]]:
        return (self.value, self.clean_steps), self._options, ("value", "clean_steps")

    @classmethod
    def tree_unflatten(cls, options: tuple[float, float, int], leaves: Iterable[Tensor]) -> Self:
        scale = cls.__new__(cls)
        scale._options = options
        scale.value, scale.clean_steps = leaves
        return scale


register_node(LossScale)


def all_finite(grads: PyTree, backend: Backend | None = None) -> Tensor:
    """Whether no element on any rank is infinite or NaN: a boolean scalar tensor, the same on every rank.

    It makes no host sync. A tree that is sharded over several ranks needs the backend.

    Example:
        >>> ps.all_finite({"w": torch.tensor([1.0, torch.inf])})
        tensor(False)
    """
    nodes = optree.tree_leaves(grads, is_leaf=is_sharded)
    layouts = [node.layout for node in nodes if isinstance(node, Sharded)]
    if backend is None and any(layout.ranks > 1 for layout in layouts):
        raise ValueError("these gradients are spread over several ranks: pass the backend to all_finite")
    leaves = [unmarked(x) for x in optree.tree_leaves(grads)]
    leaves = [x for x in leaves if x.numel() and (x.is_floating_point() or x.is_complex())]
    if backend is None:
        device = leaves[0].device if leaves else torch.device("cpu")
    else:
        device = torch.device("cpu") if any(layout.offload for layout in layouts) else backend.device
    extremes = [extreme.to(device) for leaf in leaves for extreme in _extremes(leaf.detach())]
    finite = torch.stack([torch.zeros((), device=device), *extremes]).isfinite().all()
    return finite if backend is None else agreed(backend.all_reduce((~finite).float()) == 0, backend)


def _extremes(leaf: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest element, in one pass with no temporary. A NaN spreads to both."""
    if leaf.is_complex():
        leaf = torch.view_as_real(leaf.resolve_conj())
    if not any(leaf.stride()):  # A frozen parameter's gradient is one zero, repeated.
        leaf = leaf[(0,) * leaf.dim()]
    return torch.aminmax(leaf)
