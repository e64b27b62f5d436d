"""Comparing a loss on the tensor and context axes with plain autograd in one process."""

import math
from copy import deepcopy

import pytest
import torch

import purescale as ps
from tests.helpers import simulate


def plain(loss_fn, params, batch):
    leaves = {name: x.detach().clone().requires_grad_(x.is_floating_point()) for name, x in params.items()}
    (loss := loss_fn(leaves, deepcopy(batch))).backward()
    return loss.detach(), {
        name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in leaves.items()
    }


def plain_module(model, run, batch):
    """`run(call, batch)` gives the loss."""
    model = deepcopy(model)
    (loss := run(model, deepcopy(batch))).backward()
    named = model.named_parameters()
    return loss.detach(), {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in named}


def own_rows(batch, mesh):
    if isinstance(batch, dict):
        return {name: own_rows(x, mesh) for name, x in batch.items()}
    return batch if mesh.rows.size == 1 else batch.tensor_split(mesh.rows.size)[mesh.rows.rank]


def on_mesh(loss_fn, params, batch, axes, *, calls=1, microbatches=1, sequence_dim=1, **options):
    """Each rank's loss, whole gradients, and explanation."""

    def run(backend):
        mesh = backend.mesh(**axes)
        own = ps.shard(params, mesh, **options)
        grad_fn = ps.value_and_grad(loss_fn, mesh, microbatches=microbatches, sequence_dim=sequence_dim)
        results = []
        for _ in range(calls):
            found = ps.spmd.explain(lambda *x: results.append(grad_fn(*x)), own, own_rows(batch, mesh))
        return results[-1][0], dict(ps.unshard(results[-1][1], mesh)), found

    return simulate(run, math.prod(axes.values()))


def require_equal(results, expected, tolerance=1e-9):
    scale = max(1e-4, *(float(x.abs().max()) for x in expected[1].values() if x.numel()))
    for loss, grads, *_ in results:
        torch.testing.assert_close(loss, expected[0], rtol=tolerance, atol=tolerance, check_dtype=False)
        torch.testing.assert_close(grads, expected[1], rtol=tolerance, atol=tolerance * scale)
    return results[0][-1]


def check(loss_fn, params, batch, axes, **options):
    """It gives the first rank's explanation."""
    return require_equal(on_mesh(loss_fn, params, batch, axes, **options), plain(loss_fn, params, batch))


def check_module(model, run, batch, axes, *, transforms=None, tolerance=1e-9, **options):
    apply, params = ps.functional(model, **transforms or {})

    def loss_fn(params, batch):
        return run(lambda *args, **kwargs: apply(params, *args, **kwargs), batch)

    results = on_mesh(loss_fn, params, batch, axes, **options)
    return require_equal(results, plain_module(model, run, batch), tolerance)


def exhaustive(*cases):
    """Parameters that only the long sweeps run."""
    return [pytest.param(*x if type(x) is tuple else [x], marks=pytest.mark.exhaustive) for x in cases]
