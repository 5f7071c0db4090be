"""Every operation of the engine, named once. `Engine`, `Client`, the routes and the command line call these.

A write returns once it is on disk, and a read shows nothing that is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from ...workflow.definition.definition import Definition
from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.rules.releases import DeclaredSchedule
from ...workflow.state.outcome import Outcome
from ...workflow.values.codec import Json
from ..service.parcels import Excerpt, Parcel
from .delivery import Delivery
from .requests import (
    AppProcess,
    DeadLetterFilter,
    Decision,
    JobFilter,
    NewJob,
    NewRun,
    NewSchedule,
    Paging,
    RunFilter,
    WorkerProfile,
)
from .views import (
    ActivityView,
    DeadLetterView,
    Event,
    GateView,
    JobView,
    Page,
    QueueView,
    Replayable,
    RunSummary,
    RunView,
    ScheduleView,
    Stats,
    WorkerView,
)

DEFAULT_TENANT = "default"


class Service(Protocol):
    """What one tenant can do. Another tenant's id is NotFound."""

    async def declare_tasks(self, tasks: Sequence[TaskDeclaration]) -> None:
        """Gives this tenant's jobs their tasks' options until a worker declares those tasks."""

    async def list_tasks(self, served_here: bool = False) -> list[TaskDeclaration]:
        """By name. `served_here` keeps those that the engine's own processes run."""

    async def submit(self, run: NewRun) -> str: ...

    async def get_run(self, run_id: str) -> RunView: ...

    async def wait_run(self, run_id: str, timeout: float | None) -> RunView:
        """The run once it has ended, or as it is when the time is up."""

    async def get_definition(self, run_id: str) -> Definition: ...

    async def history(self, run_id: str, after: int = 0, limit: int = 10_000, wait: float = 0) -> list[Event]:
        """Events numbered above `after`. With none yet on a live run, waits up to `wait` for one."""

    async def cancel_run(self, run_id: str, compensate: bool = True) -> None: ...

    async def pause_run(self, run_id: str) -> None: ...

    async def resume_run(self, run_id: str) -> None: ...

    async def retry_run(self, run_id: str) -> None: ...

    async def decide(self, run_id: str, step: str, decision: Decision) -> None: ...

    async def list_runs(self, where: RunFilter) -> Page[RunSummary]: ...

    async def list_gates(self, paging: Paging) -> Page[GateView]: ...

    async def enqueue(self, jobs: Sequence[NewJob], idempotency_key: str | None = None) -> list[str]:
        """Stores all of the jobs or none. The key is that of the whole batch."""

    async def get_job(self, job_id: str) -> JobView: ...

    async def wait_job(self, job_id: str, timeout: float | None, while_state: str | None = None) -> JobView:
        """The job once it has ended (or left `while_state`, if given), or as it is when the time is up."""

    async def get_job_context(self, job_id: str) -> Json:
        """The context that the job sees, as one object."""

    async def cancel_job(self, job_id: str) -> None: ...

    async def cancel_jobs(self, where: JobFilter) -> int:
        """Cancels up to `where.limit` unfinished jobs, oldest first."""

    async def list_jobs(self, where: JobFilter) -> Page[JobView]: ...

    async def get_dead_letter(self, letter_id: int) -> DeadLetterView: ...

    async def list_dead_letters(self, where: DeadLetterFilter) -> Page[DeadLetterView]: ...

    async def list_replayable(self, where: DeadLetterFilter) -> Replayable:
        """What a bulk replay works through. Fixed beforehand, so that it never meets its own failures."""

    async def replay_dead_letter(self, letter_id: int) -> str:
        """Gives the new job's id. A step's job is replayed detached from its run."""

    async def list_queues(self) -> list[QueueView]: ...

    async def set_queue_paused(self, queue: str, paused: bool) -> None: ...

    async def list_workers(self) -> list[WorkerView]: ...

    async def stats(self) -> Stats: ...

    async def activity(self, seconds: float = 600) -> ActivityView:
        """The last ten minutes, hour or day: the shortest that covers `seconds`."""

    async def clear_cache(self, task: str | None = None) -> int: ...

    async def create_schedule(self, schedule: NewSchedule, replace: bool = False) -> str:
        """A name that is taken is a Conflict, unless `replace`."""

    async def get_schedule(self, schedule_id: str) -> ScheduleView: ...

    async def list_schedules(self, paging: Paging) -> Page[ScheduleView]: ...

    async def set_schedule_paused(self, schedule_id: str, paused: bool) -> None: ...

    async def delete_schedule(self, schedule_id: str) -> None:
        """A Conflict while a live process declares it."""

    async def introduce_app(self, process: AppProcess, schedules: Sequence[DeclaredSchedule]) -> None:
        """An engine's `WorkService.join`, which brings its release's schedules. No API key can call it."""


Standing: TypeAlias = Literal[
    "held", "stale", "unknown", "pending", "retrying", "completed", "failed", "cancelled"
]
"""How a lease stood when a call about it arrived: `held` if the token was current, `stale` if the job runs
under another, `unknown` if there is no such job, and otherwise the job's state."""


@dataclass(slots=True)
class Heartbeat:
    job_id: str
    token: int
    progress: Json | None = None


class WorkService(Protocol):
    """What a worker in another process can do, across tenants."""

    async def join(self, process: AppProcess) -> None:
        """Counts its release as live until it leaves, dies or stops renewing. May be repeated."""

    async def renew(self, process_id: str) -> bool:
        """False if it has been taken for gone, and must join again."""

    async def leave(self, process_id: str) -> None: ...

    async def attach(self, worker: WorkerProfile) -> None:
        """Stores the worker's declarations of tasks that no live release declares. May be repeated."""

    async def claim(
        self,
        worker: str | WorkerProfile,
        max_jobs: int,
        lease: float,
        wait: float,
        outcomes: Sequence[Outcome] = (),
    ) -> list[Delivery]:
        """Waits up to `wait` for jobs. A call that is cancelled takes none.

        `worker` is the id of one that has attached (else NotFound: attach again), or the profile of one that
        never does. `outcomes` are reported first, in the same commit as the claims that can be made at once.
        """

    async def take(
        self,
        worker: str | WorkerProfile,
        max_jobs: int,
        lease: float,
        wait: float,
        outcomes: Sequence[Outcome] = (),
    ) -> list[Parcel]:
        """`claim`, in the form that crosses a network: bounded in bytes, with large contexts only named."""

    async def read_context(
        self,
        job_id: str,
        token: int,
        depth: int,
        after: int | None = None,
        names: Sequence[str] | None = None,
    ) -> Excerpt | None:
        """Of a parcel's layer: the named values, or what follows `after`. None unless the job is held."""

    async def reconcile(self, worker_id: str, holding: Sequence[tuple[str, int]]) -> None:
        """Ends its waiting claims, and takes back at no cost the jobs that it does not list."""

    async def wait_revoked(self, worker_id: str, wait: float) -> list[tuple[str, int]]:
        """Its deliveries that were cancelled since it last asked. NotFound unless it has attached."""

    async def enqueue_for(
        self, worker_id: str, tenant: str, jobs: Sequence[NewJob], call_id: str, repeated: bool = False
    ) -> list[str]:
        """For a handler. AccessDenied unless the worker holds one of the tenant's jobs."""

    async def report(self, outcomes: Sequence[Outcome]) -> list[Standing]: ...

    async def heartbeat(self, beats: Sequence[Heartbeat], extend: float) -> list[Standing]:
        """Each lease that is held now ends `extend` seconds from now."""

    async def detach(self, worker_id: str, died: bool = False) -> None:
        """Takes back what the worker still holds: as lost deliveries if it died, else at no cost."""


class Host(Protocol):
    """An engine as a server sees it."""

    @property
    def work(self) -> WorkService: ...

    def service(
        self, tenant: str = DEFAULT_TENANT, call_id: str | None = None, repeated: bool = False
    ) -> Service:
        """With a `call_id`, a write takes effect once however often it is `repeated`, with one reply."""

    def problem(self) -> str | None:
        """Why writes are being refused, or None when ready."""
