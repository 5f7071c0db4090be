"""Finds the host of a URL that takes writes, and learns whether a pooler stands in front of it."""

import asyncio
import ssl
from typing import Any

import asyncpg  # type: ignore[import-untyped,unused-ignore]

from ...workflow.errors import StoreError
from ..store import Password, StoreUnavailable
from .password import NoPassword, Passwords
from .url import Location, Server

Connection = Any

FAULTS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)

# SQLSTATEs: connection, standby, idle too long, rollback, resources, lock, shutdown or timeout, I/O.
_TRANSIENT_STATES = ("08", "25006", "25P03", "40", "53", "55P03", "57", "58")


class _ReadOnly(Exception):
    pass


def is_transient(error: Exception) -> bool:
    state = getattr(error, "sqlstate", None)
    return (
        bool(state.startswith(_TRANSIENT_STATES)) if state else not isinstance(error, ValueError | NoPassword)
    )


def cause_of(error: Exception) -> str:
    return str(error) or "it did not answer in time"


class Hosts:
    """Shared by a store's connections, so each tries the host that last worked first."""

    def __init__(self, location: Location, password: Password | None, *, must_write: bool) -> None:
        self.location = location
        self._passwords = Passwords(password, in_url=location.has_password)
        self._must_write = must_write
        self._order = list(location.hosts)
        self._pooled = set(location.hosts if location.pooled else ())
        self._has_connected = False

    async def connect(self) -> tuple[Connection, bool]:
        """Also says whether the connection goes through a pooler."""
        faults: dict[Server, Exception] = {}
        for host in list(self._order):
            try:
                return await self._connect_to(host, must_write=True)
            except (*FAULTS, ValueError, NoPassword, _ReadOnly) as error:
                faults[host] = error
        for host, fault in faults.items():
            if isinstance(fault, _ReadOnly) and not self._must_write:
                return await self._connect_to(host, must_write=False)
        raise self._explain(faults) from None

    async def _connect_to(self, host: Server, *, must_write: bool) -> tuple[Connection, bool]:
        try:
            connection = await self._log_in(host, must_write)
            connection = connection or await self._log_in(host, must_write)
        except BaseException:
            # Also when cancelled, or a caller with a short timeout would try the same silent host for ever.
            self._order.sort(key=host.__eq__)
            raise
        self._order.sort(key=host.__ne__)
        self._has_connected = True
        return connection, host in self._pooled

    async def _log_in(self, host: Server, must_write: bool) -> Connection | None:
        """None if the host has turned out to be a pooler, for which the driver must be set up differently."""
        pooled = host in self._pooled
        async with self._passwords.for_one_log_in() as password:
            deadline = asyncio.get_running_loop().time() + self.location.connect_timeout
            connection = await asyncpg.connect(
                host.dsn,
                password=password,
                ssl=self.location.system_roots or None,
                timeout=self.location.connect_timeout,
                # A pooler refuses most other settings here, or drops them without a word.
                server_settings={"application_name": "callboard"},
                statement_cache_size=0 if pooled else 100,
            )
        try:
            # A pooler can accept a log-in by itself, so only a query shows that its server answers.
            async with asyncio.timeout_at(deadline):
                await self._probe(connection, host, must_write)
        except BaseException:
            connection.terminate()
            raise
        if pooled == (host in self._pooled):
            return connection
        connection.terminate()
        return None

    async def _probe(self, connection: Connection, host: Server, must_write: bool) -> None:
        # A pooler greets its client with a process id of its own making.
        greeted_as = connection.get_server_pid()
        if host not in self._pooled and await _holds(connection, f"pg_backend_pid() != {greeted_as}"):
            self._pooled.add(host)
        if must_write and await _holds(connection, "current_setting('transaction_read_only')::bool"):
            raise _ReadOnly(
                "it is read-only, as a standby or by default_transaction_read_only: name the primary"
            )

    def _explain(self, faults: dict[Server, Exception]) -> StoreError:
        location = self.location
        causes = []
        for host, fault in faults.items():
            cause = cause_of(fault)
            if isinstance(fault, ssl.SSLCertVerificationError):
                cause += f". {location.why_verified}: name the authority that signed it with sslrootcert="
            elif isinstance(fault, ValueError):
                cause = f"the PostgreSQL URL is wrong: {cause}"
            causes.append(f"{host.name}: {cause}" if len(faults) > 1 else cause)
        text = location.safe("; ".join(causes))
        # Once a log-in has worked, a refusal is taken as temporary: a rotated password, or a failover.
        if self._has_connected or any(map(is_transient, faults.values())):
            return StoreUnavailable(f"{location.name} cannot be used now: {text}")
        return StoreError(f"{location.name}: {text}")

    def close(self) -> None:
        self._passwords.close()


async def _holds(connection: Connection, condition: str) -> bool:
    """Asks without a prepared statement, which a pooler might leave behind for another client."""
    return bool(await connection.execute(f"SELECT WHERE {condition}") == "SELECT 1")
