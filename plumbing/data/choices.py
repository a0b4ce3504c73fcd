"""Multiple choice: parse and format a row's options, and convert its gold answer to an option's letter."""

import re
from collections.abc import Callable
from string import ascii_uppercase as LETTERS
from typing import Any

from plumbing.data import cells
from plumbing.errors import InputError

Options = dict[str, str]  # maps the file's label for each option to its text
LIST_COLUMNS = ["options", "choices", "answer_choices"]
# The prefix and the labels of column names for one option per column: A, B, ...; optionA, ...; option1, ...
COLUMN_SERIES = [
    (prefix, labels)
    for prefix in ("", "option", "choice", "op", "answer")
    for labels in (LETTERS, [str(n) for n in range(1, 27)])
    if prefix or labels is LETTERS
]
EXPLICIT_PREFIXES = ("option", "choice")  # the other prefixes also name operands or alternative answers


def parse_options(value: Any) -> Options:
    """Accept a list, {"A": ...}, ARC's {"label": [...], "text": [...]}, or a list of {"label": ..., "text": ...}."""
    if not value:
        return {}
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        pairs = list(zip(value.get("label") or LETTERS, value["text"], strict=False))
    elif isinstance(value, dict):
        pairs = list(value.items())
    else:
        if isinstance(value, str) and re.fullmatch(r"\[[-\d.,\s]*\]", value):  # a serialized list of numbers
            value = value[1:-1].replace(",", " ").split()
        if len(entries := cells.parse_list(value)) > len(LETTERS):
            raise InputError(f"a row has {len(entries)} options; the limit is {len(LETTERS)}")
        pairs = [
            (entry.get("label", letter), entry.get("text", entry.get("value", entry)))
            if isinstance(entry, dict)
            else (letter, entry)
            for letter, entry in zip(LETTERS, entries, strict=False)
        ]
    options = {cells.parse_text(label).upper(): cells.parse_text(text) for label, text in pairs}
    unprefixed = {
        label: text[prefix.end() :].strip()
        for label, text in options.items()
        if (prefix := re.match(rf"\(?{re.escape(label)} ?[).:]", text, re.IGNORECASE))
    }
    return unprefixed if len(unprefixed) == len(options) > 1 else options


def format_options(options: Options) -> str:
    """Return one lettered line per option. A single text, such as "a) 4, b) 6", is formatted already."""
    if len(options) == 1:
        return "".join(options.values())
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options.values(), strict=False) if text)


def contains_options(question: str, options: Options) -> bool:
    lines = zip(LETTERS, options.values(), strict=False)
    return all(re.search(rf"\b{letter}[).:]+\s*{re.escape(text)}", question) for letter, text in lines if text)


def find_letter(key: str, keys: list[str]) -> str | None:
    return dict(zip(keys, LETTERS, strict=False)).get(key)


def normalize_number(text: str) -> str:
    """Map 2, 2.0 and 2 cm to one string. Other text is returned unchanged."""
    match = re.fullmatch(r"\$?(-?\d+(?:\.\d+)?)(?: [a-zA-Z ]+|[%°])?", text)
    return str(float(match[1])) if match else text


# The ways in which a gold answer can identify an option. Each returns the option's letter, or None.
DECODERS: dict[str, Callable[[str, Options], str | None]] = {
    "label": lambda gold, options: find_letter(re.sub(r"^\(?(\w)([).:]( .*)?)?$", r"\1", gold).upper(), [*options]),
    "text": lambda gold, options: (
        find_letter(gold, [*options.values()])
        or find_letter(normalize_number(gold), [*map(normalize_number, options.values())])
    ),
    "zero_based": lambda gold, options: find_letter(gold.removesuffix(".0"), [str(i) for i in range(len(options))]),
    "one_based": lambda gold, options: find_letter(gold.removesuffix(".0"), [str(i + 1) for i in range(len(options))]),
}


def select_labeled_rows(
    answer_cells: list[Any], golds: list[str | None], row_options: list[Options]
) -> dict[int, tuple[str, Options]]:
    """Return the gold and the options of each row that has both, by row index."""
    rows = {}
    for i, (cell, gold, options) in enumerate(zip(answer_cells, golds, row_options, strict=True)):
        if isinstance(cell, str) and cell.strip() in options.values():  # an option may be prose, or "None"
            gold = cell.strip()
        if gold and len(options) > 1:
            rows[i] = gold, options
    return rows


def is_conventional_layout(labels: list[str]) -> bool:
    return labels[:3] == ["A", "B", "C"]


def is_letter_answer(gold: str, options: Options) -> bool:
    """Check for a gold answer such as "b", "B) 6", "Option B" or "A, C"."""
    words = set(re.findall(r"\w+", gold.upper())) - {"OPTION", "CHOICE", "AND"}
    is_letter_list = bool(words) and words <= set(LETTERS[: len(options)])
    return is_letter_list or (not gold[0].isdigit() and DECODERS["label"](gold, options) is not None)


def are_operands(question: str, options: Options) -> bool:
    """Check that every value is a number in `question`, ignoring signs. A coefficient of 0 or 1 may be implicit."""
    numbers = {normalize_number(number) for number in re.findall(r"\d+(?:\.\d+)?", question)}
    values = {normalize_number(text.removeprefix("-")) for text in options.values() if text}
    return bool(values & numbers) and values <= numbers | {"0.0", "1.0"}


def is_multiple_choice(
    questions: list[str], answer_cells: list[Any], golds: list[str | None], row_options: list[Options]
) -> bool:
    """Decide, by a majority of rows, whether columns with ambiguous names such as a and b contain options."""
    is_conventional = is_conventional_layout(list(row_options[0]))
    has_operands = 2 * sum(map(are_operands, questions, row_options)) > len(questions)
    rows = select_labeled_rows(answer_cells, golds, row_options).values()
    if not rows:
        return is_conventional and not has_operands
    decoders = list(DECODERS.values())
    if has_operands:  # a result can equal an operand or an index by coincidence
        decoders = [DECODERS["text"]] if is_conventional else []
    match_count = sum(is_letter_answer(*row) or any(decode(*row) for decode in decoders) for row in rows)
    return 2 * match_count > len(rows)


def convert_golds_to_letters(
    answer_cells: list[Any], golds: list[str | None], row_options: list[Options]
) -> list[str | None]:
    """Apply the one of DECODERS that matches the most rows. Rows with no options keep their gold."""
    rows = select_labeled_rows(answer_cells, golds, row_options)
    decoded = {name: {i: decode(*row) for i, row in rows.items()} for name, decode in DECODERS.items()}
    match_counts = {name: sum(map(bool, letters.values())) for name, letters in decoded.items()}
    best = max(match_counts, key=lambda name: match_counts[name])
    tied = [name for name in ("zero_based", "one_based") if match_counts[name] == match_counts[best] > 0]
    if best == "text" and tied and all(decoded[name] != decoded[best] for name in tied):
        raise InputError("the answers could be the options' texts or their indices; write them as letters")
    letters = list(golds)
    for i, (gold, _) in rows.items():  # a file may mix letters with texts, but all its integers use one decoder
        fallback = None if gold.removesuffix(".0").isdigit() else decoded["label"][i] or decoded["text"][i]
        letters[i] = decoded[best][i] or fallback
    return letters
