"""Optimizers that need whole tensors are exact on shards."""

from itertools import cycle

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import purescale as ps
from purescale.optim import Optimizer, adamw, lamb, muon, partition, per_tensor
from purescale.optim.whole import _rounds
from tests.optim.reference import LAYOUTS, SHAPES, Torch, close, on_layout, simulate, tensors, train

each_layout = pytest.mark.parametrize("layout", ["plain", *LAYOUTS])
MATRICES = ("z.weight", "a.weight")
MUON_OPTIONS = [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "lr": 0.1}]


@pytest.mark.parametrize(("layout", "options"), [*zip(["plain", *LAYOUTS], cycle(MUON_OPTIONS))])
def test_muon_equals_torch(layout, options):
    opt = partition({lambda path, p: p.ndim == 2: muon(**options)}, default=adamw())
    matrices = Torch(lambda p: torch.optim.Muon([p[path] for path in MATRICES], **options)).train([1, 2, 3])
    rest = Torch(lambda p: torch.optim.AdamW(p.values())).train([1, 2, 3])
    for params, state in on_layout(layout, lambda place, b: ps.unshard(train(opt, place, b, [1, 2, 3]), b)):
        close(dict(params), rest.weights | {path: matrices.weights[path] for path in MATRICES})
        close(dict(state["momentum_buffer"]), matrices.slot("momentum_buffer"))


@pytest.mark.parametrize("layout", ["plain", "experts"])
def test_muon_takes_a_stack_as_so_many_matrices(layout):
    shapes, opt = {"m.stack": (4, 3, 2)}, muon(0.1, stacked=True)
    matrices = [x.clone() for x in tensors(0, shapes)["m.stack"]]
    reference = torch.optim.Muon(matrices, 0.1)
    for seed in (1, 2):
        for matrix, grad in zip(matrices, tensors(seed, shapes)["m.stack"], strict=True):
            matrix.grad = grad
        reference.step()
    for params in on_layout(layout, lambda p, b: ps.unshard(train(opt, p, b, [1, 2], shapes=shapes)[0], b)):
        close(params["m.stack"], torch.stack(matrices))


def test_muon_names_what_is_not_a_matrix():
    with pytest.raises(ValueError, match=r"'m.stack' has the shape \(4, 2, 3\).*partition"):
        muon().init(tensors(0))


@each_layout
def test_lamb_equals_its_formula(layout):
    expected = tensors(0)
    for path, weight in expected.items():
        m = v = 0
        for t in (1, 2, 3):
            g = tensors(t)[path]
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            r = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.1 * weight
            weight -= 0.05 * weight.norm() / r.norm() * r
    opt = lamb(0.05, weight_decay=0.1)
    for params in on_layout(layout, lambda place, b: ps.unshard(train(opt, place, b, [1, 2, 3])[0], b)):
        close(dict(params), expected)


def test_lamb_moves_a_tensor_of_zeros():
    opt = lamb(0.5, eps=0.0)
    close(ps.step(opt, torch.zeros(2), opt.init(torch.zeros(2)), torch.ones(2))[0], torch.full((2,), -0.5))


def test_lamb_squares_float16_gradients_in_float32():
    opt, weight, gradient = lamb(0.1), torch.ones(3), torch.tensor([1e-3, 1.0, 300.0])
    moved, state = ps.step(opt, weight.half(), opt.init(weight.half()), gradient.half())
    close(moved.double(), torch.full((3,), 0.9), 1e-3)
    assert state["exp_avg_sq"].isfinite().all()


def factored(seen=None):
    """State of every kind: of the parameter's shape, of other shapes, a Python number, and only for some."""

    def init(params):
        [p] = optree.tree_leaves(params)
        rows = {"rows": torch.zeros(p.shape[:-1])} if p.ndim > 1 else {}
        return {"count": 0, "start": optree.tree_map(torch.clone, params), "size": torch.zeros(())} | rows

    def update(grads, state, params, *, backend=None):
        [(path, g)], [p], [start] = grads.items(), params.values(), state["start"].values()
        if seen is not None:
            seen.append((path, tuple(p.shape)))
        new = state | {"count": state["count"] + 1, "size": state["size"] + (p - start).norm() + g.norm()}
        if "rows" in state:
            new["rows"] = state["rows"] + g.square().mean(-1)
            g = g / new["rows"].sqrt()[..., None]
        return {path: -g * new["count"] / new["size"]}, new

    return Optimizer(init, update)


def one_by_one(opt, seeds, shapes=SHAPES):
    result = {}
    for path, weight in tensors(0, shapes).items():
        params = ps.Params({path: weight})
        state = opt.init(params)
        for seed in seeds:
            updates, state = opt.update(ps.Params({path: tensors(seed, shapes)[path]}), state, params)
            params = params | {path: params[path] + updates[path]}
        result[path] = params[path], state
    return result


@each_layout
def test_per_tensor_shows_whole_tensors_and_keeps_any_state(layout):
    expected, opt = one_by_one(factored(), [1, 2, 3]), per_tensor(factored())
    for params, state in on_layout(layout, lambda place, b: ps.unshard(train(opt, place, b, [1, 2, 3]), b)):
        close(dict(params), {path: weight for path, (weight, _) in expected.items()})
        close(
            dict(state["rows"]), {path: own["rows"] for path, (_, own) in expected.items() if "rows" in own}
        )
        close(dict(state["start"]), tensors(0))
        assert {path: int(count) for path, count in state["count"].items()} == dict.fromkeys(SHAPES, 3)


@settings(max_examples=settings.default.max_examples // 2)
@given(
    shapes=st.lists(st.lists(st.integers(1, 9), max_size=3).map(tuple), min_size=1, max_size=6),
    ranks=st.integers(1, 5),
    zero=st.integers(0, 3),
    round_size=st.sampled_from([1, 50, 1 << 22]),
)
def test_per_tensor_on_any_tree(shapes, ranks, zero, round_size):
    shapes = {str(index): shape for index, shape in enumerate(shapes)}

    def run(backend):
        def place(tree, _):
            return ps.shard(tree, backend, zero=zero, bucket_bytes=1024)

        return ps.unshard(train(per_tensor(factored()), place, backend, [1, 2], shapes=shapes)[0], backend)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_rounds.__wrapped__.__globals__, "_ROUND", round_size)
        _rounds.cache_clear()
        results = simulate(run, ranks)
    for params in results:
        close(params, {path: weight for path, (weight, _) in one_by_one(factored(), [1, 2], shapes).items()})


@pytest.mark.each_once
@pytest.mark.parametrize("mesh", [{"data": 4}, {"replica": 2, "data": 2}])
@pytest.mark.parametrize("zero", [0, 3])
def test_each_tensor_is_worked_on_once_and_the_work_is_even(mesh, zero):
    shapes = {f"w{index}": (16, 16) for index in range(8)}

    def run(backend):
        backend, seen = backend.mesh(**mesh), []
        opt, params = per_tensor(factored(seen)), ps.shard(tensors(0, shapes), backend, zero=zero)
        calls = len(backend.record)
        state = opt.init(params)
        assert len(backend.record) == calls and state["start"].layout.leaf_sizes == params.layout.leaf_sizes
        ps.step(opt, params, state, params, backend)
        return seen

    seen = simulate(run, 4)
    assert [len(own) for own in seen] == [2] * 4
    assert dict(pair for own in seen for pair in own) == shapes


def test_clipping_under_per_tensor_is_by_each_tensors_norm():
    opt = ps.optim.chain(per_tensor(ps.optim.clip_by_global_norm(0.01)), ps.optim.sgd(1.0))
    expected = {path: tensors(0)[path] - g * 0.01 / (g.norm() + 1e-6) for path, g in tensors(1).items()}
    for params in on_layout("experts", lambda place, b: ps.unshard(train(opt, place, b, [1])[0], b)):
        close(dict(params), expected)


def test_what_per_tensor_cannot_do_raises():
    def keep(grads, state, params, *, backend=None):
        return grads, state

    def run(backend):
        params = ps.shard({"w": torch.ones(20, 10)}, backend)
        with pytest.raises(ValueError, match="from all of 'w'"):
            per_tensor(Optimizer(lambda p: {"norm": p["w"].norm()}, keep)).init(params)
        with pytest.raises(ValueError, match="pass the backend"):
            ps.step(muon(), params, muon().init(params), params)
        tracked = optree.tree_map(lambda x: x.clone().requires_grad_(), params)
        with pytest.raises(ValueError, match="differentiable only on plain trees"):
            ps.step(muon(), params, muon().init(params), tracked, backend)

    simulate(run, 2)
    grows = per_tensor(Optimizer(lambda p: {"v": 0.0}, lambda g, s, p, backend: (g, {"v": g["w"]})))
    params = {"w": torch.ones(2)}
    with pytest.raises(ValueError, match=r"slot 'v' of 'w' began as \(\)"):
        ps.step(grows, params, grows.init(params), params)
