"""Any history of a run's folder: the newest good step is never lost, and no restore gives part of one."""

import itertools
import math
import os
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import purescale as ps
from purescale.checkpoint.folders import find_steps
from tests.checkpoint.helpers import (
    CHANGES,
    LOOKS,
    assert_all_raise,
    before_each,
    filled,
    on_disk,
    put_back,
    simulate,
    value_in,
)

KEEPS = st.sampled_from([None, 1, 2])
MOMENTS = st.floats(0, 1, exclude_max=True)


class Folder(RuleBasedStateMachine):
    """`stored` is what the folder should hold: each step's value, which is "nan" if it has diverged."""

    @initialize()
    def begin(self):
        self.temporary = tempfile.TemporaryDirectory()
        self.path, self.values, self.stored = Path(self.temporary.name), itertools.count(1.0), {0: "0.0"}
        ps.save(self.path, filled(0), None, step=0)

    @property
    def newest(self):
        return max(self.stored)

    def saving(self, step, value, keep, ranks=1, wait=True):
        def run(backend):
            tree = {"params": ps.shard(filled(value)["params"], backend)}
            handle = ps.save(self.path, tree, backend, step=step, keep=keep, wait=wait)
            return wait or handle.wait()

        with warnings.catch_warnings(action="ignore"):
            simulate(run, ranks) if ranks > 1 else run(None)

    def after_saving(self, step, value, keep):
        expected = self.stored | {step: str(value)}
        for old in sorted(expected, reverse=True)[keep or len(expected) :]:
            if math.isnan(value) and expected[old] != "nan":
                break
            del expected[old]
        return expected

    def change(self, action, expected, kill, read):
        """Run `action`, read at one of its file operations, and perhaps go back to how it was at another."""
        moments = []
        with before_each(CHANGES, lambda: moments.append(on_disk(self.path))):
            action()
        moments.append(on_disk(self.path))
        assert self.read_all() == expected
        before, self.stored = self.stored, expected
        for moment in (read, kill):
            put_back(self.path, moments[-1 if moment is None else int(moment * len(moments))])
            self.stored = self.read_all()
            assert self.stored.items() <= before.items() | expected.items()
            assert self.stored.keys() >= before.keys() & expected.keys()
            assert newest_good(self.stored) >= min(newest_good(before), newest_good(expected))

    def read_all(self):
        return {step: value_in(self.path, step=step)[0] for step in find_steps(self.path)}

    @rule(
        ahead=st.integers(0, 2),
        diverged=st.booleans(),
        keep=KEEPS,
        ranks=st.integers(1, 3),
        kill=st.none() | MOMENTS,
        read=MOMENTS,
    )
    def save(self, ahead, diverged, keep, ranks, kill, read):
        step, value = self.newest + ahead, math.nan if diverged else next(self.values)
        if diverged and self.stored.get(step, "nan") != "nan":
            assert_all_raise(lambda b: ps.save(self.path, filled(value), b, step=step), ranks, ValueError)
            return
        expected = self.after_saving(step, value, keep)
        self.change(lambda: self.saving(step, value, keep, ranks), expected, kill, read)

    @rule(ahead=st.integers(0, 1), ranks=st.integers(1, 3), keep=KEEPS)
    def save_in_the_background_and_leave_no_remains(self, ahead, ranks, keep):
        step, value = self.newest + ahead, next(self.values)
        self.stored = self.after_saving(step, value, keep)
        self.saving(step, value, keep, ranks, wait=False)
        assert set(os.listdir(self.path)) == {f"step-{step}" for step in self.stored}
        assert not list(self.path.glob("*/.*"))
        assert len({file.name[-20:] for file in self.path.glob("*/rank-*")}) == len(self.stored)

    @precondition(lambda self: len(self.stored) > 1)
    @rule(data=st.data(), kill=st.none() | MOMENTS, read=MOMENTS)
    def roll_back(self, data, kill, read):
        step = data.draw(st.sampled_from(sorted(self.stored)[:-1]))
        with pytest.raises(ValueError, match="rollback"):
            ps.save(self.path, filled(0), None, step=step, keep=1)
        if newest_good({number: value for number, value in self.stored.items() if number <= step}) >= 0:
            expected = {number: value for number, value in self.stored.items() if number <= step}
            self.change(lambda: ps.checkpoint.rollback(self.path, step=step), expected, kill, read)

    @rule(ahead=st.integers(0, 1), moment=st.integers(0, 25))
    def save_in_the_middle_of_a_read(self, ahead, moment):
        def hook():
            if next(calls) == moment:
                self.stored = self.after_saving(step, value, 1)
                self.saving(step, value, 1)

        step, value, calls = self.newest + ahead, next(self.values), itertools.count()
        before = self.stored[self.newest], self.newest
        with before_each(LOOKS, hook):
            assert value_in(self.path) in (before, (str(value), step))

    @invariant()
    def the_newest_step_is_whole_and_a_good_one_remains(self):
        assert self.read_all() == self.stored
        assert value_in(self.path) == (self.stored[self.newest], ps.latest_step(self.path))
        assert newest_good(self.stored) >= 0

    def teardown(self):
        if hasattr(self, "temporary"):
            self.temporary.cleanup()


def newest_good(stored):
    return max((step for step, value in stored.items() if value != "nan"), default=-1)


TestFolder = Folder.TestCase
TestFolder.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=10)
