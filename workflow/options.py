"""A job's options, and the checks on names and durations that every entry point shares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, Final, Literal, TypeAlias, TypedDict, TypeVar, get_args

from .errors import InvalidInput
from .messages import show, suggest

Duration: TypeAlias = float | timedelta
Backoff: TypeAlias = Literal["fixed", "linear", "exponential"]

_Word = TypeVar("_Word", bound=str)

DAY: Final = 86_400
LARGEST_COUNT: Final = 2**31 - 1
NAME_BYTES: Final = 1024
QUEUE_NAME_BYTES: Final = 128
LONGEST_DURATION: Final = 36_500 * DAY
"""Keeps every deadline within what a datetime can hold."""


class Options(TypedDict, total=False):
    """Job options as keyword arguments. None means not set."""

    queue: str | None
    priority: int | None
    timeout: Duration | None
    max_retries: int | None
    retry_delay: Duration | None
    retry_max_delay: Duration | None
    backoff: Backoff | None
    jitter: float | None


Overrides: TypeAlias = tuple[tuple[str, Any], ...]
"""The options that someone set, checked, with durations in seconds. A tuple, so that it can be a key."""


@dataclass(frozen=True, slots=True)
class JobOptions:
    """Every option of a job, resolved. The defaults are QueueFlow's."""

    queue: str = "default"
    priority: int = 0
    timeout: float = 300
    max_retries: int = 3
    retry_delay: float = 60
    retry_max_delay: float = 3600
    backoff: Backoff = "exponential"
    jitter: float = 0.1


def resolve_options(chosen: Mapping[str, Any]) -> JobOptions:
    """Fills in the defaults. The default cap on a retry's wait never shortens a delay that was chosen."""
    options = JobOptions(**chosen)
    if "retry_max_delay" not in chosen and options.retry_delay > options.retry_max_delay:
        return replace(options, retry_max_delay=options.retry_delay)
    return options


def check_options(options: Mapping[str, Any], spelling: Mapping[str, str] | None = None) -> Overrides:
    """Raises InvalidInput for an unknown option or a value out of range. Drops those that are None.

    `spelling` gives the names that the user knows the options by, where those differ.
    """
    if not options:
        return ()
    checked = []
    for name, value in options.items():
        check = _CHECKS.get(name)
        if check is None:
            raise InvalidInput(f"unknown option {show(name)}{suggest(name, _CHECKS)}")
        if value is not None:
            checked.append((name, check(value, spelling.get(name, name) if spelling else name)))
    checked.sort()
    return tuple(checked)


def seconds(duration: Duration, what: str, *, positive: bool = False, most: int = LONGEST_DURATION) -> float:
    """Raises InvalidInput unless the duration is a finite number of seconds, not negative, or a timedelta.

    Whole seconds come back as an int, so that equal durations are written alike.
    """
    number = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise InvalidInput(f"{what} must be a number of seconds or a timedelta, not {show(duration)}")
    if not 0 <= number <= most or (positive and number == 0):
        bounds = f"more than 0 and at most {most:,}" if positive else f"from 0 to {most:,}"
        raise InvalidInput(f"{what} must be {bounds} seconds, not {show(number)}")
    return int(number) if number == math.floor(number) else float(number)


def check_integer(value: object, what: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidInput(f"{what} must be an integer from {least:,} to {most:,}, not {show(value)}")
    return int(value)


def check_choice(value: object, what: str, choices: tuple[_Word, ...]) -> _Word:
    for choice in choices:
        if value == choice:
            return choice
    raise InvalidInput(f"{what} cannot be {show(value)}{suggest(value, choices)}")


def check_name(name: str, what: str, most_bytes: int = NAME_BYTES) -> str:
    """Raises InvalidInput unless this is text that is not blank and that both stores can hold."""
    if type(name) is not str:
        if not isinstance(name, str):
            raise InvalidInput(f"{what} must be a string, not {show(name)}")
        name = str.__str__(name)
    if not name or name.isspace():
        raise InvalidInput(f"{what} must not be blank")
    if "\0" in name:
        raise InvalidInput(f"{what} must not contain a NUL character: {show(name)}")
    try:
        size = len(name) if name.isascii() else len(name.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} must not contain a lone surrogate: {show(name)}") from None
    if size > most_bytes:
        raise InvalidInput(f"{what} must be at most {most_bytes:,} bytes, not {size:,}: {show(name)}")
    return name


def check_queue_name(name: str, what: str = "a queue's name") -> str:
    name = check_name(name, what, QUEUE_NAME_BYTES)
    if " " in name or not name.isprintable():
        raise InvalidInput(f"{what} must not contain whitespace or control characters: {show(name)}")
    return name


def _check_fraction(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidInput(f"{what} must be a number from 0 to 1, not {show(value)}")
    return abs(float(value))


_CHECKS: Final[dict[str, Callable[[Any, str], object]]] = {
    "queue": check_queue_name,
    "priority": partial(check_integer, least=-(2**31), most=2**31 - 1),
    "timeout": partial(seconds, positive=True, most=DAY),
    "max_retries": partial(check_integer, least=0, most=1000),
    "retry_delay": partial(seconds, most=30 * DAY),
    "retry_max_delay": partial(seconds, most=30 * DAY),
    "backoff": partial(check_choice, choices=get_args(Backoff)),
    "jitter": _check_fraction,
}
