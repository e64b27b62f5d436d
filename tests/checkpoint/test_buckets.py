"""Checkpoints in object storage."""

import itertools
import json
import os
import subprocess
import sys
import traceback
import uuid
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file

import purescale as ps
from purescale.checkpoint import data_files
from purescale.cli import main
from tests.checkpoint.helpers import (
    assert_all_raise,
    assert_holds,
    assert_same,
    errors,
    filled,
    save_weights,
    simulate,
    value_in,
    weights,
)
from tests.checkpoint.s3 import s3_server

RUN = "s3://bucket/run"
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def started():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(started):
    started.reset()
    return started


def save(backend, step, value, wait=True, **options):
    handle = ps.save(
        RUN, {"params": ps.shard(filled(value)["params"], backend)}, backend, step=step, wait=wait, **options
    )
    return wait or handle.wait()


def test_a_run_is_saved_pruned_listed_exported_and_rolled_back(s3, tmp_path, capsys):
    assert ps.latest_step(RUN) is None
    simulate(lambda backend: ps.checkpoint.check_folder(RUN, backend), 2)
    for step in (1, 2, 3):
        save_weights(RUN, step, ranks=1 + step % 2, keep=2)
    assert {key.split("/")[1] for key in s3.objects()} == {"step-2", "step-3"}
    assert len(s3.objects()) == 5
    main(["list", RUN])
    assert "steps: 2, 3" in capsys.readouterr().out
    main(["export", RUN, str(tmp_path)])
    assert_same(load_file(tmp_path / "model.safetensors")["embed"], weights(3)["embed"])
    assert ps.checkpoint.rollback(RUN, step=2) == [3]
    assert_holds(f"{RUN}/", 2)


def test_ranks_download_only_their_own_ranges(s3, monkeypatch):
    def restore(backend):
        tree, _ = ps.restore(RUN, ps.shard({"w": torch.zeros(30_000)}, backend), backend)
        assert_same(ps.unshard(tree, backend), whole)

    monkeypatch.setattr(data_files, "BLOCK_BYTES", 1024)
    whole = {"w": torch.arange(30_000.0)}
    simulate(lambda backend: ps.save(RUN, ps.shard(whole, backend), backend, step=0, wait=False).wait(), 2)
    s3.requests.clear()
    simulate(restore, 3)
    ranges = [x[6:].split("-") for method, path, x in s3.requests if method == "GET" and "rank-" in path]
    assert 120_000 <= sum(int(last) + 1 - int(first) for first, last in ranges) <= 120_000 + 3 * 1024
    assert len(ranges) == 8  # Four headers and four slices, each with one request.


def save_with_a_fault(s3, fault, is_due, step, wait=True):
    """What restores afterwards, or None if no request was due. The next save must clear all remains.

    After a kill no later request arrives. With a lost answer, the request that fails was done.
    """

    def refuses():
        is_first = not failed and is_due()
        failed.extend([True] * is_first)
        return is_first or (failed and fault == "kill")

    s3.refuses, s3.loses_answer, failed = refuses, fault == "lost answer", []
    with warnings.catch_warnings(action="ignore"):
        raised = errors(lambda backend: save(backend, step, 7, wait, keep=1), 2)
    s3.refuses = lambda: False
    found = value_in(RUN)
    assert len(set(map(type, raised))) == 1
    assert isinstance(raised[0], OSError | ValueError | None), repr(raised[0])
    assert found == ("7.0", step) if raised[0] is None else found in {("1.0", 1), ("7.0", step)}
    save(None, 3, 3, keep=1)
    assert [key.split("/")[1] for key in s3.objects()] == ["step-3"] * 2
    return found if failed else None


@pytest.mark.parametrize(
    ("fault", "method", "name", "expected"),
    [("refusal", "PUT", "rank-1", ("1.0", 1)), ("kill", "DELETE", ".saving", ("7.0", 2))],
)
def test_a_failed_upload_and_a_kill_within_the_commit(s3, fault, method, name, expected):
    save(None, 1, 1)
    is_due = lambda: s3.requests[-1][0] == method and name in s3.requests[-1][1]  # noqa: E731
    assert save_with_a_fault(s3, fault, is_due, 2) == expected


@exhaustive
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("fault", "step", "wait"),
    [("kill", 2, True), ("kill", 1, False), ("lost answer", 1, True), ("refusal", 2, False)],
)
def test_whichever_request_fails_the_newest_step_restores(s3, fault, step, wait):
    def is_due():
        return (fault == "refusal" or s3.requests[-1][0] in ("PUT", "DELETE")) and next(counted) == moment

    simulate(lambda backend: save(backend, 1, 1), 2)
    before, seen = s3.objects(), set()
    for moment in itertools.count():  # noqa: B007
        s3.reset(before)
        counted = itertools.count()
        if not (found := save_with_a_fault(s3, fault, is_due, step, wait)):
            break
        seen.add(found)
    assert seen == {("1.0", 1), ("7.0", step)}


@exhaustive
def test_real_runs_that_are_killed_at_random_moments_resume(s3):
    command = [sys.executable, "-m", "tests.checkpoint.test_kills", "10", RUN]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.startswith("10 killed runs"), result.stderr


def test_a_listing_of_several_pages_is_read_to_its_end(s3):
    save(None, 9, 9)
    unfinished = {f"run/step-{step}/.saving-00000000": b"" for step in range(10, 1050)}
    s3.reset(unfinished | s3.objects())
    assert value_in(RUN) == ("9.0", 9)
    assert len(s3.requests) < 20


@exhaustive
def test_a_step_of_over_a_thousand_keys_is_restored_and_pruned(s3):
    save(None, 1, 1)
    s3.reset(s3.objects() | {f"run/step-1/.receipt-{rank}-00000000": b"" for rank in range(1100)})
    assert value_in(RUN) == ("1.0", 1)
    save(None, 2, 2, keep=1)
    assert (value_in(RUN), len(s3.objects())) == (("2.0", 2), 2)


def test_a_bucket_that_does_not_exist_is_named_and_not_made(s3):
    save(None, 1, 1)
    for call in (
        lambda backend: ps.save("s3://absent/run", filled(1), backend, step=0),
        lambda backend: ps.latest_step("s3://absent/run", backend),
        lambda backend: ps.checkpoint.check_folder("s3://absent", backend),
        lambda backend: ps.checkpoint.export(RUN, "s3://absent/model"),
        lambda backend: ps.checkpoint.write_dcp("s3://absent/run", filled(1), backend),
    ):
        assert_all_raise(call, 2, ValueError, "bucket that does not exist", "'absent'")
    assert ("PUT", "/absent", None) not in s3.requests


def test_a_missing_package_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    assert_all_raise(lambda b: ps.latest_step(RUN, b), 2, ValueError, "s3fs", "purescale[s3]")


def test_credentials_in_a_url_reach_no_file_and_no_error(s3):
    url = "s3://me:hunter2%2Fx@bucket/run"
    ps.save(url, filled(1), None, step=0)
    assert value_in(RUN) == ("1.0", 0)
    assert "hunter2" not in repr(s3.objects())
    raised = errors(lambda backend: ps.restore(url, {"other": 0}, backend), 2)
    s3.refuses = lambda: True
    raised += errors(lambda backend: ps.save(url, filled(1), backend, step=1), 2)
    for error in raised:
        assert RUN in str(error)
        assert "hunter2" not in "".join(traceback.format_exception(error))


def test_torchs_format_goes_to_a_bucket_and_back(s3):
    simulate(lambda b: ps.checkpoint.write_dcp(RUN, {"model": ps.shard(weights(), b)}, b), 2)
    assert_same(ps.checkpoint.read_dcp(RUN, {"model": weights(1)}), {"model": weights()})


def download(s3, prefix, folder):
    folder.mkdir()
    for key, data in s3.objects().items():
        if key.startswith(prefix):
            (folder / key.removeprefix(prefix)).write_bytes(data)
    return sorted(os.listdir(folder))


def test_a_model_is_exported_to_a_bucket_and_a_failure_leaves_nothing(s3, tmp_path, capsys):
    def export():
        main(["export", RUN, "s3://me:hunter2@bucket/model", "--max-file-gb", "1e-8"])

    ps.save(
        RUN, {"params": (saved := {"a": torch.ones(2), "b": torch.zeros(2)}), "config": "{}"}, None, step=0
    )
    before, s3.refuses = s3.objects(), lambda: s3.requests[-1][0] == "PUT" and "2-of" in s3.requests[-1][1]
    with pytest.raises(SystemExit, match="s3://bucket/model/model-00002"):
        export()
    assert s3.objects() == before
    s3.refuses = lambda: False
    export()
    names = download(s3, "model/", out := tmp_path / "out")
    assert sorted(capsys.readouterr().out.split()) == [f"s3://bucket/model/{name}" for name in names]
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert_same({name: load_file(out / file)[name] for name, file in index.items()}, saved)
    with pytest.raises(SystemExit, match="in the way"):
        export()


def test_save_pretrained_writes_to_a_bucket(s3, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    apply, params = ps.functional(model)
    simulate(lambda b: ps.save_pretrained(RUN, apply, ps.shard(params, b), b), 2)
    assert download(s3, "run/", tmp_path / "out") == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    assert_all_raise(lambda b: ps.save_pretrained("s3://absent", apply, params, b), 2, ValueError, "'absent'")


@exhaustive
def test_the_train_command_resumes_from_a_bucket(s3):
    def train(*flags):
        tiny = ["--ranks", "2", "--width", "16", "--layers", "1", "--length", "8", "--batch", "4"]
        command = [sys.executable, "-m", "purescale", "train", *tiny, "--keep", "1", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "hunter2" not in result.stdout + result.stderr
        return result.stdout

    train("--checkpoint", RUN, "--steps", "2")
    assert "Resumed at step 2" in train("--checkpoint=s3://me:hunter2@bucket/run", "--steps", "3")
    assert {key.split("/")[1] for key in s3.objects()} == {"step-3"}


def test_other_file_systems_serve_too_and_keep_spares_milestones(tmp_path):
    for url in (f"memory://{uuid.uuid4().hex}/run[1]", tmp_path.as_uri()):
        for step in range(1, 9):
            ps.save(url, filled(step), None, step=step, keep=2, keep_every=3)
        fs, path = fsspec.url_to_fs(url)
        assert sorted(map(os.path.basename, fs.ls(path, detail=False))) == [f"step-{n}" for n in (3, 6, 7, 8)]
        assert value_in(url, step=3) == ("3.0", 3)
