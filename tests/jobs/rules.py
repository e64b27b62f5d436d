"""Each optimizer, beside its twin in torch.optim or in plain PyTorch."""

from functools import partial

import optree
import torch
from torch import nn

import purescale as ps

MAX_NORM, MAX_VALUE = 0.05, 0.01


def rate(count):
    return 0.1 / (1 + count)


def unit_steps():
    """An optimizer of one's own, which must see whole tensors, and has state of two kinds."""

    def init(params):
        return {
            "mean": optree.tree_map(torch.zeros_like, params),
            "count": torch.zeros((), dtype=torch.double),
        }

    def update(grads, state, params, *, backend=None):
        mean = optree.tree_map(lambda m, g: m / 2 + g, state["mean"], grads)
        updates = optree.tree_map(lambda m: -rate(state["count"]) * m / (m.norm() + 1e-3), mean)
        return updates, {"mean": mean, "count": state["count"] + 1}

    return ps.optim.per_tensor(ps.optim.Optimizer(init, update))


class ByHand(torch.optim.Optimizer):
    """Calls `move(parameter, its state, lr)` for each parameter."""

    def __init__(self, move, params):
        super().__init__(params, {})
        self.move = move

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            if p.grad is not None:
                self.move(p, self.state[p], group["lr"])


def unit_move(p, state, lr):
    state["mean"] = state.get("mean", 0) / 2 + p.grad
    count = state.get("count", torch.zeros((), dtype=torch.double))
    p -= rate(count) * state["mean"] / (state["mean"].norm() + 1e-3)
    state["count"] = count + 1


def lamb_move(p, state, lr):
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * p.grad
    v = state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * p.grad**2
    r = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.1 * p
    p -= lr * r * (p.norm() / r.norm() if p.any() and r.any() else 1)


def muon_move(p, state, lr):
    """torch's Muon, on each matrix of a stack."""
    momentum = state.setdefault("momentum_buffer", torch.zeros_like(p))
    stacks = (x.detach().view(-1, *p.shape[-2:]) for x in (p, p.grad, momentum))
    for matrix, grad, buffer in zip(*stacks, strict=True):
        muon = torch.optim.Muon([matrix], lr)
        matrix.grad, muon.state[matrix]["momentum_buffer"] = grad, buffer
        muon.step()


def twins(ours, theirs, **options):
    return partial(ours, rate, **options), partial(theirs, **options)


ADAMW = twins(ps.optim.adamw, torch.optim.AdamW)
SGD = twins(ps.optim.sgd, torch.optim.SGD, momentum=0.9)
UNIT = unit_steps, partial(ByHand, unit_move)
LAMB = partial(ps.optim.lamb, rate, weight_decay=0.1), partial(ByHand, lamb_move)
MUON = partial(ps.optim.muon, rate, stacked=True), partial(ByHand, muon_move)
# Ours and torch's: for everything, or for the matrices and then for the rest.
RULES = {
    "adamw": [ADAMW],
    "adam": [twins(ps.optim.adam, torch.optim.Adam, amsgrad=True, weight_decay=0.1)],
    "nadam": [twins(ps.optim.nadam, torch.optim.NAdam)],
    "sgd": [twins(ps.optim.sgd, torch.optim.SGD)],
    "nesterov": [twins(ps.optim.sgd, torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1)],
    "rmsprop": [twins(ps.optim.rmsprop, torch.optim.RMSprop, momentum=0.5, centered=True, eps=0.01)],
    "lamb": [LAMB],
    "per_tensor": [UNIT],
    "sgd and adamw": [SGD, ADAMW],
    "lamb and adamw": [LAMB, ADAMW],
    "per_tensor and adamw": [UNIT, ADAMW],
    "muon and sgd": [MUON, SGD],
}
CLIPS = {
    None: ([], lambda parameters: None),
    "norm": ([ps.optim.clip_by_global_norm(MAX_NORM)], partial(nn.utils.clip_grad_norm_, max_norm=MAX_NORM)),
    "value": ([ps.optim.clip_by_value(MAX_VALUE)], partial(nn.utils.clip_grad_value_, clip_value=MAX_VALUE)),
}


def optimizer_of(job, rules=RULES):
    first, *rest = (ours() for ours, _ in rules[job.rule])
    rule = ps.optim.partition({lambda path, p: p.ndim > 1: first}, default=rest[0]) if rest else first
    return ps.optim.chain(*CLIPS[job.clip][0], rule)


def torch_optimizers(job, parameters, rules=RULES):
    groups = [[p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim == 1]]
    groups = groups if len(rules[job.rule]) > 1 else [parameters]
    return [theirs(group) for (_, theirs), group in zip(rules[job.rule], groups, strict=True)]
