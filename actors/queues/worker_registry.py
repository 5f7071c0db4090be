"""Which workers there are, so that a waiting job can say whether any could take it."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Final

from ...workflow.definition.task_spec import TaskDeclaration
from ...workflow.state.job import Job
from ..contract.requests import WorkerProfile

if TYPE_CHECKING:
    from ..leader.hub import Hub

log = logging.getLogger("callboard")

_MOST_WARNINGS: Final = 100
FORGOTTEN_AFTER: Final = 90.0
ENGINE_PREFIX: Final = "engine-"
"""Starts the id of the worker in an engine's process, whether that leads or follows."""


@dataclass(slots=True)
class Member:
    profile: WorkerProfile
    last_seen_at: float
    local: bool = False
    revoked: list[tuple[str, int]] = field(default_factory=list)
    """Its cancelled deliveries that it has not been told of."""


class WorkerRegistry:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self.members: dict[str, Member] = {}
        self.joined = asyncio.Event()
        """Set each time that a worker is added. Whoever waits for that clears it."""
        self._warned_of: set[tuple[str, str]] = set()

    def add(self, profile: WorkerProfile, local: bool = False) -> None:
        if profile.id not in self.members:
            self.present()
        self.members[profile.id] = Member(profile, self._hub.clock.now(), local)
        self.joined.set()

    def seen(self, worker_id: str) -> Member | None:
        member = self.members.get(worker_id)
        if member is not None:
            member.last_seen_at = self._hub.clock.now()
        return member

    def note_revoked(self, job: Job) -> None:
        """A QueueFlow worker never asks, and learns of it from its next heartbeat."""
        member = self.members.get(job.holder)
        if member is not None and member.profile.tasks is not None:
            member.revoked.append((job.id, job.deliveries))
            self._hub.changes.notify(job.holder)

    def present(self) -> list[Member]:
        for claimant in self._hub.dispatcher.claimants:
            self.seen(claimant.id)
        since = self._hub.clock.now() - FORGOTTEN_AFTER
        self.members = {id: member for id, member in self.members.items() if member.last_seen_at > since}
        return list(self.members.values())

    def engine_tasks(self, queue: str | None = None) -> set[str]:
        """What the engine's own processes run, from that queue or from any."""
        return {
            task.name
            for profile in [member.profile for member in self.present()]
            if profile.id.startswith(ENGINE_PREFIX)
            and (queue is None or profile.queues is None or queue in profile.queues)
            for task in profile.tasks or ()
        }

    def as_run(self, job: Job) -> TaskDeclaration | None:
        member = self.members.get(job.holder)
        tasks = member.profile.tasks if member else None
        return next((task for task in tasks or () if task.name == job.task), None)

    def serves(self, job: Job) -> bool:
        return any(
            (profile.queues is None or job.options.queue in profile.queues)
            and (profile.tasks is None or any(task.name == job.task for task in profile.tasks))
            for profile in [member.profile for member in self.present()]
        )

    def warn_of_unserved(self) -> None:
        """Once for each task. A caller who has misspelt one would otherwise wait for ever in silence."""
        backlogs = [backlog for queue in self._hub.queues.values() for backlog in queue.backlogs.values()]
        heads = (lane[0][3] for backlog in backlogs for lane in backlog.lanes.values())
        places = {(job.task, job.options.queue): job for job in heads if job.ended_at is None}
        for place in islice((each for each in places if each not in self._warned_of), _MOST_WARNINGS):
            if len(self._warned_of) < _MOST_WARNINGS and not self.serves(places[place]):
                self._warned_of.add(place)
                log.warning("No worker serves task %r on queue %r, so its jobs are waiting", *place)

    def running(self, tenant: str) -> Counter[str]:
        """The tenant's running jobs, by worker."""
        hub = self._hub
        counts = Counter(job.holder for job, _, _ in hub.leases.held.values() if job.tenant == tenant)
        if hub.dispatcher.local is not None:
            everywhere = sum(
                queue.backlogs[tenant].running for queue in hub.queues.values() if tenant in queue.backlogs
            )
            counts[hub.dispatcher.local.id] += everywhere - counts.total()
        return counts
