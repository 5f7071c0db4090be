"""Bounds the open batch, so that callers cannot outrun the disk."""

import asyncio
from collections import deque
from collections.abc import Sized
from heapq import heappop, heappush
from itertools import count
from typing import Final, TypeAlias

from ...workflow.size_limits import MIB

# Past either of these, new writes wait for the next batch.
BATCH_RECORDS: Final = 2048
BATCH_BYTES: Final = 2 * MIB

_ADMITTED_PER_BATCH: Final = 1024

Waiter: TypeAlias = "asyncio.Future[None]"


def release(waiter: Waiter) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Backpressure:
    def __init__(self, jobs: Sized, runs: Sized) -> None:
        """`jobs` and `runs` are those of the open batch."""
        self._jobs, self._runs = jobs, runs
        self._bytes = 0
        self.waiting: dict[str, list[tuple[int, Waiter]]] = {}
        """A line for each tenant, as a heap, so that one's flood of writes keeps only its own waiting."""
        self.tickets = count()
        self._admitted_in: dict[str, int] = {}
        """For the tenants that have had to wait, the last batch that took one of their writes."""
        self._batches = 0

    def charge(self, size: int) -> None:
        """Counts bytes of users' values against the open batch."""
        self._bytes += size

    @property
    def heavy(self) -> bool:
        return self._bytes >= BATCH_BYTES

    @property
    def full(self) -> bool:
        return self._bytes >= BATCH_BYTES or len(self._jobs) + len(self._runs) >= BATCH_RECORDS

    def join(self, tenant: str, ticket: int, waiter: Waiter) -> None:
        """A caller who must wait again keeps its ticket, and so its place."""
        heappush(self.waiting.setdefault(tenant, []), (ticket, waiter))

    def admitted(self, tenant: str) -> None:
        self._admitted_in[tenant] = self._batches

    def open_batch(self, room: int) -> None:
        """Starts a batch that takes at most `room` bytes, and lets the first callers in line try again.

        The first of them may fill it, so the tenant that was admitted longest ago goes first.
        """
        self._bytes = max(BATCH_BYTES - room, 0)
        self._batches += 1
        if not self.waiting:
            return self._admitted_in.clear()
        tenants = deque(sorted(self.waiting, key=lambda tenant: self._admitted_in.get(tenant, 0)))
        for _ in range(_ADMITTED_PER_BATCH):
            if not tenants:
                break
            line = self.waiting[tenants[0]]
            release(heappop(line)[1])
            if line:
                tenants.rotate(-1)
            else:
                del self.waiting[tenants.popleft()]

    def release_all(self) -> None:
        while self.waiting:
            for _, waiter in self.waiting.popitem()[1]:
                release(waiter)
