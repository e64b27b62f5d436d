"""A model's buffers across ranks."""

from collections import defaultdict

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree, walk


def from_first_rank(buffers: PyTree, backend: Backend) -> PyTree:
    """The first rank's buffers, with one broadcast for each type."""
    if backend.size == 1:
        return buffers
    leaves, treespec = optree.tree_flatten(buffers)
    by_type = defaultdict(list)
    for _, index in sorted(walk(treespec.unflatten(range(len(leaves))))):
        if isinstance(leaves[index], Tensor):
            by_type[leaves[index].dtype].append(index)
    for indices in by_type.values():
        flat = torch.cat([to_device(leaves[index], backend.device).reshape(-1) for index in indices])
        backend.group.broadcast(flat, 0, label="buffers").wait()
        for index, part in zip(
            indices, flat.split([leaves[index].numel() for index in indices]), strict=True
        ):
            leaves[index] = part.view(leaves[index].shape).clone()
    return treespec.unflatten(leaves)
