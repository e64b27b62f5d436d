import math
import pickle

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import purescale as ps
from purescale.layout.layout import Placement
from purescale.layout.sharded import put_parts, take_part
from purescale.testing import meshes, parameter_trees
from purescale.trees.outline import outline_of
from tests.helpers import simulate


def assert_equal(actual, expected):
    assert optree.tree_structure(actual) == optree.tree_structure(expected)
    assert_close(optree.tree_leaves(actual), optree.tree_leaves(expected), rtol=0, atol=0)


@given(parameter_trees(), meshes(), st.integers(0, 3), st.sampled_from([1, 64, 2**20]))
def test_the_first_ranks_values_come_back(tree, sizes, zero, bucket_bytes):
    def run(backend):
        mesh = backend.mesh(**sizes)
        mine = optree.tree_map(lambda x: x + backend.rank, tree)
        part = ps.shard(mine, mesh, zero=zero, bucket_bytes=bucket_bytes)
        doubled = pickle.loads(pickle.dumps(optree.tree_map(lambda x: 2 * x, part)))
        assert doubled.layout == part.layout
        assert hash(doubled.layout) == hash(part.layout)
        return part, ps.unshard({"a": part, "b": doubled, "n": 3}, mesh), ps.global_norm(part, mesh)

    results = simulate(run, math.prod(sizes.values()))
    flat = torch.cat([x.flatten() for x in optree.tree_leaves(tree)])
    for _, whole, norm in results:
        assert_equal(whole, {"a": tree, "b": optree.tree_map(lambda x: 2 * x, tree), "n": 3})
        assert_close(norm, flat.norm())
    copies = sizes["replica"] * (sizes["data"] * sizes["context"] if zero == 0 else 1)
    layout = results[0][0].layout
    split = sum(math.prod(layout.outline.shape(path)) for path, _ in layout.tensor_plan)
    held = copies * (split + sizes["tensor"] * (len(flat) - split))
    assert sum(leaf.numel() for part, *_ in results for leaf in part.leaves) == held


@given(meshes(axes=("pipe", "data", "expert", "replica")), st.integers(0, 3))
def test_experts_stages_and_ties_on_any_mesh(sizes, zero):
    stages = sizes["pipe"]
    tensors = {f"s{k}": torch.randn(3, k + 1) for k in range(stages)}
    tensors |= {"stack": torch.randn(2 * sizes["expert"], 3), "tie": torch.randn(5)}
    names = [[f"s{k}"] for k in range(stages)]
    names[0] += ["tie"]
    names[-1] += ["tie", "stack"]
    placement = Placement(tuple(map(tuple, names)), tuple(range(stages)))

    def run(backend):
        mesh = backend.mesh(**sizes)
        part = ps.shard(tensors, mesh, zero=zero, experts="stack", placement=placement)
        weigh = lambda p: sum((backend.rank + 1) * x.square().sum() for x in ps.unshard(p, mesh).values())  # noqa: E731
        grads = ps.unshard(torch.func.grad(weigh)(part), mesh)
        return ps.unshard(part, mesh, to_rank=backend.size - 1), ps.global_norm(part, mesh), grads

    results = simulate(run, ranks := math.prod(sizes.values()))
    assert [whole for whole, *_ in results[:-1]] == [None] * (ranks - 1)
    assert_equal(results[-1][0], tensors)
    for _, norm, grads in results:
        assert_close(norm, torch.cat([x.flatten() for x in tensors.values()]).norm())
        assert_close(grads, {name: ranks * (ranks + 1) * x for name, x in tensors.items()})


@given(parameter_trees(), st.integers(1, 4), st.data())
def test_parts_are_taken_and_put_back(tree, ranks, data):
    outline, tensors = outline_of(tree)
    paths = frozenset(data.draw(st.sets(st.sampled_from(outline.paths), min_size=1)))

    def run(backend):
        part = ps.shard(tree, backend)
        negated = optree.tree_map(torch.neg, take_part(part, paths))
        return ps.unshard((negated, put_parts(part, [negated])), backend)

    negated, merged = simulate(run, ranks)[-1]
    assert_close(outline_of(negated)[1], {path: -tensors[path] for path in paths})
    assert_close(outline_of(merged)[1], {path: -x if path in paths else x for path, x in tensors.items()})


def test_unshard_composes_with_vmap_and_jvp():
    tree = {"w": torch.randn(3, 3), "b": torch.randn(2)}

    def run(backend):
        part = ps.shard(tree, backend)
        stacked = optree.tree_map(lambda x: torch.stack([x, 3 * x]), part)
        whole = lambda p: ps.unshard(p, backend)  # noqa: E731
        return torch.func.vmap(whole)(stacked), torch.func.jvp(whole, (part,), (part,))[1]

    for batched, tangent in simulate(run, 3):
        assert_close(batched, {name: torch.stack([x, 3 * x]) for name, x in tree.items()})
        assert_close(tangent, tree)


@pytest.mark.parametrize("zero", range(4))
def test_a_meta_start_does_not_depend_on_the_ranks(zero):
    tied = torch.empty(3, 5, device="meta")
    tree = ps.Params({"a": tied, "b": tied, "c": torch.empty(7, device="meta"), "real": torch.ones(2)})

    def init(path, meta, generator):
        return torch.randn(meta.shape, generator=generator) + torch.rand(meta.shape)

    def run(backend):
        return ps.unshard(ps.shard(tree, backend, zero=zero, init=init), backend)

    (alone,) = simulate(run, 1)
    assert alone["a"] is alone["b"]
    assert alone["real"].tolist() == [1, 1]
    assert alone["c"][0] != alone["a"][0, 0]
    for whole in simulate(run, 4):
        assert_equal(whole, alone)


def test_each_type_is_kept_and_the_result_is_a_copy():
    tree = {
        "w": torch.ones(3, dtype=torch.bfloat16),
        "scale": torch.tensor(1.001),
        "n": torch.tensor(2**24 + 1),
    }
    part = ps.shard(tree, None, zero=0)
    assert_equal(ps.unshard(part, None), tree)
    optree.tree_map(torch.Tensor.zero_, (ps.unshard(part, None), ps.shard(tree, None)))
    assert ps.unshard(part, None)["scale"] == tree["scale"] == 1.001


def test_norms_keep_their_digits():
    assert ps.global_norm([torch.tensor(x, dtype=torch.float16) for x in (300, 400)]) == 500
    large = torch.rand(4_000_001)
    assert_close(ps.global_norm(large).double(), large.double().norm(), rtol=1e-6, atol=0)


def test_default_units_are_blocks_and_large_children():
    def linear(rows):
        return {"weight": torch.empty(rows, 8), "bias": torch.empty(rows)}

    blocks = [
        {
            "up": linear(8),
            "down": linear(8),
        }
        for _ in range(3)
    ]
    blocks[0]["position"] = linear(1)
    tree = {
        "body": {"embed": linear(20), "h": blocks, "norm": {"weight": torch.empty(8)}},
        "head": linear(20),
    }
    units = {bucket.unit for bucket in ps.shard(tree, None).layout.buckets}
    assert units == {"", "body.embed", "body.h.0", "body.h.1", "body.h.2", "head"}


W = torch.ones(2)
META = torch.empty(2, device="meta")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: ps.shard({"w": torch.ones(1 + b.rank)}, b), r"parameter 'w'.*\(1,\) on rank 0.*rank 1"),
        (lambda b: ps.shard({"w": W} | ({"v": W + 1} if b.rank else {}), b), "'v': it is missing on rank 0"),
        (lambda b: ps.shard({"w": W}, b, zero=b.rank), "option 'zero'"),
        (lambda b: ps.shard({"w": W}, b, zero=4), "zero must be"),
        (lambda b: ps.shard({"w": W}, b, units="x"), "matches nothing"),
        (lambda b: ps.shard({"a": {"w": W}, "b": {"w": W, "v": W + 1}}, b, units="a"), "tied weight 'a.w'"),
        (lambda b: ps.shard({"w": META}, b), "'w' is on the meta device"),
        (lambda b: ps.shard({"w": META[0]}, b, init=lambda path, meta, _: meta), "left 'w' unfilled"),
        (lambda b: ps.shard({"w": META}, b, init=lambda *_: torch.ones(3)), "gave 'w' the shape"),
        (lambda b: ps.shard({"w": 1.0}, b), "'w' must be a tensor"),
        (lambda b: ps.shard(torch.nn.Linear(1, 1), b), "ps.functional"),
        (lambda b: ps.shard(ps.shard({"w": W}, b), b), "sharded already"),
        (lambda b: ps.shard({"w": torch.ones(3)}, b.mesh(expert=2), experts="w"), r"one of \[1, 3\]"),
        (lambda b: ps.shard({"w": W}, b, placement=Placement(((), ()), (0, 1))), "'w' is in no stage"),
        (lambda b: ps.unshard(ps.shard({"w": W}, b), None), "pass the backend"),
        (lambda b: ps.unshard(ps.shard({"w": W}, b), b.mesh(replica=2)), "was sharded for"),
        (lambda b: ps.unshard(optree.tree_map(torch.sum, ps.shard({"w": W}, b)), b), "Only elementwise"),
    ],
)
def test_bad_input_raises_on_every_rank(call, message):
    def run(backend):
        with pytest.raises((ValueError, TypeError), match=message):
            call(backend)

    simulate(run, 2)
