"""A hang names its cause."""

import gc
import re
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import purescale as ps
from purescale.collector import collector_paused
from purescale.comm.group import Call, Group
from purescale.comm.transports.heartbeats import Heartbeat, explain_hang, place_of
from purescale.comm.transports.history import MODULUS, CallHistory, first_mismatch
from tests.comm.test_launching import eventually

X = torch.ones(4)


def next_batch(wake):
    eventually(wake.exists)  # the loader's line


def one_sleeps(backend, wake):
    if backend.rank == 1:
        return next_batch(wake)
    with pytest.raises(ps.CollectiveError) as raised:
        backend.all_reduce(X)  # the step's line
    wake.touch()
    return str(raised.value)


def test_a_hang_names_the_missing_rank_the_lines_and_the_calls_that_differ(tmp_path):
    def run(_):
        rings, gloo, other = (ps.connect(device="cpu", timeout=1, shared_memory=n == 0) for n in range(3))
        texts = [one_sleeps(rings, tmp_path / "0")]
        dist.barrier()
        texts.append(one_sleeps(gloo, tmp_path / "1"))
        dist.barrier()
        named = r"(?s)Mismatch: rank [01] .*float32.* rank 2 .*int32.*test_hangs.py:\d+ `other.all_reduce"
        with pytest.raises(ps.CollectiveError, match=named):
            other.all_reduce(X.int() if other.rank == 2 else X)
        return texts

    first, _, third = ps.launch(run, ranks=3, device="cpu")
    for text in *first, *third:
        assert "\nMissing: rank 1.\n" in text
        assert re.search(r"ranks 0, 2: at .*test_hangs.py:\d+ `.*step's line`, waiting in all_reduce", text)
        assert re.search(r"rank 1: at .*test_launching.py:\d+ `.*`, in no call", text)
        assert re.search(
            r"(?s)The stack of rank 1:\n[^\n]*in run\n.*in one_sleeps.*in next_batch\n.*loader's line", text
        )


def test_ranks_at_one_place_share_a_line_and_a_silent_one_is_missing():
    everyone = [Heartbeat(time.time(), 590, "in barrier", "train.py:9", "", [])] * 1024
    everyone[700] = Heartbeat(time.time() - 600, 0, "in barrier", "train.py:9", "its frames", [])
    assert explain_hang(everyone, 600).splitlines() == [
        "Missing: rank 700.",
        "  ranks 0-699, 701-1023: at train.py:9, waiting in barrier",
        "  rank 700: silent (ended, stopped, or holding the GIL), last seen at train.py:9",
        "The stack of rank 700:",
        "its frames",
    ]


@pytest.mark.parametrize("rank_has_paused", [False, True])
def test_no_garbage_is_collected_while_a_ranks_frames_are_read(rank_has_paused, monkeypatch):
    """In Python 3.11 that can deadlock. The rank's own pause may end at any moment."""
    pause, current_frames, collections = collector_paused(), sys._current_frames, []

    def allocating():
        if rank_has_paused:
            pause.__exit__(None, None, None)
        before = gc.get_stats()[0]["collections"]
        garbage = [[] for _ in range(10 * gc.get_threshold()[0])]
        collections.append(gc.get_stats()[0]["collections"] - before)
        return garbage and current_frames()

    monkeypatch.setattr(sys, "_current_frames", allocating)
    was_enabled = gc.isenabled()
    gc.enable()
    if rank_has_paused:
        pause.__enter__()
    line, _ = place_of(threading.get_ident())
    is_enabled = gc.isenabled()
    if not was_enabled:
        gc.disable()
    assert (collections, is_enabled) == ([0], True)
    assert "test_hangs.py" in line


@pytest.mark.parametrize(
    ("odd", "later", "found"),
    [
        (None, 0, None),
        (0, 0, "rank 0 called all_reduce 'odd'"),
        (2, 0, "rank 2 called all_reduce 'odd'"),
        (2, 300, "ranks 0 and 2 made different calls long before"),
    ],
)
def test_checksums_cancel_only_if_all_ranks_made_the_same_calls(odd, later, found):
    histories, total = {rank: CallHistory() for rank in range(3)}, 0
    for rank, history in histories.items():
        group, ring = Group((0, 1, 2), rank), ([((rank + 1) % 3, X)], [((rank - 1) % 3, X)])
        total += history.note(Call(group, "exchange", "", X, X, uneven=ring))
        for label in ["odd" * (rank == odd), *[""] * later]:
            total += history.note(Call(group, "all_reduce", label, X, X))
    assert bool(total % MODULUS) == bool(found)
    difference = first_mismatch({rank: history.calls() for rank, history in histories.items()})
    assert found in difference if found else difference is None
