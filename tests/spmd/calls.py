"""Comparing one call on split values with the same call on plain tensors."""

import numpy as np
import optree
import torch

from purescale.spmd.resharding import reshard
from purescale.spmd.shardings import COPY, PARTIAL, Cut
from purescale.spmd.tensor import Part, wrap
from purescale.trees.split_value import whole


def split(x, mesh, how):
    """`how` is COPY, PARTIAL, or a dim, of which the first rank gets more than half."""
    if not x.dim():
        return x
    if isinstance(how, int):
        size = x.size(dim := how % x.dim())
        how = Cut.of(dim, np.arange(size) > size // 2)
    if how == PARTIAL and not x.is_floating_point():
        how = COPY
    local = reshard(x, mesh, mesh.whole, (how,))
    if how == PARTIAL:  # Both ranks get half, and the whole gradient.
        local = local + (x.detach().nan_to_num(0, 0, 0) * (mesh.grid.ranks[0] - 0.5))
    return wrap(Part(local, mesh, (how,), tuple(x.shape)))


def outcome(fn, inputs, prepare=lambda x: x):
    """The results, and the gradients that they give the inputs."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    results = [whole(x) for x in optree.tree_leaves(fn(*(prepare(x.clone()) for x in leaves)))]
    for y in results:
        if isinstance(y, torch.Tensor) and y.requires_grad:
            y.backward(torch.arange(y.numel()).view(y.shape).cos().to(y.dtype), retain_graph=True)
    return results, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
