"""A custom training script: extra flags and metrics, early stopping, and notebooks."""

import signal
import sys

import pytest
import torch
from conftest import are_weights_equal, load_final_weights, read_metrics
from filelock import FileLock

from grpo import group_advantages, grpo_update
from plumbing.errors import InputError
from plumbing.flags import training_flags
from plumbing.run import Run
from plumbing.training import checkpoints
from rewards import majority_vote, match_reward
from sampling import sample
from scoring import validate


@pytest.fixture
def create_run(small_run_flags, tmp_path, monkeypatch):
    """Return a Run factory, with sys patched as in a notebook kernel."""
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setattr(sys, "ps1", "In :", raising=False)
    monkeypatch.chdir(tmp_path)
    return lambda *flags: Run(
        training_flags("mine", "", argv=[*small_run_flags, *flags], bonus=0.5, loud=False), validate
    )


def train_step(run, x):
    y = sample(run.policy, x.original, run.cfg.group_size, run.cfg)
    labels = [majority_vote(answers) for answers in y.answers]
    rewards = match_reward(y.answers, labels)
    stats = grpo_update(run, y, group_advantages(rewards))
    run.finish_step(y, labels, rewards, stats | {"bonus": run.cfg.bonus, "spread": torch.tensor([1.0, 2.0])})


def test_custom_flags_and_metrics(create_run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = create_run("--bonus", 2, "--loud", "--tensorboard", "--out", "a")
    for _, x in run.batches():
        train_step(run, x)
    assert run.cfg.loud and [(row["bonus"], row["spread"]) for row in read_metrics("a")[1:]] == [(2, 1.5)] * 3
    assert [event.value for event in EventAccumulator("a/tensorboard").Reload().Scalars("bonus")] == [2] * 3
    with pytest.raises(InputError, match="bonus=2.0.*now.*bonus=0.5"):
        create_run("--loud", "--out", "a")


def test_kernel_arguments_are_ignored(create_run):
    assert training_flags("mine", "").preset == "toy"


@pytest.mark.parametrize("exit_mode", ["stop", "stop and break", "break and stop"])
def test_early_stop_validates_and_exports(create_run, exit_mode):
    baseline, run = create_run("--steps", 2, "--lr-schedule", "constant"), create_run("--lr-schedule", "constant")
    for _, x in baseline.batches():
        train_step(baseline, x)
    for k, x in run.batches():
        train_step(run, x)
        if k == 2 and exit_mode.startswith("stop"):
            run.stop()
        if k == 2 and "break" in exit_mode:
            break
    if exit_mode.endswith("and stop"):
        run.stop()
    assert read_metrics(run.out) == read_metrics(baseline.out) and are_weights_equal(
        load_final_weights(run.out), load_final_weights(baseline.out)
    )


def test_interrupted_cell_saves_unlocks_and_resumes(create_run, capsys):
    create_run("--out", "a")  # a cell that only constructs the Run, and is re-executed
    run, handler = create_run("--out", "a"), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        for _, x in run.batches():
            signal.raise_signal(signal.SIGINT)
            train_step(run, x)
    assert checkpoints.list_steps(run.out) == [1] and signal.getsignal(signal.SIGINT) is handler
    with FileLock("a/lock", timeout=0), pytest.raises(InputError, match="new Run, with --out a"):
        next(run.batches())
    run = create_run("--out", "a")
    for _, x in run.batches():
        train_step(run, x)
    assert "Resuming after step 1" in capsys.readouterr().out and len(read_metrics("a")) == 4
