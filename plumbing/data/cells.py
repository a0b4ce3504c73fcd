"""Parse one cell of a table as text, a list or a conversation."""

import re
import reprlib
from typing import Any

from plumbing.data.chat import Messages
from plumbing.errors import InputError

MAX_CHARACTERS = 10**6
QUOTED_STRING = r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)\""""
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def parse_text(value: Any) -> str:
    """Return stripped text, unwrapping a list of one item. A leading form feed stays, so that it can be detected."""
    if isinstance(value, list) and len(value) <= 1:
        return parse_text(value[0]) if value else ""
    if isinstance(value, list | dict):
        raise InputError(
            f"a cell contains {reprlib.repr(value)}; select text columns with --question-column or --answer-column"
        )
    text = "" if value is None else str(value)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a cell of {len(text):,} characters exceeds the limit of {MAX_CHARACTERS:,}")
    return text if re.match(r"\f[a-z]", text) else text.strip()


def join_paragraphs(value: Any) -> str:
    return "\n\n".join(map(parse_text, value if isinstance(value, list) else [value]))


def parse_list(value: Any) -> list[Any]:
    """Return a list, parsing one that was serialized as text: ['4', '6']. Any other value becomes one item."""
    if isinstance(value, str) and re.fullmatch(rf"\[\s*((?:{QUOTED_STRING})[\s,]*+)++\]", parse_text(value)):
        return [re.sub(r"""\\([\\'"])""", r"\1", a or b) for a, b in re.findall(QUOTED_STRING, value)]
    return value if isinstance(value, list) else [value]


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "role" in m for m in value)


def parse_conversation(value: Any) -> tuple[Messages, str, str]:
    """Return the history, the last user message and the assistant's reply to it. Plain text is a user message."""
    if not is_conversation(value):
        return [], parse_text(value), ""
    messages = [{"role": parse_role(message), "content": parse_content(message.get("content"))} for message in value]
    user_index = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=None)
    if user_index is None:
        return [], "", ""
    history = [message for message in messages[:user_index] if message["content"]]
    reply = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    return history, messages[user_index]["content"], reply


def parse_role(message: dict[str, Any]) -> str:
    if (role := parse_text(message["role"]).lower()) not in ROLES:
        raise InputError(f"a message has the role {role[:80]!r}; expected system, user or assistant")
    return ROLES[role]


def parse_content(value: Any) -> str:
    """Accept text or content parts: [{"type": "text", "text": ...}]. A part with no text, such as an image, raises."""
    parts = value if isinstance(value, list) else [value]
    return "\n".join(parse_text(part.get("text") or part if isinstance(part, dict) else part) for part in parts)
