"""avg@k, pass@k and maj@k, for validation and for evaluate.py.

A question has a `prompt`, and may have a `gold` answer and a `start_vote`, the vote of the model before training.
"""

import math
import statistics
from collections import defaultdict
from typing import Any

import fsdp
from engine import Engine
from rewards import majority_vote, same_answer
from rollouts import Groups
from sampling import sample


def pass_at_k(n: int, correct_count: int, k: int) -> float:
    """The probability that k of n responses, drawn without replacement, include a correct one (Chen et al., 2021)."""
    return 1 - math.comb(n - correct_count, k) / math.comb(n, k)


def score_question(answers: list[str | None], gold: str) -> dict[str, float]:
    """One question's avg@n, maj@n and pass@k, for k = 2, 4, 8, ... and n."""
    n = len(answers)
    correct_count = sum(same_answer(answer, gold) for answer in answers)
    scores = {f"avg@{n}": correct_count / n, f"maj@{n}": float(same_answer(majority_vote(answers), gold))}
    for k in [2**power for power in range(1, n.bit_length())] + [n]:
        scores[f"pass@{k}"] = pass_at_k(n, correct_count, k)
    return scores


def average_scores(
    answers: list[list[str | None]], golds: list[str | None], questions: list[str] | None = None
) -> dict[str, float | None]:
    """Each score's mean and standard error over the questions that have a gold answer. A repeated one counts once."""
    duplicates = defaultdict(list)
    for question, group, gold in zip(questions or range(len(golds)), answers, golds, strict=True):
        if gold is not None:
            duplicates[question, gold].append(score_question(group, gold))
    unanswered = statistics.fmean(answer is None for group in answers for answer in group)
    scores: dict[str, float | None] = {"questions": len(duplicates), "unanswered": unanswered}
    for name in next(iter(duplicates.values()))[0] if duplicates else []:
        values = [statistics.fmean(row[name] for row in rows) for rows in duplicates.values()]
        scores[name] = statistics.fmean(values)
        scores[f"{name}_stderr"] = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return scores


def split_questions(model: Engine, questions: list[Any], cfg: Any, start: int = 0) -> list[slice]:
    """Split questions[start:] into parts that are sampled at once. evaluate.py saves after each part."""
    size = max(1, min(256, model.max_num_seqs // cfg.samples)) * fsdp.get_world_size()
    return [slice(i, i + size) for i in range(start, len(questions), size)]


def generate_responses(model: Engine, questions: list[Any], part: slice, cfg: Any) -> Groups:
    """Every rank samples its partition, and returns all the responses. The seed is the same at every step."""
    fsdp.seed_rank(cfg.seed, "evaluation", part.start)
    return Groups(
        fsdp.merge_partitions(
            sample(model, [q.prompt for q in fsdp.partition_by_rank(questions[part])], cfg.samples, cfg)
        )
    )


def generate_all_responses(model: Engine, questions: list[Any], cfg: Any) -> Groups:
    return Groups(
        group
        for part in split_questions(model, questions, cfg)
        for group in generate_responses(model, questions, part, cfg)
    )


def validate(model: Engine, questions: list[Any], cfg: Any) -> dict[str, Any]:
    """Accuracy where there is gold, and agreement with the start model's vote, which needs none.

    A healthy policy keeps the start model's votes that were right, so its agreement rises or holds. A collapsing one
    gives the same few answers to everything, so its agreement falls, while its reward stays high.
    """
    y, keys = generate_all_responses(model, questions, cfg), [q.key for q in questions]
    scores = average_scores(y.answers, [q.gold for q in questions], keys)
    agreement = average_scores(y.answers, [q.start_vote for q in questions], keys)
    return {
        "val_accuracy": scores.get(f"avg@{cfg.samples}"),
        "val_accuracy_stderr": scores.get(f"avg@{cfg.samples}_stderr"),
        "val_vote_accuracy": scores.get(f"maj@{cfg.samples}"),
        "val_pass": scores.get(f"pass@{cfg.samples}"),
        "val_unanswered": scores["unanswered"],
        "val_agreement": agreement.get(f"avg@{cfg.samples}"),
        "val_agreement_stderr": agreement.get(f"avg@{cfg.samples}_stderr"),
        "example": y[0],  # printed, and not logged
    }
