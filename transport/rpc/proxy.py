"""A `Host` at the other end of a connection."""

from collections.abc import Awaitable, Sequence
from typing import Any, cast

from ...actors.contract.delivery import Delivery
from ...actors.contract.requests import WorkerProfile
from ...actors.contract.service import DEFAULT_TENANT, Service, WorkService
from ...workflow.errors import Unavailable
from ...workflow.state.outcome import Outcome
from ..worker.context_cache import ContextCache
from ..worker.courier import Courier
from .connection import Connection
from .protocol import COURIER, SERVICE, WORK, Operation, with_methods


@with_methods(SERVICE)
class _RemoteService:
    __slots__ = ("_connection", "_envelope")

    def __init__(self, connection: Connection, envelope: dict[str, Any]) -> None:
        self._connection = connection
        self._envelope = envelope

    def _call(self, operation: Operation, arguments: dict[str, Any]) -> Awaitable[Any]:
        return self._connection.call(operation, arguments, self._envelope)


@with_methods(WORK | COURIER)
class _RemoteWork:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._contexts = ContextCache(cast(WorkService, self))

    def _call(self, operation: Operation, arguments: dict[str, Any]) -> Awaitable[Any]:
        return self._connection.call(operation, arguments, {})

    async def claim(
        self,
        worker: str | WorkerProfile,
        max_jobs: int,
        lease: float,
        wait: float,
        outcomes: Sequence[Outcome] = (),
    ) -> list[Delivery]:
        try:
            copies = self._contexts.latest_copies()
            haul = await cast(Courier, self).collect(worker, max_jobs, lease, wait, outcomes, copies)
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

    def service(
        self, tenant: str = DEFAULT_TENANT, call_id: str | None = None, repeated: bool = False
    ) -> Service:
        envelope: dict[str, Any] = {} if call_id is None else {"id": call_id, "repeated": repeated}
        if self.connection.endpoint.role == "peer":
            envelope["tenant"] = tenant
        return cast(Service, _RemoteService(self.connection, envelope))

    def problem(self) -> str | None:
        return self.connection.problem()
