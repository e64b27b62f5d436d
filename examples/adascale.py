"""AdaScale (Johnson et al., 2020): raise the rate as far as averaging over workers removes noise."""

import optree
import torch
import torch.nn.functional as F
from torch import nn

import purescale as ps


def train(backend, model, batches, zero=3):
    mesh = backend.mesh(replica=2, data=backend.size // 2)
    worker, workers = mesh.along("data"), mesh["replica"]  # A worker shards the model, and has a small batch.
    apply, params = ps.functional(model)
    params, scale = ps.shard(params, worker, zero=zero), workers.size
    grad_fn = ps.value_and_grad(lambda params, xy: F.mse_loss(apply(params, xy[0]), xy[1]), worker)
    state, signal, noise, gains = ps.optim.sgd(0.05, momentum=0.9).init(params), 0, 0, []
    for batch in batches:
        _, own = grad_fn(params, [x.chunk(backend.size)[backend.rank] for x in batch])
        grads = optree.tree_map(lambda g: workers.all_reduce(g) / scale, own)
        small, large = workers.all_reduce(ps.vdot(own, own, worker)) / scale, ps.vdot(grads, grads, worker)
        variance = (small - large) * scale / (scale - 1)
        decay = 1 - scale / 1000  # Both averages have the same bias, which cancels in the gain.
        noise = decay * noise + variance.clamp(min=1e-6)
        signal = decay * signal + (large - variance / scale).clamp(min=0)
        gains.append(gain := (noise + signal) / (noise / scale + signal))
        params, state = ps.step(ps.optim.sgd(0.05 * gain, momentum=0.9), params, state, grads, worker)
    return torch.stack(gains), ps.unshard(params, worker)


if __name__ == "__main__":
    torch.manual_seed(0)
    batches = [(x, x[:, :4] + torch.randn(32, 4)) for x in torch.randn(40, 32, 16)]
    gains, _ = ps.launch(train, nn.Linear(16, 4), batches, ranks=4)[0]
    print(f"gain with two workers: {gains[0]:.2f} at first, {gains[-1]:.2f} when mostly noise is left")
