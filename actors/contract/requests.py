"""What callers hand to the service, and the rules that more than one way in applies to it.

Each way in (the Python API, REST and RPC) checks a request once, and the service trusts it.
"""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any, Literal, Self, cast

from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.errors import InvalidInput
from ...workflow.messages import past_limit
from ...workflow.options import Overrides, check_integer, check_name, check_queue_name
from ...workflow.rules.keys import Keyed
from ...workflow.rules.releases import DeclaredWorkflow
from ...workflow.size_limits import Limits
from ...workflow.values.codec import Json, byte_length, error_text


def optional_name(name: str | None, what: str) -> str | None:
    return None if name is None else check_name(name, what)


def check_key(key: str | None) -> str | None:
    return None if key is None else check_name(key, "the idempotency key")


def members_bytes(context: dict[str, Json]) -> int:
    return sum(map(byte_length, chain(context, context.values())))


def check_batch_size(jobs: int, limits: Limits, what: str = "a batch") -> None:
    if jobs > limits.batch_jobs:
        raise InvalidInput(f"{what} has {jobs:,} jobs: {past_limit('batch_jobs', limits.batch_jobs, 'jobs')}")


@dataclass(slots=True)
class NewRun:
    definition: Definition
    context: dict[str, Json] = field(default_factory=dict)
    """Merged into the definition's context, replacing values of the same name."""
    metadata: Json | None = None
    """Replaces the definition's own."""
    queue: str | None = None
    idempotency_key: str | None = None
    trace: str | None = None
    tags: Json | None = None
    keyed: Keyed | None = field(default=None, kw_only=True)
    chosen_id = cast("str | None", None)
    """Not a field, so that no request can set it. Only work from the outbox comes with its id."""

    def checked(self) -> Self:
        """Checks all but the JSON, which is checked as it is encoded."""
        self.queue = None if self.queue is None else check_queue_name(self.queue)
        self.idempotency_key = check_key(self.idempotency_key)
        return self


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
    tags: Json | None = None
    keyed: Keyed | None = field(default=None, kw_only=True)
    chosen_id = cast("str | None", None)
    """As for a run."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """From the JSON that one of the worker's own processes made of it."""
        job = cls(**fields)
        job.options = tuple(map(tuple, fields["options"]))
        job.keyed = fields["keyed"] and Keyed(**fields["keyed"])
        return job


@dataclass(slots=True)
class NewSchedule:
    """Starts `job` or `run`, whichever is given."""

    name: str
    cron: str
    timezone: str = "UTC"
    overlap: Literal["allow", "skip"] = "allow"
    job: NewJob | None = None
    run: NewRun | None = None
    catch_up: int = 1
    """The most missed firings to make up."""
    by_name: list[str] | None = None
    """Set if each firing starts the workflow that is then registered under the run's name: the names in
    the run's context that the caller gave, as against the definition's own."""


@dataclass(slots=True)
class NewBackfill:
    start: datetime
    end: datetime
    """Exclusive."""
    max_parallel: int | None = None

    def checked(self) -> Self:
        for what, time in (("start", self.start), ("end", self.end)):
            if not isinstance(time, datetime):
                raise InvalidInput(f"{what} must be a datetime, not {type(time).__name__}")
            if time.utcoffset() is None:
                raise InvalidInput(f"{what} has no time zone: give it one, as in datetime.now(UTC)")
        if self.start.year <= 1970:
            raise InvalidInput(f"start must be after 1970, not in {self.start.year}")
        if self.end <= self.start:
            raise InvalidInput("end must be later than start: the range includes its start, but not its end")
        if self.max_parallel is not None:
            self.max_parallel = check_integer(self.max_parallel, "max_parallel", 1, 1000)
        return self


@dataclass(slots=True)
class Decision:
    approved: bool
    by: str | None = None
    data: Json = "null"
    reason: str | None = None
    idempotency_key: str | None = None
    call: int | None = None
    """Which of a function's gates of that name. By default, the one that has waited longest."""

    def checked(self, limits: Limits) -> Self:
        """Checks all but the data, which is checked as it is encoded."""
        if self.reason is not None and not isinstance(self.reason, str):
            raise InvalidInput(f"the reason must be text, not {type(self.reason).__name__}")
        if self.call is not None:
            check_integer(self.call, "call", 0, 2**63 - 1)
        self.reason = self.reason and error_text(self.reason, limits)
        self.by, self.idempotency_key = optional_name(self.by, "by"), check_key(self.idempotency_key)
        return self


@dataclass(slots=True)
class NewSignal:
    name: str
    data: Json = "null"
    idempotency_key: str | None = None

    def checked(self) -> Self:
        """Checks all but the data, which is checked as it is encoded."""
        self.name = check_name(self.name, "the signal's name")
        self.idempotency_key = check_key(self.idempotency_key)
        return self


def check_signal_options(hold: float | None, start: NewRun | None) -> None:
    if hold is not None and start is not None:
        raise InvalidInput(
            "give hold or start, not both: each says what to do when the key has no active run"
        )
    if start is not None and (start.keyed is not None or start.idempotency_key is not None):
        raise InvalidInput(
            "the run to start takes the signal's key and idempotency key: give it none of its own"
        )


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
class WorkFilter(Paging):
    """What lists of runs and of jobs share."""

    key: str | None = None
    state: str | list[str] | None = None
    """Of several, any one."""
    ended_after: datetime | None = None
    """Inclusive."""
    ended_before: datetime | None = None
    tags: Json | None = None
    """It must have them all."""

    @property
    def states(self) -> list[str] | None:
        return [self.state] if isinstance(self.state, str) else self.state


@dataclass(slots=True, kw_only=True)
class RunFilter(WorkFilter):
    name: str | None = None
    status: str | None = None
    parent_id: str | None = None
    top_level: bool = False
    """Leaves out child runs."""
    blocked: bool = False
    """Only the runs that the engine paused."""
    idempotency_key: str | None = None


@dataclass(slots=True, kw_only=True)
class JobFilter(WorkFilter):
    task: str | None = None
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
    """Two releases that share a mark are of the same app."""
    tasks: tuple[TaskDeclaration, ...]
    workflows: tuple[DeclaredWorkflow, ...] = ()
    runs_handlers: bool = True
