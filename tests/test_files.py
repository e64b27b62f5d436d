import os
from pathlib import Path

import pytest

import purescale as ps
from purescale.files import written_whole


def test_a_file_is_replaced_only_once_it_is_whole_and_keeps_its_mode_and_links(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_bytes(b"old")
    path.chmod(0o600)
    link.symlink_to(path)
    with written_whole(link) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), path.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o600, True)
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_an_error_leaves_nothing_and_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(ZeroDivisionError), written_whole(tmp_path / "file") as file:
        file.write(bytes(1 // 0))
    with pytest.raises(FileNotFoundError, match="absent/file'"), written_whole(tmp_path / "absent/file"):
        pass
    assert not os.listdir(tmp_path)


def test_the_next_write_clears_what_a_killed_one_left(tmp_path):
    with written_whole(tmp_path / "file"):
        (draft,) = tmp_path.iterdir()
    draft.write_bytes(b"half")
    with written_whole(tmp_path / "other"):
        assert draft.exists()
    with written_whole(tmp_path / "file"):
        pass
    assert sorted(os.listdir(tmp_path)) == ["file", "other"]


@pytest.mark.parametrize("scheme", ["s3", "iris.beep", " s3", "cache::s3", "jdbc:pg", "out/s3"])
def test_whatever_takes_a_path_refuses_a_url_and_hides_its_secret(tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    url = f"{scheme}://me:hunter2@bucket/0.json"
    schedule = ps.schedules.schedule_microbatches("1f1b", devices=1, microbatches=1)
    for call in (
        lambda: ps.save(Path(" iris.beep://me:hunter2@bucket"), {}, None, step=0),
        lambda: ps.checkpoint.read_fairscale_shards([url]),
        lambda: ps.checkpoint.read_fairscale_optimizer(url, {}),
        lambda: ps.models.read_text(url, length=4),
        lambda: ps.from_safetensors(url),
        lambda: ps.schedules.load(url),
        lambda: ps.schedules.save(schedule, url),
        lambda: ps.schedules.draw(ps.schedules.simulate(schedule), url),
    ):
        with pytest.raises(ValueError, match="is a URL") as raised:
            call()
        assert "hunter2" not in str(raised.value)
    assert not os.listdir()
