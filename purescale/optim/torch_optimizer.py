"""A `torch.optim.Optimizer` as a pure function of one parameter, its gradient and its entry in the state."""

import inspect
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor
from torch.nn import Parameter

from purescale.optim.state import COUNT
from purescale.trees.generators import seeded
from purescale.trees.outline import PyTree

Maker: TypeAlias = Callable[[list[Parameter]], torch.optim.Optimizer]
REST = "rest"
"""For each parameter, what of its entry is in no other slot, as bytes. They are empty until it has one."""
_TRIAL_STEPS = 8
_SLOT = "\0slot "


class TorchEntry(NamedTuple):
    """What an optimizer remembers of one parameter."""

    state: PyTree
    options: dict[str, Any]
    """Those of its group that steps have changed."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        paths, leaves, _ = optree.tree_flatten_with_path(self.state)
        return ((_dotted(path), x) for path, x in zip(paths, leaves, strict=True) if isinstance(x, Tensor))

    def mapped(self, fn: Callable[[str, Tensor], Any]) -> "TorchEntry":
        """With `fn(name, tensor)` in the place of each tensor of the state."""

        def one(path: tuple[Any, ...], x: Any) -> Any:
            return fn(_dotted(path), x) if isinstance(x, Tensor) else x

        return self._replace(state=optree.tree_map_with_path(one, self.state))

    def packed(self, slots: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], bytes]:
        """The tensors that are like one of `slots`, by its key, and all else as bytes."""
        taken: dict[str, Tensor] = {}

        def take(name: str, x: Tensor) -> Any:
            for key in (name, f"{name}_whole"):
                if key in slots and (x.shape, x.dtype) == (slots[key].shape, slots[key].dtype):
                    taken[key] = x
                    return _SLOT + key
            return x

        torch.save(tuple(self.mapped(take)), buffer := io.BytesIO())
        return taken, buffer.getvalue()

    @classmethod
    def unpacked(cls, slots: Mapping[str, Tensor], rest: bytes, device: torch.device) -> "TorchEntry":
        def put(x: Any) -> Any:
            if isinstance(x, str) and x.startswith(_SLOT):
                return slots[x.removeprefix(_SLOT)]
            is_moved = isinstance(x, Tensor) and x.dim() and device.type != "meta"  # Counts stay on the host.
            return x.to(device) if is_moved else x

        gpus = {f"cuda:{index}": str(device) for index in range(128)} if b"cuda:" in rest else None
        try:  # The bytes may come from a checkpoint.
            state, options = torch.load(io.BytesIO(rest), map_location=gpus, weights_only=True)
        except pickle.UnpicklingError:
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(rest))
            raise ValueError(
                f"the state holds {classes}. If you trust them, call torch.serialization.add_safe_globals"
            ) from None
        return cls(optree.tree_map(put, state), options)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


class TorchOptimizer:
    """It is made once, on meta tensors, for its groups. Each update runs on a shallow copy.

    Attributes:
        places: Each parameter's group, by number. One that is in none never moves.
        changing: The options that steps were seen to change.
    """

    def __init__(self, make: Maker, likes: Mapping[str, Tensor]) -> None:
        self._make, self.changing, self._trials = make, set[str](), dict[Any, dict[str, Tensor]]()
        self.likes = {path: Parameter(torch.empty_like(x, device="meta")) for path, x in likes.items()}
        self._made = made = make(list(self.likes.values()))
        if not isinstance(made, torch.optim.Optimizer):
            raise TypeError(f"from_torch's function must return a torch.optim.Optimizer, not {made!r}")
        self.name, self.groups = type(made).__name__, made.param_groups
        closure = inspect.signature(made.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ValueError(f"{self.name} needs a closure, but ps.step has only one gradient to give it")
        paths = {id(x): path for path, x in self.likes.items()}
        if any(id(x) not in paths for group in self.groups for x in group["params"]):
            raise ValueError("from_torch's function must use the parameters that it is given, and no others")
        self.places = {paths[id(x)]: n for n, group in enumerate(self.groups) for x in group["params"]}

    def update_(
        self, path: str, weight: Tensor, grad: Tensor, entry: TorchEntry | None, lr: Any = None
    ) -> TorchEntry:
        """It may write to all three. The entry is None before the first update."""
        param, group = Parameter(weight), self.groups[self.places[path]]
        state, changed = entry or ({}, {})
        if not state and self._made.state:  # Its constructor makes the state.
            state = self._make([param if own == path else x for own, x in self.likes.items()]).state[param]
        group = group | {"params": [param]} | ({} if lr is None else {"lr": lr})
        copy = object.__new__(type(self._made))
        vars(copy).update(vars(self._made), param_groups=[group | changed], state=defaultdict(dict))
        copy.state[param], param.grad = state, _as_wanted(grad, copy)
        type(copy).step(copy)
        if param.data_ptr() != weight.data_ptr():  # It has assigned to `.data`.
            weight.copy_(param.detach())
        changed = {
            key: x for key, x in copy.param_groups[0].items() if key not in group or x is not group[key]
        }
        self.changing.update(changed)
        return TorchEntry(copy.state[param], changed)

    def trial(self, path: str, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Meta tensors like those, scalars aside, that a parameter's entry has after two updates."""
        like, entry = self.likes[path], None
        if (kind := (self.places[path], like.shape, like.dtype)) in self._trials:
            return self._trials[kind]
        with seeded(0, device):
            weight = torch.randn(like.shape or (1,), dtype=like.dtype, device=device)
            try:
                for _ in range(2):
                    entry = self.update_(path, weight, torch.randn_like(weight), entry)
            except Exception as error:
                raise ValueError(f"{self.name} cannot update {path!r} with no closure: {error}") from error
        found = {name: x.to("meta") for name, x in entry.tensors() if x.dim()} if entry else {}
        found = {name: x.reshape(like.shape) if x.shape == weight.shape else x for name, x in found.items()}
        return self._trials.setdefault(kind, {k: x for k, x in found.items() if k not in (COUNT, REST)})


def _as_wanted(grad: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    """SparseAdam gets the rows that are not zero, as from a sparse embedding."""
    return grad.to_sparse(min(grad.dim(), 1)) if isinstance(optimizer, torch.optim.SparseAdam) else grad


def _at_a_high_rate(make: Maker, params: list[Parameter]) -> torch.optim.Optimizer:
    """At a low one, such as a warm-up's first, any two optimizers agree."""
    optimizer = make(params)
    for group in optimizer.param_groups:
        if isinstance(group.get("lr"), int | float):
            group["lr"] = max(group["lr"], 0.05)
    return optimizer


def require_separable(make: Maker, likes: Mapping[str, Tensor], device: torch.device, is_cut: bool) -> None:
    """Refuse it unless, on a few small tensors, updates one by one (or half by half) equal its own."""
    make = partial(_at_a_high_rate, make)
    with seeded(0, device):
        start = {
            path: torch.randn(
                [min(n, 3) for n in x.shape], dtype=torch.promote_types(x.dtype, torch.float32), device=device
            )
            for path, x in likes.items()
        }
        kinds = defaultdict(list)
        for path, place in TorchOptimizer(make, start).places.items():
            kinds[place, start[path].dim()].append(path)
        paths = [path for alike in kinds.values() for path in alike[:2]]
        steps = [{path: torch.randn_like(start[path]) for path in paths} for _ in range(_TRIAL_STEPS)]

    def its_own(seed: int) -> list[Tensor]:
        params = {path: Parameter(x.clone()) for path, x in start.items()}
        with seeded(seed, device):
            optimizer = make(list(params.values()))
            for grads in deepcopy(steps):
                for path, grad in grads.items():
                    params[path].grad = _as_wanted(grad, optimizer)
                optimizer.step()
        return [params[path].detach() - start[path] for path in paths]

    def parts(x: Tensor) -> tuple[Tensor, ...]:
        return x.view(-1).chunk(2) if is_cut else (x,)

    def one_by_one() -> list[Tensor]:
        weights, entries = deepcopy(start), dict[Any, TorchEntry]()
        for grads in deepcopy(steps):
            fresh = TorchOptimizer(make, start)
            for path in paths:
                for n, pair in enumerate(zip(parts(weights[path]), parts(grads[path]), strict=True)):
                    entries[path, n] = fresh.update_(path, *pair, entries.get((path, n)))
        return [weights[path] - start[path] for path in paths]

    def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        return all(
            x.allclose(y, rtol=1e-2, atol=1e-6, equal_nan=True) for x, y in zip(ours, theirs, strict=True)
        )

    try:
        is_random = not agree(theirs := its_own(1), its_own(2))
    except Exception:  # It may need larger tensors. `trial` tells of any other trouble.
        return
    name, cause = TorchOptimizer(make, start).name, None
    try:
        if (is_random and not is_cut) or (not is_random and agree(one_by_one(), theirs)):
            return
    except Exception as error:
        cause = error
    if is_cut:
        raise ValueError(f"{name} is not elementwise, or draws noise: leave elementwise=True out") from cause
    raise ValueError(
        f"{name} couples its parameters, or keeps something outside `state` and `param_groups`, so it cannot "
        "update one tensor at a time. Write it as a ps.optim.Optimizer"
    ) from cause
