"""Put a transformers model on the planned engine, with its layers compiled and checkpointed as the budget says."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fsdp
import stock
from plumbing.models.managed import ManagedModel
from plumbing.models.plans import Plan
from plumbing.packed.model import PackedModel


def create_model(lm: Any, plan: Plan, role: str) -> ManagedModel:
    engine = PackedModel(lm, plan) if plan.engine == "packed" else create_stock_engine(lm, plan)
    layers = fsdp.get_layers(lm.get_decoder())
    for index, layer in enumerate(layers):
        forward = torch.compile(layer.forward, dynamic=True) if plan.flash else layer.forward
        layer.forward = partial(run_layer, plan, len(layers) - index, forward)  # type: ignore[method-assign]
    return ManagedModel(engine, plan, role)


def create_stock_engine(lm: Any, plan: Plan) -> stock.Model:
    engine, budget = stock.Model(lm, plan.chat.tokenizer), plan.budget
    engine.vocab_size, engine.max_num_seqs = plan.chat.vocab_size, budget.logit_rows
    engine.micro_batch_tokens, engine.cache_tokens = budget.micro_batch_tokens, budget.cache_tokens
    if "mamba" in lm.config.model_type:  # it has no attention, and its mask covers only the new tokens
        engine.register_forward_pre_hook(lambda _, args: (args[0], args[1][:, -args[0].shape[1] :], *args[2:]))
    return engine


def run_layer(plan: Plan, depth: int, forward: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Save the activations if those of the last `depth` layers fit. Otherwise recompute them in the backward pass."""
    if torch.is_grad_enabled():
        shape, layout = (args[0] if args else kwargs["hidden_states"]).shape, kwargs.get("layout")
        max_length, keys = (max(layout.key_lengths), sum(layout.key_lengths)) if layout else (shape[-2], 0)
        if plan.budget.compute_update_bytes(shape[:-1].numel(), max_length, depth, keys) > plan.budget.usable_bytes:
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return forward(*args, **kwargs)
