"""A `Worker`, its link and its heartbeat thread, run and stopped as one."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import Any, Final

import anyio

from ...actors.contract.requests import WorkerProfile
from ...actors.contract.service import WorkService
from ...actors.runtime.clock import SystemClock
from ...actors.tasks.task import Task
from ...actors.worker.worker import Worker, with_processes
from ...workflow.errors import Unavailable, first_cause
from ...workflow.size_limits import Limits
from .heartbeat import Opener, run_with_pulse
from .link import RemoteLink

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
        self._work = work
        self._open_for_thread = open_for_thread
        self._link = RemoteLink(work, with_processes(profile, tasks), lease)
        self._worker = Worker(
            tasks, self._link, concurrency=profile.concurrency or 0, clock=SystemClock(), limits=limits
        )
        self._leaves_by = inf
        self._leaving: anyio.CancelScope | None = None

    async def run(self) -> None:
        """Returns after `drain`. Raises Unavailable if it leaves jobs to their leases, and AccessDenied."""
        try:
            async with asyncio.TaskGroup() as group:
                linked = group.create_task(run_with_pulse(self._link, self._worker, self._open_for_thread))
                await self._worker.run()
                # Even an idle link may have an attach under way, which must not arrive after the detach.
                with (
                    self._time_to_leave()
                    if self._link.holdings.due_by
                    else anyio.move_on_after(_LAST_WORDS / 2)
                ):
                    await self._link.settled()
                linked.cancel()
        except ExceptionGroup as faults:
            fault = first_cause(faults)
            raise fault from fault.__cause__
        if left := len(self._link.holdings.due_by):
            raise Unavailable(
                f"the worker stopped without reaching the server; {left:,} job(s) will run again "
                "when their leases end"
            )
        # It holds nothing, so a server that is not told only lists it for a while longer.
        with anyio.move_on_after(_LAST_WORDS), suppress(Unavailable):
            await self._work.detach(self._link.profile.id)

    async def drain(self, timeout: float) -> None:
        """Takes no more jobs, and hands back those that outlast `timeout`. A second call can shorten it."""
        self._leaves_by = min(self._leaves_by, time.monotonic() + timeout + _LAST_WORDS)
        if self._leaving is not None:
            self._leaving.deadline = anyio.current_time() + self._leaves_by - time.monotonic()
        self._link.stop_claiming()
        await self._worker.drain(timeout)

    def _time_to_leave(self) -> anyio.CancelScope:
        self._leaving = anyio.move_on_after(max(self._leaves_by - time.monotonic(), _LAST_WORDS))
        return self._leaving
