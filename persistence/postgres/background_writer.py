"""Writes the start of the next checkpoint on a connection of its own, so that no commit waits for it.

Whatever fails here is left to the checkpoint, which will report the cause.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from ...workflow.errors import StoreError
from ..sql.background_writes import HeadStart
from ..store import Batch, Put
from . import rows
from .connection import CALL_SECONDS, END_CONNECTIONS, Session
from .hosts import Connection

# Every write to the tables passes through this row. So a put that was held up on its way, by a leader that
# has given up on it or been replaced, cannot land on newer rows. Nor can one land on a promoted standby that
# never had its batch.
_FENCE = """
UPDATE last_put SET epoch = $1, number = $2
WHERE (epoch, number) <= ($1, $2) AND (SELECT epoch = $1 AND number >= $2 FROM progress)
    AND (SELECT holder = $3 FROM lease)
RETURNING pg_postmaster_start_time()
"""


class Ahead:
    def __init__(self, link: Session, holder: str) -> None:
        self.link = link
        self._holder = holder
        self._servers: set[datetime] = set()
        """Those that have taken puts since the last checkpoint, each known by when it started."""
        self._head_start = HeadStart()
        self._task: asyncio.Task[None] | None = None
        self._may_hold_the_fence = False

    @contextmanager
    def after(self, batch: Batch) -> Iterator[None]:
        """Around a commit. If that lands, what the batch offers is put, unless earlier puts are under way."""
        busy = self._task is not None and not self._task.done()
        if busy or self._head_start.failed or not self._head_start.rest_of(batch.ahead):
            yield
            return
        landed = asyncio.Event()
        self._task = asyncio.create_task(self._put(batch, landed))
        try:
            yield
        except BaseException:
            self._task.cancel()
            raise
        landed.set()

    async def _put(self, batch: Batch, landed: asyncio.Event) -> None:
        try:
            for puts in self._head_start.statements(batch.ahead):
                # The first is made while the batch is on its way, when the loop has little else to do.
                statement, values = rows.put_if(puts, _FENCE, batch.epoch, batch.number, self._holder)
                await landed.wait()
                self._may_hold_the_fence = True
                async with self.link.use(CALL_SECONDS + sum(map(len, puts.values())) / 1e6) as connection:
                    server = await connection.fetchval(statement, *values)
                self._may_hold_the_fence = False
                if server is None:
                    return
                self._servers.add(server)
        except StoreError:
            self._head_start.failed = True

    async def finish(self, *, cancel: bool = False) -> None:
        if self._task is not None:
            if cancel:
                self._task.cancel()
            await asyncio.wait([self._task])
            self._task = None

    async def hand_over(self, connection: Connection, batch: Batch, puts: Sequence[Put]) -> Sequence[Put]:
        """In a checkpoint's transaction, after `finish`. Gives the puts that are left for it."""
        if self._may_hold_the_fence:
            await connection.execute(END_CONNECTIONS, self.link.name)
            self._may_hold_the_fence = False
        server = await connection.fetchval(_FENCE, batch.epoch, batch.number, self._holder)
        rest = self._head_start.for_checkpoint(puts)
        others, self._servers = self._servers - {server}, set()
        # A promoted standby may have every batch and still lack puts, whose entries are about to go.
        return puts if others else rest
