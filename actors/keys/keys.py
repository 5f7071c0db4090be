"""Admits keyed jobs and runs, and carries out what their lines decide."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ...persistence.records.tag_index import retagged
from ...persistence.schema import JOBS, RUNS, TAG_INDEX
from ...workflow.rules import keys, machine
from ...workflow.rules.keys import SUPERSEDED, holds_key, line_name
from ...workflow.state.job import Job
from ...workflow.state.run import Run
from ...workflow.state.step import StepRun
from ..contract.requests import NewJob, NewRun
from ..leader.live_runs import LiveRuns
from ..paging.pager import Pager
from ..queues.live_jobs import LiveJobs
from ..queues.queue import Queue
from .lines import KeyServices, Lines


class JobLines(Lines[Job]):
    def __init__(self, services: KeyServices, jobs: LiveJobs, pager: Pager) -> None:
        super().__init__(services, JOBS, "task")
        self._jobs, self._pager = jobs, pager

    def admit(self, tenant: str, new: NewJob, now: float) -> tuple[str, bool]:
        """The job's id, and whether it is a new one. Unless it only queues, call it within `ready`."""
        assert new.keyed is not None
        if new.keyed.on_conflict != "queue" and (rival := self.rival(tenant, new.keyed, new.task)):
            id, job = rival
            if new.keyed.on_conflict == "skip":
                return id, False
            if job is not None and not job.deliveries:
                self._adopt(job)
                self._jobs.replace(job, new, now)
                self._services.turns.drain()  # It may change queues, and later mail must go to the new one.
                return id, False
        job = self._jobs.enqueue(tenant, new, now)
        if new.keyed.on_conflict == "cancel":
            self._cancel_before(job)
        return job.id, True

    @asynccontextmanager
    async def _fetched(self, ids: Collection[str], strict: bool) -> AsyncIterator[Mapping[str, Job]]:
        async with self._pager.fetched(ids, strict) as jobs:
            yield {job.id: job for job in jobs}

    def _adopt(self, work: Job) -> None:
        self._pager.adopt(work)

    def _let_go_on(self, work: Job) -> None:
        self._jobs.queue_of(work).tell(Queue.take_turn, work)

    def _cancel(self, work: Job) -> bool:
        self._pager.stop(work, SUPERSEDED)
        return True


class RunLines(Lines[Run]):
    def __init__(self, services: KeyServices, runs: LiveRuns) -> None:
        super().__init__(services, RUNS, "name")
        self._runs = runs
        self.on_bundles: list[Callable[[Run], None]] = []
        """Told after each turn of a run whose inbox has bundles."""

    def admit(self, tenant: str, new: NewRun, steps: list[StepRun] | None = None) -> tuple[str, bool]:
        """The run's id, and whether it is a new one. Unless it only queues, call it within `ready`."""
        assert new.keyed is not None
        if (rival := self.rival(tenant, new.keyed, new.definition.name)) is not None:
            id, run = rival
            if new.keyed.on_conflict == "skip":
                return id, False
            if run is not None and keys.can_be_replaced(run, new.definition):
                starts_at = new.keyed.quiet_at(run.created_at, self._services.clock.now())
                self._runs.check(new)
                inputs = self._runs.inputs_of(new)
                if run.tags not in (None, new.tags):
                    self._services.journal.put(TAG_INDEX, retagged(id))
                run.queue, run.tags = new.queue, new.tags
                self._runs[id].tell(keys.replace, *inputs, starts_at)
                return id, False
        run = self._runs.submit(tenant, new, steps)
        if new.keyed.on_conflict == "cancel":
            self._cancel_before(run)
        return run.id, True

    def holder(self, tenant: str, key: str) -> Run | None:
        """Call it within `ready(with_holder=True)`."""
        line = self._lines[line_name(tenant, key)]
        return line.holder and line.members[line.holder.id]

    def start(self, run: Run, starts_at: float | None = None, paused: bool = False) -> None:
        """For a new run that has a key and a supervisor."""
        supervisor = self._runs[run.id]
        if (ancestor := self._ancestor_with_key(run)) is not None:
            supervisor.tell(keys.refuse, run.key or "", ancestor.id)
        elif self.join(run) and starts_at is None and not run.awaits_held:
            supervisor.tell(machine.start, paused)
        else:
            supervisor.tell(keys.line_up, starts_at, paused)

    def _ancestor_with_key(self, run: Run) -> Run | None:
        ancestor = self._runs[run.id].parent
        while ancestor is not None and ancestor.run.key != run.key:
            ancestor = ancestor.parent
        return None if ancestor is None else ancestor.run

    def changed(self, run: Run) -> None:
        """After each turn of a keyed run. It leaves its line when it ends, and rejoins it if retried."""
        if run.inbox is not None and run.inbox.bundles:
            for listener in self.on_bundles:
                listener(run)
        if run.live == (run.turn is not None):
            return
        run.row_changed = True
        if not run.live:
            self.ended(run)
        elif (ancestor := self._ancestor_with_key(run)) is not None:
            if run.awaits_key:
                self._runs[run.id].tell(keys.refuse, run.key or "", ancestor.id)
        elif self.join(run):
            self._let_go_on(run)

    @asynccontextmanager
    async def _fetched(self, ids: Collection[str], strict: bool) -> AsyncIterator[Mapping[str, Run]]:
        async with self._services.loader.holding(ids) as failures:
            for error in failures.values() if strict else ():
                raise error
            self._services.turns.drain()
            yield {id: self._runs[id].run for id in ids if id not in failures}

    def _adopt(self, work: Run) -> None:
        pass  # It became a member when it was loaded.

    def _let_go_on(self, work: Run) -> None:
        work.wake_at, work.row_changed = None, True
        self._runs[work.id].tell(keys.take_turn)

    def _cancel(self, work: Run) -> bool:
        if work.to_reset is None:  # A retry that takes several batches must finish first.
            self._runs[work.id].tell(keys.supersede)
        return work.to_reset is None


@dataclass(eq=False, slots=True)
class Keys:
    jobs: JobLines
    runs: RunLines
    _live_runs: LiveRuns

    @property
    def in_use(self) -> bool:
        return self.jobs.in_use or self.runs.in_use

    def held_for(self, job: Job) -> tuple[tuple[str, str], ...]:
        """The lines whose keys a running job works under: its own, or those of its run and its ancestors."""
        if job.run_id is None:
            return (("jobs", line_name(job.tenant, job.key or "")),) if holds_key(job) else ()
        held, supervisor = [], self._live_runs.get(job.run_id)
        while supervisor is not None:
            if holds_key(run := supervisor.run):
                held.append(("runs", line_name(run.tenant, run.key or "")))
            supervisor = supervisor.parent
        return tuple(held)

    def block(self, kind: str, line: str) -> None:
        (self.jobs if kind == "jobs" else self.runs).block(line)

    def unblock(self, kind: str, line: str) -> None:
        (self.jobs if kind == "jobs" else self.runs).unblock(line)
