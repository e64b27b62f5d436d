"""From our state to torch.optim's state dict, with its numbers, groups and keys, and back into any layout."""

import itertools
import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.comm.agreement import on_every_rank, raising_together
from purescale.layout.sharded import Sharded, bucket_leaves, local_pieces
from purescale.optim.built_in import BuiltIn
from purescale.optim.combinators import map_states, with_states
from purescale.optim.from_torch import FromTorch
from purescale.optim.optimizer import Optimizer, bind
from purescale.optim.param_groups import ParamGroup, entries_of, is_same, param_groups, require_same_options
from purescale.optim.rates import require
from purescale.optim.state import COUNT, LAGS, LOADER, ByPath, Fetch, fields_of
from purescale.optim.torch_optimizer import REST
from purescale.optim.transform import Transform
from purescale.optim.trees import by_path, paths_of
from purescale.sharding.unshard import unshard, whole_lags
from purescale.trees.dtypes import cast_in_range, dtype_named, name_of
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree, cloned

_TENSOR = "purescale.tensor"
_Taken = set[tuple[str, str]]


def flatten_state(
    opt: Optimizer,
    params: PyTree,
    state: PyTree,
    backend: Backend | None = None,
    *,
    to_rank: int | None = None,
    device: torch.device | str | None = None,
    include_frozen: bool = True,
    by_name: bool = False,
) -> dict[str, Any] | None:
    """The state as the dict that torch.optim would have written: `{"state": ..., "param_groups": ...}`.

    Every rank calls it. Parameters are numbered group by group in registration order, a tied weight once.
    The tensors are copies. As in torch, a parameter has no entry before its first update.

    Args:
        to_rank: The one rank that gets the dict. The others get None.
        device: Where to put the moments; "cpu" spares the GPU.
        include_frozen: Number the frozen parameters too, as an optimizer of `model.parameters()` does.
        by_name: Give paths in the place of numbers, and entries from the start, as
            torch.distributed.checkpoint does.

    Example:
        >>> opt, params = ps.optim.adamw(), ps.functional(model := nn.Linear(2, 2))[1]
        >>> saved = ps.flatten_state(opt, params, opt.init(params))
        >>> torch.optim.AdamW(model.parameters()).load_state_dict(saved)
    """
    bound = bind(opt, params, backend)
    is_receiver = unshard((), backend, to_rank=to_rank) is not None  # It checks the rank, and the last step.
    entries, changed, taken = defaultdict[str, dict[str, Any]](dict), dict[str, Any](), _Taken()
    count, is_told = 0, False
    _require_room(found := with_states(bound.transform, state, bound.trainable(params)))
    for transform, own, part in found:
        if isinstance(transform, FromTorch):
            count = int(own[COUNT])
            for path, entry in transform.entries(own, part, backend, to_rank=to_rank, device=device).items():
                entries[path], changed[path] = entry
            continue
        fields, _ = _fields(transform, own, part, taken)
        counts = dict.fromkeys(paths_of(part), 1)  # Other optimizers' state is there from the start.
        if isinstance(transform, BuiltIn):
            lags = whole_lags(transform.read(own, part)[1], backend).numbers()
            count, key, _ = int(own[COUNT]), fields.pop(COUNT).key, fields.pop(LAGS, None)
            counts = {path: count - lags.get(path, 0) for path in counts}
            # With dampening, a momentum of zero differs from none.
            if not by_name or getattr(transform, "dampening", False):
                counts = {path: own for path, own in counts.items() if own}
            for path in counts if transform.torch_has_count else ():
                is_told |= counts[path] == count
                scalars = {key: counts[path]} | transform.torch_scalars(counts[path])
                # As torch.optim keeps them: on the CPU, and never in 16 bits, which cannot count far.
                dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
                entries[path] |= {k: torch.tensor(x, dtype=dtype, device="cpu") for k, x in scalars.items()}
        for field in fields.values():
            for path, value in _whole_values(field, backend, to_rank, device).items():
                if path in counts:
                    entries[path][field.key] = value
    if not is_receiver:
        return None

    outline, numbers, groups = bound.outline, itertools.count(), []
    numbered: dict[int | str, dict[str, Any]] = {}
    for group in param_groups(bound.transform, outline):
        listed = [path for path in group.paths if include_frozen or path not in outline.frozen]
        paths = {path: path if by_name else next(numbers) for path in listed}
        numbered |= {number: entries[path] for path, number in paths.items() if path in entries}
        options = group.options_at(count) | next((changed[path] for path in paths if path in changed), {})
        groups.append(options | {"params": list(paths.values())})
    if not count or is_told:
        return {"state": numbered, "param_groups": groups}
    # No entry tells the count. As an attribute it survives torch.save, and never goes stale in torch's
    # optimizer, which would carry an extra key along unchanged.
    state_dict = OrderedDict(state=numbered, param_groups=groups)
    vars(state_dict)["updates"] = count
    return state_dict


def unflatten_state(
    opt: Optimizer,
    params: PyTree,
    state_dict: Mapping[str, Any] | None,
    backend: Backend | None = None,
    *,
    step: int | None = None,
    allow_missing: bool = False,
    new_options: bool = False,
) -> PyTree:
    """The state in a dict of `flatten_state`, torch.optim or FairScale's OSS, laid out like `params`.

    With a backend, every rank calls it, and all but one may pass None. Parameters are matched by name if the
    groups have names, else by their order. Each keeps its own count, and one with no entry starts afresh.

    Args:
        step: The number of updates so far, which rates read; by default the greatest count. It is needed if
            the rate is a function and the dict comes from an optimizer that keeps no count (SGD, Muon).
        allow_missing: Start from zero a slot that the entries lack.
        new_options: Go on with the rate and other options of `opt`, though the dict has others.

    An entry or option that does not fit raises ValueError, which names the parameter.

    Example:
        >>> saved = torch.optim.AdamW((model := nn.Linear(2, 2)).parameters()).state_dict()
        >>> ps.unflatten_state(ps.optim.adamw(), ps.functional(model)[1], saved)["step"]
        tensor(0)
    """
    bound = bind(opt, params, backend)
    if step is not None:
        require("step", step)
    contents, updates, fetch = _shared(state_dict, backend)
    if not isinstance(contents, Mapping) or not {"state", "param_groups"} <= set(contents):
        raise ValueError("state_dict must be an optimizer's: a dict with 'state' and 'param_groups'")
    groups = param_groups(bound.transform, bound.outline)
    entries, options = entries_of(contents, groups, bound.outline)
    count = step if step is not None else updates or _count(entries, options, groups)
    taken, weights = _Taken(), bound.trainable(params)

    def load(transform: Transform, own: PyTree, part: PyTree) -> PyTree:
        if isinstance(transform, FromTorch):
            slots, rest = transform.split_entries(own, entries, options, fetch, backend)
            for key, slot in transform.split(own, part)[0].items():
                _read(_Field(key, slot, True, paths_of(slot)), slots, fetch, optional=True)
            taken.update((path, key) for path in rest for key in entries[path])
            return own | {COUNT: torch.full_like(own[COUNT], count), REST: own[REST] | rest}
        (fields, treespec), values = _fields(transform, own, part, taken), list[PyTree]()
        for name, (_, fresh, _, paths) in fields.items():
            if isinstance(fresh, Lags):
                values.append(fresh.holding(fresh.numbers() | _lags(transform, name, fields, entries, count)))
            elif isinstance(transform, BuiltIn) and name == COUNT:
                taken.update(itertools.product(paths, transform.torch_scalars(0)))
                values.append(torch.full_like(fresh, count))
            else:
                values.append(_read(fields[name], entries, fetch, allow_missing))
        return treespec.unflatten(values)

    state = opt.init(params)
    with torch.no_grad():
        # It is filled in place, and a user's init may return views of the parameters.
        state = state if bound.transform.is_built_in else cloned(state)
        _require_room(with_states(bound.transform, state, weights))
        state = map_states(load, bound.transform, state, weights)
    if extra := [(path, key) for path in entries for key in entries[path] if (path, key) not in taken]:
        raise ValueError(
            f"the state dict has {extra[0][1]!r} for {extra[0][0]!r}, which this optimizer does not keep. "
            "Use the optimizer and options that wrote it"
        )
    for group in () if new_options else groups:
        require_same_options(group, options, count)
    return state


class _Field(NamedTuple):
    """A tree or a scalar in one transform's state, with its key in torch's entry for each of `paths`."""

    key: str
    value: PyTree
    is_tree: bool
    paths: tuple[str, ...]


def _require_room(found: Sequence[tuple[Transform, PyTree, PyTree]]) -> None:
    uses = Counter(path for *_, part in found for path in paths_of(part))
    for transform, _, part in found:
        if isinstance(transform, FromTorch) and any(uses[path] > 1 for path in paths_of(part)):
            raise ValueError(
                f"torch's dict has no room for {transform.name}'s state beside another's in a chain"
            )


def _fields(
    transform: Transform, state: PyTree, params: PyTree, taken: _Taken
) -> tuple[dict[str, _Field], optree.PyTreeSpec]:
    """Its state's fields by name. Each (path, key) joins `taken`; one that is there gets a prefix."""
    (nodes, treespec), fields = fields_of(state, params), {}
    for name, value, is_tree in nodes:
        key, paths = name or transform.name, paths_of(value if is_tree else params)
        key = key if taken.isdisjoint(itertools.product(paths, [key])) else f"{transform.name}.{key}"
        taken.update(itertools.product(paths, [key]))
        fields[name] = _Field(key, value, is_tree, paths)
    return fields, treespec


def _whole_values(
    field: _Field, backend: Backend | None, to_rank: int | None, device: torch.device | str | None
) -> dict[str, Any]:
    if isinstance(field.value, Lags):  # Of a built-in optimizer inside a user's.
        return whole_lags(field.value, backend).numbers()
    if isinstance(field.value, Sharded):
        return by_path(unshard(field.value, backend, to_rank=to_rank, device=device))
    values = by_path(field.value) if field.is_tree else dict.fromkeys(field.paths, field.value)
    return {k: x.detach().to(device, copy=True) if isinstance(x, Tensor) else x for k, x in values.items()}


def _shared(state_dict: Any, backend: Backend | None) -> tuple[Any, Any, Fetch]:
    """A dict that perhaps only one rank has, its `updates`, and what fetches a tensor that is meta in it."""
    own = state_dict, getattr(state_dict, "updates", None)
    holders = [True] if backend is None else on_every_rank(backend, lambda: state_dict is not None)
    if backend is None or len(set(holders)) == 1:
        return *own, _loaded
    holder = holders.index(True)
    texts = on_every_rank(backend, lambda: backend.rank == holder and json.dumps(own, default=_as_data))
    contents, updates = own if backend.rank == holder else json.loads(texts[holder], object_hook=_from_data)

    def fetch(saved: Tensor) -> Tensor:
        values = raising_together(backend, lambda: _loaded(saved))
        values = torch.empty_like(values, device="cpu") if values.is_meta else values.cpu()
        return backend.broadcast(values, src=holder)

    return contents, updates, fetch


def _loaded(saved: Tensor) -> Tensor:
    return getattr(saved, LOADER, lambda: saved)()


def _as_data(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor | np.ndarray | np.generic):
        # An option that only its own optimizer reads may be anything, such as a function.
        return dict(leaf) if isinstance(leaf, Mapping) else repr(leaf)
    leaf = torch.as_tensor(leaf)
    is_number = leaf.numel() == 1 and not leaf.is_complex()
    return {_TENSOR: [leaf.shape, name_of(leaf.dtype), leaf.item() if is_number else None]}


def _from_data(node: dict[str, Any]) -> Any:
    if _TENSOR not in node:
        return node
    shape, dtype, value = node[_TENSOR]
    return torch.full(shape, value or 0, dtype=dtype_named(dtype), device="meta" if value is None else "cpu")


def _count(entries: ByPath, options: ByPath, groups: Sequence[ParamGroup]) -> int:
    told = [path for group in groups if group.has_count is not False for path in group.paths]
    if counts := [int(entries[path][COUNT]) for path in told if COUNT in entries.get(path, ())]:
        return max(counts)
    if uncounted := [
        path for group in groups if group.has_count for path in group.paths if entries.get(path)
    ]:
        raise ValueError(f"the state dict has no {COUNT!r} for {uncounted[0]!r}. Was it this optimizer's?")
    has_moved = any(entries.values())
    for group in (group for group in groups if callable(group.lr) and not group.has_count):
        theirs = next((options[path].get("lr") for path in group.paths if path in options), None)
        if has_moved or not is_same(theirs, group.options_at(0)["lr"]):
            raise ValueError(
                f"torch keeps no count for {group.name}, and your rate depends on it. "
                "Pass step=, the number of updates so far"
            )
    return int(has_moved)


def _lags(
    transform: Transform, name: str, fields: dict[str, _Field], entries: ByPath, count: int
) -> dict[str, int]:
    key, own = fields[name].key, {path: entries[path] for path in fields[name].paths}
    if not isinstance(transform, BuiltIn):  # One inside a user's optimizer: each entry has its total count.
        total = max((int(entry.get(key.removesuffix(LAGS) + COUNT, 0)) for entry in own.values()), default=0)
        return {path: entry.get(key, 0) if entry else total for path, entry in own.items()}
    # Where torch keeps no count, all that matters is whether a parameter has had an update.
    key = fields[COUNT].key
    return {
        path: count - int(x.get(key, count if x or not transform.slots else 0)) for path, x in own.items()
    }


def _read(field: _Field, entries: ByPath, fetch: Fetch, optional: bool) -> PyTree:
    key, tree, is_tree, paths = field
    # Sorted, since ranks may have registered their parameters in different orders.
    saved = {path: entries[path][key] for path in sorted(paths) if key in entries[path]}
    if not optional and (missing := [path for path in paths if entries[path] and path not in saved]):
        raise ValueError(
            f"the state dict has no {key!r} for {missing[0]!r}. "
            "Use the options that wrote it, or pass allow_missing=True to start it at zero"
        )
    if not is_tree:
        value = next(iter(saved.values()), tree)  # Each parameter's entry has a copy.
        is_tensor = saved and isinstance(tree, Tensor)
        return fetch(torch.as_tensor(value)).to(tree.device, copy=True) if is_tensor else value
    targets: dict[str, tuple[Tensor, Callable[[Tensor], Tensor]]]
    if isinstance(tree, Sharded):
        # Every rank checks each tensor. For another device's, it knows only the parameter's type.
        dtypes = {e.path: leaf.dtype for bucket, leaf in bucket_leaves(tree) for e in bucket.entries}
        outline = tree.layout.outline
        forms = {path: (outline.shape(path), dtypes.get(path, outline.dtype(path))) for path in saved}
        targets = {piece.path: (values, piece.take) for _, piece, values in local_pieces(tree)}
    else:
        forms = {path: (tuple(leaf.shape), leaf.dtype) for path, leaf in by_path(tree).items()}
        targets = {path: (leaf, torch.flatten) for path, leaf in by_path(tree).items()}
    for path in saved:
        value, (shape, dtype) = torch.as_tensor(saved[path]), forms[path]
        what = f"the state dict's {key!r} for {path!r}"
        if tuple(value.shape) != shape:
            raise ValueError(
                f"{what} has the shape {tuple(value.shape)}, not {shape}. "
                "Are the parameters and groups in the order that wrote it?"
            )
        value = cast_in_range(fetch(value), dtype, what)
        if path in targets:
            target, take = targets[path]
            target.copy_(take(value).view(target.shape))
    return tree
