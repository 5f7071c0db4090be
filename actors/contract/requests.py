"""What callers hand to the service. Values in these are already encoded and checked."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.options import Overrides
from ...workflow.values.codec import Json


@dataclass(slots=True)
class NewRun:
    definition: Definition
    context: dict[str, Json] = field(default_factory=dict)
    """Laid over the definition's own."""
    metadata: Json | None = None
    """Replaces the definition's own."""
    queue: str | None = None
    idempotency_key: str | None = None
    trace: str | None = None


@dataclass(slots=True)
class NewJob:
    task: str
    payload: Json = EMPTY_OBJECT
    options: Overrides = ()
    args: Json | None = None
    delay: float = 0
    run_at: float | None = None
    """Seconds since the Unix epoch; takes the place of `delay`."""
    idempotency_key: str | None = None
    metadata: Json = EMPTY_OBJECT
    trace: str | None = None
    call_key: str | None = None
    """From `ctx.enqueue`: the handler's job id, a colon, and what names this call on each of its attempts."""


@dataclass(slots=True)
class NewSchedule:
    """Starts `job` or `run`, whichever is given."""

    name: str
    cron: str
    timezone: str = "UTC"
    overlap: Literal["allow", "skip"] = "allow"
    job: NewJob | None = None
    run: NewRun | None = None


@dataclass(slots=True)
class Decision:
    approved: bool
    by: str | None = None
    data: Json = "null"
    reason: str | None = None
    idempotency_key: str | None = None


@dataclass(slots=True, kw_only=True)
class Paging:
    """Newest first unless `oldest_first`. With a cursor, `offset` has no effect."""

    created_after: datetime | None = None
    """Inclusive."""
    created_before: datetime | None = None
    limit: int = 50
    offset: int = 0
    cursor: str | None = None
    oldest_first: bool = False
    include_total: bool = False


@dataclass(slots=True, kw_only=True)
class RunFilter(Paging):
    name: str | None = None
    state: str | None = None
    status: str | None = None
    parent_id: str | None = None
    top_level: bool = False
    """Leaves out child runs."""
    idempotency_key: str | None = None


@dataclass(slots=True, kw_only=True)
class JobFilter(Paging):
    task: str | None = None
    state: str | None = None
    queue: str | None = None
    run_id: str | None = None
    idempotency_key: str | None = None


@dataclass(slots=True, kw_only=True)
class DeadLetterFilter(Paging):
    task: str | None = None
    queue: str | None = None
    replayed: bool | None = None


@dataclass(slots=True)
class WorkerProfile:
    id: str
    """New each time that a worker starts."""
    queues: tuple[str, ...] | None = None
    """None means every queue."""
    tasks: tuple[TaskDeclaration, ...] | None = None
    """None for a worker that cannot name its tasks, as QueueFlow's cannot."""
    concurrency: int | None = None
    host: str | None = None
    pid: int | None = None
    process_tasks: tuple[str, ...] = ()
    """Those of its tasks that run in a child process."""
    processes: int = 0
    """How many jobs of those it can run at once."""


@dataclass(frozen=True, slots=True)
class AppProcess:
    """An engine or a remote worker that has an app."""

    id: str
    """Its worker's."""
    release: str
    """A digest of all that its app declares, but for its tasks' versions."""
    versions: str
    """A digest of those. A task that reads a constant, such as the host's name, has many in one release."""
    marks: tuple[str, ...]
    """What the app's other releases have in common with this one."""
    tasks: tuple[TaskDeclaration, ...]
