"""The loss and gradients of the global batch, without a pipeline: each microbatch forward, then backward."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

import optree
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.scope import needs_peers
from purescale.gradients.accumulation import Outcome
from purescale.gradients.arguments import Arguments
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.buffers import BufferUpdates, call_with_buffers, share_faults
from purescale.gradients.calls import LossCall, Objective, calling
from purescale.gradients.losses.lists import call_on_rows
from purescale.gradients.losses.passes import LossCache
from purescale.gradients.of_weights import OfWeights, as_plain
from purescale.trees.outline import PyTree
from purescale.zero.session import Session, is_params

L = TypeVar("L", covariant=True)
P = TypeVar("P")
B = TypeVar("B")
Fn = Callable[..., Any]


class _LossOptions(TypedDict, total=False):
    microbatches: int
    run_empty: bool
    local_statistics: bool
    sequence_dim: int


class _GradientOptions(TypedDict, total=False):
    key: int | None
    loss_scale: Any


@overload
def value_and_grad(
    loss_fn: Fn, backend: Backend | None = ..., *, has_aux: Literal[False] = ..., **_: Unpack[_LossOptions]
) -> "GradFn[Tensor]": ...
@overload
def value_and_grad(
    loss_fn: Fn, backend: Backend | None = ..., *, has_aux: bool, **_: Unpack[_LossOptions]
) -> "GradFn[Any]": ...
def value_and_grad(
    loss_fn: Fn,
    backend: Backend | None = None,
    *,
    microbatches: int = 1,
    has_aux: bool = False,
    run_empty: bool = False,
    local_statistics: bool = False,
    sequence_dim: int = 1,
) -> "GradFn[Any]":
    """Make `grad_fn(params, batch, *args, key=None, loss_scale=None, buffers=None) -> loss, grads`.

    Every rank calls `grad_fn` with its own rows. The loss and gradients are those of the global batch, and
    `grads` is laid out like `params`. A parameter that no rank's loss reached has a gradient of zero,
    which `step` skips.

    `args` go to `loss_fn` after the batch, uncut. A sharded tree among them, such as a teacher, reads like
    the whole one and is gathered as its own level says. It gets no gradient, but gradients flow through it.

    Random draws differ by rank and microbatch, and an integer `key` fixes them. With `loss_scale`, the
    backward pass is scaled and the gradients come back unscaled. With `buffers`, the loss function is
    `loss_fn(params, buffers, batch, *args) -> loss, buffers`, and the result is `loss, grads, buffers`.

    Args:
        loss_fn: `loss_fn(params, batch, *args)` returns a `Mean`, a `Sum`, or a scalar made of torch's own
            means and of penalties on the weights. Where the batch is cut, any other scalar is refused.
        backend: The backend or mesh that the parameters were sharded on. With none, nothing communicates.
        microbatches: The number of parts that each rank cuts its batch into, unless it is a `Microbatches`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`; the result is then `(loss, aux), grads`. A `Mean` or
            `Sum` in `aux` becomes its global value. The rest is this rank's, joined over the microbatches.
        run_empty: Call `loss_fn` even on a microbatch with no rows, as it must be if it communicates. With
            a `moe.Layer` or an `expert` axis it always is.
        local_statistics: Let each microbatch of each rank have its own statistics of the batch, such as batch
            norm's and the experts' balancing loss, as under DistributedDataParallel.
        sequence_dim: The dim of the batch's positions, along which the `context` and `tensor` axes cut
            activations. It decides only speed and memory.

    Example:
        >>> grad_fn = ps.value_and_grad(lambda params, x: (params["w"] * x).mean(), microbatches=2)
        >>> grad_fn({"w": torch.tensor(3.0)}, torch.tensor([1.0, 2.0, 6.0]))
        (tensor(9.), {'w': tensor(3.)})
    """
    cache = LossCache(local_statistics)
    objective = Objective(loss_fn, microbatches, has_aux, run_empty, cache, sequence_dim)
    return GlobalLoss("value_and_grad", objective, backend, differentiates=True)


@overload
def evaluate(
    loss_fn: Fn, backend: Backend | None = ..., *, has_aux: Literal[False] = ..., **_: Unpack[_LossOptions]
) -> "EvalFn[Tensor]": ...
@overload
def evaluate(
    loss_fn: Fn, backend: Backend | None = ..., *, has_aux: bool, **_: Unpack[_LossOptions]
) -> "EvalFn[Any]": ...
def evaluate(
    loss_fn: Fn,
    backend: Backend | None = None,
    *,
    microbatches: int = 1,
    has_aux: bool = False,
    run_empty: bool = False,
    local_statistics: bool = False,
    sequence_dim: int = 1,
) -> "EvalFn[Any]":
    """Make `eval_fn(params, batch, *args, key=None, buffers=None) -> loss`, which takes no gradients.

    Example:
        >>> eval_fn = ps.evaluate(lambda params, x: (params["w"] * x).mean(), microbatches=2)
        >>> eval_fn({"w": torch.tensor(3.0)}, torch.tensor([1.0, 2.0, 6.0]))
        tensor(9.)
    """
    cache = LossCache(local_statistics)
    objective = Objective(loss_fn, microbatches, has_aux, run_empty, cache, sequence_dim)
    return GlobalLoss("evaluate", objective, backend, differentiates=False)


class GradFn(Protocol[L]):
    """What `value_and_grad` returns."""

    @overload
    def __call__(
        self, params: P, batch: Any, *args: Any, buffers: None = ..., **_: Unpack[_GradientOptions]
    ) -> tuple[L, P]: ...
    @overload
    def __call__(
        self, params: P, batch: Any, *args: Any, buffers: B, **_: Unpack[_GradientOptions]
    ) -> tuple[L, P, B]: ...


class EvalFn(Protocol[L]):
    """What `evaluate` returns."""

    @overload
    def __call__(
        self, params: Any, batch: Any, *args: Any, key: int | None = ..., buffers: None = ...
    ) -> L: ...
    @overload
    def __call__(
        self, params: Any, batch: Any, *args: Any, key: int | None = ..., buffers: B
    ) -> tuple[L, B]: ...


class GlobalLoss(OfWeights):
    """A `GradFn` if it `differentiates`, and else an `EvalFn`."""

    def __init__(
        self, name: str, objective: Objective, backend: Backend | None, *, differentiates: bool
    ) -> None:
        super().__init__(name, objective.fn, backend, sequence_dim=objective.sequence_dim)
        if not isinstance(objective.microbatches, int) or objective.microbatches < 1:
            raise ValueError(f"microbatches must be a whole number from 1, not {objective.microbatches!r}")
        self._objective, self._differentiates = objective, differentiates

    @needs_peers
    def __call__(
        self,
        params: Any,
        batch: Any,
        *args: Any,
        key: int | None = None,
        loss_scale: Any = None,
        buffers: Any = None,
    ) -> Any:
        arguments, spaces = Arguments(*args), self._spaces.values()
        with calling(f"ps.{self._name}", (params, arguments.trees), spaces, self._differentiates) as caller:
            sharded, space = self._prepare(params, arguments.layouts)
            call = LossCall(self._objective, space, caller, key, loss_scale, buffers, arguments)
            result = call.run(sharded, batch, _in_turn)
            has_plain_grads = self._differentiates and sharded is not params
            return (result[0], as_plain(result[1]), *result[2:]) if has_plain_grads else result


def _in_turn(call: LossCall, session: Session, batch: CutBatch, backward: bool) -> tuple[Outcome, PyTree]:
    """The `Passes` of a whole model: each microbatch forward, and at once backward."""
    accumulator = call.accumulator(batch)
    weights, treespec = optree.tree_flatten(session.tree(), is_leaf=is_params)
    updates = None if call.buffers is None else BufferUpdates(call, call.buffers)
    for index in range(batch.count):
        call.draws.seed(call.rows.rank, index)
        total = None
        with call.forward(session, session.weights.values(), batch, index) as scope:
            if call.runs(batch, index):
                tree, x = treespec.unflatten(weights), batch[index]  # A loss may write to its containers.
                output, fn = call_with_buffers(call_on_rows, scope, call.loss_fn(session), tree, x, updates)
                call.caller.refuse_lost_gradient(output, own=session.anchor)
                total = accumulator.add(output, scope, fn, x)
                del tree, x, output, fn
        if backward:
            seed = accumulator.seed()
            if total is not None:
                session.reach.note(total)
            with call.backward(session, scope, "B", is_last=index == batch.count - 1):
                if total is not None and total.grad_fn is not None:
                    with scope.backward([total.grad_fn], [seed]):
                        session.backward(total, seed, scope.nodes)
    buffers = updates and updates.finish()
    if updates is not None:
        share_faults(call, [updates])
    return accumulator.finish(call.space.layout.scalar_dtype), buffers
