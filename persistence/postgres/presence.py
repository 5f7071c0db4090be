"""Lets a new leader see which engines are alive before they have called it.

Each engine leaves one named connection idle. Its kernel answers the server's keep-alives however busy the
process is, so the connection is listed for exactly as long as the process and its machine last.
"""

import os
from collections.abc import Collection
from math import ceil
from typing import Any, Final

from ..store import Password
from .connection import CALL_SECONDS, Session
from .hosts import Hosts
from .url import parse

_PREFIX: Final = "callboard "
_LISTED: Final = (
    "SELECT application_name FROM pg_stat_activity"
    " WHERE datname = current_database() AND application_name = ANY($1::text[])"
)


class Presence:
    def __init__(self, url: str, password: Password | None, engine_id: str, silence: float) -> None:
        """The server drops the mark once this machine has not answered for `silence` seconds."""
        self._hosts = Hosts(parse(url), password, must_write=True)
        probe_every = str(ceil(silence / 4))
        self._mark = Session(
            self._hosts,
            _PREFIX + engine_id,
            CALL_SECONDS,
            tcp_keepalives_idle=probe_every,
            tcp_keepalives_interval=probe_every,
            tcp_keepalives_count="3",
            tcp_user_timeout=str(ceil(silence * 1000)),
        )
        # Apart from the mark, because a query that times out ends its connection.
        self._asker = Session(self._hosts, f"{_PREFIX}{engine_id} ask", CALL_SECONDS)

    async def mark(self) -> Any:
        """Gives the connection's socket if it had to be made. Behind a pooler there can be no mark."""
        if self._mark.socket is None and not self._mark.pooled:
            async with self._mark.use(CALL_SECONDS):
                pass
            if self._mark.pooled:
                self._mark.drop()
            return self._mark.socket
        return None

    def withdraw(self) -> None:
        self._mark.drop()

    async def marked(self, engine_ids: Collection[str]) -> set[str]:
        async with self._asker.use(CALL_SECONDS) as connection:
            rows = await connection.fetch(_LISTED, [_PREFIX + id for id in engine_ids])
        return {name.removeprefix(_PREFIX) for (name,) in rows}

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would keep the mark after its parent had died."""
        if (sock := self._mark.socket) is not None:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)

    def close(self) -> None:
        self._mark.drop()
        self._asker.drop()
        self._hosts.close()
