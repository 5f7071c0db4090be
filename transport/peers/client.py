"""A follower's HTTP connections to its leader."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from ...actors.contract.service import Host, WorkService
from ...actors.worker.execution import keep
from ...workflow.errors import Unavailable
from ..rpc.connection import Connection
from ..rpc.endpoint import Endpoint
from ..rpc.proxy import RemoteHost
from ..rpc.retry import RepeatingHost
from .address import fingerprint
from .handshake import Hello, LeaderRoute, Purpose, bearer_token


class _Connector(aiohttp.BaseConnector):
    """Each connection has its own handshake, since another program may have taken the address meanwhile."""

    def __init__(self, route: LeaderRoute) -> None:
        super().__init__(limit=0)
        self._route = route
        self._tls = None
        if route.address.fingerprint:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            # The certificate is compared with the one that the leader published.
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    async def _create_connection(self, req: aiohttp.ClientRequest, *_: Any, **__: Any) -> ResponseHandler:
        loop, tls = asyncio.get_running_loop(), self._tls
        try:
            sock = await self._route.open(Hello(Purpose.CALLS))
            transport, protocol = await loop.create_connection(
                partial(ResponseHandler, loop), sock=sock, ssl=tls, server_hostname="" if tls else None
            )
            if tls is not None:
                shown = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
                if fingerprint(shown) != self._route.address.fingerprint:
                    transport.abort()
                    raise ConnectionError("its certificate is not the one that it published")
        except OSError as error:
            cause = OSError(error.errno, error.strerror or str(error))
            raise aiohttp.ClientConnectorError(req.connection_key, cause) from None
        return protocol


def remote_host(route: LeaderRoute) -> RemoteHost:
    """Close its `connection`."""
    token, connector = bearer_token(route.secret), partial(_Connector, route)
    return RemoteHost(Connection(Endpoint("http://leader", token, "peer", connector=connector)))


@asynccontextmanager
async def open_leader_work(current_route: Callable[[], LeaderRoute | None]) -> AsyncIterator[WorkService]:
    """For a thread with a loop of its own. Each call is tried once, on the current leader."""
    hosts: dict[LeaderRoute, RemoteHost] = {}
    closing: set[asyncio.Task[None]] = set()

    def close_all() -> None:
        while hosts:
            keep(closing, hosts.popitem()[1].connection.aclose())

    def current() -> Host:
        if (route := current_route()) is None:
            raise Unavailable("there is no leader")
        if route not in hosts:
            close_all()
            hosts[route] = remote_host(route)
        return hosts[route]

    try:
        yield RepeatingHost(current, patience=0).work
    finally:
        close_all()
        await asyncio.gather(*closing)
