"""The routes for large values. Each body is streamed, so the server holds about a megabyte of it."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Final

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from pydantic import Field

from ...actors.contract.blobs import verified
from ...workflow.blobs.check import Chunk
from ...workflow.blobs.names import BlobError
from ...workflow.errors import CallboardError, InvalidInput, Unavailable
from ...workflow.formats.parse import WireModel
from ...workflow.messages import past_limit
from ...workflow.options import check_name
from ..http.call import ApiCall
from ..http.queries import QueryString
from ..http.replies import HttpError, log
from ..http.routing import Routes
from .client import BLOB_PATHS, BLOB_TYPE, in_chunks

LONGEST_SILENCE: Final = 30.0
"""Of a sender. Others who are putting the same value wait for it."""


class BlobName(WireModel):
    name: str | None = Field(description="Null from a pin if the value is not there.")


class _Digest(QueryString):
    sha256: str = Field("", description="Required. Of the bytes, in lower-case hex.")

    def digest(self) -> str:
        if not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise InvalidInput("the query parameter sha256 must be 64 lower-case hex digits")
        return self.sha256


class _Tenant(QueryString):
    tenant: str = Field("", description="Required.")


class _TenantsDigest(_Digest, _Tenant):
    pass


def _tenant(call: ApiCall) -> str:
    named = call.parameters
    return check_name(named.tenant, "the tenant") if isinstance(named, _Tenant) else call.tenant


_tenants, _workers, _peers = Routes("blobs"), Routes("blobs", "worker"), Routes("blobs", "worker")


@_tenants.on("GET", BLOB_PATHS["tenant"] + "/{name}", reply=bytes, media_type=BLOB_TYPE)
async def get_blob(call: ApiCall) -> object:
    """Download one large value's bytes, by the name in its reference.

    If they turn out to be damaged, the connection is closed before the end.
    """
    try:
        download = await call.host.blobs.open(_tenant(call), call.request.match_info["name"][:100])
    except BlobError as error:
        raise HttpError(404, error) from None
    # A browser must never take a user's bytes for a page.
    reply = web.StreamResponse(headers={"X-Content-Type-Options": "nosniff", "Cache-Control": "no-transform"})
    reply.content_type, reply.content_length = BLOB_TYPE, download.size
    call.api.browsers.add_headers(call.request, reply)
    async with aclosing(download.chunks) as chunks:
        try:
            await reply.prepare(call.request)
            if call.request.method != hdrs.METH_HEAD:
                async for chunk in chunks:
                    await reply.write(chunk)
        except Exception as fault:
            if not isinstance(fault, CallboardError | OSError):
                log.exception("A download failed")
            if call.request.transport is not None:
                call.request.transport.close()
    return reply


@_tenants.on("POST", BLOB_PATHS["tenant"], query=_Digest, reply=BlobName, errors=(408, 413))
async def put_blob(call: ApiCall) -> object:
    """Upload one large value. The body is its bytes, and needs a Content-Length.

    It is kept for an hour, and after that for as long as a reference names it.
    """
    size, most, digest = call.request.content_length, call.limits.value_bytes, call.query(_Digest).digest()
    if size is None:
        raise InvalidInput("an upload needs a Content-Length")
    if size > most:
        limit = past_limit("value_bytes", most, "bytes")
        raise HttpError(413, InvalidInput(f"the value is {size:,} bytes, too large to store: {limit}"))
    upload = _Upload(call.request, digest, size)
    async with aclosing(upload.chunks()) as chunks:
        try:
            name = await call.host.blobs.write(_tenant(call), digest, size, chunks)
        except Exception as error:
            # A client that passes the stream on reports the stream's failure as its own.
            raise upload.fault or error from None
        async for _ in chunks:  # The value was there already, but the sender does not know that.
            pass
    return {"name": name}


@_tenants.on("POST", BLOB_PATHS["tenant"] + "/pins", query=_Digest, reply=BlobName)
async def pin_blob(call: ApiCall) -> object:
    """Keep a large value as an upload would, without sending it, if it is already there."""
    return {"name": await call.host.blobs.pin(_tenant(call), call.query(_Digest).digest())}


@_peers.on("GET", BLOB_PATHS["peer"] + "/{name}", query=_Tenant, reply=bytes, media_type=BLOB_TYPE)
@_workers.on("GET", BLOB_PATHS["worker"] + "/{name}", query=_Tenant, reply=bytes, media_type=BLOB_TYPE)
async def get_blob_for_job(call: ApiCall) -> object:
    """Download a large value of the tenant that is named."""
    return await get_blob(call)


@_peers.on("POST", BLOB_PATHS["peer"], query=_TenantsDigest, reply=BlobName)
@_workers.on("POST", BLOB_PATHS["worker"], query=_TenantsDigest, reply=BlobName, errors=(408, 413))
async def put_blob_for_job(call: ApiCall) -> object:
    """Upload a large value for the tenant that is named. The body is its bytes."""
    return await put_blob(call)


@_peers.on("POST", BLOB_PATHS["peer"] + "/pins", query=_TenantsDigest, reply=BlobName)
@_workers.on("POST", BLOB_PATHS["worker"] + "/pins", query=_TenantsDigest, reply=BlobName)
async def pin_blob_for_job(call: ApiCall) -> object:
    """Keep a large value of the tenant that is named, if it is already there."""
    return await pin_blob(call)


class _Upload:
    def __init__(self, request: web.Request, digest: str, size: int) -> None:
        self._content, self._digest, self._size = request.content, digest, size
        self.fault: Exception | None = None

    async def _receive(self) -> bytes:
        try:
            async with asyncio.timeout(LONGEST_SILENCE):
                return await self._content.readany()
        except TimeoutError:
            raise HttpError(
                408, Unavailable(f"the upload was silent for {LONGEST_SILENCE:g} seconds")
            ) from None
        except (web.RequestPayloadError, HttpProcessingError, OSError) as fault:
            raise InvalidInput(f"the upload is cut short or wrongly encoded: {fault}") from None

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        try:
            async for chunk in verified(in_chunks(self._receive), self._digest, self._size, _refusal):
                yield chunk
        except Exception as fault:
            self.fault = fault
            raise


def _refusal(cause: str) -> InvalidInput:
    return InvalidInput(f"the upload was not stored: {cause}")


# Pins come first, or their path would be taken for a name.
routes: Final = (*reversed(_tenants), *reversed(_workers))
PEER_ROUTES: Final = tuple(reversed(_peers))
