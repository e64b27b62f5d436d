"""A parameter that no rank's loss reached is skipped, as torch.optim skips a gradient of None."""

import copy
import io
import pickle
from collections import namedtuple
from functools import partial

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optree import tree_map
from torch import nn

import purescale as ps
from purescale.layout.unreached import marked, spans_of
from purescale.optim import adamw, chain, partition, private, rates, sgd
from purescale.trees.lags import Lags
from tests.jobs.rules import ADAMW, CLIPS, RULES, optimizer_of, rate, torch_optimizers, twins
from tests.optim.reference import close, heavy_ball, simulate

Job = namedtuple("Job", "rule clip")
SHAPES = {"tied": (3, 3), "a.w": (3, 3), "a.b": (3,), "stack": (2, 3, 3), "z.w": (3, 3), "z.b": (3,)}
NAMES = list(SHAPES)
STAGES = (("tied", "a.w", "a.b"), ("stack", "z.w", "z.b", "tied"))
RULES = RULES | {"dampened": [twins(ps.optim.sgd, torch.optim.SGD, momentum=0.9, dampening=0.5)]}

# (mesh, options of shard or None for a plain tree, schedule)
LAYOUTS = {
    "dict": ({"data": 1}, None, None),
    "Params": ({"data": 1}, None, None),
    "plain": ({"data": 2}, None, None),
    "zero0": ({"data": 2}, {"zero": 0}, None),
    "zero1": ({"replica": 2, "data": 2}, {"zero": 1}, None),
    "zero2": ({"data": 3}, {"zero": 2, "bucket_bytes": 100}, None),
    "zero3": ({"data": 2}, {"zero": 3, "units": "a|z"}, None),
    "offload": ({"data": 2}, {"zero": 3, "offload": True}, None),
    "experts": ({"expert": 2}, {"zero": 2, "experts": "stack"}, None),
    "1f1b": ({"pipe": 2, "data": 2}, {"zero": 2}, "1f1b"),
    "split": ({"pipe": 2}, {"zero": 0}, "zb_h1"),
}


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def rows(uses, step):
    """One row for each set of names. Its first values are data, and the rest say which weights it uses."""
    x = torch.randn(len(uses), 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return torch.cat([x, torch.tensor([[float(name in used) for name in NAMES] for used in uses])], dim=1)


def layers(names, params, batch):
    x, flags = batch[:, :3], batch[:, 3:]
    for name in names:
        if (flag := flags[:, NAMES.index(name), None]).any():
            w = params[name]
            term = flag * (x @ w if w.dim() == 2 else w.flatten()[:3]).tanh()
            x = x + term * (name != "stack")  # Its gradient is zero, but it is reached.
    return torch.cat([x, flags], dim=1)


def loss_of(output, batch=None):
    return ps.Mean(output[:, :3].square().sum(), len(output))


def loss_fn(params, batch):
    return loss_of(layers(STAGES[0] + STAGES[1], params, batch))


def start(layout, backend, values=None, **more):
    """The mesh, the parameters, and a function of them and the global batch."""
    axes, options, kind = LAYOUTS[layout]
    mesh, values = backend.mesh(**axes), weights() if values is None else values
    grad_fn, peers = ps.value_and_grad(loss_fn, mesh, microbatches=2), mesh.along("replica", "data", "expert")
    if kind:
        stages = [ps.Stage(partial(layers, names), names) for names in STAGES]
        pipe = ps.pipeline(stages, loss_of, ps.schedule_microbatches(kind, devices=2, microbatches=2), mesh)
        grad_fn, options = pipe.value_and_grad, options | {"placement": pipe.param_placement}
    values = ps.Params(values) if layout == "Params" else values
    params = values if options is None else ps.shard(values, mesh, **options, **more)
    return mesh, params, lambda params, batch: grad_fn(params, batch.tensor_split(peers.size)[peers.rank])[1]


def train(opt, mesh, params, state, gradient, batches, **options):
    for batch in batches:
        params, state = ps.step(opt, params, state, gradient(params, batch), mesh, **options)
    return params, state


def on_ranks(layout, fn):
    return simulate(fn, torch.Size(LAYOUTS[layout][0].values()).numel())


def by_torch(make, batches, *, clip=None, accumulate=1, frozen=lambda step: ()):
    params = {name: w.requires_grad_() for name, w in weights().items()}
    optimizers = make(list(params.values()))
    for step, batch in enumerate(batches):
        loss = loss_fn({k: p.detach() if k in frozen(step) else p for k, p in params.items()}, batch)
        (loss.total / loss.count / accumulate).backward()
        if (step + 1) % accumulate == 0:
            CLIPS[clip][1](params.values())
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate(step // accumulate)
                optimizer.step()
                optimizer.zero_grad()
    return {name: p.detach() for name, p in params.items()}, optimizers[0]


def torch_adamw(params):
    return [ADAMW[1](params)]


# Some weights are used by one rank or microbatch alone, one never, and none in every step.
USES = [
    [{"tied"}, {"a.w"}, set(), {"z.b", "stack"}],
    [{"a.b"}, {"a.b"}, {"a.w", "stack"}, {"a.b"}],
    [{"z.b"}, {"tied", "a.b"}, {"z.b"}, {"z.b"}],
    [{"tied", "a.w", "a.b", "stack", "z.b"}] * 4,
]
BATCHES = [rows(uses, step) for step, uses in enumerate(USES)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_torchs_state_in_every_layout(layout):
    (_, middle), (expected, _) = (by_torch(torch_adamw, BATCHES[:stop]) for stop in (3, 4))
    opt = partition({r".*\.w": adamw(rate)}, default=adamw(rate)) if layout == "zero3" else adamw(rate)

    def run(backend):
        mesh, params, gradient = start(layout, backend)
        params, state = train(opt, mesh, params, opt.init(params), gradient, BATCHES[:3], donate=True)
        assert ps.unshard(state, mesh)["step_lag"] == dict(zip(NAMES, [1, 1, 1, 1, 3, 1], strict=True))
        saved = ps.flatten_state(adamw(rate), params, dict(state), mesh)
        close(saved["state"], middle.state_dict()["state"])
        state = ps.unflatten_state(opt, params, saved if backend.rank == 0 else None, mesh)
        assert state["step"] == 3
        close(dict(ps.unshard(train(opt, mesh, params, state, gradient, BATCHES[3:])[0], mesh)), expected)

    on_ranks(layout, run)


@settings(max_examples=settings.default.max_examples)
@given(
    job=st.builds(Job, st.sampled_from(list(RULES)), st.sampled_from(list(CLIPS))),
    layout=st.sampled_from(list(LAYOUTS)),
    uses=st.lists(
        st.lists(st.sets(st.sampled_from(NAMES), min_size=1, max_size=2), min_size=1, max_size=4),
        min_size=2,
        max_size=4,
    ),
    donate=st.booleans(),
)
def test_any_optimizer_in_any_layout(job, layout, uses, donate):
    batches = [rows(used, step) for step, used in enumerate(uses)]
    expected, _ = by_torch(partial(torch_optimizers, job, rules=RULES), batches, clip=job.clip)
    opt = optimizer_of(job, rules=RULES)

    def run(backend):
        mesh, params, gradient = start(layout, backend)
        params, _ = train(opt, mesh, params, opt.init(params), gradient, batches, donate=donate)
        close(dict(ps.unshard(params, mesh)), expected, 1e-9)

    on_ranks(layout, run)


def in_place(a, b, p):
    a += b
    return a.mul_(0.5)


def by_lists(a, b, p):
    torch._foreach_add_([a], [b])
    return torch._foreach_div([a], 2)[0]


ACCUMULATIONS = [
    lambda a, b, p: ((a + b) / 2).minimum(torch.tensor(99.0)),
    lambda a, b, p: sum([b, a]) * torch.full_like(p, 0.5),
    lambda a, b, p: torch.stack([a, b]).mean(0).to(p),
    lambda a, b, p: torch.where(p.isfinite(), a.lerp(b, 0.5), 0).nan_to_num().clamp(-99, 99),
    lambda a, b, p: (torch.zeros_like(a) + 0.5 * copy.deepcopy(a)).add(
        pickle.loads(pickle.dumps(b)), alpha=0.5
    ),
    lambda a, b, p: torch.zeros_like(p) + a / 2 + b / 2,
    lambda a, b, p: in_place(torch.zeros_like(p).add_(a), b, p),
    lambda a, b, p: by_lists(torch.zeros_like(b) + a, b, p),
    lambda a, b, p: ((a + b).zero_() + b + a) / 2,
    in_place,
    by_lists,
]


@pytest.mark.parametrize("layout", ["dict", "zero2"])
def test_accumulated_gradients_are_unreached_only_where_all_terms_are(layout):
    batches = [BATCHES[0], BATCHES[2], BATCHES[1], BATCHES[1], BATCHES[3], BATCHES[0]]
    expected, _ = by_torch(torch_adamw, batches, accumulate=2, clip="norm")
    opt = chain(*CLIPS["norm"][0], adamw(rate))

    def run(backend):
        for mean in ACCUMULATIONS:
            mesh, params, gradient = start(layout, backend)
            state = opt.init(params)
            for pair in zip(batches[::2], batches[1::2], strict=True):
                grads = tree_map(mean, *(gradient(params, batch) for batch in pair), params)
                params, state = ps.step(opt, params, state, grads, mesh, donate=True)
            close(dict(ps.unshard(params, mesh)), expected)
            for leaf in optree.tree_leaves(grads):
                with pytest.raises(ValueError, match="consumed"):
                    leaf + 1

    on_ranks(layout, run)


@pytest.mark.parametrize("layout", ["dict", "zero1", "zero3", "1f1b"])
def test_a_sum_from_zeros_skips_what_no_term_reached_on_any_rank(layout):
    batches = [BATCHES[0], BATCHES[2], BATCHES[1], BATCHES[1], rows([NAMES] * 4, 2), BATCHES[2]]
    (expected, theirs), opt = by_torch(torch_adamw, batches, accumulate=2), adamw(rate)

    def run(backend):
        mesh, params, gradient = start(layout, backend)
        state = opt.init(params)
        for pair in zip(batches[::2], batches[1::2], strict=True):
            total = tree_map(torch.zeros_like, params)
            for batch in pair:
                total = tree_map(torch.add, total, gradient(params, batch))
            params, state = ps.step(opt, params, state, tree_map(lambda g: g / 2, total), mesh)
        close(dict(ps.unshard(params, mesh)), expected)
        close(ps.flatten_state(opt, params, state, mesh)["state"], theirs.state_dict()["state"])

    on_ranks(layout, run)


def test_ranks_whose_slice_of_a_sum_is_zero_do_not_skip_it_alone():
    def run(backend):
        params, opt = ps.shard({"a": torch.ones(2), "b": torch.ones(64)}, backend), sgd(1.0, weight_decay=0.5)
        _, grads = ps.value_and_grad(lambda p, x: (p["a"] * x).mean(), backend)(params, torch.ones(1, 2))
        extra = ps.shard({"a": torch.zeros(2), "b": torch.eye(64)[0]}, backend)
        moved, state = ps.step(opt, params, opt.init(params), tree_map(torch.add, extra, grads), backend)
        close(ps.unshard(moved, backend)["b"], 0.5 - torch.eye(64)[0])
        assert state["step_lag"] == {}

    simulate(run, 3)


def test_a_reached_zero_does_not_pass_for_an_empty_accumulator():
    grad_fn, params, opt = ps.value_and_grad(loss_fn), weights(), adamw(0.1, weight_decay=1.0)
    zero, unreached = (grad_fn(params, batch)[1] for batch in (rows([NAMES], 0), BATCHES[2]))
    moved, _ = ps.step(opt, params, opt.init(params), tree_map(torch.add, zero, unreached))
    close(moved["stack"], 0.9 * params["stack"])


@pytest.mark.parametrize("layout", ["Params", "zero2"])
def test_maths_in_place_on_the_gradients_of_frozen_parameters(layout):
    batches = [BATCHES[3], BATCHES[0]]
    expected, _ = by_torch(torch_adamw, batches, accumulate=2, frozen=lambda step: ("a.w", "a.b"))

    def run(backend):
        mesh, params, gradient = start(layout, backend, ps.Params(weights(), frozen=["a.w", "a.b"]))
        a, b = (gradient(params, batch) for batch in batches)
        sizes = [g.untyped_storage().nbytes() for g in optree.tree_leaves(a)]
        torch._foreach_add_(optree.tree_leaves(a), optree.tree_leaves(b), alpha=1)
        for g in optree.tree_leaves(a):
            g.data /= 4
            g *= 2
            g.nan_to_num_().data.clamp_(-99, 99)
        assert sizes == [g.untyped_storage().nbytes() for g in optree.tree_leaves(a)]
        close(
            optree.tree_leaves(tree_map(lambda g, p: g.zero_().add_(p), b, params)),
            optree.tree_leaves(params),
        )
        moved, _ = ps.step(adamw(rate), params, adamw(rate).init(params), a, mesh, donate=True)
        close(dict(ps.unshard(moved, mesh)), expected)

    on_ranks(layout, run)


def written_through_a_view(g, p):
    g[...].add_(p)
    return g


def written_through_data(g, p):
    g.data.add_(p)
    return g


def given_as_data(g, p):
    g.data = p.clone()
    return g


def written_through_numpy(g, p):
    g.numpy()[...] = p.numpy()
    return g * 1


@torch.inference_mode()
def written_in_inference_mode(g, p):
    return g.clone().addcmul_(p, torch.ones_like(p))


@pytest.mark.parametrize("change", [written_through_data, given_as_data])
def test_writes_through_data_are_noticed_where_no_values_can_be_read(change):
    g = marked(torch.zeros(3, device="meta"), [None])
    g.data /= 2
    g.data = g.data.clamp(-1, 1)
    assert spans_of(g) and not spans_of(change(g, torch.ones(3, device="meta")))


def test_an_unreached_gradient_can_be_any_argument():
    g = ps.value_and_grad(loss_fn)(weights(), BATCHES[0])[1]["z.w"]
    assert torch._foreach_pow(2.0, [g])[0].equal(torch.ones(3, 3))
    assert torch.stack(tensors=[g, g]).equal(torch.zeros(2, 3, 3))


def test_a_gradient_summed_by_hand_has_the_other_ranks_values():
    def run(backend):
        params, name = weights(), ("a.w", "z.w")[backend.rank]
        _, grads = ps.value_and_grad(lambda params, x: (params[name] * x).sum())(params, torch.ones(3))
        moved, _ = ps.step(sgd(1.0), params, sgd(1.0).init(params), tree_map(backend.all_reduce, grads))
        close(moved, {name: w - float(name.endswith(".w")) for name, w in params.items()})

    simulate(run, 2)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        *(torch.add, torch.Tensor.add_, torch.Tensor.copy_, lambda g, p: g.exp() * p, written_through_a_view),
        *(written_through_data, given_as_data, written_through_numpy, written_in_inference_mode),
    ],
)
def test_values_put_into_an_unreached_gradient_are_not_dropped(change, sharded):
    params = ps.shard(weights(), None) if sharded else weights()
    grads = tree_map(change, ps.value_and_grad(loss_fn)(params, BATCHES[0])[1], params)
    moved, _ = ps.step(sgd(0.5), params, sgd(0.5).init(params), grads)
    close(ps.unshard(moved, None)["z.w"], weights()["z.w"] / 2)


def test_an_unreached_gradient_stays_so_when_normalised_unsharded_or_stored():
    params, opt, file = weights(), adamw(0.1), io.BytesIO()
    grads = ps.unshard(ps.value_and_grad(loss_fn)(ps.shard(params, None), BATCHES[2])[1], None)
    torch.save(tree_map(lambda g: g / g.norm(), grads), file)
    grads = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert ps.all_finite(grads) and repr(grads["z.w"]) == repr(torch.zeros(3, 3))
    assert f"{grads['z.w'].sum():.1f}" == "0.0"
    assert opt.update(grads, opt.init(params), params)[1]["step_lag"] == {"a.w": 1, "stack": 1, "z.w": 1}


def test_gradients_of_torch_func_count_as_reached():
    params, opt = weights(), adamw(0.1, weight_decay=1.0)
    grads = torch.func.grad(lambda params: loss_fn(params, BATCHES[0]).total)(params)
    close(ps.step(opt, params, opt.init(params), grads)[0]["z.w"], 0.9 * params["z.w"])


def test_a_state_made_by_hand_needs_no_lags():
    state = {"step": torch.tensor(4), "momentum_buffer": weights()}
    grads = ps.value_and_grad(loss_fn)(weights(), BATCHES[3])[1]
    assert ps.step(sgd(0.1, 0.9), weights(), state, grads)[1]["step_lag"] == {"z.w": 1}


@pytest.mark.parametrize("layout", ["dict", "zero2", "1f1b"])
def test_a_tree_map_chooses_between_the_states_before_and_after_a_first_skip(layout, tmp_path):
    opt = partition({"a": adamw(rate)}, default=adamw(rate))

    def run(backend):
        mesh, params, gradient = start(layout, backend)
        old = params, opt.init(params)
        for batch, keep in zip([BATCHES[2], *BATCHES], [False, True, True, True, True], strict=True):
            new = train(opt, mesh, *old, gradient, [batch])
            old = tree_map(partial(torch.where, torch.tensor(not keep)), old, new)
        close(dict(ps.unshard(old[0], mesh)), by_torch(torch_adamw, BATCHES)[0])
        ps.save(tmp_path, opt.init(params), mesh, step=0)
        assert ps.restore(tmp_path, old[1], mesh)[0]["step_lag"] == {}

    on_ranks(layout, run)


def test_a_built_in_optimizer_under_per_tensor_stores_no_lags():
    opt, params = ps.optim.per_tensor(chain(heavy_ball(), adamw(0.1))), weights()
    _, state = ps.step(opt, params, opt.init(params), ps.value_and_grad(loss_fn)(params, BATCHES[3])[1])
    assert set(state) == {"", "step", "exp_avg", "exp_avg_sq"}
    assert dict(state["step"]) == {name: name != "z.w" for name in NAMES}


def momentum_by_name():
    """As `heavy_ball`, with a state that has the parameters on the outside."""

    def update(grads, state, params, *, backend=None):
        state = {k: {"v": 0.9 * state[k]["v"] + grads[k] + 0.1 * params[k]} for k in params}
        return {k: -0.1 * own["v"] for k, own in state.items()}, state

    return ps.optim.Optimizer(lambda params: {k: {"v": 0 * p} for k, p in params.items()}, update)


def momentum_in_a_list():
    """As `heavy_ball`, with a list that it writes in place."""

    def update(grads, state, params, *, backend=None):
        for v, g, p in zip(state, optree.tree_leaves(grads), optree.tree_leaves(params), strict=True):
            v.mul_(0.9).add_(g + 0.1 * p)
        return optree.tree_structure(params).unflatten([-0.1 * v for v in state]), state

    return ps.optim.Optimizer(lambda params: [0 * p for p in optree.tree_leaves(params)], update)


def momentum_in_pairs(pair=tuple):
    """As `heavy_ball`, with a pair in the place of each leaf."""

    def update(grads, state, params, *, backend=None):
        state = tree_map(lambda g, p, own: pair((0.9 * own[0] + g + 0.1 * p, g)), grads, params, state)
        return tree_map(lambda _, own: -0.1 * own[0], grads, state), state

    return ps.optim.Optimizer(lambda params: tree_map(lambda p: pair((0 * p, 0 * p)), params), update)


def test_a_count_for_each_leaf_is_refused_where_it_would_have_to_part():
    def update(grads, counts, params, *, backend=None):
        return grads, tree_map(lambda count: count + 1, counts)

    opt = ps.optim.Optimizer(lambda params: tree_map(lambda p: torch.tensor(0), params), update)

    def run(backend):
        mesh, params, gradient = start("zero1", backend)
        with pytest.raises(ValueError, match=r"a number for each leaf.*per_tensor"):
            train(opt, mesh, params, opt.init(params), gradient, BATCHES)

    on_ranks("zero1", run)


@pytest.mark.parametrize(
    ("layout", "make"),
    [(layout, partial(heavy_ball, decay=0.1)) for layout in ("dict", "zero2", "1f1b")]
    + [("plain", momentum_by_name), ("Params", momentum_by_name), ("zero2", momentum_in_a_list)]
    + [("Params", momentum_in_pairs), ("zero1", momentum_in_pairs)]
    + [("zero1", partial(momentum_in_pairs, torch.stack))],
)
def test_a_users_optimizer(layout, make):
    class AtOneRate(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = 0.1
            super().step()

    expected, _ = by_torch(lambda p: [AtOneRate(p, momentum=0.9, weight_decay=0.1)], BATCHES)
    assert_trains(make(), layout, expected)


@pytest.mark.parametrize("layout", ["dict", "zero3"])
def test_a_built_in_optimizer_inside_a_users_keeps_its_counts(layout):
    inner = adamw(rate)
    assert_trains(ps.optim.Optimizer(inner.init, inner.update), layout, by_torch(torch_adamw, BATCHES)[0])


def assert_trains(opt, layout, expected):
    def run(backend):
        mesh, params, gradient = start(layout, backend)
        params, _ = train(opt, mesh, params, opt.init(params), gradient, BATCHES, donate=True)
        close(dict(ps.unshard(params, mesh)), expected)

    on_ranks(layout, run)


@pytest.mark.parametrize("opt", [adamw(rate), partition({"a": adamw(rate)}, default=adamw(rate))], ids=repr)
def test_counts_that_only_the_device_knows(opt, monkeypatch):
    monkeypatch.setattr(rates, "on_host", lambda tensor: False)
    params = ps.shard(weights(), None)
    state, grad_fn = opt.init(params), ps.value_and_grad(loss_fn)
    for batch in BATCHES:
        for rows, when in (BATCHES[2], False), (batch, True):
            params, state = ps.step(opt, params, state, grad_fn(params, rows)[1], when=torch.tensor(when))
    close(dict(ps.unshard(params, None)), by_torch(torch_adamw, BATCHES)[0])


def test_predictions_use_each_parameters_own_count():
    opt, (moved, theirs) = adamw(rate), by_torch(torch_adamw, BATCHES)
    params = ps.shard(moved, None)
    ahead = ps.unshard(
        ps.predict_weights(
            opt, params, ps.unflatten_state(opt, params, theirs.state_dict(), step=4), steps=2
        ),
        None,
    )
    step, mean, square = theirs.state_dict()["state"][NAMES.index("a.w")].values()
    heading = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
    assert step == 3
    close(ahead["a.w"], moved["a.w"] - 2 * rate(4) * heading)


@pytest.mark.parametrize("by_file", [False, True])
def test_a_part_is_unfrozen_in_mid_run(by_file, tmp_path):
    opt, batches = adamw(rate), [BATCHES[3]] * 4
    expected, _ = by_torch(torch_adamw, batches, frozen=lambda step: ("a.w", "a.b") if step < 2 else ())

    def run(backend):
        mesh, params, gradient = start("zero3", backend, frozen="a")
        params, state = train(opt, mesh, params, opt.init(params), gradient, batches[:2])
        ps.save(tmp_path, {"params": params, "state": state}, mesh, step=2)
        saved = ps.flatten_state(opt, params, state, mesh)
        mesh, params, gradient = start("zero3", backend, ps.unshard(params, mesh))
        if by_file:
            state = ps.restore(tmp_path, {"state": opt.init(params)}, mesh)[0]["state"]
        else:
            state = ps.unflatten_state(opt, params, saved, mesh)
        close(dict(ps.unshard(train(opt, mesh, params, state, gradient, batches[2:])[0], mesh)), expected)

    on_ranks("zero3", run)


def adagrad(start):
    def update(grads, state, params, *, backend=None):
        total = tree_map(lambda total, g: total + g * g, state["sum"], grads)
        return tree_map(lambda g, total: -0.1 * g / total.sqrt(), grads, total), {"sum": total}

    return ps.optim.Optimizer(lambda params: {"sum": tree_map(start, params)}, update)


@pytest.mark.parametrize(
    ("layout", "wrap"), [("Params", chain), ("1f1b", chain), ("zero2", ps.optim.per_tensor)]
)
def test_a_part_is_unfrozen_under_a_users_optimizer(layout, wrap, tmp_path):
    class AtOneRate(torch.optim.Adagrad):
        def step(self):
            self.param_groups[0]["lr"] = 0.1
            super().step()

    opt, batches = wrap(adagrad(partial(torch.full_like, fill_value=0.5))), [BATCHES[3]] * 2
    make = partial(AtOneRate, initial_accumulator_value=0.5, eps=0)
    expected, _ = by_torch(lambda p: [make(p)], batches, frozen=lambda step: () if step else ("a.w", "a.b"))

    def run(backend):
        mesh, params, gradient = start(layout, backend, ps.Params(weights(), frozen=["a.w", "a.b"]))
        ps.save(tmp_path, train(opt, mesh, params, opt.init(params), gradient, batches[:1]), mesh, step=1)
        mesh, params, gradient = start(layout, backend)
        for state in adagrad(torch.abs).init(params), tree_map(torch.clone, opt.init(params)):
            with pytest.raises(ValueError, match=r"it has no '1.sum.a"):
                ps.restore(tmp_path, (params, state), mesh)
        tree, _ = ps.restore(tmp_path, (params, opt.init(params)), mesh)
        close(dict(ps.unshard(train(opt, mesh, *tree, gradient, batches[1:])[0], mesh)), expected)

    on_ranks(layout, run)


def test_a_built_in_optimizer_inside_a_users_counts_an_unfrozen_part_from_zero():
    inner = adamw(0.1)
    opt, both = ps.optim.Optimizer(inner.init, inner.update), {"a": torch.ones(2), "b": torch.ones(2)}
    first = {"a": both["a"]}
    saved = ps.flatten_state(opt, first, ps.step(opt, first, opt.init(first), first)[1])
    saved["param_groups"][0]["params"].append(1)
    state = ps.unflatten_state(opt, both, saved)
    assert state["step"] == 1 and state["step_lag"] == {"b": 1}


def test_a_collective_of_torchs_leaves_no_gradient_unreached():
    def run(backend):
        g = marked(torch.zeros(3), [None])
        torch.distributed.all_reduce(g)  # The values cannot tell: another rank's may be a true zero.
        return spans_of(g)

    assert not any(ps.launch(run, ranks=2))


def test_counts_pass_through_checkpoints_into_any_layout(tmp_path):
    opt = chain(*CLIPS["norm"][0], partition({"a": adamw(rate)}, default=adamw(rate)))

    def run(backend, layout, step):
        mesh, params, gradient = start(layout, backend)
        tree = params, opt.init(params)
        tree = ps.restore(tmp_path, tree, mesh, donate=True)[0] if step else tree
        tree = train(opt, mesh, *tree, gradient, BATCHES[step : step + 1], donate=True)
        ps.save(tmp_path, tree, mesh, step=step + 1, keep=1)
        return dict(ps.unshard(tree[0], mesh))

    for step, layout in enumerate(["zero2", "1f1b", "dict", "experts"]):
        found = on_ranks(layout, partial(run, layout=layout, step=step))
    close(found[0], by_torch(torch_adamw, BATCHES, clip="norm")[0])
    assert ps.checkpoint.contents(tmp_path)["1.step_lag.z.w"] == 4


@pytest.mark.parametrize("devices", [1, 2])
def test_asynchronous_stages_skip_and_count_for_themselves(devices):
    """The second stage is never stale, and the first is only ever used in one update."""
    uses = [[{"a.w", "z.w"}], [{"z.b"}], [{"z.w"}], [{"z.w", "z.b"}]]
    batches, opt = [rows(used, step) for step, used in enumerate(uses)], adamw(rate)
    expected, theirs = by_torch(torch_adamw, batches)

    def run(backend):
        stages = [ps.Stage(partial(layers, names), names) for names in (STAGES[0], STAGES[1][:-1])]
        schedule = ps.schedule_microbatches("ampnet", devices=2, microbatches=1, updates=4)
        if devices == 1:
            order = [
                a
                for m in range(4)
                for a in (("F", 0, m), ("F", 1, m), ("B", 1, m), ("B", 0, m), ("U", 0, m), ("U", 1, m))
            ]
            schedule = ps.Schedule((0, 0), [[ps.Action(*a) for a in order]])
        pipe = ps.pipeline(stages, loss_of, schedule, backend)
        params = ps.shard(weights(), backend, placement=pipe.param_placement)
        params, state, _ = pipe.train_async(opt, params, opt.init(params), batches, weights="naive")
        close(dict(ps.unshard(params, backend)), expected)
        close(ps.flatten_state(opt, params, state, backend)["state"], theirs.state_dict()["state"])

    simulate(run, devices)


def test_only_a_change_of_unused_parameters_sends_one_more_message_and_kernels_stay_fused(monkeypatch):
    calls, kernel = [], private.fused_adamw_
    monkeypatch.setattr(private, "fused_adamw_", lambda *a, **kw: (calls.append(kw), kernel(*a, **kw)))

    def run(backend):
        mesh, params, gradient = start("zero0", backend)
        opt, sent = adamw(), []
        state = opt.init(params)
        for names in (NAMES, NAMES, NAMES[1:], NAMES[1:]):
            before = len(backend.record)
            params, state = train(opt, mesh, params, state, gradient, [rows([names] * 4, 0)])
            sent.append(sum(e.phase == "start" and "reached" in e.label for e in backend.record[before:]))
        assert sent == [0, 0, 1, 0]

    on_ranks("zero0", run)
    assert len(calls) == 2 * 4


def test_heads_of_a_module_on_real_processes():
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("body", "0", "1")})
    x, tasks = torch.randn(4, 3), "0100"

    def head_loss(params, batch):
        x, task = batch
        for name in ("body", task):
            x = nn.functional.linear(x, params[f"{name}.weight"], params[f"{name}.bias"]).tanh()
        return x.square().mean()

    def run(backend):
        params, opt = ps.shard(ps.functional(model)[1], backend, zero=3), adamw(0.1)
        state, grad_fn = opt.init(params), ps.value_and_grad(head_loss, backend)
        for task in tasks:
            _, grads = grad_fn(params, (x.chunk(2)[backend.rank], task))
            params, state = ps.step(opt, params, state, grads, backend, donate=True)
        return dict(ps.unshard(params, backend))

    found, theirs = ps.launch(run, ranks=2), torch.optim.AdamW(model.parameters(), 0.1)
    for task in tasks:
        theirs.zero_grad()
        head_loss(dict(model.named_parameters()), (x, task)).backward()
        theirs.step()
    close(found, [dict(model.state_dict())] * 2)


def test_a_parameter_that_is_ahead_of_the_count_stays_so_when_another_is_skipped():
    lags = Lags(("ahead", "skipped")).holding({"ahead": -2}).plus(frozenset({"skipped"}))
    assert dict(lags) == {"ahead": -2, "skipped": 1}
