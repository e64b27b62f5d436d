"""One microbatch's graph on one stage, and its backward pass: whole (B), or in two halves (I, then W)."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from purescale.comm.scope import refuse
from purescale.gradients.batches.rows import batch_tensors
from purescale.gradients.losses.finding import notes_on
from purescale.gradients.losses.origins import Note
from purescale.gradients.losses.passes import MicrobatchPass
from purescale.gradients.private import base_of, has_hooks, hooks_made
from purescale.modules.weights import value_of
from purescale.pipelining.aliases import ReadOnly, sharing
from purescale.pipelining.leaves import Deferred, LeafWeights
from purescale.pipelining.messages import StageMessage
from purescale.pipelining.serialization import flatten, unflatten
from purescale.pipelining.weight_gradients import WeightGradient, find_weight_gradients
from purescale.spmd.aliases import are_aliases
from purescale.spmd.descriptions import description_of, from_description
from purescale.spmd.tensor import local_of
from purescale.trees.outline import PyTree
from purescale.trees.private import hook_count, leaf_of
from purescale.zero.graphs import nodes_behind
from purescale.zero.lazy_weights import materialise
from purescale.zero.reach import refuse_stray_backward
from purescale.zero.session import GradientSource

_WROTE_INPUT = (
    "the stage wrote in place to an input that may share memory with another input, the microbatch, a weight "
    "or a buffer, which would not follow. Write to a clone of it, or cut the model elsewhere"
)
_WROTE_MICROBATCH = (
    "the microbatch was written in place, but each device has its own. Write to a clone of that tensor; "
    "for a module that writes to its input, have the inputs= of ps.split clone it"
)
Gradients: TypeAlias = tuple[Sequence[Tensor | None], Sequence[int]]
"""For the stage before: one for each tensor that wanted a gradient, and the places of those with hooks."""


class _Annotated(NamedTuple):
    """A stage's output, with what the loss's count and checks need to know of it."""

    output: Any
    notes: list[tuple[Tensor, Note]]


class StageGraph:
    """Links a stage's input to its output. It keeps neither's values, unless the backward pass needs them."""

    def __init__(self, leaves: LeafWeights, scope: MicrobatchPass) -> None:
        self._leaves, self.scope, self._hooks_before = leaves, scope, hooks_made()
        self._read_only: list[ReadOnly] = []
        self._inputs: list[Tensor] = []
        self._input_edges: list[GradientEdge] = []  # In torch 2.11, a bare node dies with its tensor.
        self._input_grads: dict[int, Sequence[Tensor | None]] = {}
        self._deferred: Deferred = []

    def read_only(self, microbatch: PyTree) -> PyTree:
        self._read_only.append(ReadOnly(batch_tensors(microbatch), _WROTE_MICROBATCH))
        return microbatch

    def input_from(self, message: StageMessage) -> Any:
        tensors = list(message.tensors)
        for n, place in enumerate(compress(range(len(tensors)), message.wants_gradient)):
            anchor, receive = self._leaves.session.anchor, partial(self._input_grads.__setitem__, n)
            tensors[place] = _StageInput.apply(anchor, tensors[place].detach, receive)  # type: ignore[no-untyped-call]
        self._inputs = list(compress(tensors, message.wants_gradient))
        self._input_edges = list(map(get_gradient_edge, self._inputs))
        if (mesh := self._leaves.mesh) is not None and message.shardings:
            tensors = list(map(partial(from_description, mesh), tensors, message.shardings))
        self._read_only.append(ReadOnly(compress(tensors, message.is_read_only), _WROTE_INPUT))
        x = unflatten(message.spec, tensors)
        x, notes = x if isinstance(x, _Annotated) else (x, [])
        self.scope.receive(tensors, notes)
        return x

    def message_for(self, output: Any, buffers: Iterable[Tensor], *, is_loss: bool) -> StageMessage:
        """End the forward pass."""
        for given in self._read_only:
            given.require_unwritten()
        if any(grad is not None for (grad,) in self._input_grads.values()):
            refuse_stray_backward("the weights of an earlier stage")
        self._leaves.may_meet_hooks |= hooks_made() != self._hooks_before
        self._hooked = [place for place, tensor in enumerate(self._inputs) if hook_count(tensor)]
        spec, tensors = flatten(output)
        if not is_loss and (notes := notes_on(self.scope, tensors)):
            spec, tensors = flatten(_Annotated(output, notes))
        wholes = list(map(value_of, tensors))
        tensors, shardings = (
            list(map(local_of, wholes)),
            list(map(description_of, wholes)) if self._leaves.mesh else (),
        )
        wants_gradient = list(map(_takes_gradient, tensors))
        self._output_edges = list(map(get_gradient_edge, compress(tensors, wants_gradient)))
        values = list(map(materialise, tensors))
        shares = sharing(
            values, [*buffers, *(local_of(x) for given in self._read_only for x in given.tensors)]
        )
        shares = list(map(or_, shares, are_aliases(wholes))) if shardings else shares
        is_read_only = [shared or self._leaves.holds(x) for x, shared in zip(tensors, shares, strict=True)]
        self._read_only, self._inputs = [], []
        return StageMessage(spec, values, wants_gradient, is_read_only, shardings)

    def backward(self, grads: Gradients, *, is_whole: bool) -> Gradients:
        """The input's gradients. Unless `is_whole`, the weights' matrix products wait for `backward_weights`.

        Those products go straight into the sum, with no temporary. Autograd gives the other weight gradients.
        """
        leaves, count, (values, hooked) = self._leaves, len(self._input_edges), grads
        if hooked or leaves.may_meet_hooks:
            self._check_hooks([self._output_edges[place] for place in hooked])
        roots = [pair for pair in zip(self._output_edges, values, strict=False) if pair[1] is not None]
        self._output_edges, self._input_edges = [], []
        nodes = [edge.node for edge, _ in roots]
        products, others, functions = find_weight_gradients(nodes, leaves.paths, leaves.may_meet_hooks)
        paths = [path for path, *_ in products.values()]
        # Biases wait too, or a unit would be reduced once for each half.
        later = () if is_whole else {*paths, *(path for path in others if leaves.weights[path].dim() < 2)}
        # Autograd runs just what leads to these. The stage's inputs come from Functions too.
        inputs: list[Any] = [GradientEdge(node, 0) for node in (*functions, *products, *others.values())]
        for node in list(products):
            node.register_prehook(partial(_on_output_grad, leaves, [products.pop(node)]))
        if roots and inputs:
            edges, seeds = zip(*roots, strict=True)
            paths += others
            with leaves.accumulating(paths, later) as self._deferred, self.scope.backward(nodes, seeds):
                torch.autograd.backward(edges, seeds, inputs=inputs)
        return [self._input_grads.pop(n, (None,))[0] for n in range(count)], self._hooked

    def backward_weights(self) -> None:
        self._deferred.reverse()
        with torch.no_grad(), self._leaves.accumulating([path for path, *_ in self._deferred]):
            while self._deferred:
                path, add, factors = self._deferred.pop()
                factors.require_unwritten()
                self._leaves.add(path, add, *factors.tensors)

    def _check_hooks(self, hooked: list[GradientEdge]) -> None:
        """Refuse the hooks that would see only a part of what they see in one process."""
        inputs = [edge.node for edge in self._input_edges]
        nodes = list(nodes_behind(edge.node for edge in self._output_edges))
        self._hooked += [inputs.index(edge.node) for edge in hooked if edge.node in inputs]
        used = {edge for node in nodes for edge in node.next_functions} if hooked else ()
        if any((edge.node, edge.output_nr) in used or leaf_of(edge.node) is not None for edge in hooked):
            refuse(
                "a later stage put a gradient hook on an input that this stage uses too, so the hook would "
                "miss a part of the gradient. Register it in this stage, or on a clone of that input"
            )
        on_nodes = {id(leaf) for node in nodes if (leaf := leaf_of(node)) is not None and has_hooks(node)}
        for path, weight in self._leaves.weights.items():
            if hook_count(weight) > 1 or id(weight) in on_nodes:  # One is our own.
                refuse(
                    f"the weight {path!r} has a gradient hook, but a pipeline adds up that gradient in "
                    "pieces. Read or change the gradients that the call returns instead"
                )
        if any(map(has_hooks, inputs)):
            refuse("the stage hooks an input's grad_fn, which belongs to an earlier stage. Register it there")


def _on_output_grad(leaves: LeafWeights, holder: list[WeightGradient], grads: tuple[Any, ...]) -> None:
    path, add, factor = holder.pop()  # The factor must not outlive its use.
    if grads[0] is not None:
        leaves.add(path, add, factor, grads[0])


def _takes_gradient(tensor: Tensor) -> bool:
    """A view that was taken without gradients still says `requires_grad` if its base does."""
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return False
    return tensor.grad_fn is not None or (base := base_of(tensor)) is None or not base.requires_grad


class _StageInput(GradientSource):
    """The source of a stage's input. That is no leaf, so the stage may write to it."""
