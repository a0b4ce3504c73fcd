"""Backward compatibility with the stored formats of earlier releases.

Each format-N.zip was written by a release of that format, with the flags below: a tiny model, a run that was stopped
after step 2, a file of pairs whose first batch is done, and evaluate.py's scores. Format 2's questions include a row
with a form feed, which that release dropped. It also has a finished LoRA run, and a stopped one that started from its
export. Never rewrite these archives; add another for a new format.
"""

import shutil
from pathlib import Path

import pytest
from conftest import load_final_weights, read_metrics, run_main, write_jsonl
from safetensors.torch import load_file
from test_resume import interrupt_at_step

from plumbing.errors import InputError
from plumbing.storage import files

FLAGS = [
    "--model",
    "start",
    "--data",
    "questions.jsonl",
    "--max-new-tokens",
    4,
    "--device",
    "cpu",
    "--dtype",
    "float32",
]
TRAIN_COMMAND = ["corewarding_ii", *FLAGS, "--steps", 3, "--batch-size", 4, "--lr", 0.01, "--out", "run"]
REPHRASE_COMMAND = ["rephrase", *FLAGS, "--batch-size", 12, "--out", "pairs.jsonl"]
EVALUATE_COMMAND = ["evaluate", *FLAGS, "--out", "scores"]


@pytest.fixture(autouse=True, params=[1, 2])
def format_version(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def test_stopped_run_resumes(capsys):
    before = read_metrics("run")
    run_main(*TRAIN_COMMAND)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert read_metrics("run")[:3] == before and read_metrics("run")[3]["step"] == 3
    for name, weight in load_file("unbroken.safetensors").items():
        assert (load_final_weights("run")[name] - weight).abs().max() < 1e-4, name


def test_rephrasing_resumes():
    before = files.read_jsonl(Path("pairs.jsonl.log"))
    with pytest.raises(InputError, match="0 of 22 rephrasings"):  # this model emits no markers
        run_main(*REPHRASE_COMMAND)
    *previous, new = files.read_jsonl(Path("pairs.jsonl.log"))
    assert previous[1:] == before[1:] and len(new["outputs"]) == 10


def test_finished_scores_need_no_sampling(monkeypatch):
    before = files.read_json(Path("scores/scores.json"))
    monkeypatch.setattr("plumbing.models.loading.read_weights", None)
    run_main(*EVALUATE_COMMAND)
    assert files.read_json(Path("scores/scores.json")) == before


def test_stopped_run_is_reported_without_out(capsys):
    Path("runs").mkdir()
    Path("run").rename("runs/ii-old")
    run_main(*TRAIN_COMMAND[:-2])
    assert "--out runs/ii-old" in capsys.readouterr().out


def test_finished_run_is_recognized(capsys):
    shutil.copytree("start", "run/model")
    run_main(*TRAIN_COMMAND, "--model", "./start/")
    assert "finished by earlier code" in capsys.readouterr().out


def test_changed_questions_block_resume():
    write_jsonl(Path("questions.jsonl"), [row | {"context": "1"} for row in files.read_jsonl(Path("questions.jsonl"))])
    with pytest.raises(InputError, match="questions read differently"):
        run_main(*TRAIN_COMMAND)


def test_changed_weights_block_resume():
    shutil.copy("unbroken.safetensors", "start/model.safetensors")
    with pytest.raises(InputError, match="model's files differ"):
        run_main(*TRAIN_COMMAND)


def test_questions_persist_through_second_resume():
    interrupt_at_step(3, [*TRAIN_COMMAND[:-2], "--steps", 5], "run")
    run_main(*TRAIN_COMMAND, "--steps", 5)
    assert len(read_metrics("run")) == 6 and files.read_json(Path("run/config.json"))["format"] == 3


def test_stored_responses_are_regraded():
    run_main("evaluate", "--responses", "scores/responses.jsonl", "--out", "again")
    old, new = (files.read_json(Path(name, "scores.json"))["scores"]["questions.jsonl"] for name in ("scores", "again"))
    assert new["avg@8"] == old["avg@8"]


@pytest.mark.parametrize("format_version", [2], indirect=True)
def test_continued_lora_run_resumes():
    run_main(
        "grpo",
        *TRAIN_COMMAND[1:],
        "--reward",
        "entropy",
        "--lora-rank",
        1,
        "--model",
        "lora/model",
        "--out",
        "lora-continued",
    )
    for name, weight in load_file("unbroken-lora.safetensors").items():
        assert (load_final_weights("lora-continued")[name] - weight).abs().max() < 1e-4, name
    assert files.read_json(Path("lora-continued/adapter/adapter_config.json"))["base_model_name_or_path"] == "start"


@pytest.mark.parametrize("format_version", [2], indirect=True)
def test_export_reproduces_validation():
    run_main("evaluate", "--model", "lora/model", "--device", "cpu", "--out", "again")
    [scores] = files.read_json(Path("again/scores.json"))["scores"].values()
    assert scores["avg@8"] == read_metrics("lora")[-1]["val_accuracy"]
