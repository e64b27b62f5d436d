"""Draws from NumPy and `random` in the code that every stage runs again. A mode sees only torch's."""

from typing import Any

import torch

from purescale.pipelining.serialization import flatten, unflatten
from purescale.trees.generators import ambient_generators

_GENERATORS = [x for x in ambient_generators(torch.device("cpu")) if x.library != "torch"]


class HostDraws:
    """Where the code before an event drew, `states` has what it started from, by event and library."""

    def __init__(self, states: dict[str, Any]) -> None:
        self.states = states
        self.resume()

    def resume(self) -> None:
        """The module's own code runs from here."""
        self._own = [generator.get_state() for generator in _GENERATORS]

    def pause(self, event: int) -> None:
        before = self._own
        self.resume()
        for generator, start, end in zip(_GENERATORS, before, self._own, strict=True):
            if start[0] is None or start != end:  # An unusual NumPy generator's states do not compare.
                self.states.setdefault(f"{event} {generator.library}", flatten(start)[0])

    def replay(self, event: int) -> None:
        for generator in _GENERATORS if self.states else ():
            if state := self.states.get(f"{event} {generator.library}"):
                generator.set_state(unflatten(state, []))

    def end_replay(self) -> None:
        """The stage's own draws go on from where they were."""
        for generator, state in zip(_GENERATORS, self._own, strict=True) if self.states else ():
            generator.set_state(state)
