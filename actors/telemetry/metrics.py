"""A leader's numbers for a metrics system: over all tenants, and under a bounded set of queue names."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Final

from ..leader.hub import Hub
from .activity import QueueTotals

MOST_QUEUES: Final = 200
OTHER_QUEUES: Final = "(other)"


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
    queues: defaultdict[str, QueueReading] = defaultdict(QueueReading)
    # A leader keeps its queues in the order that it met them, so no count ever moves to another label.
    for number, (name, queue) in enumerate(hub.jobs.queues.items()):
        reading = queues[name if number < MOST_QUEUES else OTHER_QUEUES]
        for tenant, backlog in queue.backlogs.items():
            reading.pending += len(backlog.due)
            reading.scheduled += len(backlog.delayed)
            reading.running += backlog.running
            reading.paused |= backlog.paused
            if (due_at := backlog.oldest_due_at()) is not None:
                reading.oldest_age = max(reading.oldest_age, now - due_at)
            if (counted := totals.get((tenant, name))) is not None:
                reading.totals.jobs.update(counted.jobs)
                reading.totals.waits.merge(counted.waits)
                reading.totals.durations.merge(counted.durations)
    runs: Counter[str] = Counter()
    for (_, state), count in hub.activity.run_totals.items():
        runs[state] += count
    return Reading(dict(queues), runs, len(hub.workers.present()))
