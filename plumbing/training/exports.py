"""model/, best/ and adapter/: a trained model, with the settings that evaluate.py needs to repeat its validation."""

from pathlib import Path
from typing import Any

import fsdp
from plumbing.console import print_rank_zero
from plumbing.data import Question, gold
from plumbing.data.prompting import Examples
from plumbing.models import adapters
from plumbing.models.export import export_model
from plumbing.models.managed import ManagedModel
from plumbing.storage import files, migrations
from plumbing.storage.identity import Identity, find_new_directory

SAVED_FLAGS = """system worked_examples samples max_new_tokens seed dtype engine micro_batch_tokens question_column
    question_template answer_column answer_pattern thinking"""


class Exporter:
    def __init__(self, out: Path, identity: Identity, examples: Examples, validation: list[Question]):
        self.out, self.start_model, self.validation, cfg = out, identity.model, validation, identity.cfg
        flags = {name: getattr(cfg, name) for name in SAVED_FLAGS.split()} | {"temperature": cfg.val_temperature}
        flags |= {"device": "cpu"} if cfg.preset == "toy" else {}
        self.record = {"format": migrations.FORMAT, "flags": flags, "examples": examples if cfg.examples else []}
        self.record["code"] = files.compute_digest(identity.code)

    def write_model(self, name: str, policy: ManagedModel, validation: dict[str, Any]) -> None:
        with files.atomic_directory(self.out / name) as partial:
            expected_bytes = self.start_model.weight_bytes
            policy.plan.timer.begin(f"writing {name}/", lambda: files.describe_size(partial, expected_bytes))
            export_model(policy, self.start_model, partial)
            if fsdp.get_rank() == 0:
                files.write_json(partial / "corewarding.json", self.record | {"validation": validation})
                rows = [{"question": q.content, "answer": gold.serialize_gold(q.gold)} for q in self.validation]
                files.write_jsonl(self.out / "validation.jsonl", rows)

    def write_adapter(self, policy: ManagedModel, base_model: str) -> None:
        with files.atomic_directory(self.out / "adapter") as partial:
            if fsdp.get_rank() == 0:
                adapters.write_peft_adapter(policy.lm, base_model, partial)

    def rename_abandoned_best(self, step: int) -> None:
        """A best/ that other code trained beyond the resumed `step` is not a model of this run. Rename it."""
        best_step = read_best_validation(self.out).get("step", 0)
        code = migrations.read_record(self.out / "best" / "corewarding.json").get("code")
        if best_step > step and code != self.record["code"]:
            with files.report_write_errors(self.out):
                target = (self.out / "best").rename(find_new_directory(self.out / "best-abandoned", Path.exists))
            print_rank_zero(f"best/ held step {best_step} of the code before its change. Renamed it to {target}.")


def read_best_validation(out: Path) -> dict[str, Any]:
    """The step and the metrics of the model in best/. After a crash, the log may have been truncated before it."""
    return migrations.read_record(out / "best" / "corewarding.json").get("validation", {})
