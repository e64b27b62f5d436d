import json

import pytest
from typer.testing import CliRunner

from benchmarks import __main__ as command
from benchmarks.harness import Benchmark, Table, figures
from benchmarks.harness.plots import bars
from benchmarks.harness.records import Record, read_records
from benchmarks.harness.report import filled

PAGE = "Above.\n<!-- benchmark: toy -->\nstale\n<!-- /benchmark -->\nBelow.\n"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    row = {
        "contender": "purescale | toy",
        "words a second": {"mean": 1234.5, "std": 10.2},
        "speed ratio": {"mean": 1.25, "std": 0.01},
        "peak MiB": [1000, 90],
    }
    benchmark = Benchmark("toy", lambda options: Table("A toy.", [row]), plot=bars)
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text("Nothing to fill.\n")
    (tmp_path / "docs/page.md").write_text(PAGE)
    monkeypatch.setattr(command, "_find", lambda names, full=False: [benchmark])
    monkeypatch.setattr(command, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(command, "DOCS", tmp_path / "docs")
    return row


def invoke(*arguments):
    return CliRunner().invoke(command.app, arguments)


def test_the_gate_fails_on_a_slower_run_and_passes_on_a_faster_one(toy):
    assert "needs a record" in str(invoke("gate").exception)
    invoke("run", "--record")
    toy["speed ratio"]["mean"] = 1.5
    assert invoke("gate").exit_code == 0
    toy["speed ratio"]["mean"] = 1.0
    slower = invoke("gate")
    assert slower.exit_code == 1 and "is slower" in slower.output


def test_docs_are_redrawn_from_the_record(toy, tmp_path):
    assert "| 1,234 ± 10     | 1.250 ± 0.010 | 1,000 / 90 |" in invoke("run", "--record").output
    assert invoke("docs").exit_code == 0
    page = (tmp_path / "docs/page.md").read_text()
    assert page.startswith("Above.\n<!-- benchmark: toy -->\n\nA toy.") and page.endswith("-->\nBelow.\n")
    assert r"| purescale \| toy | 1.250 ± 0.010 | 1,000    |" in page
    assert "`python -m benchmarks run toy` on " in page and "stale" not in page
    assert (tmp_path / "docs/images/toy.png").read_bytes().startswith(b"\x89PNG")


def test_the_readme_and_the_docs_show_what_is_recorded():
    records = read_records(command.RESULTS)
    for page in [command.DOCS.parent / "README.md", *command.DOCS.glob("*.md")]:
        text = page.read_text(encoding="utf-8")
        assert filled(text, records) == text, f"{page.name} is stale: run python -m benchmarks docs"


@pytest.mark.parametrize(
    ("ours", "in_table", "in_readme"),
    [
        (1.02, "1.020 ± 0.060, a tie", "a tie (0.82 ± 0.20)"),
        (1.5, "1.500 ± 0.060 ", "a tie (1.20 ± 0.29)"),
        (2.5, "2.500 ± 0.060 ", "2.00 ± 0.48"),
        (0.5, "0.500 ± 0.060 ", "0.40 ± 0.11"),
    ],
)
def test_a_ratio_inside_its_own_spread_is_a_tie(ours, in_table, in_readme, monkeypatch):
    ratios = {"peer, slow": (1.0, 0.0), "peer, fast": (1.25, 0.3), "purescale": (ours, 0.06)}
    rows = [
        {"contender": name, "speed ratio": {"mean": mean, "std": std}, "peak MiB": [1, len(name)]}
        for name, (mean, std) in ratios.items()
    ]
    records = {"toy": Record("toy", False, "", "", Table("", rows))}
    monkeypatch.setattr(figures, "FIGURES", [figures.Figure("Toy", "toy", "purescale", "peer.*")])
    table = filled(PAGE, records)
    assert in_table in table and "1.000 ± 0.000 " in table
    readme = " ".join(filled(PAGE.replace("toy", "figures"), records).split())
    assert f"| Toy | peer, the fastest | {in_readme} | 9 against 10 |" in readme


def test_a_summary_names_each_rows_command_and_machine(monkeypatch):
    ratios = {"peer": 1.0, "purescale": 2.0}
    rows = [{"contender": name, "speed ratio": {"mean": mean, "std": 0.0}} for name, mean in ratios.items()]
    runs = [("a", False, "old"), ("b", False, "new"), ("b", True, "new")]
    records = [Record(name, full, "", machine, Table("", rows)) for name, full, machine in runs]
    jobs = [figures.Figure("job", name, "purescale", "peer") for name in ("a", "b", "b-full", "unrecorded")]
    monkeypatch.setitem(figures.SUMMARIES, "toy", jobs)
    page = " ".join(filled(PAGE, {record.name: record for record in records}).split())
    assert r"| `a`\*: job | peer | 2.00 ± 0.00 | | | `b`: job |" in page and "| `b --full`: job |" in page
    assert r"on new; \*on old." in page and "unrecorded" not in page


def test_a_changed_benchmark_prints_its_command_and_is_not_recorded(toy, tmp_path):
    printed = json.loads(invoke("run", "--json", "--only", "a|b", "--no-memory").output)
    assert printed["command"] == "python -m benchmarks run toy --only 'a|b' --no-memory"
    assert printed["table"]["rows"] == [toy]
    assert "takes no option" in str(invoke("run", "--record", "--steps", "3").exception)
    assert not (tmp_path / "results").exists()


def test_an_unknown_name_gets_the_list():
    assert "choose from" in str(invoke("run", "nothing").exception)
