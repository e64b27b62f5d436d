"""Assuming that a call takes the last one's path, so that the hosts need to meet only at its closing vote.

The ranks then take each other's answers to be the last call's, and ask nobody. A rank for which that is wrong
still makes every transfer that the others expect, and calls the result *void* in that vote. All then run the
call again, and assume nothing. What they assume is decided by that vote, so they assume alike.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import proxy

from purescale.comm.group import CollectiveError
from purescale.gradients.closing import PathVote
from purescale.zero.ordering import Phase, Transfer, out_of_step
from purescale.zero.session import Session
from purescale.zero.workspace import Workspace

_LONGEST_PAUSE = 64
_FORGIVING = 0.98  # Pauses grow if more than one call in 35 is void, as that costs more than assuming saves.


class Answer(NamedTuple):
    """One question between the hosts: what this rank said, and what came of it, or None to ask each time."""

    said: Any
    heard: Any


@dataclass
class _LastCall:
    phases: list[tuple[Phase, list[Transfer]]] = field(default_factory=list)
    needless: list[set[int]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    missing: Answer = Answer(None, None)  # noqa: RUF009
    """The parameters that this rank did not reach and whether it went astray, and those that none reached."""
    has_communicated: bool = False
    """Whether the loss has ever called a collective, which a rank cannot do without running it."""
    pause: int = 1
    """The calls that must still end well before anything is assumed. A wrong assumption costs a call."""
    next_pause: float = 1


class CallPath:
    """One call's path, beside the last one's. Until `recall`, it assumes nothing."""

    def __init__(self, space: Workspace) -> None:
        self._space, self._last, self._answers = space, _LastCall(), list[Answer]()
        self._session: Session | None = None
        self.assumes = self.is_void = self.communicates = self.has_communicated = self._has_changed = False
        self.dropped_error: str | None = None
        self.listen: Callable[[], None] = lambda: None
        """Learns whether a rank whose results this one has used had found the call void."""

    def recall(self, differentiates: bool, *kind: Hashable, communicates: bool) -> None:
        self._differentiates = differentiates
        self._last = last = self._space.last_calls.setdefault((differentiates, *kind), self._last)
        self.assumes, self._pause = not last.pause and self._space.backend.size > 1, last.pause
        self.communicates = communicates or last.has_communicated
        last.pause = max(last.pause, 1)  # In case this call does not end well.

    def follow(self, session: Session) -> None:
        self._session = proxy(session)
        if self.assumes:
            session.order.expect(self._last.phases, partial(CallPath._lack_weights, proxy(self)))

    def assumed(self) -> Answer | None:
        """The answer to the call's next question, if that is not to be asked. `note` it in either case."""
        return last if self.assumes and (last := self._previous()) and last.heard is not None else None

    def note(self, said: Any, heard: Any) -> bool:
        """It says whether an answer was assumed that does not hold."""
        has_changed = (last := self._previous()) is not None and last.said != said
        is_wrong = has_changed and self.assumed() is not None
        self._has_changed, self.is_void = self._has_changed or has_changed, self.is_void or is_wrong
        self._answers.append(Answer(said, heard))
        return is_wrong

    @property
    def skips(self) -> bool:
        """Whether there is no more need to compute: nobody depends on this rank's passes."""
        return self.is_void and not self.communicates

    @contextmanager
    def dropping_void_errors(self) -> Iterator[None]:
        """A void pass may run on made-up values. An error of its own comes back when it is run again."""
        try:
            yield
        except CollectiveError:
            raise
        except Exception as error:
            self.listen()
            if not self.is_void:
                raise
            self.dropped_error = self.dropped_error or repr(error)

    def vote(self) -> PathVote:
        if self._session is None or (self._differentiates and self._session.reducer.open_stages):
            return PathVote()  # It is not the call's last.
        order, reach, last = self._session.order, self._session.reach, self._last
        self._missing = frozenset(reach.missing), reach.is_astray
        return PathVote(
            is_void=self.is_void,
            has_changed=self._has_changed,
            has_strayed=order.has_strayed,
            has_other_needless=any(needless := order.needless()) and needless != last.needless,
            has_other_missing=self._missing != last.missing.said,
            has_communicated=self.has_communicated,
            turns=self._space.peers.group.turns,
        )

    def settle(self, path: PathVote) -> None:
        """After the last vote, do what it shows to be left."""
        assert self._session is not None
        last, peers, order, reach = self._last, self._space.peers, self._session.order, self._session.reach
        if peers.size == self._space.backend.size and path.turns != peers.size * peers.group.turns:
            raise out_of_step("they have not made equally many gathers and reductions")
        if path.is_void or path.has_strayed:
            self._pause = last.pause = round(last.next_pause) + (not path.is_void)  # This one counts.
            last.next_pause = min(2 * last.next_pause, _LONGEST_PAUSE)
        elif path.has_changed:
            self._pause = max(self._pause, 2)
        elif self.assumes:
            last.next_pause = max(1, last.next_pause * _FORGIVING)
        if path.has_strayed and not path.is_void:
            order.serve()
        elif path.has_other_needless and not path.is_void:
            for sequencer in order.unvoted:
                sequencer.drop_needless()
        if order.unvoted:
            reach.may_differ = bool(path.has_other_missing)
        if not path.has_other_missing:
            reach.missing, reach.may_differ = set(last.missing.heard), False
            reach.is_complete |= self._space.has_reached
        last.has_communicated |= bool(path.has_communicated)

    def remember(self) -> None:
        """The call has ended well."""
        assert self._session is not None
        last, session = self._last, self._session
        last.phases, last.needless = session.order.plans(), session.order.needless()
        last.answers, last.missing = self._answers, Answer(self._missing, frozenset(session.reach.missing))
        last.pause = max(self._pause - 1, 0)

    def _previous(self) -> Answer | None:
        answers, number = self._last.answers, len(self._answers)
        return answers[number] if number < len(answers) else None

    def _lack_weights(self) -> None:
        """The loss reads a unit that the others will not gather. If they need it to, it runs on stand-ins."""
        self.is_void = True
        if self.skips:
            raise LookupError("this pass reads weights that the last call's did not, and will be run again")
