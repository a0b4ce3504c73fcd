"""Sampling time as a function of KV cache size, with log-normal response lengths.

    python -m benchmarks.refill

At the paper's size, the scheduler runs unchanged and each operation's time is computed from an H100's bandwidth and
FLOP/s. Then sampling from a small model is timed on the CPU.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

import sampling
from benchmarks.workloads import Workload, force_response_lengths
from plumbing import distributed, toy
from plumbing.flags import Config
from plumbing.models import hardware, loading, plans
from plumbing.packed import graphs
from plumbing.packed.flash_cache import FlashCache
from plumbing.packed.scheduler import Scheduler
from rollouts import Response

PARAMETER_COUNT, CACHE_BYTES_PER_TOKEN = 7.6e9, 147_456  # Qwen3-8B, excluding its embedding
BYTES_PER_SECOND, FLOPS = 2.5e12, 5e14


def time_sampling(model: Any, workload: Workload, cache_tokens: int) -> float:
    """Return the seconds to sample `workload` with a cache of `cache_tokens` tokens."""
    model.engine.cache_tokens, start = cache_tokens, time.perf_counter()
    prompts = torch.randint(3, 20, (workload.questions, workload.prompt_tokens)).tolist()
    with force_response_lengths(workload.get_lengths()):
        sampling.sample(model, prompts, 8, Config(max_new_tokens=workload.max_new_tokens))
    return time.perf_counter() - start


@contextmanager
def simulate_costs(costs: list[float]) -> Iterator[None]:
    assign_slots = FlashCache.assign_slots

    def record_decode(cache: FlashCache, responses: list[Response]) -> torch.Tensor:
        costs.append(
            (2 * PARAMETER_COUNT + CACHE_BYTES_PER_TOKEN * sum(response.length for response in responses))
            / BYTES_PER_SECOND
        )
        return torch.zeros(len(responses), 2)

    def record_prefill(scheduler: Scheduler, responses: list[Response]) -> None:
        tokens = sum(len(response.tokens) for response in responses) + sum(
            map(len, {tuple(response.prompt) for response in responses})
        )
        costs.append(2 * PARAMETER_COUNT * tokens / FLOPS)

    def record_compaction(cache: FlashCache, running: list[Response], new: list[Response]) -> None:
        costs.append(4 * CACHE_BYTES_PER_TOKEN * sum(response.length for response in running) / BYTES_PER_SECOND)
        assign_slots(cache, running, new)

    with (
        patch.multiple(FlashCache, compute_logits=record_decode, assign_slots=record_compaction),
        patch.object(Scheduler, "prefill", record_prefill),
    ):
        yield


def load_model(name: str) -> Any:
    return loading.load_for_inference(
        name, plans.make_plan(Config(), *plans.inspect_model(name, []), distributed.init_device("cpu"), False)
    )


def main() -> None:
    paper_workload = Workload("", 32, 3072, prompt_tokens=128, median_length=1100, spread=0.6)
    with (
        patch.multiple(hardware, has_flash=lambda *_: True, require_compiler=lambda: None),
        patch.object(graphs.GraphRunner, "__init__", lambda *_: None),
    ):
        model = load_model(toy.prepare_start_model(0))
        for tokens in (15_000, 70_000, 140_000, 10**6):
            with simulate_costs(costs := list[float]()):
                time_sampling(model, paper_workload, tokens)
            print(f"8B, 256 rows, a cache of {tokens:,} tokens: {sum(costs):.0f} s, computed", flush=True)

    small_workload = Workload(
        "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 256, prompt_tokens=64, median_length=64, spread=0.6
    )
    model = load_model(small_workload.model)
    for tokens in (2000, 4000, 10**5):
        print(
            f"135M, 64 rows, a cache of {tokens:,} tokens: {time_sampling(model, small_workload, tokens):.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
