"""How well agreement alone selects best/ and detects a collapse, in runs that also logged accuracy against gold.

python -m benchmarks.model_selection runs/compare-HASH
"""

import argparse
from pathlib import Path

from plumbing.reporting.markdown import format_percent, format_table
from plumbing.storage import files
from plumbing.training.model_selection import ModelSelector, Row

COLUMNS = ["run", "peak", "final", "best/ with gold", "best/ without gold", "collapsed", "warned without gold"]


def replay_selection(rows: list[Row], selector: ModelSelector) -> float:
    """The accuracy of the model that ends in best/."""
    best = rows[0]
    for count, row in enumerate(rows, 1):
        best = row if selector.is_best(rows[:count], best, is_final=count == len(rows)) else best
    return best["val_accuracy"]


def summarize_run(run: Path) -> list[str]:
    """Apply the rule to the logged validations, with gold and as if there were none. Accuracies are in percent."""
    rows = [row for row in files.read_jsonl(run / "metrics.jsonl") if "val_accuracy" in row]
    count = len(files.read_jsonl(run / "start_votes.jsonl"))
    with_gold, without_gold = ModelSelector({"val_accuracy": count}), ModelSelector({"val_agreement": count})
    peak, final = max(row["val_accuracy"] for row in rows), rows[-1]["val_accuracy"]
    accuracies = peak, final, replay_selection(rows, with_gold), replay_selection(rows, without_gold)
    flags = final < peak / 2, any(without_gold.is_collapsing(rows[: i + 1]) for i in range(len(rows)))
    return [run.name, *map(format_percent, accuracies), *("yes" if flag else "no" for flag in flags)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="compare.py's --out")
    logs = sorted(parser.parse_args().directory.glob("*/metrics.jsonl"))
    print(format_table(COLUMNS, [summarize_run(log.parent) for log in logs]))


if __name__ == "__main__":
    main()
