"""Errors that the user can correct."""

from plumbing.console import escape_control_characters


class InputError(SystemExit):
    """Exit with a one-line message that names the cause and the remedy, and no traceback."""

    def __init__(self, message: object):
        super().__init__("error: " + escape_control_characters(" ".join(str(message).removeprefix("error: ").split())))


class DivergenceError(InputError):
    """The weights or gradients are no longer finite."""
