"""Test and measure the CUDA path, with timeouts that total under 9 minutes, and write one Markdown report.

    python -m benchmarks.gpu [--out gpu-report.md] [--only PART ...]

Models have random weights, so nothing is downloaded. Each part is a process with a timeout, and a part that fails does
not stop the others. Only the CUDA tests need more than torch and transformers: pytest, pytest-xdist and hypothesis.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
# The parts of a stage run at once, under its timeout in seconds. A part that is timed has the GPU to itself.
STAGES = [
    (["tests", "memory-16", "memory-24"], 170),
    (["step-1.7b"], 110),
    (["decode-8b"], 70),
    (["paper-rank"], 180),
]


def build_command(part: str, tiny: bool) -> list[str]:
    if part == "tests":
        workers = [] if tiny else ["-n", str(min(8, os.cpu_count() or 1))]
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-Wignore", *workers, "tests/test_cuda.py"]
    return [sys.executable, "-u", "-m", "benchmarks.gpu_parts", part, *["--tiny"] * tiny]


def run_part(part: str, command: list[str], timeout: float) -> tuple[bool, str]:
    """Return whether the part succeeded, and its section of the report, with whatever it printed before a failure."""
    start, pipe = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
            status = f"failed with status {process.returncode}" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers that it started
        if status == "timed out":
            output, errors = process.communicate()
    body = f"```\n{output[-6000:]}```\n" if part == "tests" else output
    if status != "passed" and errors.strip():
        body += f"\n```\n{errors[-3000:].strip()}\n```\n"
    return status == "passed", f"## {part}: {status} after {time.monotonic() - start:.0f} s\n\n{body}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=[part for parts, _ in STAGES for part in parts])
    parser.add_argument("--timeout-scale", type=float, default=1, help="multiplies the timeouts, for a slower GPU")
    parser.add_argument("--tiny", action="store_true", help="run the same code on the CPU at a tiny size")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --tiny runs the same code on the CPU")

    device = "the CPU, at a tiny size" if args.tiny else torch.cuda.get_device_name()
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    report, passed = f"# GPU report\n\nOn {device}, with {versions} and CUDA {torch.version.cuda}.\n\n", True
    print(report, end="", flush=True)
    for parts, timeout in STAGES:
        with ThreadPoolExecutor() as pool:
            selected = [part for part in parts if part in (args.only or parts)]
            limit = timeout * args.timeout_scale
            for future in [pool.submit(run_part, part, build_command(part, args.tiny), limit) for part in selected]:
                part_passed, section = future.result()
                report, passed = report + section, passed and part_passed
                print(section, end="", flush=True)
                args.out.write_text(report, encoding="utf-8")
    print(f"The report is in {args.out}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
