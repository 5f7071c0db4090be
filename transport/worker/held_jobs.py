"""The jobs that a worker holds, as its link and its heartbeat thread both see them."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeVar

from ...actors.contract.delivery import Delivery, Key
from ...workflow.size_limits import MIB

T = TypeVar("T")

_BATCH_BYTES: Final = 2 * MIB
_BATCH_ITEMS: Final = 2000


class HeldJobs:
    """A job is held from its delivery until its outcome is acknowledged."""

    def __init__(self) -> None:
        self.due_by: dict[Key, float] = {}
        """When each attempt's timeout is up, counted from its delivery."""
        self.stragglers: set[Key] = set()
        """Reported attempts whose handlers are still running. They count against limits while listed."""
        self.generation = 0
        """Rises at each `freeze`. The server takes back the jobs of claims made in an earlier generation."""
        self.frozen = False
        self._lock = threading.Lock()

    def accept(self, deliveries: list[Delivery], generation: int) -> bool:
        now = time.monotonic()
        with self._lock:
            if generation != self.generation:
                return False
            for delivery in deliveries:
                self.due_by[delivery.job_id, delivery.token] = now + delivery.timeout
        return True

    def freeze(self) -> list[Key]:
        """No claim may start until `frozen` is cleared."""
        with self._lock:
            self.frozen = True
            self.generation += 1
            return self.listed()

    def listed(self) -> list[Key]:
        return list(self.due_by.copy().keys() | self.stragglers.copy())


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Each small enough for one request, unless it has only one item."""
    batch: list[T] = []
    size = 0
    for item in items:
        size += (own := size_of(item))
        if batch and (size > _BATCH_BYTES or len(batch) == _BATCH_ITEMS):
            yield batch
            batch, size = [], own
        batch.append(item)
    if batch:
        yield batch
