"""Muon, which needs each matrix whole."""

import math
from dataclasses import dataclass

import optree
import torch
from torch import Tensor

from purescale.optim.built_in import BuiltIn
from purescale.optim.optimizer import Optimizer, optimizer_of
from purescale.optim.rates import Rate, rate_at, require
from purescale.optim.transform import Context, Paths, Transform, Updated, Updates
from purescale.optim.unused import skipping
from purescale.optim.whole import Wholes, map_whole
from purescale.trees.outline import Outline, PyTree


def muon(
    lr: Rate = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    *,
    ns_dtype: torch.dtype = torch.bfloat16,
    stacked: bool = False,
) -> Optimizer:
    """Momentum, orthogonalised by Newton-Schulz iterations in `ns_dtype`, as `torch.optim.Muon`.

    It refuses all but real matrices: give the other parameters another optimizer with `partition`. With
    `stacked`, it also takes a tensor of three dimensions as a stack of matrices, such as experts are. On a
    sharded tree the step needs the backend, and each tensor is iterated on one rank.

    Example:
        >>> opt, w = ps.optim.muon(0.1), torch.ones(1, 1)
        >>> ps.step(opt, w, opt.init(w), torch.ones(1, 1))[0].round(decimals=2)
        tensor([[0.9200]])
    """
    options = (momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn, ns_dtype, stacked)
    return optimizer_of(Muon(lr, weight_decay, *options))


@dataclass(frozen=True, eq=False)
class Muon(BuiltIn):
    momentum: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None
    ns_dtype: torch.dtype
    stacked: bool

    name, torch_class, torch_has_count = "muon", torch.optim.Muon, False
    slots = ("momentum_buffer",)  # As in torch, also with a momentum of 0.

    def __post_init__(self) -> None:
        super().__post_init__()
        require("ns_steps", self.ns_steps, below=100)
        if len(self.ns_coefficients) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, not {self.ns_coefficients!r}")
        if (how := self.adjust_lr_fn) not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {how!r}")

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        for path in sorted(paths - outline.frozen):
            if not 2 <= len(outline.shape(path)) <= 2 + self.stacked or outline.dtype(path).is_complex:
                raise ValueError(
                    f"muon takes only real matrices, but {path!r} has the shape {outline.shape(path)}. Use "
                    "partition({lambda path, p: p.ndim == 2: muon()}, default=adamw()), or stacked=True for "
                    "a stack of matrices"
                )
        return self

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        count, lags, [before] = self.read(state, params)
        lr, tree = rate_at(self.lr, count), grads.clipped()
        ahead = buffers = optree.tree_map(lambda b, g: b.lerp(g, 1 - self.momentum), before, tree)
        if self.nesterov:
            ahead = optree.tree_map(lambda g, b: g.lerp(b, self.momentum), tree, buffers)
        moves = map_whole(self._orthogonalised, {"h": ahead}, {"h": ahead}, params, context.backend)["h"]
        moves = optree.tree_map(lambda h, p: -lr * h.add(p, alpha=self.weight_decay), moves, params)
        updates, buffers = skipping(context.unused, moves, buffers, before)
        return updates, self.next_state(state, lags, [buffers], context.unused)

    def directions(self, state: PyTree, params: PyTree, context: Context) -> PyTree:
        buffers = {"h": self.read(state, params)[2][0]}
        return map_whole(self._orthogonalised, buffers, buffers, params, context.backend)["h"]

    def _orthogonalised(self, path: str, wholes: Wholes) -> Wholes:
        x, (rows, columns) = wholes["h"], wholes["h"].shape[-2:]
        ortho = self._newton_schulz(x) if x.dim() == 2 else torch.stack([*map(self._newton_schulz, x)])
        if self.adjust_lr_fn == "match_rms_adamw":
            return {"h": ortho.to(x.dtype) * (0.2 * math.sqrt(max(rows, columns)))}
        return {"h": ortho.to(x.dtype) * math.sqrt(max(1, rows / max(columns, 1)))}

    def _newton_schulz(self, matrix: Tensor) -> Tensor:
        """Push every singular value toward 1, by an odd quintic."""
        is_tall = matrix.shape[0] > matrix.shape[1]
        wide = (matrix.mT if is_tall else matrix).to(self.ns_dtype)
        wide = wide.div(wide.norm().clamp(min=self.eps))
        linear, cubic, quintic = self.ns_coefficients
        for _ in range(self.ns_steps):
            gram = wide @ wide.mT
            wide = wide.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
        return wide.mT if is_tall else wide
