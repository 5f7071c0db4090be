"""Matches the workers that have free slots with the queues that have jobs."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Final

from ...persistence.journal.journal import Journal, Waiter, release
from ...workflow.state.job import Job
from ...workflow.state.outcome import Outcome
from ..contract.delivery import Delivery
from ..contract.requests import WorkerProfile
from ..runtime.clock import Clock
from ..runtime.turns import Turns
from .compatibility import Compatibility
from .leases import Leases
from .limiter import Limiter
from .live_jobs import LiveJobs
from .queue import Queue
from .worker_registry import Claimant, Processes, WorkerRegistry

log = logging.getLogger("callboard")

_MOST_WARNINGS: Final = 100


@dataclass(eq=False)
class Dispatcher:
    _clock: Clock
    _journal: Journal
    _turns: Turns
    _workers: WorkerRegistry
    _compatibility: Compatibility
    _limiter: Limiter
    _leases: Leases
    _jobs: LiveJobs

    def __post_init__(self) -> None:
        self.claims: dict[Waiter, None] = {}
        """Other processes' claims that are waiting for an answer."""
        self._warned_of: set[tuple[str, str]] = set()

    def welcome(self, profile: WorkerProfile, local: bool = False) -> None:
        self._workers.add(profile, local)
        if profile.tasks is not None:
            self._compatibility.review()
        if profile.process_tasks:
            workers, processes = self._workers, Processes(profile)
            workers.processes = {id: each for id, each in workers.processes.items() if id in workers.members}
            workers.processes[profile.id] = processes
            for job, _, _ in self._leases.held.values():
                if job.holder == profile.id and job.task in processes.tasks:
                    processes.take(job)

    def dispatch(self) -> None:
        if not self._jobs.ready:
            return
        limited = self._limiter.occupied
        for claimant, jobs in self._share_out(self._pairs(), self._clock.now()).items():
            del self._workers.claimants[claimant]
            if claimant is self._workers.local:
                self._workers.claimants[claimant] = None
            else:
                claimant.claimed = True
                self._leases.begin(jobs)
            deliveries = [_delivery(job, job.id in limited) for job in jobs]
            self._journal.after(partial(claimant.deliver, deliveries))

    def _share_out(self, pairs: list[tuple[Queue, list[Claimant]]], now: float) -> dict[Claimant, list[Job]]:
        """Deals jobs in equal rounds, so that no queue starves and no worker hoards a short backlog."""
        claims: dict[Claimant, list[Job]] = {}
        sharing = len(pairs) > 1 or (pairs and len(pairs[0][1]) > 1)
        while pairs:
            queues_of: dict[Claimant, int] = {}
            for _, claimants in pairs:
                for claimant in claimants:
                    queues_of[claimant] = queues_of.get(claimant, 0) + 1
            slot_shares = {claimant: -(-claimant.slots // queues) for claimant, queues in queues_of.items()}
            for queue, claimants in pairs:
                job_share = -(-queue.size // len(claimants))
                for claimant in claimants.copy():
                    most = min(claimant.slots, slot_shares[claimant], job_share)
                    jobs = queue.claim(claimant, most, now) if most else []
                    if jobs:
                        claimant.slots -= len(jobs)
                        claims.setdefault(claimant, []).extend(jobs)
                        self._jobs.ready[queue.name] = self._jobs.ready.pop(queue.name)
                    if not claimant.slots or not most or len(jobs) < most:
                        claimants.remove(claimant)
            pairs = [pair for pair in pairs if pair[1]] if sharing else []
        return claims

    def _pairs(self) -> list[tuple[Queue, list[Claimant]]]:
        free = [claimant for claimant in self._workers.claimants if claimant.slots > 0]
        pairs = []
        for queue in list(self._jobs.ready.values()) if free else ():
            if not queue.size:
                del self._jobs.ready[queue.name]
            elif claimants := [claimant for claimant in free if claimant.works(queue.name)]:
                pairs.append((queue, claimants))
        return pairs

    def hand_back(self, deliveries: list[Delivery]) -> None:
        """Releases jobs whose worker left while their claims were being committed."""
        for delivery in deliveries:
            self._jobs.report(Outcome(delivery.job_id, delivery.token, "released"))
        self._turns.soon()

    def fail_claims(self) -> None:
        for claim in self.claims:
            if not claim.done():
                claim.set_exception(self._journal.unknown_outcome())

    def release_claims(self) -> None:
        for claim in self.claims:
            release(claim)

    def warn_of_unserved(self) -> None:
        """Logs each task that no worker serves, once. A misspelt name would otherwise wait in silence."""
        backlogs = [backlog for queue in self._jobs.queues.values() for backlog in queue.backlogs.values()]
        heads = (lane[0][3] for backlog in backlogs for lane in backlog.lanes.values())
        places = {(job.task, job.options.queue): job for job in heads if job.ended_at is None}
        for place in islice((each for each in places if each not in self._warned_of), _MOST_WARNINGS):
            if len(self._warned_of) < _MOST_WARNINGS and not self._workers.serves(places[place]):
                self._warned_of.add(place)
                log.warning("No worker serves task %r on queue %r, so its jobs are waiting", *place)

    def running(self, tenant: str) -> Counter[str]:
        """The tenant's running jobs, by worker."""
        counts = Counter(job.holder for job, _, _ in self._leases.held.values() if job.tenant == tenant)
        if self._workers.local is not None:
            _, _, everywhere = self._jobs.backlog_sizes().get(tenant, (0, 0, 0))
            counts[self._workers.local.id] += everywhere - counts.total()
        return counts


def _delivery(job: Job, limited: bool) -> Delivery:
    options = job.options
    return Delivery(
        job.id,
        job.deliveries,
        job.task,
        job.tenant,
        options.queue,
        job.attempt,
        job.finishing or job.retries >= options.max_retries,
        options.timeout,
        job.handler_key,
        job.payload,
        job.args,
        job.leading,
        job.context,
        job.run_id,
        job.step,
        job.progress,
        job.metadata,
        job.trace,
        job.attempt - 1 - job.retries,
        limited,
    )
