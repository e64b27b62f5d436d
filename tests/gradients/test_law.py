"""Every layout gives what plain autograd gives on the whole batch."""

import math
import pickle

import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import purescale as ps
from purescale.testing import meshes, parameter_trees
from purescale.trees.outline import outline_of
from tests.gradients.helpers import LEVELS, each_level, t
from tests.helpers import simulate, swept


def reference(loss_fn, params, batch):
    grads, loss = torch.func.grad_and_value(lambda p: as_scalar(loss_fn(p, batch)))(params)
    outline, _ = outline_of(params)
    by_path = dict(zip(outline.leaf_paths, optree.tree_leaves(grads), strict=True))
    return loss, {path: grad * (path not in outline.frozen) for path, grad in by_path.items()}


def as_scalar(loss):
    return loss.total / loss.count.clamp(min=1) if isinstance(loss, ps.Mean) else loss


def chain_loss(params, batch):
    """Each row goes through the leaves that it names, so ranks and microbatches take different paths."""
    x = batch["x"]
    for index, leaf in enumerate(optree.tree_leaves(params)):
        uses = batch["uses"][:, index % 3]
        if uses.any():
            x = torch.where(uses, x + (x[:, None] * leaf.reshape(1, -1)).sin().sum(1), x)
    return ps.Mean((x.square() * batch["mask"]).sum(), batch["mask"].sum())


def random_batch(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, generator=generator, dtype=torch.float64)
    return {"x": x, "uses": torch.rand(rows, 3, generator=generator) < 0.6, "mask": x < 0.8}


def check(loss_fn, params, steps, sizes, microbatches=1, **options):
    """`steps` holds, for each call, one batch for each rank."""

    def run(backend):
        mesh = backend.mesh(**sizes)
        part = ps.shard(params, mesh, **options)
        before = pickle.dumps(part)
        grad_fn = ps.value_and_grad(loss_fn, mesh, microbatches=microbatches)
        results = [grad_fn(part, batches[backend.rank]) for batches in steps]
        loss = ps.evaluate(loss_fn, mesh, microbatches=microbatches)(part, steps[0][backend.rank])
        assert_close(loss, results[0][0])
        assert_close(part.leaves, pickle.loads(before).leaves, rtol=0, atol=0)
        return ps.unshard(
            results, mesh
        )  # Only now, so that a later call cannot have changed an earlier result.

    results = simulate(run, math.prod(sizes.values()))
    for index, batches in enumerate(steps):
        expected = reference(loss_fn, params, optree.tree_map(lambda *x: torch.cat(x), *batches))
        for loss, grads in (on_rank[index] for on_rank in results):
            assert_close((loss, outline_of(grads)[1]), expected)
    return results[0][-1]


@given(
    parameter_trees(), meshes(axes=("replica", "data")), st.sampled_from(LEVELS), st.integers(1, 3), st.data()
)
def test_any_tree_mesh_level_and_batch(params, sizes, level, microbatches, data):
    ranks = math.prod(sizes.values())
    batch = st.builds(random_batch, st.integers(0, 4), st.integers(0, 99))
    steps = [[data.draw(batch) for _ in range(ranks)] for _ in range(3)]
    # A first loss that uses no weight at all is refused.
    steps[0][0]["uses"][:] = True
    steps[0] = [batch | {"uses": batch["uses"] | (not len(steps[0][0]["x"]))} for batch in steps[0]]
    options = {"bucket_bytes": data.draw(st.sampled_from([8, 100, 2**20])), **level}
    check(chain_loss, params, steps, sizes, microbatches, **options)


@each_level
def test_tokens_count_equally_wherever_they_lie(level):
    def loss_fn(params, batch):
        return ps.Mean((params["w"] * batch[0] * batch[1]).sum(), batch[1].sum())

    batches = [(t(1, 9), t(1, 0)), (t(5, 5, 5), t(1, 1, 1))]
    for sizes, steps in (
        ({"data": 2}, [batches]),
        ({"data": 1}, [[(t(9, 9, 1, 5, 5, 5), t(0, 0, 1, 1, 1, 1))]]),
    ):
        assert_close(check(loss_fn, {"w": t(1)}, steps, sizes, 3, **level)[1]["w"], t(4))


@each_level
def test_each_microbatch_counts_once_and_a_plain_mean_is_weighted_by_rows(level):
    steps = [[t(1, 2, 4), t(8), t()]] * 2
    _, grads = check(lambda p, x: (p["w"] * x).mean(), {"w": t(1)}, steps, {"data": 3}, 3, **level)
    assert_close(grads["w"], t(15 / 4))


@each_level
def test_ranks_may_use_different_heads(level):
    def loss_fn(params, x):
        return torch.stack([(params["a" if row > 0 else "b"]["w"] * row).square().sum() for row in x]).mean()

    params = {"a": {"w": t(1, 2, 3)}, "b": {"w": t(4, 5, 6)}}
    check(loss_fn, params, [[t(1), t(-2)], [t(-1), t(2)], [t(1), t(1)]], {"data": 2}, units="a|b", **level)


@each_level
@pytest.mark.parametrize("sizes", [[(), (2,)], [(7,), (8,), (9,)]])
def test_tiny_leaves_and_bucket_edges(level, sizes):
    params = [torch.randn(shape, dtype=torch.float64) for shape in sizes]
    steps = [[random_batch(3, rank) for rank in range(4)]]
    check(chain_loss, params, steps, {"data": 4}, bucket_bytes=64, **level)


@each_level
def test_layers_are_matched_by_path_not_by_order(level):
    layers = {f"{i}.w": torch.randn(2, dtype=torch.float64) for i in range(12)}

    def loss_fn(params, x):
        for i in range(12):
            x = (x * params[f"{i}.w"]).tanh() + x
        return x.mean()

    def run(backend):
        mine = ps.Params(dict(reversed(layers.items())) if backend.rank else layers)
        _, grads = ps.value_and_grad(loss_fn, backend)(
            ps.shard(mine, backend, **level), x[backend.rank, None]
        )
        grads = ps.unshard(grads, backend)
        assert list(grads) == list(mine)
        return dict(grads)

    x = torch.randn(2, 2, dtype=torch.float64)
    assert_close(simulate(run, 2), [reference(loss_fn, layers, x)[1]] * 2)


@each_level
def test_views_edited_in_place_and_weights_read_from_outside(level):
    def loss_fn(params, x):
        inside = (x @ params["a"]["w"].T).tanh()
        view = (inside @ params["b"]["w"])[:, :2]
        view.mul_(2)
        both = torch.cat([params["a"]["w"][0], params["b"]["w"].flatten()[1:3]])
        return (view.sum(1) + inside.square().sum(1) + both.square().sum()).mean()

    params = {name: {"w": torch.randn(3, 3, dtype=torch.float64)} for name in "ab"}
    steps = [list(torch.randn(2, 2, 3, dtype=torch.float64))] * 2
    check(loss_fn, params, steps, {"data": 2}, units="a|b", **level)


@each_level
def test_a_sparse_embedding_gets_the_dense_gradient(level):
    def run(backend):
        loss_fn = lambda p, x: torch.nn.functional.embedding(x, p["w"], sparse=True).mean()  # noqa: E731
        # Two columns: torch 2.16 itself reads a sparse gradient of one number as zero.
        part = ps.shard({"w": torch.ones(4, 2)}, backend, **level)
        grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=2)
        return ps.unshard(grad_fn(part, torch.tensor([0, 1 + backend.rank]))[1], backend)["w"]

    assert simulate(run, 2)[0].T.tolist() == [[0.25, 0.125, 0.125, 0]] * 2


@each_level
def test_a_gradient_that_two_weights_share_is_not_written_twice(level):
    params = {"a": t(1, 2), "b": t(3, 4)}
    steps = [[t(1, 2), t(3, 4)]] * 2
    loss_fn = lambda p, x: ((p["a"] + p["b"]).square().sum() * x).mean()  # noqa: E731
    check(loss_fn, params, steps, {"data": 2}, 2, bucket_bytes=8, **level)
    check(loss_fn, params, [[t(1, 2, 3)]], {"data": 1}, 3, bucket_bytes=8, **level)


@each_level
def test_a_gradient_penalty_inside_the_loss(level):
    def loss_fn(params, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((x @ params["a"]).tanh().sum(), x, create_graph=True)
        return slope.square().sum(1).mean()

    def run(backend):
        part = ps.shard({"a": weight.detach()}, backend, **level)
        return ps.unshard(ps.value_and_grad(loss_fn, backend)(part, x[backend.rank])[1], backend)["a"]

    weight, x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True), torch.randn(2, 2, 3).double()
    assert_close(simulate(run, 2)[0], torch.autograd.grad(loss_fn({"a": weight}, x.flatten(0, 1)), weight)[0])


@given(parameter_trees(), st.integers(1, 3))
def test_plain_trees_need_no_sharding(params, ranks):
    batches = [random_batch(2, rank) for rank in range(ranks)]
    expected = reference(chain_loss, params, whole := optree.tree_map(lambda *x: torch.cat(x), *batches))
    results = simulate(lambda b: ps.value_and_grad(chain_loss, b)(params, batches[b.rank]), ranks)
    for loss, grads in [*results, ps.value_and_grad(chain_loss, microbatches=2)(params, whole)]:
        assert optree.tree_structure(grads) == optree.tree_structure(params)
        assert_close((loss, outline_of(grads)[1]), expected)


@pytest.mark.parametrize("ranks", [swept(2), 3])
def test_on_real_processes(ranks):
    params = {f"h{i}": {"w": torch.randn(5, i + 1, dtype=torch.float64)} for i in range(4)}
    steps = [[random_batch((rank + step) % 4, 5 * step + rank) for rank in range(ranks)] for step in range(3)]
    loss_fn = chain_loss

    def run(backend):
        results = []
        for level in LEVELS:
            part, grad_fn = (
                ps.shard(params, backend, **level),
                ps.value_and_grad(loss_fn, backend, microbatches=2),
            )
            results.append(ps.unshard([grad_fn(part, batches[backend.rank]) for batches in steps], backend))
        return results

    expected = [
        reference(loss_fn, params, optree.tree_map(lambda *x: torch.cat(x), *batches)) for batches in steps
    ]
    for results in ps.launch(run, ranks=ranks):
        for at_level in results:
            assert_close([(loss, outline_of(grads)[1]) for loss, grads in at_level], expected)
