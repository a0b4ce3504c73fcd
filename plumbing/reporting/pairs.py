"""rephrase.py's output, and the log beside it that lets an interrupted run resume.

FILE.log holds the settings, and then a line for each finished batch, with every output and its verdict.
"""

from collections import Counter
from pathlib import Path

import fsdp
from plumbing import distributed
from plumbing.console import print_rank_zero
from plumbing.data import Question, gold
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models.model_files import ModelFiles
from plumbing.storage import files, migrations
from plumbing.storage.identity import Identity, hash_questions


def read_stored_record(out: str) -> migrations.Record:
    lines = files.read_jsonl(Path(out + ".log")) if Path(out).exists() else []
    return migrations.check_format(lines[0], Path(out + ".log")) if lines else {}


class PairFile:
    def __init__(self, cfg: Config, loaded: list[Question], questions: list[Question]):
        """`questions` are those of `loaded` whose prompts fit."""
        self.path, self.log = Path(cfg.out), Path(cfg.out + ".log")
        self.done_count = distributed.run_on_rank_zero(lambda: self.acquire_file(cfg, loaded, questions))

    def acquire_file(self, cfg: Config, loaded: list[Question], questions: list[Question]) -> int:
        """Lock the file, check that it holds this work, and return how many questions are done."""
        if self.path.suffix != ".jsonl":
            raise InputError(f"{self.path} will hold JSON Lines; give an --out that ends in .jsonl")
        if self.path.exists() and not self.log.exists():
            raise InputError(f"{self.path} exists, and has no {self.log.name} to resume from; choose another --out")
        self.lock = files.acquire_lock(Path(f"{self.path}.lock"), self.path)
        names = ("temperature", "top_p", "max_new_tokens", "max_prompt_tokens", "seed", "dtype")
        settings = {name: getattr(cfg, name) for name in names} | {"data": hash_questions(loaded, "content", "gold")}
        identity, saved = Identity(cfg, ModelFiles(cfg.model), questions, settings), read_stored_record(cfg.out)
        batches = files.read_jsonl(self.log)[1:] if saved else []
        done_count = sum(len(line["outputs"]) for line in batches)
        record = identity.reconcile_record(saved, self.path, done_count >= len(questions)) if saved else identity.record
        self.lines = [record, *batches]
        return done_count

    def repair_files(self) -> None:
        """Remove any truncated final line."""
        pairs = files.read_jsonl(self.path)
        files.write_jsonl(self.log, self.lines)
        files.write_jsonl(self.path, pairs)
        self.written = {str(pair["original_question"]) for pair in pairs}  # a kill may come between the two writes

    def append_results(self, results: list[tuple[Question, str, str, str]]) -> None:
        """Each result is a question, the model's output, the rephrasing in it, and the verdict."""
        if fsdp.get_rank() > 0:
            return
        pairs = [
            {"original_question": q.content, "rephrased_question": f"{new}\n\n{q.options}".strip()}
            | ({"answer": gold.serialize_gold(q.gold)} if q.gold else {})
            for q, _, new, verdict in results
            if verdict == "kept" and str(q.content) not in self.written
        ]
        files.append_jsonl(self.path, pairs)
        files.sync_files([self.path])
        outputs = [{"question": q.text, "output": output, "verdict": verdict} for q, output, _, verdict in results]
        self.lines.append({"outputs": outputs})
        files.append_jsonl(self.log, self.lines[-1:])

    def print_summary(self) -> None:
        counts = Counter(output["verdict"] for line in self.lines[1:] for output in line["outputs"])
        total, kept = counts.total(), counts.pop("kept", 0)
        dropped = "".join(f"; {count} {verdict}" for verdict, count in counts.most_common())
        summary = f"{kept} of {total} rephrasings are in {self.path}{dropped}. Every output is in {self.log}"
        if not kept:
            raise InputError(f"{summary}; try a stronger chat model, or a larger --max-new-tokens")
        print_rank_zero(summary)
