"""An operation with no rule gathers its inputs, which is always right."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.spmd.aliases import note_view, writing
from purescale.spmd.report import note_gather
from purescale.spmd.shardings import is_split
from purescale.spmd.tensor import (
    BELOW_AUTOGRAD,
    FALLBACK,
    RULES,
    Part,
    SplitTensor,
    part_of,
    with_local,
    wrap,
)
from purescale.trees.mutation import written_by
from purescale.trees.private import as_plain_tensors, shares_memory

_aten = torch.ops.aten


def on_wholes(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    call: Any = args, kwargs
    with ExitStack() as stack:
        inputs = _split_values(call)
        if not inputs:  # They lie in some other container, and will be gathered below autograd.
            stack.enter_context(as_plain_tensors())
        for x in inputs:
            if is_split(x._part.sharding):
                note_gather(func, x._part)
        for x in _split_values(list(written_by(func, args, kwargs))):
            stack.enter_context(writing(x))
        wholes = {id(x): part_of(x).to(x._part.mesh.whole) for x in inputs}
        plain: Any = optree.tree_map(lambda x: wholes.get(id(x), x), call)
        result = func(*plain[0], **plain[1])

    def checked(y: Any, make: Callable[[], Any]) -> Any:
        for x in inputs if type(y) is Tensor else ():
            if y is wholes[id(x)]:
                return x
            if shares_memory(y, wholes[id(x)]):
                mesh, path, offset = x._part.mesh, x._part.path, x._part.offset or 0
                offset += int(y.storage_offset() - wholes[id(x)].storage_offset())
                view = wrap(Part(y, mesh, mesh.whole, tuple(y.shape), y.stride(), path=path, offset=offset))
                note_view(view, x, make, gathers=True)
                return view
        return y

    return for_each_result(result, partial(func, *args, **kwargs), checked)


def for_each_result(result: Any, call: Callable[[], Any], fn: Callable[[Any, Callable[[], Any]], Any]) -> Any:
    """Map over what a call gave. `fn` also gets a function that gives that one result again."""
    if type(result) not in (tuple, list):
        return fn(result, call)
    return type(result)(fn(y, partial(_nth, call, n)) for n, y in enumerate(result))


def _nth(call: Callable[[], Any], n: int) -> Any:
    return call()[n]


def _split_values(tree: Any) -> list[SplitTensor]:
    return list({id(x): x for x in optree.tree_leaves(tree) if isinstance(x, SplitTensor)}.values())


def _below_autograd(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For TorchScript, torch.func and autograd itself. The call is recorded on the value's own node."""
    is_same = operator is _aten.view.default and tuple(args[1]) == args[0]._part.shape
    if is_same or operator in (_aten.detach.default, _aten.alias.default):
        return with_local(args[0], args[0]._part.local.detach())
    if operator.is_view:  # Its result must be a plain tensor, so a write to it could not be passed on.
        note_gather(operator, x := args[0]._part)
        return operator(x.to(x.mesh.whole).contiguous(), *args[1:], **kwargs)
    return on_wholes(operator, *args, **kwargs)


RULES[FALLBACK], RULES[BELOW_AUTOGRAD] = on_wholes, _below_autograd
