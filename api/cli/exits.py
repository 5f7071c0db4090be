"""How a command ends: its exit code, and one line that says why."""

import re
from enum import IntEnum
from typing import IO, Any

import click

from ..workflow.errors import Conflict, InvalidInput, NotFound
from .output.terminal import say

_PASSWORD = re.compile(r"(://[^/\s:@]*:).*(?=@)|(password=)[^&\s]+", re.I)


class Exit(IntEnum):
    OK = 0
    NOT_COMPLETED = 1
    """The run or job ended in another state than `completed`."""
    BAD_INPUT = 2
    NOT_FOUND = 3
    CONFLICT = 4
    UNAVAILABLE = 5
    """The store or the server cannot be used."""
    UNFINISHED = 6
    """The run or job had not ended when the command stopped waiting."""
    INTERRUPTED = 130
    CLOSED_PIPE = 141
    TERMINATED = 143


class Failure(click.ClickException):
    """Ends the command with one line on standard error."""

    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        # Errors quote bad arguments, and one of those may be a database URL with its password.
        super().__init__(_PASSWORD.sub(r"\1\2***", message))
        self.exit_code = int(code)  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        say(f"Error: {self.message}")


_CODES = {
    InvalidInput: Exit.BAD_INPUT,
    NotFound: Exit.NOT_FOUND,
    Conflict: Exit.CONFLICT,
    TimeoutError: Exit.UNFINISHED,
}


def failure_from(error: Exception) -> click.ClickException:
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return error
    if isinstance(error, click.UsageError):
        hint = f" (see `{error.ctx.command_path} --help`)" if error.ctx else ""
        return Failure(error.format_message().removesuffix(".") + hint)
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), Exit.UNAVAILABLE)
    return Failure(str(error) or type(error).__name__, code)
