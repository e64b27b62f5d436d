"""From an operation's signature to the shardings of its operands and its result.

A signature is written as for einsum, as in "...i,oi,+o->...o". The operation can run on parts of any one
letter, and gives a partial sum if the result lacks it. `*` is a dim that it needs whole, and `+` marks an
operand that is added to the sum.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    even_cut,
    own_ranges,
    packed,
    serves_all,
    unpacked,
    with_axis,
)
from purescale.spmd.tensor import Part, mesh_of, part_of, value_of_part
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


class _Operand(NamedTuple):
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
    """One call, on parts. It `fits` unless the sizes contradict the signature. Operands may be None."""

    def __init__(
        self, func: Any, signature: str, operands: Sequence[Any], policy: Policy | None = None
    ) -> None:
        self._func, self.mesh = func, mesh_of(operands)
        self._parts = [None if x is None else part_of(x, self.mesh) for x in operands]
        records = torch.is_grad_enabled()
        facts = [
            x and (x.shape, x.sharding, x.is_weight, records and x.local.requires_grad) for x in self._parts
        ]
        choice = _choose(self.mesh.grid, signature, tuple(facts), policy)
        self.fits = choice is not None
        self.cuts, self.targets, self.outputs, self._sizes = choice or _Decision((), [], [], {})

    def locals(self, *, autocasts: bool = False) -> list[Any]:
        """The operands' parts. What autocast would round anyway is rounded before it is sent."""
        return [x and self._local(x, to, autocasts) for x, to in zip(self._parts, self.targets, strict=True)]

    def _local(self, x: Part, target: Sharding, autocasts: bool) -> Tensor:
        if target == x.sharding:
            return x.local
        if x.is_weight and any(
            isinstance(a, Cut) and a != b for a, b in zip(x.sharding, target, strict=True)
        ):
            note_gather(self._func, x)
        kind = x.local.device.type
        rounds = autocasts and x.local.dtype == torch.float32 and torch.is_autocast_enabled(kind)
        return x.to(target, torch.get_autocast_dtype(kind) if rounds and not x.is_weight else None)

    def axes_along(self, letter: str) -> list[int]:
        return [axis for axis, x in enumerate(self.cuts) if isinstance(x, Cut) and x.dim == ord(letter)]

    def own(self, letter: str) -> tuple[range, ...]:
        """This rank's indices along a letter."""
        return own_ranges(self.mesh.grid, self.cuts, ord(letter), self._sizes[letter])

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
            pairs = zip(first.sharding, result.sharding, strict=True)
            back = tuple(
                old if _is_leading(old, first) and isinstance(new, Cut) else new for old, new in pairs
            )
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


def _is_leading(cut: AxisSharding, x: Part) -> bool:
    return isinstance(cut, Cut) and cut.dim < len(x.shape) - 1


@cached
def _placed(cuts: Sharding, letters: str) -> Sharding:
    return tuple(
        x
        if not isinstance(x, Cut)
        else Cut(letters.index(chr(x.dim)), x.owners)
        if chr(x.dim) in letters
        else PARTIAL
        for x in cuts
    )


@cached
def _choose(grid: Grid, signature: str, facts: tuple[Any, ...], policy: Policy | None) -> _Decision | None:
    """All ranks come to the same choice, since it reads nothing of one rank's part."""
    given, policy = [x and _Operand(*x) for x in facts], policy or Policy()
    inputs, _, results = signature.partition("->")
    texts = inputs.split(",")
    if len(texts) < len(given):
        return None
    operands = [
        (_spelt(text.lstrip("+"), len(x.shape)), x) for text, x in zip(texts, given, strict=False) if x
    ]
    if any(len(letters) != len(x.shape) for letters, x in operands):
        return None
    batch = "".join(sorted({x for letters, _ in operands for x in letters if x in _BATCH_LETTERS}))
    outputs = results.replace("...", batch).split(",")
    found: dict[str, set[int]] = {}
    for letters, x in operands:
        for letter, size in zip(letters, x.shape, strict=True):
            found.setdefault(letter, set()).add(size)
    found.pop("*", None)
    sizes, units = {}, {}
    for letter, seen in found.items():
        seen = (seen - {1} or seen) if letter in outputs[0] else seen
        if 0 in seen or (len(seen) > 1 and (letter not in policy.grouped or max(seen) % min(seen))):
            return None
        sizes[letter], units[letter] = max(seen), max(seen) // math.gcd(*seen)
    # A dim that is broadcast has no letter.
    operands = [
        ("".join("*" if size == 1 else letter for letter, size in zip(letters, x.shape, strict=True)), x)
        for letters, x in operands
    ]
    chooser = _Chooser(grid, operands, outputs[0], sizes, units, policy)
    cuts, rest = chooser.cuts(), iter(operands)
    targets = [
        _target(cuts, *next(rest), text[:1] == "+", outputs[0]) if x else ()
        for text, x in zip(texts, given, strict=False)
    ]
    return _Decision(cuts, targets, outputs, sizes)


def _spelt(text: str, dims: int) -> str:
    """Batch dims are matched from the right, as in broadcasting."""
    return text.replace("...", _BATCH_LETTERS[len(_BATCH_LETTERS) - max(dims - len(text) + 3, 0) :])


def _target(cuts: Sharding, letters: str, x: _Operand, is_added: bool, output: str) -> Sharding:
    def along(cut: AxisSharding) -> AxisSharding:
        if not isinstance(cut, Cut):
            return cut
        if (dim := letters.find(chr(cut.dim))) < 0:
            return PARTIAL if is_added and chr(cut.dim) not in output else COPY
        owners = unpacked(cut.owners)
        return Cut(dim, packed(owners[:: len(owners) // x.shape[dim]]))

    return tuple(map(along, cuts))


class _Chooser(NamedTuple):
    grid: Grid
    operands: list[tuple[str, _Operand]]
    output: str
    sizes: dict[str, int]
    units: dict[str, int]
    policy: Policy

    def cuts(self) -> Sharding:
        """Each axis keeps an operand's cut if it can. A new cut is made within those that are kept."""
        cuts: Sharding = (COPY,) * len(self.grid.names)
        if self.policy.in_place:
            letters, x = self.operands[0]
            return tuple(Cut(ord(letters[y.dim]), y.owners) if isinstance(y, Cut) else y for y in x.sharding)
        for find in (self._kept, self._new):
            for axis in range(len(cuts)):
                if cuts[axis] == COPY and (cut := find(cuts, axis)):
                    cuts = with_axis(cuts, axis, cut)
        is_plain = [
            any(x.has_gradient and x.sharding[axis] == WHOLE for _, x in self.operands)
            for axis in range(len(cuts))
        ]
        return tuple(
            WHOLE if cut == COPY and plain else cut for cut, plain in zip(cuts, is_plain, strict=True)
        )

    def _kept(self, cuts: Sharding, axis: int) -> Cut | None:
        """Weights stay where they are, and else the largest operand does."""
        has_partial = any(x.sharding[axis] == PARTIAL for _, x in self.operands)
        for letters, x in sorted(self.operands, key=lambda y: (not y[1].is_weight, -math.prod(y[1].shape))):
            if not isinstance(own := x.sharding[axis], Cut) or (letter := letters[own.dim]) == "*":
                continue
            if has_partial and not x.is_weight and letter == self.output[-1:]:
                continue  # A residual stream is best cut along the sequence.
            owners = unpacked(own.owners).repeat(self.sizes[letter] // x.shape[own.dim])
            groups, cut = owners.reshape(-1, self.units[letter]), Cut(ord(letter), packed(owners))
            if (groups == groups[:, :1]).all() and serves_all(self.grid, with_axis(cuts, axis, cut), cut.dim):
                return cut
        return None

    def _new(self, cuts: Sharding, axis: int) -> Cut | None:
        """For an operand that must move anyway: a reduce-scatter or an all-to-all keeps it split."""
        moving = [letters for letters, x in self.operands if x.sharding[axis] not in (WHOLE, COPY)]
        if not moving and self.policy.starts and self.grid.names[axis] == "context":
            moving = [letters for letters, x in self.operands if not x.is_weight]
        leading, dim = self.output[:-1], self.grid.sequence_dim
        sequence = leading[dim] if -len(leading) <= dim < len(leading) else ""
        letters = self.policy.prefers or sorted(leading, key=lambda x: (x != sequence, -self.sizes.get(x, 0)))
        for letter in letters:
            if letter != "*" and any(letter in own for own in moving):
                size, unit = self.sizes[letter], self.units[letter]
                if cut := even_cut(self.grid, cuts, axis, ord(letter), size, unit):
                    return cut
        return None


def on_parts(
    func: Any, signature: str, args: Sequence[Any], kwargs: dict[str, Any], policy: Policy | None = None
) -> tuple[LocalCall, Callable[..., Any]]:
    """For a signature of the tensors among the arguments, in order. The function makes the local call."""
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    operation = LocalCall(func, signature, operands, policy)

    def call(draws: bool = False) -> Any:
        parts, fn = iter(operation.locals()), operation.drawing(func) if draws else func
        own = [next(parts) if isinstance(x, Tensor) else x for x in args]
        return fn(*own, **{name: next(parts) if isinstance(x, Tensor) else x for name, x in kwargs.items()})

    return operation, call
