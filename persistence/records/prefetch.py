"""Reads finished jobs together with the next ones by id, for a caller who goes through a batch in order."""

from typing import Final

from ...workflow.state.job import Job
from ..schema import JOBS
from ..store import Query, Test
from .reader import Reader

_WIDEST: Final = 256
_SMALL_BYTES: Final = 16 * 1024
"""A job with more than this in its inputs or its outputs is read only when it is asked for."""


class Prefetcher:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.jobs: dict[str, Job] = {}
        """An ended job never changes, so these stay valid until a checkpoint may have deleted some."""
        self._last_id = ""
        self._width = 1
        self._reading = False

    def forget(self) -> None:
        self.jobs = {}

    async def job(self, job_id: str) -> Job | None:
        """For a job that memory does not have."""
        if job_id in self.jobs:
            return self.jobs[job_id]
        # A job that was skipped as too large is read alone, so that its prefetched neighbours are kept.
        if not self._reading and not (self.jobs and next(iter(self.jobs)) < job_id <= self._last_id):
            self._width = min(4 * self._width, _WIDEST) if job_id > self._last_id else 1
            self._last_id = job_id
            if self._width > 1 and (job := await self._with_neighbours(job_id)) is not None:
                return job
        # Callers who ask at once share one query by key.
        rows = list((await self._reader.find(JOBS, [job_id])).values())
        return next(iter(await self._reader.jobs(rows)), None)

    async def _with_neighbours(self, job_id: str) -> Job | None:
        reader = self._reader
        self._reading, kept = True, self.jobs
        try:
            ids = await reader.select(Query(JOBS, [("id", ">=", job_id)], limit=self._width, columns=["id"]))
            self._last_id = ids[-1][0] if ids else job_id
            where: list[Test] = [("id", ">=", job_id), ("id", "<=", self._last_id)]
            where += [(column, "bytes <=", _SMALL_BYTES) for column in ("spec", "progress")]
            jobs = await reader.jobs(await reader.records(Query(JOBS, where)))
        finally:
            self._reading = False
        kept.clear()
        kept.update((job.id, job) for job in jobs if job.ended_at is not None)
        return jobs[0] if jobs and jobs[0].id == job_id else None
