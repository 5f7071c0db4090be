"""Options that several commands share. Each option can also be set by its CALLBOARD_* variable."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from ..workflow.errors import InvalidInput

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(readable=False)
"""Completed as a path. Whatever opens it says what is wrong with it."""

_OFTEN_SET = {"--url", "--db", "--token", "--api-keys", "--jwt-secret", "--worker-token", "--metrics-token"}
"""Help names the variables of these. Beside every option, they would crowd out the meanings."""
_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """`click.option`, where `--api-port` is read from CALLBOARD_API_PORT too, in whichever command."""
    variable = "CALLBOARD_" + flag.partition("/")[0].lstrip("-").replace("-", "_").upper()
    return click.option(flag, *names, **{"envvar": variable, "show_envvar": flag in _OFTEN_SET, **settings})


def duration(text: str | float) -> float:
    """An option's type: seconds, or a number with a unit."""
    parts = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|[smhd]?)\s*", str(text))
    if parts is None or not math.isfinite(length := float(parts[1]) * _UNITS[parts[2]]):
        raise click.BadParameter(f"{text!r} is not a length of time, such as 30, 500ms, 5m, 2h or 7d")
    return length


def json_value(text: str) -> Any:
    """An option's type: JSON, read exactly. `@FILE` stands for that file's contents."""
    from ..workflow.values.codec import parse

    try:
        if text.startswith("@"):
            from ..workflow.files import file_text
            from .loading import read_file

            return parse(file_text(read_file(text[1:])), text[1:])
        return parse(text, "the value")
    except InvalidInput as error:
        raise click.BadParameter(str(error)) from None


def json_array(text: str) -> list[Any]:
    value = json_value(text)
    if not isinstance(value, list):
        raise click.BadParameter("it must be a JSON array, in square brackets")
    return value


def json_object(text: str) -> dict[str, Any]:
    value = json_value(text)
    if not isinstance(value, dict):
        raise click.BadParameter('it must be a JSON object, such as {"order_id": 123}')
    return value


def queue_names(text: str) -> list[str]:
    """An option's type. None at all is most likely an unset shell variable, and must not mean every queue."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise click.BadParameter("name at least one queue, or leave the option out for all of them")
    return names


def was_typed(parameter: str) -> bool:
    """As opposed to set by a variable, which may be meant for other commands."""
    return click.get_current_context().get_parameter_source(parameter) is ParameterSource.COMMANDLINE


def check_timeout_is_used(waits: bool, otherwise: str = "") -> None:
    """Beside a command that starts work, --timeout is easily taken for a limit on that work."""
    if was_typed("timeout") and not waits:
        raise click.UsageError(f"--timeout only says how long to wait: add --wait{otherwise}")


def words(choices: Iterable[str]) -> dict[str, Any]:
    """The settings of a filter whose choices are too many to stand beside its name."""
    listed = [str(choice) for choice in choices]
    return {"type": click.Choice(listed), "metavar": "WORD", "help": f"One of {', '.join(listed)}."}


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, listed in this order."""

    def decorate(function: F) -> F:
        for each in reversed(options):
            function = each(function)
        return function

    return decorate


log_options = together(
    option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        show_default=True,
    ),
    option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True),
)
timeout_option = option(
    "--timeout", type=duration, metavar="TIME", help="Stop waiting, such as after 90 or 5m."
)
drain_timeout_option = option(
    "--drain-timeout",
    type=duration,
    default="30",
    show_default=True,
    help="How long running tasks get to finish after a signal.",
)
json_option = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
