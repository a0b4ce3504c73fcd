"""The sampler against transformers, and its stop conditions."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import compute_hf_logits, load_hf_model, load_model, save_model
from hypothesis import given
from hypothesis import strategies as st
from model_families import LLAMA_TYPES

from plumbing.packed import attention, onednn, plain_cache
from plumbing.packed.scheduler import Scheduler
from rollouts import Response
from sampling import sample, sample_next_token

PROMPTS = [[1], [1, 4, 5], [1, 4, 5], [1, 4, 2, 6, 7, 8, 9, 2, 3], [5] * 40]


def sample_with_logits(model, prompts, n, cfg):
    """Return each response with the logits from which its tokens were sampled."""
    recorded_logits, compute_next_logits = {}, Scheduler.compute_next_logits

    def record_logits(scheduler):
        logits = compute_next_logits(scheduler)
        for response, values in zip(scheduler.running, logits.clone(), strict=True):
            recorded_logits.setdefault(response, []).append(values)
        return logits

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "compute_next_logits", record_logits)
        return [(response, torch.stack(recorded_logits[response])) for response in sample(model, prompts, n, cfg).rows]


@pytest.mark.parametrize("model_type", LLAMA_TYPES)
def test_sampler_logits_match_transformers(tmp_path, model_type):
    model, cfg = load_model(save_model(tmp_path, model_type), max_new_tokens=50)
    model.stop_tokens = {2} if model_type == "llama" else set()
    lm, responses = load_hf_model(tmp_path), sample_with_logits(model, PROMPTS, 4, cfg)
    assert max(len(response.tokens) for response, _ in responses) > 33  # exceeds the initial cache slot
    for response, logits in responses:
        torch.testing.assert_close(logits, compute_hf_logits(lm, response), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_prepacked_logits_match_transformers(tmp_path, dtype, tolerance):
    directory = save_model(tmp_path, "qwen2", hidden_size=320, intermediate_size=320, initializer_range=0.03)
    model, cfg = load_model(directory, dtype=dtype)
    lm = load_hf_model(directory)
    for response, logits in sample_with_logits(model, PROMPTS, 2, cfg):
        torch.testing.assert_close(logits.float(), compute_hf_logits(lm, response), atol=tolerance, rtol=0)
    assert model.lm.model.rotary_emb.inv_freq.dtype == torch.float32


def test_no_prepacking_under_memory_pressure(tmp_path, monkeypatch):
    model, cfg = load_model(save_model(tmp_path, hidden_size=320, intermediate_size=320))
    model.plan.budget.memory = 10**6
    monkeypatch.setattr(onednn, "apply_prepacked_linear", lambda *_: pytest.fail("the weights were copied"))
    assert len(sample(model, PROMPTS, 1, cfg)) == len(PROMPTS)


@pytest.fixture(scope="module")
def model_pair(random_model):
    return *load_model(random_model), load_hf_model(random_model)


@given(
    prompts=st.lists(st.lists(st.integers(0, 19), min_size=1, max_size=20), max_size=4),
    n=st.integers(1, 3), max_new_tokens=st.integers(1, 45), cache_tokens=st.integers(1, 200),
    micro_batch_tokens=st.integers(1, 60), max_num_seqs=st.integers(1, 12), query_block=st.integers(1, 30),
)  # fmt: skip
def test_logits_are_independent_of_token_limits(
    model_pair, prompts, n, max_new_tokens, cache_tokens, micro_batch_tokens, max_num_seqs, query_block
):
    model, cfg, lm = model_pair
    model.engine.micro_batch_tokens, model.engine.max_num_seqs, model.engine.cache_tokens = (
        micro_batch_tokens,
        max_num_seqs,
        cache_tokens,
    )
    torch.manual_seed(max_new_tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "QUERY_BLOCK", query_block)
        responses = sample_with_logits(model, prompts, n, replace(cfg, max_new_tokens=max_new_tokens))
    assert [response.prompt for response, _ in responses] == [prompt for prompt in prompts for _ in range(n)]
    for response, logits in responses:
        assert 2 not in response.tokens[:-1] and response.stopped == (response.tokens[-1] == 2)
        assert len(response.tokens) <= max_new_tokens if response.stopped else len(response.tokens) == max_new_tokens
        torch.testing.assert_close(logits, compute_hf_logits(lm, response), atol=5e-5, rtol=0)


def test_preemption_preserves_greedy_output(random_model, monkeypatch):
    model, cfg = load_model(random_model, temperature=0, max_new_tokens=70)
    model.stop_tokens = set()
    model.engine.cache_tokens = 160
    resumed, prefill = [], Scheduler.prefill
    monkeypatch.setattr(
        Scheduler,
        "prefill",
        lambda scheduler, responses: (resumed.extend(r for r in responses if r.tokens), prefill(scheduler, responses)),
    )
    lm = load_hf_model(random_model)
    lm.generation_config.eos_token_id = None
    for [response] in sample(model, PROMPTS, 1, cfg):
        expected = lm.generate(torch.tensor([response.prompt]), do_sample=False, max_new_tokens=70)
        assert response.prompt + response.tokens == expected[0].tolist()
    assert resumed


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0, 0.6, 0.3]), (0.5, 1, [1 / 46, 0, 36 / 46, 9 / 46]), (1, 0.8, [0, 0, 2 / 3, 1 / 3]),
     (1, 0.5, [0, 0, 1, 0]), (0, 1, [0, 0, 1, 0])],
)  # fmt: skip
@pytest.mark.parametrize("vocab_size", [4, 3000])
def test_sampled_token_distribution(temperature, top_p, expected, vocab_size):
    torch.manual_seed(0)
    indices = torch.tensor([0, 1, vocab_size // 2, vocab_size - 1])
    logits = torch.full((vocab_size,), -torch.inf).index_copy(0, indices, torch.tensor([0.1, 0, 0.6, 0.3]).log())
    counts = sample_next_token(logits.expand(5000, -1), temperature, top_p)[0].bincount(minlength=vocab_size)[indices]
    assert counts.sum() == 5000 and (counts / 5000).tolist() == pytest.approx(expected, abs=0.025)
    assert [count == 0 for count in counts] == [p == 0 for p in expected]


def edit_generation_config(directory, **overrides):
    path = Path(directory) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def test_all_declared_stop_tokens_apply(tmp_path):
    edit_generation_config(save_model(tmp_path, eos_token_id=5), eos_token_id=[6, 7])
    model, cfg = load_model(tmp_path, max_new_tokens=200, temperature=5)
    responses = sample(model, PROMPTS, 20, cfg).rows
    assert {response.tokens[-1] for response in responses} == {2, 5, 6, 7}
    assert all(response.stopped and not {2, 5, 6, 7} & set(response.tokens[:-1]) for response in responses)


def test_generation_config_does_not_affect_sampling(tmp_path):
    def sample_tokens():
        model, cfg = load_model(tmp_path)
        torch.manual_seed(0)
        return [response.tokens for response in sample(model, PROMPTS, 4, cfg).rows]

    save_model(tmp_path)
    before = sample_tokens()
    edit_generation_config(tmp_path, do_sample=True, top_k=1, repetition_penalty=2.0, temperature=0.1)
    assert sample_tokens() == before


def test_padded_vocabulary_is_never_sampled(tmp_path):
    model, cfg = load_model(save_model(tmp_path, vocab_size=64))
    model.lm.lm_head.weight.data[20:] *= 100
    assert max(max(response.tokens) for response in sample(model, PROMPTS, 8, cfg).rows) < 20


def test_text_excludes_only_stop_token(random_model):
    model, cfg = load_model(random_model, max_new_tokens=4, temperature=5)
    model.stop_tokens = {5, 6, 7}  # digits, which decoding does not skip
    torch.manual_seed(0)
    responses = sample(model, PROMPTS, 8, cfg).rows
    assert {response.stopped for response in responses} == {True, False}
    assert all(
        response.text == model.decode_text([token for token in response.tokens if token not in (5, 6, 7)])
        for response in responses
    )


def test_nan_logits_give_valid_token():
    assert sample_next_token(torch.full((2, 5), torch.nan), 1)[0].max() < 5


def test_only_mask_selects_prompts(model_pair):
    model, cfg, _ = model_pair
    assert list(map(len, sample(model, [[1], [1, 3], [1, 4]], 2, cfg, only=[True, False, True]))) == [2, 0, 2]


@pytest.mark.parametrize("cache_tokens", [10**4, 150], ids=["large-cache", "preemption"])
def test_common_prefix_is_cached_once(tmp_path, monkeypatch, cache_tokens):
    monkeypatch.setattr(plain_cache, "MIN_SAVED_TOKENS", 1)
    (model, cfg), lm = (
        load_model(save_model(tmp_path, "mistral", sliding_window=50), max_new_tokens=40),
        load_hf_model(tmp_path),
    )
    model.stop_tokens, model.engine.cache_tokens = set(), cache_tokens
    prefix = [3 + i % 11 for i in range(45)]
    with torch.no_grad(), model.create_decoder([Response(prefix + prompt) for prompt in PROMPTS[:4]], 1) as decoder:
        assert len(decoder.schedule()) == 4 and decoder.cache.shape.token_count < 2 * len(prefix)
    for response, logits in sample_with_logits(model, [prefix + prompt for prompt in PROMPTS[:4]], 2, cfg):
        torch.testing.assert_close(logits, compute_hf_logits(lm, response), atol=5e-5, rtol=0)
