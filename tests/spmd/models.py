"""Tiny transformers models in float64, with batches and losses."""

import torch
import transformers as hf

WORDS = 53
_TEXT = {"vocab_size": WORDS, "hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2}
_DECODER = _TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2}
_QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_attention_heads": 4}
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"head_dim": 24, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 3}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 3, "num_hidden_layers": 1}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": WORDS, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 64}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "bert": ("BertForMaskedLM", _TEXT | _QUIET | {"max_position_embeddings": 64}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": WORDS, "d_model": 48, "d_kv": 12, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "vit": (
        "ViTForImageClassification",
        _TEXT | _QUIET | {"image_size": 24, "patch_size": 8, "num_labels": 5},
    ),
}


def build(name, **changes):
    cls, options = getattr(hf, _MODELS[name][0]), _MODELS[name][1]
    torch.manual_seed(0)
    model = cls(cls.config_class(**options | changes)).double()
    with torch.no_grad():
        for x in model.parameters():  # Zero biases and unit norms would hide faults.
            x.add_(0.05 * torch.randn_like(x))
    return model


def batch_for(name, rows=2, length=7):
    torch.manual_seed(1)
    if name == "vit":
        return {"pixel_values": torch.randn(rows, 3, 24, 24).double(), "labels": torch.randint(5, (rows,))}
    ids = torch.randint(1, WORDS, (rows, length))
    return {"input_ids": ids, "labels": ids.flip(1) if name == "t5" else ids.clone()}


def own_loss(model, batch):
    return model(**batch).loss
