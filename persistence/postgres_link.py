"""One connection to PostgreSQL, made when it is needed and made again when it is lost."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import asyncpg  # type: ignore[import-untyped,unused-ignore]

from ..workflow.errors import StoreError
from .postgres_url import Location
from .store import StoreUnavailable

Connection = Any

CALL_SECONDS = 10.0
BULK_SECONDS = 120.0
"""For a checkpoint or a read, which may be large."""
MAINTENANCE_SECONDS = 86_400.0
"""For a migration or a copy, which takes as long as the store is large."""
_CONNECT_SECONDS = 5.0

# SQLSTATEs: connection, standby, idle too long, rollback, resources, lock, shutdown or timeout, I/O.
_PASSING_STATES = ("08", "25006", "25P03", "40", "53", "55P03", "57", "58")
_FAULTS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

END_CONNECTIONS = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = $1 AND datname = current_database() AND pid != pg_backend_pid()
    AND pg_has_role(usesysid, 'USAGE')
    AND (SELECT NOT rolsuper OR rolname = current_user FROM pg_roles WHERE oid = usesysid)
"""
"""Ends the connections of one name that this role may end. Any others end when they have idled too long."""


class Link:
    def __init__(self, location: Location, name: str, **settings: str) -> None:
        self._location = location
        self.name = name
        self._settings = {
            "application_name": name,
            "search_path": f'"{location.schema}"',
            "synchronous_commit": "on",
            "default_transaction_isolation": "read committed",
            "jit": "off",
            **settings,
        }
        self._connection: Connection | None = None
        self._was_connected = False
        self._refusal: str | None = None
        self._turn = asyncio.Lock()
        self.callers = 0

    @asynccontextmanager
    async def use(self, seconds: float) -> AsyncIterator[Connection]:
        """Lends the connection to one caller. However that ends, no transaction is left open."""
        self.callers += 1
        try:
            async with asyncio.timeout(seconds), self._turn:
                connection = await self._connected()
                try:
                    yield connection
                except BaseException:
                    # Ending the connection needs no await, so a cancelled caller can do it too.
                    connection.terminate()
                    raise
        except _FAULTS as error:
            raise self._explain(error) from None
        finally:
            self.callers -= 1

    async def _connected(self) -> Connection:
        if self._refusal:
            raise StoreError(self._refusal)
        if self._connection is not None and not self._connection.is_closed():
            return self._connection
        try:
            connection = await asyncpg.connect(
                self._location.dsn, timeout=_CONNECT_SECONDS, server_settings=self._settings
            )
        except ValueError as error:
            raise StoreError(f"the PostgreSQL URL is wrong: {self._location.safe(str(error))}") from None
        try:
            if self._refusal:
                raise StoreError(self._refusal)
            if self._was_connected:
                # The server may not have noticed that the last one is gone, and would keep its locks.
                await connection.execute(END_CONNECTIONS, self.name)
        except BaseException:
            connection.terminate()
            raise
        self._connection, self._was_connected = connection, True
        return connection

    def _explain(self, error: Exception) -> StoreError:
        name = self._location.name
        cause = self._location.safe(str(error)) or "it did not answer in time"
        state = getattr(error, "sqlstate", None)
        passing = state.startswith(_PASSING_STATES) if state else not isinstance(error, ValueError)
        if passing:
            return StoreUnavailable(f"{name} cannot be used now: {cause}")
        return StoreError(f"{name}: {cause}")

    async def close(self) -> None:
        self._refusal = f"{self._location.name} is closed"
        if self._connection is not None:
            try:
                if not self.callers:
                    with suppress(*_FAULTS):
                        await self._connection.close(timeout=1)
            finally:
                self._connection.terminate()

    def disown(self) -> None:
        """In a forked child, which must leave the parent's socket alone."""
        self._refusal = f"{self._location.name} was opened before a fork: open it again in this process"
        self._turn = asyncio.Lock()
