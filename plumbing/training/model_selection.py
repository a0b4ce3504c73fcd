"""From a run's validations, oldest first: which model belongs in best/, and whether the run is collapsing."""

from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]
MIN_QUESTIONS = 30  # fewer give no reliable estimate of a standard error
COLLAPSE_RATIO = 2 / 3  # of the peak


def get_series(rows: list[Row], metric: str) -> list[float]:
    return [row[metric] for row in rows if row.get(metric) is not None]


@dataclass
class ModelSelector:
    question_counts: dict[str, int]  # for val_accuracy and for val_agreement, in order of preference

    def rank_metrics(self, row: Row) -> list[str]:
        """The metrics of `row`. Those with enough questions come first, in order of preference."""
        metrics = [metric for metric, count in self.question_counts.items() if count and row.get(metric) is not None]
        return sorted(metrics, key=lambda metric: -min(self.question_counts[metric], MIN_QUESTIONS))

    def compute_margin(self, row: Row, metric: str) -> float:
        """A difference between two validations that is within this margin is noise.

        They use the same questions, so one standard error over questions is about two of their paired difference.
        Without a reliable standard error, the margin is twice the largest that a proportion can have.
        """
        count, stderr = self.question_counts[metric], row.get(f"{metric}_stderr")
        return count**-0.5 if stderr is None or count < MIN_QUESTIONS else stderr

    def compute_drop(self, rows: list[Row], metric: str) -> float:
        return max(get_series(rows, metric)) - rows[-1][metric]

    def is_best(self, rows: list[Row], best: Row, is_final: bool) -> bool:
        """Whether the latest model replaces the one in best/, whose validation is `best`.

        It does after a significant rise. A plateau is no evidence: agreement stays level while a collapse begins.
        The final model also does if it is still near the peak, since small gains are not significant.
        """
        metric = next(iter(self.rank_metrics(rows[-1])), None)
        if metric is None or best.get(metric) is None:
            return True
        margin = self.compute_margin(rows[-1], metric)
        return rows[-1][metric] > best[metric] + margin or (is_final and self.compute_drop(rows, metric) <= margin)

    def is_collapsing(self, rows: list[Row]) -> bool:
        """Agreement is far below its peak. So is accuracy, if known: a policy may surpass the start model's votes."""
        metrics, name = self.rank_metrics(rows[-1]), "val_agreement"
        if name not in metrics or self.compute_drop(rows, name) <= 2 * self.compute_margin(rows[-1], name):
            return False
        reliable = {name, *(metric for metric in metrics if self.question_counts[metric] >= MIN_QUESTIONS)}
        return all(rows[-1][metric] < COLLAPSE_RATIO * max(get_series(rows, metric)) for metric in reliable)
