"""Rebuilds a new leader's memory from the tables, once the journal has been folded into them."""

import asyncio
from typing import Final

from ...persistence.corruption import check_live_work, reading
from ...persistence.schema import JOBS, RATE_STARTS, RUNS, SCHEDULES, SETTINGS
from ...persistence.store import Deposed, Query, Store
from ...workflow.errors import Conflict, InvalidInput
from ...workflow.rules import machine
from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ...workflow.state.packing import is_parked, pack
from ...workflow.state.run import Run
from ...workflow.state.states import PAUSED, PENDING, RUNNING
from ..runtime.timers import CLOCK_WAS_WRONG
from .hub import Hub
from .options import LeaderOptions

_JOBS_PER_TURN: Final = 5000


async def recover(hub: Hub, epoch: int, options: LeaderOptions) -> None:
    try:
        await _recover(hub, epoch, options)
    except Exception:
        await _check_not_overtaken(hub.journal.store, epoch)
        raise
    await _check_not_overtaken(hub.journal.store, epoch)


async def _check_not_overtaken(store: Store, epoch: int) -> None:
    """A successor changes the tables between two reads, so what was read may look like damage."""
    if not store.is_leading():
        leadership = await store.leader()
        if leadership is None or leadership.epoch != epoch:
            raise Deposed("another process took over the store during recovery")


async def _recover(hub: Hub, epoch: int, options: LeaderOptions) -> None:
    reader = hub.reader
    settings = await reader.records(Query(SETTINGS))
    starts = await reader.records(Query(RATE_STARTS, [("expires_at", ">", hub.clock.now())]))
    made_at: list[float] = []
    for table in (JOBS, RUNS):
        last = Query(table, descending=True, limit=1, columns=["id", "created_at"])
        for newest, created_at in await reader.select(last):
            made_at.append(created_at)
            hub.world.ids.continue_after(newest)
    jobs = await reader.live_jobs()
    schedules = await reader.records(Query(SCHEDULES))
    with reading("a schedule"):
        hub.scheduler.restore(schedules)
    with reading("a setting"):
        settings = await hub.retention.restore(None if options.passive else options.retention, settings)
        by_kind = hub.settings.restore(settings)
        hub.stragglers.restore(by_kind)
        hub.releases.restore(by_kind)
    for (tenant, name), paused in hub.settings.queues.items():
        hub.jobs.queue(name).backlog(tenant).paused = paused
    _declare(hub, options)
    pages: list[list[Run]] = []
    async for page in reader.live_families():
        hub.runs.adopt(page)
        pages.append(_recover_parked(hub, page))
    # A run that was aborted may have ended before its jobs.
    if ended := {job.run_id for job in jobs if job.run_id} - hub.runs.keys():
        rows = await reader.select(Query(RUNS, [("id", "in", sorted(ended))], columns=["id", "root_id"]))
        hub.runs.adopt(await reader.families(sorted({root_id or id for id, root_id in rows})))
    await _check_not_overtaken(hub.journal.store, epoch)  # Before any rule acts on what was read.
    check_live_work([supervisor.run for supervisor in hub.runs.values()], jobs)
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
                hub.runs[run.id].tell(machine.recover)
        await _end_turn(hub)
    hub.turns.drain()
    running = [job for job in running if job.state == RUNNING]  # Recovery may have stopped some.
    if options.passive:
        hub.leases.stop()
        return
    for job in running:
        if options.is_dead(job.holder):
            error = "the process that was running it died"
            hub.jobs.report(Outcome(job.id, job.deliveries, "lost", error=error))
    times = [at for _, _, (_, _, at) in starts] + [job.failures[-1].ended_at for job in jobs if job.failures]
    if max(times + made_at, default=0) > hub.clock.now() + CLOCK_WAS_WRONG:
        hub.follow_clock()
    hub.leases.begin(running)
    hub.turns.drain()
    hub.stragglers.watch(options.is_dead)
    hub.timers.start()


def _declare(hub: Hub, options: LeaderOptions) -> None:
    """Puts the live releases in force, this process's among them."""
    last_declared = list(hub.world.catalog.shared.values())
    own, tasks = options.process(), options.declarations
    try:
        for tenant, schedules in options.new_schedules().items():
            hub.scheduler.check_declared(tenant, schedules, own.marks if own else ())
    except (Conflict, InvalidInput):
        own, tasks = None, ()  # The app is about to be refused as it opens, and must change nothing.
    hub.releases.begin(own, options.is_dead, options.passive, options.outlives_term)
    hub.compatibility.expect(last_declared, *(release.tasks for release in hub.releases.live))
    hub.releases.declare(tasks)


async def _end_turn(hub: Hub) -> None:
    """Also yields to the loop, which must renew the store's lease however much there is to recover."""
    hub.turns.drain()
    await asyncio.sleep(0)


def _recover_parked(hub: Hub, runs: list[Run]) -> list[Run]:
    """Recovers and packs the runs that need only their timers, and returns the others.

    Doing so page by page keeps the parked runs from all being in memory at full size at once.
    """
    others = []
    for run in runs:
        # A cached step may have been waiting for its look-up, which could set the run going too soon.
        if is_parked(run) and not any(step.spec.cache and step.state == PENDING for step in run.steps):
            hub.runs[run.id].tell(machine.recover)
            hub.turns.drain()
            pack(run)
        else:
            others.append(run)
    return others


def _restore_job(hub: Hub, job: Job) -> None:
    if job.run_id is not None and job.step is not None:
        run = hub.runs[job.run_id].run
        job.context = run.view(run.definition.by_name[job.step], job.position, job.compensation)
        job.held = run.state == PAUSED
    hub.jobs.restore(job)
