"""Repeats transfers of large values. Kept apart from the HTTP client, which is slow to import."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from ...actors.contract.blobs import Blobs, Download
from ...workflow.blobs.check import Chunk

T = TypeVar("T")


class RepeatingBlobs(Blobs):
    """Tries again on whichever host is current."""

    def __init__(self, repeat: Callable[[Callable[[Blobs], Awaitable[Any]]], Awaitable[Any]]) -> None:
        self._repeat = repeat

    async def _with(self, call: Callable[[Blobs], Awaitable[T]]) -> T:
        reply: T = await self._repeat(call)
        return reply

    async def put(self, tenant: str, data: bytes) -> str:
        return await self._with(lambda blobs: blobs.put(tenant, data))

    async def get(self, tenant: str, name: str) -> bytes:
        return await self._with(lambda blobs: blobs.get(tenant, name))

    async def pin(self, tenant: str, digest: str) -> str | None:
        return await self._with(lambda blobs: blobs.pin(tenant, digest))

    async def open(self, tenant: str, name: str) -> Download:
        return await self._with(lambda blobs: blobs.open(tenant, name))

    async def write(self, tenant: str, digest: str, size: int, chunks: AsyncIterator[Chunk]) -> str:
        """A stream cannot be sent twice, so this only waits for a host. Whoever has the bytes repeats it."""

        async def itself(blobs: Blobs) -> Blobs:
            return blobs

        return await (await self._with(itself)).write(tenant, digest, size, chunks)
