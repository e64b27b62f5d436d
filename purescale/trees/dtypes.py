"""Tensor types as text, for what travels as data."""

import torch

_NAMED = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype)


def dtype_named(name: str) -> torch.dtype:
    return _NAMED[name]
