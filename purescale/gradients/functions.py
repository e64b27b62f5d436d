"""Turning a function of whole weights into one of sharded parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.gradients.batches import CutBatch, require_count
from purescale.gradients.buffers import from_first_rank
from purescale.gradients.draws import Draws
from purescale.gradients.graphs import nodes_behind, refuse_reentrant
from purescale.gradients.placeholders import materialise
from purescale.gradients.plain import as_plain, as_sharded, plain_layout
from purescale.gradients.session import Session
from purescale.gradients.tally import Tally
from purescale.gradients.workspace import Workspace
from purescale.sharding.axes import lone_backend, require_fit
from purescale.trees.devices import outside_inference_mode, to_device
from purescale.trees.outline import PyTree, outline_of
from purescale.trees.private import is_transformed
from purescale.trees.sharded import Sharded

_KEPT_LAYOUTS = 4


def value_and_grad(
    loss_fn: Callable[..., Any],
    backend: Backend | None = None,
    *,
    microbatches: int = 1,
    has_aux: bool = False,
    run_empty: bool = False,
) -> Callable[..., Any]:
    """Make `grad_fn(params, batch, *, key=None, loss_scale=None, buffers=None) -> loss, grads`.

    Every rank calls `grad_fn` with its own rows. The loss and gradients are those of the global batch, and
    `grads` is laid out like `params`. A parameter that no rank's loss reached has a gradient of zero,
    which `step` skips.

    Random draws differ by rank and microbatch, and an integer `key` fixes them. With `loss_scale`, the
    backward pass is scaled and the gradients come back unscaled. With `buffers`, the loss function is
    `loss_fn(params, buffers, batch) -> loss, buffers`, and the result is `loss, grads, buffers`.

    Args:
        loss_fn: `loss_fn(params, batch)` returns a `Mean`, or a scalar that is a mean over the batch's rows.
        backend: The backend or mesh that the parameters were sharded on. With none, nothing communicates.
        microbatches: The number of parts that each rank cuts its batch into, unless it is a `Microbatches`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`; the result is then `(loss, aux), grads`. A `Mean` in
            `aux` becomes its global value. The rest is this rank's own, joined over the microbatches.
        run_empty: Call `loss_fn` even on a microbatch with no rows, as it must be if it communicates. On
            a mesh with an `expert` axis it always is.
    """
    return _over_batch(loss_fn, backend, microbatches, has_aux, run_empty, differentiate=True)


def evaluate(
    loss_fn: Callable[..., Any],
    backend: Backend | None = None,
    *,
    microbatches: int = 1,
    has_aux: bool = False,
    run_empty: bool = False,
) -> Callable[..., Any]:
    """Make `eval_fn(params, batch, *, key=None, buffers=None) -> loss`: `value_and_grad`, less gradients."""
    return _over_batch(loss_fn, backend, microbatches, has_aux, run_empty, differentiate=False)


def with_weights(fn: Callable[..., Any], backend: Backend | None = None) -> Callable[..., Any]:
    """Make `run(params, *args, **kwargs)`, which calls `fn` on whole weights, without gradients.

    It is for generating and predicting. Weights are gathered as the ZeRO level says, and tensors among the
    arguments are moved to the device. Every rank calls `run` and gets its own result; one that finishes early
    serves the others until they have all finished.
    That covers weights only. If `fn` itself communicates, as a mixture of experts does, every rank must make
    the same calls, on no rows once it has finished; otherwise a `CollectiveError` is raised.
    """
    workspaces = _Workspaces(backend, "with_weights")

    def run(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        with workspaces.open(params, differentiate=False) as (session, space):
            args, kwargs = _moved(args, space.backend.device), _moved(kwargs, space.backend.device)
            with session.phase(None):
                result = fn(session.tree(), *args, **kwargs)
                result = optree.tree_map(materialise, result)
            session.close()
        return result

    return run


def _moved(tree: PyTree, device: torch.device) -> PyTree:
    """Containers with nothing to move stay the caller's own, since `fn` may write to them."""

    def stays(node: PyTree) -> bool:
        return not any(isinstance(x, Tensor) and x.device != device for x in optree.tree_leaves(node))

    return optree.tree_map(lambda x: x if stays(x) else to_device(x, device), tree, is_leaf=stays)


def _over_batch(
    loss_fn: Callable[..., Any],
    backend: Backend | None,
    microbatches: int,
    has_aux: bool,
    run_empty: bool,
    *,
    differentiate: bool,
) -> Callable[..., Any]:
    require_count(microbatches)
    workspaces = _Workspaces(backend, "value_and_grad" if differentiate else "evaluate")

    def call(
        params: PyTree,
        batch: PyTree,
        *,
        key: int | None = None,
        loss_scale: Any = None,
        buffers: PyTree = None,
    ) -> Any:
        with workspaces.open(params, differentiate=differentiate) as (session, space):
            rows, runs_empty = space.rows, run_empty or space.layout.has_expert_axis
            parts = CutBatch(batch, microbatches, rows, runs_empty=runs_empty)
            draws, count = Draws(key, rows), parts.agree().count
            tally = Tally(rows, count, has_aux=has_aux, loss_scale=loss_scale)
            for index in range(count):
                with draws.seeded(rows.rank, index), parts.complaints.explaining():
                    total = None
                    with session.phase("forward", keep=differentiate):
                        if runs_empty or not parts.is_empty(index):
                            output, buffers = _call(loss_fn, session.tree(), buffers, parts[index])
                            total = tally.add(output, lambda index=index: parts.rows(index))  # type: ignore[misc]
                            del output
                    if differentiate:
                        seed, closes = tally.seed(), [0] * (index == count - 1)
                        with session.phase("backward", backward=True, closes=closes):
                            _backward(session, total, seed)
            loss, correction = tally.finish(space.layout.scalar_dtype)
            results = [loss]
            if differentiate:
                grads = session.finish(correction)
                results.append(grads if isinstance(params, Sharded) else as_plain(grads))
            else:
                session.close()
            if buffers is not None:
                results.append(from_first_rank(buffers, rows))
            draws.finish()
            parts.complaints.require_none_among(rows)
        return results[0] if len(results) == 1 else tuple(results)

    return call


def _call(loss_fn: Callable[..., Any], weights: PyTree, buffers: PyTree, batch: PyTree) -> tuple[Any, PyTree]:
    if buffers is None:
        return loss_fn(weights, batch), None
    result = loss_fn(weights, buffers, batch)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError("given buffers=, loss_fn(params, buffers, batch) must return a pair (loss, buffers)")
    return result[0], optree.tree_map(materialise, result[1])


def _backward(session: Session, total: Tensor | None, seed: Tensor) -> None:
    if total is not None:
        session.reach.note(total)
    if total is None or total.grad_fn is None:
        return
    session.backward([total], [seed])
    if session.has_unused:
        for node in nodes_behind([total.grad_fn]):
            refuse_reentrant(node)


class _Workspaces:
    """A workspace for each of the last few layouts that a function was called with."""

    def __init__(self, backend: Backend | None, name: str) -> None:
        if backend is not None and not isinstance(backend, Backend):
            raise TypeError(f"the second argument of {name} must be a backend, not {type(backend).__name__}")
        self._backend, self._name = backend, name
        self._spaces: dict[object, Workspace] = {}

    @contextmanager
    def open(self, params: PyTree, *, differentiate: bool) -> Iterator[tuple[Session, Workspace]]:
        if is_transformed():
            raise ValueError(
                f"{self._name} does not work under torch.func transforms. "
                "Use torch.func.grad on the loss, with ps.unshard for sharded parameters"
            )
        with outside_inference_mode(), torch.set_grad_enabled(differentiate):
            params, space = self._prepare(params)
            session = Session(params, space, differentiate=differentiate)
            try:
                yield session, space
            except BaseException as error:
                if space.link is not None:
                    space.link.synchronise()
                if isinstance(error, RuntimeError):
                    session.require_unwritten()  # Autograd trips over such a write, and names no weight.
                raise

    def _prepare(self, params: PyTree) -> tuple[Sharded, Workspace]:
        if isinstance(params, Sharded):
            layout = params.layout
            if layout.size("pipe") > 1:
                raise ValueError("these parameters are placed on a pipeline; use the pipeline's own methods")
            if layout not in self._spaces:
                require_fit(layout, self._backend)
                backend = self._backend or lone_backend(params.leaves, offload=layout.offload)
                self._add(layout, Workspace(layout, backend))
            return params, self._spaces[layout]
        nodes = optree.tree_leaves(params, is_leaf=lambda node: isinstance(node, Sharded))
        if not nodes or any(isinstance(node, Sharded) for node in nodes):
            raise TypeError(
                "params must be a tree of tensors, or the result of one ps.shard call on all of them"
            )
        outline, tensors = outline_of(params)
        backend = self._backend or lone_backend(nodes)
        key = (outline, backend.device)
        if key not in self._spaces:
            self._add(key, Workspace(plain_layout(outline, tensors, backend), backend))
        return as_sharded(self._spaces[key].layout, tensors), self._spaces[key]

    def _add(self, key: object, space: Workspace) -> None:
        if len(self._spaces) == _KEPT_LAYOUTS:
            del self._spaces[next(iter(self._spaces))]
        self._spaces[key] = space
