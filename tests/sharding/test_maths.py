"""Norms, dot products and noise on trees, in every layout."""

import math

import numpy as np
import optree
import pytest
import torch
from torch.testing import assert_close

import purescale as ps
from purescale.layout.layout import Placement
from tests.helpers import simulate
from tests.layout.splits import FUSED, SHAPES, sharded, tensors_of

A, B = tensors_of(SHAPES, 0), tensors_of(SHAPES, 1)
TIED = Placement((("a", "c"), ("b", "c"), ()), (0, 1, 2))
LAYOUTS = {
    "level 0": ({"data": 3}, {"zero": 0}),
    "level 1, small buckets": ({"data": 3}, {"zero": 1, "bucket_bytes": 64}),
    "more ranks than elements": ({"data": 5}, {"zero": 3, "units": "a|b|c"}),
    "replicas": ({"replica": 2, "data": 2}, {"zero": 3}),
    "splits": ({"data": 2, "expert": 3}, {"zero": 3, "splits": FUSED}),
    "splits at level 0": ({"replica": 2, "data": 2, "expert": 2}, {"zero": 0, "splits": FUSED}),
    "a tie across a pipeline": ({"pipe": 3, "data": 2}, {"zero": 1, "placement": TIED}),
    "a pipeline at level 0": ({"pipe": 3, "data": 2}, {"zero": 0, "placement": TIED}),
}


def maths(backend, sizes, options):
    mesh = backend.mesh(**sizes)
    a, b = (sharded(x, mesh, options) for x in (A, B))
    found = ps.norms({"own": a}, mesh), ps.vdot(a, b, mesh), ps.random_like({"own": a}, 7)
    return ps.unshard(found, mesh, device="cpu")


def check_maths(results):
    norms, dot = {path: x.norm() for path, x in A.items()}, sum((A[path] * B[path]).sum() for path in A)
    for found in results:
        assert_close(found, ({"own": norms}, dot, ps.random_like({"own": A}, 7)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_what_the_plain_tree_does(name):
    sizes, options = LAYOUTS[name]
    check_maths(simulate(lambda backend: maths(backend, sizes, options), math.prod(sizes.values())))


@pytest.mark.exhaustive
def test_on_processes():
    check_maths(ps.launch(maths, {"data": 1, "expert": 2}, {"zero": 3, "splits": FUSED}, ranks=2))


def test_plain_trees():
    check_maths(
        [
            (
                ps.norms({"own": A}),
                ps.vdot(ps.Params(A), dict(reversed(B.items()))),
                ps.random_like({"own": A}, 7),
            )
        ]
    )
    halves = torch.ones(4097, dtype=torch.bfloat16)
    assert_close(ps.vdot([halves], [halves]), torch.tensor(4097.0))


def test_nothing_is_gathered():
    def run(backend):
        tree = ps.shard({"w": torch.ones(1000), "v": torch.ones(1000)}, backend)
        start = len(backend.record)
        ps.norms(tree, backend), ps.vdot(tree, ps.random_like(tree, 0), backend)
        return [call.bytes for call in backend.record[start:] if call.phase == "start"]

    assert simulate(run, 2)[0] == [16, 4]


def test_complex_frozen_unreached_and_tied_weights():
    z = torch.tensor([1 + 2j, 3j, 2.0], dtype=torch.complex128)
    tensors = {"z": z, "again": z, "frozen": A["a"], "unused": A["c"], "codes": torch.arange(3)}
    whole = ps.Params(tensors, frozen=["frozen"])

    def run(backend):
        params = ps.shard(whole, backend)
        grads = ps.value_and_grad(lambda p, x: (1j * p["z"] * x).real.mean(), backend)(params, torch.ones(3))[
            1
        ]
        noise = ps.unshard(ps.random_like(params, 1), backend)
        return dict(ps.norms(grads, backend)), ps.vdot(params, grads, backend), dict(noise)

    (1j * (leaf := z.clone().requires_grad_())).real.mean().backward()
    norms = dict.fromkeys(whole, z.real.new_zeros(())) | {"z": leaf.grad.norm()}
    noise = ps.random_like(tensors, 1)
    assert noise.pop("again") is noise["z"] and noise["z"].imag.all() and not noise["codes"].any()
    assert_close(simulate(run, 2), [(norms, torch.vdot(z, leaf.grad), noise)] * 2)


def test_noise_is_normal_and_unrelated():
    state, size = torch.get_rng_state(), 2**20 + 1000
    tree = {"a": torch.empty(size), "b": torch.empty(size)}
    (a, b), other = ps.random_like(tree, 0).values(), ps.random_like({"a": tree["a"]}, 1)["a"]
    assert torch.equal(state, torch.get_rng_state())
    # Kolmogorov and Smirnov's test, at 0.1%.
    uniform = torch.special.ndtr(torch.from_numpy(np.sort(a.numpy())).double())
    assert (uniform - torch.linspace(0, 1, size)).abs().max() < 1.95 / size**0.5
    assert (torch.stack([a, b, other, a.roll(1)]).corrcoef() - torch.eye(4)).abs().max() < 4 / size**0.5
    assert not torch.equal(a[:1000], a[-1000:])


def test_a_rank_makes_only_its_own_noise():
    def run(backend):
        zeros = lambda _, x, __: torch.zeros((), device=backend.device).expand(x.shape)  # noqa: E731
        ps.random_like(ps.shard({"w": torch.empty(2**28, device="meta")}, backend, init=zeros), 0)

    assert ps.dry_run(run, ranks=256).peak_bytes < 2**30 / 10


def test_trees_that_differ_are_refused():
    def run(backend):
        tree = ps.shard(A, backend)
        for other in (A, ps.shard(A, backend, zero=0), ps.shard(A, backend, units="a"), [tree, tree]):
            with pytest.raises(ValueError, match="laid out alike"):
                ps.vdot(tree, other, backend)
        with pytest.raises(ValueError, match="pass the backend"):
            ps.norms(tree)
        return ps.vdot(tree, ps.shard(A, backend, zero=1), backend)

    assert_close(simulate(run, 2)[0], sum(x.square().sum() for x in A.values()))
    with pytest.raises(ValueError, match=r"\(3, 5\) and \(5,\)"):
        ps.vdot(A, optree.tree_map(lambda x: x[0], A))
    with pytest.raises(TypeError, match="'n' is int"):
        ps.random_like({"n": 3}, 0)
