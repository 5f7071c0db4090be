"""The route table's entries. The server and the OpenAPI document are both made from them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias, TypedDict, Unpack

from pydantic import BaseModel

from .auth import Audience
from .call import ApiCall
from .queries import QueryString

API: Final = "/api/v1"

Handler: TypeAlias = Callable[[ApiCall], Awaitable[object]]
"""Gives a value to send as JSON, None for a 204, or an aiohttp response.
Its name is the operation's id, and its docstring the description."""
RefusalHandler: TypeAlias = Callable[[ApiCall, Exception], Awaitable[None]]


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
    """No body then reads as an empty object."""
    status: int = 200
    reply: Any = None
    """The type of the reply. With none, the status is 204."""
    full: Any = None
    """The type of the reply under `?view=full`, if that differs."""
    media_type: str = "application/json"
    errors: tuple[int, ...] = ()
    """Statuses beyond those that follow from the rest."""
    headers: tuple[str, ...] = ()
    guards_writes: bool = False
    """A read-only key may call it whatever the method, because the handler refuses that key's writes."""
    on_bad_body: RefusalHandler | None = None
    """Is told of a body that gets a 400 or a 413. Of one that is too large, the call has only the start."""

    @property
    def name(self) -> str:
        return self.handler.__name__


class Details(TypedDict, total=False):
    query: type[QueryString]
    body: type[BaseModel]
    body_optional: bool
    status: int
    reply: Any
    full: Any
    media_type: str
    errors: tuple[int, ...]
    headers: tuple[str, ...]
    guards_writes: bool
    on_bad_body: RefusalHandler


class Routes(list[Route]):
    """One module's routes, which share a tag and an audience."""

    def __init__(self, tag: str, audience: Audience = "tenant", base: str = API) -> None:
        self._tag = tag
        self._audience = audience
        self._base = base

    def on(self, method: str, path: str, **details: Unpack[Details]) -> Callable[[Handler], Handler]:
        if "reply" not in details:
            details["status"] = 204

        def add(handler: Handler) -> Handler:
            self.append(Route(method, self._base + path, handler, self._tag, self._audience, **details))
            return handler

        return add
