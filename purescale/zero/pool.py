"""Buffers that are used again from call to call."""

from bisect import insort
from collections.abc import Hashable

import torch
from torch import Tensor, UntypedStorage

from purescale.layout.ownership import view_of
from purescale.trees.dry import note_role
from purescale.trees.private import count_tensors_on


class Pool:
    """Memory on one device. A buffer is free once no tensor uses it, so nothing handed out can change.

    Only host memory is kept, as fresh pages cost more than the copies into them. A GPU has its own cache.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._scratch: list[UntypedStorage] = []
        self._lasting: dict[Hashable, UntypedStorage] = {}

    def scratch(self, size: int, dtype: torch.dtype) -> Tensor:
        """A buffer for a short while: the smallest free one that is large enough."""
        for storage in self._scratch:
            if storage.nbytes() >= size * dtype.itemsize and not count_tensors_on(storage):
                return view_of(storage, dtype, 0, size)
        if (buffer := self._new(size, dtype)).is_cpu:
            insort(self._scratch, buffer.untyped_storage(), key=UntypedStorage.nbytes)
        return buffer

    def lasting(self, key: Hashable, size: int, dtype: torch.dtype) -> Tensor:
        """A buffer that lasts for the whole call or longer: the last one given for `key`, if that is free."""
        last = self._lasting.get(key)
        if last is not None and last.nbytes() == size * dtype.itemsize and not count_tensors_on(last):
            return view_of(last, dtype, 0, size)
        if (buffer := self._new(size, dtype)).is_cpu:
            self._lasting[key] = buffer.untyped_storage()
        return buffer

    def forget_busy(self) -> None:
        """Let go of scratch that is still in use, so that the pool never grows with what a caller keeps."""
        self._scratch = [storage for storage in self._scratch if not count_tensors_on(storage)]

    def clear(self) -> None:
        self._scratch, self._lasting = [], {}

    def _new(self, size: int, dtype: torch.dtype) -> Tensor:
        note_role("buffers", buffer := torch.empty(size, dtype=dtype, device=self.device))
        return buffer
