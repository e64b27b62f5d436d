"""Optimizers one after another, and side by side. However they are nested, the state is one flat dict."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import optree
import torch

from purescale.layout.sharded import Sharded
from purescale.optim.built_in import no_lags
from purescale.optim.optimizer import Optimizer, optimizer_of, transform_of
from purescale.optim.state import COUNT, LAGS, Form, Slots, forms_of, named_slots
from purescale.optim.transform import Context, Paths, Transform, Updated, Updates, choose
from purescale.optim.trees import is_like, leaves_of, named, part, paths_of, union, with_parts
from purescale.trees.lags import Lags
from purescale.trees.outline import Outline, PyTree, join, natural_order
from purescale.trees.selectors import Selector, select_parameters


def chain(*opts: Optimizer) -> Optimizer:
    """Apply optimizers in turn: each takes the updates of the one before as its gradients.

    The state holds all their slots side by side, under their own names. A name that several of them use
    gets each one's name as a prefix (`adam.step`); if those are equal too, `init` raises.

    Example:
        >>> opt = ps.optim.chain(ps.optim.clip_by_global_norm(1.0), ps.optim.adamw(1e-3))
        >>> sorted(opt.init([torch.ones(2)]))
        ['exp_avg', 'exp_avg_sq', 'step', 'step_lag']
    """
    if not opts:
        raise ValueError("chain needs at least one optimizer")
    return optimizer_of(Chain([member for opt in opts for member in in_turn(transform_of(opt))]))


def partition(groups: Mapping[Selector, Optimizer], default: Optimizer | None = None) -> Optimizer:
    """Give each group of parameters its own optimizer, like torch.optim's parameter groups.

    Args:
        groups: An optimizer for each selector: a regex on the path, a module class, a predicate or a tuple
            of these. A parameter belongs to the first selector that matches it.
        default: The optimizer of the parameters that no selector matches.

    `init` raises if a selector matches nothing, or only what earlier ones took, or if a trainable parameter
    is left with no optimizer.

    Example:
        >>> opt = ps.optim.partition({"bias": ps.optim.sgd(0.1)}, default=ps.optim.adamw(1e-3))
        >>> list(opt.init(ps.functional(nn.Linear(2, 2))[1])["exp_avg"])
        ['weight']
    """
    if not isinstance(groups, Mapping) or not groups:
        raise TypeError(f"partition takes a dict of at least one selector and its optimizer, not {groups!r}")
    opts = [*groups.values(), *([] if default is None else [default])]
    return optimizer_of(Partition([Member(transform_of(opt)) for opt in opts], list(groups)))


class Member(NamedTuple):
    transform: Transform
    paths: Paths = frozenset()
    """In a bound partition, its parameters. Elsewhere it has all."""
    frozen: Paths = frozenset()
    """Those that its selector matched too, and that torch.optim would number."""

    def own(self, tree: PyTree) -> PyTree:
        return part(tree, self.paths) if self.paths else tree


class Combination(Transform):
    """Its state is `Slots` with a `Form` for each of `members`; or, with no `kind`, the one member's own."""

    def __init__(self, kind: str, transforms: Sequence[Transform], members: Sequence[Member]) -> None:
        self.kind, self.transforms, self.members = kind, transforms, members
        self.is_built_in = all(transform.is_built_in for transform in transforms)
        self.rates = [rate for transform in transforms for rate in transform.rates]

    def direction(self, state: PyTree, params: PyTree, context: Context, *, at_rate: bool) -> PyTree:
        found = (found for found in with_states(self, state, params) if found[0].has_direction)
        return union(
            params, [x.direction(own, weights, context, at_rate=at_rate) for x, own, weights in found]
        )

    def split(self, state: PyTree) -> list[PyTree]:
        """Views of each member's state."""
        if not self.kind:
            return [state] * len(self.members)
        pairs = zip(forms_of(state, self.kind, len(self.members)), self.members, strict=True)
        return [form.build(state, part, member.paths) for form, member in pairs]

    def join(self, state: PyTree, before: list[PyTree], after: list[PyTree], context: Context) -> PyTree:
        """The next state, given each member's as `split` gave it, and as it is now."""
        if not self.kind:
            return after[0] if after else {}
        changes: dict[str, PyTree] = {}
        parts = defaultdict(list)
        for (transform, _, _), form, was, now in zip(self.members, state.forms, before, after, strict=True):
            old = form.slots_in(was, transform.name)
            for key, new in form.slots_in(now, transform.name).items():
                if new is not old[key] and key in form.converted:
                    parts[key].append(new)
                elif new is not old[key]:  # Each group has added just its own parameters' lags.
                    is_more = key in changes and isinstance(new, Lags)
                    changes[key] = optree.tree_map(torch.maximum, changes[key], new) if is_more else new
        return state | (changes | {key: _patched(state[key], new, context) for key, new in parts.items()})


class Chain(Combination):
    def __init__(self, transforms: Sequence[Transform]) -> None:
        stateful = [transform for transform in transforms if not transform.is_stateless]
        super().__init__("chain" if len(stateful) > 1 else "", transforms, list(map(Member, stateful)))
        self.name = "+".join(transform.name for transform in stateful or transforms)
        # A later one could rescale the move in ways that its state does not show.
        directed = [x for x in stateful if any(inner.has_direction for inner in innermost(x))]
        self.has_direction = len(directed) == 1 and stateful[-1].has_direction

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        return Chain([transform.bind(outline, paths) for transform in self.transforms])

    def init(self, params: PyTree) -> PyTree:
        if not self.kind:
            return self.members[0].transform.init(params) if self.members else {}
        states = [named_slots(member.transform.init(params), params) for member in self.members]
        uses, forms = Counter(name for _, own in states for name in own), []
        slots: dict[str, PyTree] = {}
        for member, (treespec, own) in zip(self.members, states, strict=True):
            keys = tuple(join(member.transform.name, name) if uses[name] > 1 else name for name in own)
            if taken := [key for key in keys if key in slots]:
                raise ValueError(
                    f"two optimizers of the chain both keep the slot {taken[0]!r}. "
                    "Tell them apart with ps.optim.Optimizer(init, update, name=...)"
                )
            slots |= zip(keys, own.values(), strict=True)
            forms.append(Form(treespec, keys))
        return Slots(slots, self.kind, tuple(forms))

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        before, after = self.split(state), list[PyTree]()
        for number, transform in enumerate(self.transforms, start=1):
            its = context if number == len(self.transforms) else context._replace(writes=None)
            if transform.is_stateless:
                grads, _ = transform.update(grads, {}, params, its)
            else:
                grads, own = transform.update(grads, before[len(after)], params, its)
                after.append(own)
        return grads, self.join(state, before, after, context)


class Partition(Combination):
    """It has `selectors` until `bind` has matched them. A group beyond those is the default."""

    name = "partition"

    def __init__(self, groups: Sequence[Member], selectors: Sequence[Selector] = ()) -> None:
        members = [group for group in groups if group.paths or not group.frozen]
        super().__init__("partition", [member.transform for member in members], members)
        self.groups, self._selectors = groups, selectors
        self.has_direction = all(transform.has_direction for transform in self.transforms)

    def bind(self, outline: Outline, paths: Paths) -> Transform:
        if not self._selectors:  # A pipeline's stage has just some of the parameters that they matched.
            return self
        left, chosen, frozen = set(paths), [], outline.frozen
        for selector in self._selectors:
            matched = select_parameters(selector, outline, role="partition")
            if left.isdisjoint(matched):
                raise ValueError(
                    f"partition: the selector {selector!r} gets no parameter, since {min(matched)!r} and all "
                    "else that it matches belong to another group. The first selector that matches wins"
                )
            chosen.append(matched & left)
            left -= matched
        if len(self.groups) == len(chosen) and (stray := sorted(left - frozen, key=natural_order)):
            raise ValueError(
                f"partition: no selector matches {stray[0]!r}. Give default=, or freeze what should not move"
            )
        pairs = zip(self.transforms, [*chosen, frozenset(left)], strict=False)
        return Partition(
            [Member(x.bind(outline, own), own - frozen, own & frozen) for x, own in pairs if own]
        )

    def init(self, params: PyTree) -> PyTree:
        """Groups share counts, and the slots that are like the parameters, as if one optimizer made them."""
        slots: dict[str, PyTree] = {}
        forms, parts, node = [], defaultdict(list), named(params)
        for transform, paths, _ in self.members:
            treespec, own = named_slots(transform.init(weights := part(node, paths)), weights)
            shared = frozenset(name for name in own if name != COUNT and is_like(own[name], weights))
            common, first = (
                shared.union((COUNT, LAGS) if transform.rates else ()),
                min(paths, key=natural_order),
            )
            keys = {name: name if name in common else f"{name}@{first}" for name in own}
            for name in shared:
                parts[name].append(own.pop(name))
            slots |= {keys[name]: value for name, value in own.items()}
            forms.append(Form(treespec, tuple(keys.values()), shared))
        if LAGS in slots:
            slots[LAGS] = no_lags(params)
        # Each slot's parts are freed before the next is joined.
        slots |= {name: union(params, parts.pop(name)) for name in sorted(parts)}
        return Slots(slots, self.kind, tuple(forms))

    def update(self, grads: Updates, state: PyTree, params: PyTree, context: Context) -> Updated:
        before, after, parts, tree, node = self.split(state), [], [], named(grads.tree), named(params)
        for (transform, paths, _), own in zip(self.members, before, strict=True):
            weights, its = part(node, paths), context._replace(unused=context.unused & paths)
            updates, own = transform.update(grads._replace(tree=part(tree, paths)), own, weights, its)
            after.append(own)
            if context.writes is None:
                parts.append(updates.clipped())
            else:
                context.queue_add(weights, updates)
        joined = with_parts(params, parts) if context.writes is None else None
        return Updates(joined), self.join(state, before, after, context)


def _patched(slot: PyTree, parts: list[PyTree], context: Context) -> PyTree:
    """A shared slot with some groups' new values."""
    is_all_new = sum(len(paths_of(new)) for new in parts) == len(paths_of(slot))
    if context.writes is None or is_all_new or not isinstance(slot, Sharded):
        return with_parts(slot, parts)
    # The other groups have yet to write to these buffers, so joining the parts in new ones would lose that.
    for new in parts:
        for target, value in zip(leaves_of(part(slot, frozenset(paths_of(new)))), new.leaves, strict=True):
            copy = choose(context.when, value.clone(), target)  # It may be a view of the weights.
            context.writes.append(partial(target.copy_, copy))
    return slot


def in_turn(transform: Transform) -> Sequence[Transform]:
    """A chain's transforms, or else just this one."""
    return transform.transforms if isinstance(transform, Chain) else [transform]


def innermost(transform: Transform) -> list[Transform]:
    """The transforms in it that are neither a chain nor a partition."""
    if not isinstance(transform, Combination):
        return [transform]
    return [inner for own in transform.transforms for inner in innermost(own)]


def with_states(
    transform: Transform, state: PyTree, params: PyTree
) -> list[tuple[Transform, PyTree, PyTree]]:
    """Each innermost transform that has a state, with views of that and of its parameters."""
    if not isinstance(transform, Combination):
        return [] if transform.is_stateless else [(transform, state, params)]
    pairs = zip(transform.members, transform.split(state), strict=True)
    return [x for member, own in pairs for x in with_states(member.transform, own, member.own(params))]


def map_states(fn: Callable[..., PyTree], transform: Transform, state: PyTree, params: PyTree) -> PyTree:
    """The state, with `fn(*x)` in the place of the state of each x of `with_states`."""
    if not isinstance(transform, Combination):
        return state if transform.is_stateless else fn(transform, state, params)
    pairs = zip(transform.members, before := transform.split(state), strict=True)
    after = [map_states(fn, member.transform, own, member.own(params)) for member, own in pairs]
    return transform.join(state, before, after, Context())
