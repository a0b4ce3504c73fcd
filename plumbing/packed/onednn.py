"""Faster matrix products for small batches on x86, with weights prepacked for oneDNN."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lora import LoRALinear
from plumbing.models.hardware import has_native_bfloat16


def apply_prepacked_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def apply_prepacked_lora(stacked: Tensor, bias: Tensor | None, b: Tensor, rank: int, x: Tensor) -> Tensor:
    """lora.LoRALinear's forward in two products: W with A stacked under it, and then B."""
    both = apply_prepacked_linear(stacked, bias, x)
    return apply_prepacked_linear(b, None, both[..., -rank:]).add_(both[..., :-rank])


def prepack_layer(layer: nn.Linear | LoRALinear) -> Callable[[Tensor], Tensor]:
    def reorder_weight(weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.to(layer.weight.dtype), 32)

    if not isinstance(layer, LoRALinear):
        return partial(apply_prepacked_linear, reorder_weight(layer.weight), layer.bias)
    if layer.weight.dtype == torch.float32:  # precise enough to hold the update, and this is a copy
        return partial(apply_prepacked_linear, reorder_weight(layer.weight + layer.compute_delta_weight()), layer.bias)
    rank, stacked = len(layer.A), torch.cat([layer.weight, layer.A.to(layer.weight.dtype)])
    bias = None if layer.bias is None else nn.functional.pad(layer.bias, (0, rank))
    return partial(apply_prepacked_lora, reorder_weight(stacked), bias, reorder_weight(layer.scale * layer.B), rank)


@contextmanager
def prepack_weights(modules: Iterable[nn.Module], free_bytes: float) -> Iterator[None]:
    """Reorder each large matrix once, not at every token. That halves the time of a small batch's products."""
    layers = [m for m in modules if isinstance(m, nn.Linear | LoRALinear) and m.weight.numel() > 100_000]
    x86 = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
    weights = [layer.weight for layer in layers]
    supported = all(w.is_cpu and (w.dtype == torch.float32 or has_native_bfloat16(w.device)) for w in weights)
    if not (x86 and supported and sum(w.nbytes for w in weights) < free_bytes):  # they are a second copy
        layers = []
    for layer in layers:
        layer.forward = prepack_layer(layer)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
