"""A batch is cut by its rows, whatever holds them; where they cannot be told, every rank raises."""

from array import array
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import purescale as ps
from tests.gradients.helpers import t
from tests.gradients.holders import ARRAYS, WRAPPERS, Slotted, nested
from tests.helpers import simulate
from tests.pipelining.helpers import noise

X, W = noise(7, 3, seed=0), noise(3, seed=1)


def objective(w, x):
    return (x @ w).tanh().square().mean()


def in_torch(loss_fn, batch, w=W):
    w = w.clone().requires_grad_()
    loss = loss_fn({"w": w}, batch)
    loss = loss.total / loss.count if isinstance(loss, ps.Mean) else loss
    return loss.detach(), {"w": torch.autograd.grad(loss, w)[0]}


def on_ranks(loss_fn, shares, w=W, zero=0, **options):
    """Each rank's loss and gradients, or the refusal that it got."""

    def run(backend):
        params, batch = ps.shard({"w": w}, backend, zero=zero), shares[backend.rank]
        try:
            loss, grads = ps.value_and_grad(loss_fn, backend, **options)(params, batch)
        except ValueError as error:
            with pytest.raises(ValueError, match=r"Microbatches|rows or fields"):
                ps.evaluate(loss_fn, backend, **options)(params, batch)
            return str(error)
        assert_close(ps.evaluate(loss_fn, backend, **options)(params, batch), loss)
        return loss, ps.unshard(grads, backend)

    return simulate(run, len(shares))


def check_holder(array, wrappers, sizes, microbatches):
    hold, read = nested(array, *wrappers)

    def loss_fn(params, batch):
        assert not wrappers or type(batch) is type(hold(X))
        return objective(params["w"], read(batch))

    found = on_ranks(loss_fn, list(map(hold, X[: sum(sizes)].split(sizes))), microbatches=microbatches)
    assert_close(found, [in_torch(lambda p, x: objective(p["w"], x), X[: sum(sizes)])] * len(sizes))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_batch_reaches_the_loss_as_the_type_that_it_was(wrapper):
    check_holder("tensor", [wrapper], [2, 0, 5], 2)


@pytest.mark.parametrize("array", ARRAYS)
@pytest.mark.parametrize("microbatches", [1, 3])
def test_each_kind_of_array_is_counted_and_cut(array, microbatches):
    check_holder(array, ["slots"], [1, 0, 6], microbatches)


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(ARRAYS)),
    st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=3),
    st.lists(st.integers(0, 2), min_size=1, max_size=3).map(lambda sizes: [sizes[0] + 1, *sizes[1:]]),
    st.integers(1, 4),
)
def test_any_nest_of_holders_gives_one_process_s_result(array, wrappers, sizes, microbatches):
    check_holder(array, wrappers, sizes, microbatches)


def test_a_tokenizer_s_output_keeps_its_attributes_and_encodings():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, unk_token="_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    texts = ["a b a", "b", "a a", "b b b", "a"]

    def encode(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    def loss_fn(params, batch):
        lengths = torch.tensor(
            [max(filter(None, [*batch.word_ids(n), 1])) for n in range(len(batch.input_ids))]
        )
        return ((params["w"][batch.input_ids] * batch.attention_mask).sum(1) * lengths).square().mean()

    found = on_ranks(loss_fn, [encode(texts[:1]), encode(texts[1:])], microbatches=2)
    assert_close(found, [in_torch(loss_fn, encode(texts))] * 2)


def test_packed_sequences_are_weighted_as_rows_not_tokens():
    model, sequences = nn.GRU(2, 3).double(), [noise(n, 2, seed=n) for n in (7, 4, 3, 1)]
    apply, params = ps.functional(model)

    def run(backend):
        grad_fn = ps.value_and_grad(lambda p, b: apply(p, b)[1].square().mean(), backend, microbatches=2)
        return dict(grad_fn(params, pack_sequence([sequences[:1], sequences[1:]][backend.rank]))[1])

    model(pack_sequence(sequences))[1].square().mean().backward()
    assert_close(simulate(run, 2)[0], {name: weight.grad for name, weight in model.named_parameters()})


def test_jagged_tensors_with_holes_and_other_dims():
    values, offsets, lengths = noise(9, 3, seed=2), torch.tensor([0, 3, 5, 9]), torch.tensor([2, 1, 3])
    holed = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
    turned = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)

    def loss_fn(params, batch):
        rows = [a.sum(0) + b.sum(1) for a, b in zip(batch[0].unbind(), batch[1].unbind(), strict=True)]
        return objective(params["w"], torch.stack(rows))

    assert_close(on_ranks(loss_fn, [(holed, turned)], microbatches=2)[0], in_torch(loss_fn, (holed, turned)))


def test_what_holds_no_rows_goes_whole_and_the_batch_is_left_alone():
    teacher, path = nn.Linear(3, 5).double(), Path("a/b/c/d/e/f/g")
    batch = {"x": X, "teacher": teacher, "path": path, "options": {"scales": [2.0, 3.0]}}

    def loss_fn(params, batch):
        assert batch["teacher"] is teacher
        assert batch["path"] is path
        return objective(params["w"], batch.pop("x")) * batch["options"]["scales"].pop()

    expected = in_torch(lambda p, x: 3 * objective(p["w"], x), X)
    assert_close(on_ranks(loss_fn, [batch], microbatches=3)[0], expected)
    assert batch["options"] == {"scales": [2.0, 3.0]}


@pytest.mark.parametrize(
    "fields",
    [[X], [X, X[:, :1]], [X] * 6, [X.long()] * 4, [[X, X], X[:, 0]], [X[:3, None], X[:3, None]]],
    ids=lambda x: str(len(x)),
)
def test_a_loader_s_list_of_fields_is_cut(fields):
    def loss_fn(params, batch):
        return objective(
            params["w"], torch.as_tensor(batch[0][0] if isinstance(batch[0], list) else batch[0]).double()
        )

    assert_close(on_ranks(loss_fn, [fields], microbatches=2)[0], in_torch(loss_fn, fields))


PICTURES = [torch.full((3, n, n), float(n), dtype=torch.float64) for n in (1, 2, 3, 4)]


def by_hand(params, pictures):
    return ps.Mean(sum((params["w"] * x.amax((1, 2))).sum() ** 2 for x in pictures), len(pictures))


@pytest.mark.parametrize(
    ("shares", "leaf"),
    [
        ([PICTURES[:1], PICTURES[1:], []], "the batch is a list of"),
        ([["a", "bb"], []], "the batch is a list"),
        ([list(X), []], "list of 7 like items"),
        ([list(X[:2]), list(X[2:5])], "list of 2 like items"),
        ([Slotted(X), Slotted({"a": X, "b": X[:2]})], "'x.a' has 7 rows and its 'x.b' has 2"),
        ([X, {"parts": ps.Microbatches([X])}], "must be the whole batch"),
    ],
)
def test_rows_that_cannot_be_told_are_not_cut(shares, leaf):
    for message in on_ranks(by_hand, shares, microbatches=2):
        assert leaf in message
        assert "ps.Microbatches([" in message


ROWS = list(noise(4, 6, 3, seed=3))


def mean_over(rows, w):
    return torch.stack([(row.mean(0) @ w).square() for row in rows]).mean()


@pytest.mark.each_once
@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (list, iter),
        (tuple, torch.stack),
        (
            lambda rows: {"rows": rows, "y": [0] * len(rows)},
            lambda b: [b["rows"][n] for n in range(len(b["rows"]))],
        ),
        (lambda rows: [(x, 1) for x in rows], lambda b: [x for x, _ in b]),
        (lambda rows: (rows, rows.copy()), lambda b: map(torch.add, *b)),
        (list, lambda rows: [x.view(6, 3) for x in rows]),
        (list, lambda rows: [torch.tensor(x.tolist()).double() for x in rows]),
    ],
    ids=["list", "tuple", "by index", "pairs", "columns", "of a fixed size", "through Python"],
)
@pytest.mark.parametrize("sizes", [[2, 2], [3, 0], [1, 1]], ids=str)
def test_a_short_list_of_rows_is_not_cut_as_fields_are(hold, read, sizes):
    def loss_fn(params, batch):
        return mean_over(read(batch), params["w"])

    shares = [hold(ROWS[: sizes[0]]), hold(ROWS[sizes[0] : sum(sizes)])]
    assert all("may be rows or fields" in message for message in on_ranks(loss_fn, shares, microbatches=2))
    assert_close(on_ranks(loss_fn, shares), [in_torch(loss_fn, hold(ROWS[: sum(sizes)]))] * 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda b: b[0] * b[-1],
        lambda b: torch.mul(*[x.to("cpu") for x in b]),
        lambda b: [x.double() for x in b][1],
        lambda b: torch.cat(b, 1) @ X[:6],
    ],
)
def test_fields_may_be_read_in_any_way(read):
    def loss_fn(params, batch):
        return 2 * objective(params["w"], read(batch))

    found = on_ranks(loss_fn, [[x, x.sin()] for x in X.split([3, 4])], microbatches=2)
    assert_close(found, [in_torch(loss_fn, [X, X.sin()])] * 2)


def test_pictures_beside_as_many_labels_are_not_cut_by_their_channels():
    def loss_fn(params, batch):
        return by_hand(params, [x * y for x, y in zip(batch["images"], batch["y"], strict=False)])

    shares = [{"images": PICTURES[:3], "y": t(1, 2, 3)}, {"images": [], "y": t()}]
    assert all("'images' is a list of 3" in message for message in on_ranks(loss_fn, shares, microbatches=2))


def test_a_mean_for_each_item_of_a_list_is_right_or_refused():
    def averaged(params, rows):
        return torch.stack([objective(params["w"], x) for x in rows]).mean()

    def summed(params, rows):
        return sum(objective(params["w"], x) for x in rows)

    short, uneven = [x[:4] for x in ROWS[2:]], [x[:n] for n, x in enumerate(ROWS, start=2)]
    assert_close(on_ranks(averaged, [ROWS[:2], ROWS[2:]]), [in_torch(averaged, ROWS)] * 2)
    assert_close(on_ranks(averaged, [uneven[:1], uneven[1:]]), [in_torch(averaged, uneven)] * 2)
    assert all("rows or fields" in message for message in on_ranks(averaged, [ROWS[:2], short]))
    assert all("fields go in a dict" in message for message in on_ranks(summed, [ROWS[:2], ROWS[2:]]))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_tensor_with_no_rows_does_not_hide_a_list_of_them(microbatches):
    def loss_fn(params, batch):
        total = params["w"].sum() * sum(map(len, batch["texts"])) + (batch["boxes"] @ params["w"]).sum()
        return ps.Mean(total, len(batch["texts"]))

    shares = [{"texts": ["a", "bcd"], "boxes": X[:0]}, {"texts": ["ef"], "boxes": X[:1]}]
    expected = in_torch(loss_fn, {"texts": ["a", "bcd", "ef"], "boxes": X[:1]})
    assert_close(on_ranks(loss_fn, shares, microbatches=microbatches), [expected] * 2)


def test_a_first_tensor_with_no_rows_does_not_make_the_batch_empty():
    def loss_fn(params, batch):
        return objective(params["w"], torch.cat([batch["boxes"], *batch["pictures"]]))

    shares = [{"boxes": X[:0], "pictures": ROWS[:2]}, {"boxes": X[:1], "pictures": ROWS[2:]}]
    assert_close(on_ranks(loss_fn, shares), [in_torch(loss_fn, {"boxes": X[:1], "pictures": ROWS})] * 2)
    assert all("'boxes' has 0" in message for message in on_ranks(loss_fn, shares, microbatches=2))


@pytest.mark.each_once
@pytest.mark.parametrize(
    "labels", [bytes(range(7)), bytearray(14), memoryview(bytes(7))], ids=lambda x: type(x).__name__
)
@pytest.mark.parametrize("read", [sum, lambda x: len(x.hex()), lambda x: np.frombuffer(x, np.uint8).sum()])
def test_rows_in_bytes_are_refused_if_they_are_read(labels, read):
    def loss_fn(params, batch):
        return objective(params["w"], batch["x"])

    batch = {"x": X, "labels": labels}
    assert_close(on_ranks(loss_fn, [batch], microbatches=2), [in_torch(loss_fn, batch)])
    (message,) = on_ranks(lambda p, b: loss_fn(p, b) * read(b["labels"]), [batch], microbatches=2)
    assert "'labels'" in message
    assert "np.frombuffer(" in message


def test_rows_need_not_be_told_if_nothing_depends_on_them():
    expected = in_torch(by_hand, PICTURES)
    assert_close(on_ranks(by_hand, [PICTURES[:1], [], PICTURES[1:]]), [expected] * 3)

    def plain(params, pictures):
        return by_hand(params, pictures).total / len(pictures)

    def averaged(params, pictures):
        return torch.stack([plain(params, [x]) for x in pictures]).mean()

    assert_close(on_ranks(averaged, [PICTURES[:2], PICTURES[2:]]), [expected] * 2)
    found = on_ranks(plain, [PICTURES[:1], [], PICTURES[1:]])
    assert all("ps.Mean" in message for message in found)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_as_long_as_the_batch_is_refused_only_if_it_is_read(kind):
    def share(start, stop):
        return {"x": X[start:stop], "meta": {"n": kind(range(start, stop))}}

    shares = [share(0, 2), share(2, 2), share(2, 7)]

    def unread(params, batch):
        return objective(params["w"], batch["x"])

    assert_close(on_ranks(unread, shares, microbatches=2), [in_torch(unread, share(0, 7))] * 3)
    for read in (len, sum, lambda n: torch.tensor(n).sum(), lambda n: isinstance(n, kind) and n[0]):
        for message in on_ranks(
            lambda p, b, f=read: unread(p, b) * f(b["meta"]["n"]), shares, microbatches=2
        ):
            assert "the batch's 'meta.n'" in message
            assert "np.array(" in message

    def weighted(params, batch):
        return objective(params["w"], batch["x"] * torch.tensor(list(map(int, batch["meta"]["n"])))[:, None])

    expected = [in_torch(weighted, share(0, 7))] * 3
    assert_close(on_ranks(weighted, shares), expected)
    arrays = [batch | {"meta": {"n": np.array(batch["meta"]["n"], dtype=object)}} for batch in shares]
    assert_close(on_ranks(weighted, arrays, microbatches=2), expected)


def test_a_loss_that_trips_over_a_cut_list_is_told_why():
    def loss_fn(params, batch):
        _, width = batch["shape"]
        return objective(params["w"], batch["x"].view(-1, width))

    assert "'shape'" in on_ranks(loss_fn, [{"x": X[:2], "shape": (1, 3)}], microbatches=2)[0]


def test_an_empty_list_on_all_ranks_is_no_empty_batch():
    def loss_fn(params, batch):
        return params["w"].square().sum() * batch["scale"]

    batch = {"scale": 2.0, "tags": []}
    assert_close(ps.value_and_grad(loss_fn)({"w": W}, batch), in_torch(loss_fn, batch))


def test_an_example_with_an_empty_list_is_not_passed_over():
    def loss_fn(params, example):
        return ps.Mean(params["w"].sum() * len(example["text"]), 1)

    examples = [{"text": "hello", "tags": []}, {"text": "a", "tags": ["short"]}]
    expected = 3 * W.sum(), {"w": torch.full_like(W, 3)}
    assert_close(on_ranks(loss_fn, examples), [expected] * 2)
    assert_close(on_ranks(loss_fn, [ps.Microbatches(examples)]), [expected])


def test_a_rank_that_has_run_out_may_keep_its_settings():
    def loss_fn(params, batch):
        return (params["w"].sum() * t([len(text) for text in batch["texts"]])).mean()

    shares = [{"texts": texts, "language": "en"} for texts in ([], ["a", "abc"])]
    assert_close(on_ranks(loss_fn, shares), [in_torch(loss_fn, shares[1])] * 2)


@pytest.mark.parametrize("weights", [array("d", range(len(X))), dict.fromkeys(range(len(X)), 1).values()])
def test_other_rows_of_the_standard_library_are_lists(weights):
    def loss_fn(params, batch):
        return objective(params["w"], batch["x"]) * sum(batch["weights"])

    batch = {"x": X, "weights": weights}
    assert "'weights'" in on_ranks(loss_fn, [batch], microbatches=2)[0]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_loss_that_runs_twice_edits_its_rows_once(is_given):
    def terms(w, x):
        x /= 2
        return (x @ w).square().sum(), (x @ w).sum()

    def loss_fn(params, x):
        first, second = terms(params["w"], x)
        return ps.Mean(first, len(x)) + ps.Sum(second)

    def plain(params, x):
        first, second = terms(params["w"], x)
        return first / len(x) + second

    grad_fn = ps.value_and_grad(loss_fn, microbatches=2)
    for _ in range(2):  # The first call finds out that the counts are needed, and the second knows.
        batch = ps.Microbatches(X.clone().split(3)) if is_given else X.clone()
        assert_close(grad_fn({"w": W}, batch), in_torch(plain, X.clone()))


def test_a_dict_that_is_its_own_attributes_stays_so():
    class Fields(dict):
        def __init__(self, **fields):
            super().__init__(fields)
            self.__dict__ = self

    def loss_fn(params, batch):
        batch["x"] = batch["x"] * 2
        return objective(params["w"], batch.x)

    found = on_ranks(loss_fn, [Fields(x=X[:2]), Fields(x=X[2:])], microbatches=2)
    assert_close(found, [in_torch(loss_fn, Fields(x=X))] * 2)


@pytest.mark.parametrize("zero", [0, 3])
def test_ranks_may_cut_their_batches_themselves_and_differently(zero):
    shares = [ps.Microbatches([PICTURES[:2], [], PICTURES[2:3]]), ps.Microbatches([]), PICTURES[3:]]
    assert_close(on_ranks(by_hand, shares, zero=zero), [in_torch(by_hand, PICTURES)] * 3)

    def loss_fn(params, x):
        return objective(params["w"], x)

    shares = [ps.Microbatches(X[:6].split([1, 3, 2])), ps.Microbatches(x for x in [X[6:]])]
    assert_close(on_ranks(loss_fn, shares, zero=zero, microbatches=2), [in_torch(loss_fn, X)] * 2)


def test_a_loss_that_must_run_gets_empty_microbatches_or_all_ranks_raise():
    seen = []

    def loss_fn(params, batch):
        seen.append(len(batch.x))
        return ps.Mean((batch.x @ params["w"]).square().sum(), len(batch.x))

    shares = [ps.Microbatches([Slotted(X[:2]), Slotted(X[2:3])]), ps.Microbatches([Slotted(X[3:])])]
    found = on_ranks(loss_fn, shares, run_empty=True)
    assert sorted(seen) == [0, 0, 1, 1, 2, 2, 4, 4]
    assert_close(found, [in_torch(loss_fn, Slotted(X))] * 2)
    found = on_ranks(loss_fn, [shares[0], ps.Microbatches([])], run_empty=True)
    assert all("must run 2 times on every rank" in message for message in found)


@pytest.mark.parametrize("batch", [X, {"x": X}, 3])
def test_microbatches_takes_a_list(batch):
    with pytest.raises(TypeError, match=r"ps\.Microbatches\(\[first, second\]\)"):
        ps.Microbatches(batch)


@pytest.mark.parametrize("run_empty", [False, True])
@pytest.mark.parametrize("zero", [0, 3])
def test_microbatches_beyond_the_rows_cost_nothing(zero, run_empty):
    def loss_fn(params, x):
        return ps.Mean((x @ params["w"]).square().sum(), len(x))

    def run(backend, microbatches):
        params, x = ps.shard({"w": W}, backend, zero=zero), X.split([3, 0, 4])[backend.rank]
        options = {"microbatches": microbatches, "run_empty": run_empty}
        loss, grads = ps.value_and_grad(loss_fn, backend, **options)(params, x)
        assert_close(ps.evaluate(loss_fn, backend, **options)(params, x), loss)
        assert_close((loss, ps.unshard(grads, backend)), in_torch(loss_fn, X))
        return len(backend.record)

    assert simulate(lambda backend: run(backend, 10**30), 3) == simulate(lambda backend: run(backend, 4), 3)


def test_aux_keeps_its_form_when_there_is_only_one_row():
    eval_fn = ps.evaluate(lambda p, x: (objective(p["w"], x), len(x)), microbatches=10**9, has_aux=True)
    assert [eval_fn({"w": W}, X[:n])[1] for n in (1, 3)] == [[1], [1, 1, 1]]


def test_check_layouts_shares_out_any_holder():
    hold, read = nested("packed", "slots")
    ps.testing.check_layouts(lambda p, batch: objective(p["w"], read(batch)), {"w": W}, hold(X))
