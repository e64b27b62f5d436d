"""The tensor and context axes with each other feature."""

import gc
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import purescale as ps
from purescale.collector import collector_paused
from purescale.spmd.tensor import Part
from tests.helpers import simulate
from tests.spmd.law import check_module, exhaustive, own_rows, plain, plain_module, require_equal
from tests.spmd.models import batch_for, build, own_loss
from tests.spmd.programs import Cube

BOTH, TENSOR, CLOSE = {"context": 2, "tensor": 2}, {"tensor": 2}, 1e-5


def small_model():
    torch.manual_seed(0)
    return ps.models.language_model(vocabulary=11, width=8, heads=2, hidden=14, layers=2).double()


def small_batch():
    return torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(0))


def next_token(logits, ids):
    return F.cross_entropy(logits[:, :-1].mT, ids[:, 1:])


def small_loss(model, ids):
    return next_token(model(ids), ids)


@pytest.mark.parametrize(
    "options",
    [
        {"zero": 1},
        *exhaustive({"zero": 0}, {"zero": 2, "bucket_bytes": 100}, {"offload": True}, {"prefetch": 0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("axes", [TENSOR, *exhaustive(BOTH)], ids=str)
def test_zero_levels_in_steady_calls(options, axes):
    check_module(
        small_model(), small_loss, small_batch(), {"data": 2} | axes, calls=3, microbatches=2, **options
    )


@pytest.mark.parametrize("policy", ["full", *exhaustive("selective")])
def test_recomputation(policy):
    transforms = {"remat": LlamaDecoderLayer, "remat_policy": policy}
    check_module(build("llama"), own_loss, batch_for("llama"), BOTH, transforms=transforms, tolerance=CLOSE)


@pytest.mark.parametrize(
    ("name", "compiler", "axes", "more"),
    [
        *exhaustive(("llama", "eager", TENSOR, {})),
        pytest.param("llama", "inductor", BOTH, {}, marks=pytest.mark.exhaustive),
        pytest.param("gpt2", "aot_eager", BOTH, {"remat": r".*h\.\d"}, marks=pytest.mark.exhaustive),
        pytest.param("t5", "aot_eager", {"context": 3}, {}, marks=pytest.mark.exhaustive),
        pytest.param(
            "llama",
            "aot_eager",
            {"data": 2, "tensor": 2},
            {"remat": LlamaDecoderLayer, "remat_policy": "selective"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_compiled_blocks_run_on_parts(name, compiler, axes, more):
    products = []

    def backend(graph, inputs):
        names = ("linear", "addmm")
        products.extend(x for x in graph.graph.nodes if getattr(x.target, "__name__", "") in names)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    transforms = {"compile": True, "compile_options": {"backend": backend}, **more}
    check_module(
        build(name), own_loss, batch_for(name), axes, transforms=transforms, tolerance=CLOSE, calls=2
    )
    assert products
    if axes == TENSOR:
        assert {x.args[1].meta["example_value"].numel() for x in products} == {48 * 12, 48 * 24, 48 * 64}


def test_a_block_that_cannot_be_compiled_on_parts_is_refused_by_name():
    class Block(nn.Linear):
        def forward(self, x):
            return Cube.apply(super().forward(x), self.bias)

    model, transforms = (
        nn.Sequential(Block(4, 4)).double(),
        {"compile": "0", "compile_options": {"backend": "eager"}},
    )
    with pytest.raises(
        ps.CollectiveError, match="'0' cannot be compiled on the tensor and context axes: it calls"
    ):
        check_module(
            model,
            lambda model, x: model(x).mean(),
            torch.ones(2, 3, 4).double(),
            TENSOR,
            transforms=transforms,
        )


def test_mixed_precision_is_as_near_as_autocast():
    model, batch = build("llama").float(), batch_for("llama", rows=4, length=16)
    (apply, params), exact = ps.functional(model), plain_module(model, own_loss, batch)[1]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = plain_module(model, own_loss, batch)[1]

    def run(backend):
        mesh = backend.mesh(**BOTH)
        own = ps.shard(params, mesh, compute_dtype=torch.bfloat16)
        return dict(ps.unshard(ps.value_and_grad(lambda p, b: apply(p, **b).loss, mesh)(own, batch)[1], mesh))

    def error(grads):
        return sum((grads[name] - x).square().sum() for name, x in exact.items()).sqrt()

    assert error(rounded) / 10 < error(simulate(run, 4)[0]) < 1.5 * error(rounded)


@pytest.mark.parametrize(
    ("name", "kind", "zero", "axes"),
    [
        ("gpt2", "1f1b", 3, TENSOR),
        *exhaustive(("llama", "1f1b", 3, BOTH), ("llama", "zb_v", 1, BOTH), ("gpt2", "zb_v", 1, BOTH)),
    ],
)
def test_pipelines_hand_on_only_parts(name, kind, zero, axes):
    model, batch = (
        build(name, **{"n_layer" if name == "gpt2" else "num_hidden_layers": 4}),
        batch_for(name, 4, 8),
    )
    apply, params = ps.functional(model)
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2)
    stages = ps.split(apply, stages=schedule.stages, example=batch, inputs=lambda batch: batch)

    def run(backend):
        mesh = backend.mesh(pipe=2, **axes)
        pipe = ps.pipeline(stages, lambda output, _: output.loss, schedule, mesh)
        own = ps.shard(params, mesh, zero=zero, placement=pipe.param_placement)
        for _ in range(3):
            loss, grads = pipe.value_and_grad(own, batch)
        assert_close(pipe.evaluate(own, batch), loss)
        sent = [x.bytes for x in backend.record if x.label.startswith("gradient")]
        return loss, dict(ps.unshard(grads, mesh)), max(sent)

    sharers = 2 ** len(axes)
    sent = require_equal(simulate(run, 2 * sharers), plain_module(model, own_loss, batch), CLOSE)
    assert sent <= 2 * 8 * 48 * 8 // sharers


@pytest.mark.parametrize("name", ["adamw", *exhaustive("adafactor")])
def test_training_with_clipping_resumes_in_other_layouts(name, tmp_path):
    model, batch, cls = (
        small_model(),
        small_batch(),
        {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor}[name],
    )
    apply, params = ps.functional(model)
    rule = (
        ps.optim.adamw(1e-2, eps=1e-4, weight_decay=0.01)
        if name == "adamw"
        else ps.optim.from_torch(cls, lr=1e-2)
    )
    opt = ps.optim.chain(ps.optim.clip_by_global_norm(0.1), rule)

    def run(backend, axes, steps):
        mesh = backend.mesh(**axes)
        own = ps.shard(params, mesh, frozen=r".*qkv\.bias")
        tree = {"params": own, "state": opt.init(own)}
        tree, step = ps.restore(tmp_path, tree, mesh) if ps.latest_step(tmp_path) else (tree, 0)
        grad_fn = ps.value_and_grad(lambda p, ids: next_token(apply(p, ids), ids), mesh)
        for _ in range(steps):
            grads = grad_fn(tree["params"], own_rows(batch, mesh))[1]
            tree["params"], tree["state"] = ps.step(opt, tree["params"], tree["state"], grads, mesh)
        if steps:
            ps.save(tmp_path, tree, mesh, step=step + steps)
        return dict(ps.unshard(tree["params"], mesh)), ps.flatten_state(
            opt, tree["params"], tree["state"], mesh
        )

    def on(axes, steps):
        return ps.launch(run, axes, steps, ranks=torch.Size(axes.values()).numel(), engine="simulated")[0]

    saved = on({"tensor": 3}, 2)
    for axes in ({"tensor": 2, "data": 2}, {"data": 1}):
        weights, state = on(axes, 0)
        assert_close((weights, state["state"]), (saved[0], saved[1]["state"]), rtol=0, atol=0)
    twin = deepcopy(model)
    trained = [x for path, x in twin.named_parameters() if "qkv.bias" not in path]
    theirs = cls(trained, lr=1e-2, **{"eps": 1e-4} if name == "adamw" else {})
    for _ in range(3):
        theirs.zero_grad()
        small_loss(twin, batch).backward()
        nn.utils.clip_grad_norm_(trained, 0.1)
        theirs.step()
    assert_close(on(BOTH, 1)[0], dict(twin.named_parameters()))


def test_the_context_axis_shards_the_weights():
    params = ps.functional(small_model())[1]
    held = simulate(lambda backend: sum(map(len, ps.shard(params, backend.mesh(context=2)).leaves)), 2)
    assert sum(held) == sum(x.numel() for x in params.values())


def test_lora_is_split_with_its_host():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), config).double()
    found = check_module(model, own_loss, batch_for("llama"), TENSOR, tolerance=CLOSE)
    plan = {name.split("layers.0.")[-1]: split for name, split in found.plan.items()}
    assert not found.fallbacks
    for host, thin, dim in [
        ("self_attn.v_proj", "B", 0),
        ("self_attn.o_proj", "A", 1),
        ("mlp.down_proj", "A", 1),
    ]:
        assert (
            plan[f"{host}.base_layer.weight"] == plan[f"{host}.lora_{thin}.default.weight"] == ps.Split(dim)
        )


@pytest.mark.parametrize("axes", [TENSOR, *exhaustive({"context": 2})])
def test_generation(axes):
    model, ids = build("llama").eval(), batch_for("llama")["input_ids"]
    apply, params = ps.functional(model)

    def run(backend):
        torch.manual_seed(backend.rank)
        mesh = backend.mesh(**axes)
        own, generate = ps.shard(params, mesh), ps.with_weights(apply.method("generate"), mesh)
        logits = ps.with_weights(apply, mesh)(own, ids).logits
        return logits, *(generate(own, ids, max_new_tokens=3, do_sample=x) for x in (False, True))

    first, second = simulate(run, 2)
    assert type(first[0]) is torch.Tensor and first[2].equal(second[2])
    assert_close(
        first[:2], (model(ids).logits, model.generate(ids, max_new_tokens=3)), rtol=CLOSE, atol=CLOSE
    )


def test_a_second_model_and_evaluation():
    model, batch = small_model(), small_batch()
    apply, params = ps.functional(model)
    teacher = params | {"head.bias": params["head.bias"].flip(0)}

    def loss_fn(params, ids, teacher):
        logits = apply(params, ids)
        return next_token(logits, ids) + 0.5 * F.mse_loss(logits, apply(teacher, ids))

    def run(backend):
        mesh = backend.mesh(data=2, tensor=2)
        inputs = ps.shard(params, mesh), batch.tensor_split([1])[mesh.rows.rank], ps.shard(teacher, mesh)
        return ps.value_and_grad(loss_fn, mesh)(*inputs)[0], ps.evaluate(loss_fn, mesh)(*inputs)

    assert_close(simulate(run, 4), [(loss_fn(params, batch, teacher),) * 2] * 4)


def test_a_dry_run_sends_what_the_job_does():
    (apply, params), batch = ps.functional(small_model()), small_batch()

    def step(backend):
        mesh = backend.mesh(**BOTH)
        own = ps.shard(params, mesh)
        ps.value_and_grad(lambda p, ids: next_token(F.dropout(apply(p, ids)), ids), mesh)(own, batch)

    def activations(record):
        return [x for x in record if x.label.startswith(("parts", "sum of", "dim"))]

    real = simulate(lambda backend: step(backend) or backend.record, 4)[1]
    assert activations(ps.dry_run(step, ranks=4, rank=1).record) == activations(real) != []


def test_batch_norm_and_hooks_on_modules_and_weights():
    torch.manual_seed(0)
    layers = [nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 4), nn.Linear(4, 2)]
    model, batch = nn.Sequential(*layers).double(), torch.randn(6, 3).double()
    model[3].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0].flip(1) + outputs[0][:, :1],))
    model[4].register_forward_hook(lambda _, inputs, output: output * inputs[0][:, :2])
    model[0].weight.register_hook(lambda grad: grad.roll(1, 0))
    apply, params = ps.functional(model)

    def loss_fn(params, buffers, x):
        y, buffers = apply.with_buffers(params, buffers, x)
        return y.sin().mean(), buffers

    def run(backend):
        mesh = backend.mesh(data=2, tensor=2)
        loss, grads, buffers = ps.value_and_grad(loss_fn, mesh)(
            ps.shard(params, mesh), own_rows(batch, mesh), buffers=apply.buffers
        )
        return loss, dict(ps.unshard(grads, mesh)), buffers

    results = simulate(run, 4)
    (loss := model(batch).sin().mean()).backward()
    buffers = require_equal(results, (loss.detach(), {name: x.grad for name, x in model.named_parameters()}))
    assert_close(buffers, dict(model.named_buffers()))


def test_a_mixture_of_experts_without_its_own_axis():
    torch.manual_seed(0)
    model = ps.models.expert_language_model(experts=3, vocabulary=11, width=8, heads=2, layers=1).double()

    def run(model, ids):
        logits, (balance, *_) = model(ids)
        return next_token(logits, ids) + 0.1 * balance

    check_module(model, run, small_batch(), BOTH)


def test_a_users_kernel_gathers_until_it_has_a_rule():
    shapes = []

    def kernel(q, k, v):
        shapes.append(tuple(q.shape))
        return torch.from_numpy(k.detach().numpy() * 0).sum() + (q @ k.mT).softmax(-1) @ v

    class Attention(nn.Linear):
        def forward(self, x, attend):
            return attend(*super().forward(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4))

    torch.manual_seed(0)
    model, batch = Attention(3, 12).double(), torch.randn(1, 6, 3).double()
    for signature, heads in [(None, 2), ("bh**,bh**,bh**->bh**", 1)]:
        attend = ps.spmd.rule(kernel, signature)
        found = check_module(
            model, lambda model, x, attend=attend: model(x, attend).sin().sum(), batch, {"context": 2}
        )
        assert (1, heads, 6, 2) in shapes[-3:] and bool(found.fallbacks) == (signature is None)


def gradients_on_processes(backend, model, batch):
    mesh, (apply, params) = backend.mesh(**BOTH), ps.functional(model)
    grad_fn = ps.value_and_grad(lambda p, ids: next_token(apply(p, ids), ids), mesh)
    loss, grads = grad_fn(ps.shard(params, mesh), batch)
    return loss, dict(ps.unshard(grads, mesh))


def test_on_real_processes():
    model, batch = small_model(), small_batch()
    results = ps.launch(gradients_on_processes, model, batch, ranks=4, device="cpu")
    require_equal(results, plain_module(model, small_loss, batch))


def test_a_call_leaves_no_split_value_for_the_collector():
    (apply, params), batch = ps.functional(build("llama"), remat=r".*layers\.0"), batch_for("llama")

    def run(backend):
        mesh = backend.mesh(**BOTH)
        own, loss_fn = ps.shard(params, mesh), lambda p, x: apply(p, **x).loss
        ps.value_and_grad(loss_fn, mesh, microbatches=2)(own, batch)
        ps.evaluate(loss_fn, mesh, microbatches=2)(own, batch)

    gc.collect()
    with collector_paused():
        simulate(run, 4)
        assert not [x for x in gc.get_objects() if type(x) is Part]


def test_hand_written_stages_and_a_plain_tree():
    torch.manual_seed(0)
    params, batch = (
        {"a": torch.randn(6, 4).double(), "b": torch.randn(4, 6).double()},
        torch.randn(4, 3, 4).double(),
    )

    def first(p, x):
        return {"hidden": F.linear(x, p["a"]).sin(), "input": x}

    def second(p, x):
        return x["input"] + F.linear(x["hidden"].mul_(2), p["b"])

    def loss_fn(p, x):
        return second(p, first(p, x)).square().mean()

    def run(backend):
        mesh, schedule = (
            backend.mesh(pipe=2, tensor=2),
            ps.schedule_microbatches("zb_h1", devices=2, microbatches=2),
        )
        pipe = ps.pipeline(
            [ps.Stage(first, ["a"]), ps.Stage(second, ["b"])], lambda y, _: y.square().mean(), schedule, mesh
        )
        loss, grads = pipe.value_and_grad(ps.shard(params, mesh, placement=pipe.param_placement), batch)
        return (loss, ps.unshard(grads, mesh)), ps.value_and_grad(loss_fn, backend.mesh(**BOTH))(
            params, batch
        )

    for results in simulate(run, 4):
        require_equal(results, plain(loss_fn, params, batch))


@pytest.mark.parametrize("policy", ["full", pytest.param("selective", marks=pytest.mark.exhaustive)])
def test_a_compiled_block_that_recomputes_a_part(policy):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    model, runs = nn.Sequential(nn.Sequential(nn.LayerNorm(4), inner)).double(), []

    def backend(graph, _):
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    transforms = {
        "compile": "0",
        "compile_options": {"backend": backend},
        "remat": "0.1",
        "remat_policy": policy,
    }
    batch = torch.randn(1, 6, 4).double()
    check_module(model, lambda model, x: model(x).sin().mean(), batch, {"context": 2}, transforms=transforms)
    assert runs.count(runs[0]) == 4  # Each rank's forward pass, and then its backward pass.
