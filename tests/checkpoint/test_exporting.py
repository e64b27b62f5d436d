import json
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import purescale as ps
from purescale.cli import main
from tests.checkpoint.helpers import (
    CHANGES,
    assert_same,
    before_each,
    on_disk,
    put_back,
    save_weights,
    simulate,
    weights,
)
from tests.checkpoint.test_format import KEPT


def model(seed):
    """A frozen layer, buffers, and a tie that is not on the first parameter."""
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(3)
    layers = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3), norm, nn.Linear(3, 3))
    layers[3].weight = layers[1].weight
    layers(torch.randn(5, 3))
    return layers.eval()


def save_module(directory, module, **more):
    def run(backend):
        apply, params = ps.functional(module)
        tree = {"params": ps.shard(params, backend, zero=3), "buffers": apply.buffers, **more}
        ps.save(directory, tree, backend, step=1)

    simulate(run, 3)


def test_an_export_loads_strictly_and_gives_the_same_outputs(tmp_path):
    trained, fresh, x = model(0), model(1), torch.randn(4, 3)
    save_module(tmp_path, trained, epoch=3)
    (file,) = ps.checkpoint.export(tmp_path, tmp_path / "out")
    fresh.load_state_dict(load_file(file), strict=True)
    assert torch.equal(fresh(x), trained(x))


def test_a_module_settles_tied_buffers_and_those_that_are_not_persistent(tmp_path):
    trained = model(0).append(nn.Identity())
    trained.append(trained[2]).register_buffer("cache", torch.ones(2), persistent=False)
    save_module(tmp_path, trained)
    (file,) = ps.checkpoint.export(tmp_path, tmp_path / "out", module=trained)
    assert_same(load_file(file), dict(trained.state_dict()))
    with pytest.raises(ValueError, match=r"lacks the module's '2\.running_mean'"):
        ps.checkpoint.export(tmp_path, tmp_path / "a", module=trained, parts=["params"])
    with pytest.raises(ValueError, match=r"no place for 'params\.3\."):
        ps.checkpoint.export(tmp_path, tmp_path / "b", module=trained[:3], exclude=r"cache|5\..*")


@pytest.mark.parametrize("max_file_bytes", [10**9, 2000])
def test_transformers_loads_an_export_with_its_tie_and_config(tmp_path, max_file_bytes):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    trained = GPT2LMHeadModel(GPT2Config(vocab_size=31, n_positions=8, n_embd=8, n_layer=2, n_head=2)).eval()
    save_module(tmp_path, trained, config=trained.config.to_json_string())
    written = ps.checkpoint.export(tmp_path, tmp_path / "out", max_file_bytes=max_file_bytes)
    assert sorted(written) == sorted((tmp_path / "out").iterdir())
    assert (len(written) > 2) == (max_file_bytes == 2000)
    loaded, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(problems.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(loaded(tokens).logits, trained(tokens).logits)
    trained.config.dtype = torch.float32
    save_module(tmp_path, trained, config=trained.config.to_json_string())
    ps.checkpoint.export(tmp_path, tmp_path / "half", dtype=torch.bfloat16)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16


def test_the_command_chooses_parts_rounds_and_copies_a_config(tmp_path, capsys):
    tree = {"ema": weights(), "buffers": {"mean": torch.tensor(1.001), "count": torch.tensor(2**24 + 1)}}
    ps.save(tmp_path / "run", tree, None, step=1)
    save_weights(tmp_path / "run", 2)
    (tmp_path / "c.json").write_text('{"name": "café"}', "utf-8-sig")
    flags = [
        "--step",
        "1",
        "--part",
        "ema",
        "--part",
        "buffers",
        "--exclude",
        "blocks.*",
        "--dtype",
        "bfloat16",
        "--config",
    ]
    main(["export", f"{tmp_path}/run", f"{tmp_path}/out", *flags, f"{tmp_path}/c.json"])
    written = capsys.readouterr().out.split()
    assert written == [f"{tmp_path}/out/{name}" for name in ("model.safetensors", "config.json")]
    names = ("embed", "head", "experts", "scale", "frozen", "empty")
    expected = {name: weights()[name].bfloat16() for name in names} | tree["buffers"]
    assert_same(load_file(tmp_path / "out/model.safetensors"), expected)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"name": "café"}


@pytest.mark.parametrize(("part", "name"), [("", "buffers.norm.mean"), ("buffers.norm", "mean")])
def test_buffers_keep_their_type_whichever_part_holds_them(tmp_path, part, name):
    mean = torch.tensor(1.001)
    ps.save(tmp_path, {"buffers": {"norm": {"mean": mean}}}, None, step=1)
    (file,) = ps.checkpoint.export(tmp_path, tmp_path / "out", parts=[part], dtype=torch.bfloat16)
    assert_same(load_file(file), {name: mean})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, r"no part 'params': choose from \['a', 'b', 'big', 'own'\]"),
        ({"parts": ["a", "b"]}, "both be named 'w'"),
        ({"parts": ["own"]}, r"'own\.w' differs by rank"),
        ({"parts": ["a"], "exclude": "x"}, "matches no"),
        ({"parts": ["a"], "exclude": "("}, "not a regex"),
        ({"parts": ["a"], "exclude": "w"}, "no tensor to export"),
        ({"parts": ["a"], "dtype": torch.int8}, "floating type"),
        ({"parts": ["a"], "dtype": torch.float8_e8m0fnu}, "floating type"),
        ({"parts": ["big"], "dtype": torch.float16}, r"'big\.w' holds 100000, which torch.float16 cannot"),
        ({"parts": ["a"], "config": __file__}, "is not JSON"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_file(tmp_path, options, words):
    def run(backend):
        values = {"a": 1.0, "b": 2.0, "big": 1e5, "own": backend.rank}
        ps.save(tmp_path, {name: {"w": torch.tensor(x)} for name, x in values.items()}, backend, step=0)

    simulate(run, 2)
    with pytest.raises(ValueError, match=words):
        ps.checkpoint.export(tmp_path, tmp_path / "out", **options)
    assert not list(tmp_path.glob("out/*"))


def test_an_export_overwrites_nothing_and_passes_no_damage_on(tmp_path):
    for step in (1, 2):
        save_weights(tmp_path, step)
    ps.checkpoint.export(tmp_path, tmp_path / "out", max_file_bytes=200)
    before = on_disk(tmp_path)
    with pytest.raises(ValueError, match="is in the way"):
        ps.checkpoint.export(tmp_path, tmp_path / "out")
    assert on_disk(tmp_path) == before
    os.truncate(*tmp_path.glob("step-2/rank-1-*"), 9)
    with pytest.raises(ValueError, match=r"truncated.*last good step is 1"):
        ps.checkpoint.export(tmp_path, tmp_path / "new")
    assert not os.listdir(tmp_path / "new")


def test_an_export_killed_at_any_moment_shows_no_part_of_a_model_and_the_next_clears_it(tmp_path):
    def export():
        return ps.checkpoint.export(tmp_path / "run", out, max_file_bytes=8)

    def look():
        moments.append(on_disk(out))

    tree = {"params": {"a": torch.ones(2), "b": torch.zeros(2)}, "config": "{}"}
    ps.save(tmp_path / "run", tree, None, step=0)
    (out := tmp_path / "out").mkdir()
    (out / "mine").write_text("mine")
    moments = []
    with before_each(CHANGES, look):
        export()
    whole, unfinished = on_disk(out), 0
    for moment in moments:
        put_back(out, moment)
        shown = {path: data for path, data in moment.items() if ".unfinished" not in str(path)}
        assert shown.items() <= whole.items()
        if out / "model.safetensors.index.json" in shown:
            with pytest.raises(ValueError, match="is in the way"):
                export()
        else:
            unfinished += len(shown) > 1
            export()
        assert on_disk(out).items() >= whole.items()
        assert {path.name for path in on_disk(out).keys() - whole.keys()} <= {".unfinished-model"}
    assert unfinished >= 3


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "float16"), (None, "bfloat16")])
def test_the_config_names_the_type_that_was_asked_for(tmp_path, key, dtype, name):
    def config(name):
        return {key: name, "text_config": {key: name}, "quantization_config": {key: "bfloat16"}, "n": 1}

    tree = {"params": {"w": torch.ones(2)}, "config": json.dumps(config("bfloat16"))}
    ps.save(tmp_path, tree, None, step=0)
    (tmp_path / "c.json").write_text(tree["config"])
    for out, file in (("saved", None), ("given", tmp_path / "c.json")):
        ps.checkpoint.export(tmp_path, tmp_path / out, dtype=dtype, config=file)
        assert json.loads((tmp_path / out / "config.json").read_text()) == config(name)


def test_the_list_command_shows_steps_tensors_and_values(tmp_path, capsys):
    def listed(*arguments):
        main(["list", *map(str, arguments)])
        return capsys.readouterr().out

    lines = [" ".join(line.split()) for line in listed(KEPT).splitlines()]
    assert {"steps: 3", "params.head.weight float32 [5, 3]", "notes.best inf"} <= set(lines)
    assert "own.rows 10 on rank 0; differs among 2 ranks" in lines
    listing = json.loads(listed(KEPT, "--json"))
    assert listing["contents"]["params.norm.scale"] == {"dtype": "bfloat16", "shape": []}
    ps.save(tmp_path, {"[red]\x1b[2J": "\x1b[2J"}, None, step=0)
    assert r"[red]\x1b[2J  '\x1b[2J'" in listed(tmp_path)
