"""What is trained, on which rows, and in what layout."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import purescale as ps

VOCABULARY, WIDTH, LENGTH, EXPERTS, BLOCKS = 7, 6, 3, 4, 4
MAX_STAGES = BLOCKS + 2
BALANCE_WEIGHT, TEACHER_WEIGHT = 0.1, 0.2
FIRST_SCALE, GROWTH_INTERVAL = 16.0, 2


class Job(NamedTuple):
    """What is trained."""

    top_k: int = 0  # 0 for no experts
    grouped: bool = True  # a FeedForward of experts, or a Stack
    tied: bool = False
    chained: bool = True  # an nn.Sequential, or a module with a forward of its own
    dtype: torch.dtype = torch.float64
    frozen: str | None = None
    rule: str = "adamw"
    clip: str | None = None
    scaled: bool = False
    overflow: int | None = None  # the step in which one row overflows, which needs `scaled`
    heads: int = 0  # of causal attention in the first block; 0 for none, as experts need
    distils: bool = False  # from a second model


class Plan(NamedTuple):
    """How it is trained."""

    mesh: dict[str, int]
    rows: tuple[int, ...]  # for each rank that takes rows of its own
    zero: int | None = 3  # None for a tree that is not sharded
    schedule: ps.Schedule | None = None
    microbatches: int = 1
    offload: bool = False
    compute_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    remat: object = None
    units: object = None
    bucket_bytes: int = 2**20
    donate: bool = True
    named: bool = True  # False to use the backend itself, in place of a mesh of one axis
    spread_experts: bool = True  # over the expert axis, if there is one
    has_aux: bool = False
    waits_for_save: bool = True
    prefetch: int = 1
    remat_policy: str = "full"
    compile: object = False
    compiler: str = "eager"
    tensor_plan: dict | None = None

    @property
    def ranks(self):
        return math.prod(self.mesh.values())


class Embed(nn.Embedding):
    def forward(self, batch):
        return super().forward(batch["input"]), 0.0


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(x).unflatten(-1, (3, self.heads, WIDTH // self.heads)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, top_k, grouped, mesh, heads=0):
        super().__init__()
        self.attention = Attention(heads) if heads else None
        self.norm = nn.LayerNorm(WIDTH)
        self.top_k, self.plain = top_k, mesh is None
        if not top_k:
            self.inner = feed_forward()
            return
        if grouped:
            experts = ps.moe.FeedForward(EXPERTS, WIDTH, 5, activation=torch.tanh)
        else:
            experts = ps.moe.Stack(feed_forward() for _ in range(EXPERTS))
        self.inner = ps.moe.Layer(WIDTH, experts, mesh, router=partial(ps.moe.top_k, k=top_k))

    def forward(self, carried):
        x, balance = carried
        if self.attention is not None:
            x = x + self.attention(x)
        if not self.top_k:
            return x + self.inner(self.norm(x)), balance
        if self.plain:
            y, own = self._looped_mixture(self.norm(x))
            return x + y, balance + own
        y, routing = self.inner(self.norm(x))
        return x + y, balance + routing.balance_loss

    def choose(self, logits):
        return logits.topk(self.top_k).indices

    def _looped_mixture(self, x):
        """Every expert runs every token. Only the layer's parameters are read."""
        k, (gate, up, up_bias, down, down_bias) = self.top_k, self.inner.parameters()
        probabilities = (logits := F.linear(x, gate)).softmax(-1)
        chosen = F.one_hot(self.choose(logits.detach()), EXPERTS).sum(-2).to(x.dtype)
        weights, y = probabilities * chosen, 0
        if k > 1:
            weights = weights / weights.sum(-1, keepdim=True)
        for e in range(EXPERTS):
            y = y + weights[..., e, None] * F.linear(
                F.linear(x, up[e], up_bias[e]).tanh(), down[e], down_bias[e]
            )
        return y, EXPERTS * (probabilities.mean((0, 1)) * chosen.mean((0, 1)) / k).sum()


class Head(nn.Linear):
    def forward(self, carried):
        return super().forward(carried[0]), carried[1]


class Looped(nn.Sequential):
    def forward(self, x):
        for module in self:
            x = module(x)
        return x


def build(job, mesh):
    """With no mesh, nothing of purescale runs in it."""
    torch.manual_seed(0)
    blocks = [Block(job.top_k * (n % 2), job.grouped, mesh, job.heads * (n == 0)) for n in range(BLOCKS)]
    embed, head = Embed(VOCABULARY, WIDTH), Head(WIDTH, VOCABULARY)
    if job.tied:
        head.weight = embed.weight
    return (nn.Sequential if job.chained else Looped)(embed, *blocks, head).to(job.dtype)


def build_teacher(job):
    torch.manual_seed(1)
    return nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)).to(job.dtype)


def token_losses(logits, batch, teacher=None):
    logits = logits.double() * batch["gain"][:, None, None]
    total = F.cross_entropy(logits.flatten(0, 1), batch["target"].flatten(), reduction="sum")
    if teacher is None:
        return total
    distances = (logits - teacher(batch["input"])).square().mean(-1)
    return total + TEACHER_WEIGHT * (distances * (batch["target"] != -100)).sum()


def rows_of(plan, place, step, overflow=None):
    generator = torch.Generator().manual_seed(100 * step + place)
    inputs, targets, ignored = torch.randint(VOCABULARY, (3, plan.rows[place], LENGTH), generator=generator)
    gain = torch.ones(len(inputs))
    if step == overflow and place == len(plan.rows) - 1:
        gain[-1:] = math.inf
    return {"input": inputs, "target": targets.masked_fill(ignored < 2, -100), "gain": gain}
