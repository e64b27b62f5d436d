"""peft's models from a meta start, against the same steps on a model that transformers has loaded."""

import copy
from contextlib import nullcontext

import cloudpickle
import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import purescale as ps
from tests.real_models.families import FAMILIES
from tests.real_models.training import simulate

WORDS = 32
IDS = torch.randint(WORDS, (4, 5), generator=torch.Generator().manual_seed(0))
slow = pytest.mark.exhaustive


def save_base(folder, seed=0, tied=True, layers=2):
    """Qwen's attention has biases."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.Qwen2Config(**sizes, vocab_size=WORDS, num_hidden_layers=layers, tie_word_embeddings=tied)
    model = hf.Qwen2ForCausalLM(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def load(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options)


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"], **options})


def start(folder, edit, backend=None, **options):
    model, init = ps.meta_pretrained(folder)
    apply, params = ps.functional(edit(model))
    return apply, ps.shard(params, backend, init=init, **options)


def adapt(config, words=None, **resizing):
    def edit(model):
        if words:
            model.resize_token_embeddings(words, **resizing)
        # PiSSA assigns its results to the adapter, so that must be on meta too.
        is_pissa = getattr(config(), "init_lora_weights", None) in ("pissa", "olora")
        with ps.meta_parameters() if is_pissa and model.device.type == "meta" else nullcontext():
            return peft.get_peft_model(model, config())

    return edit


def trained(apply, params, backend, ids=IDS):
    """The parameters after two steps of SGD."""
    opt = ps.optim.sgd(0.5)
    state = opt.init(params)
    grad_fn = ps.value_and_grad(lambda params, ids: apply(params, input_ids=ids, labels=ids).loss, backend)
    for _ in range(2):
        _, grads = grad_fn(params, ids.chunk(backend.size)[backend.rank])
        params, state = ps.step(opt, params, state, grads, backend)
    return params


def train_plainly(model, ids=IDS):
    opt = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        opt.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        opt.step()
    return model


EDITS = {
    "lora": adapt(lora),
    "dora": adapt(lambda: lora(use_dora=True)),
    "saved modules": adapt(lambda: lora(modules_to_save=["embed_tokens", "lm_head"]), WORDS + 3),
    "trainable tokens": adapt(lambda: lora(trainable_token_indices=[1, WORDS + 1]), WORDS + 3),
    "pissa": adapt(lambda: lora(init_lora_weights="pissa")),
    "olora": adapt(lambda: lora(init_lora_weights="olora")),
    "all": adapt(lambda: lora(target_modules="all-linear", rank_pattern={"v_proj": 3})),
    "embeddings": adapt(lambda: lora(target_modules=["embed_tokens", "lm_head"])),
    "tied copies": adapt(lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), WORDS - 1),
    "only tokens": adapt(lambda: peft.TrainableTokensConfig(token_indices=[3]), WORDS + 3),
    "ia3": adapt(
        lambda: peft.IA3Config(target_modules=["k_proj", "up_proj"], feedforward_modules=["up_proj"])
    ),
    "loha": adapt(lambda: peft.LoHaConfig(r=2, target_modules=["q_proj"])),
}
QUICK = [("dora", True, 0), ("saved modules", False, 3), ("trainable tokens", True, 3)]
ALL = [(name, tied, zero) for name in EDITS for tied, zero in [(True, 3), (False, 0)]]


@pytest.mark.parametrize(("name", "tied", "zero"), [*QUICK, *(pytest.param(*x, marks=slow) for x in ALL)])
def test_a_peft_model_starts_trains_and_exports_as_in_peft(name, tied, zero, tmp_path):
    folder = save_base(tmp_path / "base", tied=tied)
    plain = EDITS[name](load(folder))
    ids = (IDS + 3) % plain.config.vocab_size

    def run(backend):
        apply, params = start(folder, EDITS[name], backend, zero=zero)
        first, params = ps.unshard(params, backend), trained(apply, params, backend, ids)
        ps.save_pretrained(tmp_path / "out", apply, params, backend)
        return first, ps.unshard(params, backend)

    first, last = simulate(run)[0]
    assert first.keys() == dict(plain.named_parameters()).keys()
    with torch.no_grad():
        for path, weight in plain.named_parameters():
            is_drawn = name not in ("pissa", "olora") and any(
                x in path for x in ("lora_A", "embedding_B", "hada")
            )
            if is_drawn:
                assert_close(first[path].std(), weight.std(), rtol=0.3, atol=0)
            else:
                assert_close(first[path], weight, rtol=0, atol=1e-4)
            weight.copy_(first[path])
    assert_close(dict(last), dict(train_plainly(plain, ids).named_parameters()), rtol=0, atol=1e-4)
    again = load(folder)
    again.resize_token_embeddings(plain.config.vocab_size)
    again = peft.PeftModel.from_pretrained(again, tmp_path / "out")
    assert_close(again(input_ids=ids).logits, plain(input_ids=ids).logits, rtol=0, atol=1e-3)


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=8),
        peft.VeraConfig(r=2, target_modules=["q_proj"]),
        pytest.param(peft.PromptTuningConfig(**PROMPT), marks=slow),
        pytest.param(peft.PrefixTuningConfig(**PROMPT), marks=slow),
    ],
)
def test_adapters_that_store_more_than_parameters_are_exported(config, base, tmp_path):
    plain = train_plainly(peft.get_peft_model(load(base), config).eval())
    apply, params = ps.functional(plain)
    simulate(lambda backend: ps.save_pretrained(tmp_path, apply, ps.shard(params, backend), backend))
    assert_close(peft.PeftModel.from_pretrained(load(base), tmp_path)(IDS).logits, plain(IDS).logits)


def test_an_adapters_trained_buffers_are_exported(tmp_path):
    net, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)), torch.randn(5, 3)
    config = peft.LoraConfig(r=1, target_modules=["0"], modules_to_save=["1"])
    apply, params = ps.functional(plain := peft.get_peft_model(copy.deepcopy(net), config))
    ps.save_pretrained(tmp_path, apply, params, None, buffers=apply.with_buffers(params, apply.buffers, x)[1])
    plain(x)
    assert_close(peft.PeftModel.from_pretrained(net, tmp_path)(x), plain.eval()(x))


def test_the_seed_alone_decides_the_start(base):
    edit = adapt(lora, WORDS + 8, mean_resizing=False)

    def whole(backend, seed):
        return dict(ps.unshard(start(base, edit, backend, seed=seed)[1], backend))

    one, three, other = whole(None, 1), simulate(whole, 1, ranks=3)[2], whole(None, 2)
    assert_close(one, three, rtol=0, atol=0)
    differing = {path for path in one if not one[path].equal(other[path])}
    assert differing == {path for path in one if "lora_A" in path or "embed_tokens" in path}
    assert 0.015 < one["base_model.model.model.embed_tokens.weight"][WORDS:].std() < 0.025


def test_a_trained_adapter_is_loaded_onto_a_meta_model_and_can_be_turned_off(base, tmp_path):
    plain = peft.get_peft_model(load(base), lora(init_lora_weights=False, modules_to_save=["norm"]))
    train_plainly(plain).save_pretrained(tmp_path)
    apply, params = start(base, lambda model: peft.PeftModel.from_pretrained(model, tmp_path))
    apply, whole = cloudpickle.loads(cloudpickle.dumps(apply)), ps.unshard(params, None)
    for _ in range(2):
        assert_close(apply(whole, IDS).logits, plain(IDS).logits)
        assert_close(apply.without_adapters()(whole, IDS).logits, load(base)(IDS).logits)
    with pytest.raises(ValueError, match="low_cpu_mem_usage=False"):
        start(base, lambda model: peft.PeftModel.from_pretrained(model, tmp_path, low_cpu_mem_usage=True))
    with pytest.raises(ValueError, match="holds only an adapter"):
        ps.meta_pretrained(tmp_path)


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter", "load_adapter"])
def test_an_adapter_that_meta_weights_would_drop_is_refused(method, base, tmp_path):
    peft.get_peft_model(load(base), lora(init_lora_weights=False)).save_pretrained(tmp_path)

    def edit(model):
        if method == "load_adapter":
            model.load_adapter(str(tmp_path))
        else:
            getattr(peft.PeftModel.from_pretrained(model, tmp_path), method)()
        return model

    with pytest.raises(ValueError, match="merged or loaded into meta weights"):
        start(base, edit)


@pytest.mark.parametrize("name", ["trainable tokens", pytest.param("only tokens", marks=slow)])
def test_trainable_tokens_are_unmerged_after_a_meta_start(name, base):
    apply, params = start(base, EDITS[name])
    whole = ps.unshard(params, None)
    model = apply.bind(whole | {path: whole[path] + 1 for path in whole if "tokens_delta" in path})
    (plain := load(base)).resize_token_embeddings(WORDS + 3)
    model.merge_adapter()
    assert not model(IDS).logits.allclose(plain(IDS).logits, atol=0.1)
    with model.disable_adapter():
        assert_close(model(IDS).logits, plain(IDS).logits, rtol=0, atol=1e-4)


def test_a_bound_model_resizes_as_any_other(base):
    apply, params = ps.from_pretrained(base, None)
    rows = apply.bind(ps.unshard(params, None)).resize_token_embeddings(WORDS + 1).weight
    assert_close(rows[-1], rows[:-1].mean(0), rtol=0, atol=1e-4)


def test_the_base_is_a_reference_inside_a_recomputed_loss(base):
    plain = peft.get_peft_model(load(base), lora(init_lora_weights=False))
    apply, whole = ps.functional(plain, remat=r".*layers\.\d+")
    (plain(IDS).logits - load(base)(IDS).logits).square().mean().backward()

    def loss_fn(params, ids):
        return (apply(params, ids).logits - apply.without_adapters()(params, ids).logits).square().mean()

    def run(backend):
        grads = ps.value_and_grad(loss_fn, backend)(ps.shard(whole, backend), IDS.chunk(2)[backend.rank])[1]
        return dict(ps.unshard(grads, backend, only=".*lora_.*"))

    assert_close(simulate(run)[0], {k: x.grad for k, x in plain.named_parameters() if x.requires_grad})


def test_what_cannot_start_on_meta_or_be_turned_off_is_named(base):
    edit = adapt(lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match=r"'prompt_encoder.* is on the meta device"):
        start(base, edit)
    for model in (load(base), edit(load(base))):
        with pytest.raises(ValueError, match="no adapter layers"):
            ps.functional(model)[0].without_adapters()


@pytest.mark.parametrize(
    "config",
    [
        peft.VeraConfig(r=2, target_modules=["q_proj"]),
        peft.VBLoRAConfig(r=2, vector_length=16, num_vectors=4, target_modules=["q_proj"]),
        peft.OFTConfig(oft_block_size=8, target_modules=["q_proj"]),
    ],
)
def test_an_adapter_with_buffers_or_shared_weights_is_refused_on_meta(config, base):
    with pytest.raises(ValueError, match=r"cannot start on a meta model.*Load the model with transformers"):
        start(base, adapt(lambda: config))


@slow
def test_a_new_head_and_its_copy_start_alike(base, tmp_path):
    model, init = ps.meta_pretrained(base, hf.AutoModelForSequenceClassification, pad_token_id=0)
    apply, params = ps.functional(peft.get_peft_model(model, lora(task_type="SEQ_CLS")).eval())
    whole = ps.unshard(ps.shard(params, None, init=init), None)
    assert_close(apply(whole, IDS).logits, apply.without_adapters()(whole, IDS).logits)
    ps.save_pretrained(tmp_path, apply, whole, None)
    again = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, pad_token_id=0)
    assert_close(again(IDS).logits, apply(whole, IDS).logits)


@slow
def test_adapters_on_stacked_experts(tmp_path):
    FAMILIES["mixtral"].build().save_pretrained(tmp_path)
    edit = adapt(lambda: lora(target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"]))
    apply, params = start(tmp_path, edit)
    whole = ps.unshard(params, None)
    assert all(whole[path].any() == ("lora_B" not in path) for path in whole if "lora_" in path)
    assert_close(apply(whole, IDS).logits, load(tmp_path)(IDS).logits)


@slow
def test_an_adapter_trains_in_a_pipeline_and_resumes_outside_it(base, tmp_path):
    def run(backend):
        model, init = ps.meta_pretrained(base, use_cache=False)
        apply, params = ps.functional(adapt(lora)(model))
        stages = ps.split(apply, stages=2, example={"input_ids": IDS[:2], "labels": IDS[:2]})
        schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=2)
        pipe = ps.pipeline(stages, lambda output, _: output.loss, schedule, backend)
        params, opt = ps.shard(params, backend, init=init, placement=pipe.param_placement), ps.optim.sgd(0.5)
        state = opt.init(params)
        for _ in range(2):
            grads = pipe.value_and_grad(params, {"input_ids": IDS, "labels": IDS})[1]
            params, state = ps.step(opt, params, state, grads, backend)
        ps.save(tmp_path, params, backend, step=2, frozen=False)
        ps.restore(tmp_path, params, backend, missing="keep")

    simulate(run)
    params = start(base, adapt(lora))[1]
    (plain := adapt(lora)(load(base))).load_state_dict(dict(ps.unshard(params, None)), strict=False)
    whole = ps.unshard(ps.restore(tmp_path, params, missing="keep")[0], None)
    assert_close(dict(whole), dict(train_plainly(plain).named_parameters()))
