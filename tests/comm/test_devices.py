import os
from unittest.mock import patch

import pytest
import torch

import purescale as ps
from purescale.cli import main
from purescale.comm.devices import choose_device


@pytest.mark.parametrize(
    ("gpus", "asked", "taken"),
    [
        (0, None, "cpu cpu cpu"),
        (1, None, "cuda:0 cuda:0 cuda:0"),
        (2, None, "cuda:0 cuda:1 cuda:0"),
        (8, "cuda", "cuda:0 cuda:1 cuda:2"),
        (8, torch.device("cuda:7"), "cuda:7 cuda:7 cuda:7"),
        (8, "cpu", "cpu cpu cpu"),
    ],
)
def test_ranks_take_the_gpus_in_turn(gpus, asked, taken, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert [str(choose_device(asked, rank)) for rank in range(3)] == taken.split()


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        (None, "--device cuda", "was built without CUDA"),
        (None, "--device mps", "must be 'cpu', not 'mps': this torch"),
        (0, "--device cuda:0", "sees no GPU"),
        (2, "--device cuda:2", "sees 2 GPUs, cuda:0 to cuda:1"),
        (2, "--device cuda --ranks 3", "3 ranks need 3 GPUs, and this process sees 2 GPUs"),
    ],
)
def test_a_device_that_is_not_there_gets_one_line_on_what_is(gpus, flags, message, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: gpus is not None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus or 0)
    with pytest.raises(SystemExit, match=message) as ending:
        main(["train", "--json", *flags.split()])
    assert "\n" not in ending.value.code


@pytest.mark.parametrize(
    ("launcher", "offload", "threads"), [(True, True, 3), (True, False, 1), (False, True, 1)]
)
def test_under_torchrun_offload_takes_the_ranks_share_of_the_cores(launcher, offload, threads, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    if launcher:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    try:
        with patch.object(os, "sched_getaffinity", return_value=range(12), create=True):
            ps.shard(torch.ones(2), None, offload=offload)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
