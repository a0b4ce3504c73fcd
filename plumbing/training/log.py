"""A run's log: metrics.jsonl, samples.jsonl, TensorBoard and the progress bar. Only rank 0 writes."""

import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor

import fsdp
from plumbing.console import print_rank_zero
from plumbing.data import Question
from plumbing.flags import Config
from plumbing.progress import Progress
from plumbing.storage import files
from plumbing.timing import PhaseTimer
from plumbing.training.exports import read_best_validation
from plumbing.training.metrics import Labels
from plumbing.training.model_selection import get_series
from rollouts import Groups

SUMMARY_TITLES = {
    "val_accuracy": "held-out accuracy",
    "val_vote_accuracy": "vote accuracy",
    "val_unanswered": "unanswered",
    "val_agreement": "agreement with the start model",
}


class RunLog(AbstractContextManager["RunLog"]):
    """Opening it truncates the files after `step`, so that no step appears twice. With step -1, it empties them."""

    def __init__(self, out: Path, cfg: Config, step: int, timer: PhaseTimer):
        self.out, self.cfg, self.tensorboard, self.last_step = out, cfg, None, -1
        if fsdp.get_rank() == 0:
            for name in ("samples.jsonl", "metrics.jsonl"):
                rows = [row for row in files.read_jsonl(out / name) if row["step"] <= step]
                files.write_jsonl(out / name, rows)
            self.last_step = rows[-1]["step"] if rows else -1
            if cfg.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self.tensorboard = SummaryWriter(str(out / "tensorboard"), purge_step=step + 1)
        self.progress = Progress(cfg.method, cfg.steps, max(step, 0), timer=timer)

    def __exit__(self, *error: object) -> None:
        self.progress.close()
        if self.tensorboard:
            self.tensorboard.close()

    def write_sample(
        self, step: int, y: Groups, labels: Labels, rewards: Tensor, question: Question, teacher: Groups | None
    ) -> None:
        """The step's first group in full, and the teacher's answers that gave its label."""
        row: dict[str, Any] = {"step": step, "question": question.content, "gold": question.gold}
        row["label"] = labels[0] if labels else None
        row |= {"responses": [each.text for each in y[0]], "answers": y.answers[0], "rewards": rewards[0].tolist()}
        if teacher:  # with two views, the label is the vote on the other
            row["teacher_answers"] = teacher.answers[len(teacher) // 2 if self.cfg.pairs else 0]
            row["rewards"] = row["rewards"] if row["teacher_answers"] else None  # the teacher skipped this group
        files.append_jsonl(self.out / "samples.jsonl", [row])

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        if fsdp.get_rank() > 0:
            return
        row: dict[str, Any] = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        path, step = self.out / "metrics.jsonl", row["step"]
        if self.tensorboard:
            for name, value in row.items():
                if value is not None and name != "step":
                    self.tensorboard.add_scalar(name, value, step)
            self.tensorboard.flush()
        if is_new := step > self.last_step:
            files.append_jsonl(path, [row])
        else:  # the validation of a run that stops early
            *earlier, last = files.read_jsonl(path)
            files.write_jsonl(path, [*earlier, last | row])
        self.last_step = step
        self.print_warnings(row)
        shown = {name: row[name] for name in ("reward", "val_accuracy", "val_agreement") if row.get(name) is not None}
        self.progress.metrics = self.progress.metrics | shown
        self.progress.advance(is_new and step > 0, force_print="seconds_validation" in row)

    def print_warnings(self, row: dict[str, Any]) -> None:
        if row.get("grad_norm", 0) is None:
            print_rank_zero(f"Step {row['step']}: the gradient is not finite, so the update was skipped.")
        if row["step"] <= 1 and row.get("unanswered", 0) > 0.9:
            remedy = "--examples" if self.cfg.answer_pattern else "--worked-examples 3"
            print_rank_zero(
                f"Only {1 - row['unanswered']:.0%} of the responses give an answer ({row['truncated']:.0%} were "
                f"truncated), so there is little to reward. Try {remedy}, a larger --max-new-tokens or a stronger "
                "model. An answer is read from \\boxed{}, unless --answer-pattern says where it is."
            )


def format_summary(out: Path) -> str:
    rows, changes = files.read_jsonl(out / "metrics.jsonl"), []
    for name, title in SUMMARY_TITLES.items():
        if values := get_series(rows, name):
            changes.append(f"{title} {values[0]:.1%} -> {values[-1]:.1%}")
    best = read_best_validation(out)
    best_note = f", and the best, of step {best['step']}, in {out / 'best'}" if best else ""
    return f"{', '.join(changes).capitalize() or 'There was no validation'}. The model is in {out / 'model'}{best_note}"
