"""Checks that every engine must pass. Each rank can make every rank's input, so plain torch is the oracle."""

import weakref
from itertools import product

import torch
from torch.func import grad, jvp, vjp, vmap

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int16, torch.bool]


def inputs(size, shape, dtype=torch.float64, seed=0):
    """Small whole numbers, whose sums are exact in every dtype."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-8, 8, (size, *shape), generator=generator, dtype=torch.int8)
    return values > 5 if dtype == torch.bool else values.to(dtype)


def same(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.cpu(), expected)


def in_place(group, length, dtype, device="cpu"):
    rank, size = group.rank, group.size
    everyone = inputs(size, (size, length), dtype, seed=length)
    total = everyone.sum(0, dtype=dtype)

    def mine():
        return everyone[rank].to(device, copy=True)

    for op, expected in ("sum", total), ("max", everyone.amax(0)), ("min", everyone.amin(0)):
        x = mine().flatten()[1:]  # neither aligned nor divisible
        group.all_reduce(x, op).wait()
        same(x, expected.flatten()[1:])
    x = mine()
    group.all_gather(x).wait()
    same(x, torch.stack([everyone[peer, peer] for peer in range(size)]))
    for separate in False, True:
        x = mine()
        out = torch.empty_like(x[rank]) if separate else x[rank]
        group.reduce_scatter(out, x).wait()
        same(out, total[rank])
        if separate:
            same(x, everyone[rank])
    x = mine()
    group.broadcast(x, size - 1).wait()
    same(x, everyone[-1])
    x, out = mine(), mine()
    group.all_to_all(out, x, [1] * size, [1] * size).wait()
    same(out, everyone[:, rank])
    left, right, out = (rank - 1) % size, (rank + 1) % size, mine()
    group.exchange([(right, x)], [(left, out)]).wait()
    same(out, everyone[left])


def all_dtypes(backend):
    for length, dtype in [*product([37], DTYPES), *product((0, 1), (torch.float64, torch.bool))]:
        in_place(backend.group, length, dtype, backend.device)


def large(backend):
    """Past a slot, past the lending threshold, and round the whole ring."""
    in_place(backend.group, 70_001, torch.bfloat16, backend.device)
    in_place(backend.group, 300_007, torch.float64, backend.device)


def large_sums(backend):
    for dtype in *DTYPES, torch.complex64, torch.uint8:
        everyone = inputs(backend.size, (600_000 // dtype.itemsize,), dtype)
        same(backend.all_reduce(everyone[backend.rank].to(backend.device)), everyone.sum(0, dtype=dtype))


def sums_in_rank_order(backend):
    for length in 5, 400_001:
        everyone = torch.randn(backend.size, length, generator=torch.Generator().manual_seed(0))
        same(backend.all_reduce(everyone[backend.rank]), sum(everyone.unbind()))


def any_order_of_waits(backend):
    cases = [inputs(backend.size, (length,), seed=length) for length in (300_000, 3, 200_000, 0, 70_000)]
    handles = [backend.all_reduce(everyone[backend.rank], wait=False) for everyone in cases]
    for index in torch.randperm(len(cases), generator=torch.Generator().manual_seed(backend.rank)):
        same(handles[index].wait(), cases[index].sum(0))
        assert handles[index].wait() is handles[index].wait()


def many_sends_ahead(backend):
    if backend.rank == 0:
        handles = [backend.send(torch.full((9,), i), dst=1, wait=False) for i in range(100)]
        for handle in reversed(handles):
            handle.wait()
    if backend.rank == 1:
        like = torch.zeros(9, dtype=torch.int64)
        assert [int(backend.recv(like, src=0)[-1]) for _ in range(100)] == list(range(100))


def waiting_lets_go(backend):
    for length in 6, 300_000:
        x = torch.ones(length * backend.size)
        storage = weakref.ref(x.untyped_storage())
        handles = [backend.group.all_reduce(x)]
        handles[0].wait()
        handles.append(backend.group.all_gather(x))
        handles[1].wait()
        handles.append(backend.group.reduce_scatter(x.chunk(backend.size)[backend.rank], x))
        handles[2].wait()
        assert x._version == 0
        del x
        assert storage() is None


def inference_mode(backend):
    with torch.inference_mode():
        handle = backend.all_reduce(torch.ones(300_000), wait=False)
    same(handle.wait(), torch.full((300_000,), float(backend.size)))


def objects(backend):
    expected = [{"rank": rank, "text": "é" * 50 * rank} for rank in range(backend.size)]
    assert backend.all_gather_object(expected[backend.rank]) == expected
    backend.barrier()


def collectives(size):
    """For each collective: the call, and what it gives all ranks as a function of their stacked inputs."""
    rows = [[(src + dst) % 3 for dst in range(size)] for src in range(size)]  # symmetric, with zeros

    def uneven(backend, x):
        mine = rows[backend.rank]
        return backend.all_to_all(x[: sum(mine)], in_rows=mine, out_rows=mine)

    def uneven_reference(xs):
        parts = [xs[src, : sum(rows[src])].split(rows[src]) for src in range(size)]
        return [torch.cat([part[dst] for part in parts]) for dst in range(size)]

    return {
        "sum": (lambda b, x: b.all_reduce(x), lambda xs: [xs.sum(0)] * size),
        "later": (lambda b, x: b.all_reduce(x, wait=False).wait(), lambda xs: [xs.sum(0)] * size),
        "max": (lambda b, x: b.all_reduce(x, op="max"), lambda xs: [xs.amax(0)] * size),
        "min": (lambda b, x: b.all_reduce(x[0, 0], op="min"), lambda xs: [xs[:, 0, 0].amin()] * size),
        "gather": (lambda b, x: b.all_gather(x), lambda xs: [xs.flatten(0, 1)] * size),
        "gather -1": (lambda b, x: b.all_gather(x, dim=-1), lambda xs: [torch.cat(xs.unbind(), 1)] * size),
        "gather uneven": (
            lambda b, x: b.all_gather(x[: b.rank].T, dim=1),
            lambda xs: [torch.cat([x[:rank] for rank, x in enumerate(xs)]).T] * size,
        ),
        "gather scalar": (lambda b, x: b.all_gather(x[0, 0]), lambda xs: [xs[:, 0, 0]] * size),
        "scatter": (lambda b, x: b.reduce_scatter(x), lambda xs: xs.sum(0).chunk(size)),
        "scatter 1": (lambda b, x: b.reduce_scatter(x.T, dim=1), lambda xs: xs.sum(0).T.chunk(size, 1)),
        "broadcast": (lambda b, x: b.broadcast(x, src=size - 1), lambda xs: [xs[-1]] * size),
        "all_to_all": (lambda b, x: b.all_to_all(x), lambda xs: [p.flatten(0, 1) for p in xs.chunk(size, 1)]),
        "uneven": (uneven, uneven_reference),
    }


def transforms(backend, name):
    call, reference = collectives(backend.size)[name]
    rank, close = backend.rank, torch.testing.assert_close
    generator = torch.Generator().manual_seed(0)
    xs, tangents = torch.randn(2, backend.size, 2 * backend.size, 2, generator=generator).double()
    x, before = xs[rank], xs.clone()

    def mine(x):
        return call(backend, x).sin() * (rank + 1)

    def theirs(xs):
        return [out.sin() * (peer + 1) for peer, out in enumerate(reference(xs))]

    my_grad = grad(lambda x: mine(x).sum())
    their_grad = grad(lambda xs: sum(out.sum() for out in theirs(xs)))
    close(mine(x), theirs(xs)[rank])
    close(my_grad(x), their_grad(xs)[rank])
    out, pull = vjp(mine, x)
    close(pull(torch.ones_like(out))[0], their_grad(xs)[rank])
    close(jvp(mine, (x,), (tangents[rank],))[1], jvp(theirs, (xs,), (tangents,))[1][rank])
    close(jvp(my_grad, (x,), (tangents[rank],))[1], jvp(their_grad, (xs,), (tangents,))[1][rank])
    close(
        grad(lambda x: my_grad(x).square().sum())(x), grad(lambda xs: their_grad(xs).square().sum())(xs)[rank]
    )
    batch = torch.stack([xs, tangents, -xs])
    close(vmap(mine, 1)(batch[:, rank].transpose(0, 1)), vmap(theirs)(batch)[rank])
    close(vmap(vmap(my_grad))(batch[None, :, rank])[0], vmap(their_grad)(batch)[:, rank])
    leaf = x.clone().requires_grad_()
    call(backend, leaf).clone().sin().mul(rank + 1).sum().backward()
    close(leaf.grad, their_grad(xs)[rank])
    call(backend, leaf).zero_()
    assert torch.equal(xs, before)
    assert torch.equal(leaf, x)


def all_transforms(backend):
    for name in collectives(backend.size):
        transforms(backend, name)


CHECKS = [
    all_dtypes,
    large,
    large_sums,
    sums_in_rank_order,
    any_order_of_waits,
    many_sends_ahead,
    waiting_lets_go,
    inference_mode,
    objects,
]
