"""Saving while the GPU, or its downloads, are still at work."""

import copy
from contextlib import nullcontext

import numpy as np
import optree
import pytest
import torch

import purescale as ps
from tests.checkpoint.helpers import steps_in

pytestmark = pytest.mark.gpu


def test_saves_between_donated_steps_hold_those_steps_and_nan_prunes_none(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 5).double(), torch.randn(4, 3).double()
    plain, expected = copy.deepcopy(model), {}
    reference = torch.optim.SGD(plain.parameters(), 0.1)
    for step in (1, 2, 3):
        reference.zero_grad()
        plain(x).square().mean().backward()
        reference.step()
        expected[step] = copy.deepcopy(dict(plain.state_dict()))

    def run(backend):
        apply, whole = ps.functional(model)
        opt = ps.optim.sgd(0.1)
        grad_fn = ps.value_and_grad(lambda params, x: apply(params, x).square().mean(), backend)
        rows = x.chunk(2)[backend.rank].to(backend.device)
        for offload in (False, True):
            folder, pending = tmp_path / str(offload), []
            params = ps.shard(whole, backend, zero=3, offload=offload)
            state = opt.init(params)
            for step in (1, 2, 3):
                params, state = ps.step(opt, params, state, grad_fn(params, rows)[1], backend, donate=True)
                pending.append(ps.save(folder, {"params": params}, backend, step=step, wait=step == 2))
            pending[0].wait()
            pending[2].wait()
            diverged = optree.tree_map(lambda leaf: leaf * torch.nan, params)
            with pytest.warns(UserWarning, match="NaN") if backend.rank == 0 else nullcontext():
                ps.save(folder, {"params": diverged}, backend, step=4, keep=1)
            for step in (1, 2, 3):
                restored = ps.restore(folder, {"params": params}, backend, step=step)[0]["params"]
                for new, old in zip(restored.leaves, params.leaves, strict=True):
                    assert (new.device, new.is_pinned()) == (old.device, old.is_pinned())
                weights = {name: leaf.cpu() for name, leaf in ps.unshard(restored, backend).items()}
                torch.testing.assert_close(weights, expected[step])
            tree = {"model": params, "optim": state, "order": np.arange(3)}
            ps.checkpoint.write_dcp(folder / "dcp", tree, backend, optimizers={"optim": (opt, params)})
            found = ps.checkpoint.read_dcp(folder / "dcp", tree | {"model": diverged}, backend)
            torch.testing.assert_close(optree.tree_leaves(found), optree.tree_leaves(tree))

    ps.launch(run, ranks=2, device="cuda:0")
    assert steps_in(tmp_path / "False") == steps_in(tmp_path / "True") == [1, 2, 3, 4]
