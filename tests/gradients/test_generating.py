"""`with_weights` for many passes in one call, and on a pipeline's weights."""

import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from tests.gradients.test_arguments import Net, X
from tests.helpers import simulate

CASES = [
    ({"data": 2}, {"zero": 3}),
    pytest.param({"data": 2}, {"zero": 1, "offload": True}, marks=pytest.mark.exhaustive),
    ({"pipe": 2}, {"zero": 0}),
    ({"pipe": 2, "data": 2}, {"zero": 1}),
    pytest.param({"data": 2, "pipe": 2}, {"zero": 3, "offload": True}, marks=pytest.mark.exhaustive),
]


def generate(step, x, tokens):
    for _ in range(tokens):
        x = step(x)
    return x


def laid_out(mesh, apply, params, options):
    if "pipe" in mesh.axes:
        stages = ps.split(apply, at=["blocks.2"], example=X[0])
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        options = options | {"placement": ps.pipeline(stages, torch.dist, schedule, mesh).param_placement}
    return ps.shard(params, mesh, **options)


def generating(backend, sizes, options, gather, counts=True):
    """Each rank's result, and how often it started each transfer."""
    mesh, (apply, params) = backend.mesh(**sizes), ps.functional(Net(0))
    run = ps.with_weights(lambda w, *args: generate(lambda x: apply(w, x), *args), mesh, gather=gather)
    params = laid_out(mesh, apply, params, options)
    record = backend.record if counts else []
    start, result = len(record), run(params, X[0], [20, 3, 0, 1][backend.rank])
    calls = [x for x in record[start:] if x.label.startswith("gather") and x.phase == "start"]
    return result.cpu(), Counter((call.kind, call.label) for call in calls)


def check_generated(results):
    for (found, _), tokens in zip(results, [20, 3, 0, 1], strict=False):
        assert_close(found, generate(Net(0), X[0], tokens).detach())


@pytest.mark.parametrize("gather", [None, "once"])
@pytest.mark.parametrize(("sizes", "options"), CASES, ids=str)
def test_ranks_generate_different_numbers_of_tokens(sizes, options, gather):
    results = simulate(lambda backend: generating(backend, sizes, options, gather), math.prod(sizes.values()))
    check_generated(results)
    assert max(results[0][1].values()) == 1 if gather else max(results[0][1].values()) >= 20


@pytest.mark.exhaustive
def test_on_processes():
    check_generated(ps.launch(generating, {"pipe": 2, "data": 2}, {"zero": 3}, None, False, ranks=4))


def test_the_whole_model_is_held_only_when_asked_for_and_only_in_the_call():
    def run(backend, gather):
        with ps.meta_parameters():
            apply, params = ps.functional(Net(0, blocks=16, width=256))
        params = ps.shard(params, backend, init=lambda _, x, __: torch.zeros_like(x, device=backend.device))
        x = torch.ones(1, 256, dtype=torch.float64, device=backend.device)
        for fn in [ps.with_weights(apply, backend, gather=gather) for _ in range(2)]:
            fn(params, x)

    model = 16 * 257 * 256 * 8
    streamed, once = (ps.dry_run(run, gather, ranks=8).peak_bytes / model for gather in (None, "once"))
    assert streamed < 0.5 and 1 < once < 1.2


def test_an_unknown_way_to_gather_is_refused():
    with pytest.raises(ValueError, match='gather must be "once" or None'):
        ps.with_weights(torch.sin, gather="twice")
