"""The GPU code path on the CPU, with the kernel, CUDA graph capture and the compiler mocked."""

import weakref
from dataclasses import replace

import pytest
import torch
from conftest import compute_hf_logits, load_hf_model, load_model
from gradient import make_run, run_update
from model_families import PACKED_FAMILIES, save_family
from test_sampling import PROMPTS, sample_with_logits
from test_update import assert_gradients_close, compute_hf_gradient
from torch._subclasses.fake_tensor import FakeTensorMode

import grpo
import sampling
from plumbing.models import hardware
from plumbing.packed import attention, graphs, packing


def emulate_flash_attention(q, k, v, starts, max_lengths, scale, window, key_lengths=None):
    """Implement the variable-length kernel's documented behaviour, one segment at a time."""
    assert starts.dtype == torch.int32 and (key_lengths is None or key_lengths.dtype == torch.int32)
    outputs = []
    for i in range(starts.shape[1] - 1):
        keys = slice(starts[1, i], starts[1, i + 1] if key_lengths is None else starts[1, i] + key_lengths[i])
        segment = [x.transpose(0, 1) for x in (q[starts[0, i] : starts[0, i + 1]], k[keys], v[keys])]
        n, m = segment[0].shape[1], segment[1].shape[1]
        assert n <= max_lengths[0] and m <= max_lengths[1]
        mask = torch.ones(n, m, dtype=torch.bool).tril(m - n).triu(m - n + 1 - (window or m))
        output = torch.nn.functional.scaled_dot_product_attention(*segment, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def mock_flash(monkeypatch):
    monkeypatch.setattr(hardware, "has_flash", lambda device, dtype: True)
    monkeypatch.setattr(hardware, "require_compiler", lambda: None)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(graphs.GraphRunner, "capture_graph", lambda self, step: step)
    for module in (graphs, packing):
        monkeypatch.setattr(module, "compute_flash_attention", emulate_flash_attention)


@pytest.mark.parametrize("cache_tokens", [10**4, 300], ids=["large-cache", "preemption"])
def test_decoding_matches_transformers(mock_flash, random_model, cache_tokens):
    (model, cfg), lm = load_model(random_model, max_new_tokens=50), load_hf_model(random_model)
    model.stop_tokens, model.engine.cache_tokens = set(), cache_tokens
    for response, logits in sample_with_logits(model, PROMPTS, 2, cfg):
        torch.testing.assert_close(logits, compute_hf_logits(lm, response), atol=5e-5, rtol=0)


def test_cache_is_freed_when_compiler_retains_step(mock_flash, random_model, monkeypatch):
    retained_steps, tensors = [], []

    def attend(step, layer, *args, original=graphs.FlashStep.attend):
        retained_steps.append(step)
        tensors.extend(map(weakref.ref, step.memory[layer]))
        return original(step, layer, *args)

    monkeypatch.setattr(graphs.FlashStep, "attend", attend)
    model, cfg = load_model(random_model)
    sampling.sample(model, PROMPTS, 2, cfg)
    assert tensors and all(tensor() is None for tensor in tensors)


def test_gradient_matches_transformers(mock_flash, random_model):
    assert_gradients_close(run_update(make_run(random_model))[0], compute_hf_gradient(random_model))


def test_flash_kernel_accepts_arguments():
    with FakeTensorMode():
        q, k = (torch.empty(size, heads, 64, dtype=torch.bfloat16, device="meta") for size, heads in ((3, 8), (99, 2)))
        starts = torch.empty(2, 4, dtype=torch.int32, device="meta")
        assert attention.compute_flash_attention(q, k, k, starts, (1, 33), 0.125, 16, starts[0, :3]).shape == q.shape


@pytest.mark.parametrize("kernel", ["flash", "plain"])
@pytest.mark.parametrize("name", PACKED_FAMILIES)
def test_packed_family_matches_the_stock_engine(request, tmp_path, name, kernel):
    """On sequences longer than any window."""
    if kernel == "flash":
        request.getfixturevalue("mock_flash")
    directory, results = save_family(tmp_path, name), []
    for engine in ("packed", "stock"):
        run = make_run(directory, engine=engine, max_new_tokens=12, micro_batch_tokens=400)
        assert run.policy.plan.flash == (engine == "packed" and kernel == "flash")
        run.policy.stop_tokens, run.policy.plan.budget.logit_rows = set(), 64
        y = sampling.sample(run.policy, PROMPTS, 1, replace(run.cfg, temperature=0))
        logp = grpo.score_tokens(run.policy, y, grpo.token_logprobs, 0.7)
        results.append(([response.tokens for response in y.rows], logp, run_update(run)[0]))
    (tokens, logp, gradient), (stock_tokens, stock_logp, stock_gradient) = results
    assert tokens == stock_tokens
    torch.testing.assert_close(logp, stock_logp, atol=5e-5, rtol=0)
    assert_gradients_close(gradient, stock_gradient, 1e-3)
