import itertools
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import purescale as ps
from purescale.comm.group import Call, Group

X = torch.ones(4)


def simulate(fn, ranks=2):
    return ps.launch(fn, ranks=ranks, engine="simulated")


def send_then_receive(backend):
    handle = backend.send(X, dst=1 - backend.rank, wait=False)
    backend.recv(X, src=1 - backend.rank)
    handle.wait()


def collective_behind_a_receive(backend):
    if backend.rank == 0:
        backend.recv(X, src=1, wait=False)
    backend.all_reduce(X)
    if backend.rank == 1:
        backend.send(X, dst=0)


def one_batch_against_two(backend):
    if backend.rank == 0:
        backend.exchange([(1, X)], [(1, X)])
    else:
        backend.send(backend.recv(X, src=0), dst=0)


def groups_in_two_orders(backend):
    groups = [backend, backend.mesh(pipe=2, data=2)["data"]]
    for handle in [group.all_reduce(X, wait=False) for group in groups[:: -1 if backend.rank % 2 else 1]]:
        handle.wait()


def write_in_flight(start):
    def run(backend):
        x = X.clone()
        handle = start(backend, x)
        x.numpy()[0] = 5  # No version counter sees this.
        handle.wait()

    return run


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda b: b.all_reduce(X[: 1 + b.rank]), "Mismatch.*of 2 x"),
        (lambda b: b.all_reduce(X.int() if b.rank else X), "Mismatch.*int32"),
        (lambda b: b.all_reduce(X.view(2, 2) if b.rank else X), r"Mismatch.*\(2, 2\)"),
        (lambda b: b.all_reduce(X, op="max" if b.rank else "min"), "Mismatch.*max"),
        (lambda b: b.all_gather(X) if b.rank else b.all_reduce(X), "Mismatch.*all_gather"),
        (lambda b: b.broadcast(X, src=b.rank), "Mismatch.*src=1"),
        (lambda b: b.group.all_reduce(X.clone(), label=f"unit {b.rank}").wait(), "Mismatch.*unit 1"),
        (lambda b: b.recv(X[:2], src=0) if b.rank else b.send(X, dst=1), "Mismatch.*of 2 x"),
        (lambda b: b.rank and b.all_reduce(X), "(?s)Deadlock.*rank 0 has returned.*rank 1 is in all_reduce"),
        (lambda b: b.rank and b.send(X, dst=0, wait=False), "never joined"),
        (send_then_receive, "(?s)Mismatch.*float32 from rank 0 to rank 1.*from rank 1 to rank 0"),
        (one_batch_against_two, "Mismatch.*from rank 0 to rank 1 and 4 x torch.float32 from rank 1"),
        (collective_behind_a_receive, "Mismatch.*exchange"),
        (write_in_flight(lambda b, x: b.group.all_reduce(x)), "rank 1 wrote to a tensor of all_reduce"),
        (write_in_flight(lambda b, x: b.group.reduce_scatter(torch.empty(2), x)), "wrote .* reduce_scatter"),
        (write_in_flight(lambda b, x: b.group.all_gather(x)), "wrote to a tensor of all_gather"),
        (write_in_flight(lambda b, x: b.group.broadcast(x, 1)), "rank 1 wrote to a tensor of broadcast"),
    ],
)
def test_what_would_hang_or_corrupt_on_gpus_is_reported(fn, message):
    threads = threading.active_count()
    with pytest.raises(ps.CollectiveError, match=message):
        simulate(fn)
    assert threading.active_count() <= threads


def test_ranks_must_use_their_groups_in_one_order():
    with pytest.raises(ps.CollectiveError, match=r"(?s)Deadlock.*ranks \[0, 1, 2, 3\].*ranks \[0, 1\]"):
        simulate(groups_in_two_orders, ranks=4)


def test_no_part_of_an_exchange_moves_until_all_its_peers_have_joined():
    def run(backend):
        if backend.rank == 0:
            backend.exchange([(1, X)], [(2, X)])
        else:
            backend.send(backend.recv(X, src=backend.rank - 1), dst=(backend.rank + 1) % 3)

    with pytest.raises(ps.CollectiveError, match=r"(?s)Deadlock.*rank 2 is in exchange of .* from rank 1"):
        simulate(run, ranks=3)


@pytest.mark.parametrize("kind", ["all_reduce", "exchange"])
def test_a_call_on_the_host_does_not_match_one_on_a_device(kind):
    def signature_with(rank, x):
        uneven = ([(1 - rank, x)], [(1 - rank, x)]) if kind == "exchange" else None
        return Call(Group((0, 1), rank), kind, "", x, x, uneven=uneven).signature_with(1 - rank)

    assert signature_with(0, X) == signature_with(1, X) != signature_with(1, X.to("meta"))


def test_results_are_poison_until_the_wait():
    def run(backend):
        x = X.clone()
        handle = backend.group.all_gather(x)
        backend.barrier()
        early = x.isnan().tolist()
        handle.wait()
        return early, x.tolist()

    assert simulate(run)[0] == ([False, False, True, True], [1, 1, 1, 1])


def test_record_has_order_and_bytes():
    def run(backend):
        x = torch.ones(8)
        gather = backend.group.all_gather(x, label="a")
        backend.group.all_reduce(x.clone(), label="b").wait()
        gather.wait()
        backend.reduce_scatter(x)
        return backend.record

    record = simulate(run, ranks=4)[1]
    assert [(event.phase, event.label, event.bytes) for event in record[:4]] == [
        ("start", "a", 24),
        ("start", "b", 48),
        ("wait", "b", 0),
        ("wait", "a", 0),
    ]
    assert (record[4].kind, record[4].ranks, record[4].bytes) == ("reduce_scatter", (0, 1, 2, 3), 24)


def test_collectives_run_from_hooks_in_backward():
    def run(backend):
        weight = torch.ones(2, requires_grad=True)
        weight.register_hook(backend.all_reduce)
        (weight * (backend.rank + 1)).sum().backward()
        return weight.grad.tolist()

    assert simulate(run, ranks=3) == [[6, 6]] * 3


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


def test_each_rank_has_its_own_generators():
    def run(backend, pause):
        first = draw()
        if pause:
            backend.barrier()
        return first, draw()

    outer = random.getstate()
    runs = []
    for seed, pause in (0, False), (0, True), (1, True):
        torch.manual_seed(seed)
        runs.append(ps.launch(run, pause, ranks=3, engine="simulated"))
    assert runs[0] == runs[1] != runs[2]
    assert len({value for rank in runs[0] for values in rank for value in values}) == 18
    assert random.getstate() == outer


def test_numpy_draws_as_in_a_process_of_its_own():
    def run(backend):
        np.random.seed(backend.rank)
        draws = []
        for count in 1, 0, 1, 0, 0, 1, 1, 700:  # Normal values are made in pairs, and one is kept.
            draws += np.random.randn(count).tolist()
            backend.barrier()
        return draws

    assert simulate(run, ranks=3) == [np.random.RandomState(rank).randn(704).tolist() for rank in range(3)]


def test_the_first_failure_is_raised_with_its_cause():
    def run(backend):
        if backend.rank == 2:
            raise KeyError("bad row")
        backend.barrier()

    with pytest.raises(ps.CollectiveError, match=r"(?s)^rank 2 raised KeyError: 'bad row'.*in run") as caught:
        simulate(run, ranks=4)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("start", [simulate, lambda fn: ps.dry_run(fn, ranks=2)], ids=["simulated", "dry"])
def test_ctrl_c_ends_the_rank_that_computes_and_those_that_wait(start):
    def run(backend):
        threads.append(threading.current_thread())
        if backend.size > len(threads) and start is simulate:
            backend.barrier()
        while not is_over:  # Python misses a signal that comes just as its main thread begins to wait.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.001)

    def interrupt_once(*_):
        if not next(signals):
            raise KeyboardInterrupt

    threads, signals, is_over = [], itertools.count(), False
    previous = signal.signal(signal.SIGINT, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            start(run)
        for thread in threads:
            thread.join(30)
        assert not any(thread.is_alive() for thread in threads)
    finally:
        is_over = True
        signal.signal(signal.SIGINT, previous)


def calls_of_one_round(ranks):
    """How many functions all ranks call, for one of each collective and a message round a ring."""
    calls = itertools.count()

    def run(backend):
        x, rank = torch.ones(64), backend.rank
        sys.setprofile(lambda *_: next(calls))
        backend.reduce_scatter(backend.all_gather(backend.all_reduce(backend.broadcast(x, src=1))))
        backend.exchange([((rank + 1) % ranks, x)], [((rank - 1) % ranks, x)])
        for handle in [backend.all_reduce(x, wait=False) for _ in range(4)]:  # as prefetching does
            handle.wait()
        sys.setprofile(None)

    ps.launch(run, ranks=ranks, engine="simulated")
    return next(calls)


def test_the_work_grows_as_the_ranks_do():
    assert calls_of_one_round(64) < 1.1 * 8 * calls_of_one_round(8)


def test_ranks_dispatch_modes_do_not_outlast_the_launch():
    def run(backend):
        with FlopCounterMode(display=False):
            backend.barrier()
        backend.barrier()
        return is_in_torch_dispatch_mode()

    assert [*ps.launch(run, ranks=3, engine="simulated"), is_in_torch_dispatch_mode()] == [False] * 4
