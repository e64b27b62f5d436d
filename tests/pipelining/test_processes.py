"""Pipelines on real processes. Each imports this file, so it leaves out transformers."""

import time

import pytest
import torch
import torch.nn.functional as F

import purescale as ps
from tests.pipelining.helpers import assert_exact, in_one_process, joined, layers, masked_error, rows
from tests.pipelining.replay import replay

ADAM = ps.optim.adam(0.05)


def every_kind(backend, kinds=ps.schedules.KINDS):
    for kind in (kind for kind in kinds if kind != "ampnet"):
        schedule = ps.schedule_microbatches(kind, devices=2, microbatches=3)
        stages, params = layers(schedule.stages, tied=True)
        pipe = ps.pipeline(stages, masked_error, schedule, backend)
        placed = ps.shard(params, backend, placement=pipe.param_placement)
        for batch in (rows(8), rows(5), rows(1000)):
            loss, grads = pipe.value_and_grad(placed, batch)
            assert_exact(
                (loss, ps.unshard(grads, backend)), in_one_process(stages, masked_error, params, batch)
            )


def every_policy(backend):
    stages, params = layers(2)
    updates = [[rows(2, 10 * update + index) for index in range(2)] for update in range(5)]
    schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=2, updates=5)
    pipe = ps.pipeline(stages, masked_error, schedule, backend)
    placed = ps.shard(params, backend, placement=pipe.param_placement)

    def stall(update, _):
        time.sleep(0.01 * (update % 2 == backend.rank))  # The result must not depend on who is late.

    for policy in ("naive", "stash", "spectrain", "xpipe", "predict"):
        opt, theirs = ADAM, lambda weights: torch.optim.Adam(weights, lr=0.05)
        if policy == "spectrain":
            opt, theirs = ps.optim.sgd(0.1, momentum=0.9), lambda weights: torch.optim.SGD(weights, 0.1, 0.9)
        moved, _, losses = pipe.train_async(
            opt, placed, opt.init(placed), map(joined, updates), weights=policy, report=stall
        )
        assert_exact((ps.unshard(moved, backend), losses), replay(policy, theirs, params, updates))


def language_model():
    torch.manual_seed(0)
    return ps.models.language_model(vocabulary=13, width=8, layers=3).double()


def token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())


def tokens(step):
    return torch.randint(13, (6, 4), generator=torch.Generator().manual_seed(step))


def train(grad_fn, params, state, batches, backend):
    losses = []
    for batch in batches:
        loss, grads = grad_fn(params, batch)
        params, state = ps.step(ADAM, params, state, grads, backend)
        losses.append(loss)
    return params, state, losses


def save_under_zb_v(backend, folder):
    model, schedule = language_model(), ps.schedule_microbatches("zb_v", devices=2, microbatches=3)
    pipe = ps.pipeline(ps.split(model, at=[r"blocks\.[12]", "head"]), token_loss, schedule, backend)
    params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
    params, state, _ = train(pipe.value_and_grad, params, ADAM.init(params), map(tokens, (0, 1)), backend)
    ps.save(folder, {"params": params, "state": state}, backend, step=2)
    return ps.flatten_state(ADAM, params, state, backend)


def test_every_kind_and_policy_and_a_run_that_goes_on_at_level_3(tmp_path):
    def first(backend):
        every_kind(backend)
        every_policy(backend)
        return save_under_zb_v(backend, tmp_path)

    def go_on(backend):
        apply, params = ps.functional(language_model())
        params = ps.shard(params, backend, zero=3)
        tree, _ = ps.restore(tmp_path, {"params": params, "state": ADAM.init(params)}, backend)
        grad_fn = ps.value_and_grad(lambda params, x: token_loss(apply(params, x), x), backend)
        batches = [tokens(step).chunk(3)[backend.rank] for step in (2, 3)]
        return train(grad_fn, tree["params"], tree["state"], batches, backend)[2]

    flattened = ps.launch(first, ranks=2, timeout=120)[0]
    model, losses = language_model(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(4):
        if step == 2:
            torch.testing.assert_close(flattened["state"], optimizer.state_dict()["state"], check_dtype=False)
        optimizer.zero_grad()
        losses.append(token_loss(model(tokens(step)), tokens(step)))
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(ps.launch(go_on, ranks=3, engine="simulated")[0], losses[2:])


def test_over_gloo_an_error_in_a_stage_names_it_and_ends_every_rank():
    def run(backend):
        every_kind(backend, ["1f1b", "dualpipe_v"])
        stages, params = layers(2)
        stages[1] = ps.Stage(lambda p, x: x.view(2, 3), stages[1].names)
        pipe = ps.pipeline(
            stages, masked_error, ps.schedule_microbatches("1f1b", devices=2, microbatches=3), backend
        )
        pipe.value_and_grad(ps.shard(params, backend, placement=pipe.param_placement), rows(5))

    with pytest.raises(
        ps.CollectiveError, match=r"(?s)rank 1 raised RuntimeError.*F\(stage 1, microbatch 2\)"
    ):
        ps.launch(run, ranks=2, timeout=120, shared_memory=False)
