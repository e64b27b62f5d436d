"""A rank's shares of the weights, as split values."""

import numpy as np
from torch import Tensor

from purescale.layout.axes import WEIGHT_AXES
from purescale.layout.layout import ShardLayout
from purescale.layout.split import Shape, Split, shares_of
from purescale.spmd.resharding import SplitMesh
from purescale.spmd.shardings import COPY, Cut, Sharding, cached
from purescale.spmd.tensor import Part, wrap


class SplitWeights:
    """For one layout. What is not split is a copy, whose gradient the reduction sums over both axes."""

    def __init__(self, layout: ShardLayout, mesh: SplitMesh) -> None:
        self.mesh, self._outline, self._splits = mesh, layout.outline, dict(layout.tensor_plan)
        self._ranks = layout.size(*WEIGHT_AXES)

    def __call__(self, path: str, share: Tensor) -> Tensor:
        shape, split = self._outline.shape(path), self._splits.get(path)
        if split is None and not share.is_floating_point():  # Such as quantised weights, which kernels read.
            return share
        own = COPY if split is None else _cut(shape, split, self._ranks)
        sharding: Sharding = tuple(own if axis in WEIGHT_AXES else COPY for axis in self.mesh.grid.names)
        return wrap(Part(share, self.mesh, sharding, shape, is_weight=True, path=path))


@cached
def _cut(shape: Shape, split: Split, ranks: int) -> Cut:
    owners = np.empty(shape[split.dim], np.uint16)
    for rank, share in enumerate(shares_of("", shape, {"tensor": split}, {"tensor": ranks})):
        for part in share.ranges[split.dim]:
            owners[part.start : part.stop] = rank
    return Cut.of(split.dim % len(shape), owners)
