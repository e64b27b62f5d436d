"""What the built-in optimizers share: options, named slots, a count and a rate."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, ClassVar

import optree
import torch
from torch import Tensor

from purescale.layout.sharded import Sharded
from purescale.optim.rates import Rate, Scalar, checked_rate, rate_at, read_count, require
from purescale.optim.state import COUNT, LAGS
from purescale.optim.transform import Context, Paths, Transform
from purescale.optim.trees import checked_like, paths_of, times
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree

_OPTION_FOR = {"momentum_buffer": "momentum", "max_exp_avg_sq": "amsgrad", "grad_avg": "centered"}


@dataclass(frozen=True, eq=False)
class BuiltIn(Transform):
    """Its state is a dict of the counts and one tree for each slot. Fields and slots have torch's names."""

    lr: Rate
    weight_decay: float

    all_slots: ClassVar[tuple[str, ...]]
    torch_class: ClassVar[type[torch.optim.Optimizer] | None] = None
    torch_has_count: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", checked_rate(self.lr))
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type is float:
                require(option.name, value := _number(value))
            elif option.type in (bool, int) and type(value) is not option.type:
                raise TypeError(f"{option.name} must be of type {option.type.__name__}, not {value!r}")
            elif option.name == "betas":
                if not isinstance(value, tuple | list) or len(value) != 2:
                    raise TypeError(f"betas must be two numbers, not {value!r}")
                for index, beta in enumerate(value := tuple(map(_number, value))):
                    require(f"betas[{index}]", beta, below=1)
            object.__setattr__(self, option.name, value)
        object.__setattr__(self, "rates", [self.lr])
        object.__setattr__(self, "has_direction", "momentum_buffer" in self.slots or "exp_avg" in self.slots)

    @cached_property
    def slots(self) -> tuple[str, ...]:
        """Those of `all_slots` that no option turns off."""
        return tuple(x for x in self.all_slots if x not in _OPTION_FOR or getattr(self, _OPTION_FOR[x]))

    def directions(self, state: PyTree, params: PyTree, context: Context) -> PyTree:
        """The step for each unit of rate."""
        raise NotImplementedError

    def init(self, params: PyTree) -> PyTree:
        zeros = partial(torch.zeros_like, memory_format=torch.contiguous_format)
        count = torch.zeros((), dtype=torch.int64, device="cpu")  # Rates read it without waiting for a GPU.
        return {COUNT: count, LAGS: no_lags(params)} | {x: optree.tree_map(zeros, params) for x in self.slots}

    def read(self, state: PyTree, params: PyTree) -> tuple[Scalar, Lags, list[PyTree]]:
        """The updates so far, how far each parameter is behind that, and the slots, if they fit."""
        if not isinstance(state, Mapping) or {*state, LAGS} != {COUNT, LAGS, *self.slots}:
            found = list(state)[:8] if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(
                f"this {self.name}'s state has the slots {[COUNT, LAGS, *self.slots]}, but got {found}. "
                "Make the state with the same optimizer's init"
            )
        count, lags = state[COUNT], state.get(LAGS)
        # A state that was cast to 16 bits as a whole would soon stop counting.
        if not isinstance(count, Tensor) or count.dim() or count.itemsize < 4:
            raise ValueError(f"the slot {COUNT!r} must stay a scalar int64 tensor, but is {count!r}")
        try:
            slots = [checked_like(state[slot], params, f"the slot {slot!r}") for slot in self.slots]
        except ValueError as error:
            raise ValueError(
                f"{error}. If you unfroze some, carry the state over with ps.flatten_state on the old "
                "parameters, then ps.unflatten_state on the new"
            ) from None
        return read_count(count), no_lags(params) if lags is None else lags, slots

    def next_state(self, state: PyTree, lags: Lags, slots: Sequence[PyTree], unused: Paths) -> PyTree:
        return {COUNT: state[COUNT] + 1, LAGS: lags.plus(unused)} | dict(zip(self.slots, slots, strict=True))

    def direction(self, state: PyTree, params: PyTree, context: Context, *, at_rate: bool) -> PyTree:
        directions = self.directions(state, params, context)
        return times(rate_at(self.lr, read_count(state[COUNT])), directions) if at_rate else directions

    def torch_options(self) -> dict[str, Any]:
        """The options as torch's parameter group lists them."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        if self.torch_class is None:
            return options
        _, *theirs = inspect.signature(self.torch_class).parameters.values()
        return {option.name: options.get(option.name, option.default) for option in theirs}

    def torch_scalars(self, count: int) -> dict[str, float]:
        """What else torch keeps for each parameter, which follows from the count."""
        return {}


def no_lags(params: PyTree) -> Lags:
    is_local = isinstance(params, Sharded) and params.layout.size("pipe") > 1
    return Lags(tuple(sorted(paths_of(params))), is_local).holding()


def _number(option: Any) -> Any:
    """torch.optim also takes options as tensors."""
    is_number = isinstance(option, Tensor) and option.numel() == 1 and not option.requires_grad
    return option.item() if is_number else option
