"""A hypothesis strategy for parameter trees."""

from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from purescale.trees.outline import PyTree
from purescale.trees.params import Params

_NAMES = st.sampled_from(["w", "b", "head", "2", "10"])
_SHAPES = st.lists(st.integers(1, 5), max_size=3).map(tuple) | st.just((0, 2))


@st.composite
def parameter_trees(draw: st.DrawFn, *, dtype: torch.dtype = torch.float64, max_leaves: int = 6) -> PyTree:
    """Nested dicts, lists and tuples of small random tensors, or a `Params` with ties and frozen parts.

    A tree has from 1 to `max_leaves` distinct tensors, among them scalars and empty ones.
    """
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def tensor(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype)

    if draw(st.booleans()):
        paths = st.tuples(st.sampled_from(["root", "h.0", "h.1", "h.10"]), _NAMES).map(".".join)
        names = draw(st.lists(paths, min_size=1, max_size=max_leaves, unique=True))
        tensors = {name: tensor(draw(_SHAPES)) for name in names}
        if draw(st.booleans()):
            tensors["tied"] = tensors[draw(st.sampled_from(names))]
        return Params(tensors, frozen=[name for name in names[1:] if draw(st.integers(0, 3)) == 3])

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        lists = st.lists(children, min_size=1, max_size=3)
        return st.dictionaries(_NAMES, children, min_size=1) | lists | lists.map(tuple)

    tree = draw(st.recursive(_SHAPES.map(tensor), containers, max_leaves=max_leaves))
    return [tree] if isinstance(tree, Tensor) else tree
