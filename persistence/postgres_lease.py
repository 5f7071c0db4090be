"""Leadership of a PostgreSQL store: a lease on the database's clock, which its holder keeps renewing.

The lease makes reads from the leader's memory safe. Writes do not rely on it: each checks the epoch.
"""

import asyncio
import secrets
import time
from contextlib import suppress
from functools import partial

from ..workflow.errors import StoreError
from .postgres_layout import migrate
from .postgres_link import CALL_SECONDS, END_CONNECTIONS, MAINTENANCE_SECONDS, Connection, Link
from .postgres_url import Location
from .store import Deposed, Leadership

_TRUSTED = 0.9
"""The share of a lease that its holder relies on, counted from before it asked."""

# Unlike the monotonic clock, this one goes on while the machine is suspended.
_now = partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic

_FREE = "holder IS NULL OR holder = $1 OR expires_at <= clock_timestamp()"
_EXTEND = "expires_at = clock_timestamp() + make_interval(secs => $2)"


def writer_names(holder: str) -> tuple[str, str]:
    return f"callboard {holder} writer", f"callboard {holder} ahead"


class Lease:
    def __init__(self, location: Location) -> None:
        self.holder = secrets.token_hex(8)
        self._location = location
        self._seconds = location.lease
        # A process frozen in the middle of taking the lease must not keep it locked.
        idle = str(round(max(location.lease, 2) * 1000))
        self.link = Link(location, f"callboard {self.holder} lease", idle_in_transaction_session_timeout=idle)
        self.epoch: int | None = None
        self._trusted_until = 0.0
        self._may_hold = False
        self._renewals: asyncio.Task[None] | None = None
        self._ended = asyncio.Event()

    def is_certain(self) -> bool:
        return self.epoch is not None and _now() < self._trusted_until

    def require(self) -> None:
        if self.epoch is None:
            raise Deposed(f"this process does not lead {self._location.name}")

    async def take(self, address: str | None) -> int | None:
        async with self.link.use(MAINTENANCE_SECONDS) as connection:
            async with asyncio.timeout(CALL_SECONDS + self._seconds):
                if not await self._lock_if_free(connection):
                    return None
            await migrate(connection, self._location)
            async with asyncio.timeout(CALL_SECONDS):
                asked_at, self._may_hold = _now(), True
                epoch: int = await connection.fetchval(
                    f"UPDATE lease SET holder = $1, {_EXTEND}, address = $3, secret = $4,"
                    " epoch = (SELECT epoch FROM progress) RETURNING epoch",
                    *(self.holder, self._seconds, address, secrets.token_urlsafe(32)),
                )
                await connection.execute("COMMIT")
        if self.epoch is None:
            self._ended = asyncio.Event()
            self._renewals = asyncio.create_task(self._keep_renewing(), name="callboard lease")
        self.epoch = epoch
        self._trust(asked_at)
        return epoch

    async def _lock_if_free(self, connection: Connection) -> bool:
        """If so, the old leader is fenced off in a transaction that is left open."""
        await connection.execute("BEGIN")
        free = await connection.fetchrow(
            f"SELECT holder FROM lease WHERE {_FREE} FOR UPDATE SKIP LOCKED", self.holder
        )
        if free is None:
            await connection.execute("ROLLBACK")
            return False
        if free["holder"] not in (None, self.holder):
            # It may be frozen inside a transaction, with rows locked.
            for name in writer_names(free["holder"]):
                await connection.execute(END_CONNECTIONS, name)
        await connection.execute("UPDATE progress SET epoch = epoch + 1, number = 0")
        return True

    def _trust(self, asked_at: float) -> None:
        self._trusted_until = asked_at + self._seconds * _TRUSTED

    async def _keep_renewing(self) -> None:
        pause = self._seconds / 4
        while True:
            await asyncio.sleep(pause)
            try:
                await self._renew()
                pause = self._seconds / 4
            except Deposed:
                return
            except StoreError:
                pause = self._seconds / 20

    async def _renew(self) -> None:
        # A lease that has lapsed is renewed too, so long as nobody else has taken it.
        asked_at = _now()
        await self._update(_EXTEND, self._seconds, max(self._seconds / 2, 2))
        self._trust(asked_at)

    async def publish(self, address: str) -> None:
        self.require()
        await self._update("address = $2", address, CALL_SECONDS)

    async def _update(self, change: str, value: object, seconds: float) -> None:
        async with self.link.use(seconds) as connection:
            status = await connection.execute(
                f"UPDATE lease SET {change} WHERE holder = $1", self.holder, value
            )
        if status != "UPDATE 1":
            self.lose()
            raise Deposed(f"another process has taken over {self._location.name}")

    async def holder_now(self) -> Leadership | None:
        async with self.link.use(CALL_SECONDS) as connection:
            row = await connection.fetchrow(
                "SELECT epoch, address, secret FROM lease"
                " WHERE holder IS NOT NULL AND expires_at > clock_timestamp()"
            )
        return None if row is None else Leadership(*row)

    def lose(self) -> None:
        self.epoch = None
        self._ended.set()
        if self._renewals is not None and self._renewals is not asyncio.current_task():
            self._renewals.cancel()

    async def lost(self) -> None:
        if self.epoch is not None:
            await self._ended.wait()

    async def release(self) -> None:
        """Lets a successor in at once. If the database cannot be told, the lease runs out by itself."""
        self.lose()
        if self._renewals is not None:
            await asyncio.wait([self._renewals])
        if self._may_hold:
            with suppress(StoreError):
                await self._update("holder = $2, address = NULL, secret = NULL", None, 2)
