"""examples/loss_variants.py against each paper's formula, implemented directly on transformers.

As a script, under torchrun, this saves the variants' gradients for the two-rank test.
"""

import sys
from dataclasses import replace

import pytest
import torch
from conftest import compute_hf_logits, load_hf_model, read_metrics, run_main, run_subprocess
from gradient import GROUPS, make_run
from test_update import assert_gradients_close

import fsdp
import grpo
from examples.loss_variants import VARIANTS
from rollouts import Groups

# Three questions, so that two ranks get unequal partitions. Each group's longest response is truncated.
RESPONSE_GROUPS = [
    [replace(each, tokens=each.tokens[:40], stopped=len(each.tokens) not in (3, 9, 300)) for each in g]
    for g in GROUPS[:3]
]
REWARDS = torch.tensor([[1.0, 0, 0], [1, 1, 0], [0, 1, 1]])
BETA, LR, MAX_NEW_TOKENS = 0.3, 0.05, 64
FLAGS = {"updates_per_batch": 2, "max_new_tokens": MAX_NEW_TOKENS, "micro_batch_tokens": 70}


def compute_objective(variant, logps, old_logps, ref_logps):
    centered = REWARDS - REWARDS.mean(1, keepdim=True)
    advantages = centered if variant == "dr-grpo" else centered / (REWARDS.std(1, keepdim=True) + 1e-6)
    objectives = []
    for response, a, logp, old, ref in zip(
        Groups(RESPONSE_GROUPS).rows, advantages.flatten(), logps, old_logps, ref_logps, strict=True
    ):
        ratio, k3 = (logp - old).exp(), (ref - logp).exp() - (ref - logp) - 1
        low, high = {"dapo": (0.8, 1.28), "gspo": (1 - 3e-4, 1 + 4e-4)}.get(variant, (0.8, 1.2))
        clipped = ratio.prod() ** (1 / len(ratio)) if variant == "gspo" else ratio
        objective = torch.min(clipped * a, clipped.clamp(low, high) * a)
        if variant == "cispo":
            objective = ratio.clamp(max=5).detach() * a * logp
        if response.stopped or variant != "dapo":
            objectives.append(objective - BETA * k3 * (ratio if variant == "kl-corrected" else 1))
    if variant == "dr-grpo":
        return torch.cat(objectives).sum() / (len(objectives) * MAX_NEW_TOKENS)
    if variant in ("dapo", "cispo"):
        return torch.cat(objectives).mean()
    return torch.stack([objective.mean() for objective in objectives]).mean()


def compute_expected_gradient(directory, variant):
    """The gradient of the second pass, after one SGD step."""

    def compute_logprobs(lm):
        return [
            grpo.token_logprobs(compute_hf_logits(lm, each) / 0.7, torch.tensor(each.tokens))
            for each in Groups(RESPONSE_GROUPS).rows
        ]

    policy, reference = load_hf_model(directory), load_hf_model(directory).requires_grad_(False)
    for weight in reference.parameters():
        weight.mul_(0.9)
    with torch.no_grad():
        old_logps, ref_logps = compute_logprobs(policy), compute_logprobs(reference)
    optimizer = torch.optim.SGD(policy.parameters(), LR * (20 if variant == "dr-grpo" else 1))
    for _ in range(2):
        optimizer.zero_grad()
        logps = compute_logprobs(policy)
        (-compute_objective(variant, logps, old_logps, ref_logps)).backward()
        optimizer.step()
    assert (torch.cat(logps) - torch.cat(old_logps)).abs().max() > 0.3  # so that clipping is active
    return {name: weight.grad for name, weight in policy.named_parameters()}


def compute_actual_gradient(directory, variant, engine):
    run, gradient, indices = make_run(directory, engine=engine, **FLAGS), {}, fsdp.partition_by_rank([0, 1, 2])
    run.policy.plan.budget.logit_rows = 16  # the chunk size of a vocabulary of a million tokens
    run.optimizer = torch.optim.SGD(run.policy.parameters(), LR * (20 if variant == "dr-grpo" else 1))
    parameters = dict(run.policy.lm.named_parameters())
    run.optimizer.register_step_pre_hook(
        lambda *_: gradient.update({name: fsdp.gather_full_tensor(w.grad).clone() for name, w in parameters.items()})
    )
    y = Groups(RESPONSE_GROUPS[i] for i in indices)
    advantages, loss_fn, weights = VARIANTS[variant](y, REWARDS[indices], run.cfg)
    grpo.grpo_update(run, y, advantages, loss_fn=loss_fn, weights=weights)
    return gradient


@pytest.mark.parametrize("engine", ["packed", "stock"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_its_formula(random_model, variant, engine):
    assert_gradients_close(
        compute_actual_gradient(random_model, variant, engine), compute_expected_gradient(random_model, variant), 1e-3
    )


def test_variants_match_on_two_ranks_with_unequal_partitions(random_model, tmp_path):
    run_subprocess(__file__, random_model, tmp_path / "gradients.pt", ranks=2)
    gradients = torch.load(tmp_path / "gradients.pt")
    assert len(gradients) == 2 * len(VARIANTS)
    for (variant, _), gradient in gradients.items():
        assert_gradients_close(gradient, compute_expected_gradient(random_model, variant), 1e-3)


def test_script_trains_and_rejects_an_unknown_variant(small_run_flags, tmp_path):
    run_main("examples.loss_variants", *small_run_flags, "--variant", "gspo", "--kl-weight", 0, "--out", tmp_path)
    assert read_metrics(tmp_path)[1]["grad_norm"] > 0 and read_metrics(tmp_path)[1]["clipped"] is None
    with pytest.raises(SystemExit, match="unknown --variant 'ppo'"):
        run_main("examples.loss_variants", *small_run_flags, "--variant", "ppo")


if __name__ == "__main__":
    cases = [(variant, engine) for variant in VARIANTS for engine in ("packed", "stock")]
    results = {case: compute_actual_gradient(sys.argv[1], *case) for case in cases}
    if fsdp.get_rank() == 0:
        torch.save(results, sys.argv[2])
