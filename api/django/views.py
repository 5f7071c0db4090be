"""One view, which passes every request to the gateway. It works under WSGI and ASGI alike."""

import logging
import re
from collections.abc import AsyncIterator
from functools import lru_cache
from inspect import iscoroutinefunction
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Final
from urllib.parse import quote, unquote

from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import connections, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.http.request import HttpHeaders
from django.middleware.csrf import get_token
from django.views.decorators.csrf import csrf_protect

from ..blocking.engine import Engine
from ..transport.gateway.gateway import Gateway
from ..transport.gateway.visit import Access, Visit, access_from
from ..transport.http.auth import Credentials
from ..workflow.errors import CallboardError
from .conf import authorizer
from .exchange import Exchange
from .opening import open_engine

log = logging.getLogger("callboard.django")

CSRF_HEADER: Final = "Callboard-CSRF"
"""Tells the dashboard which header to add to a write. A site may rename Django's cookie, or have none."""
_CONTROL: Final = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_IN_MEMORY: Final = 1 << 20
_LEFT_AS_SENT: Final = "%/?&=+:@!$'()*,;[]"


def _serve(request: Any, rest: str) -> Any:
    if any(map(_CONTROL.search, request.headers.values())):
        return HttpResponse("A header has a control character.", "text/plain", status=400)
    check: Any = authorizer()
    access = access_from((async_to_sync(check) if iscoroutinefunction(check) else check)(request))
    try:
        engine = open_engine()
    except CallboardError as error:
        log.error("The store cannot be opened: %s", error)
        return HttpResponse("Callboard's store cannot be opened.", "text/plain", status=503)
    assert engine._loop is not None
    exchange = Exchange(engine._loop, _gateway(engine), _visit(request, rest, access))
    reply = exchange.head()
    # aiohttp's names are of a subclass of str, which runserver refuses.
    headers = HttpResponse(headers={str(name): value for name, value in reply.headers}).headers
    if int(headers.get("Content-Length", _IN_MEMORY)) < _IN_MEMORY or reply.status in (204, 304):
        response = HttpResponse(b"".join(exchange), status=reply.status, headers=headers)
    else:
        # Django would read a stream of the wrong kind to its end before it sent any of it.
        body = aiter(exchange) if hasattr(request, "scope") else iter(exchange)
        response = StreamingHttpResponse(body, status=reply.status, headers=headers)
        if headers["Content-Type"].startswith("text/event-stream"):
            response["Content-Encoding"] = "identity"  # Or GZipMiddleware would hold events back.
            _release_connections()
    if rest.startswith("api/"):
        response["Cache-Control"] = "private, no-store, no-transform"
        if access is not None and reply.status < 400:
            name = HttpHeaders.parse_header_name(settings.CSRF_HEADER_NAME)
            response[CSRF_HEADER] = f"{name}: {get_token(request)}"
    return response


serve = csrf_protect(_serve)
serve.login_required = False  # LoginRequiredMiddleware would answer the dashboard's calls with a web page.
for _alias in connections:  # ATOMIC_REQUESTS would keep a transaction open throughout a long poll.
    transaction.non_atomic_requests(_alias)(serve)


@lru_cache(1)
def _gateway(engine: Engine) -> Gateway:
    return Gateway(lambda: engine._async.host, Credentials(), engine._async.limits, host_signs_in=True)


def _release_connections() -> None:
    """Signing in used the database, and a stream may stay open for hours."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


def _visit(request: Any, rest: str, access: Access | None) -> Visit:
    headers = {name.lower(): value for name, value in request.headers.items()}
    headers["host"] = request.get_host()
    headers.pop("content-length", None)
    body = None
    if access is not None:  # A stranger's body is never read.
        # Read here and not on the engine's loop, since under gevent a socket belongs to one thread.
        file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        copyfileobj(request, file)
        if size := file.tell():
            headers["content-length"], body = str(size), _chunks(file)
        else:
            file.close()
    query = request.META.get("QUERY_STRING", "").encode(errors="replace")
    return Visit(
        request.method,
        quote(request.path.removesuffix(rest).removesuffix("/")),
        _as_sent(request, f"/{rest}") + (f"?{quote(query, _LEFT_AS_SENT)}" if query else ""),
        list(headers.items()),
        body,
        request.scheme,
        request.META.get("REMOTE_ADDR"),
        access,
    )


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(1 << 16):
            yield chunk


def _as_sent(request: Any, tail: str) -> str:
    """Only the raw path, which most servers pass on, tells a slash from the %2F in a queue's name."""
    meta = request.META
    raw = getattr(request, "scope", {}).get("raw_path") or meta.get("RAW_URI") or meta.get("REQUEST_URI", "")
    segments = quote(raw, _LEFT_AS_SENT).partition("?")[0].split("/")
    tails = ("/" + "/".join(segments[-count:]) for count in range(1, tail.count("/") + 1))
    return next((each for each in tails if unquote(each) == tail), quote(tail))
