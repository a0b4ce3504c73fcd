"""Write LoRA adapters in PEFT's format."""

from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

import lora
from plumbing.storage import files


def get_lora_layers(lm: nn.Module) -> dict[str, lora.LoRALinear]:
    return {name: module for name, module in lm.named_modules() if isinstance(module, lora.LoRALinear)}


def write_peft_adapter(lm: Any, base_model: str, directory: Path) -> None:
    weights, layers = {}, get_lora_layers(lm)
    for name, layer in layers.items():
        weights[f"base_model.model.{name}.lora_A.weight"] = layer.A.detach()
        weights[f"base_model.model.{name}.lora_B.weight"] = layer.B.detach()
    (directory / "adapter_model.safetensors").write_bytes(save(weights, {"format": "pt"}))  # save_file ignores umask
    config = {"peft_type": "LORA", "base_model_name_or_path": base_model, "r": len(layer.A), "lora_alpha": lora.ALPHA}
    if lm.config.get_text_config() is lm.config:
        config["task_type"] = "CAUSAL_LM"
    else:  # as a causal model, PEFT might load only the text model, whose layers have other names
        config["auto_mapping"] = {"base_model_class": type(lm).__name__, "parent_library": "transformers"}
    files.write_json(directory / "adapter_config.json", config | {"target_modules": list(layers)})
