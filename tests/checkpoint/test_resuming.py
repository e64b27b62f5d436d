"""Training that is saved, killed and resumed on other layouts, against one process that never stopped."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import purescale as ps
from tests.checkpoint.helpers import (
    ROW_MESHES,
    Arrangement,
    arrangements,
    assert_same,
    simulate,
    weights,
)
from tests.helpers import swept

LAYOUTS = arrangements(ROW_MESHES, levels=(0, 1, 2, 3))


def rate(count):
    return 0.1 * 0.5**count


def optimizer(clipped=True):
    groups = ps.optim.partition(
        {r"blocks\.0\.w|scale": ps.optim.adamw(rate, weight_decay=0.5)}, ps.optim.adamw(rate)
    )
    return ps.optim.chain(ps.optim.clip_by_global_norm(0.5), groups) if clipped else groups


def loss_fn(params, x):
    hidden = torch.tanh(x @ params["embed"] @ params["blocks.0.w"].T) @ params["blocks.0.w"] * params["scale"]
    shift = params["blocks.1.w"].sin().sum() + params["experts"].square().mean() + params["frozen"].sum()
    return (hidden @ params["head"].T - shift * x).square().mean() + params["empty"].sum()


def batch(step):
    return torch.randn(15, 7, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def reference(steps):
    """The weights and Adam's state from torch.optim, by name."""
    params = {name: tensor.requires_grad_(name != "frozen") for name, tensor in weights().items()}
    decayed = [params["blocks.0.w"], params["scale"]]
    others = [x for x in params.values() if x.requires_grad and all(x is not y for y in decayed)]
    adamw = torch.optim.AdamW([{"params": decayed, "weight_decay": 0.5}, {"params": others}])
    for step in range(steps):
        adamw.zero_grad()
        loss_fn(params | {"head": params["embed"]}, batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(decayed + others, 0.5)
        for group in adamw.param_groups:
            group["lr"] = rate(step)
        adamw.step()
    moments = {
        slot: {name: adamw.state[x].get(slot, x * 0) for name, x in params.items() if x.requires_grad}
        for slot in ("exp_avg", "exp_avg_sq")
    }
    return params, moments


def start(arrangement, backend, seed=0):
    params, mesh = arrangement.lay_out(weights(seed), backend)
    return {"params": params, "state": optimizer().init(params)}, mesh


def train(tree, mesh, steps):
    grad_fn = ps.value_and_grad(loss_fn, mesh, microbatches=3)
    params, state = tree["params"], tree["state"]
    for step in steps:
        _, grads = grad_fn(params, batch(step).tensor_split(mesh.size)[mesh.rank])
        params, state = ps.step(optimizer(), params, state, grads, mesh, donate=True)
    return {"params": params, "state": state}


def assert_follows_reference(tree, mesh, steps):
    whole, (params, moments) = ps.unshard(tree, mesh), reference(steps)
    torch.testing.assert_close(dict(whole["params"]), params, rtol=1e-8, atol=1e-10)
    for slot, expected in moments.items():
        torch.testing.assert_close(dict(whole["state"][slot]), expected, rtol=1e-8, atol=1e-12)
    assert whole["state"]["step"] == steps


class Run(RuleBasedStateMachine):
    @initialize(arrangement=LAYOUTS)
    def begin(self, arrangement):
        self.folder = tempfile.TemporaryDirectory()
        self.arrangement, self.step, self.saved = arrangement, 0, set()
        self.trees = simulate(lambda backend: start(arrangement, backend)[0], arrangement.ranks)
        self.save(wait=True, keep=None, then=0)

    def on_ranks(self, change):
        def run(backend):
            mesh = backend.mesh(**dict(self.arrangement.axes))
            tree = change(mesh)
            assert_follows_reference(tree, mesh, self.step)
            return tree

        self.trees = simulate(run, self.arrangement.ranks)

    @rule(wait=st.booleans(), keep=st.sampled_from([None, 1, 2]), then=st.integers(0, 2))
    def save(self, wait, keep, then):
        """Save, and train on at once."""
        step = self.step

        def change(mesh):
            handle = ps.save(self.folder.name, self.trees[mesh.rank], mesh, step=step, keep=keep, wait=wait)
            tree = train(self.trees[mesh.rank], mesh, range(step, self.step))
            if handle:
                handle.wait()
            return tree

        self.step += then
        self.on_ranks(change)
        self.saved = set(sorted(self.saved | {step})[-keep if keep else 0 :])
        assert {path.name for path in Path(self.folder.name).iterdir()} == {f"step-{n}" for n in self.saved}

    @precondition(lambda self: self.step < 5)
    @rule()
    def take_step(self):
        self.step += 1
        self.on_ranks(lambda mesh: train(self.trees[mesh.rank], mesh, [self.step - 1]))

    @rule(arrangement=LAYOUTS, newest=st.booleans())
    def come_back_elsewhere(self, arrangement, newest):
        self.arrangement, self.step = arrangement, max(self.saved) if newest else min(self.saved)

        def change(mesh):
            like, _ = start(arrangement, mesh, seed=1)
            tree, step = ps.restore(self.folder.name, like, mesh, step=None if newest else self.step)
            assert step == self.step
            ps.checkpoint.rollback(self.folder.name, mesh, step=step)
            return tree

        self.on_ranks(change)
        self.saved = {step for step in self.saved if step <= self.step}

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=settings().max_examples // 5, stateful_step_count=8)


@pytest.mark.parametrize("zero", [0, swept(1), swept(2), 3])
def test_on_the_same_layout_a_resumed_run_is_the_same_bit_for_bit(tmp_path, zero):
    arrangement = Arrangement((("data", 4),), zero)

    def run(backend):
        tree, mesh = start(arrangement, backend)
        tree = train(tree, mesh, range(2))
        pending = ps.save(tmp_path, tree, mesh, step=2, wait=False)
        unbroken = train(tree, mesh, range(2, 4))
        pending.wait()
        resumed, _ = ps.restore(tmp_path, start(arrangement, backend, seed=1)[0], mesh)
        assert_same(train(resumed, mesh, range(2, 4)), unbroken)
        assert_follows_reference(unbroken, mesh, 4)

    simulate(run, 4)


@pytest.mark.parametrize("axes", [{"pipe": 2}, {"data": 2, "expert": 2}])
def test_state_passes_through_pipelines_experts_and_another_optimizers_chain(tmp_path, axes):
    rows, other = Arrangement((("data", 3),), 3), Arrangement(tuple(axes.items()), 1)

    def first(backend):
        tree, mesh = start(rows, backend)
        ps.save(tmp_path, train(tree, mesh, range(2)), mesh, step=2)

    def second(backend):
        params, mesh = other.lay_out(weights(1), backend)
        tree, _ = ps.restore(tmp_path, {"params": params, "state": optimizer(False).init(params)}, mesh)
        ps.save(tmp_path, tree, mesh, step=2)

    simulate(first, rows.ranks)
    simulate(second, other.ranks)
    plain, _ = ps.restore(tmp_path, {"params": weights(1), "state": ps.optim.adam().init(weights(1))})
    assert_follows_reference(plain, None, 2)
    with pytest.raises(ValueError, match=r"also has 'state\.exp_avg"):
        ps.restore(tmp_path, {"state": ps.optim.sgd(0.1).init(weights())})


def test_a_scalar_and_a_pair_on_four_ranks_under_a_tied_plain_dict(tmp_path):
    def params(value):
        pair = torch.tensor([value, 2 * value])
        return {"scalar": torch.tensor(value), "out": {"pair": pair}, "in": {"pair": pair}}

    opt = ps.optim.adam(0.1)
    moved, state = ps.step(opt, params(1.0), opt.init(params(1.0)), params(3.0))
    ps.save(tmp_path, {"params": moved, "state": state}, None, step=1)

    def run(backend):
        like = ps.shard(params(0.0), backend)
        tree, _ = ps.restore(tmp_path, {"params": like, "state": opt.init(like)}, backend)
        ps.save(tmp_path, tree, backend, step=2)

    simulate(run, 4)
    tree, _ = ps.restore(tmp_path, {"params": params(0.0), "state": opt.init(params(0.0))})
    assert_same(tree, {"params": moved, "state": state})
    assert tree["params"]["in"]["pair"] is tree["params"]["out"]["pair"]
