"""compare.py, and each script's command line."""

import os
import runpy
import signal
import subprocess
import sys
import time

import pytest
from conftest import ROOT, read_metrics, run_main

import compare
from plumbing import toy
from plumbing.errors import InputError
from plumbing.reporting import comparison, plots
from plumbing.storage import files, provenance
from plumbing.training import checkpoints


@pytest.mark.parametrize(
    "script", ["grpo", "corewarding_i", "corewarding_ii", "corewarding_iii", "rephrase", "evaluate", "compare"]
)
def test_scripts_print_help(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(str(ROOT / f"{script}.py"), run_name="__main__")
    assert f"python {script}.py" in capsys.readouterr().out


def test_toy_comparison_end_to_end(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COREWARDING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toy.pretrain_model, "__defaults__", (30,))
    toy.prepare_start_model(0)
    run_main("compare", "--methods", "majority,frozen", "--steps", 2, "--teacher-votes", 3, "--out", tmp_path)
    frozen = files.read_json(tmp_path / "frozen-0" / "config.json")
    assert (frozen["alpha_start"], frozen["teacher_votes"], frozen["preset"]) == (1, 3, "toy")
    assert read_metrics(tmp_path / "majority-0")[0] == read_metrics(tmp_path / "frozen-0")[0]
    assert (tmp_path / "compare.png").read_bytes()[1:4] == b"PNG" and "| frozen " in capsys.readouterr().out


def test_stale_runs_are_marked_and_archived(small_run_flags, tmp_path, monkeypatch, capsys):
    def run_in_process(command, env, **_):
        monkeypatch.setenv("COREWARDING_KEEP_FINISHED", env["COREWARDING_KEEP_FINISHED"])
        run_main("corewarding_ii", *command[2:])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(signal, "signal", lambda *_: None)  # only the main thread can set handlers
    monkeypatch.setattr(compare.subprocess, "run", run_in_process)
    monkeypatch.setattr("plumbing.reporting.comparison.find_spec", lambda name: None)
    flags = ["compare", *small_run_flags, "--methods", "ii", "--seeds", "0,1", "--out", tmp_path]
    run_main(*flags)
    final_accuracies = [100 * read_metrics(tmp_path / f"ii-{seed}")[-1]["val_accuracy"] for seed in (0, 1)]
    assert f"{sum(final_accuracies) / 2:.1f}" in (tmp_path / "compare.md").read_text().splitlines()[-1].split("|")[5]
    compare.archive_if_edited(tmp_path / "ii-0")
    captured = capsys.readouterr()
    assert "pip install matplotlib" in captured.out and not (tmp_path / "earlier").exists()
    assert (
        "Run 2 of 2" in captured.out and " run 1/2" not in captured.out + captured.err
    )  # it would overwrite the run's bar

    monkeypatch.setattr(provenance, "hash_source", lambda path: "edited")
    for arguments in (flags, ["compare", "--plot", tmp_path / "ii-0", "--out", tmp_path]):
        run_main(*arguments)
        assert "ii (earlier code)" in capsys.readouterr().out
    with pytest.raises(InputError, match="lr was 0.001"):
        run_main(*flags, "--lr", 0.5)
    compare.archive_if_edited(tmp_path / "ii-0")
    assert not (tmp_path / "ii-0").exists() and list(tmp_path.glob("earlier/*/model"))


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_sigint_checkpoints_and_skips_remaining_runs(small_run_flags, tmp_path):
    flags = [*small_run_flags, "--steps", "9999", "--eval-every", "0", "--methods", "ii,gold", "--out", tmp_path]
    log = tmp_path / "ii-0" / "samples.jsonl"
    process = subprocess.Popen(
        [sys.executable, ROOT / "compare.py", *flags], stderr=subprocess.PIPE, text=True, start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    )  # fmt: skip
    try:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        stderr = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in stderr, stderr
    assert (
        checkpoints.list_steps(log.parent) == [read_metrics(log.parent)[-1]["step"]]
        and not (tmp_path / "gold-0").exists()
    )


def test_titles_and_styles_reflect_varied_flags(small_run_flags, tmp_path):
    for script, lr, seed in ("corewarding_ii", 0.1, 0), ("corewarding_ii", 0.2, 1), ("grpo", 0.2, 0):
        run_main(
            script, *small_run_flags, "--steps", 1, "--lr", lr, "--seed", seed, "--out", tmp_path / str(lr) / script
        )
    titles = list(comparison.read_runs([tmp_path / "0.1", tmp_path / "0.2"]))
    assert titles == ["ii --lr 0.1", "ii --lr 0.2", "gold --lr 0.2"]
    assert list(comparison.read_runs([tmp_path / "0.1", tmp_path / "0.2/grpo"])) == ["ii --lr 0.1", "gold --lr 0.2"]
    low_lr, high_lr, gold = plots.assign_styles(titles).values()
    assert low_lr["color"] == high_lr["color"] != gold["color"]
    assert low_lr["linestyle"] != high_lr["linestyle"] == gold["linestyle"]
    assert len(set(map(str, plots.assign_styles([f"ii --lr {n}" for n in range(9)] + ["mine"]).values()))) == 10

    record = files.read_json(config := tmp_path / "0.1/corewarding_ii/config.json")
    for overrides in {"lr": 0.2}, {"model": "other", "data": "other", "system": "other"}:
        files.write_json(config, record | overrides)
        assert f"ii ({config.parent})" in comparison.read_runs([tmp_path / "0.1", tmp_path / "0.2"])


def test_default_directory_uses_normalized_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    commands = ["--model m --lr 0.001", "--lr=1e-3 --model ./m/ --micro-batch-tokens 9", "--model m --lr 0.002"]
    first, same, other = (compare.choose_directory(command.split()) for command in commands)
    assert first == same != other


def test_unknown_method_is_rejected():
    with pytest.raises(InputError, match="no method 'iv'"):
        run_main("compare", "--methods", "i,iv")


def test_custom_script_and_control_reward(small_run_flags, tmp_path, capsys):
    (script := tmp_path / "elsewhere" / "mine.py").parent.mkdir()
    script.write_text((ROOT / "corewarding_ii.py").read_text())
    flags = ["--steps", 1, "--teacher-votes", 3, "--methods", f"format,{script}", "--out", tmp_path / "out"]
    run_main("compare", *small_run_flags, *flags)
    assert files.read_json(tmp_path / "out/mine-0/config.json")["teacher_votes"] == 3
    assert list(comparison.read_runs([tmp_path / "out"])) == ["format", "mine"]
    row = read_metrics(tmp_path / "out/format-0")[1]
    assert row["reward"] == pytest.approx(1 - row["unanswered"])
    script.write_text(script.read_text().replace("k % 10", "k % 5"))
    assert "mine (earlier code)" in comparison.read_runs([tmp_path / "out"])


def test_comparison_table_columns():
    def make_log(*accuracies):
        last = {"val_unanswered": 0.5, "val_vote_accuracy": 0.6, "val_pass": 0.9}
        return [{"step": step, "val_accuracy": value} | last for step, value in enumerate(accuracies)]

    cells = (
        comparison.format_comparison({"m": [make_log(0.2, 0.4, 0.1), make_log(0.2, 0.4, 0.3)]})
        .splitlines()[-1]
        .split("|")[2:-1]
    )
    assert [cell.split()[0] for cell in cells] == ["2", "20.0", "40.0", "20.0", "50.0", "40.0", "60.0", "90.0", "1"]
