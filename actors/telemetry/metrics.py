"""A leader's numbers for a metrics system: over all tenants, and under a bounded set of queue names."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..leader.hub import Hub
from .activity import QueueTotals


@dataclass(slots=True)
class QueueReading:
    totals: QueueTotals = field(default_factory=QueueTotals)
    pending: int = 0
    scheduled: int = 0
    running: int = 0
    oldest_age: float = 0
    paused: bool = False
    """For any tenant."""


@dataclass(slots=True)
class Reading:
    queues: dict[str, QueueReading]
    runs: Counter[str]
    """Endings, by state."""
    workers: int


def read(hub: Hub) -> Reading:
    """Call it on the loop. The result is a copy, which any thread may read."""
    now, totals = hub.clock.now(), hub.activity.queue_totals()
    hub.pager.count()
    queues: defaultdict[str, QueueReading] = defaultdict(QueueReading)
    for name, queue in hub.jobs.queues.items():
        reading = queues[hub.activity.label(name)]
        for backlog in queue.backlogs.values():
            due, delayed = backlog.depth
            reading.pending += due
            reading.scheduled += delayed
            reading.running += backlog.running
            reading.paused |= backlog.paused
            if due and (due_at := backlog.oldest_due_at()) is not None:
                reading.oldest_age = max(reading.oldest_age, now - due_at)
    for (_, label), counted in totals.items():
        summed = queues[label].totals
        summed.jobs.update(counted.jobs)
        summed.waits.merge(counted.waits)
        summed.durations.merge(counted.durations)
    runs: Counter[str] = Counter()
    for (_, state), count in hub.activity.run_totals.items():
        runs[state] += count
    return Reading(dict(queues), runs, len(hub.workers.present()))
