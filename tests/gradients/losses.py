"""A small model with many losses, and ways to run them that plain PyTorch can judge."""

import operator
from collections import Counter
from functools import partial
from typing import NamedTuple

import optree
import torch
import torch.nn.functional as F

import purescale as ps
from tests.helpers import simulate

WIDTH, CLASSES, LENGTH = 4, 3, 5
_random = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PARAMS = {"inner": _random(WIDTH, WIDTH), "outer": _random(WIDTH, CLASSES), "log_scale": _random(())}
START, DIRECTION = _random(WIDTH, CLASSES), _random(CLASSES)
CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.0], dtype=torch.float64)
MIX = torch.tensor([1.0, 0.25], dtype=torch.float64)
DECAYING = {"lr": 0.5, "weight_decay": 0.5}  # A step shows whether a weight counted as used.


class Cut(NamedTuple):
    """How a batch is cut, and what runs the loss."""

    rows: tuple[int, ...] = (3, 4)
    microbatches: int = 2
    zero: int = 1
    schedule: str | None = None
    is_early: bool = False  # Whether a pipeline's first stage computes the loss, and hands it on.


def batch_of(rows, seed=0, is_padded=True):
    """Its first row is all padding."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, LENGTH, WIDTH, dtype=torch.float64, generator=generator)
    y = torch.randint(CLASSES, (rows, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (rows, 1), generator=generator) * (torch.arange(rows) > 0)[:, None]
    soft = torch.rand(rows, LENGTH, CLASSES, dtype=torch.float64, generator=generator).softmax(-1)
    return {"x": x, "y": y.masked_fill(is_padded & (torch.arange(LENGTH) >= lengths), -100), "soft": soft}


def hidden(p, batch):
    return (batch["x"] @ p["inner"]).tanh()


def ce(out, b, **options):
    return F.cross_entropy(out.flatten(0, 1), b["y"].flatten(), **options)


def tokens(b):
    return (b["y"] >= 0).sum()


def whole_loss(loss, p, batch):
    return loss(p, hidden(p, batch) @ p["outer"], batch)


def in_plain_torch(loss, batch):
    leaves = {name: x.clone().requires_grad_() for name, x in PARAMS.items()}
    value = whole_loss(loss, leaves, batch)
    value.backward()
    grads = {name: torch.zeros_like(x) if x.grad is None else x.grad.clone() for name, x in leaves.items()}
    torch.optim.SGD(leaves.values(), **DECAYING).step()
    return value.detach(), grads, {name: x.detach() for name, x in leaves.items()}


def functions_of(loss, cut, backend, **options):
    """Parameters, `grad_fn`, `eval_fn`, the mesh, and the place among the ranks that take different rows."""
    if cut.schedule is None:
        fn, options = partial(whole_loss, loss), options | {"microbatches": cut.microbatches}
        params = ps.shard(PARAMS, backend, zero=cut.zero)
        return (
            params,
            ps.value_and_grad(fn, backend, **options),
            ps.evaluate(fn, backend, **options),
            backend,
            backend.rank,
        )
    mesh = backend.mesh(pipe=2, data=len(cut.rows))
    if cut.is_early:
        fns, loss_fn = (partial(whole_loss, loss), lambda p, x: x), lambda y, _: y
    else:
        fns, loss_fn = (hidden, lambda p, x: (dict(p), x @ p["outer"])), lambda y, b: loss(*y, b)
    schedule = ps.schedule_microbatches(cut.schedule, devices=2, microbatches=cut.microbatches)
    pipe = ps.pipeline([ps.Stage(fn, PARAMS) for fn in fns], loss_fn, schedule, mesh, **options)
    params = ps.shard(PARAMS, mesh, zero=cut.zero, placement=pipe.param_placement)
    return params, pipe.value_and_grad, pipe.evaluate, mesh, mesh["data"].rank


def outcomes(loss, cut, batch, *, calls=1, **options):
    """What training and evaluation gave on each rank: a result, or the text of a refusal."""

    def attempt(fn):
        try:
            return [fn() for _ in range(calls)][-1]
        except ValueError as error:
            return str(error)

    def run(backend):
        params, grad_fn, eval_fn, mesh, place = functions_of(loss, cut, backend, **options)
        own = optree.tree_map(lambda x: x.split(cut.rows)[place], batch)
        trained = attempt(lambda: grad_fn(params, own))
        if not isinstance(trained, str):
            (value, grads), opt = trained, ps.optim.sgd(**DECAYING)
            stepped, _ = ps.step(opt, params, opt.init(params), grads, mesh)
            trained = value, dict(ps.unshard(grads, mesh)), dict(ps.unshard(stepped, mesh))
        return trained, attempt(lambda: eval_fn(params, own))

    return list(zip(*simulate(run, len(cut.rows) * (2 if cut.schedule else 1)), strict=True))


def refusals(loss, cut, batch=None, *, oracle=None, **options):
    """Those of training and of evaluation. What no rank refuses must equal plain PyTorch's result."""
    batch = batch_of(sum(cut.rows)) if batch is None else batch
    value, *others = in_plain_torch(oracle or loss, batch)
    found = []
    for on_ranks, expected in zip(
        outcomes(loss, cut, batch, **options), [(value, *others), value], strict=True
    ):
        assert len(Counter(isinstance(x, str) for x in on_ranks)) == 1, "only some ranks raised"
        if isinstance(on_ranks[0], str):
            found.append(on_ranks[-1])
            continue
        tolerance = 1e-10 if value.dtype == torch.float64 else 1e-5
        for result in on_ranks:
            torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    return found


def two_means(out, b):
    return torch.stack([ce(out, b), ce(out.sin(), b)])


def _assigned(values, write=operator.setitem):
    vector = torch.zeros(len(values), dtype=torch.float64)
    for index, value in enumerate(values):
        write(vector, index, value)
    return vector


def _add_scaled(vector, index, value):
    vector[index] += value
    vector[index] *= 7.5


def _with_nans(out, b):
    return out.masked_fill((b["y"] < 0)[..., None], torch.nan)


# Each is `term(params, logits, batch)`. The means of one group have counts that go together.
OVER_TOKENS = {
    "ignore_index": lambda p, out, b: ce(out, b),
    "classes along dim 1": lambda p, out, b: F.cross_entropy(out.transpose(1, 2), b["y"]),
    "label smoothing": lambda p, out, b: ce(out, b, label_smoothing=0.25),
    "guarded by where": lambda p, out, b: torch.where(tokens(b) > 0, ce(out, b), 0),
    "or else nothing": lambda p, out, b: torch.where((x := ce(out, b)).isnan(), 0 * out.sum(), x),
    "weights times a stack": lambda p, out, b: (MIX * two_means(out, b)).sum(),
    "a mean of that": lambda p, out, b: (-two_means(out, b) / MIX).mean(),
    "joined by hstack": lambda p, out, b: (MIX * torch.hstack([ce(out, b), ce(-out, b)])).sum(),
    "picked from a stack": lambda p, out, b: (means := two_means(out, b))[0] + 0.5 * (MIX * means)[-1],
    "unbound from a stack": lambda p, out, b: sum(MIX * two_means(out, b)),
    "assigned": lambda p, out, b: _assigned([ce(out, b), ce(-out, b)]).mean(),
    "assigned in steps": lambda p, out, b: _assigned([ce(out, b), ce(-out, b)], _add_scaled).sum(),
    "lerp": lambda p, out, b: ce(out, b).lerp(ce(-out, b), 0.25),
    "at a temperature": lambda p, out, b: ce(out / 0.7, b),
    "at a tensor's temperature": lambda p, out, b: ce(MIX[1] * out / p["log_scale"].exp(), b),
    "added in place": lambda p, out, b: out.new_zeros(()).add_(ce(out, b)).type_as(out) / 2,
    "a dot product": lambda p, out, b: MIX @ two_means(out, b),
    "learnt weights": lambda p, out, b: ((-(s := p["inner"][0, :2])).exp() * two_means(out, b) + s).sum(),
    "selected": lambda p, out, b: out[b["y"] >= 0].square().mean(),
    "selected, mse": lambda p, out, b: F.mse_loss(out[b["y"] >= 0], b["soft"][b["y"] >= 0]),
    "nanmean": lambda p, out, b: _with_nans(out, b).nanmean(),
    "weighted l1": lambda p, out, b: F.l1_loss(
        out, b["soft"], weight=(b["y"] >= 0)[..., None].expand_as(out)
    ),
    "weighted mse": lambda p, out, b: F.mse_loss(
        out, b["soft"], weight=(b["y"] >= 0)[..., None].expand_as(out)
    ),
}
OVER_WEIGHTED_CLASSES = {
    "class weights": lambda p, out, b: ce(out, b, weight=CLASS_WEIGHTS),
    "class weights, smoothed": lambda p, out, b: ce(out, b, weight=CLASS_WEIGHTS + 1, label_smoothing=0.25),
}
OVER_ROWS = {
    "mean": lambda p, out, b: out.square().mean(),
    "mean by dims": lambda p, out, b: out.sin().mean((0, 1, 2)),
    "mean of sums": lambda p, out, b: out.sin().sum((1, 2)).mean(),
    "squeezed": lambda p, out, b: out.sin().mean((1, 2)).squeeze().mean(),
    "rows first": lambda p, out, b: out.sin().mean(0).mean(),
    "weighted columns": lambda p, out, b: (-DIRECTION * out.sin().mean(0)).flatten().mean(),
    "columns of tokens": lambda p, out, b: out.sin().flatten(0, 1).mean(0).mean(),
    "a loop over rows": lambda p, out, b: torch.stack([row.norm() for row in out]).mean(),
    "a mean for each row": lambda p, out, b: torch.stack([*map(F.mse_loss, out, b["soft"])]).mean(),
    "assigned for each row": lambda p, out, b: _assigned([row.norm() / 3 for row in out]).mean(),
    "time first": lambda p, out, b: (out.transpose(0, 1).amax(0) / LENGTH).mean(),
    "dim by dim": lambda p, out, b: out.sin().mean(-3).mean(0).mean(0),
    "batchmean, of two outputs": lambda p, out, b: F.kl_div(
        out, out.sin().softmax(-1), reduction="batchmean"
    ),
    "with no gradient": lambda p, out, b: out.mean() + out.detach().sin().mean(),
    "l1": lambda p, out, b: F.l1_loss(out, b["soft"]),
    "huber": lambda p, out, b: F.huber_loss(out, b["soft"]),
    "binary": lambda p, out, b: F.binary_cross_entropy_with_logits(out, b["soft"]),
    "soft targets": lambda p, out, b: F.cross_entropy(out.flatten(0, 1), b["soft"].flatten(0, 1)),
    "batchmean": lambda p, out, b: F.kl_div(out.log_softmax(-1), b["soft"], reduction="batchmean"),
    "margin": lambda p, out, b: F.multi_margin_loss(out[:, 0], b["y"][:, 0].clamp(min=0)),
}
PENALTIES = {
    "l2": lambda p, out, b: sum(w.square().sum() for w in p.values()),
    "mean size": lambda p, out, b: p["outer"].abs().mean(),
    "norm of norms": lambda p, out, b: torch.stack([w.norm() for w in p.values()]).norm(),
    "mean of norms": lambda p, out, b: torch.stack([p["inner"].norm(), p["outer"].norm()]).mean(),
    "from the start": lambda p, out, b: (START.abs() * (p["outer"] - START).square()).sum(),
    "from the start, mse": lambda p, out, b: F.mse_loss(p["outer"], START),
    "orthogonality": lambda p, out, b: (p["outer"].T @ p["outer"] - torch.eye(CLASSES)).square().mean(),
    "along a direction": lambda p, out, b: (p["outer"] @ DIRECTION).norm(),
    "mean along a direction": lambda p, out, b: (p["outer"] @ DIRECTION).square().mean(),
    "mean of a product": lambda p, out, b: (p["outer"] @ START.T).square().mean(),
    "mean of some rows": lambda p, out, b: p["inner"][torch.tensor([0, 2])].square().mean(),
    "mean of some embeddings": lambda p, out, b: F.embedding(torch.tensor([1]), p["inner"]).mean(),
    "the large ones": lambda p, out, b: p["inner"][p["inner"] > 0].sum(),
    "a constant": lambda p, out, b: 3.0,
}
OTHERS = {
    "sum": lambda p, out, b: ce(out, b, reduction="sum"),
    "divided by hand": lambda p, out, b: ce(out, b, reduction="sum") / tokens(b).clamp(min=1),
    "divided first": lambda p, out, b: (out.square() / len(out)).sum(),
    "half the sum": lambda p, out, b: out.square().sum() / 2,
    "sum of rows' means": lambda p, out, b: out.square().mean((1, 2)).sum(),
    "mean of sums over rows": lambda p, out, b: out.square().sum(0).mean(),
    "halved sums over rows": lambda p, out, b: (out.square().sum(0) / 2).mean(),
    "times the rows": lambda p, out, b: out.square().mean() * len(out),
    "times a share of the rows": lambda p, out, b: 0.3 * len(out) * out.square().mean(),
    "a penalty by a share of the rows": lambda p, out, b: out.mean() + 0.3 / len(out) * p["inner"].norm(),
    "a sum with no gradient": lambda p, out, b: out.mean() + out.detach().sum(),
    "a number for each row": lambda p, out, b: out.mean() + len(out),
    "a count with no gradient": lambda p, out, b: out.mean() + (out > 0).sum(),
    "a sum through item": lambda p, out, b: out.mean() + 0.5 * out.sum().item(),
    "a norm through NumPy": lambda p, out, b: out.mean() + float(out.detach().numpy().std()),
    "a stack times the rows": lambda p, out, b: (len(out) * MIX * two_means(out, b)).sum(),
    "times the tokens": lambda p, out, b: ce(out, b) * tokens(b),
    "a sum over rows": lambda p, out, b: sum(row.square().mean() for row in out),
    "a penalty by the rows": lambda p, out, b: out.mean() + p["inner"].norm() / len(out),
    "the rows inside": lambda p, out, b: (out / len(out)).square().mean(),
    "the rows inside, as a tensor": lambda p, out, b: (torch.tensor(len(out)) * out).square().mean(),
    "the tokens inside": lambda p, out, b: (out.square() / tokens(b)).mean(),
    "a penalty's share inside": lambda p, out, b: (out + p["inner"].norm() / len(out)).mean(),
    "mean of a sum": lambda p, out, b: out.square().sum().mean(),
    "mean of stacked sums": lambda p, out, b: torch.stack([out.sum(), out.sin().sum()]).mean(),
    "mean of roots over rows": lambda p, out, b: out.square().mean(0).sqrt().mean(),
    "matching means": lambda p, out, b: F.mse_loss(out.mean(0), b["soft"].mean(0)),
    "an assigned root": lambda p, out, b: _assigned([ce(out, b)], lambda v, i, x: v[i].add_(x).sqrt_()).sum(),
    "root": lambda p, out, b: out.square().mean().sqrt(),
    "max": lambda p, out, b: out.max(),
    "product": lambda p, out, b: out.square().mean() * out.abs().mean(),
    "a weight times the batch": lambda p, out, b: (p["inner"][0] * b["x"][:, 0]).sum(),
}
