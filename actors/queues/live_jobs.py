"""The jobs that a leader has in memory, and their queues."""

import logging
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ...workflow.state.states import RETRYING
from ..contract.requests import NewJob
from ..runtime.timers import CLOCK_WAS_WRONG
from .queue import Queue, QueueServices

log = logging.getLogger("callboard.engine")


class LiveJobs(dict[str, Job]):
    """By id: every unfinished job, and finished ones until they are evicted. Only its methods change it."""

    def __init__(self, services: QueueServices) -> None:
        self._services = services
        self._world, self._journal = services.world, services.journal
        self._backpressure = services.journal.backpressure
        self.queues: dict[str, Queue] = {}
        self.ready = services.ready
        self.shares = services.shares

    def queue(self, name: str) -> Queue:
        return self.queues.get(name) or self.queues.setdefault(name, Queue(self._services, name))

    def queue_of(self, job: Job) -> Queue:
        return self.queues[job.options.queue]

    def backlog_sizes(self) -> dict[str, tuple[int, int, int]]:
        """By tenant: how many jobs are due, delayed and running."""
        sizes: dict[str, tuple[int, int, int]] = {}
        for queue in self.queues.values():
            for tenant, each in queue.backlogs.items():
                due, delayed, running = sizes.get(tenant, (0, 0, 0))
                sizes[tenant] = (due + len(each.due), delayed + len(each.delayed), running + each.running)
        return sizes

    # These send mail to a queue, which handles it when the turn ends.

    def add(self, job: Job) -> None:
        self[job.id] = job
        self._journal.touch_job(job)
        self.queue(job.options.queue).tell(Queue.add, job)

    def restore(self, job: Job) -> None:
        """As `add`, for a job that the store already has."""
        self[job.id] = job
        self.queue(job.options.queue).tell(Queue.add, job)

    def enqueue(self, tenant: str, new: NewJob, now: float) -> Job:
        id = self._world.ids.next(now)
        options = self._world.catalog.options(tenant, new.task, new.options)
        due_at = now + new.delay if new.run_at is None else new.run_at
        job = Job(id, tenant, new.task, options, now, due_at, new.payload, new.args, new.metadata, id)
        job.idempotency_key, job.trace = new.idempotency_key, new.trace
        self._backpressure.charge(len(new.payload) + len(new.metadata) + len(new.args or ""))
        self.add(job)
        return job

    def report(self, outcome: Outcome) -> None:
        job = self.get(outcome.job_id)
        if job is not None:
            self._backpressure.charge(len(outcome.result or ""))
            self.queues[job.options.queue].tell(Queue.report, job, outcome)
        else:
            self._services.stragglers.hear(outcome)

    def stop(self, job_id: str, error: str, let_finish: bool) -> None:
        job = self[job_id]
        self.queue_of(job).tell(Queue.stop, job, error, let_finish)

    def hold(self, job_ids: Iterable[str], held: bool) -> None:
        for queue, jobs in groupby(map(self.__getitem__, job_ids), attrgetter("options.queue")):
            self.queues[queue].tell(Queue.hold, list(jobs), held)

    def follow_clock(self) -> None:
        """Brings forward the retries that were planned while the clock was far ahead.

        Today's clock may be the wrong one. An early retry is harmless then, but a delay, sleep or deadline
        that ended early could not be undone, so those keep their times.
        """
        log.warning(
            "The clock is over an hour behind a time that this store has seen. Schedules, retries and rate"
            " limits follow it; delays, sleeps and deadlines keep the times that they were given"
        )
        now = self._services.clock.now()
        for job in self.values():
            if job.state == RETRYING and job.failures and job.failures[-1].ended_at > now + CLOCK_WAS_WRONG:
                due_at = now + job.due_at - job.failures[-1].ended_at
                self.queue_of(job).tell(Queue.bring_forward, job, due_at)

    def evict(self, jobs: Iterable[Job], batch: int) -> None:
        """Forgets those that have ended, unless they changed after the checkpoint in `batch`."""
        for job in jobs:
            if job.ended_at is not None and job.batch <= batch:
                self.pop(job.id, None)
