"""Programs that use streams and pinned memory rightly. The emulated GPU fails a test that leaves a race."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.gpu.helpers import each_way, launch
from tests.helpers import swept
from tests.pipelining import test_asynchronous as asynchronous
from tests.pipelining.helpers import joined

pytestmark = pytest.mark.gpu
X = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Fork(nn.Module):
    """Two branches at once. The side stream is joined only after the next block has begun."""

    def __init__(self, side_first):
        super().__init__()
        self.main, self.side, self.side_first = nn.Linear(4, 4), nn.Linear(4, 4), side_first

    def forward(self, x, stream):
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
            x.record_stream(stream)
        y = None if self.side_first else self.main(x)
        with torch.cuda.stream(stream):
            beside = self.side(x).tanh()
        return self.main(x) if self.side_first else y, beside


class Forks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Fork(side_first) for side_first in (False, True, False, True))
        self.double()

    def forward(self, x):
        stream, branches = torch.cuda.Stream() if x.is_cuda else None, []
        for block in self.blocks:
            x, beside = block(x, stream)
            branches.append(beside)
        if stream is not None:
            torch.cuda.current_stream().wait_stream(stream)
            for beside in branches:
                beside.record_stream(torch.cuda.current_stream())
        return (x + sum(branches)).square()


def plain_gradients(model, x):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(model(x).mean(), weights), strict=True))


@pytest.mark.parametrize("how", ["nccl", swept("simulated")])
def test_a_model_may_use_a_side_stream(how):
    model = Forks()
    layouts = [
        *(({"data": 2}, {"zero": zero}) for zero in (2, 3)),
        ({"data": 2}, {"offload": True}),
        ({"replica": 2}, {"zero": 3}),
        ({"replica": 2}, {"zero": 3, "compute_dtype": torch.float32}),
    ]

    def run(backend):
        apply, weights = ps.functional(model)
        results = []
        for axes, options in layouts:
            mesh = backend.mesh(**axes)
            params = ps.shard(weights, mesh, units=Fork, **options)
            grad_fn = ps.value_and_grad(lambda params, x: apply(params, x).mean(), mesh, microbatches=2)
            for _ in range(2):
                _, grads = grad_fn(params, X.chunk(2)[mesh.rank])
            results.append(dict(ps.unshard(grads, mesh)))
        return results

    assert_close(launch(run, how=how)[0], [plain_gradients(model, X)] * len(layouts), rtol=1e-4, atol=1e-6)


def handed_over(look_up, use, x, side):
    """Code on the call's stream finds a weight, and a stream that forked before then uses it."""
    weight = look_up()
    with torch.cuda.stream(side):
        y = x @ use(weight)
    if side is not None:
        torch.cuda.current_stream().wait_stream(side)
        y.record_stream(torch.cuda.current_stream())
    return y


class Handing(nn.Module):
    def __init__(self, look_up, use):
        super().__init__()
        self.a, self.b, self.look_up, self.use = nn.Linear(4, 4), nn.Linear(4, 4), look_up, use

    def forward(self, x, side):
        return handed_over(lambda: self.look_up(self), self.use, x, side) + self.a.bias


def swapped(module):
    weight = module.a.weight.detach()
    weight.data = module.b.weight.data
    return weight


def test_a_weight_may_be_found_on_one_stream_and_used_on_another():
    def own(module):
        return module.a.weight

    def same(weight):
        return weight

    modules = [
        *(Handing(find, same) for find in (own, lambda m: own(m).T, lambda m: own(m).detach(), swapped)),
        Handing(own, copy.deepcopy),
        Handing(own, lambda weight: weight.detach().clamp_(-9, 9)),
        Handing(own, lambda weight: torch.tensor(weight.numpy(force=True), device=weight.device)),
    ]
    modules = [module.double() for module in modules]
    cases = [(module, lambda apply, *args: apply(*args)) for module in modules]
    cases += [
        (modules[0], lambda apply, p, *args: apply.bind(p)(*args)),
        (modules[0], lambda _, p, *args: handed_over(lambda: p["a.weight"], same, *args) + p["a.bias"]),
    ]

    def losses(backend, module, model):
        def loss_fn(params, x):
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            x.record_stream(side)
            return model(apply, params, x, side).mean()

        apply, params = ps.functional(module)
        params, evaluate = ps.shard(params, backend, zero=1, bucket_bytes=160), ps.evaluate(loss_fn, backend)
        return [evaluate(params, X) for _ in range(2)]

    found = launch(lambda backend: [losses(backend, *case) for case in cases], how="nccl")[0]
    assert_close(found, [[copy.deepcopy(module)(X, None).mean()] * 2 for module, _ in cases])


class Joined(Fork):
    streams = {}  # noqa: RUF012

    def __init__(self):
        super().__init__(side_first=True)
        self.register_buffer("gain", torch.full((4,), 0.5))

    def forward(self, x):
        # With a new stream in each call, torch's own recomputation would race.
        stream = self.streams.setdefault(x.device, torch.cuda.Stream()) if x.is_cuda else None
        y, beside = super().forward(x, stream)
        with torch.cuda.stream(stream):
            beside = beside * self.gain
        if stream is not None:
            torch.cuda.current_stream().wait_stream(stream)
            beside.record_stream(torch.cuda.current_stream())
        return y * self.gain + beside


def test_a_stage_may_use_a_side_stream_and_be_recomputed():
    model = nn.Sequential(*(Joined() for _ in range(4))).double()
    cases = [("1f1b", None, {}), ("zb_h1", None, {"offload": True}), ("1f1b", Joined, {})]

    def run(backend):
        results = []
        for kind, remat, options in cases:
            apply, params = ps.functional(model, remat=remat)
            schedule = ps.schedule_microbatches(kind, devices=2, microbatches=2)
            pipe = ps.pipeline(ps.split(apply, at="2"), lambda y, _: y.mean(), schedule, backend)
            params = ps.shard(params, backend, placement=pipe.param_placement, units=Joined, **options)
            results.append(dict(ps.unshard(pipe.value_and_grad(params, X)[1], backend)))
        return results

    assert_close(launch(run)[0], [plain_gradients(model, X)] * len(cases))


@each_way
def test_a_handle_orders_each_stream_that_waits_for_it(how):
    def run(backend):
        x, side = torch.full((4,), backend.rank + 1.0, device=backend.device), torch.cuda.Stream()
        first, second = backend.all_reduce(x, wait=False), backend.reduce_scatter(x, wait=False)
        results = [first.wait() * 2]
        with torch.cuda.stream(side):
            results += [first.wait() * 3, second.wait() * 4]
        results.append(second.wait() * 5)
        torch.cuda.synchronize()
        return [result.unique().item() for result in results]

    assert launch(run, how=how) == [[6, 9, 12, 15]] * 2


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_loop_may_refill_one_pinned_batch(microbatches):
    def loss_fn(params, x):
        return ps.Mean((params * x).sum(), count)

    batch, count = torch.empty(4, 4, dtype=X.dtype).pin_memory(), torch.zeros((), dtype=X.dtype).pin_memory()
    grad_fn, weight = ps.value_and_grad(loss_fn, microbatches=microbatches), X[0].cuda()
    found = []
    for number, rows in enumerate(X.chunk(2), start=1):
        batch.copy_(rows)
        count.fill_(number)
        found.append(grad_fn(weight, batch)[1])
    batch.zero_()
    expected = [rows.sum(0) / number / microbatches for number, rows in enumerate(X.chunk(2), start=1)]
    assert_close(torch.stack(found).cpu(), torch.stack(expected))


def test_a_pipeline_may_be_given_one_pinned_batch_and_be_timed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()

    def run(backend):
        apply, params = ps.functional(model)
        schedule = ps.schedule_microbatches("zb_h1", devices=2, microbatches=8)
        pipe = ps.pipeline(ps.split(apply, at="1"), lambda y, _: y.mean(), schedule, backend)
        params, batch = ps.shard(params, backend, placement=pipe.param_placement), X.pin_memory()
        _, grads = pipe.value_and_grad(params, batch)
        batch.zero_()
        queued = torch.cuda.current_stream().record_event()
        assert len(pipe.record(params, batch).events) == 2 * 8 * 3
        assert queued.query()  # Times taken without waiting would be those of launching kernels.
        return dict(ps.unshard(grads, backend))

    assert_close(launch(run), [plain_gradients(model, X)] * 2)


def test_shard_keeps_nothing_that_it_sent():
    def run(backend):
        before = torch.cuda.memory_allocated()
        params = ps.shard(torch.ones(1 << 12), backend)
        return (torch.cuda.memory_allocated() - before) / params.leaves[0].nbytes

    assert max(launch(run)) < 1.5


def test_unshard_has_a_gradient():
    def run(backend):
        params = ps.shard(X, backend)
        (leaf,) = (leaf.requires_grad_() for leaf in params.leaves)
        return torch.autograd.grad(ps.unshard(params, backend).square().sum(), leaf)[0]

    assert_close(torch.cat(launch(run)), 4 * X.flatten())


def test_a_ranks_result_may_come_from_a_side_stream():
    def run(backend):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.ones(2, device=backend.device)

    assert launch(run, ranks=1)[0].tolist() == [1, 1]


def test_a_pipeline_leaves_no_transfer_in_flight_even_if_its_batches_run_out():
    def run(backend):
        pipe, params, state = asynchronous.started(backend, asynchronous.ampnet(2, 2, 4))
        batches, held = list(map(joined, asynchronous.data(4, 2))), []
        for _ in range(3):
            with pytest.raises(ValueError, match="only 3 batches"):
                pipe.train_async(asynchronous.ADAM, params, state, iter(batches[:3]))
            pipe.train_async(asynchronous.ADAM, params, state, batches)
            gc.collect()
            held.append(torch.cuda.memory_allocated())
        return held[1] == held[2]

    assert launch(run) == [True, True]
