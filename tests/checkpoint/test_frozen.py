"""Checkpoints that leave frozen parameters out."""

import json
import struct
import zlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purescale as ps
from purescale.checkpoint import frozen

ADAPTER = r"1\..*"


def model(seed=0, layers=3):
    torch.manual_seed(seed)
    net = nn.Sequential(*(nn.Linear(5, 5) for _ in range(layers))).requires_grad_(False)
    net[1].requires_grad_(True)
    return net


def params_of(net):
    return ps.functional(net)[1]


def simulate(fn, ranks=2):
    return ps.launch(fn, ranks=ranks, engine="simulated")


LAYOUTS = {
    "plain": lambda params, backend: (params, backend),
    "level 0": lambda params, backend: (ps.shard(params, backend, zero=0), backend),
    "level 3": lambda params, backend: (ps.shard(params, backend), backend),
}


@pytest.mark.each_once
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("first", "second"), [("level 3", "plain"), ("plain", "level 0"), ("level 0", "level 3")]
)
def test_an_adapter_resumes_on_its_base_in_another_layout(first, second, donate, tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "_AT_ONCE", 7)
    tuned = model()
    tuned[1] = model(seed=1)[1]

    def save(backend):
        params, backend = LAYOUTS[first](params_of(tuned), backend)
        ps.save(tmp_path, {"params": params, "epoch": 3}, backend, step=0, frozen=False)

    def restore(backend):
        params, backend = LAYOUTS[second](params_of(model()), backend)
        like = {"params": params, "epoch": 0, "new": 7}
        tree = ps.unshard(ps.restore(tmp_path, like, backend, missing="keep", donate=donate)[0], backend)
        return tree | {"params": dict(tree["params"])}

    simulate(save)
    assert ps.checkpoint.contents(tmp_path).keys() == {"params.1.weight", "params.1.bias", "epoch"}
    for tree in simulate(restore, 3):
        assert_close(tree, {"params": tuned.state_dict(), "epoch": 3, "new": 7}, rtol=0, atol=0)


def test_fingerprints_are_as_the_format_says(tmp_path):
    def save(backend):
        mesh = backend.mesh(data=2, expert=2)
        weights = ps.Params({"w": torch.arange(-6.0, 6).view(4, 3).bfloat16()}, frozen=["w"])
        ps.save(tmp_path, ps.shard(weights, mesh, experts="w"), mesh, step=0, frozen=False)

    simulate(save, 4)
    bits = struct.unpack("12i", struct.pack("12f", *range(-6, 6)))
    total = sum(x * (2 * place + 1) for place, x in enumerate(bits)) + zlib.crc32(b"[4, 3]")
    manifest = json.loads((tmp_path / "step-0" / "manifest.json").read_text())
    assert manifest["omitted"] == {"w": f"{total % 2**64:016x}"}


def test_another_base_is_named_on_every_rank_and_nothing_is_consumed(tmp_path):
    ps.save(tmp_path, {"params": params_of(model())}, None, step=0, frozen=False)
    nudged, flipped = model(), model()
    nudged[2].bias[4] += 1e-6
    flipped[0].weight.copy_(flipped[0].weight.flip(0))
    cases = [
        (model(seed=1), "keep", r"another base, whose 'params.0.bias' had other values \(4 of 4"),
        (nudged, "keep", r"another base, whose 'params.2.bias' .*\(1 of 4"),
        (flipped, "keep", "another base, whose 'params.0.weight'"),
        (model(layers=4), "keep", "another base, which has no 'params.3.bias'"),
        (model(), "error", "saved with frozen=False.* pass missing='keep'"),
        (model(), "skip", "missing must be"),
    ]

    def restore(backend):
        for net, missing, message in cases:
            params = ps.shard(params_of(net), backend)
            with pytest.raises(ValueError, match=message):
                ps.restore(tmp_path, {"params": params}, backend, missing=missing, donate=True)
            assert_close(dict(ps.unshard(params, backend)), net.state_dict())

    simulate(restore)
    with pytest.raises(ValueError, match="a meta tensor has no values to keep"):
        ps.restore(tmp_path, {"params": params_of(model().to("meta"))}, missing="keep")


def test_a_part_of_the_base_is_unfrozen_as_in_torch(tmp_path):
    net, x, opt = model(), torch.ones(2, 5), ps.optim.adamw(0.1, weight_decay=0)
    theirs = torch.optim.AdamW(net.parameters(), 0.1, weight_decay=0)

    def step(apply, params, state):
        theirs.zero_grad()
        net(x).square().mean().backward()
        theirs.step()
        return ps.step(
            opt, params, state, torch.func.grad(lambda p: apply(p, x).square().mean())(params), None
        )

    apply, params = ps.functional(model())
    params, state = step(apply, params, opt.init(params))
    ps.save(tmp_path, {"params": params, "state": state}, None, step=1, frozen=False)
    net.requires_grad_(True)
    apply, params = ps.functional(model().requires_grad_(True))
    tree, _ = ps.restore(tmp_path, {"params": params, "state": opt.init(params)}, missing="keep")
    assert_close(dict(step(apply, tree["params"], tree["state"])[0]), net.state_dict())


def test_only_the_selected_parameters_are_gathered():
    def gather(backend):
        tree = {"params": ps.shard(params_of(model()), backend), "plain": params_of(model()), "epoch": 3}
        with pytest.raises(ValueError, match="only: the selector 'lora' matches nothing"):
            ps.unshard(tree, backend, only="lora")
        return ps.unshard(tree, backend, only=ADAPTER)

    tree, expected = simulate(gather)[1], {k: x for k, x in model().state_dict().items() if k[0] == "1"}
    assert_close([dict(tree["params"]), dict(tree["plain"]), tree["epoch"]], [expected, expected, 3])
