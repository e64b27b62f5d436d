"""Arguments that would otherwise send a checkpoint to the wrong place, or read the wrong one."""

from pathlib import Path

import pytest
import torch

import purescale as ps
from tests.checkpoint.helpers import assert_all_raise


@pytest.mark.parametrize(
    "url",
    [
        "unknown://me:hunter2@bucket/run",
        "memory://me:a/hunter2@bucket/run",
        "memory://run?signature=hunter2",
        Path("memory://me:a/hunter2@bucket/run"),
        "simplecache::memory://me:hunter2@host/run",
    ],
)
def test_a_bad_url_does_not_become_a_local_folder_and_its_secret_is_not_shown(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ps.save("run", {"params": {"w": torch.ones(1)}}, None, step=0)
    for call in (
        lambda: ps.save(url, {}, None, step=0),
        lambda: ps.latest_step(url),
        lambda: ps.restore(url, {}),
        lambda: ps.checkpoint.contents(url),
        lambda: ps.checkpoint.check_folder(url),
        lambda: ps.checkpoint.rollback(url, step=0),
        lambda: ps.checkpoint.export("run", url),
        lambda: ps.checkpoint.export("run", "out", config=url),
    ):
        with pytest.raises(ValueError, match="URL") as raised:
            call()
        assert "hunter2" not in str(raised.value)
    assert_all_raise(lambda b: ps.save(url if b.rank else "run", {}, b, step=1), 2, ValueError, "URL")
    assert_all_raise(lambda b: ps.latest_step(url if b.rank else "run", b), 2, ValueError, "URL")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_step_in_the_place_of_the_backend_is_refused(tmp_path):
    with pytest.raises(TypeError, match="step="):
        ps.restore(tmp_path, {}, 0)


def test_the_name_that_safetensors_reserves_is_not_exported(tmp_path):
    ps.save(tmp_path, {"params": {"__metadata__": torch.ones(1)}}, None, step=0)
    with pytest.raises(ValueError, match="reserves"):
        ps.checkpoint.export(tmp_path, tmp_path / "model")


def test_a_dry_run_refuses_to_read_a_checkpoint(tmp_path):
    ps.save(tmp_path, {"w": torch.ones(2)}, None, step=0)
    with pytest.raises(ValueError, match="reading a checkpoint"):
        ps.dry_run(lambda backend: ps.restore(tmp_path, {"w": torch.ones(2)}, backend), ranks=4)
