"""Each weight policy equals a serial replay, and what would stall the stages is refused."""

import gc
import weakref
from functools import partial

import optree
import pytest
import torch

import purescale as ps
from purescale.pipelining import WeightPolicy, versions
from purescale.schedules.simulation import global_order
from tests.helpers import simulate, swept
from tests.pipelining.helpers import assert_exact, in_one_process, joined, layers, masked_error, rows
from tests.pipelining.replay import replay

OPTIMIZERS = {
    "sgd": (ps.optim.sgd(0.1, momentum=0.9), partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "adam": (ps.optim.adam(0.05), partial(torch.optim.Adam, lr=0.05)),
}
SUITED = [
    *((policy, "sgd") for policy in ("naive", "spectrain", "predict")),
    *((policy, "adam") for policy in ("stash", "xpipe", "predict")),
]
ADAM = OPTIMIZERS["adam"][0]


def ampnet(devices, microbatches, updates):
    return ps.schedule_microbatches("ampnet", devices=devices, microbatches=microbatches, updates=updates)


def data(updates, each, seed=0):
    return [[rows(2, seed + 10 * update + index) for index in range(each)] for update in range(updates)]


def started(backend, schedule, opt=ADAM, *, tied=False, **options):
    stages, params = layers(schedule.stages, tied=tied)
    pipe = ps.pipeline(stages, masked_error, schedule, backend)
    params = ps.shard(params, backend, placement=pipe.param_placement, **options)
    return pipe, params, opt.init(params)


def train(backend, schedule, policy, name, updates, **options):
    opt = OPTIMIZERS[name][0]
    pipe, params, state = started(backend, schedule, opt, **options)
    params, _, losses = pipe.train_async(opt, params, state, map(joined, updates), weights=policy)
    return ps.unshard(params, backend), losses


def replayed(stages, policy, name, updates):
    return replay(policy, OPTIMIZERS[name][1], layers(stages)[1], updates)


def on_one_device(schedule):
    return ps.Schedule((0,) * schedule.stages, (global_order(schedule),))


@pytest.mark.parametrize(("policy", "name"), SUITED)
@pytest.mark.parametrize("sizes", [[(2, 3), (4, 1)], swept([(1, 2), (3, 2), (5, 2)])], ids=str)
def test_each_policy_equals_a_serial_replay(policy, name, sizes):
    for stages, each in sizes:
        updates = data(6 if each == 1 else 4, each)
        schedule = ampnet(stages, each, len(updates))
        found = ps.launch(train, schedule, policy, name, updates, ranks=stages, engine="simulated")
        assert_exact(found, [replayed(stages, policy, name, updates)] * stages)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("predict", {"zero": 0}),
        ("stash", {"zero": 1}),
        ("naive", {"zero": 2}),
        ("xpipe", {"zero": 2, "offload": True}),
    ],
)
def test_replicas_on_a_data_axis(policy, options):
    own = [data(4, 2, seed) for seed in (0, 1000)]
    both = [[joined(pair) for pair in zip(*update, strict=True)] for update in zip(*own, strict=True)]

    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        return train(mesh, ampnet(2, 2, 4), policy, "adam", own[mesh["data"].rank], **options)

    assert_exact(simulate(run, 4), [replayed(2, policy, "adam", both)] * 4)


@pytest.mark.parametrize("policy", ["naive", "predict"])
def test_a_written_schedule_with_split_backwards_and_several_stages_a_device(policy):
    actions = [
        action._replace(kind=kind)
        for action in global_order(ampnet(4, 2, 4))
        for kind in ("IW" if action.kind == "B" else action.kind)
    ]
    placement = (0, 1, 1, 0)
    schedule = ps.Schedule(placement, [[a for a in actions if placement[a.stage] == d] for d in range(2)])
    for found in simulate(lambda backend: train(backend, schedule, policy, "adam", data(4, 2)), 2):
        assert_exact(found, replayed(4, policy, "adam", data(4, 2)))


@pytest.mark.parametrize("policy", ["naive", "stash", "predict"])
def test_one_stage_is_synchronous_training(policy):
    stages, weights = layers(1)
    optimizer = OPTIMIZERS["adam"][1](weights.values())
    for microbatches in data(3, 2):
        for name, grad in in_one_process(stages, masked_error, weights, joined(microbatches))[1].items():
            weights[name].grad = grad
        optimizer.step()
    [(found, _)] = simulate(lambda backend: train(backend, ampnet(1, 2, 3), policy, "adam", data(3, 2)), 1)
    assert_exact(found, weights)


def test_a_policy_of_ones_own():
    spectrain = WeightPolicy(lambda at: at.stages - 1 - (at.stage + 1) // 2, lambda at: at.stage // 2)
    [found] = simulate(lambda b: train(b, on_one_device(ampnet(4, 1, 6)), spectrain, "sgd", data(6, 1)), 1)
    assert_exact(found, replayed(4, "spectrain", "sgd", data(6, 1)))


@pytest.mark.parametrize("policy", ["naive", "stash"])
def test_only_the_versions_that_are_still_needed_are_kept(policy, monkeypatch):
    schedule, memories, most = ampnet(4, 1, 7), [[] for _ in range(4)], [0] * 4

    def step(opt, params, state, grads, backend, **options):
        seen = memories[backend.rank]
        seen.append(weakref.ref(params.leaves[0].untyped_storage()))
        params, state = ps.step(opt, params, state, grads, backend, **options)
        seen.append(weakref.ref(params.leaves[0].untyped_storage()))
        most[backend.rank] = max(most[backend.rank], len({id(r()) for r in seen if r() is not None}))
        return params, state

    def run(backend):
        pipe, params, state = started(backend, schedule)
        pipe.train_async(ADAM, params, state, map(joined, data(7, 1)), weights=policy, donate=True)
        with pytest.raises(ValueError, match="consumed"):
            params.leaves[0].sum()

    monkeypatch.setattr(versions, "step", step)
    gc.disable()
    try:
        simulate(run, 4)
    finally:
        gc.enable()
    assert tuple(most) == ((1,) * 4 if policy == "naive" else ps.simulate(schedule).weight_versions)


def test_losses_are_reported_as_they_come_and_just_enough_batches_are_taken():
    def run(backend):
        pipe, params, state = started(backend, ampnet(2, 1, 8))
        taken, reports = [], []

        def batches():
            while True:
                taken.append(len(taken))
                yield rows(2, len(taken))

        report = lambda update, loss: reports.append((update, len(taken), loss))  # noqa: E731
        *_, losses = pipe.train_async(ADAM, params, state, batches(), report=report)
        assert len(taken) == 8
        assert [update for update, _, _ in reports] == list(range(8))
        assert all(count <= update + 3 for update, count, _ in reports)
        assert torch.equal(torch.stack([loss for _, _, loss in reports]), losses)

    simulate(run, 2)


def test_a_loader_may_fill_the_same_memory_again():
    def refilled():
        memory = rows(2)
        for [batch] in data(4, 1):
            yield optree.tree_map(torch.Tensor.copy_, memory, batch)

    def run(backend):
        pipe, params, state = started(backend, ampnet(2, 1, 4))
        params, _, losses = pipe.train_async(ADAM, params, state, refilled())
        return ps.unshard(params, backend), losses

    assert_exact(simulate(run, 2)[0], replayed(2, "predict", "adam", data(4, 1)))


@pytest.mark.parametrize("devices", [1, 2])
def test_the_result_saves_and_resumes(tmp_path, devices):
    schedule = ampnet(2, 2, 2) if devices == 2 else on_one_device(ampnet(2, 2, 2))
    opt = ps.optim.partition({"b.": ps.optim.sgd(0.1, momentum=0.5)}, default=ADAM)
    batches = list(map(joined, data(4, 2)))

    def run(backend):
        pipe, params, state = started(backend, schedule, opt, frozen="w0")
        like = {"params": params, "state": state}
        params, state, _ = pipe.train_async(opt, params, state, batches[:2])
        ps.save(tmp_path, {"params": params, "state": state}, backend, step=2)
        restored, _ = ps.restore(tmp_path, like, backend)
        assert restored["state"]["step"] == 2
        straight = pipe.train_async(opt, params, state, batches[2:])
        resumed = pipe.train_async(opt, restored["params"], restored["state"], batches[2:], donate=True)
        assert all(map(torch.equal, optree.tree_leaves(straight), optree.tree_leaves(resumed)))
        assert torch.equal(ps.unshard(resumed[0], backend)["w0"], layers(2)[1]["w0"])

    simulate(run, devices)


@pytest.mark.parametrize(("replicas", "kind"), [(2, list), (1, iter), (2, iter)])
def test_too_few_batches_raise_on_every_rank_and_lose_nothing(replicas, kind):
    batches = list(map(joined, data(5, 1)))

    def run(backend):
        mesh = backend.mesh(pipe=2, data=replicas)
        pipe, params, state = started(mesh, ampnet(2, 1, 5), zero=1)
        before = optree.tree_map(torch.clone, (params, state))
        with pytest.raises(ValueError, match="makes 5 updates, but there are only 3 batches"):
            pipe.train_async(ADAM, params, state, kind(batches if mesh["data"].rank else batches[:3]))
        assert all(map(torch.equal, optree.tree_leaves((params, state)), optree.tree_leaves(before)))
        params, _, losses = pipe.train_async(ADAM, params, state, batches)
        return ps.unshard(params, mesh), losses

    for found in simulate(run, 2 * replicas):
        assert_exact(found, replayed(2, "predict", "adam", data(5, 1)))


@pytest.mark.parametrize(
    ("opt", "start", "call", "message"),
    [
        (ADAM, {"tied": True}, {}, r"'tied' is tied across the stages \[0, 1\]"),
        (ps.optim.chain(ps.optim.clip_by_global_norm(1.0), ADAM), {}, {}, "no global norm.*clip_by_value"),
        (ADAM, {}, {"loss_scale": 8.0}, "cannot scale the loss"),
        (ADAM, {"zero": 3}, {}, "at zero=3"),
        (ps.optim.sgd(0.1), {}, {}, "'predict' predicts weights, but.*no direction"),
        (ADAM, {}, {"weights": "spectrain"}, "made for sgd with momentum"),
        (OPTIMIZERS["sgd"][0], {}, {"weights": "xpipe"}, "made for adam"),
        (ADAM, {}, {"weights": "pipedream"}, "must be one of naive, stash"),
        (ADAM, {}, {"weights": WeightPolicy(lambda at: -1)}, "steps from 0, but gives -1"),
    ],
)
def test_what_would_stall_or_cannot_predict_is_refused_before_the_first_step(opt, start, call, message):
    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        pipe, params, state = started(mesh, ampnet(2, 1, 2), opt, **{"zero": 1, **start})
        mesh.record.clear()
        with pytest.raises(ValueError, match=message):
            pipe.train_async(opt, params, state, [rows(2)] * 2, **call)
        assert not mesh.record

    simulate(run, 4)


def test_each_call_refuses_the_other_kind_of_schedule():
    def run(backend):
        pipe, params, state = started(backend, ps.schedule_microbatches("1f1b", devices=1, microbatches=1))
        with pytest.raises(ValueError, match=r"synchronous.*ampnet"):
            pipe.train_async(ADAM, params, state, [rows(2)])
        pipe, params, state = started(backend, ampnet(1, 2, 3))
        with pytest.raises(ValueError, match="use train_async"):
            pipe.value_and_grad(params, rows(2))
        assert_exact(
            pipe.evaluate(params, rows(5)),
            in_one_process(layers(1)[0], masked_error, layers(1)[1], rows(5))[0],
        )

    simulate(run, 1)


@pytest.mark.parametrize("weights", ["naive", "predict"])
def test_an_enclosing_autocast_sees_each_new_version(weights):
    autocast = lambda: torch.autocast("cpu", torch.bfloat16)  # noqa: E731
    torch.manual_seed(0)
    start, x = {name: torch.randn(4, 4) / 2 for name in "ab"}, torch.randn(8, 4)

    def run(backend, around_stage, around_call):
        stages = [ps.Stage(around_stage(lambda p, x, name=name: x @ p[name]), [name]) for name in "ab"]
        schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=1, updates=6)
        pipe = ps.pipeline(stages, lambda y, x: (y.float() - x).square().mean(), schedule, backend)
        params, opt = ps.shard(start, backend, placement=pipe.param_placement), ps.optim.adam(0.05)
        return around_call(pipe.train_async)(opt, params, opt.init(params), [x] * 6, weights=weights)[2]

    inside, _ = ps.launch(run, lambda fn: autocast()(fn), lambda fn: fn, ranks=2, engine="simulated")
    outside, _ = ps.launch(run, lambda fn: fn, lambda fn: autocast()(fn), ranks=2, engine="simulated")
    assert outside[-1] < 0.9 * outside[0]
    torch.testing.assert_close(outside, inside, rtol=0.05, atol=0)
