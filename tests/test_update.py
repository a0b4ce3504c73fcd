"""The packed update against Eq. 4 implemented directly on transformers, at several world sizes."""

import weakref

import pytest
import torch
from conftest import compute_hf_logits, load_hf_model, run_subprocess, save_model
from gradient import ADVANTAGES, GROUPS, make_run, run_update
from model_families import LLAMA_TYPES

import grpo
from plumbing.packed.packing import PackedBatch
from rewards import negative_entropy
from rollouts import Groups


def compute_hf_gradient(directory, loss_mean="response", policy=None):
    policy, old, reference = (
        policy or load_hf_model(directory),
        load_hf_model(directory),
        load_hf_model(directory).requires_grad_(False),
    )
    for weight in reference.parameters():
        weight.mul_(0.9)
    for view in ([0, 1], [2, 3]):
        objectives = []
        for response, advantage in (pair for i in view for pair in zip(GROUPS[i], ADVANTAGES[i], strict=True)):
            logp, old_logp, ref = (
                (compute_hf_logits(lm, response) / 0.7).log_softmax(-1)[range(len(response.tokens)), response.tokens]
                for lm in (policy, old, reference)
            )
            ratio = (logp - old_logp.detach()).exp()
            surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            objectives.append(surrogate - 0.3 * ((ref - logp).exp() - (ref - logp) - 1))
        means = [objective.mean()[None] for objective in objectives]
        (-torch.cat(means if loss_mean == "response" else objectives).mean()).backward()
    return {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}


def assert_gradients_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("engine", ["packed", "stock"])
@pytest.mark.parametrize("model_type", LLAMA_TYPES)
def test_gradient_for_every_model_type(tmp_path, model_type, engine):
    run = make_run(
        save_model(tmp_path, model_type, num_hidden_layers=4 if model_type == "smollm3" else 2), engine=engine
    )
    assert_gradients_close(run_update(run)[0], compute_hf_gradient(tmp_path))


@pytest.mark.parametrize("loss_mean", ["response", "token"])
@pytest.mark.parametrize(
    ("micro_batch_tokens", "logit_rows", "memory"), [(1, 3, 1e12), (100, 64, 1), (10**4, 10**4, 1e12)]
)
def test_gradient_is_independent_of_micro_batching(random_model, loss_mean, micro_batch_tokens, logit_rows, memory):
    run = make_run(random_model, loss_mean=loss_mean, micro_batch_tokens=micro_batch_tokens)
    run.policy.plan.budget.logit_rows, run.policy.plan.budget.memory = logit_rows, memory
    calls = []
    run.policy.lm.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_gradients_close(run_update(run)[0], compute_hf_gradient(random_model, loss_mean))
    assert (len(calls) == len(run.policy.split_micro_batches(Groups(GROUPS).rows))) == (memory > 1)  # else recomputed


def test_finished_micro_batches_are_freed(random_model, monkeypatch):
    attend, referenced_batches, counts = PackedBatch.attend, weakref.WeakSet(), []

    def attend_and_count(batch, *args):
        referenced_batches.add(batch)
        counts.append(len(referenced_batches))
        return attend(batch, *args)

    run = make_run(random_model, micro_batch_tokens=1)
    monkeypatch.setattr(PackedBatch, "attend", attend_and_count)
    run_update(run)
    assert len(counts) > 20 and max(counts) <= 2


@pytest.mark.parametrize("ranks", [2, 3])
def test_gradient_with_tied_weights_and_idle_rank(tmp_path, ranks):
    directory = save_model(tmp_path, tie_word_embeddings=True)
    run_subprocess("tests/gradient.py", directory, tmp_path / "gradients.pt", ranks=ranks)
    gradients = torch.load(tmp_path / "gradients.pt")
    assert_gradients_close(gradients["response"], compute_hf_gradient(directory))
    assert_gradients_close(gradients["stock"], compute_hf_gradient(directory))
    assert_gradients_close(gradients["token"], compute_hf_gradient(directory, "token"))
    assert_gradients_close(gradients["bfloat16"], compute_hf_gradient(directory), 0.15)


def test_logits_are_chunked_and_response_only(tmp_path):
    run, shapes = make_run(save_model(tmp_path, vocab_size=150_000, hidden_size=8)), []
    for model in (run.policy, run.reference):
        model.engine.vocab_size = 150_000
        model.lm.lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(len(output)))
    gradient, _ = run_update(run)
    assert max(shapes) * 150_000 <= 2**24 and sum(shapes) == 2 * Groups(GROUPS).lengths.sum()
    assert_gradients_close(gradient, compute_hf_gradient(tmp_path), 1e-3)


def test_bfloat16_model_has_float32_master_weights(tmp_path):
    load_hf_model(save_model(tmp_path)).bfloat16().save_pretrained(tmp_path)
    run = make_run(tmp_path, dtype="bfloat16", lr=1e-6)
    weight = run.policy.lm.model.layers[0].mlp.up_proj.weight
    before = weight.clone()
    assert_gradients_close(run_update(run)[0], compute_hf_gradient(tmp_path), 0.15)
    tensors = [*run.reference.parameters(), *run.policy.parameters(), *run.optimizer.state[weight].values()]
    assert {tensor.dtype for tensor in tensors} == {torch.float32} and (weight != before).float().mean() > 0.99


def test_nan_gradient_skips_optimizer_step(random_model):
    run = make_run(random_model, lr=1e-2)
    run_update(run)
    tensors = [*run.policy.parameters(), *(t for state in run.optimizer.state.values() for t in state.values())]
    before = [tensor.clone() for tensor in tensors]
    hook = tensors[3].register_hook(lambda gradient: gradient * torch.nan)
    assert run_update(run)[0] == {} and all(map(torch.equal, tensors, before))
    hook.remove()
    assert all(gradient.isfinite().all() for gradient in run_update(run)[0].values())
    assert not torch.equal(tensors[3], before[3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_clipping_starts_at_second_pass(random_model, dtype):
    assert run_update(make_run(random_model, lr=1e-2, dtype=dtype))[1]["clipped"] == 0
    assert run_update(make_run(random_model, lr=1e-2, dtype=dtype, updates_per_batch=2))[1]["clipped"] > 0.2


def test_second_pass_uses_old_policy(random_model):
    run = make_run(random_model, lr=1e-2, weight_decay=0, updates_per_batch=2)
    updated_policy = load_hf_model(random_model)
    for name, gradient in compute_hf_gradient(random_model).items():
        updated_policy.get_parameter(name).grad = gradient
    torch.optim.Adam(updated_policy.parameters(), 1e-2).step()
    updated_policy.zero_grad()
    assert_gradients_close(run_update(run)[0], compute_hf_gradient(random_model, policy=updated_policy), 1e-2)


def test_gradient_norm_is_clipped(random_model):
    gradient, stats = run_update(make_run(random_model, max_grad_norm=0.01))
    norms = [
        torch.nn.utils.get_total_norm(list(gradients.values()))
        for gradients in (gradient, compute_hf_gradient(random_model))
    ]
    assert norms == pytest.approx([0.01, stats["grad_norm"]], rel=1e-3) and stats["grad_norm"] > 0.1


def test_kl_and_entropy_are_pre_update_token_means(random_model):
    run, y = make_run(random_model, lr=1e-2, updates_per_batch=2), Groups(GROUPS)
    logp, ref = (grpo.score_tokens(model, y, grpo.token_logprobs, 0.7) for model in (run.policy, run.reference))
    stats = run_update(run)[1]
    assert [stats["kl"], stats["entropy"]] == pytest.approx(
        [grpo.kl_estimate(logp, ref).mean().item(), -logp.mean().item()], rel=1e-4
    )


def test_confidence_reward_is_response_mean(random_model):
    lm, policy = load_hf_model(random_model), make_run(random_model, micro_batch_tokens=60).policy
    expected = torch.tensor(
        [
            [negative_entropy(compute_hf_logits(lm, response) / 0.7).mean().item() for response in group]
            for group in GROUPS
        ]
    )
    torch.testing.assert_close(grpo.compute_confidence_reward(policy, Groups(GROUPS), negative_entropy, 0.7), expected)


@pytest.mark.parametrize("loss_mean", ["response", "token"])
@pytest.mark.parametrize("engine", ["packed", "stock"])
@pytest.mark.parametrize("nonzero_mask", [[1, 0, 1, 0], [0, 0, 0, 0]])
def test_zero_advantages_are_skipped_without_kl(random_model, monkeypatch, engine, loss_mean, nonzero_mask):
    monkeypatch.setattr("gradient.ADVANTAGES", ADVANTAGES * torch.tensor(nonzero_mask)[:, None])
    expected, _ = run_update(make_run(random_model, engine=engine, loss_mean=loss_mean, kl_weight=1e-30))
    run, processed = make_run(random_model, engine=engine, loss_mean=loss_mean, kl_weight=0), []
    run.reference, split_micro_batches = None, run.policy.split_micro_batches
    run.policy.split_micro_batches = lambda responses: processed.extend(responses) or split_micro_batches(responses)
    assert_gradients_close(run_update(run)[0], expected)
    assert len(processed) == 5 * any(nonzero_mask)
