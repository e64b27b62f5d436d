"""What a graph does not show of a loss is learnt by calling it again, on one rank alone."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import purescale as ps
from tests.gradients.helpers import t
from tests.gradients.losses import CLASS_WEIGHTS, PARAMS, Cut, batch_of, ce, hidden, refusals
from tests.helpers import simulate

compiled = partial(torch.compile, backend="aot_eager", dynamic=True)
compiled_ce = compiled(lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()))
RANKS, EARLY = Cut((4, 4)), Cut((4,), schedule="1f1b", is_early=True)


@pytest.mark.each_once
@pytest.mark.parametrize("cut", [RANKS, EARLY, EARLY._replace(is_early=False)])
@pytest.mark.parametrize(
    "around",
    [lambda p, loss: loss, lambda p, loss: loss.mean() / 2 + p["inner"].norm()],
    ids=["bare", "with a penalty"],
)
def test_a_compiled_mean_has_its_count(around, cut):
    loss = lambda p, out, b: around(p, compiled_ce(out, b["y"]))  # noqa: E731
    assert not refusals(loss, cut, oracle=lambda p, out, b: around(p, ce(out, b)), calls=2)


@pytest.mark.parametrize("loss", [lambda out: out.square().sum(), lambda out: out.mean() * len(out)])
def test_a_compiled_sum_is_refused(loss):
    fast = compiled(loss)
    found = refusals(lambda p, out, b: fast(out), RANKS)
    assert ["ps.Sum(total)" in text for text in found] == [True, True]


def test_compiled_class_weights_of_zero_give_no_nan():
    batch, loss = batch_of(8, is_padded=False), compiled(partial(ce, weight=CLASS_WEIGHTS))
    batch["y"][:2] = 2
    assert not refusals(lambda p, out, b: loss(out, b), RANKS, batch)


def test_a_compiled_hugging_face_loss_is_right_in_each_step_and_compiles_once():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, use_cache=False, **sizes))
    compiler, params = CompileCounterWithBackend("aot_eager"), dict(model.named_parameters())
    fast = torch.compile(partial(torch.func.functional_call, model), backend=compiler)

    def loss_fn(params, batch):
        return fast(params, (), {"input_ids": batch["ids"], "labels": batch.pop("labels")}).loss

    grad_fn, compiles = ps.value_and_grad(loss_fn, microbatches=2), []
    for lengths in [0, 0, 4, 2], [4, 3, 1, 1], [1, 4, 4, 4]:
        ids = torch.randint(9, (4, 5))
        labels = ids.masked_fill(torch.arange(5) > torch.tensor(lengths)[:, None], -100)
        loss = model(ids, labels=labels).loss
        grads = dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))
        assert_close(grad_fn(params, {"ids": ids, "labels": labels}), (loss.detach(), grads))
        compiles.append(compiler.frame_count)
    assert compiles[0] == compiles[-1] > 0


def test_ranks_whose_reruns_overlap_leave_compilation_on():
    assert not refusals(lambda p, out, b: 2 * ce(out, b) + 1, Cut((2, 0, 3), 1, zero=3))
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(t(0)) == 1


def test_a_compiled_count_that_is_drawn_is_right_or_refused():
    masks, x = [], torch.arange(40.0).double()

    def loss_fn(generator, p, x):
        mask = torch.rand(len(x), generator=generator) < 0.5
        masks.extend([mask] * torch.is_grad_enabled())
        return mean((p["w"] * x)[mask])

    mean = compiled(lambda x: x.mean())
    _, grads = ps.value_and_grad(partial(loss_fn, None), microbatches=2)({"w": t(1)}, x)
    assert_close(grads["w"][0], x[torch.cat(masks)].mean())
    with pytest.raises(ValueError, match="counts that a rerun does not repeat"):
        ps.value_and_grad(partial(loss_fn, torch.Generator()), microbatches=2)({"w": t(1)}, x)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
@pytest.mark.parametrize("hidden_fault", ["a factor", "a list of rows", "a buffer"])
def test_a_check_that_runs_out_of_memory_is_not_passed(hidden_fault, error):
    def fitting(x):
        if len(x) > 2:
            raise error
        return x

    def counting(p, buffers, x):
        return (p["w"] * fitting(x)).mean(), {"seen": buffers["seen"] + len(x)}

    loss_fn, batch, more = {
        "a factor": (lambda p, x: (p["w"] * fitting(x)).mean() * len(x), t(1, 2, 3, 4), {}),
        "a list of rows": (lambda p, x: (p["w"] * torch.cat(fitting(x))).mean(), [t(1, 2), t(3, 4)], {}),
        "a buffer": (counting, t(1, 2, 3, 4), {"buffers": {"seen": t(0)}}),
    }[hidden_fault]
    with pytest.raises(error, match="Use more microbatches"):
        ps.value_and_grad(loss_fn, microbatches=2)({"w": t(1)}, batch, **more)


def test_a_mean_through_item_has_its_count_and_logging_costs_nothing_in_a_steady_step():
    assert not refusals(lambda p, out, b: ce(out, b) + ce(out.sin(), b).item(), RANKS, calls=2)
    assert len(refusals(lambda p, out, b: ce(out, b) + out.mean().item(), RANKS)) == 2
    log = []

    def loss_fn(p, x):
        log.append((loss := (p["w"] * x).mean()).item())
        return 0.5 - loss

    grad_fn = ps.value_and_grad(loss_fn, microbatches=2)
    grad_fn({"w": t(1)}, t(1, 2))
    log.clear()
    assert_close(grad_fn({"w": t(1)}, t(1, 3, 8))[0], t(-3.5)[0])
    assert log == [2, 8]


def test_a_scalar_of_the_batch_may_scale_an_evaluation():
    eval_fn = ps.evaluate(lambda p, b: b["factor"] * (p["w"] * b["x"]).mean(), microbatches=2)
    assert_close(eval_fn({"w": t(1)}, {"x": t(1, 2, 6), "factor": t(2)[0]}), t(6)[0])


def centred(backend, z):
    total = backend.all_reduce(torch.cat([z.sum(0), z.new_full([1], len(z))]))
    return z - total[:-1] / total[-1]


def taught(backend, z):
    teacher = ps.with_weights(lambda p, z: p["w"].mean() * z, backend)
    with torch.no_grad():
        target = teacher({"w": t(3, 3)}, z)
    return z - target


class Alone:
    all_reduce, all_gather, all_gather_object = torch.clone, torch.clone, lambda value: [value]


COMMUNICATING = {
    "a sum": centred,
    "gathered rows": lambda backend, z: z - backend.all_gather(z[:, None].sum(0)).sum(0),
    "objects": lambda backend, z: z + backend.all_gather_object(1)[0],
    "a teacher": lambda backend, z: taught(None if backend is Alone else backend, z),
}


@pytest.mark.parametrize("name", COMMUNICATING)
@pytest.mark.parametrize(
    ("loss", "is_refused"),
    [
        (lambda z: 2 * z.square().mean() + z.detach().sin().mean(), False),
        (lambda z: z.square().mean() * len(z), True),
        (lambda z: z.square().mean() + z.detach().sin().sum(), True),
    ],
    ids=["means", "times the rows", "a sum with no gradient"],
)
def test_a_loss_that_communicates_is_held_to_the_same(name, loss, is_refused):
    params, x = {"inner": PARAMS["inner"]}, batch_of(6)["x"][:, 0]

    def loss_fn(backend, p, x):
        return loss(COMMUNICATING[name](backend, x @ p["inner"]))

    def run(backend):
        grad_fn = ps.value_and_grad(partial(loss_fn, backend), backend)
        own = x.split([3, 3] if is_refused else [2, 4])[backend.rank]
        if is_refused:
            with pytest.raises(ValueError, match=r"ps\.Sum\(total\)"):
                grad_fn(params, own)
        else:
            leaf = params["inner"].clone().requires_grad_()
            (value := loss_fn(Alone, {"inner": leaf}, x)).backward()
            assert_close([grad_fn(params, own) for _ in range(2)], [(value, {"inner": leaf.grad})] * 2)

    simulate(run, 2)


@pytest.mark.parametrize("has_middle", [False, True])
@pytest.mark.parametrize(
    ("side", "is_refused"),
    [
        (lambda z, b: ce(z[..., :3], b), False),
        (lambda z, b: z.mean(), True),
        (lambda z, b: z.sum(), True),
        (lambda z, b: z.new_ones(()), False),
    ],
    ids=["the same count", "another count", "a sum", "a constant"],
)
def test_a_scalar_with_no_gradient_keeps_its_count_between_stages(side, is_refused, has_middle):
    fns = [
        lambda p, b: {"z": (z := hidden(p, b)), "side": side(z.detach(), b)},
        *[lambda p, x: x | {"side": x["side"] / 1}] * has_middle,
        lambda p, x: x | {"z": x["z"] @ p["outer"]},
    ]
    leaves, batch = {name: x.clone().requires_grad_() for name, x in PARAMS.items()}, batch_of(4)

    def loss_fn(y, b):
        return ce(y["z"], b) + y["side"]

    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=len(fns), microbatches=2)
        pipe = ps.pipeline([ps.Stage(fn, PARAMS) for fn in fns], loss_fn, schedule, backend)
        params = ps.shard(PARAMS, backend, placement=pipe.param_placement)
        for _ in range(2):
            if is_refused:
                with pytest.raises(ValueError, match=r"ps\.Sum\(total\)"):
                    pipe.value_and_grad(params, batch)
            else:
                expected = loss_fn(fns[-1](leaves, fns[0](leaves, batch)), batch)
                assert_close(pipe.value_and_grad(params, batch)[0], expected.detach())

    simulate(run, len(fns))
