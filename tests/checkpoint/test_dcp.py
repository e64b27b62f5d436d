"""torch.distributed.checkpoint, with torch's own reader, writer and FSDP2 as the oracles."""

import argparse
import copy
import os
import pickle
import threading
from collections import Counter, defaultdict
from unittest import mock

import optree
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import purescale as ps
from purescale.checkpoint import read_dcp, write_dcp
from purescale.checkpoint.formats.dcp_files import DcpReader
from purescale.cli import main
from tests.checkpoint.helpers import (
    Arrangement,
    arrangements,
    assert_all_raise,
    assert_same,
    simulate,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = torch.arange(60.0, dtype=torch.float64).square().sin().view(12, 5)


def new_model(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 7), nn.Linear(7, 5), nn.Linear(5, 5))
    model[4].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    return model.double()


def torch_steps(model, optimizer, steps, rows=ROWS):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := (model(rows) - rows).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def continue_here(backend, model, opt, source, target, zero=3, checked=False, **options):
    apply, params = ps.functional(model)
    params = params if zero is None else ps.shard(params, backend, zero=zero)
    options |= {"optimizers": {"optim": (opt, params)}} if checked else {}
    tree = read_dcp(source, {"model": params, "optim": opt.init(params)}, backend, **options)
    params, state, losses = tree["model"], tree["optim"], []
    grad_fn = ps.value_and_grad(lambda params, x: (apply(params, x) - x).square().mean(), backend)
    for _ in range(2):
        loss, grads = grad_fn(params, ROWS.chunk(backend.size)[backend.rank])
        params, state = ps.step(opt, params, state, grads, backend)
        losses.append(loss.item())
    write_dcp(target, {"model": params, "optim": state}, backend, optimizers={"optim": (opt, params)})
    return losses


def state_dicts(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def load_by_torch(folder, model, optimizer):
    dcp.load(saved := state_dicts(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"])


def fsdp2(backend, seed, source, target):
    from torch.distributed.fsdp import fully_shard

    fully_shard((model := new_model(seed))[2])
    optimizer = torch.optim.AdamW(fully_shard(model).parameters(), 0.05 / (1 + seed), weight_decay=0.1)
    if source:
        load_by_torch(source, model, optimizer)
    losses = torch_steps(model, optimizer, 2, ROWS.chunk(2)[backend.rank])
    dcp.save(state_dicts(model, optimizer), checkpoint_id=target)
    return (backend.all_reduce(torch.tensor(losses, dtype=torch.float64)) / 2).tolist()


def test_an_fsdp2_run_on_two_ranks_continues_on_three_and_goes_back(tmp_path):
    def run(backend):
        first = fsdp2(backend, 0, None, tmp_path / "a")
        if backend.rank == 0:
            arguments = new_model(1), ps.optim.adamw(0.05, weight_decay=0.1), tmp_path / "a", tmp_path / "b"
            first += ps.launch(continue_here, *arguments, ranks=3, engine="simulated")[0]
        backend.barrier()
        return first + fsdp2(backend, 2, tmp_path / "b", tmp_path / "c")

    model = new_model()
    unbroken = torch_steps(model, torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1), 6)
    assert ps.launch(run, ranks=2)[0] == pytest.approx(unbroken, rel=1e-12)
    assert_close(
        dict(read_dcp(tmp_path / "c", {"model": new_model(3).state_dict()})["model"]),
        dict(model.state_dict()),
    )


def in_groups(model):
    matrices, others = (
        [x for x in model.parameters() if (x.dim() == 2) == is_matrix] for is_matrix in (1, 0)
    )
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 0.05)


@pytest.mark.parametrize(
    ("theirs", "ours", "zero", "options"),
    [
        (lambda x: torch.optim.NAdam(x.parameters()), ps.optim.nadam(), None, {}),
        (
            lambda x: torch.optim.SGD(x.parameters(), 0.1, 0.9, 0.5),
            ps.optim.sgd(0.1, momentum=0.9, dampening=0.5),
            0,
            {},
        ),
        (
            lambda x: torch.optim.SGD(x.parameters(), 0.1, 0.9),
            ps.optim.sgd(lambda _: 0.1, 0.9),
            3,
            {"updates": 2},
        ),
        (
            in_groups,
            ps.optim.partition({".*weight": ps.optim.adamw(0.05)}, ps.optim.adamw(0.05, weight_decay=0)),
            1,
            {},
        ),
    ],
)
@pytest.mark.parametrize("checked", [False, True])
def test_other_optimizers_go_on_with_a_parameter_that_was_skipped_and_one_never_updated(
    tmp_path, theirs, ours, zero, options, checked
):
    optimizer = theirs(model := new_model())
    for skipped in ([model[2].weight, model[2].bias], [model[2].bias]):
        optimizer.zero_grad()
        model(ROWS).square().mean().backward()
        for parameter in skipped:
            parameter.grad = None
        optimizer.step()
    dcp.save(state_dicts(model, optimizer), checkpoint_id=tmp_path / "a")
    arguments = new_model(1), ours, tmp_path / "a", tmp_path / "b", zero, checked
    if options:
        assert_all_raise(lambda backend: continue_here(backend, *arguments), 2, ValueError, "updates=")
    losses = simulate(lambda backend: continue_here(backend, *arguments, **options), 2)[0]
    simulate(lambda backend: continue_here(backend, *arguments[:2], tmp_path / "b", tmp_path / "c"), 2)
    load_by_torch(tmp_path / "b", back := new_model(2), optimizer_back := theirs(back))
    losses += torch_steps(back, optimizer_back, 2)
    assert losses == pytest.approx(torch_steps(model, optimizer, 4), rel=1e-7)


class Remembering(torch.optim.Optimizer):
    """Its state has lists, a tensor that is made late, and a count in its group."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for x in (x for x in group["params"] if x.grad is not None):
                state = self.state[x]
                before, rows = state.get("past", [x.grad, x.grad.sum(-1)])
                state["past"], state["norms"] = [x.grad.clone(), x.grad.sum(-1)], {"last": float(rows.norm())}
                x -= group["lr"] * (before + x.grad + rows.mean()) / group["count"]


def wrapped(cls, **options):
    def theirs(model):
        # Adagrad would make a state for a frozen parameter too. With no state, torch takes only equal lists.
        named = [x for x in model.named_parameters() if x[1].requires_grad or cls is torch.optim.SGD]
        return cls(named, 0.05, **options)

    return theirs, ps.optim.from_torch(cls, 0.05, **options)


def in_two_groups(model):
    matrices, others = (group["params"] for group in in_groups(model).param_groups)
    return torch.optim.Adafactor([{"params": matrices}, {"params": others, "lr": 0.1}])


TWO_GROUPS = {".*weight": ps.optim.from_torch(torch.optim.Adafactor)}


@pytest.mark.parametrize(
    ("theirs", "ours", "zero"),
    [
        (*wrapped(Remembering), 3),
        (in_two_groups, ps.optim.partition(TWO_GROUPS, ps.optim.from_torch(torch.optim.Adafactor, 0.1)), 1),
        pytest.param(*wrapped(torch.optim.SGD, momentum=0.9), None, marks=pytest.mark.exhaustive),
        *(
            pytest.param(*wrapped(cls), 3, marks=pytest.mark.exhaustive)
            for cls in vars(torch.optim).values()
            if isinstance(cls, type) and cls.__name__ not in ("Optimizer", "LBFGS", "SparseAdam", "Muon")
        ),
    ],
)
def test_the_state_of_from_torch_comes_in_and_goes_back(tmp_path, theirs, ours, zero):
    torch_steps(model := new_model(), optimizer := theirs(model), 2)
    dcp.save(state_dicts(model, optimizer), checkpoint_id=tmp_path / "a")
    arguments = new_model(1), ours, tmp_path / "a", tmp_path / "b", zero
    assert_all_raise(lambda backend: continue_here(backend, *arguments), 2, ValueError, "optimizers=")
    losses = simulate(lambda backend: continue_here(backend, *arguments, True), 2)[0]
    here = simulate(lambda b: continue_here(b, *arguments[:2], tmp_path / "b", tmp_path / "c", 2, True), 3)[0]
    load_by_torch(tmp_path / "b", back := new_model(2), optimizer_back := theirs(back))
    expected = torch_steps(model, optimizer, 4)
    assert losses + torch_steps(back, optimizer_back, 2) == pytest.approx(expected, rel=1e-7)
    assert losses + here == pytest.approx(expected, rel=1e-7)


OTHERS = ["Adam", "NAdam", "RMSprop"]


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, cycle_momentum=False)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", ["AdamW", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OTHERS)])
def test_torch_loads_into_an_optimizer_with_names_and_a_scheduler(tmp_path, name, steps):
    def write(backend):
        params = ps.shard(ps.functional(new_model())[1], backend)
        state = opt.init(params)
        for _ in range(steps):
            params, state = ps.step(opt, params, state, params, backend)
        tree = {"app": {"model": params, "optim": state}}
        write_dcp(tmp_path, tree, backend, optimizers={"app.optim": (opt, params)})
        assert_same(read_dcp(tmp_path, tree, backend, optimizers={"app.optim": (opt, params)}), tree)
        with pytest.raises(ValueError, match="eps"):
            read_dcp(tmp_path, tree, backend, optimizers={"app.optim": (make(rate, eps=0.5), params)})

    def torchs(model):
        return (
            model,
            (optimizer := getattr(torch.optim, name)(model.named_parameters())),
            one_cycle(optimizer),
        )

    def train(model, optimizer, scheduler, steps):
        for _ in range(steps):
            for x in (x for x in model.parameters() if x.requires_grad):
                x.grad = x.detach().clone()
            optimizer.step()
            scheduler.step()

    opt = (make := getattr(ps.optim, name.lower()))(rate := torchs(new_model())[2])
    simulate(write, 2)
    model, optimizer, scheduler = torchs(new_model(1))
    dcp.load(saved := {"app": state_dicts(model, optimizer)}, checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=saved["app"]["model"], optim_state_dict=saved["app"]["optim"]
    )
    scheduler.last_epoch = steps
    train(model, optimizer, scheduler, 2)
    train(*(unbroken := torchs(new_model())), steps + 2)
    assert_close(model.state_dict(), unbroken[0].state_dict())


def trained(params, opt, backend):
    """Three updates. The first skips one weight, and all skip a bias."""
    apply, state = ps.functional(new_model())[0], opt.init(params)
    for skipped in (["2.weight", "2.bias"], ["2.bias"], ["2.bias"]):

        def loss(params, x, skipped=skipped):
            return apply(params | {name: params[name].detach() for name in skipped}, x).square().mean()

        params, state = ps.step(
            opt, params, state, ps.value_and_grad(loss, backend)(params, ROWS)[1], backend
        )
    return {"model": params, "optim": state}


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("RMSprop", {"centered": True}), ("SGD", {"momentum": 0.9})]
)
def test_torch_loads_a_state_that_was_written_without_its_optimizer(tmp_path, name, options, is_partial):
    def write(backend):
        tree = trained(ps.shard(ps.functional(new_model())[1], backend, zero=1), opt, backend)
        write_dcp(tmp_path, tree, backend)
        assert tree["optim"]["step_lag"].numbers() == {"2.weight": 1, "2.bias": 3}
        assert_same(read_dcp(tmp_path, tree | {"optim": opt.init(tree["model"])}, backend), tree)

    def torchs(model):
        return model, getattr(torch.optim, name)(model.parameters(), 0.01, **options)

    opt = getattr(ps.optim, name.lower())(0.01, **options)
    simulate(write, 2)
    model, optimizer = torchs(new_model())
    for skipped in ([model[2].weight, model[2].bias], [model[2].bias], [model[2].bias]):
        optimizer.zero_grad()
        model(ROWS).square().mean().backward()
        for parameter in skipped:
            parameter.grad = None
        optimizer.step()
    saved = state_dicts(*(back := torchs(new_model(1))))
    if is_partial:
        dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    else:
        dcp.load(saved | {"optim": {"state": saved["optim"]["state"]}}, checkpoint_id=tmp_path)
    set_state_dict(*back, model_state_dict=saved["model"], optim_state_dict=saved["optim"])
    assert torch_steps(*back, 3) == pytest.approx(torch_steps(model, optimizer, 3), rel=1e-7)


def ema(slot="ema"):
    def update(grads, state, params, backend):
        return grads, {slot: optree.tree_map(torch.add, state[slot], params)}

    return ps.optim.Optimizer(lambda params: {slot: optree.tree_map(torch.clone, params)}, update)


@pytest.mark.parametrize(
    "opt",
    [
        ps.optim.sgd(lambda count: 0.1),
        ps.optim.partition({".*weight": ps.optim.muon(0.01)}, ps.optim.nadam()),
        *(ps.optim.chain(ps.optim.adam(), ema(slot)) for slot in ("ema", "updates", "state", "param_groups")),
        ps.optim.chain(ps.optim.adam(), ps.optim.sgd(0.1, 0.9)),
    ],
)
def test_any_state_comes_back_without_its_optimizer(tmp_path, opt):
    tree = trained(ps.functional(new_model())[1], opt, None)
    write_dcp(tmp_path, {"app": [tree]}, None)
    like = {"model": (params := ps.functional(new_model(1))[1]), "optim": opt.init(params)}
    assert_same(read_dcp(tmp_path, {"app": [like]})["app"][0], tree)


@pytest.mark.parametrize("params", [torch.ones(2), [torch.ones(2), {"a": torch.ones(())}]])
def test_the_state_of_any_tree_comes_back(tmp_path, params):
    state = ps.step(opt := ps.optim.adam(), params, opt.init(params), params)[1]
    write_dcp(tmp_path, state, None)
    assert_same(read_dcp(tmp_path, opt.init(params)), state)


def test_what_only_looks_like_an_optimizers_state_comes_back(tmp_path):
    def tree(value):
        state = ps.optim.adam().init(torch.ones(2))
        stacked = optree.tree_map(lambda x: torch.stack([x, x]), state)
        stacked["step"] += value
        return {"loader": {"step": value, "step_lag": value, "rest": [value]}, "ensemble": stacked}

    write_dcp(tmp_path, tree(1), None)
    found = read_dcp(tmp_path, tree(0))
    assert (found["loader"], found["ensemble"]["step"].tolist()) == (tree(1)["loader"], [1, 1])


def test_each_rank_reads_only_its_own_chunks_of_a_state(tmp_path):
    def read_slice(self, out, name, *place):
        reads[threading.get_ident()][name] += 1
        real(self, out, name, *place)

    def run(backend):
        params = ps.shard({"w": torch.ones(96, 2)}, backend, zero=3)
        state = ps.step(opt, params, opt.init(params), params, backend)[1]
        write_dcp(tmp_path, {"optim": state}, backend)
        assert_same(read_dcp(tmp_path, {"optim": opt.init(params)}, backend), {"optim": state})
        return reads[threading.get_ident()]

    opt, reads, real = ps.optim.adamw(), defaultdict(Counter), DcpReader.read_slice
    with mock.patch.object(DcpReader, "read_slice", read_slice):
        own = {"optim.exp_avg.w": 1, "optim.exp_avg_sq.w": 1}
        assert simulate(run, 3) == [own | {"optim.state.w.step": 1}, own, own]


@pytest.mark.parametrize(
    ("key", "opt", "prefix", "words"),
    [
        ("optimizer", ps.optim.adam(), "", "has no 'optimizer.step'"),
        ("optim", ps.optim.adam(), "net.", "has no 'optim.exp_avg.net"),
        ("optim", ps.optim.adam(amsgrad=True), "", "has no 'optim.max_exp_avg_sq"),
        ("optim", ps.optim.sgd(0.1), "", "also has 'optim.exp_avg"),
        ("optim", ps.optim.from_torch(torch.optim.Adam), "", "optimizers={'optim': (opt, params)}"),
    ],
)
def test_a_state_that_does_not_fit_never_starts_from_zero(tmp_path, key, opt, prefix, words):
    torch_steps(model := nn.Linear(5, 5).double(), optimizer := torch.optim.Adam(model.parameters()), 1)
    dcp.save(state_dicts(model, optimizer), checkpoint_id=tmp_path)
    like = {key: opt.init({prefix + name: x for name, x in model.state_dict().items()})}
    assert_all_raise(lambda backend: read_dcp(tmp_path, like, backend), 2, ValueError, words)


@settings(max_examples=settings().max_examples // 12)
@given(arrangements(), arrangements(), st.booleans())
@example(Arrangement((("pipe", 2), ("expert", 2)), 3), Arrangement((("data", 3),), 1), True)
@example(Arrangement((("pipe", 2), ("data", 2)), 1), Arrangement((("pipe", 2), ("expert", 2)), 3), False)
def test_any_layout_is_written_and_read(tmp_path_factory, source, target, has_groups):
    def tree(layout, backend, seed):
        params, mesh = layout.lay_out(weights(seed), backend)
        state = ps.step(opt, params, opt.init(params), params, mesh)[1]
        return {"model": params, "optim": state, "scheduler": {"base_lrs": [0.1, seed], "epoch": seed}}, mesh

    def write(backend):
        saved, mesh = tree(source, backend, 0)
        write_dcp(folder, saved, mesh, optimizers={"optim": (opt, saved["model"])} if has_groups else None)

    def read(backend):
        assert_same(read_dcp(folder, *tree(target, backend, 1)), tree(target, backend, 0)[0])

    folder, opt = tmp_path_factory.mktemp("dcp"), ps.optim.adamw()
    simulate(write, source.ranks)
    simulate(read, target.ranks)
    dcp_to_torch_save(folder, folder / "whole.pt")
    whole = torch.load(folder / "whole.pt")
    assert_same(whole["model"], dict(weights()) | {"head": weights()["embed"]})
    assert whole["scheduler"] == {"base_lrs": [0.1, 0], "epoch": 0}
    assert_close(whole["optim"]["state"]["experts"]["exp_avg"], weights()["experts"] / 10)


def test_buffers_a_compiled_models_names_and_the_commands(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model(torch.randn(3, 2))
    saved = {f"_orig_mod.{name}": x for name, x in copy.deepcopy(model.state_dict()).items()}
    dcp.save({"model": saved, "epoch": 4}, checkpoint_id=(folder := tmp_path / "run/step-30"))
    apply, params = ps.functional(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    found = read_dcp(folder, {"model": {"": params, **apply.buffers}})["model"]
    assert_close({**found.pop(""), **found}, dict(model.state_dict()))
    assert_close(read_dcp(folder.parent, {"model": saved})["model"], saved)
    with pytest.raises(ValueError, match=r"also has 'model\.1\.running_mean'"):
        read_dcp(folder, {"model": params})
    main(["list", str(folder)])
    assert "step 30 holds" in (listed := capsys.readouterr().out) and "float32 [2, 2]" in listed
    main(["export", str(folder.parent), str(tmp_path / "out")])
    assert_close(load_file(tmp_path / "out/model.safetensors"), dict(model.state_dict()))
    for path in (folder, folder.parent):
        assert_all_raise(lambda b, path=path: ps.restore(path, {"epoch": 0}, b), 2, ValueError, "read_dcp")
    ps.save(tmp_path / "ours", {"epoch": 1}, None, step=0)
    assert_all_raise(lambda b: read_dcp(tmp_path / "ours", {"epoch": 0}, b), 2, ValueError, "ps.restore")


def test_weights_that_are_tied_here_must_be_equal_there(tmp_path):
    dcp.save(
        {"model": new_model().state_dict() | {"4.weight": torch.eye(5).double()}}, checkpoint_id=tmp_path
    )
    like = {"model": ps.functional(new_model())[1]}
    assert_all_raise(
        lambda b: read_dcp(tmp_path, like, b), 3, ValueError, "4.weight' are tied here, but are two"
    )


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_foreign_class_is_named_and_never_loaded(tmp_path):
    dcp.save({"w": torch.ones(2), "flags": argparse.Namespace()}, checkpoint_id=tmp_path)
    assert read_dcp(tmp_path, {"w": torch.zeros(2)})["w"].tolist() == [1, 1]
    assert_all_raise(lambda b: read_dcp(tmp_path, {"flags": None}, b), 2, ValueError, "argparse.Namespace")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    assert_all_raise(lambda b: read_dcp(tmp_path, {}, b), 2, ValueError, ".metadata", "posix.mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("__0_0.distcp", lambda x: x.replace(b"\x07" * 8, b"\x06" * 8, 1), "checksum"),
        ("__0_0.distcp", lambda x: x[:-30], "cut short"),
        (".metadata", lambda x: x[:-30], ".metadata is not read"),
        (".metadata", lambda x: x.replace(b"__0_0.distcp", b"../_0.distcp"), "in its own folder"),
    ],
)
def test_damage_is_named(tmp_path, file, change, words):
    dcp.save(tree := {"w": torch.full((64,), 7, dtype=torch.uint8)}, checkpoint_id=tmp_path)
    (tmp_path / file).write_bytes(change((tmp_path / file).read_bytes()))
    assert_all_raise(lambda backend: read_dcp(tmp_path, tree, backend), 2, ValueError, words)


def test_what_cannot_be_written_is_refused(tmp_path):
    assert_all_raise(lambda b: write_dcp(tmp_path, {"x": [b.rank]}, b), 2, ValueError, "'x' differs by rank")
    assert_all_raise(lambda b: write_dcp(tmp_path, {"x": object()}, b), 2, TypeError, "'x' is a object")
    assert_all_raise(lambda b: write_dcp(tmp_path / str(b.rank), {}, b), 2, ValueError, "not the same folder")
    state = ps.optim.from_torch(torch.optim.Adagrad).init({"w": torch.ones(2)})
    assert_all_raise(lambda b: write_dcp(tmp_path, {"optim": state}, b), 2, ValueError, "optimizers=")
    write_dcp(tmp_path, {"x": 1}, None)
    assert_all_raise(lambda b: write_dcp(tmp_path, {"x": 2}, b), 2, ValueError, "already")
