"""The changes that the journal has and the tables do not, and when each is encoded for the tables.

Resting work (what has ended, jobs with a place, and parked runs) is encoded soon. Live work is left for as
long as the journal can hold it, since it will change again and only its last state need be written.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from ...workflow.state.job import Job
from ...workflow.state.run import Run
from ..store import Checkpoint, Put, Query
from .counts import Counts
from .encoding import Rows, table_puts

_LEAST_AHEAD: Final = 192
"""Fewer rows than this are not worth a transaction of their own, unless they are large."""
_LEAST_AHEAD_BYTES: Final = 1 << 20
_PIECE_FACTS: Final = 2048
"""A longer piece would make each page of a history, and each part of a replay, slow."""


@dataclass(slots=True, eq=False, repr=False)
class Covered:
    """What one checkpoint brings into the tables, so that memory may then forget it."""

    jobs: list[Job] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    rows: Rows = field(default_factory=dict)
    puts: tuple[Put, ...] = ()
    """The rows encoded so far, which the store may write before the checkpoint."""

    def __len__(self) -> int:
        return len(self.jobs) + len(self.runs) + sum(map(len, self.rows.values()))

    def drop_facts(self) -> None:
        """Only after the checkpoint commits: until then a run's history is read from its log in memory."""
        for run in self.runs:
            run.log = run.log[run.tabled - run.log_start :]
            run.log_start = run.tabled


class DirtySet:
    def __init__(self, open_jobs: list[Job], open_runs: list[Run]) -> None:
        """`open_jobs` and `open_runs` are those of the open batch, which are added when it is sealed."""
        self._open = open_jobs, open_runs
        self._all_counted = True
        self.counts = Counts(self._catch_up)
        self.next = Covered()
        self.journal_bytes = 0
        self.rows_since_emptied = 0
        """Rows encoded for the tables since the journal was last empty."""
        self._jobs: dict[Job, None] = {}
        self._runs: dict[Run, bool] = {}
        """With whether the run's row changed. Most only gain facts."""
        self._new_runs: dict[str, Run] = {}
        """The changed runs that have never been stored, by id."""
        self._rows: Rows = {}
        self._resting_jobs: list[Job] = []
        self._resting_runs: list[Run] = []
        self._bytes_at_last_take = 0

    @property
    def waiting(self) -> int:
        """Jobs and runs that have changed since they were last encoded for the tables."""
        return len(self._jobs) + len(self._runs)

    def add(self, jobs: list[Job], runs: list[Run], rows: Rows) -> None:
        all_jobs, all_runs = self._jobs, self._runs
        self._all_counted = False
        for job in jobs:
            all_jobs[job] = None
            if job.ended_at is not None or job.place is not None:
                self._resting_jobs.append(job)
        for run in runs:
            if run.row_changed or run not in all_runs:
                all_runs[run] = run.row_changed
                if not run.stored:
                    self._new_runs[run.id] = run
            if (
                run.ended_at is not None
                or run.wake_at is not None
                or run.log_start + len(run.log) - run.tabled >= _PIECE_FACTS
            ):
                self._resting_runs.append(run)
        for table, by_key in rows.items():
            self._rows.setdefault(table, {}).update(by_key)

    def _catch_up(self) -> None:
        if not self._all_counted:
            self.counts.note(self._jobs, self._runs)
            self._all_counted = True
        self.counts.note(*self._open)

    def work_ahead(self) -> None:
        resting = len(self._resting_jobs) + len(self._resting_runs)
        if resting >= _LEAST_AHEAD or self.journal_bytes - self._bytes_at_last_take >= _LEAST_AHEAD_BYTES:
            self._take((), ())

    def drain(self, most: int) -> None:
        """Takes some live work too, the oldest first, so that no one turn has to encode it all."""
        self._take(list(islice(self._jobs, most)), list(islice(self._runs, max(most - len(self._jobs), 0))))

    def partial_checkpoint(self, entry: bytes) -> Checkpoint:
        self._take((), ())
        return Checkpoint(self.next.puts, entry=entry)

    def full_checkpoint(self, deletions: Sequence[Query]) -> Checkpoint:
        self._take(list(self._jobs), list(self._runs))
        self._jobs, self._runs, self._new_runs = {}, {}, {}  # An emptied dict keeps its size.
        self.journal_bytes = self._bytes_at_last_take = self.rows_since_emptied = 0
        return Checkpoint(self.next.puts, deletions)

    def _take(self, live_jobs: Iterable[Job], live_runs: Iterable[Run]) -> None:
        """Encodes the given live work, and all resting work, for the next checkpoint."""
        all_jobs, all_runs = self._jobs, self._runs
        jobs: list[Job] = []
        runs: dict[Run, bool] = {}
        for job in (*self._resting_jobs, *live_jobs):
            if all_jobs.pop(job, False) is None:
                jobs.append(job)
        for run in (*live_runs, *self._resting_runs):
            if run in all_runs:
                runs[run] = all_runs.pop(run)
            # A reader of the tables must never find a child without its parent.
            new = self._new_runs.pop(run.id, None)
            while new and new.parent and (new := self._new_runs.pop(new.parent.run_id, None)):
                runs[new] = all_runs.pop(new)
        self.counts.note(jobs, runs)
        covered = self.next
        covered.puts += table_puts(self._rows, jobs, runs)
        covered.jobs += jobs
        covered.runs += runs
        self.rows_since_emptied += len(jobs) + len(runs)
        self._rows, self._resting_jobs, self._resting_runs = {}, [], []
        self._bytes_at_last_take = self.journal_bytes
