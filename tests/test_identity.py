"""Stored results are reused only for the same identity, and a new run reports a similar unfinished one."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, load_hf_model, run_main, run_subprocess, save_model
from safetensors.torch import load_file, save_file
from test_resume import interrupt_at_step

from plumbing.errors import InputError
from plumbing.storage import provenance


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The model is large enough that its first tensors lie outside its file's last 64 KB."""
    monkeypatch.chdir(tmp_path)
    save_model("m", hidden_size=64, intermediate_size=128)


def modify_first_tensor():
    weights = load_file("m/model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"] + 1
    save_file({name: weight.clone() for name, weight in weights.items()}, "new", metadata={"format": "pt"})
    shutil.move("new", "m/model.safetensors")


def convert_to_bin(shift=0):
    weights = {name: weight + shift for name, weight in load_hf_model("m").state_dict().items()}
    Path("m/model.safetensors").unlink(missing_ok=True)
    torch.save(weights, "m/pytorch_model.bin")


def run_small_job(script, small_run_flags, *flags):
    """Run `script` on a small job. Return its SystemExit code, or None if it returns."""
    script_flags = {
        "corewarding_ii": ["--steps", 1, "--batch-size", 2],
        "rephrase": ["--out", "pairs.jsonl"],
        "evaluate": [],
    }
    try:
        run_main(
            script,
            "--model",
            "m",
            *small_run_flags[2:4],
            "--max-new-tokens",
            2,
            "--device",
            "cpu",
            *script_flags[script],
            *flags,
        )
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("script", ["corewarding_ii", "evaluate", "rephrase"])
@pytest.mark.parametrize("change", ["weights", "bin", "template"])
def test_identity_depends_on_model_content_not_path(script, change, small_run_flags, monkeypatch):
    if change == "bin":
        convert_to_bin()
    flags = [] if script == "rephrase" else ["--out", "out"]
    run_small_job(script, small_run_flags, *flags)
    Path("m/README.md").write_text("Notes.")
    Path("m/generation_config.json").unlink()  # an offline cache may lack an optional file
    assert "another" not in str(run_small_job(script, small_run_flags, *flags, "--model", "./m/"))

    template = Path("m/chat_template.jinja")
    {
        "weights": modify_first_tensor,
        "bin": lambda: convert_to_bin(1),
        "template": lambda: template.write_text("<s>1{{ messages[-1].content }}"),
    }[change]()
    assert ("prompts' tokens differ" if change == "template" else "model's files differ") in run_small_job(
        script, small_run_flags, *flags
    )


@pytest.mark.parametrize("script", ["corewarding_ii", "evaluate"])
def test_finished_work_is_not_reused_without_out(script, small_run_flags):
    assert [run_small_job(script, small_run_flags) for _ in range(2)] == [None, None]
    first, second = sorted(Path("runs").iterdir())
    assert second.name == f"{first.name}-2"


def test_unfinished_run_resumes_without_out(small_run_flags, capsys):
    run_main("corewarding_ii", *small_run_flags)
    interrupt_at_step(2, ["corewarding_ii", *small_run_flags], "")
    run_main("corewarding_ii", *small_run_flags)
    assert "Resuming after step 2" in capsys.readouterr().out and len(list(Path("runs").iterdir())) == 2


def test_rephrase_instruction_is_part_of_identity(small_run_flags, monkeypatch):
    run_small_job("rephrase", small_run_flags)
    monkeypatch.setattr("rephrase.REQUEST", "1 + {}")
    assert "prompts' tokens differ" in run_small_job("rephrase", small_run_flags)


def test_code_change_requires_out_to_resume(small_run_flags, monkeypatch, capsys):
    flags = ["corewarding_ii", *small_run_flags]
    interrupt_at_step(1, flags, "")
    [unfinished_run], hash_source = Path("runs").iterdir(), provenance.hash_source
    monkeypatch.setattr(
        provenance, "hash_source", lambda path: "edited" if path.name == "grpo.py" else hash_source(path)
    )
    run_main(*flags)
    assert f"(grpo.py). To resume it, stop this and add --out {unfinished_run}" in capsys.readouterr().out
    run_main(*flags, "--out", unfinished_run)
    assert "Resuming after step 1" in capsys.readouterr().out

    run_main(*flags, "--out", unfinished_run)
    assert "has finished" in capsys.readouterr().out
    monkeypatch.setattr(provenance, "hash_source", hash_source)
    with pytest.raises(InputError, match=r"finished result of other code \(grpo.py\)"):
        run_main(*flags, "--out", unfinished_run)


SCRIPT = """
import argparse, os, sys
from types import SimpleNamespace
import helper
from plumbing.flags import training_flags
from plumbing.storage.identity import Identity

parser = argparse.ArgumentParser()
parser.add_argument("--bonus")
cfg = training_flags("mine", "", argv=parser.parse_known_args()[1])

def get_record():
    return Identity(cfg, SimpleNamespace(digest=""), [], {}).record

first = get_record()
assert get_record() == first and first["settings"]["own_flags"] == ["--bonus 3"], first
with open(helper.__file__, "a") as file:
    file.write("# a comment")
assert get_record() != first, "an imported module"
before, os.environ["BONUS_WEIGHT"] = get_record(), "2"
assert get_record() != before, "an environment variable"
before, cfg.scale = get_record(), 2
assert get_record() != before, "an added setting"
"""


def test_identity_includes_modules_flags_and_environment(tmp_path):
    for name, text in {"mine.py": SCRIPT, "helper.py": ""}.items():
        (tmp_path / name).write_text(text)
    assert run_subprocess(tmp_path / "mine.py", "--steps", 3, "--bonus", 3, "--seed", 3).returncode == 0


def test_notebook_never_reuses_finished_run(small_run_flags, monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In :", raising=False)
    assert [run_small_job("corewarding_ii", small_run_flags) for _ in range(2)] == [None, None]
    first, _ = Path("runs").iterdir()
    assert "result of a notebook" in run_small_job("corewarding_ii", small_run_flags, "--out", first)


def test_lessons_are_project_files():
    assert [path.name for path in ROOT.glob("*.py") if not provenance.is_project_file(path.name)] == ["compare.py"]
