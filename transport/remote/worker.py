"""A `Worker`, its link and its heartbeat thread, run and stopped as one."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, Final

import anyio

from ...actors.clock import SystemClock
from ...actors.requests import WorkerProfile
from ...actors.service import WorkService
from ...actors.task import Task
from ...actors.worker import Worker
from ...workflow.errors import Unavailable
from ...workflow.limits import Limits
from .link import RemoteLink
from .pulse import Opener, Pulse

_LAST_WORDS: Final = 2.0
"""Seconds past the drain's end for which outcomes are still offered to a server that does not answer."""


class LinkedWorker:
    """Create it on the loop. `work` should repeat its calls; `open_for_thread` gives one that need not."""

    def __init__(
        self,
        tasks: Mapping[str, Task[..., Any]],
        profile: WorkerProfile,
        work: WorkService,
        open_for_thread: Opener,
        *,
        limits: Limits,
        lease: float = 30,
    ) -> None:
        self._id = profile.id
        self._work = work
        self.link = link = RemoteLink(work, profile, lease)
        self._worker = worker = Worker(
            tasks, link, concurrency=profile.concurrency or 0, clock=SystemClock(), limits=limits
        )
        self._pulse = Pulse(
            open_for_thread,
            profile.id,
            link.holdings,
            lease,
            overdue_blocker=worker.overdue_blocker,
            revoke=partial(link.revoke, worker),
            thawed=link.resynchronise,
        )
        self._leaves_by = inf
        self._leaving: anyio.CancelScope | None = None

    async def run(self) -> None:
        """Returns after `drain`. Raises Unavailable if it leaves jobs to their leases, and AccessDenied."""
        try:
            async with asyncio.TaskGroup() as group:
                helpers = [
                    group.create_task(self.link.run(self._worker, self._pulse.beat_soon)),
                    group.create_task(self._pulse.run()),
                ]
                await self._worker.run()
                with self._time_to_leave():
                    if self.link.holdings.due_by:
                        await self.link.settled()
                for helper in helpers:
                    helper.cancel()
        except ExceptionGroup as group_of_faults:
            fault: Exception = group_of_faults
            while isinstance(fault, ExceptionGroup):
                fault = fault.exceptions[0]
            raise fault from fault.__cause__
        if left := len(self.link.holdings.due_by):
            raise Unavailable(
                f"the worker stopped without reaching the server; {left:,} job(s) will run again "
                "when their leases end"
            )
        # It holds nothing, so a server that is not told only lists it for a while longer.
        with anyio.move_on_after(_LAST_WORDS), suppress(Unavailable):
            await self._work.detach(self._id)

    async def drain(self, timeout: float) -> None:
        """Takes no more jobs, and hands back those that outlast `timeout`. A second call can shorten it."""
        self._leaves_by = min(self._leaves_by, time.monotonic() + timeout + _LAST_WORDS)
        if self._leaving is not None:
            self._leaving.deadline = anyio.current_time() + self._leaves_by - time.monotonic()
        self.link.stop_claiming()
        await self._worker.drain(timeout)

    def _time_to_leave(self) -> anyio.CancelScope:
        self._leaving = anyio.move_on_after(max(self._leaves_by - time.monotonic(), _LAST_WORDS))
        return self._leaving
