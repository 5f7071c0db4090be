"""Keeps a family's jobs from starting while a stop or a pause is still on its way to them."""

from collections.abc import Callable
from dataclasses import dataclass

from ...workflow.state.job import Job
from ...workflow.state.states import PAUSED
from ..leader.live_runs import LiveRuns
from ..leader.supervisor import Supervisor
from ..queues.live_jobs import LiveJobs


@dataclass(eq=False)
class ClaimBar:
    _jobs: LiveJobs
    _runs: LiveRuns
    _install: Callable[[Callable[[Job], bool] | None], None]
    """Gives the queues the test to make on each claim. Nearly always there is none."""

    def __post_init__(self) -> None:
        self._held: dict[Supervisor, list[str]] = {}
        """For each run whose family is barred, the jobs that the bar has held."""

    def impose(self, supervisor: Supervisor) -> None:
        self._held.setdefault(supervisor, [])
        self._install(self._holds)

    def lift(self, supervisor: Supervisor) -> None:
        self._jobs.hold([id for id in self._held.pop(supervisor) if self._may_go_on(id)], False)
        if not self._held:
            self._install(None)

    def _may_go_on(self, job_id: str) -> bool:
        """A job that has left memory learns from its run, once it is read back."""
        if (job := self._jobs.get(job_id)) is None:
            return True
        supervisor = self._runs.get(job.run_id or "")
        return job.ended_at is None and supervisor is not None and supervisor.run.state != PAUSED

    def _holds(self, job: Job) -> bool:
        supervisor = self._runs.get(job.run_id or "")
        while supervisor is not None:
            if (held := self._held.get(supervisor)) is not None:
                held.append(job.id)
                job.held = True
                return True
            supervisor = supervisor.parent
        return False
