"""compare.py's figure: a panel for each metric, and a curve for each method."""

from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

Log = list[dict[str, Any]]
PANELS = {
    "val_accuracy": "Held-out accuracy",
    "val_vote_accuracy": "Held-out accuracy of the vote",
    "val_unanswered": "Held-out responses with no answer",
    "val_agreement": "Agreement with the start model (no gold)",
    "reward": "Training reward (a confidence: scaled to 0-1)",
    "label_accuracy": "Label accuracy",
    "commonest_label": "Questions with the commonest label",
    "answer_diversity": "Distinct answers per response",
}
COLORS = {"gold": "black", "majority": "tab:red", "entropy": "tab:orange", "certainty": "tab:brown",
           "i": "tab:green", "ii": "tab:blue", "iii": "tab:purple", "frozen": "tab:cyan",
           "format": "tab:olive", "random": "tab:gray"}  # fmt: skip
SPARE_COLORS, LINE_STYLES = ["magenta", "navy", "gold", "teal", "lime", "tab:pink"], ["-", "--", ":", "-."]


def index_by_step(log: Log, name: str) -> dict[int, float]:
    return {row["step"]: row[name] for row in log if row.get(name) is not None}


def assign_styles(titles: list[str]) -> dict[str, dict[str, str]]:
    """A color for each method, and a line style for each of its settings. When those run out, another color."""
    variants = list(dict.fromkeys(title.partition(" ")[2] for title in titles))
    colors, spare, styles = dict(COLORS), cycle(SPARE_COLORS), dict[str, dict[str, str]]()
    for title in titles:
        method, _, variant = title.partition(" ")
        colors[method] = colors.get(method) or next(spare)
        style = {"color": colors[method], "linestyle": LINE_STYLES[variants.index(variant) % len(LINE_STYLES)]}
        styles[title] = style | {"color": next(spare)} if style in styles.values() else style
    return styles


def plot_runs(runs: dict[str, list[Log]], path: Path) -> None:
    """Each curve is a mean over seeds. Training metrics are also averaged over a few steps."""
    from matplotlib.figure import Figure

    figure, style = Figure(figsize=(16, 7), layout="constrained"), assign_styles(list(runs))
    for axes, (name, heading) in zip(figure.subplots(2, 4, sharex=True).flat, PANELS.items(), strict=True):
        for title, logs in runs.items():
            steps = max(map(len, logs))
            bin_size = 1 if name.startswith("val_") else max(1, min(5, steps // 10), steps // 40)
            bins = defaultdict(list)
            for step, value in (point for log in logs for point in index_by_step(log, name).items()):
                bins[-(-step // bin_size) * bin_size].append(value)
            ends = sorted(bins)
            values = [fmean(bins[end]) for end in ends]
            if name == "reward" and title.startswith(("entropy", "certainty")) and values:
                values = [(value - min(values)) / (max(values) - min(values) or 1) for value in values]
            axes.plot(ends, values, label=title, **style[title])
            for log in logs if name.startswith("val_") else []:  # a mean hides that only some seeds collapse
                axes.plot(*zip(*index_by_step(log, name).items(), strict=True), **style[title], alpha=0.3, lw=0.7)
        axes.set(title=heading, xlabel="step", ylim=(-0.02, 1.02))
        axes.grid(alpha=0.3)
    note = "Thin lines are single seeds" if any(logs[1:] for logs in runs.values()) else None
    handles = [line for line in axes.get_lines() if line.get_label() in runs]
    legend = figure.legend(handles, list(runs), title=note, loc="outside lower center", ncols=min(8, len(runs)))
    for text in legend.get_texts():
        text.set_parse_math(False)  # a title may hold a user's text, such as $\boxed{}$
    figure.savefig(path, dpi=100)
