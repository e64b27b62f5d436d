"""Plain operations that need care once a GPU is involved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from purescale.trees.private import is_transformed


def to_device(x: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """`x.to(device)`, where an upload neither waits for the GPU nor reads `x` after this returns.

    A plain upload waits, and `non_blocking=True` reads pinned memory whenever the stream gets to it. So this
    one goes through a pinned copy of its own, which torch keeps until then.
    """
    is_upload = x.is_cpu and device.type == "cuda"
    if not is_upload or type(x) is not Tensor or x.layout != torch.strided or is_transformed():
        return x.to(device, copy=copy)
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)


def own_device(named: torch.device) -> torch.device:
    """What a device that another rank named means here: its GPU stands for this rank's."""
    return torch.device("cuda", torch.cuda.current_device()) if named.type == "cuda" else named


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """A bare `torch.inference_mode(False)` turns on autograd's threads, which hangs simulated ranks."""
    has_threads = torch.autograd.is_multithreading_enabled()
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(has_threads):
        yield
