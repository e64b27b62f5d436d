"""What offload keeps on the GPU and in pinned memory, and when it waits."""

import gc
import itertools
from unittest.mock import patch

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purescale as ps
from purescale.zero.pool import Pool
from tests.gpu.helpers import launch

pytestmark = pytest.mark.gpu
BLOCKS, WIDTH = 12, 130  # A block is just over a power of two of bytes.
BLOCK_BYTES = 4 * WIDTH * WIDTH
TREE = {
    "h": [{"w": w / 8} for w in torch.randn(BLOCKS, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))]
}
X = torch.ones(3, WIDTH)


def loss_fn(params, x):
    for block in params["h"]:
        x = torch.nn.functional.linear(x, block["w"]).tanh()
    return x.mean()


@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_call_holds_a_few_blocks_and_waits_once(microbatches):
    params, grad_fn = (
        ps.shard(TREE, None, offload=True),
        ps.value_and_grad(loss_fn, microbatches=microbatches),
    )
    grad_fn(params, X)  # cuBLAS makes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with patch.object(torch.cuda, "synchronize", wraps=torch.cuda.synchronize) as synchronize:
        loss, grads = grad_fn(params, X)
    assert loss.is_cuda and synchronize.call_count == 1
    # A later microbatch brings one more block to the device: the sum that it adds to.
    assert 2 <= (torch.cuda.max_memory_allocated() - before) / BLOCK_BYTES < 4.5 + (microbatches > 1)
    assert_close(ps.unshard(grads, None), torch.func.grad(loss_fn)(TREE, X), rtol=1e-3, atol=1e-5)


def test_a_weight_that_is_never_read_is_not_freed_under_its_upload():
    tree = {"h": [block | {"x": block["w"] + 1} for block in TREE["h"]]}  # It is uploaded last.
    params = ps.shard(tree, None, offload=True, bucket_bytes=BLOCK_BYTES)
    assert_close(ps.evaluate(loss_fn)(params, X).cpu(), loss_fn(TREE, X), rtol=1e-3, atol=1e-5)


def test_evaluation_leaves_the_parameters_free_to_be_written():
    params = ps.shard(TREE, None, offload=True)
    loss = ps.evaluate(loss_fn)(params, X)
    optree.tree_map(torch.Tensor.zero_, params)
    assert_close(loss.cpu(), loss_fn(TREE, X), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_a_failed_call_leaves_no_copy_to_land_in_freed_memory(is_pipeline):
    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, grad):
            raise MemoryError

    def stage(params, x):
        for number in range(BLOCKS):
            x = (Fails.apply(x) if number == 1 else x) @ params[str(number)]
        return x.mean()

    def run(backend):
        weights = {str(number): block["w"] for number, block in enumerate(TREE["h"])}
        options, grad_fn = {"offload": True, "units": r"\d+"}, ps.value_and_grad(stage, backend)
        if is_pipeline:
            schedule = ps.schedule_microbatches("gpipe", devices=1, microbatches=1)
            pipe = ps.pipeline([ps.Stage(stage, list(weights))], lambda y, _: y, schedule, backend)
            options, grad_fn = options | {"placement": pipe.param_placement}, pipe.value_and_grad
        with pytest.raises(MemoryError):
            grad_fn(ps.shard(weights, backend, **options), X)

    launch(run, how="simulated", ranks=1)


def test_what_travels_is_pinned_with_little_waste(tmp_path):
    def run(backend):
        def growth(make):
            gc.collect()
            before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
            tree = make()
            assert all(leaf.is_pinned() for leaf in tree.leaves)
            grown = torch.cuda.host_memory_stats()["allocated_bytes.current"] - before
            sizes.append(grown / (BLOCKS * BLOCK_BYTES))
            return tree

        sizes, opt = [], ps.optim.adam(0.1)
        params = growth(lambda: ps.shard(TREE, backend, offload=True))
        grads = growth(lambda: ps.value_and_grad(loss_fn, backend)(params, X)[1])
        moved = growth(lambda: ps.step(opt, params, opt.init(params), grads)[0])
        ps.save(tmp_path, moved, backend, step=0)
        restored = growth(lambda: ps.restore(tmp_path, params, backend)[0])
        addresses = [leaf.data_ptr() for leaf in restored.leaves]
        restored, state = ps.step(opt, restored, opt.init(params), grads, donate=True)
        assert [leaf.data_ptr() for leaf in restored.leaves] == addresses
        assert not any(leaf.is_pinned() or leaf.is_cuda for leaf in optree.tree_leaves(state))
        return sizes

    (sizes,) = launch(run, ranks=1)
    assert max(sizes) < 1.35  # A block for each leaf would take 1.94.


class Retrying(nn.Sequential):
    def forward(self, x):
        for layer in self:
            try:
                x = layer(x)
            except torch.OutOfMemoryError:
                x = layer(x)
        return x


def test_a_model_may_catch_a_prefetchs_lack_of_memory():
    model, x = Retrying(*(nn.Linear(4, 4) for _ in range(3))), torch.ones(2, 4)
    apply, params = ps.functional(model)
    params = ps.shard(params, None, offload=True, units=nn.Linear)
    numbers, scratch = itertools.count(), Pool.scratch

    def failing_once(*args):
        if next(numbers) == 1:
            raise torch.OutOfMemoryError
        return scratch(*args)

    with patch.object(Pool, "scratch", failing_once):
        loss = ps.evaluate(lambda params, x: apply(params, x).mean())(params, x)
    assert next(numbers) > 3
    assert_close(loss.cpu(), model(x).mean())
