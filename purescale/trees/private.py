"""The private names that several packages need. The test_private.py files hold what we assume of them."""

import ctypes
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from types import FunctionType
from typing import Any, TypeVar, cast

import optree
import optree.registry
import torch
import torch.utils._pytree as torch_pytree
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

F = TypeVar("F", bound=Callable[..., Any])
# Without it, every result of an operation on a tensor subclass is turned into that subclass.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
T = TypeVar("T", bound=Tensor)
# A module's registries. Its public setters refuse plain tensors as parameters, and are ten times slower.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
SCHEMA = "_schema"  # Only operators have one.
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
"""Whether a profiler records this thread. The public ranges cost microseconds even if none does."""


def unrecorded(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """For a tensor subclass to run an operator that the profiler has recorded already, on its way there."""
    torch._C._autograd._enable_record_function(False)
    try:
        return operator(*args, **kwargs)
    finally:
        torch._C._autograd._enable_record_function(True)


def register_node(cls: Any) -> None:
    """Make a class with `tree_flatten` and `tree_unflatten` a node for bare optree calls and for torch.func.

    optree's public registration needs a namespace, which a bare `tree_map` ignores, and torch.func reads only
    torch's own registry, which has no public name.
    """

    def flatten(node: Any) -> tuple[list[Any], Any]:
        children, static, _ = node.tree_flatten()
        return list(children), static

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, static, keys = node.tree_flatten()
        return list(zip(map(torch_pytree.MappingKey, keys), children, strict=True)), static

    namespace = vars(optree.registry)["__GLOBAL_NAMESPACE"]
    optree.register_pytree_node(cls, cls.tree_flatten, cls.tree_unflatten, namespace=namespace)
    torch_pytree.register_pytree_node(
        cls,
        flatten,
        lambda children, static: cls.tree_unflatten(static, children),
        serialized_type_name=f"purescale.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def count_tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors and arrays use this memory. No public call tells whether a write would be seen."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` itself is one user.


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor or a view of it was written in place. Inference mode keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def as_plain_tensors() -> AbstractContextManager[None]:
    """Turn off subclasses' `__torch_function__`. The public way, `super()`, makes each result a subclass."""
    return torch._C.DisableTorchFunctionSubclass()


def are_tensors_plain() -> bool:
    """Whether the caller is inside `as_plain_tensors`, where a mode is still told of subclasses."""
    return not torch._C._is_torch_function_enabled()


def shares_memory(x: Tensor, y: Tensor) -> bool:
    """Whether one is a view or an alias of the other. `_base` would miss it in inference mode."""
    return bool(torch._C._is_alias_of(x, y))  # type: ignore[attr-defined]


@cache
def without_overrides(function: Any) -> Any:
    """A copy of one of torch's Python functions that runs its body, whatever the classes of its arguments."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


def is_transformed() -> bool:
    """Whether the caller runs under a torch.func transform, which torch has no public test for."""
    return bool(torch._C._are_functorch_transforms_active())


def is_in_function() -> bool:
    """Whether the caller runs in the forward of an `autograd.Function`, which turns off both kinds of AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def untransformed() -> AbstractContextManager[None]:
    """Step outside torch.func's transforms, where new tensors have no storage and old ones are frozen."""
    return torch._C._DisableFuncTorch()  # type: ignore[no-any-return,unused-ignore]


def without_function_modes() -> AbstractContextManager[None]:
    """Hide calls from each `TorchFunctionMode`, as they are inside a `__torch_dispatch__`."""
    return torch._C.DisableTorchFunction()


@contextmanager
def unwatched() -> Iterator[None]:
    """Run operations where no mode or tensor subclass sees them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def keywords_of(func: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Those of a call that a `TorchFunctionMode` is given.

    torch's `l1_loss` does not hand on its `weight=`, so only its own frame still has it.
    """
    if func is torch.nn.functional.l1_loss and not torch.compiler.is_dynamo_compiling():
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is func.__code__ and (weight := frame.f_locals.get("weight")) is not None:
                return {"weight": weight, **(kwargs or {})}
    return kwargs or {}


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """The arguments that an operator writes to, which only its schema tells."""
    if operator._schema.is_mutable:
        for position, argument in enumerate(operator._schema.arguments):
            if argument.is_write:
                yield args[position] if position < len(args) else kwargs.get(argument.name)


def never_compile(function: Any) -> None:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` would import the compiler, which takes seconds, and add to each call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def outside_graphs(function: F) -> F:
    """For what talks to other ranks: compiled code breaks its graph, and calls this eagerly."""
    reason = f"{function.__qualname__} runs between graphs"

    @wraps(function)
    def eager(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break(msg=reason)
        return function(*args, **kwargs)

    never_compile(eager)
    return cast(F, eager)


def break_graph(reason: str) -> None:
    """End the graph that is being compiled here. With `fullgraph=True` that raises, and gives the reason."""
    torch._dynamo.graph_break(reason)


def object_at(address: int) -> Any:
    """The object with this `id`, which the traced frame must hold.

    torch 2.11's compiler passes only constants to a function that it calls while it traces.
    """
    return ctypes.cast(address, ctypes.py_object).value


def forcing_eager() -> AbstractContextManager[Any]:
    """Compiled functions run eagerly in it. There are none before the compiler's import, which is slow."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def without_dispatch_modes() -> AbstractContextManager[None]:
    """A compiled graph's first run is under a mode that refuses tensor subclasses."""
    return torch._C._DisableTorchDispatch()  # type: ignore[no-any-return,unused-ignore]


def nodes_made() -> int:
    """How many nodes autograd has made on this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def run_when_ready(node: Node) -> None:
    """Give a node the priority that autograd gives to the leaves' own.

    Nodes run from the newest to the oldest, so one made before the forward pass would wait for the whole
    backward pass. The public hooks cost a Python call, and often a copy, for each parameter.
    """
    run_at(node, 2**63)


def run_at(node: Node, turn: int) -> None:
    """Run a node as if it had been made when `nodes_made` gave this number."""
    node._set_sequence_nr(turn)  # type: ignore[attr-defined]


def tensor_without_memory(cls: type[T], like: Tensor, device: torch.device) -> T:
    """An instance of a `__torch_dispatch__` subclass. C++ that asks for its address gets an error."""
    shape, strides, offset = like.shape, like.stride(), like.storage_offset()
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def swap_contents(first: Tensor, second: Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a tensor that autograd has saved, though that is safe."""
    first.__class__, second.__class__ = type(second), type(first)
    first.__dict__, second.__dict__ = vars(second), vars(first)
    torch._C._swap_tensor_impl(first, second)


def point_at(tensor: Tensor, memory: Tensor) -> None:
    """Give a tensor another's storage. `set_` would reach `__torch_dispatch__`."""
    torch._functionalize_unsafe_set(tensor, memory)


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """The very tensor that the node saved, unless a hook holds it: a checkpoint's may be read only once.

    The public way to part a weight's gradient from its input's is a second, costly backward pass.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    return None if raw is None or raw.unpack_hook is not None else getattr(node, f"_saved_{name}")


def function_of(node: Node) -> type | None:
    """The `autograd.Function` that made the node, unless it is one of torch's own operations."""
    return getattr(node, "_forward_cls", None)


def leaf_of(node: Node) -> Tensor | None:
    """The leaf whose gradient the node accumulates, if it is such a node."""
    return None if node.next_functions else getattr(node, "variable", None)


def hook_count(tensor: Tensor) -> int:
    """The tensor's gradient hooks. Retaining its gradient counts as one."""
    hooks = tensor._backward_hooks or (), tensor._post_accumulate_grad_hooks or ()
    return sum(map(len, hooks)) + tensor.retains_grad


def current_saved_tensor_hooks(*, while_tracing: bool = False) -> Any:
    """The innermost pack and unpack hooks, or None. torch hides them while it compiles, unless asked."""
    return torch._C._autograd._top_saved_tensors_default_hooks(while_tracing)


def open_checkpoint() -> object:
    """Something that stands for the innermost checkpoint that the caller runs in, or None."""
    hooks = current_saved_tensor_hooks(while_tracing=True)
    return hooks[0] if hooks and hooks[0].__module__ == "torch.utils.checkpoint" else None


def captured_outputs() -> dict[str, list[Any]]:
    """The lists to which a running Hugging Face model's hooks add hidden states, router logits and such."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    captured = (collector and collector.get()) or {}
    return {key: items for key, items in captured.items() if isinstance(items, list)}


class OperatorMode(TorchDispatchMode):
    """Sees each operator, also in a backward pass. torch documents the base class, in a private module."""

    supports_higher_order_operators = True  # Such as flex attention, which comes as one operator.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import the compiler, which takes seconds. Use `never_compile`.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled modules would run eagerly, and save other tensors than in their first run.
