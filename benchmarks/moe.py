"""Mixtures of experts beside FairScale's MOELayer, with the same weights, gate, noise and capacity."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import purescale as ps
from benchmarks.harness import Benchmark, Options, Row, Setup, Step, Table, compare
from benchmarks.workloads import VOCABULARY, Batch, mean_loss, tokens
from purescale.comm import Backend

PEER = "FairScale"
PRELOAD = ("fairscale.nn.moe",)
EXPERTS_A_RANK = 2
LENGTH = 32
CLIP_VALUE = 0.05
BALANCE_WEIGHT = 0.01


@dataclass(frozen=True)
class Size:
    """FairScale's configuration, by default. The feed-forward layer is 4 times as wide as the model."""

    width: int = 1024
    layers: int = 20
    rows: int = 32


SMALL = Size(width=256, layers=4)


def layer(options: Options) -> Table:
    """One layer, forward and backward, beside FairScale's; at full size, also at ten times the tokens."""
    size, ranks = Size(width=options.width or Size.width), options.ranks or 2

    def contenders(size: Size) -> dict[str, Setup]:
        return {PEER: partial(_fairscale_layer, size), "purescale": partial(_purescale_layer, size)}

    if options.full:
        rows = []
        for scaled in (size, replace(size, rows=10 * size.rows)):
            count = scaled.rows * LENGTH
            # A first step's extra cost is lost in a step of many seconds.
            found = _compare(scaled, contenders(scaled), options, warmup=int(scaled is size))
            rows += [row | {"contender": f"{row['contender']}, {count:,} tokens a rank"} for row in found]
    else:
        rows = _compare(size, contenders(size), options, warmup=1)
    return Table(
        f"One top-2 layer, forward and backward, on {ranks} ranks: width {size.width}, feed-forward "
        f"{4 * size.width}, {EXPERTS_A_RANK} experts{'' if options.full else ' and 1,024 tokens'} a rank.",
        rows,
    )


def language(options: Options) -> Table:
    """Train FairScale's mixture-of-experts language model."""
    size, ranks = Size() if options.full else SMALL, options.ranks or 2
    size = replace(size, width=options.width or size.width)
    contenders: dict[str, Setup] = {
        PEER: partial(_fairscale_language, size, options),
        "purescale": partial(_purescale_language, size, options),
    }
    rows = _compare(size, contenders, options, warmup=1 if options.full else 2)
    return Table(
        f"A language model of {size.layers} top-2 layers under Adam, on {ranks} ranks: width {size.width}, "
        f"feed-forward {4 * size.width}, {EXPERTS_A_RANK} experts and {size.rows} x {LENGTH} tokens a rank.",
        rows,
    )


def _compare(size: Size, contenders: Mapping[str, Setup], options: Options, *, warmup: int) -> list[Row]:
    ranks = options.ranks or 2
    return compare(
        contenders,
        options,
        ranks=ranks,
        baseline=PEER,
        items=size.rows * LENGTH * ranks,
        steps=2 if options.full else 10,
        warmup=warmup,
        preload=PRELOAD,
        apart=options.full,
    )


def _same_gate(logits: Tensor, *_: object, **__: object) -> "ps.moe.Routing":
    """The top-2 gate with FairScale's draws from the ambient generator, and its loss for each rank."""
    gumbel = torch.distributions.Gumbel(logits.new_zeros(()), logits.new_ones(()), validate_args=False)
    return ps.moe.top2_gate(logits, gumbel=gumbel.sample(logits.shape))


def _seed_noise(backend: Backend, number: int) -> None:
    torch.manual_seed(number * backend.size + backend.rank)


def _own_share(stack: Tensor, backend: Backend) -> Tensor:
    return stack.detach().chunk(backend.size)[backend.rank]


class _FairScaleMixture(nn.Module):
    """A MOELayer with the gate of one of our layers, and this rank's share of its experts."""

    def __init__(self, ours: "ps.moe.Layer", backend: Backend) -> None:
        from fairscale.nn.moe import MOELayer, Top2Gate

        super().__init__()
        _, hidden, width = ours.experts.up.weight.shape
        gate = Top2Gate(width, ours.count)
        gate.wg.load_state_dict(ours.gate.state_dict())
        experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
            for _ in range(EXPERTS_A_RANK)
        )
        for index, expert in enumerate(experts):
            for theirs, stack in zip(expert.parameters(), ours.experts.parameters(), strict=True):
                theirs.detach().copy_(_own_share(stack, backend)[index])
        self.layer = MOELayer(gate, experts)

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor]]:
        return self.layer(x), (self.layer.l_aux,)


def _build_layer(size: Size, backend: Backend) -> "ps.moe.Layer":
    torch.manual_seed(0)
    experts = ps.moe.FeedForward(EXPERTS_A_RANK * backend.size, size.width, 4 * size.width)
    return ps.moe.Layer(size.width, experts, backend.mesh(expert=backend.size), router=_same_gate)


def _fairscale_layer(size: Size, backend: Backend) -> Step:
    return _forward_and_backward(_FairScaleMixture(_build_layer(size, backend), backend), size, backend)


def _purescale_layer(size: Size, backend: Backend) -> Step:
    module = _build_layer(size, backend)
    for stack in module.experts.parameters():
        stack.data = _own_share(stack, backend).clone()
    return _forward_and_backward(module, size, backend)


def _forward_and_backward(module: nn.Module, size: Size, backend: Backend) -> Step:
    module.to(backend.device)
    torch.manual_seed(1000 + backend.rank)
    x = torch.randn(size.rows, LENGTH, size.width).to(backend.device).requires_grad_()

    def step(number: int) -> Tensor:
        _seed_noise(backend, number)
        module.zero_grad()
        x.grad = None
        y, extra = module(x)
        loss = y.square().mean() + (extra.balance_loss if isinstance(extra, ps.moe.Routing) else extra[0])
        loss.backward()
        return loss.detach()

    return step


def _build_model(size: Size, mesh: Backend) -> nn.Sequential:
    torch.manual_seed(0)
    return ps.models.expert_language_model(
        mesh,
        experts=EXPERTS_A_RANK * mesh.size,
        vocabulary=VOCABULARY,
        width=size.width,
        layers=size.layers,
        heads=max(1, size.width // 32),
        hidden=4 * size.width,
        router=_same_gate,
    )


def _language_loss(output: tuple, batch: Batch, backend: Backend) -> Tensor:
    logits, *usage = output
    # The gate's loss is 1/E² when even. Without it the gate collapses, and FairScale alone pays for that.
    balance = torch.stack([each[0] for each in usage]).mean() * (EXPERTS_A_RANK * backend.size) ** 2
    return mean_loss(logits, batch) + BALANCE_WEIGHT * balance


def _own_rows(batch: Batch, backend: Backend) -> Batch:
    return {key: _own_share(x, backend).to(backend.device) for key, x in batch.items()}


def _fairscale_language(size: Size, options: Options, backend: Backend) -> Step:
    model = _build_model(size, backend.mesh(expert=backend.size))
    for block in model.blocks:
        block.feed_forward = _FairScaleMixture(block.feed_forward, backend)
    experts = {name: p for name, p in model.to(backend.device).named_parameters() if ".experts." in name}
    # FairScale's own benchmark lets DDP average different experts, which is both wrong and slower.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(experts))
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    batches = tokens(LENGTH, options.data)

    def step(number: int) -> Tensor:
        batch = _own_rows(batches(size.rows * backend.size, number), backend)
        _seed_noise(backend, number)
        loss = _language_loss(wrapped(batch["input"]), batch, backend)
        loss.backward()
        for parameter in experts.values():
            parameter.grad /= backend.size
        nn.utils.clip_grad_value_(model.parameters(), CLIP_VALUE)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _purescale_language(size: Size, options: Options, backend: Backend) -> Step:
    mesh = backend.mesh(expert=backend.size)
    apply, params = ps.functional(_build_model(size, mesh))
    params = ps.shard(params, mesh, zero=2, experts=ps.moe.FeedForward)
    opt = ps.optim.chain(ps.optim.clip_by_value(CLIP_VALUE), ps.optim.adam(1e-3))
    state = opt.init(params)

    def loss_fn(params: ps.Params, batch: Batch, number: int) -> Tensor:
        _seed_noise(mesh, number)  # In here, since a gradient call gives each rank a seed of its own.
        return _language_loss(apply(params, batch["input"]), batch, mesh)

    grad_fn = ps.value_and_grad(loss_fn, mesh, local_statistics=True)
    batches = tokens(LENGTH, options.data)

    def step(number: int) -> Tensor:
        nonlocal params, state
        batch = _own_rows(batches(size.rows * mesh.size, number), mesh)
        loss, grads = grad_fn(params, batch, number)
        params, state = ps.step(opt, params, state, grads, mesh, donate=True)
        return loss

    return step


BENCHMARKS = [
    Benchmark("moe-layer", layer, has_full_size=True),
    Benchmark("moe", language, has_full_size=True),
]
