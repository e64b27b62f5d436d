"""The shape of a slice, as a user's optimizer gets it: good for making a tensor, not for arithmetic."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn


class SliceSize(int):
    """What unpacking a `SliceShape` gives, so that `max(shape)` or `math.prod(shape)` leads nowhere."""

    refuse: Callable[[], NoReturn]

    def _read(self, *others: Any) -> Any:
        self.refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _read
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __float__ = _read


class SliceShape(tuple[int, ...]):
    _refuse: Callable[[], NoReturn]
    _is_unpacked = False

    def __new__(cls, shape: Sequence[int], refuse: Callable[[], NoReturn]) -> "SliceShape":
        self = super().__new__(cls, shape)
        self._refuse = refuse
        return self

    def __iter__(self) -> Iterator[int]:
        self._is_unpacked = True  # Python's `*shape` then asks for the length.
        sizes = list(map(SliceSize, super().__iter__()))
        for size in sizes:
            size.refuse = self._refuse
        return super().__iter__() if package_of(sys._getframe(1)) == "torch" else iter(sizes)

    def _read(self, *index: Any) -> Any:
        if package_of(sys._getframe(1)) != "torch" and (index or not self._is_unpacked):
            self._refuse()
        return super().__getitem__(*index) if index else super().__len__()

    __getitem__ = __len__ = numel = _read


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
