"""`ps.step`: purity, donation, frozen and tied parameters, bad input, and torch.func."""

import pickle

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jvp, vmap
from torch.nn.utils import clip_grad_norm_

import purescale as ps
from purescale.layout.ownership import room_around
from purescale.optim import adam, adamw, chain, clip_by_global_norm, partition, per_tensor, private, sgd
from tests.optim.reference import Torch, close, copy, heavy_ball, on_layout, simulate, tensors, train

OPTIMIZERS = {
    "adamw": lambda: chain(clip_by_global_norm(1.0), adamw(0.1)),
    "rmsprop": lambda: ps.optim.rmsprop(momentum=0.9, weight_decay=0.1),
    "lamb": lambda: ps.optim.lamb(0.1, weight_decay=0.1),
    "own": lambda: chain(clip_by_global_norm(1.0), heavy_ball(decay=0.1)),
    "per_tensor": lambda: per_tensor(heavy_ball(decay=0.1)),
    "groups": lambda: partition({r".*bias": heavy_ball(), r"a\..*": sgd(0.1, 0.9)}, default=adamw(0.1)),
}
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def addresses(tree):
    return [leaf.data_ptr() for leaf in optree.tree_leaves(tree) if leaf.numel()]


def same(a, b):
    close(optree.tree_leaves(a), optree.tree_leaves(b), 0)


@given(
    name=st.sampled_from(list(OPTIMIZERS)),
    layout=st.sampled_from(["plain", "zero0", "offload", "pipeline"]),
    donations=st.lists(st.booleans(), min_size=1, max_size=3),
    frozen=st.sampled_from([(), ("z.weight",)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_no_call_changes_what_was_not_donated(name, layout, donations, frozen, dtype):
    opt = OPTIMIZERS[name]()

    def run(place, backend):
        params = place(tensors(0, dtype=dtype), frozen)
        state, kept = opt.init(params), []
        for seed, donate in enumerate(donations, start=1):
            arguments = (params, state, place(tensors(seed, dtype=dtype), frozen))
            if not donate:
                kept.append((arguments, copy(arguments)))
            params, state = ps.step(opt, *arguments, backend, donate=donate)
        for arguments, before in kept:
            same(arguments, before)
        revived = pickle.loads(pickle.dumps((params, state)))
        grads = place(tensors(9, dtype=dtype), frozen)
        same(ps.step(opt, *revived, grads, backend), ps.step(opt, params, state, grads, backend))

    on_layout(layout, run)


@each_optimizer
@pytest.mark.parametrize("layout", ["plain", "offload"])
def test_donation_works_in_place_and_consumes(name, layout):
    opt = OPTIMIZERS[name]()

    def run(place, backend):
        params, state = train(opt, place, backend, [1], frozen=["z.weight"])
        grads = place(tensors(2), ["z.weight"])
        before = addresses(params), addresses(state.get("exp_avg") if name in ("adamw", "groups") else ())
        new_params, new_state = ps.step(opt, params, state, grads, backend, donate=True)
        assert addresses(new_params) == before[0]
        assert not before[1] or addresses(new_state["exp_avg"]) == before[1]
        fresh = place(tensors(3), ["z.weight"])
        for stale in [(params, new_state, fresh), (new_params, state, fresh), (new_params, new_state, grads)]:
            with pytest.raises(ValueError, match="consumed"):
                ps.step(opt, *stale, backend, donate=True)
        return ps.unshard(ps.step(opt, new_params, new_state, fresh, backend)[0], backend)

    [(expected, _)] = on_layout(
        "plain", lambda *on: train(opt, *on, [1, 2, 3], donate=False, frozen=["z.weight"])
    )
    for params in on_layout(layout, run):
        close(dict(params), dict(expected))


@pytest.mark.parametrize("donate", [False, True])
def test_leaves_stay_inside_their_gather_buffers(donate):
    def run(place, backend):
        params, _ = train(OPTIMIZERS["groups"](), place, backend, [1, 2], donate=donate)
        for bucket, leaf in zip(params.layout.held, params.leaves, strict=True):
            assert (
                not len(leaf) or room_around(leaf, params.layout.span(bucket), 3 * bucket.chunk) is not None
            )

    on_layout("zero2", run)


def test_the_module_is_never_written():
    model = torch.nn.Linear(3, 2)
    before = copy(model.state_dict())
    opt = adamw(0.1)
    for params in (ps.functional(model)[1], dict(model.named_parameters())):
        moved, _ = ps.step(
            opt, params, opt.init(params), optree.tree_map(torch.ones_like, params), donate=True
        )
        same(model.state_dict(), before)
        assert (moved["bias"] < before["bias"]).all()


def test_a_state_may_keep_the_weights_and_gradients_that_it_was_shown():
    def update(grads, state, params, *, backend=None):
        return grads, {"weights": params, "grads": grads}

    keeper = ps.optim.Optimizer(lambda params: {"weights": params, "grads": params}, update)
    opt = chain(keeper, clip_by_global_norm(0.1), adam(0.1))
    params = tensors(0, dtype=torch.float32)
    _, state = ps.step(opt, params, opt.init(params), tensors(1, dtype=torch.float32), donate=True)
    same(
        (state["weights"], state["grads"]), (tensors(0, dtype=torch.float32), tensors(1, dtype=torch.float32))
    )


@each_optimizer
@pytest.mark.parametrize("layout", ["plain", "pipeline"])
def test_frozen_parameters_have_no_state_and_never_move(name, layout):
    opt, frozen = OPTIMIZERS[name](), ("z.weight", "scale")
    trainable = {path: x for path, x in tensors(0).items() if path not in frozen}
    expected, expected_state = trainable, opt.init(trainable)
    for seed in (1, 2):
        grads = {path: tensors(seed)[path] for path in trainable}
        expected, expected_state = ps.step(opt, expected, expected_state, grads)
    for params, state in on_layout(
        layout, lambda p, b: ps.unshard(train(opt, p, b, [1, 2], frozen=frozen), b)
    ):
        close(dict(params), tensors(0) | expected)
        sizes = [sum(x.numel() for x in optree.tree_leaves(tree)) for tree in (state, expected_state)]
        assert sizes[0] == sizes[1]


def test_updates_of_frozen_parameters_are_zero_and_integers_count_as_frozen():
    params = {"w": torch.ones(2), "index": torch.arange(3)}
    opt = sgd(0.5, weight_decay=1.0)
    grads = optree.tree_map(torch.ones_like, params)
    updates, _ = opt.update(grads, opt.init(params), params)
    close(updates, {"w": torch.full((2,), -1.0), "index": torch.zeros(3, dtype=torch.int64)})
    close(ps.step(opt, params, opt.init(params), grads)[0], {"w": torch.zeros(2), "index": torch.arange(3)})


@pytest.mark.parametrize("donate", [False, True])
def test_one_tensor_at_two_leaves_is_one_parameter(donate):
    weight, gradient = torch.zeros(2), torch.tensor([3.0, 4.0])
    params = {"head": weight, "embed": [weight]}
    opt = chain(clip_by_global_norm(1.0), sgd(1.0, momentum=0.9))
    state = opt.init(params)
    assert list(state["momentum_buffer"]) == ["head"]
    with pytest.raises(ValueError, match=r"'head' is at two leaves.*ps.Params"):
        ps.step(opt, params, state, {"head": gradient, "embed": [gradient.clone()]}, donate=donate)
    params, _ = ps.step(opt, params, state, {"head": gradient, "embed": [gradient]}, donate=donate)
    assert params["head"] is params["embed"][0]
    close(params["head"], torch.tensor([-0.6, -0.8]), 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z.bias": torch.zeros(4)}, r"'z.bias' is a dense \(5,\).*got a dense \(4,\)"),
        ({"z.bias": torch.zeros(5, dtype=torch.float16)}, "'z.bias'.*float16"),
        ({"z.bias": torch.zeros(5, dtype=torch.float64).to_sparse()}, "'z.bias'.*sparse"),
        ({"z.bias": None}, "no tensor for 'z.bias'"),
        ({"other": torch.zeros(1)}, "'other'"),
    ],
)
def test_gradients_that_do_not_fit_are_named_and_nothing_is_consumed(change, message):
    opt, params = adam(), tensors(0)
    state = opt.init(params)
    with pytest.raises(ValueError, match=message):
        ps.step(opt, params, state, tensors(1) | change, donate=True)
    same((params, state), (tensors(0), opt.init(params)))


def test_a_failure_in_a_later_group_leaves_everything_as_it_was():
    opt = partition({r"z\..*": adam()}, default=adam(lambda count: 1 / count))
    params, grads = tensors(0), tensors(1)
    state = opt.init(params)
    with pytest.raises(ZeroDivisionError):
        ps.step(opt, params, state, grads, donate=True)
    same((params, state, grads), (tensors(0), opt.init(params), tensors(1)))


def test_other_layouts_states_and_backends_are_refused():
    def run(backend):
        opt = chain(clip_by_global_norm(1.0), adam())
        params, other = (ps.shard(tensors(0), backend, zero=zero) for zero in (2, 0))
        state = opt.init(params)
        for arguments, message in [
            ((state, other, backend), "gradients must be laid out.*zero=0.*zero=2"),
            ((state, tensors(1), backend), "gradients must be laid out.*a plain tree"),
            ((opt.init(other), params, backend), "'exp_avg' must be laid out"),
            ((sgd().init(params), params, backend), "same optimizer's init"),
            ((state, params), "pass the backend"),
            ((state, params, backend.mesh(replica=2)), "was sharded for"),
        ]:
            with pytest.raises(ValueError, match=message):
                ps.step(opt, params, *arguments, donate=True)
        with pytest.raises(TypeError, match="one boolean"):
            ps.step(opt, params, state, params, backend, when=torch.tensor(0.5))
        with pytest.raises(TypeError, match="sharded tree inside"):
            opt.init({"model": params})

    simulate(run, 2)


@pytest.mark.parametrize("shapes", [{"s": (), "v": (2,)}, {"a": (63,), "b": (64,), "c": (65,)}])
def test_tiny_parameters_and_ranks_that_hold_nothing(shapes):
    def run(backend):
        def place(tree, _):
            return ps.shard(tree, backend, zero=2, bucket_bytes=64 * 8)

        return ps.unshard(train(OPTIMIZERS["adamw"](), place, backend, [1, 2], shapes=shapes), backend)

    reference = Torch(lambda params: torch.optim.AdamW(params.values(), 0.1), shapes)
    reference.train([1, 2], clip=lambda params: clip_grad_norm_(params, 1.0))
    for params, state in simulate(run, 4):
        close((params, state["exp_avg"]), (reference.weights, reference.slot("exp_avg")))


def two_steps(opt, params, grads):
    state = opt.init(params)
    for _ in range(2):
        params, state = ps.step(opt, params, state, grads)
    return params


def test_transforms_equal_those_of_plain_torch():
    def by_hand(w, g, lr):
        g = g * (1.0 / (g.norm() + 1e-6)).clamp(max=1)
        m = v = 0
        for t, gradient in enumerate((g, g), start=1):
            m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            w = w * (1 - lr * 0.01) - lr * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 0.1)
        return w.sin().sum()

    def ours(w, g, lr):
        return two_steps(chain(clip_by_global_norm(1.0), adamw(lr, eps=0.1)), [w], [g])[0].sin().sum()

    arguments = (tensors(0)["z.bias"], tensors(1)["z.bias"], torch.tensor(0.3))
    batch = tuple(torch.stack([x, 2 * x]) for x in arguments)
    for transform, inputs in [
        (lambda f: grad(f, argnums=(0, 1, 2)), arguments),
        (vmap, batch),
        (lambda f: vmap(grad(f, argnums=1)), batch),
        (lambda f: lambda *x: jvp(f, x, x), arguments),
    ]:
        close(transform(ours)(*inputs), transform(by_hand)(*inputs))
    lr = torch.tensor(0.3, requires_grad=True)
    close(torch.autograd.grad(ours(*arguments[:2], lr), lr)[0], grad(by_hand, argnums=2)(*arguments))


@pytest.mark.parametrize("name", [*OPTIMIZERS, "nadam", "muon"])
def test_derivatives_are_right_and_finite_where_a_gradient_is_zero(name):
    others = {"nadam": ps.optim.nadam, "muon": lambda: ps.optim.muon(ns_dtype=torch.float64)}
    opt = (OPTIMIZERS | others)[name]()
    shapes = {"a.weight": (2, 3), "bias": (1, 2), "c": (2, 2)}

    other_params, other_grads = tensors(0, shapes), tensors(1, shapes)

    def total(weight, gradient):
        params, grads = other_params | {"c": weight}, other_grads | {"c": gradient}
        return sum(x.sin().sum() for x in two_steps(opt, params, grads).values())

    weight, gradient = tensors(2, shapes)["c"], tensors(3, shapes)["c"]
    nudge = 1e-6 * tensors(4, shapes)["c"]
    slope = (total(weight + nudge, gradient + nudge) - total(weight - nudge, gradient - nudge)) / 2
    close(sum((x * nudge).sum() for x in grad(total, argnums=(0, 1))(weight, gradient)), slope, 1e-12)
    gradients = torch.stack([gradient, gradient * torch.eye(2), 0 * gradient])
    close(vmap(total, (None, 0))(weight, gradients), torch.stack([total(weight, g) for g in gradients]))
    assert vmap(grad(total, argnums=1), (None, 0))(weight, gradients).isfinite().all()


def test_vmap_over_states_with_their_own_counts():
    opt = ps.optim.nadam(ps.optim.cosine_decay(0.1, 5))
    grads = tensors(7)
    runs = [train(opt, lambda tree, _: tree, None, range(1, 1 + steps)) for steps in (0, 3)]

    def stack(trees):
        return optree.tree_map(lambda *xs: torch.stack(xs), *trees)

    stepped = vmap(lambda params, state: ps.step(opt, params, state, grads))(*stack(runs))
    close(stepped, stack([ps.step(opt, *run, grads) for run in runs]))
    with pytest.raises(ValueError, match="leave donate off"):
        vmap(lambda params, state: ps.step(opt, params, state, grads, donate=True))(*stack(runs))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_real_gradients_are_clipped_inside_one_fused_call(zero, monkeypatch):
    calls, kernel = [], private.fused_adamw_
    monkeypatch.setattr(private, "fused_adamw_", lambda *a, **kw: (calls.append(kw), kernel(*a, **kw)))

    def loss_fn(params, x):
        return sum(x.mean() * weight.sum() for weight in params.values())

    def run(backend):
        opt = OPTIMIZERS["adamw"]()
        params = ps.shard(tensors(0, dtype=torch.float32), backend, zero=zero, frozen="scale")
        _, grads = ps.value_and_grad(loss_fn, backend)(params, torch.ones(2, dtype=torch.float32))
        ps.step(opt, params, opt.init(params), grads, backend, donate=True)

    simulate(run, 2)
    assert [float(call["grad_scale"]) for call in calls] == pytest.approx([65**0.5] * 2)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_clipping_serves_a_scalar_that_is_narrower_than_the_norm(dtype, donate):
    params = {"temperature": torch.ones((), dtype=dtype), "weight": torch.ones(3, dtype=torch.float64)}
    grads = {name: torch.full_like(param, 2) for name, param in params.items()}
    expected = copy(params)
    for name, param in expected.items():
        param.grad = grads[name].clone()
    clip_grad_norm_(expected.values(), 1.0)
    torch.optim.AdamW(expected.values(), 0.5, eps=0.5, fused=True).step()
    opt = chain(clip_by_global_norm(1.0), adamw(0.5, eps=0.5))
    torch.testing.assert_close(ps.step(opt, params, opt.init(params), grads, donate=donate)[0], expected)


def test_a_lazily_negated_gradient_is_read_with_its_sign():
    phase = torch.ones((), requires_grad=True)
    loss = (torch.complex(torch.ones(()), phase).conj() * (2 + 3j)).real
    (gradient,) = torch.autograd.grad(loss, phase)
    assert gradient.is_neg()
    opt, params = sgd(0.1), [phase.detach()]
    torch.testing.assert_close(ps.step(opt, params, opt.init(params), [gradient])[0], [1 - 0.1 * gradient])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [ps.optim.adamw, ps.optim.sgd, ps.optim.rmsprop])
def test_clipping_rounds_alike_whether_or_not_it_may_write_to_the_gradients(make, dtype):
    """Ranks can differ in that, and their copies of a weight must stay equal."""
    opt, results = ps.optim.chain(ps.optim.clip_by_global_norm(0.7), make(0.1)), []
    for donate in True, False:
        torch.manual_seed(0)
        params, grads = (torch.randn(999, dtype=dtype) for _ in range(2))
        results.append(ps.step(opt, params, opt.init(params), grads, donate=donate))
    torch.testing.assert_close(*results, rtol=0, atol=0)
