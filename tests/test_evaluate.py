"""evaluate.py."""

import signal
from dataclasses import replace

import pytest
from conftest import PAIRS, read_metrics, run_main, write_jsonl

import scoring
from plumbing.errors import InputError
from plumbing.models import plans
from plumbing.reporting import evaluation
from plumbing.storage import files


def read_scores(out):
    return files.read_json(out / "scores.json")["scores"]


def test_evaluation_reproduces_final_validation(small_run_flags, tmp_path):
    run_main(
        "corewarding_ii",
        *small_run_flags,
        "--val-data",
        small_run_flags[3],
        "--samples",
        6,
        "--seed",
        3,
        "--out",
        tmp_path / "run",
    )
    run_main("evaluate", "--model", tmp_path / "run" / "model", "--device", "cpu", "--out", tmp_path / "a")
    [actual], last = read_scores(tmp_path / "a").values(), read_metrics(tmp_path / "run")[-1]
    assert (actual["avg@6"], actual["maj@6"]) == (last["val_accuracy"], last["val_vote_accuracy"]) and actual[
        "avg@6"
    ] > 0
    for out in "ba":
        run_main("evaluate", "--responses", tmp_path / "a" / "responses.jsonl", "--out", tmp_path / out)
    assert list(read_scores(tmp_path / "b").values()) == [actual] and read_scores(tmp_path / "a") == read_scores(
        tmp_path / "b"
    )


def test_flag_overrides_only_its_stored_setting(small_run_flags, tmp_path):
    run_main("grpo", *small_run_flags, "--steps", 1, "--samples", 6, "--micro-batch-tokens", 77, "--out", tmp_path)
    cfg, _, _ = evaluation.resolve_settings({"model": str(tmp_path / "model"), "samples": 2}, [])
    assert (cfg.samples, cfg.micro_batch_tokens, cfg.max_new_tokens) == (2, 77, 6)


def test_multiple_datasets_and_no_overwrite(boxed_answer_model, tmp_path, monkeypatch):
    data_paths = [write_jsonl(tmp_path / f"{n}.jsonl", [*PAIRS[:n], {"question": "01+01="}]) for n in (3, 5)]
    flags = [
        "--model",
        boxed_answer_model,
        "--data",
        *data_paths,
        "--max-new-tokens",
        2,
        "--device",
        "cpu",
        "--out",
        tmp_path,
    ]
    run_main("evaluate", *flags)
    assert [(row["questions"], row["truncated"], row["unanswered"]) for row in read_scores(tmp_path).values()] == [
        (3, 1, 1),
        (5, 1, 1),
    ]
    monkeypatch.setattr("plumbing.models.loading.read_weights", None)  # the second call must not load weights
    run_main("evaluate", *flags)
    with pytest.raises(InputError, match="samples was 8, now 2"):
        run_main("evaluate", *flags, "--samples", 2)
    assert [len(row["responses"]) for row in files.read_jsonl(tmp_path / "responses.jsonl")] == [8] * 10


def test_saved_responses_need_no_model(tmp_path, capsys):
    rows = [
        {"data": "d", "question": "", "gold": gold, "responses": [r"\boxed{1/2}", "none"]} for gold in (0.5, "3", None)
    ]
    run_main("evaluate", "--responses", write_jsonl(tmp_path / "a.jsonl", rows))
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].split("|")[1:-1]]
    assert cells == ["d", "2", "25.0 +- 25.0", "50.0 +- 50.0", "50.0 +- 50.0", "50.0", ""]
    with pytest.raises(InputError, match="row 4.*has 1 responses"):
        run_main("evaluate", "--responses", write_jsonl(tmp_path / "a.jsonl", [*rows, rows[0] | {"responses": ["a"]}]))


def test_truncated_field_validation(tmp_path):
    row = {"data": "d", "gold": "1", "responses": ["a", "b"]}
    path = write_jsonl(tmp_path / "a.jsonl", [row, row | {"truncated": None}, row | {"truncated": [True, False]}])
    run_main("evaluate", "--responses", path, "--out", tmp_path / "out")
    assert read_scores(tmp_path / "out")["d"]["truncated"] == 0.5
    for invalid_value in (True, "no", ["no", "no"]):
        with pytest.raises(InputError, match='row 1.*"truncated"'):
            run_main("evaluate", "--responses", write_jsonl(tmp_path / "a.jsonl", [row | {"truncated": invalid_value}]))


def test_interrupted_evaluation_resumes(small_run_flags, tmp_path, monkeypatch):
    flags, chunk_starts = ["evaluate", *small_run_flags[:4], "--max-new-tokens", 6, "--device", "cpu"], []

    def generate_and_interrupt(model, questions, part, cfg):
        chunk_starts.append(part.start)
        if chunk_starts == [0, 5]:
            signal.raise_signal(signal.SIGINT)
        return scoring.generate_responses(model, questions, part, cfg)

    create_budget = plans.create_budget
    monkeypatch.setattr(
        plans, "create_budget", lambda *args, **kwargs: replace(create_budget(*args, **kwargs), logit_rows=5 * 8)
    )
    monkeypatch.setattr("evaluate.generate_responses", generate_and_interrupt)
    with pytest.raises(SystemExit, match="^130$"):
        run_main(*flags, "--out", tmp_path / "a")
    with (tmp_path / "a" / "responses.jsonl").open("a") as file:
        file.write('{"data": "torn')
    run_main(*flags, "--out", tmp_path / "a")
    assert chunk_starts == [0, 5, 10, 15, 20]
    run_main(*flags, "--out", tmp_path / "b")
    assert len({(tmp_path / name / "responses.jsonl").read_text() for name in "ab"}) == 1
    assert read_scores(tmp_path / "a") == read_scores(tmp_path / "b")


def test_duplicate_rows_are_merged(tmp_path):
    rows = [{"data": "d", "question": f"{n}?", "gold": n, "responses": [r"\boxed{1}"]} for n in (1, 2, 3)]
    for name, copies in {"once": 1, "often": 16}.items():
        run_main("evaluate", "--responses", write_jsonl(tmp_path / "a.jsonl", rows * copies), "--out", tmp_path / name)
    assert read_scores(tmp_path / "once") == read_scores(tmp_path / "often")
    assert read_scores(tmp_path / "often")["d"]["avg@1_stderr"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("prefix", "message"), [("", "has been edited"), ("{torn\n", "corrupt")])
def test_modified_responses_are_rejected(small_run_flags, tmp_path, prefix, message):
    flags = ["evaluate", *small_run_flags[:4], "--max-new-tokens", 1, "--out", tmp_path]
    run_main(*flags)
    path = tmp_path / "responses.jsonl"
    path.write_text(prefix + path.read_text().partition("\n")[2])
    with pytest.raises(InputError, match=message):
        run_main(*flags)
