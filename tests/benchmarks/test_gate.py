import pytest

from benchmarks.harness import Table
from benchmarks.harness.gate import regressions, watched


def table(mean=1.0, std=0.01, peak=(100, 90), name="purescale, level 2"):
    return Table("", [{"contender": name, "speed ratio": {"mean": mean, "std": std}, "peak MiB": list(peak)}])


@pytest.mark.parametrize(
    "measured",
    [table(), table(mean=1.5), table(mean=0.98), table(mean=0.8, std=0.1), table(peak=(50, 110))],
    ids=["same", "faster", "within the noise", "noisy", "within the allowance"],
)
def test_passes(measured):
    assert list(regressions(measured, table())) == []


@pytest.mark.parametrize(
    ("measured", "cause"),
    [
        (table(mean=0.96), "is slower"),
        (table(mean=float("nan")), "is slower"),
        (table(peak=(50, 111)), "is larger"),
        (table(name="purescale, level 3"), "none was measured"),
    ],
)
def test_fails(measured, cause):
    (failure,) = regressions(measured, table())
    assert failure.startswith("purescale, level 2") and cause in failure


def test_a_slower_peer_is_no_regression():
    assert list(regressions(table(mean=0.5, name="DDP"), table(name="DDP"))) == []


def test_a_table_with_nothing_to_compare_is_not_gated():
    assert not watched(Table("", [{"contender": "purescale", "save, s": 1.0}]))
    assert list(watched(table())) == ["purescale, level 2"]


def test_no_count_may_grow():
    def counted(**counts):
        return Table("", [{"contender": "purescale", "Python calls": 1000, "graphs": 1} | counts])

    assert list(regressions(counted(graphs=0), counted())) == []
    assert list(regressions(counted(graphs=2), counted())) == ["purescale has more graphs: 2, and had 1."]
    assert "none was measured" in next(regressions(counted(), counted(copies=3)))
