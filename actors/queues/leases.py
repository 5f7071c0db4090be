"""The leases of jobs that run in other processes. Heartbeats are not stored: a new leader starts afresh."""

from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING, Final

from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ..runtime.clock import Alarm
from .stragglers import Stragglers

if TYPE_CHECKING:
    from ..leader.hub import Hub

# One alarm and a scan serve every lease, because nearly all of them end long before they expire.
_LEAST_BETWEEN_SCANS: Final = 0.05
_LATE: Final = 0.5
_GRACE_WHEN_LATE: Final = 1.0


class Leases:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self.held: dict[str, tuple[Job, float, float]] = {}
        """By job: when its lease expires, and when its attempt times out, on the monotonic clock."""
        self.stragglers = Stragglers(hub)
        self._alarm: Alarm | None = None
        self._alarm_at = inf
        self._stopped = False

    def begin(self, jobs: Iterable[Job]) -> None:
        clock = self._hub.clock
        now, wall = clock.monotonic(), clock.now()
        for job in jobs:
            left = min(job.claimed_at - wall, 0) + job.options.timeout if job.watched else inf
            self.held[job.id] = (job, now + job.lease, now + left)
            self._look_at(now + min(job.lease, left))

    def extend(self, job: Job, seconds: float) -> None:
        if job.id in self.held:
            expires_at = self._hub.clock.monotonic() + seconds
            self.held[job.id] = (job, expires_at, self.held[job.id][2])
            self._look_at(expires_at)

    def end(self, job: Job) -> None:
        self.held.pop(job.id, None)

    def stop(self) -> None:
        self._stopped = True
        self.stragglers.stop()
        if self._alarm is not None:
            self._alarm.cancel()

    def _look_at(self, when: float) -> None:
        if when >= self._alarm_at or self._stopped:
            return
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = when
        self._alarm = self._hub.clock.call_later(max(when - self._hub.clock.monotonic(), 0), self._scan)

    def _scan(self) -> None:
        hub, now = self._hub, self._hub.clock.monotonic()
        late, self._alarm_at = now - self._alarm_at, inf
        if late > _LATE or hub.journal.problem is not None:
            # This process was stalled, or is refusing reports: the silence may not be the workers' fault.
            return self._look_at(now + _GRACE_WHEN_LATE)
        soonest = inf
        for job, expires_at, times_out_at in self.held.values():
            if times_out_at <= min(now, expires_at):
                error = f"the attempt timed out after {job.options.timeout:g}s"
                hub.report(Outcome(job.id, job.deliveries, "timed_out", error=error, handler="running"))
            elif expires_at <= now:
                hub.report(
                    Outcome(job.id, job.deliveries, "lost", error="lease expired: the worker went silent")
                )
            else:
                soonest = min(soonest, expires_at, times_out_at)
        self._look_at(max(soonest, now + _LEAST_BETWEEN_SCANS))
        hub.soon()
