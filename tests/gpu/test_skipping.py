"""Stages that skip layers, under DualPipeV."""

import pytest
import torch

import purescale as ps
from tests.gpu.helpers import launch
from tests.pipelining.helpers import assert_exact
from tests.pipelining.test_skipping import TwoTowers, X, gradients_of

pytestmark = pytest.mark.gpu


def test_microbatches_skip_cuts_and_whole_stages():
    model = TwoTowers("torch").double()
    patterns = [[1, 1, 1, 1, 1], [1, 0, 0, 0, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]]
    batches = [{"x": X, "kept": torch.tensor([kept]).bool()} for kept in patterns]

    def run(backend):
        stages = ps.split(model, at=r"encoder\.[12]|decoder\.1", example=X, backend=backend)
        schedule = ps.schedule_microbatches("dualpipe_v", devices=2, microbatches=4)
        pipe = ps.pipeline(stages, lambda y, _: y.square().mean(), schedule, backend)
        params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
        loss, grads = pipe.value_and_grad(params, ps.Microbatches(batches))
        return loss, dict(ps.unshard(grads, backend))

    loss = torch.cat([model(**batch) for batch in batches]).square().mean()
    assert_exact(launch(run, ranks=2)[0], gradients_of(model, loss))
