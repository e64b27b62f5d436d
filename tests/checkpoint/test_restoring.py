import collections
import dataclasses
import tempfile
from unittest import mock

import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purescale as ps
from purescale.checkpoint import data_files
from purescale.checkpoint.manifest import DTYPES, read_manifest
from purescale.layout.ownership import is_exclusive, room_around
from purescale.trees.private import register_node
from tests.checkpoint.helpers import (
    Arrangement,
    arrangements,
    assert_all_raise,
    assert_holds,
    assert_same,
    save_weights,
    simulate,
    weights,
)


@given(arrangements(), arrangements(), st.sampled_from([16, 48, 2**22]), st.booleans())
def test_any_layout_restores_into_any_other(source, target, block_bytes, wait):
    def save(backend):
        params, mesh = source.lay_out(weights(), backend)
        handle = ps.save(directory, {"params": params}, mesh, step=1, wait=wait)
        return wait or handle.wait()

    def restore(backend):
        like, mesh = target.lay_out(weights(1), backend)
        assert_same(
            ps.restore(directory, {"params": like}, mesh),
            ({"params": target.lay_out(weights(), backend)[0]}, 1),
        )

    with tempfile.TemporaryDirectory() as directory:
        with mock.patch.object(data_files, "BLOCK_BYTES", block_bytes):
            simulate(save, source.ranks)
        simulate(restore, target.ranks)


@pytest.mark.parametrize("ranks", [1, 5])
def test_a_ramp_from_twelve_ranks_comes_back_bit_for_bit(tmp_path, ranks):
    def tree(backend, scale):
        return {"w": ps.shard({"x": torch.arange(13.0) * scale}, backend), "count": torch.tensor(7 * scale)}

    simulate(lambda backend: ps.save(tmp_path, tree(backend, 1), backend, step=0), 12)
    for whole in simulate(lambda b: ps.unshard(ps.restore(tmp_path, tree(b, 0), b)[0], b), ranks):
        assert_same(whole, {"w": {"x": torch.arange(13.0)}, "count": torch.tensor(7)})


def test_ranks_whose_dicts_were_filled_in_other_orders_agree(tmp_path):
    def save(backend):
        order = list(range(12))[:: -1 if backend.rank else 1]
        layers = {str(n): torch.full((2,), float(n)) for n in order}
        tree = {"a": ps.shard(layers, backend, zero=0), "b": layers, "c": ps.shard(layers, backend, zero=0)}
        ps.save(tmp_path, dict(list(tree.items())[:: -1 if backend.rank else 1]), backend, step=0)

    simulate(save, 2)
    like = ps.checkpoint.contents(tmp_path)
    assert list(like) == [f"{part}.{n}" for part in "abc" for n in range(12)]
    assert all(x.tolist() == [int(name[2:])] * 2 for name, x in ps.restore(tmp_path, like)[0].items())


def test_every_kind_of_leaf_comes_back(tmp_path):
    Point = collections.namedtuple("Point", "x y")
    matrix = torch.arange(6.0).view(2, 3)
    tree = {
        "types": {name: (matrix * 3).to(dtype) for name, dtype in DTYPES.items()},
        "views": [matrix.T, matrix[0], matrix[:, 1], matrix[0, :1].expand(4), torch.tensor([1j]).conj()],
        "floats": (0.1, -0.0, float("inf"), float("nan"), 1.0, 5e-324),
        "others": Point([True, 1, 2**130, None], {3: 'é\n"\\', "": "", "__metadata__": torch.zeros(0)}),
    }
    simulate(lambda backend: ps.save(tmp_path, tree, backend, step=0), 3)
    like = optree.tree_map(
        lambda x: torch.zeros_like(x) if torch.is_tensor(x) else 5, tree, none_is_leaf=True
    )
    restored, _ = ps.restore(tmp_path, like)
    assert_same(restored, tree)
    assert restored["views"][0].stride() == matrix.T.stride()
    assert not like["views"][1].any()


def test_numpy_numbers_come_back_as_pythons(tmp_path):
    ps.save(tmp_path, [np.float32(0.5), np.int64(3), np.True_], None, step=np.int64(2))
    assert_same(ps.restore(tmp_path, [None] * 3), ([0.5, 3, True], 2))


@dataclasses.dataclass(frozen=True, slots=True)
class Progress:
    params: object
    loader: dict
    seen: int = dataclasses.field(default=0, init=False)


def test_what_loaders_and_schedulers_keep_comes_back(tmp_path):
    def progress(backend, seed):
        optimizer = torch.optim.SGD([torch.ones(1)])
        loader = {
            "order": np.random.default_rng(seed).permutation(5).astype(">i4")[::-1],
            "random": np.random.RandomState(seed + backend.rank).get_state(),
            "cursor": b"\xff\0" * (seed + backend.rank),
            "inner": [Progress(np.array(seed / 2), {})],
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2] * (1 + seed)).state_dict(),
        }
        object.__setattr__(made := Progress(ps.shard(weights(seed), backend), loader), "seen", seed)
        return made

    def run(backend):
        ps.save(tmp_path, saved := progress(backend, 3), backend, step=0)
        found, _ = ps.restore(tmp_path, like := progress(backend, 0), backend)
        assert_same(found.params, saved.params)
        assert (type(found), found.seen, like.seen) == (Progress, 3, 0)
        assert repr(found.loader) == repr(saved.loader)
        assert repr(like.loader) == repr(progress(backend, 0).loader)

    simulate(run, 2)


class Immutable(dict):
    __setitem__ = None

    def tree_flatten(self):
        return [self[key] for key in sorted(self)], tuple(self), sorted(self)

    @classmethod
    def tree_unflatten(cls, keys, values):
        by_key = dict(zip(sorted(keys), values, strict=True))
        return cls({key: by_key[key] for key in keys})


register_node(Immutable)


def test_a_dict_that_is_a_registered_node_is_rebuilt_its_own_way(tmp_path):
    ps.save(tmp_path, Immutable(b=2, c=3, a=1), None, step=0)
    found, _ = ps.restore(tmp_path, Immutable(b=0, c=0, a=0))
    assert (type(found), found) == (Immutable, {"a": 1, "b": 2, "c": 3})


@pytest.mark.parametrize("donate", [False, True])
def test_a_state_that_is_kept_keeps_its_lags(tmp_path, donate):
    state = ps.optim.adam().init({"w": torch.ones(2)})
    state |= {"step": state["step"] + 3, "step_lag": state["step_lag"].holding({"w": 2})}
    ps.save(tmp_path, {"epoch": 1}, None, step=0)
    found = ps.restore(tmp_path, {"epoch": 0, "state": state}, missing="keep", donate=donate)[0]["state"]
    assert (found["step"], found["step_lag"].numbers()) == (3, {"w": 2})


@pytest.mark.parametrize("there", ["_orig_mod.a._orig_mod.", "a."])
@pytest.mark.parametrize("here", ["_orig_mod.a._orig_mod.", "a._orig_mod.", "a."])
@pytest.mark.filterwarnings("error")
def test_torch_compiles_wrappers_make_no_difference_to_a_name(tmp_path, there, here):
    def tree(prefix, value, backend):
        params = ps.shard({f"{prefix}weight": torch.full((2, 2), value)}, backend)
        state = ps.optim.adamw().init(params)
        state["step_lag"] = state["step_lag"].holding({f"{prefix}weight": int(value)})
        return {"params": params, "state": state}

    def run(backend):
        ps.save(tmp_path, tree(there, 1.0, backend), backend, step=0)
        found, _ = ps.restore(tmp_path, tree(here, 0.0, backend), backend)
        assert_same(found, tree(here, 1.0, backend))
        ps.save(tmp_path, found, backend, step=1, keep=1)

    simulate(run, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]


def test_a_tie_is_stored_once_and_stays_where_both_sides_have_it(tmp_path):
    layer = torch.nn.Linear(2, 2, bias=False)
    ps.save(tmp_path, torch.nn.ModuleDict({"a": layer, "b": layer}).state_dict(), None, step=0)
    assert [entry.names for entry in read_manifest(tmp_path / "step-0").entries] == [("a.weight", "b.weight")]
    one = torch.zeros(2, 2)
    tied, _ = ps.restore(tmp_path, {"b.weight": one, "a.weight": one})
    assert tied["a.weight"] is tied["b.weight"]
    apart, _ = ps.restore(tmp_path, {"a.weight": one, "b.weight": one.clone()})
    assert apart["a.weight"].data_ptr() != apart["b.weight"].data_ptr()
    assert_same(list(apart.values()), [layer.weight] * 2)


def test_one_tensor_may_stand_for_two_but_a_tied_parameter_may_not(tmp_path):
    saved, one = {"a": torch.ones(2), "b": torch.full((2,), 2.0)}, torch.zeros(2)
    ps.save(tmp_path, saved, None, step=0)
    assert_same(ps.restore(tmp_path, {"a": one, "b": one})[0], saved)
    with pytest.raises(ValueError, match="'a' and 'b' are tied here"):
        ps.restore(tmp_path, ps.Params({"a": one, "b": one}))


def test_values_that_differ_by_rank_all_come_back(tmp_path):
    def tree(rank):
        state = torch.Generator().manual_seed(rank).get_state()
        own = {"generator": state, "rows": torch.ones(rank), "seen": rank // 2, "zero": [0.0, -0.0, 0][rank]}
        return {"own": own, "shared": torch.ones(2)}

    def restore(backend):
        like = optree.tree_map(lambda x: x * 0, tree(backend.rank))
        assert_same(ps.restore(tmp_path, like, backend)[0], tree(backend.rank))

    simulate(lambda backend: ps.save(tmp_path, tree(backend.rank), backend, step=0), 3)
    simulate(restore, 3)
    assert_all_raise(lambda b: ps.restore(tmp_path, tree(0), b), 2, ValueError, "own.generator", "3 ranks")
    assert_same(ps.restore(tmp_path, {"shared": torch.zeros(2)})[0], {"shared": torch.ones(2)})
    assert ps.checkpoint.contents(tmp_path)["own.seen"] == [0, 0, 1]


def test_values_that_differ_by_rank_are_not_cut_into_shards(tmp_path):
    simulate(lambda b: ps.save(tmp_path, {"w": torch.ones(4) * b.rank}, b, step=0), 2)
    restore = lambda b: ps.restore(tmp_path, ps.shard({"w": torch.ones(4)}, b), b)  # noqa: E731
    assert_all_raise(restore, 2, ValueError, "'w' differs by rank")


def test_a_part_restores_and_meta_tensors_serve_as_like(tmp_path):
    save_weights(tmp_path, 4)
    like = optree.tree_map(lambda x: x.to("meta"), weights())
    assert_same(ps.restore(tmp_path, {"params": like}), ({"params": weights(4)}, 4))
    assert ps.restore(tmp_path / "step-4", {"epoch": 0}) == ({"epoch": 4}, 4)
    one, _ = ps.restore(tmp_path, {"params": {"head": like["head"]}}, strict=False)
    assert_same(one["params"]["head"], weights(4)["embed"])


@pytest.mark.parametrize("zero", [None, 3])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blocks.2.w": torch.ones(3)}, ["no 'params.blocks.2.w'"]),
        ({"blocks.0.w": torch.ones(3, 5).double()}, ["params.blocks.0.w", "(5, 3)", "(3, 5)"]),
        ({"blocks.0.w": torch.ones(5, 3)}, ["params.blocks.0.w", "float64", "float32"]),
        ({"blocks.1.w": None}, ["also has 'params.blocks.1.w'", "strict=False"]),
    ],
)
def test_a_tree_that_does_not_fit_is_refused_by_name(tmp_path, zero, change, words):
    def restore(backend):
        tensors = {name: x for name, x in (dict(weights()) | change).items() if x is not None}
        like, _ = Arrangement((("data", 3),), zero).lay_out(tensors, backend)
        ps.restore(tmp_path, {"params": like}, backend)

    save_weights(tmp_path, 1)
    assert_all_raise(restore, 3, ValueError, *words)


def test_a_misfit_on_one_rank_raises_on_all(tmp_path):
    save_weights(tmp_path, 1)
    likes = [{"epoch": 0}, {"epoch": torch.tensor(0)}]
    assert_all_raise(lambda b: ps.restore(tmp_path, likes[b.rank], b), 2, ValueError, "'epoch'", "rank 1")
    assert_all_raise(lambda b: ps.restore(tmp_path, {}, b, step=b.rank), 2, ValueError, "one step")
    with pytest.raises(ValueError, match=r"'params\.scale' is a torch\.float64 tensor"):
        ps.restore(tmp_path, {"params": {"scale": None}}, strict=False)


def test_steps_are_found_by_number(tmp_path):
    assert ps.latest_step(tmp_path / "absent") is None
    with pytest.raises(ValueError, match="no checkpoint in"):
        ps.restore(tmp_path, {})
    for step in (9, 10, 100):
        save_weights(tmp_path, step)
    (tmp_path / "step-200").mkdir()
    (tmp_path / "step-300").write_text("mine")
    assert simulate(lambda backend: ps.latest_step(tmp_path, backend), 2) == [100, 100]
    assert_holds(tmp_path, 100)
    assert_holds(tmp_path, 9, step=9)
    assert_holds((tmp_path / "step-10").rename(tmp_path / "best"), 10)
    with pytest.raises(ValueError, match=r"no step 11 .*\[9, 100\]"):
        ps.restore(tmp_path, {}, step=11)
    with pytest.raises(ValueError, match="is a file"):
        ps.latest_step(tmp_path / "step-300")


def test_a_rank_reads_only_the_blocks_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "BLOCK_BYTES", 64)
    whole = {"w": torch.arange(1000.0)}
    simulate(lambda b: ps.save(tmp_path, {"a": ps.shard(whole, b), "b": whole}, b, step=0), 2)
    read, checksum = [], data_files.checksum
    monkeypatch.setattr(
        data_files, "checksum", lambda x: read.append(len(x) * (type(x) is memoryview)) or checksum(x)
    )
    simulate(lambda b: ps.restore(tmp_path, {"a": ps.shard(whole, b)}, b), 3)
    assert 4000 <= sum(read) <= 4000 + 2 * 64


def test_saved_and_restored_leaves_can_be_donated_and_gathered_in_place(tmp_path):
    def run(backend):
        params = ps.shard({"w": torch.arange(10.0)}, backend, zero=1)
        ps.save(tmp_path, params, backend, step=0)
        pending = ps.save(tmp_path, params, backend, step=1, wait=False)
        restored, _ = ps.restore(tmp_path, params, backend, step=0)
        span = params.layout.span(params.layout.buckets[0])
        for tree in (params, restored):
            assert is_exclusive(tree.leaves[0])
            assert room_around(tree.leaves[0], span, 10) is not None
        pending.wait()

    simulate(run, 2)


def test_donating_reads_into_the_memory_of_like_and_consumes_it(tmp_path):
    def run(backend):
        like = {"params": ps.shard(weights(), backend, zero=1)}
        addresses = [leaf.data_ptr() for leaf in like["params"].leaves]
        with pytest.raises(ValueError, match="no 'extra'"):
            ps.restore(tmp_path, like | ({"extra": 0} if backend.rank else {}), backend, donate=True)
        tree, _ = ps.restore(tmp_path, like, backend, donate=True)
        assert [leaf.data_ptr() for leaf in tree["params"].leaves] == addresses
        assert all(map(is_exclusive, tree["params"].leaves))
        assert_same(ps.unshard(tree["params"], backend), weights(1))
        with pytest.raises(ValueError, match="consumed"):
            ps.save(tmp_path, like, backend, step=2)

    save_weights(tmp_path, 1)
    simulate(run, 3)


def test_donating_never_writes_to_memory_that_others_see(tmp_path):
    saved = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "c": torch.full((2,), 3.0)}
    ps.save(tmp_path, saved, None, step=0)
    one, kept = torch.zeros(2), torch.zeros(2)
    assert_same(ps.restore(tmp_path, {"a": one, "b": one, "c": kept.detach()}, donate=True)[0], saved)
    assert not kept.any()


@pytest.mark.parametrize("zero", [None, 0, 3])
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("like_too", [False, True])
def test_weights_restored_in_inference_mode_can_be_trained(tmp_path, zero, donate, like_too):
    layer, x = torch.nn.Linear(2, 2).double(), torch.randn(4, 2).double()
    apply, params = ps.functional(layer)
    ps.save(tmp_path, params, None, step=0)

    def run(backend):
        with torch.inference_mode(like_too):
            like = optree.tree_map(torch.zeros_like, params)
            like = like if zero is None else ps.shard(like, backend, zero=zero)
        with torch.inference_mode():
            restored, _ = ps.restore(tmp_path, like, backend, donate=donate)
        assert not any(leaf.is_inference() for leaf in optree.tree_leaves(restored))
        grad_fn = ps.value_and_grad(lambda p, x: apply(p, x).square().mean(), backend)
        return ps.unshard(grad_fn(restored, x.chunk(2)[backend.rank])[1], backend)["weight"]

    (expected,) = torch.autograd.grad(layer(x).square().mean(), layer.weight)
    torch.testing.assert_close(simulate(run, 2), [expected] * 2)
