"""Where ranks listen, and how many files they hold."""

import os
import resource
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from threading import local
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import purescale as ps
from purescale.comm.launch import network
from tests.comm.test_launching import listening_addresses, pytestmark  # noqa: F401
from tests.helpers import free_port

NAMES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
TIMEOUT = timedelta(seconds=60)


def connect_anew(backend, host, port, **more):
    """Leave the group of `launch`, and connect as a rank that was given only these variables would."""
    dist.barrier()
    dist.destroy_process_group()
    for name in NAMES:
        del os.environ[name]
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), RANK=str(backend.rank), WORLD_SIZE="2", **more)
    again = ps.connect(device="cpu", timeout=60, shared_memory=False)
    assert again.all_reduce(torch.tensor(again.rank + 1)) == 3
    return again


@pytest.mark.parametrize(
    ("host", "addresses"),
    [("127.0.0.2", {"0100007F", "0200007F"}), (socket.gethostname(), None)],
    ids=["an address", "its own name"],
)
def test_connect_listens_only_where_it_was_told(host, addresses):
    if addresses is None and not all(each.startswith("127.") for each in network._resolve(host) or [""]):
        pytest.skip("this host's name is not the loopback's")
    port = free_port()

    def run(backend):
        connect_anew(backend, host, port)
        again = connect_anew(backend, host, port)  # The first may still hold the port.
        found = listening_addresses(os.getpid())
        again.barrier()
        return found, [os.environ[name] for name in NAMES]

    first, second = ps.launch(run, ranks=2, device="cpu")
    assert first == (addresses or {"0100007F"}, ["lo", "=lo"])
    assert second == ({"0100007F"}, ["lo", "=lo"])


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(ValueError, match=f"port {port}: .* MASTER_PORT"),
            network.rendezvous("127.0.0.1", port, 0, 2, TIMEOUT),
        ):
            pass


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        # The first two are on the head, which resolves its own name to 127.0.1.1.
        ([{"head": "127.0.0.1", "10.0.0.2": "10.0.0.1"}] * 2 + [{"head": "10.0.0.2"}], "1 1 2"),
        ([{"head": "10.0.0.1"}, {"head": "10.0.0.2"}], "1 2"),
        ([{"head": "127.0.0.1"}] * 2, ""),
    ],
    ids=["debian", "resolved", "one host"],
)
def test_no_rank_gives_other_hosts_a_loopback_address(routes, expected):
    store, own = dist.HashStore(), local()

    def run(table):
        own.table = table
        return network.own_address(store, "head", len(routes))

    with (
        patch.object(network, "_address_towards", lambda host: own.table[host]),
        ThreadPoolExecutor(len(routes)) as pool,
    ):
        found = list(pool.map(run, routes))
    assert found == ([f"10.0.0.{n}" for n in expected.split()] or ["127.0.0.1"] * 2)


def test_libraries_are_told_the_interface_unless_the_user_has_named_one():
    interfaces = {"127.0.0.1": "lo", "10.0.0.1": "eth1", "10.0.0.10": "eth10"}
    with patch.object(network, "_interfaces", return_value=interfaces), patch.dict(os.environ, clear=True):
        network.listen_on("10.0.0.10", "GLOO")
        network.listen_on("10.0.0.1", "GLOO", "NCCL")
        assert [os.environ[name] for name in NAMES] == ["eth10", "=eth1"]


def test_a_rank_holds_one_socket_for_each_peer():
    def run(backend):
        mesh = backend.mesh(replica=backend.size // 2, data=2)
        for part in mesh, mesh["replica"], mesh["data"]:
            part.barrier()
        sockets = 0
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                sockets += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
        # Our transfers share torch's default group with the user's own.
        handle, x = backend.all_reduce(torch.ones(2), wait=False), torch.tensor([backend.rank])
        if backend.rank < 2:
            (dist.recv if backend.rank else dist.send)(x, 1 - backend.rank)
            assert x == 0
        assert handle.wait().tolist() == [backend.size] * 2
        return sockets

    few, many = (ps.launch(run, ranks=n, device="cpu", shared_memory=False)[0] for n in (2, 4))
    assert many - few == 2


@pytest.mark.parametrize(
    ("limits", "soft"), [((1024, 10**6), 65024), ((1024, 4096), 4096), ((10**5,) * 2, 0)]
)
def test_the_limit_on_open_files_is_raised_as_far_as_needed(limits, soft):
    with patch.object(resource, "getrlimit", return_value=limits), patch.object(resource, "setrlimit") as put:
        network.allow_files_for(1000)
    assert [call.args[1] for call in put.call_args_list] == [(soft, limits[1])] * bool(soft)
