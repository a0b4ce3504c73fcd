"""Training on several GPUs: shard a model, gather a replica to sample from, and average over ranks.

torchrun starts one process for each GPU, called a rank. Each runs the same script on its own part of the batch.
In a single process, nothing is sharded or communicated.

    dist.init_process_group()
    shard_model(policy, device, torch.bfloat16)
    shard_model(teacher, device, torch.bfloat16)
    optimizer = torch.optim.AdamW(policy.parameters())  # after sharding, so that Adam's state is sharded too
    replica = InferenceReplica(a third model, in bfloat16)
    with replica.load_weights(policy) as model:
        y = sample(model, partition_by_rank(prompts), ...)
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


# 1. Shard a model. Training needs 20 bytes a parameter: the weight, its gradient, Adam's two moments and the teacher.
# That is 160 GB for an 8B model, so each rank stores only a shard of every tensor.


def get_layers(model: nn.Module) -> list[nn.Module]:
    """The transformer layers. transformers lists their class names in `_no_split_modules`."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or []}
    module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [layer for layers in module_lists for layer in layers if type(layer).__name__ in names]


def shard_model(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Store float32 shards, and compute in `dtype`.

    The ranks all-gather a layer's weights just before it runs, and free them afterwards. The backward pass
    reduce-scatters the layer's gradient: it is averaged over the ranks, and each keeps its shard of that average.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in reversed(get_layers(model)):  # nested layers must be sharded first
        sharded: Any = fully_shard(layer, mesh=mesh, mp_policy=precision)
        if hasattr(sharded, "set_reduce_scatter_unused_params"):  # an expert may get tokens on some ranks only
            sharded.set_reduce_scatter_unused_params(True)
    # The rest is the embedding and the output layer. They stay gathered if a backward pass follows, which needs them.
    fully_shard(model, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    model.register_forward_hook(lambda root, *_: None if torch.is_grad_enabled() else root.reshard())


def is_sharded(model: Any) -> bool:
    return dist.is_initialized() and any(hasattr(module, "reshard") for module in model.modules())


def pad_micro_batches[T](micro_batches: list[list[T]], model: nn.Module) -> list[list[T]]:
    """Append empty micro-batches until every rank has equally many: a rank that skips an all-gather hangs the others.

    There is always at least one, so that an empty batch has a gradient of 0.
    """
    count = max(all_gather(len(micro_batches))) if is_sharded(model) else len(micro_batches)
    return micro_batches + [[] for _ in range(max(1, count) - len(micro_batches))]


# 2. Gather a replica to sample from. A sharded model would all-gather every layer for every token, and each rank would
# wait for the longest response of any rank. With a full replica, each rank samples independently.


def gather_full_tensor(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class InferenceReplica[M: nn.Module]:
    """One unsharded model in the compute dtype, at 2 bytes a parameter. The policy and the teacher use it in turn."""

    def __init__(self, model: M):
        self.model, self.in_use = model, False
        self.source: nn.Module | None = None  # the model whose weights were loaded last

    @contextmanager
    def load_weights(self, source: nn.Module) -> Iterator[M]:
        if self.in_use:
            raise RuntimeError("the inference replica is in use; leave the enclosing `with` block first")
        sharded = is_sharded(source)
        for target, weight in zip(self.model.parameters(), source.parameters(), strict=True):
            # A shard is cast before the all-gather, which halves the traffic.
            target.data.copy_(gather_full_tensor(weight.detach().to(target.dtype)) if sharded else weight.detach())
        self.source, self.in_use = source, True
        try:
            yield self.model
        finally:
            self.in_use = False


# 3. Average over ranks. Each rank has different questions, so counts and means need communication.


def partition_by_rank[T](items: list[T]) -> list[T]:
    """Return `items[rank::world_size]`."""
    return items[get_rank() :: get_world_size()]


def merge_partitions[T](items: list[T]) -> list[T]:
    """The inverse of `partition_by_rank`: every rank gets all the items, in their original order."""
    partitions, world_size = all_gather(items), get_world_size()
    return [partitions[i % world_size][i // world_size] for i in range(sum(map(len, partitions)))]


def seed_rank(*keys: object) -> None:
    """Seed torch from `keys` and the rank, so that ranks sample independently and a resumed run samples the same."""
    torch.manual_seed(random.Random(repr((*keys, get_rank()))).getrandbits(63))


def all_gather[T](value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def all_reduce_mean(tensor: Tensor) -> Tensor:
    """The elementwise mean of a CPU tensor over the ranks."""
    return torch.stack(all_gather(tensor)).float().mean(0)


def average_gradients(model: Any) -> None:
    """All-reduce the gradients of a replicated model, such as lora.py's. FSDP has done this for a sharded one."""
    if get_world_size() == 1 or is_sharded(model):
        return
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        if weight.grad is None:  # unused on this rank
            weight.grad = torch.zeros_like(weight)
        dist.all_reduce(weight.grad)  # the sum over the ranks
        weight.grad /= get_world_size()


def compute_global_mean(values: Tensor) -> float:
    """The mean of all ranks' values together, for the metrics. NaN if there are none."""
    totals, counts = zip(*all_gather((values.sum().item(), values.numel())), strict=True)
    return sum(totals) / sum(counts) if any(counts) else torch.nan
