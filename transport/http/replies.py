"""Values and exceptions as HTTP replies, and such replies as exceptions again.

QueueFlow's error body has no field for a code, so the class and a conflict's reason go in headers.
"""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Final

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...actors.runtime.off_loop import off_loop
from ...workflow.errors import (
    AccessDenied,
    CallboardError,
    Conflict,
    EncodingError,
    InvalidInput,
    NotFound,
    OutcomeUnknown,
    StoreError,
    Unavailable,
    WorkflowError,
)
from ...workflow.json_pieces import write_in_pieces
from ...workflow.values.codec import decode, error_text

log = logging.getLogger("callboard.http")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each request that is not valid HTTP, which anyone can send."""
    fault = record.exc_info[1] if record.exc_info else None
    if isinstance(fault, HttpProcessingError | web.RequestPayloadError):
        log.debug("A request was not valid HTTP: %r", str(fault)[:200])
        return False
    return True


PROTOCOL_LOG: Final = logging.getLogger("callboard.http.protocol")
"""For aiohttp's own records."""
PROTOCOL_LOG.addFilter(_is_our_fault)

JSON_TYPE: Final = "application/json"
ERROR_HEADER: Final = "Callboard-Error"
REASON_HEADER: Final = "Callboard-Reason"

# Each class's status, and the words that QueueFlow puts before the message. Subclasses come first.
_KINDS: Final[dict[type[CallboardError], tuple[int, str]]] = {
    WorkflowError: (400, "invalid workflow: "),
    EncodingError: (400, "validation error: "),
    InvalidInput: (400, "validation error: "),
    AccessDenied: (403, ""),
    NotFound: (404, ""),
    Conflict: (409, "conflict: "),
    OutcomeUnknown: (503, ""),
    Unavailable: (503, ""),
    StoreError: (503, ""),
    CallboardError: (500, ""),
}
_BY_NAME: Final = {kind.__name__: kind for kind in _KINDS}


def dumps(value: object) -> bytes:
    """Takes views too. Their values have already passed the codec, so orjson changes none of them."""
    return orjson.dumps(value, None, orjson.OPT_UTC_Z)


async def dumps_off_loop(value: object) -> bytes:
    return await off_loop(0, write_in_pieces, value, None, orjson.OPT_UTC_Z)


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type=JSON_TYPE)


class HttpError(Exception):
    """Wraps an error that needs another status or more headers than its class gives."""

    def __init__(self, status: int, error: CallboardError, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(str(error))
        self.status = status
        self.error = error
        self.headers = headers or {}


def unauthorized(why: str) -> HttpError:
    return HttpError(401, AccessDenied("unauthorized"), {REASON_HEADER: why, "WWW-Authenticate": "Bearer"})


def forbidden(why: str) -> HttpError:
    return HttpError(403, AccessDenied("access denied"), {REASON_HEADER: why})


def failure_reply(fault: Exception) -> web.Response:
    error = fault.error if isinstance(fault, HttpError) else fault
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), CallboardError)
    status, prefix = _KINDS[kind]
    if kind is CallboardError:
        log.error("A request failed", exc_info=fault)
        error = CallboardError("internal server error")
    headers = {ERROR_HEADER: kind.__name__}
    if isinstance(error, Conflict):
        headers[REASON_HEADER] = error.reason
    if isinstance(error, Unavailable | StoreError):
        headers["Retry-After"] = "1"
    if isinstance(fault, HttpError):
        status = fault.status
        headers.update(fault.headers)
    reply = json_reply({"error": prefix + error_text(str(error)), "timestamp": datetime.now(UTC)}, status)
    reply.headers.update(headers)
    return reply


def rebuild_error(status: int, headers: Mapping[str, str], body: bytes) -> CallboardError:
    """The exception behind a reply. `headers` must ignore case, as aiohttp's do."""
    kind = _BY_NAME.get(headers.get(ERROR_HEADER, ""))
    try:
        text = str(decode(body)["error"])
    except (orjson.JSONDecodeError, KeyError, TypeError):
        kind = None
    if kind is None:
        # A proxy answered, and may have passed the request on first.
        message = f"the server answered {status}: {body[:200].decode(errors='replace')!r}"
        return OutcomeUnknown(message) if status in (502, 503, 504) else CallboardError(message)
    text, reason = text.removeprefix(_KINDS[kind][1]), headers.get(REASON_HEADER)
    if kind is Conflict:
        return Conflict(text, reason or "conflict")
    return kind(f"{text}: {reason}" if reason else text)
