"""From an operation's signature to the shardings of its operands and its result.

A signature is written as for einsum, as in "...i,oi,+o->...o". The operation can run on parts of any one
letter, and gives a partial sum if the result lacks it. `*` is a dim that it needs whole, and `+` marks an
operand that is added to the sum.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purescale.layout.axes import SEQUENCE_AXES
from purescale.layout.split import Shape
from purescale.spmd.report import note_gather
from purescale.spmd.resharding import opaque
from purescale.spmd.shardings import (
    COPY,
    PARTIAL,
    WHOLE,
    AxisSharding,
    Cut,
    Grid,
    Sharding,
    cached,
    with_axis,
)
from purescale.spmd.tensor import NoRule, Part, mesh_of, part_of, value_of_part
from purescale.trees.generators import ambient_generators, fold_key, forked
from purescale.trees.outline import tensors_in

_BATCH_LETTERS = "".join(map(chr, range(0x100, 0x140)))  # For `...`.


class Policy(NamedTuple):
    """What a rule may ask for besides its signature."""

    starts: bool = False
    """Cut whole inputs along the context axis. That is how a batch comes to be split."""
    prefers: str = ""
    """The only letters along which to make a new cut. By default that is the sequence, or the longest dim."""
    grouped: str = ""
    """Letters whose size in one operand may be a multiple of that in another, as with grouped heads."""
    in_place: bool = False
    """Keep the first operand as it is."""


_USUAL = Policy()


@dataclass
class _Operand:
    letters: str
    is_added: bool
    shape: Shape
    sharding: Sharding
    is_weight: bool
    has_gradient: bool


class _Decision(NamedTuple):
    cuts: Sharding
    """The `dim` of each is a letter's code."""
    targets: list[Sharding]
    outputs: list[str]
    sizes: dict[str, int]


class LocalCall:
    """One call, on parts. Operands may be None. There is `NoRule` if the sizes contradict the signature."""

    def __init__(self, func: Any, signature: str, operands: Sequence[Any], policy: Policy = _USUAL) -> None:
        self._func, self.mesh, records = func, mesh_of(operands), torch.is_grad_enabled()
        self._parts = parts = [None if x is None else part_of(x, self.mesh) for x in operands]
        facts = [x and (x.shape, x.sharding, x.is_weight, records and x.local.requires_grad) for x in parts]
        self.cuts, self.targets, self.outputs, self._sizes = _choose(
            self.mesh.grid, signature, policy, *facts
        )

    def locals(self, *, autocasts: bool = False) -> list[Any]:
        """The operands' parts. What autocast would round anyway is rounded before it is sent."""
        return [x and self._local(x, to, autocasts) for x, to in zip(self._parts, self.targets, strict=True)]

    def _local(self, x: Part, target: Sharding, autocasts: bool) -> Tensor:
        if target == x.sharding:
            return x.local
        if x.is_weight:
            if any(isinstance(old, Cut) and old != new for old, new in zip(x.sharding, target, strict=True)):
                note_gather(self._func, x)
            return x.to(target)
        kind = x.local.device.type
        rounds = autocasts and x.local.dtype == torch.float32 and torch.is_autocast_enabled(kind)
        return x.to(target, torch.get_autocast_dtype(kind) if rounds else None)

    def run(self, args: Sequence[Any], kwargs: dict[str, Any], *, draws: bool = False) -> Any:
        """Make the local call. The tensors among the arguments are the operands, in order."""
        parts, fn = iter(self.locals()), self.drawing(self._func) if draws else self._func
        own = [next(parts) if isinstance(x, Tensor) else x for x in args]
        return fn(*own, **{name: next(parts) if isinstance(x, Tensor) else x for name, x in kwargs.items()})

    def axes_along(self, letter: str) -> list[int]:
        return [axis for axis, x in enumerate(self.cuts) if isinstance(x, Cut) and x.dim == ord(letter)]

    def own(self, letter: str) -> tuple[range, ...]:
        """This rank's indices along a letter."""
        return self.mesh.grid.own_ranges(self.cuts, ord(letter), self._sizes[letter])

    def drawing(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, such that parts draw different numbers, and copies the same."""
        pairs = zip(self.cuts, self.mesh.grid.ranks, strict=True)
        return partial(_drawn, fn, [rank if isinstance(x, Cut) else 0 for x, rank in pairs])

    def part(self, local: Tensor, letters: str | None = None) -> Part:
        """A result, whose dims have these letters; by default those of the signature's first."""
        letters = self.outputs[0] if letters is None else letters
        shape = tuple(map(self._sizes.get, letters, local.shape))
        is_weight = not [x for x in self._parts if x and x.shape and not x.is_weight]
        return Part(local, self.mesh, _placed(self.cuts, letters), shape, is_weight=is_weight)

    def result(self, local: Tensor, letters: str | None = None) -> Tensor:
        return value_of_part(self.part(local, letters))

    def result_like_first(self, local: Tensor, letters: str | None = None) -> Tensor:
        """The result, cut again as the first operand was: after attention, by positions and not by heads."""
        result, first = self.part(local, letters), next(filter(None, self._parts))
        if result.shape[:-1] == first.shape[:-1]:
            back = result.sharding
            for axis, old in enumerate(first.sharding):
                if isinstance(old, Cut) and old.dim < len(first.shape) - 1 and isinstance(back[axis], Cut):
                    back = with_axis(back, axis, old)
            result = Part(result.to(back), self.mesh, back, result.shape)
        return value_of_part(result)


@opaque
def _drawn(fn: Callable[..., Any], places: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """The ambient generators move alike on all ranks, whatever the sizes of their parts."""
    device = tensors_in((args, kwargs))[0].device
    generators = [x for x in ambient_generators(device) if x.library == "torch"]
    key = fold_key(generators[0].draw(), *places)
    with forked(generators):
        generators[-1].seed(key)
        return fn(*args, **kwargs)


@cached
def _placed(cuts: Sharding, letters: str) -> Sharding:
    """The sharding of a value with these letters. If it lacks an axis's letter, it is a partial sum."""
    dims = {ord(letter): letters.index(letter) for letter in letters}
    return tuple(
        (Cut(dims[x.dim], x.packed) if x.dim in dims else PARTIAL) if isinstance(x, Cut) else x for x in cuts
    )


@cached
def _choose(grid: Grid, signature: str, policy: Policy, *facts: Any) -> _Decision:
    """All ranks come to the same choice, since it reads nothing of one rank's part."""
    inputs, _, results = signature.partition("->")
    if len(terms := inputs.split(",")) < len(facts):
        raise NoRule
    operands = [_operand(term, *x) for term, x in zip(terms, facts, strict=False) if x]
    batch = "".join(sorted({letter for x in operands for letter in x.letters if letter in _BATCH_LETTERS}))
    outputs, found = results.replace("...", batch).split(","), defaultdict[str, set[int]](set)
    for x in operands:
        for letter, size in zip(x.letters, x.shape, strict=True):
            found[letter].add(size)
    found.pop("*", None)
    sizes, units = {}, {}
    for letter, seen in found.items():
        seen = (seen - {1} or seen) if letter in outputs[0] else seen
        if len(seen) > 1 and (letter not in policy.grouped or 0 in seen or max(seen) % min(seen)):
            raise NoRule
        sizes[letter], units[letter] = max(seen), max(seen) // (math.gcd(*seen) or 1)
    # A dim that is broadcast or empty has no letter. A rank with no rows so reads weights as its peers do.
    for x in operands:
        x.letters = "".join("*" if n <= 1 else letter for letter, n in zip(x.letters, x.shape, strict=True))
    cuts = _Chooser(grid, operands, outputs[0], sizes, units, policy).cuts()
    targets = (_target(cuts, x, outputs[0]) for x in operands)
    return _Decision(cuts, [next(targets) if x else () for x in facts], outputs, sizes)


def _operand(term: str, shape: Shape, *rest: Any) -> _Operand:
    """Batch dims are matched from the right, as in broadcasting."""
    letters = term.lstrip("+")
    letters = letters.replace("...", _BATCH_LETTERS[len(_BATCH_LETTERS) - (len(shape) - len(letters) + 3) :])
    if len(letters) != len(shape):
        raise NoRule
    return _Operand(letters, term.startswith("+"), shape, *rest)


def _target(cuts: Sharding, x: _Operand, output: str) -> Sharding:
    def along(cut: AxisSharding) -> AxisSharding:
        if not isinstance(cut, Cut):
            return cut
        if (dim := x.letters.find(chr(cut.dim))) < 0:
            return PARTIAL if x.is_added and chr(cut.dim) not in output else COPY
        return Cut.of(dim, cut.owners[:: len(cut.owners) // x.shape[dim]])

    return tuple(map(along, cuts))


class _Chooser(NamedTuple):
    grid: Grid
    operands: list[_Operand]
    output: str
    sizes: dict[str, int]
    units: dict[str, int]
    policy: Policy

    def cuts(self) -> Sharding:
        """Each axis keeps an operand's cut if it can. A new cut is made within those that are kept."""
        cuts: Sharding = (COPY,) * len(self.grid.names)
        if self.policy.in_place:
            x = self.operands[0]
            return tuple(
                Cut(ord(x.letters[y.dim]), y.packed) if isinstance(y, Cut) else y for y in x.sharding
            )
        for find, axis in product((self._kept, self._new), range(len(cuts))):
            if cuts[axis] == COPY and (cut := find(cuts, axis)):
                cuts = with_axis(cuts, axis, cut)
        for x, axis in product(self.operands, range(len(cuts))):
            if cuts[axis] == COPY and x.has_gradient and x.sharding[axis] == WHOLE:
                cuts = with_axis(cuts, axis, WHOLE)
        return cuts

    def _kept(self, cuts: Sharding, axis: int) -> Cut | None:
        """Weights stay where they are, and else the largest operand does."""
        has_partial = any(x.sharding[axis] == PARTIAL for x in self.operands)
        for x in sorted(self.operands, key=lambda x: (not x.is_weight, -math.prod(x.shape))):
            if not isinstance(own := x.sharding[axis], Cut) or (letter := x.letters[own.dim]) == "*":
                continue
            if has_partial and not x.is_weight and letter == self.output[-1:]:
                continue  # A residual stream is best cut along the sequence.
            owners = own.owners.repeat(self.sizes[letter] // x.shape[own.dim])
            groups, cut = owners.reshape(-1, self.units[letter]), Cut.of(ord(letter), owners)
            if (groups == groups[:, :1]).all() and self.grid.serves_all(with_axis(cuts, axis, cut), cut.dim):
                return cut
        return None

    def _new(self, cuts: Sharding, axis: int) -> Cut | None:
        """For an operand that must move anyway: a reduce-scatter or an all-to-all keeps it split."""
        moving = [x.letters for x in self.operands if x.sharding[axis] not in (WHOLE, COPY)]
        if not moving and self.policy.starts and self.grid.names[axis] in SEQUENCE_AXES:
            moving = [x.letters for x in self.operands if not x.is_weight]
        leading, dim = self.output[:-1], self.grid.sequence_dim
        sequence = leading[dim] if -len(leading) <= dim < len(leading) else ""
        letters = self.policy.prefers or sorted(leading, key=lambda x: (x != sequence, -self.sizes.get(x, 0)))
        for letter in letters:
            if letter != "*" and any(letter in own for own in moving):
                size, unit = self.sizes[letter], self.units[letter]
                if cut := self.grid.even_cut(cuts, axis, ord(letter), size, unit):
                    return cut
        return None
