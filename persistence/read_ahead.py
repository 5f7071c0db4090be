"""Finished jobs, read back in runs of neighbours for a caller who goes through a batch in order."""

from typing import Final

from ..workflow.job import Job
from .archive import Archive
from .schema import JOBS
from .store import Query

_WIDEST: Final = 256
_MOST_BYTES: Final = 4 * 1024 * 1024


class ReadAhead:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.jobs: dict[str, Job] = {}
        """A job that has ended never changes, so these are good until one may have been deleted."""
        self._last_id = ""
        self._width = 1
        self._reading = False

    def forget(self) -> None:
        self.jobs = {}

    async def job(self, job_id: str) -> Job | None:
        """For a job that memory does not have."""
        if job_id in self.jobs:
            return self.jobs[job_id]
        archive = self._archive
        if self._reading:
            # Callers who ask at once share one query by key.
            rows = list((await archive.find(JOBS, [job_id])).values())
            return (await archive.jobs(rows))[0] if rows else None
        self._width = min(4 * self._width, _WIDEST) if job_id > self._last_id else 1
        self._reading, kept = True, self.jobs
        try:
            jobs = await archive.jobs(
                await archive.select(Query(JOBS, [("id", ">=", job_id)], limit=self._width))
            )
        finally:
            self._reading = False
        if not jobs or jobs[0].id != job_id:
            return None
        self._last_id = jobs[-1].id
        if sum(len(job.payload) + len(job.result or "") for job in jobs) > _MOST_BYTES:
            self._width = max(self._width // 16, 1)
        kept.clear()
        kept.update((job.id, job) for job in jobs if job.ended_at is not None)
        return jobs[0]
