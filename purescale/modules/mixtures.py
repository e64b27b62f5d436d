"""transformers' mixtures of experts, unedited: tokens go to their experts' ranks, and balance over all."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from purescale.comm.backend import Backend
from purescale.comm.scope import LOSS_SCOPE
from purescale.modules.cloner import Clone, Transform, wrap_forward
from purescale.modules.snapshot import Snapshot, Submodule
from purescale.moe import Routing, routing, run_experts
from purescale.trees.devices import to_device
from purescale.trees.outline import Outline
from purescale.trees.templates import Survey

_EXPERTS_ARGUMENTS = re.compile(r"self \w+ \w*(index|indices|experts) \w*weights")
_DENSE_EXPERTS = "Llama4TextExperts"
"""It takes every token once for each expert, scaled by a weight that is zero unless it was chosen."""
_BALANCE = "load_balancing_loss_func"
_BALANCE_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def transforms_for(snapshot: Snapshot, outline: Outline) -> Iterator[Transform]:
    """They come first, so that a unit's boundary and recomputation lie around what they do."""
    parts = list(enumerate(snapshot.submodules))
    if experts := [number for number, part in parts if _holds_experts(part, outline)]:
        yield partial(_dispatch_shares, experts, outline)
    if models := [n for n, part in parts if _balanced_forward(part.cls)]:
        yield partial(_balance_over_ranks, models)


def _holds_experts(part: Submodule, outline: Outline) -> bool:
    """Whether it stacks experts, and takes tokens with their choices and weights, as transformers' do."""
    # Another library's module may send tokens itself. transformers' decorator marks those of remote code.
    is_ours = "is_transposed" in part.attributes or part.cls.__module__.startswith("transformers.")
    if not is_ours or "num_experts" not in part.attributes or part.buffers:
        return False
    is_sparse = _EXPERTS_ARGUMENTS.fullmatch(" ".join(inspect.signature(part.cls.forward).parameters))
    return part.path in outline.names_within and bool(is_sparse or part.cls.__name__ == _DENSE_EXPERTS)


def _dispatch_shares(numbers: list[int], outline: Outline, clone: Clone) -> None:
    if (scope := LOSS_SCOPE.get()) is None or scope.mesh.axes.get("expert", 1) == 1:
        return
    for number in numbers:
        part = clone.snapshot.submodules[number]
        names = [outline.first_name(name) for name in outline.names_within[part.path]]
        stacks = [name for name in names if outline.shape(name)[:1] == (part.attributes["num_experts"],)]
        if stacks and (
            shares := [name for name in names if clone.tensors[name].shape != outline.shape(name)]
        ):
            weights = {name: clone.tensors[name] for name in (*stacks, *shares)}
            wrap_forward(clone.modules[number], partial(_dispatch, scope.mesh, weights))


def _dispatch(
    mesh: Backend, weights: dict[str, Tensor], module: Any, forward: Any, args: Any, kwargs: Any
) -> Tensor:
    if kwargs:
        args = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
    (x, *routed), count = args, module.num_experts
    choices, scores = routed or _choices_of_dense(x, count)
    zero = choices.new_zeros(())
    chosen = Routing(choices, scores, zero, zero.expand(count), zero)

    def run_own(_: object, rows: Tensor, counts: list[int]) -> Tensor:
        """The module's own kernels, as if each row had chosen one of this rank's experts, with weight 1."""
        if is_empty := not len(rows):  # The weights are read anyway, since that may gather them.
            rows, counts = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), [1, *counts[1:]]
        if not routed:
            blocks = forward(pad_sequence(list(rows.split(counts)), batch_first=True).flatten(0, 1))
            own = [block[:size] for block, size in zip(blocks.chunk(len(counts)), counts, strict=True)]
            return torch.cat(own)[: 0 if is_empty else None]
        experts = to_device(torch.repeat_interleave(torch.tensor(counts, device="cpu")), rows.device)[:, None]
        module.num_experts = len(counts)
        try:
            outputs: Tensor = forward(rows, experts, scores.new_ones(experts.shape))
        finally:
            module.num_experts = count
        return outputs[:0] if is_empty else outputs

    return run_experts(run_own, weights, x, chosen, mesh)


def _choices_of_dense(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A row of zeros is not sent: these experts have no bias, so it would give zeros."""
    experts = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)[:, None]
    return experts.where(x.any(1, keepdim=True), routing.NOWHERE), x.new_ones(len(x), 1)


def _balance_over_ranks(numbers: list[int], clone: Clone) -> None:
    if (scope := LOSS_SCOPE.get()) is not None and scope.is_cut:
        for number in numbers:
            cls, module = clone.snapshot.submodules[number].cls, clone.modules[number]
            if "forward" in vars(module):
                _rebind(module, cls.forward, _balanced_forward(cls))
            else:
                wrap_forward(module, partial(_call_instead, _balanced_forward(cls)))


def _rebind(module: nn.Module, old: Any, new: Any) -> None:
    """A patched `forward` keeps the old method in its closure, or in an attribute."""
    functions, method = {name: x for name, x in vars(module).items() if callable(x)}, MethodType(old, module)
    survey = Survey(
        functions,
        lambda x: type(x) is MethodType and x == method,
        opens=lambda x: not isinstance(x, nn.Module),
    )
    vars(module).update(survey.map(lambda _: MethodType(new, module)))


def _call_instead(forward: Any, module: nn.Module, _: object, args: Any, kwargs: Any) -> Any:
    return forward(module, *args, **kwargs)


def _make_balanced_forward(cls: Any) -> Any:
    """A copy of its `forward` that calls `_balancing_loss` in place of transformers' own, or None."""
    inner = inspect.unwrap(cls.forward) if isinstance(cls.forward, FunctionType) else None
    if not isinstance(inner, FunctionType) or _BALANCE not in inner.__code__.co_names:
        return None
    own = inner.__globals__.get(_BALANCE)
    is_usual = callable(own) and list(inspect.signature(own).parameters) == _BALANCE_ARGUMENTS
    return _with_global(cls.forward, _BALANCE, _balancing_loss) if is_usual else None


_balanced_forward: Callable[[Any], Any] = lru_cache(1024)(_make_balanced_forward)


def _with_global(fn: Any, name: str, value: object) -> FunctionType:
    """A copy of a function, with the decorators around it, for which one global has another value."""
    if (inner := getattr(fn, "__wrapped__", None)) is None:
        names, cells = fn.__globals__ | {name: value}, fn.__closure__
    else:
        names, new = fn.__globals__, CellType(_with_global(inner, name, value))
        cells = tuple(new if cell == CellType(inner) else cell for cell in fn.__closure__ or ())
    copy = FunctionType(fn.__code__, names, fn.__name__, fn.__defaults__, cells)
    copy.__kwdefaults__ = fn.__kwdefaults__
    vars(copy).update(vars(fn))
    return copy


def _balancing_loss(
    gate_logits: Any, num_experts: Any = None, top_k: int = 2, attention_mask: Tensor | None = None
) -> Any:
    """transformers' loss pools all layers' tokens, and counts each choice whole. Ours covers all ranks."""
    if not isinstance(gate_logits, tuple):
        return 0
    mask = None if attention_mask is None else attention_mask.flatten().bool().repeat(len(gate_logits))
    logits = torch.cat([layer.flatten(0, -2) for layer in gate_logits])
    return routing.top_k(logits, k=top_k, mask=mask).balance_loss * top_k
