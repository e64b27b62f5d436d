"""The emulated GPU finds each kind of fault, and none in the same program once it is mended."""

import pytest
import torch

import purescale as ps
from tests.emulated_gpu import take_faults
from tests.gpu.helpers import launch, never_waiting, python

pytestmark = [pytest.mark.gpu, pytest.mark.emulated]


def ones():
    return torch.ones(4, device="cuda")


def read_too_soon(mended):
    x, side = ones(), torch.cuda.Stream()
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    torch.cuda.synchronize()


def overwritten_too_soon(mended):
    x, side = ones(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x[:2].sin()
    x[2 if mended else 1 :].zero_()
    torch.cuda.synchronize()


def freed_too_soon(mended):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    if mended:
        x.record_stream(side)


def refilled_too_soon(mended):
    host = torch.ones(4).pin_memory()
    host.to("cuda", non_blocking=not mended)
    host.zero_()


def slice_of_pinned_memory_freed_too_soon(mended):
    storage = torch.ones(4).pin_memory().untyped_storage()
    torch.empty(0).set_(storage if mended else storage[:8]).to("cuda", non_blocking=True)


def collective_read_too_soon(mended):
    def run(backend):
        x = ones()
        handle = backend.group.all_reduce(x)
        if mended:
            handle.wait()
        x.sin()

    launch(run, may_leave_calls=True)


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (read_too_soon, "race: aten::sin does not wait for aten::fill_"),
        (overwritten_too_soon, "race: aten::zero_ does not wait for aten::sin"),
        (freed_too_soon, "early free: another stream may still run aten::sin"),
        (refilled_too_soon, "the host wrote to pinned memory"),
        (slice_of_pinned_memory_freed_too_soon, "early free: pinned memory"),
        (collective_read_too_soon, "race: aten::sin does not wait for NCCL"),
    ],
)
def test_faults_are_found(program, fault):
    program(mended=True)
    assert take_faults() == ""
    program(mended=False)
    assert fault in take_faults()


def test_a_fault_fails_its_test_and_no_other(tmp_path):
    (tmp_path / "test_two.py").write_text(
        f"from {__name__} import freed_too_soon\n"
        "def test_bad(): freed_too_soon(False)\n"
        "def test_good(): freed_too_soon(True)\n"
    )
    ended = python("-m", "pytest", "-p", "tests.conftest", "-m", "gpu or not gpu", "-q", tmp_path)
    assert "line 2, in test_bad" in ended.stdout and "1 failed, 1 passed" in ended.stdout, ended.stdout


def test_a_download_cannot_be_read_before_it_is_waited_for():
    host = ones().to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream().record_event()
    assert host.isnan().all() and not arrival.query()
    arrival.synchronize()
    assert host.tolist() == [1] * 4 and arrival.query()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: torch.equal(x, x),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_waits_are_found(wait):
    with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        wait(ones())


def test_devices_do_not_mix():
    assert (ones() + torch.tensor(1.0)).tolist() == [2] * 4
    for other in torch.ones(4), torch.ones(4, device="cuda:1"):
        with pytest.raises(RuntimeError, match="on the same device"):
            ones() + other
    with pytest.raises(RuntimeError, match="device type for generator"):
        ones().normal_(generator=torch.Generator())


def test_forward_mode_over_reverse_mode():
    assert torch.func.hessian(lambda x: x.square().sum())(ones()).diag().tolist() == [2] * 4


def test_each_gpu_has_a_generator_of_its_own():
    torch.manual_seed(0)
    states = torch.get_rng_state(), torch.cuda.get_rng_state(1)
    first = torch.nn.functional.dropout(torch.rand(64, device="cuda"))
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state(1))))
    assert not torch.equal(first.cpu(), torch.nn.functional.dropout(torch.rand(64)))
    torch.cuda.manual_seed(0)
    assert torch.equal(first, torch.nn.functional.dropout(torch.rand(64, device="cuda")))


def test_nccl_refuses_two_ranks_on_one_gpu():
    with pytest.raises(ps.CollectiveError, match="Duplicate GPU"):
        launch(lambda _: torch.distributed.all_reduce(ones()), how="shared")
