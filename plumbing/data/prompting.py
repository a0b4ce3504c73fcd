"""Custom tasks: --question-template, and the few-shot examples of --examples."""

import re

from plumbing.data import cells, tables
from plumbing.errors import InputError

Examples = list[tuple[str, str]]
# A column name in braces, or an escape sequence. A shell passes \n as two characters.
FIELD = re.compile(r"\{\{|\}\}|\\\\n|\\n|\{([^{}]+)\}")
ESCAPES = {"{{": "{", "}}": "}", r"\\n": r"\n", r"\n": "\n"}


def parse_template_fields(template: str) -> list[str]:
    names = [match[1] for match in FIELD.finditer(template) if match[1]]
    if template and not names:
        raise InputError("--question-template names no column; write one in braces, as in '{question}'")
    return names


def fill_template(template: str, values: dict[str, str]) -> str:
    """Substitute in one pass, so that braces in `values` stay literal. Return "" if all values are empty."""
    if not any(values.values()):
        return ""
    return FIELD.sub(lambda match: values[match[1]] if match[1] else ESCAPES[match[0]], template).strip()


def read_examples(source: str) -> Examples:
    examples = []
    for number, row in tables.read_table(source, ["question"], ["response"]).numbered_rows.items():
        texts = {tables.normalize_column_name(name): value for name, value in row.items()}
        question, response = (cells.parse_text(texts.get(name)) for name in ("question", "response"))
        if not (question and response):
            raise InputError(f"row {number} of {source} needs a question and a response, in columns of those names")
        examples.append((question, response))
    if not examples:
        raise InputError(f"{source} has no rows; give a file of few-shot examples")
    return examples
