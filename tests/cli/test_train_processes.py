"""The command as a user runs it: on real processes, with signals, and under torchrun."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import purescale as ps
from tests.helpers import free_port, swept

TRAIN = ["-m", "purescale", "train"]
TINY = ["--width", "16", "--layers", "1", "--batch", "4", "--length", "8", "--device", "cpu"]


@contextmanager
def started(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_until(process, text):
    return next(line for line in process.stdout if text in line)


def test_importing_the_command_leaves_torch_alone():
    code = "import sys, purescale.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# The bytes' frequencies alone give a loss of over 3.
@pytest.mark.parametrize(
    ("flags", "steps", "most"), [swept([], 60, 2.7), (["--steps=25", "--layers=1"], 25, 3.0)], ids=str
)
def test_the_default_run_learns_english(flags, steps, most):
    env = os.environ | {"PYTHONIOENCODING": "ascii", "CXX": "no-such-compiler"}
    command = [sys.executable, *TRAIN, *flags]
    output = subprocess.run(command, capture_output=True, env=env, check=True).stdout.decode()
    assert f"step {steps}/{steps}" in output
    assert 1 < float(re.search(r"Held-out loss: (\S+)", output)[1]) < most


@pytest.mark.exhaustive
def test_a_missing_compiler_is_named_in_one_line(tmp_path):
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with started(*TRAIN, *TINY, "--compile", env=env) as process:
        _, errors = process.communicate()
    assert process.returncode == 1 and re.fullmatch(r"error: 'blocks.0'.*C\+\+ compiler.*no-such.*\n", errors)


def test_sigterm_saves_and_exits_as_unfinished(tmp_path):
    with started(*TRAIN, *TINY, "--steps", 10**6, "--checkpoint", tmp_path) as process:
        read_until(process, "step 10/")
        process.terminate()
        _, errors = process.communicate()
    assert process.returncode == 143
    assert ps.latest_step(tmp_path) >= 10
    assert errors == f"Saved and stopped at step {ps.latest_step(tmp_path)}. The same command resumes.\n"


def test_when_one_host_is_preempted_all_save_and_exit_as_unfinished(tmp_path):
    def host(rank):
        job = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env = os.environ | job | {"LOCAL_RANK": "0"}
        return started(*TRAIN, *TINY, "--steps", 10**6, "--checkpoint", tmp_path, env=env)

    port = str(free_port())
    with host(0) as first, host(1) as second:
        read_until(first, "step 10/")
        second.terminate()
        for process in (first, second):
            process.communicate()
    assert (first.returncode, second.returncode) == (143, 143)
    assert ps.latest_step(tmp_path) >= 10


@pytest.mark.exhaustive
def test_torchrun_restarts_from_the_checkpoint(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    flags = [*TINY, "--steps", 150, "--checkpoint", tmp_path, "--save-every", 7, "--keep", 1]
    with started(*torchrun, *rendezvous, *TRAIN, *flags) as process:
        read_until(process, "step 10/")
        worker = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[-1]
        os.kill(int(worker), signal.SIGKILL)
        resumed = re.search(r"Resumed at step (\d+)", read_until(process, "Training on"))
        read_until(process, "Held-out loss")
        process.communicate()
    assert process.returncode == 0
    assert 7 <= int(resumed[1]) < ps.latest_step(tmp_path) == 150
