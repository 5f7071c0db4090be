"""The route table's entries. The server and the OpenAPI document are both made from them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from pydantic import BaseModel

from ...workflow.size_limits import Limits
from .auth import Audience
from .call import ApiCall
from .queries import QueryString

API: Final = "/api/v1"

Handler: TypeAlias = Callable[[ApiCall], Awaitable[object]]
"""Returns a value to send as JSON, None for a 204, or an aiohttp response.
Its name is the operation's id, and its docstring the description."""


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Handler
    tag: str
    audience: Audience
    query: type[QueryString] = QueryString
    body: type[BaseModel] | None = None
    body_optional: bool = False
    """A missing body is read as an empty object."""
    envelope_depth: Callable[[Limits], int] = lambda _: 4
    """How many levels the body may put around a user's value."""
    status: int = 200
    reply: Any = None
    """The type of the reply. With none, the status is 204."""
    full: Any = None
    """The type of the reply under `?view=full`, if that differs."""
    media_type: str = "application/json"
    errors: tuple[int, ...] = ()
    """Error statuses for OpenAPI, beyond those that the other fields imply."""
    headers: tuple[str, ...] = ()
    guards_writes: bool = False
    """A read-only key may call it whatever the method, because the handler refuses that key's writes."""
    on_bad_body: Callable[[ApiCall, Exception], Awaitable[None]] | None = None
    """Called before a 400 or a 413 is sent. For a 413, the call holds only the start of the body."""

    @property
    def name(self) -> str:
        return self.handler.__name__


class Routes(list[Route]):
    """One module's routes, which share a tag and an audience."""

    def __init__(self, tag: str, audience: Audience = "tenant", base: str = API) -> None:
        self._tag = tag
        self._audience = audience
        self._base = base

    def on(self, method: str, path: str, **details: Any) -> Callable[[Handler], Handler]:
        """`details` are the optional fields of `Route`."""
        if "reply" not in details:
            details["status"] = 204

        def add(handler: Handler) -> Handler:
            self.append(Route(method, self._base + path, handler, self._tag, self._audience, **details))
            return handler

        return add
