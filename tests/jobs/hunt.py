"""Check the law on fresh examples for some minutes. A failure is printed, and the hunt goes on."""

import argparse
import random
import sys
import time
import traceback
from collections import Counter
from itertools import chain
from operator import ne

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.jobs.combinations import FEATURES, check, features_of
from tests.jobs.strategies import examples

ROUND = 40


def draw(key, count=ROUND, costly=True):
    """The examples that this seed gives."""
    drawn = []

    @seed(key)
    @settings(
        max_examples=count, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(examples(costly))
    def collect(example):
        drawn.append(example)

    collect()
    return drawn


def is_variant(example, other):
    """Hypothesis follows a new example with several that change only a few of its choices."""
    return sum(map(ne, chain(*example), chain(*other))) < 8


def main(minutes, start, device):
    torch.set_num_threads(1)
    deadline, counts, drawn = time.monotonic() + 60 * minutes, Counter(), []
    number = ROUND * random.randrange(10**6) if start is None else start
    while not counts or time.monotonic() < deadline:
        drawn = drawn if drawn and number % ROUND else draw(number // ROUND)
        job, *plans = example = drawn[number % ROUND]
        if counts and is_variant(example, drawn[number % ROUND - 1]):
            number += 1
            continue
        counts.update(["examples", *(name for plan in plans for name in features_of(job, plan))])
        try:
            check(job, *plans, device=device)
        except Exception:
            counts["failures"] += 1
            again = f"python -m tests.jobs.hunt 0 --start {number} --device {device}"
            print(again, job, *plans, traceback.format_exc(), sep="\n", flush=True)
        number += 1
    print(*(f"{counts[name]:6} {name}" for name in (*FEATURES, "examples", "failures")), sep="\n")
    return counts["failures"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--start", type=int, help="the first example's number; by default any")
    parser.add_argument("--device", default="cpu")
    sys.exit(main(**vars(parser.parse_args())))
