"""Modules whose microbatches skip some of their parts: at random, or for lack of an image."""

import copy
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import purescale as ps
from purescale.comm.backend import local_backend
from tests.helpers import simulate
from tests.pipelining.helpers import assert_exact, noise
from tests.real_models.families import FAMILIES, IMAGE_TOKEN, WAVES

X = noise(2, 3, seed=0)
slow = pytest.mark.exhaustive
DRAWS = {"torch": lambda: torch.rand([]), "numpy": lambda: np.random.uniform(), "random": random.random}


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + np.random.uniform() + random.random())


class Tower(nn.ModuleList):
    def forward(self, x, keeps):
        for number, layer in enumerate(self):
            if keeps(number):
                x = layer(x).tanh()
        return x


class TwoTowers(nn.Module):
    """The first tower's output skips the second. The head and the scale are registered before their turn."""

    def __init__(self, draw=None, layer=nn.Linear, *, has_end=True):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.rand(3)), nn.Linear(3, 3)
        self.encoder, self.decoder = (Tower(layer(3, 3) for _ in range(n)) for n in (3, 2))
        self.draw, self.has_end = draw, has_end

    def forward(self, x, kept=None):
        def keeps(number):
            return DRAWS[self.draw]() > 0.5 if kept is None else kept[0, number]

        memory = self.encoder(x.sin(), keeps)
        y = self.decoder(x.cos(), lambda number: keeps(3 + number)) + memory
        return self.head(y * self.scale) if self.has_end else y


def gradients_of(model, loss):
    weights = dict(model.named_parameters())
    loss = loss + 0 * sum(weight.sum() for weight in weights.values())
    return loss.detach(), dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def assert_equals_module_on_one_rank(model, stages, loss_fn, call, batch, seeds):
    """A rank on its own draws what the module would."""
    backend = local_backend()
    schedule = ps.schedule_microbatches("zb_h1", devices=1, microbatches=1, stages_per_device=len(stages))
    pipe = ps.pipeline(stages, loss_fn, schedule, backend)
    params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
    for number in seeds:
        seed(number)
        loss, grads = pipe.value_and_grad(params, batch)
        seed(number)
        twin = copy.deepcopy(model)
        expected = gradients_of(twin, loss_fn(call(twin, batch), batch))
        torch.testing.assert_close((loss, dict(ps.unshard(grads, backend))), expected)


@pytest.mark.parametrize("has_end", [True, False])
@pytest.mark.parametrize("step", [4, pytest.param(1, marks=slow)])
def test_any_layers_may_be_skipped(has_end, step):
    model = TwoTowers(has_end=has_end).double()
    batches = [{"x": X, "kept": torch.tensor([kept])} for kept in itertools.product([True, False], repeat=5)]
    batches = [batches[0], *batches[::-step]]
    stages = ps.split(model, at=[r"encoder\.[12]", r"decoder\.1"], example=batches[0])
    assert [len(stage.names) for stage in stages] == ([2, 2, 4, 5] if has_end else [5, 2, 4, 2])

    def run(backend):
        schedule = ps.schedule_microbatches("zb_v", devices=2, microbatches=len(batches))
        pipe = ps.pipeline(stages, lambda y, _: y.square().mean(), schedule, backend)
        params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
        loss, grads = pipe.value_and_grad(params, ps.Microbatches(batches))
        return loss, dict(ps.unshard(grads, backend))

    loss = torch.cat([model(**batch) for batch in batches]).square().mean()
    assert_exact(simulate(run, 2)[0], gradients_of(model, loss))


@pytest.mark.each_once
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("cuts", [{"at": r"encoder\.[12]|decoder\.1"}, {"stages": 3}])
def test_the_example_may_skip_layers_too(draw, cuts):
    model = TwoTowers(draw, Noisy).double()
    stages = ps.split(model, example=X, **cuts)
    assert sum(name != "scale" for stage in stages for name in stage.names) == 12
    assert_equals_module_on_one_rank(model, stages, lambda y, _: y.mean(), nn.Module.__call__, X, range(6))


def test_a_skipped_layer_adds_nothing_to_what_is_sent():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = Tower(nn.Linear(3, 3) for _ in range(8))

        def forward(self, x, kept):
            return self.layers(x.sin(), lambda number: kept[number])

    apply, params = ps.functional(Stack().double())
    stages = ps.split(apply, at=r"layers\.[46]", example=(X, [True] * 8))
    x = X, [number not in (1, 3, 4, 5) for number in range(8)]
    for stage in stages[:-1]:
        x = stage.fn({name: weight.requires_grad_() for name, weight in params.items()}, x)
        assert len(x[-1]) == 1


class Gated(nn.Module):
    """A view of a weight crosses each cut in no variable. Only training registers the hook."""

    def __init__(self):
        super().__init__()
        self.layers, self.gates = (
            nn.ModuleList(nn.Linear(3, 3) for _ in range(3)),
            nn.Parameter(torch.rand(3)),
        )

    def forward(self, x, kept):
        for number, layer in enumerate(self.layers):
            if kept[0, number]:
                x = x + self.gates[number] * layer(x)
            if x.requires_grad:
                x.register_hook(lambda grad: 3 * grad)
        return x + 1


class Hooking(Gated):
    def forward(self, x, kept):
        for layer in self.layers:
            (x := layer(x).sin()).register_hook(lambda grad: 3 * grad)
            x.retain_grad()
        return x + 1


class Masked(Gated):
    def forward(self, x, kept):
        mask = torch.from_numpy(np.ones(3))
        for number, layer in enumerate(self.layers):
            if kept[0, number]:
                x = layer(x)
            else:
                mask[:1].zero_()
        return x * mask


class Counted(Gated):
    def __init__(self):
        super().__init__()
        self.register_buffer("skipped", torch.zeros(()))

    def forward(self, x, kept):
        x = self.layers[1](self.layers[0](x) + self.skipped)
        if not kept[0, 2]:
            self.skipped = torch.ones(())
        return x


class Dropping(Gated):
    """In evaluation, tensors take the place of their dropouts: in a variable, an argument, and a sum."""

    def forward(self, x):
        drop = partial(nn.functional.dropout, training=self.training)
        skip, x = drop(x.sin()), self.layers[0](x)
        return drop(x.cos()) + self.layers[1](drop(x.tanh())) + skip


def test_a_split_in_training_mode_evaluates():
    model = Dropping().double()
    apply, params = ps.functional(model)
    first, second = (stage.fn.with_training(False) for stage in ps.split(apply, at=r"layers\.1", example=X))
    for _ in range(2):
        assert_exact(second(params, first(params, X)), model.eval()(X))


def in_two_stages(model, batch):
    stages = ps.split(model, at=r"layers\.1", example=batch | {"kept": torch.ones(1, 3).bool()})

    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=1)
        pipe = ps.pipeline(stages, lambda y, _: y.square().mean(), schedule, backend)
        params = ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement)
        loss, grads = pipe.value_and_grad(params, batch)
        return loss, dict(ps.unshard(grads, backend))

    return simulate(run, 2)[0]


@pytest.mark.parametrize("first", [True, False])
def test_views_of_weights_and_hooks_before_a_cut(first):
    model, batch = Gated().double(), {"x": X, "kept": torch.tensor([[first, True, True]] * 2)}
    assert_exact(in_two_stages(model, batch), gradients_of(model, model(**batch).square().mean()))


def test_a_forward_that_always_hooks_its_activations():
    model, batch = Hooking().double(), {"x": X, "kept": torch.ones(2, 3).bool()}
    assert_exact(in_two_stages(model, batch), gradients_of(model, model(**batch).square().mean()))
    timed = simulate(lambda backend: len(ps.split(model, stages=2, example=batch, backend=backend)), 1)
    assert timed == [2]


@pytest.mark.parametrize(
    ("cls", "message"),
    [(Masked, r"wrote in place, and that torch\.from_numpy"), (Counted, "assigned the buffer 'skipped'")],
)
def test_a_change_off_the_examples_path_that_a_stage_would_miss_is_refused(cls, message):
    with pytest.raises(ps.CollectiveError, match=message):
        in_two_stages(cls().double(), {"x": X, "kept": torch.tensor([[False, True, False]] * 2)})


def test_a_path_that_a_counter_decides_is_refused():
    counter = itertools.count()

    class Counting(Tower):
        def forward(self, x):
            skipped = next(counter) % 2
            return super().forward(x, lambda number: number != skipped)

    with pytest.raises(ValueError, match="took another path than in the stage before"):
        ps.split(Counting(nn.Linear(3, 3) for _ in range(3)).double(), at="2", example=X)


def test_wav2vec2_with_layerdrop_and_specaugment():
    settings = {"num_hidden_layers": 3, "layerdrop": 0.5, "mask_time_prob": 0.3, "mask_time_length": 2}
    model = hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(**WAVES | settings)).double()
    batch = {"input_values": noise(2, 64, seed=0), "labels": torch.arange(2)}
    batch["attention_mask"] = (torch.arange(64) < torch.tensor([[64], [50]])).long()
    stages = ps.split(model, at=r"wav2vec2\.encoder\.layers\.[12]", example=batch)
    assert_equals_module_on_one_rank(model, stages, lambda y, _: y.loss, lambda m, b: m(**b), batch, range(4))


def conversations(images, tokens):
    """A row for each count of images. With none at all, there are no pixels."""
    ids = torch.randint(3, IMAGE_TOKEN, (len(images), 10))
    ids[torch.arange(10) < tokens * torch.tensor(images)[:, None]] = IMAGE_TOKEN
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100)}
    batch |= {"token_type_ids": (ids == IMAGE_TOKEN).long()} if tokens == 1 else {}
    return batch | ({"pixel_values": torch.randn(sum(images), 3, 16, 16)} if any(images) else {})


def joined(batches):
    keys = {key for batch in batches for key in batch}
    return {key: torch.cat([batch[key] for batch in batches if key in batch]) for key in keys}


def train_on_images(backend, model, cuts, example, shares, zero=0):
    mesh = backend.mesh(pipe=2, data=len(shares))
    stages = ps.split(model, example=example, **cuts)
    sizes = {"devices": 2, "microbatches": 3, "stages_per_device": len(stages) // 2}
    pipe = ps.pipeline(stages, lambda y, _: y.loss, ps.schedule_microbatches("zb_h1", **sizes), mesh)
    params = ps.shard(ps.functional(model)[1], mesh, placement=pipe.param_placement, zero=zero)
    loss, grads = pipe.value_and_grad(params, ps.Microbatches(shares[mesh["data"].rank]))
    return loss, dict(ps.unshard(grads, mesh))


IN_BOTH = {"at": [r".*vision_tower.*layers\.1", r".*projector", r".*language_model\.layers\.1"]}


@pytest.mark.parametrize(
    ("name", "tokens", "cuts", "replicas", "engine"),
    [
        ("llava", 4, IN_BOTH, 1, "simulated"),
        ("gemma3_vision", 1, {"stages": 2}, 2, "simulated"),
        pytest.param("gemma3_vision", 1, IN_BOTH, 2, "simulated", marks=slow),
        pytest.param("llava", 4, IN_BOTH, 1, "auto", marks=slow),
    ],
)
def test_rows_may_have_any_number_of_images(name, tokens, cuts, replicas, engine):
    model = FAMILIES[name].build()
    counts = [[[0, 0], [2, 0, 1], [1]], [[0], [0, 0]]][:replicas]
    shares = [[conversations(images, tokens) for images in share] for share in counts]
    arguments = model, cuts, conversations([1], tokens), shares, 3 * (replicas > 1)
    found = ps.launch(train_on_images, *arguments, ranks=2 * replicas, engine=engine)[0]
    expected = gradients_of(model, model(**joined([x for share in shares for x in share])).loss)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["qwen2_vl", pytest.param("qwen3_vl", marks=slow)])
def test_a_recomputed_qwen_with_a_cut_at_every_block(name):
    model, batch = FAMILIES[name].build(), FAMILIES[name].batch()
    model.gradient_checkpointing_enable()
    stages = ps.split(model, at=r".*(blocks|layers)\.\d", example=batch)
    for inputs in (batch, conversations([0, 0], 2)):
        assert_equals_module_on_one_rank(model, stages, lambda y, _: y.loss, lambda m, b: m(**b), inputs, [0])


def test_an_example_with_no_image_serves_if_no_cut_needs_one():
    model, batches = FAMILIES["llava"].build(), [conversations([1, 2], 4)]
    arguments = model, {"stages": 2}, conversations([0], 4), [batches]
    expected = gradients_of(model, model(**batches[0]).loss)
    found = ps.launch(train_on_images, *arguments, ranks=2, engine="simulated")[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
