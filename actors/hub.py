"""What a leader's actors share: how they find each other, when turns end, and what stays in memory."""

import asyncio
from collections import deque
from random import Random
from typing import Final

from ..persistence.archive import Archive
from ..persistence.changes import Covered
from ..persistence.journal import Journal, Waiter, release
from ..persistence.read_ahead import ReadAhead
from ..persistence.store import Store
from ..workflow import machine
from ..workflow.catalog import Catalog
from ..workflow.ids import Ids
from ..workflow.job import Job
from ..workflow.limits import Limits
from ..workflow.outcome import Outcome
from ..workflow.packing import is_parked, pack
from ..workflow.run import Run
from ..workflow.states import COMPLETED
from ..workflow.turn import World
from .activity import Activity
from .clock import Alarm, Clock
from .cron import Cron
from .dead_letters import DeadLetters
from .delivery import Delivery
from .dispatcher import Dispatcher
from .leases import Leases
from .limiter import Limiter
from .queue import Queue
from .requests import NewJob, NewRun
from .retention import Retention
from .roster import Roster
from .runtime import Runtime
from .settings import Settings
from .supervisor import Supervisor
from .timers import Timers
from .tracing import new_trace
from .watchers import Watchers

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
        self.journal = Journal(
            store, epoch, before_seal=self._before_seal, after_commit=self._after_commit, evict=self._evict
        )
        self.journal.on_stall = self._fail_claims
        self.archive = Archive(self.journal)
        self.read_ahead = ReadAhead(self.archive)
        self.timers = Timers(clock, self.soon)
        self.endings = Watchers(self.journal)
        self.changes = Watchers(self.journal)
        self.settings = Settings(self)
        self.limiter = Limiter(self)
        self.leases = Leases(self)
        self.dispatcher = Dispatcher(self)
        self.roster = Roster(self)
        self.world.as_run = self.roster.as_run
        self.dead_letters = DeadLetters(self)
        self.activity = Activity(self)
        self.cron = Cron(self)
        self.retention = Retention(self)

        self.supervisors: dict[str, Supervisor] = {}
        self.queues: dict[str, Queue] = {}
        self.jobs: dict[str, Job] = {}
        self.expansions: deque[tuple[Supervisor, int]] = deque()
        """Fan-outs that wait for allowance."""
        self.stopping: deque[tuple[Supervisor, int, str]] = deque()
        """Fan-outs that have items left to stop."""
        self.read_runs: dict[str, Run] = {}
        """A few finished runs that were lately read back. Replaced whenever a stored run may change."""
        self.read_runs_wanted = False
        self.calls: dict[str, asyncio.Event] = {}
        """Calls with an id, and reads of finished runs, that are under way."""
        self.claims: dict[Waiter, None] = {}
        """Other processes' claims that are waiting for an answer."""
        self.late_reports = 0
        """Outcomes of this process's handlers that wait for room in a batch."""

        self._loop = asyncio.get_running_loop()
        self._tick_due = False
        self._fault: Exception | None = None
        self._tidy_alarm: Alarm | None = None

    # Finding and making actors

    def queue(self, name: str) -> Queue:
        return self.queues.get(name) or self.queues.setdefault(name, Queue(self, name))

    def queue_of(self, job: Job) -> Queue:
        return self.queues[job.options.queue]

    def supervise(self, run: Run) -> Supervisor:
        supervisor = self.supervisors[run.id] = Supervisor(self, run)
        if run.parent is not None and (root := self.supervisors.get(run.parent.root_id)) is not None:
            root.family = root.family or set()
            root.family.add(run.id)
        return supervisor

    def adopt(self, family: list[Run]) -> None:
        """Gives stored runs, each after its parent, supervisors again."""
        self.read_runs = {}
        if family:
            self.retention.removal.check_not_going(family[0].id)
        for run in family:
            if run.id not in self.supervisors and not _never_needed_again(run):
                self.supervise(run)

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
            supervisor, index, error = self.stopping.popleft()
            supervisor.tell(machine.stop_more, index, error)
            self.drain()
        self.world.allowance, self.world.stops = ITEMS_PER_BATCH, STOPS_PER_BATCH
        if not self.stopping:
            self.dispatcher.dispatch()
            self.drain()

    def _after_commit(self) -> None:
        self.activity.committed()
        if self.expansions or self.stopping:
            self.soon()
        self.tidy_later()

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
        if self._tidy_alarm is not None:
            self._tidy_alarm.cancel()
        self.endings.release_all()
        self.changes.release_all()
        for claim in self.claims:
            release(claim)

    # Memory

    def tidy_later(self) -> None:
        if self._tidy_alarm is None and (
            self.read_runs or self.read_ahead.jobs or self.journal.holds_anything
        ):
            self._tidy_alarm = self.clock.call_later(TIDY_AFTER, self._tidy)

    def _tidy(self) -> None:
        self._tidy_alarm = None
        if not self.read_runs_wanted:
            self.read_runs = {}
        self.read_runs_wanted = False
        self.read_ahead.forget()
        self.journal.tidy()
        if self.endings.waiting:
            self.roster.warn_of_unserved()

    def _evict(self, covered: Covered, batch: int) -> None:
        self.read_ahead.forget()  # The checkpoint may have deleted jobs.
        self.retention.note(covered)
        for job in covered.jobs:
            if job.ended_at is not None and job.batch <= batch:
                self.jobs.pop(job.id, None)
        for run in covered.runs:
            if run.batch > batch:
                continue
            if run.live:
                if is_parked(run):
                    pack(run)
                continue
            root = self.supervisors.get(run.parent.root_id) if run.parent else None
            if root is None:
                self._forget(run.id, batch)
            elif _never_needed_again(run) and root.family is not None:
                root.family.discard(run.id)
                self._forget(run.id, batch)

    def _forget(self, run_id: str, batch: int) -> None:
        supervisor = self.supervisors.get(run_id)
        if supervisor is not None and not supervisor.run.live and supervisor.run.batch <= batch:
            del self.supervisors[run_id]
            for member_id in supervisor.family or ():
                self._forget(member_id, batch)


def _never_needed_again(run: Run) -> bool:
    """Any other child stays with its top-level run, which may yet retry it or roll it back."""
    return run.parent is not None and run.state == COMPLETED and not run.definition.can_undo
