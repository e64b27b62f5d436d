"""Training on simulated ranks in several layouts, and comparing each step with one process's."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purescale.comm import Backend, CollectiveError
from purescale.comm.launch import launch
from purescale.gradients import value_and_grad
from purescale.gradients.batches.rows import Batch
from purescale.layout.sharded import cut
from purescale.optim import Optimizer, step
from purescale.optim.unused import marks_on
from purescale.sharding import shard, unshard
from purescale.testing.strategies import Layout
from purescale.trees.outline import PyTree, outline_of, walk
from purescale.trees.private import OperatorMode, never_compile
from purescale.trees.selectors import Selector

LAYOUTS = (
    Layout({"data": 2}, zero=0),
    Layout({"data": 3}, zero=1, microbatches=2),
    Layout({"data": 4}, zero=2, bucket_bytes=100),
    Layout({"data": 2}, zero=3, microbatches=3),
    Layout({"replica": 2, "data": 2}, zero=3, offload=True),
    Layout({"context": 2, "tensor": 2}, zero=2),
)
ROUNDING = {torch.float64: 1e-9, torch.float32: 1e-4}
_LOSS_HINT = (
    "Rows must be independent. In ps.Mean(total, count), both must be sums over rows. "
    "Add a penalty outside it: ps.Mean(total, count) + penalty."
)
_OPTIMIZER_HINT = (
    "An optimizer sees flat slices. For the whole model's norm, call ps.global_norm(grads, backend). "
    "Give maths on each whole tensor to ps.optim.per_tensor."
)
_DRAWS = {"rand", "rand_like", "randn", "randn_like", "normal", "uniform", "exponential", "bernoulli"}


class FixedDraws(OperatorMode):
    """Each of torch's draws gives one value, so that it does not depend on which rank a row is on."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.__name__.partition(".")[0].rstrip("_")
        return result.fill_(1 if name == "bernoulli" else 0.625) if name in _DRAWS else result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False  # A compiled kernel would make its own draws.


never_compile(FixedDraws.__torch_dispatch__)


class Results(NamedTuple):
    """Those of one step."""

    loss: Tensor
    grads: dict[str, Tensor]
    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    aux: dict[str, Tensor]
    """The leaves that all ranks share."""
    outputs: dict[str, Tensor]
    """The leaves of aux that hold rows."""
    unused: frozenset[str] = frozenset()
    place: int = 0
    """The rank's among those that take different rows."""


@dataclass(frozen=True)
class Comparison:
    """A job, and what one process makes of it. Both optimizers are fed the one process's gradients."""

    loss_fn: Callable[..., Any]
    params: PyTree
    batch: PyTree
    buffers: PyTree
    opt: Optimizer | None
    expected: Sequence[Results]
    draws: Callable[[], Any]
    """Makes the context that the loss runs in."""
    tolerance: float
    loss_hint: str = _LOSS_HINT
    weight_hint: str = _OPTIMIZER_HINT
    has_aux: bool = True
    units: Selector | None = None
    frozen: Selector | None = None

    def require_right(self, layouts: Iterable[Layout]) -> None:
        for layout in layouts:
            on_ranks = self._launch(layout)
            for index, steps in enumerate(zip(*on_ranks, strict=True)):
                outputs = _joined({results.place: results for results in steps}.values())
                for rank, actual in enumerate(steps):
                    if fault := self._fault(actual._replace(outputs=outputs), index):
                        raise AssertionError(f"{fault}\nThis is step {index + 1} on rank {rank} of {layout}.")

    def _launch(self, layout: Layout, is_even: bool = False) -> list[list[Results]]:
        try:
            return launch(self._train, layout, is_even, ranks=layout.ranks, engine="simulated")
        except CollectiveError as error:
            cause = error.__cause__ or error
        if layout.microbatches > 1 and "one microbatch" in str(cause):
            return self._launch(layout._replace(microbatches=1), is_even)
        if takes_backend(self.loss_fn) and isinstance(cause, CollectiveError) and not is_even:
            # An all-gather needs equal shares.
            rows = Batch(self.batch).rows
            ranks = max(count for count in range(1, max(layout.ranks, 3) + 1) if rows % count == 0)
            if ranks == 1:
                raise ValueError(
                    f"the loss needs equal shares, so give it an even number of rows, not {rows}"
                )
            return self._launch(
                layout if ranks == layout.ranks else layout._replace(mesh={"data": ranks}, tensor_plan=None),
                True,
            )
        if not isinstance(cause, AssertionError | ValueError):
            cause.add_note(self.loss_hint)
        text = "\n".join([str(cause), *getattr(cause, "__notes__", ())])
        raise AssertionError(f"It runs in one process, but not in {layout}: {text}") from cause

    def _train(self, backend: Backend, layout: Layout, is_even: bool) -> list[Results]:
        mesh, opt, buffers = backend.mesh(**layout.mesh), self.opt, self.buffers
        options: Any = {"zero": layout.zero, "offload": layout.offload, "bucket_bytes": layout.bucket_bytes}
        part = shard(
            self.params, mesh, units=self.units, frozen=self.frozen, tensor_plan=layout.tensor_plan, **options
        )
        grad_fn = value_and_grad(
            given_backend(self.loss_fn, mesh.rows),
            mesh,
            microbatches=layout.microbatches,
            has_aux=self.has_aux,
            run_empty=takes_backend(self.loss_fn),
            sequence_dim=int(any(x.dim() > 1 for _, x in Batch(self.batch).tensors())),
        )
        with _blaming_the_optimizer():
            state, results = opt and opt.init(part), []
        for wanted in self.expected:
            with self.draws():
                result: Any = grad_fn(part, _share(self.batch, mesh.rows, is_even), buffers=buffers)
            loss, grads, *more = result
            (loss, aux), buffers = loss if self.has_aux else (loss, None), more[0] if more else None
            if opt is not None:
                theirs = marks_on(cut(part.layout, wanted.grads), wanted.unused)
                with _blaming_the_optimizer():
                    part, state = step(opt, part, state, theirs, mesh)
            whole, moved = (outline_of(unshard(tree, mesh))[1] for tree in (grads, part))
            aux = tensors_of(aux)
            outputs = {path: x for path, x in aux.items() if path in wanted.outputs}
            results.append(
                Results(loss, whole, moved, tensors_of(buffers), aux, outputs, place=mesh.rows.rank)
            )
        return results

    def _fault(self, actual: Results, index: int) -> str | None:
        expected, start, tolerance = self.expected[index], outline_of(self.params)[1], self.tolerance
        for kind, ours, theirs in [
            ("output", actual.outputs, expected.outputs),
            ("gradient of", actual.grads, expected.grads),
            ("value of", {"loss": actual.loss}, {"loss": expected.loss}),
            ("aux", actual.aux, expected.aux),
            ("buffer", actual.buffers, expected.buffers),
        ]:
            # A gradient may be all rounding, as that of a bias before a norm is.
            for group in [theirs] if theirs is expected.grads else [{path: theirs[path]} for path in theirs]:
                share = tolerance if theirs is expected.grads else max(tolerance, 1e-6)
                if found := _difference(ours, group, share * _largest(group.values(), kind == "buffer")):
                    return f"The {kind} {found} {self.loss_hint}"
        # Beside the weights themselves, any fault would be small at a low rate.
        moves = (x - start[path].detach().cpu() for path, x in expected.weights.items() if _is_inexact(x))
        if found := _difference(actual.weights, expected.weights, tolerance * _largest(moves), index + 1):
            return f"The updated weight {found} {self.weight_hint}"
        return None


def checked_layouts(layouts: Iterable[Layout] | None) -> list[Layout]:
    layouts = list(LAYOUTS if layouts is None else layouts)
    if not layouts or not all(isinstance(layout, Layout) for layout in layouts):
        raise ValueError(f"layouts must be a list of one or more Layouts, not {layouts}")
    return layouts


def repeatable(run: Callable[[], Results]) -> Callable[[], Any]:
    """The context in which one process gives the same results each time."""
    for draws in (nullcontext, FixedDraws):
        with draws():
            state, first = torch.get_rng_state(), run()
            has_drawn = draws is nullcontext and not torch.equal(state, torch.get_rng_state())
            if not has_drawn and torch.equal(first.loss, run().loss):
                return draws
    raise ValueError(
        "the result is NaN, or differs from run to run in one process even with torch's dropout and noise "
        "fixed. Turn off what draws integers, or draws from NumPy or random"
    )


def takes_backend(loss_fn: Callable[..., Any]) -> bool:
    return "backend" in inspect.signature(loss_fn).parameters


def given_backend(loss_fn: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    return partial(loss_fn, backend=backend) if takes_backend(loss_fn) else loss_fn


def tensors_of(tree: PyTree) -> dict[str, Tensor]:
    return {path: x.detach().clone() for path, x in walk(tree) if isinstance(x, Tensor)}


@contextmanager
def _blaming_the_optimizer() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise AssertionError(f"the optimizer does not take slices: {error}") from error


def _share(batch: PyTree, backend: Backend, is_even: bool) -> PyTree:
    """Each rank takes more rows than the one before, since equal shares hide a mean of means."""
    whole, size = Batch(batch), backend.size
    least = whole.rows // size if is_even else min(whole.rows // size, 1)
    start, stop = (
        r * least + (whole.rows - size * least) * r * (r + 1) // (size * (size + 1))
        for r in (backend.rank, backend.rank + 1)
    )
    return whole.take(start, stop, backend.device)


def _joined(on_ranks: Iterable[Results]) -> dict[str, Tensor]:
    parts = [results.outputs for results in on_ranks if results.outputs]
    alike = [path for path in parts[0] if len({x[path].shape[1:] for x in parts}) == 1] if parts else []
    return {path: torch.cat([x[path] for x in parts]) for path in alike}


def _largest(tensors: Iterable[Tensor], may_be_rounding: bool = False) -> float:
    sizes = [float(x.abs().nan_to_num(0, 0).max()) for x in tensors if x.numel() and _is_inexact(x)]
    return max([*sizes, 0.01 * may_be_rounding])


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _difference(
    actual: dict[str, Tensor], expected: dict[str, Tensor], allowed: float, roundings: int = 1
) -> str | None:
    for path, theirs in expected.items():
        if path not in actual or actual[path].shape != theirs.shape:
            return f"{path!r} does not have one process's shape, {tuple(theirs.shape)}."
        ours = actual[path].to(theirs.dtype)
        last_digits = 4 * roundings * torch.finfo(theirs.dtype).eps if _is_inexact(theirs) else 0
        wrong = ~torch.isclose(ours, theirs, rtol=last_digits, atol=allowed, equal_nan=True)
        if wrong.any():
            where = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{path!r} differs from one process's in {int(wrong.sum())} of {wrong.numel()} elements: "
                f"at {list(where)} it is {ours[where].item():.9g}, not {theirs[where].item():.9g}."
            )
    return None
