"""Giving a clone copies that it may write to, and finding out whether it did."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purescale.modules.cloner import Clone
from purescale.modules.private import in_fake_mode
from purescale.modules.state import SMALL
from purescale.trees.devices import outside_inference_mode, to_device
from purescale.trees.private import BUFFERS, NO_TORCH_FUNCTION, is_transformed, write_count
from purescale.trees.templates import Opaque


class Lender(Opaque):
    """Lends copies of tensors and arrays to calls that should only read them.

    A small one on the host is copied and compared in each call. Any other is kept for the next, unless its
    version or a use of its `.data` shows that it may have been written. Batch norm's kernels show in neither,
    so the first call of each kind suspects them all.
    """

    def __init__(self, originals: Mapping[str, Any]) -> None:
        self.originals = originals
        self._kept: dict[tuple[str, torch.device | None], tuple[int, Tensor]] = {}

    def lend(self, device: torch.device | None) -> dict[str, Any]:
        """With no device, each stays where it is."""
        if not self.originals:
            return {}
        lent = {}
        can_keep = not is_transformed() and not in_fake_mode()
        with outside_inference_mode():  # Inference tensors have no version.
            for name, x in self.originals.items():
                if not isinstance(x, Tensor):
                    lent[name] = x.copy() if isinstance(x, np.ndarray) else x
                    continue
                seen, copy = self._kept.pop((name, device), (None, x)) if can_keep else (None, x)
                if seen != write_count(x):
                    copy = to_device(x, device or x.device, copy=True)
                    is_cheap = x.is_cpu and copy.is_cpu and x.numel() <= SMALL
                    if can_keep and type(copy) is Tensor and not is_cheap:
                        copy.__class__ = _Kept
                lent[name] = copy
        return lent

    def take_back(
        self, lent: Mapping[str, Any], device: torch.device | None, suspects_all: bool
    ) -> list[str]:
        """The names of those that may have been changed."""
        suspects = []
        for name, copy in lent.items():
            x = self.originals[name]
            if not isinstance(x, Tensor):
                is_suspect = isinstance(x, np.ndarray) and x.tobytes() != copy.tobytes()
            elif write_count(copy) > _FRESH or (type(copy) is _Kept and copy.is_exposed):
                is_suspect = True
            elif copy.is_meta or copy.layout != torch.strided or type(copy) not in (Tensor, _Kept):
                is_suspect = False
            else:
                is_suspect = (suspects_all or type(copy) is Tensor) and not _are_equal(x, copy)
            if is_suspect:
                suspects.append(name)
            elif type(copy) is _Kept:
                self._kept[name, device] = write_count(x), copy
        return suspects


class _Kept(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION
    is_exposed = False

    @property
    def data(self) -> Tensor:
        self.is_exposed = True
        return Tensor.data.__get__(self)  # type: ignore[attr-defined,no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.is_exposed = True
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


_FRESH = write_count(torch.empty(0, device="cpu").to("cpu", copy=True))


def _are_equal(x: Tensor, copy: Tensor) -> bool:
    x = x.to(copy.device)
    return torch.equal(x, copy) or (x.shape == copy.shape and torch.allclose(x, copy, 0, 0, equal_nan=True))


def read_buffers(clone: Clone) -> dict[str, Tensor]:
    """The clone's buffers as they are now, by first name."""
    found: dict[str, Tensor] = {}
    for part, module in zip(clone.snapshot.submodules, clone.modules, strict=True):
        for attribute, name in part.buffers.items():
            buffer = vars(module)[BUFFERS].get(attribute)
            # Of a tied buffer's names, one that was assigned to wins.
            if buffer is not None and (name not in found or buffer is not clone.tensors.get(name)):
                found[name] = buffer
    return found
