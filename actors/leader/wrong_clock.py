"""What a leader does on finding that the clock used to be far ahead of where it is now.

It mends only what is harmless if the clock that is wrong is today's. A delay, sleep or deadline keeps its
time, because ending one early cannot be undone.
"""

import logging
from typing import TYPE_CHECKING

from ...workflow.state.states import RETRYING
from ..queues.queue import Queue
from ..runtime.timers import CLOCK_WAS_WRONG

if TYPE_CHECKING:
    from .hub import Hub

log = logging.getLogger("callboard.engine")


def follow_clock(hub: "Hub") -> None:
    log.warning(
        "The clock is over an hour behind a time that this store has seen. Schedules, retries and rate"
        " limits follow it; delays, sleeps and deadlines keep the times that they were given"
    )
    now = hub.clock.now()
    for job in hub.jobs.values():
        if job.state == RETRYING and job.failures and job.failures[-1].ended_at > now + CLOCK_WAS_WRONG:
            hub.queue_of(job).tell(Queue.bring_forward, job, now + job.due_at - job.failures[-1].ended_at)
    hub.activity.restart_history()
    hub.limiter.forget_starts_after(now + CLOCK_WAS_WRONG)
