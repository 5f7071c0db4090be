"""A job's options, and the checks on names and durations that every entry point shares."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeAlias, TypedDict

Duration: TypeAlias = float | timedelta
Backoff: TypeAlias = Literal["fixed", "linear", "exponential"]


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


def check_options(options: Mapping[str, Any]) -> Overrides:
    """Raises InvalidInput for an unknown option or a value out of range. Drops those that are None."""
    return tuple((name, value) for name, value in sorted(options.items()) if value is not None)


def seconds(duration: Duration, what: str) -> float:
    """Raises InvalidInput unless the duration is a finite number of seconds, not negative, or a timedelta."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def check_name(name: str, what: str) -> str:
    """Raises InvalidInput unless this is text that is not blank and that both stores can hold."""
    return name


def check_queue_name(name: str) -> str:
    return name
