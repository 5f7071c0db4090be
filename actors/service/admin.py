"""One tenant's service on the leader: the calls on runs and jobs, and those on the engine as a whole."""

from collections import Counter
from collections.abc import Sequence

from ...persistence.journal.journal import Waiter
from ...persistence.schema import CACHE, DEAD_LETTERS, JOBS, RUNS
from ...persistence.store import Query, Test
from ...workflow.definition.task_spec import TaskDeclaration
from ..contract.views import ActivityView, QueueView, Stats, WorkerView
from ..queues.queue import Queue
from .base import write
from .jobs import JobCalls
from .runs import RunCalls
from .schedules import ScheduleCalls
from .view_builders import queue_view, worker_view


class LocalService(RunCalls, JobCalls, ScheduleCalls):
    """Implements `Service`."""

    __slots__ = ()

    @write
    async def declare_tasks(self, tasks: Sequence[TaskDeclaration]) -> None:
        catalog = self._hub.world.catalog
        self._hub.settings.declare(
            tuple(task for task in tasks if task.name not in catalog.shared), self._tenant
        )

    async def list_tasks(self, served_here: bool = False) -> list[TaskDeclaration]:
        hub = self._hub
        catalog = hub.world.catalog
        own = {name: task for (tenant, name), task in catalog.of_tenants.items() if tenant == self._tenant}
        tasks = own | catalog.shared
        names = hub.roster.engine_tasks() if served_here else tasks
        listed = [tasks[name] for name in sorted(names)]
        await hub.journal.flushed()
        return listed

    async def list_queues(self) -> list[QueueView]:
        queues = sorted(self._hub.queues.items())
        views = [
            queue_view(name, queue.backlogs[self._tenant])
            for name, queue in queues
            if self._tenant in queue.backlogs
        ]
        await self._hub.journal.flushed()
        return views

    @write
    async def set_queue_paused(self, queue: str, paused: bool) -> None:
        self._hub.queue(queue).tell(Queue.set_paused, self._tenant, paused)

    async def list_workers(self) -> list[WorkerView]:
        roster = self._hub.roster
        running = roster.running(self._tenant)
        views = [worker_view(member, running[member.profile.id]) for member in roster.present()]
        await self._hub.journal.flushed()
        return views

    async def stats(self) -> Stats:
        archive = self._hub.archive
        ours: list[Test] = [("tenant", "=", self._tenant)]
        await self._hub.journal.checkpointed()
        jobs = await archive.count(Query(JOBS, ours), ["state"], "retries")
        states: Counter[str] = Counter()
        statuses: Counter[str] = Counter()
        for state, status, runs in await archive.count(Query(RUNS, ours), ["state", "status"]):
            states[state] += runs
            statuses[status] += runs
        return Stats(
            {state: number for state, number, _ in jobs},
            dict(states),
            dict(statuses),
            sum(retries or 0 for _, _, retries in jobs),
            await archive.count_rows(Query(DEAD_LETTERS, ours)),
        )

    async def activity(self, seconds: float = 600) -> ActivityView:
        view = self._hub.activity.view(self._tenant, seconds)
        await self._hub.journal.flushed()
        return view

    async def clear_cache(self, task: str | None = None) -> int:
        deletions: list[Waiter] = []
        entries = await self._clear_cache(task, deletions)
        for deletion in deletions:
            await deletion
        return entries

    @write
    async def _clear_cache(self, task: str | None, deletions: list[Waiter]) -> int:
        hub = self._hub
        where: list[Test] = [("tenant", "=", self._tenant)]
        if task is not None:
            where.append(("task", "=", task))
        await hub.journal.checkpointed()
        entries = await hub.archive.count_rows(Query(CACHE, where))
        deletions.append(hub.journal.delete(Query(CACHE, where)))
        return entries
