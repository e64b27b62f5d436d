"""A user's own optimizer on slices is right or refused; so is a condition that differs by rank."""

import math
import random

import numpy as np
import pytest
import torch
from optree import tree_leaves, tree_map
from torch.nn import functional as F

import purescale as ps
from purescale.optim import Optimizer, per_tensor, sgd
from tests.optim.reference import close, on_layout, simulate, tensors, train


def stateless(fn):
    def update(grads, state, params, *, backend=None):
        return tree_map(fn, grads, params), state

    return Optimizer(lambda params: (), update)


def without_its_first_row(g, p):
    g = g.clone()
    g[:1] = 0
    return g


def normalised_in_a_buffer(g, p):
    buffer = torch.empty(g.shape)
    buffer[:] = g
    return buffer / buffer.norm()


WHOLE = [
    without_its_first_row,
    normalised_in_a_buffer,
    lambda g, p: g / math.prod(p.shape),
    lambda g, p: g / max(p.shape),
    lambda g, p: g * max(p.shape) ** -0.5,
    lambda g, p: g / torch._foreach_norm(torch._foreach_add([torch.ones(g.shape)], [g]))[0],
    lambda g, p: g / g.norm(),
    lambda g, p: g - torch.mean(g),
    lambda g, p: g / (g * g).sum(-1, keepdim=True).sqrt(),
    lambda g, p: F.normalize(g, dim=-1),
    lambda g, p: g.cumsum(-1),
    lambda g, p: g.gather(-1, (g > 0).long()),
    lambda g, p: F.softmin(g, -1),
    lambda g, p: (g.t() * 2).t(),
    lambda g, p: g / torch._foreach_norm(torch._foreach_mul([g], 2))[0],
    lambda g, p: g + p * (p.ndim > 1),
    lambda g, p: g + p * (len(p.shape) > 1),
    lambda g, p: g / p.numel(),
    lambda g, p: g / len(p),
    lambda g, p: g * (g.shape == (5, 3)),
    lambda g, p: g * (g.shape != ()),
    lambda g, p: g * (torch.Size([5, 3]) == g.shape),
    lambda g, p: g * {(5, 3): 2}.get(g.shape, 1),
    lambda g, p: g * (max(g.shape) > 4),
    lambda g, p: g / np.sqrt(np.prod(g.shape)),
    lambda g, p: torch.from_numpy(np.random.default_rng(0).normal(size=g.shape)).view(g.shape),
    lambda g, p: g / max(p.size()[-1:], default=1),
    lambda g, p: g / float(np.linalg.norm(g.numpy())),
    lambda g, p: g * g[g > -99].std().nan_to_num(),
]


@pytest.mark.parametrize("fn", WHOLE)
def test_maths_on_whole_tensors_is_refused_on_every_rank_and_right_under_per_tensor(fn):
    shapes = {"w": (5, 3), "b": (4,)}

    def run(place, backend):
        with pytest.raises(
            ValueError, match=r"stateless's update is not elementwise.*'[wb]'.*per_tensor\(opt\)"
        ):
            train(stateless(fn), place, backend, [1], shapes=shapes)
        return ps.unshard(train(per_tensor(stateless(fn)), place, backend, [1], shapes=shapes)[0], backend)

    expected = {name: p + fn(tensors(1, shapes)[name], p) for name, p in tensors(0, shapes).items()}
    close(dict(on_layout("zero2", run)[0]), expected)


def by_mask(g, p):
    update = torch.zeros(g.shape)
    update[g > 0] = -g[g > 0]
    return update


@pytest.mark.parametrize(
    "fn",
    [
        by_mask,
        lambda g, p: torch.full(torch.Size(g.shape), 0.5) * (tuple(g.shape) == tuple(p.shape)),
        lambda g, p: g * (g.shape == p.shape) * (torch.zeros(2, *g.shape)[0].shape == g.shape) * np.sqrt(2),
        lambda g, p: torch._foreach_pow(2.0, [g])[0],
        lambda g, p: torch.stack([g, p]).amax(0) * g.new_tensor(2.0) + torch.tensor(1.0).to(g),
        lambda g, p: torch._foreach_addcmul([g.float().double()], [p], [p.view(-1).view_as(p)])[0],
        lambda g, p: torch.ones(*g.size()).where(g > 0, F.softplus(p)).reshape(p.shape),
    ],
)
def test_elementwise_maths_runs_however_it_is_written(fn):
    shapes = {"w": (5, 3), "b": (4,)}
    found = on_layout(
        "zero2", lambda place, b: ps.unshard(train(stateless(fn), place, b, [1], shapes=shapes)[0], b)
    )
    close(
        dict(found[0]), {name: p + fn(tensors(1, shapes)[name], p) for name, p in tensors(0, shapes).items()}
    )


def test_another_ranks_compiling_does_not_turn_the_check_off(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    params = ps.shard(tensors(0), None)
    with pytest.raises(ValueError, match="not elementwise"):
        ps.step(stateless(lambda g, p: g / g.norm()), params, (), params)


@pytest.mark.parametrize("holder", [lambda tree: tree, tree_leaves])
@pytest.mark.parametrize("slots", [torch.ones_like, lambda p: {"v": torch.ones_like(p)}])
def test_the_norm_of_a_slot_is_refused_however_the_state_holds_it(holder, slots):
    def update(grads, state, params, *, backend=None):
        norm = tree_leaves(state)[0].norm()
        return tree_map(lambda g: g / norm, grads), state

    def run(place, backend):
        opt = Optimizer(lambda params: tree_map(slots, holder(params)), update)
        with pytest.raises(ValueError, match="not elementwise: it uses 'norm'"):
            train(opt, place, backend, [1], shapes={"w": (5, 3), "b": (4,)})

    on_layout("zero2", run)


def test_the_global_norm_is_allowed_and_a_late_or_initial_norm_is_not():
    def update(grads, count, params, *, backend=None):
        norm = (
            ps.global_norm(grads, backend) if count < 1 else sum(g.square().sum() for g in tree_leaves(grads))
        )
        return tree_map(lambda g: g / norm, grads), count + 1

    def run(place, backend):
        opt = Optimizer(lambda params: 0, update)
        params, state = train(opt, place, backend, [1])
        with pytest.raises(ValueError, match="uses 'sum'"):
            train(opt, place, backend, [2], start=(params, state))
        with pytest.raises(ValueError, match="init is not elementwise"):
            Optimizer(lambda params: tree_map(torch.norm, params), update).init(params)
        return ps.unshard(params, backend)

    norm = torch.nn.utils.get_total_norm(tensors(1).values())
    close(
        dict(on_layout("pipeline", run)[0]),
        {name: p + tensors(1)[name] / norm for name, p in tensors(0).items()},
    )


def filled(p):
    out = torch.zeros_like(p)
    out[...] = p.amax()
    return out


@pytest.mark.parametrize(
    "fn",
    [
        lambda p: p.abs() > p.abs().median(),
        lambda p: torch.where(p > p.mean(), 1.0, 0.0),
        lambda p: p.nan_to_num().sum(0),
        lambda p: torch.zeros_like(p) + (p.norm().item() > 1),
        lambda p: (p @ p).sign().long(),
        lambda p: p.T > 0,
        filled,
    ],
)
def test_an_init_that_reads_a_whole_tensor_is_refused_unless_each_rank_has_it(fn):
    opt = per_tensor(Optimizer(lambda params: {"seen": tree_map(fn, params)}, stateless(torch.add).update))
    values = tensors(0, {"w": (3, 3)})

    def run(backend):
        with pytest.raises(ValueError, match=r"from all of 'w'.*first update"):
            opt.init(ps.shard(values, backend, zero=1))
        close(ps.unshard(opt.init(ps.shard(values, backend, zero=0)), backend)["seen"]["w"], fn(values["w"]))

    simulate(run, 2)


def test_an_init_may_read_shapes_and_elements():
    def init(params):
        [p] = params.values()
        return {"mask": (p.flatten() > 0).view_as(p), "rows": torch.zeros_like(p.mean(-1))}

    opt, values = per_tensor(Optimizer(init, stateless(torch.add).update)), tensors(0, {"w": (3, 3)})
    for state in simulate(lambda backend: ps.unshard(opt.init(ps.shard(values, backend)), backend), 2):
        close((state["mask"]["w"], state["rows"]["w"]), (values["w"] > 0, torch.zeros(3)))


NOISES = [
    stateless(lambda g, p: torch.randn_like(g)),
    stateless(lambda g, p: torch.empty_like(g).normal_(generator=torch.default_generator)),
    per_tensor(stateless(lambda g, p: torch.randn(g.shape))),
    per_tensor(stateless(lambda g, p: torch.as_tensor(np.random.randn(*g.shape)))),
]


@pytest.mark.each_once
@pytest.mark.parametrize("layout", ["zero0", "replicas", "experts", "pipeline"])
@pytest.mark.parametrize("same_seed", [False, True])
def test_noise_is_fresh_for_each_element_and_the_same_on_its_copies(layout, same_seed):
    def run(place, backend):
        found = []
        for opt in NOISES:
            torch.manual_seed(0 if same_seed else backend.rank)
            params = place(tree_map(torch.zeros_like, tensors(0)))
            steps = [ps.step(opt, params, opt.init(params), params, backend)[0] for _ in range(2)]
            found.append(torch.cat([x.flatten() for x in tree_leaves(ps.unshard(steps, backend))]))
        return torch.stack(found)

    first, *others = on_layout(layout, run)
    close(others, [first] * len(others), 0)
    for noise in first:
        assert len(noise.unique()) == len(noise) and 0.75 < noise.std() < 1.25


@pytest.mark.each_once
@pytest.mark.parametrize("zero", [0, 2])
@pytest.mark.parametrize(
    "fn",
    [
        lambda g, p: torch.distributions.Normal(g, 1.0).sample(),
        lambda g, p: torch.distributions.Laplace(g, 1.0).sample(),
        lambda g, p: torch.distributions.Beta(g + 1, g + 1).sample(),
        lambda g, p: torch.nn.init.trunc_normal_(torch.empty_like(g)),
    ],
)
def test_noise_from_torchs_distributions(fn, zero):
    def run(backend):
        params = ps.shard({"w": torch.zeros(8)}, backend, zero=zero)
        return ps.unshard(ps.step(stateless(fn), params, (), params, backend)[0], backend)["w"]

    first, second = simulate(run, 2)
    assert first.equal(second) and len(first.unique()) == 8


def test_noise_by_shape_for_all_or_on_plain_trees_and_what_is_refused():
    def run(backend):
        plain = {"w": torch.zeros(8)}
        params = ps.shard(plain, backend)

        def moved(fn, params):
            return ps.unshard(ps.step(stateless(fn), params, (), params, backend)[0], backend)["w"]

        assert len(moved(lambda g, p: torch.randn(g.shape), params).unique()) == 8
        assert len(moved(lambda g, p: g + torch.rand(()), params).unique()) == 1
        for draw in (random.random, np.random.rand):
            with pytest.raises(ValueError, match=r"NumPy or `random`.*randn_like"):
                moved(lambda g, p, draw=draw: g + draw(), params)
        with pytest.raises(ValueError, match="init draws random numbers"):
            Optimizer(lambda params: tree_map(torch.rand_like, params), print).init(params)
        return moved(lambda g, p: torch.randn_like(g), plain)

    close(*simulate(run, 2), 0)


@pytest.mark.parametrize("layout", ["zero0", "pipeline"])
def test_a_generator_of_its_own_is_refused_unless_all_ranks_draw_alike(layout):
    def run(place, backend):
        for draw in (lambda: np.random.default_rng().normal(), random.Random().random):
            for fn in (lambda g, p, d=draw: g + d(), lambda g, p, d=draw: torch.tensor(d()) * g):
                with pytest.raises(ValueError, match=r"differ by rank.*randn_like"):
                    train(stateless(fn), place, backend, [1])
        fresh = stateless(lambda g, p: torch.from_numpy(np.random.default_rng().normal(size=g.shape)) + g)
        with pytest.raises(ValueError, match=r"differ by rank"):
            train(fresh, lambda tree, _: tree, backend, [1])
        seeded = stateless(lambda g, p: g * np.random.default_rng(0).normal())
        return ps.unshard(train(seeded, place, backend, [1])[0], backend)

    factor = np.random.default_rng(0).normal()
    close(dict(on_layout(layout, run)[0]), {k: p + tensors(1)[k] * factor for k, p in tensors(0).items()})


def test_what_one_stage_or_one_worker_refuses_is_raised_on_every_rank():
    def scaled(grads, state, params, *, backend=None):
        grads = tree_map(lambda g: g / g.norm(), grads)
        norm = ps.global_norm(grads, backend)
        return tree_map(lambda g: g / norm, grads), state

    grows = Optimizer(lambda params: 0.0, lambda g, state, p, backend: (g, tree_leaves(g)[0]))
    cases = [
        (Optimizer(lambda params: (), scaled), "update is not elementwise.*'a.weight'"),
        (per_tensor(grows), "'a.weight' began as"),
    ]

    def run(place, backend):
        for own, message in cases:
            opt = ps.optim.chain(ps.optim.partition({"a": own}, sgd()), ps.optim.clip_by_global_norm(1))
            with pytest.raises(ValueError, match=message):
                train(opt, place, backend, [1])

    on_layout("pipeline", run)
    # `init` never communicates, so the ranks that lack "a" hear of it as of any rank's error.
    opt = ps.optim.partition({"a": Optimizer(lambda params: tree_map(torch.norm, params), scaled)}, sgd())
    with pytest.raises(ps.CollectiveError, match="init is not elementwise"):
        on_layout("pipeline", lambda place, backend: train(opt, place, backend, [1]))


@pytest.mark.parametrize("layout", ["zero0", "pipeline"])
def test_a_condition_that_differs_by_rank_is_refused_on_all_and_consumes_nothing(layout):
    def run(place, backend):
        opt, params, grads = sgd(1.0), place(tensors(0)), place(tensors(1))
        state, finite = opt.init(params), ps.all_finite(grads, backend)
        for when in (
            backend.rank == 0,
            finite & (backend.rank == 0),
            backend.rank == 0 and finite,
            False if backend.rank else None,
            ps.all_finite(grads, backend).fill_(backend.rank),
        ):
            with pytest.raises(ValueError, match=r"true on some ranks.*all_finite"):
                ps.step(opt, params, state, grads, backend, donate=True, when=when)
        sent = len(backend.record)
        params, _ = ps.step(opt, params, state, grads, backend, when=finite if backend.rank else None)
        assert [event.label for event in backend.record[sent:] if event.phase == "start"] == ["when"]
        return ps.unshard(params, backend)

    close(dict(on_layout(layout, run)[0]), tree_map(torch.sub, tensors(0), tensors(1)))
