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
