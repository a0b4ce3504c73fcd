"""evaluate.py's settings, its files and its table."""

from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import fsdp
from plumbing import data, distributed
from plumbing.console import print_rank_zero
from plumbing.data import Question, gold, tables, tasks
from plumbing.data.chat import Messages
from plumbing.data.tables import Row
from plumbing.errors import InputError
from plumbing.flags import Config, remove_box_instructions
from plumbing.models.model_files import ModelFiles
from plumbing.reporting.markdown import format_percent, format_table
from plumbing.storage import files, migrations
from plumbing.storage.identity import Identity, hash_questions
from rewards import majority_vote, same_answer
from rollouts import Groups


def resolve_settings(given: dict[str, Any], sources: list[str]) -> tuple[Config, Messages, list[str]]:
    """The flags over those saved with the model, over the paper's. Long prompts are kept: a score counts them too."""
    path = Path(given["model"]) / "corewarding.json"
    record = migrations.read_record(path)
    saved = record.get("flags", {})
    held_out = path.parent.resolve().parent / "validation.jsonl"
    if not sources and not (saved and held_out.exists() and held_out.stat().st_size):
        raise InputError("there are no questions; give --data, such as math500 or a file")
    names = [name for source in sources for name in ([source] if Path(source).exists() else source.split(","))]
    if "question_column" in given:
        saved["question_template"] = ""
    cfg = replace(Config(temperature=Config.val_temperature, max_prompt_tokens=4096), **saved | given)
    remove_box_instructions(cfg, given)
    cfg = migrations.migrate_config(cfg, read_stored_record(cfg.out) if cfg.out else {})
    examples = [] if given.keys() & {"examples", "worked_examples"} else record.get("examples")
    return (
        cfg,
        tasks.build_preamble(cfg.system, examples or tasks.load_few_shot_examples(cfg)),
        names or [str(held_out)],
    )


def read_questions(name: str, cfg: Config, given: dict[str, Any], multiple_sources: bool) -> list[Question]:
    """A column that was saved with the model may be missing. The run's own validation questions need no columns."""
    if Path(name).resolve() == Path(cfg.model).resolve().parent / "validation.jsonl":
        return data.load_questions(name, Config(system=cfg.system, drop_repaired_rows=cfg.drop_repaired_rows))
    return data.load_questions(
        name, cfg, allow_fallback=multiple_sources or not given.keys() & {"question_column", "answer_column"}
    )


def read_saved_pattern(responses: str) -> str:
    """The --answer-pattern with which evaluate.py wrote a file of responses."""
    path = Path(responses).with_name("scores.json")
    is_ours = Path(responses).name == "responses.jsonl"
    return migrations.read_record(path).get("settings", {}).get("answer_pattern", "") if is_ours else ""


def is_finished(out: Path) -> bool:
    saved = migrations.read_record(out / "scores.json")
    return len(saved.get("scores", [])) >= len(saved.get("settings", {}).get("data", []))


def read_stored_record(out: str) -> migrations.Record:
    """The record in an output directory, if there is one. A directory of other responses is an error."""
    saved = migrations.read_record(Path(out) / "scores.json")
    if not saved and (Path(out) / "responses.jsonl").exists():
        raise InputError(f"{out} already holds responses.jsonl; choose another --out")
    return saved


def summarize_vote(answers: list[str | None]) -> Row:
    """A question's vote, and the fraction of its responses that match it."""
    vote = majority_vote(answers)
    return {"vote": vote, "agreement": fmean(same_answer(answer, vote) for answer in answers)}


class Results:
    """A model's scores.json and responses.jsonl. `rows` holds each data set's responses so far."""

    def __init__(self, cfg: Config, preamble: Messages, sets: dict[str, list[Question]]):
        self.out, self.rows = distributed.run_on_rank_zero(lambda: self.acquire_directory(cfg, preamble, sets))

    def acquire_directory(
        self, cfg: Config, preamble: Messages, sets: dict[str, list[Question]]
    ) -> tuple[Path, dict[str, list[Row]]]:
        names = ("samples", "temperature", "top_p", "max_new_tokens", "seed", "dtype", "answer_pattern")
        settings = {name: getattr(cfg, name) for name in names} | {"preamble": preamble}
        settings["data"] = [hash_questions(questions, "content", "gold") for questions in sets.values()]
        identity = Identity(cfg, ModelFiles(cfg.model), chain(*sets.values()), settings)
        out = Path(cfg.out) if cfg.out else identity.choose_directory("evaluate", "scores.json", is_finished)
        self.lock, saved = files.acquire_lock(out / "lock", out), read_stored_record(str(out))
        new_record: migrations.Record = identity.record | {"model": cfg.model, "scores": {}}
        self.record = identity.reconcile_record(saved, out, is_finished(out)) if saved else new_record
        files.write_json(out / "scores.json", self.record)

        stored = files.read_jsonl(out / "responses.jsonl")  # in the order of the sets
        if any(row.get("question") != q.content for row, q in zip(stored, chain(*sets.values()), strict=False)):
            raise InputError(f"{out / 'responses.jsonl'} has been edited; restore it, or choose another --out")
        remaining = iter(stored)
        rows = {name: [row | {"data": name} for row in islice(remaining, len(sets[name]))] for name in sets}
        files.write_jsonl(out / "responses.jsonl", chain(*rows.values()))  # without a truncated final line
        print_rank_zero(
            f"Writing to {out}" + (f", which holds the responses to {len(stored)} questions" if stored else "")
        )
        return out, rows

    def append_responses(self, name: str, questions: list[Question], groups: Groups) -> None:
        rows = []
        for q, group in zip(questions, groups, strict=True):
            responses = {"responses": [row.text for row in group], "truncated": [not row.stopped for row in group]}
            rows.append(
                {"data": name, "row": q.row, "question": q.content, "gold": gold.serialize_gold(q.gold)}
                | summarize_vote([row.answer for row in group])
                | responses
            )
        self.rows[name] += rows
        if fsdp.get_rank() == 0:
            files.append_jsonl(self.out / "responses.jsonl", rows)
            files.sync_files([self.out / "responses.jsonl"])

    def write_scores(self, scores: dict[str, Any]) -> None:
        if fsdp.get_rank() == 0 and len(scores) >= len(self.record["scores"]):
            files.write_json(self.out / "scores.json", self.record | {"scores": scores})


def write_regraded(name: str, path: str, pattern: str, scores: dict[str, Any], rows: list[Row]) -> None:
    """In the directory that the responses came from, only the scores are replaced."""
    settings = {"responses": files.compute_digest([row["responses"] for row in rows]), "answer_pattern": pattern}
    out, record = Path(name), {"format": migrations.FORMAT, "settings": settings}
    if (out / "responses.jsonl").resolve() == Path(path).resolve():
        if not is_finished(out) or ((out / "scores.json").exists() and pattern != read_saved_pattern(path)):
            raise InputError(
                f"{out} holds an evaluation that is unfinished, or of another pattern; choose another --out"
            )
        files.write_json(out / "scores.json", record | migrations.read_record(out / "scores.json") | {"scores": scores})
        return
    with files.acquire_lock(out / "lock", out):
        if (read_stored_record(name) or record).get("settings") != record["settings"]:
            raise InputError(f"{out} holds other responses; choose another --out")
        files.write_json(out / "scores.json", record | {"scores": scores})
        files.write_jsonl(out / "responses.jsonl", rows)


def read_responses(path: str) -> list[Row]:
    rows, counts = tables.read_table(path, ["responses"]).rows, dict[str, int]()
    golds = gold.parse_gold_column([row.get("gold") for row in rows])
    for number, row in enumerate(rows, 1):
        texts = row.get("responses")
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise InputError(f'row {number} of {path} has no list of texts under "responses"')
        if not (
            isinstance(truncated := row.get("truncated") or [], list)
            and all(flag in (True, False) for flag in truncated)
        ):
            raise InputError(
                f'row {number} of {path} has {truncated!r} under "truncated"; give a list of true and false'
            )
        row["data"], row["gold"] = str(row.get("data", path)), gold.serialize_gold(golds[number - 1])
        if (count := counts.setdefault(row["data"], len(texts))) != len(texts):
            raise InputError(
                f"row {number} of {path} has {len(texts)} responses and others {count}; give every row the same number"
            )
    return rows


def format_scores(scores: dict[str, dict[str, Any]]) -> str:
    """Percentages, each with its standard error."""
    names = list(dict.fromkeys(name for row in scores.values() for name in row if "@" in name and "_" not in name))
    names += ["agreement"] * any("agreement" in row for row in scores.values()) + ["unanswered", "truncated"]
    body = [
        [title, str(row["questions"]), *(format_percent(row.get(name), row.get(f"{name}_stderr")) for name in names)]
        for title, row in scores.items()
    ]
    return format_table(["data", "questions", *names], body)
