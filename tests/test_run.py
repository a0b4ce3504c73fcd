"""The Run lifecycle: sweeps, early exits, and restoring process state."""

import signal
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import ROOT, are_weights_equal, load_final_weights, load_hf_model, read_metrics, run_subprocess

import fsdp
import grpo
from plumbing import toy
from plumbing.console import print_rank_zero
from plumbing.data import Question
from plumbing.flags import training_flags
from plumbing.reporting import markdown, plots
from plumbing.run import Run
from plumbing.storage import provenance
from plumbing.training.metrics import compute_step_metrics
from rewards import format_reward
from rollouts import Groups, Response
from sampling import sample
from scoring import validate


@pytest.fixture
def cfg(small_run_flags, tmp_path, monkeypatch):
    """Return a Config, with grpo.py patched in as the main script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(provenance, "find_main_script", lambda: ROOT / "grpo.py")
    return training_flags("mine", "", argv=small_run_flags, bonus=0.5)


def train_step(run, x, **options):
    y = sample(run.policy, x.original, run.cfg.group_size, run.cfg)
    rewards = format_reward(y.answers) + torch.rand(len(y), run.cfg.group_size)
    run.finish_step(y, None, rewards, grpo.grpo_update(run, y, grpo.group_advantages(rewards), **options))


def train_run(run, **options):
    for _, x in run.batches():
        train_step(run, x, **options)
    return run


def get_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return *handlers, sys.stdout, sys.stderr, sys.excepthook, transformers.logging.get_verbosity()


def test_sweep_skips_finished_runs(cfg, monkeypatch):
    first = train_run(Run(replace(cfg, out="a"), validate))
    monkeypatch.setattr(provenance, "PROCESS_ID", "restarted")
    restarted, second = (train_run(Run(replace(cfg, out=out), validate)) for out in "ab")
    assert (restarted.step, second.step) == (0, 3)
    assert are_weights_equal(restarted.policy.lm.state_dict(), first.policy.lm.state_dict())


def test_sweep_resumes_only_matching_iteration(cfg, monkeypatch):
    train_run(Run(replace(cfg, save_every=1), validate))
    interrupted = Run(replace(cfg, save_every=1), validate)
    for k, x in interrupted.batches():
        if k == 2:
            break
        train_step(interrupted, x)
    monkeypatch.setattr(provenance, "PROCESS_ID", "restarted")
    first, second = Run(cfg, validate), Run(cfg, validate)
    assert (first.step, second.step, second.out) == (0, 1, interrupted.out)


def test_interleaved_runs_restore_signal_handlers_and_streams(cfg):
    before, (a, b) = get_process_state(), (Run(replace(cfg, seed=seed), validate) for seed in (0, 1))
    for (_, x_a), (_, x_b) in zip(a.batches(), b.batches(), strict=True):
        train_step(a, x_a)
        train_step(b, x_b)
        assert get_process_state() != before
    assert get_process_state() == before


def test_imports_preserve_excepthook():
    code = "import sys, rewards, plumbing.run; assert sys.excepthook is sys.__excepthook__"
    assert run_subprocess("-c", code).returncode == 0


def test_config_keeps_custom_flags_and_is_not_mutated(cfg):
    original = replace(cfg, steps=0, batch_size=100)
    run = Run(original, validate)
    assert (run.cfg.bonus, replace(cfg, bonus=2).bonus) == (0.5, 2)
    assert (original.steps, original.batch_size, run.cfg.steps, run.cfg.batch_size) == (0, 100, 3, 20)


def test_stop_before_loop_exports_initial_model(cfg):
    run = Run(cfg, validate)
    run.stop()
    assert not list(run.batches()) and [row["step"] for row in read_metrics(run.out)] == [0]
    assert load_final_weights(run.out)["model.norm.weight"].equal(load_hf_model(cfg.model).model.norm.weight)


def test_leaving_the_loop_reports_unsaved_steps(cfg, capsys):
    run = Run(replace(cfg, steps=9, save_every=2), validate)
    for k, x in run.batches():
        train_step(run, x)
        if k == 4:
            break
    assert "steps 3 to 4 are not saved. run.stop()" in capsys.readouterr().out and not (run.out / "model").exists()


def test_rank_without_master_address_is_a_single_process(cfg, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.setenv(name, "3")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert len(read_metrics(train_run(Run(cfg, validate)).out)) == 4 and fsdp.get_world_size() == 1


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_custom_loss_gets_reference_at_zero_kl_weight(cfg, lora_rank):
    def loss_fn(logp, old_logp, ref_logp, advantage, mask):
        differences.append((logp - ref_logp).abs().max().item())
        return -advantage * logp

    differences, run = [], Run(replace(cfg, reward="format", kl_weight=0, lora_rank=lora_rank), validate)
    last = read_metrics(train_run(run, loss_fn=loss_fn).out)[-1]
    assert differences[0] < 1e-5 < 1e-3 < differences[-1] and last["kl"] > 0 and last["clipped"] is None


def test_label_accuracy_excludes_abstentions():
    y, questions = Groups([Response([1], [2], answer="1")] * 2 for _ in range(4)), [Question("a", gold="1")] * 4
    row = compute_step_metrics(y, ["1", None, None, "2"], torch.zeros(4, 2), questions)
    assert (row["label_accuracy"], row["label_coverage"]) == (0.5, 0.5)


def test_user_text_is_escaped(tmp_path, capsys):
    print_rank_zero("a\x1b[2Jb\n\x9b")
    assert capsys.readouterr().out == "a\\x1b[2Jb\n\\x9b\n"
    assert markdown.format_table(["a"], [["x|y\n$z$"]]).splitlines()[2] == r"| x\|y \$z\$ |"
    plots.plot_runs({r"ii --system $\boxed{}$": [[{"step": 0, "val_accuracy": 0.5}]]}, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 1000


TOY_SCRIPT = """
import os, time
from plumbing import distributed, toy
distributed.init_device("cpu")
toy.pretrain_model.__defaults__ = (2,)
time.sleep(os.environ["RANK"] == "0")  # another rank reaches the cache first
assert os.path.exists(toy.prepare_start_model(0) + "/model.safetensors")
"""


def test_toy_cache_under_torchrun_and_rebuild(tmp_path, monkeypatch):
    monkeypatch.setenv("COREWARDING_CACHE", str(tmp_path / "cache"))
    (tmp_path / "script.py").write_text(TOY_SCRIPT)
    run_subprocess(tmp_path / "script.py", ranks=2)
    [weights] = tmp_path.glob("cache/*/model.safetensors")
    weights.unlink()
    monkeypatch.setattr(toy.pretrain_model, "__defaults__", (2,))
    assert toy.prepare_start_model(0) == str(weights.parent) and weights.exists()


def test_tiny_model_trains_on_one_thread_and_restores_the_count(cfg):
    torch.set_num_threads(2)
    try:
        run = Run(cfg, validate)
        assert {torch.get_num_threads() for _ in run.batches()} == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_reference_that_was_loaded_on_demand_is_checkpointed(cfg, monkeypatch):
    cfg = replace(cfg, reward="format", kl_weight=0, save_every=1, out="a")
    run = Run(cfg, validate)
    for k, _ in run.batches():
        if k == 2:
            break
        run.reference.lm.model.norm.weight.fill_(7)
    assert Run(cfg, validate).reference.lm.model.norm.weight.unique().tolist() == [7]
