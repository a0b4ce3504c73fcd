"""Reward functions: label match (Eq. 1) with majority voting (Eq. 8), two confidence rewards, and two controls.

Shapes, in every file: B questions, G responses per question, T concatenated tokens, V tokens in the vocabulary.
"""

import torch
from torch import Tensor

from plumbing.grader import count_matches, extract_answer, same_answer

__all__ = ["extract_answer", "same_answer"]  # re-exported from the grader
__all__ += ["format_reward", "majority_vote", "match_reward", "negative_entropy", "random_reward", "self_certainty"]


def match_reward(answers: list[list[str | None]], labels: list[str | None]) -> Tensor:
    """Eq. 1: 1 where a response's answer has the value of its group's label. [B, G], [B] -> [B, G].

    A missing answer or label matches nothing.
    """
    matches = [[same_answer(a, label) for a in group] for group, label in zip(answers, labels, strict=True)]
    return stack_rewards(matches)


def majority_vote(answers: list[str | None]) -> str | None:
    """Eq. 8: the label that most of one group's answers match. The first seen wins a tie; no answers give None."""
    votes = [answer for answer in answers if answer]
    counts = count_matches(votes)  # ["0.5", "3", "1/2"] -> {"0.5": 2, "3": 1}
    return max(counts, key=lambda label: counts[label], default=None)


def negative_entropy(logits: Tensor) -> Tensor:
    """Minus the entropy of each next-token distribution. [T, V] -> [T]."""
    logp = logits.float().log_softmax(-1)
    return (logp.exp() * logp).sum(-1)


def self_certainty(logits: Tensor) -> Tensor:
    """KL(uniform || next-token distribution), plus the constant log V. [T, V] -> [T]."""
    logits = logits.float()
    return logits.logsumexp(-1) - logits.mean(-1)


def format_reward(answers: list[list[str | None]]) -> Tensor:
    """A control: 1 for any extracted answer. A method that gains no more than this has taught only the format."""
    return stack_rewards([[answer is not None for answer in group] for group in answers])


def random_reward(answers: list[list[str | None]]) -> Tensor:
    """A control: a Bernoulli(0.5) reward for each response. Any change in accuracy comes from the updates alone."""
    return stack_rewards([[bool(torch.randint(2, ())) for _ in group] for group in answers])


def stack_rewards(groups: list[list[bool]]) -> Tensor:
    """Convert binary rewards to a [B, G] tensor. A group that was skipped in sampling is empty, and gets zeros."""
    group_size = max([1, *map(len, groups)])
    return torch.tensor([group or [False] * group_size for group in groups], dtype=torch.float32)
