"""Groups of many ranks: their trees and doubling distances, and what a call costs each rank."""

import itertools
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import purescale as ps
from purescale.comm.agreement import on_first_rank, raising_together, require_same
from purescale.comm.backend import Backend, Engine
from purescale.comm.group import Group
from purescale.comm.transports import nccl
from purescale.comm.transports.gloo import GlooTransport
from purescale.comm.transports.history import CallHistory
from tests.comm import conformance

DONE = SimpleNamespace(wait=lambda _: None)


def group_over(gloo, rank, size):
    group = Group(tuple(range(size)), rank)
    group.start = GlooTransport(gloo, 60).start
    return group


class Mail:
    """gloo's sends and receives, among threads."""

    def __init__(self, rank, boxes):
        self.rank, self.boxes = rank, boxes

    def send(self, tensors, peer, tag):
        self.boxes[self.rank, peer, tag].put(tensors[0].clone())
        return DONE

    def recv(self, tensors, peer, tag):
        box = self.boxes[peer, self.rank, tag]
        return SimpleNamespace(wait=lambda _: tensors[0].copy_(box.get(timeout=60)))


@pytest.mark.parametrize(("ranks", "length"), [(9, 0), (9, 1001), (16, 1), (23, 3)])
def test_collectives_of_many_ranks_equal_plain_torch(ranks, length):
    boxes = defaultdict(SimpleQueue)

    def run(rank):
        conformance.in_place(group_over(Mail(rank, boxes), rank, ranks), length, torch.float64)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))


def cost(ranks, call):
    """The most that any of three ranks spends: Python calls to start and in all, sends and bytes."""
    costs = []
    for rank in 0, 1, ranks - 1:
        sent, calls, x = [], itertools.count(), torch.ones(4096)
        gloo = SimpleNamespace(
            send=lambda xs, *_, sent=sent: sent.append(xs[0].nbytes) or DONE, recv=lambda *_: DONE
        )
        call(group := group_over(gloo, rank, ranks), x).wait()
        sent.clear()
        starting = itertools.count()
        threading.setprofile(lambda *_, calls=calls: next(calls))
        sys.setprofile(lambda *_, starting=starting: next(starting))
        handle = call(group, x)
        sys.setprofile(lambda *_, calls=calls: next(calls))
        handle.wait()
        sys.setprofile(None)
        threading.setprofile(None)
        costs.append((start := next(starting), start + next(calls), len(sent), sum(sent)))
    return [max(column) for column in zip(*costs, strict=True)]


@pytest.mark.parametrize(
    ("call", "most_sends"),
    [
        (lambda group, x: group.all_reduce(x[:4], "max"), 5),
        (lambda group, x: group.broadcast(x, 0), 4),
        (lambda group, x: group.all_gather(x), 20),
        (lambda group, x: group.reduce_scatter(x[: len(x) // group.size].clone(), x), 20),
    ],
    ids=["vote", "broadcast", "all_gather", "reduce_scatter"],
)
def test_a_call_over_gloo_costs_little_more_at_1024_ranks_than_at_8(call, most_sends):
    few, many = cost(8, call), cost(1024, call)
    assert many[0] <= few[0]
    assert many[1] < 6 * few[1]
    assert many[2] <= most_sends
    assert many[3] < 1.15 * few[3]


def test_a_vote_over_gloo_costs_a_rank_the_same_at_4096_ranks_as_at_32():
    few, many = (cost(ranks, lambda group, x: group.all_reduce(x[:128])) for ranks in (32, 4096))
    assert many[1] < 1.1 * few[1]  # How often it looks at the thread's lock varies.
    assert many[2:] == few[2:]


def test_a_call_over_nccl_takes_the_same_python_at_1024_ranks_as_at_8():
    def python_calls(ranks):
        group, history, calls = Group(tuple(range(ranks)), 1), CallHistory(), itertools.count()
        transport = nccl.NcclTransport(group, torch.device("cpu"), "", None)
        group.start = lambda call: (history.note(call), transport.start(call))[1]
        x = torch.ones(4096)
        sys.setprofile(lambda *_: next(calls))
        group.all_gather(x).wait()
        group.reduce_scatter(x[: len(x) // ranks], x).wait()
        sys.setprofile(None)
        return next(calls)

    work = SimpleNamespace(wait=int)
    names = dict.fromkeys(("new_group", "_all_gather", "_reduce_scatter"), lambda *_, **__: work)
    with (
        patch.multiple(nccl, **names),
        patch("torch.distributed.all_reduce"),
        patch("torch.accelerator.current_stream", str),
    ):
        assert python_calls(1024) == python_calls(8)


def test_a_mesh_makes_only_the_groups_that_are_asked_for():
    def join(ranks):
        made.append(ranks)
        group = Group(ranks, 0)
        group.start = lambda call: lambda: None
        return group

    made = []
    mesh = Backend(Engine(torch.device("cpu"), join), tuple(range(16))).mesh(
        pipe=2, replica=2, data=2, expert=2
    )
    assert mesh["data"].size == mesh.along("data")["data"].size == 2
    assert made == [tuple(range(16)), (0, 2)]


def test_set_up_takes_as_many_calls_on_any_number_of_ranks_and_gathers_nothing():
    def run(backend):
        require_same(backend, {"a": 1}, str)
        raising_together(backend, list)
        on_first_rank(backend, list)
        mesh = backend.mesh(replica=2, data=backend.size // 2)
        ps.shard(
            {"w": torch.ones(40), "meta": torch.ones(9, device="meta")}, mesh, init=lambda *_: torch.ones(9)
        )
        return [call.kind for call in backend.record]

    few, many = (ps.launch(run, ranks=ranks, engine="simulated")[0] for ranks in (4, 12))
    assert few == many
    assert set(many) == {"all_reduce", "broadcast"}


@pytest.mark.exhaustive
def test_a_call_that_differs_deep_in_the_tree_is_named_long_before_the_timeout():
    def run(backend):
        backend.barrier()
        backend.all_reduce(torch.ones(2 if backend.rank == 7 else 1))

    with pytest.raises(
        ps.CollectiveError, match=r"CollectiveError: Mismatch: rank 1 .* rank 7 .*\n  rank 1: at"
    ):
        ps.launch(run, ranks=10, device="cpu", shared_memory=False, timeout=10_000)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shared_memory", [True, False])
def test_many_real_processes(shared_memory):
    def run(backend):
        mesh = backend.mesh(replica=2, data=5)
        for each in backend, mesh["data"], mesh["replica"]:
            for check in conformance.all_dtypes, conformance.large_sums, conformance.any_order_of_waits:
                check(each)
            conformance.inference_mode(each)
            conformance.objects(each)
        return "passed"

    assert ps.launch(run, ranks=10, device="cpu", shared_memory=shared_memory) == ["passed"] * 10
