"""Options that several commands share. Each option can also be set by its CALLBOARD_* variable."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..workflow.errors import InvalidInput

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def option(flag: str, *names: str, **settings: Any) -> Callable[[F], F]:
    """`click.option`, where `--api-port` is read from CALLBOARD_API_PORT too, in whichever command."""
    variable = "CALLBOARD_" + flag.partition("/")[0].lstrip("-").replace("-", "_").upper()
    return click.option(flag, *names, **{"envvar": variable, "show_envvar": True, **settings})


def duration(text: str | float) -> float:
    """An option's type: seconds, or a number with a unit."""
    parts = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|[smhd]?)\s*", str(text))
    if parts is None or not math.isfinite(length := float(parts[1]) * _UNITS[parts[2]]):
        raise click.BadParameter(f"{text!r} is not a length of time, such as 30, 500ms, 5m, 2h or 7d")
    return length


def json_value(text: str) -> Any:
    """An option's type: JSON, read exactly."""
    from ..workflow.codec import parse

    try:
        return parse(text, "the value")
    except InvalidInput as error:
        raise click.BadParameter(str(error)) from None


def json_object(text: str) -> dict[str, Any]:
    value = json_value(text)
    if not isinstance(value, dict):
        raise click.BadParameter('it must be a JSON object, such as {"order_id": 123}')
    return value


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
json_option = option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
