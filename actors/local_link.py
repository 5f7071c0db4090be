"""The line between the queues and a worker in the leader's own process."""

from collections.abc import Sequence
from functools import partial
from typing import Final

from ..persistence.journal import BATCH_BYTES
from ..workflow.codec import Json
from ..workflow.outcome import Outcome
from .delivery import Delivery, Receiver
from .dispatcher import Claimant
from .hub import Hub
from .local_service import LocalService
from .queue import Queue
from .requests import NewJob, WorkerProfile

LOCAL_PREFIX: Final = "local-"

# It never expires here. It is what the next leader allows a worker that outlives this one.
_LEASE: Final = 30.0


class LocalLink:
    """Implements `Link`."""

    def __init__(self, hub: Hub, profile: WorkerProfile) -> None:
        self._hub = hub
        self._profile = profile
        self._claimant = Claimant(profile, profile.concurrency or 0, _LEASE, self._deliver)
        self._worker: Receiver | None = None

    def connect(self, worker: Receiver) -> None:
        hub, claimant = self._hub, self._claimant
        self._worker, claimant.revoke = worker, worker.revoke
        hub.settings.declare(self._profile.tasks or ())
        hub.dispatcher.local = claimant
        hub.dispatcher.claimants[claimant] = None
        hub.roster.add(self._profile, local=True)
        hub.soon()

    def stop_claiming(self) -> None:
        self._hub.dispatcher.claimants.pop(self._claimant, None)
        self._worker = None

    def _deliver(self, deliveries: list[Delivery]) -> None:
        if self._worker is None:
            self._hub.hand_back(deliveries)
        else:
            self._worker.deliver(deliveries)

    def report(self, outcome: Outcome) -> None:
        hub = self._hub
        if hub.journal.weight >= BATCH_BYTES:
            hub.late_reports += 1
            hub.journal.after(partial(self._report_late, outcome))
        else:
            self._claimant.slots += 1
            hub.report(outcome)
        hub.soon()

    def _report_late(self, outcome: Outcome) -> None:
        self._hub.late_reports -= 1
        self.report(outcome)

    def progress(self, job_id: str, token: int, value: Json) -> None:
        job = self._hub.jobs.get(job_id)
        if job is not None:
            self._hub.queue_of(job).tell(Queue.note_progress, job, token, value)
            self._hub.soon()

    async def enqueue(self, tenant: str, jobs: Sequence[NewJob]) -> list[str]:
        return await LocalService(self._hub, tenant).enqueue(jobs)
