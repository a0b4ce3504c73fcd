"""Run one trainer on one workload in a separate process. benchmarks/step.py starts it with a job file."""

import importlib
import resource
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from plumbing.storage import files

Steps = list[dict[str, float]]


def run_project_trainer(job: dict[str, Any], timestamps: list[float]) -> Steps:
    """Run our training script, patched only to force the response lengths and skip the final export."""
    from benchmarks.workloads import force_response_lengths
    from plumbing.run import Run

    batches = Run.batches

    def batches_with_timestamp(run: Run) -> Any:
        timestamps.append(time.time())
        return batches(run)

    Run.batches, Run.export_final_model = batches_with_timestamp, lambda run: None  # type: ignore[method-assign, assignment]
    method, *engine = job["trainer"].split("-")
    script = f"corewarding_{method}" if method in ("i", "ii", "iii") else "grpo"
    flags = {
        "model": job["model"], "data": job["data"], "val-data": job["data"], "out": job["out"], "steps": job["steps"],
        "batch-size": job["questions"], "max-new-tokens": job["max_new_tokens"], "max-prompt-tokens": 600,
        "dtype": job["dtype"], "kl-weight": 0.005, "lr-schedule": "constant", "eval-every": 0, "save-every": 0,
        "lora-rank": job["lora_rank"], "lr": 3e-6,
    } | ({"reward": method} if script == "grpo" else {})  # fmt: skip
    sys.argv = [script, *(f"--{name}={value}" for name, value in flags.items()), *job["flags"]]
    sys.argv += [f"--engine={name}" for name in engine]
    with force_response_lengths(job["lengths"]) if job["lengths"] else nullcontext():
        importlib.import_module(script).main()
    return files.read_jsonl(Path(job["out"]) / "metrics.jsonl")[1:]


def run_trl_trainer(job: dict[str, Any], timestamps: list[float]) -> Steps:
    """GRPOTrainer on the same questions in the same order, with no activation checkpointing."""
    import datasets
    import transformers
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    import lora
    from plumbing import data
    from plumbing.data import batches, tasks
    from plumbing.flags import Config
    from rewards import extract_answer, same_answer

    cfg, response_count = Config(batch_size=job["questions"]), 8 * job["questions"]
    pool = data.load_questions(job["data"], cfg)
    order = [q for step in range(job["steps"]) for q in batches.get_step_questions(step + 1, pool, cfg)]
    prompts = [{"prompt": [*tasks.build_preamble(cfg.system, []), {"role": "user", "content": q.text}]} for q in order]
    steps: Steps = []

    def get_synchronized_time() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.time()

    def compute_rewards(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        steps[-1]["sampled_tokens"] = sum(map(len, completion_ids))
        return [float(same_answer(extract_answer(text[0]["content"]), "1")) for text in completions]

    class StepTimer(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            timestamps.append(get_synchronized_time())
            steps.append({})

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["seconds"] = get_synchronized_time() - timestamps[-1]

    weight_dtype, micro_batch = job["trl_weights"] or job["dtype"], min(response_count, job["trl_micro_batch"])
    settings = GRPOConfig(
        job["out"], model_init_kwargs={"dtype": weight_dtype},
        bf16=job["dtype"] == "bfloat16" and weight_dtype == "float32",
        use_cpu=not torch.cuda.is_available(), gradient_checkpointing=False, max_steps=job["steps"],
        per_device_train_batch_size=micro_batch, gradient_accumulation_steps=response_count // micro_batch,
        num_generations=8, max_completion_length=job["max_new_tokens"], beta=0.005, learning_rate=cfg.lr,
        lr_scheduler_type="constant", loss_type="grpo", shuffle_dataset=False, save_strategy="no", report_to="none",
        disable_tqdm=True,
    )  # fmt: skip
    adapters = job["lora_rank"] and LoraConfig(r=job["lora_rank"], lora_alpha=lora.ALPHA, target_modules="all-linear")
    dataset = datasets.Dataset.from_list(prompts)
    trainer = GRPOTrainer(
        job["model"], compute_rewards, settings, dataset, callbacks=[StepTimer()], peft_config=adapters or None
    )
    generate, eos_token_id = trainer.model.generate, trainer.processing_class.eos_token_id

    def timed_generate(**kwargs: Any) -> Any:
        end_positions = torch.tensor(job["lengths"], device=trainer.model.device) + kwargs["input_ids"].shape[1] - 1

        def force_eos(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[:, eos_token_id] = torch.where(end_positions <= ids.shape[1], 1e4, -1e4)
            return scores

        start = get_synchronized_time()
        output = generate(**kwargs, logits_processor=[force_eos] if job["lengths"] else [])
        steps[-1]["seconds_sample_policy"] = get_synchronized_time() - start
        return output

    trainer.model.generate = timed_generate
    trainer.train()
    return steps


if __name__ == "__main__":
    job, timestamps = files.read_json(Path(sys.argv[1])), list[float]()
    steps = (run_trl_trainer if job["trainer"] == "trl" else run_project_trainer)(job, timestamps)
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_rss
    files.write_json(Path(job["out"]) / "result.json", {"steps": steps, "peak": peak, "ready": timestamps[0]})
