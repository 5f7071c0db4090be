"""Reads request bodies, within a limit for each and a budget for all that are held at once."""

import asyncio
import zlib
from typing import Final

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from ...workflow.errors import InvalidInput, Unavailable
from ...workflow.messages import past_limit, show
from ...workflow.size_limits import KIB
from .replies import JSON_TYPE, HttpError

RAW_BODIES: Final = web.AppKey("callboard.raw_bodies", bool)
"""Marks our own application, which decompresses bodies itself because aiohttp would go on inflating one
that has been refused. A user's application keeps its own setting."""

LARGEST_BODIES_AT_ONCE: Final = 4
READ_TIMEOUT: Final = 120.0
_SMALL: Final = 16 * KIB
"""A body this small is never turned away, so heartbeats get through while uploads fill the budget."""
_INFLATED_AT_ONCE: Final = 256 * KIB
_GZIP_OR_ZLIB: Final = 32 + zlib.MAX_WBITS
_START: Final = 4 * KIB


class TooLarge(HttpError):
    def __init__(self, most: int, start: bytes | bytearray = b"") -> None:
        limit = past_limit("request_bytes", most, "bytes after decompression")
        super().__init__(413, InvalidInput(f"the request body is too large: {limit}"))
        self.start = bytes(start[:_START])
        """The body's first bytes, if any were read."""


class BodyReader:
    def __init__(self, most: int) -> None:
        self._most = most
        self.held = 0

    async def read(self, request: web.Request, *, needs_start: bool = False) -> bytes:
        """The body counts against the budget until it is passed to `release`.

        One whose Content-Length is too large is refused unread, unless the caller `needs_start`.
        """
        if not request.body_exists:
            return b""
        if (request.content_length or 0) > self._most and not needs_start:
            raise TooLarge(self._most)
        if request.content_type != JSON_TYPE and not request.content_type.endswith("+json"):
            given = show(request.headers.get(hdrs.CONTENT_TYPE, ""))
            raise HttpError(415, InvalidInput(f"the Content-Type must be {JSON_TYPE}, not {given}"))
        body = bytearray()
        try:
            if request.content.is_eof():
                await self._fill(body, request)
            else:
                async with asyncio.timeout(READ_TIMEOUT):
                    await self._fill(body, request)
        except BaseException as fault:
            self.held -= len(body)
            if isinstance(fault, TimeoutError):
                late = InvalidInput(f"the request body did not arrive within {READ_TIMEOUT:g} seconds")
                raise HttpError(408, late) from None
            if isinstance(fault, zlib.error | web.RequestPayloadError | HttpProcessingError | OSError):
                raise InvalidInput(f"the request body is cut short or wrongly encoded: {fault}") from None
            raise
        return bytes(body)

    def release(self, body: bytes) -> None:
        self.held -= len(body)

    async def _fill(self, body: bytearray, request: web.Request) -> None:
        encoding = request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
        if encoding == "identity" or RAW_BODIES not in request.match_info.apps[0]:
            while chunk := await request.content.readany():
                self._keep(body, chunk)
            return
        if encoding not in ("gzip", "deflate"):
            raise HttpError(
                415, InvalidInput(f"Content-Encoding must be gzip or deflate, not {show(encoding)}")
            )
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        while chunk := await request.content.readany():
            if request.content.total_bytes > self._most:
                raise TooLarge(self._most, body)
            while piece := inflater.decompress(chunk, _INFLATED_AT_ONCE):
                self._keep(body, piece)
                chunk = inflater.unconsumed_tail
                await asyncio.sleep(0)
            if inflater.unused_data:
                raise zlib.error("there is more after the end of the compressed data")
        if not inflater.eof:
            raise zlib.error("the compressed data ends too soon")

    def _keep(self, body: bytearray, chunk: bytes) -> None:
        size = len(body) + len(chunk)
        if size > self._most:
            raise TooLarge(self._most, body[:_START] + chunk[:_START])
        if size > _SMALL and self.held + len(chunk) > LARGEST_BODIES_AT_ONCE * self._most:
            raise HttpError(
                429, Unavailable("nothing was stored: the server is reading too many large requests")
            )
        body += chunk
        self.held += len(chunk)
