"""The measurements of benchmarks/gpu.py. Each runs the real loader, sampler and update, and prints Markdown."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

import fsdp
import grpo
import sampling
from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, Workload
from corewarding_ii import ema_update
from plumbing import distributed
from plumbing.flags import training_flags
from plumbing.models import loading, plans
from plumbing.reporting.markdown import format_table
from rollouts import Groups

TINY_WORKLOAD = Workload("tiny-shape", questions=2, max_new_tokens=6, prompt_tokens=8, median_length=4, spread=0.3)


@torch.no_grad()
def randomize_weights(weights: Any, lms: list[torch.nn.Module]) -> None:
    """In place of loading.broadcast_weights, so that no weights are written to disk or read from it."""
    for lm in lms:
        torch.manual_seed(0)
        for weight in lm.parameters():
            getattr(weight, "_local_tensor", weight).normal_(float(weight.ndim == 1), 0.02)


class Bench:
    """A model with random weights, and what `grpo_update` needs from a Run."""

    def __init__(self, workload: Workload, device: torch.device, flags: str, training: bool = True):
        argv = ["--model", workload.model, "--max-new-tokens", workload.max_new_tokens, *flags.split()]
        self.cfg = training_flags("ii", "", teacher=True, argv=argv)
        self.workload, self.device = workload, device
        with tempfile.TemporaryDirectory() as directory:
            workloads.save_random_model(workload.model, Path(directory), device, weights=False)
            self.plan = plans.make_plan(self.cfg, *plans.inspect_model(directory, []), device, training)
        self.plan.fallbacks.clear()  # a failed parity check is a result, and must not be hidden by a slower path
        with patch.multiple(loading, read_weights=lambda *_: {}, broadcast_weights=randomize_weights):
            if not training:
                self.policy = loading.load_for_inference(workload.model, self.plan)
                return
            self.policy, reference = loading.load_for_training(workload.model, self.plan)
        assert reference is not None
        self.reference, self.optimizer = reference, grpo.create_optimizer(self.policy, self.cfg)
        for weight in self.policy.parameters():  # as in a Run, Adam's state exists before the first KV cache
            weight.grad = torch.zeros_like(weight)
        grpo.step_optimizer(self.policy, self.optimizer, 1)

    def sample_groups(self, workload: Workload) -> Groups:
        shape = workload.questions, workload.prompt_tokens
        prompts = torch.randint(1, self.plan.chat.vocab_size, shape).tolist()
        with workloads.force_response_lengths(workload.get_lengths()):
            return sampling.sample(self.policy, prompts, 8, replace(self.cfg, max_new_tokens=workload.max_new_tokens))

    def update_policy(self, y: Groups) -> dict[str, float]:
        ema_update(self.reference, self.policy, 0.99)
        return grpo.grpo_update(self, y, torch.randn(len(y), 8))

    def run_step(self, workload: Workload) -> dict[str, float]:
        """A step in which the teacher is not sampled. That would be a second sampling pass."""
        self.plan.timer.pop_seconds()
        return self.update_policy(self.sample_groups(workload)) | self.plan.timer.pop_seconds()

    def print_peak_memory(self) -> None:
        budget, cuda = self.plan.budget, self.device.type == "cuda"
        peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if cuda else ()
        print(
            f"{self.workload.model} on {self.plan.describe_engine()}: {budget.memory / 1e9:.1f} GB available, "
            f"micro-batches of {budget.micro_batch_tokens} tokens, a cache of {budget.cache_tokens} tokens."
            + (
                " Peak {:.1f} GB allocated and {:.1f} GB reserved.\n".format(*(x / 1e9 for x in peaks))
                if cuda
                else "\n"
            )
        )


class Limits:
    """The device's measured rates, and the least time that they allow."""

    def __init__(self, bench: Bench):
        device, dtype, dims = bench.device, bench.plan.dtype, bench.plan.budget.dims
        self.flops, self.bandwidth = workloads.measure_matmul_flops(device, dtype), workloads.measure_bandwidth(device)
        self.matmul_parameters = dims.layer_count * dims.largest_layer + dims.vocab_size * dims.hidden_size
        self.value_bytes, self.token_bytes = dtype.itemsize, bench.plan.budget.cache_token_bytes
        print(f"Measured: {self.flops / 1e12:.3g} TFLOP/s and {self.bandwidth / 1e12:.3g} TB/s.\n")

    def compute_decode_seconds(self, cached_tokens: float) -> float:
        """To read the weights and the KV cache once."""
        return (self.matmul_parameters * self.value_bytes + cached_tokens * self.token_bytes) / self.bandwidth

    def compute_phase_seconds(self, workload: Workload) -> dict[str, float]:
        lengths, prompt = workload.get_lengths(), workload.prompt_tokens
        forward = 2 * self.matmul_parameters * (sum(lengths) + workload.questions * prompt) / self.flops
        cached = (sum(prompt + t for length in lengths if length > t) for t in range(max(lengths)))
        sampling_seconds = max(forward, sum(map(self.compute_decode_seconds, cached)))
        return {"sample_policy": sampling_seconds, "reference": forward, "update": 3 * forward}


def print_costliest_kernels(title: str, device: torch.device, function: Callable[[], object]) -> None:
    activity = getattr(torch.profiler.ProfilerActivity, device.type.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        function()
    attribute = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    events = sorted(
        ((getattr(event, attribute), event.count, event.key) for event in profile.key_averages()), reverse=True
    )
    total = sum(microseconds for microseconds, _, _ in events) or 1
    rows = [[key[:70], str(count), f"{us / 1e3:.1f}", f"{us / total:.0%}"] for us, count, key in events[:10]]
    print(format_table([f"Kernel in {title}", "Calls", "ms", "Share"], rows), "\n")


def measure_decoding(bench: Bench, limits: Limits, tiny: bool) -> None:
    prompt_tokens, new_tokens, rows = (8, 4, []) if tiny else (448, 64, [])
    timestamps, sample_next_token = list[float](), sampling.sample_next_token

    def sample_with_timestamp(*args: Any) -> Any:
        timestamps.append(time.perf_counter())
        return sample_next_token(*args)

    for count in (8,) if tiny else (8, 64, 256):
        timestamps.clear()
        workload = Workload("", count // 8, new_tokens, prompt_tokens, median_length=new_tokens)
        with patch.object(sampling, "sample_next_token", sample_with_timestamp):
            bench.sample_groups(workload)
        seconds = median(b - a for a, b in itertools.pairwise(timestamps))
        floor = limits.compute_decode_seconds(count * (prompt_tokens + new_tokens / 2))
        rows.append([str(count), f"{1e3 * seconds:.2f}", f"{1e3 * floor:.2f}", f"{seconds / floor:.2f}"])
    print(f"Decoding {bench.workload.model} after prompts of {prompt_tokens} tokens:\n")
    print(format_table(["Responses", "ms per token", "Floor", "x floor"], rows), "\n")
    short_prompts = replace(workload, prompt_tokens=2)  # so that the prefill does not dominate
    print_costliest_kernels("decoding", bench.device, lambda: bench.sample_groups(short_prompts))


def measure_step(bench: Bench, limits: Limits) -> None:
    """After a short step that compiles."""
    workload = bench.workload
    bench.run_step(replace(workload, max_new_tokens=min(32, workload.max_new_tokens)))
    row, floors = bench.run_step(workload), limits.compute_phase_seconds(workload)
    seconds = {phase: row[f"seconds_{phase}"] for phase in floors}
    seconds["step"], floors["step"] = sum(seconds.values()), sum(floors.values())
    rows = [
        [phase, f"{seconds[phase]:.2f}", f"{floor:.2f}", f"{seconds[phase] / floor:.1f}"]
        for phase, floor in floors.items()
    ]
    print(f"One step of {workload}. sampler_logprob_error is {row['sampler_logprob_error']:.2g}.\n")
    print(format_table(["Phase", "Seconds", "Floor", "x floor"], rows), "\n")
    bench.print_peak_memory()


def run_memory_part(workload: Workload, device: torch.device, gigabytes: int) -> None:
    """The one-gpu preset's longest prompts and responses, with the allocator capped as on a smaller card."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1, (gigabytes - 0.7) * 1e9 / total))  # less CUDA's context
    bench = Bench(workload, device, "--preset one-gpu")
    bench.run_step(workload)
    bench.print_peak_memory()


def run_paper_part(workload: Workload, device: torch.device) -> None:
    """Rank 0 of 4 on torch's fake process group: real memory and compute, no traffic, and meaningless values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch.object(fsdp, "all_gather", lambda value: [value] * 4))
        bench = Bench(workload, device, "--preset paper")
        measure_step(bench, Limits(bench))


def run_part(part: str, tiny: bool) -> None:
    device = distributed.init_device("cpu" if tiny else "cuda")
    one_gpu = Workload("", 4, 1024, prompt_tokens=512, median_length=1024)
    workload = TINY_WORKLOAD if tiny else {
        "memory-16": replace(one_gpu, model="qwen3-4b-shape"),
        "memory-24": replace(one_gpu, model="qwen3-8b-shape"),
        "step-1.7b": WORKLOADS["gpu"],
        "decode-8b": Workload("qwen3-8b-shape", 32, 64),
        "paper-rank": Workload("qwen3-8b-shape", 32, 3072, prompt_tokens=128, median_length=1100, spread=0.6),
    }[part]  # fmt: skip
    if part.startswith("memory"):
        run_memory_part(workload, device, int(part.removeprefix("memory-")))
    elif part == "paper-rank":
        run_paper_part(workload, device)
    else:
        bench = Bench(workload, device, "--preset paper", training=part.startswith("step"))
        measure_decoding(bench, limits := Limits(bench), tiny)
        if part.startswith("step"):
            measure_step(bench, limits)
            y = bench.sample_groups(replace(workload, questions=2))
            print_costliest_kernels("the reference and the update", device, lambda: bench.update_policy(y))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("--tiny", action="store_true")
    run_part(**vars(parser.parse_args()))
