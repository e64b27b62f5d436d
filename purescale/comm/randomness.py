"""The ambient random generators, of which each rank has its own."""

import ctypes
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def draw_seeds(ranks: int) -> list[int]:
    """A seed for each rank, from the caller's torch generator."""
    return torch.randint(2**32, (ranks,), device="cpu").tolist()


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class States(NamedTuple):
    cpu: Tensor
    gpu: Tensor | None
    python: tuple[Any, ...]
    numpy: Any
    numpy_memory: bytes | None


def get_states(device: torch.device, earlier: States | None = None) -> States:
    """The states as they are now. Reading numpy's is slow, so that of `earlier` is kept if it still holds."""
    memory = _numpy_memory()
    # Taking the spare normal value, which numpy keeps apart, leaves that memory as it was.
    if earlier and memory and memory == earlier.numpy_memory and not earlier.numpy["has_gauss"]:
        numpy = earlier.numpy
    else:
        numpy = np.random.get_state(legacy=False)
        if memory:
            numpy["state"]["key"] = numpy["state"]["key"].tolist()  # set_state reads a list 40 times faster.
    gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return States(torch.get_rng_state(), gpu, random.getstate(), numpy, memory)


def set_states(states: States, device: torch.device) -> None:
    torch.set_rng_state(states.cpu)
    if states.gpu is not None:
        torch.cuda.set_rng_state(states.gpu, device)
    random.setstate(states.python)
    np.random.set_state(states.numpy)


def _numpy_memory() -> bytes | None:
    """The 624 words and the position of numpy's ambient Mersenne Twister, unless it was replaced."""
    generator = np.random.mtrand.get_bit_generator()
    is_usual = type(generator) is np.random.MT19937
    return ctypes.string_at(generator.ctypes.state_address, 4 * 625) if is_usual else None
