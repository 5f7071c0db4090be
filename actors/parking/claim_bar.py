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
        jobs, runs = self._jobs, self._runs
        free = [
            id
            for id in self._held.pop(supervisor)
            if (job := jobs.get(id)) and job.ended_at is None and runs[job.run_id or ""].run.state != PAUSED
        ]
        jobs.hold(free, False)
        if not self._held:
            self._install(None)

    def _holds(self, job: Job) -> bool:
        supervisor = self._runs.get(job.run_id or "")
        while supervisor is not None:
            if (held := self._held.get(supervisor)) is not None:
                held.append(job.id)
                job.held = True
                return True
            supervisor = supervisor.parent
        return False
