"""LAMB, which needs only each tensor's norms."""

from dataclasses import dataclass

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.axes import STAGE_AXES
from purescale.layout.sharded import Sharded
from purescale.optim.adam import Adam
from purescale.optim.built_in import BuiltIn
from purescale.optim.optimizer import Optimizer, optimizer_of
from purescale.optim.rates import Rate, rate_at
from purescale.optim.transform import Context, Updated, Updates
from purescale.sharding.norms import CountedOnce, global_norm
from purescale.trees.outline import PyTree


def lamb(
    lr: Rate = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6, weight_decay: float = 0.0
) -> Optimizer:
    """LAMB: AdamW's step r, times |W| / |r| for each tensor W (times 1 if either norm is 0).

    On a sharded tree the step needs the backend, and communicates just the norms.

    Example:
        >>> opt, w = ps.optim.lamb(0.1), torch.ones(2)
        >>> ps.step(opt, w, opt.init(w), torch.ones(2))[0]
        tensor([0.9000, 0.9000])
    """
    return optimizer_of(Lamb(lr, weight_decay, betas, eps))


@dataclass(frozen=True, eq=False)
class Lamb(BuiltIn):
    betas: tuple[float, float]
    eps: float

    name, slots = "lamb", ("exp_avg", "exp_avg_sq")

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        lr = rate_at(self.lr, self.read(state, params)[0])
        moves, state = self._adamw.update(grads, state, params, context._replace(writes=None))
        trusted = _trusted(moves.tree, params, context.backend)
        return Updates(optree.tree_map(lambda x: (lr * x).to(x.dtype), trusted)), state

    def directions(self, state: PyTree, params: PyTree, context: Context) -> PyTree:
        return _trusted(self._adamw.directions(state, params, context), params, context.backend)

    @property
    def _adamw(self) -> Adam:
        """At a rate of 1."""
        return Adam(1.0, self.weight_decay, False, True, self.betas, self.eps, amsgrad=False)


def _trust(step_norm: Tensor, weight_norm: Tensor) -> Tensor:
    either_zero = (step_norm == 0) | (weight_norm == 0)
    return torch.where(either_zero, 1, weight_norm / torch.where(either_zero, 1, step_norm))


def _trusted(tree: PyTree, params: PyTree, backend: Backend | None) -> PyTree:
    """Each tensor of `tree` times its trust ratio. Only norms are communicated."""
    if not isinstance(tree, Sharded):
        return optree.tree_map(lambda x, w: (x * _trust(*map(global_norm, (x, w)))).to(x.dtype), tree, params)
    if not tree.leaves:
        return tree
    paths, norms = CountedOnce(tree, backend, over=STAGE_AXES).norms(tree, params)
    factors = dict(zip(paths, _trust(*norms), strict=True))
    pairs = zip(tree.leaves, tree.layout.held_pieces, strict=True)
    cuts = ([leaf[:0], *(leaf[x.in_leaf] * factors[x.path] for x in pieces)] for leaf, pieces in pairs)
    return Sharded(tree.layout, map(torch.cat, cuts))
