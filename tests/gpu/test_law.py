"""The law on GPUs: each job is trained one way, saved, and resumed another way."""

import optree
import pytest
import torch
from hypothesis import Phase, given, settings

import purescale as ps
from tests.comm import conformance
from tests.gpu.helpers import each_way, launch
from tests.helpers import swept
from tests.jobs import Block, Job, Plan, Referee, train
from tests.jobs.combinations import check
from tests.jobs.strategies import examples
from tests.pipelining import test_asynchronous as asynchronous
from tests.pipelining.helpers import assert_exact, joined

pytestmark = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16


def data(zero, **options):
    return Plan({"data": 2}, (3, 2), zero, **options)


def pipeline(kind, mesh=None, rows=(5,), **options):
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2)
    return Plan(mesh or {"pipe": 2}, rows, schedule=schedule, microbatches=2, **options)


ON_TWO = [
    (Job(clip="norm"), data(0, microbatches=2), data(1, has_aux=True, waits_for_save=False)),
    (Job(rule="nadam", tied=True), data(2, microbatches=2, donate=False), data(3, remat=Block)),
    (Job(rule="muon and sgd", dtype=torch.float32), data(3, offload=True, microbatches=3), data(None)),
    (
        Job(rule="lamb and adamw", dtype=torch.float32, frozen=r".*\.bias"),
        data(3, compute_dtype=BF16, reduce_dtype=BF16),
        data(0, compute_dtype=BF16, offload=True, donate=False),
    ),
    (
        Job(rule="per_tensor and adamw", dtype=torch.float32, scaled=True, overflow=1, clip="norm"),
        data(2, compute_dtype=FP16),
        data(3, compute_dtype=FP16, offload=True),
    ),
    (Job(tied=True, chained=False), pipeline("1f1b", has_aux=True), pipeline("zb_v", offload=True)),
    (Job(top_k=2), Plan({"expert": 2}, (3, 0)), Plan({"expert": 2}, (1, 2), 2, offload=True)),
]
ON_FOUR = [
    (
        Job(tied=True, top_k=1, rule="rmsprop"),
        Plan({"replica": 2, "data": 2}, (1, 0, 2, 3), microbatches=2),
        pipeline("zb_h1", {"pipe": 2, "expert": 2}, (2, 3)),
    )
]


@pytest.mark.parametrize(
    ("how", "cases"),
    [
        ("nccl", ON_TWO),
        ("nccl", ON_FOUR),
        ("shared", ON_TWO[2:3]),
        ("simulated", ON_TWO[::3]),
        swept("simulated", ON_TWO + ON_FOUR),
    ],
    ids=["nccl", "nccl-4", "shared", "simulated", "simulated-all"],
)
def test_every_layout_equals_plain_torch(how, cases, tmp_path):
    def run(backend, cases):
        assert backend.device.type == "cuda"
        return [
            [train(backend, job, plan, 2, tmp_path / f"{backend.size} {number}") for plan in plans]
            for number, (job, *plans) in enumerate(cases)
        ]

    for ranks in {plan.ranks for _, plan, _ in cases}:
        alike = [case for case in cases if case[1].ranks == ranks]
        on_ranks = launch(run, alike, how=how, ranks=ranks)
        for number, (job, *plans) in enumerate(alike):
            referee = Referee(job)
            for leg, plan in enumerate(plans):
                referee.follow(plan, [results[number][leg] for results in on_ranks])


@settings(phases=[Phase.generate], max_examples=3)
@given(examples(costly=False))
def test_everything_with_everything(example):
    check(*example, device="cuda:0")


def test_causal_attention_by_queries_under_selective_recomputation():
    plan = Plan({"context": 2}, (1,), remat=Block, remat_policy="selective")
    check(Job(heads=1), plan, Plan({"data": 1}, (1,)), device="cuda:0")


@pytest.mark.each_once
@pytest.mark.parametrize("how", ["nccl", "simulated"])
@pytest.mark.parametrize("replicas", [2, 1])
def test_asynchronous_pipelines_equal_a_serial_replay(how, replicas):
    cases = [("predict", "adam", {"zero": 2}), ("stash", "sgd", {"zero": 1, "offload": True})]
    updates = asynchronous.data(4, 2)

    def run(backend):
        mesh, results = backend.mesh(pipe=2, data=replicas), []
        mine = lambda x: x.to(mesh.device)[mesh["data"].rank :: replicas]  # noqa: E731
        for policy, name, options in cases:
            opt = asynchronous.OPTIMIZERS[name][0]
            pipe, params, state = asynchronous.started(mesh, asynchronous.ampnet(2, 2, 4), opt, **options)
            batches = [optree.tree_map(mine, joined(update)) for update in updates]
            params, _, losses = pipe.train_async(opt, params, state, batches, weights=policy)
            results.append((ps.unshard(params, mesh), losses))
        return results

    expected = [asynchronous.replayed(2, policy, name, updates) for policy, name, _ in cases]
    assert_exact(launch(run, how=how, ranks=2 * replicas), [expected] * 2 * replicas)


@each_way
def test_collectives(how):
    def run(backend):
        conformance.all_dtypes(backend)
        conformance.objects(backend)
        x = torch.full((2,), backend.rank + 1.0, device=backend.device, requires_grad=True)
        gathered = backend.all_gather(x)
        return gathered.detach(), torch.autograd.grad(gathered.square().sum(), x)[0]

    found = launch(run, how=how)
    assert [[x.tolist() for x in pair] for pair in found] == [[[1, 1, 2, 2], [4, 4]], [[1, 1, 2, 2], [8, 8]]]


def test_a_simulated_backward_on_autograds_threads_is_refused():
    def run(backend):
        x = torch.ones(2, device=backend.device, requires_grad=True)
        with torch.inference_mode(False):
            backend.all_reduce(x).sum().backward()

    with pytest.raises(ps.CollectiveError, match=r"set_multithreading_enabled\(False\)"):
        launch(run, how="simulated")


def test_buffers_and_aux_may_come_from_the_host():
    norm, x = torch.nn.BatchNorm1d(2).eval(), torch.arange(12.0).view(6, 2)

    def run(backend):
        apply, params = ps.functional(norm)

        def loss_fn(params, buffers, x):
            y, buffers = apply.with_buffers(params, buffers, x)
            counts = torch.tensor(y.numel()), torch.full((2,), len(y))
            aux = [
                ps.Mean(y.sum(), counts[0]),
                ps.Mean(y.sum(0), counts[1]) + 0.0,
                ps.Mean(torch.tensor(1.0), 2),
            ]
            return (ps.Mean(y.sum(), counts[0]) + y.new_ones(()), aux), buffers

        grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=2, has_aux=True)
        return grad_fn(ps.shard(params, backend), x.chunk(2)[backend.rank], buffers=apply.buffers)[::2]

    y = norm(x).detach()
    expected = (y.mean() + 1, [y.mean(), y.mean(0), torch.tensor(0.5)]), dict(norm.named_buffers())
    torch.testing.assert_close(launch(run), [expected] * 2)


def test_dropout_draws_from_the_gpus_generator_and_recomputation_repeats_it():
    class Drop(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.ones(256))

        def forward(self):
            return torch.nn.functional.dropout(self.w)

    def run(backend):
        apply, params = ps.functional(torch.nn.Sequential(Drop()), remat=Drop)
        loss_fn = lambda params, _: (ps.Mean((y := apply.method("0")(params)).sum(), 1), y)  # noqa: E731
        grad_fn, params = ps.value_and_grad(loss_fn, backend, has_aux=True), ps.shard(params, backend)
        calls = [grad_fn(params, torch.ones(1), key=key) for key in (0, 0, None)]
        return [(y, ps.unshard(grads, backend)["0.w"]) for (_, y), grads in calls]

    for how in "processes", "simulated":
        first, second = launch(run, how=how)
        for (mine, grad), (theirs, _) in zip(first, second, strict=True):
            assert not torch.equal(mine, theirs)
            assert torch.equal(grad, (mine + theirs) / 2)
        assert torch.equal(first[0][0], first[1][0])
        assert not torch.equal(first[0][0], first[2][0])


def test_an_init_that_draws_on_the_gpu_gives_every_rank_the_same_weights():
    def run(backend):
        init = lambda path, meta, generator: torch.randn(meta.shape, device=backend.device)  # noqa: E731
        return ps.shard(torch.empty(8, device="meta"), backend, zero=0, init=init).leaves[0]

    assert torch.equal(*launch(run, how="simulated"))


def test_a_device_in_a_stages_output_means_the_next_ranks_own():
    first = ps.Stage(lambda params, x: (x * params["a"], x.device), ["a"])
    second = ps.Stage(lambda params, y: y[0] * params["b"] + torch.ones(1, device=y[1]), ["b"])

    def run(backend):
        schedule = ps.schedule_microbatches("gpipe", devices=2, microbatches=1)
        pipe = ps.pipeline([first, second], lambda y, _: y.mean(), schedule, backend)
        params = ps.shard(
            {"a": torch.tensor(2.0), "b": torch.tensor(3.0)}, backend, placement=pipe.param_placement
        )
        return pipe.evaluate(params, torch.ones(2)).item()

    assert launch(run) == [7, 7]


def test_check_layouts_takes_parameters_on_the_gpu():
    params, batch = {"w": torch.ones(3, dtype=torch.float64, device="cuda")}, torch.rand(4, 3).double().cuda()
    with pytest.raises(AssertionError):
        ps.testing.check_layouts(
            lambda params, x: ps.Mean((x @ params["w"]).square().mean(), 1), params, batch
        )
