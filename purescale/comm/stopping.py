"""Stopping all ranks after one step, when a scheduler sends any of them SIGTERM."""

import signal
import threading
from typing import Any

from purescale.comm.collectives import vote
from purescale.comm.group import Group


class StopRequest:
    """A rank tells the others of `has_signal` on a vote that it sends anyway, and calls `hear`."""

    def __init__(self) -> None:
        self.has_signal = self._is_listening = False
        self._news: dict[Group, bool] = {}

    def hear(self, voters: Group, has_signal: bool) -> None:
        self._news[voters] = has_signal

    def is_agreed(self, group: Group) -> bool:
        """By the group's last vote if it has had one since it last asked, and else by a vote of its own."""
        if not self._is_listening and threading.current_thread() is threading.main_thread():
            self._listen()
        if group not in self._news:
            return any(vote(group, [self.has_signal], "sum", "stop"))
        return self._news.pop(group)

    def _listen(self) -> None:
        previous, self._is_listening = signal.getsignal(signal.SIGTERM), True

        def note(number: int, frame: Any) -> None:
            self.has_signal = True
            if callable(previous):
                previous(number, frame)

        signal.signal(signal.SIGTERM, note)
