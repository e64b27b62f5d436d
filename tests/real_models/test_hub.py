"""`from_pretrained`, `meta_pretrained` and `save_pretrained`, against transformers' own."""

import json
import sys
import weakref

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import purescale as ps
from purescale.hub import saving
from tests.real_models import zoo
from tests.real_models.families import BLOCKS, FAMILIES, GROUPED, LATENT, PATCHES, TOKENS
from tests.real_models.training import simulate
from tests.real_models.walk import EXPERTS


@pytest.fixture
def saved(tmp_path):
    def save(name, edit=None, **options):
        FAMILIES[name].build().save_pretrained(folder := tmp_path / name, **options)
        if edit:
            tensors = edit(load_file(folder / "model.safetensors"))
            save_file(
                {k: x.clone() for k, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
            )
        return folder

    return save


def without(part):
    return lambda tensors: {key: x for key, x in tensors.items() if part not in key}


def loaded(source, **options):
    apply, params = ps.from_pretrained(source, None, **options)
    return apply.bind(ps.unshard(params, None))


def assert_same_model(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    assert ours.training == theirs.training
    assert getattr(ours, "generation_config", None) == getattr(theirs, "generation_config", None)


def errors_of(work):
    def run(backend):
        with pytest.raises(Exception) as caught:
            work(backend)
        return caught.value

    return simulate(run)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*does not use")
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "google/flan-t5-small", "distilbert/distilgpt2", "openai/whisper-tiny"],
)
def test_a_name_on_the_hub(name):
    zoo.download(name)
    ours = loaded(name)
    assert_same_model(ours, getattr(hf, type(ours).__name__).from_pretrained(name))


def test_old_names_of_layer_norms(saved):
    def rename(key):
        return key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    folder = saved("bert", lambda tensors: {rename(key): x for key, x in tensors.items()})
    assert_same_model(loaded(folder), hf.BertForMaskedLM.from_pretrained(folder))


@pytest.mark.parametrize("name", ["mixtral", "marian"])
def test_from_safetensors_merges_experts_and_makes_what_is_never_saved(saved, name):
    theirs = getattr(hf, FAMILIES[name].cls).from_pretrained(folder := saved(name))
    with ps.meta_parameters():
        model = type(theirs)(theirs.config)
    init = ps.from_safetensors(folder)
    apply, params = ps.functional(model, buffers=init.read_buffers(model))
    whole = ps.unshard(ps.shard(params, None, init=init), None)
    assert_close(apply.state_dict(whole), theirs.state_dict(), rtol=0, atol=0)


def test_a_tie_that_the_files_lack_is_undone(saved, tmp_path):
    folder = saved("t5", lambda tensors: tensors | {"lm_head.weight": tensors["shared.weight"] + 1})
    theirs = hf.T5ForConditionalGeneration.from_pretrained(folder)
    assert_same_model(loaded(folder), theirs)
    ps.save_pretrained(tmp_path / "out", *ps.from_pretrained(folder, None), None)
    assert_same_model(hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "out"), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16"])
def test_types_are_those_of_transformers(saved, dtype):
    folder = saved("t5")
    theirs = hf.T5ForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    assert_same_model(loaded(folder, dtype=dtype), theirs)


def test_generation_settings_in_an_old_config(saved):
    (folder := saved("gpt2")).joinpath("generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_beams": 3}))
    assert loaded(folder).generation_config.num_beams == 3


def test_a_new_head_is_initialised_alike_on_any_ranks(saved):
    folder, cls = saved("llama"), hf.AutoModelForSequenceClassification

    def start(backend):
        return dict(ps.unshard(ps.from_pretrained(folder, backend, cls=cls, num_labels=9)[1], backend))

    with pytest.warns(UserWarning) as caught:
        (one,), (*_, three) = simulate(start, ranks=1), simulate(start, ranks=3)
    assert "new: ['score.weight']" in str(caught[0].message) and "lm_head" in str(caught[1].message)
    assert_close(three, one, rtol=0, atol=0)
    assert 0.015 < one.pop("score.weight").std() < 0.025
    assert_close(one, without("lm_head")(load_file(folder / "model.safetensors")), rtol=0, atol=0)


def test_a_head_of_another_size_must_be_fresh(saved):
    folder = saved("resnet")
    with pytest.raises(ValueError, match=r"'classifier\.1\.weight' has shape \(5, 12\).*fresh="):
        ps.meta_pretrained(folder, num_labels=5)
    ours, theirs = loaded(folder, num_labels=5, fresh="classifier"), hf.AutoModel.from_pretrained(folder)
    assert_close(ours.resnet.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_parent_scales_what_starts_from_scratch():
    config = hf.GPT2Config(vocab_size=8, n_positions=8, n_embd=32, n_head=1, n_layer=8)
    attention = loaded(config, cls=hf.AutoModel).h[3].attn
    spreads = attention.c_attn.weight.std().item(), attention.c_proj.weight.std().item()
    assert spreads == pytest.approx((0.02, 0.02 / 4), rel=0.1)


def test_what_only_a_constructor_sets_starts_from_there():
    config = hf.CLIPConfig(text_config=TOKENS | BLOCKS, vision_config=PATCHES, logit_scale_init_value=1.5)
    assert loaded(config, cls=hf.CLIPModel).logit_scale == 1.5


def test_a_wrapped_model_is_filled(saved):
    model, init = ps.meta_pretrained(folder := saved("llama"))
    model.lm_head = nn.Sequential(model.lm_head, nn.Linear(2, 2))
    whole = ps.unshard(ps.shard(ps.functional(nn.ModuleDict({"base": model}))[1], None, init=init), None)
    assert whole["base.lm_head.0.weight"].equal(load_file(folder / "model.safetensors")["lm_head.weight"])
    model.lm_head = nn.Linear(16, 40, bias=False, device="meta")
    with pytest.raises(ValueError, match=r"'lm_head\.weight' is on the meta device, but is not one of"):
        ps.shard(ps.functional(model)[1], None, init=init)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (without("lm_head"), {}, "'lm_head.weight' of MixtralForCausalLM is missing"),
        (
            without("1.self_attn"),
            {"cls": hf.MixtralModel},
            "'layers.1.self_attn.q_proj.weight' of MixtralModel",
        ),
        (without("experts.2.w1"), {}, "gate_up_proj' cannot be made of the 7 tensors"),
        (without("experts.2."), {}, "but (3, "),
        (None, {"zeros": 3}, "'zeros' is neither an option nor a setting"),
        (lambda tensors: {key: x.to(torch.int8) for key, x in tensors.items()}, {}, "quantised"),
    ],
)
def test_bad_input_is_named_on_every_rank(saved, edit, options, message):
    folder = saved("mixtral", edit)
    for error in errors_of(lambda backend: ps.from_pretrained(folder, backend, **options)):
        assert message in str(error)


def test_a_missing_folder_is_not_sought_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a name"):
        ps.meta_pretrained(tmp_path / "absent")


def test_a_missing_transformers_is_named_on_every_rank(monkeypatch):
    def load(backend):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "transformers", None)
            ps.from_pretrained("anything", backend)

    monkeypatch.setitem(sys.modules, "transformers", hf)  # The ranks' patches end in any order.
    for error in errors_of(load):
        assert isinstance(error, ImportError) and "pip install 'purescale[hub]'" in str(error)


def round_trip(backend, folder, out, **options):
    mesh = backend.mesh(expert=backend.size)
    ps.save_pretrained(out, *ps.from_pretrained(folder, mesh, experts=EXPERTS), mesh, **options)


@pytest.mark.parametrize("engine", ["simulated", pytest.param("auto", marks=pytest.mark.exhaustive)])
def test_several_files_in_and_out(saved, tmp_path, engine):
    folder, out = saved("deepseek_v3", max_shard_size=4000), tmp_path / "out"
    options = {"dtype": torch.bfloat16, "max_file_bytes": 1000}
    ps.launch(
        lambda backend: round_trip(backend, folder, out, **options), ranks=2, engine=engine, device="cpu"
    )
    theirs = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    assert_same_model(hf.AutoModelForCausalLM.from_pretrained(out), theirs)
    assert max(sum(x.nbytes for x in load_file(file).values()) for file in out.glob("*.safetensors")) <= 1280


def test_the_writer_holds_one_parameter_at_a_time(saved, tmp_path, monkeypatch):
    alive, most, unshard = weakref.WeakSet(), [], saving.unshard

    def watched(*args, **options):
        whole = unshard(*args, **options)
        alive.update(x.untyped_storage() for x in (whole or {}).values())
        most.append(len(alive))
        return whole

    monkeypatch.setattr(saving, "unshard", watched)
    simulate(round_trip, saved("mixtral"), tmp_path / "out")
    assert max(most) == 1


def test_a_pipelines_weights_are_saved_with_their_tie(saved, tmp_path):
    folder, out = saved("gpt2"), tmp_path / "out"

    def run(backend):
        model, init = ps.meta_pretrained(folder)
        model.generation_config.eos_token_id = [2, 7]
        apply, params = ps.functional(model)
        stages = ps.split(apply, at=r"transformer\.h\.1", example=FAMILIES["gpt2"].batch())
        pipe = ps.pipeline(
            stages, torch.sum, ps.schedule_microbatches("1f1b", devices=2, microbatches=2), backend
        )
        ps.save_pretrained(
            out, apply, ps.shard(params, backend, placement=pipe.param_placement, init=init), backend
        )

    simulate(run)
    assert_close(*(load_file(each / "model.safetensors") for each in (out, folder)), rtol=0, atol=0)
    assert hf.GenerationConfig.from_pretrained(out).eos_token_id == [2, 7]


def test_renames_that_depend_on_other_names_are_saved(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = GROUPED | LATENT | {"model_type": "deepseek_v3"}
    model = hf.AutoModel.from_config(
        hf.AutoConfig.for_model("kimi_k25", vision_config=vision, text_config=text)
    )
    model.save_pretrained(tmp_path / "theirs")
    ps.save_pretrained(tmp_path / "ours", *ps.functional(model), None)
    assert_close(*(load_file(tmp_path / x / "model.safetensors") for x in ("ours", "theirs")), rtol=0, atol=0)


def test_trained_buffers_are_saved(saved, tmp_path):
    apply, params = ps.functional(hf.AutoModel.from_pretrained(saved("resnet")).train())
    _, buffers = apply.with_buffers(params, apply.buffers, torch.randn(2, 3, 16, 16))
    with pytest.raises(ValueError, match="buffer"):
        ps.save_pretrained(tmp_path / "out", apply, params, None)
    ps.save_pretrained(tmp_path / "out", apply, params, None, buffers=buffers)
    assert_close(
        dict(hf.AutoModel.from_pretrained(tmp_path / "out").named_buffers()), buffers, rtol=0, atol=0
    )


def test_a_failed_save_raises_on_every_rank_and_leaves_no_model(saved, tmp_path):
    folder = saved("mixtral", lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] * 1e9})
    for error in errors_of(lambda backend: round_trip(backend, folder, folder)):
        assert "model.safetensors is in the way" in str(error)
    for error in errors_of(
        lambda backend: round_trip(backend, folder, tmp_path / "out", dtype=torch.float16)
    ):
        assert "'lm_head.weight'" in str(error)
    assert not list((tmp_path / "out").iterdir())
    with pytest.raises(TypeError, match="no transformers model"):
        ps.save_pretrained(tmp_path, *ps.functional(nn.Linear(1, 1)), None)
