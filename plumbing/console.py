"""Terminal output that can contain users' text and model output."""

import re
import sys

from tqdm import tqdm

import fsdp


def escape_control_characters(text: str) -> str:
    """Write ESC as \\x1b, and so on, so that a terminal does not execute it. Newlines and tabs are kept."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def print_rank_zero(message: str) -> None:
    if fsdp.get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(escape_control_characters(message).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
