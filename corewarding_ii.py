"""Co-rewarding-II (Algorithm 2): the pseudo-label is the vote of a teacher, which is an exponential moving average
(EMA) of the policy.

    python corewarding_ii.py                                    # the toy
    python corewarding_ii.py --model HuggingFaceTB/SmolLM2-360M-Instruct
    torchrun --nproc-per-node 4 corewarding_ii.py --model Qwen/Qwen3-8B-Base --preset paper

Alpha follows the paper's text, 0.99 to 0.9999; Eq. 11 as printed would run from 0.9901 to 1.
"""

import math

import torch

from grpo import group_advantages, grpo_update
from rewards import majority_vote, match_reward
from rollouts import Groups
from sampling import sample
from scoring import validate


def ema_weight(k: int, steps: int, start: float, end: float) -> float:
    """Eq. 11: the EMA decay, alpha, at step k. It rises on a cosine schedule, so the teacher slows down."""
    return end - (end - start) * (1 + math.cos(math.pi * k / steps)) / 2


@torch.no_grad()
def ema_update(teacher: torch.nn.Module, policy: torch.nn.Module, alpha: float) -> None:
    """Eq. 11: teacher <- alpha * teacher + (1 - alpha) * policy.

    Keep the teacher in float32: bfloat16 would round this small update to zero.
    """
    for slow, fast in zip(teacher.parameters(), policy.parameters(), strict=True):
        slow.lerp_(fast, 1 - alpha)


def needs_label(y: Groups, k: int) -> list[bool]:
    """Whether a label can change each group's advantages. If all its answers are equal, they are 0 under any label.

    A skipped group has no votes and the label None, which gives rewards of 0, and those same advantages.
    """
    label_all = k % 10 == 1  # steps 1, 11, 21, ... label every group, to measure label_accuracy
    return [label_all or len(set(answers)) > 1 for answers in y.answers]


def main() -> None:
    from plumbing.flags import training_flags
    from plumbing.run import Run

    run = Run(training_flags("ii", __doc__, teacher=True), validate)
    cfg, policy, teacher = run.cfg, run.policy, run.reference  # the teacher starts as a copy of the policy
    for k, x in run.batches():
        # 1. Sample the policy: [B, G].
        y = sample(policy, x.original, cfg.group_size, cfg)
        # 2. Move the teacher a little toward the policy (Eq. 11).
        ema_update(teacher, policy, ema_weight(k, cfg.steps, cfg.alpha_start, cfg.alpha_end))
        # 3. Sample the teacher, where its label can matter.
        y_teacher = sample(teacher, x.original, cfg.teacher_votes, cfg, only=needs_label(y, k))
        # 4. Vote (Eq. 8).
        labels = [majority_vote(answers) for answers in y_teacher.answers]
        # 5. Reward the responses that match their label (Eq. 1), and compare them within each group (Eq. 10).
        rewards = match_reward(y.answers, labels)
        advantages = group_advantages(rewards)
        # 6. Update the policy, with the teacher as the KL reference (Eq. 9).
        stats = grpo_update(run, y, advantages)
        run.finish_step(y, labels, rewards, stats, y_teacher)


if __name__ == "__main__":
    main()
