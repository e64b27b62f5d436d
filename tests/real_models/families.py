"""Tiny models of many transformers families, each with a batch for its own loss."""

from typing import NamedTuple

import torch
import transformers as hf

ROWS, LENGTH, WORDS = 4, 6, 40
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TOKENS | BLOCKS | {"num_key_value_heads": 2, "max_position_embeddings": 32}
MIXTURE = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
NARROW = MIXTURE | {"moe_intermediate_size": 8}
SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
SEQ2SEQ = TOKENS | {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in SIDES.items()}
SEQ2SEQ |= {"d_model": 16, "decoder_start_token_id": 1}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
PATCHES = BLOCKS | {"image_size": 16, "patch_size": 8}
WAVES = BLOCKS | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8}
WAVES |= {"layerdrop": 0.5}
DROPPED = {"encoder_layerdrop": 0.3, "decoder_layerdrop": 0.3}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
GROUPED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
GROUPED |= DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
SCAN = TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
IMAGE_TOKEN = WORDS - 1
LLAVA = {
    "vision_config": PATCHES | {"model_type": "clip_vision_model"},
    "text_config": DECODER | {"model_type": "llama"},
    "image_token_index": IMAGE_TOKEN,
}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
GRIDS = {"depth": 2, "num_heads": 2, "patch_size": 4, "temporal_patch_size": 1, "hidden_size": 16}
WIDE_GRIDS = GRIDS | {"intermediate_size": 24, "out_hidden_size": 16}
QWEN_VL = {"text_config": DECODER | SECTIONS | {"head_dim": 8}, "image_token_id": IMAGE_TOKEN}


def text():
    ids = torch.randint(3, IMAGE_TOKEN, (ROWS, LENGTH))
    mask = torch.arange(LENGTH) < torch.tensor([6, 5, 3, 6])[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def classified(name, *shape):
    return lambda: {name: torch.randn(ROWS, *shape), "labels": torch.arange(ROWS) % 2}


def speech():
    return {"input_features": torch.randn(ROWS, 8, 16), "labels": text()["labels"]}


def captioned():
    return {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": text()["input_ids"]}


def with_image(tokens, shape=(ROWS, 3, 16, 16), *, name="pixel_values", types=None, **more):
    """`types` names the input that marks the image's tokens, and `more` has values for each row."""

    def batch():
        ids = text()["input_ids"]
        ids[:, :tokens] = IMAGE_TOKEN
        labels = ids.masked_fill(ids == IMAGE_TOKEN, -100)
        others = {key: torch.tensor([row] * ROWS) for key, row in more.items()}
        others |= {types: (ids == IMAGE_TOKEN).long()} if types else {}
        return {"input_ids": ids, name: torch.randn(shape), "labels": labels, **others}

    return batch


patch_grids = with_image(2, (ROWS * 8, 48), types="mm_token_type_ids", image_grid_thw=[1, 2, 4])
images, waves = classified("pixel_values", 3, 16, 16), classified("input_values", 64)


class Family(NamedTuple):
    kind: str
    cls: str
    settings: dict
    batch: object = text

    def config(self):
        return getattr(hf, self.cls).config_class(**self.settings)

    def build(self):
        """With every weight and floating buffer moved, so that none equals what a loader starts from."""
        torch.manual_seed(0)
        model = getattr(hf, self.cls)(self.config())
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and name in model.state_dict():
                tensor.data += 0.05 * torch.randn(tensor.shape)
        return model


FAMILIES = {
    "llama": Family("dense", "LlamaForCausalLM", DECODER),
    "gpt2": Family("dense", "GPT2LMHeadModel", TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt_neox": Family("dense", "GPTNeoXForCausalLM", TOKENS | BLOCKS),
    "qwen3": Family("dense", "Qwen3ForCausalLM", DECODER | {"head_dim": 8, "tie_word_embeddings": True}),
    "gemma3": Family("dense", "Gemma3ForCausalLM", DECODER | {"head_dim": 8}),
    "phi3": Family("dense", "Phi3ForCausalLM", DECODER),
    "falcon": Family("dense", "FalconForCausalLM", TOKENS | BLOCKS),
    "opt": Family("dense", "OPTForCausalLM", TOKENS | BLOCKS | {"ffn_dim": 24, "word_embed_proj_dim": 8}),
    "bert": Family("dense", "BertForMaskedLM", TOKENS | BLOCKS),
    "modernbert": Family(
        "dense", "ModernBertForMaskedLM", TOKENS | BLOCKS | {"cls_token_id": 1, "sep_token_id": 2}
    ),
    "mixtral": Family("experts", "MixtralForCausalLM", MIXTURE | {"num_local_experts": 4}),
    "qwen2_moe": Family(
        "experts", "Qwen2MoeForCausalLM", NARROW | {"num_experts": 4, "shared_expert_intermediate_size": 8}
    ),
    "qwen3_moe": Family("experts", "Qwen3MoeForCausalLM", NARROW | {"num_experts": 4}),
    "deepseek_v3": Family("experts", "DeepseekV3ForCausalLM", GROUPED | LATENT),
    "glm4_moe": Family("experts", "Glm4MoeForCausalLM", GROUPED | {"head_dim": 8}),
    "olmoe": Family("experts", "OlmoeForCausalLM", MIXTURE | {"num_experts": 4}),
    "gpt_oss": Family("experts", "GptOssForCausalLM", MIXTURE | {"num_local_experts": 4, "head_dim": 8}),
    "granitemoe": Family("experts", "GraniteMoeForCausalLM", MIXTURE | {"num_local_experts": 4}),
    "mamba": Family("state-space", "MambaForCausalLM", SCAN),
    "mamba2": Family(
        "state-space",
        "Mamba2ForCausalLM",
        SCAN | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    ),
    "jamba": Family(
        "state-space",
        "JambaForCausalLM",
        MIXTURE | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    ),
    "t5": Family("encoder-decoder", "T5ForConditionalGeneration", T5),
    "umt5": Family("encoder-decoder", "UMT5ForConditionalGeneration", T5),
    "bart": Family("encoder-decoder", "BartForConditionalGeneration", SEQ2SEQ),
    "marian": Family("encoder-decoder", "MarianMTModel", SEQ2SEQ | {"decoder_vocab_size": WORDS}),
    "m2m_100": Family("encoder-decoder", "M2M100ForConditionalGeneration", SEQ2SEQ | DROPPED),
    "vit": Family("vision", "ViTForImageClassification", PATCHES, images),
    "dinov2": Family("vision", "Dinov2ForImageClassification", PATCHES, images),
    "swin": Family(
        "vision",
        "SwinForImageClassification",
        {"image_size": 16, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
        images,
    ),
    "convnext": Family(
        "vision",
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1]},
        images,
    ),
    "resnet": Family(
        "vision",
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1]},
        images,
    ),
    "whisper": Family(
        "audio",
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 8, "begin_suppress_tokens": None},
        speech,
    ),
    "wav2vec2": Family("audio", "Wav2Vec2ForSequenceClassification", WAVES, waves),
    "ast": Family(
        "audio",
        "ASTForAudioClassification",
        BLOCKS
        | {"patch_size": 4, "frequency_stride": 4, "time_stride": 4, "max_length": 8, "num_mel_bins": 8},
        classified("input_values", 8, 8),
    ),
    "hubert": Family(
        "audio", "HubertForSequenceClassification", WAVES | {"do_stable_layer_norm": True}, waves
    ),
    "wavlm": Family("audio", "WavLMForSequenceClassification", WAVES | {"num_hidden_layers": 3}, waves),
    "speech_to_text": Family(
        "audio",
        "Speech2TextForConditionalGeneration",
        SEQ2SEQ | DROPPED | {"input_feat_per_channel": 16, "conv_channels": 8},
        speech,
    ),
    "qwen2_audio": Family(
        "multimodal",
        "Qwen2AudioForConditionalGeneration",
        {
            "audio_config": {f"encoder_{key}": n for key, n in SIDES.items()}
            | {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 8},
            "text_config": DECODER,
            "audio_token_index": IMAGE_TOKEN,
        },
        with_image(
            4,
            (ROWS, 8, 16),
            name="input_features",
            feature_attention_mask=[1] * 16,
            attention_mask=[1] * LENGTH,
        ),
    ),
    "llava": Family("multimodal", "LlavaForConditionalGeneration", LLAVA, with_image(4)),
    "llava_next": Family(
        "multimodal",
        "LlavaNextForConditionalGeneration",
        LLAVA
        | {"vision_config": LLAVA["vision_config"] | {"patch_size": 16}, "image_grid_pinpoints": [[16, 16]]},
        with_image(3, (ROWS, 2, 3, 16, 16), image_sizes=[16, 16]),
    ),
    "paligemma": Family(
        "multimodal",
        "PaliGemmaForConditionalGeneration",
        {
            "vision_config": PATCHES | {"vision_use_head": False},
            "text_config": DECODER | {"head_dim": 8},
            "image_token_index": IMAGE_TOKEN,
            "projection_dim": 16,
        },
        with_image(4, token_type_ids=[0, 0, 0, 0, 0, 1]),
    ),
    "smolvlm": Family(
        "multimodal",
        "SmolVLMForConditionalGeneration",
        {"vision_config": PATCHES, "text_config": DECODER, "image_token_id": IMAGE_TOKEN, "pad_token_id": 0},
        with_image(2, (ROWS, 2, 3, 16, 16)),
    ),
    "qwen2_vl": Family(
        "multimodal",
        "Qwen2VLForConditionalGeneration",
        QWEN_VL | {"vision_config": GRIDS | {"embed_dim": 16}},
        patch_grids,
    ),
    "qwen2_5_vl": Family(
        "multimodal",
        "Qwen2_5_VLForConditionalGeneration",
        QWEN_VL | {"vision_config": WIDE_GRIDS | {"window_size": 8, "fullatt_block_indexes": [1]}},
        patch_grids,
    ),
    "qwen3_vl": Family(
        "multimodal",
        "Qwen3VLForConditionalGeneration",
        QWEN_VL
        | {"vision_config": WIDE_GRIDS | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}},
        patch_grids,
    ),
    "gemma3_vision": Family(
        "multimodal",
        "Gemma3ForConditionalGeneration",
        {
            "vision_config": PATCHES,
            "text_config": DECODER | {"head_dim": 8},
            "image_token_index": IMAGE_TOKEN,
            "mm_tokens_per_image": 1,
        },
        with_image(1),
    ),
    "vision_encoder_decoder": Family(
        "multimodal",
        "VisionEncoderDecoderModel",
        {
            "encoder": PATCHES | {"model_type": "vit"},
            "decoder": TOKENS
            | BLOCKS
            | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
            "decoder_start_token_id": 1,
            "pad_token_id": 0,
        },
        captioned,
    ),
}
