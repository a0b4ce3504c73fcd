"""Build a question from each row: find the columns, and join the context, the question and the options."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any

from plumbing.data import cells, choices, gold, latex, prompting
from plumbing.data.chat import Messages
from plumbing.data.tables import Table, normalize_column_name
from plumbing.errors import InputError
from plumbing.flags import SYSTEM, Config

# Default column names. The first that a table has is used, except that all context columns are, in this order.
QUESTION_COLUMNS = ["question", "problem", "prompt", "input", "query", "messages", "questions", "problems",
                    "question_stem", "original_question", "original", "instruction"]  # fmt: skip
REPHRASED_COLUMNS = ["rephrased_question", "rephrased", "rephrasing", "rewritten_question", "rewritten"]
ANSWER_COLUMNS = ["answer", "final_answer", "ground_truth", "gold", "target", "reward_model", "correct_answer",
                  "answer_key", "answer_index", "solution", "answers"]  # fmt: skip
CONTEXT_COLUMNS = ["instruction", "context", "passage", "paragraph", "article", "story", "body"]
PLACEHOLDER = r"<[\w ]*>|\[[A-Za-z ]*\]|\W*"  # such as <new question>, which a rephraser copies from its prompt


@dataclass
class Question:
    text: str  # the last user message, including its context and its options
    rephrased: str | None = None
    gold: str | None = None
    history: Messages = field(default_factory=list)  # the messages before `text`
    options: str = ""  # the suffix of `text` that a rephrasing must keep
    prompt: list[int] = field(default_factory=list)
    rephrased_prompt: list[int] = field(default_factory=list)
    row: int = 0  # the 1-based row number in the source file, blank rows counted
    start_vote: str | None = None  # in validation, the start model's majority vote

    def prepend_history(self, text: str) -> str | Messages:
        """Return `text` as a user message after the history, or as a string if there is no history."""
        return [*self.history, {"role": "user", "content": text}] if self.history else text

    @property
    def content(self) -> str | Messages:
        """The question with its history, as output files store it."""
        return self.prepend_history(self.text)

    @property
    def key(self) -> str:
        return normalize_question(self.content)

    @property
    def stem(self) -> str:
        return self.text.removesuffix(self.options).strip()


class Columns:
    """Access to a table's columns by normalized name, which tracks the used columns and the repaired rows."""

    def __init__(self, table: Table, restore_latex: bool):
        self.table = table
        self.rows = latex.restore_backslashes(table.rows) if restore_latex else table.rows
        self.keys = {name: normalize_column_name(name) for name in dict.fromkeys(chain(*table.rows)) if name.strip()}
        self.used_keys: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in self.keys.values()

    @property
    def unused_names(self) -> list[str]:
        return [name for name, key in self.keys.items() if key not in self.used_keys]

    def count_repaired_rows(self) -> int:
        """Count the rows in which LaTeX was restored in a used column."""
        used_names = [name for name, key in self.keys.items() if key in self.used_keys]
        return sum(
            any(original.get(name) != row.get(name) for name in used_names)
            for original, row in zip(self.table.rows, self.rows, strict=True)
        )

    def peek_cells(self, name: str) -> list[Any]:
        """Return each row's cell, or None where it has none, without marking the column as used."""
        spellings = [spelling for spelling, key in self.keys.items() if key == normalize_column_name(name)]
        return [next((row[spelling] for spelling in spellings if spelling in row), None) for row in self.rows]

    def read_cells(self, name: str) -> list[Any]:
        self.used_keys.add(normalize_column_name(name))
        return self.peek_cells(name)

    def find_name(self, kind: str, flag_value: str, defaults: list[str], allow_fallback: bool) -> str:
        """Return the name of the column for --{kind}-column, or "" if the column is optional and absent."""
        fallbacks = defaults if allow_fallback or not flag_value else []
        name = next((name for name in [flag_value, *fallbacks] if name and name in self), "")
        if not name and (kind == "question" or not fallbacks):
            raise InputError(
                f"there is no {flag_value or kind} column; name one of {', '.join(self.keys)} with --{kind}-column"
            )
        return name


def read_options(
    columns: Columns, questions: list[str], answer_cells: list[Any], golds: list[str | None]
) -> list[choices.Options]:
    """Read each row's options from one column per option, or from one column of lists."""
    list_column = next((name for name in choices.LIST_COLUMNS if name in columns), "")
    series = []
    for prefix, all_labels in choices.COLUMN_SERIES:
        names = list(takewhile(columns.__contains__, (prefix + label for label in all_labels)))
        if len(names) > 1:
            series.append((prefix in choices.EXPLICIT_PREFIXES, names, list(all_labels[: len(names)])))
    has_explicit_options = list_column or any(is_explicit for is_explicit, _, _ in series)
    for is_explicit, names, labels in series:
        if has_explicit_options and not (is_explicit or choices.is_conventional_layout(labels)):
            continue
        rows = zip(*map(columns.peek_cells, names), strict=True)
        row_options = [choices.parse_options(dict(zip(labels, row, strict=True))) for row in rows]
        if is_explicit or choices.is_multiple_choice(questions, answer_cells, golds, row_options):
            columns.used_keys.update(map(normalize_column_name, names))
            return row_options
    return list(map(choices.parse_options, columns.read_cells(list_column)))


def join_question(text: str, contexts: Iterable[str], options: str) -> str:
    """Join the contexts, `text` and the options as paragraphs. Skip a context that `text` already contains."""
    return "\n\n".join(filter(None, [*(context for context in contexts if context not in text), text, options]))


def apply_template(columns: Columns, template: str) -> tuple[list[Any], list[choices.Options]]:
    """Return each row's question, and its options, which are empty unless `template` names a column of them."""
    texts = {}
    row_options: list[choices.Options] = [{} for _ in columns.rows]
    for name in prompting.parse_template_fields(template):
        if name not in columns:
            raise InputError(
                f"there is no column {name!r} for --question-template; the columns are {', '.join(columns.keys)}"
            )
        if normalize_column_name(name) in map(normalize_column_name, choices.LIST_COLUMNS):
            row_options = list(map(choices.parse_options, columns.read_cells(name)))
            texts[name] = list(map(choices.format_options, row_options))
        else:
            texts[name] = list(map(cells.join_paragraphs, columns.read_cells(name)))
    rows = zip(*texts.values(), strict=True)
    return [prompting.fill_template(template, dict(zip(texts, row, strict=True))) for row in rows], row_options


def build_questions(columns: Columns, cfg: Config, allow_fallback: bool) -> list[Question]:
    """Return one question per row. With `allow_fallback`, default names replace column flags that match nothing."""
    has_rephrasings = any(name in columns for name in [cfg.rephrased_column, *REPHRASED_COLUMNS])
    is_pair_file = "original_question" in columns and has_rephrasings
    template = cfg.question_template
    if is_pair_file and not all(name in columns for name in prompting.parse_template_fields(template)):
        template = ""  # rephrase.py has applied it
    defaults = ["original_question"] if is_pair_file else QUESTION_COLUMNS
    question_column = "" if template else columns.find_name("question", cfg.question_column, defaults, allow_fallback)
    answer_column = columns.find_name("answer", cfg.answer_column, ANSWER_COLUMNS, allow_fallback)
    rephrased_column = columns.find_name("rephrased", cfg.rephrased_column, REPHRASED_COLUMNS, allow_fallback)

    question_cells, row_options = (
        apply_template(columns, template) if template else (columns.read_cells(question_column), [])
    )
    rephrased_cells = columns.read_cells(rephrased_column)
    if answer_column:
        answer_cells = columns.read_cells(answer_column)
    else:  # a conversation may end with the assistant's answer
        answer_cells = [cell if cells.is_conversation(cell) else None for cell in question_cells]
    context_cells = {
        name: columns.read_cells(name)
        for name in CONTEXT_COLUMNS
        if name in columns and name != normalize_column_name(question_column) and not template
    }
    golds = gold.parse_gold_column(answer_cells, columns.table.delimiter)
    histories, texts, _ = zip(*map(cells.parse_conversation, question_cells), strict=True)
    row_options = row_options or read_options(columns, list(texts), answer_cells, golds)
    golds = choices.convert_golds_to_letters(answer_cells, golds, row_options)

    questions = []
    for i, (row_number, options) in enumerate(zip(columns.table.numbered_rows, row_options, strict=True)):
        history = [m for m in histories[i] if m["role"] != "system" or m["content"] not in (SYSTEM, cfg.system)]
        contexts = {name: cells.join_paragraphs(column[i]) for name, column in context_cells.items()}
        text = texts[i] or contexts.get("instruction", "")  # Alpaca's layout leaves the input empty
        option_lines = "" if template or choices.contains_options(text, options) else choices.format_options(options)
        question = Question(
            text and join_question(text, contexts.values(), option_lines),
            gold=golds[i],
            history=history,
            options=option_lines,
            row=row_number,
        )
        rephrased = cells.parse_conversation(rephrased_cells[i])[1]
        if not re.fullmatch(PLACEHOLDER, rephrased):
            question.rephrased = join_question(rephrased, contexts.values(), option_lines)
        questions.append(question)
    return questions


def normalize_question(question: Any) -> str:
    """Return a key that ignores case and whitespace, to detect duplicates."""
    return " ".join(str(question).casefold().split())
