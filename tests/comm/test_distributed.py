"""The real transports. A launch costs seconds, so each serves many checks."""

import gc
import os
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import purescale as ps
from purescale.comm import private
from purescale.comm.group import Call
from purescale.comm.transports import distributed, gloo, rounds
from purescale.comm.transports.gloo import GlooTransport
from purescale.comm.transports.shared_memory.rings import RingTransport
from tests.comm import conformance
from tests.comm.test_launching import eventually
from tests.comm.test_simulated import one_batch_against_two, send_then_receive

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="shared memory needs Linux")
X = torch.ones(4)


def rings_only():
    backend = ps.connect(device="cpu", timeout=60)
    backend.group.host.lends = False
    return backend


def on_every_transport(backend):
    tcp = ps.connect(device="cpu", timeout=60, shared_memory=False)
    assert (type(backend.group.host), type(tcp.group.host)) == (RingTransport, GlooTransport)
    checked = ps.connect(device="cpu", timeout=60, check_calls=True)
    for each in backend, rings_only(), tcp:
        for check in conformance.CHECKS:
            check(each)
    with patch.object(gloo, "_ROUND_BYTES", 100_000):  # many pieces, and a short last one
        conformance.sums_in_rank_order(tcp)
    with patch.object(rounds, "FEW_RANKS", 1), patch.object(gloo, "FEW_RANKS", 1):
        for each in backend, tcp:
            conformance.in_place(each.group, 37, torch.float32)
    conformance.in_place(checked.group, 5, torch.float32)
    return "passed"


def nothing_grows(backend):
    def use(steps):
        for _ in range(steps):
            backend.all_reduce(X)
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(gc.get_objects())

    (files, objects), (files_after, objects_after) = use(300), use(200)
    assert files_after == files
    assert objects_after < objects + 100


def beside_a_group_of_some_ranks():
    dist.new_group([0])
    backend = ps.connect(device="cpu", timeout=60)
    assert backend.all_reduce(X)[0] == backend.size


def a_tensor_on_another_device_is_refused(backend):
    with pytest.raises(ValueError, match=r"not on meta: move it to backend\.device"):
        backend.group.start(Call(backend.group, "all_reduce", "", X.to("meta"), X.to("meta")))


def everything(backend):
    if backend.size == 2:  # The simulated engine has the transforms on three ranks.
        beside_a_group_of_some_ranks()
        a_tensor_on_another_device_is_refused(backend)
        nothing_grows(backend)
        conformance.all_transforms(backend)
    return on_every_transport(backend)


@pytest.mark.parametrize("ranks", [2, 3])
def test_transports(ranks):
    assert ps.launch(everything, ranks=ranks, device="cpu", timeout=60) == ["passed"] * ranks


def test_nccl_is_for_ranks_that_each_have_a_gpu_whatever_its_number():
    def run(backend):
        def with_gpus(*gpus):
            with patch.object(distributed, "_identify_gpu", return_value=gpus[backend.rank]):
                return distributed.World(
                    backend.device, distributed.Options(60, False, False), owns_default_group=False
                ).has_own_gpus

        with patch.object(dist, "is_nccl_available", return_value=False):
            return [with_gpus("a", "b"), with_gpus("a", "a"), with_gpus("a", None)]

    assert ps.launch(run, ranks=2, device="cpu") == [[True, False, False]] * 2


def test_subgroups_form_though_ranks_are_in_different_numbers_of_groups_and_bound_to_devices():
    def run(backend):
        dist.new_group([0])
        dist.group.WORLD.bound_device_id = bound = torch.device("cuda", backend.rank)  # as `device_id` does
        ranks, real = backend.mesh(replica=2, data=2)["replica"].group.ranks, dist.new_group
        with patch.object(dist, "new_group", lambda *args, **more: real(*args[:2], "gloo", **more)):
            group = private.new_group(ranks, str(ranks), timedelta(seconds=60))
        assert (dist.group.WORLD.bound_device_id, group.bound_device_id) == (bound, None)  # It was not split.
        dist.group.WORLD.bound_device_id = None
        dist.barrier(dist.new_group())  # The user's later groups form too.
        dist.all_reduce(total := torch.tensor(backend.rank), group=group)
        return int(total)

    assert ps.launch(run, ranks=4, device="cpu", timeout=60) == [2, 4, 2, 4]


MISMATCHES = [
    lambda b: b.all_reduce(X[: 1 + b.rank]),
    lambda b: b.all_reduce(X.int() if b.rank else X),
    lambda b: b.all_gather(X) if b.rank else b.all_reduce(X),
    lambda b: b.broadcast(X, src=b.rank),
    lambda b: b.group.all_reduce(X.clone(), label="long" * 200 + str(b.rank)).wait(),
    lambda b: b.all_reduce(torch.ones(400_000 if b.rank else 4)),
    lambda b: b.all_reduce(torch.ones(400_000 + b.rank)),
    lambda b: b.broadcast(torch.ones(400_000), src=b.rank),
    lambda b: b.exchange([(1 - b.rank, X)], [(1 - b.rank, torch.ones(8))]),
]


def mismatches(_):
    for call in MISMATCHES:
        for options, message in [
            ({"timeout": 60}, "Mismatch: rank . called"),
            ({"timeout": 60, "shared_memory": False, "check_calls": True}, "Mismatch: .* It is call 1 of"),
            (
                {"timeout": 60, "shared_memory": False},
                r"Mismatch: rank 0 called .*\n  rank 0: at .*distributed.py",
            ),
        ]:
            backend = ps.connect(device="cpu", **options)
            with pytest.raises(ps.CollectiveError, match=message):
                call(backend)
    checked = ps.connect(device="cpu", timeout=60, check_calls=True)
    for call in one_batch_against_two, send_then_receive:  # Only NCCL would fail at these.
        with pytest.raises(ps.CollectiveError, match=r"Mismatch: .* from rank 0 to rank 1"):
            call(checked)
    return "passed"


def test_calls_that_differ_raise_on_every_rank():
    assert ps.launch(mismatches, ranks=2, device="cpu") == ["passed"] * 2


def test_a_large_call_over_gloo_starts_without_its_peers_and_goes_on_without_its_caller(tmp_path):
    def run(backend):
        x = torch.full((400_000,), backend.rank + 1.0)
        if backend.rank == 1:
            eventually((tmp_path / "started").exists)
        handles = [backend.all_reduce(x, wait=False), backend.broadcast(x, src=0, wait=False)]
        if backend.rank == 0:
            (tmp_path / "started").touch()
            eventually((tmp_path / "ended").exists)
        results = [handle.wait().unique().tolist() for handle in handles]
        (tmp_path / "ended").touch()
        return results

    assert ps.launch(run, ranks=2, device="cpu", timeout=60, shared_memory=False) == [[[3], [1]]] * 2


def test_a_peer_that_leaves_a_large_all_reduce_over_gloo_halfway_is_named():
    def run(_):
        for timeout, message in (0.5, "Timed out after 0.5 s waiting for rank 1"), (60, "Lost .* to rank 1"):
            backend = ps.connect(device="cpu", timeout=timeout, shared_memory=False)
            x = torch.ones(400_000)
            dist.barrier()
            if backend.rank == 0:
                with pytest.raises(ps.CollectiveError, match=f"{message} in all_reduce"):
                    backend.all_reduce(x)
            else:
                with patch.object(gloo, "rounds", lambda *args: rounds.rounds(*args)[:1]):
                    backend.all_reduce(x)
                kept.append(backend)
        return "passed"

    kept = []
    assert ps.launch(run, ranks=2, device="cpu") == ["passed"] * 2
