import pickle
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purescale as ps
from purescale.comm.backend import local_backend
from tests.comm import conformance


def simulate(fn, *args, ranks=2):
    return ps.launch(fn, *args, ranks=ranks, engine="simulated")


# The simulated engine has one path for all sizes.
@pytest.mark.parametrize("check", [check for check in conformance.CHECKS if check is not conformance.large])
def test_conformance(check):
    simulate(check, ranks=3)


@given(st.integers(1, 8), st.integers(0, 20), st.sampled_from(conformance.DTYPES))
def test_calls_equal_plain_torch(ranks, length, dtype):
    simulate(lambda backend: conformance.in_place(backend.group, length, dtype), ranks=ranks)


@pytest.mark.parametrize(("name", "ranks"), list(product(conformance.collectives(1), (1, 3))))
def test_transforms_equal_plain_torch(name, ranks):
    simulate(conformance.transforms, name, ranks=ranks)


def test_host_calls_work_under_transforms():
    def loss(x, backend):
        backend.barrier()
        return x * sum(backend.all_gather_object(backend.rank + 1))

    assert simulate(lambda backend: torch.func.grad(loss)(torch.ones(()), backend)) == [3, 3]


def test_an_uneven_all_gather_of_unsigned_tokens():
    def run(backend):
        return backend.all_gather(torch.full((1 + backend.rank,), backend.rank, dtype=torch.uint16)).tolist()

    assert simulate(run) == [[0, 1, 1]] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_uneven_all_gather_keeps_its_type_under_autocast(dtype):
    def run(backend):
        x = torch.full((1 + backend.rank,), backend.rank + 1, dtype=dtype, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            (whole := backend.all_gather(x)).square().sum().backward()
        return whole.dtype, whole.tolist(), x.grad.tolist()

    assert simulate(run) == [(dtype, [1, 2, 2], [4]), (dtype, [1, 2, 2], [8, 8])]
    assert (
        ps.dry_run(torch.autocast("cpu")(lambda b: b.all_gather(X.to(dtype)).dtype), ranks=2).result == dtype
    )


def test_a_sent_tensor_may_be_changed_at_once():
    def run(backend):
        x = torch.full((2, 3), float(backend.rank)).T
        handle = backend.exchange([(1 - backend.rank, x)], [(1 - backend.rank, x)], wait=False)
        others = [call(x.T, wait=False) for call in (backend.reduce_scatter, backend.all_to_all)]
        x.fill_(7)
        assert [other.wait().tolist() for other in others] == [[[1] * 3], [[0] * 3, [1] * 3]]
        return handle.wait()[0].tolist()

    assert simulate(run) == [[[1, 1]] * 3, [[0, 0]] * 3]


def test_tensors_whose_memory_is_not_their_value():
    def run(backend):
        x = torch.ones(2, requires_grad=True)
        backend.all_gather(x).sgn().sum().backward()  # Its gradient is a zero with no memory.
        return x.grad.tolist(), backend.reduce_scatter(torch.tensor([1j, 2j]).conj()).item()

    assert simulate(run) == [([0, 0], -2j), ([0, 0], -4j)]


@given(st.permutations(["data", "replica", "pipe", "expert"]), st.sampled_from([(2, 1, 3, 1), (2, 2, 1, 2)]))
def test_mesh_is_row_major(names, sizes):
    places = [dict(zip(names, place, strict=True)) for place in product(*map(range, sizes))]

    def run(backend):
        mesh = backend.mesh(**dict(zip(names, sizes, strict=True)))
        calls = len(backend.record)
        parts = [mesh["data"], mesh.along("pipe", "data"), mesh.along("data", "pipe")["pipe"], mesh.along()]
        assert len(backend.record) == calls
        assert list(parts[1].axes) == [name for name in names if name in ("data", "pipe")]
        return [(part.rank, part.all_gather(torch.tensor(backend.rank)).tolist()) for part in parts]

    for rank, parts in enumerate(simulate(run, ranks=len(places))):
        for axes, (index, members) in zip([{"data"}, {"pipe", "data"}, {"pipe"}, set()], parts, strict=True):
            fixed = set(names) - axes
            assert members == [
                i for i, at in enumerate(places) if all(at[a] == places[rank][a] for a in fixed)
            ]
            assert members[index] == rank


def test_missing_axes_have_size_one():
    def run(backend):
        mesh = backend.mesh(data=2)
        return dict(backend.axes), backend.along("data").size, mesh.along("expert", "data").size

    assert simulate(run) == [({}, 1, 2)] * 2


X = torch.ones(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.mesh(data=3), "multiply to the 2 ranks"),
        (lambda b: b.mesh(data=-1, pipe=-2), "positive integer"),
        (lambda b: b.mesh(dta=2), "no mesh axis 'dta'"),
        (lambda b: b.mesh(data=1 + b.rank, pipe=2 - b.rank), "rank 1 for {'data': 2"),
        (lambda b: b.mesh(data=2)["pipe"], "no axis 'pipe'"),
        (lambda b: b.all_reduce(X, op="mean"), "not 'mean'"),
        (lambda b: b.all_reduce(1.5), "not float"),
        (lambda b: b.all_reduce(X.to_sparse()), "Sparse"),
        (lambda b: b.all_gather(X, dim=1), "no dimension 1"),
        (lambda b: b.reduce_scatter(X), "multiple of 2"),
        (lambda b: b.all_to_all(X, in_rows=[1, 2]), "both"),
        (lambda b: b.all_to_all(X, in_rows=[1, 1], out_rows=[1, 1]), "add up to 3"),
        (lambda b: b.broadcast(X, src=2), "no rank 2"),
        (lambda b: b.send(X, dst=-1), "no rank -1"),
        (lambda b: b.send(X, dst=b.rank), "sends itself"),
        (lambda b: torch.func.vmap(lambda x: b.recv(x, src=0))(X), "under torch.func"),
        (lambda b: b.group.all_reduce(torch.ones(2, 2).T), "contiguous"),
        (lambda b: b.group.all_reduce(X.to("meta")), "no memory"),
        (pickle.dumps, "belongs to its rank"),
    ],
)
def test_bad_calls_are_refused_and_leave_the_backend_working(call, message):
    def run(backend):
        with pytest.raises((ValueError, TypeError), match=message):
            call(backend)
        return backend.all_reduce(X).tolist()

    assert simulate(run) == [[2, 2, 2]] * 2


def test_local_backend():
    backend = local_backend("cpu")
    assert (backend.rank, backend.size, backend.mesh(data=1)["data"].size) == (0, 1, 1)
    conformance.all_dtypes(backend)
    with pytest.raises(ValueError, match="simulated"):
        backend.record  # noqa: B018
