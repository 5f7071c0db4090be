"""What a route's handler is given: one request, and the server that it came to."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Final, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

import anyio
from aiohttp import web
from pydantic import BaseModel, ValidationError

from ...actors.contract.service import Host, Service
from ...actors.contract.views import WorkerView
from ...actors.runtime.off_loop import off_loop
from ...actors.telemetry.tracing import from_headers
from ...workflow.errors import InvalidInput, NotFound, Unavailable
from ...workflow.formats.parse import with_few_keys
from ...workflow.formats.validation_errors import explain
from ...workflow.json_pieces import free_in_pieces
from ...workflow.options import check_name
from ...workflow.size_limits import KIB, Limits
from ...workflow.values.codec import parse
from ..rpc.definitions import KnownDefinitions
from .auth import Caller, Credentials
from .bodies import BodyReader
from .cors import BrowserPolicy
from .feeds import RunFeed, SharedRead
from .queries import QueryString

Model = TypeVar("Model", bound=BaseModel)
T = TypeVar("T")
Q = TypeVar("Q", bound=QueryString)

CALL_ID_HEADER: Final = "Callboard-Call-Id"
REPEATED_HEADER: Final = "Callboard-Repeated"
IDEMPOTENCY_HEADER: Final = "Idempotency-Key"

BODY: Final = "the request body"
LARGE_BODY: Final = 128 * KIB
"""A longer one is read, checked and freed off the loop."""
LARGE_GRAPH: Final = 32 * KIB
"""The same for a definition, which costs far more for its length."""


class OpenChannel(Protocol):
    def end_waits(self) -> None: ...

    def close_soon(self) -> None:
        """Once the calls under way are answered."""


@dataclass(slots=True, eq=False)
class Api:
    """What the requests to one mounted API share."""

    host: Callable[[], Host]
    """Called for each request. It raises Unavailable while the engine is not open."""
    credentials: Credentials
    limits: Limits
    browsers: BrowserPolicy
    bodies: BodyReader
    prefix: str
    describe: Callable[[], dict[str, Any]]
    """Gives the OpenAPI document."""
    definitions: KnownDefinitions = field(default_factory=KnownDefinitions)
    feeds: WeakValueDictionary[tuple[str, str], RunFeed] = field(default_factory=WeakValueDictionary)
    """By tenant and run, for as long as a stream follows that run."""
    shared_reads: WeakValueDictionary[object, SharedRead] = field(default_factory=WeakValueDictionary)
    has_several_tenants: bool = False
    sign_in_tokens: dict[bytes, str] = field(default_factory=dict, repr=False)
    """The tokens of the dashboard's unused sign-in links, by a digest of each link's code."""
    stopping: bool = False
    waits: set[anyio.CancelScope] = field(default_factory=set)
    channels: set[OpenChannel] = field(default_factory=set)

    def stop(self) -> None:
        """Ends every stream and long poll, and refuses new ones. Other calls are still answered."""
        self.stopping = True
        for scope in self.waits:
            scope.cancel()
        for channel in self.channels:
            channel.end_waits()

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise Unavailable("the server is shutting down")


@dataclass(slots=True)
class ApiCall:
    api: Api
    request: web.Request
    operation: str
    caller: Caller
    parameters: QueryString
    data: bytes
    """The body, if the route takes one."""
    envelope_depth: int
    _parsed: list[Any] | None = None
    """For a large body, its value or the error in it, as the only element."""

    @property
    def host(self) -> Host:
        return self.api.host()

    @property
    def limits(self) -> Limits:
        return self.api.limits

    @property
    def tenant(self) -> str:
        assert self.caller.tenant is not None
        return self.caller.tenant

    @property
    def service(self) -> Service:
        """The service of the caller's tenant. A request with a call id must make only one write."""
        return self.part("")

    def part(self, name: str) -> Service:
        """As `service`, for one of several writes that a request makes. Each needs a name of its own."""
        tenant, headers = self.tenant, self.request.headers
        call_id = headers.get(CALL_ID_HEADER)
        if call_id is None:
            return self.host.service(tenant)
        # The route is part of the id, so reusing an id on another route cannot return the wrong reply.
        call_id = f"{self.operation}{name}:{check_name(call_id, f'the {CALL_ID_HEADER} header')}"
        return self.host.service(tenant, call_id, REPEATED_HEADER in headers)

    @property
    def full(self) -> bool:
        return self.parameters.view == "full"

    @property
    def id(self) -> str:
        """From the path. Checked here, so that a follower answers a malformed one as its leader would."""
        try:
            return check_name(self.request.match_info["id"], "an id")
        except InvalidInput as error:
            raise NotFound(f"not found: {error}") from None

    def query(self, kind: type[Q]) -> Q:
        """`kind` is the one that the route declares."""
        assert isinstance(self.parameters, kind)
        return self.parameters

    def json(self) -> Any:
        if self._parsed is None:
            # `curl -d @file` sends the byte order mark that some editors save.
            return parse(self.data.removeprefix(BOM_UTF8), BODY, self.limits, self.envelope_depth)
        if isinstance(parsed := self._parsed[0], InvalidInput):
            raise parsed
        return copy(parsed)  # A route may take members out of it, and then read the body again.

    def body(self, model: type[Model]) -> Model:
        return validate(model, self.json())

    async def parse_ahead(self) -> None:
        """For a large body, before its handler runs. `free` must follow."""
        try:
            self._parsed = [await off_loop(len(self.data), self.json)]
        except InvalidInput as error:
            self._parsed = [error]

    async def free(self) -> None:
        if self._parsed is not None:
            await off_loop(len(self.data), free_in_pieces, self._parsed)

    async def checked(self, check: "Callable[[ApiCall], T]", large: int = LARGE_BODY) -> T:
        """Runs `check`, which makes a request of the body: off the loop if that is over `large` bytes."""
        return check(self) if len(self.data) <= large else await off_loop(len(self.data), check, self)

    def idempotency_key(self, in_body: str | None) -> str | None:
        """From the header or the body, which must agree. A blank header counts as absent."""
        in_header = self.request.headers.get(IDEMPOTENCY_HEADER, "").strip() or None
        if in_header is not None and in_body is not None and in_header != in_body:
            raise InvalidInput(f"the {IDEMPOTENCY_HEADER} header and the body's idempotency_key differ")
        return in_header or in_body

    @property
    def trace(self) -> str | None:
        headers = self.request.headers
        return from_headers(headers.get("traceparent"), ",".join(headers.getall("tracestate", ())))

    @property
    def client_gone(self) -> bool:
        transport = self.request.transport
        return transport is None or transport.is_closing()

    async def visible_workers(self) -> list[WorkerView]:
        """Queues are often named after tenants, so where there may be several, each sees only its own.

        What other tenants have used plays no part, or a missing worker would reveal it.
        """
        service = self.host.service(self.tenant)
        workers = await service.list_workers()
        if not self.api.has_several_tenants:
            return workers
        own = {queue.name for queue in await service.list_queues()}
        return [
            replace(worker, queues=worker.queues and [name for name in worker.queues if name in own])
            for worker in workers
            if worker.queues is None or not own.isdisjoint(worker.queues)
        ]

    @contextmanager
    def waiting(self) -> Iterator[anyio.CancelScope]:
        """Cuts its block short, with no error, when the client leaves or the server begins to stop."""
        self.api.refuse_if_stopping()
        transport = self.request.transport
        if transport is None or transport.is_closing():
            raise Unavailable("the client has gone")
        protocol = transport.get_protocol()
        with anyio.CancelScope() as scope:
            transport.set_protocol(cast(asyncio.BaseProtocol, _DisconnectWatcher(protocol, scope.cancel)))
            self.api.waits.add(scope)
            try:
                yield scope
            finally:
                self.api.waits.discard(scope)
                if not transport.is_closing():
                    transport.set_protocol(protocol)


@dataclass(slots=True, eq=False)
class _DisconnectWatcher:
    """Wraps a connection's protocol. aiohttp reports disconnects only if the app's runner asks it to."""

    _protocol: asyncio.BaseProtocol
    _on_disconnect: Callable[[], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_disconnect()
        self._protocol.connection_lost(error)


def validate(model: type[Model], data: object, what: str = BODY) -> Model:
    try:
        return model.model_validate(with_few_keys(data))
    except ValidationError as error:
        raise InvalidInput(explain(error, model, data, what)) from None
