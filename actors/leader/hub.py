"""What a leader's actors share: how they find each other, and when turns end."""

import asyncio
from collections import deque
from random import Random
from typing import Final

from ...persistence.journal.journal import Journal, Waiter, release
from ...persistence.records.prefetch import Prefetcher
from ...persistence.records.reader import Reader
from ...persistence.store import Store
from ...workflow.ids import Ids
from ...workflow.rules import machine
from ...workflow.rules.catalog import Catalog
from ...workflow.rules.turn import World
from ...workflow.size_limits import Limits
from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ...workflow.state.run import Run
from ..contract.delivery import Delivery
from ..contract.requests import NewJob, NewRun
from ..queues.dead_letters import DeadLetters
from ..queues.dispatcher import Dispatcher
from ..queues.leases import Leases
from ..queues.limiter import Limiter
from ..queues.queue import Queue
from ..queues.worker_registry import WorkerRegistry
from ..runtime.clock import Clock
from ..runtime.runtime import Runtime
from ..runtime.timers import Timers
from ..runtime.watchers import Watchers
from ..telemetry.activity import Activity
from ..telemetry.tracing import new_trace
from .eviction import Eviction
from .releases import Releases
from .retention import Retention
from .scheduler import Scheduler
from .settings import Settings
from .supervisor import Supervisor
from .wrong_clock import follow_clock

ITEMS_PER_BATCH: Final = 500
STOPS_PER_BATCH: Final = 1000
TIDY_AFTER: Final = 2.0
"""Seconds until finished work leaves memory when there is too little of it to fill a checkpoint."""


class Hub:
    def __init__(
        self, store: Store, epoch: int, clock: Clock, random: Random, limits: Limits, default_queue: str
    ):
        self.clock = clock
        self.random = random
        self.world = World(Ids(random), Catalog(default_queue), limits, ITEMS_PER_BATCH, STOPS_PER_BATCH)
        self.runtime = Runtime(clock)
        self.memory = Eviction(self, TIDY_AFTER)
        self.journal = Journal(
            store,
            epoch,
            before_seal=self._before_seal,
            after_commit=self._after_commit,
            evict=self.memory.evict,
        )
        self.journal.on_stall = self._fail_claims
        self.archive = Reader(self.journal)
        self.read_ahead = Prefetcher(self.archive)
        self.timers = Timers(clock, self.soon, self._clock_stepped_back)
        self.endings = Watchers(self.journal)
        """Callers who wait for a run or a job to end."""
        self.changes = Watchers(self.journal)
        """Those who wait for any change in one, and workers that wait to hear of a cancelled job."""
        self.settings = Settings(self)
        self.limiter = Limiter(self)
        self.leases = Leases(self)
        self.dispatcher = Dispatcher(self)
        self.roster = WorkerRegistry(self)
        self.world.as_run = self.roster.as_run
        self.dead_letters = DeadLetters(self)
        self.activity = Activity(self)
        self.cron = Scheduler(self)
        self.releases = Releases(self)
        self.retention = Retention(self)

        self.supervisors: dict[str, Supervisor] = {}
        self.queues: dict[str, Queue] = {}
        self.jobs: dict[str, Job] = {}
        self.expansions: deque[tuple[Supervisor, int]] = deque()
        """Fan-outs that wait for allowance."""
        self.stopping: deque[tuple[Supervisor, int]] = deque()
        """Fan-outs that have items left to stop."""
        self.calls: dict[str, asyncio.Event] = {}
        """Calls with an id, and reads of finished runs, that are under way."""
        self.claims: dict[Waiter, None] = {}
        """Other processes' claims that are waiting for an answer."""
        self.late_reports = 0
        """Outcomes of this process's handlers that wait for room in a batch."""

        self._loop = asyncio.get_running_loop()
        self._tick_due = False
        self._fault: Exception | None = None

    # Finding and making actors

    def queue(self, name: str) -> Queue:
        return self.queues.get(name) or self.queues.setdefault(name, Queue(self, name))

    def queue_of(self, job: Job) -> Queue:
        return self.queues[job.options.queue]

    def supervise(self, run: Run) -> Supervisor:
        supervisor = self.supervisors[run.id] = Supervisor(self, run)
        if run.parent is not None and (root := self.supervisors.get(run.parent.root_id)) is not None:
            root.family = root.family or {}
            root.family[run.id] = supervisor
        return supervisor

    # Inputs. Each joins the turn that the next `drain` ends.

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.journal.touch_job(job)
        self.queue(job.options.queue).tell(Queue.add, job)

    def enqueue(self, tenant: str, new: NewJob, now: float) -> Job:
        id = self.world.ids.next(now)
        options = self.world.catalog.options(tenant, new.task, new.options)
        due_at = now + new.delay if new.run_at is None else new.run_at
        job = Job(id, tenant, new.task, options, now, due_at, new.payload, new.args, new.metadata, id)
        job.idempotency_key, job.trace = new.idempotency_key, new.trace
        self.journal.weight += len(new.payload) + len(new.metadata) + len(new.args or "")
        self.add_job(job)
        return job

    def submit(self, tenant: str, new: NewRun) -> Run:
        now, given = self.clock.now(), new.definition
        context, metadata = given.context | new.context, new.metadata or given.metadata
        given.size.check(self.world.limits)
        definition = self.archive.keep(given)
        run = Run(
            self.world.ids.next(now),
            tenant,
            definition,
            now,
            context,
            metadata,
            new.queue,
            new.idempotency_key,
            trace=new.trace or new_trace(definition.name),
        )
        self.journal.weight += sum(map(len, context.values())) + len(metadata)
        self.supervise(run).tell(machine.start, False)
        return run

    def report(self, outcome: Outcome) -> None:
        job = self.jobs.get(outcome.job_id)
        if job is not None:
            self.journal.weight += len(outcome.result or "")
            self.queues[job.options.queue].tell(Queue.report, job, outcome)
        else:
            self.leases.stragglers.hear(outcome)

    def hand_back(self, deliveries: list[Delivery]) -> None:
        """For claims whose worker left while they were being committed."""
        for delivery in deliveries:
            self.report(Outcome(delivery.job_id, delivery.token, "released"))
        self.soon()

    # Turns

    def drain(self) -> None:
        """A fault outside a supervisor may have left half a turn, which must never be stored."""
        if self._fault is not None:
            raise self._fault
        try:
            self.runtime.drain()
        except Exception as fault:
            self._fault = fault
            self.journal.stop(f"the engine stopped: {fault!r}")
            self.journal.wake()
            raise

    def soon(self) -> None:
        """Ends the turn once the loop has run what is ready, so that inputs which come together share one."""
        if self._tick_due:
            return
        if self.journal.idle:
            self.journal.wake()  # It ends the turn itself, before it seals.
        else:
            self._tick_due = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._tick_due = False
        if not self.journal.stopped:
            self.journal.wake()
            self.drain()

    def _before_seal(self) -> None:
        self.drain()
        while self.expansions and self.world.allowance > 0:
            supervisor, index = self.expansions.popleft()
            supervisor.tell(machine.expand, index)
            self.drain()
        while self.stopping and self.world.stops > 0:
            supervisor, index = self.stopping.popleft()
            supervisor.tell(machine.stop_more, index)
            self.drain()
        self.world.allowance, self.world.stops = ITEMS_PER_BATCH, STOPS_PER_BATCH
        if not self.stopping:  # Or a job of a cancelled run could start.
            self.dispatcher.dispatch()
            self.drain()

    def _after_commit(self) -> None:
        self.activity.committed()
        if self.expansions or self.stopping:
            self.soon()
        self.memory.tidy_later()

    def _clock_stepped_back(self) -> None:
        follow_clock(self)
        self.cron.follow_clock()
        self.soon()

    def _fail_claims(self) -> None:
        for claim in self.claims:
            if not claim.done():
                claim.set_exception(self.journal.unknown_outcome())

    @property
    def idle(self) -> bool:
        """Nothing more happens here until a handler reports, a timer fires or a caller calls."""
        resting = self.journal.idle and self.archive.idle and self.retention.idle
        return resting and not self._tick_due and not self.runtime.run_queue

    def stop(self) -> None:
        self.journal.stop("the engine is closed")
        self.timers.stop()
        self.activity.stop()
        self.leases.stop()
        self.releases.stop()
        self.memory.stop()
        self.endings.release_all()
        self.changes.release_all()
        for claim in self.claims:
            release(claim)
