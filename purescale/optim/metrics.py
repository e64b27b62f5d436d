"""What `step(..., metrics=True)` reports: the gradients' norm and the rates."""

from purescale.optim import rates
from purescale.optim.built_in import BuiltIn
from purescale.optim.combinators import with_states
from purescale.optim.from_torch import FromTorch
from purescale.optim.optimizer import Bound
from purescale.optim.state import COUNT
from purescale.optim.transform import Context
from purescale.sharding import global_norm
from purescale.trees.outline import PyTree


def measured(
    bound: Bound, grads: PyTree, state: PyTree, weights: PyTree, context: Context
) -> tuple[Context, list[rates.Scalar]]:
    """The context with the gradients' norm, and that norm followed by each rate."""
    metrics: list[rates.Scalar] = [norm := global_norm(grads, context.backend)]
    for transform, own, _ in with_states(bound.transform, state, weights):
        if isinstance(transform, BuiltIn | FromTorch) and transform.lr is not None:
            metrics.append(rates.rate_at(transform.lr, rates.read_count(own[COUNT])))
    return context._replace(norm=(grads, norm)), metrics


def by_name(norm: rates.Scalar, *found: rates.Scalar) -> dict[str, rates.Scalar]:
    return {"grad_norm": norm} | {f"lr_{n}" if n else "lr": rate for n, rate in enumerate(found)}
