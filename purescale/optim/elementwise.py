"""Running an elementwise optimizer: traced, on a fused kernel, or in pieces that stay in the cache."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from purescale.optim import private, rates
from purescale.optim.built_in import BuiltIn
from purescale.optim.rates import Scalar, rate_at
from purescale.optim.recording import is_recording
from purescale.optim.transform import Context, Paths, Updated, Updates
from purescale.optim.trees import leaves_of
from purescale.optim.unused import runs
from purescale.trees.devices import to_device
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree
from purescale.trees.private import is_transformed

Row: TypeAlias = Sequence[Tensor]
"""Tensors of one shape that are worked on together: a parameter, its gradient and its slots."""
Column: TypeAlias = Sequence[Tensor]
"""What one kernel is given of many rows: their parameters, their gradients or one of their slots."""
_Lag: TypeAlias = int | str | None
"""How far a parameter's count is behind; its path, if only a GPU knows that; None if it is unused."""

_CPU_PIECE = 1 << 17  # Elements for each thread: a row of them and its temporaries stay in the cache.
_DEVICE_PIECE = 1 << 25  # On an accelerator, pieces only bound the temporaries.
_FUSED_PIECE = 1 << 30  # Some versions of CUDA's kernel for SGD count elements in 32 bits.
_FUSED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Scalars(NamedTuple):
    """The scalars of one update. Each is a Python number wherever the host can read it."""

    done: Scalar
    """The updates before this one."""
    lr: Scalar
    when: Tensor | None = None
    grad_scale: Tensor | None = None
    """What a fused kernel divides the gradients by. It writes them back."""

    def to(self, device: torch.device) -> "Scalars":
        if is_recording():  # An upload in a graph would wait, and the formula takes the host's scalars.
            return self
        return Scalars._make([to_device(x, device) if isinstance(x, Tensor) else x for x in self])

    def for_kernel(self) -> dict[str, Any]:
        """The fused kernels read each tensor among these as a float32 on the parameters' device."""
        lr = self.lr.float() if isinstance(self.lr, Tensor) else self.lr
        found_inf = None if self.when is None else (~self.when).float()
        return {"lr": lr, "grad_scale": self.grad_scale, "found_inf": found_inf}


@dataclass(frozen=True, eq=False)
class Elementwise(BuiltIn):
    """An optimizer that treats every element alike, so that any slice of a flat buffer will do.

    `formula` defines it. `kernel_` does the same in place, and is used wherever it can be.
    """

    maximize: bool
    decoupled_weight_decay: bool

    fused = False
    """Whether `kernel_` is one kernel, which also maximizes, decays, and heeds `when` and `grad_scale`."""

    def formula(self, grad: Tensor, slots: Row, done: Scalar) -> tuple[Tensor, Row]:
        """The step for each unit of rate and the new slots, differentiably."""
        raise NotImplementedError

    def kernel_(self, params: Column, grads: Column, slots: Sequence[Column], scalars: Scalars) -> None:
        """Update contiguous tensors of one device and type. By default, by the formula."""
        for row in zip(params, grads, *slots, strict=True):
            param, *rest = map(_widened, row)
            update, *values = self._formula_on([param, *rest], scalars)
            for old, new in zip((row[0], *row[2:]), (param + update, *values), strict=True):
                old.copy_(new if scalars.when is None else torch.where(scalars.when, new.to(old.dtype), old))

    def has_kernel(self, like: Tensor, scalars: Scalars) -> bool:
        """Whether a `kernel_` of its own serves such tensors."""
        # The kernels' scalars on the device are float32, which would cost float64 its digits.
        loses_digits = like.dtype == torch.float64 and any(isinstance(x, Tensor) for x in scalars)
        has_kernels = (like.is_cpu or like.is_cuda) and like.dtype in _FUSED_TYPES and not loses_digits
        is_own = type(self).kernel_ is not Elementwise.kernel_
        return is_own and has_kernels and (self.fused or (scalars.when is None and like.itemsize >= 4))

    def direction_of(self, slots: Row, count: Scalar) -> Tensor:
        """The direction of one tensor."""
        return slots[self.slots.index("momentum_buffer")].clone()

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        count, lags, slots = self.read(state, params)
        lr, unused = rate_at(self.lr, count), context.unused
        if context.writes is not None:
            lr = float(lr) if isinstance(lr, Tensor) and rates.on_host(lr) else lr
            if grads.scale is not None and rates.on_host(grads.scale) and grads.scale == 1:
                grads = grads._replace(scale=None)
            # The kernels read raw memory, and autograd may have left a sign to be applied later.
            plain = [grad.contiguous().resolve_neg() for grad in leaves_of(grads.tree)]
            alike = defaultdict(list)
            for row, lag in chain.from_iterable(_rows([params, plain, *slots], lags, unused)):
                if lag is not None and row[0].numel():
                    alike[lag, row[0].device, row[0].dtype].append(row)
            for (lag, device, _), same in alike.items():
                scalars = Scalars(_less(count, lags, lag), lr, context.when).to(device)
                context.writes.append(partial(self._run_, same, scalars, grads))
            return Updates(None), self.next_state(state, lags, slots, unused)

        def move(row: Row, lag: _Lag) -> Row:
            if lag is None:
                return [torch.zeros_like(row[0]), *row[2:]]
            return self._formula_on(row, Scalars(_less(count, lags, lag), lr).to(row[0].device))

        rows = _rows([params, grads.clipped(), *slots], lags, unused)
        moved = [[*map(_joined, zip(*starmap(move, cut), strict=True))] for cut in rows]
        treespec = optree.tree_structure(params)
        updates, *slots = (treespec.unflatten(row[i] for row in moved) for i in range(1 + len(slots)))
        return Updates(updates), self.next_state(state, lags, slots, unused)

    def directions(self, state: PyTree, params: PyTree, context: Context) -> PyTree:
        count, lags, slots = self.read(state, params)
        cuts = ([self._along(row, _less(count, lags, lag)) for row, lag in x] for x in _rows(slots, lags))
        return optree.tree_structure(params).unflatten(map(_joined, cuts))

    def predict_(self, out: PyTree, state: PyTree, params: PyTree, steps: float) -> None:
        """Write into `out` what `params` would be after so many more moves, with no large temporary."""
        count, lags, slots = self.read(state, params)
        distance = steps * rate_at(self.lr, count)
        for row, lag in chain.from_iterable(_rows([out, params, *slots], lags)):
            pieces = (_pieces(x.contiguous(), _piece_size(x)) for x in row)
            for weight, param, *piece in zip(*pieces, strict=True):
                torch.sub(param, self._along(piece, _less(count, lags, lag)) * distance, out=weight)

    def _run_(self, rows: list[Row], scalars: Scalars, given: Updates) -> None:
        """Clip and update rows of one count, device and type, as many elements at a time as is fastest."""
        rows = [[*map(_widened, row)] for row in rows] if rows[0][0].is_complex() else rows
        like = rows[0][0]
        has_kernel = self.has_kernel(like, scalars)
        scale, limit = None if given.scale is None else given.scale.to(like.device), given.limit
        in_one_pass = has_kernel and self.fused and limit is None
        # The kernel divides by a float32, and writes the gradients back. It does so for gradients that must
        # be copied too: ranks may differ in that, and a product would round their weights differently.
        if in_one_pass and scale is not None and like.dtype != torch.float64:
            scalars, scale = scalars._replace(grad_scale=scale.reciprocal().float()), None
        copies = scalars.grad_scale is not None and not given.is_writable
        size = _FUSED_PIECE if in_one_pass and scale is None and not copies else _piece_size(like)
        for params, grads, *slots in _batches(rows, size):
            if copies:
                grads = private.mul(grads, 1)
            elif scale is not None and given.is_writable:
                private.mul_(grads, scale)
            elif scale is not None:
                # A scalar's product takes the scale's wider type, which the kernel would refuse or misread.
                grads = [grad.to(like.dtype) for grad in private.mul(grads, scale)]
            if limit is not None:
                private.clamp_max_(grads := private.clamp_min(grads, -limit), limit)
            if has_kernel and not self.fused:
                grads = private.neg(grads) if self.maximize else grads
                if self.weight_decay and not self.decoupled_weight_decay:
                    grads = private.add(grads, params, alpha=self.weight_decay)
            (type(self) if has_kernel else Elementwise).kernel_(self, params, grads, slots, scalars)

    def _formula_on(self, row: Row, scalars: Scalars) -> list[Tensor]:
        """The update and the new slots."""
        param, grad, *slots = map(_widened, row)
        coupled, decoupled = (0, self.weight_decay) if self.decoupled_weight_decay else (self.weight_decay, 0)
        grad = -grad if self.maximize else grad
        direction, new = self.formula(grad + coupled * param if coupled else grad, slots, scalars.done)
        update = -scalars.lr * (direction + decoupled * param if decoupled else direction)
        return [_narrowed(x, row[0]) for x in (update, *new)]

    def _along(self, slots: Row, count: Scalar) -> Tensor:
        return _narrowed(self.direction_of([_widened(x) for x in slots], count), slots[0])


def _rows(trees: list[PyTree], lags: Lags, unused: Paths = frozenset()) -> list[list[tuple[Row, _Lag]]]:
    """The trees' leaves side by side, each row cut where lags differ."""
    rows = zip(*map(leaves_of, trees), strict=True)
    if not unused and not lags.behind.dim():
        return [[(row, 0)] for row in rows]
    is_known = rates.on_host(lags.behind) and not is_transformed()
    unknown = (
        () if is_known or not lags.behind.dim() else lags.paths if is_recording() else lags.maybe_skipped()
    )
    known: Mapping[str, _Lag] = lags.numbers() if is_known else {x: x for x in unknown}
    pairs = zip(
        rows, runs(trees[0], lambda path: None if path in unused else known.get(path, 0)), strict=True
    )
    return [[(row if at is ... else [x[at] for x in row], lag) for at, lag in cuts] for row, cuts in pairs]


def _less(count: Scalar, lags: Lags, lag: _Lag) -> Scalar:
    if not isinstance(lag, str):
        return count - lag if lag else count
    behind = lags.behind[lags.paths.index(lag)].double()
    return count - (
        to_device(behind, count.device) if isinstance(count, Tensor) and behind.is_cpu else behind
    )


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([*parts])


def _widened(x: Tensor) -> Tensor:
    """Complex numbers as pairs of reals, and half precision as float32, in which eps does not vanish."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.float() if x.itemsize < 4 else x


def _narrowed(x: Tensor, like: Tensor) -> Tensor:
    return torch.view_as_complex(x.contiguous()) if like.is_complex() else x.to(like.dtype)


def _piece_size(like: Tensor) -> int:
    return _CPU_PIECE * torch.get_num_threads() if like.is_cpu else _DEVICE_PIECE


def _pieces(x: Tensor, size: int) -> Sequence[Tensor]:
    return [x] if x.numel() <= size else x.view(-1).split(size)


def _batches(rows: list[Row], size: int) -> Iterator[list[Column]]:
    """Large rows cut up and small ones put together, up to `size` elements at a time."""
    columns = [*map(list, zip(*rows, strict=True))]
    if max(map(Tensor.numel, columns[0])) > size:
        columns = [[piece for x in column for piece in _pieces(x, size)] for column in columns]
    start, room = 0, size
    for row, length in enumerate(map(Tensor.numel, columns[0])):
        if length > room:
            yield [column[start:row] for column in columns]
            start, room = row, size
        room -= length
    yield [column[start:] for column in columns]
