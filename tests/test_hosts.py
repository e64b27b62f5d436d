"""Two torchrun nodes of two ranks train and save. A rank dies, and the restart resumes in another layout."""

from contextlib import ExitStack

import cloudpickle

import purescale as ps
from tests.comm.test_launching import pytestmark, python  # noqa: F401
from tests.helpers import free_port
from tests.jobs import Job, Plan, Referee

NODE = """
import gc
gc.disable()  # for a quicker start
import os, pathlib, sys
import cloudpickle
import purescale as ps
from tests.jobs import train

folder, backend = pathlib.Path(sys.argv[1]), ps.connect(device="cpu", timeout=120)
job, plans = cloudpickle.loads((folder / "job").read_bytes())
attempt = int(ps.latest_step(folder / "checkpoints", backend) is not None)
results = train(backend, job, plans[attempt], 2, folder / "checkpoints")
mesh = backend.mesh(replica=2, data=2)
transports = [type(part.group.host).__name__ for part in (backend, mesh["replica"], mesh["data"])]
assert transports == ["GlooGroup", "GlooGroup", "RingGroup"], transports
(folder / f"{attempt} {backend.rank}").write_bytes(cloudpickle.dumps(results))
backend.barrier()
if not attempt:
    if backend.rank == 3:
        os._exit(1)
    backend.barrier()
"""


def test_two_nodes_train_save_and_resume_after_a_restart(tmp_path):
    job, schedule = Job(tied=True, clip="norm"), ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
    plans = [
        Plan({"replica": 2, "data": 2}, (3, 0, 1, 2)),
        Plan({"pipe": 2, "data": 2}, (2, 3), zero=1, schedule=schedule, microbatches=2),
    ]
    (tmp_path / "job").write_bytes(cloudpickle.dumps((job, plans)))
    (tmp_path / "node.py").write_text(NODE)
    port = free_port()
    flags = f"--nnodes=2 --nproc-per-node=2 --max-restarts=3 --master-addr=127.0.0.1 --master-port={port}"
    command = ["-m", "torch.distributed.run", *flags.split()]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(python(*command, f"--node-rank={node}", tmp_path / "node.py", tmp_path))
            for node in range(2)
        ]
        for node in nodes:
            output = node.communicate()[0]
            assert node.returncode == 0, output
    referee = Referee(job)
    for attempt, plan in enumerate(plans):
        referee.follow(
            plan, [cloudpickle.loads((tmp_path / f"{attempt} {r}").read_bytes()) for r in range(4)]
        )
