"""While the ranks take their last call's path, their hosts meet once; when they part, the result is right."""

import copy
import math
import random
from functools import partial

import optree
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.helpers import simulate

GENERATOR = torch.Generator().manual_seed(0)
TREE = {"h": [{"w": w} for w in torch.randn(4, 3, 3, dtype=torch.float64, generator=GENERATOR)]}
X = torch.randn(16, 3, dtype=torch.float64, generator=GENERATOR)
LAYOUTS = [({"data": 2}, {"zero": zero}) for zero in range(4)]
LAYOUTS += [({"replica": 2, "data": 2}, {"zero": 3}), ({"data": 2}, {"zero": 1, "offload": True})]
LOSSES = {
    "plain": lambda y: y.square().mean(),
    "sum": lambda y: ps.Sum(y.square().sum()),
    "two counts": lambda y: ps.Mean(y.sum(), len(y)) + ps.Mean(y.relu().square().sum(), (y > 0).sum()),
}
IN_ONE_PROCESS = {
    "plain": LOSSES["plain"],
    "sum": lambda y: y.square().sum(),
    "two counts": lambda y: y.sum() / len(y) + y.relu().square().sum() / (y > 0).sum(),
}
ON_DEVICE = (
    "gather",
    "reduce",
    "loss",
    "aux",
    "shape",
    "buffers",
    "activation",
    "gradient",
    "result",
    "tied",
)


def model(params, x, path):
    for block in path:
        x = (x @ params["h"][int(block)]["w"]).tanh()
    return x


def votes(calls):
    """The waits of a GPU's host. What was sent before a vote has no host to wait for after it."""
    waits = [call.label for call in calls if call.phase == "wait"]
    waits = [label for label in waits if label.endswith("description") or not label.startswith(ON_DEVICE)]
    while waits and waits[-1].endswith("description") and "end of call" in waits:
        waits.pop()
    return waits


def check_steps(steps, axes, options, microbatches=1, loss="plain", communicates=False, launch=simulate):
    """Each step has each rank's path and number of rows. It gives the first rank's votes in each."""

    def run(backend):
        mesh, results = backend.mesh(**axes), []
        params, record = ps.shard(TREE, mesh, **options), backend.record if launch is simulate else []
        rank = mesh.rows.rank

        def loss_fn(params, batch):
            if communicates:
                backend.all_reduce(torch.ones(1))
            return LOSSES[loss](model(params, *batch))

        grad_fn = ps.value_and_grad(loss_fn, mesh, microbatches=microbatches, run_empty=communicates)
        for step in steps:
            (path, rows), start = step[rank], len(record)
            value, grads = grad_fn(params, (X[4 * rank :][:rows], path))
            waits = votes(record[start:])
            moved, _ = ps.step(opt, params, opt.init(params), grads, mesh)
            results.append((value, ps.unshard(moved, mesh), waits))
        return results

    opt = ps.optim.sgd(1.0, weight_decay=0.5)  # The decay shows which parameters count as reached.
    results = launch(run, math.prod(axes.values()))[0]
    for step, (value, moved, _) in zip(steps, results, strict=True):
        weights = optree.tree_map(lambda w: w.clone().requires_grad_(), TREE)
        outputs = [model(weights, X[4 * n :][:rows], path) for n, (path, rows) in enumerate(step) if rows]
        (expected := IN_ONE_PROCESS[loss](torch.cat(outputs))).backward()
        torch.optim.SGD(optree.tree_leaves(weights), lr=1.0, weight_decay=0.5).step()
        assert_close((value, moved), (expected, weights))
    return [waits for *_, waits in results]


@pytest.mark.each_once
@pytest.mark.parametrize(("axes", "options"), LAYOUTS)
@pytest.mark.parametrize("paths", [("0123", "0123"), ("012", "012"), ("01", "23")])
def test_the_hosts_meet_once_in_a_steady_call(axes, options, paths):
    step = [(path, 4) for path in paths] * axes.get("replica", 1)
    assert check_steps([step] * 3, axes, options, microbatches=2)[1:] == [["end of call"]] * 2


@pytest.mark.parametrize(("axes", "options"), LAYOUTS)
@pytest.mark.parametrize("change", [("3210", 4), ("0", 4), ("012", 1), ("012", 0)])
def test_one_rank_parts_from_the_others(axes, options, change):
    usual = [("012", 4)] * 2 * axes.get("replica", 1)
    found = check_steps([usual, usual, *[[*usual[1:], change]] * 4], axes, options, microbatches=2)
    assert found[-1] == ["end of call"]


@pytest.mark.parametrize("loss", LOSSES)
def test_ranks_part_before_they_have_counted(loss):
    usual = [("01", 4)] * 2
    steps = [usual, usual, [("01", 3), ("31", 2)], usual, usual, usual, [("2", 1), ("3", 2)]]
    check_steps(steps, {"data": 2}, {"zero": 3}, loss=loss)


@pytest.mark.parametrize("zero", [1, 3])
def test_a_loss_that_communicates(zero):
    usual, longer = [("012", 4)] * 2, [("0123", 4)] * 2
    steps = [usual, usual, [("012", 4), ("012", 0)], *[usual] * 3, longer, longer, longer, longer]
    found = check_steps(steps, {"data": 2}, {"zero": zero}, 2, communicates=True)
    assert found[1] == found[5] == found[-1] == ["end of call"]


SPLIT = {"zero": 3, "tensor_plan": {"h.[02].w": ps.Split(1), "h.[13].w": ps.Split(0)}}


@pytest.mark.parametrize("communicates", [False, True])
def test_ranks_that_split_values_part_from_the_others_together(communicates):
    usual = [("01", 4)] * 2
    steps = [usual, usual, [("01", 4), ("0321", 4)], [("01", 4), ("0", 1)]]
    check_steps(steps, {"data": 2, "tensor": 2}, SPLIT, 2, communicates=communicates)


def test_ranks_that_split_values_make_up_the_same_whole_weights():
    """Else they would differ on which rows a gate lets through."""
    seen = [[], []]

    def run(backend):
        mesh = backend.mesh(data=2, tensor=2)

        def loss_fn(params, batch):
            y = model(params, *batch)
            if "3" in batch[1] and not mesh.rows.rank:
                seen[mesh["tensor"].rank].append((params["h"][3]["w"] * 1).tolist())
            return ps.Sum(y.sum())

        params = ps.shard(TREE, mesh, zero=3, tensor_plan={"h.1.w": ps.Split(1), "h.[023].w": None})
        grad_fn = ps.value_and_grad(loss_fn, mesh, run_empty=True)
        for path in "0", "0", "013":
            grad_fn(params, (X, path))

    simulate(run, 4)
    assert seen[0] == seen[1]
    assert seen[0][0] != seen[0][1] == TREE["h"][3]["w"].tolist()


@pytest.mark.parametrize("rows", [3, 4])  # As many as a weight has, or not.
def test_a_loss_that_unshards_a_teacher_is_run_by_a_rank_that_parts(rows):
    def run(backend):
        def loss_fn(params, x, path):
            target = model(ps.unshard(teacher, backend), x, "3")
            return (model(params, x, path) - target).square().mean()

        params, teacher = (ps.shard(TREE, backend, zero=3) for _ in range(2))
        grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=2)
        return [grad_fn(params, parts[backend.rank], path)[0] for path in ("0", "0", paths[backend.rank])]

    parts, paths = X.split(2 * rows)[:2], ("0", "01")
    errors = [model(TREE, x, path) - model(TREE, x, "3") for x, path in zip(parts, paths, strict=True)]
    assert_close(simulate(run, 2)[0][-1], torch.cat(errors).square().mean())


class Normalised(nn.Module):
    """A batch's sign says whether it passes through `extra`."""

    def __init__(self):
        super().__init__()
        self.norm, self.first, self.extra, self.last = nn.BatchNorm1d(3), *(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, is_longer):
        x = self.first(self.norm(x)).tanh()
        return self.last(self.extra(x) if is_longer else x)


@pytest.mark.parametrize("options", [{"zero": 0}, {"zero": 3, "units": (nn.Linear, nn.BatchNorm1d)}])
@pytest.mark.parametrize("change", [[(4, False), (0, False)], [(4, False), (3, True)], [(2, True)] * 2])
def test_batch_norm_and_its_buffers(options, change):
    """No gradient leaves the batch norm, so only its forward pass communicates."""
    module, usual = Normalised().double(), [(4, False)] * 2
    steps = [usual, usual, change, usual, usual, usual, usual]

    def run(backend):
        apply, params = ps.functional(module)
        params, buffers, results = ps.shard(params, backend, **options), apply.buffers, []

        def loss_fn(params, buffers, batch):
            y, buffers = apply.with_buffers(params, buffers, *batch)
            return y.square().mean(), buffers

        grad_fn = ps.value_and_grad(loss_fn, backend)
        for step in steps:
            (rows, is_longer), start = step[backend.rank], len(backend.record)
            loss, grads, buffers = grad_fn(params, (X[4 * backend.rank :][:rows], is_longer), buffers=buffers)
            waits = votes(backend.record[start:])
            results.append((loss, ps.unshard(grads, backend)["first.weight"], dict(buffers), waits))
        return results

    results, plain = simulate(run, 2)[1], copy.deepcopy(module)
    for step, (*found, _) in zip(steps, results, strict=True):
        x = torch.cat([X[4 * rank :][:rows] for rank, (rows, _) in enumerate(step)])
        parts = plain.first(plain.norm(x)).tanh().split([rows for rows, _ in step])
        parts = [plain.extra(x) if is_longer else x for x, (_, is_longer) in zip(parts, step, strict=True)]
        loss = plain.last(torch.cat(parts)).square().mean()
        assert_close(
            found, [loss, *torch.autograd.grad(loss, plain.first.weight), dict(plain.named_buffers())]
        )
    assert results[1][-1] == results[-1][-1] == ["end of call"]


def test_a_batch_that_one_rank_cannot_use_is_refused_on_all_though_the_loss_communicates():
    def run(backend):
        def loss_fn(params, x):
            backend.barrier()
            return model(params, x, "0").mean()

        params, grad_fn = ps.shard(TREE, backend), ps.value_and_grad(loss_fn, backend)
        before = grad_fn(params, X)[0]
        with pytest.raises(ValueError, match="the batch requires a gradient"):
            grad_fn(params, X.clone().requires_grad_(bool(backend.rank)))
        assert grad_fn(params, X)[0] == before

    simulate(run, 2)


def test_buffers_that_are_written_in_place_count_a_call_that_runs_twice_once():
    def loss_fn(params, buffers, x):
        return model(params, x, "0").mean(), {"calls": buffers["calls"].add_(1)}

    def run(backend):
        params, buffers = ps.shard(TREE, backend), {"calls": torch.zeros(())}
        grad_fn = ps.value_and_grad(loss_fn, backend)
        for rows in 4, 4, 4 * (1 - backend.rank):
            *_, buffers = grad_fn(params, X[:rows], buffers=buffers)
        return buffers["calls"].item()

    assert simulate(run, 2) == [3, 3]


def check_pipeline(steps, zero, communicates=False, launch=simulate):
    """Each step has each replica's path and rows. On a path of "!", the first stage hands on more."""

    def first(params, batch):
        x, path = batch
        blocks = {"h": [{"w": params[f"h.{n}.w"]} for n in range(3)]}
        return model(blocks, x, path.strip("!")), [x] * path.count("!")

    def last(params, given):
        return sum(given[1], (given[0] @ params["h.3.w"]).tanh())

    def run(backend):
        mesh, results = backend.mesh(pipe=2, data=len(steps[0])), []
        rows, record = mesh["data"], backend.record if launch is simulate else []

        def loss_fn(y, _):
            if communicates:
                rows.all_reduce(torch.ones(1))
            return y.square().mean(), ps.Mean(y.sum(), len(y))

        stages = [ps.Stage(first, ["h.0.w", "h.1.w", "h.2.w"]), ps.Stage(last, ["h.3.w"])]
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, loss_fn, schedule, mesh, has_aux=True, run_empty=communicates)
        params = ps.shard(TREE, mesh, zero=zero, placement=pipe.param_placement)
        for step in steps:
            (path, length), start = step[rows.rank], len(record)
            value, grads = pipe.value_and_grad(params, (X[4 * rows.rank :][:length], path))
            waits = votes(record[start:])
            results.append((value, ps.unshard(grads, mesh), waits))
        return results

    results = launch(run, 2 * len(steps[0]))
    for step, *found in zip(steps, *results, strict=True):
        weights = optree.tree_map(lambda w: w.clone().requires_grad_(), TREE)
        named = {f"h.{n}.w": block["w"] for n, block in enumerate(weights["h"])}
        y = torch.cat([last(named, first(named, (X[4 * n :][:k], path))) for n, (path, k) in enumerate(step)])
        (loss := y.square().mean()).backward()
        grads = optree.tree_map(lambda w: torch.zeros_like(w) if w.grad is None else w.grad, weights)
        for value, own, _ in found:
            assert_close((value, own), ((loss, y.sum() / len(y)), grads))
    return [[own[number][-1] for own in results] for number in range(len(steps))]


@pytest.mark.parametrize(("zero", "communicates"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("change", [("01!", 4), ("21", 4), ("01", 3), ("01", 0)])
def test_a_pipeline(zero, communicates, change):
    usual = [("01", 4)] * 2
    found = check_pipeline([usual] * 3 + [[usual[0], change]] + [usual] * 3, zero, communicates)
    for waits in (*found[2], *found[-1]):
        assert [x for x in waits if not (communicates and x.endswith("description"))] == ["end of call"]


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("rows", [4, 400])
def test_a_device_of_a_pipeline_is_given_other_rows(odd, rows):
    def run(backend):
        stages = [ps.Stage(lambda params, x: params["w"] * x, ["w"])] * 2
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda y, x: (y - x).mean(), schedule, backend)
        params, losses = ps.shard({"w": X[0]}, backend, placement=pipe.param_placement), []
        for _ in range(2):  # In the first call, and in a steady one.
            with pytest.raises(ValueError, match="were given different batches"):
                pipe.value_and_grad(params, X.new_ones(rows, 3) if backend.rank == odd else X)
            losses += [pipe.value_and_grad(params, X)[0] for _ in range(3)]
        assert_close(losses, [(X[0] * X[0] * X - X).mean()] * 6)

    simulate(run, 2)


def check_trimming_pipeline(axes, lengths, mix, **options):
    """The batch keeps its shape, and the first stage trims it to each row rank's length."""
    x = X.view(2, 8, 3)

    def first(params, batch, mix):
        return mix(batch[0][:, : batch[1]] @ params["h.0.w"]).tanh()

    def last(params, y, mix):
        return mix(y @ params["h.1.w"]).tanh()

    def run(backend):
        mesh = backend.mesh(pipe=2, **axes)
        fns = (partial(fn, mix=partial(mix, mesh.rows)) for fn in (first, last))
        stages = [ps.Stage(fn, [f"h.{n}.w"]) for n, fn in enumerate(fns)]
        schedule = ps.schedule_microbatches("gpipe", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda y, _: y.square().mean(), schedule, mesh, **options)
        params = ps.shard({"h": TREE["h"][:2]}, mesh, placement=pipe.param_placement)
        results = [pipe.value_and_grad(params, (x, own[mesh.rows.rank])) for own in lengths]
        return [(loss, ps.unshard(grads, mesh)["h"][0]["w"]) for loss, grads in results]

    for own, found in zip(lengths, simulate(run, 4)[0], strict=True):
        weights = {f"h.{n}.w": TREE["h"][n]["w"].clone().requires_grad_() for n in range(2)}
        alone = partial(mix, None)
        loss = (
            torch.cat([last(weights, first(weights, (x, n), alone), alone) for n in own], 1).square().mean()
        )
        assert_close(found, (loss, *torch.autograd.grad(loss, weights["h.0.w"])))


@pytest.mark.parametrize("lengths", ["88877", "5677"])
def test_a_length_changes_the_part_of_only_one_rank_of_the_context_axis(lengths):
    check_trimming_pipeline({"context": 2}, [[int(n)] for n in lengths], lambda _, y: y + y.sort(1).values)


def test_one_replica_of_stages_that_communicate_hands_on_another_shape():
    def mix(rows, y):
        return y if rows is None else y + 0 * rows.all_reduce(y.sum())

    check_trimming_pipeline({"data": 2}, [(4, 4)] * 3 + [(4, 3)], mix, local_statistics=True)


def test_few_calls_run_twice_when_every_fourth_takes_another_path():
    def run(backend):
        passes = []

        def loss_fn(params, x):
            passes.append(step)
            return ps.Sum(model(params, x, "0" if step % 4 else "01").sum())

        params, grad_fn = ps.shard({"h": TREE["h"][:2]}, backend, zero=3), ps.value_and_grad(loss_fn, backend)
        for step in range(32):  # noqa: B007
            grad_fn(params, X)
        return sum(passes.count(step) > 1 for step in range(16, 32))

    assert simulate(run, 2) in ([1, 1], [2, 2])


def test_a_pipeline_parts_on_real_processes():
    steps = [[("01", 4)]] * 3 + [[("01!", 4)]] + [[("01", 4)]] * 3 + [[("01", 1)]]
    check_pipeline(steps, 0, launch=lambda fn, ranks: ps.launch(fn, ranks=ranks))


def test_ranks_part_on_real_processes():
    usual = [("012", 4)] * 2
    steps = [usual, usual, [("012", 4), ("3210", 3)], usual, usual, usual, [("012", 4), ("012", 1)]]
    check_steps(steps, {"data": 2}, {"zero": 3}, 2, launch=lambda fn, ranks: ps.launch(fn, ranks=ranks))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(120))
def test_paths_that_change_at_random(seed):
    pick, (axes, options) = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    step, steps = [("012", 4)] * 2 * axes.get("replica", 1), []
    for _ in range(12):
        change = "".join(pick.choices("0123", k=pick.randint(1, 4))), pick.choice([4, 4, 3, 1])
        steps.append(step := [change if pick.random() < 0.15 else own for own in step])
    check_steps(steps, axes, options, pick.randint(1, 3), pick.choice(list(LOSSES)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(48))
def test_pipelines_whose_paths_change_at_random(seed):
    pick, step, steps = random.Random(seed), [("01", 4)] * 2, []
    for _ in range(16):
        change = pick.choice(["01", "01", "01!", "2", "102!!"]), pick.choice([4, 4, 3, 1])
        steps.append(step := [change if pick.random() < 0.12 else own for own in step])
    check_pipeline(steps, seed % 4, communicates=seed % 3 == 0)


def test_a_step_with_a_when_does_not_wait():
    def run(backend):
        params, opt, found = ps.shard(TREE, backend), ps.optim.sgd(0.1), []
        grad_fn = ps.value_and_grad(lambda params, x: model(params, x, "0123").mean(), backend)
        for x in (X, X, X * torch.nan, X):
            grads, start = grad_fn(params, x)[1], len(backend.record)
            moved, _ = ps.step(
                opt, params, opt.init(params), grads, backend, when=ps.all_finite(grads, backend)
            )
            found.append((votes(backend.record[start:]), torch.equal(moved.leaves[0], params.leaves[0])))
        return found

    assert simulate(run, 2)[0] == [(["when"], False), ([], False), (["when"], True), ([], False)]


@pytest.mark.parametrize("way", ["save", "unshard", "flatten_state", "grad_fn"])
def test_nothing_gets_out_after_a_step_that_one_rank_of_a_steady_loop_refused(way, tmp_path):
    def run(backend):
        params, opt, refusals = ps.shard(TREE, backend, zero=0), ps.optim.sgd(0.1, momentum=0.9), 0
        grad_fn, state = ps.value_and_grad(lambda p, x: model(p, x, "0123").mean(), backend), opt.init(params)
        for own in (None, True, False):
            grads, when = grad_fn(params, X)[1], own if backend.rank else None
            try:
                params, state = ps.step(opt, params, state, grads, backend, when=when)
            except ValueError:
                refusals += 1
        ways = {
            "save": lambda: ps.save(tmp_path, params, backend, step=0),
            "unshard": lambda: ps.unshard(params, backend),
            "flatten_state": lambda: ps.flatten_state(opt, params, state, backend),
            "grad_fn": lambda: grad_fn(params, X),
        }
        with pytest.raises(ValueError, match="another when=, or gradients that were added up by hand, on"):
            ways[way]()
        return refusals

    assert simulate(run, 2) == [0, 1]
    assert not any(tmp_path.iterdir())
