"""Calls that nest, or that a rank leaves halfway."""

from contextlib import suppress

import optree
import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from purescale.comm.group import DONE, Group
from purescale.zero.ordering import CallOrder
from tests.gradients.helpers import each_level
from tests.helpers import simulate

TREE = {"h": [{"w": w} for w in torch.randn(4, 3, 3, dtype=torch.float64)]}
X = torch.randn(6, 3, dtype=torch.float64)


def model(params, x, *, fails_at=None):
    for index, block in enumerate(params["h"]):
        x = (x @ block["w"]).tanh()
        if index == fails_at:
            raise MemoryError
    return x


def fail_then_retry(backend, fails_at, **level):
    params, x = ps.shard(TREE, backend, **level), X.chunk(2)[backend.rank]
    loss_fn = lambda p, batch: model(p, batch[0], fails_at=batch[1]).mean()  # noqa: E731
    grad_fn = ps.value_and_grad(loss_fn, backend)
    grad_fn(params, (x, None))
    if fails_at is not None:
        with suppress(MemoryError):
            grad_fn(params, (x, fails_at))
    return grad_fn(params, (x, None))[1]


@each_level
def test_ranks_that_fail_at_one_place_may_try_again(level):
    results = simulate(lambda backend: ps.unshard(fail_then_retry(backend, 1, **level), backend), 2)
    assert_close(results[0], torch.func.grad(lambda p: model(p, X).mean())(TREE))


def test_ranks_out_of_step_raise_even_if_the_transport_cannot_tell(monkeypatch):
    gather, reduce = Group.all_gather, Group.all_reduce

    def unchecked(group, flat, *, label=""):
        return DONE if label.startswith("gather h") else gather(group, flat, label=label)

    def without_first_vote(group, flat, op, *, label=""):
        return DONE if label == "microbatches" else reduce(group, flat, op, label=label)

    monkeypatch.setattr(Group, "all_gather", unchecked)
    monkeypatch.setattr(Group, "all_reduce", without_first_vote)
    with monkeypatch.context() as patch, pytest.raises(ps.CollectiveError, match="out of step"):
        patch.setattr(CallOrder, "expect", lambda *_: None)  # As in a call that is not steady.
        simulate(lambda backend: fail_then_retry(backend, [None, 1][backend.rank]), 2)

    def steady_calls_that_differ(backend):
        params = ps.shard(TREE, backend)
        losses = [lambda p, x, n=n: model({"h": p["h"][:n]}, x).mean() for n in (2, 4)]
        evaluations = [ps.evaluate(loss_fn, backend) for loss_fn in losses]
        for evaluate in (*evaluations, *evaluations, evaluations[backend.rank]):
            evaluate(params, X)

    with pytest.raises(ps.CollectiveError, match="out of step"):
        simulate(steady_calls_that_differ, 2)


@each_level
def test_a_sharded_teacher_inside_the_loss(level):
    def run(backend):
        teacher, teach = ps.shard(halved, backend, **level), ps.with_weights(model, backend)
        grad_fn = ps.value_and_grad(
            lambda p, x: (model(p, x) - teach(teacher, x)).square().mean(), backend, run_empty=True
        )
        student = ps.shard(TREE, backend, **level)
        return ps.unshard([grad_fn(student, X.tensor_split([n])[backend.rank])[1] for n in (2, 0)], backend)

    halved = optree.tree_map(lambda w: w / 2, TREE)
    expected = torch.func.grad(lambda p: (model(p, X) - model(halved, X)).square().mean())(TREE)
    assert_close(simulate(run, 2)[0], [expected] * 2)
