import pytest
import torch
from torch.func import jvp

import purescale as ps


def test_a_rank_keeps_its_tangents_when_another_leaves_jvp():
    def run(backend):
        def square(x):
            y = x * x
            for _ in range(1 + backend.rank):
                backend.barrier()
            return y

        tangent = jvp(square, (torch.tensor(3.0),), (torch.tensor(1.0),))[1]
        if backend.rank == 0:
            backend.barrier()
        return tangent

    assert ps.launch(run, ranks=2, engine="simulated") == [6, 6]
    assert jvp(torch.square, (torch.tensor(2.0),), (torch.tensor(1.0),))[1] == 4


@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build has the guard")
def test_ranks_of_one_launch_after_another_may_make_fake_tensors():
    def run(_):
        with torch._subclasses.FakeTensorMode():
            return torch.ones(2).shape

    assert [ps.launch(run, ranks=2, engine="simulated") for _ in range(4)] == [[(2,)] * 2] * 4


def test_each_rank_has_its_own_stance_of_the_compiler():
    def run(backend):
        with torch.compiler.set_stance("force_eager" if backend.rank else "default"):
            backend.barrier()
            is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
            found = int(is_compiled(torch.zeros(())))
            backend.barrier()
        return found

    assert ps.launch(run, ranks=2, engine="simulated") == [1, 0]
