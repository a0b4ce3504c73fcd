"""The metrics of a training step. Only here and in validation are answers compared with gold."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import fsdp
from plumbing.data import Question
from plumbing.grader import canonicalize, same_answer
from rewards import majority_vote
from rollouts import Groups, Response

Labels = list[str | None] | None  # None where a reward uses no labels


def compute_group_metrics(
    group: list[Response], rewards: list[float], vote: str | None, gold: str | None
) -> dict[str, float]:
    return {
        "reward": fmean(rewards),
        "no_spread": min(rewards) == max(rewards),
        "response_length": fmean(len(response.tokens) for response in group),
        "truncated": fmean(not response.stopped for response in group),
        "unanswered": fmean(response.answer is None for response in group),
        "vote_agreement": fmean(same_answer(response.answer, vote) for response in group),
    } | ({"accuracy": fmean(same_answer(response.answer, gold) for response in group)} if gold else {})


def average_metrics(rows: list[dict[str, float]]) -> dict[str, float]:
    """Each metric's mean over the rows in which it is a number, or NaN if there is none."""
    values = defaultdict(list)
    for name, value in chain.from_iterable(row.items() for row in rows):
        values[name].append(value)
    return {name: fmean([x for x in series if not math.isnan(x)] or series) for name, series in values.items()}


def compute_step_metrics(
    y: Groups, labels: Labels, rewards: Tensor, questions: list[Question], teacher: Groups | None = None
) -> dict[str, Any]:
    """Means over the groups of all ranks. With two views, `y` has two groups for each of `questions`."""
    groups, label_values = [], list[Hashable]()
    skipped = teacher is not None and not all(teacher)
    for i, (answers, group_rewards) in enumerate(zip(y.answers, rewards.tolist(), strict=True)):
        gold, vote, label = questions[i % len(questions)].gold, majority_vote(answers), labels[i] if labels else None
        groups.append(compute_group_metrics(y[i], group_rewards, vote, gold))
        if labels:
            groups[-1]["label_coverage"] = label is not None
        if labels and gold:  # an abstention is neither right nor wrong
            groups[-1]["label_accuracy"] = math.nan if label is None else same_answer(label, gold)
        # Without a label, the group's own vote shows the same collapse.
        if answer := label if labels and (label or not skipped) else vote:
            label_values.append(canonicalize(answer))

    partitions = fsdp.all_gather(
        (groups, label_values, [each.answer for each in y.rows], y.lengths.tolist(), [skipped])
    )
    groups, label_values, answers, lengths, skips = (list(chain(*lists)) for lists in zip(*partitions, strict=True))
    means = average_metrics(groups)
    if any(skips):  # a mean over the labelled groups would be biased toward hard questions
        means |= dict.fromkeys(means.keys() & {"reward", "label_accuracy", "label_coverage"}, math.nan)
    return {
        "sampled_tokens": sum(lengths),
        **({} if teacher is None else {"teacher_tokens": sum(fsdp.all_gather(int(teacher.lengths.sum())))}),
        **means,
        "commonest_label": max(Counter(label_values).values(), default=0) / len(groups),
        "answer_diversity": len({canonicalize(answer) for answer in answers if answer}) / len(answers),
    }


def average_stats(stats: dict[str, Any]) -> dict[str, float]:
    """The update's metrics and a script's own, each as its mean over the ranks that have it."""
    means = {name: float(torch.as_tensor(value, dtype=torch.float64).detach().mean()) for name, value in stats.items()}
    return average_metrics(fsdp.all_gather(means))
