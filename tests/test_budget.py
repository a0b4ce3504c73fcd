"""The memory budget, on the shapes of real models."""

import os
import platform
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from conftest import backpropagate_logprobs, save_model
from gradient import make_run
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import memory
from plumbing.errors import InputError
from plumbing.models import hardware
from plumbing.models.budget import GB, USABLE_FRACTION
from rollouts import Response
from sampling import sample

make_plan = cache(memory.make_plan)


@pytest.mark.parametrize(
    "case",
    [
        ("1.7b", "one-gpu", "T4", 0),
        ("4b", "one-gpu", "24 GB", 0),
        ("8b", "one-gpu", "24 GB", 0),
        ("8b", "paper", "80 GB", 4),
    ],
)
def test_supported_configurations_fit(case):
    budget = make_plan(*case).budget.require_fit()
    assert budget.required_bytes <= 0.9 * budget.memory and budget.cache_tokens > 8 * budget.max_length


@pytest.mark.parametrize(
    "case", [("8b", "paper", "80 GB", 3), ("8b", "paper", "40 GB", 8), ("0.6b", "paper", "16 GB", 0)]
)
def test_oversized_configurations_are_rejected(case):
    with pytest.raises(InputError, match="use --lora-rank 16"):
        make_plan(*case).budget.require_fit()


@given(
    size=st.sampled_from(["0.6b", "8b"]), memory_gb=st.floats(1, 150), ranks=st.integers(0, 9),
    lora_rank=st.sampled_from([0, 256]), stock=st.booleans(), has_flash=st.booleans(), training=st.booleans(),
    new_tokens=st.integers(1, 40_000),
)  # fmt: skip
def test_budget_or_its_remedies_fit(size, memory_gb, ranks, lora_rank, stock, has_flash, training, new_tokens):
    budget = replace(
        make_plan(size, "paper", "80 GB", 0).budget, memory=memory_gb * GB, world_size=ranks, lora_rank=lora_rank,
        stock=stock, flash=has_flash and not stock, value_bytes=2 if has_flash else 4, training=training,
        new_tokens=new_tokens,
    )  # fmt: skip
    if fitted := budget.fit_sizes():
        assert fitted.required_bytes <= USABLE_FRACTION * memory_gb * GB and fitted.logit_rows >= 16
        tokens = max(fitted.micro_batch_tokens, fitted.max_length)
        peak = fitted.compute_update_bytes(
            tokens, fitted.max_length, fitted.count_saved_layers(tokens, fitted.max_length)
        )
        assert not training or peak <= USABLE_FRACTION * memory_gb * GB
    for remedy in [] if fitted else budget.suggest_remedies():
        assert training or "--lora-rank" not in remedy
        name = next(v for k, v in REMEDY_FIELDS.items() if k in remedy)
        assert replace(budget, **{name: 2 if "dtype" in remedy else int(re.search(r"\d+", remedy)[0])}).fit_sizes()


def test_long_prompts_reduce_saved_layers():
    budget = make_plan("4b", "one-gpu", "24 GB", 0).budget.require_fit()
    assert budget.count_saved_layers(4000, 400, keys=60_000) < budget.count_saved_layers(4000, 400, keys=5000)


REMEDY_FIELDS = {
    "--lora-rank": "lora_rank",
    "--dtype": "value_bytes",
    "--max-new-tokens": "new_tokens",
    "GPUs": "world_size",
}


@pytest.mark.parametrize("saved_layers", [0, 4])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_budget_bounds_peak_tensor_bytes(tmp_path, engine, dtype, lora_rank, saved_layers):
    directory = save_model(tmp_path, "qwen3", hidden_size=128, intermediate_size=384, head_dim=32, num_hidden_layers=4)
    run = make_run(directory, engine=engine, dtype=dtype, lora_rank=lora_rank, micro_batch_tokens=200, max_new_tokens=3)
    budget = run.policy.plan.budget
    budget.memory, budget.logit_rows = 1e12 if saved_layers else 1, 64
    with memory.PeakMemoryTracker() as peak:
        sample(run.reference, [[1, 3]], 1, run.cfg)
        moments = [torch.zeros_like(weight) for weight in run.policy.parameters() for _ in range(2)]
        backpropagate_logprobs(run.policy, [Response([i] * 50, [5] * 150) for i in (3, 4)], 0.8)
    assert moments and peak.bytes <= budget.compute_update_bytes(200, 200, saved_layers) < 2 * peak.bytes


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("0::/job/step", "job/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/docker/a", "memory/memory.limit_in_bytes"),
    ],
)
def test_cgroup_memory_limit(tmp_path, monkeypatch, line, path):
    for name, text in {
        "cgroup": f"3:cpu,cpuacct:/\n{line}\n",
        path: f"{2 * GB}\n",
        "job/step/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    assert hardware.get_available_memory(torch.device("cpu")) == 2 * GB - hardware.PROCESS_BYTES


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is configured only on glibc")
@pytest.mark.parametrize(("memory", "is_released"), [(10**8, True), (10**13, False)])
def test_heap_is_trimmed_only_under_memory_pressure(tmp_path, monkeypatch, memory, is_released):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    run = make_run(save_model(tmp_path))
    monkeypatch.setattr(hardware, "get_available_memory", lambda device: memory)
    torch.ones(10**8, dtype=torch.int16)
    before = get_resident_bytes()
    sample(run.policy, [[3, 4]], 1, run.cfg)
    assert (before - get_resident_bytes() > 10**8) == is_released


def test_memory_benchmark_traces_an_update_within_the_budget():
    *_, budget_gb, traced_gb = memory.format_budget_cells(memory.make_plan("1.7b", "one-gpu", "T4", 0))
    assert 0.7 * float(budget_gb) < float(traced_gb) <= float(budget_gb)
