"""How far parameters' own counts of updates are behind their optimizer's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from purescale.trees.devices import to_device
from purescale.trees.private import register_node


class Lags(Mapping[str, Tensor]):
    """The number of updates that skipped each parameter, for just those that any has. A pytree node.

    It has one leaf, or none while it is empty, so a run that uses every parameter pays nothing for it.

    Attributes:
        is_local: Whether it is up to date only for this pipeline device's parameters. The greatest of the
            ranks' values is then the true one.
    """

    __slots__ = ("is_local", "names", "vector")
    names: tuple[str, ...]
    vector: Any

    def __init__(self, lags: Mapping[str, int], *, is_local: bool = False) -> None:
        self.names, self.is_local = tuple(sorted(lags)), is_local
        self.vector = torch.tensor([lags[name] for name in self.names], device="cpu") if lags else None

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        return self.vector[self.names.index(name)]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Lags({self.numbers()})"

    def numbers(self) -> dict[str, int]:
        """It waits for the GPU if the values are there."""
        return dict(zip(self.names, map(int, self.vector.tolist()), strict=True)) if self.names else {}

    def plus(self, paths: frozenset[str], by: int = 1) -> "Lags":
        """After an update that skipped these."""
        if not paths:
            return self
        new = Lags(dict.fromkeys(self.names, 0) | dict.fromkeys(paths, by), is_local=self.is_local)
        if self.names:
            places = torch.tensor([new.names.index(name) for name in self.names], device="cpu")
            places, vector = (to_device(x, self.vector.device) for x in (places, new.vector))
            new.vector = vector.index_add(0, places, self.vector.long())
        return new

    def tree_flatten(self) -> tuple[tuple[Tensor, ...], tuple[tuple[str, ...], bool], range]:
        leaves = (self.vector,) if self.names else ()
        return leaves, (self.names, self.is_local), range(len(leaves))

    @classmethod
    def tree_unflatten(cls, static: tuple[tuple[str, ...], bool], leaves: Iterable[Tensor]) -> Self:
        lags = cls.__new__(cls)
        (lags.names, lags.is_local), lags.vector = static, next(iter(leaves), None)
        return lags


register_node(Lags)


def greatest(parts: Iterable[Mapping[str, int]], *, is_local: bool = False) -> Lags:
    """The lags that several devices or stages know together."""
    pairs = sorted(pair for part in parts for pair in part.items())
    return Lags(dict(pairs), is_local=is_local)
