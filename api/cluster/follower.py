"""A follower's connection to one epoch's leader."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Final, Self

import anyio

from ..actors.leader.options import LeaderOptions
from ..persistence.store import Leadership
from ..transport.peers.address import Address, probe_peer
from ..transport.peers.handshake import HEIR, GivingWay, Hello, LeaderRoute, Purpose, say_goodbye
from ..transport.peers.loading import load
from ..workflow.errors import Unavailable
from .forks import disowned_in_children
from .store_location import StoreLocation

if TYPE_CHECKING:
    from ..transport.rpc.proxy import RemoteHost

log = logging.getLogger("callboard.engine")

# Short, because this process cannot stand for election while it waits for a frozen leader.
_CONNECT_TIMEOUT: Final = 1.0
_GREETING_TIMEOUT: Final = 3.0

_WHERE_IT_LISTENS: Final = (
    " (check the address that its Peers advertise, or set where it listens with --peer-listen: by default"
    " that is its address towards the database, which behind a local pooler or proxy is loopback)"
)


class Follower:
    def __init__(self, epoch: int, route: LeaderRoute, sock: socket.socket, host: "RemoteHost") -> None:
        self.epoch = epoch
        self.route = route
        self.host = host
        self._sock = sock
        self.has_heir = False
        """Whether a process that is preferred as leader follows too."""
        self.gone = asyncio.create_task(self._watch(), name="callboard.follower")
        """Is done when the leader has closed its end, or has died."""

    @classmethod
    async def connect(
        cls, location: StoreLocation, leadership: Leadership, options: LeaderOptions, preferred: bool
    ) -> Self:
        """Raises Unavailable, which says why this leader cannot be followed."""
        assert leadership.address is not None
        purpose = Purpose.FOLLOW_AS_HEIR if preferred else Purpose.FOLLOW
        hello = Hello(purpose, options.retention or inf, location.silence, location.engine_id.encode())
        if options.passive:
            hello = hello._replace(purpose=Purpose.FOLLOW_PASSIVELY, retention=inf)
        place = ""
        try:
            route = LeaderRoute(Address.parse(leadership.address), location.folder, leadership.secret)
            place = f" at {route.address}"
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                sock = await route.open(hello)
        except GivingWay:
            raise Unavailable("the leader is stepping down") from None
        except OSError as error:
            advice = _WHERE_IT_LISTENS if location.networked else ""
            raise Unavailable(f"cannot reach the leader{place}: {_cause(error)}{advice}") from None
        try:
            probe_peer(sock, location.silence)
            if location.certificate is not None and not route.address.fingerprint:
                raise Unavailable(f"the leader{place} does not use TLS, and this process is set to")
            await load("client")
        except BaseException:
            say_goodbye(sock)
            sock.close()
            raise
        from ..transport.peers.client import remote_host

        follower = cls(leadership.epoch, route, sock, remote_host(route))
        try:
            with anyio.move_on_after(_GREETING_TIMEOUT):
                theirs = (await follower.host.connection.greet()).limits
                ours = replace(options.limits, request_bytes=theirs.request_bytes)
                if theirs != ours and not options.passive:
                    log.warning("The leader has other limits than this process, and both apply: %r", theirs)
                return follower
            raise Unavailable(f"the leader{place} does not answer")
        except BaseException:
            await follower.close()
            raise

    async def _watch(self) -> None:
        # A forked child's copy would keep the line open after this process had died.
        with suppress(OSError), disowned_in_children(self._sock.close):
            while news := await asyncio.get_running_loop().sock_recv(self._sock, 64):
                self.has_heir = news.endswith(HEIR)

    async def close(self, for_good: bool = False) -> None:
        """Calls that are under way fail, and so are repeated on the next leader."""
        with anyio.CancelScope(shield=True):
            self.gone.cancel()
            await asyncio.wait([self.gone])
            if not for_good:
                say_goodbye(self._sock)
            self._sock.close()
            await self.host.connection.aclose()


def _cause(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return os.strerror(error.errno) if (error.errno or 0) > 0 and error.errno else str(error)
