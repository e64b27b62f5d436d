"""Running operators without their kernels, while counting the memory and the work that they would take."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from purescale.planning.memory import AddressSpace, MemoryAccount
from purescale.planning.private import composite_kernel, touches_tensors
from purescale.planning.reads import ReadGuard
from purescale.planning.shapes import FILLED, Inferred, Output, described, infer, mapped
from purescale.trees.dry import SMALL_BYTES, allocation_of, has_values, lose_values
from purescale.trees.private import OperatorMode, as_plain_tensors, never_compile

_aten = torch.ops.aten
_KNOWN_ELEMENTS = 1 << 22
"""Positions and masks up to this size are computed, as models read them to choose their paths."""
_BLANK = {_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided}
_BLANK |= {_aten.zeros, _aten.zeros_like, _aten.new_zeros}


class _Traits(NamedTuple):
    composite: Callable[..., Any] | None
    needs_no_kernel: bool
    is_blank: bool
    is_filled: bool
    is_random: bool
    may_read: bool
    """Whether the host may need its inputs' values, for a number or for a shape."""


@cache
def traits_of(operator: Any) -> _Traits:
    tags = set(operator.tags)
    is_view = operator.is_view or Tag.inplace_view in tags or operator is _aten._unsafe_view.default
    may_read = not tags.isdisjoint([Tag.data_dependent_output, Tag.dynamic_output_shape])
    needs_no_kernel = (is_view or not touches_tensors(operator)) and not may_read
    kinds = operator.overloadpacket in _BLANK, operator.overloadpacket in FILLED
    is_random = Tag.nondeterministic_seeded in tags
    return _Traits(composite_kernel(operator), needs_no_kernel, *kinds, is_random, may_read)


class DryOperators(OperatorMode):
    """Only small operations run. The others give tensors of the right shapes, on memory with no pages."""

    def __init__(self, guard: ReadGuard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory, self.flops = MemoryAccount(), 0
        self._guard, self._addresses = guard, AddressSpace()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # A lazy weight gathers its unit, and comes back as a plain tensor.
        traits, kwargs = traits_of(operator), kwargs or {}
        if traits.composite is not None:
            with self:
                return traits.composite(*args, **kwargs)
        with as_plain_tensors():
            if not traits.needs_no_kernel:
                return self._run(operator, traits, args, kwargs)
            if operator is _aten.lift_fresh.default:
                self._note_new(True, args[0])
            return operator(*args, **kwargs)

    def _run(self, operator: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        device, tensors = kwargs.get("device"), list[Tensor]()
        if device is not None and device.type not in ("cpu", "meta"):
            raise ValueError(f"a dry run has no {device.type} device: put tensors on backend.device")
        arguments = described([*args, *kwargs.values()], tensors)
        if (device is not None and device.type == "meta") or any(map(_has_no_memory, tensors)):
            return operator(*args, **kwargs)
        is_known, largest = True, 0
        for x in () if traits.is_filled else tensors:
            is_known = is_known and has_values(x) and not x.requires_grad
            largest = max(largest, x.untyped_storage().nbytes())
        try:
            inferred = infer(operator, tuple(kwargs), arguments, torch.get_default_dtype())
        except Exception as error:
            if traits.may_read and not is_known:
                self._guard.refuse_users_read(operator)
                if operator in (_aten.equal.default, _aten.allclose.default) and largest > SMALL_BYTES:
                    return True  # As it would be of zeros, without touching all their pages.
            elif not traits.may_read and largest > SMALL_BYTES:
                error.add_note(f"A dry run takes the shapes of {operator} from its kernel for meta tensors.")
                raise
        else:
            self.flops += inferred.flops
            # Random arrays are weights or data. Tokens, and the one number that may drop a layer, will do.
            is_known &= not (traits.is_random and inferred.is_floating and inferred.largest_result > 1)
            may_be_mask = not inferred.is_floating or (inferred.is_by_position and not inferred.flops)
            is_needed = is_known and may_be_mask and inferred.largest_result <= _KNOWN_ELEMENTS
            limit = 8 * _KNOWN_ELEMENTS if is_needed else SMALL_BYTES
            written = [tensors[place] for place in inferred.written]
            is_callers = any(x.numel() and allocation_of(x.untyped_storage()) is None for x in written)
            if traits.is_blank or is_callers or max(largest, inferred.largest) > limit:
                return self._without_kernel(inferred, tensors, is_known=traits.is_blank)
            for x in () if is_known else written:
                lose_values(x)
        result = operator(*args, **kwargs)
        mapped(lambda x: self._note_new(is_known, x), result, Tensor)
        return result

    def _without_kernel(self, inferred: Inferred, tensors: list[Tensor], *, is_known: bool) -> Any:
        for place, like in inferred.written.items():
            if (target := tensors[place]).shape != like.shape:  # An `out=` that the kernel would resize.
                memory = self._addresses.zeros(like, torch.Size(like.shape).numel() * target.itemsize)
                target.set_(memory.untyped_storage(), 0, like.shape, like.strides)
                self._note_new(False, target)
            lose_values(target)
        for like, nbytes in inferred.outputs:
            tensors.append(self._addresses.zeros(like, nbytes))
            self.memory.add(tensors[-1].untyped_storage(), is_known)
        return mapped(lambda output: tensors[output.place], inferred.result, Output)

    def _note_new(self, is_known: bool, x: Tensor) -> None:
        if not _has_no_memory(x):
            self.memory.add(x.untyped_storage(), is_known)


never_compile(DryOperators.__torch_dispatch__)


def _has_no_memory(x: Tensor) -> bool:
    """Or none in one piece. Operations on these run as they are, and are not counted."""
    return not x.is_cpu or x.layout != torch.strided or x.is_nested
