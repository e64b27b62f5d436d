"""The vote that closes a call: all that the hosts must tell each other goes in one all-reduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purescale.comm.backend import Backend
from purescale.comm.collectives import all_gather_json
from purescale.comm.group import Handle


class PathVote(NamedTuple):
    """What a rank says of its way through the call, beside the last call's. All learn the sums."""

    is_void: int = 0
    has_changed: int = 0
    has_strayed: int = 0
    has_other_needless: int = 0
    has_other_missing: int = 0
    has_communicated: int = 0
    turns: int = 0


class Agreed(NamedTuple):
    """What every rank of a vote has learnt: the first rank's problem, and the sums of the caller's flags."""

    problem: str | None
    is_nonlinear: bool
    has_failed_check: bool
    drawn: list[int]
    flags: list[int]
    path: PathVote


@dataclass
class ClosingVote:
    """What this rank has found in a call."""

    drawn: Callable[[], list[bool]] = list
    compared: set[Any] = field(default_factory=set)
    path: Callable[[], PathVote] = PathVote
    own_buffers: dict[Any, Any] = field(default_factory=dict)
    """Those of a `LossScope`. They are compared when any rank has some that were not `compared` before."""
    problem: str | None = None
    is_nonlinear: bool = False
    """Whether a backward pass was right only if it started from the true count."""

    def refuse(self, problem: str | None) -> None:
        self.problem = self.problem or problem

    def start(self, voters: Backend, flags: Sequence[int] = (), sums: Tensor | None = None) -> Handle[Agreed]:
        """It also adds up `flags` and, in place, the float64 `sums`. On a CPU, one message carries all."""
        problem, drawn, has_new = self.problem, self.drawn(), not self.compared.issuperset(self.own_buffers)
        news, path = (voters.checks.has_failed(), voters.stop.has_signal), self.path()
        own = [problem is not None, self.is_nonlinear, *news, has_new, *drawn, *flags, *path]
        table = torch.tensor(own, dtype=torch.float64, device="cpu")
        if sums is not None and sums.is_cpu:
            table = torch.cat([table, sums])
        elif sums is not None:
            voters.group.all_reduce(sums, "sum", label="loss").wait()

        def read(_: None) -> Agreed:
            if sums is not None and sums.is_cpu:
                sums.copy_(table[len(own) :])
            has_problem, is_nonlinear, has_failed, stops, has_new, *rest = map(
                int, table[: len(own)].tolist()
            )
            voters.stop.hear(voters.group, bool(stops))
            first = next(filter(None, all_gather_json(voters.group, problem))) if has_problem else None
            if has_new and not has_problem and voters.size > 1:
                first = self._compare_buffers(voters)
            lists = rest[: len(drawn)], rest[len(drawn) : -len(path)], PathVote(*rest[-len(path) :])
            return Agreed(first, bool(is_nonlinear), bool(has_failed), *lists)

        return voters.group.all_reduce(table, "sum", label="end of call").then(read)

    def _compare_buffers(self, voters: Backend) -> str | None:
        """A rank may have run fewer modules than another, and two modules may be of one class."""
        own = [pair for checksums in self.own_buffers.values() for pair in checksums()]
        first, *others = (set(map(tuple, pairs)) for pairs in all_gather_json(voters.group, own))
        for rank, theirs in enumerate(others, start=1):
            if names := dict(first - theirs).keys() & dict(theirs - first).keys():
                self.compared.clear()
                return (
                    f"{min(names)} differs between rank {rank} and an earlier one, so they would run "
                    "different models. Call torch.manual_seed(0) on every rank before building it, or give "
                    "ps.functional buffers={name: backend.broadcast(x.to(backend.device), src=0) for name, x "
                    "in module.named_buffers()}"
                )
            first |= theirs
        self.compared.update(self.own_buffers)
        return None
