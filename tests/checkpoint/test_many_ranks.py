"""What a rank does in a restore, or in a save that another commits, must not grow with ranks x parameters."""

import json
import math
import sys
import threading
from collections import Counter
from unittest import mock

import pytest
import torch

import purescale as ps
from purescale.checkpoint.data_files import StepReader
from tests.checkpoint.helpers import assert_all_raise, assert_same, simulate


def costs(folder, ranks, count):
    """For save and restore: each rank's calls in checkpoint and layout, JSON bytes parsed, and rounds."""
    own, loads = threading.local(), json.loads

    def parsing(text, **options):
        if hasattr(own, "counts"):
            own.counts["bytes"] += len(text) * (sys._getframe(1).f_code.co_name != "routed")  # Forwarded.
        return loads(text, **options)

    def profile(frame, event, _):
        file = frame.f_code.co_filename
        own.counts["calls"] += event == "call" and (
            "purescale/checkpoint" in file or "purescale/layout" in file
        )

    def run(backend):
        params = ps.shard({f"w{n}": torch.ones(64, 2) for n in range(count)}, backend, zero=3, units=r"w\d+")
        tree, found = {"params": params, "own": [torch.tensor(backend.rank) for _ in range(count)]}, []
        for call in (
            lambda: ps.save(folder, tree, backend, step=0),
            lambda: ps.restore(folder, tree, backend),
        ):
            own.counts, start = Counter(), len(backend.record)
            sys.setprofile(profile)
            call()
            sys.setprofile(None)
            found.append(dict(own.counts, rounds=len(backend.record) - start))
        return found

    with mock.patch.object(json, "loads", parsing):
        return simulate(run, ranks)


@pytest.mark.parametrize("sizes", [(4, 8), pytest.param((8, 64), marks=pytest.mark.exhaustive)])
def test_a_parameter_costs_a_rank_the_same_among_few_and_many(tmp_path, sizes):
    found = {(r, n): costs(tmp_path / f"{r}-{n}", r, n) for r in sizes for n in (sizes[1], 2 * sizes[1])}
    for call, ranks in ((0, slice(1, None)), (1, slice(None))):
        few, many = (found[r, sizes[1]][0][call]["rounds"] for r in sizes)
        assert many <= few * math.log(sizes[1], sizes[0])
        for kind in ("calls", "bytes"):
            most = {key: max(own[call][kind] for own in each[ranks]) for key, each in found.items()}
            few, many = (most[r, 2 * sizes[1]] - most[r, sizes[1]] for r in sizes)
            assert many <= 1.15 * few


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_share_the_reading_that_verifies_a_step(tmp_path, ranks):
    def read_slice(self, out, *place):
        read[threading.get_ident()] += len(out)
        real(self, out, *place)

    def run(backend):
        ps.save(tmp_path, ps.shard({"w": torch.ones(64, 2)}, backend, zero=3), backend, step=0)
        ps.checkpoint.rollback(tmp_path, backend, step=0)
        return read[threading.get_ident()]

    read, real = Counter(), StepReader.read_slice
    with mock.patch.object(StepReader, "read_slice", read_slice):
        assert simulate(run, ranks) == [128 // ranks] * ranks


@pytest.mark.parametrize("ranks", [3, 5])
def test_ranks_that_share_a_manifest_notice_any_change_and_read_any_layout(tmp_path, ranks):
    def tree(backend):
        return {"params": ps.shard(whole, backend, zero=3, units=r"w\d+"), "note": '"entries":[]'}

    def restore(backend):
        assert_same(ps.restore(tmp_path, tree(backend), backend)[0], tree(backend))

    whole = {f"w{n}": torch.randn(64, 2) for n in range(3)}
    simulate(lambda backend: ps.save(tmp_path, tree(backend), backend, step=0), 4)
    text = (path := tmp_path / "step-0/manifest.json").read_bytes()
    with mock.patch("purescale.checkpoint.data_files.read_manifest", side_effect=AssertionError):
        simulate(restore, ranks)
    for same in (text.replace(b"\n", b"\r\n"), text.replace(b"\n", b""), text.replace(b",", b",\n")):
        path.write_bytes(same)
        simulate(restore, ranks)
    head, first, second, *rest = text.splitlines(keepends=True)
    swapped, shorter = (b"".join([head, *lines, *rest]) for lines in ([second, first], [second]))
    for other in (swapped, shorter, text[:-3], text + b"x", text.replace(b'"ranks": 4', b'"ranks": 5')):
        path.write_bytes(other)
        assert_all_raise(restore, ranks, ValueError, "manifest.json is damaged")
