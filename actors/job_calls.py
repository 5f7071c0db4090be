"""The service's operations on jobs and their dead letters."""

from collections.abc import Sequence
from dataclasses import replace

from ..persistence.schema import DEAD_LETTERS, JOBS, RECEIPTS, Row
from ..persistence.store import Test
from ..workflow.codec import Json, join_object
from ..workflow.errors import Conflict, InvalidInput
from ..workflow.job import Job
from ..workflow.states import LIVE_JOB
from .calls import Calls, not_found, write
from .queue import Queue
from .requests import DeadLetterFilter, JobFilter, NewJob
from .viewing import dead_letter_view, job_view
from .views import DeadLetterView, JobView, Page

_CANCELLED = "cancelled by user"


class JobCalls(Calls):
    __slots__ = ()

    @write
    async def enqueue(self, jobs: Sequence[NewJob], idempotency_key: str | None = None) -> list[str]:
        hub, tenant = self._hub, self._tenant
        most = hub.world.limits.batch_jobs
        if len(jobs) > most:
            raise InvalidInput(
                f"a batch has {len(jobs):,} jobs, over the limit of {most:,} (Limits.batch_jobs)"
            )
        keys = {job.idempotency_key for job in jobs if job.idempotency_key is not None}
        receipt_ids = {key: self._receipt_id("job", key) for key in keys}
        batch_ids = [] if idempotency_key is None else [self._receipt_id("batch", idempotency_key)]
        receipts = (
            await hub.archive.find(RECEIPTS, [*batch_ids, *receipt_ids.values()]) if keys or batch_ids else {}
        )
        if batch_ids and batch_ids[0] in receipts:
            return list(receipts[batch_ids[0]][1])

        now, ids = hub.clock.now(), []
        for job in jobs:
            if job.idempotency_key is None:
                ids.append(hub.enqueue(tenant, job, now).id)
                continue
            receipt_id = receipt_ids[job.idempotency_key]
            if receipt_id not in receipts:
                id = hub.enqueue(tenant, job, now).id
                receipts[receipt_id] = [receipt_id, [id], id, None]
                hub.journal.put(RECEIPTS, receipts[receipt_id])
            ids.append(receipts[receipt_id][2])
        if batch_ids and ids:
            hub.journal.put(RECEIPTS, [batch_ids[0], ids.copy(), ids[-1], None])
        return ids

    async def get_job(self, job_id: str) -> JobView:
        return await self.wait_job(job_id, 0)

    async def wait_job(self, job_id: str, timeout: float | None, while_state: str | None = None) -> JobView:
        hub, job = self._hub, await self._job(job_id)
        if job.ended_at is None and timeout != 0:
            if while_state is None:
                await hub.endings.wait(job_id, timeout)
            elif job.state == while_state:
                await hub.changes.wait(job_id, timeout)
        view = job_view(hub, job)
        await hub.journal.flushed(job.batch)
        return view

    async def _context(self, job: Job) -> dict[str, Json] | None:
        if job.context is not None:
            return job.context.copy()
        if job.run_id is None or job.step is None:
            return None
        run = await self._run(job.run_id)
        return run.view(run.definition.by_name[job.step], job.position, job.compensation).copy()

    async def get_job_context(self, job_id: str) -> Json:
        job = await self._job(job_id)
        context = await self._context(job)
        await self._hub.journal.flushed(job.batch)
        return join_object(context or {})

    @write
    async def cancel_job(self, job_id: str) -> None:
        job = await self._job(job_id)
        self._hub.drain()
        if job.state not in LIVE_JOB:
            raise Conflict(f"cannot cancel job {job_id}: it has already ended ({job.state})", "ended")
        self._hub.queue_of(job).tell(Queue.stop, job, _CANCELLED, False)

    @write
    async def cancel_jobs(self, where: JobFilter) -> int:
        hub = self._hub
        if where.state is not None and where.state not in LIVE_JOB:
            raise InvalidInput(
                f"only pending, retrying or running jobs can be cancelled, not {where.state!r}"
            )
        states = sorted(LIVE_JOB) if where.state is None else [where.state]
        where = replace(where, state=None, oldest_first=True)
        limit = min(max(where.limit, 1), hub.world.limits.batch_jobs)
        page = await self._page(JOBS, where, [*_tests(where), ("state", "in", states)], limit)
        hub.drain()
        jobs = [job for row in page.items if (job := hub.jobs.get(row[0])) and job.state in states]
        for job in jobs:
            hub.queue_of(job).tell(Queue.stop, job, _CANCELLED, False)
        return len(jobs)

    async def list_jobs(self, where: JobFilter) -> Page[JobView]:
        page = await self._page(JOBS, where, _tests(where))
        views = [job_view(self._hub, job) for job in await self._hub.archive.jobs(page.items)]
        return Page(views, page.next_cursor, page.total)

    async def _letter(self, letter_id: int) -> Row:
        if isinstance(letter_id, int) and 0 < letter_id < 2**63:
            for row in (await self._as_leader(self._hub.archive.find(DEAD_LETTERS, [letter_id]))).values():
                if row[3] == self._tenant:
                    return row
        raise not_found("dead letter", letter_id)

    async def get_dead_letter(self, letter_id: int) -> DeadLetterView:
        view = dead_letter_view(await self._letter(letter_id))
        await self._hub.journal.flushed()
        return view

    async def list_dead_letters(self, where: DeadLetterFilter) -> Page[DeadLetterView]:
        tests: list[Test] = [("task", "=", where.task), ("queue", "=", where.queue)]
        if where.replayed is not None:
            tests.append(("replayed_at", "not null" if where.replayed else "null", True))
        page = await self._page(DEAD_LETTERS, where, tests)
        return Page([dead_letter_view(row) for row in page.items], page.next_cursor, page.total)

    @write
    async def replay_dead_letter(self, letter_id: int) -> str:
        job = await self._job(dead_letter_view(await self._letter(letter_id)).job_id)
        context = await self._context(job)
        # Read again, since someone else may have replayed it while the job was loading.
        return self._hub.dead_letters.replay(await self._letter(letter_id), job, context).id


def _tests(where: JobFilter) -> list[Test]:
    return [
        ("task", "=", where.task),
        ("state", "=", where.state),
        ("queue", "=", where.queue),
        ("run_id", "=", where.run_id),
        ("idempotency_key", "=", where.idempotency_key),
    ]
