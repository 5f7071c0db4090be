"""The connections that carry large values, so that one never holds up a commit or a read."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..postgres.connection import BULK_SECONDS, CALL_SECONDS, Session
from ..postgres.hosts import Hosts
from .place import Home
from .table import ChunkTable

_MAY_IDENTIFY = "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')"
_CLUSTER = "SELECT system_identifier FROM pg_control_system()"
_TABLE = "SELECT (oid, 'progress'::regclass::oid)::text FROM pg_database WHERE datname = current_database()"


class BlobSessions:
    """Each is connected only when it is first used."""

    def __init__(self, hosts: Hosts, holder: str) -> None:
        self.sessions = [
            Session(hosts, f"callboard {holder} blobs {number}", BULK_SECONDS, enable_seqscan="off")
            for number in range(3)
        ]

    async def home(self) -> Home:
        async with self.sessions[0].use(CALL_SECONDS) as connection:
            cluster = await connection.fetchval(_MAY_IDENTIFY) and await connection.fetchval(_CLUSTER)
            identity = f"{cluster} {await connection.fetchval(_TABLE)}"
        return Home(identity, ChunkTable(*[partial(_execute, session) for session in self.sessions]))


async def _execute(session: Session, statement: str, values: Sequence[Any]) -> Any:
    async with session.use(BULK_SECONDS) as connection:
        return await connection.fetchval(statement, *values)
