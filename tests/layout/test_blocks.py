"""One finder of repeated blocks serves units, compilation, tensor plans and pipelines."""

import pytest
import torch
from torch import nn

import purescale as ps
from purescale.layout.blocks import repeated_blocks
from purescale.layout.units import assign_units
from purescale.modules.apply import cloner_of
from purescale.trees.outline import outline_of


class Block(nn.Module):
    def __init__(self, width, *inner):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, width)
        self.inner = nn.ModuleList(inner)

    def forward(self, x):
        return self.fc2(self.fc1(x))


def stack(*widths):
    return nn.Sequential(*map(Block, widths))


MODELS = {
    "blocks that differ": (stack(2, 3), {"0", "1"}),
    "one block": (stack(2), {"0"}),
    "plain layers": (nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2)), {"0", "2"}),
    "stages": (nn.Sequential(stack(2, 2), stack(3, 3)), {"0.0", "0.1", "1.0", "1.1"}),
    "experts": (nn.Sequential(Block(2), *(Block(2, *stack(2, 2)) for _ in range(2))), {"0", "1", "2"}),
}


@pytest.mark.parametrize(("model", "blocks"), MODELS.values(), ids=MODELS)
def test_the_blocks_are_the_units_and_what_is_compiled(model, blocks):
    apply, params = ps.functional(model, compile=True)
    cloner, outline = cloner_of(apply), outline_of(params)[0]
    assert repeated_blocks(outline) == set(assign_units(outline, None).values()) == blocks
    assert {cloner.snapshot.submodules[number].path for number in cloner.compiled} == blocks


def test_a_list_is_one_unit_and_its_items_are_compiled():
    model = nn.ModuleList(nn.ModuleList([Block(2), nn.ReLU()]) for _ in range(2))
    apply, params = ps.functional(model, compile=True)
    cloner = cloner_of(apply)
    assert set(assign_units(outline_of(params)[0], None).values()) == {"0", "1"}
    assert {cloner.snapshot.submodules[number].path for number in cloner.compiled} == {"0.0", "1.0"}


def test_a_name_that_only_ends_in_a_digit_is_no_block():
    outline = outline_of(ps.functional(nn.ModuleDict({"t5": MODELS["plain layers"][0]}))[1])[0]
    assert repeated_blocks(outline) == set(assign_units(outline, None).values()) == {"t5.0", "t5.2"}


def test_numbered_towers_are_cut_at_their_blocks():
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = stack(2, 2)

        def forward(self, x):
            return self.layers(x)

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder1, self.encoder2 = Tower(), Tower()

        def forward(self, x):
            return self.encoder2(self.encoder1(x))

    stages = ps.split(Towers(), stages=4, example=torch.ones(1, 2))
    assert [len(stage.names) for stage in stages] == [4] * 4


def test_a_plain_tree_has_blocks():
    tree = {"h": [{"w": torch.ones(2)}, {"w": torch.ones(3)}], "w1": torch.ones(1), "w2": torch.ones(1)}
    assert repeated_blocks(outline_of(tree)[0]) == {"h.0", "h.1"}
