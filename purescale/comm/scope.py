"""What code inside a loss can learn of the call that runs it: whose rows make up the batch."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Protocol, TypeVar, cast

from torch import Tensor

from purescale.comm.group import Group
from purescale.trees.private import outside_graphs

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class LossScope(Protocol):
    """It holds while a loss or a stage runs, and again while its backward pass recomputes."""

    rows: Any
    """The `Backend` of the ranks that take different rows. Its collectives read this scope."""
    mesh: Any
    """A `Backend` that has the `expert` axis, if the weights are cut over one."""
    has_local_statistics: bool
    """Whether each microbatch of each rank keeps its statistics to itself."""
    is_cut: bool
    """Whether there are several such ranks, or several microbatches."""
    own_buffers: dict[Hashable, Callable[[], list[tuple[str, int]]]]
    """For each module that ran on its own buffers, their names and checksums, which the ranks must share."""
    problem: str | None
    """Why the result would not be one process's. Every rank raises it when the call ends."""

    originals: set[Any]
    """The modules that the applies in it were made from. Their own weights must not reach the loss."""

    def note_statistic(self, statistic: Tensor, source: Tensor, name: str) -> None:
        """Say that a tensor, which errors call `name`, stands for all the rows of `source`.

        A loss that uses it is refused where several microbatches would each have their own.
        """

    def running_rows(self) -> Any:
        """`rows`, if all those ranks run the loss. Else this rank alone, and the call is refused or rerun."""

    def among(self, group: Group) -> Group:
        """The group to run a collective in."""

    def transfer(self, send: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`send(x)`, for a collective among ranks that have the same rows."""

    def communicate(self, call: Callable[[], T]) -> T:
        """Make any other call that may need the other ranks. A rerun is given the first call's result."""


class CutScope(LossScope, Protocol):
    """A scope that `is_cut`."""

    has_communicated: bool
    is_rerun: bool
    """Whether this is a further call on this rank alone, whose results are only looked at."""

    @property
    def row_count(self) -> int:
        """The rows of this microbatch."""

    def share_statistic(self, name: str) -> Any:
        """The `Backend` with which to take a statistic that must cover the whole batch.

        Where it cannot, that is this rank alone, and the call is refused or run again.
        """


# A module's forward takes no argument that could carry it, and a router is a plain function.
LOSS_SCOPE: ContextVar[LossScope | None] = ContextVar("loss_scope", default=None)


def needs_peers(fn: F) -> F:
    """For a function that one rank cannot call alone."""

    @wraps(fn)
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        scope = LOSS_SCOPE.get()
        return fn(*args, **kwargs) if scope is None else scope.communicate(partial(fn, *args, **kwargs))

    return outside_graphs(cast(F, in_scope))


def refuse(problem: str) -> None:
    """Raise a ValueError. Inside a loss, every rank does so at the end of the call, whichever found it."""
    if (scope := LOSS_SCOPE.get()) is None:
        raise ValueError(problem)
    scope.problem = scope.problem or problem
