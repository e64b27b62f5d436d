"""DiLoCo (Douillard et al., 2023): workers train apart, and an outer optimizer follows their mean change.

With SGD inside and plain momentum outside, it is FairScale's SlowMo on local SGD.
"""

import optree
import torch
import torch.nn.functional as F
from torch import nn

import purescale as ps


def train(backend, model, rounds, zero=3):
    mesh = backend.mesh(replica=2, data=backend.size // 2)
    worker, workers = mesh.along("data"), mesh["replica"]  # Workers meet only once a round.
    apply, params = ps.functional(model)
    shared = ps.shard(params, worker, zero=zero)  # All workers must start from the same model.
    inner, outer = ps.optim.adamw(0.003), ps.optim.sgd(0.7, momentum=0.9, nesterov=True)
    inner_state, outer_state, losses = inner.init(shared), outer.init(shared), []
    grad_fn = ps.value_and_grad(lambda params, xy: F.mse_loss(apply(params, xy[0]), xy[1]), worker)
    for batches in rounds:
        params = shared
        for batch in batches:
            loss, grads = grad_fn(params, [x.chunk(backend.size)[backend.rank] for x in batch])
            params, inner_state = ps.step(inner, params, inner_state, grads, worker)
        change = optree.tree_map(lambda a, b: workers.all_reduce(a - b) / workers.size, shared, params)
        shared, outer_state = ps.step(outer, shared, outer_state, change, worker)
        losses.append(loss)
    return torch.stack(losses), ps.unshard(shared, worker)


if __name__ == "__main__":
    torch.manual_seed(0)
    rounds = [[(x, x[:, :4]) for x in inputs] for inputs in torch.randn(20, 5, 32, 16)]
    losses, _ = ps.launch(train, nn.Linear(16, 4), rounds, ranks=4)[0]
    print(f"loss: {losses[0]:.3f} in the first round of five steps, {losses[-1]:.3f} in the last")
