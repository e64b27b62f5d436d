"""A loss has its true count, or every rank refuses it."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import purescale as ps
from tests.gradients.helpers import t
from tests.gradients.losses import (
    LENGTH,
    OTHERS,
    OVER_ROWS,
    OVER_TOKENS,
    OVER_WEIGHTED_CLASSES,
    PENALTIES,
    Cut,
    batch_of,
    ce,
    refusals,
    tokens,
)
from tests.helpers import simulate

MEANS = OVER_TOKENS | OVER_WEIGHTED_CLASSES | OVER_ROWS
CUTS = [
    Cut(),
    Cut((3,), 3, schedule="1f1b"),
    Cut((2, 0, 3), 1, 3),
    Cut((4,), 2, schedule="zb_h1", is_early=True),
]
each_cut = pytest.mark.parametrize("cut", CUTS, ids=["ranks", "pipeline", "an empty rank", "first stage"])


@pytest.mark.each_once
@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("cut", [Cut((3, 0, 4), 3), Cut((4,), 3, schedule="1f1b", is_early=True)])
def test_torchs_means_have_their_true_counts(name, cut):
    assert not refusals(MEANS[name], cut)


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_on_the_weights_counts_once(name):
    assert not refusals(lambda p, out, b: ce(out, b) + 0.1 * PENALTIES[name](p, out, b), Cut((3, 4), 3))


@pytest.mark.each_once
@each_cut
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, out, b: (1 - 2 * ce(out, b).float()).view(1).mean() / 4,
        lambda p, out, b: ce(out, b) - 0.5 * out[b["y"] >= 0].mean() + p["inner"].norm(),
        lambda p, out, b: torch.stack([ce(out, b), ce(out.sin(), b), ce(-out, b), ce(out.cos(), b)]).mean(),
        lambda p, out, b: (-p["log_scale"]).exp() * ce(out, b) + p["log_scale"],
        lambda p, out, b: ce(out, b) if tokens(b) else 0 * out.sum(),
        lambda p, out, b: p["inner"].square().sum(),
    ],
    ids=["scaled and cast", "two means", "stacked", "learnt factor", "guarded", "only a penalty"],
)
def test_means_may_be_scaled_and_added(loss, cut):
    assert not refusals(loss, cut)


@pytest.mark.each_once
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("cut", [Cut((2, 2), 1), Cut((3,), 3), Cut((4,), 2, schedule="1f1b")])
def test_any_other_scalar_is_refused_with_the_line_to_write(name, cut):
    batch = batch_of(sum(cut.rows), is_padded=False)
    found = refusals(OTHERS[name], cut, batch)
    assert len(found) == 2
    assert all("ps.Mean(total, count)" in text and "ps.Sum(total)" in text for text in found)


@pytest.mark.parametrize("name", [name for name in OTHERS if "rows" in name or "gradient" in name])
def test_a_stage_is_held_to_the_same(name):
    found = refusals(OTHERS[name], Cut((4,), 2, schedule="1f1b", is_early=True), batch_of(4, is_padded=False))
    assert ["ps.Sum(total)" in text for text in found] == [True, True]


@each_cut
def test_a_mean_with_no_gradient_must_go_with_the_others(cut):
    assert not refusals(lambda p, out, b: ce(out, b) + ce(out.detach().sin(), b), cut, calls=2)
    assert len(refusals(lambda p, out, b: ce(out, b) + out.detach().mean(), cut)) == 2


def test_a_scaled_mean_is_called_again_only_once_and_its_factor_may_change():
    calls = []

    def loss_fn(p, batch):
        calls.append(batch)
        return batch["factor"] * (p["w"] * batch["x"]).mean()

    grad_fn = ps.value_and_grad(loss_fn, microbatches=2)
    for n in 2, 3, 4:
        assert_close(grad_fn({"w": t(1)}, {"x": t(*[1] * n), "factor": t(n)[0]})[1], {"w": t(n)})
    assert len(calls) == 3 * 2 + 1


def test_a_factor_that_each_call_draws_is_not_taken_for_the_rows():
    def run(backend):
        factors = iter([0.3, 0.5, 0.7, 0.9])
        loss_fn = lambda p, x: next(factors) * (p["w"] * x).mean()  # noqa: E731
        return ps.value_and_grad(loss_fn, backend)({"w": t(1)}, t(1, 3))[1]["w"]

    assert_close(simulate(run, 2), [t(0.6)] * 2)


def test_a_loss_that_calls_a_sharded_teacher_is_not_called_again_by_one_rank():
    def run(backend):
        teacher = ps.shard({"w": t(3, 3)}, backend, zero=3)
        predict = ps.with_weights(lambda p, x: p["w"].mean() * x, backend)
        loss_fn = lambda p, x: 2 * F.mse_loss(p["w"] * x, predict(teacher, x))  # noqa: E731
        return ps.value_and_grad(loss_fn, backend)({"w": t(1)}, t(*[1] * (2 + backend.rank)))[1]["w"]

    assert_close(simulate(run, 2), [t(-8)] * 2)


def test_a_sum_of_constants_is_not_taken_for_rows_in_training():
    constants = t(1, 2)
    grad_fn = ps.value_and_grad(lambda p, x: (p["w"] * x).mean() + constants.sum(), microbatches=2)
    assert_close(grad_fn({"w": t(1)}, t(1, 2, 6)), (t(6)[0], {"w": t(3)}))


@pytest.mark.parametrize("name", OTHERS)
def test_anything_goes_where_nothing_cuts_the_batch(name):
    assert not refusals(OTHERS[name], Cut((3,), 1))


@each_cut
def test_means_whose_counts_do_not_go_together_are_named(cut):
    found = refusals(lambda p, out, b: ce(out, b) + 0.1 * out.square().mean(), cut)
    assert ["nll_loss + 0.1 * mean" in text for text in found] == [True, True]


def test_a_sum_is_refused_even_where_every_rank_has_the_same_rows():
    batch = {name: torch.cat([x, x]) for name, x in batch_of(2, is_padded=False).items()}
    assert len(refusals(lambda p, out, b: ce(out, b) + out.square().sum(), Cut((2, 2), 1), batch)) == 2


@pytest.mark.each_once
@each_cut
@pytest.mark.parametrize(
    ("loss", "oracle"),
    [
        (lambda p, out, b: ps.Sum(out.sin().sum()), lambda p, out, b: out.sin().sum()),
        (
            lambda p, out, b: 1 - sum([ps.Sum(out.sum()), ps.Sum(out.sin().sum())]) / 2 + p["inner"].norm(),
            lambda p, out, b: 1 - (out.sum() + out.sin().sum()) / 2 + p["inner"].norm(),
        ),
        (
            lambda p, out, b: (
                ps.Mean(ce(out, b, reduction="sum"), tokens(b))
                + 0.1 * (ps.Mean(out.square().sum(), out.numel()) - ps.Sum(out.sum()))
                + p["inner"].norm()
            ),
            lambda p, out, b: ce(out, b) + 0.1 * (out.square().mean() - out.sum()) + p["inner"].norm(),
        ),
        (
            lambda p, out, b: ps.Mean(out.sum(), len(out)) + ps.Mean(out.sin().sum(), int(tokens(b))),
            lambda p, out, b: out.sum() / len(out) + out.sin().sum() / tokens(b),
        ),
    ],
    ids=["a sum", "sums and a penalty", "means and a sum", "counts on the host"],
)
def test_means_and_sums_add(loss, oracle, cut):
    assert not refusals(loss, cut._replace(is_early=False), oracle=oracle, calls=2)


def test_means_with_one_count_take_no_pass_for_counting():
    calls = []

    def loss_fn(p, x):
        calls.append(x)
        return ps.Mean((p["w"] * x).sum(), len(x)) + ps.Mean((p["w"] * x).square().sum(), len(x))

    assert_close(
        ps.value_and_grad(loss_fn, microbatches=2)({"w": t(1)}, t(1, 2, 3)), (t(20 / 3)[0], {"w": t(34 / 3)})
    )
    assert len(calls) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_pass_that_counts_draws_what_training_does(ranks):
    def loss_fn(p, x):
        kept = torch.rand(len(x)) < 0.5
        return ps.Mean((p["w"] * kept).sum(), kept.sum()) + ps.Mean((p["w"] * x).sum(), len(x))

    def run(backend):
        return ps.value_and_grad(loss_fn, backend, microbatches=2)({"w": t(1)}, torch.ones(99))[1]["w"]

    assert_close(simulate(run, ranks)[0], t(2))


def test_counts_that_change_between_passes_are_refused():
    counts = iter(range(1, 99))
    loss_fn = lambda p, x: ps.Mean((p["w"] * x).sum(), next(counts)) + ps.Sum(x.sum())  # noqa: E731
    with pytest.raises(ValueError, match="other counts when it was called again"):
        ps.value_and_grad(loss_fn, microbatches=2)({"w": t(1)}, t(1, 2))


def test_terms_that_cannot_be_paired_are_refused():
    def loss(p, out, b):
        return ps.Mean(out.sum(), 1) + (ps.Mean(out.sum(), 2) if len(out) == 2 else 0)

    found = refusals(loss, Cut((1, 2), 1), oracle=OVER_ROWS["mean"])
    assert ["cannot be paired" in text for text in found] == [True, True]


def test_sums_in_aux_are_global():
    def loss_fn(p, x):
        return (p["w"] * x).mean(), [ps.Sum((x > 1).sum()), ps.Sum(x.sum()) + ps.Mean(x.sum(), len(x))]

    def run(backend):
        eval_fn = ps.evaluate(loss_fn, backend, microbatches=2, has_aux=True)
        return eval_fn({"w": t(1)}, [t(), t(1, 2, 3), t(6)][backend.rank])[1]

    assert simulate(run, 3) == [[3, 15]] * 3


def test_ranks_may_have_rows_of_different_lengths():
    parts, w = [torch.randn(2, 1).double(), torch.randn(2, 9).double()], t(3)
    expected = torch.func.grad_and_value(
        lambda w: (w * torch.cat([x.flatten() for x in parts])).sin().mean()
    )(w)

    def run(backend):
        loss, grads = ps.value_and_grad(lambda p, x: (p["w"] * x).sin().mean(), backend)(
            {"w": w}, parts[backend.rank]
        )
        return grads["w"], loss

    assert_close(simulate(run, 2), [expected] * 2)


def test_rows_may_come_second_even_where_they_are_as_many_as_the_positions():
    for reduce in torch.mean, torch.sum:
        loss = lambda p, out, b, f=reduce: (-f(out.sin().transpose(0, 1), 0)).mean()  # noqa: E731
        assert not refusals(loss, Cut((LENGTH, 2), 1))


def test_a_penalty_may_be_picked_from_a_stack():
    def loss(p, out, b):
        terms = torch.stack([ce(out, b), p["inner"].norm()])
        return terms[0] + 0.1 * terms[1]

    assert not refusals(loss, Cut())


def test_one_rows_mean_from_a_stack_is_refused():
    assert len(refusals(lambda p, out, b: torch.stack([row.mean() for row in out])[0], Cut((2, 3), 1))) == 2


def test_a_mean_with_no_gradient_has_its_count():
    """Accuracy under `evaluate`, and in training a rank whose rows go through a frozen part."""

    def accuracy(p, x):
        with torch.inference_mode():
            return (p["w"] * x > 2)[x > 0].double().mean()

    def loss_fn(p, x):
        return (x if len(x) == 3 else p["w"] * x)[x > 0].mean()

    def run(backend):
        x = [t(1, -1, -1), t(3, 5)][backend.rank]
        return ps.evaluate(accuracy, backend)({"w": t(1)}, x), ps.value_and_grad(loss_fn, backend)(
            {"w": t(1)}, x
        )

    assert_close(simulate(run, 2)[0], (t(2 / 3)[0], (t(3)[0], {"w": t(8 / 3)})))


def test_evaluation_shows_the_loss_no_graph():
    def loss_fn(p, x):
        loss = F.mse_loss(p["w"] * x, x)
        loss += p["w"].norm()
        assert not loss.requires_grad
        assert not torch.is_grad_enabled()
        return loss

    assert_close(ps.evaluate(loss_fn, microbatches=2)({"w": t(2)}, t(1, 2, 2)), t(5)[0])


def test_class_weights_of_zero_give_no_nan_in_an_early_stage():
    batch = batch_of(4, is_padded=False)
    batch["y"][:2] = 2
    assert not refusals(MEANS["class weights"], Cut((4,), schedule="1f1b", is_early=True), batch)


def test_a_recomputed_loss_has_its_count():
    assert not refusals(lambda p, out, b: ps.remat(ce)(out, b), Cut(zero=3))


def test_a_compiled_model_is_no_obstacle():
    squash = torch.compile(lambda x: x.tanh() * 2, backend="aot_eager", fullgraph=True, dynamic=True)
    assert not refusals(lambda p, out, b: ce(squash(out), b) + p["inner"].norm(), Cut((4,)))


@st.composite
def cases(draw):
    """A cut, a loss's terms with their factors, and the only rows that use one part of the model."""
    rows = draw(st.lists(st.integers(0, 4), min_size=1, max_size=3).filter(lambda rows: sum(rows) > 2))
    schedule = draw(st.sampled_from([None, None, "1f1b", "zb_h1"]))
    cut = Cut(tuple(rows), draw(st.integers(1, 3)), draw(st.integers(0, 3)), schedule, draw(st.booleans()))
    groups = [OVER_TOKENS, OVER_ROWS, *({name: x} for name, x in OVER_WEIGHTED_CLASSES.items())]
    names = draw(st.lists(st.sampled_from(sorted(draw(st.sampled_from(groups)))), min_size=1, max_size=3))
    names += draw(st.lists(st.sampled_from(sorted(PENALTIES)), max_size=2))
    extra = draw(st.lists(st.sampled_from(sorted(MEANS | OTHERS)), max_size=1))
    factors = st.sampled_from([1, -1, 2, 0.5, 0.001])
    terms = [(draw(factors), name) for name in draw(st.permutations(names + extra))]
    users = draw(st.sets(st.integers(0, sum(rows) - 1), max_size=2))
    return cut, terms, users, not extra, draw(st.integers(0, 99)), draw(st.booleans())


def test_any_loss_in_any_layout_is_right_or_refused_and_torchs_means_are_never_refused():
    tally = Counter()

    @settings(max_examples=max(30, settings().max_examples))
    @given(cases())
    def check(case):
        cut, terms, users, is_promised, seed, is_padded = case
        batch, known = batch_of(sum(cut.rows), seed, is_padded), MEANS | PENALTIES | OTHERS
        batch["y"][-1, 0] = 0  # Something is counted.
        batch["uses"] = torch.tensor([row in users for row in range(sum(cut.rows))])

        def loss(p, out, b):
            if b["uses"].any():
                out = out + p["log_scale"] * b["uses"][:, None, None] * out.sin()
            return sum(factor * known[name](p, out, b) for factor, name in terms)

        found = refusals(loss, cut, batch)
        assert not (is_promised and found)
        tally[is_promised, bool(found)] += 1

    check()
    assert min(tally[True, False], tally[False, False], tally[False, True]) > 0, tally


def test_a_split_model_keeps_the_weights_of_its_l1_loss():
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return F.l1_loss(super().forward(x), x, weight=x.abs())

    model, x = Model(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.randn(4, 2)
    (loss := model(x)).backward()
    apply, params = ps.functional(model)
    stages = ps.split(apply, at="1", example=x)

    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda y, _: y, schedule, backend)
        value, grads = pipe.value_and_grad(ps.shard(params, backend, placement=pipe.param_placement), x)
        return value, dict(ps.unshard(grads, backend))

    assert_close(simulate(run, 2)[0], (loss.detach(), {name: p.grad for name, p in model.named_parameters()}))


def test_a_hugging_face_loss_on_padded_rows():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, use_cache=False, **sizes))
    ids = torch.randint(9, (6, 5))
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(torch.arange(5) > torch.tensor([0, 1, 4, 4, 2, 4])[:, None], -100),
    }
    (loss := model(**batch).loss).backward()
    expected = loss.detach(), {name: p.grad for name, p in model.named_parameters()}, loss.detach()
    apply, params = ps.functional(model)

    def on_ranks(backend):
        own = {name: x.chunk(2)[backend.rank] for name, x in batch.items()}
        made = (
            f(lambda p, b: apply(p, **b).loss, backend, microbatches=3)
            for f in (ps.value_and_grad, ps.evaluate)
        )
        (loss, grads), evaluated = (fn(ps.shard(params, backend), own) for fn in made)
        return loss, dict(ps.unshard(grads, backend)), evaluated

    def in_pipeline(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=3)
        pipe = ps.pipeline(stages, lambda y, _: y.loss, schedule, backend)
        placed = ps.shard(params, backend, placement=pipe.param_placement)
        loss, grads = pipe.value_and_grad(placed, batch)
        return loss, dict(ps.unshard(grads, backend)), pipe.evaluate(placed, batch)

    stages = ps.split(apply, at=r"model\.layers\.1", example=batch)
    assert_close([simulate(on_ranks, 2), simulate(in_pipeline, 2)], [[expected] * 2] * 2)


def test_a_mean_does_not_make_one_of_a_sum_that_a_stage_hands_on():
    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        stages = [ps.Stage(lambda p, x: (p["w"] * x).sum(), ["w"]), ps.Stage(lambda _, y: y, [])]
        pipe = ps.pipeline(stages, lambda y, _: y.mean(), schedule, backend)
        params = ps.shard({"w": t(1)}, backend, placement=pipe.param_placement)
        for fn in pipe.value_and_grad, pipe.evaluate:
            with pytest.raises(ValueError, match=r"ps\.Sum\(total\)"):
                fn(params, t(1, 2, 3, 4))

    simulate(run, 2)
