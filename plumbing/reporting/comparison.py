"""compare.py's report: the runs' logs, grouped by title, and their table."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from plumbing.console import print_rank_zero
from plumbing.errors import InputError
from plumbing.flags import TEACHER_FLAGS, Config
from plumbing.reporting.markdown import format_percent, format_table
from plumbing.reporting.plots import Log, plot_runs
from plumbing.storage import files, migrations
from plumbing.training import output_directory
from plumbing.training.model_selection import get_series

METHOD_SETTINGS = {"method", "reward", "pairs", "kl_weight", *TEACHER_FLAGS}  # these may differ between methods


def read_runs(paths: list[Path]) -> dict[str, list[Log]]:
    """The logs by title. Runs share one only if they differ in nothing but the seed."""
    groups, settings = defaultdict(list), {}
    for path in paths:
        found = [path / "config.json"] if (path / "metrics.jsonl").exists() else sorted(path.glob("*/config.json"))
        if not found:
            raise InputError(
                f"{path} holds no run; give a directory with metrics.jsonl, or a directory of such directories"
            )
        for config in found:
            record = migrations.read_record(config)
            frozen = record["method"] == "ii" and record["alpha_start"] == record["alpha_end"] == 1
            title = Path(record.get("script", "")).stem or ("frozen" if frozen else record["method"])
            title += " (earlier code)" * bool(output_directory.find_edited_code(record))
            title += " (unfinished)" * (not output_directory.is_finished(config.parent))
            key = title, files.compute_digest([record["experiment"] | {"seed": 0}, record["code"]])
            groups[key].append(config.parent)
            settings[key] = {name: record.get(name, value) for name, value in Config().get_result_settings().items()}
    titles = append_varied_settings([(title, values) for (title, _), values in settings.items()])
    return {
        title + f" ({runs[0]})" * (titles.count(title) > 1): [files.read_jsonl(run / "metrics.jsonl") for run in runs]
        for title, runs in zip(titles, groups.values(), strict=True)
    }


def append_varied_settings(experiments: list[tuple[str, dict[str, Any]]]) -> list[str]:
    """Each title, followed by the settings that were varied, as in "ii --lr 0.0005"."""
    seen_values = defaultdict(set)
    for title, settings in experiments:
        for name, value in settings.items():
            seen_values[title if name in METHOD_SETTINGS else "", name].add(value)
    varied = sorted({name for (_, name), seen in seen_values.items() if len(seen) > 1} - {"seed"})
    if len(varied) > 3:  # these are unrelated runs, which their directories name better
        varied = []
    return [
        title + "".join(f" --{name.replace('_', '-')} {values[name]}" for name in varied)
        for title, values in experiments
    ]


def summarize_run(log: Log) -> list[Any]:
    """One run's cells. They distinguish a gain in format, a sharper distribution, and newly solved questions."""
    curve, last = get_series(log, "val_accuracy"), [row for row in log if "val_accuracy" in row][-1]
    answered = 1 - last["val_unanswered"]
    of_answered = min(1, curve[-1] / answered) if answered else None
    final_metrics = [last["val_unanswered"], of_answered, last["val_vote_accuracy"], last.get("val_pass")]
    return [curve[0], max(curve), curve[-1], *final_metrics]


def format_comparison(runs: dict[str, list[Log]]) -> str:
    """Held-out metrics in percent: the mean and the standard deviation over seeds."""
    names, body = ["start", "peak", "final", "unanswered", "of answered", "vote", "pass@k"], []
    for title, logs in runs.items():
        rows = [summarize_run(log) for log in logs if get_series(log, "val_accuracy")]
        columns = [[row[i] for row in rows if row[i] is not None] for i in range(len(names))]
        cells = [
            format_percent(fmean(values), stdev(values) if values[1:] else None) if values else "" for values in columns
        ]
        collapse_count = sum(final < peak / 2 for _, peak, final, *_ in rows)
        body.append([title, str(len(logs)), *cells, str(collapse_count) if rows else ""])
    return format_table(["method", "seeds", *names, "under half of peak"], body)


def write_report(paths: list[Path], out: Path) -> None:
    runs = read_runs(paths)
    table = format_comparison(runs)
    out.mkdir(parents=True, exist_ok=True)
    print_rank_zero(
        f"Held-out accuracy and the last validation in %, as the mean +- the deviation over seeds:\n\n{table}\n"
    )
    files.write_text(out / "compare.md", table + "\n")
    if not find_spec("matplotlib"):
        print_rank_zero(f"For the curves, pip install matplotlib and run compare.py --plot {out}")
        return
    plot_runs(runs, out / "compare.png")
    print_rank_zero(f"The curves are in {out / 'compare.png'}")
