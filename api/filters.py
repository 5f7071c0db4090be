"""The keyword arguments of the list calls, and their checks."""

from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime
from enum import StrEnum
from typing import Any, TypedDict, TypeVar, get_args

from .actors.contract.new_jobs import task_name
from .actors.contract.requests import Paging
from .workflow.definition.task_spec import Declared
from .workflow.errors import InvalidInput
from .workflow.messages import suggest

F = TypeVar("F", bound=Paging)


class PageOptions(TypedDict, total=False):
    created_after: datetime | None
    created_before: datetime | None
    limit: int
    offset: int
    cursor: str | None
    oldest_first: bool
    include_total: bool


class RunListOptions(PageOptions, total=False):
    name: str | None
    state: str | None
    status: str | None
    parent_id: str | None
    top_level: bool
    idempotency_key: str | None


class JobListOptions(PageOptions, total=False):
    task: Declared | str | None
    state: str | None
    queue: str | None
    run_id: str | None
    idempotency_key: str | None


class DeadLetterOptions(PageOptions, total=False):
    task: Declared | str | None
    queue: str | None
    replayed: bool | None


def make_filter(kind: type[F], options: Mapping[str, Any], **words: type[StrEnum]) -> F:
    """`words` has the valid values of some options: a misspelt state would otherwise just match nothing."""
    known: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    given = {name: value for name, value in options.items() if value is not None}
    if "task" in given:
        given["task"] = task_name(given["task"])
    for name, value in given.items():
        if name not in known:
            raise InvalidInput(f"there is no filter {name!r}{suggest(name, known)}")
        if not isinstance(value, known[name]):
            wanted, *_ = get_args(known[name]) or (known[name],)  # Without its `| None`.
            raise InvalidInput(f"{name} must be {wanted.__name__}, not {type(value).__name__}")
        if isinstance(value, datetime) and value.utcoffset() is None:
            raise InvalidInput(f"{name} has no time zone: give it one, as in datetime.now(UTC)")
        if name in words:
            if value not in list(words[name]):
                raise InvalidInput(f"{name} must be one of {', '.join(words[name])}; not {value!r}")
            given[name] = str(value)
    return kind(**given)
