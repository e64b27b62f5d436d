"""The private names that this package needs. tests/optim/test_private.py holds what we assume of them.

torch.optim's public functions reach the same kernels, but import torch._dynamo (seconds, on every rank), want
a step tensor for each parameter, and regroup their lists on every call.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _pytree

fused_adam_: Callable[..., None] = torch._fused_adam_
fused_adamw_: Callable[..., None] = torch._fused_adamw_
fused_sgd_: Callable[..., None] = torch._fused_sgd_

# One kernel launch for a list of tensors. They are in torch's API reference, despite the underscore.
add: Callable[..., Any] = torch._foreach_add
add_: Callable[..., None] = torch._foreach_add_
addcmul: Callable[..., Any] = torch._foreach_addcmul
addcmul_: Callable[..., None] = torch._foreach_addcmul_
clamp_max_: Callable[..., None] = torch._foreach_clamp_max_
clamp_min: Callable[..., Any] = torch._foreach_clamp_min
lerp_: Callable[..., None] = torch._foreach_lerp_
mul: Callable[..., Any] = torch._foreach_mul
mul_: Callable[..., None] = torch._foreach_mul_
neg: Callable[..., Any] = torch._foreach_neg

# torch.compile follows torch's own trees, and hands their leaves to a function as tensors without values.
tree_flatten: Callable[..., Any] = _pytree.tree_flatten
TreeSpec: Any = _pytree.TreeSpec
is_fake: Callable[[Any], bool] = fake_tensor.is_fake
TRACES_ONLY_CONSTANTS = torch.__version__ < "2.13"
"""Whether a function that the compiler calls as it traces can be given no object of ours."""
assert_async: Callable[..., None] = torch._assert_async


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function that `torch.compile` was given, or `fn` if it is no result of that."""
    return getattr(fn, "_torchdynamo_orig_callable", fn)


def graphs_made() -> int:
    """How many graphs this process has compiled."""
    return int(sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"])
