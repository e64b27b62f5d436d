"""Plain tensors in place of a module's weights, for code that the compiler traces."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from purescale.comm.scope import refuse
from purescale.modules.lazy import UnitWeight
from purescale.modules.tables import LazyTable
from purescale.modules.weights import Weight, attributes_of, value_of
from purescale.modules.writes import WROTE_WEIGHT, require_unchanged
from purescale.spmd.tensor import local_of, with_local
from purescale.trees.outline import join
from purescale.trees.private import PARAMETERS, current_saved_tensor_hooks, never_compile, write_count


class PlainWeights:
    """The weights of a module and its descendants."""

    def __init__(self, module: nn.Module) -> None:
        self._states = {path: vars(part) for path, part in module.named_modules() if vars(part)[PARAMETERS]}
        self._tables = {path: state[PARAMETERS] for path, state in self._states.items()}
        for table in self._tables.values():
            if type(table) is LazyTable and not table.is_bare:
                table.fill()
        self._weights = {
            join(path, name): weight
            for path, table in self._tables.items()
            for name, weight in dict.items(table)
            if weight is not None and weight.layout == torch.strided
        }
        self._wholes = {id(weight): value_of(weight) for weight in self._weights.values()}
        self._values = {key: local_of(x) for key, x in self._wholes.items()}
        self._lazy = {key: x for key, x in self._values.items() if isinstance(x, UnitWeight)}
        self._units = dict.fromkeys(x.place()[0] for x in self._lazy.values())
        self.is_split = any(map(is_not, self._wholes.values(), self._values.values()))
        self.is_training, self.was_written = module.training, False

    @property
    def spans_units(self) -> bool:
        """Whether they are gathered at different times, or some are another stage's."""
        return len(self._units) > 1 or None in self._units

    @property
    def tables(self) -> list[dict[str, Any]]:
        return [state[PARAMETERS] for state in self._states.values()]

    @contextmanager
    def lent(self, owner: str, *, may_write: bool) -> Iterator[None]:
        """Their units are gathered in here. What autograd saves of them is gathered again in backward."""
        with ExitStack() as stack:
            for unit in filter(None, self._units):
                stack.enter_context(unit)
            for table in self._tables.values():
                if isinstance(table, LazyTable):
                    table.arrive()
            plain = dict(zip(self._values, _as_plain(*self._values.values()), strict=True))
            if self._lazy and torch.is_grad_enabled():
                sources = {_storage_of(plain[key]): x for key, x in self._lazy.items()}
                hooks = current_saved_tensor_hooks() or (_keep, _kept)
                stack.enter_context(saved_tensors_hooks(partial(_pack, sources, *hooks), _unpack))
            # A `Weight` would copy on a write, but here nothing sees one through `.data`.
            before = {key: x.detach().clone() for key, x in plain.items()} if may_write else {}
            shown = {key: with_local(self._wholes[key], x) for key, x in plain.items()}
            for weight in self._weights.values():
                if isinstance(weight, Weight):
                    vars(shown[id(weight)]).update(attributes_of(weight))
            lent = {}
            for path, table in self._tables.items():
                lent[path] = {name: shown.get(id(x), x) for name, x in dict.items(table)}
                self._states[path][PARAMETERS] = getattr(table, "filled_class", type(table))(lent[path])
            try:
                yield
            finally:
                for path, table in self._tables.items():
                    for name, x in dict.items(self._states[path][PARAMETERS]):
                        if x is not lent[path].get(name):  # The module set it, and the call will look here.
                            table[name] = x
                    self._states[path][PARAMETERS] = table
        self.was_written = any(map(write_count, plain.values()))
        for path, weight in self._weights.items() if may_write or self.was_written else ():
            problem, after = WROTE_WEIGHT.format(join(owner, path)), plain[id(weight)]
            if may_write:
                changed = after.detach().clone()
                after.data.copy_(before[id(weight)])
                require_unchanged(before[id(weight)], changed, problem, may_wait=not self.was_written)
            elif write_count(after):
                refuse(problem)


class _AsPlain(torch.autograd.Function):
    """Tensors in the weights' memory, which count their own writes."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        plain = tuple((x.gathered() if isinstance(x, UnitWeight) else x).data for x in weights)
        ctx.mark_non_differentiable(*(y for x, y in zip(weights, plain, strict=True) if not x.requires_grad))
        return plain

    @staticmethod
    def backward(_: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


def _as_plain(*weights: Tensor) -> tuple[Tensor, ...]:
    return _AsPlain.apply(*weights) if weights else ()  # type: ignore[no-untyped-call]


def _storage_of(x: Tensor) -> object:
    has_storage = type(x) is Tensor and x.layout == torch.strided
    return (x.untyped_storage().data_ptr(), x.dtype) if has_storage else None


def _pack(sources: Mapping[object, UnitWeight], pack: Any, unpack: Any, x: Tensor) -> Callable[[], Tensor]:
    """A view of a gathered unit would keep it, so only its place is saved."""
    if (weight := sources.get(_storage_of(x))) is not None:
        return partial(_view_of, weight, x.shape, x.stride(), x.storage_offset())
    return partial(unpack, pack(x))


def _unpack(read: Callable[[], Tensor]) -> Tensor:
    return read()


def _view_of(weight: UnitWeight, *place: Any) -> Tensor:
    return weight.gathered().as_strided(*place)


def _keep(x: Tensor) -> tuple[Tensor, int]:
    alias = x.detach()  # That of a split value has a count of its own.
    return alias, write_count(alias)


def _kept(saved: tuple[Tensor, int]) -> Tensor:
    """Under hooks, autograd leaves this check out."""
    if write_count(saved[0]) != saved[1]:
        raise RuntimeError(
            "a tensor that a compiled module saved for backward was modified by an inplace operation"
        )
    return saved[0]


never_compile(_pack)
never_compile(_unpack)
