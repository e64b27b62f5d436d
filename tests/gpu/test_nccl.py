"""NCCL's groups, and the calls that it would pair or wait for in silence."""

import re
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import purescale as ps
from tests.comm.test_launching import eventually
from tests.gpu.helpers import launch
from tests.jobs import Job, Plan, lay_out, rows_of

pytestmark = pytest.mark.gpu


def test_groups_are_made_when_first_used_and_a_pipeline_has_one_for_each_directed_pair():
    def run(backend):
        plan = Plan(
            {"pipe": 2, "data": 2},
            (2, 2),
            schedule=ps.schedule_microbatches("1f1b", devices=2, microbatches=2),
        )
        with (
            patch.object(dist, "new_group", wraps=dist.new_group) as made,
            patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as posted,
        ):
            mesh = backend.mesh(**plan.mesh)
            mesh["data"].barrier()
            assert not made.called
            params, pipe = lay_out(Job(), plan, mesh)
            for _ in range(2):
                pipe.value_and_grad(params, rows_of(plan, mesh["data"].rank, 0))
        ways = {(op.op.__name__, op.group) for call in posted.call_args_list for op in call.args[0]}
        ways = {way for way in ways if way[1].size() == 2}  # The loss goes by the group of all ranks.
        assert len(ways) == len({group for _, group in ways}) == 2
        return sorted(call.args[0] for call in made.call_args_list)

    made = launch(run, how="nccl", ranks=4)
    assert (made[0], made[3]) == ([[0, 1], [0, 2], [0, 2]], [[1, 3], [1, 3], [2, 3]])


@pytest.mark.emulated
def test_a_transfer_does_not_wait_for_one_the_other_way():
    def run(backend):
        from tests.emulated_gpu import nccl

        there, back = torch.ones(2, 3, device=backend.device).unbind()
        with patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as posted:
            first = backend.group.transfer(there, 0, 1)
            backend.group.transfer(back, 1, 0).wait()
        torch.cuda.current_stream().synchronize()
        have_ended = [nccl._streams[call.args[0][0].group].query() for call in posted.call_args_list]
        first.wait()
        return have_ended

    assert launch(run, how="nccl") == [[False, True]] * 2


def test_calls_that_differ_are_named_by_the_next_vote_or_at_the_end():
    def run(backend):
        def differ(backend):
            x = torch.ones(2, 3, device=backend.device)
            backend.all_reduce(x)  # The first call of a group is compared before it is made.
            backend.all_reduce(x.T if backend.rank else x)

        other = ps.connect(device=backend.device)
        differ(other.mesh(replica=2, data=2)["data"])
        with pytest.raises(ps.CollectiveError, match=r"rank 0 called .*\(2, 3\).* rank 1 called .*\(3, 2\)"):
            other.barrier()
        differ(backend)

    with pytest.raises(
        ps.CollectiveError, match=r"Mismatch: .*\(3, 2\).* among ranks \[0, 1, 2, 3\] on the GPU"
    ):
        launch(run, how="nccl", ranks=4, may_leave_calls=True)


def test_a_rank_that_waits_for_its_gpu_prints_who_is_missing(tmp_path):
    def run(_):
        backend = ps.connect(device="cuda", timeout=1)
        x = backend.all_reduce(torch.ones(1, device=backend.device))
        torch.cuda.synchronize()
        with (tmp_path / "said").open("a", buffering=1) as said, patch("sys.stderr", said):
            if backend.rank:
                eventually(lambda: "The stack" in (tmp_path / "said").read_text())
            return backend.all_reduce(x).item()

    assert launch(run, how="nccl", may_leave_calls=True) == [4, 4]
    said = (tmp_path / "said").read_text()
    assert said.startswith("Rank 0 has waited 1 s for its GPU.\nMissing: rank 1.\n")
    assert re.search(r"rank 0: at .*, waiting (in all_reduce|for the GPU)", said)
    assert re.search(r"The stack of rank 1:(?s:.*)test_nccl.py.*\n.*eventually", said)
