"""Compiling a module whose values are split. The compiler traces it on stand-ins of the whole shapes."""

import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from purescale.spmd.lowering import Lowered, make_lowerable
from purescale.spmd.tensor import SplitTensor
from purescale.trees.private import swap_contents


class _Run(NamedTuple):
    values: dict[Tensor, SplitTensor]
    """By their stand-ins."""
    options: Mapping[str, Any]


_RUN = ContextVar[_Run]("run")


def holds_split_values(tree: Any) -> bool:
    found: list[Tensor] = []
    _swapped(tree, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return any(isinstance(x, SplitTensor) for x in found)


def call_on_parts(entry: Callable[..., Any], options: Mapping[str, Any], state: Any, *inputs: Any) -> Any:
    """`entry(*inputs)`, as one graph. It also reads the lists and dicts in `state`."""
    run, stand_ins = _Run({}, options), dict[int, Tensor]()

    def stand_in(x: Tensor) -> Tensor:
        if isinstance(x, SplitTensor) and id(x) not in stand_ins:
            blank = torch.empty_strided(x.shape, [0] * x.dim(), dtype=x.dtype, device=x.device)
            stand_ins[id(x)], run.values[blank] = blank.requires_grad_(x.requires_grad), x
        return stand_ins.get(id(x), x)

    def real(x: Tensor) -> Tensor:
        return run.values.get(x, x)

    token, (state, inputs) = _RUN.set(run), _swapped((state, inputs), stand_in)
    try:
        return _swapped(torch.compile(entry, backend=_backend, fullgraph=True, dynamic=False)(*inputs), real)
    finally:
        _swapped((state, inputs), real)
        _RUN.reset(token)
        # The module may have stored a stand-in in some other object. That one turns into the value.
        kept = [(weakref.ref(blank), x) for blank, x in run.values.items()]
        run.values.clear()
        stand_ins.clear()
        for reference, x in kept:
            if (blank := reference()) is not None:
                swap_contents(blank, x.view(x.shape))


def _swapped(value: Any, swap: Callable[[Tensor], Tensor]) -> Any:
    """Lists and dicts are changed in place, since the module may write to them."""
    if isinstance(value, Tensor):
        return swap(value)
    if isinstance(value, tuple):
        items = [_swapped(x, swap) for x in value]
        is_same = all(x is y for x, y in zip(items, value, strict=True))
        return value if is_same else getattr(value, "_make", tuple)(items)
    if isinstance(value, list | dict):
        for key, x in list(dict.items(value) if isinstance(value, dict) else enumerate(value)):
            if (new := _swapped(x, swap)) is not x:
                value[key] = new
    return value


def _backend(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
    make_lowerable(graph)
    return partial(_run, graph)


def _run(graph: fx.GraphModule, *given: Tensor) -> Any:
    values, options = _RUN.get()
    inputs = [values.get(x, x) for x in given]
    if not (parts := [x._part for x in inputs if isinstance(x, SplitTensor)]):
        return graph(*inputs)
    # Each rank keeps its own, so that all make one in the same call.
    programs, key = parts[0].mesh.programs, (graph, *((x.sharding, x.strides, x.is_weight) for x in parts))
    key += (*map(type, inputs),)
    if key not in programs:
        programs[key] = Lowered(graph, inputs, options)
    return programs[key](inputs)
