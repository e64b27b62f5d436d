"""Records as Markdown, and their places in the docs."""

import re
from collections.abc import Mapping
from typing import Any

from benchmarks.harness.definition import Row
from benchmarks.harness.excerpts import excerpt
from benchmarks.harness.figures import SUMMARIES, figure_rows, is_tie, summary
from benchmarks.harness.records import Record

PLACE = re.compile(r"^(<!-- benchmark: (\S+) -->\n).*?^(<!-- /benchmark -->)", re.DOTALL | re.MULTILINE)


def markdown(record: Record) -> str:
    """The caption, the table, and the command and hardware."""
    table = _table(record.table.rows)
    return f"{record.table.caption}\n\n{table}\n`{record.command}` on {record.hardware}.\n"


def filled(text: str, records: Mapping[str, Record]) -> str:
    """`text` with new tables between `<!-- benchmark: NAME -->` and `<!-- /benchmark -->`.

    NAME is a record's, one of `SUMMARIES`, or "figures" for the README's table.
    """

    def fill(place: re.Match[str]) -> str:
        opening, name, closing = place.groups()
        if name == "figures":
            body = _table(figure_rows(records))
        elif name in SUMMARIES:
            rows, hardware = summary(SUMMARIES[name], records)
            body = f"{_table(rows)}\n`python -m benchmarks run NAME` {hardware}.\n"
        else:
            body = markdown(excerpt(records[name])) if name in records else "No result is recorded.\n"
        return f"{opening}\n{body}\n{closing}"

    return PLACE.sub(fill, text)


def _table(rows: list[Row]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, *([_cell(row.get(title)) + _verdict(row, title) for title in titles] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def _verdict(row: Row, title: str) -> str:
    return ", a tie" if title == "speed ratio" and title in row and is_tie(row[title]) else ""


def _cell(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.{_decimals(value)}f}"
        case {"mean": mean, "std": std}:
            return f"{mean:,.{_decimals(mean)}f} ± {std:,.{_decimals(mean)}f}"
        case list():
            return " / ".join(map(_cell, value))
    return str(value).replace("|", r"\|")


def _decimals(value: float) -> int:
    return 3 if abs(value) < 10 else 1 if abs(value) < 100 else 0
