"""LoRA (Hu et al., 2021): train a low-rank update to each linear layer, and freeze everything else.

    python corewarding_ii.py --model NAME --lora-rank 16

Full training needs 20 bytes a parameter, and 2 for the replica. Here one frozen base, at 2 bytes a parameter in
bfloat16, serves the policy and the teacher. Only their adapters are float32, and only those have optimizer state.

    add_adapters(lm, rank=16)
    policy, teacher = Model(lm), Model(copy_with_shared_base(lm))

The adapters are then the only parameters, so the optimizer, the clip and `ema_update` need no change.

A layer's update is the product BA. The teacher averages A and B separately, which only approximates the
average of that product. For two policies, (A1, B1) and (A2, B2):

    mean(B) mean(A) = mean(BA) - (B1 - B2)(A1 - A2) / 4

The error is a product of two differences, so it is small while A changes slowly. Freezing A would remove it, but would
confine the update to A's random subspace. Averaging BA itself would need a full-sized matrix for each layer, which is
what LoRA avoids.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import fsdp

ALPHA = 32  # the update is scaled by ALPHA / rank, so that one learning rate suits most ranks


class LoRALinear(nn.Module):
    """A frozen linear layer W that acts as W + scale * BA. A is [rank, in], and B is [out, rank]."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, frozen: nn.Linear, rank: int):
        super().__init__()
        out_features, in_features = frozen.weight.shape
        self.register_buffer("weight", frozen.weight)
        self.register_buffer("bias", frozen.bias)
        self.scale = ALPHA / rank
        # B is zero, so training starts from the base model. A is random, or neither would get a gradient.
        initial = torch.empty(rank, in_features).uniform_(-1, 1) / in_features**0.5  # nn.Linear's initialization
        self.A = nn.Parameter(initial.to(frozen.weight.device))
        self.B = nn.Parameter(torch.zeros(out_features, rank, device=frozen.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        """W itself never changes: bfloat16 would round most of a small update away, and the teacher shares W."""
        low_rank = linear(x, self.A.to(x.dtype))  # [..., rank]
        return linear(x, self.weight, self.bias) + linear(self.scale * low_rank, self.B.to(x.dtype))

    def compute_delta_weight(self) -> Tensor:
        """What the export adds to a float32 copy of W, so that a plain linear layer computes the same."""
        return self.scale * self.B @ self.A


def find_linear_layers(lm: Any) -> list[str]:
    """The names of the linear layers in the text model's transformer layers, which excludes the output layer."""
    modules = {module for layer in fsdp.get_layers(lm.get_decoder()) for module in layer.modules()}
    return [name for name, module in lm.named_modules() if module in modules and type(module) is nn.Linear]


def add_adapters(lm: Any, rank: int) -> None:
    """Add an adapter to each of those layers. Under torchrun, every rank must have the same seed."""
    freeze_base(lm)
    for name in find_linear_layers(lm):
        lm.set_submodule(name, LoRALinear(lm.get_submodule(name), rank))


def freeze_base(lm: nn.Module) -> None:
    """Turn each of the base's parameters into a buffer: a tensor that the model uses, and `parameters()` leaves out.

    Turning their gradients off would not be enough, since the EMA and the checkpoints take every parameter.
    """
    for module in lm.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, weight.requires_grad_(False))


def copy_with_shared_base(lm: nn.Module) -> nn.Module:
    """Copy the adapters, and share the base. deepcopy treats the tensors in `memo` as already copied."""
    return copy.deepcopy(lm, memo={id(weight): weight for weight in lm.buffers()})
