"""Selection of the model that is exported to best/."""

import pytest
from conftest import PAIRS, SUM_QUESTIONS, read_metrics, run_main, write_jsonl
from test_resume import interrupt_at_step

import corewarding_ii
from plumbing.storage import files, provenance
from plumbing.training.exports import read_best_validation
from plumbing.training.model_selection import ModelSelector


def select_index(agreements, accuracies=None, gold_count=0, vote_count=128):
    selector, rows, best = ModelSelector({"val_accuracy": gold_count, "val_agreement": vote_count}), [], {}
    for step, agreement in enumerate(agreements):
        rows.append({"step": step, "val_agreement": agreement, "val_agreement_stderr": 0.03})
        rows[-1] |= {"val_accuracy": accuracies[step], "val_accuracy_stderr": 0.02} if accuracies else {}
        best = rows[-1] if selector.is_best(rows, best, is_final=step == len(agreements) - 1) else best
    return best["step"]


def test_selection_ignores_collapsed_steps():
    assert select_index([0.15, 0.26, 0.25, 0.27, 0.28, 0.24, 0.19, 0.11]) == 1


def test_final_model_is_selected_near_the_peak():
    assert select_index([0.15, 0.26, 0.28, 0.26]) == 3
    assert select_index([0.5, 0.4, 0.3], [0.78, 0.78, 0.78], gold_count=200) == 2


def test_small_validation_sets_are_ignored():
    assert select_index([0.2, 0.5, 0.2], [1, 0, 0], gold_count=1) == 1  # by agreement
    assert select_index([1, 0.5, 0], [1, 0, 0], gold_count=1, vote_count=1) == 2  # the final model
    assert select_index([0.5] * 4, [0.4, 0.8, 0.3, 0.05], gold_count=20, vote_count=20) == 1  # beyond any noise
    assert not ModelSelector({"val_agreement": 3}).is_collapsing([{"val_agreement": 1}, {"val_agreement": 0}])


def test_small_validation_set_is_supplemented(small_run_flags, tmp_path, capsys):
    rows = [{"question": q.text, "answer": 1 if i < 15 else None} for i, q in enumerate(SUM_QUESTIONS[:60])]
    run_main(
        "corewarding_ii", *small_run_flags, "--data", write_jsonl(tmp_path / "a.jsonl", rows), "--out", tmp_path / "run"
    )
    assert "59 training and 60 validation" in capsys.readouterr().out
    assert sum(row["answer"] is not None for row in files.read_jsonl(tmp_path / "run" / "validation.jsonl")) == 1


@pytest.mark.parametrize("code_changed", [True, False])
def test_code_change_discards_previous_best(small_run_flags, tmp_path, monkeypatch, code_changed):
    questions = write_jsonl(tmp_path / "a.jsonl", [PAIRS[0] | {"question": q.text} for q in SUM_QUESTIONS[:60]])
    flags = ["corewarding_ii", *small_run_flags, "--val-data", questions, "--eval-every", 1, "--save-every", 0]
    accuracies = iter([0.1, 0.9, 0.1, 0.2, 0.6, 0.1])
    monkeypatch.setattr(corewarding_ii, "validate", lambda *_: {"val_accuracy": next(accuracies)})
    interrupt_at_step(1, flags, out := tmp_path / "run", signal_number=None)
    if code_changed:
        monkeypatch.setattr(provenance, "hash_source", lambda path: "edited")
    run_main(*flags, "--out", out)
    assert [row["val_accuracy"] for row in read_metrics(out)] == [0.1, 0.2, 0.6, 0.1]
    assert read_best_validation(out)["val_accuracy"] == (0.6 if code_changed else 0.9)
    assert (out / "best-abandoned" / "model.safetensors").exists() == code_changed
