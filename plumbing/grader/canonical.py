"""Map an answer to a hashable canonical form of its value, without its units."""

import re
from collections import Counter
from collections.abc import Hashable
from functools import lru_cache

from plumbing.grader.algebra import make_constant, parse_expression
from plumbing.grader.units import NON_UNIT_WORD, UNIT_SUFFIX

MAX_LENGTH, MAX_BRACKETS = 400, 60  # an answer that exceeds either limit is compared as text
# The last entry maps full-width digits and signs.
SYMBOL_REPLACEMENTS = str.maketrans({
    "−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "÷": "/", "²": "^2", "³": "^3",
    "π": r"\pi ", "θ": r"\theta ", "∞": r"\infty ", "√": r"\sqrt ", "½": r"\frac12", "¼": r"\frac14", "¾": r"\frac34",
    "~": " ", "$": "", "€": "", "£": "", "¥": "", **{chr(0xFEE0 + code): chr(code) for code in range(40, 63)},
})  # fmt: skip
COMMAND_ALIASES = {
    "": "left right big Big bigl bigr displaystyle rm bf mathbf mathit boldsymbol bm",
    "Ω": "Omega", " ": "quad qquad", "*": "cdot times", "/": "div",
    r"\frac": "dfrac tfrac cfrac", r"\binom": "dbinom tbinom", "≤": "le leq leqslant", "≥": "ge geq geqslant",
    "≠": "ne neq", "<": "lt", ">": "gt", "±": "pm", "∪": "cup", "∈": "in", "°": "degree", r"\emptyset": "varnothing",
    r"\text": "textbf textit textrm textnormal mbox mathrm operatorname", r"\dots": "ldots cdots",
}  # fmt: skip
COMMAND_REPLACEMENTS = {
    **{"\\" + name: replacement for replacement, names in COMMAND_ALIASES.items() for name in names.split()},
    **{"\\" + symbol: "" for symbol in "!$()[]"},
    **{"\\" + symbol: " " for symbol in ",;: "},
    r"\%": "%",
}
INTEGER = re.compile(r"-?[0-9]+")
RELATIONS = "=<>≤≥≠∈"
# Text that would be misparsed as arithmetic: a word or a permutation, a hexadecimal number, 0.(3), or a date.
NOT_ARITHMETIC = re.compile(
    r"^[a-zA-Z ]{2,}$|(?<![\\a-zA-Z])([a-zA-Z]{4}|[A-Z]{2})|\\text ?\{ ?\w\w|\d[A-F]\w*_|\.\d*\(\d"
    r"|^\d+(?P<separator>[-/])\d+(?P=separator)\d+$|^(19|20)\d\d(-\d\d| - \d\d - \d\d)$"
)
VARIABLE = r"([a-zA-Z]|\\[a-z]+)(_\w|_\{\w+\})?"
CHOICE = re.compile(
    r"(?:(?i:option|choice):? )?\(?(?P<letter>[A-Ja-j])"
    r"(?:(?P<delimiter>\)|[.:](?= |$))[.:]? ?+(?P<text>(?![-+] |[*/^=<>,;_∪]).*))?"
)
CLASS_LABEL = re.compile(r"(?=.*[^\W\d_]{3})[^\W\d_][\w /&'.,-]*")  # case-insensitive words, such as Sci/Tech


@lru_cache(maxsize=2**14)
def canonicalize(answer: str) -> Hashable:
    if exceeds_size_limit(answer):
        return "".join(answer.split())
    if INTEGER.fullmatch(answer):  # fast path
        return make_constant(int(answer))
    text = normalize_notation(answer)
    if choice := match_choice(text):
        return canonicalize_item(choice["letter"])
    return canonicalize_list(normalize_notation(text.casefold()) if CLASS_LABEL.fullmatch(text) else text)


def exceeds_size_limit(answer: str) -> bool:
    return len(answer) > MAX_LENGTH or sum(map(answer.count, "({[√")) > MAX_BRACKETS


def match_choice(text: str) -> re.Match[str] | None:
    """Match a multiple-choice letter, alone or before the option's text: (B) 14, B) 14, B. 14, B: 14."""
    plain_text = " ".join(re.sub(r"\\text ?\{([^{}]*)\}|^\{([^{}]*)\}", r" \1\2 ", text).split())
    match = CHOICE.fullmatch(plain_text)
    if not match or not match["text"]:
        return match
    second_choice = re.search(r"(^|[ ,;(])[A-J]([).:]|$)", match["text"].removesuffix("° C").removesuffix("° F"))
    return match if match["letter"].isupper() and not second_choice else None


def normalize_notation(text: str) -> str:
    """Rewrite each symbol and each number format to a single notation."""
    text = re.sub(r"(?<=\d)(,\\! ?|\{,\}|\\,| )(?=\d{3}(?![\d/]))", "", text) if "_" not in text else text
    if r"\begin" not in text:  # outside a matrix, a doubled backslash is a leftover string escape
        text = re.sub(r"\\\\(?=[a-z]{2})", r"\\", text)
    text = re.sub(r"^\s*\*\*(.+)\*\*\.?\s*$", r"\1", text)
    text = re.sub(r"\\([a-zA-Z]+|.)", lambda m: COMMAND_REPLACEMENTS.get(m[0], m[0]), text)
    text = " ".join(text.translate(SYMBOL_REPLACEMENTS).replace("<=", "≤").replace(">=", "≥").split()).removesuffix(".")
    text = re.sub(r"\^ ?(\\circ|\{ ?\\circ ?\})", "°", text)
    text = re.sub(r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}", text)
    if (approximation := re.fullmatch(r"(.*\d.*)\\approx ?-?[\d.]+", text)) and is_constant(approximation[1]):
        text = approximation[1]
    or_delimiter = "∪" if re.search("[<>≤≥]", text) else ";"  # x < 1 or x > 2 is a union; 1 or 2 is a list
    for word, delimiter in (("and", ","), ("or", or_delimiter)):
        text = re.sub(rf",? ?(\\text ?\{{,? ?{word} ?\}}|(?<=[ )]){word}(?=[ (]))", delimiter, text)
    text = re.sub(r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1", text)
    if not re.search(r"[(\[]|\\\{", text):  # in brackets, (2,100) is a pair
        text = re.sub(r"(?<![\d,.])[1-9]\d{0,2}(,\d{3})+(?!,?\d)", lambda m: m[0].replace(",", ""), text)
    mixed_number = r"(^|[-+(\[{,=] ?)(\d+)(?: ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))| (\d+)/(\d+)(?![\d.]))"
    text = re.sub(mixed_number, lambda m: m[1] + "({}+{}/{})".format(*filter(None, m.groups()[1:])), text)
    repeating_decimal = r"(?<![\d.])(\d*\.(\d*))\\overline\{(\d+)\}"
    return re.sub(repeating_decimal, lambda m: f"({m[1]}0+{m[3]}/{'9' * len(m[3])}{'0' * len(m[2])})", text).strip()


def is_constant(text: str) -> bool:
    return not re.search("[a-zA-Z]", re.sub(r"\\(frac|sqrt|pi|infty)", "", text))


def split_top_level(text: str, delimiters: str) -> list[str]:
    """Split `text` at the `delimiters` outside all brackets. Return [part, delimiter, part, ...]."""
    if set(delimiters).isdisjoint(text):
        return [text.strip()]
    parts, depth, start = [], 0, 0
    for match in re.finditer(rf"[{delimiters}()\[\]{{}}]", text):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if depth < 0:
            return [text]
        if depth == 0 and match[0] in delimiters:
            parts += [text[start : match.start()].strip(), match[0]]
            start = match.end()
    return [*parts, text[start:].strip()]


def unwrap_brackets(text: str, opening: str, closing: str) -> str | None:
    """Return the content of the bracket pair that encloses all of `text`, or None."""
    match = re.fullmatch(f"(?:{opening})(.*?)(?:{closing})", text)
    return match[1].strip() if match and split_top_level(match[1] + ",", ",")[-2:] == [",", ""] else None


def canonicalize_list(text: str) -> Hashable:
    """Canonicalize an unordered list or set. Assignments to distinct variables, x=1, y=2, become the tuple (1, 2)."""
    if members := unwrap_brackets(text, r"\\\{", r"\\\}"):
        text = re.sub(r"^([a-z]) ?(\||\\mid|:)(?=.*\1)", "", members)  # {x | x < 1} is its condition
    items = split_top_level(unwrap_brackets(text, r"\\text ?\{|\{", r"\}") or text, ",;")[::2]
    relations = [split_top_level(part, RELATIONS)[::2] for item in items for part in split_top_level(item, "∪")[::2]]
    names = [next((side for side in sides if not is_constant(side)), "") for sides in relations if len(sides) > 1]
    if len(set(names)) > 1:
        if len(set(names)) == len(names) == len(items) and not re.search("[;<>≤≥≠∈∪]", text):
            return "(", *(canonicalize_item(item) for _, item in sorted(zip(names, items, strict=True))), ")"
        return canonicalize_text(text)
    expanded_items = [item.replace("±", sign) for item in items for sign in ("+-" if item.count("±") == 1 else "±")]
    if len(expanded_items) == 1:
        return canonicalize_item(expanded_items[0])
    if all(canonicalize_text(item).isalpha() for item in items):  # names, as in "from tallest to shortest"
        return "order", *map(canonicalize_item, items)
    return "list", frozenset(Counter(map(canonicalize_item, expanded_items)).items())


def canonicalize_item(text: str) -> Hashable:
    """Canonicalize one list item: a relation, a union, a tuple or an interval, a matrix, or a quantity."""
    if INTEGER.fullmatch(text):  # fast path
        return make_constant(int(text))
    if len(parts := split_top_level(text, "∪")[::2]) > 1:
        return "∪", frozenset(map(canonicalize_item, parts))
    if len(sides := split_top_level(text, RELATIONS)) > 1:
        return canonicalize_relation(sides)
    if len(cells := split_top_level(unwrap_brackets(text, r"[(\[]", r"[)\]]") or "", ",")[::2]) > 1:
        return text[0], *map(canonicalize_item, cells), text[-1]
    if matrix := re.fullmatch(r"\\begin\{([pb]matrix)\}((?:(?!\\begin).)*?)(?:\\\\ ?)?\\end\{\1\}", text):
        rows = [row.split("&") for row in matrix[2].split(r"\\")]
        return "matrix", *(tuple(canonicalize_item(cell.strip()) for cell in row) for row in rows)
    return canonicalize_quantity(text)


def canonicalize_relation(parts: list[str]) -> Hashable:
    """Map x = 5 to 5, and 1 < x <= 2 to (1, 2]. Other relations keep their operands."""
    if set(parts[1::2]) <= set(">≥"):
        parts = [{">": "<", "≥": "≤"}.get(part, part) for part in reversed(parts)]
    sides, operators = parts[::2], "".join(parts[1::2])
    variable = re.fullmatch(rf"({VARIABLE})(\([a-z]\))?|\([a-z](, ?[a-z])+\)|\|?[A-Z]{{2}}\|?", sides[0])
    if re.fullmatch("=+|∈", operators):
        if variable and variable[1] not in re.findall(r"\\[a-z]+|[a-zA-Z]", " ".join(sides[1:])):
            sides = sides[1:]
        values = frozenset(map(canonicalize_item, sides))  # 3 + 4 = 7 has one value
        return next(iter(values)) if len(values) == 1 else (operators[0], values)
    indices = [index for index, side in enumerate(sides) if not is_constant(side)]
    if re.fullmatch("[<≤]{1,2}", operators) and len(indices) == 1 and re.fullmatch(VARIABLE, sides[indices[0]]):
        lower = parts[: 2 * indices[0]] or [r"-\infty", "<"]
        upper = parts[2 * indices[0] + 1 :] or ["<", r"\infty"]
        if len(lower) == len(upper):
            opening = "[" if lower[1] == "≤" else "("
            closing = "]" if upper[0] == "≤" else ")"
            return opening, canonicalize_item(lower[0]), canonicalize_item(upper[1]), closing
    return operators, *map(canonicalize_item, sides)


def canonicalize_quantity(text: str) -> Hashable:
    """Return the value without its unit, or the canonical text if it cannot be parsed."""
    magnitude = text
    while (unit := UNIT_SUFFIX.search(magnitude)) and unit.start() and not NON_UNIT_WORD.search(unit[0]):
        magnitude = magnitude[: unit.start()].strip()
    # Remove a unit only from a constant: sin 30° keeps its degrees, and 1 - 20% its percent sign.
    operands = split_top_level(text, "-+")[:-1:2]
    is_percent_change = "%" in text and any(re.search(r"[\d)}]$", operand) for operand in operands)
    magnitude = unwrap_text_commands(magnitude if is_constant(magnitude) and not is_percent_change else text)
    integer_range = re.fullmatch(r"([0-9]+) ?- ?([0-9]+)", magnitude)  # 10-12 is a range more often than a difference
    if NOT_ARITHMETIC.search(magnitude) or (integer_range and int(integer_range[1]) < int(integer_range[2])):
        return canonicalize_text(text)
    try:
        return parse_expression(magnitude.lower() if re.fullmatch(r"\(?[A-J]\)?", magnitude) else magnitude)
    except ValueError:
        return canonicalize_text(text)


def unwrap_text_commands(text: str) -> str:
    return re.sub(r"\\text ?\{([^a-zA-Z{}]*[a-zA-Z]?[^a-zA-Z{}]*)\}", r" \1 ", text).strip()


def canonicalize_text(text: str) -> str:
    """Remove insignificant spaces and braces, and case-fold words."""
    text = re.sub(r"\\text ?\{([^{}]*)\}", r" \1 ", text)
    text = re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", text)
    text = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))
    return text.casefold() if re.fullmatch(r"[^\W\d_]+|[^\W\d_]{2,}([-'][^\W\d_]+)+", text) else text
