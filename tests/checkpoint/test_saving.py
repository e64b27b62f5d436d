import errno
import itertools
import os
import pickle
import resource
import threading
import time
from pathlib import Path

import numpy as np
import optree
import pytest
import torch

import purescale as ps
from purescale.checkpoint import commit, folders
from purescale.checkpoint.manifest import read_manifest
from purescale.checkpoint.save import Save
from purescale.comm import collectives
from tests.checkpoint.helpers import (
    CHANGES,
    Arrangement,
    assert_all_raise,
    assert_holds,
    assert_same,
    before_each,
    errors,
    on_disk,
    put_back,
    restore_weights,
    save_weights,
    simulate,
    weights,
)


def save(directory, backend, step, *, seed=None, wait=True, **options):
    tree = {"params": ps.shard(weights(step if seed is None else seed), backend), "epoch": step}
    handle = ps.save(directory, tree, backend, step=step, wait=wait, **options)
    return wait or handle.wait()


@pytest.fixture
def gate(monkeypatch):
    """Holds background writing back until it is set."""
    gate, write = threading.Event(), Save.write

    def held(*args):
        if threading.current_thread().name.startswith("purescale-save"):
            assert gate.wait(200)
        write(*args)

    monkeypatch.setattr(Save, "write", held)
    yield gate
    gate.set()


@pytest.mark.parametrize("zero", [None, 0, 3])
def test_each_element_is_written_once_and_the_ranks_share_the_work(tmp_path, zero):
    def run(backend):
        params = {str(n): torch.full((99,), float(n)) for n in range(6)}
        ps.save(tmp_path, params if zero is None else ps.shard(params, backend, zero=zero), backend, step=0)

    simulate(run, 3)
    written = read_manifest(tmp_path / "step-0").files.values()
    assert [file.bytes - file.header_bytes for file in written] == [2 * 99 * 4] * 3


@pytest.mark.filterwarnings("ignore:the background save")
@pytest.mark.parametrize("wait", [True, False])
def test_replicas_that_differ_are_refused(tmp_path, wait):
    def run(backend):
        params = optree.tree_map(lambda x: x + backend.rank, ps.shard({"w": torch.ones(3)}, backend, zero=0))
        handle = ps.save(tmp_path, params, backend, step=0, wait=wait)
        handle.wait()

    assert_all_raise(run, 2, ValueError, "'w' differs")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("tree", "kind", "words"),
    [
        ({"x": np.array([None])}, TypeError, "'x' is an array of object"),
        ({"x": torch.nn.Linear(1, 1)}, TypeError, "'x' is a Linear"),
        ({"x": torch.ones(2).to_sparse()}, TypeError, "'x' is a sparse"),
        ({"x": torch.empty(2, dtype=torch.float4_e2m1fn_x2)}, TypeError, "'x' has type"),
        ({"x": torch.ones(2, device="meta")}, ValueError, "'x' is a meta"),
        ({"x": {"y": 1}, "x.y": 2}, ValueError, "two leaves"),
        ({"x": 1, "y": 1}, ValueError, "differ at 'y'"),
    ],
)
def test_a_bad_tree_on_one_rank_raises_on_all_and_writes_nothing(tmp_path, tree, kind, words):
    assert_all_raise(lambda b: ps.save(tmp_path, tree if b.rank else {"x": 1}, b, step=0), 2, kind, words)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"step": -1}, ValueError),
        ({"step": 2}, ValueError),
        ({"step": 1.0}, TypeError),
        ({"step": "1"}, TypeError),
        ({"step": 1, "keep": 0}, ValueError),
        ({"step": 1, "keep": True}, TypeError),
    ],
)
def test_bad_options_on_one_rank_raise_on_all(tmp_path, options, kind):
    run = lambda b: ps.save(tmp_path, {}, b, **(options if b.rank else {"step": 1}))  # noqa: E731
    assert_all_raise(run, 2, kind, list(options)[-1])


def test_a_failed_check_of_the_step_before_stops_the_save(tmp_path):
    def run(backend):
        backend.checks.add(torch.tensor(backend.rank), lambda value: "the batches differ" if value else None)
        save(tmp_path, backend, 0)

    assert_all_raise(run, 2, ValueError, "the batches differ")
    assert not os.listdir(tmp_path)


def test_wrong_backends_and_folders_are_refused(tmp_path):
    assert_all_raise(lambda b: ps.save(tmp_path, ps.shard(weights(), b), None, step=0), 2, ValueError, "of 2")
    assert_all_raise(lambda b: save(tmp_path / str(b.rank), b, 0), 2, ValueError, "shared file system")
    assert ps.latest_step(tmp_path / "0") is None
    save_weights(tmp_path / "a" / "b", 0)
    assert_all_raise(lambda b: save(tmp_path / "a/b/step-0", b, 1), 2, ValueError, "one step's folder")


@pytest.mark.filterwarnings("ignore:the background save", "ignore:step . is saved")
@pytest.mark.parametrize(("step", "wait"), [(2, True), (2, False), (1, True)])
def test_a_failure_at_any_write_raises_on_every_rank_and_changes_nothing(tmp_path, step, wait):
    def hook():
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    save_weights(tmp_path, 1)
    before = on_disk(tmp_path)
    for failing in itertools.count():  # noqa: B007
        calls = itertools.count()
        with before_each(CHANGES, hook):
            raised = errors(lambda backend: save(tmp_path, backend, step, seed=2, keep=1, wait=wait), 2)
        if raised == [None, None]:
            break
        for error in raised:  # Opening the stored step's manifest is among the calls.
            assert "cannot be read: No space" in str(error) or error.errno == errno.ENOSPC
        assert on_disk(tmp_path) == before
    assert failing >= 10
    assert_same(restore_weights(tmp_path)[0], weights(2))


@pytest.mark.parametrize("step", [3, 2])
def test_every_moment_of_a_save_shows_only_whole_steps_and_the_next_save_clears_it(tmp_path, step):
    run, moments = tmp_path / "run", []
    for earlier in (1, 2):
        save_weights(run, earlier)
    with before_each(CHANGES, lambda: moments.append(on_disk(run))):
        simulate(lambda backend: save(run, backend, step, seed=7, keep=1), 2)
    outcomes = []
    for moment in moments:
        put_back(run, moment)
        for number in folders.find_steps(run):
            params, _, _ = restore_weights(run, step=number)
            is_new = torch.equal(params["embed"], weights(7)["embed"])
            assert_same(params, weights(7 if is_new else number))
        assert number == (step if is_new else 2)
        outcomes.append(is_new)
        save(run, None, 4)
        for folder in run.iterdir():
            assert set(os.listdir(folder)) == {"manifest.json", *read_manifest(folder).files}
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {False, True}


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("intruder", ["a peer that gives up", "another run"])
def test_a_save_that_is_cleared_at_any_moment_is_whole_or_raises(tmp_path, step, intruder):
    def hook():
        if next(calls) == moment:
            for mark in tmp_path.glob("*/.saving-*"):
                if intruder == "another run":
                    commit.end(mark)
                    commit.clear_remains(tmp_path, folders.scan(tmp_path))
                else:
                    commit.abandon(mark)

    ps.save(tmp_path, {"w": torch.ones(2)}, None, step=0)
    before, failures = on_disk(tmp_path), 0
    for moment in itertools.count():
        calls = itertools.count()
        with before_each(CHANGES, hook):
            (error,) = errors(lambda b: ps.save(tmp_path, {"w": torch.zeros(2)}, b, step=step, keep=1), 1)
        assert ps.restore(tmp_path, {"w": torch.ones(2)})[0]["w"].tolist() == [error is not None] * 2
        assert error is None or on_disk(tmp_path) == before
        failures += error is not None
        if next(calls) <= moment:
            break
        put_back(tmp_path, before)
    assert failures >= 5


def test_the_manifest_comes_last_and_before_any_deletion_and_no_folder_is_renamed(tmp_path, monkeypatch):
    def renaming(source, target):
        assert not os.path.isdir(source)
        events.append(str(Path(target).relative_to(tmp_path)).partition(".deleting")[0])
        replace(source, target)

    save_weights(tmp_path, 1)
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "rename", renaming)
    monkeypatch.setattr(os, "replace", renaming)
    save_weights(tmp_path, 2, keep=1)
    published, deleted = events.index("step-2/manifest.json"), events.index("step-1/")
    new = tmp_path / "step-2"
    assert {path.stat().st_ino for path in (tmp_path, new, *new.iterdir())} <= set(events[:published])
    assert new.stat().st_ino in events[published:deleted]


def test_a_step_can_be_saved_again_after_a_failure_that_could_not_be_cleared(tmp_path):
    def hook():
        if (tmp_path / "step-1").exists() and os.listdir(tmp_path / "step-1"):
            raise OSError(errno.EIO, "Input/output error")

    with before_each(CHANGES, hook), pytest.raises(OSError, match="Input/output"):
        save(tmp_path, None, 1)
    assert ps.latest_step(tmp_path) is None
    save(tmp_path, None, 1)
    assert len(os.listdir(tmp_path / "step-1")) == 2


def test_no_rank_unpickles_and_equal_trees_are_compared_by_digest(tmp_path, monkeypatch):
    def run(backend):
        start = len(backend.record)
        ps.save(tmp_path, {"params": {str(n): torch.ones(1) for n in range(200)}}, backend, step=0)
        assert max(sizes, default=0) < 200
        ps.save(tmp_path, {"own": backend.rank}, backend, step=1)
        assert ps.restore(tmp_path, {"own": 0}, backend) == ({"own": backend.rank}, 1)
        return len(backend.record) - start

    sizes, gather = [], collectives.all_gather_bytes
    monkeypatch.setattr(collectives, "all_gather_bytes", lambda g, x: sizes.append(len(x)) or gather(g, x))
    monkeypatch.setattr(pickle, "loads", None)
    calls = simulate(run, 2)[0]
    put_back(tmp_path, {})
    sizes.clear()
    assert simulate(run, 8)[0] < 3 * calls


def test_keep_and_replacing_touch_only_what_save_wrote(tmp_path):
    run = tmp_path / "run"
    save_weights(tmp_path / "other", 0)
    save_weights(run, 1)
    (run / "step-0").symlink_to(tmp_path / "other/step-0")
    mine = ["notes.txt", "step-1/model.safetensors", "step-2/manifest.json", "step-3/a"]
    for name in mine:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("{}")
    save_weights(run, 4, keep=1)
    (run / "step-4/a").write_text("{}")
    save_weights(run, 4, keep=1)
    assert all((run / name).read_text() == "{}" for name in [*mine, "step-4/a"])
    assert [path.name for path in run.glob("step-1/[!.]*")] == ["model.safetensors"]
    assert list(folders.find_steps(run)) == [0, 2, 3, 4]
    assert len(os.listdir(run / "step-4")) == 4
    assert_holds(run, 4)
    assert_holds(run, 0, step=0)


def test_a_background_save_holds_the_old_values_and_commits_with_no_collective(tmp_path, gate):
    def run(backend):
        tree = {"params": ps.shard(weights(1), backend), "epoch": 1, "plain": torch.ones(2)}
        handle = ps.save(tmp_path, tree, backend, step=1, wait=False)
        for leaf in (*tree["params"].leaves, tree["plain"]):
            leaf.zero_()
        assert ps.latest_step(tmp_path, backend) is None
        calls = len(backend.record)
        gate.set()
        deadline = time.monotonic() + 200
        while ps.latest_step(tmp_path) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        assert ps.latest_step(tmp_path) == 1
        assert len(backend.record) == calls
        handle.wait()

    simulate(run, 3)
    assert_holds(tmp_path, 1)
    assert ps.restore(tmp_path, {"plain": torch.zeros(2)})[0]["plain"].tolist() == [1, 1]


def test_waiting_commits_where_no_rank_saw_that_it_was_last(tmp_path, monkeypatch):
    monkeypatch.setattr(Save, "commit_if_last", lambda self: False)
    simulate(lambda backend: save(tmp_path, backend, 1, wait=False), 2)
    assert_holds(tmp_path, 1)


def test_saves_of_different_steps_may_overlap(tmp_path, gate):
    pending = ps.save(tmp_path, {"epoch": 1}, None, step=1, wait=False)
    with pytest.raises(ValueError, match="step 1 is still being saved"):
        ps.save(tmp_path, {"epoch": 3}, None, step=1)
    with pytest.raises(ValueError, match="already holds step 1"):
        ps.save(tmp_path, {"epoch": 3}, None, step=0)
    ps.save(tmp_path, {"epoch": 2}, None, step=2, keep=1)
    gate.set()
    pending.wait()
    assert [ps.restore(tmp_path, {"epoch": 0}, step=n)[0]["epoch"] for n in (1, 2)] == [1, 2]


def test_a_background_failure_warns_at_once_and_raises_at_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(Save, "write", lambda *_: open(tmp_path))  # noqa: SIM115
    with pytest.warns(UserWarning, match="step 1 failed"), pytest.raises(IsADirectoryError):
        ps.save(tmp_path, {}, None, step=1, wait=False).wait()


def test_on_real_processes(tmp_path):
    save_weights(tmp_path, 1, ranks=3, zero=0)

    def run(backend):
        assert_same(restore_weights(tmp_path, backend), (weights(1), 1, 1))
        save(tmp_path, backend, 2)
        pending = ps.save(tmp_path / "own", {"x": torch.ones(3) * backend.rank}, backend, step=0, wait=False)
        backend.all_reduce(torch.ones(1))
        pending.wait()
        assert ps.restore(tmp_path / "own", {"x": torch.ones(3)}, backend)[0]["x"][0] == backend.rank
        save(tmp_path, backend, 3, keep=2, wait=False)

        # The kernel refuses one rank's write part of the way through, as on a full disk.
        before, limits = on_disk(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
        big = ps.shard({"w": torch.ones(100_000)}, backend)
        if backend.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with pytest.raises(OSError, match=r"too large.*rank-1-\w+\.safetensors"):
            ps.save(tmp_path, big, backend, step=4, keep=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        backend.barrier()
        assert on_disk(tmp_path) == before

        ps.checkpoint.check_folder(tmp_path, backend, step=3)
        with pytest.raises(ValueError, match="already holds step 3"):
            save(tmp_path, backend, 2)

    ps.launch(run, ranks=2)
    assert sorted(os.listdir(tmp_path)) == ["own", "step-2", "step-3"]
    assert_holds(tmp_path, 3)


def test_each_optimizer_keeps_its_lags_in_whatever_order_a_pipelines_ranks_list_them(tmp_path):
    def run(backend):
        params, mesh = Arrangement((("pipe", 2),), 1).lay_out(weights(), backend)
        own = ("embed", "scale")[backend.rank]
        tree = {name: ps.optim.adam().init(params) for name in ("ab", "ba")[backend.rank]}
        for name, lag in (("a", 1), ("b", 2)):
            tree[name]["step_lag"] = tree[name]["step_lag"].holding({own: lag})
        ps.save(tmp_path, tree, mesh, step=0)

    simulate(run, 2)
    stored = {name: x for name, x in ps.checkpoint.contents(tmp_path).items() if "step_lag" in name}
    assert stored == {f"{x}.step_lag.{y}": lag for x, lag in (("a", 1), ("b", 2)) for y in ("embed", "scale")}
