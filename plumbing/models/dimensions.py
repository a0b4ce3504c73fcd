"""The dimensions of a model that determine its memory use. All are counts of values, not bytes."""

from typing import Any

import fsdp
import lora


class Dimensions:
    """Read from a meta model. Where its config lacks a field, that of a typical transformer is assumed."""

    def __init__(self, lm: Any):
        config = lm.config.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # where layers differ, the last has full attention
            config = config.per_layer_config[-1]

        def get_field(name: str, default: int) -> int:
            value = getattr(config, name, None) or default
            return max(value) if isinstance(value, list) else value

        self.hidden_size, self.layer_count = get_field("hidden_size", 4096), get_field("num_hidden_layers", 32)
        self.vocab_size = get_field("vocab_size", 2**17)
        self.head_count = get_field("num_attention_heads", 1)
        self.kv_head_count = get_field("num_key_value_heads", self.head_count)
        self.head_dim = get_field("head_dim", self.hidden_size // self.head_count)
        expert_size = get_field("moe_intermediate_size", get_field("intermediate_size", 4 * self.hidden_size))
        self.intermediate_size = expert_size * get_field("num_experts_per_tok", 1)
        self.kv_size = 2 * self.kv_head_count * self.head_dim  # one token's keys and values in one layer

        layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in fsdp.get_layers(lm)]
        self.parameter_count = lm.num_parameters()
        self.largest_layer = max(layer_sizes, default=0)
        self.outside_layers = max(0, self.parameter_count - sum(layer_sizes))  # mainly the embedding and output layer
        self.largest_tensor = max(weight.numel() for weight in lm.parameters())
        adapted = map(lm.get_submodule, lora.find_linear_layers(lm))
        self.lora_parameters_per_rank = sum(sum(layer.weight.shape) for layer in adapted)
