"""Bounds the open batch, so that callers cannot outrun the disk."""

import asyncio
from collections import deque
from collections.abc import Sized
from typing import Final, TypeAlias

from ...workflow.size_limits import MIB

# Past either of these, new writes wait for the next batch.
BATCH_RECORDS: Final = 2048
BATCH_BYTES: Final = 8 * MIB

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
        self.waiting: deque[Waiter] = deque()

    def charge(self, size: int) -> None:
        """Counts bytes of users' values against the open batch."""
        self._bytes += size

    @property
    def heavy(self) -> bool:
        return self._bytes >= BATCH_BYTES

    @property
    def full(self) -> bool:
        return self._bytes >= BATCH_BYTES or len(self._jobs) + len(self._runs) >= BATCH_RECORDS

    def open_batch(self, room: int) -> None:
        """Starts a batch that takes at most `room` bytes, and lets the first callers in line try again."""
        self._bytes = max(BATCH_BYTES - room, 0)
        for _ in range(min(len(self.waiting), _ADMITTED_PER_BATCH)):
            release(self.waiting.popleft())

    def release_all(self) -> None:
        while self.waiting:
            release(self.waiting.popleft())
