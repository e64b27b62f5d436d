"""Giving a weight other values, and telling whether a write has changed anything."""

from typing import Any

import torch
from torch import Tensor

from purescale.comm.scope import LOSS_SCOPE, refuse

_ROUNDINGS = 4
WROTE_WEIGHT = (
    "the module changed its weight {0!r}, and the change would be lost. Compute with a new tensor, as in "
    "`weight = self.weight * mask`; or change the parameters in the loop, or the module before ps.functional"
)


def with_values(source: Tensor, values: Tensor) -> Tensor:
    """`values`, in the same memory, with a gradient that goes to `source`."""
    if not source.requires_grad:
        return values.data
    with torch.enable_grad():
        return RedirectGradient.apply(source, [values.data])  # type: ignore[no-any-return,no-untyped-call]


class RedirectGradient(torch.autograd.Function):
    """Makes the held tensor pass its gradient to the first argument, whatever it came from."""

    @staticmethod
    def forward(_: Tensor, holder: list[Tensor]) -> Tensor:
        return holder[0]

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def differs(before: Tensor, after: Tensor) -> Tensor:
    """On the device. A change that was undone may leave some rounding behind."""
    if before.shape != after.shape:
        return torch.tensor(True, device="cpu")
    before, after = before.detach(), after.detach().to(before.device)
    after = after.to(before.dtype) if after.itemsize > before.itemsize else after
    before = before.to(after.dtype)
    margin: Any = 0
    if before.is_floating_point() and before.itemsize >= 4 and before.numel():
        margin = before.nan_to_num(0, 0, 0).abs().max() * (_ROUNDINGS * torch.finfo(before.dtype).eps)
        return ((before - after).abs().gt(margin) | (before.isnan() != after.isnan())).any()
    return ((before != after) & ((before == before) | (after == after))).any()


def require_unchanged(before: Tensor, after: Tensor, problem: str, *, may_wait: bool) -> None:
    """Unless `may_wait`, a GPU's verdict is read once it has arrived."""
    if before.is_meta or after.is_meta:
        return
    verdict, scope = differs(before, after), LOSS_SCOPE.get()
    if not (verdict.is_cpu or may_wait or scope is None):
        scope.rows.checks.add(verdict, lambda has_changed: problem if has_changed else None)
    elif verdict:
        refuse(problem)
