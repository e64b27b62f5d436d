"""The private names that this package needs. tests/gradients/test_private.py holds what we assume of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

T = TypeVar("T", bound=Tensor)

# Without it, every result of an operation on a tensor subclass is turned into that subclass.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_memory(cls: type[T], like: Tensor, device: torch.device) -> T:
    """An instance of a `__torch_dispatch__` subclass. torch documents this call, under a private name."""
    shape, strides, offset = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=like.dtype, device=device)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments that an operator writes to, which only its schema tells."""
    if operator._schema.is_mutable:
        for position, argument in enumerate(operator._schema.arguments):
            if argument.is_write:
                yield args[position] if position < len(args) else kwargs.get(argument.name)


def run_when_ready(node: Node) -> None:
    """Give a node the priority that autograd gives to the leaves' own.

    Nodes run from the newest to the oldest, so one made before the forward pass would wait for the whole
    backward pass. The public hooks cost a Python call, and often a copy, for each parameter.
    """
    node._set_sequence_nr(2**63)  # type: ignore[attr-defined]


def never_compile(function: Any) -> None:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` would import the compiler, which takes seconds, and add to each call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def saved(node: Node, name: str, default: Any = None) -> Any:
    """An argument or a result of a node's forward operation, if it was kept. Nothing public shows them."""
    return getattr(node, f"_saved_{name}", default)


def output_shape(node: Node, number: int = 0) -> torch.Size:
    """The shape of a result of the node's forward operation."""
    return torch.Size(node._input_metadata[number].shape)


def function_of(node: Node) -> type | None:
    """The `autograd.Function` that made the node, unless it is one of torch's own operations."""
    return getattr(node, "_forward_cls", None)


def nodes_made() -> int:
    """How many nodes autograd has made on this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def hooks_made() -> int:
    """How many hooks of any kind the process has registered."""
    return RemovableHandle.next_id


class OperatorMode(TorchDispatchMode):
    """Sees each operator, also in a backward pass. torch documents the base class, in a private module."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import the compiler, which takes seconds. Use `never_compile`.
