"""The private names that this package needs. tests/spmd/test_private.py holds what we assume of them."""

from torch import Tensor
from torch.autograd.graph import Node


def is_view(x: Tensor) -> bool:
    """Whether autograd counts it as a view. A detached tensor shares memory too, but is none."""
    return x._base is not None


def is_write_to_view(node: Node | None) -> bool:
    """Whether it is what autograd gives a base when a view of it is written."""
    return type(node).__name__ == "CopySlices"
