"""CLIP's loss, in which each pair is told from those of all ranks. Ranks may have any numbers of rows."""

import torch
import torch.nn.functional as F
from torch import nn

import purescale as ps


def train(backend, towers, batches, zero=3):
    (left, a), (right, b) = map(ps.functional, towers)
    params = ps.shard({"left": a, "right": b}, backend, zero=zero)

    def loss_fn(params, batch):
        u, v = F.normalize(left(params["left"], batch[0])), F.normalize(right(params["right"], batch[1]))
        rivals = sum((10 * x @ backend.all_gather(y).T).logsumexp(1) for x, y in ((u, v), (v, u)))
        return ps.Mean((rivals / 2 - 10 * (u * v).sum(1)).sum(), len(u))

    # A rank with no rows must still take part in the all-gathers.
    grad_fn, opt = ps.value_and_grad(loss_fn, backend, run_empty=True), ps.optim.adam(0.05)
    state, losses = opt.init(params), []
    for batch in batches:
        loss, grads = grad_fn(params, [x.tensor_split(backend.size)[backend.rank] for x in batch])
        params, state = ps.step(opt, params, state, grads, backend, donate=True)
        losses.append(loss)
    return torch.stack(losses), ps.unshard(params, backend)


if __name__ == "__main__":
    torch.manual_seed(0)
    batches = [(x, x.flip(1)) for x in torch.randn(30, 31, 16)]
    losses, _ = ps.launch(train, [nn.Linear(16, 8), nn.Linear(16, 8)], batches, ranks=2)[0]
    print(f"loss over 31 pairs: {losses[0]:.3f} at first, {losses[-1]:.3f} at the end")
