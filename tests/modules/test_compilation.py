"""Compiled modules obey the law, share their graphs, and never turn to eager in silence."""

import copy
import pickle
import weakref

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.testing import assert_close

import purescale as ps
from tests.helpers import simulate

pytestmark = pytest.mark.filterwarnings("error:.*(in pieces|eagerly)")


class Counting:
    """A backend that notes its graphs, and how often they run."""

    def __init__(self):
        self.graphs, self.runs, self.input_types = 0, 0, set()

    def __call__(self, graph, inputs):
        self.graphs += 1
        self.input_types |= {type(x) for x in inputs if isinstance(x, torch.Tensor)}
        compiled = aot_eager(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run

    def options(self, **more):
        return {"compile_options": {"backend": self, **more}}


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def stack(block=Block, count=3, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *(block() for _ in range(count))).to(dtype)


def in_plain_torch(model, x):
    model = copy.deepcopy(model)
    (loss := model(x).square().mean()).backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters()}


def on_ranks(apply, params, batches, ranks=2, **options):
    """The loss and the gradients for each batch. The first rank has one row more than the others."""

    def job(backend):
        part = ps.shard(params, backend, **options)
        grad_fn = ps.value_and_grad(lambda p, x: apply(p, x).square().mean(), backend)
        results = (grad_fn(part, x.tensor_split(ranks)[backend.rank]) for x in batches)
        return [(loss, dict(ps.unshard(grads, backend))) for loss, grads in results]

    return simulate(job, ranks)[0]


def rows(*shape):
    return torch.randn(*shape, 4, dtype=torch.float64)


@pytest.mark.parametrize(
    "remat", [{}, {"remat": Block}, {"remat": Block, "remat_policy": "selective"}, {"remat": r".*up"}]
)
def test_equal_blocks_share_one_graph_in_every_layout(remat):
    model, x, backend = stack(), rows(4), Counting()
    apply, params = ps.functional(model, compile=True, **backend.options(fullgraph=True), **remat)
    for options in [{"zero": 0}, {"zero": 2}, {"zero": 3}, {"offload": True}]:
        backend.runs = 0
        for result in on_ranks(apply, params, [x, x], **options):
            assert_close(result, in_plain_torch(model, x))
        assert backend.runs >= 3 * 2 * 2
    assert backend.graphs == 1, list(torch._dynamo.utils.guard_failures.values())[-1]
    assert backend.input_types == {torch.Tensor}


def test_a_compiled_block_may_hold_several_units():
    model, x, backend = stack(), rows(4), Counting()
    apply, params = ps.functional(model, compile=True, **backend.options(fullgraph=True))
    assert_close(on_ranks(apply, params, [x, x], units=nn.Linear)[1], in_plain_torch(model, x))
    assert backend.graphs == 1


def test_mixed_precision_takes_one_graph():
    model, x, backend = stack(dtype=torch.float32), rows(4).float(), Counting()
    apply, params = ps.functional(model, compile=True, **backend.options(fullgraph=True))
    with torch.autocast("cpu", torch.bfloat16):
        expected = in_plain_torch(model, x)
    for zero in (2, 3):
        (found,) = on_ranks(apply, params, [x], zero=zero, compute_dtype=torch.bfloat16)
        assert_close(found, expected, atol=0.02, rtol=0.02, check_dtype=False)
    assert backend.graphs == 1


def test_one_rank_alone_may_compile_again():
    model, backend = stack(), Counting()
    apply, params = ps.functional(model, compile=True, **backend.options())
    batches = [rows(8, 2), rows(9, 2), rows(8, 5), rows(7, 3), rows(1, 3)]
    for x, result in zip(batches, on_ranks(apply, params, batches), strict=True):
        assert_close(result, in_plain_torch(model, x))


def test_level_3_frees_what_a_compiled_block_saved():
    memory = []

    def noting(graph, inputs):
        compiled = aot_eager(graph, inputs)

        def run(*args):
            storages = [x.untyped_storage() for x in args if x.shape == (8, 4)]
            memory.extend(storages)
            return compiled(*args)

        return run

    def job(backend):
        part = ps.shard(params, backend)
        ps.value_and_grad(lambda p, x: apply(p, x).mean(), backend)(part, rows(2))

    apply, params = ps.functional(stack(count=6), compile=True, compile_options={"backend": noting})
    simulate(job, 2)
    # Each rank's blocks take turns in two buffers, which it could not use again if autograd kept views.
    assert len(memory) == 12 and len({x.data_ptr() for x in memory}) <= 2 * 3


@pytest.mark.each_once
@pytest.mark.parametrize("how", ["method", "wrapper", "whole", "forward"])
@pytest.mark.parametrize("zero", [3, 2])
def test_a_module_that_the_user_compiled(how, zero):
    plain, x, backend = stack(), rows(4), Counting()
    model, options = copy.deepcopy(plain), {"backend": backend, "fullgraph": True}
    for at in range(1, 4):
        if how == "method":
            model[at].compile(**options)
        elif how == "wrapper":
            model[at] = torch.compile(model[at], **options)
        elif how == "forward":
            model[at].forward = torch.compile(model[at].forward, **options)
    apply, params = ps.functional(torch.compile(model, **options) if how == "whole" else model)
    assert list(params) == list(apply.state_dict(params)) == list(plain.state_dict())
    assert_close(on_ranks(apply, params, [x, x], zero=zero)[1], in_plain_torch(plain, x))
    assert backend.graphs == 1 and backend.runs >= 4


@pytest.mark.parametrize(
    "helper", [lambda block, x: block.down(x @ block.up.weight.T), lambda block, x: block.down(block.up(x))]
)
def test_a_helper_that_the_user_compiled_reads_a_modules_weights_in_one_graph(helper):
    class Helped(Block):
        def forward(self, x):
            return x + self.helper(x)

    Helped.helper, model, x, backend = helper, stack(Helped), rows(4), Counting()
    loss, grads = in_plain_torch(model, x)
    Helped.helper = torch.compile(helper, backend=backend, fullgraph=True)
    grads = {name: torch.zeros(8).double() if grad is None else grad for name, grad in grads.items()}
    assert_close(on_ranks(*ps.functional(model), [x, x], zero=1), [(loss, grads)] * 2)
    assert backend.runs >= 6


@pytest.mark.parametrize("kind", ["1f1b", "zb_h2"])
def test_pipelines(kind):
    model, x, backend = stack(count=4), rows(4), Counting()
    apply, params = ps.functional(model, compile=True, **backend.options(fullgraph=True))

    def job(group):
        mesh = group.mesh(pipe=2, data=2)
        schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2)
        pipe = ps.pipeline(ps.split(apply, at=["3"]), lambda y, _: y.square().mean(), schedule, mesh)
        loss, grads = pipe.value_and_grad(
            ps.shard(params, mesh, zero=3, placement=pipe.param_placement), x.chunk(2)[mesh["data"].rank]
        )
        return loss, dict(ps.unshard(grads, mesh))

    assert_close(simulate(job, 4)[0], in_plain_torch(model, x))
    assert backend.graphs == 1


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self):
        return F.dropout(self.weight)


@pytest.mark.parametrize("policy", ["full", "selective"])
def test_recomputation_repeats_a_compiled_dropout(policy):
    options = {"remat": Dropping, "remat_policy": policy, "compile": Dropping, **Counting().options()}
    apply, params = ps.functional(Dropping(), **options)
    (_, y), grads = ps.value_and_grad(lambda p, _: (ps.Sum((y := apply(p)).sum()), y), has_aux=True)(
        params, rows(1)
    )
    assert torch.equal(grads["weight"], y) and 0 < y.count_nonzero() < 64


class Square(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.weight * x**2


@pytest.mark.parametrize("zero", [0, 3])
def test_a_second_derivative_is_refused(zero):
    apply, params = ps.functional(Square(), compile=True, **Counting().options())

    def loss_fn(p, x):
        (slope,) = torch.autograd.grad(apply(p, x := x.clone().requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean() + p["weight"]

    def job(backend):
        return ps.value_and_grad(loss_fn, backend)(ps.shard(params, backend, zero=zero), torch.ones(1))

    with pytest.raises(ps.CollectiveError, match="double backward"):
        simulate(job, 2)


class Branching(Block):
    def forward(self, x):
        y = super().forward(x)
        return y.sin() if self.up.weight.sum() > 100 else self.down(self.up(y))


def test_a_graph_break_is_told_or_refused():
    model, x = stack(Branching), rows(4)
    apply, params = ps.functional(model, compile=True, **Counting().options())
    with pytest.warns(UserWarning, match="Branching is compiled in pieces"):
        assert_close(on_ranks(apply, params, [x, x])[1], in_plain_torch(model, x))
    apply, params = ps.functional(model, compile=True, **Counting().options(fullgraph=True))
    with pytest.raises(ps.CollectiveError, match="'1' cannot be compiled as one graph: Data-dependent"):
        on_ranks(apply, params, [x])


def test_a_collective_in_a_compiled_function():
    def job(backend):
        return torch.compile(lambda x: backend.all_reduce(2 * x) + 1, backend="aot_eager")(
            torch.tensor(backend.rank + 1.0)
        )

    assert simulate(job, 2) == [7, 7]


def test_batch_norm_in_a_compiled_block_covers_all_ranks():
    model, x = stack(lambda: nn.Sequential(Block(), nn.BatchNorm1d(4)), 2), rows(6)
    apply, params = ps.functional(model, compile=True, **Counting().options(fullgraph=False))

    def loss_fn(p, buffers, x):
        y, buffers = apply.with_buffers(p, buffers, x)
        return y.sin().mean(), buffers

    def job(backend):
        grad_fn = ps.value_and_grad(loss_fn, backend)
        _, grads, buffers = grad_fn(
            ps.shard(params, backend), x.chunk(2)[backend.rank], buffers=apply.buffers
        )
        return dict(ps.unshard(grads, backend)), buffers

    found, plain = simulate(job, 2)[0], copy.deepcopy(model)
    plain(x).sin().mean().backward()
    assert_close(found, ({k: w.grad for k, w in plain.named_parameters()}, dict(plain.named_buffers())))


class Clamping(Block):
    limit = 10.0

    def forward(self, x):
        self.up.weight.data.clamp_(-self.limit, self.limit)
        return super().forward(x)


class ClampingHard(Clamping):
    limit = 0.1


@pytest.mark.parametrize("zero", [0, 3])
def test_writes_follow_the_rule(zero):
    model, x = stack(Clamping, 2), rows(4)
    apply, params = ps.functional(model, compile=True, **Counting().options())
    assert_close(on_ranks(apply, params, [x, x], zero=zero)[1], in_plain_torch(model, x))
    apply, params = ps.functional(stack(ClampingHard, 2), compile=True, **Counting().options())
    with pytest.raises(ps.CollectiveError, match=r"changed its weight '1\.up\.weight'"):
        on_ranks(apply, params, [x], zero=zero)
    with pytest.raises(ValueError, match="changed its weight"):
        apply(params, x)
    assert_close(dict(params), model.state_dict())


class Averaging(Block):
    def forward(self, x):
        if self.training:
            self.change()
        return super().forward(x)

    @torch.compiler.disable
    def change(self):
        self.up.bias.data.mul_(0.5)


class Replacing(Averaging):
    @torch.compiler.disable
    def change(self):
        self.up.bias = nn.Parameter(self.up.bias.detach() / 2)


@pytest.mark.parametrize("block", [Averaging, Replacing])
def test_a_write_is_refused_after_an_evaluation_and_after_a_refusal(block):
    model, x = stack(block, 1), rows(2)
    apply, params = ps.functional(model, compile=block, **Counting().options(fullgraph=False))
    apply.with_training(False)(params, x)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"its (weight|parameter) '1\.up\.bias'"):
            ps.value_and_grad(lambda p, x: apply(p, x).mean())(params, x)
    assert_close(dict(params), stack(block, 1).state_dict())


def test_a_weight_that_a_later_call_replaces_is_refused():
    class Late(Replacing):
        def forward(self, x):
            if len(x) > 2:
                self.change()
            return Block.forward(self, x)

    apply, params = ps.functional(stack(Late, 1), compile=Late, **Counting().options(fullgraph=False))
    apply(params, rows(2))
    with pytest.raises(ValueError, match=r"replaced its parameter '1\.up\.bias'"):
        apply(params, rows(3))


def test_a_block_with_a_hook_inside_gets_its_own_graph():
    model, x = stack(count=2), rows(2)
    model[2].up.register_forward_hook(lambda _, __, y: 2 * y)
    apply, params = ps.functional(model, compile=True, **Counting().options(fullgraph=True))
    assert_close(apply(params, x), model(x))


class Marked(Block):
    def __init__(self):
        super().__init__()
        self.gain, self.up.weight.scale = nn.Parameter(torch.randn(2, 2).t()), 2

    def forward(self, x):
        return super().forward(x) * getattr(self.up.weight, "scale", 1) * self.gain.t().view(-1)


def test_a_compiled_block_sees_the_attributes_and_strides_of_its_weights():
    model, x = stack(Marked, 2), rows(4)
    apply, params = ps.functional(model, compile=True, **Counting().options(fullgraph=True))
    for zero in (2, 3):
        assert_close(on_ranks(apply, params, [x], zero=zero)[0][0], model(x).square().mean())


def test_bad_options_name_their_cause():
    with pytest.raises(ValueError, match="compile: the selector 'nothing' matches nothing"):
        ps.functional(stack(), compile="nothing")
    with pytest.raises(TypeError, match="ful_graph"):
        ps.functional(stack(), compile=True, compile_options={"ful_graph": True})
    with pytest.raises(ValueError, match="without compile=True"):
        ps.functional(stack(), compile_options={"fullgraph": True})
    with pytest.raises(ValueError, match="'full' or 'selective'"):
        ps.functional(stack(), remat=Block, remat_policy="some")


@pytest.mark.exhaustive
def test_a_missing_compiler_is_named():
    apply, params = ps.functional(stack(), compile=True)
    with (
        torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}),
        pytest.raises(ValueError, match=r"'1' cannot be compiled: .*C\+\+ compiler"),
    ):
        apply(params, rows(2))


def test_a_whole_apply_is_one_graph():
    model, x, backend = stack(), rows(4), Counting()
    apply, params = ps.functional(model, remat=Block)
    step = torch.func.grad_and_value(lambda p, x: apply(p, x).square().mean())
    compiled = torch.compile(apply, backend=backend, fullgraph=True)
    for scale in (1, 2):
        model.load_state_dict({name: scale * w for name, w in params.items()})
        assert_close(compiled(params, x), model(x))
    assert backend.graphs == 1
    apply, params = ps.functional(model)
    grads, loss = torch.compile(step, backend=backend, fullgraph=True)(params, x)
    assert_close((loss, dict(grads)), in_plain_torch(model, x))


def test_a_compiled_function_may_derive_an_apply():
    model, x = stack(count=0).append(nn.Dropout()), rows(4)
    apply, params = ps.functional(model)
    compiled = torch.compile(lambda p, x: apply.with_training(False)(p, x), backend="eager")
    for _ in range(2):
        assert_close(compiled(params, x), model.eval()(x))


def test_a_whole_apply_keeps_its_refusals():
    x = rows(4)
    for model, problem in [
        (stack(ClampingHard), "changed its weight"),
        (nn.BatchNorm1d(4).double(), "its buffer"),
    ]:
        before, (apply, params) = copy.deepcopy(model.state_dict()), ps.functional(model)
        with pytest.raises(ValueError, match=problem):
            torch.compile(apply, backend="aot_eager")(params, x)
        assert_close(model.state_dict(), before)


def test_a_compiled_apply_pickles_and_lets_go_of_its_weights():
    model, x = stack(), rows(2)
    apply, params = ps.functional(model, compile=True, compile_options={"backend": "eager"})
    weights = {name: w.clone() for name, w in params.items()}
    apply(weights, x)
    assert_close(pickle.loads(cloudpickle.dumps(apply))(params, x), model(x))
    weights = {name: w.clone() for name, w in params.items()}
    apply(weights, x)
    held = weakref.ref(weights.pop("1.up.weight").untyped_storage())
    assert held() is None


def test_a_lone_block_is_selected_and_not_its_layers():
    model, backend = ps.models.language_model(vocabulary=8, width=8, layers=1), Counting()
    apply, params = ps.functional(model, compile=True, **backend.options())
    assert_close(apply(params, tokens := torch.ones(1, 2).long()), model(tokens))
    assert (backend.graphs, backend.runs) == (1, 1)


def test_splitting_on_an_example_compiles_nothing():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    apply, _ = ps.functional(model, compile=nn.Linear, **(backend := Counting()).options())
    assert len(ps.split(apply, stages=2, example=torch.ones(2, 3))) == 2 and backend.graphs == 0
