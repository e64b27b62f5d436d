"""A steady step never makes the host wait for the GPU, but under offload and experts."""

import numpy as np
import optree
import pytest
import torch

import purescale as ps
from tests.gpu.helpers import launch, never_waiting
from tests.jobs import Block, Job, Plan, lay_out, optimizer_of, rows_of
from tests.pipelining import test_asynchronous as asynchronous
from tests.pipelining.helpers import in_one_process, joined, layers, masked_error, rows

pytestmark = pytest.mark.gpu
SCHEDULE = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)


def waits(backend, job, plan, place=lambda x: x):
    """Whether the second step does."""
    mesh = backend.mesh(**plan.mesh)
    params, grad_fn = lay_out(job, plan, mesh)
    grad_fn, opt = getattr(grad_fn, "value_and_grad", grad_fn), optimizer_of(job)
    batch = optree.tree_map(place, rows_of(plan, mesh.along("data", "expert").rank, 0))

    def step(params, state, scale):
        _, grads = grad_fn(params, batch, key=0, loss_scale=scale)
        finite = ps.all_finite(grads, mesh) if scale else None
        params, state = ps.step(opt, params, state, grads, mesh, donate=plan.donate, when=finite)
        return params, state, scale and scale.adjust(finite)

    carried = step(params, opt.init(params), ps.LossScale(16) if job.scaled else None)
    try:
        with never_waiting():
            step(*carried)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return error
    return None


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_steady_step_does_not_wait(ranks):
    data = Plan({"data": ranks}, (3, 2), microbatches=2)
    schedules = [ps.schedule_microbatches(kind, devices=ranks, microbatches=2) for kind in ("1f1b", "zb_v")]
    narrow, fp16 = Job(dtype=torch.float32, clip="norm"), {"compute_dtype": torch.float16}
    cases = [
        *((narrow, data._replace(zero=zero, has_aux=True)) for zero in (None, 0, 1, 2, 3)),
        (
            narrow,
            data._replace(compute_dtype=torch.bfloat16, remat=Block, donate=False),
            torch.Tensor.pin_memory,
        ),
        *((narrow._replace(rule=rule), data) for rule in ("nadam", "muon and sgd", "per_tensor")),
        *(
            (narrow._replace(rule=rule, scaled=True), data._replace(**fp16))
            for rule in ("adamw", "nadam", "lamb")
        ),
        *(
            (narrow._replace(tied=True), Plan({"pipe": ranks}, (4,), schedule=schedule, has_aux=True), place)
            for schedule, place in zip(schedules, (torch.Tensor.cuda, torch.Tensor.cpu), strict=True)
        ),
    ]

    def run(backend):
        for case in cases:
            if error := waits(backend, *case):
                raise AssertionError(case) from error
        pipe, params, state = asynchronous.started(backend, asynchronous.ampnet(ranks, 2, 3))
        batches = [optree.tree_map(torch.Tensor.cuda, joined(update)) for update in asynchronous.data(3, 2)]
        params, state, _ = pipe.train_async(asynchronous.ADAM, params, state, batches)
        with never_waiting():
            pipe.train_async(asynchronous.ADAM, params, state, batches)
        # So the check can fail. Both ranks raise at one place.
        return bool(waits(backend, Job(top_k=1), Plan({"expert": ranks}, (3, 2))))

    assert launch(run, how="nccl", ranks=ranks, may_leave_calls=True) == [True] * ranks


HALVINGS = [0.5, 0.25, 0.125]
RATES = {
    "list": lambda n: HALVINGS[n],
    "dict": lambda n: dict(enumerate(HALVINGS)).get(n, 1) + 0 * n,
    "tensor": lambda n: torch.tensor([HALVINGS])[0, n],
    "numpy": lambda n: np.interp(n, range(3), HALVINGS),
    "bits": lambda n: 1 / (2 << n),
    "arithmetic": lambda n: 0.5 ** (n + 1),
}


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("rate", RATES)
def test_any_function_of_an_int_serves_as_a_rate(rate, skips):
    opt, weight = ps.optim.sgd(RATES[rate]), torch.zeros(2, device="cuda")
    state, grad = opt.init(weight), torch.ones(2, device="cuda")
    if skips:
        for taken in True, False, True, True:
            weight, state = ps.step(opt, weight, state, grad, when=torch.tensor(taken, device="cuda"))
    else:
        with never_waiting():
            for _ in range(3):
                weight, state = ps.step(opt, weight, state, grad)
    assert weight.tolist() == [-0.875] * 2


@pytest.mark.parametrize("how", ["nccl", "simulated"])
def test_a_pipeline_refuses_batches_that_differ_on_the_gpu(how, tmp_path):
    stages, weights = layers(2)
    refusal = "rank 0 and rank 1 are in one pipeline, but were given different batches"

    def run(backend):
        def started():
            pipe = ps.pipeline(stages, masked_error, SCHEDULE, backend)
            return pipe, ps.shard(weights, backend, placement=pipe.param_placement)

        same, own = (optree.tree_map(torch.Tensor.cuda, rows(4, seed)) for seed in (0, backend.rank))
        pipe, params = started()
        with pytest.raises(ValueError, match=refusal):
            pipe.value_and_grad(params, own)
        good, _ = pipe.value_and_grad(params, same if backend.rank else rows(4))
        later = {
            "the next call": lambda: pipe.evaluate(params, same),
            "unshard": lambda: ps.unshard(params, backend),
            "save": lambda: ps.save(tmp_path, params, backend, step=0),
        }
        for name, call in later.items():
            loss, grads = pipe.value_and_grad(params, own)
            if name == "the next call" and backend.rank:  # Only this rank's GPU is known to be there.
                assert loss.isnan() and all(leaf.isnan().all() for leaf in grads.leaves)
            with pytest.raises(ValueError, match=refusal):
                call()
        pipe, params, state = asynchronous.started(backend, asynchronous.ampnet(2, 2, 2))
        _, _, losses = pipe.train_async(asynchronous.ADAM, params, state, [same, own])
        assert losses.isnan().all()
        with pytest.raises(ValueError, match=refusal):
            pipe.train_async(asynchronous.ADAM, params, state, [same, same])
        return good

    expected, _ = in_one_process(stages, masked_error, weights, rows(4))
    torch.testing.assert_close(launch(run, how=how), [expected] * 2)
    assert ps.latest_step(tmp_path) is None


@pytest.mark.parametrize("how", ["nccl", "simulated"])
def test_batches_that_differ_in_the_last_call_fail_the_launch(how):
    stages, weights = layers(2)

    def run(backend):
        pipe = ps.pipeline(stages, masked_error, SCHEDULE, backend)
        params = ps.shard(weights, backend, placement=pipe.param_placement)
        for seed in 0, backend.rank:
            pipe.evaluate(params, optree.tree_map(torch.Tensor.cuda, rows(4, seed)))

    with pytest.raises(ps.CollectiveError, match="different batches"):
        launch(run, how=how)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_replica_hears_of_one_whose_batches_differ(device):
    stages, weights = layers(2)

    def run(backend):
        mesh = backend.mesh(pipe=2, data=2)
        pipe = ps.pipeline(
            stages, lambda y, batch: (masked_error(y, batch),) * 2, SCHEDULE, mesh, has_aux=True
        )
        params = ps.shard(weights, mesh, placement=pipe.param_placement)
        same, own = (optree.tree_map(lambda x: x.to(device), rows(4, seed)) for seed in (0, mesh.rank // 3))
        pipe.evaluate(params, same)
        with pytest.raises(ValueError, match="rank 1 and rank 3 are in one pipeline"):
            assert torch.stack(pipe.evaluate(params, own)).isnan().all()
            ps.unshard(params, mesh)

    launch(run, how="simulated", ranks=4)
