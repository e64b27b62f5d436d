"""Adding up losses and auxiliary results over microbatches and ranks."""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.gradients.mean import Mean, is_mean
from purescale.gradients.placeholders import materialise
from purescale.trees.devices import to_device
from purescale.trees.outline import PyTree, walk


class Tally:
    """One call's losses, among the ranks that take different rows. Nothing here waits for the device."""

    def __init__(self, rows: Backend, microbatches: int, *, has_aux: bool, loss_scale: Any = None) -> None:
        self._backend, self._microbatches, self._has_aux = rows, microbatches, has_aux
        self._scale = None if loss_scale is None else self._wide(getattr(loss_scale, "value", loss_scale))
        self._sums = torch.zeros(2, dtype=torch.float64, device=rows.device)
        self._seed: Tensor | None = None
        self._aux: list[PyTree] = []

    def add(self, output: Any, rows: Callable[[], int]) -> Tensor:
        """Count what a loss function returned for a microbatch, and give the sum to differentiate."""
        if self._has_aux:
            if not isinstance(output, tuple) or len(output) != 2:
                raise TypeError("with has_aux=True, the loss function must return a pair (loss, aux)")
            output, aux = output
            self._aux.append(optree.tree_map(self._kept, aux, is_leaf=is_mean))
        total = output.total if isinstance(output, Mean) else output
        if not isinstance(total, Tensor) or total.numel() != 1 or not total.is_floating_point():
            found = (
                f"{total.dtype} {tuple(total.shape)}" if isinstance(total, Tensor) else type(total).__name__
            )
            hint = "; pass has_aux=True to return more" if isinstance(total, tuple) else ""
            raise TypeError(
                f"the loss must be a floating scalar tensor or a ps.Mean of one, not {found}{hint}"
            )
        total = total.reshape(()).double()
        if isinstance(output, Mean):
            count = self._wide(output.count)
            if count.numel() != 1:
                raise TypeError(f"the loss's count must be a scalar, not of shape {tuple(count.shape)}")
            if isinstance(output.count, Tensor) and output.count.requires_grad:
                raise ValueError("no gradient can pass through the loss's count; give ps.Mean count.detach()")
            total = _without_empty_nan(total, count.reshape(()))
        else:
            weight = 1 if self._microbatches == self._backend.size == 1 else rows()
            total, count = (total if weight else total.nan_to_num()) * weight, self._wide(weight)
        self._sums += torch.stack([self._wide(total), count.reshape(())])
        return total

    def seed(self) -> Tensor:
        """The cotangent for each sum. Every rank first asks for it after the same microbatch.

        The true count is known only at the end. Until then an estimate keeps 16-bit gradients in range.
        """
        if self._seed is None:
            estimate = _at_least_something(self._total(self._sums[1:].clone())[0]) * self._microbatches
            self._seed = (1 if self._scale is None else self._scale) / estimate
        return self._seed

    def finish(self, dtype: torch.dtype) -> tuple[Any, Tensor | None]:
        """The global loss (with aux, if any), and the factor that gradients still need, if any."""
        total, count = self._total(self._sums)
        count = _at_least_something(count)
        loss = (total / count).to(dtype)
        is_exact = self._microbatches == 1 and self._scale is None
        correction = None if self._seed is None or is_exact else 1 / (self._seed * count)
        return (loss, self._finish_aux()) if self._has_aux else loss, correction

    def _kept(self, leaf: Any) -> Any:
        """A leaf of aux, as it outlives the microbatch. A Mean's parts may come from the host."""
        if not isinstance(leaf, Mean):
            return materialise(leaf)
        total = to_device(torch.as_tensor(materialise(leaf.total)), self._backend.device)
        count = self._wide(materialise(leaf.count))
        return Mean(_without_empty_nan(total, count), count)

    def _finish_aux(self) -> PyTree:
        aux: PyTree = optree.tree_map(self._join, *self._aux, is_leaf=is_mean) if self._aux else None
        if self._backend.size > 1:
            aux = self._agree(aux)
        means = _means(aux)
        if not means:
            return aux
        parts = [self._wide(part) for mean in means.values() for part in (mean.total, mean.count)]
        summed = self._total(torch.cat([part.flatten() for part in parts])).split([p.numel() for p in parts])
        totals = iter([flat.view(part.shape) for flat, part in zip(summed, parts, strict=True)])
        values = {}
        for mean, total, count in zip(means.values(), totals, totals, strict=False):
            dtype = torch.promote_types(torch.as_tensor(mean.total).dtype, torch.float32)
            values[id(mean)] = (total / _at_least_something(count)).to(dtype)
        return optree.tree_map(lambda leaf: values.get(id(leaf), leaf), aux, is_leaf=is_mean)

    def _join(self, *leaves: Any) -> Any:
        """One leaf of aux, from all microbatches."""
        if self._microbatches == 1:
            return leaves[0]
        if isinstance(leaves[0], Mean):
            totals = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in map(_total_of, leaves)]
            return Mean(sum(totals[1:], totals[0]), sum(mean.count for mean in leaves))
        if isinstance(leaves[0], Tensor) and len({leaf.shape[1:] for leaf in leaves}) == 1:
            return torch.cat([torch.atleast_1d(leaf) for leaf in leaves])
        return list(leaves)

    def _agree(self, aux: PyTree) -> PyTree:
        """Check that all ranks have the same Means. One that had no rows takes the others', at zero."""
        shapes = [
            (path, _total_of(m).shape, torch.as_tensor(m.count).shape) for path, m in _means(aux).items()
        ]
        on_ranks = self._backend.all_gather_object(shapes if self._aux else None)
        (first, expected), *others = [pair for pair in enumerate(on_ranks) if pair[1] is not None] or [
            (0, [])
        ]
        for rank, theirs in others:
            if theirs != expected:
                raise ValueError(
                    f"aux holds the Means {expected} on rank {first}, but {theirs} on rank {rank}"
                )
        if None in on_ranks:
            blank = self._backend.all_gather_object(optree.tree_map(_blank, aux, is_leaf=is_mean))[first]
            return aux if self._aux else blank
        return aux

    def _total(self, x: Tensor) -> Tensor:
        self._backend.group.all_reduce(x, "sum", label="loss").wait()
        return x

    def _wide(self, x: Tensor | float) -> Tensor:
        if isinstance(x, Tensor):
            return to_device(x.detach(), self._backend.device).double()
        return torch.full((), x, dtype=torch.float64, device=self._backend.device)


def _without_empty_nan(total: Tensor, count: Tensor) -> Tensor:
    """`mean * count` is NaN where nothing was counted, and stands for 0."""
    return total.where(~total.isnan() | (count != 0), 0)


def _means(aux: PyTree) -> dict[str, Mean]:
    return dict(sorted((path, leaf) for path, leaf in walk(aux, stop_at=Mean) if isinstance(leaf, Mean)))


def _total_of(mean: Mean) -> Tensor:
    return torch.as_tensor(mean.total)


def _blank(leaf: Any) -> Mean | None:
    if not isinstance(leaf, Mean):
        return None
    return Mean(*(torch.zeros_like(torch.as_tensor(x), device="cpu") for x in (leaf.total, leaf.count)))


def _at_least_something(count: Tensor) -> Tensor:
    return count.where(count != 0, 1)
