"""Users' own objects, on their way from one process to another."""

import io
from typing import Any

import cloudpickle
import torch

_GPUS = [f"cuda:{index}" for index in range(128)]  # torch keeps a device's number in a signed byte.


def dumps(value: Any) -> bytes:
    """Unlike plain pickle, torch.save keeps views of one storage as views."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle, pickle_protocol=cloudpickle.DEFAULT_PROTOCOL)
    return buffer.getvalue()


def loads(data: bytes, device: torch.device | str) -> Any:
    """Tensors from any GPU land on `device`. On the sender's, they would cost a context there."""
    return torch.load(io.BytesIO(data), map_location=dict.fromkeys(_GPUS, str(device)), weights_only=False)
