import math

import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from tests.models.test_experts import build, loss_of

TOKENS = torch.randint(11, (5, 4), generator=torch.Generator().manual_seed(0))
MICROBATCHES = 2


def expected_gradients(replicas):
    model, total = build(), 0
    for tokens in (
        x for rows in TOKENS.tensor_split(replicas) for x in rows.tensor_split(MICROBATCHES) if len(x)
    ):
        total += loss_of(model(tokens), tokens).total
    loss = total / TOKENS.numel()
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "sizes", "zero", "remat"),
    [
        ("1f1b", {"pipe": 2, "expert": 2}, 0, None),
        ("zb_h1", {"pipe": 2, "expert": 2}, 3, r"blocks\.\d"),
        ("interleaved_1f1b", {"expert": 2, "pipe": 2}, 1, None),
        ("zb_v", {"pipe": 2, "data": 2, "expert": 2}, 2, None),
    ],
)
def test_stages_hand_on_their_balancing_loss(kind, sizes, zero, remat):
    schedule = ps.schedule_microbatches(kind, devices=2, microbatches=MICROBATCHES)
    cuts = r"blocks\.1" if schedule.stages == 2 else [r"blocks\.\d", "head"]

    def rank(backend):
        mesh = backend.mesh(**sizes)
        apply, params = ps.functional(build(mesh), remat=remat)
        how = {"stages": 2, "example": TOKENS} if kind == "1f1b" else {"at": cuts}
        pipe = ps.pipeline(ps.split(apply, **how), loss_of, schedule, mesh, local_statistics=True)
        params = ps.shard(params, mesh, zero=zero, experts=ps.moe.FeedForward, placement=pipe.param_placement)
        rows = mesh.along("data", "expert")
        loss, grads = pipe.value_and_grad(params, TOKENS.tensor_split(rows.size)[rows.rank])
        return loss, dict(ps.unshard(grads, mesh))

    ranks = math.prod(sizes.values())
    assert_close(ps.launch(rank, ranks=ranks, engine="simulated"), [expected_gradients(ranks // 2)] * ranks)
