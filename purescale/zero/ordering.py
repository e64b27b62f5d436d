"""Keeping the ranks' gathers and reductions in one order, even when their models take different paths."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple, Protocol
from weakref import proxy

from purescale.comm.collectives import vote
from purescale.comm.group import CollectiveError, Group

_UNEXPECTED = "next transfer"


class Transfer(NamedTuple):
    """The gather of a unit, or the reduction of a bucket."""

    number: int
    is_gather: bool


class Starter(Protocol):
    def is_due(self, number: int) -> bool: ...
    def start(self, number: int, turn: int) -> None: ...


class Reducing(Starter, Protocol):
    sequencer: "Sequencer | None"

    def wanted(self) -> Transfer | None: ...
    def pack_all(self) -> None: ...


class Sequencer:
    """The order of the transfers in one phase, such as one microbatch's backward pass.

    All ranks hold the same `plan`: what the last such phase needed. Each makes every transfer in it, in order
    and at its own pace. A rank that needs some other transfer first finishes the plan. Past its end, ranks
    vote on the host for each next transfer, until none wants any.

    Any transfer may come at any time: a needless gather is dropped, and an early reduction is made again.
    """

    def __init__(
        self, group: Group, label: str, plan: Iterable[Transfer], reducer: Starter, streamer: Starter
    ) -> None:
        self._group, self._label, self._starters = group, label, (reducer, streamer)
        self.made: list[Transfer] = []
        self.planned = deque(plan)
        self.useful: set[int] = set()
        """The turns whose transfer this rank had a use for."""
        self.on_unplanned: Callable[[Transfer], None] | None = None
        """If set, the ranks do not vote, and it is told of each transfer that is wanted in vain."""

    def advance(self) -> None:
        """Make the planned transfers that are due."""
        while self.planned and self._starters[self.planned[0].is_gather].is_due(self.planned[0].number):
            self._make(self.planned.popleft())

    def require(self, wanted: Transfer) -> bool:
        """Make this transfer now, and all that must come before it. It says whether it could."""
        if self.on_unplanned is not None and wanted not in self.planned:
            self.on_unplanned(wanted)
            return False
        transfer = None
        while transfer != wanted:
            transfer = self.planned.popleft() if self.planned else self._vote(wanted)[0] or wanted
            self._make(transfer)
        return True

    def finish_plan(self) -> None:
        while self.planned:
            self._make(self.planned.popleft())

    def settle(self, wanted: Callable[[], Transfer | None], flag: bool = False) -> tuple[bool, bool]:
        """Go on until no rank wants more. It says whether any made a needless one, and any had `flag`."""
        self.finish_plan()
        while (agreed := self._vote(wanted(), flag))[0] is not None:
            self._make(agreed[0])
        return agreed[1:]

    def drop_needless(self) -> None:
        """Keep in `made` those that any rank had a use for. All ranks call it."""
        is_useful = [turn in self.useful for turn in range(len(self.made))]
        is_needed = self._largest(is_useful)
        self.made = list(compress(self.made, is_needed))
        self.useful = {turn for turn, is_own in enumerate(compress(is_useful, is_needed)) if is_own}

    def _make(self, transfer: Transfer) -> None:
        self.made.append(transfer)
        self._group.turns += 1
        self._starters[transfer.is_gather].start(transfer.number, len(self.made) - 1)

    def _vote(self, wanted: Transfer | None, flag: bool = False) -> tuple[Transfer | None, bool, bool]:
        code = -1 if wanted is None else 2 * wanted.number + wanted.is_gather
        code, any_needless, any_flag = self._largest([code, len(self.useful) < len(self.made), flag])
        return None if code < 0 else Transfer(code // 2, bool(code % 2)), bool(any_needless), bool(any_flag)

    def _largest(self, values: Sequence[int]) -> list[int]:
        turns = self._group.turns
        *values, most, minus_fewest = vote(self._group, [*values, turns, -turns], "max", self._label)
        # NCCL pairs calls by their order alone, so it would hand one unit's weights to another.
        if most != -minus_fewest:
            raise out_of_step(f"one has made {most} gathers and reductions, and another {-minus_fewest}")
        return values


def out_of_step(sign: str) -> CollectiveError:
    return CollectiveError(
        f"The ranks are out of step: {sign}. "
        "A rank left a call halfway and went on; restart from a checkpoint."
    )


class Phase(NamedTuple):
    """A phase of a call, as `Session.phase` describes it. Those with one key usually have one plan."""

    name: Hashable
    key: Hashable
    closes: tuple[int, ...]


class CallOrder:
    """The order of one call's transfers. Each phase ends with a vote, unless the ranks `expect` its plan.

    Then every rank makes just the planned transfers. One that needs another reduction keeps it for the end,
    where the others `serve` it. One that needs another gather goes without, and the call must be run again.
    """

    def __init__(
        self, group: Group, plans: dict[Hashable, list[Transfer]], reducer: Reducing, streamer: Starter
    ) -> None:
        self._group, self._plans, self._reducer, self._streamer = group, plans, reducer, streamer
        self._expected: deque[tuple[Phase, list[Transfer]]] = deque()
        self._on_lack: Callable[[], None] = lambda: None
        self._phases: list[tuple[Phase, Sequencer]] = []
        self.unvoted: dict[Sequencer, None] = {}
        self.has_strayed = False

    def expect(self, phases: Iterable[tuple[Phase, list[Transfer]]], on_lack: Callable[[], None]) -> None:
        """`on_lack` is called for each gather that is not among them."""
        self._expected, self._on_lack = deque(phases), on_lack

    def begin(self, phase: Phase) -> Sequencer:
        if not (self._expected and self._expected[0][0] == phase):
            self._expected.clear()
            return self._sequencer(f"next transfer in {phase.name}", self._plans.get(phase.key, []))
        sequencer = self._sequencer(_UNEXPECTED, self._expected.popleft()[1])
        sequencer.on_unplanned, self.unvoted[sequencer] = partial(CallOrder._stray, proxy(self)), None
        return sequencer

    def end(self, phase: Phase, sequencer: Sequencer, flag: bool) -> bool:
        """It says whether any rank had `flag`, if they voted."""
        self._phases.append((phase, sequencer))
        if sequencer in self.unvoted:
            sequencer.finish_plan()
            self._reducer.pack_all()  # Else they would be due sooner in the next phase than on other ranks.
            self.has_strayed |= self._reducer.wanted() is not None
            return flag
        any_needless, flag = sequencer.settle(self._reducer.wanted, flag)
        if any_needless:
            sequencer.drop_needless()
        if phase.name is not None:
            self._plans[phase.key] = sequencer.made
        return flag

    def plans(self) -> list[tuple[Phase, list[Transfer]]]:
        """What to `expect` of the next call, unless a rank has strayed."""
        return [(phase, sequencer.made) for phase, sequencer in self._phases]

    def needless(self) -> list[set[int]]:
        """For each phase, the turns that this rank had no use for."""
        return [set(range(len(sequencer.made))) - sequencer.useful for _, sequencer in self._phases]

    def serve(self) -> None:
        """Make the transfers that any rank still needs. All call it, once they have no more to compute."""
        self._reducer.sequencer = sequencer = self._sequencer(_UNEXPECTED, [])
        sequencer.settle(self._reducer.wanted)
        self._reducer.sequencer = None

    def _stray(self, wanted: Transfer) -> None:
        self.has_strayed = True
        if wanted.is_gather:
            self._on_lack()

    def _sequencer(self, label: str, plan: Iterable[Transfer]) -> Sequencer:
        return Sequencer(self._group, label, plan, self._reducer, self._streamer)
