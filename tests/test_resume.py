"""An interrupted and resumed run is identical to an uninterrupted one."""

import io
import json
import os
import pickle
import signal
from pathlib import Path

import pytest
import torch
from conftest import PAIRS, are_weights_equal, load_final_weights, read_metrics, run_main, write_jsonl
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from plumbing.errors import InputError
from plumbing.run import Run
from plumbing.storage import files, provenance
from plumbing.training import checkpoints


@pytest.fixture(scope="module")
def flags(small_run_flags):
    return ["corewarding_iii", *small_run_flags, "--steps", "6", "--alpha-start", "0.5"]


@pytest.fixture(scope="module")
def uninterrupted_run(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_main(*flags, "--out", out)
    return out


def interrupt_at_step(step, flags, out, signal_number=signal.SIGTERM):
    """Raise `signal_number` during `step`. If it is None, exit after that step's logging and checkpoint."""
    checkpoint_if_due = Run.checkpoint_if_due

    def checkpoint_and_stop(run, pending_signal):
        if run.step == step and signal_number:
            signal.raise_signal(signal_number)
        checkpoint_if_due(run, signal.getsignal(signal.SIGTERM).get_pending_signal())
        if run.step == step:
            raise SystemExit(1)

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(SystemExit, match=f"^{128 + signal_number if signal_number else 1}$"),
    ):
        patch.setattr(Run, "checkpoint_if_due", checkpoint_and_stop)
        run_main(*flags, "--out", out)


def assert_same_run(a, b):
    assert read_metrics(a) == read_metrics(b) and are_weights_equal(load_final_weights(a), load_final_weights(b))
    assert (a / "samples.jsonl").read_text() == (b / "samples.jsonl").read_text()
    states = [[path.read_bytes() for path in sorted(out.glob("checkpoints/*/*.distcp"))] for out in (a, b)]
    assert states[0] and states[0] == states[1]  # includes the teacher and optimizer state


@pytest.mark.parametrize(("step", "signal_number"), [(3, signal.SIGINT), (4, signal.SIGTERM), (5, signal.SIGHUP)])
def test_signal_checkpoints_around_epoch_boundary(flags, uninterrupted_run, tmp_path, step, signal_number):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup leaves it ignored
    try:
        interrupt_at_step(step, flags, tmp_path, signal_number)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert checkpoints.list_steps(tmp_path) == [step]
    run_main(*flags, "--out", tmp_path)
    assert_same_run(tmp_path, uninterrupted_run)


def test_resume_truncates_log_after_crash(flags, uninterrupted_run, tmp_path, capsys):
    interrupt_at_step(5, [*flags, "--save-every", 3], tmp_path, None)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "rew')
    run_main(*flags, "--out", tmp_path)
    assert "Resuming after step 3" in capsys.readouterr().out
    assert_same_run(tmp_path, uninterrupted_run)


def test_time_based_checkpointing(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL", 0)
    interrupt_at_step(1, flags, tmp_path, None)
    assert checkpoints.list_steps(tmp_path) == [1]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json", "metrics.jsonl", "corewarding.json"])
def test_resume_after_full_disk(flags, uninterrupted_run, tmp_path, name):
    interrupt_at_step(2, flags, tmp_path)
    original_open = Path.open

    def open_with_enospc(path, mode="r", *args, **kwargs):
        if path.name.startswith(name) and "r" not in mode and path.parent.name != "best.partial":
            raise OSError(28, "No space left on device")
        return original_open(path, mode, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="No space left.*same command"):
        patch.setattr(Path, "open", open_with_enospc)
        run_main(*flags, "--save-every", 2, "--out", tmp_path)
    assert checkpoints.list_steps(tmp_path) == [6 if name == "corewarding.json" else 2]
    run_main(*flags, "--out", tmp_path)
    assert_same_run(tmp_path, uninterrupted_run)


def test_finished_run_is_not_modified(flags, uninterrupted_run, tmp_path, capsys):
    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in uninterrupted_run.rglob("*")}

    before = get_mtimes()
    run_main(*flags, "--out", uninterrupted_run)
    assert "has finished" in capsys.readouterr().out
    with pytest.raises(InputError, match="lr was 0.001, now 0.5.*training questions read differently"):
        run_main(
            *flags, "--out", uninterrupted_run, "--lr", 0.5, "--data", write_jsonl(tmp_path / "other.jsonl", PAIRS[1:])
        )
    assert get_mtimes() == before


@given(file_index=st.integers(0, 10**4), position=st.floats(0, 1), fill_byte=st.sampled_from([b"\0", b"Z", b"\xff"]))
def test_checkpoint_corruption_is_detected(uninterrupted_run, file_index, position, fill_byte):
    directory = uninterrupted_run / "checkpoints" / "step-6"
    path = directory / ".metadata" if file_index % 5 == 0 else sorted(directory.glob("*.distcp"))[file_index % 100]
    original_bytes = path.read_bytes()
    offset = int(position * (len(original_bytes) - 64))
    try:
        path.write_bytes(original_bytes[:offset] + fill_byte * 64 + original_bytes[offset + 64 :])
        if not checkpoints.verify_checkpoint(directory).startswith(str(path)) and path.read_bytes() != original_bytes:
            assert torch.equal(torch.load(path), torch.load(io.BytesIO(original_bytes)))  # only padding was overwritten
    finally:
        path.write_bytes(original_bytes)


def test_corrupt_checkpoint_is_rejected(flags, tmp_path):
    interrupt_at_step(2, flags, tmp_path)
    path = max(tmp_path.glob("checkpoints/*/*.distcp"), key=lambda path: path.stat().st_size)
    with path.open("r+b") as file:
        file.seek(3000)
        file.write(bytes(64))
    with pytest.raises(InputError, match=path.name):
        run_main(*flags, "--out", tmp_path)


@pytest.mark.parametrize("extra_flags", [["--steps", 1], ["--save-every", 1], ["--save-every", 0]])
def test_diverged_weights_are_not_saved(flags, tmp_path, extra_flags):
    with pytest.raises(InputError, match="diverged.*--lr"):
        run_main(*flags, "--lr", 1e12, *extra_flags, "--out", tmp_path)
    assert not (tmp_path / "model").exists() and not checkpoints.list_steps(tmp_path)


def test_divergence_keeps_last_valid_checkpoint(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("plumbing.run.compute_learning_rate", lambda k, cfg: 1e12 if k == 3 else 1e-3)
    with pytest.raises(InputError, match="last good checkpoint is .*step-2"):
        run_main(*flags, "--save-every", 1, "--out", tmp_path)
    assert checkpoints.list_steps(tmp_path) == [2]


def test_non_finite_rewards_stop_training(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("corewarding_iii.group_advantages", lambda rewards: rewards * torch.nan)
    with pytest.raises(InputError, match="step 3: grad_norm was not finite for 3 steps"):
        run_main(*flags, "--out", tmp_path)


def test_locked_directory_is_rejected(flags, tmp_path):
    with FileLock(tmp_path / "lock"), pytest.raises(InputError, match="another process"):
        run_main(*flags, "--out", tmp_path)


def test_resume_reports_changed_code(flags, tmp_path, monkeypatch, capsys):
    interrupt_at_step(2, flags, tmp_path)
    hash_source = provenance.hash_source
    monkeypatch.setattr(
        provenance, "hash_source", lambda path: "edited" if path.name == "grpo.py" else hash_source(path)
    )
    run_main(*flags, "--out", tmp_path)
    assert "began: grpo.py" in capsys.readouterr().out


def test_unsafe_pickle_and_newer_format_are_rejected(flags, tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    interrupt_at_step(2, flags, tmp_path)
    (tmp_path / "checkpoints/step-2/.metadata").write_bytes(pickle.dumps(MkdirPayload()))
    with pytest.raises(InputError, match="mkdir"):
        run_main(*flags, "--out", tmp_path)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "config.json").write_text(json.dumps(files.read_json(tmp_path / "config.json") | {"format": 99}))
    with pytest.raises(InputError, match="later release"):
        run_main(*flags, "--out", tmp_path)
