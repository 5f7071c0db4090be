"""The HTTP server to which a leader's listener hands authenticated connections."""

import asyncio
import socket
import ssl
from dataclasses import replace
from typing import Final, Self

from aiohttp import web

from ...actors.contract.service import Host
from ...workflow.size_limits import MIB, Limits
from ..http.app import API_STATE, create_app
from ..http.auth import Credentials
from ..rpc.routes import PEER_ROUTES

_LAST_REPLIES_TIMEOUT: Final = 0.25
_REQUEST_BYTES: Final = 1024 * MIB
"""A call in the leader's own process has no such limit, and a follower's should be no different."""


class PeerServer:
    def __init__(self, runner: web.AppRunner) -> None:
        self._runner = runner

    @classmethod
    async def start(cls, host: Host, token: str, limits: Limits) -> Self:
        limits = replace(limits, request_bytes=max(limits.request_bytes, _REQUEST_BYTES))
        app = create_app(lambda: host, Credentials(worker_token=token), limits=limits, routes=PEER_ROUTES)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_LAST_REPLIES_TIMEOUT)
        await runner.setup()
        return cls(runner)

    async def adopt(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        assert self._runner.server is not None
        await asyncio.get_running_loop().connect_accepted_socket(self._runner.server, sock, ssl=tls)

    def end_waits(self) -> None:
        self._runner.app[API_STATE].stop()

    async def close(self) -> None:
        await self._runner.cleanup()
