"""Tables that give one line to each of several recorded comparisons."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.harness.definition import Row
from benchmarks.harness.records import Record


class Figure(NamedTuple):
    """The first contender that the regex `ours` matches, against the fastest that `peers` does."""

    job: str
    record: str
    ours: str
    peers: str


FIGURES = [
    Figure("Level 2, 26M parameters", "zero", "purescale, level 2", "(?!purescale|floor).*"),
    Figure("Level 3, 26M parameters", "zero", "purescale, level 3", "FSDP2"),
    Figure("Level 3, distilgpt2", "distilgpt2", "purescale, level 3", "FSDP2"),
    Figure(
        "[A pipeline](docs/pipelines.md#speed-and-memory), with its own cuts and searched schedule",
        "pipelines",
        "purescale auto",
        "torch .*",
    ),
    Figure(
        "[A layer of experts](docs/experts.md#speed-and-memory), 10,240 tokens a rank",
        "moe-layer-full",
        "purescale, 10,240 tokens a rank",
        "FairScale, 10,240 .*",
    ),
]

SUMMARIES = {
    "other-models": [
        Figure("level 2, width 1024", "zero-wide", "purescale, level 2", "FairScale.*"),
        Figure("level 3, width 1024", "zero-wide", "purescale, level 3", "FSDP2"),
        Figure("level 2", "deepspeed", "purescale, level 2", "DeepSpeed, stage 2"),
        Figure("level 3", "deepspeed", "purescale, level 3", "DeepSpeed, stage 3"),
        Figure("level 3", "distilgpt2", "purescale, level 3", "FSDP2"),
        Figure("level 3, 6 layers, compiled", "llama", "purescale, level 3, compiled", "FSDP2.*"),
        Figure("level 3", "one-rank", "purescale, level 3", "plain torch"),
        Figure("level 3", "one-rank-bf16", "purescale.*", "(?!purescale).*"),
        Figure("level 3, 32 blocks of width 16, 8 tokens", "host-time", "purescale, level 3", "FSDP2"),
    ],
    "fairscale-suite": [
        Figure(
            "level 1, ResNet-101, 256 images, RMSprop", "oss-full", "purescale, level 1", "(?!purescale).*"
        ),
        Figure("4 ranks", "fsdp-full", "purescale, level 3", "FSDP2"),
        Figure("4 stages, 4 microbatches", "pipe-full", "purescale 1f1b", "torch 1f1b"),
        Figure("by layer", "offload-full", "purescale, offload by layer", "plain torch.*"),
        Figure(
            "100 linear layers of width 1000, 8 rows, SGD",
            "offload-sequential-full",
            "purescale, offload by layer",
            "plain torch.*",
        ),
        Figure("width 500", "offload-sequential", "purescale, offload by layer", "plain torch.*"),
    ],
    "experts": [
        Figure("one layer, 1,024 tokens", "moe-layer-full", "purescale, 1,024 .*", "FairScale, 1,024 .*"),
        Figure("10,240 tokens", "moe-layer-full", "purescale, 10,240 .*", "FairScale, 10,240 .*"),
        Figure("20 blocks under Adam, 1,024 tokens", "moe-full", "purescale", "FairScale"),
    ],
}


def is_tie(ratio: Mapping[str, float]) -> bool:
    """Whether a ratio is nearer to 1 than its own spread. The baseline's has no spread."""
    return abs(ratio["mean"] - 1) < ratio["std"]


def figure_rows(records: Mapping[str, Record]) -> list[Row]:
    """The README's table."""
    return [_row(figure, records[figure.record].table.rows) for figure in FIGURES]


def summary(figures: list[Figure], records: Mapping[str, Record]) -> tuple[list[Row], str]:
    """A row for each figure that is recorded, and the hardware. Rows from other machines are starred."""
    recorded = [(figure, records[figure.record]) for figure in figures if figure.record in records]
    machines = [name for name, _ in Counter(record.hardware for _, record in recorded).most_common()]
    stars = {machine: r"\*" * number for number, machine in enumerate(machines)}
    rows = []
    for figure, record in recorded:
        arguments = record.benchmark + " --full" * record.full
        job = f"`{arguments}`{stars[record.hardware]}: {figure.job}"
        rows.append(_row(figure._replace(job=job), record.table.rows))
    return rows, "; ".join(f"{stars[machine]}on {machine}" for machine in machines)


def _row(figure: Figure, rows: list[Row]) -> Row:
    ours = next(row for row in rows if re.fullmatch(figure.ours, row["contender"]))
    peers = [row for row in rows if re.fullmatch(figure.peers, row["contender"])]
    peer = max(peers, key=lambda row: row["speed ratio"]["mean"])
    mine, theirs = ours["speed ratio"], peer["speed ratio"]
    mean = mine["mean"] / theirs["mean"]
    # Both are ratios to one baseline, and their relative spreads add as independent errors do.
    std = mean * math.hypot(mine["std"] / mine["mean"], theirs["std"] / theirs["mean"])
    speed = f"{mean:.2f} ± {std:.2f}"
    peaks = [f"{max(row['peak MiB']):,}" for row in (ours, peer) if "peak MiB" in row]
    return {
        "Job": figure.job,
        "Peer": peer["contender"].partition(",")[0] + ", the fastest" * (len(peers) > 1),
        "Speed against it": f"a tie ({speed})" if is_tie({"mean": mean, "std": std}) else speed,
        "Peak memory, MiB": " against ".join(peaks),
    }
