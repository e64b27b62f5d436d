"""The private names that this package needs. tests/optim/test_private.py holds what we assume of them.

torch.optim's public functions reach the same kernels, but import torch._dynamo (seconds, on every rank), want
a step tensor for each parameter, and regroup their lists on every call.
"""

from collections.abc import Callable
from typing import Any

import torch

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
