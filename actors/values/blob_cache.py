"""Reads each blob once for all who want it at about the same time, as a fan-out's items do."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, Generic, TypeVar

from cachetools import LRUCache

from ...workflow.size_limits import MIB

T = TypeVar("T")

_MOST_BYTES: Final = 32 * MIB


class BlobCache(Generic[T]):
    def __init__(self, read: Callable[[str, str], Awaitable[tuple[T, int]]]) -> None:
        """`read` takes a tenant and a name, and gives what to keep and its size."""
        self._read = read
        self._kept = LRUCache[tuple[str, str], tuple[T, int]](_MOST_BYTES, lambda entry: entry[1])
        self._reading: dict[tuple[str, str], asyncio.Future[tuple[T, int]]] = {}

    async def get(self, tenant: str, name: str) -> T:
        if (entry := self._kept.get(key := (tenant, name))) is not None:
            return entry[0]
        if (reading := self._reading.get(key)) is None:
            reading = self._reading[key] = asyncio.ensure_future(self._read(tenant, name))
            reading.add_done_callback(partial(self._keep, key))
        return (await asyncio.shield(reading))[0]

    def add(self, tenant: str, name: str, value: T, size: int) -> None:
        if size <= _MOST_BYTES:
            self._kept[tenant, name] = value, size

    def _keep(self, key: tuple[str, str], reading: asyncio.Future[tuple[T, int]]) -> None:
        del self._reading[key]
        if not reading.cancelled() and reading.exception() is None:
            self.add(*key, *reading.result())

    def close(self) -> None:
        self._kept.clear()
        for reading in self._reading.values():
            reading.cancel()
