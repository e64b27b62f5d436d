"""Comparing the results of two runs of a module."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purescale.modules.state import is_state


def parts_of(value: Any, *, opens_objects: bool = False) -> Iterator[Any]:
    """A flat list to compare. Unless opened, an object such as a key-value cache counts by its class."""
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor | int | float | str):
            yield value
        elif isinstance(value, np.ndarray | np.generic):
            yield repr(value.tolist())
        elif id(value) not in seen:
            items = _items(value, opens_objects)
            yield type(value).__qualname__ if items is None else len(items)
            if items and not isinstance(value, tuple):
                seen[id(value)] = value
            pending += reversed(items or ())


def _items(value: Any, opens_objects: bool) -> list[Any] | None:
    if hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    elif opens_objects and isinstance(value, nn.Module):
        value = value.state_dict()
    elif opens_objects and is_state(value) and not isinstance(value, Mapping):
        value = getattr(value, "__dict__", None) or value
    if isinstance(value, Mapping):
        return list(value.items())
    return list(value) if isinstance(value, list | tuple | deque | set) else None


def are_close(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(map(_is_close, found, expected))


def _is_close(found: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return type(found) is type(expected) and repr(found) == repr(expected)
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    # A GPU's sums change order from run to run.
    margin = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) * (1e-6 if expected.is_cpu else 1e-3)
    return torch.allclose(found, expected, rtol=0, atol=margin, equal_nan=True)
