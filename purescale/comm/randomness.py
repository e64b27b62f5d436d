"""The ambient random generators, of which each rank has its own."""

from typing import Any, TypeAlias

import torch

from purescale.trees.generators import ambient_streams

States: TypeAlias = list[Any]


def draw_seeds(ranks: int) -> list[int]:
    """A seed for each rank, from the caller's torch generator."""
    return torch.randint(2**32, (ranks,), device="cpu").tolist()


def seed_generators(seed: int, device: torch.device) -> None:
    for stream in ambient_streams(device):
        stream.seed(seed)


def get_states(device: torch.device) -> States:
    return [stream.get_state() for stream in ambient_streams(device)]


def set_states(states: States, device: torch.device) -> None:
    for stream, state in zip(ambient_streams(device), states, strict=True):
        stream.set_state(state)
