"""Tiny models of architectures other than the Llama family."""

import torch
import transformers
from conftest import SHAPE, save_model

from plumbing import toy

SLIDING_WINDOW = {"sliding_window": 5}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
TEXT_FAMILIES = {
    "mistral": SLIDING_WINDOW,
    "gemma2": SLIDING_WINDOW | {"head_dim": 8, "final_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "gemma3_text": SLIDING_WINDOW | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"],
                                     "final_logit_softcapping": 2.0},
    "gemma4_text": SLIDING_WINDOW | {"head_dim": 8, "vocab_size_per_layer_input": 20, "hidden_size_per_layer_input": 8},
    "olmo3": SLIDING_WINDOW,
    "phi3": SLIDING_WINDOW,
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0,
                         "shared_intermediate_size": 48, "logits_scaling": 4.0, "attention_multiplier": 0.1,
                         "position_embedding_type": "rope", "mamba_n_heads": 8},
    "cohere2": SLIDING_WINDOW | {"logit_scale": 0.5, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": SLIDING_WINDOW | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {},
    "mamba": {},
}  # fmt: skip
MULTIMODAL_FAMILIES = {
    "gemma3": {
        "text_config": SHAPE | TEXT_FAMILIES["gemma3_text"] | {"final_logit_softcapping": None},
        "mm_tokens_per_image": 4, "tie_word_embeddings": False,
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
                          "image_size": 28, "patch_size": 14},
    },
    "qwen3_5": {
        "text_config": SHAPE | LINEAR_ATTENTION,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
                          "out_hidden_size": 32},
    },
}  # fmt: skip
FAMILY_NAMES = [*TEXT_FAMILIES, *MULTIMODAL_FAMILIES]
LLAMA_TYPES = ["llama", "qwen2", "qwen3", "olmo2", "smollm3", "phi3"]
PACKED_FAMILIES = ["mistral", "gemma3_text", "gemma3", "olmo3", "phi3", "granite", "granitemoehybrid", "cohere2"]


def save_family(directory, name):
    if name in TEXT_FAMILIES:
        return save_model(directory, name, **TEXT_FAMILIES[name])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **MULTIMODAL_FAMILIES[name])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    toy.make_tokenizer().save_pretrained(directory)
    return str(directory)
