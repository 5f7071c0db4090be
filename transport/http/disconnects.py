"""Notices a client leaving. aiohttp tells a handler only if the application's runner asks it to."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast


class _Eavesdropper:
    """Stands in for a connection's protocol, and passes everything on to it."""

    __slots__ = ("_on_departure", "_protocol")

    def __init__(self, protocol: asyncio.BaseProtocol, on_departure: Callable[[], None]) -> None:
        self._protocol = protocol
        self._on_departure = on_departure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_departure()
        self._protocol.connection_lost(error)


@contextmanager
def on_departure(transport: asyncio.Transport, callback: Callable[[], None]) -> Iterator[None]:
    protocol = transport.get_protocol()
    transport.set_protocol(cast(asyncio.BaseProtocol, _Eavesdropper(protocol, callback)))
    try:
        yield
    finally:
        if not transport.is_closing():
            transport.set_protocol(protocol)
