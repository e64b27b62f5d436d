"""`per_tensor`: any optimizer, shown one whole tensor at a time, with a state that stays sharded."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import optree
import torch
from torch import Tensor

from purescale.comm import Backend
from purescale.layout.buckets import Piece
from purescale.layout.planning import plan_replicated
from purescale.layout.sharded import Sharded, local_pieces
from purescale.optim.agreement import common_key, raise_together
from purescale.optim.built_in import BuiltIn
from purescale.optim.combinators import Partition, in_turn, innermost
from purescale.optim.optimizer import Optimizer, optimizer_of, transform_of
from purescale.optim.slices import WholeReads
from purescale.optim.state import Form, Slots, forms_of
from purescale.optim.transform import Context, Paths, Transform, Updated, Updates
from purescale.optim.trees import by_path, checked_like, leaf_names, part, paths_of
from purescale.optim.whole import Wholes, map_whole
from purescale.trees.generators import fold_key, seeded
from purescale.trees.lags import Lags
from purescale.trees.outline import Outline, PyTree
from purescale.trees.params import Params

# No slot has these names.
GRAD, PARAM, _RESULT = " grad", " param", " result"
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def per_tensor(opt: Optimizer) -> Optimizer:
    """Run `opt` on each parameter by itself, whole and in its own shape, however it is sharded.

    `opt` gets a `Params` of one entry, and no backend. Each tensor goes to one rank, so the step needs the
    backend. Slots of a parameter's shape stay sharded; the rest of its state, such as a count or row
    statistics, is kept by every rank that holds the parameter.

    `init` does not communicate, so `opt.init` may read a parameter only elementwise; anything else raises.
    The state must keep the shapes that `init` gave it. In a `partition`, wrap each group's optimizer.

    Example:
        >>> opt, w = ps.optim.per_tensor(ps.optim.clip_by_global_norm(1.0)), {"a": torch.ones(4)}
        >>> opt.update(w, opt.init(w), w)[0]
        {'a': tensor([0.5000, 0.5000, 0.5000, 0.5000])}
    """
    inner = transform_of(opt)
    if all(isinstance(transform, BuiltIn) for transform in innermost(inner)):
        return opt  # These are exact on shards already, and send less.
    if any(isinstance(transform, Partition) for transform in in_turn(inner)):
        raise ValueError("per_tensor takes no partition: put it around the optimizer of each group instead")
    return optimizer_of(PerTensor(inner))


class PerTensor(Transform):
    is_built_in = False

    def __init__(self, inner: Transform) -> None:
        self._inner, self.name, self.has_direction = inner, inner.name, inner.has_direction

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        return PerTensor(self._inner.bind(outline, paths))

    def init(self, params: PyTree) -> PyTree:
        # What this rank keeps of each parameter's value, by slot name and whether it has its shape.
        columns: dict[Any, Wholes] = defaultdict(dict)
        forms = {}
        for path, param, piece, is_cut in _as_far_as_known(params):
            with WholeReads([param] if is_cut else []) as reads:
                leaves, treespec = optree.tree_flatten(_without_lags(self._inner.init(Params({path: param}))))
            places: dict[Any, Any] = {}
            for name, leaf in zip(_slot_names(treespec, path), leaves, strict=True):
                value = _stored(leaf, name, param)
                is_shaped = value.shape == param.shape and (value.dim() > 0 or value.dtype == param.dtype)
                is_mixed = reads.fact_of(leaf)
                if reads.has_read or is_mixed or (is_mixed is not None and not is_shaped):
                    raise ValueError(
                        f"{self.name}'s init makes its state from all of {path!r}, but a rank has only a "
                        f"slice of it. Start the slot {name!r} at zero, and fill it in the first update"
                    )
                if isinstance(params, Sharded) and is_shaped:
                    value = (piece.take(value) if piece else value.new_empty(0)).clone()
                columns[name, is_shaped][path], places[name, is_shaped] = value, not isinstance(leaf, Tensor)
            forms[path] = Form(treespec, tuple(places), frozenset(filter(places.get, places)))
        keys, values = slots_of(params, columns)
        return Slots(values, "per_tensor", tuple((path, form.renamed(keys)) for path, form in forms.items()))

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        forms, backend, errors = _checked_forms(state, params), context.backend, []
        seed = noise_key(params, backend)

        def run(path: str, wholes: Wholes) -> Wholes:
            try:
                if path not in context.unused:
                    with seeded(None if seed is None else fold_key(seed, path), wholes[PARAM].device):
                        return self._update_one(path, wholes, forms[path])
            except ValueError as error:  # The other ranks are waiting for this one's results.
                errors.append(error)
            return wholes | {_RESULT: torch.zeros_like(wholes[PARAM])}

        inputs = {PARAM: params, **state, GRAD: grads.clipped()}
        results = map_whole(run, inputs, {_RESULT: params, **state}, params, backend)
        raise_together(errors[0] if errors else None, params, context)
        return Updates(results.pop(_RESULT)), state | results

    def _update_one(self, path: str, wholes: Wholes, form: Form) -> Wholes:
        param, grad = Params({path: wholes[PARAM]}), Params({path: wholes[GRAD]})
        updates, state = self._inner.update(Updates(grad), form.build(wholes, Tensor.item), param, Context())
        new = {
            k: _stored(x, k, param[path]) for k, x in form.slots_in(_without_lags(state), self.name).items()
        }
        for key, value in new.items():
            if value.shape != wholes[key].shape or not torch.can_cast(value.dtype, wholes[key].dtype):
                raise ValueError(
                    f"{self.name}'s slot {key!r} of {path!r} began as {tuple(wholes[key].shape)} "
                    f"{wholes[key].dtype}, but became {tuple(value.shape)} {value.dtype}. Make them alike"
                )
        return new | {_RESULT: updates.clipped()[path]}

    def direction(self, state: PyTree, params: PyTree, context: Context, *, at_rate: bool) -> PyTree:
        forms = _checked_forms(state, params)

        def run(path: str, wholes: Wholes) -> Wholes:
            own, param = forms[path].build(wholes, Tensor.item), Params({path: wholes[PARAM]})
            return {_RESULT: self._inner.direction(own, param, Context(), at_rate=at_rate)[path]}

        return map_whole(run, {PARAM: params, **state}, {_RESULT: params}, params, context.backend)[_RESULT]


def noise_key(params: PyTree, backend: Backend | None) -> int | None:
    """With one seed on all ranks, their tensors would get the same noise; with several, copies would part."""
    if backend is None or backend.size == 1:
        return None
    buckets = params.layout.buckets if isinstance(params, Sharded) else ()
    has_ties = any(len(params.layout.devices(bucket)) > 1 for bucket in buckets)
    return common_key(params, backend, None, across_devices=has_ties)


def slots_of(params: PyTree, columns: dict[Any, Wholes]) -> tuple[dict[Any, str], dict[str, PyTree]]:
    """A key for each (name, whether it has the parameters' shapes), and by key the tree of that column."""
    keys = {(x, own): x if own or (x, True) not in columns else f"{x}_whole" for x, own in columns}
    return keys, {key: _slot(params, columns.pop(place), place[1]) for place, key in keys.items()}


def _stored(leaf: Any, name: str, param: Tensor) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.to(param.device)
    if type(leaf) not in _NUMBER_TYPES:
        raise ValueError(f"under per_tensor a state holds tensors and numbers, but {name!r} is {leaf!r}")
    return torch.tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)], device=param.device)


def _without_lags(state: PyTree) -> PyTree:
    """One parameter's count is its own, so a built-in optimizer keeps no lags for it."""
    nodes, treespec = optree.tree_flatten(state, is_leaf=lambda node: isinstance(node, Lags))
    return treespec.unflatten([None if isinstance(node, Lags) else node for node in nodes])


def _checked_forms(state: Slots, params: PyTree) -> dict[str, Form]:
    forms = dict(forms_of(state, "per_tensor"))
    if missing := [path for path in paths_of(params) if path not in forms]:
        raise ValueError(f"this state has nothing for {missing[0]!r}: make it with init from these weights")
    for key, slot in state.items():
        if isinstance(slot, Sharded) != isinstance(params, Sharded):
            checked_like(slot, params, f"the slot {key!r}")
    return forms


def _as_far_as_known(params: PyTree) -> Iterator[tuple[str, Tensor, Piece | None, bool]]:
    """Each whole parameter, with NaN for what lies on other ranks; the piece here; and whether it is cut."""
    if not isinstance(params, Sharded):
        yield from ((path, param, None, False) for path, param in by_path(params).items())
        return
    layout, device = params.layout, params.leaves[0].device if params.leaves else "cpu"
    cut = {x.path for b in layout.buckets if layout.size(*layout.cut_axes(b)) > 1 for x in b.entries}
    local = {piece.path: (piece, values) for _, piece, values in local_pieces(params)}
    for path in layout.outline.paths:
        whole = torch.full_like(layout.outline.meta(path), math.nan, device=device)
        piece, values = local.get(path, (None, whole))
        if piece is not None:
            piece.put(whole, values.detach())
        yield path, whole, piece, path in cut


def _slot_names(treespec: optree.PyTreeSpec, path: str) -> list[str]:
    """The names of the leaves of one parameter's state, less that parameter's path."""
    full = leaf_names(treespec)
    short = [".".join(f".{name}.".rsplit(f".{path}.", 1)).strip(".") for name in full]
    return short if len(set(short)) == len(short) else full


def _slot(params: PyTree, values: Wholes, is_shaped: bool) -> PyTree:
    own = part(params, frozenset(values))
    if not isinstance(own, Sharded):
        return Params.tree_unflatten(own.structure, (values[path] for path in own))
    layout = own.layout if is_shaped else plan_replicated(own.layout, values)
    leaves = (torch.cat([values[entry.path].flatten() for entry in bucket.entries]) for bucket in layout.held)
    return Sharded(layout, leaves)
