import gzip
import tracemalloc

import pytest
import torch

from purescale.models import read_text

LINES = "première ligne\nsecond line\n" * 10


def read(tmp_path, data, length=4):
    (tmp_path / "data.txt").write_bytes(data)
    return read_text(tmp_path / "data.txt", length=length)


def whole(text):
    return bytes(torch.cat([text.training, text.held_out]).tolist())


def test_batches_follow_seed_and_step_alone():
    text = read_text(length=16)
    first = text.batch(4, seed=1, step=2)["input"]
    torch.manual_seed(123)
    assert torch.equal(read_text(length=16).batch(4, seed=1, step=2)["input"], first)
    for seed, step in [(1, 3), (2, 2), (2, 1)]:
        assert not torch.equal(text.batch(4, seed=seed, step=step)["input"], first)


def test_targets_are_next_bytes_and_held_out_bytes_are_never_trained_on(tmp_path):
    text = read(tmp_path, bytes(range(20, 120)))
    training, held_out = text.batch(2000, seed=0, step=0), text.held_out_batch(8)
    assert torch.equal(training["target"], training["input"] + 1)
    assert (training["input"].min(), training["target"].max()) == (20, 109)
    assert held_out["target"].tolist() == [[111, 112, 113, 114], [115, 116, 117, 118]]


def test_held_out_rows_are_bounded():
    assert read_text(length=16).held_out_batch(32)["input"].shape == (32, 16)


@pytest.mark.parametrize("saved", [LINES.encode("utf-8-sig"), LINES.replace("\n", "\r\n").encode()])
def test_a_file_saved_on_windows_reads_like_the_clean_one(tmp_path, saved):
    assert whole(read(tmp_path, saved)) == LINES.encode()


def test_a_file_is_held_once_and_its_pieces_join(tmp_path):
    data = "words é\r\n".encode() * 2_000_000 + "😀".encode()
    (tmp_path / "data.txt").write_bytes(data)
    tracemalloc.start()
    text = read_text(tmp_path / "data.txt", length=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.7 * len(data)
    assert torch.cat([text.training, text.held_out]).numpy().tobytes() == data.replace(b"\r", b"")


def test_the_shortest_file_serves(tmp_path):
    assert read(tmp_path, b"x" * 50).held_out_batch(8)["input"].shape == (1, 4)


BAD = {
    "empty": (b"", "is empty"),
    "short": (b"x" * 49, "49 bytes.*at least 50"),
    "utf-16": (LINES.encode("utf-16"), "not UTF-8"),
    "cp1252": (LINES.encode("cp1252"), "not UTF-8 .*0xe8"),
    "gzip": (gzip.compress(LINES.encode()), "not UTF-8 .* unpack it"),
    "late": (b"x" * 2**21 + b"\xff", "not UTF-8"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named(tmp_path, name):
    data, cause = BAD[name]
    with pytest.raises(ValueError, match=f"data.txt .*{cause}"):
        read(tmp_path, data)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="over the limit"):
        read_text(tmp_path / "huge.txt", length=4)
