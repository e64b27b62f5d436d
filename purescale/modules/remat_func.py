"""Recomputation under torch.func, which refuses the saved-tensor hooks of torch's checkpoint."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules.private import in_forward_mode, is_cache
from purescale.modules.replaying import Replay, watching_calls
from purescale.modules.state import CONTAINERS, survey_arguments
from purescale.modules.weights import Weight, as_parameter, attributes_of, value_of
from purescale.trees.private import BUFFERS
from purescale.trees.templates import Survey, Template

Flat = Callable[..., tuple[Tensor, ...]]


def recompute_transformed(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, as one operation whose inputs are all the tensors that the call can reach."""
    if any(map(is_cache, (*args, *kwargs.values()))):
        return fn(*args, **kwargs)  # What the call appends to it must reach the caller.
    modules = [x for x in Survey((fn, args, kwargs)).reached.values() if isinstance(x, nn.Module)]
    tables = [table for module in modules if (table := getattr(module, BUFFERS))]
    survey = Survey(everything := (fn, args, kwargs, tables))
    tensors, buffers = survey.holes, {id(buffer) for table in tables for buffer in table.values()}
    written = [at for at, tensor in enumerate(tensors) if id(tensor) in buffers]
    is_argument = survey_arguments(args, kwargs).is_rebuilt
    settings = {id(x) for module in modules for x in vars(module).values() if isinstance(x, CONTAINERS)}
    as_they_are = Survey(everything, is_copied=lambda x: is_argument(x) or id(x) in settings)
    call = _FlatCall(survey.template(), as_they_are.template(), written, tensors)
    call.draws.note(fn, args, kwargs, *modules)
    before = [tensor.clone() if id(tensor) in buffers else value_of(tensor) for tensor in tensors]
    outputs = _recompute(call.first, call.again, len(tensors), *before, *(tensors[at] for at in written))
    result, assigned = call.result.fill(outputs)
    for table, changes in zip(tables, assigned, strict=True):
        table.update(changes)
    return result


def _like(tensors: list[Tensor]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """What makes other values the same kinds of Parameter as these tensors are."""
    places = {id(x): place for place, x in enumerate(tensors)}
    forms = {
        place: (x._cell.cls, x._cell.requires_grad, attributes_of(x))
        for place, x in enumerate(tensors)
        if isinstance(x, Weight) and x._cell.cls is not None
    }

    def make(values: Sequence[Tensor]) -> list[Tensor]:
        twins = list(map(value_of, values))
        for place, (cls, requires_grad, _) in forms.items():
            twins[place] = as_parameter(twins[place], cls, requires_grad)
        for place, (*_, attributes) in forms.items():
            for name, x in attributes.items():
                is_input = isinstance(x, Tensor) and id(x) in places
                vars(twins[place])[name] = twins[places[id(x)]] if is_input else x
        return twins

    return make


class _FlatCall:
    """A call as a function from tensors to tensors, with the random state and autocast that it started in."""

    result: Template

    def __init__(self, first: Template, again: Template, buffers: list[int], tensors: list[Tensor]) -> None:
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        self._first, self._again, self._buffers = first, again, buffers
        self.draws, self._as_given = Replay(device), _like(tensors)
        self._autocasts = [
            partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
            if torch.amp.is_autocast_available(kind)
        ]

    def first(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run on the modules' own buffers, which come after the inputs."""
        count = len(tensors) - len(self._buffers)
        tensors = tuple(tensor.detach() for tensor in tensors)
        # No input needs a gradient now, so a result that does has read a tensor that is not among them.
        with torch.enable_grad(), watching_calls(self.draws.note):
            survey = self._run(self._first, tensors[:count], tensors[count:])
        self.draws.require_none_new()
        if any(torch.func.debug_unwrap(value_of(result)).requires_grad for result in survey.holes):
            raise ValueError(
                "under torch.func, a function given to remat cannot read a global tensor that needs a "
                "gradient. Pass it as an argument"
            )
        self.result = survey.template()
        return tuple(survey.holes)

    def again(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with ExitStack() as stack:
            stack.enter_context(self.draws.again())
            for autocast in self._autocasts:
                stack.enter_context(autocast())
            return tuple(self._run(self._again, tensors, [tensors[at].clone() for at in self._buffers]).holes)

    def _run(self, template: Template, tensors: Sequence[Tensor], buffers: Sequence[Tensor]) -> Survey:
        values = self._as_given(tensors)
        for at, buffer in zip(self._buffers, buffers, strict=True):
            values[at] = buffer
        fn, args, kwargs, tables = template.fill(values)
        before = [table.copy() for table in tables]
        result = fn(*args, **kwargs)
        assigned = [
            {name: buffer for name, buffer in table.items() if buffer is not old.get(name)}
            for table, old in zip(tables, before, strict=True)
        ]
        return Survey((result, assigned))


class _Recompute(torch.autograd.Function):
    """Computes `first(*tensors)`, and differentiates `again(*tensors[:count])`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Flat, again: Flat, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A Function may not both save an input and return it, and its views may not be edited in place.
        return tuple(value_of(result).detach() for result in first(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, ctx.again, count, *tensors = inputs
        ctx.save_for_backward(*tensors[:count])
        ctx.differentiable = [at for at, x in enumerate(output) if x.is_floating_point() or x.is_complex()]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        wanted = [at for at in range(len(saved)) if ctx.needs_input_grad[3 + at]]
        pull_back = partial(_pull_back, ctx.again, wanted, ctx.differentiable)
        tensors = (*saved, *(cotangents[at] for at in ctx.differentiable))
        # torch.func records backward too, and that record would keep every recomputed activation.
        if in_forward_mode():
            grads = pull_back(*tensors)
        else:
            grads = _recompute(pull_back, pull_back, len(tensors), *tensors)
        by_input = {3 + at: grad for at, grad in zip(wanted, grads, strict=True)}
        return tuple(by_input.get(at) for at in range(len(ctx.needs_input_grad)))


_recompute: Flat = _Recompute.apply


def _pull_back(fn: Flat, wanted: list[int], outputs: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `fn`'s wanted inputs. `tensors` are all inputs, then the cotangents of `outputs`."""
    count = len(tensors) - len(outputs)

    def restricted(*values: Tensor) -> tuple[Tensor, ...]:
        changed = dict(zip(wanted, values, strict=True))
        results = fn(*(changed.get(at, tensors[at]) for at in range(count)))
        return tuple(results[at] for at in outputs)

    pullback = torch.func.vjp(restricted, *(tensors[at] for at in wanted))[1]
    return tuple(pullback(tensors[count:]))
