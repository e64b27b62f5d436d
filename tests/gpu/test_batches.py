"""Held tensors reach the GPU, and its random draws differ by rank, all without the host waiting."""

import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from tests.gpu.helpers import launch, never_waiting
from tests.gradients.holders import Slotted, nested
from tests.pipelining.helpers import noise

pytestmark = pytest.mark.gpu
X, W = noise(6, 3, seed=0), noise(3, seed=1)


def test_holders_and_draws():
    hold_packed, _ = nested("packed", "object")
    hold_jagged, read_jagged = nested("jagged", "UserDict")

    def loss_fn(params, batch):
        x, packed, jagged = batch.x[0], batch.x[1].get(), batch.x[2]
        assert all(tensor.is_cuda for tensor in (x, packed.data, packed.sorted_indices))
        assert packed.batch_sizes.is_cpu
        scale = ps.remat(lambda w: w * torch.rand_like(w))(params["noisy"])
        loss = ((x + read_jagged(jagged)) @ params["w"]).square().mean()
        return ps.Mean((loss + scale.sum()) * len(x), len(x)), scale.detach()

    def run(backend):
        x = X.split([2, 4])[backend.rank]
        batch = Slotted((x, hold_packed(x), hold_jagged(x)))
        params = ps.shard({"w": W, "noisy": torch.ones(1, dtype=torch.float64)}, backend)
        grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=2, has_aux=True)
        torch.manual_seed(0)
        (_, first), grads = grad_fn(params, batch)
        with never_waiting():
            (_, second), _ = grad_fn(params, batch)
        after = torch.rand(2, device=backend.device)
        torch.manual_seed(0)
        assert_close(grad_fn(params, batch)[0][1], first)
        return ps.unshard(grads, backend), torch.cat([first, second]), after

    (grads, mine, after), (_, theirs, their_after) = launch(run)
    assert_close(grads["w"], torch.func.grad(lambda w: (2 * X @ w).square().mean())(W))
    assert_close(grads["noisy"][0], (mine[:2].sum() + 2 * theirs[:2].sum()) / 6)
    assert len({*mine.tolist(), *theirs.tolist()}) == 8
    assert_close(after, their_after)
