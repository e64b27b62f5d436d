"""What a torch function mode does not see in the code that every stage runs again."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from purescale.pipelining.serialization import flatten, unflatten
from purescale.trees.generators import ambient_generators
from purescale.trees.private import write_count

_GENERATORS = [x for x in ambient_generators(torch.device("cpu")) if x.library != "torch"]


class HostDraws:
    """Draws from NumPy and `random`. `states` has what those before an event started from, by library."""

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


class UntracedTensors:
    """Those that no event made, such as `torch.from_numpy`'s. A later stage makes them again, unwritten."""

    def __init__(self, written: list[str]) -> None:
        self._written, self._seen, self.stale = written, dict[str, tuple[Tensor, int]](), set[int]()

    def note(self, tensor: Tensor, event: int, argument: int) -> None:
        self._seen[f"{event} {argument}"] = tensor, write_count(tensor)

    def written(self) -> list[str]:
        return self._written + [where for where, (x, count) in self._seen.items() if write_count(x) != count]

    def end_replay(self) -> None:
        self.stale = {id(self._seen[where][0]) for where in self._seen.keys() & self._written}

    def refuse_stale(self, tensors: Iterable[Tensor]) -> None:
        if not self.stale.isdisjoint(map(id, tensors)):
            raise ValueError(
                "this stage reads a tensor that an earlier one wrote in place, and that torch.from_numpy, "
                "torch.Tensor or the like made out of the split's sight. Write to a clone of it"
            )
