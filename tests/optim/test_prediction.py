"""`predict_weights`, and stepping one pipeline stage at a time."""

import optree
import pytest
import torch

import purescale as ps
from purescale.optim import adam, adamw, chain, clip_by_global_norm, clip_by_value, partition, per_tensor, sgd
from purescale.optim.trees import part, with_parts
from purescale.pipelining.policies import couples_stages, families
from purescale.pipelining.versions import for_stages, join_states, take_state
from tests.optim.reference import Torch, close, copy, heavy_ball, on_layout, tensors, train
from tests.optim.test_combinations import halve
from tests.optim.test_whole import factored


@pytest.mark.parametrize("layout", ["plain", "offload", "pipeline"])
def test_prediction_follows_each_groups_direction_at_its_next_rate(layout):
    rate = ps.optim.cosine_decay(0.1, 4)
    groups = {"z.bias": sgd(0.2, momentum=0.9), "m": per_tensor(heavy_ball(0.2))}
    opt = chain(halve(), partition(groups, default=chain(adamw(rate, weight_decay=0.5), clip_by_value(9))))

    def halved(params):
        for param in params:
            param.grad /= 2

    adams = Torch(lambda p: torch.optim.AdamW(p.values(), weight_decay=0.5)).train(
        [1, 2], clip=halved, rate=rate
    )
    balls = Torch(lambda p: torch.optim.SGD(p.values(), 0.2, 0.9)).train([1, 2], clip=halved)
    directions, expected = {"scale": torch.zeros(())}, {"scale": tensors(0)["scale"]}
    for path in ("z.weight", "a.weight"):
        m, v = adams.slot("exp_avg")[path], adams.slot("exp_avg_sq")[path]
        directions[path] = m / (1 - 0.9**2) / ((v / (1 - 0.999**2)).sqrt() + 1e-8)
        expected[path] = adams.weights[path] - 3 * rate(2) * directions[path]
    for path in ("z.bias", "m.stack"):
        directions[path] = balls.slot("momentum_buffer")[path]
        expected[path] = balls.weights[path] - 3 * 0.2 * directions[path]

    def run(place, backend):
        at_start = ps.predict_weights(opt, *train(opt, place, backend, []), backend, steps=5)
        params, state = train(opt, place, backend, [1, 2], frozen=["scale"])
        before = copy((params, state))
        predicted = ps.predict_weights(opt, params, state, backend, steps=3)
        close(optree.tree_leaves((params, state)), optree.tree_leaves(before), 0)
        direction = opt.direction(state, params, backend=backend)
        ps.step(opt, params, state, place(tensors(3), ["scale"]), backend, donate=True)
        return [dict(tree) for tree in ps.unshard((at_start, predicted, direction), backend)]

    for result in on_layout(layout, run):
        close(result, [tensors(0), expected, directions])


@pytest.mark.parametrize(
    "opt",
    [
        ps.optim.muon(0.1, weight_decay=0, nesterov=False),
        ps.optim.rmsprop(momentum=0.9),
        adam(0.1, amsgrad=True),
        ps.optim.lamb(1e-8),  # So small that the trust ratio has not changed since the step.
    ],
    ids=repr,
)
def test_one_predicted_step_repeats_the_last(opt):
    shapes = {"z.weight": (5, 3), "a.weight": (3, 7)}

    def run(place, backend):
        last, _ = train(opt, place, backend, [1], shapes=shapes)
        params, state = train(opt, place, backend, [1, 2], shapes=shapes)
        return ps.unshard((last, params, ps.predict_weights(opt, params, state, backend, steps=1)), backend)

    for last, params, predicted in on_layout("zero2", run):
        for path in shapes:
            torch.testing.assert_close(
                predicted[path] - params[path], params[path] - last[path], rtol=1e-4, atol=0
            )


def test_prediction_under_transforms():
    opt = sgd(0.1, momentum=0.9)

    def total(weight, buffer):
        return ps.predict_weights(opt, [weight], opt.init([weight]) | {"momentum_buffer": [buffer]}, steps=2)[
            0
        ].sum()

    ones = torch.ones(4, 3)
    close(torch.func.vmap(torch.func.grad(total, argnums=(0, 1)))(ones, ones), (ones, -0.2 * ones))


@pytest.mark.parametrize(
    "opt",
    [sgd(), ps.optim.rmsprop(), clip_by_value(1), chain(adam(), halve()), partition({"z": adam()}, sgd())],
    ids=repr,
)
def test_no_direction(opt):
    assert opt.direction is None and not families(opt)
    with pytest.raises(ValueError, match="no direction"):
        ps.predict_weights(opt, tensors(0), opt.init(tensors(0)), steps=1)


def test_what_a_pipeline_asks_of_an_optimizer():
    mixed = partition({"z": sgd(momentum=0.9, dampening=0.5), "a": heavy_ball()}, default=ps.optim.nadam())
    assert families(chain(clip_by_value(1), mixed)) == {"momentum", "other", "adam"}
    assert couples_stages(partition({"z": chain(clip_by_global_norm(1), adam())}, default=adam()))
    assert not couples_stages(chain(per_tensor(clip_by_global_norm(1)), clip_by_value(1), mixed))


@pytest.mark.parametrize("layout", ["plain", "pipeline"])
def test_stage_by_stage_equals_the_whole(layout):
    groups = {"z.weight": ps.optim.muon(), "a": per_tensor(factored()), "m": ps.optim.lamb()}
    opt = partition(groups, default=adamw(ps.optim.cosine_decay(0.1, 4)))
    stages = [frozenset(paths) for paths in (["z.weight", "z.bias"], [], ["a.weight", "m.stack"], ["scale"])]

    def run(place, backend):
        params, state = train(opt, place, backend, [1], frozen=["z.bias"])
        by_stage, parts = for_stages(opt, params), []
        grads = [place(tensors(seed), ["z.bias"]) for seed in (2, 3)]
        for paths in stages:
            own = optree.tree_map(torch.Tensor.detach, part(params, paths))
            own_state = take_state(opt, params, state, paths)
            for tree in grads:
                own_grads = copy(part(tree, paths))
                own, own_state = ps.step(by_stage, own, own_state, own_grads, backend, donate=True)
            parts.append((own, own_state))
        joined = (
            with_parts(params, [own for own, _ in parts]),
            join_states(opt, params, state, [own_state for _, own_state in parts]),
        )
        expected = train(opt, place, backend, [2, 3], start=copy((params, state)), frozen=["z.bias"])
        assert optree.tree_structure(joined) == optree.tree_structure(expected)
        close(optree.tree_leaves(joined), optree.tree_leaves(expected))

    on_layout(layout, run)
