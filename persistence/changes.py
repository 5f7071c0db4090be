"""What has changed, gathered for a journal entry or a checkpoint, and read back from the journal."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Final

import orjson

from ..workflow.job import Job
from ..workflow.limits import MIB
from ..workflow.run import Run
from .damage import reading
from .schema import JOBS, RUN_FACTS, RUNS, TABLES, Row, Table
from .snapshots import (
    CHECKPOINTED,
    JOURNALED,
    job_changes,
    job_row,
    piece_id,
    piece_owner,
    piece_start,
    run_changes,
    run_row,
)
from .store import Checkpoint, Query

PART_BYTES: Final = 32 * MIB
"""Both databases refuse a value of a gigabyte, and one turn can copy a result any number of times."""

_LEAST_AHEAD: Final = 192
"""Fewer rows than this are not worth a transaction of their own."""
_LIVE_JOBS_KEPT: Final = 512


class Changes:
    """Everything changed since the last checkpoint: the part of the truth that the tables lack."""

    __slots__ = (
        "_ended",
        "_facts_covered",
        "_jobs",
        "_jobs_ahead",
        "_run_rows",
        "ahead",
        "journal_bytes",
        "rows",
        "runs",
    )

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._ended: list[Job] = []
        self.ahead: tuple[tuple[Table, bytes], ...] = ()
        """The start of the checkpoint, encoded early so that the store can write it while the loop works."""
        self._jobs_ahead: list[Job] = []
        self.runs: dict[str, Run] = {}
        self.rows: dict[Table, dict[Any, Row]] = {}
        self.journal_bytes = 0
        self._facts_covered: list[int] = []
        self._run_rows: dict[str, Run] = {}
        """The runs whose rows changed. Most only gain facts."""

    def __len__(self) -> int:
        return (
            len(self._jobs)
            + len(self._jobs_ahead)
            + len(self.runs)
            + len(self._run_rows)
            + sum(map(len, self.rows.values()))
        )

    @property
    def jobs(self) -> list[Job]:
        return [*self._jobs_ahead, *self._jobs.values()]

    def add(self, jobs: list[Job], runs: list[Run]) -> None:
        all_jobs, all_runs = self._jobs, self.runs
        for job in jobs:
            all_jobs[job.id] = job
            if job.ended_at is not None:
                self._ended.append(job)
        for run in runs:
            all_runs[run.id] = run
            if run.row_changed:
                self._run_rows[run.id] = run

    def entry(self, jobs: list[Job], runs: list[Run], rows: dict[Table, dict[Any, Row]]) -> bytes | None:
        """One batch's part of these changes. Fixed columns are journaled only once.

        None if it is too large for one value, and a checkpoint must take its place.
        """
        job_rows = []
        for job in jobs:
            if job.stored:
                job_rows.append(job_changes(job))
            else:
                job.stored = JOURNALED
                job_rows.append(job_row(job))
        run_rows = []
        pieces = []
        for run in runs:
            if run.row_changed:
                run_rows.append(run_changes(run) if run.stored else run_row(run))
                run.stored = run.stored or JOURNALED
                run.row_changed = False
            pieces.append((piece_id(run.id, run.journaled), run.log[run.journaled - run.log_start :]))
            run.journaled = run.log_start + len(run.log)
        tables: dict[str, Any] = {JOBS.name: job_rows, RUNS.name: run_rows, RUN_FACTS.name: pieces}
        for table, by_key in rows.items():
            tables[table.name] = list(by_key.values())
        entry = orjson.dumps(tables)
        self.journal_bytes += len(entry)
        return entry if len(entry) <= PART_BYTES else None

    def work_ahead(self) -> None:
        """Takes the jobs that will not change soon: those that have ended, and the back of a long queue."""
        surplus = max(len(self._jobs) - len(self._ended) - _LIVE_JOBS_KEPT, 0)
        if len(self._ended) + surplus < _LEAST_AHEAD:
            return
        # A job's failed attempts are rows of another table, and a reader must not find it without them.
        jobs = [self._jobs.pop(job.id) for job in self._ended if job.failures is None]
        oldest = list(islice(self._jobs.values(), surplus))
        jobs += [self._jobs.pop(job.id) for job in oldest if job.failures is None]
        self._ended = []
        if jobs:
            self._jobs_ahead += jobs
            self.ahead += tuple(_puts({JOBS: _job_rows(jobs)}))

    def checkpoint(self, deletions: Sequence[Query]) -> Checkpoint:
        runs, run_gap = self.runs.values(), [None] * len(RUNS.fixed)
        tables: dict[Table, list[Any]] = {
            JOBS: _job_rows(self._jobs.values()),
            RUNS: [
                run_changes(run) + run_gap if run.stored == CHECKPOINTED else run_row(run)
                for run in self._run_rows.values()
            ],
            RUN_FACTS: [(piece_id(run.id, run.log_start), run.log) for run in runs],
        }
        for run in runs:
            run.stored = CHECKPOINTED
            run.row_changed = False
            run.journaled = run.log_start + len(run.log)
        self._facts_covered = [len(run.log) for run in runs]
        tables.update((table, list(by_key.values())) for table, by_key in self.rows.items())
        ahead, self.ahead = self.ahead, ()
        return Checkpoint([*ahead, *_puts(tables)], deletions)

    def drop_covered_facts(self) -> None:
        """Once the checkpoint has committed, and not before: until then history is read from the log."""
        for run, covered in zip(self.runs.values(), self._facts_covered, strict=True):
            run.log = run.log[covered:]
            run.log_start += covered


def _job_rows(jobs: Iterable[Job]) -> list[Row]:
    rows, gap = [], [None] * len(JOBS.fixed)
    for job in jobs:
        rows.append(job_changes(job) + gap if job.stored == CHECKPOINTED else job_row(job))
        job.stored = CHECKPOINTED
    return rows


def _puts(tables: dict[Table, list[Any]]) -> list[tuple[Table, bytes]]:
    return [(table, part) for table, rows in tables.items() if rows for part in _parts(table, rows)]


def _parts(table: Table, rows: list[Any]) -> Iterator[bytes]:
    """Only a single row or fact can be past PART_BYTES, and `Limits` bounds those."""
    text = orjson.dumps(rows)
    members = rows[0][1] if table is RUN_FACTS and len(rows) == 1 else rows
    if len(text) <= PART_BYTES or len(members) == 1:
        yield text
        return
    width = max(len(members) * PART_BYTES // (2 * len(text)), 1)
    del text
    for start in range(0, len(members), width):
        part = members[start : start + width]
        if members is not rows:
            part = [(piece_id(piece_owner(rows[0]), piece_start(rows[0]) + start), part)]
        yield from _parts(table, part)


def fold(entries: Iterable[bytes]) -> Checkpoint:
    """The checkpoint that a journal amounts to. It takes no rule of the engine's to work out."""
    latest: dict[Table, dict[Any, Row]] = {}
    for number, entry in enumerate(entries, 1):
        with reading(f"entry {number} of the journal"):
            for name, rows in orjson.loads(entry).items():
                table = TABLES[name]
                by_key, width = latest.setdefault(table, {}), len(table.columns)
                for row in rows:
                    by_key.setdefault(row[0], [None] * width)[: len(row)] = row
    return Checkpoint(_puts({table: list(by_key.values()) for table, by_key in latest.items()}))
