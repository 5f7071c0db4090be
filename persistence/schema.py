"""The tables, described once for every store.

A row is a list: its key, then the columns that change, then those that are written once. Putting a row
whose key exists replaces only the columns that change.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Row: TypeAlias = list[Any]

ColumnType: TypeAlias = Literal["text", "integer", "real", "json"]
"""A `json` column holds a nested list or object that no query looks inside."""


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    key_type: ColumnType
    changing: dict[str, ColumnType]
    fixed: dict[str, ColumnType]

    @property
    def columns(self) -> dict[str, ColumnType]:
        return {"id": self.key_type, **self.changing, **self.fixed}


# The ids of jobs, runs and dead letters sort in order of creation, so lists page by id.
JOBS = Table(
    "jobs",
    "text",
    changing={"state": "text", "retries": "integer", "ended_at": "real", "progress": "json"},
    fixed={
        "tenant": "text",
        "queue": "text",
        "task": "text",
        "run_id": "text",
        "idempotency_key": "text",
        "created_at": "real",
        "spec": "json",
    },
)

ATTEMPTS = Table("attempts", "text", changing={}, fixed={"attempt": "json"})
"""Attempts that did not complete. The id is `<job id>:<the delivery's number, padded>`."""

RUNS = Table(
    "runs",
    "text",
    changing={"state": "text", "status": "text", "ended_at": "real", "error": "text"},
    fixed={
        "tenant": "text",
        "name": "text",
        "version": "integer",
        "parent_id": "text",
        "root_id": "text",
        "idempotency_key": "text",
        "created_at": "real",
        "definition": "text",
        "spec": "json",
    },
)
"""`parent_id` and `root_id` are null for a run with no parent."""

RUN_FACTS = Table("run_facts", "text", changing={"facts": "json"}, fixed={})
"""A stretch of what happened to a run. The id is `<run id>:<first fact's number, padded>`."""

DEFINITIONS = Table("definitions", "text", changing={}, fixed={"graph": "text"})

DEAD_LETTERS = Table(
    "dead_letters",
    "integer",
    changing={"replayed_at": "real", "replay_job_id": "text"},
    fixed={
        "tenant": "text",
        "job_id": "text",
        "queue": "text",
        "task": "text",
        "reason": "text",
        "error": "text",
        "created_at": "real",
    },
)

RECEIPTS = Table(
    "receipts", "text", changing={"reply": "json", "subject": "text", "expires_at": "real"}, fixed={}
)
"""The reply to a call that must take effect once. `subject` is the run or job that it lasts as long as."""

CACHE = Table(
    "cache",
    "text",
    changing={"result": "text", "stored_at": "real", "expires_at": "real"},
    fixed={"tenant": "text", "task": "text"},
)

RATE_STARTS = Table("rate_starts", "text", changing={}, fixed={"expires_at": "real", "start": "json"})
"""Attempts that still count against a rate limit, so that a restart grants no extra burst."""

SCHEDULES = Table(
    "schedules",
    "text",
    changing={"schedule": "json"},
    fixed={"tenant": "text", "name": "text", "created_at": "real"},
)

SETTINGS = Table("settings", "text", changing={"value": "json"}, fixed={})
"""Small facts that a leader loads whole: task declarations, queues and pauses, the dead letters' counter."""

TABLES = {
    table.name: table
    for table in (
        JOBS,
        ATTEMPTS,
        RUNS,
        RUN_FACTS,
        DEFINITIONS,
        DEAD_LETTERS,
        RECEIPTS,
        CACHE,
        RATE_STARTS,
        SCHEDULES,
        SETTINGS,
    )
}
