"""Nothing stored is deleted, replaced or skipped in silence."""

import itertools
import os
import shutil
from contextlib import nullcontext
from math import inf, nan
from pathlib import Path

import pytest
import torch

import purescale as ps
from purescale.checkpoint import manifest
from purescale.checkpoint.comparing import flaws_of
from purescale.checkpoint.manifest import DTYPES
from tests.checkpoint.helpers import (
    LOOKS,
    assert_all_raise,
    before_each,
    filled,
    on_disk,
    put_back,
    simulate,
    steps_in,
    value_in,
)

pytestmark = pytest.mark.filterwarnings("error")


def save_steps(directory, *steps, **options):
    for step in steps:
        ps.save(directory, filled(step), None, step=step, **options)


def assert_refused(directory, call, *words):
    before = on_disk(directory)
    assert_all_raise(call, 2, ValueError, *words)
    assert on_disk(directory) == before


@pytest.mark.each_once
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(("entry", "bad"), [("params", nan), ("params", -inf), ("state", inf)])
def test_a_run_that_diverges_on_one_rank_keeps_its_last_good_steps(tmp_path, entry, bad, wait):
    def run(backend, steps, value):
        for step in steps:
            tree = {name: {"w": torch.ones(4)} for name in ("params", "state")}
            tree[entry]["w"][-1] = value
            tree = {name: ps.shard(part, backend) for name, part in tree.items()}
            handle = ps.save(tmp_path, tree, backend, step=step, keep=2, wait=wait)
            if handle:
                handle.wait()

    simulate(lambda backend: run(backend, [1, 2, 3], 1), 2)
    with pytest.warns(UserWarning, match=rf"leaves .*step-[23] .*'{entry}\.w' now holds"):
        simulate(lambda backend: run(backend, [4, 5, 6, 7], bad), 2)
    assert steps_in(tmp_path) == [2, 3, 6, 7]
    simulate(lambda backend: run(backend, [8, 9], 1), 2)
    assert steps_in(tmp_path) == [8, 9]


def test_infinities_that_were_always_there_do_not_stop_keep_but_a_nan_among_them_does(tmp_path):
    def save(step, value):
        tree = filled(step) | {"mask": torch.tensor([value, -inf]), "loss": nan if step == 2 else 1.0}
        ps.save(tmp_path, tree, None, step=step, keep=1)

    for step in (1, 2, 3):
        save(step, 0)
        assert steps_in(tmp_path) == [step]
    with pytest.warns(UserWarning, match="'mask' now holds NaN"):
        save(4, nan)
    assert steps_in(tmp_path) == [3, 4]


@pytest.mark.parametrize(
    "dtype", [d for d in DTYPES.values() if d.is_floating_point or d.is_complex], ids=str
)
def test_flaws_are_found_in_every_type_and_large_values_are_none(dtype):
    largest = torch.finfo(dtype).max
    assert not flaws_of(torch.tensor([largest, largest, 1, -largest], dtype=torch.float64).to(dtype))
    for bad in (nan, -nan):
        assert flaws_of(torch.tensor([1, bad, 2, -1]).to(dtype)) == {"NaN": 1, "infinities": 0}
    if dtype.itemsize > 1 or dtype == torch.float8_e5m2:
        for bad in (inf, -inf):
            assert flaws_of(torch.tensor([1, bad, bad, -1]).to(dtype)) == {"NaN": 0, "infinities": 2}


@pytest.mark.parametrize(
    ("before", "after", "kept"), [(1, 3, True), (6, 10, True), (4, 5, False), (3, 1, False)]
)
def test_a_mask_may_change_but_infinities_may_not_take_over(tmp_path, before, after, kept):
    def save(step, masked):
        tree = {"params": {"w": torch.tensor([-inf] * masked + [0] * (10 - masked))}}
        simulate(lambda b: ps.save(tmp_path, ps.shard(tree, b), b, step=step, keep=1), 2)

    save(1, before)
    with pytest.warns(UserWarning, match="now holds more infinities") if kept else nullcontext():
        save(2, after)
    assert steps_in(tmp_path) == [1] * kept + [2]


def test_a_step_is_not_replaced_by_nan_or_by_another_model(tmp_path):
    save_steps(tmp_path, 1)
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(nan), b, step=1), "step-1", "NaN")
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(1, 7), b, step=1), "step-1", "another model")
    ps.save(tmp_path, filled(5) | {"ema": filled(5)}, None, step=1)
    assert value_in(tmp_path) == ("5.0", 1)


@pytest.mark.parametrize("keep", [None, 2])
@pytest.mark.parametrize("step", [0, 25, 30])
def test_a_step_below_the_newest_is_refused_until_the_run_is_rolled_back(tmp_path, step, keep):
    save_steps(tmp_path, 20, 30, 40)
    words = tmp_path, "step 40", "ps.checkpoint.rollback"
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(0), b, step=step, keep=keep), *words)
    assert_refused(tmp_path, lambda b: ps.checkpoint.check_folder(tmp_path, b, step=step), *words)
    assert simulate(lambda b: ps.checkpoint.rollback(tmp_path, b, step=20), 2) == [[30, 40]] * 2
    save_steps(tmp_path, 25, keep=keep)
    assert sorted(os.listdir(tmp_path)) == ["step-20", "step-25"]


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda run: shutil.rmtree(run / "step-1"), "no step 1"),
        (lambda run: os.truncate(*run.glob("step-1/rank-*"), 9), "truncated"),
        (lambda run: (run / "step-2/manifest.json").unlink(), "step-2 is left alone"),
        (lambda run: (run / "step-2").chmod(0o555), "step-2 is write-protected"),
    ],
)
def test_a_rollback_that_could_lose_something_deletes_nothing(tmp_path, harm, words):
    save_steps(tmp_path, 1, 2, 3)
    harm(tmp_path)
    assert_refused(tmp_path, lambda b: ps.checkpoint.rollback(tmp_path, b, step=1), words)


def blocks(count, width=2):
    return {f"blocks.{n}.weight": torch.ones(width, 2) for n in range(count)}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (filled(1), {"model": {"other": torch.ones(3)}}),
        (filled(1), filled(1, size=7)),
        (filled(1) | {"epoch": 1}, {"epoch": 1}),
        ({"params": blocks(2)}, {"params": blocks(3)}),
        ({"params": blocks(3)}, {"params": blocks(2)}),
        ({"params": blocks(3)}, {"params": blocks(3) | blocks(1, width=5)}),
        (blocks(2) | {"rng": torch.ones(3)}, blocks(2, width=3) | {"rng": torch.ones(3)}),
        (filled(1) | {"rng": torch.ones(3)}, {"model": blocks(1), "rng": torch.ones(3)}),
        (blocks(1), blocks(1) | {"head.weight": torch.ones(2, 2)}),
        (blocks(2) | {"head.weight": torch.ones(2, 2)}, blocks(2) | {"head.weight": torch.ones(3, 2)}),
        ({"teacher": blocks(4), "student": blocks(1)}, {"teacher": blocks(4), "student": blocks(1, 3)}),
        ({"teacher": blocks(4), "student": blocks(1)}, {"teacher": blocks(4), "probe": blocks(1)}),
        ({"teacher": blocks(4), "w": torch.ones(2, 2)}, {"teacher": blocks(4), "w": torch.ones(2, 3)}),
        ({"model": blocks(4), "head": blocks(1)}, {"model": blocks(4), "head": blocks(2)}),
        ({"w": torch.ones(2), "rng": torch.arange(3)}, {"w": torch.ones(3), "rng": torch.arange(3)}),
        ([torch.ones(2), torch.ones(2)], [torch.ones(2), torch.ones(2), torch.ones(2)]),
    ],
)
def test_keep_deletes_no_step_of_another_model(tmp_path, first, second):
    for step in (1, 2):
        ps.save(tmp_path, first, None, step=step, keep=2)
    with pytest.warns(UserWarning, match="another model"):
        for step in (5, 6, 7):
            ps.save(tmp_path, second, None, step=step, keep=2)
    assert steps_in(tmp_path) == [1, 2, 6, 7]


@pytest.mark.parametrize(
    "tree_at",
    [
        lambda n: filled(n) | {f"entry{i}": filled(n) for i in range(n)},
        lambda n: filled(n) | ({"state": blocks(9)} if n % 2 else {}),
        lambda n: filled(n) | {"replay": torch.ones(n, 99), "losses": [0.5] * n},
        lambda n: {"model": blocks(1), "losses": [torch.tensor(0.5) for _ in range(n + 5)]},
        lambda n: {"run": {"model": blocks(2), "losses": torch.ones(n)}},
        lambda n: {"epoch": n},
        lambda n: {
            "model": blocks(1),
            "replay": {k: torch.ones(4, n) for k in "abc"},
            f"best{n}": torch.ones(2),
        },
        lambda n: {"actor": blocks(1), "replay": {k: torch.ones(n % 3, 4) for k in "abc"}},
        lambda n: {"w": torch.ones(2, 2), "curves": [torch.ones(n) for _ in range(n + 3)]},
        lambda n: blocks(2) | {"losses": torch.tensor([1, nan] * n), "step": torch.tensor(n)},
    ],
)
def test_keep_follows_a_tree_whose_other_entries_come_go_and_grow(tmp_path, tree_at):
    for step in range(1, 5):
        ps.save(tmp_path, tree_at(step), None, step=step, keep=1)
        assert os.listdir(tmp_path) == [f"step-{step}"]


def test_a_linked_step_is_read_but_never_written_through(tmp_path):
    base, fork = tmp_path / "base", tmp_path / "fork"
    save_steps(base, 3, 9)
    before = on_disk(base)
    fork.mkdir()
    (fork / "step-3").symlink_to("../base/step-3")
    assert_refused(tmp_path, lambda b: ps.save(fork, filled(0), b, step=3), fork / "step-3", "is a link")
    assert value_in(fork) == ("3.0", 3)
    save_steps(fork, 4, 5, keep=1)
    (fork / "step-9").symlink_to("../base/step-9")
    assert ps.checkpoint.rollback(fork, step=5) == [9]
    assert (steps_in(fork), on_disk(base)) == ([3, 5], before)


def copy_in_progress(folder):
    for name in os.listdir(folder):
        (folder / name).rename(folder / f".{name}.Ab3xYz")


def link_to(target):
    return lambda folder: shutil.rmtree(folder) or folder.symlink_to(target)


@pytest.mark.parametrize(
    "harm",
    [copy_in_progress, link_to("unmounted"), link_to("empty"), lambda f: (f / "manifest.json").unlink()],
)
def test_an_unmarked_step_with_no_manifest_raises_and_is_left_alone(tmp_path, harm):
    save_steps(tmp_path, 1, 2)
    (tmp_path / "empty").mkdir()
    harm(folder := tmp_path / "step-2")
    assert ps.latest_step(tmp_path) == 2
    assert_refused(tmp_path, lambda b: value_in(tmp_path, b), folder, "last good step is 1")
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(0), b, step=2), folder)
    before = on_disk(folder)
    save_steps(tmp_path, 3, keep=1)
    assert os.path.lexists(folder)
    assert (steps_in(tmp_path), on_disk(folder)) == ([3], before)


def test_a_later_folder_of_other_files_stops_a_run_that_could_not_restart(tmp_path):
    save_steps(tmp_path, 1)
    (tmp_path / "step-9").mkdir()
    (tmp_path / "step-9/model.pt").touch()
    assert_refused(tmp_path, lambda b: ps.checkpoint.check_folder(tmp_path, b, step=1), "step 9")
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(0), b, step=2), "step 9")
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(0), b, step=9), "step-9 is left alone")
    assert_refused(tmp_path, lambda b: ps.checkpoint.rollback(tmp_path, b, step=1), "step-9 is left alone")


def test_a_step_can_be_copied_back_beside_the_files_that_a_prune_left(tmp_path):
    save_steps(tmp_path, 1)
    (tmp_path / "step-1/eval.json").touch()
    backup = on_disk(tmp_path / "step-1")
    save_steps(tmp_path, 2, keep=1)
    for step, path in enumerate(sorted(backup, reverse=True), 3):  # The manifest after the data.
        path.write_bytes(backup[path])
        save_steps(tmp_path, step)
    assert on_disk(tmp_path / "step-1") == backup


def test_an_empty_step_is_passed_over_and_cleared_and_a_file_in_its_place_is_refused(tmp_path):
    save_steps(tmp_path, 1)
    (tmp_path / "step-9").mkdir()
    (tmp_path / "step-3").touch()
    assert value_in(tmp_path) == ("1.0", 1)
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(0), b, step=3), "step-3 is a file")
    save_steps(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2", "step-3"]


@pytest.mark.parametrize("path", ["link", "link/run"])
def test_a_run_behind_a_dangling_link_does_not_start_afresh(tmp_path, path):
    (tmp_path / "link").symlink_to("unmounted")
    assert_refused(tmp_path, lambda b: ps.latest_step(tmp_path / path, b), "is a link to unmounted")


@pytest.mark.parametrize("protected", ["step-1", "step-1/manifest.json"])
def test_a_write_protected_step_is_neither_replaced_nor_deleted(tmp_path, protected):
    save_steps(tmp_path, 0, 1)
    (tmp_path / protected).chmod(0o555)
    assert_refused(tmp_path, lambda b: ps.save(tmp_path, filled(0), b, step=1), "step-1 is write-protected")
    with pytest.warns(UserWarning, match="step-1, which is write-protected"):
        save_steps(tmp_path, 2, 3, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-3"]
    assert value_in(tmp_path, step=1) == ("1.0", 1)


def test_a_step_that_cannot_be_listed_is_in_the_way_of_no_other(tmp_path, monkeypatch):
    def guarded(real):
        def call(path, *args, **kwargs):
            if "step-2" in str(path):
                raise PermissionError(13, "Permission denied", path)
            return real(path, *args, **kwargs)

        return call

    save_steps(tmp_path, 1, 2)
    with monkeypatch.context() as patch:  # Root would ignore a mode.
        patch.setattr(os, "listdir", guarded(os.listdir))
        patch.setattr(os, "stat", guarded(os.stat))
        assert_all_raise(
            lambda b: value_in(tmp_path, b), 2, ValueError, "Permission denied", "good step is 1"
        )
        save_steps(tmp_path, 3, keep=1)
        assert value_in(tmp_path) == ("3.0", 3)
    assert steps_in(tmp_path) == [2, 3]


@pytest.mark.parametrize("pattern", ["manifest.json", "rank-*"])
def test_a_damaged_step_does_not_push_a_good_one_out(tmp_path, pattern):
    save_steps(tmp_path, 0, 1, 2)
    os.truncate(*tmp_path.glob(f"step-2/{pattern}"), 9)
    save_steps(tmp_path, 3, keep=2)
    assert steps_in(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(("keep", "reads"), [(None, 0), (31, 0), (30, 3)])
def test_keep_reads_a_few_manifests_however_many_it_keeps(tmp_path, monkeypatch, keep, reads):
    save_steps(tmp_path, *range(30))
    read, size_of = [], manifest.size_of
    monkeypatch.setattr(manifest, "size_of", lambda path: read.append(path) or size_of(path))
    save_steps(tmp_path, 30, keep=keep)
    assert (len(read), len(steps_in(tmp_path))) == (reads, keep or 31)


@pytest.mark.each_once
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(("ranks", "open_files"), [(1, 64), (2, 0)])
def test_a_reader_gets_a_whole_step_whenever_its_own_is_pruned_or_replaced(
    tmp_path, monkeypatch, step, ranks, open_files
):
    def hook():
        if next(calls) == moment:
            ps.save(tmp_path, filled(7), None, step=step, keep=1)

    def read(backend):
        assert ps.latest_step(tmp_path, backend) in (1, step)
        return value_in(tmp_path, backend, donate=True)

    monkeypatch.setattr("purescale.checkpoint.data_files.MAX_OPEN_FILES", open_files)
    simulate(lambda backend: ps.save(tmp_path, filled(1), backend, step=1), 2)
    before, seen = on_disk(tmp_path), set()
    for moment in itertools.count():
        calls = itertools.count()
        with before_each(LOOKS, hook):
            (result,) = set(simulate(read, ranks))
        seen.add(result)
        if next(calls) <= moment:
            break
        put_back(tmp_path, before)
    assert seen == {("1.0", 1), ("7.0", step)}


def test_a_reader_that_is_always_overtaken_says_so(tmp_path, monkeypatch):
    def overtaken(folder):
        save_steps(tmp_path, next(steps))
        shutil.rmtree(folder)
        return manifest.read_manifest(folder)

    steps = itertools.count(1)
    save_steps(tmp_path, 0)
    monkeypatch.setattr("purescale.checkpoint.data_files.read_manifest", overtaken)
    with pytest.raises(ValueError, match="keep more steps"):
        value_in(tmp_path)


def test_check_folder_refuses_a_folder_that_ranks_do_not_share_or_cannot_write(tmp_path):
    def check(path_of):
        return lambda backend: ps.checkpoint.check_folder(tmp_path / path_of(backend.rank), backend)

    assert_all_raise(check(str), 2, ValueError, "not the same folder", "shared file system")
    assert not list(tmp_path.glob("*/*"))
    (tmp_path / "file").touch()
    assert_all_raise(check(["0", "file/run"].__getitem__), 2, ValueError, "file/run must be a folder")
    (tmp_path / "mount").symlink_to("0")
    simulate(check(["0", "mount"].__getitem__), 2)
    assert not os.listdir(tmp_path / "0")


@pytest.mark.parametrize("steps", [([1], []), ([], [1]), ([1, 2], [1]), ([1], [1])])
def test_ranks_that_see_different_folders_restore_nothing(tmp_path, steps):
    for rank, own in enumerate(steps):
        save_steps(tmp_path / str(rank), *own)
    assert_refused(tmp_path, lambda b: value_in(tmp_path / str(b.rank), b), "not the same folder")
    if steps[0] != steps[1]:
        assert_refused(tmp_path, lambda b: ps.latest_step(tmp_path / str(b.rank), b), "not the same folder")


def test_a_copy_on_each_host_restores(tmp_path):
    save_steps(tmp_path / "0", 1)
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    assert simulate(lambda b: value_in(tmp_path / str(b.rank), b), 2) == [("1.0", 1)] * 2


def test_a_run_of_the_first_release_resumes_and_is_pruned_with_the_remains_of_its_kills(tmp_path):
    """Step 1 was pruned but for a user's file. Kills came in a prune, in replacing step 4 and in saving 5."""
    run = Path(shutil.copytree(Path(__file__).parent / "version-1-killed", tmp_path / "run"))
    assert {name.partition("-")[0] for name in os.listdir(run)} == {"step", ".unfinished", ".deleted"}
    assert len(list(run.glob("step-4/rank-*"))) == 2
    assert [value_in(run), value_in(run, step=3)] == [("4.0", 4), ("3.0", 3)]
    with pytest.warns(UserWarning, match="now holds NaN"):
        ps.save(run, filled(nan), None, step=5, keep=1)
    assert sorted(os.listdir(run)) == ["step-1", "step-3", "step-4", "step-5"]
    ps.checkpoint.rollback(run, step=4)
    save_steps(run, 5, 6, keep=2)
    assert sorted(os.listdir(run)) == ["step-1", "step-5", "step-6"]
    assert os.listdir(run / "step-1") == ["notes.txt"]
