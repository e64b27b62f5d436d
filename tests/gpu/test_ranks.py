"""Which GPU each rank takes, and where pickled tensors land."""

import json
import os
from datetime import timedelta

import pytest
import torch

import purescale as ps
from purescale.cli import main
from purescale.comm.group import Call, Group
from purescale.comm.transports.nccl import NcclTransport
from tests.comm import conformance
from tests.gpu.helpers import launch, python, way
from tests.helpers import free_port, swept
from tests.test_docs import EXAMPLE, ROOT

pytestmark = pytest.mark.gpu
TINY = ["--width", 16, "--layers", 2, "--batch", 8, "--length", 16, "--json"]
CONTEXTS = "[index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]"


def seeing_one_gpu(**variables):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", str(torch.cuda.device_count() - 1))
    return (
        os.environ | {"CUDA_VISIBLE_DEVICES": visible.split(",")[-1], "GLOO_SOCKET_IFNAME": "lo"} | variables
    )


def test_pickled_tensors_land_on_the_receivers_own_device():
    closed_over = torch.nn.Linear(2, 2).cuda()

    def run(backend):
        gathered = backend.all_gather_object({"x": torch.full((2,), backend.rank, device=backend.device)})
        assert [each["x"].tolist() for each in gathered] == [[0, 0], [1, 1]]
        assert {x.device for x in (closed_over.weight, *(each["x"] for each in gathered))} == {backend.device}
        return eval(CONTEXTS), closed_over.weight

    for rank, (contexts, weight) in enumerate(launch(run, how="nccl")):
        assert contexts == [rank]
        assert weight.is_cpu and torch.equal(weight, closed_over.weight.cpu())


def test_one_gpu_makes_each_collective_on_nccl_itself():
    """A backend of one rank has no peer to call, so this goes below it. Only NCCL can fill the outputs."""

    def run(backend):
        group = Group((0,), 0)
        nccl = NcclTransport(group, backend.device, "test", timedelta(seconds=60))
        for dtype in *conformance.DTYPES, torch.complex64:
            x = conformance.inputs(1, (37,), dtype)[0].to(backend.device)
            gathered, scattered = torch.zeros(2, 37, dtype=dtype, device=backend.device)
            for call in [
                Call(group, "all_gather", "", x, gathered),
                Call(group, "reduce_scatter", "", x, scattered, op="sum"),
                Call(group, "all_reduce", "", gathered, gathered, op="sum"),
                Call(group, "broadcast", "", scattered, scattered, src=0),
            ]:
                nccl.start(call)()
            assert x.any() and all(torch.equal(out, x) for out in (gathered, scattered))
        return "passed"

    assert launch(run, how="nccl", ranks=1, may_leave_calls=True) == ["passed"]


def test_a_shared_gpus_large_tensors_go_over_gloo():
    def run(backend):
        conformance.in_place(backend.group, 70_001, torch.float64, backend.device)
        return type(backend.group.host).__name__

    assert ps.launch(run, **way("shared", 2), shared_memory=False) == ["GlooTransport"] * 2


def test_sharded_results_must_be_moved_back_before_they_are_used():
    (params,) = launch(lambda backend: ps.shard(torch.ones(2), backend), how="simulated", ranks=1)
    with pytest.raises(ps.CollectiveError, match="are on cpu, but this rank keeps them on cuda"):
        launch(lambda backend: ps.with_weights(print, backend)(params), how="simulated", ranks=1)


def test_on_a_host_with_one_gpu_the_readmes_loop_shares_it_and_the_caller_opens_no_context():
    loop = EXAMPLE.search((ROOT / "README.md").read_text())[1]
    more = f"""
import torch
print(ps.launch(lambda backend: str(backend.device), ranks=2), {CONTEXTS})
ps.launch(print, ranks=2, device="cuda")
"""
    ended = python("-c", loop + more, env=seeing_one_gpu())
    assert ended.stdout == "['cuda:0', 'cuda:0'] []\n", ended.stderr
    assert "2 ranks need 2 GPUs, and this process sees 1 GPU, cuda:0" in ended.stderr


@pytest.mark.parametrize("device", [swept(None), "cuda"])
def test_a_task_that_sees_one_gpu_takes_it_whatever_its_local_rank(device):
    port = str(free_port())
    task = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "LOCAL_RANK": "3",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    program = f"import purescale as ps; print(ps.connect(device={device!r}).device)"
    ended = python("-c", program, env=seeing_one_gpu(LOCAL_WORLD_SIZE="8", **task))
    assert ended.stdout == "cuda:0\n", ended.stderr


def test_under_torchrun_cuda_by_name_refuses_to_share():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    ended = python(*torchrun, "-m", "purescale", "train", *TINY, "--device", "cuda", env=seeing_one_gpu())
    assert ended.returncode
    assert "error: With the device 'cuda', 2 ranks need 2 GPUs, and this process sees 1 GPU" in ended.stderr


def test_the_command_trains_on_real_text_as_it_does_on_cpus(tmp_path, capfd):
    def losses(*flags):
        main(["train", *map(str, [*TINY, "--ranks", min(2, torch.cuda.device_count()), *flags])])
        return json.loads(capfd.readouterr().out)["losses"]

    on_gpus = ["--device", "cuda", "--checkpoint", tmp_path]
    found = losses(*on_gpus, "--steps", 5, "--zero", 3)
    found += losses(*on_gpus, "--steps", 8, "--pipeline", "1f1b", "--offload")
    torch.testing.assert_close(found, losses("--device", "cpu", "--steps", 8), rtol=1e-3, atol=0)
    assert found[-1] < found[0] - 0.05


def test_the_command_takes_every_gpu_by_default_and_shows_a_sample(capfd):
    main(["train", *map(str, [*TINY[:-1], "--layers", 1, "--steps", 2])])
    output = capfd.readouterr().out
    assert "cuda" in output and "Sample:" in output
