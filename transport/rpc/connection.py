"""Sends the calls that are made together in one request, and hands each its answer as that arrives."""

import asyncio
import re
import time
from collections import deque
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime
from functools import cache
from io import BytesIO
from typing import Any, Final
from weakref import WeakSet

import aiohttp
import orjson
from cachetools import LRUCache

from ...actors.runtime.off_loop import off_loop
from ...workflow.definition.definition import Definition
from ...workflow.errors import CallboardError, Conflict, InvalidInput, OutcomeUnknown, Unavailable
from ...workflow.messages import past_limit
from ...workflow.size_limits import KIB
from . import protocol
from .answers import read_answer, read_large_answer, received_error
from .channel import Channel
from .endpoint import NETWORK_ERRORS, Endpoint, short_body
from .protocol import Greeting, Operation, Regrouped, without_definition

_SHARED_BYTES: Final = 512 * KIB
"""A call that would take a request past this goes in the next."""
_SHARED_ON_CHANNEL: Final = protocol.CHANNEL_BYTES * 7 // 8
"""It leaves room for what goes around the calls."""
_LARGE_ANSWER: Final = 1024 * KIB
"""A longer one is read off the loop, which in a follower serves other callers."""
_MOST_BUSY: Final = 8
"""While this many requests await prompt answers, further calls gather for the next."""
_MOST_PARKED: Final = 16
"""Requests that hold nothing but a few waits. One more, and the emptiest are regrouped."""
_PROBLEM_STANDS_FOR: Final = 2.0
_ANSWER_START: Final = re.compile(rb'{"call":(\d{1,9}),')


@dataclass(slots=True, eq=False)
class _Call:
    operation: Operation
    text: bytes
    definition: Definition | None
    resend: bool
    """The server has said that it lacks the definition, so that is sent whether or not it was before."""
    waits: bool
    answer: asyncio.Future[bytes]
    request: "tuple[_Request, int] | None" = None
    """Once it is sent: the request, and its place in that."""

    def fail(self, error: CallboardError) -> None:
        if not self.answer.done():
            harmless = isinstance(error, OutcomeUnknown) and not self.operation.traits.writes
            self.answer.set_exception(Unavailable(str(error)) if harmless else copy(error))


class _Request:
    """One request, and those of its calls that still want an answer."""

    __slots__ = ("_begun", "_connection", "body", "calls", "number", "prompt", "task", "withdrawn")

    def __init__(self, connection: "Connection", calls: list[_Call], body: bytes) -> None:
        self.body = body
        self.calls = dict(enumerate(calls))
        self.prompt = sum(not call.waits for call in calls)
        self.withdrawn = False
        """The server is working on a call that nobody waits for, so the reply is not read to its end."""
        self.task: asyncio.Task[None] | None = None
        """If it is a POST."""
        self.number = b""
        """If it is on the channel."""
        self._connection = connection
        self._begun: list[bytes] = []
        for number, call in self.calls.items():
            call.request = (self, number)

    def abort(self, error: CallboardError) -> None:
        for call in self.calls.values():
            call.fail(error)
        self.calls.clear()

    def feed(self, chunk: bytes) -> None:
        *lines, rest = chunk.split(b"\n")
        if lines and self._begun:
            lines[0], self._begun = b"".join([*self._begun, lines[0]]), []
        if rest:
            self._begun.append(rest)
        for line in filter(None, lines):
            if (start := _ANSWER_START.match(line)) is None:
                self.abort(self._connection.unreadable())
            elif (number := int(start[1])) in self.calls:
                waiter = self._connection.settle(self, number).answer
                if not waiter.done():
                    waiter.set_result(line)
        if not self.calls and self.task is None:
            self._connection.ended(self)

    def refused(self) -> None:
        self._connection.post(self)

    def lost(self) -> None:
        self._connection.failed(
            self, self._connection.endpoint.failure(ConnectionError("its channel closed"))
        )
        self._connection.ended(self)


class Connection:
    """Makes one try for each call. Create and use it on one loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._url = endpoint.calls_url
        self.session = endpoint.session()
        self._channel = Channel(endpoint, self.session)
        self.downloads = WeakSet[aiohttp.ClientResponse]()
        """Closing the session would leave whoever reads one of these waiting."""
        self._loop = asyncio.get_running_loop()
        self._shared_bytes = _SHARED_BYTES
        self._most_bytes: int | None = None
        self._queued: deque[_Call] = deque()
        self._requests: set[_Request] = set()
        self._posts: set[_Request] = set()
        self._busy: set[_Request] = set()
        self._known = LRUCache[str, None](10_000)
        """The digests of the definitions that the server has been sent."""
        self._flush_due = False
        self._closed = False
        self._failure = ("", -_PROBLEM_STANDS_FOR)

    async def greet(self) -> Greeting:
        greeting = await self.endpoint.greet(self.session)
        self._most_bytes = greeting.limits.request_bytes
        self._shared_bytes = min(_SHARED_BYTES, self._most_bytes // 3)
        return greeting

    def problem(self) -> str | None:
        """Why a request has just failed, unless another has got through since."""
        why, at = self._failure
        return why if why and time.monotonic() - at < _PROBLEM_STANDS_FOR else None

    async def aclose(self) -> None:
        self._closed = True
        while self._queued:
            self._queued.popleft().fail(Unavailable("the connection was closed before the call was sent"))
        for request in self._requests:
            request.abort(OutcomeUnknown("the connection was closed before the call was answered"))
        await self._channel.aclose()
        if posts := [request.task for request in self._posts if request.task]:
            for post in posts:
                post.cancel()
            await asyncio.wait(posts)
        for reply in list(self.downloads):
            reply.close()
        await self.session.close()

    async def call(self, operation: Operation, arguments: dict[str, Any], envelope: dict[str, Any]) -> Any:
        """`envelope` has the members that go beside the arguments: the call's id, and a peer's tenant."""
        if self._loop is not asyncio.get_running_loop():
            raise InvalidInput("a client must be used on the event loop on which it was opened")
        waits = operation.waits_for(arguments) != 0
        arguments, definition = without_definition(arguments)
        try:
            sent = {"method": operation.name, "args": arguments, **envelope}
            text = orjson.dumps(sent, _plain, orjson.OPT_PASSTHROUGH_DATACLASS)
        except orjson.JSONEncodeError as error:
            raise InvalidInput(f"the arguments of {operation.name} cannot be sent: {error}") from None
        # Copied, because orjson's buffer takes kilobytes however short the text.
        text, resend = memoryview(text).tobytes(), False
        while True:
            call = _Call(operation, text, definition, resend, waits, self._loop.create_future())
            self._queue(call)
            try:
                line = await call.answer
            except asyncio.CancelledError:
                self._withdraw(call)
                raise
            try:
                if len(line) > _LARGE_ANSWER:
                    answer = await off_loop(len(line), read_large_answer, operation, line)
                else:
                    answer = read_answer(operation, line)
            except ValueError as error:
                raise self.unreadable() from error
            if answer.error is None:
                if definition is not None:
                    self._known[definition.digest] = None
                return answer.value
            refusal = received_error(answer.error)
            if resend or not isinstance(refusal, Conflict) or refusal.reason != protocol.UNKNOWN_DEFINITION:
                raise refusal
            resend = True

    def _queue(self, call: _Call) -> None:
        if self._closed:
            raise Unavailable("the connection is closed")
        if call.operation.traits.takes == "jobs":
            # It goes alone, so that withdrawing it ends its request, and the server claims nothing.
            self._launch([call], {})
        else:
            self._queued.append(call)
            if len(self._queued) == protocol.MOST_CALLS // 2 and self._channel.is_open:
                self._flush()  # The server can start on these while the rest of a burst is being made.
            self._flush_soon()

    def _withdraw(self, call: _Call) -> None:
        if call.request is not None and call.request[1] in call.request[0].calls:
            request, number = call.request
            self.settle(request, number)
            request.withdrawn = True
            if not request.calls:
                self._stop(request)

    def _stop(self, request: _Request) -> None:
        if request.task is None:
            self.ended(request)
        else:
            request.task.cancel()

    def settle(self, request: _Request, number: int) -> _Call:
        call = request.calls.pop(number)
        request.prompt -= not call.waits
        if not request.prompt and request in self._busy:
            self._busy.remove(request)
            self._flush_soon()
        return call

    def _flush_soon(self) -> None:
        if self._queued and not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        while self._queued and len(self._busy) < _MOST_BUSY:
            calls, graphs = self._next_request()
            if calls and (request := self._launch(calls, graphs)).prompt:
                self._busy.add(request)
        if len(self._posts) > _MOST_PARKED:
            self._regroup()

    def _next_request(self) -> tuple[list[_Call], dict[str, str]]:
        queued, calls, graphs = self._queued, list[_Call](), dict[str, str]()
        call_bytes = graph_bytes = 0
        most_bytes = min(self._shared_bytes, _SHARED_ON_CHANNEL if self._channel.is_open else _SHARED_BYTES)
        while queued and len(calls) < protocol.MOST_CALLS:
            call, named = queued[0], queued[0].definition
            if call.answer.done():
                queued.popleft()
                continue
            is_sent = named is not None and named.digest in graphs
            sends = named is not None and not is_sent and (call.resend or named.digest not in self._known)
            call_bytes += len(call.text)
            graph_bytes += len(named.graph_text) if named and sends else 0
            # A graph too large to share a request is still followed by the calls that need it.
            if calls and call_bytes + (0 if is_sent else graph_bytes) > most_bytes:
                break
            if named and sends:
                graphs[named.digest] = named.graph_text
            calls.append(queued.popleft())
        return calls, graphs

    def _regroup(self) -> None:
        """Waits that began one by one would otherwise keep a connection each."""
        parked = [
            request
            for request in self._posts - self._busy
            if 0 < len(request.calls) < protocol.MOST_CALLS // 2
            and not next(iter(request.calls.values())).operation.traits.takes
        ]
        if len(parked) > _MOST_PARKED:
            parked.sort(key=lambda request: len(request.calls))
            for request in parked[: -_MOST_PARKED // 2]:
                request.abort(Regrouped("the wait was broken off to free its connection"))
                self._stop(request)

    def _launch(self, calls: list[_Call], graphs: dict[str, str]) -> _Request:
        body = b'{"definitions":%b,"calls":[%b]}' % (orjson.dumps(graphs), b",".join([c.text for c in calls]))
        request = _Request(self, calls, body)
        self._requests.add(request)
        if self._channel.is_open and len(body) <= min(protocol.CHANNEL_BYTES, self._shared_bytes):
            request.number = self._channel.send(body, request)
        else:
            self.post(request)
        return request

    def post(self, request: _Request) -> None:
        request.task = self._loop.create_task(self._send(request), name="callboard.request")
        request.task.add_done_callback(lambda _: self.ended(request))
        self._posts.add(request)

    def ended(self, request: _Request) -> None:
        if request.calls:
            request.abort(OutcomeUnknown(f"the reply from {self.endpoint.name} ended too soon"))
        if request.task is None:
            self._channel.end(request.number, request.withdrawn)
        self._requests.discard(request)
        self._posts.discard(request)
        self._busy.discard(request)
        self._flush_soon()

    def failed(self, request: _Request, error: CallboardError) -> None:
        if isinstance(error, Unavailable):
            self._failure = (str(error), time.monotonic())
        request.abort(error)

    def unreadable(self) -> OutcomeUnknown:
        return OutcomeUnknown(f"the reply from {self.endpoint.name} cannot be read")

    async def _send(self, request: _Request) -> None:
        body, request.body = request.body, b""
        if self._most_bytes is not None and len(body) > self._most_bytes:
            # A server that refuses a body half way through may be taken for one that has crashed.
            limit = past_limit("request_bytes", self._most_bytes, "bytes")
            return request.abort(InvalidInput(f"the call is {len(body):,} bytes, too large to send: {limit}"))
        try:
            data = body if len(body) <= _SHARED_BYTES else BytesIO(body)
            async with self.session.post(self._url, data=data, allow_redirects=False) as reply:
                if reply.status != 200 or reply.content_type != protocol.ANSWERS_TYPE:
                    return self.failed(request, self.endpoint.refusal(reply, await short_body(reply)))
                self._failure = ("", 0)
                if protocol.CHANNEL_HEADER in reply.headers:
                    self._channel.offered()
                while (request.calls or not request.withdrawn) and (chunk := await reply.content.readany()):
                    request.feed(chunk)
        except NETWORK_ERRORS as fault:
            self.failed(request, self.endpoint.failure(fault))


def _plain(value: Any) -> object:
    if isinstance(value, datetime):  # orjson refuses its subclasses, which calendar libraries make.
        return datetime.isoformat(value)
    # The server checks every byte, and most of a job's or an outcome's fields are at their defaults.
    defaults = _defaults(value.__class__)
    return {name: given for name, default in defaults if (given := getattr(value, name)) is not default}


@cache
def _defaults(kind: type) -> list[tuple[str, object]]:
    if not is_dataclass(kind):
        raise TypeError(f"{kind.__name__} is not JSON")
    return [(field.name, field.default) for field in fields(kind)]
