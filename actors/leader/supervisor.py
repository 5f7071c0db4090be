"""The actor that owns one run: it hands each message to the rules, and carries out what they ask."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Protocol, TypeVarTuple

from ...persistence.records.reader import Reader
from ...persistence.schema import CACHE, CacheRow
from ...workflow.errors import Conflict, NotFound
from ...workflow.messages import printable
from ...workflow.rules import machine
from ...workflow.rules.fan_out import active_ids
from ...workflow.rules.turn import (
    ChildEnded,
    Effect,
    Expand,
    HoldJobs,
    LookUp,
    Remember,
    StartChild,
    StopJob,
    StopMore,
    TellChild,
    TellChildren,
    Turn,
    Wake,
)
from ...workflow.state.job import Job
from ...workflow.state.run import Run
from ...workflow.state.states import COMPENSATION_FAILED, COMPLETED, COMPLETED_WITH_FAILURES, LIVE_RUN
from ...workflow.state.step import CANCEL
from ...workflow.values.codec import error_text
from ..queues.live_jobs import LiveJobs
from ..queues.queue import ActorServices, Queue
from ..runtime.runtime import Actor, Mail
from ..runtime.timers import CLOCK_WAS_WRONG, Timer
from ..runtime.turns import Turns
from ..telemetry.tracing import run_span

log = logging.getLogger("callboard.supervisor")
run_log = logging.getLogger("callboard.runs")
"""For users' runs that fail. The engine's own faults go to `log`."""

Values = TypeVarTuple("Values")


class _Supervisors(Protocol):
    def get(self, run_id: str, /) -> "Supervisor | None": ...
    def __getitem__(self, run_id: str, /) -> "Supervisor": ...
    def supervise(self, run: Run) -> "Supervisor": ...


@dataclass(eq=False, slots=True)
class RunServices(ActorServices):
    turns: Turns
    reader: Reader
    jobs: LiveJobs
    runs: _Supervisors = field(init=False)


class Supervisor(Actor[Turn]):
    __slots__ = ("_ending", "_services", "_timers", "family", "run")

    def __init__(self, services: RunServices, run: Run) -> None:
        super().__init__(services.runtime)
        self._services = services
        self.run = run
        self._ending = None if run.state in LIVE_RUN else (run.retries, run.state)
        """The last ending that was counted. A run that has ended can still gain facts."""
        self._timers: dict[int, Timer] | None = None
        self.family: dict[str, Supervisor] | None = None
        """For a top-level run, its descendants that are in memory."""

    def receive(self, mail: Mail) -> None:
        services = self._services
        turn = Turn(self.run, services.world, services.runtime.now)
        aborted = False
        for message, values in mail:
            try:
                message(turn, *values)
            except Exception as fault:
                self._abort(turn, fault)
                aborted = True
        self._act(turn, aborted)

    def ask(self, message: Callable[[Turn, *Values], None], *values: *Values) -> None:
        """Runs a user's command in a turn of its own, so that a refusal can be raised to the caller."""
        self._services.turns.drain()
        turn = Turn(self.run, self._services.world, self._services.clock.now())
        aborted = False
        try:
            message(turn, *values)
        except (Conflict, NotFound):
            raise
        except Exception as fault:
            self._abort(turn, fault)
            aborted = True
        self._act(turn, aborted)
        self._services.turns.drain()

    def _abort(self, turn: Turn, fault: Exception) -> None:
        log.error("Run %s met a fault in the engine", self.run.id, exc_info=fault, extra={"run": self.run.id})
        machine.abort(turn, error_text(f"internal error in Callboard: {type(fault).__name__}: {fault}"))

    def _act(self, turn: Turn, aborted: bool) -> None:
        services, run = self._services, self.run
        for effect in turn.effects:
            if type(effect) is Job:
                services.jobs.add(effect)
            else:
                self._carry_out(effect, turn.now)
        if run.journaled == run.log_start + len(run.log):
            return
        services.journal.touch_run(run)
        if services.changes.waiting:
            services.changes.notify(run.id)
        if run.state not in LIVE_RUN:
            services.endings.notify(run.id)
            if self._ending != (ending := (run.retries, run.state)):
                if run.state != COMPLETED and not aborted:
                    self._log_failure()
                self._ending = ending
                services.activity.run_ended(run)
                if run.trace is not None and (record := run_span(run)) is not None:
                    services.journal.after(record)
            while self._timers:
                services.timers.cancel(self._timers.popitem()[1])
        elif self._ending is not None:
            # A rollback that is tried again does not count in `retries`, and may end as it did before.
            self._ending = (self._ending[0], run.state)

    def _log_failure(self) -> None:
        run = self.run
        # A run that had already ended was only being rolled back, which is logged only if it failed.
        ended_before = self._ending is not None and self._ending[0] == run.retries
        if run.state == COMPLETED_WITH_FAILURES:
            level = logging.WARNING
        elif run.state == COMPENSATION_FAILED or (run.error and run.cause != CANCEL and not ended_before):
            level = logging.ERROR
        else:
            return
        stuck = [
            f"step {step.spec.name!r} could not be undone: {step.undo_error}"
            for step in run.steps
            if step.state == COMPENSATION_FAILED
        ]
        why = "; ".join(filter(None, (run.error, *stuck[:1]))) or "a child run could not be undone"
        text = printable(f"Run {run.id} of workflow {run.definition.name!r} ended {run.state}: {why}")
        self._services.journal.after(partial(run_log.log, level, "%s", text, extra={"run": run.id}))

    def _carry_out(self, effect: Effect, now: float) -> None:
        services, run = self._services, self.run
        match effect:
            case ChildEnded():
                # Only an aborted parent can be evicted before its children have ended.
                if (parent := services.runs.get(effect.parent.run_id)) is not None:
                    parent.tell(machine.child_ended, effect)
            case StartChild(child, paused):
                services.reader.keep(child.definition)
                services.runs.supervise(child).tell(machine.start, paused)
            case Wake(index, at):
                self._timers = self._timers or {}
                if index in self._timers:
                    services.timers.cancel(self._timers.pop(index))
                if at is not None:
                    self._timers[index] = services.timers.at(at, self._wake, index, at)
            case LookUp(index, key):
                services.reader.look_up(CACHE, key, partial(self._cache_answered, index, run.retries, key))
            case Remember(key, task, result, ttl):
                expires_at = None if ttl is None else now + ttl
                services.journal.put(CACHE, CacheRow(key, result, now, expires_at, run.tenant, task))
            case StopJob(job_id, error, let_finish):
                job = services.jobs[job_id]
                services.jobs.queue_of(job).tell(Queue.stop, job, error, let_finish)
            case HoldJobs(job_ids, held):
                for queue, jobs in groupby(
                    map(services.jobs.__getitem__, job_ids), attrgetter("options.queue")
                ):
                    services.jobs.queues[queue].tell(Queue.hold, list(jobs), held)
            case TellChild(child_id, order, number):
                services.runs[child_id].tell(machine.parent_orders, order, number)
            case TellChildren(index, order, number):
                for child_id in active_ids(run.steps[index]):
                    if child_id in services.runs:  # type: ignore[operator]
                        services.runs[child_id].tell(machine.parent_orders, order, number)
            case Expand(index):
                services.turns.expansions.append((self, index))
            case StopMore(index):
                services.turns.stopping.append((self, index))

    def _wake(self, index: int, at: float) -> None:
        self.tell(machine.wake, index, at)

    def _cache_answered(self, index: int, retries: int, key: str, row: CacheRow | Exception | None) -> None:
        # An entry that cannot be read is a miss: running the step is always right.
        result = None
        now = self._services.clock.now()
        # So is an expiring entry that was stored while the clock was far ahead, since its age is unknown.
        if isinstance(row, CacheRow) and (
            row.expires_at is None or row.stored_at - CLOCK_WAS_WRONG < now < row.expires_at
        ):
            result = row.result
        self.tell(machine.cache_answered, index, retries, key, result)
        self._services.turns.soon()
