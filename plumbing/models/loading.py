"""Build models and load their weights. Only rank 0 reads the weight files."""

import gc
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fsdp
import lora
from plumbing import distributed
from plumbing.console import print_rank_zero
from plumbing.errors import InputError
from plumbing.models import model_files
from plumbing.models.engines import create_model
from plumbing.models.managed import ManagedModel, route_gradients
from plumbing.models.parity_check import find_parity_fault
from plumbing.models.plans import Plan, build_meta_model, get_model_class, silence_transformers
from plumbing.models.rounding import find_main_dtype, round_to_dtype
from plumbing.progress import Progress

Weights = dict[str, Tensor]


def allocate_weights[M: nn.Module](model: M, device: torch.device) -> M:
    """Give a meta model's weights uninitialized storage."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    torch.__future__.set_swap_module_params_on_conversion(True)  # or to_empty would untie the tied weights
    model.to_empty(device=device)
    torch.__future__.set_swap_module_params_on_conversion(False)
    for key, buffer in buffers.items():
        model.get_buffer(key).copy_(buffer)
    return model


def build_model(plan: Plan, role: str, dtype: torch.dtype, shard: bool = False) -> ManagedModel:
    """An uninitialized model with weights in `dtype`. A sharded one never allocates more than its shards."""
    model = create_model(build_meta_model(plan.lm_config, dtype), plan, role)
    if shard:
        fsdp.shard_model(model.engine, plan.device, plan.dtype)
    return allocate_weights(model, plan.device)


def get_persistent_tensors(lm: nn.Module) -> Weights:
    """What a model's file holds: each weight once, and buffers such as a router's bias."""
    tensors, names = dict(lm.named_parameters()) | dict(lm.named_buffers()), lm.state_dict().keys()
    return {name: tensor for name, tensor in tensors.items() if name in names}


def read_weights(name: str, plan: Plan) -> Weights:
    """The memory-mapped weights on rank 0, and none elsewhere. Also record in `plan` what the files reveal."""
    weights: Weights = {}

    @silence_transformers()
    def read_and_check_tied() -> bool:
        try:
            in_files = model_files.map_tensors(name)
            plan.file_dtypes = {key: tensor.dtype for key, tensor in in_files.items()}
            options = {"dtype": find_main_dtype(plan.file_dtypes.values()), "output_loading_info": True}
            lm, info = get_model_class(plan.lm_config).from_pretrained(name, **options)
        except Exception as error:  # each file format has its own errors
            raise InputError(f"cannot read the weights of {name}; fetch or save them again ({error})") from None
        if info["missing_keys"]:
            raise InputError(f"{name} has no {min(info['missing_keys'])}; use a complete causal language model")
        weights.update(lm.state_dict())
        ignored = lm._keys_to_ignore_on_load_unexpected or []
        for key in sorted(in_files.keys() - weights.keys()) if plan.budget.training else []:
            if key in info["unexpected_keys"] or any(re.search(pattern, key) for pattern in ignored):
                plan.unloaded_tensors[key] = in_files[key].clone()
        return lm.get_output_embeddings().weight is lm.get_input_embeddings().weight

    if not distributed.run_on_rank_zero(read_and_check_tied):  # an output layer in the file overrides the config
        plan.lm_config.tie_word_embeddings = plan.lm_config.get_text_config().tie_word_embeddings = False
    return weights


@torch.no_grad()
def broadcast_weights(weights: Weights, lms: list[nn.Module]) -> None:
    """Copy rank 0's weights into each model, and remove each from `weights` to free it."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    targets = [get_persistent_tensors(lm) for lm in lms]
    for key, first in targets[0].items():
        full = torch.empty(first.shape, dtype=first.dtype, device=first.device)
        if fsdp.get_rank() == 0:
            full.copy_(round_to_dtype(weights.pop(key), first.dtype))
        if fsdp.get_world_size() > 1:
            dist.broadcast(full, 0)
        for target in (tensors[key] for tensors in targets):
            if isinstance(target, DTensor):
                target.copy_(distribute_tensor(full, target.device_mesh, target.placements, src_data_rank=None))
            else:
                target.copy_(full)


def load_unsharded(weights: Weights, plan: Plan) -> Any:
    """A transformers model in the compute dtype."""
    lm = allocate_weights(build_meta_model(plan.lm_config, plan.dtype), plan.device)
    broadcast_weights(weights, [lm])
    return lm


def load_verified[T](name: str, plan: Plan, load: Callable[[], tuple[T, ManagedModel]]) -> T:
    """`load` returns the result, and an unsharded model to check. While any rank's check fails, take a safer path."""
    while True:
        result, unsharded = load()
        if not (fault := max(fsdp.all_gather(find_parity_fault(unsharded)))):
            return result
        message = f"on {name}, of type {plan.lm_config.model_type}, {plan.describe_engine()} fails its check ({fault})"
        if not plan.fallbacks:
            remedy = "--engine stock" if plan.engine == "packed" else "--dtype float32 or another --model"
            raise InputError(f"{message}; use {remedy}")
        plan.budget = plan.fallbacks.pop(0).require_fit()
        print_rank_zero(f"Falling back to {plan.describe_engine()}: {message}.")
        del result, unsharded
        gc.collect()


def load_for_inference(name: str, plan: Plan) -> ManagedModel:
    def load_model() -> tuple[ManagedModel, ManagedModel]:
        model = create_model(load_unsharded(read_weights(name, plan), plan), plan, "policy")
        return model, model

    with Progress("Loading the model"):
        return load_verified(name, plan, load_model)


def load_for_training(
    name: str, plan: Plan, seed: int = 0, migrate: Callable[[Weights], Weights] | None = None
) -> tuple[ManagedModel, ManagedModel | None]:
    """The policy, and the reference unless the budget has none. Their parameters are float32.

    `migrate` may edit a LoRA run's base weights in place, and returns initial values for the adapters.
    """

    def load_lora() -> tuple[list[ManagedModel], ManagedModel]:
        """Adapters are small, so every rank holds all of them, and always the reference's too."""
        weights = read_weights(name, plan)
        initial_adapters = migrate(weights) if migrate else {}
        lm = load_unsharded(weights, plan)
        torch.manual_seed(seed)  # the same on every rank
        lora.add_adapters(lm, plan.budget.lora_rank)
        lm.load_state_dict(initial_adapters, strict=False)
        models = [create_model(lora.copy_with_shared_base(lm), plan, role) for role in ("policy", "teacher")]
        return models, models[0]

    def load_full() -> tuple[list[ManagedModel], ManagedModel]:
        weights = read_weights(name, plan)
        models, unsharded = build_for_training(plan, ["policy", "teacher"] if plan.budget.reference else ["policy"])
        broadcast_weights(weights, [model.lm for model in dict.fromkeys([*models, unsharded])])
        return models, unsharded

    policy, *others = load_verified(name, plan, load_lora if plan.budget.lora_rank else load_full)
    return policy, others[0].requires_grad_(False) if others else None


def load_reference(name: str, policy: ManagedModel) -> ManagedModel:
    """Add the start model to a run that began without a reference."""
    plan = policy.plan
    plan.budget = replace(plan.budget, reference=True).require_fit()
    policy.engine.micro_batch_tokens = plan.budget.micro_batch_tokens
    reference = build_model(plan, "teacher", torch.float32, plan.budget.sharded)
    broadcast_weights(read_weights(name, plan), [reference.lm])
    reference.replica = policy.replica
    return reference.requires_grad_(False)


def build_for_training(plan: Plan, roles: list[str]) -> tuple[list[ManagedModel], ManagedModel]:
    """Float32 models, sharded under torchrun, and the unsharded model in the compute dtype that samples for them."""
    shard = plan.budget.sharded
    models = [build_model(plan, role, torch.float32, shard) for role in roles]
    if not shard and plan.dtype == torch.float32:
        return models, models[0]
    replica = fsdp.InferenceReplica(build_model(plan, "replica", plan.dtype))
    for model in models:
        model.replica = replica
    if not shard:
        route_gradients(replica.model, models[0])
    return models, replica.model
