"""The runs that a leader has in memory, and when each leaves."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from cachetools import LRUCache

from ...workflow.definition.definition import EMPTY_OBJECT, Definition
from ...workflow.errors import NotFound
from ...workflow.ids import time_of
from ...workflow.rules import machine, parking
from ...workflow.state.job import Job
from ...workflow.state.run import Run
from ...workflow.state.states import PAUSED
from ...workflow.state.step import StepRun
from ...workflow.values.codec import Json
from ..contract.requests import NewRun
from ..telemetry.tracing import new_trace
from .supervisor import RunServices, Supervisor

NEAR: Final = 5.0
"""A parked run stays in memory if a timer of its is due within this many seconds."""
_READ_RUNS_KEPT: Final = 64


class LiveRuns(dict[str, Supervisor]):
    """By id: every run with work in memory, and finished or parked ones until they are evicted.

    A run's ancestors are here whenever it is. Only these methods change the dict.
    """

    def __init__(self, services: RunServices, left_parked: Callable[[float], None]) -> None:
        """`left_parked` is given the `wake_at` of each parked run that leaves."""
        self._services = services
        self._left_parked = left_parked
        services.runs = self
        self.being_deleted: frozenset[str] = frozenset()
        self.recovering = True
        """No rule may run yet, because the jobs are not all in memory."""
        self._holds: Counter[str] = Counter()
        self._evictable = 0
        """The tables have every finished or parked run that last changed in this batch or before."""
        self._unused: dict[str, None] = {}
        self._long_unused: dict[str, None] = {}
        """Runs that may leave though no checkpoint will name them. They stay a while, to be used again."""
        self.read_runs_wanted = False
        self.forget_read_runs()

    def forget_read_runs(self) -> None:
        """Replaces the cache of copies. Clearing it would let a read in flight add a deleted run."""
        self.read_runs = LRUCache[str, Run](_READ_RUNS_KEPT)

    def supervise(self, run: Run) -> Supervisor:
        supervisor = self[run.id] = Supervisor(self._services, run)
        if run.parent is not None:
            supervisor.parent = self[run.parent.run_id]
            supervisor.parent.children += 1
        return supervisor

    def inputs_of(self, new: NewRun) -> tuple[Definition, dict[str, Json], Json]:
        """The definition, context and metadata of a run that is about to be stored."""
        services, given = self._services, new.definition
        context, metadata = given.context | new.context, new.metadata or given.metadata
        services.journal.backpressure.charge(sum(map(len, context.values())) + len(metadata))
        return services.reader.keep(given), context, metadata

    def check(self, new: NewRun) -> None:
        new.definition.size.check(self._services.world.limits)

    def submit(self, tenant: str, new: NewRun, steps: list[StepRun] | None = None) -> Run:
        self.check(new)
        return self.start(tenant, new, steps)

    def start(
        self, tenant: str, new: NewRun, steps: list[StepRun] | None = None, awaits_held: bool = False
    ) -> Run:
        """Refuses nothing, so it is safe within a turn."""
        services, now = self._services, self._services.clock.now()
        definition, context, metadata = self.inputs_of(new)
        id, trace = new.chosen_id or services.world.ids.next(now), new.trace or new_trace(definition.name)
        run = Run(
            id,
            tenant,
            definition,
            now if new.chosen_id is None else min(time_of(id), now),
            context,
            metadata,
            new.queue,
            new.idempotency_key,
            trace=trace,
            made_steps=steps,
            tags=new.tags,
        )
        supervisor = self.supervise(run)
        if new.keyed is None:
            supervisor.tell(machine.start, False)
        else:
            run.key, run.awaits_held = new.keyed.key, awaits_held
            services.lines.start(run, new.keyed.quiet_at(now, now))
        return run

    def adopt(self, runs: Sequence[Run]) -> None:
        """Supervises runs that were read from the store, whose parents are in memory."""
        for run in runs:
            if run.id in self.being_deleted or (run.parent and run.parent.root_id in self.being_deleted):
                raise NotFound(f"workflow not found: {run.id}")
        for run in runs:
            self.read_runs.pop(run.id, None)
            self._unused[run.id] = None
            self.supervise(run).was_loaded()
            if run.turn is not None:
                self._services.lines.arrived(run)
        if not self.recovering:
            self._recover(runs)

    def _recover(self, runs: Sequence[Run]) -> None:
        """Overdue timers fire first, so that whatever the runs were loaded for cannot get ahead of them."""
        services = self._services
        for run in runs:
            self[run.id].nudge()
        services.turns.drain()
        if services.timers.running:
            now = services.clock.now()
            due = [(at, run.id, index) for run in runs for at, index in parking.timers(run) if at <= now]
            for at, id, index in sorted(due):
                self[id].wake(index, at)
            services.turns.drain()
        services.turns.soon()

    # Steps' jobs, as they come and go

    def attach(self, job: Job) -> None:
        """Gives a job that was read from the store what it takes from its run, which must be in memory."""
        if job.run_id is not None and job.step is not None:
            run = self[job.run_id].run
            job.context = run.view(run.definition.by_name[job.step], job.position, job.compensation)
            if run.flow is not None and job.item is not None:  # A function gives its calls all their values.
                job.context = None
            job.run_metadata = None if run.metadata == EMPTY_OBJECT else run.metadata
            job.held = run.state == PAUSED and not job.compensation
            # The run was aborted, and a crash lost the job's stop. It may have been retried since.
            if not job.finishing and not (run.live and (job.place is None or parking.waits_for(run, job))):
                self._services.jobs.stop(job.id, run.error or "its run no longer waits for it", False)

    def job_left(self, job: Job) -> None:
        """Call it when a job that has not ended leaves memory, since its run may then follow."""
        if (supervisor := self.get(job.run_id or "")) is not None:
            self._reconsider(supervisor)

    # Leaving

    @contextmanager
    def held(self, ids: Sequence[str]) -> Iterator[None]:
        """Within the block none of these runs leaves, whether it is here already or comes later."""
        holds = self._holds
        holds.update(ids)
        try:
            yield
        finally:
            for id in ids:
                holds[id] -= 1
                if not holds[id]:
                    holds.pop(id)
                    if id in self:
                        self._unused[id] = None
            if self._unused:
                self._services.turns.soon()

    def park_when_quiet(self, run: Run) -> None:
        self._unused[run.id] = None

    @property
    def has_unused(self) -> bool:
        return bool(self._unused or self._long_unused)

    def evict(self, runs: Iterable[Run], batch: int) -> None:
        """`runs` are those that the checkpoint in `batch` brought into the tables."""
        self._evictable = batch
        for run in runs:
            if run.ended_at is not None or run.wake_at is not None:
                self._evict(run.id)
        self.evict_unused()

    def evict_unused(self) -> None:
        ids, self._long_unused, self._unused = self._long_unused, self._unused, {}
        for id in ids:
            if id not in self._long_unused:
                self._evict(id)

    def _evict(self, id: str) -> None:
        supervisor = self.get(id)
        if supervisor is None or supervisor.children or id in self._holds:
            return
        run = supervisor.run
        if supervisor.has_mail:
            return self._unused.setdefault(id)
        if run.ended_at is None and run.wake_at is None:
            return supervisor.park_if_idle()
        if run.batch > self._evictable or run.orders:
            return
        if run.wake_at is not None:
            if run.wake_at <= self._services.clock.now() + NEAR or supervisor.has_job_in_memory():
                return
            supervisor.cancel_timers()
            self._left_parked(run.wake_at)
        del self[id]
        if run.key is not None:
            self._services.lines.evicted(run)
        if (parent := supervisor.parent) is not None:
            parent.children -= 1
            if parent.children:
                return
            if parent.run.ended_at is not None:
                self._evict(parent.run.id)
            else:
                self._reconsider(parent)

    def _reconsider(self, supervisor: Supervisor) -> None:
        supervisor.run.may_park = True
        supervisor.nudge()
        self._unused[supervisor.run.id] = None
        self._services.turns.soon()
