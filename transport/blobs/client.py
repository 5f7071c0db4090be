"""Large values over HTTP, as the client sends and fetches them: a request for each, apart from the calls."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final, cast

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

BLOB_PATHS: Final[dict[Role, str]] = {"tenant": "/blobs", "worker": "/worker/blobs", "peer": "/peer/blobs"}
BLOB_TYPE: Final = "application/octet-stream"

LONGEST_STALL: Final = 60.0
_MOST_AT_ONCE: Final = 32
"""Of short requests. Each needs a connection, and a fan-in may ask for thousands of values together."""


class _Socket:
    """Closing a socket waits for what it has buffered, which a frozen receiver never takes. This does not."""

    transport: asyncio.WriteTransport | None = None

    def close(self) -> None:
        if self.transport is not None:
            self.transport.abort()


class _Upload(aiohttp.Payload):
    def __init__(self, chunks: AsyncIterator[Chunk], size: int) -> None:
        super().__init__(chunks, content_type=BLOB_TYPE)
        self._size = size
        self.socket = _Socket()

    async def write(self, writer: Any) -> None:
        self.socket.transport = writer.transport
        try:
            async for chunk in self._value:
                async with asyncio.timeout(LONGEST_STALL):
                    await writer.write(chunk)
        except BaseException:
            self.socket.close()
            raise

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("an upload is not text")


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
        async with self._sending:
            upload = _Upload(chunks, size)
            self._downloads.add(cast(Any, upload.socket))
            try:
                name: str = await self._name_from("", tenant, digest, data=upload)
            finally:
                upload.socket.transport = None  # Another request may be given the connection.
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
