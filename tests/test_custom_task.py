"""A custom task without boxed answers or gold labels: flags, labelling, collapse detection and model selection."""

import re
import time
from pathlib import Path

import pytest
from conftest import (
    PAIRS,
    SUM_QUESTIONS,
    are_weights_equal,
    load_final_weights,
    load_hf_model,
    read_metrics,
    run_main,
    write_jsonl,
)
from safetensors.torch import load_file
from test_models import CHATML, save_chat_model
from test_resume import assert_same_run, interrupt_at_step

import corewarding_ii
import scoring
from plumbing import data, progress, timing
from plumbing.errors import InputError
from plumbing.flags import Config, training_flags
from plumbing.models import plans
from plumbing.storage import files
from plumbing.training import exports, model_selection, validation
from rewards import extract_answer

PATTERN = r"\{(\d)"


@pytest.fixture
def unlabelled_flags(small_run_flags, tmp_path):
    return [
        *small_run_flags,
        "--data",
        write_jsonl(tmp_path / "bare.jsonl", [{"question": row["question"]} for row in PAIRS]),
    ]


def test_question_template_substitutes_only_columns(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Review Text,options,answer\n{answer} {0.__class__},\"['good', 'bad']\",bad\n,,\n")

    def load_with_template(template):
        return [(q.text, q.gold) for q in data.load_questions(str(path), Config(question_template=template))]

    assert load_with_template(r"{{{review text}}}\n\boxed{}") == [("{{answer} {0.__class__}}\n\\boxed{}", "bad")]
    assert load_with_template("{options}") == [("A. good\nB. bad", "B")]
    with pytest.raises(InputError, match="no column 'options.__class__'"):
        load_with_template("{options} {options.__class__}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--answer-pattern", "("], "cannot use"),
        (["--answer-pattern", "a"], "no group"),
        (["--answer-pattern", "(a)", "--worked-examples", 1], "your own --examples"),
        (["--question-template", "{passage}"], "no column 'passage'"),
        (["--question-template", "plain"], "names no column"),
        (["--thinking", "on"], "no switch for thinking"),
        (["--examples", "nowhere.csv"], "no file"),
    ],
)
def test_invalid_task_flags_fail_before_loading(small_run_flags, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("plumbing.models.loading.read_weights", None)
    with pytest.raises(InputError, match=message):
        run_main("corewarding_ii", *small_run_flags, *flags, "--out", tmp_path)


def test_answer_pattern_uses_last_match():
    texts = ["Answer: 1\nAnswer: 2 ", r"\boxed{1}", "<think>Answer: 1", "Answer:  "]
    assert [extract_answer(text, "Answer:(.*)") for text in texts] == ["2", None, None, None]
    cfg = training_flags("ii", "", argv=["--model", "m", "--answer-pattern", "(a)"])
    assert (cfg.preset, cfg.system, cfg.worked_examples) == ("laptop", "", 0)


@pytest.mark.parametrize(("thinking", "expected"), [("", ""), ("on", "True"), ("off", "False")])
def test_thinking_flag_reaches_template(tmp_path, thinking, expected):
    save_chat_model(tmp_path, CHATML + "{{ enable_thinking }}")
    chat = plans.inspect_model(str(tmp_path), [], thinking)[1]
    assert chat.decode(chat.encode(["1"])[0]).endswith("assistant\n" + expected)


def test_task_settings_persist_in_export(small_run_flags, tmp_path, capsys):
    rows = [{"a": row["question"][:2], "b": row["question"][3:5], "label": row["answer"]} for row in PAIRS]
    examples = write_jsonl(tmp_path / "examples.jsonl", [{"question": "11+11=", "response": "{3"}])
    task_flags = [
        "--question-template",
        "{a}+{b}=",
        "--answer-column",
        "label",
        "--answer-pattern",
        PATTERN,
        "--examples",
        examples,
    ]
    run_main(
        "corewarding_ii",
        *small_run_flags,
        "--data",
        write_jsonl(tmp_path / "a.jsonl", rows),
        *task_flags,
        "--out",
        tmp_path / "run",
    )
    Path(examples).unlink()
    run_main("evaluate", "--model", tmp_path / "run" / "model", "--out", tmp_path / "again")
    record = files.read_json(tmp_path / "again" / "scores.json")
    assert [scores["avg@8"] for scores in record["scores"].values()] == [
        read_metrics(tmp_path / "run")[-1]["val_accuracy"]
    ]
    assert [message["content"] for message in record["settings"]["preamble"]] == ["11+11=", "{3"]

    new_data = write_jsonl(tmp_path / "new.jsonl", [{"a": "", "b": ""}, {"a": "00", "b": "07"}])
    run_main("evaluate", "--model", tmp_path / "run" / "best", "--data", new_data, "--out", tmp_path / "labels")
    [row] = files.read_jsonl(tmp_path / "labels" / "responses.jsonl")
    answers = [extract_answer(text, PATTERN) for text in row["responses"]]
    assert (row["row"], row["question"], row["gold"]) == (2, "00+07=", None) and row["vote"] in list("0123")
    assert row["agreement"] == answers.count(row["vote"]) / 8 == max(map(answers.count, filter(None, answers))) / 8
    table = capsys.readouterr().out.splitlines()[-3:]
    run_main("evaluate", "--responses", tmp_path / "labels" / "responses.jsonl")
    assert "agreement" in table[0] and capsys.readouterr().out.splitlines()[-3:] == table


def test_agreement_uses_initial_votes_across_resume(unlabelled_flags, tmp_path, monkeypatch, capsys):
    recorded_groups, generate_all_responses = [], scoring.generate_all_responses
    monkeypatch.setattr(
        scoring,
        "generate_all_responses",
        lambda *args: recorded_groups.append(generate_all_responses(*args)) or recorded_groups[-1],
    )
    run_main("corewarding_ii", *unlabelled_flags, "--out", tmp_path / "a")
    votes = [row["vote"] for row in files.read_jsonl(tmp_path / "a" / "start_votes.jsonl")]
    agreements = [
        [group.count(vote) / 8 for group, vote in zip(y.answers, votes, strict=True)] for y in recorded_groups
    ]
    assert model_selection.get_series(read_metrics(tmp_path / "a"), "val_agreement") == pytest.approx(
        [sum(fractions) / 22 for fractions in agreements]
    )
    assert votes != [
        max(group, key=group.count) for group in recorded_groups[0].answers
    ]  # step 0 is sampled independently
    output = capsys.readouterr().out
    assert "22 training and 22 validation" in output and "agreement with the start model" in output.splitlines()[-1]
    assert len(set(re.findall(r"Step [03]: (.*)\n  one response", output))) == 1

    interrupt_at_step(2, ["corewarding_ii", *unlabelled_flags], tmp_path / "b")
    monkeypatch.setattr(validation, "generate_responses", None)
    run_main("corewarding_ii", *unlabelled_flags, "--out", tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("agreement", "accuracy", "best_step", "warning_count"),
    [
        ([0.3, 0.5, 0.49, 0.3, 0.2], None, 1, 1),
        ([0.3, 0.5, 0.45, 0.5, 0.495], None, 4, 0),
        ([0.5, 0.1, 0.1, 0.1, 0.1], None, 0, 1),
        ([0.5, 0.4, 0.3, 0.3, 0.3], [0.1, 0.5, 0.6, 0.9, 0.8], 3, 0),
    ],
)
def test_best_model_selection_and_collapse_warning(
    unlabelled_flags, tmp_path, monkeypatch, capsys, agreement, accuracy, best_step, warning_count
):
    weights, questions = [], [{"question": q.text, "answer": accuracy and 1} for q in SUM_QUESTIONS[:60]]
    flags = [*unlabelled_flags, "--val-data", write_jsonl(tmp_path / "validation.jsonl", questions)]

    def validate(model, questions, cfg):
        weights.append(model.lm.model.norm.weight.detach().clone())
        step = len(weights) - 1
        return {
            "val_agreement": agreement[step],
            "val_agreement_stderr": 0.01,
            "val_accuracy": accuracy and accuracy[step],
            "val_accuracy_stderr": 0.01,
        }

    monkeypatch.setattr(corewarding_ii, "validate", validate)
    run_main("corewarding_ii", *flags, "--steps", 4, "--eval-every", 1, "--out", tmp_path / "run")
    assert (
        exports.read_best_validation(tmp_path / "run")["step"] == best_step
        and capsys.readouterr().out.count("collapsing") == warning_count
    )
    assert load_hf_model(tmp_path / "run" / "best").model.norm.weight.equal(weights[best_step])


@pytest.mark.parametrize("rename_count", [0, 1, 3])
def test_best_export_survives_interrupted_replacement(
    unlabelled_flags, boxed_answer_model, tmp_path, monkeypatch, rename_count
):
    replace, renamed = Path.replace, []

    def replace_or_interrupt(path, target):
        if target.parent.name == "best":
            if len(renamed) == rename_count:
                raise KeyboardInterrupt
            renamed.append(target)
        return replace(path, target)

    monkeypatch.setattr(model_selection.ModelSelector, "is_best", lambda *_: True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        run_main("corewarding_ii", *unlabelled_flags, "--out", tmp_path / "run")
    assert load_hf_model(tmp_path / "run" / "best").lm_head.weight.equal(
        load_hf_model(boxed_answer_model).lm_head.weight
    ) == (rename_count == 0)
    run_main("corewarding_ii", *unlabelled_flags, "--out", tmp_path / "run")
    assert are_weights_equal(
        load_file(tmp_path / "run" / "best" / "model.safetensors"), load_final_weights(tmp_path / "run")
    )


def test_disk_check_includes_best_export(small_run_flags, boxed_answer_model, tmp_path, monkeypatch):
    free_bytes = 33 * load_hf_model(boxed_answer_model).num_parameters()
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": free_bytes}))
    with pytest.raises(InputError, match="free disk space"):
        run_main("corewarding_ii", *small_run_flags, "--out", tmp_path)
    run_main("corewarding_ii", *small_run_flags, "--eval-every", 0, "--out", tmp_path)


@pytest.mark.parametrize("script", ["corewarding_ii", "corewarding_iii"])
def test_samples_log_teacher_answers(script, small_run_flags, tmp_path):
    run_main(script, *small_run_flags, "--steps", 6, "--teacher-votes", 1, "--out", tmp_path)
    assert all(row["teacher_answers"] == [row["label"]] for row in files.read_jsonl(tmp_path / "samples.jsonl"))


def test_finished_run_extends_with_more_steps(small_run_flags, tmp_path):
    flags = ["corewarding_ii", *small_run_flags, "--lr-schedule", "constant", "--alpha-end", 0.99, "--eval-every", 1]
    run_main(*flags, "--steps", 4, "--out", tmp_path / "a")
    run_main(*flags, "--steps", 2, "--out", tmp_path / "b")
    with pytest.raises(InputError, match="lr was"):
        run_main(*flags, "--steps", 4, "--lr", 1, "--out", tmp_path / "b")
    run_main(*flags, "--steps", 4, "--out", tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b" / "model-2" / "model.safetensors").exists()
    with pytest.raises(InputError, match="steps was 4, now 3"):
        run_main(*flags, "--steps", 3, "--out", tmp_path / "b")
    (tmp_path / "b" / "checkpoints").rename(tmp_path / "gone")
    with pytest.raises(InputError, match="no checkpoint of step 4"):
        run_main(*flags, "--steps", 5, "--out", tmp_path / "b")
    assert (tmp_path / "b" / "model").exists()


def test_non_tty_progress_and_time_estimate(small_run_flags, tmp_path, capsys):
    run_main("corewarding_ii", *small_run_flags, "--out", tmp_path)
    output = "".join(capsys.readouterr())
    assert "\r" not in output and output.count("The rest of the run will take about") == 1
    assert re.search(r"ii step 3/3 after .*val_agreement 0\.\d\d", output)


def test_long_phase_reports_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_RANGE", (0.01, 0.01))
    with progress.Progress("ii", 9, timer=(timer := timing.PhaseTimer())):
        timer.begin_job("validation", 4)
        timer.begin("sample_policy", lambda: "3 of 8 responses")
        deadline, output = time.monotonic() + 60, ""
        while "responses" not in output and time.monotonic() < deadline:
            time.sleep(0.01)
            output += capsys.readouterr().out
    assert "ii step 0/9" in output and "validation, sampling, part 1 of 4, 3 of 8 responses" in output


def test_long_estimate_suggests_smaller_preset(capsys):
    for seconds in (5000, 400_000):
        validation.print_time_estimate("It", seconds, Config(preset="paper"))
    hours, days = capsys.readouterr().out.splitlines()
    assert "83 minutes" in hours and "laptop" not in hours and "5 days" in days and "--preset laptop" in days
