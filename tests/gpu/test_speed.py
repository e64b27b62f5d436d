"""The share of the GPUs' peak, and experts through torch's grouped matmul."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import purescale as ps
from purescale.cli import main
from purescale.hardware import GPUS
from tests.gpu.helpers import never_waiting

pytestmark = pytest.mark.gpu


def test_ranks_that_share_a_gpu_share_its_peak(monkeypatch, capsys):
    monkeypatch.setattr(ps, "launch", functools.partial(ps.launch, engine="simulated"))
    monkeypatch.setattr("purescale.cli.speed.find_gpu", lambda name: GPUS["a100"]._replace(bfloat16=1e9))
    flags = "--width 16 --layers 1 --batch 2 --length 8 --steps 2 --ranks 2 --device cuda:0 --dtype bfloat16"
    main(f"train --json {flags}".split())
    result = json.loads(capsys.readouterr().out)
    assert result["share_of_peak"] == pytest.approx(result["flops_per_second"] / 1e9)


def test_grouped_linear_in_bfloat16_is_exact_and_never_waits():
    counts, shapes = [5, 0, 3], [(8, 16), (3, 8, 16), (3, 8)]
    inputs = [torch.randint(-2, 3, shape).bfloat16().cuda().requires_grad_() for shape in shapes]
    rows, weight, bias = inputs
    with never_waiting():
        ours = ps.moe.grouped_linear(rows, weight, counts, bias)
        found = torch.autograd.grad(ours, inputs, ours.detach().sign())
    theirs = torch.cat(list(map(F.linear, rows.split(counts), weight, bias)))
    assert_close((ours, found), (theirs, torch.autograd.grad(theirs, inputs, theirs.detach().sign())))


def test_a_measured_gpu_gives_plans_in_bfloat16():
    (cluster,) = ps.launch(ps.Cluster.measure, ranks=1, engine="simulated", device="cuda")
    model = torch.nn.Linear(4, 4, device="cuda")
    (plan,) = ps.plan(model, torch.ones(1, 4, device="cuda"), cluster, rows=1)
    assert cluster.memory_bytes == torch.cuda.get_device_properties(0).total_memory
    assert plan.step_seconds > 0 and "bfloat16" in plan.code
