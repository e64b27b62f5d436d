import math
from dataclasses import replace
from functools import partial

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import purescale as ps
from purescale.trees.split_value import SplitValue
from tests.planning.jobs import initial, loss_of

# A FLOP takes a second, and nothing else any time.
IDEAL = ps.Cluster(
    devices=4,
    memory_bytes=math.inf,
    flops=1,
    memory_bandwidth=math.inf,
    link_bandwidth=math.inf,
    kernel_seconds=0,
    latency=0,
    overlap=0,
    device="cpu",
)
TOKENS = torch.zeros(1, 64, dtype=torch.long)


def language_model(width=128, layers=6, **sizes):
    with ps.meta_parameters():
        return ps.models.language_model(vocabulary=512, width=width, layers=layers, **sizes)


def mlp(layers=8):
    blocks = (
        nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False)) for _ in range(layers)
    )
    return nn.Sequential(*blocks)


def fixed(model, example, cluster, rows, mesh, zero=0, microbatches=1, schedule="1f1b", remat="none", **more):
    choices = {"zero": zero, "microbatches": microbatches, "schedule": schedule, "remat": remat}
    (only,) = ps.plan(model, example, cluster, rows=rows, mesh=mesh, **choices, **more)
    return only


def laid_out(plan, model, backend, batch, loss_fn=loss_of, init=None):
    """What the plan's own lines make, and this rank's rows."""
    names = {"ps": ps, "torch": torch, "backend": backend, "model": model, "init": init, "loss_fn": loss_fn}
    exec(plan.code, names := names | {"example": batch[:1]})
    ranks = names["mesh"].rows
    return names["mesh"], names["params"], names["grad_fn"], batch.tensor_split(ranks.size)[ranks.rank]


def train(plan, build, batch, steps, backend):
    mesh, params, grad_fn, rows = laid_out(plan, build(), backend, batch, init=initial)
    state = (opt := ps.optim.adamw(1e-3)).init(params)
    for _ in range(steps):
        params, state = ps.step(opt, params, state, grad_fn(params, rows)[1], mesh, donate=True)


def assert_runs(plans, model, batch, ranks, loss_fn=loss_of):
    expected = loss_fn(model(batch), batch)
    gradients = dict(
        zip(dict(model.named_parameters()), torch.autograd.grad(expected, [*model.parameters()]), strict=True)
    )

    def run(backend):
        for plan in plans:
            mesh, params, grad_fn, rows = laid_out(plan, model, backend, batch, loss_fn)
            loss, grads = grad_fn(params, rows)
            whole = ps.unshard(grads, mesh)
            torch.testing.assert_close(
                (loss, {x: whole[x] for x in gradients}), (expected, gradients), msg=plan.code
            )

    ps.launch(run, ranks=ranks, engine="simulated")


def test_a_sample_of_the_offered_plans_gives_one_processs_gradients():
    model, batch = (
        ps.models.language_model(vocabulary=13, width=8, layers=2, heads=2).double(),
        torch.randint(13, (4, 6)),
    )
    plans = ps.plan(model, batch, replace(IDEAL, devices=2), rows=4, microbatches=2)
    assert [x.step_seconds for x in plans] == sorted(x.step_seconds for x in plans)
    kinds = {key: x for x in plans for key in (tuple(x.mesh), x.schedule, x.remat)}
    assert {"interleaved_1f1b", "zb_v", "selective", ("data",), ("tensor",), ("context",)} <= kinds.keys()
    assert_runs(list(kinds.values()), model, batch, ranks=2)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", ["reference", "llama", "gpt2"])
@settings(max_examples=4, deadline=None)
@given(layers=st.integers(1, 5), ranks=st.sampled_from([4, 3, 2, 1]), rows=st.integers(1, 6), data=st.data())
def test_every_offered_plan_runs(family, layers, ranks, rows, data):
    import transformers

    sizes = {"vocab_size": 13, "hidden_size": 8, "num_hidden_layers": layers, "num_attention_heads": 2}
    model, loss_fn = ps.models.language_model(vocabulary=13, width=8, layers=layers, heads=2), loss_of
    if family != "reference":
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        config = transformers.AutoConfig.for_model(
            family, **sizes, **drops, intermediate_size=12, use_cache=False
        )
        model, loss_fn = (
            transformers.AutoModelForCausalLM.from_config(config),
            lambda y, x: loss_of(y.logits, x),
        )
    batch, cluster = (
        torch.randint(13, (max(rows, ranks), 6)),
        replace(IDEAL, devices=ranks, devices_per_node=2),
    )
    plans = ps.plan(model.double(), batch, cluster, rows=len(batch), loss_fn=loss_fn)
    assert_runs(data.draw(st.permutations(plans))[:10], model, batch, ranks, loss_fn)


def test_a_plan_is_a_pytree():
    plan = fixed(mlp(2), torch.ones(1, 32), IDEAL, 4, {"pipe": 2, "data": 2})
    assert optree.tree_map(lambda x: x, plan) == plan and plan.step_seconds in optree.tree_leaves(plan)


@pytest.mark.parametrize("remat", ["none", "full"])
def test_the_work_is_what_torch_counts_in_the_whole_model(remat):
    model, x = mlp(), torch.ones(6, 32)
    with FlopCounterMode(display=False) as counter:
        for block in model:
            x = (
                block(x)
                if remat == "none"
                else torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            )
        x.sum().backward()
    plan = fixed(model, torch.ones(1, 32), IDEAL, 24, {"data": 4}, microbatches=2, remat=remat)
    assert plan.step_seconds == counter.get_total_flops()


@pytest.mark.parametrize(("kind", "microbatches"), [("gpipe", 4), ("1f1b", 8), ("1f1b", 50)])
def test_a_pipeline_has_the_textbooks_bubble(kind, microbatches):
    plan = fixed(mlp(), torch.ones(1, 32), IDEAL, microbatches, {"pipe": 4}, 0, microbatches, kind)
    stage = 2 * 2 * 6 * 32 * 64
    assert plan.cuts == ("2", "4", "6")
    assert plan.step_seconds == pytest.approx((microbatches + 3) * stage, rel=0.02)


def test_a_group_that_spans_nodes_shares_their_network():
    cluster = replace(
        IDEAL, flops=math.inf, devices_per_node=2, link_bandwidth=100, network_bandwidth=1, peak_flops=1
    )
    stage = 4 * 4 * 2 * 32 * 64
    inside, across = (
        fixed(mlp(), torch.ones(1, 32), cluster, 2, dict.fromkeys(axes, 2)).seconds["weight transfers"]
        for axes in (("pipe", "data"), ("data", "pipe"))
    )
    assert (inside, across) == pytest.approx((stage / 100, stage / 0.5))


def test_blocks_of_one_shape_and_two_kinds_are_priced_apart():
    """Gemma's loop, too, finds each block's kind of attention by its index."""

    class Block(nn.Linear):
        def forward(self, x, kind):
            assert kind == self.kind
            runs.add(self.index)
            return super().forward(super().forward(x) if kind == "full" else x)

    class Model(nn.ModuleList):
        def forward(self, x):
            for block, kind in zip(self, kinds, strict=False):
                x = block(x, kind)
            return x

    kinds, runs = ["sliding", "sliding", "full"] * 3, set()
    model = Model(Block(8, 8) for _ in kinds)
    for index, block in enumerate(model):
        block.index, block.kind = index, kinds[index]
    flat, cluster = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))), replace(IDEAL, devices=1)
    found, expected = (fixed(x, torch.ones(1, 8), cluster, 4, {"data": 1}) for x in (model, flat))
    assert found.seconds["compute"] == pytest.approx(expected.seconds["compute"])
    assert runs == {0, 1, 2}


def test_gradients_of_narrow_weights_travel_in_float32():
    cluster = replace(IDEAL, flops=math.inf, peak_flops=1, link_bandwidth=1)
    model, batch = mlp(2).bfloat16(), torch.ones(4, 32).bfloat16()
    plan = fixed(model, batch, cluster, 4, {"data": 4}, zero=2)

    def run(backend):
        _, params, grad_fn, rows = laid_out(plan, model, backend, batch, lambda y, _: y.mean())
        start = len(backend.record)
        grad_fn(params, rows)
        return sum(x.bytes for x in backend.record[start:])

    sent = ps.launch(run, ranks=4, engine="simulated")[0]
    assert plan.seconds["weight transfers"] == pytest.approx(sent, rel=0.05)


def test_a_mesh_that_the_model_refuses_leaves_the_others():
    class WholeOnly(nn.Linear):
        def forward(self, x):
            if isinstance(self.weight, SplitValue):
                raise ValueError("it needs whole weights")
            return super().forward(x)

    model, cluster = nn.Sequential(WholeOnly(4, 4), WholeOnly(4, 4)), replace(IDEAL, devices=2)
    job = partial(ps.plan, model, torch.ones(1, 4), cluster, rows=1, remat="none", zero=0, schedule="1f1b")
    assert [plan.mesh for plan in job()] == [{"pipe": 2}]
    with pytest.raises(ValueError, match="it needs whole weights"):
        job(mesh={"tensor": 2})


LAYOUTS = [
    ({"data": 4}, 3, 2, "none"),
    *(
        pytest.param(*layout, marks=pytest.mark.exhaustive)
        for layout in [
            ({"data": 4}, 0, 1, "none"),
            ({"data": 4}, 0, 4, "selective"),
            ({"data": 4}, 1, 4, "full"),
            ({"data": 4}, 2, 2, "none"),
            ({"data": 4}, 3, 1, "full"),
            ({"replica": 2, "data": 2}, 3, 2, "none"),
            ({"data": 2, "tensor": 2}, 2, 2, "none"),
            ({"data": 2, "context": 2}, 3, 2, "full"),
            ({"pipe": 2, "data": 2}, 1, 4, "none"),
            ({"pipe": 2, "data": 2}, 3, 8, "full"),
        ]
    ),
]


@pytest.mark.parametrize(("mesh", "zero", "microbatches", "remat"), LAYOUTS)
def test_memory_and_traffic_are_those_of_the_whole_models_dry_run(mesh, zero, microbatches, remat):
    build, batch = partial(language_model, 512, 8), torch.zeros(16, 256, dtype=torch.long)
    cluster = replace(IDEAL, flops=math.inf, peak_flops=1, link_bandwidth=1)
    plan = fixed(build(), batch, cluster, 16, mesh, zero, microbatches, remat=remat, loss_fn=loss_of)
    one, two = (ps.dry_run(partial(train, plan, build, batch, steps), ranks=4) for steps in (1, 2))
    sent = [sum(x.bytes for x in run.record if x.kind != "exchange") for run in (one, two)]
    waits = plan.seconds["weight transfers"] + plan.seconds["activation transfers"]
    assert waits == pytest.approx(sent[1] - sent[0], rel=0.1)
    assert plan.peak_bytes == pytest.approx(two.peak_bytes, rel=0.12)


@pytest.mark.exhaustive
def test_a_compiled_block_keeps_about_what_torchs_compiler_does():
    from transformers import LlamaConfig, LlamaForCausalLM

    def kept(layers):
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 224,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
        }
        model = LlamaForCausalLM(
            LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=16, use_cache=False)
        )
        cluster = ps.Cluster.of("h100", devices=1)
        few, many = (fixed(model, TOKENS, cluster, rows, {"data": 1}).peak_bytes for rows in (1000, 2000))
        apply, params = ps.functional(model, compile=True)
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        def loss_fn(params, tokens):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                return ps.Sum(apply(params, tokens).logits.sum())

        ps.value_and_grad(loss_fn, None)(
            ps.shard(params, None, zero=0, compute_dtype=torch.bfloat16), TOKENS[[0] * 7]
        )
        return torch.tensor([(many - few) / 1000, sum(x for x in storages.values() if x % 7 == 0) / 7])

    predicted, measured = (kept(4) - kept(2)).tolist()
    assert predicted == pytest.approx(measured, rel=0.1)


def test_a_model_that_needs_all_its_blocks_is_run_whole():
    class Counted(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(mlp(4))

        def forward(self, x):
            for index in range(4):
                x = self.blocks[index](x)
            return x

    plans = [fixed(model, torch.ones(1, 32), IDEAL, 4, {"data": 4}) for model in (Counted(), mlp(4))]
    assert plans[0].step_seconds == plans[1].step_seconds


def test_batch_norm_is_offered_no_microbatches_and_the_model_is_left_alone():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3)))
    plans = ps.plan(
        model, torch.ones(1, 4), replace(IDEAL, devices=2), rows=8, mesh={"data": 2}, remat="none"
    )
    assert {plan.microbatches for plan in plans} == {1}
    assert len(model) == 3 and not model[0]._forward_pre_hooks

    def run(backend):
        _, params, grad_fn, rows = laid_out(plans[0], model, backend, batch, lambda y, _: y.mean())
        return grad_fn(params, rows, buffers=dict(model.named_buffers()))[2]["0.1.running_mean"]

    batch = torch.randn(8, 4)
    mean, _ = ps.launch(run, ranks=2, engine="simulated")
    torch.testing.assert_close(mean, 0.1 * model[0][0](batch).mean(0))


def test_when_nothing_fits_it_says_by_how_much():
    job = partial(ps.plan, mlp(), torch.ones(1, 32), rows=4, mesh={"data": 4}, remat="none")
    least = min(plan.peak_bytes for plan in job(IDEAL))
    with pytest.raises(
        ValueError, match=f"{least / 2**31:.4g} GiB over.*leave mesh and remat .* 2 times the devices"
    ):
        job(replace(IDEAL, memory_bytes=least / 2))
    assert not job(replace(IDEAL, memory_bytes=1), zero=3, microbatches=1)[0].fits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"data": 3}}, "multiply to the 4 ranks, and {'data': 3} do not"),
        ({"mesh": {"rows": 4}}, "no mesh axis 'rows'"),
        ({"mesh": {"data": -2, "pipe": -2}}, "'data' needs a size that is a positive integer"),
        ({"mesh": {"expert": 4}}, "no experts"),
        ({"mesh": {"pipe": 4}}, "at most 2 stages"),
        ({"mesh": {"data": 4}, "microbatches": 3}, "8 rows must give one to each microbatch"),
        ({"zero": 4}, "zero must be one of"),
        ({"schedule": "ampnet"}, "schedule must be one of"),
        ({"remat": "some"}, "remat must be one of"),
    ],
)
def test_choices_that_cannot_be_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ps.plan(mlp(2), torch.ones(1, 32), IDEAL, rows=8, **options)


def test_a_cluster_takes_a_gpus_figures_and_the_users():
    usual, own = (
        ps.Cluster.of("A100-40GB", devices=8),
        ps.Cluster.of("a100", devices=8, network_gbps=800, memory_gib=9),
    )
    assert (usual.memory_bytes, own.memory_bytes) == (40 * 2**30, 9 * 2**30)
    assert own.network_bandwidth == usual.network_bandwidth / 2
    with pytest.raises(ValueError, match="'z80' is not known: choose from a100"):
        ps.Cluster.of("z80", devices=1)
    with pytest.raises(ValueError, match="flops must be positive"):
        replace(usual, flops=0)


@pytest.mark.exhaustive
def test_real_ranks_agree_on_the_cluster_that_they_measure():
    first, second = ps.launch(ps.Cluster.measure, ranks=2)
    assert first == second and (first.devices, first.devices_per_node, first.device) == (2, 2, "cpu")
    assert 1e8 < first.flops < 1e13 and 1e6 < first.link_bandwidth < 1e12


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", [{"pipe": 2}, {"pipe": 2, "tensor": 2}])
def test_a_gpus_plan_runs_with_its_blocks_compiled(mesh):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, batch = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=13)), torch.randint(13, (2, 6))
    ranks = math.prod(mesh.values())
    plan = fixed(model, batch, ps.Cluster.of("h100", devices=ranks), 2, mesh, 3, 2, remat="selective")
    quick = 'compile=True, compile_options={"backend": "aot_eager", "fullgraph": True}'
    plan = plan._replace(code=plan.code.replace("compile=True", quick).replace("torch.compile", ""))

    def run(backend):
        _, params, grad_fn, rows = laid_out(plan, model, backend, batch, lambda y, x: loss_of(y.logits, x))
        return grad_fn(params, rows)[0].item()

    expected = loss_of(model(batch).logits, batch).item()
    assert quick in plan.code
    assert ps.launch(run, ranks=ranks, engine="simulated") == pytest.approx([expected] * ranks, rel=0.01)
