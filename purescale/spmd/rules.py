"""The table of rules. To add one, give a function's name and the signature of its call."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from string import ascii_lowercase
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from purescale.spmd import overlap
from purescale.spmd.aliases import writing
from purescale.spmd.propagation import LocalCall, Policy
from purescale.spmd.resharding import overridable
from purescale.spmd.shardings import Cut, cached
from purescale.spmd.tensor import (
    RULES,
    NoRule,
    SplitTensor,
    local_of,
    mesh_of,
    meta_tensor,
    rule_for,
    value_of_part,
)
from purescale.trees.mutation import may_write
from purescale.trees.private import unwatched, without_overrides

P = ParamSpec("P")
R = TypeVar("R")
_OPERATORS = "add sub mul truediv floordiv div mod pow and or xor"
_POINTWISE = """add sub rsub mul div pow neg abs sign square sqrt rsqrt reciprocal exp expm1 log log1p log2
    sin cos tanh sigmoid erf floor ceil round clamp clip clamp_min clamp_max maximum minimum lerp addcmul
    addcdiv subtract multiply divide true_divide remainder masked_fill nan_to_num eq ne lt le gt ge isnan
    isinf isfinite logical_not logical_and logical_or relu relu6 gelu silu mish elu selu leaky_relu hardtanh
    hardswish hardsigmoid softplus logsigmoid clone copy fill zero"""


def rule(fn: Callable[P, R], signature: str | None = None) -> Callable[P, R]:
    """Register a rule for your own function, such as a fused kernel. Call the result in its place.

    `fn` is then given plain tensors: this rank's parts, or with no signature the gathered wholes.

    Args:
        fn: It must not write to its arguments, unless it is given wholes.
        signature: The dims of its tensor arguments, in order, and of its results, as for einsum. It can run
            on any part of a letter's indices; results that lack the letter are summed. `*` is a dim that it
            needs whole. A letter's size in one argument may be a multiple of that in another, as with grouped
            heads.

    Example:
        >>> def my_attention(q, k, v):
        ...     return (q @ k.mT).softmax(-1) @ v
        >>> my_attention = ps.spmd.rule(my_attention, "bh**,bh**,bh**->bh**")
    """
    if signature is not None and signature.count("->") != 1:
        raise ValueError(f"a signature has arguments and results, as in 'bh*,bh*->bh', not {signature!r}")
    dispatched = overridable(fn)
    if signature is not None:
        RULES[fn] = RULES[dispatched] = partial(_by_signature, signature.replace(" ", ""))
    return dispatched


def _by_signature(signature: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with suppress(ValueError):  # Keywords may come in any order. Some kernels do not tell theirs.
        bound = inspect.signature(func).bind(*args, **kwargs) if kwargs else None
        args, kwargs = (bound.args, bound.kwargs) if bound else (args, kwargs)
    given = [x for x in (*args, *kwargs.values()) if x is None or isinstance(x, Tensor)]
    tensors, (inputs, results) = [x for x in given if x is not None], signature.split("->")
    if len(tensors) < len(terms := inputs.split(",")):
        terms = [term for term, x in zip(terms, given, strict=False) if x is not None]
    try:
        operation = LocalCall(func, f"{','.join(terms)}->{results}", tensors, Policy(grouped=ascii_lowercase))
    except NoRule:
        if all(x.numel() for x in tensors):
            shapes = [tuple(x.shape) for x in tensors]
            raise ValueError(
                f"the rule {signature!r} of {func.__name__} does not fit the shapes {shapes}"
            ) from None
        raise
    if isinstance(result := operation.run(args, kwargs, draws=True), Tensor):
        return operation.result_like_first(result)
    pairs = zip(result, operation.outputs, strict=True)
    return tuple(x if x is None else operation.result_like_first(x, letters) for x, letters in pairs)


def _product(func: Any, signature: str, *operands: Any, call: Callable[..., Tensor] | None = None) -> Any:
    has_weight = any(isinstance(x, SplitTensor) and x._part.is_weight for x in operands)
    operation = LocalCall(func, signature, operands, Policy(starts=has_weight))
    return operation.result((call or func)(*operation.locals(autocasts=True)))


@rule_for("linear")
def _linear(func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    call = partial(overlap.linear, mesh_of([input, weight, bias]))
    return _product(func, "...i,oi,+o->...o", input, weight, bias, call=call)


@rule_for("matmul __matmul__ mm bmm mv dot")
def _matmul(func: Any, left: Tensor, right: Tensor, /) -> Any:
    signature = "...k,k->..." if right.dim() == 1 else "k,...kj->...j" if left.dim() == 1 else None
    return _product(func, signature or "...ik,...kj->...ij", left, right)


@rule_for("addmm baddbmm")
def _addmm(func: Any, bias: Tensor, left: Tensor, right: Tensor, /, **factors: float) -> Any:
    if (bias.shape, left.dim(), factors) == (right.shape[1:], 2, {}):
        return _linear(func, left, right.T, bias)
    signature = f"+{['', 'j', '...ij'][min(bias.dim(), 2)]},...ik,...kj->...ij"
    return _product(func, signature, bias, left, right, call=partial(func, **factors))


@rule_for("_grouped_mm")
def _grouped_mm(func: Any, x: Tensor, weight: Tensor, /, offs: Tensor | None = None, **options: Any) -> Any:
    if offs is None or options.get("bias") is not None:
        raise NoRule
    operation = LocalCall(func, "*i,*io,*->*o", [x, weight, offs])
    lengths = [cut.counts(0) for cut in operation.cuts if isinstance(cut, Cut)]
    if len(lengths) != 1 or any(n * x.itemsize % 16 for n in lengths[0]):  # The kernel takes aligned rows.
        raise NoRule
    x, weight, offs = operation.locals()
    return operation.result(func(x.contiguous(), weight, offs, **options))


@rule_for("einsum")
def _einsum(func: Any, equation: str, /, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    terms = (equation := equation.replace(" ", "")).replace("...", "").replace("->", ",").split(",")
    if "->" not in equation or any(len(set(term)) < len(term) for term in terms):
        raise NoRule
    return _product(func, equation, *operands, call=partial(func, equation))


@rule_for("conv1d conv2d conv3d")
def _convolution(func: Any, x: Tensor, weight: Tensor, bias: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    if [*args[3:], kwargs.get("groups", 1)][0] != 1 or "bias" in kwargs:
        raise NoRule
    signature = "bi{0},oi{0},+o->bo{0}".format("*" * (weight.dim() - 2))
    return _product(func, signature, x, weight, bias, call=lambda *parts: func(*parts, *args, **kwargs))


@rule_for("layer_norm rms_norm")
def _norm(func: Any, x: Tensor, shape: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    signature = "...{0},{0},{0}->...{0}".format("*" * len(shape))
    operation = LocalCall(func, signature, _tensors(x, *args, *kwargs.values()), Policy(starts=True))
    return operation.result(operation.run((x, shape, *args), kwargs))


def _tensors(*arguments: Any) -> list[Tensor]:
    return [x for x in arguments if isinstance(x, Tensor)]


@rule_for(" ".join(f"{name} {name}_" for name in _POINTWISE.split()))
@rule_for(" ".join(f"__{name}__ __r{name}__ __i{name}__" for name in _OPERATORS.split()))
@rule_for("__neg__ __abs__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__")
def _pointwise(func: Any, /, *args: Any, draws: bool = False, **kwargs: Any) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    signature = f"{','.join(['...'] * len(tensors))}->..."
    operation, first = LocalCall(func, signature, tensors), tensors[0]
    if may_write(func) or kwargs.get("inplace"):
        if not isinstance(first, SplitTensor):
            raise NoRule
        if any(isinstance(cut, Cut) and first.size(cut.dim) <= 1 for cut in first._part.sharding):
            raise NoRule
        with writing(first, on_parts=True, summed=operation.targets[0]):
            LocalCall(func, signature, tensors, Policy(in_place=True)).run(args, kwargs, draws=draws)
        return first
    local = operation.run(args, kwargs, draws=draws)
    if func.__name__ != "clone" and local is local_of(first):
        return first
    part = operation.part(local)
    for x in tensors:
        if isinstance(x, SplitTensor) and x._part.shape == part.shape:
            part.strides = x._part.strides and _dense_strides(part.shape, x._part.strides)
            break
    return value_of_part(part)


@cached
def _dense_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    with unwatched():
        return torch.empty_like(meta_tensor(shape, strides, torch.uint8)).stride()


@rule_for("where")
def _where(func: Any, first: Any, second: Any, third: Any, /) -> Any:
    return _pointwise(func, first, second, third)


@rule_for("dropout")
def _dropout(func: Any, x: Tensor, /, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or p == 0:
        return x
    return _pointwise(torch.nn.functional.dropout, x, p, inplace=inplace, draws=True)


@rule_for("to type_as type cpu cuda float double half bfloat16 long int bool")
def _convert(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A tensor among the arguments gives only a type and a device."""
    args = tuple(torch.empty(0, dtype=y.dtype, device=y.device) if isinstance(y, Tensor) else y for y in args)
    if not isinstance(x, SplitTensor) or (func is Tensor.type and not args and not kwargs):
        return func(local_of(x), *args, **kwargs)
    if "memory_format" in kwargs or any(isinstance(y, Tensor) for y in kwargs.values()):
        raise NoRule
    with unwatched():
        empty = torch.empty(0, dtype=x._part.local.dtype, device=x._part.local.device)
        if func(empty, *args, **kwargs) is empty:
            return x
    return _pointwise(lambda part: func(part, *args, **kwargs), x)


def _dims(x: Tensor, dim: Any) -> set[int]:
    """There is no rule for what is no dim of it, so that torch raises its own error."""
    dims = [dim] if isinstance(dim, int) else range(x.dim()) if dim is None else dim
    if not (
        isinstance(dims, Sequence) and dims and all(type(n) is int and -x.dim() <= n < x.dim() for n in dims)
    ):
        raise NoRule
    return {n % x.dim() for n in dims}


@rule_for("sum mean")
def _sum(func: Any, x: SplitTensor, /, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims, is_mean, letters = _dims(x, dim), func.__name__ == "mean", ascii_lowercase[: x.dim()]
    # A loss's count is read from these nodes, which must have the whole shape.
    shows_count = 0 in dims and (is_mean or len(dims) < x.dim()) and not x._part.is_weight
    if shows_count and x.requires_grad and torch.is_grad_enabled():
        raise NoRule
    kept = "".join("*" * keepdim if n in dims else letter for n, letter in enumerate(letters))
    operation = LocalCall(func, f"{letters}->{kept}", [x])
    (local,) = operation.locals()
    total = func(local, sorted(dims), keepdim, dtype=dtype)
    if is_mean and (share := math.prod(local.size(n) / x.size(n) for n in dims if x.size(n))) != 1:
        total = total * share
    return operation.result(total) if kept else operation.result(total).sum()


def _along(place: int, default: Any, func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that needs some dims whole, as given in its argument at that `place`."""
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("dims", default))
    if isinstance(dim, Tensor) and func.__name__ in ("max", "min"):
        return _pointwise(func, x, *args, **kwargs)
    if dim is None:
        raise NoRule
    return _needing(_dims(x, dim), func, x, args, kwargs)


def _needing(dims: set[int], func: Any, x: Tensor, args: Any, kwargs: Any) -> Any:
    operation, letters = _with_whole_dims(func, _tensors(x, *args, *kwargs.values()), dims)

    def finish(y: Tensor) -> Tensor:
        return operation.result(y, letters if y.dim() == x.dim() else letters.replace("*", ""))

    result = operation.run((x, *args), kwargs)
    return finish(result) if isinstance(result, Tensor) else type(result)(list(map(finish, result)))


def _with_whole_dims(func: Any, tensors: list[Tensor], dims: set[int]) -> tuple[LocalCall, str]:
    """A call that needs these dims whole, and its letters. The operands' other sizes must be equal."""
    if len({tuple([None if n in dims else size for n, size in enumerate(x.shape)]) for x in tensors}) > 1:
        raise NoRule
    letters = "".join("*" if n in dims else x for n, x in enumerate(ascii_lowercase[: tensors[0].dim()]))
    return LocalCall(func, f"{','.join([letters] * len(tensors))}->{letters}", tensors), letters


rule_for("softmax log_softmax logsumexp cumsum cumprod amax amin argmax argmin max min var std gather")(
    partial(_along, 0, None)
)
rule_for("any all var_mean std_mean scatter scatter_add")(partial(_along, 0, None))
rule_for("glu sort argsort")(partial(_along, 0, -1))
rule_for("topk")(partial(_along, 1, -1))
rule_for("norm vector_norm normalize roll take_along_dim")(partial(_along, 1, None))


@rule_for("flip repeat")
def _by_numbers(func: Any, x: Tensor, /, *args: Any) -> Any:
    numbers = args[0] if args and isinstance(args[0], Sequence) else args
    if func.__name__ == "repeat":
        numbers = [n for n, times in enumerate(numbers) if times != 1] if len(numbers) == x.dim() else ()
    return _needing(_dims(x, numbers), func, x, args, {})


@rule_for("pad")
def _pad(func: Any, x: Tensor, pad: Sequence[int], /, **options: Any) -> Any:
    dims = [-1 - n // 2 for n, width in enumerate(pad) if width]
    return _needing(_dims(x, dims), func, x, (pad,), options)


@rule_for("cat concat concatenate")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    # A cache of keys starts as a tensor of any shape with no elements.
    kept = [x for x in tensors if x.numel() or any(y.dtype != x.dtype for y in tensors)]
    if not any(isinstance(x, SplitTensor) for x in kept):
        raise NoRule
    dims = _dims(kept[0], dim)
    if len(kept) == 1:
        return kept[0].clone(memory_format=torch.contiguous_format).contiguous()
    operation, _ = _with_whole_dims(func, kept, dims)
    return operation.result(func(operation.locals(), dim))


@rule_for("stack")
def _stack(_: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if not tensors[0].dim():
        raise NoRule
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@rule_for("repeat_interleave")
def _repeat_interleave(_: Any, x: Tensor, /, repeats: Any, dim: int | None = None) -> Any:
    if dim is None or not isinstance(repeats, int):
        raise NoRule
    after = dim % x.dim() + 1
    repeated = x.unsqueeze(after).expand(*x.shape[:after], repeats, *x.shape[after:])
    return repeated.flatten(after - 1, after).clone()


@rule_for("multi_head_attention_forward")
def _by_its_steps(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return without_overrides(func)(*args, **kwargs)
