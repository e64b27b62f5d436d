"""Refusing a model that runs its share of the experts, but sends no tokens between the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from purescale.comm.group import CollectiveError
from purescale.comm.scope import refuse

UNDISPATCHED: ContextVar[list[str] | None] = ContextVar("undispatched", default=None)
"""On an expert axis, the shares of experts that modules have run since the ranks last exchanged rows."""
_UNDISPATCHED = (
    "experts= cuts {} over the expert axis, but no tokens are sent between the ranks, so each would meet "
    "only its rank's experts. Leave it out of experts=, or run it with ps.moe.Layer or ps.moe.run_experts"
)


@contextmanager
def requiring_dispatch(has_shares: bool) -> Iterator[None]:
    """Run a forward pass in here."""
    shares: list[str] = []
    token = UNDISPATCHED.set(shares if has_shares else None)
    try:
        yield
    except (IndexError, RuntimeError) as error:
        if not shares or isinstance(error, CollectiveError):
            raise
        raise ValueError(f"{error}. That may be because {_UNDISPATCHED.format(shares[0])}") from error
    finally:
        UNDISPATCHED.reset(token)
    if shares:
        refuse(_UNDISPATCHED.format(shares[0]))
