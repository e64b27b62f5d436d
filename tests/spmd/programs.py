"""Random small programs on a value of shape (rows, length, width), with random plans for their weights."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import purescale as ps


class Cube(torch.autograd.Function):
    """It saves its input and its result, and its backward is not linear."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, y := (x * scale).tanh(), scale)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y, scale = ctx.saved_tensors
        inner = (grad * (1 - y * y)).clamp(-0.02, 0.02)
        return inner * scale, (inner * x).sum((0, 1)) if ctx.needs_input_grad[1] else None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().clone().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.clone().numpy() * 2)


def attention(x, weight, heads=3, groups=3, **options):
    query = F.linear(x, weight(heads * 2, x.size(2))).unflatten(-1, (heads, 2)).transpose(1, 2)
    key, value = (
        F.linear(x, weight(groups * 4, x.size(2))).view(*x.shape[:2], 2, groups, 2).permute(2, 0, 3, 1, 4)
    )
    y = F.scaled_dot_product_attention(query, key, value, enable_gqa=heads != groups, **options)
    return y.transpose(1, 2).reshape(*x.shape[:2], -1)


def eager_attention(x, weight):
    query, key, value = (x @ weight(x.size(2), 12)).view(*x.shape[:2], 2, 6).transpose(1, 2).chunk(3, -1)
    scores = (query @ key.mT).masked_fill(torch.ones(x.size(1), x.size(1)).triu(1).bool(), -torch.inf)
    return torch.einsum("bhqk,bhkd->bqhd", scores.softmax(-1), value).flatten(2)


def gated(x, weight):
    gate, up, rest = F.linear(x, weight(7, x.size(2)), weight(7)).split([3, 3, 1], dim=-1)
    return F.silu(gate) * up + rest


def hooked(x, _):
    x = x * 1
    early = x.sin()
    x.register_hook(lambda grad: grad.clamp(-0.01, 0.01) / (1 + grad.norm()))
    return x + early


def writes_through_view(x, _):
    x = x * 1
    before = x.transpose(0, 2)
    x[:, 0].mul_(2)
    x[..., -1:] += 1
    return x + before.transpose(0, 2)


def writes_to_base(x, weight):
    x = F.linear(x, weight(5, x.size(2)))
    view = x.view(-1, 5)
    x += weight(5)
    x.relu_()
    return view.view_as(x)


def assigns(x, weight):
    y = x.clone()
    y[x > 0.1] = 0.3
    y[:, -1] = weight(x.size(2))
    plain = torch.zeros(x.shape, dtype=x.dtype)
    plain[:, :] += y
    return plain


def inner_gradient(x, weight):
    x = x * weight(x.size(2))
    (grad,) = torch.autograd.grad(F.linear(x, weight(3, x.size(2))).sin().sum(), x, create_graph=True)
    return x + grad


def looks_up(x, weight):
    ids = (torch.arange(x.shape[:2].numel()).view(x.shape[:2]) * 5) % 7
    return x + F.embedding(ids, weight(7, x.size(2)), padding_idx=5)


def recomputed(x, weight):
    first, second = weight(5, x.size(2)), weight(4, 5)
    return ps.remat(lambda x: F.linear(F.gelu(F.linear(x, first)), second))(x)


def checkpointed(x, weight):
    first, scale = weight(5, x.size(2)), weight(5)
    return torch.utils.checkpoint.checkpoint(
        lambda x: Cube.apply(F.linear(x, first), scale), x, use_reentrant=False
    )


def transformed(x, weight):
    matrix = weight(3, x.size(2))
    return torch.func.vmap(lambda row: F.linear(row, matrix).sin())(x)


STEPS = {
    "linear": lambda x, weight: F.linear(x, weight(5, x.size(2)), weight(5)),
    "residual": lambda x, weight: (
        x + F.linear(F.linear(x, weight(7, x.size(2))).relu(), weight(x.size(2), 7))
    ),
    "addmm": lambda x, weight: torch.addmm(weight(6), x.flatten(0, 1), weight(x.size(2), 6), beta=2).view(
        *x.shape[:2], 6
    ),
    "transposed": lambda x, weight: x @ weight(4, x.size(2)).T,
    "scale": lambda x, weight: x * (1 + weight(x.size(2))),
    "scalar": lambda x, weight: x * weight(),
    "layer norm": lambda x, weight: F.layer_norm(x, x.shape[2:], weight(x.size(2)), weight(x.size(2))),
    "rms norm": lambda x, _: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "softmax": lambda x, _: x.softmax(-1) + x.log_softmax(1),
    "pool": lambda x, _: x - x.mean(1, keepdim=True) + x.amax(1).unsqueeze(1) + x.sum((1, 2))[:, None, None],
    "top": lambda x, _: x + x.topk(1).values + x.max(dim=1, keepdim=True).values,
    "rotate": lambda x, _: torch.cat([-x[..., x.size(2) // 2 :], x[..., : x.size(2) // 2]], -1),
    "stack": lambda x, _: (
        torch.stack([x, x.cos()], -1).flatten(2)[..., ::2] + x.repeat_interleave(2, 2)[..., 1::2]
    ),
    "shift": lambda x, _: F.pad(x[:, 1:], (0, 0, 1, 0)) + x[:, :1] + x[:, -1].unsqueeze(1),
    "prepend": lambda x, weight: torch.cat([weight(1, 1, x.size(2)).expand(len(x), -1, -1), x], 1),
    "swap": lambda x, _: x.transpose(1, 2).contiguous(),
    "regroup": lambda x, _: x.reshape(len(x), x.size(2), x.size(1)),
    "convolve": lambda x, weight: F.conv1d(x.mT, weight(4, x.size(2), 3), weight(4), padding=1).mT,
    "recur": lambda x, _: x.cumsum(1).flip(1).cummax(2).values,
    "where": lambda x, _: torch.where(x > 0, x, 0.1 * x).float().double() * 0 + x.clamp(min=-0.5),
    "causal": lambda x, weight: attention(x, weight, is_causal=True),
    "grouped": lambda x, weight: attention(x, weight, 4, 2, is_causal=True),
    "one head": lambda x, weight: attention(x, weight, 1, 1, is_causal=True),
    "biased": lambda x, weight: attention(x, weight, 2, 1, attn_mask=weight(2, x.size(1), x.size(1))),
    "function": lambda x, weight: Cube.apply(x, weight(x.size(2))),
    "reverse": lambda x, _: Reverse.apply(x) * 1,
    "dirty": lambda x, _: DoubleInPlace.apply(x * 1),
    "numpy": lambda x, _: InNumPy.apply(x),
} | {
    step.__name__: step
    for step in (
        *(eager_attention, gated, hooked, writes_through_view, writes_to_base, assigns, inner_gradient),
        *(looks_up, recomputed, checkpointed, transformed),
    )
}


def cross_entropy(x, **options):
    target = (torch.arange(x.shape[:2].numel()).view(x.shape[:2]) * 3) % (x.size(2) + 1) - 1
    target[0, 0] = 0
    return F.cross_entropy(x.flatten(0, 1), target.flatten(), ignore_index=-1, **options)


LOSSES = {
    "mean": lambda x: x.sin().mean(),
    "sum": lambda x: x.sin().sum(),
    "cross-entropy": cross_entropy,
    "smoothed": lambda x: cross_entropy(x, label_smoothing=0.2),
    "by class": lambda x: F.nll_loss(x.log_softmax(2).mT, torch.zeros(x.shape[:2], dtype=torch.long)),
}


def program(steps, loss, shape):
    """A loss function, its parameters and its batch."""
    generator, params = torch.Generator().manual_seed(0), {}

    def loss_fn(params, x):
        names = map(str, range(1000))

        def weight(*shape):
            if (name := next(names)) not in params:
                params[name] = 0.5 * torch.randn(shape, generator=generator, dtype=torch.float64)
            return params[name]

        x = F.linear(x, weight(5, x.size(2)))
        for step in steps:
            x = STEPS[step](x, weight)
        return LOSSES[loss](x)

    batch = torch.randn(shape, generator=generator, dtype=torch.float64)
    loss_fn(params, batch.clone().requires_grad_())
    return loss_fn, params, batch


programs = st.tuples(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5),
    st.sampled_from(list(LOSSES)),
    st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(2, 4)),
)
