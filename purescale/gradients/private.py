"""The private names that this package needs. tests/gradients/test_private.py holds what we assume of them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from purescale.trees.private import unwatched


def saved(node: Node, name: str, default: Any = None) -> Any:
    """An argument or a result of a node's forward operation, if it was kept. Nothing public shows them."""
    value = getattr(node, f"_saved_{name}", default)
    if torch._C._len_torch_dispatch_stack() and type(value) is Tensor and not value.dim():
        with unwatched():  # A mode would be handed the Python number that it may wrap, and fail.
            return value.view(())
    return value


def saved_tensors(node: Node) -> list[Tensor | None]:
    """All that one of torch's own operations has kept."""
    kept = [saved(node, name) for name in _names_of_saved(type(node))]
    return [x for each in kept for x in (each if isinstance(each, tuple) else [each])]


@cache
def _names_of_saved(cls: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(cls) if name.startswith("_raw_saved_")]


def output_shape(node: Node, number: int = 0) -> torch.Size:
    """The shape of a result of the node's forward operation."""
    return torch.Size(node._input_metadata[number].shape)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def has_hooks(node: Node) -> bool:
    """A new hook's handle leads to the others of its kind."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (before, after))


def hooks_made() -> int:
    """How many hooks of any kind the process has registered."""
    return RemovableHandle.next_id
