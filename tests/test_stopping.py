"""Signal handling in subprocesses."""

import os
import signal
import subprocess
import sys
import time

import pytest
from conftest import ROOT, read_metrics

from plumbing.training import checkpoints

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


@pytest.mark.parametrize("output_type", ["tee", "terminal"])
def test_checkpoint_is_saved_after_output_closes(small_run_flags, tmp_path, output_type):
    (parent_fd, child_fd), signal_number = (
        (os.pipe(), signal.SIGINT) if output_type == "tee" else (os.openpty(), signal.SIGHUP)
    )
    flags = [*small_run_flags, "--steps", "9999", "--eval-every", "0", "--out", tmp_path]
    process = subprocess.Popen(
        [sys.executable, ROOT / "corewarding_ii.py", *flags], stdout=child_fd, stderr=child_fd,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
    )  # fmt: skip
    os.close(child_fd)
    try:
        log = tmp_path / "samples.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        os.close(parent_fd)
        process.send_signal(signal_number)
        assert process.wait(timeout=120) == 128 + signal_number
    finally:
        process.kill()
    assert checkpoints.list_steps(tmp_path) == [read_metrics(tmp_path)[-1]["step"]]


def test_second_sigint_stops_torchrun_workers(small_run_flags, tmp_path):
    """The step never ends, so only the second signal, which torchrun forwards as SIGTERM, can stop the workers."""
    script = tmp_path / "blocked.py"
    script.write_text(BLOCKED_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    process = subprocess.Popen(
        [*launcher, script, *small_run_flags, "--eval-every", "0", "--out", tmp_path / "run"], stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    )  # fmt: skip
    try:
        for expected in ("in the step", "every rank is stopping"):
            assert any(expected in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert "rank 0 was interrupted" in output and "rank 1 was interrupted" in output


BLOCKED_SCRIPT = """
import signal, time
import fsdp
from plumbing.flags import training_flags
from plumbing.run import Run

for _ in Run(training_flags("blocked", ""), None).batches():
    fsdp.all_gather(None)
    try:
        print("in the step", flush=True)
        while not all(fsdp.all_gather(signal.getsignal(signal.SIGINT).pending_signal)):
            time.sleep(0.05)
        print("every rank is stopping", flush=True)
        time.sleep(100)
    except KeyboardInterrupt:
        print(f"rank {fsdp.get_rank()} was interrupted", flush=True)
        raise
"""
