"""Output in which users' text stays text. Results go to standard output, and remarks to standard error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from ..workflow.wording import printable as printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text


def say(line: str) -> None:
    """A remark, on standard error."""
    click.echo(printable(line), err=True)


def show(line: str) -> None:
    """A line of the result, on standard output."""
    encoding = sys.stdout.encoding
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def show_json(value: Any) -> None:
    """Takes views too. The output is ASCII, so it suits any pipe and holds no control character."""
    import json

    from pydantic_core import to_jsonable_python

    click.echo(json.dumps(to_jsonable_python(value), indent=2))


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """For what this process prints, and what the processes that it starts do."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def cell(text: str, style: str = "") -> "Text":
    """For anything that rich draws."""
    from rich.text import Text

    return Text(printable(text), style)


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
