"""QLoRA, against bitsandbytes and peft in one process."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.real_models.test_adapters import IDS, base, load, lora  # noqa: F401
from tests.real_models.training import simulate

pytestmark = pytest.mark.exhaustive
BF16 = {"compute_dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def bitsandbytes():
    return pytest.importorskip("bitsandbytes", reason="it is in the extra `oracles`")


def qlora(folder, storage=torch.uint8):
    torch.manual_seed(0)
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_quant_storage=storage,
        bnb_4bit_use_double_quant=storage != torch.uint8,
    )
    model = load(folder, quantization_config=config, device_map="cpu")
    return peft.get_peft_model(model, lora(init_lora_weights=False)).train()


@pytest.mark.parametrize("storage", [torch.uint8, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        *({"zero": zero} | types for zero in range(4) for types in ({}, BF16)),
        {"param_dtype": torch.bfloat16},
        {"offload": True},
        {"axis": "tensor"},
        {"axis": "context"},
        {"remat": r".*layers\.\d+"} | BF16,
    ],
    ids=str,
)
def test_qlora_has_pefts_gradients(base, storage, options):  # noqa: F811
    plain, options = qlora(base, storage), dict(options)
    plain(input_ids=IDS, labels=IDS).loss.backward()
    expected = {name: x.grad for name, x in plain.named_parameters() if x.requires_grad}
    apply, whole = ps.functional(qlora(base, storage), remat=options.pop("remat", None))
    axis = options.pop("axis", "data")

    def run(backend):
        backend = backend.mesh(**{axis: 2})
        params = ps.shard(whole, backend, **options)
        grad_fn = ps.value_and_grad(lambda params, ids: apply(params, ids, labels=ids).loss, backend)
        grads = [grad_fn(params, IDS.chunk(backend.rows.size)[backend.rows.rank])[1] for _ in range(2)]
        return ps.unshard(grads[1], backend, only=".*lora_.*")

    grads = simulate(run)[0]
    ours, theirs = (torch.cat([each[name].flatten() for name in expected]) for each in (grads, expected))
    assert (ours - theirs).norm() / theirs.norm() < (0.05 if torch.bfloat16 in options.values() else 1e-5)


def test_qlora_evaluates_resumes_and_exports(base, tmp_path):  # noqa: F811
    expected = qlora(base)(IDS).logits

    def run(backend):
        apply, params = ps.functional(qlora(base))
        params = ps.shard(params, backend)
        ps.save(tmp_path / "run", params, backend, step=0, frozen=False)
        params, _ = ps.restore(tmp_path / "run", params, backend, missing="keep")
        ps.save_pretrained(tmp_path / "out", apply, params, backend)
        applies = apply.with_training(False), apply
        return [ps.with_weights(each, backend)(params, IDS).logits for each in applies]

    assert_close(simulate(run)[0], [expected, expected])
    again = peft.PeftModel.from_pretrained(qlora(base).unload(), tmp_path / "out")
    assert_close(again.train()(IDS).logits, expected)


def test_other_quantised_weights_are_refused_by_name(base):  # noqa: F811
    eight = load(base, quantization_config=hf.BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")
    with pytest.raises(
        ValueError, match=r"'model.layers.0.self_attn.q_proj.weight' is quantised \(Int8Params"
    ):
        ps.functional(eight)
    (other := load(base)).quantization_method = hf.utils.quantization_config.QuantizationMethod.FP8
    with pytest.raises(ValueError, match=r"'0' is quantised \(fp8\)"):
        ps.functional(nn.Sequential(other))
    with pytest.raises(ValueError, match="for QLoRA, load it with transformers"):
        ps.meta_pretrained(base, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True))
