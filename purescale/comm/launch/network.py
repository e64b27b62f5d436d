"""Where ranks listen: each on the one address by which it reaches the others, and nowhere else."""

import errno
import os
import resource
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from purescale.comm.group import CollectiveError

LOOPBACK = "127.0.0.1"
_USUAL_FILES = 1024
_FILES_A_PEER = 64  # A few for gloo and shared memory, and many for the communicators of NCCL.
# An earlier backend may keep its store open, and with it the port, so a later one must use that store.
_served: dict[tuple[str, int], dist.TCPStore] = {}


def allow_files_for(ranks: int) -> None:
    """Raise this process's soft limit on open files to what so many ranks may need, as far as it may go."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _USUAL_FILES + _FILES_A_PEER * ranks
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than the one that it reports.
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def serve_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """A store that listens on `address` or, given "", on all of this host's. torch's own always does that."""
    is_dual = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family, dualstack_ipv6=is_dual)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address or LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,  # as torch's own, so that a later init_process_group shares the port
        master_listen_fd=listener.detach(),
    )


@contextmanager
def rendezvous(host: str, port: int, rank: int, size: int, timeout: timedelta) -> Iterator[dist.Store]:
    """A fresh store of the ranks that were given `host` and `port`, with gloo and NCCL told where to listen.

    The block must end only once all ranks have entered it.
    """
    allow_files_for(size)
    is_served = rank > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    first, is_wide = (None, False) if is_served else _serve_at(host, port, size, timeout)
    store = _fresh_part(first or dist.TCPStore(host, port, timeout=timeout), rank, size, timeout)
    listen_on(address := own_address(store, host, size), "GLOO", "NCCL")
    # The ranks have found each other, so a store that had to listen everywhere gives way to another.
    second = serve_store(address, 0, timeout) if is_wide else None
    if rank == 0:
        store.set("store", f"{address} {second.port}" if second else "")
    elif moved := store.get("store").decode().split():
        second = dist.TCPStore(moved[0], int(moved[1]), timeout=timeout)
    yield second or store


def prepare_existing_group(store: dist.Store, timeout: timedelta) -> None:
    """A group that exists may use only NCCL, which does not mind what a host's name resolves to."""
    allow_files_for(size := dist.get_world_size())
    part = _fresh_part(store, dist.get_rank(), size, timeout)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
    listen_on(own_address(part, host, size), "GLOO")


def _fresh_part(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Keys that these processes share with none before them.

    After a restart, torchrun's store still holds the addresses of dead ranks, and its nodes may disagree on
    how many restarts there were. So rank 0 answers each greeting that it sees until all ranks have heard it.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"purescale/greeting/{rank}", token)
        attempt: str = store.get(f"purescale/answer/{token}").decode()
        store.add(f"purescale/heard/{attempt}", 1)
        return dist.PrefixStore(attempt, store)
    deadline = time.monotonic() + timeout.total_seconds()
    greetings = [f"purescale/greeting/{peer}" for peer in range(1, size)]
    while store.add(f"purescale/heard/{token}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise CollectiveError(f"Not all {size} ranks called connect() in {timeout.total_seconds():g} s.")
        answers = [f"purescale/answer/{greeting.decode()}" for greeting in store.multi_get(greetings)]
        store.multi_set(answers, [token] * len(answers))  # type: ignore[attr-defined,unused-ignore]
        time.sleep(0.02)
    return dist.PrefixStore(token, store)


def own_address(store: dist.Store, host: str, size: int) -> str:
    """The address from which this rank reaches `host`. All ranks call it together.

    If that is the loopback's while some rank is on another host, it is the one that reaches that rank.
    """
    address = _address_towards(host)
    if is_outside := not ip_address(address).is_loopback:
        store.set("outside", address)
    if store.add("addresses", 1) == size:
        store.set("all addresses", "")
    if is_outside:
        return address
    store.wait(["all addresses"])
    return _address_towards(store.get("outside").decode()) if store.check(["outside"]) else address


def listen_on(address: str, *libraries: str) -> None:
    """Name the address's interface to "GLOO" or "NCCL", unless the user has named one.

    gloo would take what this host's name resolves to, and NCCL an interface of its own choice.
    """
    wanted = LOOPBACK if ip_address(address).is_loopback else address.partition("%")[0]
    if name := _interfaces().get(wanted):
        for library in libraries:
            # Without the sign, NCCL takes eth1 to mean eth10 too.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "=" * (library == "NCCL") + name)


def _serve_at(host: str, port: int, size: int, timeout: timedelta) -> tuple[dist.TCPStore, bool]:
    """Rank 0's store, and whether it listens everywhere, as it cannot tell where the others will call."""
    if (host, port) in _served:
        return _served[host, port], False
    addresses = _resolve(host)
    is_alone = str(size) in ("1", os.environ.get("LOCAL_WORLD_SIZE"))
    if not is_alone and host not in addresses and "localhost" not in host:
        # Debian's hosts resolve their own name to 127.0.1.1, which is not what it means to other hosts.
        addresses = [address for address in addresses if not ip_address(address).is_loopback]
    for address in [*addresses, LOOPBACK if is_alone else ""]:
        try:
            store = serve_store(address, port, timeout)
            return (_served.setdefault((host, port), store), False) if address else (store, True)
        except OSError as error:
            # An address that is not this host's may be forwarded to it, as a container's is.
            if not address or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise ValueError(
                    f"Rank 0 cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}. "
                    "Set MASTER_PORT to a port that is free."
                ) from error
    raise ValueError(f"Rank 0 cannot listen on {host}: set MASTER_ADDR to an address of its host.")


def _resolve(host: str) -> list[str]:
    """The addresses of `host`, IPv4 first, so that ranks make one choice. A name may not be known yet."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def _address_towards(host: str) -> str:
    for address in _resolve(host):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # This looks up the route, and sends nothing.
            return str(probe.getsockname()[0])
    return LOOPBACK


def _interfaces() -> dict[str, str]:
    """The interface of each of this host's addresses."""
    return {x.address.partition("%")[0]: name for name, own in psutil.net_if_addrs().items() for x in own}
