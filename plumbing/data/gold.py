"""Parse the gold answer in a cell. A placeholder or prose gives None."""

import re
from typing import Any

from plumbing.data import cells
from plumbing.errors import InputError
from plumbing.grader import extract_all_boxes

MISSING = re.compile(r"NA|\\N|[?\-–—.]*|(?i:nan|null|<na>|#?n/a|n\.a\.|tbd|todo|#[a-z/0]+[!?])")
MISSING_AMONG_NUMBERS = re.compile(
    r"(?i)(none|unknown|missing|proof|not ?found|see [a-z ]+|varies|answers [a-z ]*vary)\.?"
)


def parse_gold(value: Any) -> str | None:
    """Accept text, verl's {"ground_truth": ...}, a conversation with a final reply, or a list of answers."""
    if isinstance(value, dict) and "ground_truth" in value:
        return parse_gold(value["ground_truth"])
    if isinstance(value, dict) and "text" in value:  # SQuAD's list of equivalent answers
        return parse_gold(cells.parse_list(value["text"])[:1])
    if cells.is_conversation(value):
        return parse_gold_text(cells.parse_conversation(value)[2])
    answers = dict.fromkeys(parse_gold_text(cells.parse_text(item)) for item in cells.parse_list(value))
    return ", ".join(filter(None, answers)) or None


def parse_gold_text(text: str) -> str | None:
    """Return the answer after ####, in a box, or after a final "the answer is"; otherwise the text itself."""
    if match := re.search(r"####([^\n#]*)$", text):
        text = match[1].strip()
    if re.search(r"\\(boxed|fbox)", text):
        return extract_all_boxes(text)
    *before, last = re.split(r"(?i)\banswer(?: is\b:?|:)", text)
    if before and "\n" not in last.strip():
        text = re.split(r"(?<=[\d$])\. |,? (?:because|since) ", last.strip())[0].removesuffix(".")
    return None if MISSING.fullmatch(text) or is_prose(text) else text


def is_prose(text: str) -> bool:
    """Distinguish a solution or a comment from a short answer such as "New York" or "3 hours and 20 minutes"."""
    text = re.sub(r"\\(text\w*|mbox|begin|end)\s*\{[^{}]*\}", r"\\\1", text)
    word_count = len(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}+(?![({])", text))
    if word_count > 10 or (word_count and "\n" in text and r"\begin" not in text):
        return True
    ends_sentence = text.endswith((".", "!", "?"))
    if re.match(r"(I|[A-Za-z]{2,}),? ", text) and re.search(r"\d", text):
        return word_count + ends_sentence >= 3
    if word_count >= 2 and re.search(r"\d\. +[A-Z][a-z]", text):
        return True
    return word_count >= 4 and (ends_sentence or bool(re.search(r"\w{2}\. +[A-Z]", text)))


def parse_gold_column(values: list[Any], delimiter: str = "") -> list[str | None]:
    """Parse all cells, using the whole column to resolve ambiguous ones. `delimiter` is that of a CSV or TSV file."""
    golds = [parse_gold(value) for value in values]
    present = [gold for gold in golds if gold and not MISSING_AMONG_NUMBERS.fullmatch(gold)]
    if ambiguous := find_decimal_comma(present, delimiter):
        raise InputError(f"{ambiguous} may have a decimal comma; write a number as 0.5, and a list as 0, 5")
    if delimiter and (ambiguous := find_accounting_negative(present)):
        raise InputError(f"{ambiguous} may be a negative number; write it as -4 if it is negative, and otherwise as 4")
    if 2 * sum(gold[:2].isalpha() and len(gold) > 1 for gold in present) > len(present):
        return golds  # most answers are words, so "none" is a valid class label
    missing = [
        gold and MISSING_AMONG_NUMBERS.fullmatch(gold) and "boxed" not in str(value)
        for gold, value in zip(golds, values, strict=True)
    ]
    return [None if is_missing else gold for gold, is_missing in zip(golds, missing, strict=True)]


def find_decimal_comma(golds: list[str], delimiter: str) -> str | None:
    """Find an answer such as 0,5. Unless `delimiter` is ";", 1,000 is a thousand, and 1,2 beside 0.5 is a list."""
    if delimiter == ";":
        return next((gold for gold in golds if re.fullmatch(r"-?[\d.]++,\d+", gold)), None)
    if delimiter and not any(re.search(r"\d\.\d", gold) for gold in golds):
        return next((gold for gold in golds if re.fullmatch(r"-?\d++,(\d\d?|\d{4,})", gold)), None)
    return None


def find_accounting_negative(golds: list[str]) -> str | None:
    """Find an answer such as (4) or 4- in a column that has plain numbers."""
    if not any(re.fullmatch(r"-?[\d.]+", gold) for gold in golds):
        return None
    return next((gold for gold in golds if re.fullmatch(r"\(\d[\d.]*\)|\d[\d.]*-", gold)), None)


def serialize_gold(gold: str | None) -> str | None:
    """Format `gold` for an output file, boxing it if it would not round-trip through parse_gold_column."""
    return gold if gold is None or parse_gold_column([gold]) == [gold] else rf"\boxed{{{gold}}}"
