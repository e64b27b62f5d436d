"""Plain PyTorch's verdict on a run."""

import re
from contextlib import contextmanager
from functools import partial
from itertools import combinations

import optree
import torch
from torch import nn
from torch.testing import assert_close

from tests.jobs.model import (
    BALANCE_WEIGHT,
    EXPERTS,
    FIRST_SCALE,
    GROWTH_INTERVAL,
    Block,
    build,
    build_teacher,
    rows_of,
    token_losses,
)
from tests.jobs.rules import CLIPS, rate, torch_optimizers

SHARED = "loss", "norm", "weights", "scale"
MOST_ROUTINGS = 64
ROUNDING = {None: 0, torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


class Referee:
    """Follows a run in one process and in float64, with autograd and torch.optim.

    Its optimizers take the run's gradients once these have passed, so state and weights must agree to their
    last digits, whatever the precision of the loss.

    Attributes:
        near_ties: The steps in which rounding sent a word to another expert. They were checked with it there.
    """

    def __init__(self, job):
        self.job, self.model = job, build(job, None).double()
        self.teacher = build_teacher(job).double() if job.distils else None
        named = self.model.named_parameters()
        self.trainable = {name: p for name, p in named if not re.fullmatch(job.frozen or "", name)}
        self.optimizers = torch_optimizers(job, list(self.trainable.values()))
        self.scale, self.clean_steps = FIRST_SCALE, 0
        self.step = self.updates = self.near_ties = 0
        self.model.register_forward_pre_hook(lambda _, inputs: setattr(self, "words", inputs[0]["input"]))
        for block in self.model.modules():
            if isinstance(block, Block) and 0 < block.top_k < EXPERTS:
                block.choose = partial(self._choose, block)

    def follow(self, plan, on_ranks):
        for results in zip(*on_ranks, strict=True):
            (found,) = (result for result in results if "grads" in result)
            shared = [_flat({key: result[key] for key in SHARED}) for result in results]
            assert_close(
                torch.stack(shared), shared[0].expand(len(shared), -1), rtol=0, atol=0, equal_nan=True
            )
            loss, aux, grads = self._differentiate(plan, {})
            finite = all(grad.isfinite().all() for grad in grads.values())
            if finite:
                self._check_some_routing(plan, found, loss, aux, grads)
                self._update(found["grads"], has_rows=any(plan.rows))
            if self.job.scaled:
                self._check_scale(found["scale"], finite)
            self._check_weights_and_state(found)
            self.step += 1

    def _choose(self, block, logits):
        """No model with experts mixes positions, so a word goes to the same experts wherever it stands."""
        chosen = logits.topk(block.top_k).indices
        for word in self.words.unique().tolist():
            places = self.words == word
            if (block, word) in self.rerouted:
                chosen[places] = torch.tensor(self.rerouted[block, word])
                continue
            own = logits[places][0].tolist()
            for experts in combinations(range(EXPERTS), block.top_k):
                best_other = max(logit for expert, logit in enumerate(own) if expert not in experts)
                gap = best_other - min(own[expert] for expert in experts)
                if gap <= self.rounding / 2 and set(experts) != set(chosen[places][0].tolist()):
                    self.ties[(block, word), experts] = gap
        return chosen

    def _check_some_routing(self, plan, found, *results):
        """The run must match in full, with the exact routing or with some near ties broken the other way."""
        routings = [{}]
        for attempt in range(MOST_ROUTINGS):
            try:
                self._check_gradients(plan, found, *results)
            except AssertionError:
                others = [self.rerouted | dict([tie]) for tie in sorted(self.ties, key=self.ties.get)]
                routings += [routing for routing in others if routing not in routings]
                if attempt + 1 in (len(routings), MOST_ROUTINGS):
                    raise
                results = self._differentiate(plan, routings[attempt + 1])
            else:
                self.near_ties += bool(attempt)
                return

    def _differentiate(self, plan, rerouted):
        self.rerouted, self.ties = rerouted, {}
        self.rounding = max(ROUNDING[self.job.dtype], ROUNDING[plan.compute_dtype])
        shares = [rows_of(plan, place, self.step, self.job.overflow) for place in range(len(plan.rows))]
        whole = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
        logits, _ = self.model(whole)
        total = token_losses(logits, whole, self.teacher)
        parts = [whole]
        if plan.microbatches > 1:  # Then each microbatch of each rank has its own balancing loss.
            cut = [{name: x.tensor_split(plan.microbatches) for name, x in share.items()} for share in shares]
            parts = [
                {name: x[at] for name, x in share.items()} for share in cut for at in range(plan.microbatches)
            ]
        for part in parts if self.job.top_k else ():
            if len(part["input"]):
                total = total + BALANCE_WEIGHT * self.model(part)[1] * (part["target"] != -100).sum()
        loss = total / max(1, int((whole["target"] != -100).sum()))
        self.model.zero_grad()
        loss.backward(inputs=list(self.trainable.values()))
        named = self.model.named_parameters()
        grads = {name: p.grad if name in self.trainable else torch.zeros_like(p) for name, p in named}
        return loss.detach(), logits.detach().square().mean(), grads

    def _check_gradients(self, plan, found, loss, aux, grads):
        tolerance = max(self.rounding, ROUNDING[plan.reduce_dtype])
        largest = max(float(grad.abs().max()) for grad in grads.values())
        found_loss, found_aux = found["loss"] if plan.has_aux else (found["loss"], None)
        assert {x.dtype for x in (found_loss, *found["grads"].values())} == {self.job.dtype}
        assert_close(found["norm"], nn.utils.get_total_norm(found["grads"].values()))
        _assert_near(dict(found["grads"]), grads, rtol=tolerance, atol=tolerance * largest)
        assert_close(found_loss.double(), loss, rtol=max(self.rounding, 1e-7), atol=0)
        if plan.has_aux and sum(plan.rows):
            assert_close(found_aux, aux, rtol=self.rounding, atol=0)

    def _update(self, grads, has_rows):
        for name, p in self.trainable.items():
            p.grad = grads[name].to(p, copy=True)
        CLIPS[self.job.clip][1](self.trainable.values())
        for optimizer in self.optimizers if has_rows else ():  # With no rows, the loss reaches nothing.
            optimizer.param_groups[0]["lr"] = rate(self.updates)
            with _float64_scalars():
                optimizer.step()
        self.updates += 1

    def _check_scale(self, found, finite):
        self.clean_steps = (self.clean_steps + 1) % GROWTH_INTERVAL if finite else 0
        self.scale *= 0.5 if not finite else 1 if self.clean_steps else 2
        assert (found.value, found.clean_steps) == (self.scale, self.clean_steps)

    def _check_weights_and_state(self, found):
        tolerance = ROUNDING[self.job.dtype]
        slots = {p: state for optimizer in self.optimizers for p, state in optimizer.state.items()}
        keys = [(slot, name) for name, p in self.trainable.items() for slot in slots.get(p, ())]
        for slot in {slot for slot, _ in keys} - {"step", "mu_product", "count"}:
            expected = {(s, name): slots[self.trainable[name]][s] for s, name in keys if s == slot}
            largest = max(float(x.abs().max()) for x in expected.values())
            state = {(s, name): found["state"][s][name] for s, name in expected}
            _assert_near(state, expected, rtol=tolerance, atol=tolerance * largest / 100)
        # Muon iterates in bfloat16, where the last digit of a float32 can tip a rounding.
        is_touchy = "muon" in self.job.rule and self.job.dtype != torch.float64
        weights = {name: p.detach() for name, p in self.model.named_parameters()}
        _assert_near(
            dict(found["weights"]), weights, rtol=tolerance, atol=0.01 if is_touchy else tolerance / 10
        )
        for name, weight in weights.items():
            weight.copy_(found["weights"][name])


def _flat(tree):
    return torch.cat([leaf.double().flatten() for leaf in optree.tree_leaves(tree)])


def _assert_near(found, expected, **tolerances):
    """As assert_close on two dicts, which takes far longer to pass."""
    assert {key: x.shape for key, x in found.items()} == {key: x.shape for key, x in expected.items()}
    if not torch.allclose(_flat(found), _flat(expected), **tolerances):
        assert_close(found, expected, check_dtype=False, **tolerances)


@contextmanager
def _float64_scalars():
    """torch.optim keeps NAdam's product of momenta in the default type."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
