"""Plain PyTorch's verdict on a run."""

import re
from contextlib import contextmanager
from functools import partial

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
    rows_of,
    token_losses,
)
from tests.jobs.rules import CLIPS, rate, torch_optimizers

SHARED = "loss", "norm", "weights", "scale"
ROUNDING = {None: 0, torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


class Referee:
    """Follows a run in one process and in float64, with autograd and torch.optim.

    Its optimizers take the run's gradients once these have passed, so state and weights must agree to their
    last digits, whatever the precision of the loss.

    Attributes:
        near_ties: The steps whose gradients were let off, as rounding may have sent a token elsewhere.
    """

    def __init__(self, job):
        self.job, self.model = job, build(job, None).double()
        named = self.model.named_parameters()
        self.trainable = {name: p for name, p in named if not re.fullmatch(job.frozen or "", name)}
        self.optimizers = torch_optimizers(job, list(self.trainable.values()))
        self.scale, self.clean_steps = FIRST_SCALE, 0
        self.step = self.updates = self.near_ties = 0
        for block in self.model.modules():
            if isinstance(block, Block) and 0 < block.top_k < EXPERTS:
                block.norm.register_forward_hook(partial(self._note_margin, block))

    def follow(self, plan, on_ranks):
        for results in zip(*on_ranks, strict=True):
            (found,) = (result for result in results if "grads" in result)
            shared = [_flat({key: result[key] for key in SHARED}) for result in results]
            assert_close(
                torch.stack(shared), shared[0].expand(len(shared), -1), rtol=0, atol=0, equal_nan=True
            )
            loss, aux, grads = self._differentiate(plan)
            finite = all(grad.isfinite().all() for grad in grads.values())
            if finite:
                self._check_gradients(plan, found, loss, aux, grads)
                self._update(found["grads"])
            if self.job.scaled:
                self._check_scale(found["scale"], finite)
            self._check_weights_and_state(found)
            self.step += 1

    def _note_margin(self, block, norm, inputs, x):
        ranked = (x @ block.inner.gate.weight.T).detach().sort(descending=True).values
        self.margins += (ranked[..., block.top_k - 1] - ranked[..., block.top_k]).flatten().tolist()

    def _differentiate(self, plan):
        self.margins = []
        shares = [rows_of(plan, place, self.step, self.job.overflow) for place in range(len(plan.rows))]
        whole = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
        logits, _ = self.model(whole)
        total = token_losses(logits, whole)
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
        computing = max(ROUNDING[self.job.dtype], ROUNDING[plan.compute_dtype])
        tolerance = max(computing, ROUNDING[plan.reduce_dtype])
        largest = max(float(grad.abs().max()) for grad in grads.values())
        found_loss, found_aux = found["loss"] if plan.has_aux else (found["loss"], None)
        assert {x.dtype for x in (found_loss, *found["grads"].values())} == {self.job.dtype}
        assert_close(found["norm"], nn.utils.get_total_norm(found["grads"].values()))
        try:
            _assert_near(dict(found["grads"]), grads, rtol=tolerance, atol=tolerance * largest)
            assert_close(found_loss.double(), loss, rtol=max(computing, 1e-7), atol=0)
            if plan.has_aux and sum(plan.rows):
                assert_close(found_aux, aux, rtol=computing, atol=0)
        except AssertionError:
            if min(self.margins, default=1) > computing / 2:
                raise
            self.near_ties += 1

    def _update(self, grads):
        for name, p in self.trainable.items():
            p.grad = grads[name].to(p, copy=True)
        CLIPS[self.job.clip][1](self.trainable.values())
        for optimizer in self.optimizers:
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
