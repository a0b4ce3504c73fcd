"""Time our scripts and TRL's GRPOTrainer on the same workload. Unknown flags are passed to our scripts.

python -m benchmarks.step --data math_train.parquet
python -m benchmarks.step --workloads gpu
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks.workloads import (
    SHAPES,
    WORKLOADS,
    make_questions,
    measure_bandwidth,
    measure_matmul_flops,
    save_random_model,
)
from plumbing import data, distributed
from plumbing.data import batches, tasks
from plumbing.flags import SYSTEM, Config
from plumbing.models import hardware, plans
from plumbing.reporting.markdown import format_table
from plumbing.storage import files

PHASES = ["sample_policy", "sample_teacher", "reference", "confidence", "update"]
COLUMNS = ["Trainer", "s a step (range)", "ms a token", "x TRL", "sampling x", *PHASES,
           "floor s", "x floor", "peak GB", "start-up s", "first step s"]  # fmt: skip


def run_job(job: dict[str, Any]) -> dict[str, Any]:
    """TRL takes most of the time and does not depend on our code, so its result for the same job is reused."""
    path, start = Path(job["out"] + ".json"), time.time()
    if job["trainer"] == "trl" and path.exists() and (cached := files.read_json(path)).get("job") == job:
        return cached
    shutil.rmtree(job["out"], ignore_errors=True)
    files.write_json(path, job)
    process = subprocess.run([sys.executable, "-m", "benchmarks.worker", path], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{job['trainer']} failed with status {process.returncode}:\n{process.stderr[-4000:]}")
    result = files.read_json(Path(job["out"]) / "result.json")
    result |= {"start_up": result["ready"] - start, "job": job}
    files.write_json(path, result)
    return result


def compute_seconds_per_token(result: dict[str, Any], phase: str = "seconds") -> float:
    return median(step[phase] / step["sampled_tokens"] for step in result["steps"][1:])


def format_table_row(
    name: str, result: dict[str, Any], trl: dict[str, Any] | None, forward_seconds: float, read_seconds: float
) -> list[str]:
    """`forward_seconds` is the matmul time of one forward pass over a step's tokens.

    `read_seconds` is the time to read the weights once per token of the longest response, a lower bound on sampling.
    """
    steps = result["steps"][1:]
    seconds = [step["seconds"] for step in steps]
    phases = {p: median(step[f"seconds_{p}"] for step in steps) for p in PHASES if f"seconds_{p}" in steps[0]}
    teacher_ratio = fmean(step.get("teacher_tokens", 0) / step["sampled_tokens"] for step in steps)
    passes = 1 + ("confidence" in phases) + (2 if result["job"]["lora_rank"] else 3)  # the reference, and training
    min_seconds = (
        passes * forward_seconds
        + max(forward_seconds, read_seconds)
        + max(teacher_ratio * forward_seconds, read_seconds * (teacher_ratio > 0))
    )
    ratios = [
        compute_seconds_per_token(trl, p) / compute_seconds_per_token(result, p) if trl else None
        for p in ("seconds", "seconds_sample_policy")
    ]
    return [
        name,
        f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
        f"{1000 * compute_seconds_per_token(result):.3g}",
        *(f"{ratio:.1f}" if ratio else "" for ratio in ratios),
        *(f"{phases[p]:.2f}" if p in phases else "" for p in PHASES),
        f"{min_seconds:.1f}",
        f"{fmean(seconds) / min_seconds:.1f}",
        f"{result['peak'] / 1e9:.1f}",
        f"{result['start_up']:.0f}",
        f"{result['steps'][0]['seconds']:.0f}",
    ]


def benchmark_workload(name: str, args: argparse.Namespace, flags: list[str], output_directory: Path) -> None:
    device = distributed.init_device("auto")
    dtype = hardware.select_compute_dtype(args.dtype, device)
    overrides = {key: value for key in ("model", "questions", "trl_micro_batch") if (value := vars(args)[key])}
    workload = replace(WORKLOADS[name], **overrides)
    model = (
        save_random_model(workload.model, output_directory / "model", device)
        if workload.model in SHAPES
        else workload.model
    )
    config, chat = plans.inspect_model(model, tasks.build_preamble(SYSTEM, []))
    steps, source = args.steps + 1, output_directory / "questions.jsonl"
    questions = make_questions(workload, args.data, steps * workload.questions, chat)
    files.write_jsonl(source, questions)
    flops, bytes_per_second = measure_matmul_flops(device, dtype), measure_bandwidth(device)
    torch.cuda.empty_cache()

    device_name = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    job = vars(workload) | {"model": model, "data": str(source), "steps": steps, "lengths": workload.get_lengths()}
    job |= {"dtype": str(dtype)[6:], "trl_weights": args.trl_weights, "lora_rank": args.lora_rank}
    versions = [
        distribution.version for p in ("trl", "torch", "transformers") for distribution in distributions(name=p)
    ]
    job |= {"setting": [platform.node(), device_name, versions, files.compute_digest(questions)]}  # cache key
    results = {
        t: run_job(job | {"trainer": t, "out": str(output_directory / t), "flags": [] if t == "trl" else flags})
        for t in args.trainers.split(",")
    }

    cfg, lm = Config(batch_size=workload.questions), plans.build_meta_model(config, dtype)
    layer_parameters, head_parameters = sum(p.numel() for p in lm.model.layers.parameters()), lm.lm_head.weight.numel()
    timed_texts = [
        q.text
        for step in range(2, steps + 1)
        for q in batches.get_step_questions(step, data.load_questions(str(source), cfg), cfg)
    ]
    prompt_tokens = sum(map(len, chat.encode(timed_texts))) / args.steps
    print(
        f"\n{name}: {workload}, {prompt_tokens:.0f} prompt tokens a step\n"
        f"{device_name}, {dtype}, {flops / 1e9:.0f} GFLOP/s, {bytes_per_second / 1e9:.0f} GB/s\n"
    )
    rows = []
    for trainer, result in results.items():
        tokens = fmean(step["sampled_tokens"] for step in result["steps"][1:])
        forward_seconds = (
            2
            * (
                layer_parameters * prompt_tokens * (1 + (trainer in ("i", "iii")))
                + (layer_parameters + head_parameters) * tokens
            )
            / flops
        )
        max_length = max(workload.get_lengths(), default=workload.max_new_tokens)
        read_seconds = max_length * (layer_parameters + head_parameters) * dtype.itemsize / bytes_per_second
        rows.append(format_table_row(trainer, result, results.get("trl"), forward_seconds, read_seconds))
    print(format_table(COLUMNS, rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--workloads", default="math,long-prompts,long-tail", help=f"comma-separated subset of {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--trainers", default="trl,gold,ii", help="trl, or our methods; gold-stock uses --engine stock")
    parser.add_argument("--lora-rank", type=int, default=0, help="LoRA rank of all trainers; TRL uses PEFT")
    parser.add_argument("--model", help=f"override the model: a hub id, a directory, or {', '.join(SHAPES)}")
    parser.add_argument("--data", default="", help="question file; by default the built-in word problems")
    parser.add_argument("--questions", type=int, help="override the number of questions per step")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one warmup step")
    parser.add_argument("--dtype", default="auto", help="compute dtype of all trainers")
    parser.add_argument("--trl-micro-batch", type=int, help="override the responses per TRL forward pass")
    parser.add_argument(
        "--trl-weights", help="float32 gives TRL master weights, as in our trainer; by default, the compute dtype"
    )
    parser.add_argument("--keep", type=Path, help="output directory; later calls reuse TRL's timings from it")
    args, flags = parser.parse_known_args()
    for name in args.workloads.split(","):
        with tempfile.TemporaryDirectory() as temporary_directory:
            output_directory = (args.keep or Path(temporary_directory)) / name
            output_directory.mkdir(parents=True, exist_ok=True)
            benchmark_workload(name, args, flags, output_directory)


if __name__ == "__main__":
    main()
