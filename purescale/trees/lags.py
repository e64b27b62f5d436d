"""How far parameters' own counts of updates are behind their optimizer's."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from purescale.trees.devices import to_device
from purescale.trees.private import is_transformed, register_node


@dataclass(frozen=True, eq=False, repr=False)
class Lags(Mapping[str, Tensor]):
    """The number of updates that skipped each parameter, for just those that any has. A pytree node.

    Its structure never changes. Its two leaves are scalar zeros until a parameter is skipped, and then have
    an element for each of `paths`, so `torch.where` chooses between any two states.
    """

    paths: tuple[str, ...]
    is_local: bool = False
    """Whether it is up to date only for this pipeline device. The true value is then the ranks' greatest."""
    behind: Any = None
    """The numbers. A `when=` on a GPU takes them there."""
    skipped: Any = None
    """1 wherever they may not be 0. It stays on the host, which so knows whose counts are equal."""

    def __getitem__(self, path: str) -> Tensor:
        if path not in self.maybe_skipped():
            raise KeyError(path)
        return self.behind[..., self.paths.index(path)]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self.numbers())

    def __len__(self) -> int:
        return len(self.numbers())

    def __repr__(self) -> str:
        return f"Lags({self.numbers()})"

    def numbers(self) -> dict[str, int]:
        """It waits for the GPU if the values are there."""
        # A tree_map may have stacked several states, or put anything in the leaves.
        is_filled = getattr(self.behind, "shape", ())[-1:] == (len(self.paths),)
        values = self.behind.reshape(-1, len(self.paths)).amax(0).tolist() if is_filled else ()
        return {path: int(value) for path, value in zip(self.paths, values, strict=False) if value}

    def maybe_skipped(self) -> Collection[str]:
        """The parameters whose lag may not be 0, without a wait."""
        is_hidden = self.skipped.dim() and is_transformed()
        return self.paths if is_hidden else replace(self, behind=self.skipped).numbers()

    def holding(self, *numbers: Mapping[str, int]) -> Self:
        """These parameters' lags, if they were the greatest of these numbers."""
        lags = [max(own.get(path, 0) for own in numbers) for path in self.paths] if any(numbers) else []
        values = torch.tensor(lags if any(lags) else 0, device="cpu")
        return replace(self, behind=values, skipped=values.ne(0).long())

    def plus(self, unused: frozenset[str]) -> Self:
        """After an update that skipped these."""
        if not unused:
            return self
        ones = torch.tensor([path in unused for path in self.paths], dtype=torch.int64, device="cpu")
        values = self.behind.long() + to_device(ones, self.behind.device)
        return replace(self, behind=values, skipped=ones.maximum(self.skipped.cpu()))

    def tree_flatten(self) -> tuple[tuple[Tensor, Tensor], tuple[tuple[str, ...], bool], range]:
        return (self.behind, self.skipped), (self.paths, self.is_local), range(2)

    @classmethod
    def tree_unflatten(cls, static: tuple[tuple[str, ...], bool], leaves: Iterable[Tensor]) -> Self:
        return cls(*static, *leaves)


register_node(Lags)
