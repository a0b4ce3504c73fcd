"""Load, filter and tokenize the questions for training, rephrasing and evaluation."""

import random
import re
from collections.abc import Callable

from plumbing.console import print_rank_zero
from plumbing.data import prompting, tables
from plumbing.data.chat import Chat, Messages
from plumbing.data.rows import (
    ANSWER_COLUMNS,
    CONTEXT_COLUMNS,
    QUESTION_COLUMNS,
    REPHRASED_COLUMNS,
    Columns,
    Question,
    build_questions,
)
from plumbing.errors import InputError
from plumbing.flags import Config

# Text that an earlier export corrupted. Matching rows are dropped; a file with over 10% of them is rejected.
CORRUPTION_PATTERNS = {
    "a prompt that is already in a chat template; give the plain questions":
        r"^(<\|\w+\|>|<｜|(<s> ?)?\[INST\]|(<bos>)?<start_of_turn>)",
    "a list or an object that was saved as text; use the JSON or parquet file that it came from":
        r"""^\[?\{['"](role|content|ground_truth|style)['"]:""",
}  # fmt: skip
ESCAPE_REASON = r"LaTeX whose backslash was read as an escape; in JSON, write \\frac for \frac"
UNRESTORED_ESCAPE = r"\f[a-z]"  # a command that latex.py does not list
# With cfg.drop_repaired_rows, nothing is restored and these rows are dropped. Stored work depends on this pattern.
LEGACY_ESCAPE = r"[\b\f][a-z]|\t(imes|ext\{|heta|riangle|frac)|\r(ight|angle)"
NO_QUESTION = r"(?i)|(grand )?totals?:?|```\w*"  # an empty cell, a totals row, or a Markdown code fence


def load_questions(source: str, cfg: Config, allow_fallback: bool = False) -> list[Question]:
    """With `allow_fallback`, as for --val-data, default column names replace column flags that the source lacks."""
    question_columns = [cfg.question_column, *prompting.parse_template_fields(cfg.question_template), *QUESTION_COLUMNS]
    other_columns = [cfg.answer_column, *ANSWER_COLUMNS, *REPHRASED_COLUMNS, *CONTEXT_COLUMNS]
    table = tables.read_table(source, list(filter(None, question_columns)), list(filter(None, other_columns)))
    if not table.rows:
        raise InputError(f"{source} has no rows; give a file with questions")
    columns = Columns(table, restore_latex=not cfg.drop_repaired_rows)
    try:
        questions = build_questions(columns, cfg, allow_fallback=allow_fallback)
    except InputError as error:
        raise InputError(f"in {source}, {str(error).removeprefix('error: ')}") from None
    if columns.unused_names:
        print_rank_zero(f"{source}: these columns are not used: {', '.join(columns.unused_names)}")
    if repaired_count := columns.count_repaired_rows():
        print_rank_zero(f"{source}: restored LaTeX backslashes in {repaired_count} of {len(table.rows)} rows")

    questions = filter_questions(questions, lambda q: not re.fullmatch(NO_QUESTION, q.text), source, "no question")
    escape_pattern = LEGACY_ESCAPE if cfg.drop_repaired_rows else UNRESTORED_ESCAPE
    for reason, pattern in (CORRUPTION_PATTERNS | {ESCAPE_REASON: escape_pattern}).items():
        questions = drop_corrupted(questions, re.compile(pattern), source, reason)
    unlabeled_count = sum(q.gold is None for q in questions)
    has_answer_column = any(name in columns for name in [cfg.answer_column, *ANSWER_COLUMNS])
    if unlabeled_count and (unlabeled_count < len(questions) or has_answer_column):
        print_rank_zero(f"{source}: {unlabeled_count} of {len(questions)} rows have no gold answer")
    return questions


def drop_corrupted(questions: list[Question], pattern: re.Pattern[str], source: str, reason: str) -> list[Question]:
    def is_intact(q: Question) -> bool:
        return not any(pattern.search(text or "") for text in (q.text, q.rephrased, q.gold))

    corrupted = [q for q in questions if not is_intact(q)]
    if len(corrupted) > len(questions) / 10:
        raise InputError(
            f"{len(corrupted)} of {len(questions)} rows of {source}, such as {corrupted[0].text[:60]!r}, have {reason}"
        )
    return filter_questions(questions, is_intact, source, reason)


def filter_questions(
    questions: list[Question],
    predicate: Callable[[Question], bool],
    source: str,
    reason: str,
    remedy: str = "check the file",
) -> list[Question]:
    """Drop the questions that fail `predicate`, and print their number and `reason`."""
    kept = [q for q in questions if predicate(q)]
    if not kept:
        raise InputError(f"every row of {source} has {reason}; {remedy}")
    if len(kept) < len(questions):
        print_rank_zero(f"{source}: dropped {len(questions) - len(kept)} of {len(questions)} rows with {reason}")
    return kept


def filter_labeled(questions: list[Question], source: str) -> list[Question]:
    return filter_questions(questions, lambda q: q.gold is not None, source, "no answer", "use --answer-column")


def deduplicate(questions: list[Question], source: str) -> list[Question]:
    first = {str(q.content): q for q in reversed(questions)}
    return filter_questions(questions, lambda q: first[str(q.content)] is q, source, "a repeated question")


def tokenize_questions(
    questions: list[Question],
    source: str,
    chat: Chat,
    cfg: Config,
    pairs: bool = False,
    build_content: Callable[[Question], str | Messages] = lambda q: q.content,
) -> list[Question]:
    """Set each question's prompt from `build_content(question)`. With `pairs`, drop it if either prompt is too long."""
    for q, prompt in zip(questions, chat.encode([build_content(q) for q in questions]), strict=True):
        q.prompt = prompt
    if pairs:
        rephrasings = [q.prepend_history(q.rephrased or "") for q in questions]
        for q, prompt in zip(questions, chat.encode(rephrasings), strict=True):
            q.rephrased_prompt = prompt

    def get_prompt_length(q: Question) -> int:
        return max(len(q.prompt), len(q.rephrased_prompt))

    reason, remedy = f"a prompt over {cfg.max_prompt_tokens} tokens", "raise --max-prompt-tokens"
    questions = filter_questions(
        questions, lambda q: get_prompt_length(q) <= cfg.max_prompt_tokens, source, reason, remedy
    )
    reason, remedy = "a token for which the model has no embedding", "check that the tokenizer is this model's"
    questions = filter_questions(
        questions, lambda q: max([0, *q.prompt, *q.rephrased_prompt]) < chat.vocab_size, source, reason, remedy
    )
    if (longest := max(map(get_prompt_length, questions))) + cfg.max_new_tokens > chat.context_length:
        raise InputError(
            f"a prompt of {longest} tokens and {cfg.max_new_tokens} new ones exceed the model's {chat.context_length}; "
            "lower --max-new-tokens or --max-prompt-tokens"
        )
    return questions


def print_first_prompt(questions: list[Question], source: str, chat: Chat) -> None:
    """Print the first prompt and gold, so that the user can check that the right columns were read."""
    prompt, answer = chat.tokenizer.decode(questions[0].prompt), questions[0].gold
    if len(prompt) > 2000:
        prompt = f"{prompt[:1000]}\n[{len(prompt) - 2000:,} more characters]\n{prompt[-1000:]}"
    quoted = "".join(f"  | {line}\n" for line in prompt.splitlines())
    print_rank_zero(
        f"The first prompt of {source}:\n{quoted}"
        + (f"Its gold answer: {answer}" if answer else "It has no gold answer.")
    )


def split_validation(questions: list[Question], max_count: int) -> tuple[list[Question], list[Question]]:
    """Hold out a tenth of the labeled questions, with their duplicates. The split does not depend on --seed."""
    labeled = list({q.key: q for q in questions if q.gold is not None}.values())
    validation = random.Random(0).sample(labeled, min(max_count, len(labeled) // 10))
    validation_keys = {q.key for q in validation}
    return [q for q in questions if q.key not in validation_keys], validation
