"""The private names that this package needs. tests/spmd/test_private.py holds what we assume of them."""

import torch
from torch import Tensor
from torch.autograd.graph import Node


def is_redispatched(function: object) -> bool:
    """Whether it is an operator that a `__torch_dispatch__` passes on, and not one that the user calls."""
    if type(function) is not torch._ops.OpOverload:
        return False
    is_dispatching = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.PythonTLSSnapshot)
    return (
        is_dispatching or function is torch.ops.aten.detach.default
    )  # Autograd hands that straight to a mode.


def is_view(x: Tensor) -> bool:
    """Whether autograd counts it as a view. A detached tensor shares memory too, but is none."""
    return x._base is not None


def is_write_to_view(node: Node | None) -> bool:
    """Whether it is what autograd gives a base when a view of it is written."""
    return type(node).__name__ == "CopySlices"
