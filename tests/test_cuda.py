"""The CUDA path against transformers in float32. Skipped without a GPU."""

import pytest
import torch
from conftest import (
    backpropagate_logprobs,
    compute_hf_logits,
    load_final_weights,
    load_hf_model,
    load_model,
    read_metrics,
    run_main,
    run_subprocess,
    save_model,
)
from model_families import save_family

import grpo
import sampling
from plumbing.errors import InputError
from plumbing.models import hardware
from plumbing.models.budget import Budget
from plumbing.packed.scheduler import Scheduler
from rollouts import Response

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
PROMPTS = [[1, 3, 4] + [5 + (i * j) % 13 for j in range(n)] for i, n in enumerate([0, 5, 40, 150, 300])]
PRECISION_CASES = [("bfloat16", "auto", 0.03), ("bfloat16", "plain", 0.03), ("float32", "auto", 1e-4)]


@pytest.fixture(autouse=True)
def reset_compiler():
    """Reset dynamo: all models share its recompile limit, past which it silently falls back to eager mode."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


@pytest.fixture(scope="module")
def qwen_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen"), "qwen3", hidden_size=64, head_dim=32, initializer_range=0.1)


def compute_relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("cache_tokens", [10**6, 900], ids=["large-cache", "preemption"])
@pytest.mark.parametrize(("dtype", "attention", "tolerance"), PRECISION_CASES)
def test_sampler_logits(qwen_model, monkeypatch, dtype, attention, tolerance, cache_tokens):
    model, cfg = load_model(qwen_model, "cuda", dtype=dtype, attention=attention, max_new_tokens=80)
    assert model.plan.flash == (
        dtype == "bfloat16" and attention == "auto" and hardware.has_native_bfloat16(model.device)
    )
    monkeypatch.setattr(Budget, "cache_tokens", cache_tokens)
    recorded_logits, compute_next_logits = {}, Scheduler.compute_next_logits

    def record_logits(scheduler):
        logits = compute_next_logits(scheduler)
        for response, values in zip(scheduler.running, logits.clone(), strict=True):
            recorded_logits.setdefault(response, []).append(values)
        return logits

    monkeypatch.setattr(Scheduler, "compute_next_logits", record_logits)
    torch.manual_seed(0)
    responses = sampling.sample(model, PROMPTS, 7, cfg).rows
    lm = load_hf_model(qwen_model).cuda()
    assert len({len(response.tokens) for response in responses}) > 5
    assert (
        max(
            compute_relative_error(torch.stack(recorded_logits[response]), compute_hf_logits(lm, response))
            for response in responses
        )
        < tolerance
    )


@pytest.mark.parametrize("recompute", [0, 2])
@pytest.mark.parametrize(("dtype", "attention", "tolerance"), PRECISION_CASES)
def test_packed_gradient(qwen_model, dtype, attention, tolerance, recompute):
    model, _ = load_model(qwen_model, "cuda", dtype=dtype, attention=attention, micro_batch_tokens=500)
    if recompute:
        model.plan.budget.memory = 1
    responses = [Response(prompt, [3 + (7 * j + n) % 15 for j in range(n)]) for prompt in PROMPTS for n in (1, 9, 280)]
    model.plan.budget.logit_rows = 100
    backpropagate_logprobs(model, responses, 0.8)
    backpropagate_logprobs(model, [], 0.8)  # as on a rank with an empty partition
    lm = load_hf_model(qwen_model).cuda()
    for response in responses:
        grpo.token_logprobs(
            compute_hf_logits(lm, response) / 0.8, torch.tensor(response.tokens).cuda()
        ).sum().backward()
    for name, weight in lm.named_parameters():
        assert compute_relative_error(model.lm.get_parameter(name).grad, weight.grad) < 2 * tolerance, name


def test_sampling_frees_kv_cache(qwen_model):
    model, cfg = load_model(qwen_model, "cuda", dtype="auto", max_new_tokens=1500)
    model.stop_tokens = set(range(20))
    torch.cuda.reset_peak_memory_stats()
    sampling.sample(model, PROMPTS, 200, cfg)
    assert torch.cuda.memory_allocated() < torch.cuda.max_memory_allocated() / 4


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_training_on_gpu(small_run_flags, tmp_path, lora_rank):
    run_main(
        "corewarding_iii",
        *small_run_flags,
        "--lora-rank",
        lora_rank,
        "--device",
        "cuda",
        "--dtype",
        "auto",
        "--out",
        tmp_path,
    )
    first, last = read_metrics(tmp_path)[1], read_metrics(tmp_path)[-1]
    assert first["unanswered"] < 0.5 and first["kl"] < 1e-3 and last["grad_norm"] > 0


def test_divergence_is_detected_on_gpu(small_run_flags, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        run_main(
            "corewarding_ii",
            *small_run_flags,
            "--device",
            "cuda",
            "--dtype",
            "auto",
            "--lr",
            1e12,
            "--steps",
            1,
            "--out",
            tmp_path,
        )


@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_fsdp_over_nccl_resumes_in_one_process(small_run_flags, tmp_path, engine):
    flags = [*small_run_flags, "--engine", engine, "--device", "cuda", "--dtype", "auto", "--out", tmp_path]
    run_subprocess("corewarding_ii.py", *flags, ranks=min(2, torch.cuda.device_count()))
    sharded = load_final_weights(tmp_path)
    (tmp_path / "model").rename(tmp_path / "sharded")
    run_main("corewarding_ii", *flags)
    assert read_metrics(tmp_path)[-1]["grad_norm"] > 0
    assert all(torch.equal(weight, sharded[name]) for name, weight in load_final_weights(tmp_path).items())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("name", ["gemma2", "lfm2", "qwen3_5", "qwen3_moe"])
def test_stock_engine_logprobs(tmp_path, name, dtype, tolerance):
    model, cfg = load_model(save_family(tmp_path, name), "cuda", dtype=dtype, max_new_tokens=30, micro_batch_tokens=700)
    y, lm = sampling.sample(model, PROMPTS, 3, cfg), load_hf_model(tmp_path).cuda()
    expected = [
        grpo.token_logprobs(compute_hf_logits(lm, response), torch.tensor(response.tokens).cuda())
        for response in y.rows
    ]
    assert compute_relative_error(grpo.score_tokens(model, y, grpo.token_logprobs, 1), torch.cat(expected)) < tolerance


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "granitemoehybrid"])
def test_flash_path_with_windows_and_scaled_logits(tmp_path, name):
    model, cfg = load_model(save_family(tmp_path, name), "cuda", dtype="auto", engine="packed", max_new_tokens=30)
    y, lm = sampling.sample(model, PROMPTS, 3, cfg), load_hf_model(tmp_path).cuda()
    expected = torch.cat([grpo.token_logprobs(compute_hf_logits(lm, r), torch.tensor(r.tokens).cuda()) for r in y.rows])
    assert (grpo.score_tokens(model, y, grpo.token_logprobs, 1) - expected).abs().mean() < 0.05
    assert grpo.compute_sampler_error(y.rows, expected.detach()) < 0.05
