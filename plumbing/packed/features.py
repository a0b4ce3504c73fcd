"""What the packed engine needs to know of an architecture, read from its config. The parity check verifies the rest."""

from typing import Any

from torch import Tensor

ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
UNSUPPORTED_FEATURES = {
    "has experts": ("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"),
    "soft-caps its attention scores": ("attn_logit_softcapping",),
    "has keys and values of several shapes": ("is_heterogeneous", "kv_lora_rank", "num_kv_shared_layers"),
}


def find_unsupported_feature(lm: Any) -> str:
    """Why the packed engine does not support a (meta) model, or "" if it may."""
    config = lm.config.get_text_config()
    if other_types := set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYER_TYPES:
        return f"has layers of type {min(other_types)}"
    if not lm.get_decoder().is_backend_compatible():
        return "does not use transformers' attention interface"
    if not hasattr(config, "num_key_value_heads"):  # the KV cache's shape is read from it
        return "does not declare its key-value heads"
    for reason, names in UNSUPPORTED_FEATURES.items():
        if any(getattr(config, name, None) for name in names):
            return reason
    rope = getattr(config, "rope_parameters", None) or {}
    rope_types = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    return "has length-dependent RoPE" if rope_types & {"dynamic", "longrope"} else ""


def get_windows(config: Any) -> list[int | None]:
    """For each layer, how many of the latest tokens a query attends to, including itself. None means all."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    window = getattr(config, "sliding_window", None) or None
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def transform_logits(logits: Tensor, config: Any) -> Tensor:
    """What a model does after its output layer: Granite divides, Cohere multiplies, and Gemma soft-caps."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * (logits / cap).tanh()
    return logits
