"""Large values over HTTP, as the client sends and fetches them: a request for each, apart from the calls."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeVar

import aiohttp
import orjson

from ...actors.contract.blobs import Blobs, Download, begun, verified
from ...workflow.blobs.check import CHUNK_BYTES, Chunk
from ...workflow.blobs.names import BlobError, damaged, is_name, missing, split_name
from ...workflow.errors import CallboardError, OutcomeUnknown, StoreError, Unavailable
from ..http.routing import API
from ..rpc.connection import Connection
from ..rpc.endpoint import NETWORK_ERRORS, short_body
from ..rpc.protocol import Role

T = TypeVar("T")

BLOB_PATHS: Final[dict[Role, str]] = {"tenant": "/blobs", "worker": "/worker/blobs", "peer": "/peer/blobs"}
BLOB_TYPE: Final = "application/octet-stream"

_MOST_AT_ONCE: Final = 32
"""Of short requests. Each needs a connection, and a fan-in may ask for thousands of values together."""


class RemoteBlobs(Blobs):
    """Makes one try for each call."""

    def __init__(self, connection: Connection) -> None:
        self._endpoint = endpoint = connection.endpoint
        self._session, self._downloads = connection.session, connection.downloads
        self._url = endpoint.url + API + BLOB_PATHS[endpoint.role]
        self._sending, self._asking = asyncio.Semaphore(_MOST_AT_ONCE), asyncio.Semaphore(_MOST_AT_ONCE)

    async def _request(
        self, method: str, path: str, tenant: str, query: dict[str, str], **details: Any
    ) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise Unavailable("the connection is closed")
        if self._endpoint.role != "tenant":
            query["tenant"] = tenant
        try:
            reply = await self._session.request(
                method, self._url + path, params=query, allow_redirects=False, **details
            )
            self._downloads.add(reply)
            if reply.status == 200:
                return reply
            async with reply:
                raise _harmless(self._endpoint.refusal(reply, await short_body(reply)), reply.status)
        except NETWORK_ERRORS as fault:
            raise _harmless(self._endpoint.failure(fault)) from None

    async def _name_from(self, path: str, tenant: str, digest: str, **details: Any) -> Any:
        async with await self._request("POST", path, tenant, {"sha256": digest}, **details) as reply:
            with suppress(*NETWORK_ERRORS, orjson.JSONDecodeError, KeyError, TypeError):
                return orjson.loads(await short_body(reply))["name"]
        raise Unavailable(f"the reply from {self._endpoint.name} cannot be read")

    async def pin(self, tenant: str, digest: str) -> str | None:
        async with self._asking:
            name: str | None = await self._name_from("/pins", tenant, digest)
        return name

    async def write(self, tenant: str, digest: str, size: int, chunks: AsyncIterator[Chunk]) -> str:
        data = chunks if size > CHUNK_BYTES else b"".join([chunk async for chunk in chunks])
        headers = {"Content-Type": BLOB_TYPE, "Content-Length": str(size)}
        async with self._sending:
            name: str = await self._name_from("", tenant, digest, data=data, headers=headers)
        return name

    async def open(self, tenant: str, name: str) -> Download:
        if not is_name(name):
            raise missing(name[:64])
        async with self._asking:
            reply = await self._request("GET", f"/{name}", tenant, {})
            if (size := reply.content_length) is None:
                reply.close()
                raise Unavailable(f"{self._endpoint.name} did not say how large the value is")
            chunks = verified(self._body(reply), split_name(name)[1], size, partial(damaged, name))
            return await begun(Download(size, chunks))

    async def _body(self, reply: aiohttp.ClientResponse) -> AsyncGenerator[Chunk, None]:
        try:
            async with reply:
                async for chunk in in_chunks(reply.content.readany):
                    yield chunk
        except NETWORK_ERRORS as fault:
            raise _harmless(self._endpoint.failure(fault)) from None


def _harmless(error: CallboardError, status: int = 0) -> CallboardError:
    """Nothing refers to a blob yet, so it does not matter whether a failed write was stored."""
    if isinstance(error, OutcomeUnknown):
        return Unavailable(str(error))
    return BlobError(str(error)) if status == 404 and isinstance(error, StoreError) else error


async def in_chunks(receive: Callable[[], Awaitable[bytes]]) -> AsyncGenerator[Chunk, None]:
    """Joins what a socket gives into chunks of the usual size."""
    parts, size = [], 0
    while part := await receive():
        parts.append(part)
        if (size := size + len(part)) >= CHUNK_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
    if parts:
        yield b"".join(parts)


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
