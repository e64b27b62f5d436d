import signal

import pytest
import torch

import purescale as ps
from tests.jobs import Job, Plan
from tests.test_faults import pipelined, steps_of


@pytest.mark.parametrize(
    "plan", [Plan({"data": 2}, (2, 2)), pipelined("1f1b", 2, data=2), pipelined("ampnet", 2, updates=4)]
)
def test_all_ranks_stop_after_one_step_with_no_call_for_it(plan):
    def run(backend):
        steps, answers = steps_of(backend, Job(), plan), []
        for step in range(3):
            backend.stop.has_signal = step > 0 and backend.rank == 1
            next(steps)
            calls = len(backend.record)
            answers.append(backend.stop_requested())
            assert len(backend.record) == calls
        return answers

    ranks = len(plan.rows) * plan.mesh.get("pipe", 1)
    assert ps.launch(run, ranks=ranks, engine="simulated") == [[False, True, True]] * ranks


def test_a_dry_run_leaves_the_callers_sigterm_alone():
    before = signal.getsignal(signal.SIGTERM)
    assert ps.dry_run(lambda backend: backend.stop_requested(), ranks=2).result is False
    assert signal.getsignal(signal.SIGTERM) == before


def test_sigterm_reaches_all_ranks_and_the_users_handler_with_no_gradient_call():
    def run(backend):
        seen = []
        signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
        answers = [backend.stop_requested()]
        if backend.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        answers += [backend.stop_requested(), backend.stop_requested()]
        return answers, len(seen), backend.all_reduce(torch.ones(())).item()

    assert ps.launch(run, ranks=2, device="cpu") == [([False, True, True], n, 2) for n in range(2)]
