"""A run's output directory: which experiment it holds, and whether this command may write to it."""

import math
import shutil
from dataclasses import fields
from pathlib import Path

from filelock import BaseFileLock

from plumbing.console import print_rank_zero
from plumbing.data import Question
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models.budget import Budget
from plumbing.models.model_files import ModelFiles
from plumbing.storage import files, migrations, provenance
from plumbing.storage.identity import Identity, hash_questions
from plumbing.storage.migrations import Record, read_record


def is_finished(out: Path) -> bool:
    return (out / "model").exists()


def build_identity(cfg: Config, model: ModelFiles, training: list[Question], held_out: list[Question]) -> Identity:
    settings = cfg.get_result_settings()
    for name in ("data", "val_data", "examples"):  # these count by their content
        del settings[name]
    for name, questions in (("training_data", training), ("validation_data", held_out)):
        settings[name] = hash_questions(questions, "content", "rephrased", "gold")
    return Identity(cfg, model, training + held_out, settings, key="experiment")


def find_edited_code(record: Record) -> list[str]:
    """The source files that have changed since a run was trained, or that changed while it was."""
    if not migrations.has_source_digests(record):
        return ["plumbing/"]
    script_directory = Path(record["script"]).parent if record.get("script") else provenance.ROOT
    edited = []
    for name, digest in record["code"].items():
        path = (provenance.ROOT if provenance.is_project_file(name) else script_directory) / name
        if path.is_file() and provenance.hash_source(path) != digest:
            edited.append(name)
    return edited or record.get("resumed_with_changed_code", [])


def requests_more_steps(saved: Record, cfg: Config) -> bool:
    return bool(cfg.out) and cfg.steps > saved.get("steps", math.inf)


def extend_run(saved: Record, identity: Identity, out: Path) -> Record:
    """Give a run more steps, if nothing else differs. A finished one keeps its model as model-STEP."""
    steps = identity.cfg.steps
    extended = saved | {"steps": steps, "experiment": saved["experiment"] | {"steps": steps}}
    if identity.find_differences(extended):
        return saved
    if is_finished(out):
        last_step = files.read_jsonl(out / "metrics.jsonl")[-1]["step"]
        if not (out / "checkpoints" / f"step-{last_step}").exists():
            raise InputError(
                f"{out} has no checkpoint of step {last_step} to resume from; "
                f"start a new run with --model {out / 'model'} and another --out"
            )
        with files.report_write_errors(out):
            if (out / "adapter").exists():
                (out / "adapter").rename(out / f"adapter-{last_step}")
            (out / "model").rename(out / f"model-{last_step}")
    files.write_json(out / "config.json", extended)
    print_rank_zero(f"Extending {out} from {saved['steps']} steps to {steps}. Both schedules follow the new length.")
    return extended


def acquire_output_directory(identity: Identity, budget: Budget) -> tuple[Path, BaseFileLock | None]:
    """Return this experiment's directory and its lock. A finished run may be read-only, so it is not locked."""
    cfg, lock = identity.cfg, None
    out = Path(cfg.out) if cfg.out else identity.choose_directory(cfg.method, "config.json", is_finished)
    config = out / "config.json"
    if not config.exists() and (out.is_file() or {p.name for p in out.glob("*")} - {"lock", "config.json.partial"}):
        raise InputError(f"{out} holds something other than a run; choose another --out")
    if not (read_record(config) and is_finished(out)) or requests_more_steps(read_record(config), cfg):
        check_disk_space(out, budget, cfg, identity.model.weight_bytes)
        lock = files.acquire_lock(out / "lock", out)
    saved = read_record(config)  # again, now that no other process can write it
    if requests_more_steps(saved, cfg):
        saved = extend_run(saved, identity, out)
    if saved:
        record = identity.reconcile_record(saved, out, is_finished(out))
    else:
        settings = {field.name: getattr(cfg, field.name) for field in fields(Config) if field.name not in cfg.INTERNAL}
        record = settings | {"script": provenance.find_user_script()} | identity.record
    if record != saved:
        files.write_json(config, record)
    return out, lock


def check_disk_space(out: Path, budget: Budget, cfg: Config, model_bytes: int) -> None:
    """The previous checkpoint, or the previous best/, is kept until the next one is complete."""

    def compute_required_bytes(saves: bool, validates: bool) -> int:
        checkpoint = 16 * budget.trained_parameters * saves
        return checkpoint + max(checkpoint, model_bytes) + model_bytes * validates

    saves, validates = cfg.save_every != 0, bool(cfg.eval_every)
    replaceable = [path for pattern in ("checkpoints/*/*", "*.partial/*", "best/*") for path in out.glob(pattern)]
    free = shutil.disk_usage(next(path for path in (out, *out.absolute().parents) if path.exists())).free
    free += sum(path.stat().st_size for path in replaceable)
    if (required := compute_required_bytes(saves, validates)) > free:
        remedies = {
            "--save-every 0": (False, validates),
            "--eval-every 0": (saves, False),
            "--save-every 0 --eval-every 0": (False, False),
        }
        sufficient = [f", or give {flags}" for flags, kept in remedies.items() if compute_required_bytes(*kept) <= free]
        raise InputError(
            f"this run needs {required / 1e9:.1f} GB in {out}, where {free / 1e9:.1f} GB is free; "
            f"free disk space, or choose another --out{''.join(sufficient[:1])}"
        )
