"""Files written by FairScale itself, on real ranks, against the same training in plain PyTorch."""

import copy
import os
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

import purescale as ps
from purescale.checkpoint import read_fairscale_optimizer, read_fairscale_shards
from tests.checkpoint.helpers import assert_same, simulate

UNITS = r"1|1\.1|3"


def model():
    """Equal shapes, sizes that need padding, buffers, and ties at the root and inside a wrapper."""
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    layers = nn.Sequential(nn.Linear(4, 4), inner, nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    inner[3].weight, layers[4].weight = inner[0].weight, layers[2].weight
    layers(torch.randn(5, 4))
    return layers


def step(parameters, optimizer):
    """A step on the loss sum(w ** 3) / 3, whose gradient a shard can compute alone."""
    for parameter in parameters:
        parameter.grad = parameter.detach() ** 2
    optimizer.step()


class Versioned(nn.Linear):
    def __init__(self, extra):
        super().__init__(3, 3)
        self.extra = extra

    def get_extra_state(self):
        return self.extra


def versioned():
    torch.manual_seed(0)
    extras = [{"version": 3, "sizes": [torch.ones(2)]}, None, torch.arange(2), "three", torch.empty(0)]
    return nn.Sequential(*map(Versioned, extras))


def write_files(backend, folder, module):
    import torch.distributed as dist
    from fairscale.nn import FullyShardedDataParallel
    from fairscale.optim import OSS

    def wrap(module, **options):
        return FullyShardedDataParallel(module, compute_device=torch.device("cpu"), **options)

    def save_shard(wrapped, name):
        shard = {"weights": wrapped.local_state_dict(), "metadata": wrapped.local_metadata_dict()}
        torch.save(shard, folder / f"{name}_e1_b0_w{backend.rank}.th")

    for name in ("unflattened", "model_state"):
        layers, options = copy.deepcopy(module), {"flatten_parameters": name == "model_state"}
        layers[1][1] = wrap(layers[1][1], **options)
        layers[1], layers[3] = wrap(layers[1], **options), wrap(layers[3], **options)
        wrapped = wrap(layers, **options)
        optimizer = torch.optim.Adam(wrapped.parameters(), lr=0.1)
        step(wrapped.parameters(), optimizer)
        save_shard(wrapped, name)
        training = {"version": 1, "optimizer": optimizer.state_dict(), "epochs_completed": 1}
        torch.save(training, folder / f"training_{name}_w{backend.rank}.th")
    # FairScale gathers every slot into one buffer, and counts on .cpu() to copy it, as it does from a GPU.
    with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
        gathered = wrapped.gather_full_optim_state_dict(optimizer)

    alone = [dist.new_group([rank]) for rank in range(backend.size)][backend.rank]
    expert = nn.Linear(2, 2, bias=False)
    nn.init.constant_(expert.weight, backend.rank)
    expert = wrap(expert, process_group=alone, no_broadcast_optim_state=True)
    save_shard(wrap(nn.Sequential(nn.Linear(2, 2), expert)), "experts")

    for flat in False, True:
        layers = versioned()
        layers[1], layers[2] = (wrap(layer, flatten_parameters=flat) for layer in layers[1:3])
        save_shard(wrap(layers, flatten_parameters=flat), f"versioned_{flat}")

    optimizer = OSS(module.parameters(), optim=torch.optim.Adam, lr=0.1)
    step(module.parameters(), optimizer)
    optimizer.consolidate_state_dict()
    if backend.rank == 0:
        torch.save(gathered, folder / "fsdp.pt")
        torch.save(optimizer.state_dict(), folder / "oss.pt")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairscale")
    ps.launch(write_files, folder, model(), ranks=3)
    return folder


def reference(steps):
    module = model()
    optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
    for _ in range(steps):
        step(module.parameters(), optimizer)
    return module, optimizer


@pytest.mark.parametrize("name", ["model_state", "unflattened"])
def test_shards_give_the_whole_state_dict_with_its_ties(folder, name):
    state = read_fairscale_shards(sorted(folder.glob(f"{name}_*"), reverse=True))
    torch.testing.assert_close(state, dict(reference(1)[0].state_dict()))
    assert state["4.weight"] is state["2.weight"]
    assert state["1.3.weight"] is state["1.0.weight"]


@pytest.mark.parametrize("flat", [False, True])
def test_extra_state_comes_with_the_weights(folder, flat):
    state, expected = read_fairscale_shards(folder.glob(f"versioned_{flat}_*")), versioned().state_dict()
    assert state.pop("3._extra_state") == expected.pop("3._extra_state")
    torch.testing.assert_close(state, dict(expected))


def test_moments_of_a_wrapper_that_does_not_flatten_get_their_shape_and_number():
    """FSDP gathers them flat, and leaves their parameters out of the group's list."""
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3, bias=False))
    optimizer = torch.optim.Adam(module.parameters())
    step(module.parameters(), optimizer)
    gathered = copy.deepcopy(optimizer.state_dict()) | {"param_id_map": {0: 0, 1: 0, 2: 1}}
    gathered["param_groups"][0]["params"] = [0, 1]
    gathered["state"][2] |= {slot: gathered["state"][2][slot].flatten() for slot in ("exp_avg", "exp_avg_sq")}
    params = ps.functional(module)[1]
    state = ps.unflatten_state(ps.optim.adam(), params, read_fairscale_optimizer(gathered, params, units="1"))
    expected = {name: optimizer.state[p]["exp_avg"] for name, p in module.named_parameters()}
    torch.testing.assert_close(dict(state["exp_avg"]), expected)


@pytest.mark.parametrize(("file", "units"), [("oss.pt", None), ("fsdp.pt", UNITS)])
def test_training_goes_on_from_fairscales_files(folder, file, units):
    module = model()
    module.load_state_dict(read_fairscale_shards(folder.glob("model_state_*")))

    def run(backend):
        params, opt = ps.shard(ps.functional(module)[1], backend), ps.optim.adam(0.1)
        saved = read_fairscale_optimizer(folder / file, params, units=units)
        torch.testing.assert_close(saved["state"], reference(1)[1].state_dict()["state"])
        grads = ps.Sharded(params.layout, [leaf**2 for leaf in params.leaves])
        params, _ = ps.step(opt, params, ps.unflatten_state(opt, params, saved, backend), grads, backend)
        return dict(ps.unshard(params, backend))

    torch.testing.assert_close(simulate(run, 2)[0], dict(reference(2)[0].named_parameters()))


@pytest.mark.parametrize("name", ["model_state", "unflattened"])
def test_one_ranks_optimizer_state_is_refused_with_the_way_out(folder, name):
    file, params = folder / f"training_{name}_w1.th", ps.functional(model())[1]
    for source in (file, torch.load(file)["optimizer"]):
        with pytest.raises(ValueError, match=r"one rank's flat slices.*gather_full_optim_state_dict"):
            read_fairscale_optimizer(source, params)
    whole = reference(1)[1].state_dict()
    torch.testing.assert_close(
        read_fairscale_optimizer({"optimizer": whole}, params)["state"], whole["state"]
    )


def test_no_ranks_expert_is_dropped_in_silence(folder):
    with pytest.raises(ValueError, match=r"its own expert in '1\.flat_param_0'"):
        read_fairscale_shards(folder.glob("experts_*"))
    assert_same(read_fairscale_shards(folder.glob("experts_*"), rank=2)["1.weight"], torch.full((2, 2), 2.0))


@pytest.mark.parametrize("units", [None, "1|3", r"1|1\.2|3"])
def test_wrong_wrappers_are_noticed(folder, units):
    with pytest.raises(ValueError, match="had a wrapper of their own"):
        read_fairscale_optimizer(folder / "fsdp.pt", ps.functional(model())[1], units=units)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("model_state_*w[01].th", "the 2 shards hold"),
        ("model_state_*w[02].th", "differ only in their rank"),
        ("*_w0.th", "differ only in their rank"),
        ("oss.pt", "no FSDP shard"),
        ("nothing", "no shard files"),
    ],
)
def test_a_wrong_set_of_shards_is_refused(folder, pattern, words):
    with pytest.raises(ValueError, match=words):
        read_fairscale_shards(folder.glob(pattern))


def test_damaged_and_unsafe_files_are_refused_by_name(folder, tmp_path):
    class Unsafe:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = [shutil.copy(path, tmp_path) for path in sorted(folder.glob("model_state_*"))]
    for damage in (lambda: os.truncate(files[1], 500), lambda: torch.save({"weights": Unsafe()}, files[1])):
        damage()
        with pytest.raises(ValueError, match=r"w1\.th is damaged"):
            read_fairscale_shards(files)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="no optimizer's state dict"):
        read_fairscale_optimizer(files[0], {})
