"""A user's program passes strict mypy, and sees real types."""

from pathlib import Path

import pytest
from mypy import api

ROOT = Path(__file__).parents[1]
PROGRAM = """
from typing import Any, assert_type

import torch

import purescale as ps


def train(backend: ps.Backend, model: torch.nn.Module, x: torch.Tensor) -> dict[str, Any]:
    apply, params = ps.functional(model)
    params = ps.shard(params, backend, zero=3)
    opt = ps.optim.adamw(3e-3)
    state = opt.init(params)

    def loss_fn(params: ps.Params, x: torch.Tensor) -> ps.Mean:
        return 2 * ps.Mean(apply(params, x).sum(), len(x)) + params["w"].square().sum()

    grad_fn = ps.value_and_grad(loss_fn, backend, microbatches=2)
    for _ in range(10):
        loss, grads = grad_fn(params, x)
        params, state = ps.step(opt, params, state, grads, backend, donate=True)
    assert_type(loss, torch.Tensor)
    assert_type(ps.evaluate(loss_fn, backend)(params, x), torch.Tensor)
    assert_type(ps.shard({"w": x}, backend).leaves, tuple[torch.Tensor, ...])
    (loss, _), grads, _ = ps.value_and_grad(loss_fn, has_aux=True)(params, x, buffers=apply.buffers)
    return apply.state_dict(ps.unshard(params, backend))
"""


@pytest.mark.exhaustive  # With no cache, mypy reads all of torch.
def test_the_readmes_loop_passes_strict_mypy(monkeypatch, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(ROOT)
    report, errors, status = api.run(["--strict", str(program)])
    assert status == 0, report + errors
