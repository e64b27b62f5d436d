import errno
import pickle

import pytest

import purescale as ps
from purescale.comm.agreement import on_every_rank, on_first_rank, raising_together


class Special(ValueError):
    pass


@pytest.mark.parametrize("ranks", [1, 3])
def test_results_travel_as_json_on_any_number_of_ranks(ranks, monkeypatch):
    def run(backend):
        own = object()
        assert raising_together(backend, lambda: own) is own
        return on_every_rank(backend, lambda: (backend.rank,)), on_first_rank(
            backend, lambda: {backend.rank: 1}
        )

    monkeypatch.setattr(pickle, "loads", None)
    expected = [[rank] for rank in range(ranks)], {"0": 1}
    assert ps.launch(run, ranks=ranks, engine="simulated") == [expected] * ranks


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (Special("odd"), Special, "odd"),
        (UnicodeError("odd"), ValueError, "odd"),
        (TypeError("odd"), TypeError, "odd"),
        (OSError(errno.ENOENT, "odd", "file"), FileNotFoundError, "[Errno 2] odd: 'file'"),
        (KeyError("odd"), RuntimeError, "KeyError: 'odd'"),
    ],
)
def test_all_ranks_raise_the_error_of_the_lowest_that_failed(error, kind, text):
    def run(backend):
        def work():
            if backend.rank:
                raise error

        with pytest.raises(kind) as raised:
            raising_together(backend, work, kinds=[Special])
        return type(raised.value), str(raised.value)

    assert ps.launch(run, ranks=3, engine="simulated") == [(kind, f"{text} (on rank 1)")] * 3
