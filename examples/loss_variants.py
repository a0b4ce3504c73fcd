"""Co-rewarding-II with the loss of a later paper. Copy this file to try a loss of your own.

    python examples/loss_variants.py --variant dr-grpo|dapo|gspo|cispo|kl-corrected

Each variant returns the advantages, `loss_fn` and `weights` for `grpo_update`. All keep II's KL term, with the teacher
as the reference; --kl-weight 0 removes it, as the first four papers do. The clips act only from the second pass over a
batch, so add --updates-per-batch 2.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # the lessons are in the parent directory

import fsdp
from corewarding_ii import ema_update, ema_weight, needs_label
from grpo import LossFunction, group_advantages, grpo_loss, grpo_update, kl_estimate
from rewards import majority_vote, match_reward
from rollouts import Groups
from sampling import sample
from scoring import validate

Variant = tuple[Tensor, LossFunction, Tensor | None]  # weights of None are Eq. 4's


def compute_ratio(logp: Tensor, old_logp: Tensor) -> Tensor:
    return (logp - old_logp).clamp(-20, 20).exp()


def compute_surrogate(ratio: Tensor, advantage: Tensor, eps_low: float, eps_high: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - eps_low, 1 + eps_high) * advantage)


def compute_token_mean_weights(y: Groups, included: Tensor) -> Tensor:
    """1 / (the average rank's count of included tokens), and 0 for the other responses. [B * G] -> [B * G]."""
    count = fsdp.all_reduce_mean((included * y.lengths).sum())
    return included / count if count else torch.zeros(len(included))


def build_dr_grpo(y: Groups, rewards: Tensor, cfg: Any) -> Variant:
    """Dr. GRPO (Liu et al., arXiv 2503.20783): divide neither by the group's deviation nor by the response's length."""

    def loss_fn(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
        return grpo_loss(logp, old_logp, ref_logp, advantage, cfg.kl_weight, cfg.clip)

    response_count = fsdp.all_reduce_mean(torch.tensor(len(y.rows)))
    weights = torch.ones_like(rewards) / (response_count * cfg.max_new_tokens)
    return rewards - rewards.mean(-1, keepdim=True), loss_fn, weights


def build_dapo(y: Groups, rewards: Tensor, cfg: Any) -> Variant:
    """DAPO (Yu et al., arXiv 2503.14476): a higher upper clip, a mean over tokens, and truncated responses masked.

    Its dynamic sampling and its length penalty are not parts of the loss, and are left out.
    """

    def loss_fn(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
        surrogate = compute_surrogate(compute_ratio(logp, old_logp), advantage, eps_low=0.2, eps_high=0.28)
        return cfg.kl_weight * kl_estimate(logp, ref_logp) - surrogate

    stopped = torch.tensor([response.stopped for response in y.rows])
    return group_advantages(rewards), loss_fn, compute_token_mean_weights(y, stopped)


def build_gspo(y: Groups, rewards: Tensor, cfg: Any) -> Variant:
    """GSPO (Zheng et al., arXiv 2507.18071): clip one ratio for each response, the geometric mean of its tokens'."""

    def loss_fn(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
        mean_logp, mean_old_logp = (
            (x * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True) for x in (logp, old_logp)
        )
        surrogate = compute_surrogate(compute_ratio(mean_logp, mean_old_logp), advantage, eps_low=3e-4, eps_high=4e-4)
        return cfg.kl_weight * kl_estimate(logp, ref_logp) - surrogate

    return group_advantages(rewards), loss_fn, None


def build_cispo(y: Groups, rewards: Tensor, cfg: Any) -> Variant:
    """CISPO (MiniMax, arXiv 2506.13585): cap the importance weight and detach it, so every token keeps a gradient."""

    def loss_fn(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
        importance_weight = compute_ratio(logp, old_logp).clamp(max=5.0).detach()  # the cap that TRL suggests
        return cfg.kl_weight * kl_estimate(logp, ref_logp) - importance_weight * advantage * logp

    return group_advantages(rewards), loss_fn, compute_token_mean_weights(y, torch.ones(len(y.rows)))


def build_kl_corrected(y: Groups, rewards: Tensor, cfg: Any) -> Variant:
    """DeepSeek-V3.2 (arXiv 2512.02556): multiply k3 by the importance ratio.

    Plain k3 has the value of KL(policy || reference), but the expected gradient of KL(reference || policy).
    """

    def loss_fn(logp: Tensor, old_logp: Tensor, ref_logp: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
        ratio = compute_ratio(logp, old_logp)
        surrogate = compute_surrogate(ratio, advantage, cfg.clip, cfg.clip)
        return cfg.kl_weight * ratio * kl_estimate(logp, ref_logp) - surrogate

    return group_advantages(rewards), loss_fn, None


VARIANTS = {
    "dr-grpo": build_dr_grpo,
    "dapo": build_dapo,
    "gspo": build_gspo,
    "cispo": build_cispo,
    "kl-corrected": build_kl_corrected,
}


def main() -> None:
    from plumbing.flags import training_flags
    from plumbing.run import Run

    flags: Any = training_flags("loss-variant", __doc__, teacher=True, variant="dr-grpo")
    if flags.variant not in VARIANTS:
        raise SystemExit(f"error: unknown --variant {flags.variant!r}; choose from {', '.join(VARIANTS)}")
    run = Run(flags, validate)
    cfg, policy, teacher = run.cfg, run.policy, run.reference
    for k, x in run.batches():
        y = sample(policy, x.original, cfg.group_size, cfg)
        ema_update(teacher, policy, ema_weight(k, cfg.steps, cfg.alpha_start, cfg.alpha_end))
        y_teacher = sample(teacher, x.original, cfg.teacher_votes, cfg, only=needs_label(y, k))
        labels = [majority_vote(answers) for answers in y_teacher.answers]
        rewards = match_reward(y.answers, labels)
        advantages, loss_fn, weights = VARIANTS[flags.variant](y, rewards, cfg)
        stats = grpo_update(run, y, advantages, loss_fn=loss_fn, weights=weights)
        run.finish_step(y, labels, rewards, stats, y_teacher)


if __name__ == "__main__":
    main()
