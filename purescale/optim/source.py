"""An optimizer's state dict that perhaps only one rank has. It reaches the others as JSON and tensors."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.agreement import on_every_rank
from purescale.trees.dtypes import dtype_named, name_of

_TENSOR = "purescale.tensor"


class Source:
    """`contents` has meta tensors where another rank holds the values, until each is `read`."""

    def __init__(self, state_dict: Any, backend: Backend | None) -> None:
        self._backend, self._holder = backend, None
        self.contents, self.updates = state_dict, getattr(state_dict, "updates", None)
        holders = [True] if backend is None else on_every_rank(backend, lambda: state_dict is not None)
        if backend is not None and any(holders) and not all(holders):
            self._holder = holders.index(True)
            is_mine = backend.rank == self._holder
            texts = on_every_rank(
                backend, lambda: json.dumps((state_dict, self.updates) if is_mine else None, default=_as_data)
            )
            if not is_mine:
                self.contents, self.updates = json.loads(texts[self._holder], object_hook=_from_data)
        if not isinstance(self.contents, Mapping) or not {"state", "param_groups"} <= set(self.contents):
            raise ValueError("state_dict must be an optimizer's: a dict with 'state' and 'param_groups'")

    def read(self, saved: Tensor) -> Tensor:
        if self._backend is None or self._holder is None:
            return saved
        value = torch.empty_like(saved, device="cpu") if saved.is_meta else saved.cpu()
        return self._backend.broadcast(value, src=self._holder)


def _as_data(leaf: Any) -> Any:
    if isinstance(leaf, Mapping):
        return dict(leaf)
    if not isinstance(leaf, Tensor | np.ndarray | np.generic):
        return repr(leaf)  # An option that only its own optimizer reads, such as a function.
    leaf = torch.as_tensor(leaf)
    is_number = leaf.numel() == 1 and not leaf.is_complex()
    return {_TENSOR: [leaf.shape, name_of(leaf.dtype), leaf.item() if is_number else None]}


def _from_data(node: dict[str, Any]) -> Any:
    if _TENSOR not in node:
        return node
    shape, dtype, number = node[_TENSOR]
    return torch.full(
        shape, number or 0, dtype=dtype_named(dtype), device="meta" if number is None else "cpu"
    )
