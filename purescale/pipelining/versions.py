"""The versions of its weights that a stage of an asynchronous pipeline keeps, and its updates."""

from collections.abc import Sequence
from functools import partial

import optree
import torch
from torch import Tensor

from purescale.gradients.closing import ClosingVote
from purescale.optim import Optimizer, predict_weights, step
from purescale.optim.optimizer import bind, optimizer_of
from purescale.optim.state import fields_of
from purescale.optim.trees import apart_from, part, with_parts
from purescale.pipelining.base import PipelineBase
from purescale.pipelining.leaves import LeafWeights
from purescale.pipelining.policies import Lookahead
from purescale.schedules import Action
from purescale.trees.lags import Lags
from purescale.trees.outline import PyTree
from purescale.zero.all_gather import gather
from purescale.zero.lazy_weights import LazyBuffer, materialise
from purescale.zero.reach import Reach
from purescale.zero.session import Session


class WeightVersions:
    """The stage sees lazy weights, which read whichever version is held when an operation runs.

    So a backward pass can be given other weights than its forward pass had, and a graph keeps no version
    alive. A step works in place, unless the version that it would overwrite is stashed. A version is a flat
    buffer for each bucket.
    """

    def __init__(
        self, pipeline: PipelineBase, stage: int, opt: Optimizer, trees: PyTree, plan: Lookahead, reach: Reach
    ) -> None:
        """`trees` are the device's parameters and optimizer state. `reach` is that of the whole run."""
        params, state = trees
        if len(pipeline.own_stages) > 1:
            paths = frozenset(map(params.layout.outline.first_name, pipeline.stages[stage].names))
            trees = part(params, paths), take_state(opt, params, state, paths)
        # A donated step copies memory that another tensor shares, so the caller's values stay good.
        trees = optree.tree_map(materialise, trees)
        self.params, self.state = trees
        self._space = space = pipeline.workspace(self.params.layout)
        self._opt, self._plan, self._reach = for_stages(opt, params), plan, reach
        self._held: list[Tensor] = []
        self._predicted: dict[float, list[Tensor]] = {}
        self._stashed: dict[int, list[Tensor]] = {}
        self._for_update: dict[int, list[list[Tensor]]] = {}
        weights, self._buffers = dict[str, Tensor](), list[LazyBuffer]()
        for index, bucket in enumerate(space.layout.held):
            flat = torch.empty(bucket.entries[-1].stop, dtype=bucket.compute_dtype, device="meta")
            lazy = LazyBuffer(partial(self._held.__getitem__, index), space.backend.device)
            self._buffers.append(lazy)
            weights |= {entry.path: lazy.view(entry.path, entry.view(flat)) for entry in bucket.entries}
        self.leaves = LeafWeights(space, weights, Session(self.params, space, gathers=False))

    def choose_for(self, action: Action) -> None:
        """Hold the version that the policy gives this pass."""
        kind, stage, microbatch = action
        forward, backward, sharing = self._plan[stage, microbatch]
        if kind == "F":
            # A stage's leaves outlive each version, so an enclosing autocast would keep casts of the first.
            torch.clear_autocast_cache()
            uses = self._for_update.setdefault(microbatch // sharing, [])
            uses += [] if uses else [self._ahead(forward)] * sharing
            self.hold(uses.pop())
            if backward is None:
                self._stashed[microbatch] = list(self._held)
        elif kind != "W":
            self.hold(self._stashed.pop(microbatch) if backward is None else self._ahead(backward))

    def hold(self, version: list[Tensor]) -> None:
        self._held[:] = version
        for buffer in self._buffers:
            buffer.release()
        for buffer, flat in zip(self._buffers, version, strict=False):
            buffer.hold(flat)

    def update(self, factor: Tensor | None, vote: ClosingVote) -> None:
        """Apply the stage's gradients, times the factor. A refused step is left out, for all to raise."""
        session, backend = self.leaves.session, self._space.backend
        grads = session.finish(factor, is_whole=False)
        self._predicted.clear()
        self.hold([])
        try:
            self.params, self.state = step(self._opt, self.params, self.state, grads, backend, donate=True)
        except ValueError as error:
            vote.refuse(str(error))
        self.leaves.session = Session(self.params, self._space, gathers=False)
        self._reach.missing -= set(self._space.layout.outline.paths) - session.reach.missing
        self._reach.is_astray |= session.reach.is_astray

    def _ahead(self, steps: float) -> list[Tensor]:
        """The whole weights, predicted so many steps from the present ones."""
        if steps not in self._predicted:
            values = self.params
            if steps:
                values = predict_weights(self._opt, values, self.state, self._space.backend, steps=steps)
            gathered = [gather(self._space, index, leaf) for index, leaf in enumerate(values.leaves)]
            for _, handle in gathered:
                handle.wait()
            self._predicted[steps] = [buffer for buffer, _ in gathered]
        return self._predicted[steps]


def for_stages(opt: Optimizer, params: PyTree) -> Optimizer:
    """The optimizer for any part of `params`, with its selectors matched against all of them."""
    return optimizer_of(bind(opt, params).transform, is_staged=True)


def take_state(opt: Optimizer, params: PyTree, state: PyTree, paths: frozenset[str]) -> PyTree:
    """Views of the state of just these parameters, with a count of their own. `params` is the whole tree."""
    fields, treespec = fields_of(state, bind(opt, params).trainable(params))
    return apart_from(state, treespec.unflatten(part(x, paths) if is_tree else x for _, x, is_tree in fields))


def join_states(opt: Optimizer, params: PyTree, state: PyTree, parts: Sequence[PyTree]) -> PyTree:
    """The whole state again, from disjoint parts of `state` that have taken equally many updates."""
    (fields, treespec), joined = fields_of(state, bind(opt, params).trainable(params)), []
    for (_, node, is_tree), *column in zip(fields, *map(treespec.flatten_up_to, parts), strict=True):
        if isinstance(node, Lags):
            joined.append(node.holding(*(lags.numbers() for lags in column)))
        else:
            joined.append(with_parts(node, column) if is_tree else column[0])
    return apart_from(state, treespec.unflatten(joined))
