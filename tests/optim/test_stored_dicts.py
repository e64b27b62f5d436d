"""Dicts that the first release's `flatten_state` wrote still open, and go on as torch.optim would.

version-1.json has what it gave for each of `CASES` after `our_steps` for the counts 0 and 1.
"""

import json
from collections import OrderedDict
from functools import partial
from pathlib import Path

import optree
import pytest
import torch
from torch import optim

import purescale as ps

SHAPES = {"w": (2, 2), "frozen": (1, 1), "v": (1, 2)}


def rate(count):
    return 0.1 / (count + 1)


def heavy_ball():
    def update(grads, state, params, *, backend=None):
        mean = optree.tree_map(lambda m, g: 0.9 * m + g, state["mean"], grads)
        return optree.tree_map(lambda m: -0.1 * m, mean), {"mean": mean}

    return ps.optim.Optimizer(lambda params: {"mean": optree.tree_map(torch.zeros_like, params)}, update)


def namesakes(cls, **options):
    return getattr(ps.optim, cls.__name__.lower())(**options), partial(cls, **options)


CASES = {
    "sgd": namesakes(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2),
    "adam": namesakes(optim.Adam, lr=0.1, weight_decay=0.1, amsgrad=True),
    "nadam": namesakes(optim.NAdam, lr=0.1),
    "rmsprop": namesakes(optim.RMSprop, momentum=0.9, centered=True),
    "muon": namesakes(optim.Muon, lr=0.1),
    "scheduled sgd": (ps.optim.sgd(rate), optim.SGD),
    "scheduled, clipped groups": (
        ps.optim.chain(
            ps.optim.clip_by_value(0.9),
            ps.optim.partition({"v": ps.optim.adamw(rate, weight_decay=0.0)}, default=ps.optim.adamw(rate)),
        ),
        lambda params: optim.AdamW([{"params": params[2:], "weight_decay": 0.0}, {"params": params[:2]}]),
    ),
    "own": (heavy_ball(), partial(optim.SGD, lr=0.1, momentum=0.9)),
    "per_tensor": (ps.optim.per_tensor(heavy_ball()), partial(optim.SGD, lr=0.1, momentum=0.9)),
    "lamb": (ps.optim.lamb(0.1), optim.Adam),  # Its moments are Adam's.
}


def values(count):
    waves = (torch.arange(1.0, 5.0, dtype=torch.float64) * (count + 2)).sin()
    return {
        name: waves[: rows * columns].view(rows, columns).clone() for name, (rows, columns) in SHAPES.items()
    }


def our_steps(opt, params, state, counts):
    for count in counts:
        params, state = ps.step(opt, params, state, ps.Params(values(count), frozen=["frozen"]))
    return params, state


def torch_steps(name, reference, weights, counts):
    for count in counts:
        for path in "wv":
            weights[path].grad = values(count)[path].clamp_(*((-0.9, 0.9) if "clipped" in name else (-1, 1)))
        for group in reference.param_groups if "scheduled" in name else ():
            group["lr"] = rate(count)
        reference.step()


def stored(name):
    def tensor(node):
        return torch.tensor(node["values"], dtype=getattr(torch, node["dtype"])) if "dtype" in node else node

    text = Path(__file__).with_name("version-1.json").read_text()
    saved = json.loads(text, object_hook=tensor)[name]
    state_dict = OrderedDict(
        state={int(n): x for n, x in saved["state"].items()}, param_groups=saved["groups"]
    )
    vars(state_dict).update(saved["attributes"])
    return state_dict


@pytest.mark.parametrize("name", CASES)
def test_a_dict_of_the_first_release_goes_on_as_torch_would(name):
    (opt, make), weights = CASES[name], values(-1)
    reference = make(list(weights.values()))
    torch_steps(name, reference, weights, [0, 1])
    params = ps.Params(optree.tree_map(torch.clone, weights), frozen=["frozen"])
    params, state = our_steps(opt, params, ps.unflatten_state(opt, params, stored(name)), [2, 3])
    torch_steps(name, reference, weights, [2, 3])
    if name == "lamb":
        torch.testing.assert_close(
            ps.flatten_state(opt, params, state)["state"], reference.state_dict()["state"]
        )
    else:
        torch.testing.assert_close(dict(params), weights)
