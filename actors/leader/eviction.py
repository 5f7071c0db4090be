"""Frees a leader's memory: after each checkpoint, and on an alarm when the engine goes quiet."""

from collections.abc import Callable
from dataclasses import dataclass

from ...persistence.journal.dirty_set import Covered
from ...persistence.journal.journal import Journal
from ...persistence.records.prefetch import Prefetcher
from ..queues.live_jobs import LiveJobs
from ..runtime.clock import AlarmClock, Clock
from .live_runs import LiveRuns
from .retention import Retention


@dataclass(eq=False)
class Eviction:
    _clock: Clock
    _journal: Journal
    _prefetcher: Prefetcher
    _jobs: LiveJobs
    _runs: LiveRuns
    _retention: Retention
    _after_tidy: Callable[[], None]
    """For a check that should run soon after any write, and never in an idle engine."""
    _tidy_after: float

    def __post_init__(self) -> None:
        self._alarm = AlarmClock(self._clock, self._tidy)
        self.stop = self._alarm.stop

    def evict(self, covered: Covered, batch: int) -> None:
        self._prefetcher.forget()  # The checkpoint may have deleted jobs.
        self._retention.note(covered)
        self._jobs.evict(covered.jobs, batch)
        self._runs.evict(covered.runs, batch)

    def tidy_later(self) -> None:
        if self._alarm.is_set:
            return
        runs = self._runs
        if runs.read_runs or runs.has_unused or self._prefetcher.jobs or self._journal.holds_anything:
            self._alarm.set(self._tidy_after)

    def _tidy(self) -> None:
        if not self._runs.read_runs_wanted:
            self._runs.forget_read_runs()
        self._runs.read_runs_wanted = False
        self._prefetcher.forget()
        before = len(self._runs)
        self._runs.evict_unused()
        if len(self._runs) < before:
            self._retention.note(Covered())  # A sweep may have passed over them while they were in memory.
        self._journal.tidy()
        self._after_tidy()
