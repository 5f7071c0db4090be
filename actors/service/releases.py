"""The calls by which an app's processes say that they are live."""

from ..contract.requests import AppProcess
from .workers import LocalWorkService


class ReleaseCalls(LocalWorkService):
    """Completes `WorkService`."""

    async def join(self, process: AppProcess) -> None:
        await self._hub.journal.admit()
        self._hub.releases.join(process)
        await self._stored()

    async def renew(self, process_id: str) -> bool:
        return self._hub.releases.renew(process_id)

    async def leave(self, process_id: str) -> None:
        await self._hub.journal.admit()
        self._hub.releases.leave(process_id)
        await self._stored()

    async def detach(self, worker_id: str, died: bool = False) -> None:
        await super().detach(worker_id, died)
        await self.leave(worker_id)

    async def _stored(self) -> None:
        self._hub.drain()
        self._hub.journal.wake()
        await self._hub.journal.flushed()
