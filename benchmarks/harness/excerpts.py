"""What the docs show of each record. `run` prints all of it."""

import re
from dataclasses import replace
from typing import NamedTuple

from benchmarks.harness.definition import Table
from benchmarks.harness.records import Record


class Excerpt(NamedTuple):
    """Regexes for a row's name and for the titles of its other columns, and the caption's sentences."""

    rows: str = ".*"
    columns: str = "(?!(step, ms|.* a second|loss)$).*"
    sentences: int | None = None


EXCERPTS = {
    "asynchronous": Excerpt(".*AdamW", "speed ratio|peak MiB", sentences=2),
    "asynchronous-full": Excerpt(".* (naive|spectrain|xpipe),.*", "speed ratio|peak MiB", sentences=4),
    "checkpoint": Excerpt("[^,]*", "background stall, s|save, s|restore from disk, s"),
    "collectives": Excerpt("reduce-scatter|all-.*", "shared memory|over gloo|gloo's own collective"),
    "first-choice": Excerpt("(data=2, level 1|tensor=2, level 0), microbatches=1, remat none", ".*, ms"),
    "pipelines": Excerpt("(torch|purescale) .*", sentences=2),
    "scaling": Excerpt(columns="set-up|step"),
    "schedule-search": Excerpt(columns="worst over the bound|makespan against the peer"),
    "schedule-speed": Excerpt("`(1f1b|zb_v)`.* 1,024 .*", "seconds"),
    "simulator": Excerpt(columns=".*, ms"),
    "split-backward": Excerpt(columns=".*, ms"),
    "staleness": Excerpt(columns="weights|loss, 8 stages", sentences=1),
}


def excerpt(record: Record) -> Record:
    """By default all but a comparison's absolute times and losses. Of peaks, the fullest rank's."""
    wanted = EXCERPTS.get(record.benchmark + "-full" * record.full, Excerpt())
    rows = []
    for row in record.table.rows:
        first, *others = row
        if re.fullmatch(wanted.rows, str(row[first])):
            titles = [first, *(title for title in others if re.fullmatch(wanted.columns, title))]
            rows.append({title: max(row[title]) if title == "peak MiB" else row[title] for title in titles})
    caption = " ".join(re.split(r"(?<=\.) ", record.table.caption)[: wanted.sentences])
    return replace(record, table=Table(caption, rows))
