"""Matches the workers that have free slots with the queues that have jobs."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ...workflow.state.job import Job
from ...workflow.state.states import RUNNING
from ..contract.delivery import Delivery
from ..contract.requests import WorkerProfile
from .compatibility import Readers
from .queue import Queue

if TYPE_CHECKING:
    from ..leader.hub import Hub


class Claimant:
    """A worker's offer of slots: standing for the leader's own worker, and for one call from any other."""

    __slots__ = ("claimed", "deliver", "id", "lease", "queues", "revoke", "room", "slots", "tasks")

    def __init__(
        self,
        profile: WorkerProfile,
        slots: int,
        lease: float,
        deliver: Callable[[list[Delivery]], None],
        revoke: Callable[[str, int], None] | None = None,
    ) -> None:
        self.id = profile.id
        self.queues = None if profile.queues is None else frozenset(profile.queues)
        self.tasks = None if profile.tasks is None else frozenset(task.name for task in profile.tasks)
        self.slots = slots
        self.lease = lease
        self.deliver = deliver
        self.revoke = revoke
        self.claimed = False
        """It has been given jobs, which reach it once their claims are on disk."""
        self.room: int | None = None
        """Bytes of values after which it is given no further job."""

    def works(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues


class Processes:
    """A worker has far fewer child processes than slots, and is given no job that would wait for one."""

    def __init__(self, profile: WorkerProfile) -> None:
        self.tasks = frozenset(profile.process_tasks)
        self.other_tasks = frozenset(task.name for task in profile.tasks or ()) - self.tasks
        self._count = profile.processes
        self._running: list[tuple[Job, int]] = []

    def take(self, job: Job) -> None:
        self._running.append((job, job.deliveries))

    def all_busy(self) -> bool:
        if len(self._running) >= self._count:
            self._running = [
                (job, token)
                for job, token in self._running
                if job.state == RUNNING and job.deliveries == token
            ]
        return len(self._running) >= self._count


class Dispatcher:
    def __init__(self, hub: "Hub") -> None:
        self._hub = hub
        self.ready: dict[str, Queue] = {}
        """The queues that may have a job to claim; the one served longest ago is first."""
        self.local: Claimant | None = None
        self.claimants: dict[Claimant, None] = {}
        self.readers = Readers(hub)
        self._processes: dict[str, Processes] = {}

    def welcome(self, profile: WorkerProfile, local: bool = False) -> None:
        self._hub.roster.add(profile, local)
        if profile.tasks is not None:
            self.readers.review()
        if profile.process_tasks:
            members = self._hub.roster.members
            self._processes = {id: each for id, each in self._processes.items() if id in members}
            processes = self._processes[profile.id] = Processes(profile)
            for job, _, _ in self._hub.leases.held.values():
                if job.holder == profile.id and job.task in processes.tasks:
                    processes.take(job)

    def processes_of(self, claimant: Claimant) -> Processes | None:
        return self._processes.get(claimant.id)

    def task_test(self, claimant: Claimant, queue: str) -> Callable[[str], bool]:
        if claimant.tasks is not None:
            return claimant.tasks.__contains__
        # A worker that cannot name its tasks would fail those that are meant for the engine's processes.
        ours = self._hub.roster.engine_tasks(queue)
        return lambda task: task not in ours

    def dispatch(self) -> None:
        if not self.ready:
            return
        hub, limited = self._hub, self._hub.limiter.occupied
        for claimant, jobs in self._share_out(self._pairs(), hub.clock.now()).items():
            del self.claimants[claimant]
            if claimant is self.local:
                self.claimants[claimant] = None
            else:
                claimant.claimed = True
                hub.leases.begin(jobs)
            deliveries = [_delivery(job, job.id in limited) for job in jobs]
            hub.journal.after(partial(claimant.deliver, deliveries))

    def _share_out(self, pairs: list[tuple[Queue, list[Claimant]]], now: float) -> dict[Claimant, list[Job]]:
        """Equally, round after round, so that no queue starves and no worker hoards a short backlog."""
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
                        self.ready[queue.name] = self.ready.pop(queue.name)
                    if not claimant.slots or not most or len(jobs) < most:
                        claimants.remove(claimant)
            pairs = [pair for pair in pairs if pair[1]] if sharing else []
        return claims

    def _pairs(self) -> list[tuple[Queue, list[Claimant]]]:
        free = [claimant for claimant in self.claimants if claimant.slots > 0]
        pairs = []
        for queue in list(self.ready.values()) if free else ():
            if not queue.size:
                del self.ready[queue.name]
            elif claimants := [claimant for claimant in free if claimant.works(queue.name)]:
                pairs.append((queue, claimants))
        return pairs

    def revoke(self, job: Job) -> None:
        local = self.local
        if local is not None and local.revoke is not None and job.holder == local.id:
            self._hub.journal.after(partial(local.revoke, job.id, job.deliveries))
        else:
            self._hub.roster.note_revoked(job)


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
