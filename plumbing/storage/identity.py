"""What determines the result of training, evaluation or rephrasing, and whether stored work is the same work.

Names do not count: a model is its files' content, a question is its text and its tokens, and code is its bytes.
"""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from plumbing.console import print_rank_zero
from plumbing.data import Question
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models.model_files import ModelFiles
from plumbing.storage import files, migrations, provenance
from plumbing.storage.migrations import Record

CONTENT_DIFFERENCES = {
    "model": "the model's files differ",
    "data": "its questions read differently now",
    "training_data": "its training questions read differently now",
    "validation_data": "its validation questions read differently now",
    "prompts": "the prompts' tokens differ",
}


def hash_questions(questions: Iterable[Question], *fields: str) -> str:
    return files.compute_digest([[getattr(q, name) for name in fields] for q in questions])


def find_new_directory(stem: Path, is_taken: Callable[[Path], bool]) -> Path:
    """The first of STEM, STEM-2, STEM-3, ... that is not taken."""
    path, number = stem, 1
    while is_taken(path):
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def format_file_list(names: list[str]) -> str:
    """The user's own files come first."""
    names = sorted(names, key=provenance.is_project_file)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


class Identity:
    """A stored record has `settings` under `key`, and the source digests under "code"."""

    def __init__(
        self, cfg: Config, model: ModelFiles, questions: Iterable[Question], settings: Record, key: str = "settings"
    ):
        self.cfg, self.model, self.key, self.code = cfg, model, key, provenance.hash_program()
        settings = settings | {
            "model": cfg.model and model.digest,  # the toy is determined by the seed and the code
            "prompts": hash_questions(questions, "prompt", "rephrased_prompt"),
            "own_flags": provenance.collect_script_flags(cfg),
        }
        self.settings = json.loads(json.dumps(settings, default=repr))
        # A script that loops over variables of its own creates the same identity repeatedly. This tells those apart.
        self.repeat_index = 0

    @property
    def record(self) -> Record:
        origin = {"process": provenance.PROCESS_ID, "repeat_index": self.repeat_index}
        return {"format": migrations.FORMAT, self.key: self.settings, "code": self.code, **origin}

    def find_differences(self, saved: Record) -> dict[str, str]:
        """Each setting that differs, with a description."""
        new, hashes = self.settings, (self.model.config_hashes, self.model.weight_hashes)
        old = migrations.migrate_settings(
            saved.get(self.key, {"model": ""}), saved["format"], new, self.cfg.model, hashes
        )
        changed = [name for name in old if old[name] != new.get(name)]
        return {
            name: CONTENT_DIFFERENCES.get(name) or f"{name} was {old[name]!r}, now {new.get(name)!r}"
            for name in changed
        }

    def find_changed_code(self, saved: Record) -> list[str]:
        if not migrations.has_source_digests(saved):
            return ["plumbing/"]
        changed = sorted({name for name, _ in saved.get("code", {}).items() ^ self.code.items()})
        return changed or ["an earlier iteration of the script's loop"] * (
            saved.get("process") == provenance.PROCESS_ID
        )

    def choose_directory(self, prefix: str, record_name: str, is_finished: Callable[[Path], bool]) -> Path:
        """The directory of this work if it is unfinished, and otherwise a new one. Finished work is never reused."""
        stem, records = Path("runs") / f"{prefix}-{files.compute_digest([self.settings, self.code])}", {}
        for path in sorted(stem.parent.glob(f"{prefix}-*/{record_name}")):
            with suppress(InputError):
                records[path.parent] = migrations.read_record(path)
        same_work = {p: r for p, r in records.items() if p.name.startswith(stem.name) and r.get("code") == self.code}
        self.repeat_index = sum(record.get("process") == provenance.PROCESS_ID for record in same_work.values())
        for path, record in same_work.items():
            if record.get("repeat_index") == self.repeat_index and not is_finished(path):
                return path
        out = find_new_directory(stem, lambda path: (path / record_name).exists())
        for path, record in records.items():
            if path not in same_work and not is_finished(path):
                self.report_unfinished(path, record, out)
        return out

    def report_unfinished(self, path: Path, saved: Record, out: Path) -> None:
        """Name work that this command may have begun, before something changed."""
        differences = self.find_differences(saved)
        if not differences:
            changed = format_file_list(self.find_changed_code(saved))
            status = f"and only the code has changed ({changed}). To resume it, stop this and add --out {path}"
        elif differences.keys() <= CONTENT_DIFFERENCES.keys():
            status = f"but {' and '.join(differences.values())}"
            if migrations.began_before_format_3(saved):
                status += f". An earlier release began it, so --out {path} may still resume it"
        else:
            return
        print_rank_zero(f"{path} is unfinished, {status}. Starting a new run in {out}.")

    def reconcile_record(self, saved: Record, out: Path, finished: bool) -> Record:
        """Raise an InputError if `saved` is other work. Otherwise return the record to store from now on."""
        if differences := self.find_differences(saved):
            raise InputError(
                f"{out} holds another experiment ({', '.join(differences.values())}); choose another --out"
            )
        changed = self.find_changed_code(saved)
        if not finished:
            record = saved | self.record | {"initial_format": migrations.get_initial_format(saved)}
            if changed:
                print_rank_zero(f"The code has changed since {out} began: {format_file_list(changed)}")
                record["resumed_with_changed_code"] = sorted({*changed, *saved.get("resumed_with_changed_code", [])})
            return record
        if changed:
            names = format_file_list(changed)
            upgraded = any(name.startswith("plumbing/") for name in changed) and all(
                map(provenance.is_project_file, changed)
            )
            if not (upgraded or os.environ.get("COREWARDING_KEEP_FINISHED")):  # compare.py marks such runs in its table
                notebook = provenance.UNKNOWN_SOURCE in changed
                origin = "a notebook, whose cells may have changed" if notebook else f"other code ({names})"
                raise InputError(f"{out} holds a finished result of {origin}; choose another --out")
            print_rank_zero(f"{out} was finished by earlier code ({names}). For a new result, choose another --out.")
        return saved
