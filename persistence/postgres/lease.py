"""Leadership of a PostgreSQL store: a lease on the database's clock, which its holder keeps renewing.

The lease makes reads from the leader's memory safe. Writes do not rely on it: each checks the epoch.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from functools import partial

from ...workflow.errors import StoreError
from ..store import Deposed, Leadership
from .connection import CALL_SECONDS, END_CONNECTIONS, MAINTENANCE_SECONDS, Session
from .hosts import Connection, Hosts
from .layout import migrate

log = logging.getLogger("callboard.journal")

_TRUSTED = 0.9
"""The holder relies on this fraction of the lease, counted from when it sent the request."""

# Unlike the monotonic clock, this one goes on while the machine is suspended.
_now = partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic

_FREE = "holder IS NULL OR holder = $1 OR expires_at <= clock_timestamp()"
_EXTEND = "expires_at = clock_timestamp() + make_interval(secs => $2)"


def writer_name(holder: str) -> str:
    return f"callboard {holder} writer"


class Lease:
    def __init__(self, hosts: Hosts) -> None:
        self.holder = secrets.token_hex(8)
        self._location = hosts.location
        self._seconds = hosts.location.lease
        # A process frozen in the middle of taking the lease must not keep it locked.
        self.session = Session(hosts, f"callboard {self.holder} lease", max(self._seconds, 2))
        self.epoch: int | None = None
        self.committed = (0, 0)
        """The epoch and number of the last batch that this process was told is stored."""
        self._highest_epoch = 0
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
        async with self.session.transaction(MAINTENANCE_SECONDS) as connection:
            async with asyncio.timeout(CALL_SECONDS + self._seconds):
                if not await self._lock_if_free(connection):
                    return None
            await migrate(connection, self._location)
            async with asyncio.timeout(CALL_SECONDS):
                asked_at, self._may_hold = _now(), True
                # A failover may have lost an epoch that this process saw, which must not be used again.
                epoch: int = await connection.fetchval(
                    "WITH next AS"
                    " (UPDATE progress SET epoch = greatest(epoch, $5) + 1, number = 0 RETURNING epoch)"
                    f" UPDATE lease SET holder = $1, {_EXTEND}, address = $3, secret = $4,"
                    " epoch = (SELECT epoch FROM next) RETURNING epoch",
                    *(self.holder, self._seconds, address, secrets.token_urlsafe(32), self._highest_epoch),
                )
                await connection.execute("COMMIT")
        if self.epoch is None:
            self._ended = asyncio.Event()
            self._renewals = asyncio.create_task(self._keep_renewing(), name="callboard lease")
        self.epoch = self._highest_epoch = epoch
        self.committed = (epoch, 0)
        self._trust(asked_at)
        return epoch

    async def _lock_if_free(self, connection: Connection) -> bool:
        """Whether the lease is free. If it is, the old leader cannot commit during this transaction."""
        free = await connection.fetchrow(
            f"SELECT holder FROM lease WHERE {_FREE} FOR UPDATE SKIP LOCKED", self.holder
        )
        if free is None:
            return False
        if free["holder"] not in (None, self.holder):
            # It may be frozen inside a transaction, with rows locked.
            await connection.execute(END_CONNECTIONS, writer_name(free["holder"]))
        # Lock without updating: an older format's published tables refuse updates until migrated.
        await connection.execute("SELECT FROM progress FOR UPDATE")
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
        committed = self.committed
        async with self.session.use(seconds) as connection:
            stored = await connection.fetchval(
                f"UPDATE lease SET {change} WHERE holder = $1"
                " RETURNING (SELECT (epoch, number) FROM progress)",
                *(self.holder, value),
            )
        self.require_intact(stored, committed)

    def require_intact(self, stored: tuple[int, int] | None, committed: tuple[int, int]) -> None:
        """`stored` is the database's last batch, read after `committed`, or None if the lease is not ours."""
        if stored is None:
            self.lose()
            raise Deposed(f"another process has taken over {self._location.name}")
        if stored < committed:
            problem = (
                f"{self._location.name} has lost commits that it had confirmed, as when an asynchronous"
                f" standby is promoted: it has (epoch, batch) {stored}, not {committed}"
            )
            if self.epoch is not None:
                log.error("%s. Work goes on from what is stored", problem)
            self.lose()
            raise Deposed(problem)

    async def holder_now(self) -> Leadership | None:
        async with self.session.use(CALL_SECONDS) as connection:
            row = await connection.fetchrow(
                "SELECT epoch, address, secret FROM lease"
                " WHERE holder IS NOT NULL AND expires_at > clock_timestamp()"
            )
        if row is None:
            return None
        self._highest_epoch = max(self._highest_epoch, row["epoch"])
        return Leadership(*row)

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
