import json
import re

import pytest

from purescale.cli import main
from purescale.schedules import KINDS, Costs, load, schedule_microbatches, simulate


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")

    def output(arguments):
        try:
            main(["schedule", *arguments.split()])
        except SystemExit as stop:
            return stop.code or capsys.readouterr().out
        return capsys.readouterr().out

    return output


def test_one_kind_is_drawn_with_its_bound(run):
    text = run("auto --max-activations 4")
    assert text.startswith("auto: 4 stages, makespan 27, bubble 11.1%, peak activations 4\ndevice 0 F0")
    assert "lower bound for this placement: 27 (this schedule is optimal)" in text


def test_ampnet_reports_staleness(run):
    assert "staleness by stage: 2 1 0\nweight versions by stage: 3 2 1" in run("ampnet -d 3 -m 1")


def test_json_has_the_figures_and_is_a_schedule_file(run, tmp_path):
    text = run("zb_h1 -d 2 -m 3 --forward 1,2.5 --backward-input 3 --backward-weight 2 --link 0.5 --json")
    schedule = schedule_microbatches("zb_h1", devices=2, microbatches=3)
    assert json.loads(text)["makespan"] == simulate(schedule, Costs([1, 2.5], 3, 2, 0.5)).makespan
    (tmp_path / "a.json").write_text(text)
    assert load(tmp_path / "a.json") == schedule


def test_files_are_written_and_read_again(run, tmp_path):
    drawn = run("zb_v -d 2 -m 3 --save a.csv --picture a.svg --trace trace.json")
    assert run("a.csv") == drawn.replace("zb_v", "a.csv")
    assert "zb_v" in (tmp_path / "a.svg").read_text()
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())
    assert "raise it to 4" in run("a.csv --max-activations 3")


def test_the_comparison_puts_every_kind_to_the_same_model(run):
    arguments = "--forward 2 --backward-input 2 --backward-weight 2 --max-activations 4"
    rows = json.loads(run(arguments + " --json"))
    assert sorted(row["kind"] for row in rows) == sorted([*KINDS, "auto"])
    by_kind = {row["kind"]: (row["makespan"], row["peak_activations"], row["fits"]) for row in rows}
    assert by_kind["1f1b"] == (66, 4, True)
    assert by_kind["zb_v"] == (51, 4, True)
    assert by_kind["gpipe"] == (66, 8, False)
    assert by_kind["ampnet"] == (48 + 18 / 4, 4, True)
    assert rows[0]["makespan"] == 51
    assert "gpipe 1 66 27.3% too many: 8" in " ".join(run(arguments).split())


def test_a_comparison_at_given_stages_takes_the_costs_as_they_are(run):
    rows = json.loads(run("-d 2 -m 1 --stages-per-device 3 --forward 1,1,1,1,1,7 --json"))
    assert {row["kind"]: row["makespan"] for row in rows} == {
        "zb_h1": 19,
        "interleaved_1f1b": 24,
        "looped_bfs": 24,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("zb", "use one of gpipe"),
        ("gpipe -d 0", "--devices/-d: must be a whole number from 1"),
        ("--stages-per-device 0", "--stages-per-device: must be a whole number from 1"),
        ("--max-activations 0", "--max-activations: must be a whole number from 1"),
        ("--forward fast", "--forward: give a number, or one for each stage"),
        ("--micro 2", "unrecognized arguments: --micro"),
        ("gpipe --link nan", "give a finite time"),
        ("--forward 1,2", "give one number, or 4"),
        ("-m 10000000", "past the limit"),
        ("absent.csv", "No such file"),
        ("a.csv -d 2", "a file has its own size"),
        ("--save a.json", "name its kind"),
        ("gpipe --save a.csv --picture a.gif", "--picture: needs a file that ends in .svg or .png"),
        ("a.json --trace ./a.json", "would overwrite the schedule"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(run, tmp_path, arguments, message):
    error = run(arguments)
    assert error.startswith("error: ") and message in error
    assert not list(tmp_path.iterdir())


def test_the_comparisons_picture_has_the_tables_units_and_fits_a_screen(run, tmp_path):
    rows = json.loads(run("-d 2 -m 2 --picture all.svg --json"))
    picture = (tmp_path / "all.svg").read_text()
    shown = list(map(float, re.findall(r"peak activations ([\d.]+)", picture)))
    assert sorted(shown) == sorted(row["peak_activations"] for row in rows if row["kind"] != "ampnet")
    width, height = map(float, re.search(r'width="([\d.]+)pt" height="([\d.]+)pt"', picture).groups())
    assert height / width <= 9 / 16
