"""One tenant's waiting jobs on one queue, in the order in which they may be claimed.

Jobs wait in lanes, a heap for each task, so that a worker passes over the tasks that it lacks at no cost.
A job that meets a full limit moves to a lane for that limit, which claims skip until there is room.
So no job is ever stuck behind one that cannot run.

Blocked jobs that need the very same buckets form a group, and only its head moves between lanes. Otherwise
they would all move each time that two of their limits took turns at being full.

Most jobs come in order of rank. Behind a long lane they join its tail, and only its first is in the heap.

A job that a worker must leave to those of another release moves to a lane keyed by an `Exclusion`.

When memory is full, the later jobs are only on disk, and the backlog's `Overflow` stands in for them.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import partial
from heapq import heapify, heappop, heappush, heapreplace
from operator import attrgetter
from typing import Final, TypeAlias

from ...workflow.state.job import SUSPECT_AFTER_LOSSES, Job
from ..paging.overflow import Memory, Overflow
from ..runtime.timers import Timer
from .compatibility import ClaimFilter, Exclusion
from .limiter import Bucket, BucketKey
from .rank import rank

Entry: TypeAlias = tuple[int, float, str, Job]
LaneKey: TypeAlias = tuple[str, BucketKey | Exclusion | None]
GroupKey: TypeAlias = tuple[str, tuple[BucketKey, ...]]

LONG_LANE: Final = 32
BLOCKED_KEPT: Final = 4
"""When memory is full, a group keeps this many jobs in it."""
MOST_SET_ASIDE: Final = 5000
"""Further jobs of paused runs are paged out, since those set aside all come back in one turn."""


def _is_current(entry: Entry, due: dict[str, Job]) -> bool:
    job = entry[3]
    return due.get(job.id) is job and (job.key is None or entry[:3] == rank(job))


class Backlog:
    def __init__(self, memory: Memory, tenant: str, queue: str, on_ready: Callable[[], None]) -> None:
        self._memory, self._limiter = memory, memory.limiter
        self.overflow = Overflow(memory, tenant, queue, on_ready)
        self._on_ready = on_ready
        self.paused = False
        self.due: dict[str, Job] = {}
        self.delayed: dict[str, Timer] = {}
        self.running = 0
        self.lanes: dict[LaneKey, list[Entry]] = {}
        self._tails: dict[str, deque[Entry]] = {}
        """By task. None is empty."""
        self._blocked: dict[LaneKey, list[Entry]] = {}
        self._groups: dict[GroupKey, list[Entry]] = {}
        """Each is a heap whose first entry, its head, is also in a lane."""
        self._group_heads: dict[str, GroupKey] = {}
        self._closed: set[str] = set()
        """Tasks with a full limit that has no key, or a key that is being loaded. Claims skip their jobs."""
        self._stale = self._set_aside = 0

    @property
    def depth(self) -> tuple[int, int]:
        """How many jobs are due and how many delayed, in memory or not."""
        return len(self.due) + self.overflow.due, len(self.delayed) + self.overflow.delayed

    def add(self, job: Job) -> None:
        self.due[job.id] = job
        entry = (*rank(job), job)
        lane = self.lanes.get((job.task, None))
        if lane is None:
            self.lanes[job.task, None] = [entry]
            self._on_ready()
            return
        tail = self._tails.get(job.task)
        if tail is not None and entry > tail[-1]:
            tail.append(entry)
        else:
            heappush(lane, entry)
            if tail is None and len(lane) >= LONG_LANE:
                self._tails[job.task] = deque([entry])
        if len(self.due) == 1:  # The lane had only cancelled jobs, so its queue was taken for empty.
            self._on_ready()

    def lane_length(self, task: str) -> int:
        return len(self.lanes.get((task, None), ())) + max(len(self._tails.get(task, ())) - 1, 0)

    def remove(self, job: Job) -> None:
        """Leaves a stale entry in its heap. The heaps are rebuilt once most of their entries are stale.

        A job that is replaced comes back with another rank, or as another object, so an id does not tell.
        """
        del self.due[job.id]
        self._stale += not job.set_aside
        self._set_aside -= job.set_aside
        if self._stale > len(self.due):
            self._drop_stale()

    def _drop_stale(self) -> None:
        """A group's head is left for a claim to find, which then promotes the next."""
        due, heads, self._stale = self.due, self._group_heads, 0
        while self._tails:
            task, tail = self._tails.popitem()
            tail.popleft()
            self.lanes[task, None] += tail
        for heaps in (self.lanes, self._blocked, self._groups):
            for heap in heaps.values():
                heap[:] = [each for each in heap if _is_current(each, due) or each[3].id in heads]
                heapify(heap)
        for key in [key for key, lane in self.lanes.items() if not lane]:
            del self.lanes[key]

    def oldest_due_at(self) -> float | None:
        """On disk, a step's job counts from its run's start, and of mixed priorities only the next counts."""
        times = (
            min(map(attrgetter("due_at"), self.due.values()), default=None),
            self.overflow.oldest_due_at(),
        )
        return min((time for time in times if time is not None), default=None)

    def offers(self, serves: Callable[[str], bool]) -> bool:
        """Whether a claim for those tasks may get a job. When that becomes true, `on_ready` is called."""
        if not self.paused:
            closed, reading = self._closed, self.overflow.reading
            for task, _ in self.lanes:
                if serves(task) and task not in closed and task not in reading:
                    return True
            for task in self.overflow.markers:
                if serves(task) and task not in closed and task not in reading:
                    return True
        return False

    def unfinished(self, serves: Callable[[str], bool]) -> bool:
        """For a claim that got nothing: whether a read, or passing over more jobs, may give it one."""
        tasks = [task for task, why in self.lanes if not isinstance(why, Exclusion)]
        return not self.paused and any(
            serves(task) and task not in self._closed for task in (*tasks, *self.overflow.markers)
        )

    def claimable(
        self,
        serves: Callable[[str], bool],
        allowed: ClaimFilter | None,
        limited: Container[str],
        now: float,
        bar: Callable[[Job], bool] | None,
    ) -> Iterator[Job]:
        """Yields the best job first. Each has left the backlog, and already counts against its limits."""
        lanes, tails, due, closed, overflow = self.lanes, self._tails, self.due, self._closed, self.overflow
        if self._memory.unread:
            return
        heads = [(lane[0], key, lane) for key, lane in lanes.items() if serves(key[0])]
        may_read, passed_over = True, 0
        if allowed is not None:
            opened = [head for head in heads if allowed.opens(*head[1])]
            # Otherwise this worker would fill memory with jobs that it must leave to others.
            may_read = len(opened) == len(heads) or self._memory.room_to_read
            heads = opened
        heapify(heads)
        while heads:
            entry, key, lane = heads[0]
            if lanes.get(key) is not lane or lane[0] is not entry or key[0] in closed:
                heappop(heads)
                continue
            if overflow.markers and self._disk_comes_first(serves, entry, now, may_read):
                return
            if passed_over == self._memory.most_passed_over:
                return self._memory.turns.soon()
            heappop(lane)
            if tails and (tail := tails.get(key[0])) and tail[0] is entry:
                tail.popleft()
                if tail:
                    heappush(lane, tail[0])
                else:
                    del tails[key[0]]
            if lane:
                heapreplace(heads, (lane[0], key, lane))
            else:
                heappop(heads)
                del lanes[key]
            job, admitted = entry[3], False
            # The opposite of `_is_current`, inlined because every claim passes here.
            stale = due.get(job.id) is not job or (job.key is not None and entry[:3] != rank(job))
            if allowed is not None and not stale and (exclusion := allowed.exclusion_for(job)) is not None:
                heappush(lanes.setdefault((job.task, exclusion), []), entry)
                passed_over += 1
                continue
            left = self._leave_group(job) if self._group_heads else None
            if stale:
                self._stale -= 1
            elif job.held or (bar is not None and bar(job)):
                self._hold(job)
            elif job.task in limited or job.losses >= SUSPECT_AFTER_LOSSES:
                admitted = self._admit(entry, now)
            else:
                admitted = True
            for first in () if left is None else self._promote(left):
                key, lane = (job.task, None), self._rejoin(first)
                heappush(heads, (lane[0], key, lane))
            if admitted:
                del due[job.id]
                overflow.release(job)
                yield job
            else:
                passed_over += 1
        if overflow.markers:
            self._disk_comes_first(serves, None, now, may_read)

    def _hold(self, job: Job) -> None:
        crowded = job.place is not None or self._memory.free <= 0 or self._set_aside >= MOST_SET_ASIDE
        if crowded and self.overflow.takes_held(job):
            del self.due[job.id]
        else:
            job.set_aside = True
            self._set_aside += 1

    def put_back(self, job: Job) -> None:
        """For a job that was set aside."""
        job.set_aside = False
        self._set_aside -= 1
        self.add(job)

    def _disk_comes_first(
        self, serves: Callable[[str], bool], best: Entry | None, now: float, may_read: bool
    ) -> bool:
        overflow = self.overflow
        for task in list(overflow.markers):
            if serves(task) and task not in self._closed and overflow.comes_first(task, best, now, may_read):
                return True
        return False

    def _admit(self, entry: Entry, now: float) -> bool:
        job = entry[3]
        keys = self._limiter.keys(job)
        full = self._limiter.admit(job, keys, now)
        if full is None:
            return True
        # A later job may have the very key that is being loaded, and must not take its turn.
        if full.awaits_load or (full.name, full.key) in self._limiter.shared_keys(job.task):
            self._closed.add(job.task)
            full.on_room.append(partial(self._open, job.task))
        group = self._groups.setdefault((job.task, keys), [])
        kept = BLOCKED_KEPT if self._memory.room_to_read else 1
        if len(group) >= kept and entry > group[0] and self.overflow.takes_blocked(job, keys, full):
            del self.due[job.id]
            return False
        if not group or entry < group[0]:
            if group and self._group_heads.get(group[0][3].id) == (job.task, keys):
                del self._group_heads[group[0][3].id]
                heappop(group)  # The old head is in a lane, and joins again if it is blocked again.
            self._group_heads[job.id] = (job.task, keys)
            self._block(entry, full)
        heappush(group, entry)
        return False

    def _open(self, task: str) -> None:
        self._closed.discard(task)
        self._on_ready()

    def _leave_group(self, job: Job) -> GroupKey | None:
        key = self._group_heads.pop(job.id, None)
        if key is not None:
            heappop(self._groups[key])
        return key

    def _promote(self, key: GroupKey) -> Iterator[Entry]:
        """Yields what must go back to a lane: the group's new head, unless it still has one or is empty."""
        group = self._groups[key]
        # A replaced job can be in two groups, but it can head only one.
        while group and self._group_heads.get(group[0][3].id, key) != key:
            yield heappop(group)
        if not group:
            del self._groups[key]
        elif group[0][3].id not in self._group_heads:
            self._group_heads[group[0][3].id] = key
            yield group[0]

    def _rejoin(self, entry: Entry) -> list[Entry]:
        lane = self.lanes.setdefault((entry[3].task, None), [])
        heappush(lane, entry)
        return lane

    def _block(self, entry: Entry, bucket: Bucket) -> None:
        # By name, because a bucket is made anew each time that it has been empty.
        key = (entry[3].task, (bucket.name, bucket.key))
        if key not in self._blocked:
            self._blocked[key] = self.lanes.pop(key, [])
            bucket.on_room.append(partial(self._unblock, key))
        heappush(self._blocked[key], entry)

    def _unblock(self, key: LaneKey) -> None:
        lane = self._blocked.pop(key, None)
        if not lane:
            return
        if len(lane) == 1:  # Every claim looks at every lane, and there may be one for each key.
            self._rejoin(lane[0])
        else:
            self.lanes[key] = lane
        self._on_ready()
