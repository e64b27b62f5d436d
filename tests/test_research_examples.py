"""AdaScale, DiLoCo and a contrastive loss, each beside plain torch in one process."""

import runpy
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.test_examples import EXAMPLES, figures, run  # noqa: F401

each_level = pytest.mark.parametrize("zero", [0, 3])


def train(name, *args, ranks):
    return ps.launch(runpy.run_path(str(EXAMPLES / name))["train"], *args, ranks=ranks, engine="simulated")


def model_and_batches(rows):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).double()
    inputs = [torch.randn(count, 5).double() for count in rows]
    return model, [(x, x[:, :2] + torch.randn(len(x), 2) / 4) for x in inputs]


@each_level
def test_adascale_equals_fairscale(zero):
    from fairscale.optim import AdaScale

    model, batches = model_and_batches([8] * 6)
    results, gains = train("adascale.py", model, batches, zero, ranks=4), []
    opt = AdaScale(torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), num_gradients_to_accumulate=2)
    for x, y in batches:
        for half in zip(x.chunk(2), y.chunk(2), strict=True):
            (F.mse_loss(model(half[0]), half[1]) / 2).backward()
        gains.append(opt.gain())
        opt.step()
        opt.zero_grad()
    assert 1.01 < max(gains) < 2
    for found, params in results:  # FairScale keeps its sums in float32.
        assert_close(
            (found, dict(params)), (torch.tensor(gains).double(), model.state_dict()), rtol=1e-6, atol=1e-6
        )


@each_level
def test_diloco_equals_a_serial_replay(zero):
    model, batches = model_and_batches([8] * 6)
    rounds = [batches[:2], batches[2:4], batches[4:]]
    results, workers = train("diloco.py", model, rounds, zero, ranks=4), [deepcopy(model) for _ in range(2)]
    inner = [torch.optim.AdamW(worker.parameters(), 0.003) for worker in workers]
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.9, nesterov=True)
    for steps in rounds:
        for number, (worker, opt) in enumerate(zip(workers, inner, strict=True)):
            worker.load_state_dict(model.state_dict())
            for x, y in steps:
                opt.zero_grad()
                F.mse_loss(worker(x.chunk(2)[number]), y.chunk(2)[number]).backward()
                opt.step()
        for weight, a, b in zip(*(x.parameters() for x in (model, *workers)), strict=True):
            weight.grad = (weight - (a + b) / 2).detach()
        outer.step()
    assert_close([dict(params) for _, params in results], [model.state_dict()] * 4)


@each_level
def test_the_contrastive_loss_equals_plain_torch(zero):
    left, batches = model_and_batches([7, 7, 2, 6])
    towers = nn.ModuleDict({"left": left, "right": nn.Linear(2, 2).double()})
    results, losses = train("contrastive.py", list(towers.values()), batches, zero, ranks=3), []
    opt = torch.optim.Adam(towers.parameters(), 0.05)
    for x, y in batches:
        logits, labels = 10 * F.normalize(left(x)) @ F.normalize(towers.right(y)).T, torch.arange(len(x))
        losses.append((F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2)
        opt.zero_grad()
        losses[-1].backward()
        opt.step()
    expected = torch.stack(losses).detach(), {name: x.state_dict() for name, x in towers.items()}
    assert_close(results, [expected] * 3)


@pytest.mark.exhaustive
def test_as_scripts_on_real_processes(run):  # noqa: F811
    first, last = figures(run("adascale.py", engine="auto"))
    assert 1 <= first < last <= 2
    for name in ("diloco.py", "contrastive.py"):
        first, last = figures(run(name, engine="auto"))
        assert last < first / 4
