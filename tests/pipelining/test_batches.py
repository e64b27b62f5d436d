"""Pipelines take any holder of rows, and `Microbatches`."""

import numpy as np
import pytest
import torch

import purescale as ps
from tests.gradients.holders import Slotted, nested
from tests.helpers import simulate
from tests.pipelining.helpers import assert_exact, in_one_process, layers, noise

X = noise(7, 3, seed=0)
STAGES, PARAMS = layers(2)
HOLDERS = [("tensor", "slots"), ("strings", "UserDict"), ("packed", "object"), ("jagged", "namedtuple")]


def reading(read):
    """Stages and a loss that both read their rows from the batch."""
    first = ps.Stage(lambda params, batch: STAGES[0].fn(params, {"x": read(batch)}), STAGES[0].names)
    return [first, STAGES[1]], lambda output, batch: (output - read(batch)).square().mean()


def build(mesh, read, kind="1f1b", **sizes):
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=3, **sizes)
    pipe = ps.pipeline(*reading(read), schedule, mesh)
    return pipe, ps.shard(PARAMS, mesh, placement=pipe.param_placement, zero=1)


def train(mesh, read, batches, updates=3):
    pipe, params = build(mesh, read, "ampnet", updates=updates)
    opt = ps.optim.sgd(0.0)
    return pipe.train_async(opt, params, opt.init(params), batches, weights="naive")[2]


def expected(x):
    return in_one_process(*reading(lambda x: x), PARAMS, x)


@pytest.mark.each_once
@pytest.mark.parametrize("holder", HOLDERS, ids=str)
@pytest.mark.parametrize("is_cut", [False, True])
def test_any_holder_gives_one_process_s_result(holder, is_cut):
    hold, read = nested(*holder)

    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        mine = X.split([2, 5])[mesh["data"].rank]
        batch = ps.Microbatches(map(hold, mine.split(3))) if is_cut else hold(mine)
        pipe, params = build(mesh, read)
        loss, grads = pipe.value_and_grad(params, batch)
        assert_exact((loss, dict(ps.unshard(grads, mesh))), expected(X))
        assert_exact(pipe.evaluate(params, batch), expected(X)[0])
        assert_exact(train(mesh, read, [batch] * 3), expected(X)[0].expand(3))

    simulate(run, 4)


@pytest.mark.parametrize("holder", [("tensor", "slots"), ("numpy", "object"), *HOLDERS[2:]], ids=str)
def test_different_batches_are_seen_inside_any_holder(holder):
    hold, read = nested(*holder)

    def run(backend):
        pipe, params = build(backend, read)
        batch = hold(X * torch.tensor([1, 1, 1 + backend.rank]))
        for given in (batch, ps.Microbatches([hold(X), batch])):
            with pytest.raises(ValueError, match="different batches"):
                pipe.evaluate(params, given)
        with pytest.raises(ValueError, match="different batches"):
            train(backend, read, [hold(X), batch, hold(X)])

    simulate(run, 2)


@pytest.mark.parametrize("wrap", [lambda batch: batch, lambda batch: ps.Microbatches([batch])])
def test_the_feed_copies_what_a_loader_fills_again(wrap):
    def loader():
        batch = Slotted([torch.empty_like(X), np.empty(X.shape)])
        for n in range(3):
            batch.x[0][:] = batch.x[1][:] = X * n / 2
            yield wrap(batch)

    losses = simulate(lambda backend: train(backend, lambda batch: batch.x[0] + batch.x[1], loader()), 2)
    assert_exact(losses[0], torch.stack([expected(X * n)[0] for n in range(3)]))


def test_refusals_reach_every_rank():
    def read(batch):
        return batch["x"] * len(batch.get("names", "a"))

    refusals = {
        "holds 4, but the schedule has 3.*microbatches=4": ps.Microbatches([{"x": X}] * 4),
        r"'x' has 7 rows and its 'y' has 2.*ps\.Microbatches": {"x": X, "y": X[:2]},
        r"read the batch's 'names'.*ps\.Microbatches": {"x": X, "names": list("abcdefg")},
    }

    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        pipe, params = build(mesh, read)
        for message, bad in refusals.items():
            batch = bad if mesh["data"].rank else {"x": X}
            for call in (pipe.value_and_grad, pipe.evaluate):
                with pytest.raises(ValueError, match=message):
                    call(params, batch)
            for batches in ([batch] + [{"x": X}] * 5, [{"x": X}] * 5 + [batch]):
                with pytest.raises(ValueError, match=message):
                    train(mesh, read, batches, updates=6)
        assert_exact(pipe.evaluate(params, {"x": X}), expected(X)[0])

    simulate(run, 4)


def test_a_write_to_a_held_microbatch_is_refused():
    def run(backend):
        pipe, params = build(backend, lambda batch: batch.x.mul_(2))
        pipe.evaluate(params, Slotted(X.clone()))

    with pytest.raises(ps.CollectiveError, match="microbatch was written in place"):
        simulate(run, 2)


def test_split_takes_an_example_in_any_holder():
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3).double() for _ in range(4)))
    for example in (Slotted(X), ps.Microbatches([Slotted(X)])):
        first, second = ps.split(model, stages=2, example=example, inputs=lambda batch: batch.x)
        params = ps.functional(model)[1]
        assert_exact(second.fn(params, first.fn(params, Slotted(X))), model(X))
