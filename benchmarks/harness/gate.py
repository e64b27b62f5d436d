"""The regression gate. Speed is a ratio to a baseline of the same run, so it carries over between hosts."""

from collections.abc import Iterator

from benchmarks.harness.definition import Row, Table

DEVIATIONS = 3
MEMORY_ALLOWANCE = 1.1
COUNTS = ("Python calls", "graphs", "copies", "bytes copied", "transfers", "bytes sent")
GATED = ("speed ratio", "peak MiB", *COUNTS)


def watched(table: Table) -> dict[str, Row]:
    """purescale's own rows, if they hold what the gate compares. A peer that changes is no regression."""
    ours = (row for row in table.rows if row.get("contender", "").startswith("purescale"))
    return {row["contender"]: row for row in ours if row.keys() & GATED}


def regressions(measured: Table, recorded: Table) -> Iterator[str]:
    """A sentence for each way in which `measured` is worse than `recorded`."""
    rows = watched(measured)
    for name, before in watched(recorded).items():
        now = rows.get(name, {})
        if missing := [key for key in GATED if key in before and key not in now]:
            yield f"{name} has a recorded {missing[0]}, but none was measured."
            continue
        if "speed ratio" in before:
            ratio, least = now["speed ratio"], before["speed ratio"]["mean"]
            if not ratio["mean"] + DEVIATIONS * ratio["std"] >= least:
                yield (
                    f"{name} is slower: its speed ratio is {ratio['mean']:.3f} ± {ratio['std']:.3f}, "
                    f"and was {least:.3f}."
                )
        if "peak MiB" in before:
            peak, most = max(now["peak MiB"]), max(before["peak MiB"])
            if peak > MEMORY_ALLOWANCE * most:
                yield f"{name} is larger: its peak is {peak} MiB, and was {most}."
        for key in COUNTS:
            if key in before and now[key] > before[key]:
                yield f"{name} has more {key}: {now[key]:,}, and had {before[key]:,}."
