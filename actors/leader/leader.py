"""A leader's life: recover what the store holds, run the actors, and leave cleanly."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from random import Random
from typing import Final

import anyio

from ...persistence.corruption import check_live_work, reading
from ...persistence.schema import JOBS, RATE_STARTS, RUNS, SCHEDULES, SETTINGS
from ...persistence.store import Deposed, Query, Store
from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.errors import Unavailable
from ...workflow.rules import machine
from ...workflow.size_limits import DEFAULT_LIMITS, Limits
from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ...workflow.state.packing import is_parked, pack
from ...workflow.state.run import Run
from ...workflow.state.states import PAUSED, PENDING, RUNNING
from ..contract.requests import AppProcess
from ..contract.service import DEFAULT_TENANT, Service, WorkService
from ..queues.queue import Queue
from ..runtime.clock import Clock, SystemClock
from ..runtime.timers import CLOCK_WAS_WRONG
from ..service.admin import LocalService
from ..service.releases import ReleaseCalls
from .hub import Hub
from .wrong_clock import follow_clock

_LAST_COMMIT_TIMEOUT: Final = 5.0
_JOBS_PER_TURN: Final = 5000


def _nobody(holder: str) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class LeaderOptions:
    limits: Limits = DEFAULT_LIMITS
    default_queue: str = "default"
    clock: Clock = field(default_factory=SystemClock)
    random: Random = field(default_factory=Random)
    passive: bool = False
    """Answers calls, but fires no timers: for a one-shot command that found no leader."""
    is_dead: Callable[[str], bool] = _nobody
    """Whether the holder of a running job is known to be gone. Any other gets a fresh lease."""
    retention: float | None = None
    """Seconds for which finished work is kept. None is for ever."""
    declarations: tuple[TaskDeclaration, ...] = ()
    """This process's tasks. Recovery makes jobs and cache keys, which must not go by the last release's."""
    process: Callable[[], AppProcess | None] = lambda: None
    """This process, while it counts as a live one of its app's release."""
    outlives_term: bool = False
    """Whether another can take over while this process is still open."""


class Leader:
    """Implements `Host`."""

    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self._work = ReleaseCalls(hub)

    @property
    def work(self) -> WorkService:
        return self._work

    def service(
        self, tenant: str = DEFAULT_TENANT, call_id: str | None = None, repeated: bool = False
    ) -> Service:
        return LocalService(self.hub, tenant, call_id, repeated)

    def problem(self) -> str | None:
        journal = self.hub.journal
        return journal.problem or (
            None if journal.store.is_leading() else "its lease on the store has lapsed"
        )

    def start_schedules(self) -> None:
        """None fires until this is called, so that what is owed fires as the app now declares it."""
        self.hub.cron.start()

    async def flush(self) -> None:
        """Before a clean exit. A checkpoint leaves the next leader nothing to replay."""
        with anyio.move_on_after(_LAST_COMMIT_TIMEOUT), suppress(Unavailable):
            while self.hub.late_reports:
                await self.hub.journal.flushed(self.hub.journal.number)
            # The first round lets claims that were being committed be handed back.
            for _ in range(2):
                self.hub.drain()
                await self.hub.journal.flushed()
            await self.hub.journal.checkpointed()


@asynccontextmanager
async def lead(store: Store, epoch: int, options: LeaderOptions) -> AsyncIterator[Leader]:
    """Leaving this block without `flush` is as a crash. If the journal fails, the block is cancelled."""
    hub = Hub(store, epoch, options.clock, options.random, options.limits, options.default_queue)
    try:
        await hub.journal.recover()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hub.archive.answer_questions)
            try:
                await _recover(hub, epoch, options)
            except Exception:
                await _check_not_overtaken(store, epoch)
                raise
            await _check_not_overtaken(store, epoch)
            tasks.start_soon(hub.journal.run)
            if not options.passive:
                tasks.start_soon(hub.retention.run)
                await hub.retention.begin()
            hub.soon()
            yield Leader(hub)
            tasks.cancel_scope.cancel()
    finally:
        hub.stop()


async def _check_not_overtaken(store: Store, epoch: int) -> None:
    """A successor changes the tables between two reads, so what was read may look like damage."""
    if not store.is_leading():
        leadership = await store.leader()
        if leadership is None or leadership.epoch != epoch:
            raise Deposed("another process took over the store during recovery")


async def _recover(hub: Hub, epoch: int, options: LeaderOptions) -> None:
    archive = hub.archive
    settings = await archive.select(Query(SETTINGS))
    starts = await archive.select(Query(RATE_STARTS, [("expires_at", ">", hub.clock.now())]))
    made_at: list[float] = []
    for table in (JOBS, RUNS):
        last = Query(table, descending=True, limit=1, columns=["id", "created_at"])
        for newest, created_at in await archive.select(last):
            made_at.append(created_at)
            hub.world.ids.continue_after(newest)
    jobs = await archive.live_jobs()
    schedules = await archive.select(Query(SCHEDULES))
    with reading("a schedule"):
        hub.cron.restore(schedules)
    with reading("a setting"):
        settings = await hub.retention.restore(None if options.passive else options.retention, settings)
        hub.settings.restore(hub.leases.stragglers.restore(settings))
    last_declared = list(hub.world.catalog.shared.values())

    hub.releases.begin(options.process(), options.is_dead, options.passive, options.outlives_term)
    hub.dispatcher.readers.expect(last_declared, *(release.tasks for release in hub.releases.live))
    hub.settings.declare(options.declarations)
    pages: list[list[Run]] = []
    async for page in archive.live_families():
        hub.memory.adopt(page)
        pages.append(_put_parked_to_rest(hub, page))
    # A run that was aborted may have ended before its jobs.
    if ended := {job.run_id for job in jobs if job.run_id} - hub.supervisors.keys():
        rows = await archive.select(Query(RUNS, [("id", "in", sorted(ended))], columns=["id", "root_id"]))
        hub.memory.adopt(await archive.families(sorted({root_id or id for id, root_id in rows})))
    await _check_not_overtaken(hub.journal.store, epoch)  # Before any rule acts on what was read.
    check_live_work([supervisor.run for supervisor in hub.supervisors.values()], jobs)
    for number, job in enumerate(sorted(jobs, key=lambda job: job.due_at), 1):
        _restore_job(hub, job)
        if number % _JOBS_PER_TURN == 0:
            await _end_turn(hub)
    running = [job for job in jobs if job.state == RUNNING]
    hub.limiter.restore(running, starts)
    # A page holds whole families, so no run gets mail from another before it has recovered.
    for page in pages:
        for run in page:
            if run.live:
                hub.supervisors[run.id].tell(machine.recover)
        await _end_turn(hub)
    hub.drain()
    running = [job for job in running if job.state == RUNNING]  # Recovery may have stopped some.
    if options.passive:
        hub.leases.stop()
        return
    for job in running:
        if options.is_dead(job.holder):
            hub.report(Outcome(job.id, job.deliveries, "lost", error="the process that was running it died"))
    times = [at for *_, (_, _, at) in starts] + [job.failures[-1].ended_at for job in jobs if job.failures]
    if max(times + made_at, default=0) > hub.clock.now() + CLOCK_WAS_WRONG:
        follow_clock(hub)
    hub.leases.begin(running)
    hub.drain()
    hub.leases.stragglers.watch(options.is_dead)
    hub.timers.start()


async def _end_turn(hub: Hub) -> None:
    """The loop must keep renewing the store's lease, however much there is to recover."""
    hub.drain()
    await asyncio.sleep(0)


def _put_parked_to_rest(hub: Hub, runs: list[Run]) -> list[Run]:
    """Recovers and packs those that need no more than their timers, and gives the others.

    Left until all were read, every parked run would be in memory at its full size at once.
    """
    others = []
    for run in runs:
        # A cached step may have been waiting for its look-up, which could set the run going too soon.
        if is_parked(run) and not any(step.spec.cache and step.state == PENDING for step in run.steps):
            hub.supervisors[run.id].tell(machine.recover)
            hub.drain()
            pack(run)
        else:
            others.append(run)
    return others


def _restore_job(hub: Hub, job: Job) -> None:
    hub.jobs[job.id] = job
    if job.run_id is not None and job.step is not None:
        run = hub.supervisors[job.run_id].run
        job.context = run.view(run.definition.by_name[job.step], job.position, job.compensation)
        job.held = run.state == PAUSED
    hub.queue(job.options.queue).tell(Queue.add, job)
