"""What combines, for the property and for the docs. Run as a module, it rewrites their table."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import purescale as ps
from tests.jobs.model import Block
from tests.jobs.referee import Referee
from tests.jobs.strategies import LEGS
from tests.jobs.training import train

PAGE = Path(__file__).parents[2] / "docs" / "choosing-a-layout.md"
TABLE = re.compile(r"(?<=<!-- combinations -->\n).*?(?=<!-- /combinations -->)", re.DOTALL)


def _along(axis):
    return lambda job, plan: plan.mesh.get(axis, 1) > 1


FEATURES = {
    **{f"`{axis}` axis": _along(axis) for axis in ("data", "replica", "pipe", "expert", "tensor", "context")},
    "any `tensor_plan`": lambda job, plan: plan.tensor_plan and plan.mesh["tensor"] > 1,
    "each ZeRO level": lambda job, plan: plan.zero is not None,
    "mixtures of experts": lambda job, plan: job.top_k,
    "recomputation, full or selective": lambda job, plan: plan.remat,
    "compiled blocks": lambda job, plan: plan.compile,
    "compiled mixtures": lambda job, plan: job.top_k and plan.compile is Block and any(plan.rows),
    "mixed precision": lambda job, plan: plan.compute_dtype,
    "loss scaling": lambda job, plan: job.scaled,
    "offload": lambda job, plan: plan.offload,
    "tied weights": lambda job, plan: job.tied,
    "frozen weights": lambda job, plan: job.frozen,
    "microbatches": lambda job, plan: plan.microbatches > 1,
    "uneven batches": lambda job, plan: len(set(plan.rows)) > 1,
    "a second model": lambda job, plan: job.distils,
}
_SPLITTING = "`tensor` axis", "`context` axis", "any `tensor_plan`"


class Refusal(NamedTuple):
    feature: str
    others: tuple[str, ...]
    words: str
    """Of the error."""
    reason: str


REFUSALS = [
    Refusal(
        "`expert` axis",
        _SPLITTING,
        "the expert axis does not combine",
        "Tokens are routed whole. Give its ranks to `data`, which shards experts too.",
    ),
    Refusal(
        "compiled mixtures",
        _SPLITTING,
        "cannot be compiled on the tensor and context axes",
        "Routing breaks the block's graph, and these axes compile whole blocks. Compile the other blocks.",
    ),
]


def features_of(job, plan):
    return {name for name, has in FEATURES.items() if has(job, plan)}


def refusals_of(features):
    return [x for x in REFUSALS if x.feature in features and features.intersection(x.others)]


def check(job, *plans, device="cpu"):
    """Each plan in turn obeys the law from where the last one saved, or is refused as the table says."""
    referee = Referee(job)
    with tempfile.TemporaryDirectory() as folder:
        for steps, plan in zip(LEGS, plans, strict=True):
            if plan.compile:
                torch._dynamo.reset_code_caches()  # A whole reset needs CUDA graphs, which are not emulated.
            refusals = refusals_of(features_of(job, plan))
            run = _refused if refusals else train
            found = ps.launch(
                run, job, plan, steps, folder, ranks=plan.ranks, engine="simulated", device=device
            )
            if not refusals:
                referee.follow(plan, found)
    return referee.near_ties


def _refused(backend, job, plan, *args):
    with pytest.raises(ValueError, match="|".join(x.words for x in refusals_of(features_of(job, plan)))):
        train(backend, job, plan, *args)


def table():
    free = [name for name in FEATURES if not any(name in (x.feature, *x.others) for x in REFUSALS)]
    lines = ["| these | combine with | why not |", "|---|---|---|", f"| {'; '.join(free)} | everything | |"]
    lines += [f"| {x.feature} | all but: {'; '.join(x.others)} | {x.reason} |" for x in REFUSALS]
    lines += [f"| {'; '.join(_SPLITTING)} | all but those two | |"]
    return "\n".join(["", *lines, "", ""])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
