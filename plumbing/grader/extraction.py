"""Extract the final answer from a response or a reference solution."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from plumbing.grader.canonical import VARIABLE, canonicalize

BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s*(-?[\d.]*\d|(?<=\s)[a-zA-Z])(?=\s*\$|\s*\\[\])]|\.?\s*$))")
BRACE = re.compile(r"\\.|[{}]")
ELLIPSIS = re.compile(r"\.{3}|…|\\[lc]?dots")
INEQUALITY = re.compile(r"[<>≤≥]|\\[lg]eq?\b")
SPACING = re.compile(r"\\(?:q?quad|text|mbox|[,;:! ()\[\]])|[\s$~{}*]")
LEFT_HAND_SIDE = rf"(?P<variable>{VARIABLE}(\([a-z]\))?|[A-Z]{{2}})"
LIST_SEPARATOR = re.compile(rf"(,|,?and|,?or)({LEFT_HAND_SIDE}=)?")
ASSIGNMENT = re.compile(rf"{LEFT_HAND_SIDE}\s*=")
# The lookbehinds require the variable to be the whole left-hand side, which x is not in 2x = or y - x =.
ASSIGNMENT_BEFORE_BOX = re.compile(
    rf"(?<![\w\\^+/-])(?<![-+*/] ){LEFT_HAND_SIDE}(?:{SPACING.pattern})*+=(?:{SPACING.pattern})*+$"
)
MAX_EMPHASIS_DEPTH = 3  # bold, italics and inline code
# A pair of Markdown delimiters at word boundaries. 2*3*4, z^* and __init__ do not match.
# The bound on the content's length keeps the search linear on a line of unclosed delimiters.
EMPHASIS = re.compile(
    r"(?<![^\s>:(])(?!__[a-z]+__)(?P<delimiter>\*{1,3}|_{1,3}|`)"
    r"(?P<content>(?!\s|(?P=delimiter)).{0,400}?[^\s^\\])(?P=delimiter)(?!\*)(?:(?!\w)|(?<=:\*\*))"
)


class Box(NamedTuple):
    content: str  # empty if the closing brace is missing
    preceding_text: str  # since the previous non-empty box


def extract_answer(text: str, pattern: str = "") -> str | None:
    """Return the content of the last box, or group 1 of the last match of `pattern`, or None if there is neither.

    Only the text after the last </think> is searched, unless `pattern` itself contains <think> or </think>.
    """
    final_text = text.rpartition("</think>")[2]
    if "<think>" in final_text:  # the model may still retract an answer in unfinished reasoning
        return None
    if not pattern:
        return extract_final_boxes(final_text)
    return extract_last_match(text if "think>" in pattern else final_text, pattern)


def extract_all_boxes(text: str) -> str | None:
    """Return a reference solution's answer: the list of all its boxed values."""
    return join_boxes([box for box in find_boxes(text) if box.content])


def extract_last_match(text: str, pattern: str) -> str | None:
    """Return group 1 of the last match, without Markdown emphasis. If the group has a box, return the box's content."""
    # The original text is the fallback for a pattern that matches the emphasis delimiters themselves.
    matches = list(re.finditer(pattern, remove_emphasis(text))) or list(re.finditer(pattern, text))
    if not matches:
        return None
    answer = remove_emphasis(matches[-1][1] or "").strip()
    return extract_final_boxes(answer) if BOX.search(answer) else answer or None


def remove_emphasis(text: str) -> str:
    for _ in range(MAX_EMPHASIS_DEPTH):
        text = EMPHASIS.sub(r"\g<content>", text)
    return text


def extract_final_boxes(text: str) -> str | None:
    """Return the last box's content. Final boxes that are separated only by a comma, "and" or "or" form one list."""
    final_boxes: list[Box] = []
    for box in reversed(list(find_boxes(text))):
        if not box.content:
            break
        final_boxes.append(box)
        if not continues_list(box):
            break
    return join_boxes(final_boxes[::-1])


def find_boxes(text: str) -> Iterator[Box]:
    """Yield the boxes in order, except for empty ones and placeholders, which echo the prompt's format instruction."""
    matches = list(BOX.finditer(text))
    previous_end = 0
    for index, match in enumerate(matches):
        limit = matches[index + 1].start() if index + 1 < len(matches) else len(text)
        content, end = (match[1], match.end()) if match[1] else read_braced_content(text, match.end(), limit)
        if content is None or not is_placeholder(content):
            yield Box(content or "", text[previous_end : match.start()])
            previous_end = end


def read_braced_content(text: str, start: int, limit: int) -> tuple[str | None, int]:
    """Return the text from `start` to the closing brace, and the index after it. Without one, return (None, limit)."""
    depth = 1
    for match in BRACE.finditer(text, start, limit):
        depth += (match[0] == "{") - (match[0] == "}")
        if depth == 0:
            return text[start : match.start()].strip(), match.end()
    return None, limit


def is_placeholder(content: str) -> bool:
    return not re.search(r"\d", content) and (bool(ELLIPSIS.fullmatch(content)) or canonicalize(content) == "")


def continues_list(box: Box) -> bool:
    return bool(LIST_SEPARATOR.fullmatch(SPACING.sub("", box.preceding_text)))


def join_boxes(boxes: list[Box]) -> str | None:
    """Join the boxes into one answer without duplicates."""
    if len(boxes) <= 1:
        return boxes[0].content if boxes else None
    keep_variables = assigns_distinct_variables(boxes)
    items = [parse_assignment(box) if keep_variables else ("", box.content) for box in boxes]
    unique_items = {(variable, canonicalize(item)): item for variable, item in items}.values()
    # x < 1 or x > 2 is a union, and x = 1 or y = 2 is not a tuple, so both keep their "or".
    has_alternatives = any(continues_list(box) and "or" in box.preceding_text for box in boxes[1:])
    keep_or = has_alternatives and (keep_variables or any(map(INEQUALITY.search, unique_items)))
    return (" or " if keep_or else ", ").join(unique_items)


def assigns_distinct_variables(boxes: list[Box]) -> bool:
    """Return whether the boxes are the values of different variables, and so cannot be compared in any order."""
    if len({canonicalize(box.content) for box in boxes}) == 1 and not all(map(continues_list, boxes[1:])):
        return False  # alternative solutions repeat one value under different names
    # Ignore subscripts: x_1 and x_2 are usually the roots of one equation.
    variables = {parse_assignment(box)[0].partition("_")[0] for box in boxes}
    return len(variables) > 1 and "" not in variables


def parse_assignment(box: Box) -> tuple[str, str]:
    """Return ("x", "x = 3") for a box of 3 after "x =", or of x = 3. Without a variable, return ("", content)."""
    if match := ASSIGNMENT.match(box.content):
        return match["variable"], box.content
    if match := ASSIGNMENT_BEFORE_BOX.search(box.preceding_text):
        return match["variable"], f"{match['variable']} = {box.content}"
    return "", box.content
