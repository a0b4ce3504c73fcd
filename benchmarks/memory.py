"""Check the memory budget at full size, with no GPU: run an update on fake tensors, and sum the allocated bytes.

    python -m benchmarks.memory

A fake tensor has a shape and no data. The count excludes kernel workspaces, allocator fragmentation, and the savings
of torch.compile.
"""

import copy
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lora
from benchmarks.workloads import save_random_model
from plumbing.errors import InputError
from plumbing.flags import training_flags
from plumbing.models import loading, plans
from plumbing.models.budget import GB, Budget
from plumbing.models.dimensions import Dimensions
from plumbing.packed import attention, packing
from plumbing.reporting.markdown import format_table
from rollouts import Response

# Memory available after CUDA initialization, in GB; and whether the GPU supports bfloat16 and flash attention.
GPUS = {"T4": (15.3, False), "16 GB": (15.5, True), "24 GB": (23.3, True), "40 GB": (41, True), "80 GB": (84, True)}
CASES = [
    ("0.6b", "one-gpu --lora-rank 0", "24 GB", 0),
    ("0.6b", "paper", "16 GB", 0),
    ("1.7b", "one-gpu", "T4", 0),
    ("4b", "one-gpu", "T4", 0),
    ("4b", "one-gpu", "16 GB", 0),
    ("4b", "one-gpu", "24 GB", 0),
    ("8b", "one-gpu", "24 GB", 0),
    ("1.7b", "paper", "80 GB", 0),
    ("8b", "paper --lora-rank 16", "40 GB", 0),
    ("8b", "paper", "40 GB", 8),
    ("8b", "paper", "80 GB", 3),
    ("8b", "paper", "80 GB", 4),
]


class PeakMemoryTracker(TorchDispatchMode):
    """Track the peak total bytes of the tensors that are created or used inside this context."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        before = len(self.storages)
        for tensor in tree_leaves([args, result]):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.storages.add(getattr(tensor, "_local_tensor", tensor).untyped_storage())
        if len(self.storages) > before:
            self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.storages))
        return result


def disable_fake_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to run outside FakeTensorMode, since indices and masks need values."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with unset_fake_temporarily():
            return function(*args, **kwargs)

    return wrapper


def build_fake_model(lm_config: Any, dtype: torch.dtype) -> Any:
    lm = disable_fake_mode(plans.build_meta_model)(lm_config, dtype)
    fake_parameters = {
        id(weight): torch.nn.Parameter(torch.empty(weight.shape, dtype=dtype)) for weight in lm.parameters()
    }
    return disable_fake_mode(copy.deepcopy)(lm, fake_parameters)


@contextmanager
def simulate_ranks(ranks: int) -> Iterator[None]:
    """Run on fake tensors, as rank 0 of a fake process group of size `ranks`."""
    from torch.distributed import device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with ExitStack() as stack:
        if ranks:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
            mesh = device_mesh.init_device_mesh("cpu", (ranks,))
            stack.enter_context(patch.object(device_mesh, "init_device_mesh", lambda *_: mesh))
        stack.enter_context(patch("fsdp.all_gather", lambda value: [value]))
        stack.enter_context(patch.object(torch, "compile", lambda function, dynamic: function))
        stack.enter_context(
            patch.multiple(loading, build_meta_model=build_fake_model, allocate_weights=lambda model, device: model)
        )
        for cls in (packing.PackedBatch, attention.QueryBlocks):
            stack.enter_context(patch.object(cls, "__init__", disable_fake_mode(cls.__init__)))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def trace_peak_bytes(plan: plans.Plan) -> int:
    """Return the peak bytes of two micro-batches of maximum-length responses, with the teacher and Adam's moments."""
    budget = plan.budget
    response_count = 2 * max(1, budget.micro_batch_tokens // budget.max_length)
    responses = [Response([i + 1] * budget.prompt_tokens, [5] * budget.new_tokens) for i in range(response_count)]
    if budget.lora_rank:
        lm = build_fake_model(plan.lm_config, plan.dtype)
        lora.add_adapters(lm, budget.lora_rank)
        models = [loading.create_model(lm, plan, "policy")]
    else:
        [policy], replica = loading.build_for_training(plan, ["policy"])
        models = [policy, replica]
    with PeakMemoryTracker() as peak:
        for tensor in (tensor for model in models for tensor in model.state_dict().values()):
            tensor.detach()
        moments_and_teacher = [torch.empty_like(weight) for weight in models[0].parameters() for _ in range(3)]
        for micro_batch in models[0].split_micro_batches(responses):
            models[0].compute_logprobs(micro_batch, 0.8).sum().backward()
    del moments_and_teacher
    return peak.bytes


def make_plan(size: str, flags: str, gpu_name: str, ranks: int) -> plans.Plan:
    cfg = training_flags("ii", "", teacher=True, argv=["--model", size, "--preset", *flags.split()])
    (memory, has_flash), cpu = GPUS[gpu_name], torch.device("cpu")
    dtype = torch.bfloat16 if has_flash else torch.float32
    with tempfile.TemporaryDirectory() as temporary_directory:
        lm_config, chat = plans.inspect_model(
            save_random_model(f"qwen3-{size}-shape", Path(temporary_directory), cpu, weights=False), []
        )
    hardware_options = {"memory": memory * GB, "gpu": True, "world_size": ranks, "prompt_tokens": cfg.max_prompt_tokens}
    budget = plans.create_budget(
        cfg,
        Dimensions(plans.build_meta_model(lm_config, dtype)),
        dtype,
        False,
        has_flash,
        training=True,
        **hardware_options,
    )
    return plans.Plan(lm_config, chat, cpu, dtype, budget)


def format_budget_cells(plan: plans.Plan) -> list[str]:
    try:
        budget: Budget = plan.budget.require_fit()
    except InputError as error:
        return [f"refused: {str(error).split('; ')[1]}", "", "", "", ""]
    tokens = max(1, budget.micro_batch_tokens // budget.max_length) * budget.max_length
    saved_layers = budget.count_saved_layers(tokens, budget.max_length)
    with simulate_ranks(budget.world_size):
        peak = trace_peak_bytes(replace(plan, budget=budget))
    sizes = [f"{tokens:,}", f"{saved_layers} of {budget.dims.layer_count}", f"{budget.cache_tokens:,}"]
    return [
        *sizes,
        f"{budget.compute_update_bytes(tokens, budget.max_length, saved_layers) / GB:.1f}",
        f"{peak / GB:.1f}",
    ]


def main() -> None:
    columns = ["Qwen3", "--preset", "GPUs", "Micro-batch", "Layers kept", "Cache", "Budget, GB", "Traced, GB"]
    rows = [
        [
            size.upper(),
            flags,
            f"{ranks or 1} x {gpu_name}",
            *format_budget_cells(make_plan(size, flags, gpu_name, ranks)),
        ]
        for size, flags, gpu_name, ranks in CASES
    ]
    print(format_table(columns, rows))


if __name__ == "__main__":
    main()
