"""Large values, which travel apart from calls. Every `Host` has one of these."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import cached_property
from hashlib import sha256
from io import BytesIO
from typing import Final, NamedTuple

from ...workflow.blobs.check import CHUNK_BYTES, BlobCheck, Chunk

_QUICK_BYTES: Final = 256 * 1024


class Download(NamedTuple):
    size: int
    chunks: AsyncGenerator[Chunk, None]
    """Read it to its end or close it. If the blob is damaged, it raises in place of its last chunk."""


class Blobs(ABC):
    """A blob that is missing or damaged is a BlobError. On a tenant's connection, `tenant` is ignored."""

    @abstractmethod
    async def pin(self, tenant: str, digest: str) -> str | None:
        """If the tenant has a blob with this SHA-256, keeps it as `put` would, and gives its name."""

    @abstractmethod
    async def write(self, tenant: str, digest: str, size: int, chunks: AsyncIterator[Chunk]) -> str:
        """`put`, as a stream. The digest is trusted. The chunks are not read if the blob is there already."""

    @abstractmethod
    async def open(self, tenant: str, name: str) -> Download:
        """`get`, as a stream."""

    async def put(self, tenant: str, data: bytes) -> str:
        """Gives the blob's name once it is on disk. A commit must refer to it within the grace period."""
        digest = sha256(data).hexdigest() if len(data) <= _QUICK_BYTES else await self._hash_in_turns(data)
        # Asking first costs a round trip, which only a long upload is worth.
        if len(data) > CHUNK_BYTES and (name := await self.pin(tenant, digest)):
            return name
        return await self.write(tenant, digest, len(data), chunks_of(data))

    @cached_property
    def _hashing(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def _hash_in_turns(self, data: bytes) -> str:
        """One chunk in each pass of the loop, however many values are being put together."""
        content = sha256()
        for start in range(0, len(data), CHUNK_BYTES):
            async with self._hashing:
                content.update(memoryview(data)[start : start + CHUNK_BYTES])
                await asyncio.sleep(0)
        return content.hexdigest()

    async def get(self, tenant: str, name: str) -> bytes:
        size, chunks = await self.open(tenant, name)
        if size <= CHUNK_BYTES:  # A join of one chunk copies nothing.
            return b"".join([chunk async for chunk in chunks])
        whole = BytesIO()  # Gives up its buffer without a copy, whereas a join would stall the loop.
        async with aclosing(chunks):
            async for chunk in chunks:
                whole.write(chunk)
        return whole.getvalue()


async def chunks_of(data: bytes) -> AsyncGenerator[Chunk, None]:
    if len(data) <= CHUNK_BYTES:
        yield data
        return
    for start in range(0, len(data), CHUNK_BYTES):
        yield memoryview(data)[start : start + CHUNK_BYTES]
        await asyncio.sleep(0)


async def verified(
    chunks: AsyncGenerator[Chunk, None], digest: str, size: int, error: Callable[[str], Exception]
) -> AsyncGenerator[Chunk, None]:
    """Holds the last chunk back until it is checked, so that nobody is given all of a damaged blob."""
    check, last = BlobCheck(digest, size), None
    async with aclosing(chunks):
        async for chunk in chunks:
            if check.add(chunk):
                last = chunk
                break
            yield chunk
    if fault := check.fault():
        raise error(fault)
    if last is not None:
        yield last


async def begun(download: Download) -> Download:
    """Reads the first chunk now, so that most errors come before anything is passed on."""
    first = await anext(download.chunks, b"")

    async def again() -> AsyncGenerator[Chunk, None]:
        async with aclosing(download.chunks):
            yield b""
            yield first
            async for chunk in download.chunks:
                yield chunk

    await anext(chunks := again())  # Closing a generator that has not started would not run its clean-up.
    return Download(download.size, chunks)
