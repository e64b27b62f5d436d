import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import purescale as ps
from benchmarks import asynchronous, ours, peers, workloads
from benchmarks.counts import count
from benchmarks.harness import Options, take_turns
from benchmarks.sharding import levels, race
from purescale.comm.backend import local_backend
from purescale.models import language_model

TINY = replace(workloads.fairscale_language(8), model=partial(language_model, width=8, layers=2), rows=2)


def test_every_contender_trains_as_one_process_and_the_floor_does_not():
    contenders = {
        "floor": peers.floor,
        "DDP": peers.ddp,
        "ZeroRedundancyOptimizer": peers.zero_redundancy,
        "OSS": peers.fairscale_oss,
        "ShardedDDP": peers.fairscale_sharded,
        "FSDP2": peers.fsdp2,
        "level 2": partial(ours.sharded, zero=2),
        "offload": partial(ours.sharded, offload=True, recompute=r"blocks\.\d"),
    }
    workload = replace(TINY, settings={"lr": 0.1})

    def in_turns(backend):
        return take_turns(backend, {name: setup(workload, backend) for name, setup in contenders.items()}, 3)

    traces, _ = ps.launch(in_turns, ranks=2, device="cpu")
    step = peers.plain(replace(workload, rows=4), local_backend(), recompute=True)
    expected = pytest.approx([step(number).item() for number in range(3)], rel=1e-5)
    assert [name for name, trace in traces.items() if trace.losses != expected] == ["floor"]


def test_ranks_get_different_rows_of_a_files_bytes(tmp_path):
    (tmp_path / "data.txt").write_text("the quick brown fox jumps over the lazy dog " * 20)
    workload = workloads.language(8, data=tmp_path / "data.txt")
    first, second = (workload.rows_of(rank, 2, step=0)["input"] for rank in range(2))
    assert first.shape == second.shape == (8, 32) and not first.equal(second)
    assert bytes(first[0].tolist()) in (tmp_path / "data.txt").read_bytes()


@pytest.mark.exhaustive
def test_both_sizes_of_the_asynchronous_benchmark_train():
    table = asynchronous.asynchronous(Options(full=True, width=32, only="xpipe"))
    synchronous, xpipe = table.rows
    assert xpipe["contender"] == "purescale xpipe, Adam"
    assert xpipe["loss"] == pytest.approx(synchronous["loss"], rel=0.05) and xpipe["loss"] < 9.2

    def small(backend):
        asynchronous.setup(Options(width=32), "AdamW", "predict", 3, log := [], backend)(0)
        return log

    assert len(ps.launch(small, ranks=2, engine="simulated")[0]) == 3


def test_counts_are_exact_and_leave_out_the_simulator():
    def setup(backend, extra=0):
        def step(_):
            for _ in range(extra):
                (lambda: torch.ones(3).clone())()
            backend.all_gather(torch.ones(5), even=True)

        return step

    plain, more = count(setup, 2), count(partial(setup, extra=2), 2)
    assert (plain["transfers"], plain["bytes sent"]) == (2, 40) and plain["copies"] <= 2
    added = {title: more[title] - plain[title] for title in plain if more[title] != plain[title]}
    assert added == {"Python calls": 4, "copies": 4, "bytes copied": 48}


@pytest.mark.exhaustive
def test_another_checkout_runs_its_own_code_in_the_same_race(tmp_path):
    options = Options(steps=2, memory=False, against=tmp_path)
    run = partial(
        race,
        replace(TINY, settings={"lr": 0.1}),
        {"floor": peers.floor, **levels(3)},
        options,
        ranks=2,
        warmup=0,
    )
    with pytest.raises(ValueError, match="is not one"):
        run()
    shutil.copytree(Path(ps.__file__).parent, tmp_path / "purescale")
    _, own, other = run().rows
    assert (other["contender"], other["loss"]) == ("purescale, level 3 (other)", own["loss"])
    with (tmp_path / "purescale/__init__.py").open("a") as file:
        file.write("def step(opt, params, state, *_, **__):\n    return params, state\n")
    with pytest.raises(ValueError, match=r"at step 1 the loss of purescale, level 3 \(other\)"):
        run()
