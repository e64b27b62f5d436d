"""Activation checkpointing: recomputing activations in backward, in place of keeping them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from itertools import chain
from operator import is_not
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from purescale.modules.cloner import Clone, wrap_forward
from purescale.modules.empty_batches import allowing_no_rows
from purescale.modules.private import in_forward_mode, keep_until_backward_ends, saved_tensor_hooks_allowed
from purescale.modules.remat_func import recompute_transformed
from purescale.modules.replaying import Replay, modules_run_by_name, watching_calls
from purescale.modules.selective import KeptResults, Policy, checked_policy, selective_contexts
from purescale.modules.state import CONTAINERS, SMALL, survey_arguments
from purescale.spmd.tensor import forget_gathered
from purescale.trees.private import BUFFERS, is_transformed, never_compile, write_count

P = ParamSpec("P")
R = TypeVar("R")


def remat(fn: Callable[P, R], *, policy: Policy = "full") -> Callable[P, R]:
    """`fn`, keeping only its inputs for backward, which runs it again.

    `fn` is any function or module. Arguments and results may be of any type, and it may close over weights.
    The second run repeats the first's autocast and random draws, from torch, NumPy, `random` or a generator
    of its own. It starts from the arguments and buffers that the first found, and its writes to them are
    dropped, so running statistics move once.

    It works at every ZeRO level and under `torch.func`. Under `jvp`, or without gradients, `fn` just runs.
    To recompute parts of a model without editing it, use `functional(module, remat=selector)`.
    With `policy="selective"` it also keeps the results of matrix products and attention, which cost the most.

    Example:
        >>> torch.func.grad(ps.remat(lambda x: x.square().sum()))(torch.ones(2))
        tensor([2., 2.])
    """
    if not callable(fn):
        raise TypeError(f"remat takes a function or a module, not {type(fn).__name__}")
    checked_policy(policy)

    @wraps(fn, updated=())
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> R:
        return recompute(policy, None, fn, args, kwargs)  # type: ignore[no-any-return]

    return recomputed


def call_recomputed(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return recompute("full", None, fn, args, kwargs)


def recompute_modules(numbers: Iterable[int], policy: Policy, clone: Clone) -> None:
    """Make these modules' forwards recompute. Their hooks run once."""
    clone.around += [unoptimised] if numbers else []
    for number in numbers:
        wrap_forward(clone.modules[number], partial(recompute, policy))


def recompute(policy: Policy, module: nn.Module | None, fn: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _in_graph(policy, fn, args, kwargs)
    if not torch.is_grad_enabled() or in_forward_mode():
        return fn(*args, **kwargs)
    if is_transformed() or not saved_tensor_hooks_allowed():
        return recompute_transformed(fn, args, kwargs)

    survey = survey_arguments(args, kwargs)
    template, tensors = survey.template(), survey.holes
    first_arguments = [(args, kwargs)]
    state, draws = _Rewinder(), Replay(torch.device("cpu"))  # torch replays the devices' generators.
    draws.note(fn, args, kwargs)
    owners = [module] if module is not None else list(modules_run_by_name(fn, [*args, *kwargs.values()]))

    kept = KeptResults() if policy == "selective" else None

    def run(*values: Tensor) -> Any:
        if first_arguments:
            args, kwargs = first_arguments.pop()
            with state.recording(owners, draws, watch_calls=module is None), kept or nullcontext():
                result = fn(*args, **kwargs)
            draws.require_none_new()
            forget_gathered(tensors)
            return result
        args, kwargs = template.fill(values[:-1])
        with state.rewound(), draws.again(), allowing_no_rows(), kept.again() if kept else nullcontext():
            return fn(*args, **kwargs)

    return checkpoint(_with_torchscript, run, *tensors, _device_hint(tensors), use_reentrant=False)


# After a graph break inside it, torch's checkpoint alone would not repeat the draws and buffers.
never_compile(recompute)


def _in_graph(policy: Policy, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The compiler recomputes a region of its graph. There, state and draws are part of the graph."""
    options: Any = {"context_fn": selective_contexts} if policy == "selective" else {}
    return checkpoint(_traced, fn, args, kwargs, use_reentrant=False, **options)


def _traced(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _device_hint(tensors: list[Tensor]) -> Tensor | None:
    """torch replays only its arguments' devices' generators, and `fn` may close over all its tensors."""
    if torch.cuda.is_initialized() and not any(tensor.is_cuda for tensor in tensors):
        return torch.empty(0, device="cuda")
    return None


class _Rewinder:
    """The buffers of the modules that a function ran, and a clone's attributes, as they were before."""

    def __init__(self) -> None:
        self._buffers: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []

    @contextmanager
    def recording(self, owners: list[nn.Module], draws: Replay, *, watch_calls: bool) -> Iterator[None]:
        seen: dict[int, dict[str, Any]] = {}
        large: list[tuple[dict[str, Any], str, Tensor, int]] = []

        def note(root: nn.Module) -> None:
            if id(vars(root)) in seen:
                return
            for module in (modules := list(root.modules())):
                if id(state := vars(module)) not in seen and (table := getattr(module, BUFFERS)):
                    self._buffers.append((table, copies := _copies(table)))
                    large.extend((copies, k, x, write_count(x)) for k, x in table.items() if _is_large(x))
                seen[id(state)] = state
            draws.note(*modules)

        for owner in owners:
            note(owner)
        if not watch_calls:  # A parent may set them for one call, as diffusers does LoRA's scale.
            own = {id(x): x for state in seen.values() for x in state.values() if type(x) in CONTAINERS}
            self._containers = [(x, x.copy()) for x in (seen | own).values()]
        with watching_calls(note) if watch_calls else nullcontext():
            yield
        for copies, name, buffer, count in large:
            if write_count(buffer) == count:  # A constant needs no copy.
                copies[name] = buffer

    @contextmanager
    def rewound(self) -> Iterator[None]:
        containers = [(x, x.copy()) for x, _ in self._containers]
        buffers = [(table, dict(table.items())) for table, _ in self._buffers]
        copies = [(table, _copies(before)) for table, before in self._buffers]
        # Like the buffers that they stand for, copies must outlive their use on any stream.
        keep_until_backward_ends((self._buffers, copies))
        _restore(self._containers, copies)
        try:
            yield
        finally:
            _restore(containers, buffers)


def _copies(table: dict[str, Any]) -> dict[str, Any]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in table.items()}


def _is_large(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.numel() > SMALL


def _restore(containers: list[tuple[Any, Any]], buffers: list[tuple[Any, dict[str, Any]]]) -> None:
    """In place, since others may refer to them. One that has not changed may be in a loop's hands."""
    for container, items in containers:
        if len(container) != len(items) or (items and any(map(is_not, _parts(container), _parts(items)))):
            container.clear()
            (container.extend if type(container) is list else container.update)(items)
    for table, values in buffers:
        for name, buffer in values.items():  # A TorchScript module's table is no dict.
            table[name] = buffer


def _parts(container: Any) -> Iterable[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else container


def unoptimised(work: Callable[[], Any]) -> Any:
    """Once TorchScript has optimised a function, it saves other tensors than in the run before."""
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return work()


def _with_torchscript(run: Callable[..., Any], *values: Any) -> Any:
    """torch ends a rerun early by an exception with no text, which TorchScript turns into another."""
    try:
        return unoptimised(lambda: run(*values))
    except RuntimeError as error:
        if "TorchScript" not in str(error) or not str(error).endswith("RuntimeError: \n"):
            raise
