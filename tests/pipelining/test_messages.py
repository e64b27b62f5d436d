"""What passes between stages is data, but for a user's own objects."""

import enum
import json
import math
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import purescale as ps
from purescale.pipelining import serialization
from purescale.pipelining.messages import decode, encode, message_of
from purescale.pipelining.p2p import P2P
from purescale.pipelining.program import SendRecv
from purescale.pipelining.serialization import Pickled, flatten, unflatten

X = torch.arange(6.0).view(2, 3)


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True)
class Record:
    value: object


@dataclass
class Restored:
    value: int

    def __setstate__(self, state):
        self.value = state["value"] + 1


class Colour(enum.IntEnum):
    RED = 1


class Box:
    def __init__(self, value):
        self.value = value


def sent(value, device="cpu"):
    description, payload, _ = encode(message_of(value), torch.device(device), 0)
    return decode(description, payload, takes_objects=False).value()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS | st.complex_numbers() | st.slices(5),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(SCALARS | st.tuples(st.integers()), inner)
        | st.builds(Pair, inner, inner)
        | st.builds(Record, inner)
    ),
    max_leaves=12,
)


@given(VALUES)
def test_plain_values_arrive_as_they_were(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [-0.0, math.nan, -math.inf, 10**30, "\udc80\n", {"tensor": 0}, {1}, frozenset([2]), bytearray(b"a")],
        [OrderedDict(b=X, a=1), Counter("aab"), defaultdict(list, a=[1]), deque([1], 3), range(1, 9, 2), ...],
        [torch.bfloat16, torch.device("cpu"), X.shape, torch.channels_last, torch.strided, X.max(0)],
        [
            np.float32(1.5),
            np.bool_(True),
            np.str_(""),
            np.eye(2).T[:, :1],
            np.array(["ab"]),
            np.empty((0, 2)),
        ],
        [SimpleNamespace(a=X), Colour.RED, ps.Mean(X.sum(), 3), ps.Params({"a": X, "tied": X})],
        [X.to_sparse(), X.to("meta")],
    ],
    ids=["python", "containers", "torch", "numpy", "records", "tensors"],
)
def test_the_usual_types_are_data(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
def test_compressed_tensors_are_data():
    value = [X.to_sparse_csr(), X.to_sparse_csc(), X.to_sparse_bsr((1, 3))]
    torch.testing.assert_close(sent(value), value)


def test_tensors_off_the_ranks_device_and_jagged_ones_are_data():
    odd = [X.T, torch.tensor([True]), X.to(torch.complex128), torch.empty(0)]
    torch.testing.assert_close(sent(odd, device="meta"), odd)
    jagged = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)
    one, two = sent([jagged, jagged * 2])
    torch.testing.assert_close((one + two).unbind(), (3 * X, 3 * X[:1]))


def test_what_was_one_object_stays_one():
    shared, other = [X], {}
    got = sent((shared, other, Record(shared), other, X))
    assert got[0] is got[2].value
    assert got[1] is got[3]
    assert got[0][0] is got[4]


def test_a_users_own_objects_are_pickled():
    ring = [X]
    ring.append(ring)
    spec, tensors = flatten((Box(X), ring))
    box, ring = unflatten(spec, tensors)
    assert isinstance(spec, Pickled)
    assert box.value is ring[1][1][0] is X
    assert unflatten(*flatten(Restored(1))).value == 2


@pytest.mark.parametrize(
    "name", [[__name__, "Box"], [__name__, "sent"], [Pickled.__module__, "Pickled"], ["wave", "Error"]]
)
def test_data_names_no_class_but_a_record_and_imports_nothing(name):
    modules = set(sys.modules)
    with pytest.raises(ValueError, match="Define or import it on every rank"):
        unflatten("\n" + json.dumps({"record": [":".join(name), None]}), [])
    assert set(sys.modules) == modules


@pytest.mark.parametrize(
    ("kind", "has_aux", "is_split", "is_taken"),
    [
        ("activation", False, False, True),
        ("activation", True, True, False),
        ("result", True, True, True),
        ("result", False, False, False),
        ("gradient", True, False, False),
        ("buffers", True, False, False),
    ],
)
def test_a_pickle_that_nobody_asked_for_is_refused(kind, has_aux, is_split, is_taken):
    stages = [ps.Stage(lambda params, x: x, [])] * 2
    if is_split:
        stages = ps.split(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), at="1", example=X)

    def run(backend):
        p2p, transfer = P2P(backend, stages, has_aux=has_aux), SendRecv((kind, 1, 0), 0, 1)
        p2p.begin(path := Mock(assumes=False, is_void=False), False, None)
        p2p.start(transfer, None if backend.rank else message_of(Box(7)))
        message = p2p.wait(transfer)
        p2p.drain()
        assert not path.is_void
        return message and message.value().value

    if is_taken:
        assert ps.launch(run, ranks=2, engine="simulated") == [None, 7]
    else:
        with pytest.raises(ps.CollectiveError, match=f"rank 1 raised ValueError: .* a pickle as its {kind}"):
            ps.launch(run, ranks=2, engine="simulated")


class Boxing(nn.Linear):
    def forward(self, x):
        return Box(super().forward(getattr(x, "value", x)))


class Unchained(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


@pytest.mark.parametrize("kind", [nn.Sequential, Unchained])
def test_a_split_model_may_hand_on_objects(kind):
    model = kind(Boxing(3, 3), Boxing(3, 3))

    def run(backend):
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(ps.split(model, at="1", example=X), lambda y, _: y.value.mean(), schedule, backend)
        return pipe.evaluate(ps.shard(ps.functional(model)[1], backend, placement=pipe.param_placement), X)

    torch.testing.assert_close(ps.launch(run, ranks=2, engine="simulated"), [model(X).value.mean()] * 2)


@contextmanager
def no_unpickling():
    """Every unpickler, the C one too, raises this event for each class or function that it looks up."""
    is_on = True

    def refuse(*what, **_):
        raise AssertionError(f"unpickled {what}")

    sys.addaudithook(lambda event, what: refuse(what) if is_on and event == "pickle.find_class" else None)
    try:
        with (
            patch.multiple(pickle, load=refuse, loads=refuse),
            patch.object(serialization, "_Unpickler", refuse),
            patch.object(torch, "load", refuse),
        ):
            yield
    finally:
        is_on = False


def hugging_face_models():
    import transformers as hf  # Not at the top, as each process of a launch imports this file.

    sizes = {"vocab_size": 13, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    return [gpt2, hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=8))]


def token_loss(output, ids):
    logits = getattr(output, "logits", output)
    loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
    return loss, {"share": ps.Mean((logits.argmax(-1) == ids).sum(), ids.numel())}


@pytest.mark.parametrize("engine", ["simulated", "processes"])
def test_training_pipelines_and_checkpoints_unpickle_nothing(engine, tmp_path):
    ids, opt = torch.arange(12).view(4, 3), ps.optim.adam(0.1)

    def train(backend, model, folder):
        apply, whole = ps.functional(model)
        stages = ps.split(
            apply, stages=2, at=r"(.*\.h|.*\.layers|blocks)\.1", example=ids[:1], backend=backend
        )
        schedule = ps.schedule_microbatches("zb_h1", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, token_loss, schedule, backend, has_aux=True)
        params = ps.shard(whole, backend, placement=pipe.param_placement)
        pipe.profile(params, ids, repeats=1)
        (piped, _), grads, _ = pipe.value_and_grad(params, ids, buffers=apply.buffers)
        params, state = ps.step(opt, params, opt.init(params), grads, backend)
        ps.save(folder, {"params": params, "state": state}, backend, step=1)

        params = ps.shard(whole, backend.mesh(data=2), zero=3)
        tree, _ = ps.restore(folder, {"params": params, "state": opt.init(params)}, backend)
        grad_fn = ps.value_and_grad(lambda p, x: token_loss(apply(p, x), x), backend, has_aux=True)
        (sharded, _), _ = grad_fn(tree["params"], ids.chunk(2)[backend.rank])
        return piped, sharded

    def in_a_process(backend, model):
        with no_unpickling():
            with pytest.raises(AssertionError, match="unpickled"):
                backend.all_gather_object(1)
            return train(backend, model, tmp_path)

    torch.manual_seed(0)
    reference = ps.models.language_model(vocabulary=13, width=8, layers=2)
    for n, model in enumerate(hugging_face_models() if engine == "simulated" else [reference]):
        if engine == "simulated":
            with no_unpickling():
                found = ps.launch(train, model, tmp_path / str(n), ranks=2, engine=engine)
        else:
            found = ps.launch(in_a_process, model, ranks=2, device="cpu", timeout=120)
        before = token_loss(model(ids), ids)[0]
        before.backward()
        torch.optim.Adam(model.parameters(), 0.1).step()
        expected = before, token_loss(model(ids), ids)[0]
        torch.testing.assert_close(found, [expected] * 2, rtol=1e-3, atol=1e-3)
