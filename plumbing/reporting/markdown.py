"""Markdown tables that are also readable in a terminal."""

import re

from plumbing.console import escape_control_characters


def format_percent(mean: float | None, spread: float | None = None) -> str:
    return "" if mean is None else f"{100 * mean:.1f}" + (f" +- {100 * spread:.1f}" if spread else "")


def escape_cell(text: str) -> str:
    """A cell may hold a user's text. Keep it on one line, and escape what Markdown would interpret."""
    return re.sub(r"[|$*`<\[]|\\(?![a-zA-Z])", r"\\\g<0>", escape_control_characters(" ".join(text.split())))


def format_table(header: list[str], body: list[list[str]]) -> str:
    header, *body = ([escape_cell(cell) for cell in row] for row in (header, *body))
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rows = [header, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
