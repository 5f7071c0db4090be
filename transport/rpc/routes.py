"""The routes that Callboard's own client, workers and followers call."""

import operator
from functools import reduce
from inspect import getdoc
from typing import Any, Final, Literal, cast

from aiohttp import hdrs
from pydantic import BaseModel, Field, create_model

from ...workflow.formats.parse import WireModel
from ...workflow.values.codec import Json
from ..blobs import routes as blobs
from ..http.call import ApiCall, validate
from ..http.openapi import version
from ..http.routing import Routes
from . import protocol
from .answers import CallError
from .channel_server import ServedChannel
from .protocol import ANSWERS_TYPE, MOST_CALLS, PATHS, Greeting, Operation, Role
from .server import CallBatch
from .validation import arguments_model, title

_ALL: Final = protocol.SERVICE | protocol.WORK | protocol.COURIER
_PEERS: Final = {name: each for name, each in _ALL.items() if each.traits.callers != "local"}
_PUBLIC: Final = {name: each for name, each in _ALL.items() if each.traits.callers == "anyone"}
_TENANTS: Final = {name: each for name, each in _PUBLIC.items() if not each.for_workers}
_WORK: Final = {name: each for name, each in _PUBLIC.items() if each.for_workers}
_OPERATIONS: Final = {"tenant": _TENANTS, "worker": _WORK, "peer": _PEERS}


class _AnyCall(WireModel):
    """All that must be right for a request to be taken. What else is wrong fails only its own call."""

    method: str
    args: dict[str, Any] = Field(default_factory=dict, description="Values travel as JSON text.")
    id: str | None = Field(None, description="A write takes effect once for each id, for an hour.")
    repeated: bool = Field(
        False, description="Must be true if a call with this id may have been sent before."
    )


class _PeerCall(_AnyCall):
    tenant: str = ""


class _Request(WireModel):
    calls: list[_AnyCall] = Field(max_length=MOST_CALLS, fail_fast=True)
    definitions: dict[str, Json] = Field(default_factory=dict, description="Graphs as JSON text, by digest.")


class _PeerRequest(_Request):
    calls: list[_PeerCall] = Field(max_length=MOST_CALLS, fail_fast=True)  # type: ignore[assignment]


def _described(name: str, operations: dict[str, Operation]) -> dict[str, Any]:
    """A route's details, with every call's arguments and answer for the OpenAPI document."""
    calls: list[type[BaseModel]] = [
        create_model(
            f"{title(operation)}Call",
            __base__=_AnyCall,
            __doc__=getdoc(operation.function) or "",
            method=(cast(Any, Literal[operation.name]), ...),
            args=(arguments_model(operation), ...),
        )
        for operation in operations.values()
    ]
    call: Any = reduce(operator.or_, calls)
    value: Any = reduce(operator.or_, [operation.reply_type for operation in operations.values()])
    body = create_model(f"{name}Calls", __base__=_Request, calls=(list[call], Field(max_length=MOST_CALLS)))
    answer = create_model(
        f"{name}Answer",
        __base__=WireModel,
        __doc__="One line of the reply, which has a value or an error. A blank line only keeps it alive.",
        call=(int, Field(description="The call's place in the request.")),
        value=(value, None),
        error=(CallError | None, None),
    )
    return {"body": body, "reply": answer, "media_type": ANSWERS_TYPE}


def _batch(call: ApiCall, role: Role) -> CallBatch:
    request = call.json()
    validate(_PeerRequest if role == "peer" else _Request, request)
    return CallBatch(call, _OPERATIONS[role], request)


async def _greet(call: ApiCall, role: Role) -> object:
    if call.request.headers.get(hdrs.UPGRADE, "").lower() != "websocket":
        return Greeting(protocol.VERSION, version(), call.limits)
    token = call.request.headers.get(hdrs.AUTHORIZATION)

    def begin(sent: ApiCall) -> CallBatch:
        # A token may expire while its channel is open.
        call.api.credentials.admit(token, "tenant" if role == "tenant" else "worker", False)
        return _batch(sent, role)

    return await ServedChannel(call, begin).serve()


_for_tenants, _for_workers, _for_peers = Routes("calls"), Routes("calls", "worker"), Routes("calls", "worker")


@_for_tenants.on("GET", PATHS["tenant"], reply=Greeting)
async def greet_client(call: ApiCall) -> object:
    """Check a token, and learn the server's limits. As a WebSocket, it opens a channel for calls."""
    return await _greet(call, "tenant")


@_for_tenants.on("POST", PATHS["tenant"], guards_writes=True, **_described("Client", _TENANTS))
async def call_service(call: ApiCall) -> object:
    """Make many calls at once, as the Python client does. Each is answered on a line when it ends."""
    return await _batch(call, "tenant").answer_post()


@_for_workers.on("GET", PATHS["worker"], reply=Greeting)
async def greet_worker(call: ApiCall) -> object:
    """Check the worker token, and learn the server's limits. As a WebSocket, it opens a channel for calls."""
    return await _greet(call, "worker")


@_for_workers.on("POST", PATHS["worker"], **_described("Worker", _WORK))
async def call_work_service(call: ApiCall) -> object:
    """Make many calls at once, as `callboard worker` does. Each is answered on a line when it ends."""
    return await _batch(call, "worker").answer_post()


@_for_peers.on("GET", PATHS["peer"], reply=Greeting)
async def greet_peer(call: ApiCall) -> object:
    return await _greet(call, "peer")


@_for_peers.on("POST", PATHS["peer"], body=_PeerRequest, reply=Any, media_type=ANSWERS_TYPE)
async def call_host(call: ApiCall) -> object:
    return await _batch(call, "peer").answer_post()


routes: Final = (*_for_tenants, *_for_workers, *blobs.routes)
PEER_ROUTES: Final = (*_for_peers, *blobs.PEER_ROUTES)
"""These let the worker token act for every tenant, so only the listener for peers serves them."""
