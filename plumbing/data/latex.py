r"""Restore LaTeX commands whose backslash was read as an escape: "\frac" in JSON or Python is a form feed and "rac"."""

import re
from typing import Any

# The first letter of the command that each control character replaced.
ESCAPE_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
# Sequences that do not occur in plain text or source code.
UNAMBIGUOUS_ESCAPE = re.compile(
    r"""
    [\b](?=[a-z])
    | \a(?=(?:lpha|ngle|pprox|rc(?:sin|cos|tan)?|st|leph|rraystretch|llowbreak)(?![a-z]))
    | \f(?=(?:rac|box|orall|rown|ootnotesize)(?![a-z]))
    | \n(?=(?:abla|otin|oalign)(?![a-z]))
    | \r(?=(?:ight(?:arrow|leftharpoons)?|angle|floor|ceil|vert|brace|enewcommand)(?![a-z]))
    | \t(?=(?:imes|heta|riangle(?:left|right)?|herefore)(?![a-z]))
    | \t(?=(?:ext(?:bf|it|rm|tt|sf|normal)?|ilde)\{ | frac[{\d])
    | \v(?=(?:ec|dots|ar(?:phi|epsilon|theta|nothing))(?![a-z]) | space\{)
    """,
    re.VERBOSE,
)
# Sequences that could be real whitespace before a word, and are restored only in a formula. Indentation is excluded.
AMBIGUOUS_ESCAPE = re.compile(r"(?<![\n\t])\t(?=(?:anh?|au|op?)(?![a-z]))|\n(?=(?:eq|mid)(?![a-z]))|\r(?=ho|m)")
# \ne and \nu look like a line break before a variable, so they need an inline formula that has another escape.
SINGLE_LETTER_ESCAPE = re.compile(r"\n(?=[eu](?![a-z]))")
# Group 1 is a formula in $, $$, \( or \[ delimiters. Escaped dollars and prices such as "$5 or $6" do not match it.
MATH = re.compile(r"\\\$|(\$\$[^$]*+\$\$|\$(?! )[^$]++(?<!\s)\$(?!\d)|\\[(\[](?:[^\\]|\\[^()\[\]])*+\\[)\]])")
# Reading a text file converts the carriage return of \right to a newline.
NEWLINE_RIGHT = re.compile(r"\n(?=ight(?:[)\]|.\\]|arrow))")


def restore_command(match: re.Match[str]) -> str:
    return "\\" + ESCAPE_LETTERS[match[0]]


def restore_formula(match: re.Match[str]) -> str:
    formula = match[1]
    if not formula or not (UNAMBIGUOUS_ESCAPE.search(formula) or AMBIGUOUS_ESCAPE.search(formula)):
        return match[0]
    formula = AMBIGUOUS_ESCAPE.sub(restore_command, formula)
    is_display = formula.startswith(("$$", r"\["))
    return formula if is_display else SINGLE_LETTER_ESCAPE.sub(restore_command, formula)


def restore_backslashes(value: Any) -> Any:
    """Return a copy of `value` with the commands restored in all its nested strings."""
    if isinstance(value, list):
        return [restore_backslashes(item) for item in value]
    if isinstance(value, dict):
        return {key: restore_backslashes(item) for key, item in value.items()}
    if not isinstance(value, str) or value.isprintable():
        return value
    text = MATH.sub(restore_formula, value)
    return UNAMBIGUOUS_ESCAPE.sub(restore_command, NEWLINE_RIGHT.sub(r"\\r", text))
