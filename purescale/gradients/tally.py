"""Adding up losses and auxiliary results over microbatches and ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.gradients.auxiliary import Auxiliary
from purescale.gradients.mean import Mean, Terms, divisor_of, without_empty_nan
from purescale.trees.devices import to_device


class Tally:
    """One call's losses, among the ranks that take different rows. Nothing here waits for the device."""

    def __init__(self, rows: Backend, microbatches: int, *, has_aux: bool, loss_scale: Any = None) -> None:
        self._backend, self._microbatches, self._has_aux = rows, microbatches, has_aux
        self._scale = None if loss_scale is None else self._wide(getattr(loss_scale, "value", loss_scale))
        self._sums = torch.zeros(2, dtype=torch.float64, device=rows.device)
        self._seed: Tensor | None = None
        self._aux = Auxiliary(rows, microbatches)

    def add(self, output: Any, rows: Callable[[], int]) -> Tensor:
        """Count what a loss function returned for a microbatch, and give the sum to differentiate."""
        if self._has_aux:
            if not isinstance(output, tuple) or len(output) != 2:
                raise TypeError("with has_aux=True, the loss function must return a pair (loss, aux)")
            output, aux = output
            self._aux.add(aux)
        if isinstance(output, Terms):
            raise TypeError("two Means with different counts cannot be added, as a loss has one count")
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
            total = without_empty_nan(total, count.reshape(()))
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
            estimate = divisor_of(self._total(self._sums[1:].clone())[0]) * self._microbatches
            self._seed = (1 if self._scale is None else self._scale) / estimate
        return self._seed

    def finish(self, dtype: torch.dtype) -> tuple[Any, Tensor | None]:
        """The global loss (with aux, if any), and the factor that gradients still need, if any."""
        total, count = self._total(self._sums)
        count = divisor_of(count)
        loss = (total / count).to(dtype)
        is_exact = self._microbatches == 1 and self._scale is None
        correction = None if self._seed is None or is_exact else 1 / (self._seed * count)
        return (loss, self._aux.finish(is_alike=False)) if self._has_aux else loss, correction

    def _total(self, x: Tensor) -> Tensor:
        self._backend.group.all_reduce(x, "sum", label="loss").wait()
        return x

    def _wide(self, x: Tensor | float) -> Tensor:
        if isinstance(x, Tensor):
            return to_device(x.detach(), self._backend.device).double()
        return torch.full((), x, dtype=torch.float64, device=self._backend.device)
