"""What a restore may leave out without being told to."""

import pytest
import torch
from torch import nn

import purescale as ps
from tests.checkpoint.helpers import assert_same
from tests.checkpoint.test_damage import rewrite


def ones():
    return torch.ones(2)


def flat(layers):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))).state_dict()


def layers(count):
    return [{"w": ones()} for _ in range(count)]


def save(directory, tree, first_release):
    ps.save(directory, tree, None, step=0)
    if first_release:
        rewrite(directory / "step-0/manifest.json", lambda data: data.pop("parts"))


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(
    ("saved", "like", "name"),
    [
        (flat(3), flat(2), "2.weight"),
        (flat(3), {name: x.to("meta") for name, x in flat(2).items()}, "2.weight"),
        (ps.Params(flat(3)), flat(2), "2.weight"),
        (flat(3) | {"state": {"m": ones()}}, flat(2) | {"state": {"m": ones()}}, "2.weight"),
        (flat(1) | {"logit_scale": torch.tensor(1.0)}, flat(1), "logit_scale"),
        (nn.GRU(2, 2, 2).state_dict(), nn.GRU(2, 2).state_dict(), "weight_ih_l1"),
        ([ps.Params(flat(1)) for _ in range(3)], [ps.Params(flat(1)) for _ in range(2)], "2.0.weight"),
        ({f"fc{n}": ps.Params(flat(1)) for n in "123"}, {f"fc{n}": flat(1) for n in "12"}, "fc3.0.weight"),
        ([(ones(), ones()) for _ in range(3)], [(ones(), ones())] * 2, "2.0"),
        ([(ones(), ones())] * 3, [(ones(), ones())] * 2, "2.0"),
        (tuple(flat(3).values()), tuple(flat(2).values()), "4"),
        ([*layers(2), flat(1)], layers(2), "2.0.weight"),
        (layers(2), layers(1), "1.w"),
        ({"body.w": ones(), "head.w": ones(), "epoch": 1}, {"body.w": ones(), "epoch": 0}, "head.w"),
        (nn.Linear(2, 2).state_dict(), nn.Linear(2, 2, bias=False).state_dict(), "bias"),
        (layers(3), layers(2), "2.w"),
        ({f"h{n}": x for n, x in enumerate(layers(2))}, {"h0": layers(1)[0]}, "h1.w"),
    ],
)
def test_no_part_of_a_model_is_left_out_in_silence(tmp_path, saved, like, name, first_release):
    save(tmp_path, saved, first_release)
    with pytest.raises(ValueError, match=f"also has '{name}'.*strict=False"):
        ps.restore(tmp_path, like)
    assert len(ps.restore(tmp_path, like, strict=False)[0]) == len(like)


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        ({"params": flat(2)}, {"state": flat(2), "ema": flat(2), "mean": ones()}),
        ({"params": ones()}, {"state": ones()}),
        ({"model1": ps.Params(flat(1))}, {"model2": ps.Params(flat(1))}),
        ({"mean": ones()}, {"model": flat(1)}),
        (flat(2), {"state": flat(2), "epoch": 3, "step": torch.tensor(1), "rng": torch.get_rng_state()}),
        ({"epoch": 3}, flat(2)),
        ({"actor": flat(2), "q1": flat(1)}, {"q2": flat(1)}),
        ({"ema999": flat(1)}, {"ema99": flat(1)}),
        ({"fp32": flat(1)}, {"fp16": flat(1)}),
        ({"weights": ones()}, {"momentum": ones()}),
    ],
)
def test_whole_entries_may_be_left_out(tmp_path, kept, left_out, first_release):
    save(tmp_path, kept | left_out, first_release)
    assert_same(ps.restore(tmp_path, kept)[0], kept)


def test_entries_beside_a_state_dict_or_in_a_tuple_may_be_left_out(tmp_path):
    weights = flat(2)
    ps.save(tmp_path, weights | {"optimizer": flat(2)}, None, step=0)
    assert_same(ps.restore(tmp_path, weights)[0], weights)
    ps.save(tmp_path, (weights, {"exp_avg": flat(2)}), None, step=1)
    assert_same(ps.restore(tmp_path, (weights,))[0], (weights,))
    assert_same(ps.restore(tmp_path, {"0.1.bias": ones()})[0]["0.1.bias"], weights["1.bias"])


@pytest.mark.parametrize("prefix", ["", "params."])
def test_any_items_of_contents_can_be_read(tmp_path, prefix):
    weights = flat(3)
    ps.save(tmp_path, {"params": weights} if prefix else weights, None, step=0)
    listing, names = ps.checkpoint.contents(tmp_path), ("0.bias", "2.weight")
    restored, _ = ps.restore(tmp_path, {prefix + name: listing[prefix + name] for name in names})
    assert_same(restored, {prefix + name: weights[name] for name in names})
    if prefix:
        assert_same(ps.restore(tmp_path, {k: torch.empty_like(x) for k, x in restored.items()})[0], restored)
