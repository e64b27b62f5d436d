"""A split value as its part and a few numbers, so that a pipeline's stages hand each other only parts."""

from typing import Any

import numpy as np
from torch import Tensor

from purescale.spmd.resharding import SplitMesh
from purescale.spmd.shardings import Cut, cached
from purescale.spmd.tensor import Part, SplitTensor, wrap


def description_of(x: Tensor) -> Any:
    """It can be written as JSON, and is None for a plain tensor."""
    if not isinstance(x, SplitTensor):
        return None
    return x._part.shape, [(y.dim, *y.runs()) if isinstance(y, Cut) else y for y in x._part.sharding]


def from_description(mesh: SplitMesh, local: Tensor, description: Any) -> Tensor:
    if description is None:
        return local
    shape, axes = description
    sharding = (x if isinstance(x, str) else _cut(x[0], tuple(x[1]), tuple(x[2])) for x in axes)
    return wrap(Part(local, mesh, tuple(sharding), tuple(shape)))  # type: ignore[arg-type]


@cached
def _cut(dim: int, owners: tuple[int, ...], lengths: tuple[int, ...]) -> Cut:
    return Cut.of(dim, np.repeat(owners, lengths))
