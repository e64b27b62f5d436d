"""Everything with everything: any job, trained one way, saved, and resumed another way, obeys the law.

`make hunt` tries fresh examples, and costly ones too.
"""

from itertools import combinations

import pytest
import torch
from hypothesis import Phase, given, settings

import purescale as ps
from tests.jobs import Block, Job, Plan
from tests.jobs.combinations import FEATURES, PAGE, REFUSALS, TABLE, check, features_of, refusals_of, table
from tests.jobs.hunt import draw
from tests.jobs.strategies import KINDS, examples


# Shrinking would take minutes.
@settings(phases=[Phase.generate], max_examples=10)
@given(examples(costly=False))
def test_everything_with_everything(example):
    check(*example)


@pytest.mark.parametrize("axis", ["tensor", "context"])
@pytest.mark.parametrize("number", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_each_refusal_is_raised_on_every_rank(number, axis):
    plans = [Plan({"expert": 2, axis: 2}, (1, 2)), Plan({axis: 2}, (2,), compile=Block)]
    job, plan = Job(top_k=1), plans[number]
    assert refusals_of(features_of(job, plan)) == [REFUSALS[number]]
    check(job, plan, Plan({"data": 1}, (1,)))


def test_each_synchronous_kind_is_drawn():
    assert {*KINDS, "ampnet"} == set(ps.schedules.KINDS)


def test_the_docs_say_what_combines():
    assert TABLE.search(PAGE.read_text())[0] == table()


@pytest.mark.exhaustive
def test_each_pair_of_features_is_drawn():
    drawn = [features_of(job, plan) for job, *plans in draw(0, 1000) for plan in plans]
    assert [pair for pair in combinations(FEATURES, 2) if not any(x.issuperset(pair) for x in drawn)] == []


def test_all_ranks_gather_a_bias_that_only_one_adds():
    plan = Plan({"tensor": 4}, (5,), zero=1, offload=True, bucket_bytes=300, remat=r"\d\.inner")
    plan = plan._replace(remat_policy="selective", compute_dtype=torch.float16)
    check(Job(chained=False, heads=3, frozen=r"(0|5)\.weight"), Plan({"data": 1}, (1,)), plan)


def test_a_compiled_block_that_recomputes_a_microbatch_with_no_rows():
    plan = Plan({"context": 2, "replica": 2, "expert": 1}, (1, 0), remat=r"\d\.inner", compile="1")
    check(Job(), plan, Plan({"data": 1}, (1,)))


def test_ranks_that_watch_a_backward_pass_gather_no_more_than_others():
    schedule = ps.schedule_microbatches("gpipe", devices=1, microbatches=3)
    plan = Plan({"tensor": 4, "pipe": 1, "expert": 1}, (1,), schedule=schedule, microbatches=3, remat=Block)
    plan = plan._replace(spread_experts=False, tensor_plan={r"4.*experts\.down\.weight": ps.Split(1)})
    check(Job(top_k=2), plan, Plan({"data": 1}, (1,)))
