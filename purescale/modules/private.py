"""The private names that this package needs. tests/modules/test_private.py holds what we assume of them."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.fx import map_arg

from purescale.trees.private import function_of, shares_memory
from purescale.trees.split_value import SplitValue

FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
STATE_DICT_HOOKS = frozenset(name for name in vars(nn.Module()) if "state_dict" in name)
COMPILED_CALL = "_compiled_call_impl"
VIEW_BASE = "_base"
NON_PERSISTENT = "_non_persistent_buffers_set"
TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
# An RNN makes these again whenever a weight is another tensor, as under weight norm.
RNN_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
# transformers adds the hooks that gather outputs when they are first asked for. Both last for one call.
MADE_AGAIN = RNN_CACHES | {"_output_capturing_hooks_installed"}

# Hugging Face's checkpointing has a public switch, but it writes to the model and takes no function.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
INPUT_GRADIENT_HOOK = "make_inputs_require_grads"
RECORDED_OUTPUTS = "_can_record_outputs"
IS_INITIALISED = "_is_hf_initialized"
IGNORED_ON_LOAD = "_keys_to_ignore_on_load_unexpected"
TENSOR_PLAN = "_tp_plan"
KEPT_IN_FLOAT32 = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
# Its public setter also resets kernels that the original model shares.
USE_KERNELS = "_use_kernels"
# peft's public switch also sets each weight's requires_grad, and is undone before a recomputation.
ADAPTERS_ARE_OFF = "_disable_adapters"


def register_outputs(models: list[nn.Module]) -> None:
    """transformers does so only in a constructor. An unpickled model would lose its balancing loss."""
    registry = getattr(sys.modules.get("transformers.utils.output_capturing"), "_CAN_RECORD_REGISTRY", {})
    for model in models:
        dict.setdefault(registry, str(type(model)), getattr(model, RECORDED_OUTPUTS))


def in_fake_mode() -> bool:
    """Whether new tensors are fake, with no values. torch has no public test for that mode."""
    return type(torch.empty(0)) is not Tensor


def in_forward_mode() -> bool:
    """Whether `torch.func.jvp` is among the running transforms, which torch has no public list of."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Jvp for level in stack)


def saved_tensor_hooks_allowed() -> bool:
    """False under `torch.func.grad`, also inside a Function's forward, where no transform is running."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def keep_until_backward_ends(value: object) -> None:
    """Autograd has joined its streams by then. Only its engine can tell when that is."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(partial(_ignore, value))


def _ignore(value: object) -> None:
    pass


def is_view_of(result: Tensor, source: Tensor) -> bool:
    """Whether it lies in the other's memory, and has its type. torch.func's tensors show no storage."""
    if isinstance(source, SplitValue):
        return isinstance(result, SplitValue) and source.weight_path == (result.weight_path or "")
    if (base := result._base) is not None and (base is source or base is source._base):
        return result.dtype == source.dtype
    return source.is_inference() and shares_memory(result, source)


def detached_below_autograd(x: Tensor) -> Tensor:
    """In a dispatch mode, `detach` would give an alias that does not see later writes to `x`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return x.detach()


def gradient_hooks(parameter: Tensor) -> tuple[list[Any], list[Any]]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def compile_options_of(module: nn.Module) -> dict[str, Any] | None:
    """The arguments of `torch.compile`, if it made this module, or compiled its call or its forward."""
    own = vars(module)
    for function in (own.get(COMPILED_CALL), own.get("forward"), type(module).forward):
        if hasattr(function, "get_compiler_config") and inspect.isfunction(function):
            context = inspect.getclosurevars(function).nonlocals["self"]
            backend = context.callback
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            if callable(backend):
                return {"backend": backend, "fullgraph": context.fullgraph, "dynamic": context._dynamic}
    return None


def unwrapped(module: Any) -> Any:
    """The module that `torch.compile(module)` was given, and any other value as it is."""
    is_wrapper = type(module).__name__ == "OptimizedModule" and compile_options_of(module)
    return unwrapped(module._orig_mod) if is_wrapper else module


def is_compiler_running() -> bool:
    """Whether this thread is in the compiler, which calls objects' methods as it looks at them."""
    return torch._guards.CompileContext.try_get() is not None


def is_compiling_here() -> bool:
    """`torch.compiler.is_compiling` is also true while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or is_compiler_running()


def outside_compiler_modes() -> AbstractContextManager[object]:
    """Take the dispatch modes off their stack, so that what is made while compiling is not fake."""
    return torch.utils._python_dispatch._disable_current_modes()  # type: ignore[no-any-return,unused-ignore]


def compiler_errors() -> tuple[type[Exception], ...]:
    errors = torch._dynamo.exc
    return errors.TorchDynamoException, errors.FailOnRecompileLimitHit


def without_giving_up(limit: int) -> AbstractContextManager[object]:
    """After `limit` graphs for one function the compiler raises. By default it turns to eager after 8."""
    config: Any = torch._dynamo.config
    limit = max(limit, config.recompile_limit)
    # A recomputation must meet the graph that its first run met, so the oldest is tried first.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    return config.patch(  # type: ignore[no-any-return]
        recompile_limit=limit,
        accumulated_recompile_limit=4 * limit,
        fail_on_recompile_limit_hit=True,
        skip_nnmodule_hook_guards=False,  # Or equal blocks with different hooks would share a graph.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


def node_number(node: Node) -> int:
    """How many nodes autograd had made on this thread before this one."""
    return int(node._sequence_nr())


def is_users_function(node: Node) -> bool:
    """Whether its backward is an `autograd.Function`'s, in Python or C++, and not ours or the compiler's."""
    if (cls := function_of(node)) is not None:
        return not cls.__module__.startswith(("purescale.", "torch._functorch."))
    return "CppNode" in node.name()


def is_cache(value: object) -> bool:
    """Whether the value is a cache of keys and values, or a layer of one. Running a block appends to it."""
    return comes_from(value, "transformers.cache_utils")


def comes_from(value: object, module: str) -> bool:
    return any(cls.__module__ == module for cls in type(value).__mro__)


def is_called_by_parameter() -> bool:
    """Whether `nn.Parameter(x)` called the caller. It insists that `x.detach()` has the class of `x`."""
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


def decided_while_compiling(function: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def break_graph_if(test: Callable[[list[Any], list[Tensor]], bool], tensors: list[Tensor]) -> None:
    """In traced code. `test` is given the graph's calls so far, and the tensors, all without data."""
    from torch._dynamo.comptime import comptime

    comptime(_break_graph_if)


def _break_graph_if(context: Any) -> None:
    def example(node: Any) -> Any:
        return node.meta.get("example_value")

    calls = []
    for node in context.graph().nodes:
        func = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
        calls.append((func, map_arg(node.args, example), map_arg(node.kwargs, example)))
    tensors = [example(proxy.node) for proxy in context.get_local("tensors").as_proxy()]
    if context.get_local("test").as_python_constant()(calls, tensors):
        context.graph_break("the module writes to a weight or a buffer")
