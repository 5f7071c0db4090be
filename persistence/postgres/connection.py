"""One connection to PostgreSQL, made when it is needed and made again when it is lost.

A direct connection is given its settings once. Behind a pooler any transaction may run in another session,
which other programs share. There every use is a transaction that makes its own settings and leaves none.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from ...workflow.errors import StoreError
from ..store import StoreUnavailable
from .hosts import FAULTS, Connection, Hosts, cause_of, is_transient

CALL_SECONDS = 10.0
BULK_SECONDS = 120.0
"""For a checkpoint or a read, which may be large."""
MAINTENANCE_SECONDS = 86_400.0
"""For a migration or a copy, which takes as long as the store is large."""

_FIRST_IN_VERSION = {"tcp_user_timeout": 12, "idle_session_timeout": 14, "transaction_timeout": 17}

END_CONNECTIONS = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = $1 AND datname = current_database() AND pid != pg_backend_pid()
    AND pg_has_role(usesysid, 'USAGE')
    AND (SELECT NOT rolsuper OR rolname = current_user FROM pg_roles WHERE oid = usesysid)
"""
"""Ends the connections of one name that this role may end. Any others end when they have idled too long."""


class Session:
    def __init__(self, hosts: Hosts, name: str, idle_seconds: float, **settings: str) -> None:
        """The server ends a transaction that idles for `idle_seconds`, so a frozen process keeps no lock."""
        self._hosts = hosts
        self._location = hosts.location
        self.name = name
        self._settings = {
            "application_name": f"'{name}'",
            # Unless it is named, the schema of temporary tables comes first.
            "search_path": f'"{self._location.schema}", pg_temp',
            "synchronous_commit": "on",
            "client_min_messages": "warning",
            "default_transaction_isolation": "'read committed'",
            "jit": "off",
            # Each call has a time limit of its own, which suits its size.
            "statement_timeout": "0",
            "lock_timeout": "0",
            "transaction_timeout": "0",
            "idle_session_timeout": "0",
            "idle_in_transaction_session_timeout": str(round(idle_seconds * 1000)),
            **settings,
        }
        self._connection: Connection | None = None
        self._in_each_transaction = ""
        self._unreplicated = False
        self._was_connected = False
        self._refusal: str | None = None
        self._lock = asyncio.Lock()
        self.callers = 0

    @property
    def pooled(self) -> bool:
        return bool(self._in_each_transaction)

    @property
    def socket(self) -> Any:
        """None unless it is connected."""
        if self._connection is None or self._connection.is_closed():
            return None
        return self._connection._transport.get_extra_info("socket")

    def drop(self) -> None:
        """The next use connects again."""
        if self._connection is not None:
            self._connection.terminate()

    def transaction(
        self, seconds: float, isolation: str = "READ COMMITTED", **settings: str
    ) -> AbstractAsyncContextManager[Connection]:
        """Like `use`, inside a transaction. It commits when the block ends, unless the block already has."""
        return self.use(seconds, isolation, _assignments("LOCAL", settings))

    @asynccontextmanager
    async def use(self, seconds: float, isolation: str = "", first: str = "") -> AsyncIterator[Connection]:
        """Lends the connection to one caller. However that ends, no transaction is left open.

        What the caller wrote is durable only once the block has ended without an error.
        """
        self.callers += 1
        try:
            async with asyncio.timeout(seconds), self._lock:
                connection = await self._connected()
                try:
                    if isolation or self._in_each_transaction:
                        begin = f"BEGIN ISOLATION LEVEL {isolation or 'READ COMMITTED'}"
                        await connection.execute(f"{begin}; {self._in_each_transaction}{first}")
                    yield connection
                    if connection.is_closed():
                        raise ConnectionError("the connection was lost")
                    if connection.is_in_transaction():
                        await connection.execute("COMMIT")
                    if self._unreplicated:
                        raise ConnectionError("the wait for the synchronous standby was cancelled")
                except BaseException:
                    # Ending the connection needs no await, so a cancelled caller can do it too.
                    connection.terminate()
                    raise
        except FAULTS as error:
            raise self._explain(error) from None
        finally:
            self.callers -= 1

    async def _connected(self) -> Connection:
        if self._refusal:
            raise StoreError(self._refusal)
        if self._connection is not None and not self._connection.is_closed():
            return self._connection
        connection, pooled = await self._hosts.connect()
        try:
            if self._refusal:
                raise StoreError(self._refusal)
            version = connection.get_server_version().major
            known = {k: v for k, v in self._settings.items() if _FIRST_IN_VERSION.get(k, 0) <= version}
            self._in_each_transaction = _assignments("LOCAL", known) if pooled else ""
            if pooled:
                # When the driver first meets a type, it reads `jit` and then sets it for the whole session.
                # With ours in force, that would leave our value to the next client.
                del known["jit"]
                await connection.execute(f"BEGIN; {_assignments('LOCAL', known)}")
                await connection.execute("SELECT $1::int8[], $2::float8[], $3::text[]", [], [], [])
            else:
                await connection.execute(_assignments("SESSION", known))
            if self._was_connected:
                # The server may not have noticed that the last one is gone, and would keep its locks.
                await connection.execute(END_CONNECTIONS, self.name)
            if pooled:
                await connection.execute("COMMIT")
            connection.add_log_listener(self._notice)
        except BaseException:
            connection.terminate()
            raise
        self._connection, self._was_connected, self._unreplicated = connection, True, False
        return connection

    def _notice(self, connection: Connection, message: Any) -> None:
        # A commit whose wait for the standby is cancelled still succeeds, and only a warning says so. Its
        # text depends on the server's language, but the name of the function that sent it does not.
        if connection is self._connection and message.server_source_function == "SyncRepWaitForLSN":
            self._unreplicated = True

    def _explain(self, error: Exception) -> StoreError:
        name, cause = self._location.name, self._location.safe(cause_of(error))
        if is_transient(error):
            return StoreUnavailable(f"{name} cannot be used now: {cause}")
        return StoreError(f"{name}: {cause}")

    async def close(self) -> None:
        self._refusal = f"{self._location.name} is closed"
        if self._connection is not None:
            try:
                if not self.callers:
                    with suppress(*FAULTS):
                        await self._connection.close(timeout=1)
            finally:
                self._connection.terminate()

    def disown(self) -> None:
        """In a forked child, which must leave the parent's socket alone."""
        self._refusal = f"{self._location.name} was opened before a fork: open it again in this process"
        self._lock = asyncio.Lock()


def _assignments(scope: str, settings: dict[str, str]) -> str:
    return "".join(f"SET {scope} {name} = {value};" for name, value in settings.items())
