"""Loads the large values that the leader itself must look into: for a `when`, a fan-out or a limit's key."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

from ...workflow.blobs.names import BlobError
from ...workflow.errors import Unavailable
from ...workflow.values.loading import read_blob
from ..runtime.clock import Clock
from .blob_cache import BlobCache
from .transfer import BlobAccess, by_size, each_of

log = logging.getLogger("callboard.values")

_RETRY_AFTER: Final = 1.0
_MOST_AT_ONCE: Final = 8


class RuleReader:
    def __init__(self, clock: Clock, blobs: Callable[[], BlobAccess], soon: Callable[[], None]) -> None:
        self._clock = clock
        self._blobs = blobs
        self._soon = soon
        self._cache = BlobCache(self._read)
        self._loads: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)
        self._stopped = False

    @property
    def idle(self) -> bool:
        return not self._loads

    def load(self, tenant: str, names: Sequence[str], answer: Callable[[dict[str, Any]], None]) -> None:
        """Answers with each blob decoded, or its BlobError. The values are shared, so must not be changed."""
        if not self._stopped:
            task = asyncio.create_task(self._load(tenant, names, answer))
            self._loads.add(task)
            task.add_done_callback(self._loads.discard)

    def stop(self) -> None:
        self._stopped = True
        self._cache.close()
        for task in self._loads:
            task.cancel()

    async def _load(
        self, tenant: str, names: Sequence[str], answer: Callable[[dict[str, Any]], None]
    ) -> None:
        try:
            async with self._turns:
                values = await each_of(names, partial(self._value_or_error, tenant))
        except Exception as error:
            # The store is out of reach, which is no fault of the step's.
            level = logging.DEBUG if isinstance(error, Unavailable) else logging.WARNING
            log.log(level, "A large value could not be read, and will be tried again: %r", error)
            self._clock.call_later(_RETRY_AFTER, partial(self.load, tenant, names, answer))
        else:
            answer(dict(zip(names, values, strict=True)))
            self._soon()

    async def _value_or_error(self, tenant: str, name: str) -> Any:
        try:
            return await self._cache.get(tenant, name)
        except BlobError as error:
            return error

    async def _read(self, tenant: str, name: str) -> tuple[Any, int]:
        data = await self._blobs().get(tenant, name)
        return await by_size(len(data), partial(read_blob, name, data)), len(data)
