"""A run's validations: the start model's votes, the metrics, and the warning about a collapse."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plumbing import distributed
from plumbing.console import print_rank_zero
from plumbing.data import Question
from plumbing.flags import Config
from plumbing.models.managed import ManagedModel
from plumbing.progress import format_duration
from plumbing.storage import files
from plumbing.training.model_selection import ModelSelector, Row, get_series
from rewards import majority_vote
from rollouts import Response
from scoring import generate_responses, split_questions

ValidateFunction = Callable[[ManagedModel, list[Question], Config], dict[str, Any]]


def print_time_estimate(subject: str, seconds: float, cfg: Config) -> None:
    message = f"{subject} will take about {format_duration(seconds)}."
    if seconds > 86400 and cfg.preset == "paper":
        message += " --preset one-gpu and --preset laptop are far smaller; Ctrl-C stops this."
    print_rank_zero(message)


def print_example(step: int, question: Question, group: list[Response]) -> None:
    def shorten_text(text: str, width: int) -> str:
        text = " ".join(text.split())
        return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"

    answers = " | ".join(shorten_text(response.answer or "-", 20) for response in group[:8])
    print_rank_zero(
        f"Step {step}: {shorten_text(question.text, 120)}\n  one response: {shorten_text(group[0].text, 160)}\n"
        f"  answers: {answers}" + (f"  (gold: {question.gold})" if question.gold else "")
    )


class Validator:
    def __init__(
        self, validate: ValidateFunction, policy: ManagedModel, questions: list[Question], cfg: Config, out: Path
    ):
        self.validate, self.policy, self.questions, self.cfg, self.out = validate, policy, questions, cfg, out
        self.seconds = 0.0  # of the latest validation

    def derive_config(self) -> Config:
        cfg = copy.copy(self.cfg)  # with any settings of the script's own
        cfg.temperature = cfg.val_temperature
        return cfg

    def load_start_votes(self) -> None:
        """Read them from the output directory, or sample them. The policy must still be the start model."""
        path = self.out / "start_votes.jsonl"
        rows = distributed.run_on_rank_zero(lambda: files.read_jsonl(path))
        if len(rows) != len(self.questions):
            rows = self.sample_start_votes()
            distributed.run_on_rank_zero(lambda: files.write_jsonl(path, rows))
        for question, row in zip(self.questions, rows, strict=True):
            question.start_vote = row["vote"]

    def sample_start_votes(self) -> list[Row]:
        cfg, rows, start_time = self.derive_config(), [], time.monotonic()
        cfg.seed = -1 - cfg.seed  # with validation's seed, step 0 would agree with its own samples
        response_count = cfg.steps * cfg.batch_size * cfg.group_size * (1 + cfg.pairs)
        parts = split_questions(self.policy, self.questions, cfg)
        self.policy.plan.timer.begin_job("the start model's votes", len(parts))
        for part in parts:
            y = generate_responses(self.policy, self.questions, part, cfg)
            for question, answers in zip(self.questions[part], y.answers, strict=True):
                rows.append({"question": question.content, "vote": majority_vote(answers)})
            seconds = response_count * (time.monotonic() - start_time) / len(y.rows)
            if part.start == 0 and seconds > 3600:
                print_time_estimate("At this speed, sampling the policy alone", seconds, cfg)
        self.policy.plan.timer.begin_job("", 0)
        return rows

    def compute_metrics(self, step: int) -> Row:
        start_time, timer = time.perf_counter(), self.policy.plan.timer
        timer.begin_job("validation", len(split_questions(self.policy, self.questions, self.cfg)))
        scores = self.validate(self.policy, self.questions, self.derive_config())
        timer.begin_job("", 0)
        if group := scores.pop("example", None):  # always the same question, so that its answers can be compared
            print_example(step, self.questions[0], group)
        self.seconds = time.perf_counter() - start_time
        return {name: value for name, value in scores.items() if value is not None} | {
            "seconds_validation": self.seconds
        }

    def create_selector(self) -> ModelSelector:
        gold_count = len({q.key for q in self.questions if q.gold})
        vote_count = len({q.key for q in self.questions if q.start_vote})
        return ModelSelector({"val_accuracy": gold_count, "val_agreement": vote_count})

    def read_history(self) -> list[Row]:
        """Every validation of this run, including those before a resume."""
        rows = distributed.run_on_rank_zero(lambda: files.read_jsonl(self.out / "metrics.jsonl"))
        return [row for row in rows if "seconds_validation" in row]

    def warn_of_collapse(self, history: list[Row], best_step: int) -> None:
        """Only at the first validation that shows it."""
        is_collapsing = self.create_selector().is_collapsing
        if is_collapsing(history) and not any(is_collapsing(history[:end]) for end in range(1, len(history))):
            agreement = get_series(history, "val_agreement")
            print_rank_zero(
                f"This run is collapsing: its agreement with the start model's votes has fallen from "
                f"{max(agreement):.0%} to {agreement[-1]:.0%}. {self.out / 'best'} holds the model of step "
                f"{best_step}. A lower --lr, or a method with an EMA teacher, may prevent it."
            )
