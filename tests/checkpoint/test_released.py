"""Runs that the first release saved go on along its curve, in their own layout and in one process.

`write` made the folder first-release, with that release on the path. It is never written again.
"""

import json
from pathlib import Path

import optree
import pytest
import torch
from torch import nn

import purescale as ps

FOLDER = Path(__file__).parent / "first-release"
LAYOUTS = {"level-0": ("data", 0), "level-3": ("data", 3), "experts": ("expert", 1), "pipeline": ("pipe", 3)}
ROWS = torch.arange(24.0, dtype=torch.float64).square().sin().view(8, 3)
SAVED, LAST = 2, 5


def loss_fn(output, rows):
    output = output[0] if isinstance(output, tuple) else output
    return ps.Mean((output - rows).square().sum(), rows.numel())


def model_for(axis, mesh):
    if axis == "expert":
        return ps.moe.Layer(3, ps.moe.FeedForward(4, width=3, hidden=2), mesh).double()
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    model[2].weight = model[0].weight
    return model


def train(backend, name, steps):
    """The losses of these steps, from the saved run unless they begin at 0, and the tree after them."""
    axis, zero = LAYOUTS[name]
    mesh = backend.mesh(**{axis: backend.size})
    apply, params = ps.functional(model := model_for(axis, mesh))
    if axis == "pipe" and mesh.size > 1:
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(ps.split(model, at="2", example=ROWS), loss_fn, schedule, mesh)
        grad_fn, rows, options = pipe.value_and_grad, ROWS, {"placement": pipe.param_placement}
    else:
        grad_fn = ps.value_and_grad(lambda params, rows: loss_fn(apply(params, rows), rows), mesh)
        rows = ROWS.chunk(mesh.size)[mesh.rank]
        options = {"experts": ps.moe.FeedForward} if axis == "expert" else {}
    params, opt = ps.shard(params, mesh, zero=zero, **options), ps.optim.adamw(0.05)
    state, losses = opt.init(params), []
    if steps.start:
        tree, _ = ps.restore(FOLDER / name, {"params": params, "state": state}, mesh, step=steps.start)
        params, state = tree["params"], tree["state"]
    for _ in steps:
        loss, grads = grad_fn(params, rows)
        params, state = ps.step(opt, params, state, grads, mesh)
        losses.append(loss.item())
    return losses, {"params": params, "state": state}, mesh


def write(backend):
    curves = {}
    for name in LAYOUTS:
        ps.save(FOLDER / name, *train(backend, name, range(SAVED))[1:], step=SAVED)
        curves[name] = train(backend, name, range(SAVED, LAST))[0]
    if backend.rank == 0:
        (FOLDER / "losses.json").write_text(json.dumps(curves, indent=1) + "\n")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_run_of_the_first_release_goes_on_along_its_curve(name, ranks):
    curve = json.loads((FOLDER / "losses.json").read_text())[name]
    for losses, *_ in ps.launch(train, name, range(SAVED, LAST), ranks=ranks, engine="simulated"):
        assert losses == pytest.approx(curve, rel=1e-12)


OPTIMIZERS = {
    "adamw": lambda: ps.optim.adamw(0.05),
    "sgd": lambda: ps.optim.chain(ps.optim.clip_by_global_norm(1.0), ps.optim.sgd(0.1, momentum=0.9)),
    "groups": lambda: ps.optim.partition({".*weight": ps.optim.muon(0.05)}, ps.optim.lamb(0.05)),
}


def stepped(backend, name, steps, saved=None):
    params = ps.functional(model_for("data", backend))[1]
    params = ps.shard(ps.Params(saved["params"]) if saved else params, backend, zero=3)
    opt = OPTIMIZERS[name]()
    state = ps.unflatten_state(opt, params, saved["state"], backend) if saved else opt.init(params)
    for _ in range(steps):
        grads = optree.tree_map(torch.cos, params)
        params, state = ps.step(opt, params, state, grads, backend)
    return {
        "params": dict(ps.unshard(params, backend)),
        "state": ps.flatten_state(opt, params, state, backend),
    }


def write_flattened(backend):
    """As `write`, for the file of `flatten_state`'s dicts."""
    starts = {name: stepped(backend, name, SAVED) for name in OPTIMIZERS}
    runs = {name: (x, stepped(backend, name, LAST - SAVED, x)["params"]) for name, x in starts.items()}
    if backend.rank == 0:
        torch.save(runs, FOLDER / "flattened.pt")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_flattened_state_of_the_first_release_goes_on_to_its_weights(name):
    saved, expected = torch.load(FOLDER / "flattened.pt")[name]
    found = ps.launch(stepped, name, LAST - SAVED, saved, ranks=3, engine="simulated")[0]
    torch.testing.assert_close(found["params"], expected)
