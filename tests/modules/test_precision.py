"""Mixed precision, against the untouched module in float32 and under `torch.autocast`."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import purescale as ps

BF16, FP16 = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Pair:
    left: torch.Tensor
    right: torch.Tensor


class Rerun(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x).float()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(grad)
        return x.grad, None


class Odd(nn.Module):
    """`work(self, x)` on rows of 8, with these attributes."""

    def __init__(self, work, **attributes):
        super().__init__()
        self.work, self.linear = work, nn.Linear(8, 8)
        self.register_buffer("mask", torch.ones(8, 8).tril())
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.work(self, x)


def vector(*shape):
    return nn.Parameter(torch.rand(*shape, 8))


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.linear(x.float())


ODD = {
    "timesteps": lambda: Odd(lambda m, x: m.linear((1000 * x * m.rates).sin()), rates=vector()),
    "wide norm": lambda: Odd(lambda m, x: m.norm(m.linear(x).float()), norm=nn.GroupNorm(2, 8)),
    "masked weight": lambda: Odd(lambda m, x: F.linear(x, m.linear.weight * m.mask, m.linear.bias)),
    "lerp": lambda: Odd(lambda m, x: m.linear(x.lerp(m.end, m.share)), end=vector(1), share=vector()),
    "index_put": lambda: Odd(lambda m, x: m.linear(x.index_put((x[:, 0] > 0,), m.token)), token=vector()),
    "recurrent": lambda: Odd(
        lambda m, x: m.gru(m.linear(x)[:, None].float())[0][:, 0], gru=nn.GRU(8, 8, batch_first=True)
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "one type only": lambda: Odd(lambda m, x: m.linear(x).float().addmm_(x, m.linear.weight.T)),
    "autocast off": lambda: Odd(without_autocast),
    "reversible": lambda: Odd(lambda m, x: Rerun.apply(x * m.scale, m.linear), scale=vector()),
    "attention": lambda: Odd(
        lambda m, x: m.layer(x[:, None])[:, 0],
        layer=nn.TransformerEncoderLayer(8, 2, 8, 0.0, F.gelu, batch_first=True),
    ),
}


def rows(count=16, dtype=torch.float32):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(1)).to(dtype)


def loss_of(y, _=None):
    return (y.float() - torch.arange(8.0, device=y.device)).square().mean()


def in_torch(model, x, dtype=None, loss=loss_of):
    model = copy.deepcopy(model)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        value = loss(model(x))
    value.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def on_ranks(backend, model, x, how="plain", loss=loss_of, **options):
    apply, params = ps.functional(model, remat=r"\d" if how == "recomputed" else None)
    if how == "pipeline":
        schedule = ps.schedule_microbatches("zb_h1", devices=2, microbatches=2)
        pipe = ps.pipeline(ps.split(model, at="1"), loss, schedule, backend)
        grads = pipe.value_and_grad(ps.shard(params, backend, placement=pipe.param_placement, **options), x)[
            1
        ]
    else:
        grad_fn = ps.value_and_grad(lambda p, x: loss(apply(p, x)), backend)
        grads = grad_fn(ps.shard(params, backend, **options), x.chunk(backend.size)[backend.rank])[1]
    return {name: x.cpu() for name, x in ps.unshard(grads, backend).items()}


def gradients(*args, ranks=2, **options):
    return ps.launch(lambda backend: on_ranks(backend, *args, **options), ranks=ranks, engine="simulated")[0]


def error(found, exact):
    return max(float((found[name] - grad).norm() / grad.norm()) for name, grad in exact.items())


@pytest.mark.parametrize("how", ["plain", "recomputed", "pipeline"])
@pytest.mark.parametrize("name", ODD)
def test_odd_modules_are_as_near_to_float32_as_under_autocast(name, how):
    torch.manual_seed(0)
    model, x = nn.Sequential(ODD[name](), nn.Linear(8, 8)), rows()
    exact, found = in_torch(model, x), gradients(model, x, how, compute_dtype=BF16)
    assert 1e-4 < error(found, exact) < 3 * error(in_torch(model, x, BF16), exact)


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: y.softmax(-1),
        lambda y: y.log_softmax(-1),
        lambda y: y.sum(),
        lambda y: y.square(),
        lambda y: y.norm(),
        lambda y: F.layer_norm(y, [8]),
        lambda y: F.rms_norm(y, [8]),
        lambda y: F.group_norm(y, 2),
    ],
)
def test_norms_softmax_and_sums_are_in_float32_but_not_in_the_users_own_autocast(fn):
    x = rows(dtype=FP16)
    found = ps.with_weights(lambda _: fn(x))(ps.shard({"w": torch.ones(1)}, None, compute_dtype=FP16))
    assert_close(found, fn(x.float()), rtol=0, atol=0)
    with torch.autocast("cpu", FP16):
        own = fn(x)
    assert_close(own, fn(x), rtol=0, atol=0)


def test_the_exponential_of_a_rounded_matrix_is_in_float32():
    weights = ps.shard({"w": (matrix := rows(8) / 8)}, None, compute_dtype=torch.bfloat16)
    assert_close(
        ps.with_weights(lambda p: p["w"].matrix_exp())(weights), matrix.bfloat16().float().matrix_exp()
    )


def test_a_float16_loss_does_not_overflow():
    apply, params = ps.functional(layer := nn.Linear(8, 8))
    x, target = 100 * rows(4096), torch.zeros(4096, dtype=torch.long)

    def loss_fn(p, x):
        return ps.Mean(F.cross_entropy(apply(p, x), target, reduction="sum"), len(x))

    for call in (lambda *args: ps.value_and_grad(loss_fn)(*args)[0], ps.evaluate(loss_fn)):
        found = call(ps.shard(params, None, compute_dtype=FP16), x)
        assert_close(found, F.cross_entropy(layer(x), target), rtol=1e-3, atol=0)


def test_an_embedding_gives_float32_and_sums_its_gradient_in_it():
    model, tokens = nn.Embedding(2, 8), torch.zeros(4096, dtype=torch.long)
    assert error(gradients(model, tokens, compute_dtype=BF16), in_torch(model, tokens)) < 0.01
    apply, params = ps.functional(model)
    found = ps.with_weights(apply)(ps.shard(params, None, compute_dtype=BF16), tokens)
    assert_close(found, model(tokens).bfloat16().float(), rtol=0, atol=0)


def gathered_types(params, **options):
    return ps.with_weights(lambda p: {name: p[name].dtype for name in p})(ps.shard(params, None, **options))


def test_only_what_autocast_would_round_is_gathered_in_16_bits():
    large, table = (nn.Parameter(torch.zeros(2**13, 8)) for _ in range(2))
    model = Odd(
        None, norm=nn.LayerNorm(8), scale=vector(), words=nn.Embedding(2, 8), up=large, positions=table
    )
    types = gathered_types(ps.functional(model)[1], compute_dtype=BF16)
    assert {name for name in types if types[name] == BF16} == {
        "linear.weight",
        "linear.bias",
        "words.weight",
        "up",
    }
    plain = {"a": torch.ones(1), "b": torch.ones(1)}
    assert gathered_types(plain, compute_dtype=BF16, full_precision="b") == {"a": BF16, "b": torch.float32}


@pytest.mark.parametrize("how", ["selected", "listed"])
def test_full_precision_modules_run_in_their_own_type(how):
    class Compare(nn.Linear):
        def forward(self, pair):
            return super().forward(pair.left - pair.right)

    model, x = Odd(lambda m, x: m.exact(Pair(x, x.flip(0))), exact=Compare(8, 8)), 6e4 * rows().sign()
    model._keep_in_fp32_modules = ["exact"] if how == "listed" else ["xact"]
    apply, params = ps.functional(model)
    selector = Compare if how == "selected" else None
    sharded = ps.shard({"inner": params}, None, compute_dtype=FP16, full_precision=selector)
    found, other = ps.with_weights(lambda p: (apply(p["inner"], x.half()), p["inner"]["linear.weight"]))(
        sharded
    )
    assert_close(found, model(x), rtol=0, atol=0)
    assert other.dtype == FP16


@pytest.mark.parametrize(
    ("own", "inputs", "dtype"),
    [(torch.float64,) * 2 + (x,) for x in (torch.float32, BF16)]
    + [(BF16, BF16, torch.float32), (torch.float32, torch.float64, BF16)],
)
@pytest.mark.parametrize("how", ["plain", "pipeline"])
def test_types_that_autocast_does_not_cover(own, inputs, dtype, how):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).to(own)
    found = gradients(model, rows(dtype=inputs), how, compute_dtype=dtype)
    exact = in_torch(model.double(), rows(dtype=inputs).double())
    assert 1e-9 < error(found, exact) < (0.03 if BF16 in (own, dtype) else 1e-5)


def test_param_dtype_stores_bfloat16_weights_in_float32():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16()
    found = gradients(model, rows(), param_dtype=torch.float32)
    assert_close(found, in_torch(model.float(), rows()))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("compute_dtype", [None, BF16])
def test_param_dtype_widens_batch_norm_with_its_statistics(is_training, compute_dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).bfloat16().train(is_training)
    apply, params = ps.functional(model)
    params = ps.shard(params, None, param_dtype=torch.float32, compute_dtype=compute_dtype)
    run = ps.with_weights(
        lambda p, x: apply.with_buffers(p, apply.buffers, x)[0] if is_training else apply(p, x)
    )
    found = run(params, rows()).float()
    assert_close(found, model.float()(rows()), rtol=0, atol=0.05 if compute_dtype else 1e-6)


def test_param_dtype_leaves_full_precision_wide():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    found = gradients(model, rows(), param_dtype=BF16, full_precision="1")
    assert [x.dtype for x in found.values()] == [BF16, BF16, torch.float32, torch.float32]
    assert error(found, in_torch(model, rows())) < 0.03
    with pytest.raises(ValueError, match="'w' holds 100000"):
        ps.shard({"w": torch.tensor([1e5])}, None, param_dtype=FP16)
    with pytest.raises(TypeError, match="param_dtype must be a floating"):
        ps.shard({"w": torch.ones(1)}, None, param_dtype=torch.int8)


def test_compute_dtype_wins_over_the_callers_autocast():
    apply, params = ps.functional(nn.Linear(8, 8))
    with torch.autocast("cpu", FP16):
        assert ps.with_weights(apply)(ps.shard(params, None, compute_dtype=BF16), rows()).dtype == BF16
        assert torch.get_autocast_dtype("cpu") == FP16


def test_level_3_saves_no_copy_of_a_weight_for_backward():
    apply, params = ps.functional(ps.models.language_model(vocabulary=64, width=64, layers=2))

    def run(backend):
        sizes = []

        def note(x):
            sizes.append(x.numel() if type(x) is torch.Tensor else 0)
            return x

        def loss_fn(p, x):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                return apply(p, x).mean()

        ps.value_and_grad(loss_fn, backend)(
            ps.shard(params, backend, compute_dtype=BF16), torch.tensor([[1, 2]])
        )
        return max(sizes)

    assert 0 < ps.launch(run, ranks=2, engine="simulated")[0] < 64 * 64


def test_a_compiled_block_is_one_graph():
    graphs, model = [], ps.models.language_model(vocabulary=8, width=8, layers=2)
    apply, params = ps.functional(model)
    compiled = torch.compile(
        lambda block, x: block(x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )

    def loss_fn(p, x):
        first, second = apply.bind(p).blocks
        return compiled(second, compiled(first, x.requires_grad_())).mean()

    ps.value_and_grad(loss_fn)(ps.shard(params, None, zero=2, compute_dtype=BF16), rows()[None])
    assert len(graphs) == 1


def curves(steps, seed, **sizes):
    """The reference model's losses in float32, under autocast, and with `compute_dtype`."""
    torch.manual_seed(seed)
    model, text = ps.models.language_model(vocabulary=256, **sizes), ps.models.read_text(length=32)
    batches = [text.batch(8, seed=seed, step=step) for step in range(steps)]

    def loss_fn(call, batch):
        return F.cross_entropy(call(batch["input"]).flatten(0, 1), batch["target"].flatten())

    def in_a_loop(is_narrow):
        own = copy.deepcopy(model)
        optimizer = torch.optim.Adam(own.parameters(), 1e-3)
        for batch in batches:
            with torch.autocast("cpu", BF16, enabled=is_narrow):
                loss = loss_fn(own, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    def ours():
        (apply, params), optimizer = ps.functional(model), ps.optim.adam(1e-3)
        params = ps.shard(params, None, compute_dtype=BF16)
        state = optimizer.init(params)
        grad_fn = ps.value_and_grad(lambda p, batch: loss_fn(lambda x: apply(p, x), batch))
        for batch in batches:
            loss, grads = grad_fn(params, batch)
            params, state = ps.step(optimizer, params, state, grads)
            yield loss.item()

    return torch.tensor([list(in_a_loop(False)), list(in_a_loop(True)), list(ours())])


@pytest.mark.parametrize(
    ("steps", "seeds", "width"), [(20, 1, 32), pytest.param(300, 3, 64, marks=pytest.mark.exhaustive)]
)
def test_the_reference_models_curve_is_as_near_to_float32s_as_autocasts(steps, seeds, width):
    exact, autocast, ours = torch.cat(
        [curves(steps, seed, width=width, layers=2) for seed in range(seeds)], 1
    )
    gaps = [float((curve - exact).abs().mean()) for curve in (ours, autocast)]
    assert 0 < gaps[0] < 1.5 * gaps[1]
