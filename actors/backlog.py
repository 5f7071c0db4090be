"""One tenant's waiting jobs on one queue, in the order in which they may be claimed.

Jobs wait in lanes, a heap for each task, so that a worker passes over the tasks that it lacks at no cost.
A job that meets a full limit moves to a lane of that limit's, which is out of the running until there is
room. So no job is ever stuck behind one that cannot run.
"""

from collections.abc import Callable, Container, Iterator
from functools import partial
from heapq import heapify, heappop, heappush, heapreplace
from typing import TypeAlias

from ..workflow.job import SUSPECT_AFTER_LOSSES, Job
from .limiter import Bucket, Limiter
from .timers import Timer

Entry: TypeAlias = tuple[int, float, str, Job]
LaneKey: TypeAlias = tuple[str, Bucket | None]


class Backlog:
    __slots__ = (
        "_blocked",
        "_limiter",
        "_on_ready",
        "_stale",
        "delayed",
        "due",
        "lanes",
        "paused",
        "running",
    )

    def __init__(self, limiter: Limiter, on_ready: Callable[[], None]) -> None:
        self._limiter = limiter
        self._on_ready = on_ready
        self.paused = False
        self.due: dict[str, Job] = {}
        """In the order in which they became due."""
        self.delayed: dict[str, Timer] = {}
        self.running = 0
        self.lanes: dict[LaneKey, list[Entry]] = {}
        self._blocked: dict[LaneKey, list[Entry]] = {}
        self._stale = 0

    def add(self, job: Job) -> None:
        self.due[job.id] = job
        entry = (-job.options.priority, job.due_at, job.id, job)
        lane = self.lanes.get((job.task, None))
        if lane is None:
            self.lanes[job.task, None] = [entry]
            self._on_ready()
        else:
            heappush(lane, entry)
            if len(self.due) == 1:  # The lane had only cancelled jobs, so its queue was taken for empty.
                self._on_ready()

    def remove(self, job: Job) -> None:
        """Its entry is left where it is, until such entries outnumber the others."""
        del self.due[job.id]
        self._stale += not job.parked
        if self._stale > len(self.due):
            for lanes in (self.lanes, self._blocked):
                for key, lane in list(lanes.items()):
                    lane[:] = [entry for entry in lane if entry[2] in self.due]
                    heapify(lane)
                    if not lane:
                        del lanes[key]
            self._stale = 0

    def oldest_due_at(self) -> float | None:
        heads = [lane[0][3] for lane in self.lanes.values() if lane[0][2] in self.due]
        first = next(iter(self.due.values()), None)
        return None if first is None else min(job.due_at for job in (first, *heads))

    def claimable(self, serves: Callable[[str], bool], limited: Container[str], now: float) -> Iterator[Job]:
        """Best first. Each job that it gives has left the backlog and has its place in its limits."""
        lanes, due = self.lanes, self.due
        heads = [(lane[0], key, lane) for key, lane in lanes.items() if serves(key[0])]
        heapify(heads)
        while heads:
            _, key, lane = heads[0]
            if lanes.get(key) is not lane:
                heappop(heads)
                continue
            entry = heappop(lane)
            if lane:
                heapreplace(heads, (lane[0], key, lane))
            else:
                heappop(heads)
                del lanes[key]
            job = entry[3]
            if job.id not in due:
                self._stale -= 1
            elif job.held:
                job.parked = True
            elif (job.task in limited or job.losses >= SUSPECT_AFTER_LOSSES) and (
                full := self._limiter.admit(job, now)
            ):
                self._block(entry, full)
            else:
                del due[job.id]
                yield job

    def _block(self, entry: Entry, bucket: Bucket) -> None:
        key = (entry[3].task, bucket)
        if key not in self._blocked:
            self._blocked[key] = self.lanes.pop(key, [])
            bucket.on_room.append(partial(self._unblock, key))
        heappush(self._blocked[key], entry)

    def _unblock(self, key: LaneKey) -> None:
        if key in self._blocked:
            self.lanes[key] = self._blocked.pop(key)
            self._on_ready()
