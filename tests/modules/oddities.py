"""Odd things that modules do. Each is the forward of a block from 4 features to 4, with what it sets up."""

import copy
import ctypes
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

ODDITIES = {}


@dataclass
class Oddity:
    forward: object
    setup: object
    refusal: str | None
    """A part of the error, where the right result cannot be had."""


def oddity(setup=None, refusal=None):
    def register(forward):
        ODDITIES[forward.__name__] = Oddity(forward, setup, refusal)
        return forward

    return register


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.a, self.b, self.name = nn.Linear(4, 4).double(), nn.Linear(4, 4).double(), name
        if setup := ODDITIES[name].setup:
            setup(self)

    def forward(self, x):
        return ODDITIES[self.name].forward(self, x).tanh()


def having(**attributes):
    def setup(m):
        for name, value in attributes.items():
            setattr(m, name, copy.deepcopy(value))

    return setup


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


# A weight is a Parameter.


@oddity()
def plain(m, x):
    return m.b(m.a(x))


@oddity(lambda m: setattr(m, "ws", nn.ParameterList([randn(4, 4) for _ in range(3)])))
def list_slice(m, x):
    return x @ m.ws[:2][1] + x @ nn.ParameterList(m.ws)[0] + x @ m.ws[-1]


@oddity(lambda m: setattr(m, "ws", nn.ParameterDict({"u": randn(4, 4)})))
def dict_copy(m, x):
    return x @ m.ws.copy()["u"]


@oddity(lambda m: vars(m.a.weight).update(scale=0.25, partner=m.b.weight))
def tagged(m, x):
    return m.a(x) * getattr(m.a.weight, "scale", 1) + x @ m.a.weight.partner


@oddity(lambda m: setattr(m, "scales", {m.a.weight: 2, m.b: 3}))
def keyed_by_weight(m, x):
    return m.a(x) * m.scales[m.a.weight] / m.scales[m.b]


class Scaled(nn.Parameter):
    def effective(self):
        return 3 * self


@oddity(lambda m: setattr(m, "w", Scaled(randn(4, 4))))
def subclass(m, x):
    return x @ m.w.effective() if isinstance(m.w, Scaled) and type(m.w).__name__ == "Scaled" else x


@oddity(lambda m: m.b.requires_grad_(False))
def asks_what_it_is(m, x):
    weights = [p for p in m.parameters() if isinstance(p, nn.Parameter) and p.requires_grad and p.is_leaf]
    assert m.a.weight.grad is None and not isinstance(m.a.weight.t(), nn.Parameter)
    return m.b(m.a(x)) * len(weights) / 3


@oddity(lambda m: m.a.weight.register_hook(lambda g: g * (m.a.weight > 0)))
def hook_reads_weight(m, x):
    return m.a(m.a(x))


@oddity()
def hook_in_forward(m, x):
    if torch.is_grad_enabled():
        m.a.weight.register_hook(lambda g: g * torch.eye(4))
    return m.a(x)


@oddity()
def deep_copy(m, x):
    twin = copy.deepcopy(m.a)
    assert type(twin.weight) is nn.Parameter
    twin.weight.data.mul_(2)
    return m.a(x) + twin(x) + F.linear(x, nn.Parameter(m.b.weight, requires_grad=False))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T, x.T @ grad


@oddity()
def toggled(m, x):
    weight = m.b.weight
    m.b.requires_grad_(False)
    y = m.b(m.a(x)) + Product.apply(x, weight)
    for p in m.b.parameters():
        p.requires_grad = True
    return y + m.b(x) + Product.apply(y, weight)


@oddity()
def frozen_in_each_call(m, x):
    return m.b.requires_grad_(False)(m.a(x))


@oddity(refusal="requires_grad off")
def frozen_after_use(m, x):
    y = m.b(m.a(x))
    m.b.requires_grad_(False)
    return y


@oddity(lambda m: setattr(m, "w", nn.Parameter(randn(4, 4).T)))
def transposed(m, x):
    assert m.w.stride() == (1, 4)
    return x * m.w.T.view(-1)[2:6] + Product.apply(x, m.w)


@oddity()
def offsets(m, x):
    assert m.b.weight.storage_offset() == m.b.bias.storage_offset() == 0
    return x * m.b.weight.as_strided([4], [5], 0) + torch.as_strided(m.b.weight[1], [4], [1], 8)


def raw(tensor):
    """What a kernel that bypasses the dispatcher would read."""
    with torch._C.DisableTorchFunction():
        address = torch._C.TensorBase.data_ptr(tensor)
    values = (ctypes.c_double * tensor.numel()).from_address(address)
    return torch.tensor(list(values), dtype=torch.float64).as_strided(tensor.shape, tensor.stride())


class RawProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ raw(w)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ raw(w).T, x.T @ grad


@oddity()
def raw_kernel(m, x):
    return RawProduct.apply(RawProduct.apply(x, m.a.weight), m.b.weight.t())


@oddity()
def raw_kernel_in_checkpoint(m, x):
    return checkpoint(lambda x: RawProduct.apply(x, m.a.weight).sin(), x, use_reentrant=False)


@oddity()
def inner_gradient(m, x):
    return torch.func.vmap(torch.func.grad(lambda row: m.a(row).sin().sum()))(x)


# Writes to weights.


@oddity()
def harmless_writes(m, x):
    m.a.weight.data.clamp_(-99, 99)
    m.a.bias.data = m.a.bias.data.clone()
    with torch.no_grad():
        torch._foreach_mul_([m.b.weight, m.b.bias], 1.0)
    return m.b(m.a(x))


@oddity()
def undone_write(m, x):
    row, old = m.a.weight.data[0], m.b.weight.data
    m.a.weight.data.mul_(2)
    m.b.weight.data = old.sign()
    with torch.no_grad():
        target = m.b(m.a(x)) + row
    m.a.weight.detach().div_(2)
    m.b.weight.data = old
    return m.b(m.a(x)) * target


class Doubled(nn.Module):
    def forward(self, w):
        return 2 * w


@oddity()
def parametrized_for_a_while(m, x):
    parametrize.register_parametrization(m.a, "weight", Doubled())
    y = m.a(x)
    parametrize.remove_parametrizations(m.a, "weight", leave_parametrized=False)
    return y + m.a(x)


@oddity(refusal="changed its weight")
def masked(m, x):
    m.a.weight.data *= torch.eye(4)
    return m.a(x)


@oddity(refusal="changed its weight")
def moving_average(m, x):
    m.b.weight.data = 0.99 * m.b.weight.data + 0.01 * m.a.weight.data
    return m.a(x) * m.b(x).detach()


@oddity(refusal="changed its weight")
def max_norm(m, x):
    return x + F.embedding(torch.tensor([1]), m.a.weight, max_norm=1e-3)


@oddity(refusal="replaced its parameter")
def retied(m, x):
    m.b.weight = m.a.weight
    return m.b(m.a(x))


def with_moments(m):
    m.moments = nn.ParameterList([randn(2), randn(2).exp()]).requires_grad_(False)


@oddity(with_moments, refusal="moments.0'")
def statistics_in_weights(m, x):
    return F.instance_norm(m.a(x).view(-1, 2, 2), *m.moments).flatten(1)


# Attributes.


@oddity(having(seen=None, maps=[]))
def stores(m, x):
    m.seen = m.a(x)
    m.maps.clear()
    m.maps.append(m.seen)
    return m.b(m.seen)


@oddity(lambda m: nn.utils.weight_norm(m.a))
def weight_norm(m, x):
    return m.a(x)


def normed_rnns(m):
    m.old = nn.utils.weight_norm(nn.GRU(4, 4, batch_first=True).double(), "weight_ih_l0")
    m.new = parametrizations.weight_norm(nn.RNN(4, 4, batch_first=True).double(), "weight_ih_l0")


@oddity(normed_rnns)
def weight_norm_in_rnn(m, x):
    return m.new(m.old(x[:, None])[0])[0][:, 0]


@oddity(having(table=None, length=0))
def cache(m, x):
    if len(x) > m.length:
        m.length, m.table = len(x), torch.ones(len(x), 4)
    return m.a(x) + m.table[: len(x)]


@oddity(lambda m: m.register_buffer("table", torch.zeros(0, 4), persistent=False))
def cache_in_buffer(m, x):
    if len(x) > len(m.table):
        m.register_buffer("table", torch.ones(len(x), 4), persistent=False)
    return m.a(x) + m.table[: len(x)]


@oddity(having(scratch=torch.zeros(4)))
def workspace(m, x):
    return m.a(x) + m.scratch.fill_(2).clone()


@oddity(lambda m: m.register_buffer("scale", torch.ones(4)))
def harmless_buffer_write(m, x):
    m.scale.clamp_(0, 9)
    m.scale = m.scale.clone()
    return m.a(x) * m.scale


@oddity(lambda m: setattr(m, "drop", nn.Dropout(0.5)))
def sets_mode(m, x):
    return m.drop.eval()(m.a(x))


class Noting(nn.Linear):
    def forward(self, x):
        self.notes["input"] = x
        return super().forward(x)


def sharing_notes(m):
    m.a = Noting(4, 4).double()
    m.notes = m.a.notes = {}


@oddity(sharing_notes)
def shared_dict(m, x):
    return m.a(x.sin()) + m.notes.get("input", 0).cos()


@oddity(sharing_notes, refusal="notes'")
def shared_dict_from_last_call(m, x):
    return m.notes.get("input", x).detach().mean() + m.a(x)


def collecting(m):
    m.features = features = []
    m.a.register_forward_hook(lambda _, __, y: features.append(y))


@oddity(collecting)
def list_shared_with_hook(m, x):
    m.features.clear()
    return m.b(m.a(x)) + sum(m.features) ** 2


def counting_in_hook(m):
    m.seen = seen = []
    m.a.register_forward_hook(lambda _, __, y: seen.append(0) or y / len(seen))


@oddity(counting_in_hook, refusal="seen'")
def count_shared_with_hook(m, x):
    return m.a(x)


@oddity(having(calls=0), refusal="calls'")
def late_switch(m, x):
    m.calls += 1
    return m.a(x) if m.calls < 1000 else m.b(x)


@dataclass
class Progress:
    steps: int = 0


@oddity(having(progress={"run": Progress()}), refusal="progress'")
def nested_count(m, x):
    m.progress["run"].steps += 1
    return m.a(x) / m.progress["run"].steps


@oddity(having(notes=SimpleNamespace()), refusal="notes'")
def count_in_empty_namespace(m, x):
    m.notes.steps = getattr(m.notes, "steps", 0) + 1
    return m.a(x) / m.notes.steps


@oddity(having(counts=np.zeros(1)), refusal="counts'")
def array_count(m, x):
    m.counts += 1
    return m.a(x) / m.counts[0]


@oddity(having(bank=deque(maxlen=3)), refusal="bank'")
def memory_bank(m, x):
    m.bank.append(m.a.bias.detach().clone())
    return m.a(x) + sum(m.bank)


@oddity(having(level=torch.zeros(4)), refusal="level'")
def tensor_state(m, x):
    m.level.data.add_(1)
    return m.a(x) * m.level.clone()


@oddity(having(scale=None), refusal="scale'")
def first_batch(m, x):
    if m.scale is None:
        m.scale = x.detach().abs().max()
    return m.a(x) / m.scale


@oddity(having(anchor=None), refusal="anchor'")
def first_weights(m, x):
    if m.anchor is None:
        m.anchor = m.a.weight.detach().clone()
    return m.a(x) @ m.anchor


@oddity(having(projection=None), refusal="projection'")
def random_start(m, x):
    if m.projection is None:
        m.projection = randn(4, 4)
    return m.a(x) @ m.projection


@oddity(lambda m: setattr(m.a, "turns", 0), refusal="turns'")
def counts_on_child(m, x):
    m.a.turns += 1
    return m.a(x) / m.a.turns
