import json
import os
import re
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given

from purescale.schedules import data, draw, files, load, save, schedule_microbatches, simulate
from purescale.testing import synchronous_schedules
from tests.schedules.helpers import written

SCHEDULE = written([0, 1], "0F0 0F1 0B0 0B1", "1F0 1I0 1F1 1W0 1B1")
ASYNCHRONOUS = written([1, 0], "1F0 1B0 1U0 1F1 1B1 1U1", "0F0 0F1 0B0 0U0 0B1 0U1")
# Files of the first release. Every later one must open them, so never change them.
KEPT = Path(__file__).with_name("version-1")
CSV, VERSION_1 = (KEPT / "synchronous.csv").read_text(), (KEPT / "synchronous.json").read_text()


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(path)


def changed(**fields):
    return json.dumps(json.loads(VERSION_1) | fields)


@given(synchronous_schedules())
def test_any_schedule_comes_back(tmp_path, schedule):
    save(schedule, tmp_path / "schedule.json")
    assert load(str(tmp_path / "schedule.json")) == schedule

    save(schedule, tmp_path / "SCHEDULE.CSV")
    loaded = load(tmp_path / "SCHEDULE.CSV")
    pairs = list(zip(chain(*schedule.actions), chain(*loaded.actions), strict=True))
    assert loaded.placement == schedule.placement
    assert all(old[:2] == new[:2] for old, new in pairs)
    assert len({(old.microbatch, new.microbatch) for old, new in pairs}) == schedule.microbatches
    losses = [new.microbatch for _, new in pairs if new[:2] == ("F", schedule.stages - 1)]
    assert losses == list(range(schedule.microbatches))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("synchronous.json", SCHEDULE), ("synchronous.csv", SCHEDULE), ("asynchronous.json", ASYNCHRONOUS)],
)
def test_the_formats_stay_as_they_are(tmp_path, name, schedule):
    assert load(KEPT / name) == schedule
    save(schedule, tmp_path / name)
    assert (tmp_path / name).read_text() == (KEPT / name).read_text()


def test_what_the_first_releases_command_printed_still_loads():
    assert load(KEPT / "printed.json") == written([0, 1], "0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1")


def test_only_json_holds_updates(tmp_path):
    schedule = schedule_microbatches("ampnet", devices=2, microbatches=2, updates=3)
    save(schedule, tmp_path / "a.json")
    assert load(tmp_path / "a.json") == schedule
    with pytest.raises(ValueError, match=r"use \.json"):
        save(schedule, tmp_path / "a.csv")


def test_a_refused_save_leaves_the_file_alone(tmp_path):
    save(SCHEDULE, tmp_path / "a.csv")
    with pytest.raises(ValueError, match="missing"):
        save(written([0], "0F0"), tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"ends in \.json, or in \.csv"):
        save(SCHEDULE, tmp_path / "a.xlsx")
    assert [path.read_text() for path in tmp_path.iterdir()] == [CSV]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r").rstrip(),
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace(",", " ,\u00a0").lower(),
        re.sub(r"(\w+)", r' "\1"', CSV),
        ",,,\n\n," + CSV.replace("\n", ",,\n,,\n,"),
        "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0REDUCE_GRAD,0RESHARD\n1F0,1I0,1F1,1W0,1B1",
        "0F0,0F1,0WAIT_SEND_F0,0B0,0B1,0WAIT_REDUCE_GRAD\n1F0,1I0,1WAIT_SEND_B0,1F1,1W0,1B1",
        "(0F0;0F1)OVERLAP_F_B,0B0,0B1\n1F0,1I0,1F1,1W0,1B1",
        '0F0;"(0F1;0B0)OVERLAP_F_B";0B1\n1F0;1I0;1F1;1W0;1B1',
    ],
)
def test_a_csv_as_people_save_it(tmp_path, text):
    assert read(tmp_path / "a.csv", text) == SCHEDULE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My schedule\n" + CSV, "row 1, cell 1 is 'My schedule', not an action"),
        ("\n" + CSV.replace("1F1", "1F1x"), "row 3, cell 3 is '1F1x'"),
        (CSV.replace("1F1", "1F"), "row 2, cell 3 is '1F'"),
        (CSV.replace("1F1", "1F1 1"), "row 2, cell 3 is '1F1 1'"),
        (CSV.replace("0B1", "0U0"), "row 1, cell 4 is '0U0'"),
        (CSV.replace("1F1", "1F0"), "F(stage 1, microbatch 0) is doubled on device 1"),
        ("0F0,1F0\n0B0,1B0\n", "row 2, cell 1: 0B0 is on the wrong device"),
        ("1F0,1B0\n", "no row has an action of stage 0"),
        (CSV.replace(",1B1", ""), "B(stage 1, microbatch 1) is missing from device 1"),
        (",,\n", "there are no actions"),
        (CSV.encode("utf-16"), "row 1 is not UTF-8"),
        ("0F0 " * 40_000, "row 1 is not CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_csv_names_the_place(tmp_path, text, message):
    with pytest.raises(ValueError, match=re.escape(f"a.csv: {message}")):
        read(tmp_path / "a.csv", text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1[:-4], "not valid JSON: .* line 8"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a schedule"),
        (changed(version=2), "upgrade purescale"),
        (changed(placement=[0, "1"]), '"placement" must list'),
        (changed(placement=[1, 0]), "wrong device"),
        (changed(actions=["0F0"]), '"actions" must hold a list for each device'),
        (changed(actions=[["0F0", 7]]), r"actions\[0\]\[1\] is 7"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.json", text)


def test_a_file_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_ACTIONS", 8)
    with pytest.raises(ValueError, match="9 actions, past the limit of 8"):
        read(tmp_path / "a.csv", "a title that parsing would stop at\n" + CSV)


@pytest.mark.parametrize("name", ["huge.json", "huge.csv"])
def test_a_huge_file_is_refused_unread(tmp_path, monkeypatch, name):
    with open(tmp_path / name, "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    monkeypatch.delattr(Path, "open")
    with pytest.raises(ValueError, match=f"{name}: .* limit of 256 MiB"):
        load(tmp_path / name)


def test_an_endless_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "endless.csv").symlink_to("/dev/zero")
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        load(tmp_path / "endless.csv")


@pytest.mark.parametrize("name", ["schedule.json", "schedule.csv", "trace.json", "picture.svg"])
def test_a_write_that_fails_leaves_the_file_as_it_was(tmp_path, monkeypatch, name):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / name).write_text("before")
    monkeypatch.setattr(os, "fsync", full)
    write, what = (save, SCHEDULE) if "schedule" in name else (draw, simulate(SCHEDULE))
    with pytest.raises(OSError, match=name):
        write(what, tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "before"}
