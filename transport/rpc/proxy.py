"""A `Host` at the other end of a connection."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, cast

from ...actors.contract.delivery import Delivery
from ...actors.contract.service import DEFAULT_TENANT, Service, WorkService
from ...workflow.errors import Unavailable
from ..blobs.client import RemoteBlobs
from ..worker.context_cache import ContextCache
from ..worker.courier import Courier
from .connection import Connection
from .protocol import COURIER, SERVICE, WORK, Operation, with_methods


@with_methods(SERVICE)
@dataclass(slots=True)
class _RemoteService:
    _connection: Connection
    _envelope: dict[str, Any]

    def _call(self, operation: Operation, arguments: dict[str, Any]) -> Awaitable[Any]:
        return self._connection.call(operation, arguments, self._envelope)


@with_methods(WORK | COURIER)
class _RemoteWork:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._contexts = ContextCache(cast(WorkService, self))

    def _call(self, operation: Operation, arguments: dict[str, Any]) -> Awaitable[Any]:
        return self._connection.call(operation, arguments, {})

    async def claim(self, *values: Any, **keywords: Any) -> list[Delivery]:
        """Crosses the network as `collect`, which takes the same arguments and the contexts held here."""
        try:
            copies = keywords["copies"] = self._contexts.latest_copies()
            haul = await cast(Courier, self).collect(*values, **keywords)
            self._contexts.catch_up(copies, haul.changes)
            return await self._contexts.unpack(haul.parcels)
        except Unavailable:
            # The server may come back from a backup, in which the same runs went another way.
            self._contexts.forget()
            raise


class RemoteHost:
    """Implements `Host`, with one try for each call. Wrap it in `RepeatingHost`, which resumes waits.

    Unless the connection is a peer's, its token decides the tenant.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.work = cast(WorkService, _RemoteWork(connection))
        self.blobs = RemoteBlobs(connection)

    def service(
        self, tenant: str = DEFAULT_TENANT, call_id: str | None = None, repeated: bool = False
    ) -> Service:
        envelope: dict[str, Any] = {} if call_id is None else {"id": call_id, "repeated": repeated}
        if self.connection.endpoint.role == "peer":
            envelope["tenant"] = tenant
        return cast(Service, _RemoteService(self.connection, envelope))

    def problem(self) -> str | None:
        return self.connection.problem()
