"""The stock engine against `generate`, against the packed engine, and over two ranks."""

from types import SimpleNamespace

import pytest
import torch
from conftest import (
    compute_hf_logits,
    load_final_weights,
    load_hf_model,
    load_model,
    run_main,
    run_subprocess,
    save_model,
)
from gradient import GROUPS, make_run, run_update
from hypothesis import given
from hypothesis import strategies as st
from model_families import FAMILY_NAMES, LLAMA_TYPES, MULTIMODAL_FAMILIES, PACKED_FAMILIES, save_family
from safetensors.torch import load_file
from test_sampling import PROMPTS
from test_update import assert_gradients_close, compute_hf_gradient

import grpo
import stock
from plumbing.errors import InputError
from rollouts import Groups
from sampling import sample


@pytest.fixture(scope="module")
def families_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("families")
    for name in FAMILY_NAMES:
        save_family(directory / name, name)
    return directory


@pytest.mark.parametrize("model_type", LLAMA_TYPES)
def test_engines_agree_on_tokens_and_logprobs(tmp_path, model_type):
    save_model(tmp_path, model_type)
    results = []
    for engine in ("packed", "stock"):
        model, cfg = load_model(tmp_path, engine=engine, temperature=0, max_new_tokens=20, micro_batch_tokens=90)
        y = sample(model, PROMPTS, 2, cfg)
        results.append(
            ([response.tokens for response in y.rows], grpo.score_tokens(model, y, grpo.token_logprobs, 0.7))
        )
        assert model.plan.engine == engine
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_greedy_tokens_match_generate(families_directory, name):
    (model, cfg), lm = (
        load_model(families_directory / name, engine="stock", temperature=0, max_new_tokens=14),
        load_hf_model(families_directory / name),
    )
    model.stop_tokens = set()
    model.stop_tokens = {sample(model, PROMPTS[1:2], 1, cfg)[0][0].tokens[3]}  # so that some sequences finish early
    for [response, duplicate] in sample(model, PROMPTS, 2, cfg):
        ids = torch.tensor([response.prompt])
        options = {"do_sample": False, "max_new_tokens": 14, "eos_token_id": list(model.stop_tokens)}
        expected = lm.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert response.prompt + response.tokens == response.prompt + duplicate.tokens == expected[0].tolist()


def test_two_rank_gradient_matches_transformers(families_directory, tmp_path):
    run_subprocess("tests/gradient.py", families_directory, tmp_path / "gradients.pt", *FAMILY_NAMES, ranks=2)
    for name, actual in torch.load(tmp_path / "gradients.pt").items():
        assert_gradients_close(actual, compute_hf_gradient(families_directory / name), 1e-3)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_recomputed_gradient_matches_transformers(families_directory, name):
    run = make_run(families_directory / name)
    assert (run.policy.plan.engine == "packed") == (name in PACKED_FAMILIES)
    run.policy.plan.budget.memory = 1
    assert_gradients_close(run_update(run)[0], compute_hf_gradient(families_directory / name), 1e-3)


@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe", "lfm2", *MULTIMODAL_FAMILIES])
def test_export_contains_all_tensors(families_directory, small_run_flags, tmp_path, name, capsys):
    flags = ["--model", families_directory / name, "--steps", 1, "--dtype", "bfloat16", "--reward", "entropy"]
    flags += ["--lr", 0.05]  # so that each update survives rounding to bfloat16
    run_main("grpo", *small_run_flags, *flags, "--out", tmp_path)
    assert f"with the {'packed' if name in PACKED_FAMILIES else 'stock'} engine" in capsys.readouterr().out
    start, end = load_file(families_directory / name / "model.safetensors"), load_final_weights(tmp_path)
    changed_keys = {key for key in start if not torch.equal(start[key], end[key])}
    assert start.keys() == end.keys() and changed_keys == {
        key for key in start if not any(part in key for part in ("vis", "multi_modal"))
    }
    assert type(load_hf_model(tmp_path / "model")) is type(load_hf_model(families_directory / name))


def test_padding_sensitive_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match="of type bart, the stock engine fails its check"):
        load_model(save_model(tmp_path, "bart", decoder_layers=1, decoder_attention_heads=4, is_encoder_decoder=False))


@pytest.fixture(scope="module")
def stock_model(random_model):
    return stock.Model(load_hf_model(random_model))


@given(
    prompts=st.lists(st.lists(st.integers(0, 19), min_size=1, max_size=12), max_size=4),
    n=st.integers(1, 3), max_new_tokens=st.integers(1, 15), cache_tokens=st.integers(1, 150),
    micro_batch_tokens=st.integers(1, 60), max_num_seqs=st.integers(1, 12),
)  # fmt: skip
def test_token_limits_hold_and_preserve_logits(
    stock_model, prompts, n, max_new_tokens, cache_tokens, micro_batch_tokens, max_num_seqs
):
    stock_model.cache_tokens, stock_model.micro_batch_tokens, stock_model.max_num_seqs = (
        cache_tokens,
        micro_batch_tokens,
        max_num_seqs,
    )
    recorded_logits, masks, compute_next_logits = {}, [], stock.Decoder.compute_next_logits

    def record_logits(decoder):
        running, logits = decoder.running, compute_next_logits(decoder)
        assert len(running) == len(decoder.mask) <= max_num_seqs and (
            len(running) == 1 or decoder.mask.numel() <= cache_tokens
        )
        for response, values in zip(running, logits, strict=True):
            recorded_logits.setdefault(response, []).append(values)
        return logits

    torch.manual_seed(max_new_tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock.Decoder, "compute_next_logits", record_logits)
        y = sample(stock_model, prompts, n, SimpleNamespace(temperature=1, top_p=1, max_new_tokens=max_new_tokens))
    with stock_model.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[1])):
        scores = grpo.score_tokens(stock_model, y, lambda logits, _: logits[:, 3], 1)
    assert all(len(mask) == 1 or mask.numel() <= micro_batch_tokens for mask in masks)
    for response, response_scores in zip(y.rows, scores.split(y.lengths.tolist()) if y else [], strict=True):
        torch.testing.assert_close(
            torch.stack(recorded_logits[response]), compute_hf_logits(stock_model.lm, response), atol=5e-5, rtol=0
        )
        torch.testing.assert_close(
            response_scores, compute_hf_logits(stock_model.lm, response)[:, 3], atol=5e-5, rtol=0
        )


def test_transformers_model_prefills_each_prompt_once(boxed_answer_model):
    lm, shapes = load_hf_model(boxed_answer_model), []
    lm.register_forward_pre_hook(lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True)
    prompts = [[1, 3, 4, 13, 5, 6, 14], [1, 4, 4, 13, 5, 6, 14]]
    y = sample(lm, prompts, 4, SimpleNamespace(temperature=0, top_p=1, max_new_tokens=9))
    assert shapes[:2] == [(2, 7), (8, 1)] and all(
        response.stopped and response.answer in list("0123") for response in y.rows
    )


def test_inference_replica_is_not_overwritten_in_use(random_model):
    run = make_run(random_model, dtype="bfloat16")
    with run.policy.for_inference() as policy:
        before = [weight.clone() for weight in policy.parameters()]
        with pytest.raises(RuntimeError, match="in use"):
            grpo.score_tokens(run.reference, Groups(GROUPS), grpo.token_logprobs, 1)
        assert all(map(torch.equal, before, policy.parameters()))
    with run.reference.for_inference() as teacher:
        assert not any(map(torch.equal, before, teacher.parameters()))


def test_decode_text_skips_special_tokens(stock_model):
    assert stock_model.decode_text([1, 4, 0, 5]) == "12"


@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_backward_reaches_all_weights_and_padding_is_zero(random_model, engine):
    policy = make_run(random_model, engine=engine, micro_batch_tokens=90).policy
    policy.plan.budget.logit_rows = 2
    micro_batches = policy.split_micro_batches(Groups(GROUPS).rows)
    logp = policy.compute_logprobs(micro_batches[0], 1)
    logp.sum().backward()
    assert len(micro_batches) > 1 and (logp != 0).sum(1).tolist() == [len(each.tokens) for each in micro_batches[0]]
    assert all(weight.grad is not None for weight in policy.parameters())


@pytest.mark.parametrize("memory", [1e12, 1], ids=["saved", "recomputed"])
def test_reference_forward_preserves_policy_gradient(random_model, memory):
    gradients = []
    for interleave in (False, True):
        run = make_run(random_model, dtype="bfloat16")
        run.policy.plan.budget.memory = memory
        logp = run.policy.compute_logprobs(GROUPS[2], 1)
        if interleave:
            assert not run.reference.compute_logprobs(GROUPS[2], 1).requires_grad
        logp.sum().backward()
        gradients.append({name: weight.grad for name, weight in run.policy.named_parameters()})
    assert_gradients_close(*gradients, tolerance=0)


@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_response_logits_requires_no_grad(random_model, engine):
    policy = make_run(random_model, engine=engine).policy
    with pytest.raises(RuntimeError, match="loss_fn.*compute_logprobs"):
        next(policy.response_logits(GROUPS[0], 1))
    with torch.no_grad():
        spans, logits, tokens = zip(*policy.response_logits(GROUPS[0], 1), strict=True)
    assert spans == (slice(0, 1), slice(1, 3), slice(3, 6)) and tokens[2].tolist() == GROUPS[0][2].tokens
    torch.testing.assert_close(
        logits[2], compute_hf_logits(load_hf_model(random_model), GROUPS[0][2]), atol=5e-5, rtol=0
    )
