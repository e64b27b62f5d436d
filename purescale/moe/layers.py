"""A gate, a router and stacked experts as modules, to put into a model."""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from purescale.comm import Backend
from purescale.comm.undispatched import requiring_dispatch
from purescale.moe.dispatch import ExpertCounts, one_by_one, run_experts, share
from purescale.moe.grouped import grouped_linear
from purescale.moe.routing import Routing, top_k
from purescale.trees.private import BUFFERS, CHILDREN, PARAMETERS, outside_graphs
from purescale.trees.templates import ATOMS, Survey


class Layer(nn.Module):
    """A mixture of experts: `y, routing = layer(x)`, for `x` of shape (..., width).

    Build it with all the experts, and let `ps.shard(..., experts=r".*\\.experts")` give each rank its own.

    Args:
        width: The size of a token.
        experts: A `FeedForward`, a `Stack`, or any module whose parameters stack the experts along dim 0 and
            whose `forward(rows, counts)` gives the i-th of them the next `counts[i]` rows.
        backend: The mesh, unless each call gives it. With none, the layer does not communicate.
        router: `top_k` or `top2_gate`, with its options bound by `functools.partial`.

    Example:
        >>> y, routing = ps.moe.Layer(4, ps.moe.FeedForward(3, 4, 8))(torch.ones(5, 4))
        >>> y.shape, int(routing.load.sum())
        (torch.Size([5, 4]), 10)
    """

    _keep_in_fp32_modules = ("^gate",)

    def __init__(
        self,
        width: int,
        experts: nn.Module,
        backend: Backend | None = None,
        *,
        router: Callable[..., Routing] = top_k,
    ) -> None:
        super().__init__()
        if not isinstance(experts, nn.Module) or isinstance(experts, nn.ModuleList):
            raise TypeError("experts must be one module of stacked parameters: wrap a list in ps.moe.Stack.")
        try:
            inspect.signature(experts.forward).bind("rows", "counts")
        except TypeError:
            raise TypeError(
                f"experts needs a forward(rows, counts), which {type(experts).__name__} lacks. "
                "Put one such module for each expert in a ps.moe.Stack."
            ) from None
        shapes = {name: tuple(weight.shape) for name, weight in experts.named_parameters()}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise ValueError(f"Every parameter must stack the experts along dim 0, but they are {shapes}.")
        self.count = next(iter(shapes.values()))[0]
        if backend is not None:
            share(self.count, backend.axes.get("expert", 1))
        # Refuse the router's options now, and not at the first step.
        router(torch.zeros(0, self.count, device="cpu"), None, key=None, mask=None)
        self.gate = nn.Linear(width, self.count, bias=False)
        self.experts = experts
        self.backend = backend
        self.router = router

    @outside_graphs
    def forward(
        self, x: Tensor, backend: Backend | None = None, *, key: int | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Routing]:
        """Route and run `x`. `mask` is False for padding.

        A router's noise comes from `key` or else from torch's ambient generator, and in evaluation is off.
        """
        backend = self.backend if backend is None else backend
        if self.gate.weight.shape[0] != self.count:
            raise ValueError(
                f"The gate has {len(self.gate.weight)} rows for {self.count} experts. In ps.shard, experts= "
                r'must select the experts alone, as r".*\.experts" does, and not the whole layer.'
            )
        # Logits in half precision tie often, and a tie favours the lower expert.
        dtype = torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.to(dtype), self.gate.weight.to(dtype))
        noise_source = torch.default_generator if key is None else key
        routing = self.router(logits, backend, key=noise_source if self.training else None, mask=mask)
        params = dict(self.experts.named_parameters())
        if all(len(stack) == self.count for stack in params.values()):
            backend = None  # All experts are here, as on unsharded weights, or in ps.split's example.
        with requiring_dispatch(False):  # This layer's tokens do not excuse an earlier module.
            y = run_experts(lambda _, rows, counts: self.experts(rows, counts), params, x, routing, backend)
        return y, routing


class FeedForward(nn.Module):
    """`count` experts, each Linear(width, hidden), `activation`, Linear(hidden, width), as grouped matmuls.

    With `gated`, the activation is multiplied by a second projection: SwiGLU, given `activation=F.silu`.

    Example:
        >>> ps.moe.FeedForward(3, width=4, hidden=8)(torch.ones(5, 4), [2, 0, 3]).shape
        torch.Size([5, 4])
    """

    def __init__(
        self,
        count: int,
        width: int,
        hidden: int,
        *,
        activation: Callable[[Tensor], Tensor] = F.relu,
        gated: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if min(count, width, hidden) < 1:
            raise ValueError(f"count, width and hidden must be at least 1, not {count}, {width}, {hidden}.")
        self.up = _GroupedLinear(count, width, hidden, bias)
        self.multiplier = _GroupedLinear(count, width, hidden, bias) if gated else None
        self.down = _GroupedLinear(count, hidden, width, bias)
        self.activation = activation

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        hidden = self.activation(self.up(rows, counts))
        if self.multiplier is not None:
            hidden = hidden * self.multiplier(rows, counts)
        outputs: Tensor = self.down(hidden, counts)
        return outputs


class Stack(nn.Module):
    """Copies of modules of one architecture as experts, their parameters stacked under `expert.<name>`.

    Each keeps its own attributes and hooks. It maps (rows, width) to (rows, any width), and may be given no
    rows. Refuses modules of different classes or shapes, and those with buffers.

    Example:
        >>> stack = ps.moe.Stack(nn.Linear(4, 2) for _ in range(3))
        >>> stack(torch.ones(5, 4), [2, 0, 3]).shape, stack.expert.weight.shape
        (torch.Size([5, 2]), torch.Size([3, 2, 4]))
    """

    def __init__(self, experts: Iterable[nn.Module]) -> None:
        super().__init__()
        first, *others = modules = list(experts) or [nn.Identity()]
        if not list(first.parameters()):
            raise ValueError("A Stack needs at least one module, with parameters.")
        if buffers := [name for name, _ in first.named_buffers()]:
            raise ValueError(f"Experts cannot have buffers, such as {buffers[0]!r}: use frozen parameters.")
        for number, other in enumerate(others, 1):
            if _architecture(other) != _architecture(first):
                raise ValueError(
                    f"Expert {number} differs from expert 0 in its modules, shapes, ties, modes or frozen "
                    f"parameters: {other} against {first}"
                )
        stacks = [
            nn.Parameter(torch.stack(weights).detach(), weights[0].requires_grad)
            for weights in zip(*(module.parameters() for module in modules), strict=True)
        ]
        self.expert = copy.deepcopy(first, dict(zip(map(id, first.parameters()), stacks, strict=True)))
        self.settings = [_own_settings(module, first, self.expert) for module in modules]

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        if len(counts) < len(self.settings) and not isinstance(counts, ExpertCounts) and any(self.settings):
            raise ValueError(
                "The experts of this Stack differ in their attributes, and nothing says which of them "
                "this rank holds. Pass it the very counts that ps.moe.run_experts gives."
            )
        # Each expert gets a copy of the module. functional_call would have put the stacks back by the time
        # that a checkpoint inside recomputes.
        stacks = {id(stack) for stack in self.expert.parameters()}
        parts = {id(part) for part in self.expert.modules() if any(self.settings)}
        # A stack that was built from this rank's experts alone starts at its own first.
        own = self.settings[getattr(counts, "first", 0) % len(self.settings) :][: len(counts)]
        survey = Survey((self.expert, own), lambda x: id(x) in stacks, is_copied=lambda x: id(x) in parts)
        template, numbers = survey.template(), iter(range(len(counts)))

        def run(weights: Any, part: Tensor) -> Any:
            expert, settings = template.fill(weights)
            for (path, name), value in settings[next(numbers)].items():
                vars(expert.get_submodule(path))[name] = value
            return expert(part)

        return one_by_one(run)(survey.holes, rows, counts)


def _architecture(module: nn.Module) -> object:
    parts = [(type_before_parametrizations(x), x.training, set(vars(x))) for x in module.modules()]
    return parts, [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()]


def _own_settings(module: nn.Module, first: nn.Module, stacked: nn.Module) -> dict[tuple[str, str], Any]:
    """Copies of the attributes that may differ from the first expert's. They refer to the stacked module."""
    found = {}
    for (path, part), model in zip(module.named_modules(), first.modules(), strict=True):
        for name, value in vars(part).items():
            other = vars(model)[name]
            items = value if type(value) in (tuple, list) else [value]
            is_plain = all(type(x) in ATOMS or (type(x) in (dict, OrderedDict, set) and not x) for x in items)
            is_same = value is other or (is_plain and repr(value) == repr(other))
            if not is_same and name not in (PARAMETERS, BUFFERS, CHILDREN):
                found[path, name] = value
    own, shared = ((*x.modules(), *x.parameters()) for x in (module, stacked))
    return copy.deepcopy(found, dict(zip(map(id, own), shared, strict=True)))


class _GroupedLinear(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(count, outputs)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each expert as nn.Linear starts."""
        bound = 1 / math.sqrt(self.weight.shape[-1])
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        return grouped_linear(rows, self.weight, counts, self.bias)

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, bias={self.bias is not None}"
