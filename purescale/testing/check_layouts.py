"""Checking that a loss and an optimizer give one process's results in every layout."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any, get_args

import optree
import torch
from torch import Tensor

from purescale.comm.backend import local_backend
from purescale.gradients.batches.rows import Batch
from purescale.gradients.mean import Counted, terms_of
from purescale.optim import Optimizer, step
from purescale.optim.unused import marks_on
from purescale.schedules.data import positive_count
from purescale.testing.comparison import (
    ROUNDING,
    Comparison,
    Results,
    checked_layouts,
    given_backend,
    repeatable,
    tensors_of,
)
from purescale.testing.strategies import Layout
from purescale.trees.outline import Outline, PyTree, outline_of, walk
from purescale.trees.selectors import Selector, select_parameters
from purescale.zero.reach import nothing_reached, refuse_stray_backward


def check_layouts(
    loss_fn: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *,
    buffers: PyTree = None,
    has_aux: bool = False,
    opt: Optimizer | None = None,
    steps: int = 3,
    layouts: Iterable[Layout] | None = None,
    units: Selector | None = None,
    frozen: Selector | None = None,
    tolerance: float | None = None,
) -> None:
    """Raise an AssertionError that names the first result in which a layout differs from one process.

    Simulated ranks take uneven shares of `batch`, and the one process runs plain autograd on all of it.
    Both optimizers are fed the one process's gradients, so a fault is laid at the right door.

    Args:
        loss_fn: As for `value_and_grad`. If it has a parameter named `backend`, it is given `mesh.rows`.
        params: Unsharded parameters. In float64, smaller faults show.
        batch: One global batch, used in every step.
        buffers: As for a call of `value_and_grad`'s function.
        has_aux: As for `value_and_grad`. Its Means, Sums and tensors of rows are compared.
        opt: An optimizer to check too, over `steps` steps.
        steps: The number of updates.
        layouts: By default, six that cover each ZeRO level, microbatches, offload and the axes.
        units: As for `shard`.
        frozen: As for `shard`.
        tolerance: Relative to the largest gradient, or the largest change in a weight. By default 1e-9 in
            float64, 1e-4 in float32 and 0.02 in narrower types.

    Raises:
        ValueError: The loss is NaN or cannot be repeated in one process, depends on no parameter or calls
            `.backward()`; or there is no layout or step to check.

    Example:
        >>> loss_fn = lambda params, x: (x @ params["w"]).square().mean()
        >>> ps.testing.check_layouts(loss_fn, {"w": torch.randn(3).double()}, torch.randn(8, 3).double())
    """
    layouts, steps = checked_layouts(layouts), positive_count("steps", steps)
    outline, weights = outline_of(params)
    if frozen is not None:
        outline = outline.freeze(select_parameters(frozen, outline, role="frozen"))
    if tolerance is None:
        tolerance = max((ROUNDING.get(outline.dtype(path), 2e-2) for path in outline.trainable), default=0)
    if doubt := Batch(batch).doubt:
        raise ValueError(f"the batch cannot be shared out by its rows, as {doubt}")
    job = given_backend(loss_fn, local_backend()), outline, weights, batch, buffers, has_aux
    with torch.random.fork_rng(devices=[]):
        draws = repeatable(lambda: next(_one_process(*job, None)))
        with draws():
            expected = list(islice(_one_process(*job, opt), steps if opt or buffers is not None else 1))
        comparison = Comparison(loss_fn, params, batch, buffers, opt, expected, draws, tolerance)
        replace(comparison, has_aux=has_aux, units=units, frozen=frozen).require_right(layouts)


def _one_process(
    loss_fn: Callable[..., Any],
    outline: Outline,
    weights: dict[str, Tensor],
    batch: PyTree,
    buffers: PyTree,
    has_aux: bool,
    opt: Optimizer | None,
) -> Iterator[Results]:
    whole, flat = Batch(batch), outline.select(outline.paths)  # It knows what `frozen` selected.
    params = flat.build({path: weight.detach().cpu() for path, weight in weights.items()})
    state = opt and opt.init(params)
    while True:
        leaves = {path: x.detach().requires_grad_(path in outline.trainable) for path, x in params.items()}
        tree, rows = outline.build(leaves), whole.whole(torch.device("cpu"), copy=True)
        with torch.enable_grad():
            if buffers is None:
                loss = loss_fn(tree, rows)
            else:
                loss, buffers = loss_fn(tree, optree.tree_map(_copy, buffers), rows)
            loss, aux = loss if has_aux else (loss, None)
            loss = _value(loss)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(
                "loss_fn must return a scalar tensor or a ps.Mean or ps.Sum of one, and nothing else "
                "unless you pass has_aux=True or buffers="
            )
        if stray := [path for path, x in leaves.items() if x.grad is not None]:
            refuse_stray_backward(repr(stray[0]))
        if loss.requires_grad:
            loss.backward(inputs=[leaves[path] for path in outline.trainable])
        unused = frozenset(path for path in outline.trainable if leaves[path].grad is None)
        if unused and unused == outline.trainable:
            raise nothing_reached(min(unused))
        grads = {
            path: torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for path, x in leaves.items()
        }
        if opt is not None:
            params, state = step(opt, params, state, marks_on(flat.build(grads), unused))
        found = dict(walk(aux, stop_at=get_args(Counted)))
        shared = tensors_of({path: _value(x) for path, x in found.items() if isinstance(x, Counted)})
        outputs = {path: x for path, x in found.items() if getattr(x, "shape", ())[:1] == (whole.rows,)}
        after = dict(params), tensors_of(buffers), shared, tensors_of(outputs)
        yield Results(loss.detach().reshape(()), grads, *after, unused)


def _value(loss: Any) -> Any:
    if not isinstance(loss, Counted):
        return loss
    pairs = [(torch.as_tensor(total), torch.as_tensor(count)) for total, count in terms_of(loss).pairs()]
    return reduce(torch.add, (total / count.where(count != 0, 1) for total, count in pairs))


def _copy(x: Any) -> Any:
    return x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x
