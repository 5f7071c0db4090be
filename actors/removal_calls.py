"""The calls that read a stored run in several queries, and so could find the half of one being deleted.

A run's row is the first of it to go. So if the row is still there after a read, that read was whole.
"""

from ..workflow.errors import StoreError
from .run_calls import RunCalls
from .views import Event


class RunCallsBesideRemoval(RunCalls):
    __slots__ = ()

    async def history(self, run_id: str, after: int = 0, limit: int = 10_000, wait: float = 0) -> list[Event]:
        events = await super().history(run_id, after, limit, wait)
        await self._check_still_there(run_id)
        return events

    async def retry_run(self, run_id: str) -> None:
        try:
            await super().retry_run(run_id)
        except StoreError:
            await self._check_still_there(run_id)
            raise

    async def _check_still_there(self, run_id: str) -> None:
        if self._hub.retention.removal.has_taken_runs and run_id not in self._hub.supervisors:
            await self._stored_run(run_id)
