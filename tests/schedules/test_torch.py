"""Against torch's pipelining, whose CSV reader and writer have only private names."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from torch import nn
from torch.distributed import pipelining

import purescale as ps
from benchmarks.schedules import TORCH_CLASSES, torch_schedule
from purescale.schedules import KINDS, Costs, load, save, schedule_microbatches, simulate
from tests.schedules.helpers import costs_for, written


@pytest.mark.parametrize("kind", TORCH_CLASSES)
@given(st.integers(1, 5), st.integers(1, 14), st.data())
def test_ours_is_no_longer_and_no_larger(kind, devices, microbatches, data):
    stages = {"gpipe": 1, "1f1b": 1, "zb_v": 2, "dualpipe_v": 2}.get(kind) or data.draw(st.integers(1, 3))
    try:
        theirs = torch_schedule(kind, devices, microbatches, stages)
    except ValueError:
        reject()
    ours = schedule_microbatches(kind, devices=devices, microbatches=microbatches, stages_per_device=stages)
    costs = data.draw(costs_for(devices * stages))
    assert ours.placement == theirs.placement
    assert simulate(ours, costs).makespan <= simulate(theirs, costs).makespan
    assert max(simulate(ours).peak_activations) <= max(simulate(theirs).peak_activations)


@pytest.mark.parametrize("contents", ["compute_only", "compute_comms"])
def test_we_read_what_torch_writes(tmp_path, contents):
    stage = SimpleNamespace(num_stages=6, group_size=3, group_rank=0, submod=None)
    pipelining.ScheduleZBVZeroBubble([stage, stage], 7)._dump_csv(tmp_path / "a.csv", contents)
    assert load(tmp_path / "a.csv") == schedule_microbatches("zb_v", devices=3, microbatches=7)
    pipelining.ScheduleDualPipeV([stage, stage], 7)._dump_csv(tmp_path / "a.csv", contents)
    assert load(tmp_path / "a.csv") == schedule_microbatches("dualpipe_v", devices=3, microbatches=7)


@pytest.mark.parametrize(
    "devices", [*range(1, 7), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(7, 17))]
)
def test_dualpipe_v_has_torchs_order(devices):
    for microbatches in (*range(2 * devices, 3 * devices + 2), 5 * devices + 3):
        stage = SimpleNamespace(num_stages=2 * devices, group_size=devices, group_rank=0, submod=None)
        order = pipelining.ScheduleDualPipeV([stage, stage], microbatches).pipeline_order
        ours = schedule_microbatches("dualpipe_v", devices=devices, microbatches=microbatches)
        for device, row in enumerate(ours.actions):
            theirs = [str(part) for action in order[device] for part in action.sub_actions or [action]]
            assert [f"{stage}{kind}{microbatch}" for kind, stage, microbatch in row] == theirs


def train_in_torch(backend, paths):
    """For each file, the largest difference between the gradients of torch's runtime and of one process."""
    errors = []
    for path in paths:
        schedule = load(path)
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double() for _ in schedule.placement]
        inputs, targets = torch.randn(2, 2 * schedule.microbatches, 3, dtype=torch.float64)
        own = [stage for stage, device in enumerate(schedule.placement) if device == backend.rank]
        weights = [layers[stage][0].weight for stage in own]
        expected = torch.autograd.grad(
            nn.functional.mse_loss(nn.Sequential(*layers)(inputs), targets), weights
        )
        stages = [pipelining.PipelineStage(layers[s], s, len(layers), torch.device("cpu")) for s in own]
        runtime = pipelining.schedules._PipelineScheduleRuntime(
            stages, schedule.microbatches, loss_fn=nn.functional.mse_loss
        )
        runtime._load_csv(str(path))
        runtime.step(*[inputs] * (0 in own), target=targets if len(layers) - 1 in own else None)
        errors.append(max((w.grad - e).abs().max().item() for w, e in zip(weights, expected, strict=True)))
    return errors


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its runtime sends to its own rank, which gloo cannot")
def test_torch_trains_on_our_files(tmp_path):
    requests = [(kind, None) for kind in KINDS if kind != "ampnet"] + [("auto", 2)]
    paths = [tmp_path / f"{kind}-{stages}.csv" for kind, stages in requests]
    for (kind, stages), path in zip(requests, paths, strict=True):
        sizes = {"devices": 2, "microbatches": 5, "stages_per_device": stages}
        save(schedule_microbatches(kind, **sizes, costs=Costs(5, 6, 4, 3)), path)
    paths.append(tmp_path / "out-of-order.csv")
    save(written([0, 1], "0F0 0F1 0F2 0B2 0B0 0B1", "1F1 1F2 1F0 1B2 1I0 1W0 1B1"), paths[-1])
    for errors in ps.launch(train_in_torch, paths, ranks=2, timeout=60):
        assert errors == pytest.approx([0] * len(paths), abs=1e-12)
