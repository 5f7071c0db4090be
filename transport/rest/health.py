"""Routes that need no token: probes, and the API's description."""

from datetime import UTC, datetime
from typing import Any, Literal

from aiohttp import web

from ...workflow.errors import Unavailable
from ..http.call import ApiCall
from ..http.openapi import version
from ..http.replies import dumps
from ..http.routing import Routes
from .queueflow_shapes import Closed

routes = Routes("health", "anyone", base="")


def _require_store(call: ApiCall) -> None:
    if (problem := call.host.problem()) is not None:
        raise Unavailable(problem)


class Health(Closed):
    status: Literal["healthy"]
    timestamp: datetime
    version: str


@routes.on("GET", "/health", reply=Health)
async def get_health(call: ApiCall) -> object:
    """Succeeds while the store takes writes."""
    _require_store(call)
    return {"status": "healthy", "timestamp": datetime.now(UTC), "version": version()}


class Readiness(Closed):
    status: Literal["ready"]


@routes.on("GET", "/ready", reply=Readiness)
async def get_ready(call: ApiCall) -> object:
    """Succeeds while the store takes writes and the server is not shutting down."""
    call.api.refuse_if_stopping()
    _require_store(call)
    return {"status": "ready"}


def _document(call: ApiCall) -> dict[str, Any]:
    # From the request, because a sub-application does not know its whole prefix.
    base = call.request.rel_url.raw_path.rpartition("/")[0]
    return {**call.api.describe(), "servers": [{"url": base or "/"}]}


@routes.on("GET", "/openapi.json", reply=dict[str, Any])
async def get_openapi_json(call: ApiCall) -> object:
    """This document."""
    return _document(call)


@routes.on("GET", "/openapi.yaml", reply=dict[str, Any], media_type="application/yaml")
async def get_openapi_yaml(call: ApiCall) -> object:
    """This document, for tools that ask for YAML, of which JSON is a part."""
    return web.Response(body=dumps(_document(call)), content_type="application/yaml")
