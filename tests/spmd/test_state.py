"""Whatever takes or gives whole parameters, on a mesh whose ranks hold parts of them."""

import json
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.testing import assert_close

import purescale as ps
from purescale.cli import main
from tests.helpers import simulate
from tests.spmd.law import plain_module, require_equal
from tests.spmd.models import batch_for, build, own_loss

BOTH = {"context": 2, "tensor": 2}
PLAN = {"rows": ps.Split(0), "columns": ps.Split(1), "fused": ps.Split(1, (3, 2, 2))}
SHAPES = {"rows": (5, 4), "columns": (40, 3), "fused": (3, 7), "whole": (2, 3)}
require_same_bits = partial(assert_close, rtol=0, atol=0)


def values(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).double() for name, shape in SHAPES.items()}


def on_each_rank(fn, axes=BOTH):
    """Call `fn(mesh, shard)`."""

    def run(backend):
        mesh = backend.mesh(**axes)
        return fn(mesh, lambda tree: ps.shard(tree, mesh, tensor_plan=PLAN))

    return simulate(run, torch.Size(axes.values()).numel())


def test_ranks_that_share_a_batch_sample_the_same_rows():
    found = on_each_rank(lambda mesh, _: list(ps.BatchSampler(4, 4, mesh, shuffle=False)), BOTH | {"data": 2})
    assert found == [[[0, 1]], [[2, 3]]] * 4


def test_norms_products_and_noise_are_those_of_whole_parameters():
    a, b = values(), values(1)

    def run(mesh, shard):
        noise = ps.unshard(ps.random_like(shard(a), 3), mesh)
        return ps.norms(shard(a), mesh), ps.vdot(shard(a), shard(b), mesh), noise

    norms, product = {name: x.norm() for name, x in a.items()}, sum((a[name] * b[name]).sum() for name in a)
    assert_close(on_each_rank(run), [(norms, product, ps.random_like(a, 3))] * 4)


def test_muon_sees_whole_matrices():
    def run(mesh, shard):
        params, opt = shard(values()), ps.optim.muon(0.1)
        return ps.unshard(ps.step(opt, params, opt.init(params), shard(values(1)), mesh)[0], mesh)

    expected = values()
    for name, grad in values(1).items():
        expected[name].grad = grad
    torch.optim.Muon(expected.values(), 0.1).step()
    assert_close(on_each_rank(run), [expected] * 4)


def test_a_matrix_split_by_columns_costs_the_manifest_one_entry_a_rank_and_exports_whole(tmp_path):
    on_each_rank(
        lambda mesh, shard: ps.save(tmp_path, {"params": shard(values())}, mesh, step=1), {"tensor": 3}
    )
    entries = json.loads((tmp_path / "step-1" / "manifest.json").read_text())["entries"]
    assert [len(x["slices"]) for x in entries if x["names"] == ["params.columns"]] == [3]
    main(["export", str(tmp_path), str(tmp_path / "out")])
    require_same_bits(load_file(tmp_path / "out" / "model.safetensors"), values())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_to_and_from_torchs_checkpoints(tmp_path):
    dcp.save({"model": values(1)}, checkpoint_id=tmp_path / "theirs")

    def run(mesh, shard):
        ps.checkpoint.write_dcp(tmp_path / "ours", tree := {"model": shard(values())}, mesh)
        return ps.unshard(ps.checkpoint.read_dcp(tmp_path / "theirs", tree, mesh), mesh)

    require_same_bits(on_each_rank(run), [{"model": values(1)}] * 4)
    dcp.load(loaded := {"model": values(2)}, checkpoint_id=tmp_path / "ours")
    require_same_bits(loaded, {"model": values()})


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        pytest.param("gpt2", None, marks=pytest.mark.exhaustive),
        pytest.param("qwen3", {r".*_proj\.weight": ps.Split(1, 2)}, marks=pytest.mark.exhaustive),
    ],
)
def test_pretrained_models_load_in_parts_and_save_whole(name, plan, tmp_path):
    model, batch = build(name), batch_for(name)
    model.save_pretrained(tmp_path / "theirs")

    def run(mesh, _):
        apply, params = ps.from_pretrained(tmp_path / "theirs", mesh, tensor_plan=plan, dtype=torch.float64)
        assert plan is None or {split for _, split in params.layout.tensor_plan} == {*plan.values()}
        ps.save_pretrained(tmp_path / "ours", apply, params, mesh)
        loss, grads = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh)(
            params, batch
        )
        return loss, dict(ps.unshard(grads, mesh))

    require_equal(on_each_rank(run), plain_module(model, own_loss, batch), 1e-5)
    require_same_bits(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "theirs")))
