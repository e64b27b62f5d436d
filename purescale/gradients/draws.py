"""The random draws of a call: each pass has seeds of its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import compress

from purescale.comm.backend import Backend
from purescale.trees.generators import ambient_generators, fold_key, seed_for

_fold_key = lru_cache(1024, typed=True)(fold_key)  # Without a key, each call asks for the same.


class Draws(AbstractContextManager["Draws"]):
    """Seeds the ambient generators for each pass of a call. As a context, it gives the states back.

    The seeds come from `key`, or else from each generator's next number. That number is used up only if some
    rank drew from that generator, and then on all ranks, so those that were seeded alike stay alike.
    """

    def __init__(self, key: int | None, backend: Backend) -> None:
        # A rank on its own draws as plain PyTorch does.
        self._generators = [] if key is None and backend.size == 1 else ambient_generators(backend.device)
        self._states = [generator.get_state() for generator in self._generators]
        # NumPy and torch have the same algorithm, so each generator's seeds have a mask of their own.
        masks = [x.draw() if key is None else seed_for(x, 0) for x in self._generators]
        self.bases, self._drawn = [0 if key is None else key, *masks], [False] * len(masks) * (key is None)
        """The key and the masks."""
        self._seeds: list[int] = []

    def __exit__(self, *_: object) -> None:
        self.restore()

    def seed(self, *place: int | str) -> None:
        self.drawn()
        self._states = self._states or [generator.get_state() for generator in self._generators]
        key, *masks = self.bases
        self._seeds = [_fold_key(key, *place) ^ mask for mask in masks]
        for generator, seed in zip(self._generators, self._seeds, strict=True):
            generator.seed(seed)

    def drawn(self) -> list[bool]:
        """Which generators were drawn from so far, unless there is a key. Ask only between passes."""
        for at, seed in enumerate(self._seeds[: len(self._drawn)]):
            if not self._drawn[at]:
                following = (generator := self._generators[at]).draw()
                generator.seed(seed)
                self._drawn[at] = following != generator.draw()
        self._seeds = []
        return self._drawn

    def restore(self) -> None:
        """Come back to the caller's states, for code of the caller's own."""
        self.drawn()
        for generator, state in zip(self._generators, self._states, strict=False):
            generator.set_state(state)
        self._states = []

    def use_up(self, drawn: Sequence[int]) -> None:
        """After the call, move on the generators that any rank has drawn from."""
        for generator in compress(self._generators, drawn):
            generator.draw()
