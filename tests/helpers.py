import secrets
import socket
from contextlib import suppress
from functools import partial

import pytest

import purescale as ps

swept = partial(pytest.param, marks=pytest.mark.exhaustive)


def simulate(fn, ranks):
    return ps.launch(fn, ranks=ranks, engine="simulated")


def free_port():
    """One below the range that Linux hands out, or another program might be given it before it is used."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", 10_000 + secrets.randbelow(22_000))) as probe,
        ):
            return probe.getsockname()[1]
