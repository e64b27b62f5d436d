"""A call of `apply` as torch.compile traces it. The compiler cannot follow the making of a clone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules.batch_norm import has_batch_norm
from purescale.modules.cloner import Cloner
from purescale.modules.private import break_graph_if, decided_while_compiling, outside_compiler_modes
from purescale.trees.mutation import written_by
from purescale.trees.private import break_graph, object_at
from purescale.trees.templates import Opaque


class TracedModule(Opaque):
    """One clone, which the graph is given other weights for. Whatever needs a check breaks the graph."""

    module: nn.Module

    def __init__(self, cloner: Cloner) -> None:
        if torch.compiler.is_dynamo_compiling():  # What a trace makes has no address for `_prepare`.
            break_graph("an apply is made here. Make it before the compiled function runs")
        self._cloner = cloner

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedModule, (self._cloner,)

    def call(self, params: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
        cloner = self._cloner
        if not _prepare(id(self)) or cloner.own_buffers.stale or len(params) != len(cloner.outline.paths):
            break_graph("this call of apply needs checks that a graph cannot make")
        tensors = {name: params[name] for name in cloner.outline.paths}
        for weight, shape in zip(tensors.values(), cloner.outline.shapes, strict=True):
            if type(weight) not in (Tensor, nn.Parameter) or weight.shape != shape:
                break_graph("a weight is not a plain tensor of the module's shape")
        tensors |= {name: buffer.to(weight.device) for name, buffer in cloner.buffers.items()}
        output = torch.func.functional_call(self.module, tensors, args, kwargs)
        break_graph_if(_writes_to, list(tensors.values()))
        return output


@decided_while_compiling
def _prepare(address: int) -> bool:
    """Whether the module reaches its weights only through its tables, and takes no statistics."""
    cloner = (traced := object_at(address))._cloner
    if not hasattr(traced, "module"):
        with outside_compiler_modes():
            traced.module = cloner.on_meta().root
    takes_statistics = any(part.training and has_batch_norm(type(part)) for part in traced.module.modules())
    is_fixed = cloner.snapshot.has_only_tables and not cloner.snapshot.rebuilt.enclosed
    return bool(cloner.outline.paths) and is_fixed and not takes_statistics


def _writes_to(calls: list[tuple[Any, Any, Any]], tensors: list[Tensor]) -> bool:
    memory = set(map(_memory_of, tensors))
    written = (x for func, args, kwargs in calls for x in written_by(func, args, kwargs))
    return any(isinstance(x, Tensor) and _memory_of(x) in memory for x in written)


def _memory_of(x: Tensor) -> object:
    return torch.func.debug_unwrap(x).untyped_storage()
