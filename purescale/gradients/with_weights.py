"""A function of whole weights as one of sharded parameters, without gradients."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import optree
from torch import Tensor

from purescale.comm.agreement import raising_together
from purescale.comm.backend import Backend
from purescale.comm.scope import LOSS_SCOPE, needs_peers, refuse
from purescale.comm.undispatched import requiring_dispatch
from purescale.gradients.arguments import Arguments
from purescale.gradients.batches.cutting import CutBatch
from purescale.gradients.batches.same_rows import require_same_rows
from purescale.gradients.calls import calling
from purescale.gradients.closing import ClosingVote
from purescale.gradients.losses.passes import LossCache, MicrobatchPass
from purescale.gradients.of_weights import OfWeights
from purescale.layout.axes import IN_MODEL_AXES
from purescale.layout.sharded import Sharded
from purescale.modules.autocast import mixed_precision
from purescale.sharding.mesh import along
from purescale.trees.generators import ambient_generators, seeded
from purescale.trees.outline import PyTree
from purescale.trees.split_value import with_whole_values
from purescale.trees.templates import Survey
from purescale.zero.lazy_weights import materialise
from purescale.zero.session import Session
from purescale.zero.workspace import Workspace

R = TypeVar("R")


def with_weights(
    fn: Callable[..., R], backend: Backend | None = None, *, gather: Literal["once"] | None = None
) -> Callable[..., R]:
    """Make `run(params, *args, **kwargs)`, which calls `fn` on whole weights, without gradients.

    It is for generating and predicting. Weights are gathered as the ZeRO level says, and a pipeline's unit by
    unit. With `gather="once"` the whole model is gathered at the start, and freed at the end. Tensors among
    the arguments are moved to the device, and sharded trees read like whole ones.

    Every rank calls `run` and gets its own result; one that finishes early serves the others until they have.
    That covers weights only. If `fn` itself communicates, as a mixture of experts does, every rank must make
    the same calls, on no rows once it has finished; otherwise a `CollectiveError` is raised.

    Example:
        >>> apply, params = ps.functional(nn.Linear(3, 2))
        >>> ps.with_weights(apply)(ps.shard(params, None), torch.ones(5, 3)).shape
        torch.Size([5, 2])
    """
    if gather not in (None, "once"):
        raise ValueError(f'gather must be "once" or None, not {gather!r}')
    return WithWeights("with_weights", fn, backend, all_stages=True, may_stream=gather is None)


class WithWeights(OfWeights):
    """What `with_weights` returns."""

    @needs_peers
    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(*args, **kwargs)
        with calling("ps.with_weights", (params, arguments.trees), self._spaces.values(), False) as caller:
            params, space = self._prepare(params, arguments.layouts)
            backend, layout = space.backend, space.layout
            session = Session(params, space, arguments.trees, differentiate=False)
            alone = along(backend, layout, ())
            # Its rows are no part of a global batch.
            scope = MicrobatchPass(LossCache(False), alone, CutBatch(None, 1, alone).agree(), 0, traces=False)
            scope.mesh = backend
            dispatch = requiring_dispatch(layout.size(*IN_MODEL_AXES) > 1)
            autocast = mixed_precision(layout.precision, backend.device)
            draws = seeded(_shared_seed(space, (args, kwargs)), backend.device)
            with autocast, session.phase(None), scope.forward(()), dispatch, draws:
                result = arguments.bound(self._fn, session, backend.device)(session.tree())
                caller.refuse_lost_gradient(result)
                result = optree.tree_map(materialise, with_whole_values(result) if space.mesh else result)
            session.close()
            if not self._options["may_stream"]:
                space.pool.clear()
        # An enclosing loss has a vote of its own, and may run on some ranks only.
        voters = backend if LOSS_SCOPE.get() is None else alone
        if problem := ClosingVote(problem=scope.problem).start(voters).wait().problem:
            refuse(problem)
        return result


def _shared_seed(space: Workspace, inputs: Any) -> int | None:
    """The ranks that split values must have one input, and sample one token. In a loss they have and do."""
    if space.mesh is None or LOSS_SCOPE.get() is not None:
        return None
    tensors = Survey(
        inputs, lambda x: isinstance(x, Tensor), opens=lambda x: not isinstance(x, Sharded)
    ).holes
    own = [ambient_generators(space.backend.device)[0].draw()]
    return raising_together(
        space.backend, lambda: require_same_rows(space.sharers, tensors, (), own, may_wait=True)
    )[0]
