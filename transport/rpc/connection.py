"""Sends the calls that are made together in one request, and hands each its answer as that arrives."""

import asyncio
import time
from collections import deque
from copy import copy
from datetime import datetime
from io import BytesIO
from typing import Any, Final

import aiohttp
import orjson

from ...workflow.definition.definition import Definition
from ...workflow.errors import CallboardError, Conflict, InvalidInput, OutcomeUnknown, Unavailable
from ...workflow.messages import past_limit
from ...workflow.size_limits import KIB
from .endpoint import NETWORK_ERRORS, Endpoint, short_body
from .protocol import (
    ANSWERS_TYPE,
    CLAIMS,
    MOST_CALLS,
    UNKNOWN_DEFINITION,
    CallError,
    Greeting,
    Operation,
    Regrouped,
    received_error,
    without_definition,
)

_SHARED_BYTES: Final = 512 * KIB
"""A call that would take a request past this goes in the next."""
_MOST_BUSY: Final = 8
"""While this many requests await prompt answers, further calls gather for the next."""
_MOST_PARKED: Final = 16
"""Requests that hold nothing but a few waits. One more, and the emptiest are regrouped."""
_MOST_KNOWN_DEFINITIONS: Final = 10_000
_PROBLEM_STANDS_FOR: Final = 2.0


class _Call:
    __slots__ = ("answer", "definition", "flight", "insists", "operation", "text", "waits")

    def __init__(
        self, operation: Operation, text: bytes, definition: Definition | None, insists: bool, waits: bool
    ) -> None:
        self.operation = operation
        self.text = text
        self.definition = definition
        self.insists = insists
        self.waits = waits
        self.answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self.flight: tuple[_Flight, int] | None = None

    def fail(self, error: CallboardError) -> None:
        if not self.answer.done():
            harmless = isinstance(error, OutcomeUnknown) and not self.operation.writes
            self.answer.set_exception(Unavailable(str(error)) if harmless else copy(error))


class _Flight:
    """One request, and those of its calls that still want an answer."""

    __slots__ = ("calls", "prompt", "task", "withdrawn")
    task: asyncio.Task[None]

    def __init__(self, calls: list[_Call]) -> None:
        self.calls = dict(enumerate(calls))
        self.prompt = sum(not call.waits for call in calls)
        self.withdrawn = False
        """The server is working on a call that nobody waits for, so the reply is not read to its end."""
        for number, call in self.calls.items():
            call.flight = (self, number)

    def abort(self, error: CallboardError) -> None:
        for call in self.calls.values():
            call.fail(error)
        self.calls.clear()


class Connection:
    """Repeats nothing. Create and use it on one loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._url = endpoint.calls_url
        self._session = endpoint.session()
        self._loop = asyncio.get_running_loop()
        self._shared_bytes = _SHARED_BYTES
        self._most_bytes: int | None = None
        self._queued: deque[_Call] = deque()
        self._flights: set[_Flight] = set()
        self._busy: set[_Flight] = set()
        self._known: set[str] = set()
        self._flush_due = False
        self._closed = False
        self._failure = ("", -_PROBLEM_STANDS_FOR)

    async def greet(self) -> Greeting:
        greeting = await self.endpoint.greet(self._session)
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
        for flight in self._flights:
            flight.abort(OutcomeUnknown("the connection was closed before the call was answered"))
            flight.task.cancel()
        if self._flights:
            await asyncio.wait([flight.task for flight in self._flights])
        await self._session.close()

    async def call(self, operation: Operation, arguments: dict[str, Any], marks: dict[str, Any]) -> Any:
        """`marks` are the call's id and the like."""
        if self._loop is not asyncio.get_running_loop():
            raise InvalidInput("a client must be used on the event loop on which it was opened")
        waits = operation.waits_for(arguments) != 0
        arguments, definition = without_definition(arguments)
        try:
            text = orjson.dumps({"method": operation.name, "args": arguments, **marks}, _plain)
        except orjson.JSONEncodeError as error:
            raise InvalidInput(f"the arguments of {operation.name} cannot be sent: {error}") from None
        # orjson's buffer is kilobytes long however short the text.
        text, insists = memoryview(text).tobytes(), False
        while True:
            call = _Call(operation, text, definition, insists, waits)
            self._queue(call)
            try:
                answer = await call.answer
            except asyncio.CancelledError:
                self._withdraw(call)
                raise
            if "error" not in answer:
                if definition is not None:
                    self._remember(definition.digest)
                return operation.read_reply(answer["value"])
            refusal = received_error(CallError(**answer["error"]))
            if insists or not isinstance(refusal, Conflict) or refusal.reason != UNKNOWN_DEFINITION:
                raise refusal
            insists = True

    def _remember(self, digest: str) -> None:
        if len(self._known) >= _MOST_KNOWN_DEFINITIONS:
            self._known.clear()
        self._known.add(digest)

    def _queue(self, call: _Call) -> None:
        if self._closed:
            raise Unavailable("the connection is closed")
        if call.operation.name in CLAIMS:
            # It goes alone, so that withdrawing it closes its connection, and the server claims nothing.
            self._launch([call], {})
        else:
            self._queued.append(call)
            self._flush_soon()

    def _withdraw(self, call: _Call) -> None:
        if call.flight is not None and call.flight[1] in call.flight[0].calls:
            flight, number = call.flight
            self._settle(flight, number)
            flight.withdrawn = True
            if not flight.calls:
                flight.task.cancel()

    def _settle(self, flight: _Flight, number: int) -> _Call:
        call = flight.calls.pop(number)
        flight.prompt -= not call.waits
        if not flight.prompt and flight in self._busy:
            self._busy.remove(flight)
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
            if calls and (flight := self._launch(calls, graphs)).prompt:
                self._busy.add(flight)
        if len(self._flights) > _MOST_PARKED:
            self._regroup()

    def _next_request(self) -> tuple[list[_Call], dict[str, str]]:
        queued, calls, graphs = self._queued, list[_Call](), dict[str, str]()
        call_bytes = graph_bytes = 0
        while queued and len(calls) < MOST_CALLS:
            call, named = queued[0], queued[0].definition
            if call.answer.done():
                queued.popleft()
                continue
            is_sent = named is not None and named.digest in graphs
            sends = named is not None and not is_sent and (call.insists or named.digest not in self._known)
            call_bytes += len(call.text)
            graph_bytes += len(named.graph_text) if named and sends else 0
            # A graph too large to share a request is still followed by the calls that need it.
            if calls and call_bytes + (0 if is_sent else graph_bytes) > self._shared_bytes:
                break
            if named and sends:
                graphs[named.digest] = named.graph_text
            calls.append(queued.popleft())
        return calls, graphs

    def _regroup(self) -> None:
        """Waits that began one by one would otherwise keep a connection each."""
        parked = [
            flight
            for flight in self._flights - self._busy
            if 0 < len(flight.calls) < MOST_CALLS // 2
            and next(iter(flight.calls.values())).operation.name not in (*CLAIMS, "wait_revoked")
        ]
        if len(parked) > _MOST_PARKED:
            for flight in sorted(parked, key=lambda flight: len(flight.calls))[
                : len(parked) - _MOST_PARKED // 2
            ]:
                flight.abort(Regrouped("the wait was broken off to free its connection"))
                flight.task.cancel()

    def _launch(self, calls: list[_Call], graphs: dict[str, str]) -> _Flight:
        body = b'{"definitions":%b,"calls":[%b]}' % (orjson.dumps(graphs), b",".join([c.text for c in calls]))
        flight = _Flight(calls)
        flight.task = self._loop.create_task(self._fly(flight, body), name="callboard.request")
        flight.task.add_done_callback(lambda _: self._landed(flight))
        self._flights.add(flight)
        return flight

    def _landed(self, flight: _Flight) -> None:
        if flight.calls:
            flight.abort(OutcomeUnknown(f"the reply from {self.endpoint.name} ended too soon"))
        self._flights.discard(flight)
        self._busy.discard(flight)
        self._flush_soon()

    async def _fly(self, flight: _Flight, body: bytes) -> None:
        error: CallboardError
        if self._most_bytes is not None and len(body) > self._most_bytes:
            # A server that refuses a body half way through may be taken for one that has crashed.
            limit = past_limit("request_bytes", self._most_bytes, "bytes")
            return flight.abort(InvalidInput(f"the call is {len(body):,} bytes, too large to send: {limit}"))
        try:
            data = body if len(body) <= _SHARED_BYTES else BytesIO(body)
            async with self._session.post(self._url, data=data, allow_redirects=False) as reply:
                if reply.status == 200 and reply.content_type == ANSWERS_TYPE:
                    self._failure = ("", 0)
                    return await self._read(flight, reply.content)
                error = self.endpoint.refusal(reply, await short_body(reply))
        except NETWORK_ERRORS as fault:
            error = self.endpoint.failure(fault)
        except (orjson.JSONDecodeError, KeyError, TypeError):
            error = OutcomeUnknown(f"the reply from {self.endpoint.name} cannot be read")
        if isinstance(error, Unavailable):
            self._failure = (str(error), time.monotonic())
        flight.abort(error)

    async def _read(self, flight: _Flight, content: aiohttp.StreamReader) -> None:
        begun: list[bytes] = []
        while chunk := await content.readany():
            *lines, rest = chunk.split(b"\n")
            if lines and begun:
                lines[0], begun = b"".join([*begun, lines[0]]), []
            if rest:
                begun.append(rest)
            for line in filter(None, lines):
                answer = orjson.loads(line)
                if answer["call"] in flight.calls:
                    waiter = self._settle(flight, answer["call"]).answer
                    if not waiter.done():
                        waiter.set_result(answer)
            if not flight.calls and flight.withdrawn:
                return


def _plain(value: object) -> object:
    """For a subclass, as calendar libraries make."""
    if isinstance(value, datetime):
        return datetime.isoformat(value)
    raise TypeError(f"{type(value).__name__} is not JSON")
