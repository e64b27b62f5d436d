"""`step` under torch.compile, which follows only how its trees are taken apart, and records the rest.

Only a call that is being compiled imports this, since the decorators import the compiler.
"""

from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.sharded import Sharded
from purescale.layout.unreached import Unreached, unmarked
from purescale.optim import private
from purescale.optim.combinators import innermost
from purescale.optim.from_torch import FromTorch
from purescale.optim.metrics import by_name, measured
from purescale.optim.optimizer import Optimizer, bind, transform_of
from purescale.optim.recording import recording
from purescale.optim.trees import apart_from, by_path
from purescale.trees.outline import PyTree
from purescale.trees.params import Structure
from purescale.trees.private import object_at

_CONSTANTS: dict[int, Any] = {}
_STALE_MARK = "the unreached gradient of {} was written to through a view. Write to the whole tensor"


def compiled_step(step: Any, opt: Optimizer, trees: PyTree, backend: Backend | None, **options: Any) -> Any:
    """`trees` are the parameters, the state and the gradients."""
    is_foreign = any(isinstance(inner, FromTorch) for inner in innermost(transform_of(opt)))
    if is_foreign or isinstance(trees[0], Sharded) or (backend is not None and backend.size > 1):
        return _eagerly(step, opt, *trees, backend, **options)
    leaves, spec = private.tree_flatten(trees)
    unused = [type(x) is Unreached and None in x._mark.spans for x in leaves]
    leaves = [unmarked(x) for x in leaves]
    # The graph cannot tell whether something else shares a tensor's memory, so it writes to none.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not options["donate"]):
        results, logged = _flat_step(
            _described((opt, spec)), leaves, unused, options["when"], options["metrics"]
        )
    moved = private.tree_flatten(trees[:2])[1].unflatten(results)
    return (*moved, by_name(*logged)) if logged else moved


@partial(
    torch.compiler.disable,
    reason="ps.step is one graph only on a plain tree and one rank, without from_torch",
)
def _eagerly(step: Any, *args: Any, **options: Any) -> Any:
    return step(*args, **options)


def _described(x: Any) -> Any:
    """A value as numbers and strings, which alone can be a graph's constants. The compiler guards each."""
    if isinstance(x, private.TreeSpec):
        return "spec", _described(x.type), _described(x.context), _described(x.children())
    if type(x) in (tuple, list):
        return "list" if type(x) is list else "tuple", *[_described(item) for item in x]
    if isinstance(x, tuple):
        return "fields", _described(type(x)), *[_described(item) for item in x]
    if isinstance(x, (Optimizer, Structure, optree.PyTreeSpec)) and private.TRACES_ONLY_CONSTANTS:
        return "constant", _kept_at(id(x))
    return x if x is None or type(x) in (bool, int, str) else ("constant", _kept(x))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kept(x: Any) -> int:
    _CONSTANTS[id(x)] = x
    return id(x)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kept_at(address: int) -> int:
    """The frame that is being traced holds the object."""
    _CONSTANTS[address] = object_at(address)
    return address


def _rebuilt(description: Any) -> Any:
    if not isinstance(description, tuple):
        return description
    kind, *items = map(_rebuilt, description)
    if kind == "spec":
        return private.TreeSpec(*items) if items[0] else private.tree_flatten(0)[1]
    if kind == "fields":
        return items[0](*items[1:])
    return _CONSTANTS[items[0]] if kind == "constant" else items if kind == "list" else tuple(items)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _flat_step(constants: Any, leaves: list[Any], marks: list[bool], when: Any, metrics: bool) -> Any:
    (opt, spec), anchor = _rebuilt(constants), next(x for x in leaves if isinstance(x, Tensor))
    # After a second shape the compiler offers symbols for sizes. Reading them makes it compile for each.
    static = {id(x): x.view([*map(int, x.shape)]) for x in leaves if isinstance(x, Tensor)}
    leaves = [static.get(id(x), x) for x in leaves]
    (params, state, grads), marked = spec.unflatten(leaves), by_path(spec.unflatten(marks)[2])
    unused = frozenset(filter(marked.get, marked))
    for path in sorted(unused):
        private.assert_async(~by_path(grads)[path].any(), _STALE_MARK.format(path))
    with recording(anchor):
        bound = bind(opt, params)
        own_grads, weights, context = bound.arguments(grads, params, None, when)
        context, logged = measured(bound, own_grads, state, weights, context) if metrics else (context, [])
        logged = [x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float64) for x in logged]
        moved, new_state = bound.traced_step(own_grads, state, weights, context._replace(unused=unused))
        results = apart_from(leaves, (bound.with_trainable(params, moved), new_state))
    try:
        return list(private.tree_flatten((params, state))[1].flatten_up_to(results)), logged
    except ValueError as error:
        raise ValueError(f"a compiled step must keep the structure of its state: {error}") from None
