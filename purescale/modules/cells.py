"""What a `Weight` keeps besides its tensor: its value, its flags, and whose memory it lies in."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from purescale.trees.mutation import written_error


class Memory:
    """What a weight and its views lie in: the caller's, until one of them is written."""

    __slots__ = ("base", "holders", "is_own", "read_only")

    def __init__(self, base: Tensor, read_only: str | None = None) -> None:
        """`read_only` is the path of a weight that no module stands behind, and that may not be written."""
        self.base, self.is_own, self.read_only = base, False, read_only
        self.holders: list[weakref.ref[Any]] = []

    def require_writable(self) -> None:
        if self.read_only is not None:
            raise written_error(self.read_only)


class Cell:
    """The state of a `Weight`.

    Attributes:
        given: The value that the call began with.
        live: The present value, with its way to the gradient. `value` is the same, or is detached from it.
        cls: The Parameter's class. A view has none.
        requires_grad: A Parameter's flag as the module knows it, also where this call takes no gradients.
        arrivals: They have the current stream wait for the value's all-gather.
        is_touched: Whether it was written, or its flags were set.
        is_used: Whether an operation has read it since `requires_grad` was last set.
        is_used_as_given: Whether one did before that was first set.
        is_used_on: Whether one did while that was on.
    """

    memory: Memory | None = None
    arrivals: tuple[Callable[[], object], ...] = ()
    is_touched = is_written = is_off = is_used = is_toggled = is_used_as_given = is_used_on = False

    def __init__(self, value: Tensor, cls: type[nn.Parameter] | None, requires_grad: bool) -> None:
        self.given = self.live = self.value = value
        self.cls, self.requires_grad, self.required_grad = cls, requires_grad, requires_grad

    def arrive(self) -> None:
        """Before each read of the value, since the last one may have been on another stream."""
        for wait in self.arrivals:
            wait()

    def note_toggle(self) -> None:
        self.is_used_as_given |= self.is_used and not self.is_toggled
        self.is_used_on |= self.is_used and self.requires_grad
        self.is_used, self.is_toggled, self.is_touched = False, True, True

    def settle(self) -> None:
        """Count what was done to it so far as given."""
        self.given, self.required_grad, self.memory = self.live, self.requires_grad, None
        self.is_touched = self.is_written = self.is_toggled = False
