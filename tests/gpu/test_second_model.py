"""A second model, generation and maths on trees keep the streams' order, and never wait for the device."""

import pytest
import torch

import purescale as ps
from tests.gpu.helpers import launch, never_waiting
from tests.gradients.test_arguments import check_teaching, teach_and_criticise
from tests.gradients.test_generating import check_generated, generating
from tests.layout.splits import FUSED
from tests.sharding.test_maths import A, check_maths, maths, sharded

pytestmark = pytest.mark.gpu


def everything(backend):
    taught = [teach_and_criticise(backend, {"zero": 1}, x) for x in ({"zero": 3}, {"offload": True})]
    generated = [
        generating(backend, {"pipe": 2}, {"offload": True}, None, counts=False),
        generating(backend, {"data": 2}, {}, "once", counts=False),
    ]
    mesh, options = backend.mesh(data=1, expert=2), {"zero": 3, "splits": FUSED}
    tree, rows = sharded(A, mesh, options), torch.ones(backend.rank, 2, device=backend.device)
    with never_waiting():
        ps.norms(tree, mesh), ps.vdot(tree, ps.random_like(tree, 0), mesh), backend.all_gather(rows)
    return taught, generated, maths(backend, mesh.axes, options)


def test_on_two_gpus():
    taught, generated, found = zip(*launch(everything, how="nccl"), strict=True)
    for results in taught[0]:
        check_teaching(results)
    for results in zip(*generated, strict=True):
        check_generated(results)
    check_maths(found)


def test_weights_come_from_their_stage_and_then_from_other_replicas():
    check_generated(launch(generating, {"pipe": 2, "data": 2}, {"zero": 3}, None, False, how="nccl", ranks=4))
