import secrets
import socket
from contextlib import suppress
from functools import partial
from itertools import product

import pytest

import purescale as ps

swept = partial(pytest.param, marks=pytest.mark.exhaustive)


def each_once(**axes):
    """Parametrizes by every combination. CI runs the fewest that hold each value, and the sweeps the rest."""
    columns = [list(values) for values in axes.values()]
    quick = {tuple(n % len(column) for column in columns) for n in range(max(map(len, columns)))}
    cases = [
        (pytest.param if places in quick else swept)(*map(list.__getitem__, columns, places))
        for places in product(*(range(len(column)) for column in columns))
    ]
    return pytest.mark.parametrize(tuple(axes), cases)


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
