"""Write a plain transformers model, with each tensor in the dtype that it has in the start model.

save_pretrained needs all the weights in memory. This holds one layer at a time, and writes a single file, which a later
export can replace atomically.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

import fsdp
from plumbing.models import adapters
from plumbing.models.loading import get_persistent_tensors
from plumbing.models.managed import ManagedModel
from plumbing.models.model_files import ModelFiles
from plumbing.models.plans import build_meta_model
from plumbing.models.rounding import find_main_dtype, round_to_dtype

SAFETENSORS_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


def group_by_layer(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """A layer's tensors are converted together, since a file may fuse or split them differently from the model."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layers[re.sub(r"(\.\d+)\..*", r"\1", name)][name] = tensor
    return list(layers.values())


def build_header(tensors: dict[str, Tensor]) -> bytes:
    """A safetensors file consists of the length of this index, the index, and the tensors' bytes."""
    index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        index[name] = {"dtype": SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def gather_merged_layers(model: ManagedModel, layers: list[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Each layer's full weights as they were computed with, and with any adapter merged. Every rank iterates."""
    tensors, lora_layers = get_persistent_tensors(model.lm), adapters.get_lora_layers(model.lm)
    text_model = {*model.lm.get_decoder().parameters(), *model.lm.get_output_embeddings().parameters()}
    for layer in layers:
        weights = {name: fsdp.gather_full_tensor(tensors[name]) for name in layer}
        for name in layer:
            if lora_layer := lora_layers.get(name.removesuffix(".weight")):
                weights[name] = weights[name] + lora_layer.compute_delta_weight()
            elif tensors[name] in text_model:  # full training sampled and validated with these, rounded to nearest
                weights[name] = weights[name].to(model.plan.dtype)
        yield weights


def get_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().flatten().view(torch.uint8).numpy().data


@torch.no_grad()
def export_model(model: ManagedModel, start: ModelFiles, directory: Path) -> None:
    plan, lm = model.plan, build_meta_model(model.plan.lm_config, torch.float32)
    layers = group_by_layer({name: tensor.to("meta") for name, tensor in get_persistent_tensors(lm).items()})
    merged_layers = gather_merged_layers(model, layers)
    if fsdp.get_rank() > 0:
        for _ in merged_layers:
            pass
        return

    main_dtype = find_main_dtype(plan.file_dtypes.values())
    layout = {
        name: tensor.to(plan.file_dtypes.get(name, main_dtype if tensor.is_floating_point() else tensor.dtype))
        for layer in layers
        for name, tensor in revert_weight_conversion(lm, layer).items()
    }
    unloaded = {name: tensor for name, tensor in plan.unloaded_tensors.items() if name not in layout}
    with (directory / "model.safetensors").open("wb") as file:
        file.write(build_header(layout | unloaded))
        for weights in merged_layers:
            for name, tensor in revert_weight_conversion(lm, weights).items():
                file.write(get_bytes(round_to_dtype(tensor.cpu(), layout[name].dtype)))
        file.writelines(map(get_bytes, unloaded.values()))
    tied = lm.get_output_embeddings().weight is lm.get_input_embeddings().weight
    start.write_configs(directory, main_dtype, tied, plan.chat.stop_tokens)
