"""Moving the weights, by one update or by a guess at several: in place, or traced for autograd."""

from typing import Any, Literal, TypedDict, Unpack, overload

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.ownership import empties_like, is_adoptable, is_exclusive, release
from purescale.optim import rates
from purescale.optim.combinators import innermost, with_states
from purescale.optim.elementwise import Elementwise
from purescale.optim.metrics import by_name, measured
from purescale.optim.optimizer import Bound, Optimizer, bind
from purescale.optim.transform import Context, Transform, Updates, choose
from purescale.optim.trees import apart_from, is_traced, leaves_of, part, paths_of
from purescale.trees.dry import note_role
from purescale.trees.outline import PyTree
from purescale.trees.private import is_transformed
from purescale.trees.ranges import named_range


class _StepOptions(TypedDict, total=False):
    donate: bool
    when: Tensor | bool | None


@overload
def step(
    opt: Optimizer,
    params: PyTree,
    state: PyTree,
    grads: PyTree,
    backend: Backend | None = ...,
    *,
    metrics: Literal[False] = ...,
    **_: Unpack[_StepOptions],
) -> tuple[PyTree, PyTree]: ...
@overload
def step(
    opt: Optimizer,
    params: PyTree,
    state: PyTree,
    grads: PyTree,
    backend: Backend | None = ...,
    *,
    metrics: Literal[True],
    **_: Unpack[_StepOptions],
) -> tuple[PyTree, PyTree, dict[str, Any]]: ...
def step(
    opt: Optimizer,
    params: PyTree,
    state: PyTree,
    grads: PyTree,
    backend: Backend | None = None,
    *,
    donate: bool = False,
    when: Tensor | bool | None = None,
    metrics: bool = False,
) -> Any:
    """Take one optimizer step, and return the new parameters and state.

    A parameter that no rank's loss reached is skipped, as torch.optim skips a gradient of None.

    Args:
        backend: Needed where the optimizer communicates on a sharded tree, as clipping by the norm does.
        donate: Update in place. This consumes `params`, `state` and `grads`: using them again raises.
            If the call itself raises, they are left as they were.
        when: A boolean scalar, such as `all_finite` gives. If it is false, the weights, moments and count
            keep their values. It is read on the device. If it differs by rank, every rank raises.
        metrics: Also return `{"grad_norm": ..., "lr": ...}`: the norm before clipping, which then needs no
            reduction of its own, and this update's rate. Further optimizers' rates are "lr_1" and so on.

    Without `donate` it is differentiable, and works under `torch.func.grad`, `vmap` and `jvp`. Gradients or
    a state that do not fit the parameters raise ValueError.

    Example:
        >>> opt, params = ps.optim.sgd(0.5), {"w": torch.ones(2)}
        >>> ps.step(opt, params, opt.init(params), {"w": torch.ones(2)})[0]
        {'w': tensor([0.5000, 0.5000])}
    """
    if torch.compiler.is_dynamo_compiling():
        from purescale.optim.compiling import compiled_step

        return compiled_step(
            step, opt, (params, state, grads), backend, donate=donate, when=when, metrics=metrics
        )
    with named_range("optimizer step"):
        note_role("state", state)
        bound = bind(opt, params, backend)
        own_grads, weights, context = bound.arguments(grads, params, backend, when)
        context, logged = measured(bound, own_grads, state, weights, context) if metrics else (context, [])
        result = _moved(bound, (params, state, grads), own_grads, weights, context, donate)
    note_role("weights", result[0])
    note_role("state", result[1])
    return (*result, by_name(*logged)) if metrics else result


def _moved(
    bound: Bound,
    given: tuple[PyTree, ...],
    own_grads: PyTree,
    weights: PyTree,
    context: Context,
    donate: bool,
) -> tuple[PyTree, PyTree]:
    (params, state, grads), transform, when = given, bound.transform, context.when
    if is_transformed() and donate:
        raise ValueError("a step under torch.func cannot update in place: leave donate off")
    if not donate and is_traced((params, state, grads, transform.rates)):
        moved, new_state = bound.traced_step(own_grads, state, weights, context)
        return bound.with_trainable(params, moved), apart_from((params, state, grads), new_state)

    with torch.no_grad():
        spared = set(map(id, leaves_of(grads))) if donate else None
        moved, new_state = _writable(weights, spared), _writable(state, spared)
        on_device = when is not None and not rates.on_host(when)
        if when is None or on_device or when:
            context = context._replace(when=when if on_device else None, writes=[])
            own = [leaf for leaf in leaves_of(own_grads) if leaf.numel()]
            is_writable = donate and len(set(map(id, own))) == len(own) and all(map(is_exclusive, own))
            updates = Updates(own_grads, is_writable=is_writable)
            updates, next_state = transform.update(updates, new_state, moved, context)
            context.queue_add(moved, updates)
            new_state = choose(context.when, next_state, new_state)
            if not transform.is_built_in:
                new_state = apart_from(grads, _unshared(new_state, moved))
            for write in context.writes or ():
                write()
        new_params = bound.with_trainable(params, moved)
    if donate:
        release(*leaves_of((params, state, grads)))
    return new_params, new_state


def _writable(tree: PyTree, spared: set[int] | None) -> PyTree:
    """The tree in memory that the step may write to: a donated tensor's own if it can be, else a copy.

    Donated are all tensors but those whose ids are `spared`, and none if that is None.
    """
    leaves, treespec = optree.tree_flatten(tree)
    copied = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and spared is not None and id(leaf) not in spared and is_adoptable(leaf):
            leaves[index] = leaf.data
        elif isinstance(leaf, Tensor):
            copied[index] = leaf
    for index, copy in zip(copied, empties_like([*copied.values()]) if copied else (), strict=True):
        leaves[index] = copy.copy_(leaves[index])
    return treespec.unflatten(leaves)


def _unshared(state: PyTree, params: PyTree) -> PyTree:
    """A user's state may keep the weights that it was shown, which are about to be overwritten."""
    written = {leaf.untyped_storage().data_ptr() for leaf in leaves_of(params)}
    return optree.tree_map(
        lambda x: x.clone() if isinstance(x, Tensor) and x.untyped_storage().data_ptr() in written else x,
        state,
    )


def predict_weights(
    opt: Optimizer, params: PyTree, state: PyTree, backend: Backend | None = None, *, steps: float
) -> PyTree:
    """The weights after `steps` more moves along the present direction: W - steps * lr * direction.

    The rate is that of the next update, and weight decay is left out. It changes none of its arguments, and
    works under `torch.func`. An optimizer with no direction raises ValueError.

    Example:
        >>> opt, w = ps.optim.sgd(1.0, momentum=0.9), torch.zeros(1)
        >>> ps.predict_weights(opt, *ps.step(opt, w, opt.init(w), torch.ones(1)), steps=2)
        tensor([-3.])
    """
    bound = bind(opt, params, backend)
    rates.require("steps", steps)
    require_direction(bound.transform)
    weights, context = bound.trainable(params), Context(backend, bound.is_staged)
    if is_traced((params, state, bound.transform.rates)):
        strides = bound.transform.direction(state, weights, context, at_rate=True)
        ahead = optree.tree_map(lambda w, stride: (w - steps * stride).to(w.dtype), weights, strides)
        return bound.with_trainable(params, ahead)
    with torch.no_grad():
        ahead = optree.tree_structure(weights).unflatten(empties_like(leaves_of(weights)))
        for transform, own, start in with_states(bound.transform, state, weights):
            out = ahead if start is weights else part(ahead, frozenset(paths_of(start)))
            if transform.has_direction and isinstance(transform, Elementwise):
                transform.predict_(out, own, start, steps)
            elif transform.has_direction:
                strides = transform.direction(own, start, context, at_rate=True)
                for target, weight, stride in zip(*map(leaves_of, (out, start, strides)), strict=True):
                    torch.sub(weight, stride, alpha=steps, out=target)
        return bound.with_trainable(params, ahead)


def require_direction(transform: Transform) -> None:
    if not transform.has_direction:
        names = ", ".join(dict.fromkeys(inner.name for inner in innermost(transform)))
        raise ValueError(
            f"this optimizer ({names}) has no direction to predict weights along. Use one that keeps a "
            "momentum, such as adam or sgd(momentum=0.9), in every group and followed by nothing but "
            "clipping, or give your own Optimizer a direction"
        )
