"""State moves between purescale and torch.optim in the middle of a run."""

import io
from copy import deepcopy

import optree
import pytest
import torch

import purescale as ps
from purescale.optim import adam, adamw, chain, clip_by_value, partition, per_tensor, sgd
from tests.optim.reference import LAYOUTS, Torch, close, heavy_ball, on_layout, tensors, train
from tests.optim.test_combinations import slow_down
from tests.optim.test_rules import RULES, ours, theirs
from tests.optim.test_whole import factored


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def same_dict(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    close(actual["state"], expected["state"])


def both_ways(opt, make_reference, layout, **options):
    middle, end = make_reference().train([1, 2]), make_reference().train([1, 2, 3, 4])
    frozen = options.get("frozen", ())

    def run(place, backend):
        exported = ps.flatten_state(opt, *train(opt, place, backend, [1, 2], **options), backend)
        params = place(deepcopy(middle.weights), frozen)
        state = ps.unflatten_state(opt, params, middle.opt.state_dict(), backend)
        params, _ = train(opt, place, backend, [3, 4], start=(params, state), **options)
        return exported, ps.unshard(params, backend)

    for exported, params in on_layout(layout, run):
        same_dict(exported, middle.opt.state_dict())
        close(dict(params), end.weights)
    middle.opt.state.clear()
    middle.opt.load_state_dict(through_a_file(exported))
    close(middle.train([3, 4]).weights, end.weights)


@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_each_optimizer_writes_and_reads_torchs_dict(name, options):
    both_ways(chain(clip_by_value(99), ours(name, options)), lambda: theirs(name, options), "plain")


def test_muon():
    shapes = {"z": (5, 3), "a": (2, 4)}
    both_ways(ps.optim.muon(), lambda: theirs("Muon", {}, shapes=shapes), "zero2", shapes=shapes)


@pytest.mark.parametrize("layout", ["plain", *LAYOUTS])
def test_groups_and_frozen_parameters_in_every_layout(layout):
    def make(p):
        weights, rest = [p["z.weight"], p["a.weight"]], [p["z.bias"], p["scale"], p["m.stack"]]
        return torch.optim.AdamW([{"params": weights, "lr": 0.1}, {"params": rest, "weight_decay": 0.0}])

    opt = partition({r".*weight": adamw(0.1)}, default=adamw(weight_decay=0.0))
    both_ways(opt, lambda: Torch(make, frozen=["z.bias"]), layout, frozen=["z.bias"])


def test_equal_shapes_in_interleaved_groups():
    shapes = dict.fromkeys("abcd", (3,))

    def make(p):
        return torch.optim.Adam([{"params": [p["a"], p["c"]], "lr": 0.1}, {"params": [p["b"], p["d"]]}])

    opt = partition({"a|c": adam(0.1), "b|d": adam()})
    both_ways(opt, lambda: Torch(make, shapes), "zero2", shapes=shapes)
    saved = Torch(make, shapes).train([1]).opt.state_dict()
    del saved["state"][1]
    state = ps.unflatten_state(opt, tensors(0, shapes), saved)
    assert state["step_lag"] == {"c": 1}
    close(state["exp_avg"], {path: 0.1 * g * (path != "c") for path, g in tensors(1, shapes).items()})


def test_ties_once_and_numbering_without_frozen_parameters_or_by_name():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for value, p in enumerate(trainable.values(), start=1):
        p.grad = torch.full_like(p, value)
    params, opt = ps.functional(model)[1], partition({"0": adam()}, default=adam())
    for listed in (model.parameters(), trainable.values(), reversed(trainable.items())):
        reference = torch.optim.Adam(list(listed))
        reference.step()
        state = ps.unflatten_state(opt, params, reference.state_dict())
        close(dict(state["exp_avg"]), {name: 0.1 * p.grad for name, p in trainable.items()})
    groups = ps.flatten_state(opt, params, state, include_frozen=False)["param_groups"]
    assert [group["params"] for group in groups] == [[0], [1, 2, 3]]


@pytest.mark.parametrize("opt", [adam(0.1), sgd(0.1, momentum=0.9, dampening=0.5)], ids=repr)
def test_before_the_first_step(opt):
    params = tensors(0)
    saved = ps.flatten_state(opt, params, opt.init(params))
    assert saved["state"] == {}
    close(ps.unflatten_state(opt, params, saved), opt.init(params))


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_a_schedule_resumes_though_torch_keeps_no_count_for_sgd(momentum):
    rate = ps.optim.cosine_decay(0.1, 5)
    opt = sgd(rate, momentum)
    params, state = train(opt, lambda tree, _: tree, None, [1, 2])
    saved = through_a_file(ps.flatten_state(opt, params, state))
    assert saved["param_groups"][0]["lr"] == rate(2)
    close(ps.unflatten_state(opt, params, saved), state)
    torchs = theirs("SGD", {"momentum": momentum}).train([1, 2], rate=rate).opt.state_dict()
    with pytest.raises(ValueError, match="Pass step="):
        ps.unflatten_state(opt, params, torchs)
    close(ps.unflatten_state(opt, params, torchs, step=2), state)


@pytest.mark.parametrize("layout", ["zero3", "pipeline"])
def test_any_state_goes_to_one_rank_and_comes_back_from_it_as_data(layout, monkeypatch):
    monkeypatch.delattr(ps.Backend, "all_gather_object")
    groups = {"z": per_tensor(factored()), "a": heavy_ball(), "m": ps.optim.lamb()}
    opt = partition(groups, default=chain(adam(), slow_down()))

    def run(place, backend):
        params, state = train(opt, place, backend, [1, 2])
        saved = ps.flatten_state(opt, params, state, backend, to_rank=1)
        assert (saved is None) == (backend.rank != 1)
        restored = ps.unflatten_state(opt, params, saved, backend)
        assert optree.tree_structure(restored) == optree.tree_structure(state)
        close(optree.tree_leaves(restored), optree.tree_leaves(state), 0)

    on_layout(layout, run)


def test_neither_side_shares_memory_with_the_other():
    opt, reference = adam(), theirs("Adam", {}).train([1])
    params, saved = tensors(0), reference.opt.state_dict()
    state = ps.unflatten_state(opt, params, saved)
    exported = ps.flatten_state(opt, params, state)
    ps.step(opt, params, state, tensors(2), donate=True)
    for state_dict in (saved, exported):
        same_dict(state_dict, theirs("Adam", {}).train([1]).opt.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.pop("state"), "'state' and 'param_groups'"),
        (
            lambda d: d["state"][1].update(exp_avg=torch.zeros(4)),
            r"'exp_avg' for 'z.bias' has the shape \(4,\)",
        ),
        (lambda d: d["state"][1].pop("exp_avg_sq"), "no 'exp_avg_sq' for 'z.bias'"),
        (lambda d: d["state"][2].update(max_exp_avg_sq=torch.zeros(3, 7)), "'max_exp_avg_sq' for 'a.weight'"),
        (lambda d: d["param_groups"][0].update(lr=0.5), r"lr=0.5 for 'z.weight'.*new_options=True"),
        (lambda d: d["param_groups"][0].update(betas=(0.9, 0.95)), r"Give it betas=\(0.9, 0.95\)"),
        (lambda d: d["state"].update({9: {}}), "entry 9"),
        (lambda d: d["param_groups"][0]["params"].pop(), "has 4 parameters"),
        (lambda d: d["param_groups"].append({"params": []}), "2 param_groups"),
        (lambda d: d["param_groups"][0].update(param_names=list("vwxyz")), "names 'v'"),
    ],
)
def test_a_dict_that_does_not_fit(damage, message):
    saved = theirs("Adam", {}).train([1]).opt.state_dict()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        ps.unflatten_state(adam(), tensors(0), saved)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ("RAdam", adam()),
        ("RAdam", ps.optim.lamb(eps=1e-8)),
        ("Adam", ps.optim.nadam(1e-3)),
        ("Adam", ps.optim.lamb(eps=1e-8)),
        ("Adam", ps.optim.from_torch(torch.optim.RAdam)),
        ("Muon", sgd(momentum=0.95, weight_decay=0.1, nesterov=True)),
    ],
    ids=str,
)
def test_another_optimizers_dict_with_the_same_entries_is_taken_only_on_purpose(writer, reader):
    params = tensors(0, shapes := {"w": (2, 3)})
    saved = theirs(writer, {}, shapes=shapes).train([1]).opt.state_dict()
    with pytest.raises(ValueError, match=r"'w' .* another optimizer than .*new_options=True"):
        ps.unflatten_state(reader, params, saved)
    assert ps.unflatten_state(reader, params, saved, new_options=True)["step"] == 1


@pytest.mark.parametrize("listed", [[], ["lr"], ["lr", "betas", "eps", "weight_decay", "amsgrad"]])
def test_a_dict_made_by_hand_or_by_an_old_torch_has_fewer_options(listed):
    reference = theirs("Adam", {}).train([1])
    saved = reference.opt.state_dict()
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in [*listed, "params"]}]
    close(ps.unflatten_state(adam(), tensors(0), saved)["exp_avg"], reference.slot("exp_avg"))


def layers_after_a_step(optimizer_of):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    reference = optimizer_of(model)
    model(torch.randn(4, 2)).square().mean().backward()
    reference.step()
    return model, reference


@pytest.mark.parametrize("prefix", [None, "module.", "_orig_mod.module."])
def test_names_decide_whatever_wrapped_the_model(prefix):
    def backwards(model):
        return torch.optim.AdamW([((prefix or "") + name, p) for name, p in model.named_parameters()][::-1])

    model, reference = layers_after_a_step(backwards)
    saved = reference.state_dict()
    if prefix is None:  # As torch.distributed.checkpoint's get_optimizer_state_dict gives it.
        names = saved["param_groups"][0]["params"] = saved["param_groups"][0].pop("param_names")
        saved["state"] = {names[number]: entry for number, entry in saved["state"].items()}
    state = ps.unflatten_state(adamw(), ps.functional(model)[1], saved)
    close(
        dict(state["exp_avg"]), {name: reference.state[p]["exp_avg"] for name, p in model.named_parameters()}
    )


def test_a_schedulers_rate_is_kept_or_changed_on_purpose():
    model, reference = layers_after_a_step(lambda model: torch.optim.AdamW(model.parameters(), 0.1))
    torch.optim.lr_scheduler.ConstantLR(reference, 0.5)
    params, saved = ps.functional(model)[1], reference.state_dict()
    for opt in (adamw(0.1), adamw(lambda count: 0.1)):
        with pytest.raises(ValueError, match=r"has lr=0.05 for '0.weight'.*Give it lr=0.05"):
            ps.unflatten_state(opt, params, saved)
        assert ps.unflatten_state(opt, params, saved, new_options=True)["step"] == 1
    for opt in (adamw(0.05), adamw(lambda count: 0.1 * 0.5**count)):
        assert ps.unflatten_state(opt, params, saved)["step"] == 1


def test_options_may_be_tensors():
    options = {"lr": torch.tensor(0.1), "betas": (torch.tensor(0.8), torch.tensor(0.9))}
    reference = Torch(lambda params: torch.optim.AdamW(params.values(), **options)).train([1])
    opt, params = adamw(**options), deepcopy(reference.weights)
    state = ps.unflatten_state(opt, params, reference.opt.state_dict())
    close(ps.step(opt, params, state, tensors(2))[0], reference.train([2]).weights)


def test_a_moment_that_would_overflow_is_refused_on_every_rank():
    saved = theirs("Adam", {}).train([1]).opt.state_dict()
    saved["state"][0]["exp_avg_sq"][0, 0] = 1e5

    def run(place, backend):
        with pytest.raises(ValueError, match=r"'exp_avg_sq' for 'z.weight' holds 100000.*float16"):
            ps.unflatten_state(adam(), place(tensors(0, dtype=torch.float16)), saved, backend)

    on_layout("pipeline", run)
