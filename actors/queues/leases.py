"""The leases of jobs that run in other processes. Heartbeats are not stored: a new leader starts afresh.

A process that is too busy to renew its leases keeps them for as long as something else vouches for it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from typing import Final

from ...persistence.journal.journal import Journal
from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ..runtime.clock import AlarmClock, Clock
from ..runtime.turns import Turns

# One alarm and a scan serve every lease, because nearly all of them end long before they expire.
_LEAST_BETWEEN_SCANS: Final = 0.05
LATE: Final = 0.5
"""An alarm that is this many seconds late shows that the leader itself was stalled."""
GRACE_WHEN_LATE: Final = 1.0
TIMEOUT_GRACE: Final = 10.0
"""For how long past its timeout a worker that is alive, but says nothing of an attempt, may keep it."""
LONGEST_TIMEOUT_GRACE: Final = 100.0
"""The same while it renews the lease. It may have had to start a process, and then wait for it to end."""
_MOST_DOUBLINGS: Final = 3


def _lengthened(job: Job, seconds: float) -> float:
    """The job itself may be what silences its workers, so each loss doubles its lease."""
    return seconds * (1 << min(job.losses, _MOST_DOUBLINGS))


@dataclass(eq=False)
class Leases:
    _clock: Clock
    _journal: Journal
    _turns: Turns
    _report: Callable[[Outcome], None]

    def __post_init__(self) -> None:
        self.held: dict[str, tuple[Job, float, float]] = {}
        """By job: when its lease expires, and when its attempt times out, on the monotonic clock."""
        self._vouched_until: dict[str, float] = {}
        self._alarm = AlarmClock(self._clock, self._scan)
        self.stop = self._alarm.stop
        self._alarm_at = inf

    def begin(self, jobs: Iterable[Job]) -> None:
        now, wall = self._clock.monotonic(), self._clock.now()
        for job in jobs:
            left = min(job.claimed_at - wall, 0) + job.options.timeout
            lease = _lengthened(job, job.lease) if job.losses else job.lease
            self.held[job.id] = (job, now + lease, now + left)
            self._scan_at(now + min(lease, left if job.watched else left + TIMEOUT_GRACE))

    def extend(self, job: Job, seconds: float) -> None:
        if job.id in self.held:
            expires_at = self._clock.monotonic() + _lengthened(job, seconds)
            self.held[job.id] = (job, expires_at, self.held[job.id][2])
            self._scan_at(expires_at)

    def vouch(self, holder: str, seconds: float) -> None:
        self._vouched_until[holder] = until = self._clock.monotonic() + seconds
        self._scan_at(until)  # Which also forgets the holders that have gone.

    def end(self, job: Job) -> None:
        self.held.pop(job.id, None)

    def _scan_at(self, when: float) -> None:
        if when < self._alarm_at:
            self._alarm_at = when
            self._alarm.set(max(when - self._clock.monotonic(), 0))

    def _scan(self) -> None:
        now = self._clock.monotonic()
        late, self._alarm_at = now - self._alarm_at, inf
        if late > LATE or self._journal.problem is not None:
            # This process was stalled, or is refusing reports: the silence may not be the workers' fault.
            return self._scan_at(now + GRACE_WHEN_LATE)
        soonest = inf
        vouched = self._vouched_until
        self._vouched_until = {holder: until for holder, until in vouched.items() if until > now}
        for job, expires_at, times_out_at in self.held.values():
            if not job.watched:  # Its worker enforces the timeout, unless that has stopped.
                renewed_until = min(expires_at, times_out_at + LONGEST_TIMEOUT_GRACE)
                times_out_at = max(times_out_at + TIMEOUT_GRACE, renewed_until)
                expires_at = max(expires_at, vouched.get(job.holder, -inf))
            if times_out_at <= min(now, expires_at):
                error = f"the attempt timed out after {job.options.timeout:g}s"
                self._report(Outcome(job.id, job.deliveries, "timed_out", error=error, handler="running"))
            elif expires_at <= now:
                error = "lease expired: the worker went silent"
                self._report(Outcome(job.id, job.deliveries, "lost", error=error))
            else:
                soonest = min(soonest, expires_at, times_out_at)
        self._scan_at(max(soonest, now + _LEAST_BETWEEN_SCANS))
        self._turns.soon()
