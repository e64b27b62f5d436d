"""A loss's count is read and checked without waiting for the GPU."""

import pytest
import torch
import torch.nn.functional as F

import purescale as ps
from tests.gpu.helpers import launch, never_waiting
from tests.gradients.losses import Cut, batch_of, ce, functions_of, in_plain_torch, tokens
from tests.gradients.test_side_effects import BENT

pytestmark = pytest.mark.gpu
CUTS = Cut((3, 4), zero=3), Cut((7,), schedule="zb_h1", is_early=True)


def rich(p, out, b):
    smoothed = (-p["log_scale"]).exp() * ce(out, b, label_smoothing=0.25)
    return smoothed + 0.5 * ce(out.sin(), b) + F.mse_loss(p["outer"], torch.ones_like(p["outer"]))


def own_rows(batch, cut, place):
    return {name: x.split(cut.rows)[place] for name, x in batch.items()}


def test_counts_are_right_and_a_steady_step_does_not_wait():
    def counted(p, out, b):
        return ps.Mean(ce(out, b, reduction="sum"), tokens(b)) + ps.Sum(out.sum())

    losses = [lambda p, out, b: ce(out, b), rich, lambda p, out, b: ce(BENT["clamp"](out), b)]
    cases = [(loss, loss, cut) for loss in losses for cut in CUTS]
    cases.append((counted, lambda p, out, b: ce(out, b) + out.sum(), CUTS[0]))
    batch = batch_of(7)

    def run(backend):
        results = []
        for loss, _, cut in cases:
            params, grad_fn, eval_fn, mesh, place = functions_of(loss, cut, backend)
            own = own_rows(batch, cut, place)
            grad_fn(params, own), eval_fn(params, own)
            with never_waiting():
                (value, grads), evaluated = grad_fn(params, own), eval_fn(params, own)
            results.append(((value, dict(ps.unshard(grads, mesh))), evaluated))
        return results

    expected = [(x := in_plain_torch(oracle, batch)[:2], x[0]) for _, oracle, _ in cases]
    torch.testing.assert_close(launch(run), [expected] * 2, check_device=False)


def test_counts_that_stop_going_together_give_nan_and_then_raise():
    def run(backend):
        for cut in CUTS:
            loss = lambda p, out, b: ce(out, b) + out.square().mean()  # noqa: E731
            params, grad_fn, _, mesh, place = functions_of(loss, cut, backend)
            whole, padded = (own_rows(batch_of(7, is_padded=x), cut, place) for x in (False, True))
            assert grad_fn(params, whole)[0].isfinite()
            value, grads = grad_fn(params, padded)
            assert value.isnan()
            assert ps.global_norm(grads, mesh).isnan()
            with pytest.raises(ValueError, match="no one count"):
                grad_fn(params, whole)
            grad_fn(params, padded)
            with pytest.raises(ValueError, match="no one count"):
                ps.unshard(params, mesh)

    launch(run)
