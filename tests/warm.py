"""Saves each launch of the test suite the seconds that importing torch takes.

One server imports it, and forks where `launch` would start an interpreter. The fork runs the same program,
with the same descriptors. The library keeps no such server, since a launch must leave no process behind.
"""

import fcntl
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress

PRELOADED = [
    *("purescale.checkpoint", "purescale.comm.launch", "purescale.moe", "purescale.pipelining", "pytest"),
    *("purescale.cli.train", "purescale.models", "purescale.testing", "hypothesis.strategies"),
    "torch.fx.experimental.symbolic_shapes",  # Autograd imports it, and sympy, in a first backward pass.
]
# torch.optim, checkpointing and dispatch modes import it. It asks for GPUs, and real CUDA cannot fork then.
if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or "EMULATED_GPU_LIBRARY" in os.environ:
    PRELOADED.append("torch._dynamo")
IRRELEVANT = (
    "PYTEST_CURRENT_TEST",
    "TORCHINDUCTOR_CACHE_DIR",
)  # torch.optim sets the second, as it is first used.
MOST_DESCRIPTORS = 64


class Server:
    def __init__(self):
        self._process = self._line = self._environment = None

    def popen(self, command, *, pass_fds, env):
        """Stands in for `subprocess.Popen`. Variables are read at import, so others need a fresh start."""
        environment = {name: value for name, value in env.items() if name not in IRRELEVANT}
        if self._process is None:
            self._line, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._environment = environment
            with far:
                start = [
                    sys.executable,
                    "-P",
                    __file__,
                    str(far.fileno()),
                    json.dumps(list(map(str, sys.path))),
                ]
                self._process = subprocess.Popen(start, pass_fds=[far.fileno()], env=environment)
        if environment != self._environment:
            return subprocess.Popen(command, pass_fds=pass_fds, env=env)
        descriptors = [0, 1, 2, *pass_fds]
        request = [*command[-2:], os.getcwd(), descriptors]
        socket.send_fds(self._line, [json.dumps(request).encode()], descriptors)
        return Fork(self._line)

    def close(self):
        if self._process is not None:
            self._line.close()
            self._process.wait()


class Fork:
    def __init__(self, line):
        self._line, self._pid = line, int(line.recv(16))

    def send_signal(self, number):
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def wait(self):
        if self._pid:
            self._line.recv(16)
            self._pid = 0


def serve(line):
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    while True:
        request, received, _, _ = socket.recv_fds(line, 1 << 16, MOST_DESCRIPTORS)
        if not request:
            os._exit(0)
        if not (pid := os.fork()):
            line.close()
            become(*json.loads(request), received)
        for descriptor in received:
            os.close(descriptor)
        line.send(str(pid).encode())
        os.waitpid(pid, 0)
        line.send(b"ended")


def become(program, argument, folder, numbers, received):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*numbers, *received) + 1) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    control, _, *rest = json.loads(argument)
    sys.argv = ["-c", json.dumps([control, os.getppid(), *rest])]
    exec(program, {})


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    serve(socket.socket(fileno=int(sys.argv[1])))
