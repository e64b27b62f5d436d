"""The private names that this package needs. tests/planning/test_private.py holds what we assume of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node

_KEYS = torch._C.DispatchKey


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel of an operator that is only made of others. In inference mode, a mode gets those whole."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_composite = torch._C._dispatch_has_kernel(operator.name()) and has(_KEYS.CompositeImplicitAutograd)
    kernel = partial(operator._op_dk, _KEYS.CompositeImplicitAutograd)
    return kernel if is_composite and not has(_KEYS.CPU) else None


def touches_tensors(operator: Any) -> bool:
    """Whether an operator returns or writes any, which only its schema tells."""
    schema = operator._schema
    return schema.is_mutable or any("Tensor" in str(result.type) for result in schema.returns)


def running_node() -> Node | None:
    """The node whose backward is running, which tells the part of the model that an operation belongs to."""
    return torch._C._current_autograd_node()
