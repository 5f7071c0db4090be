"""Renews a worker's leases from a separate thread, so that a handler which blocks the loop loses none."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from math import inf
from typing import Final, TypeAlias

from ...actors.contract.service import Heartbeat, WorkService
from ...actors.telemetry.logs import logger
from ...actors.worker.thread_pool import start_thread
from ...actors.worker.worker import Worker
from ...workflow.errors import CallboardError
from ...workflow.state.outcome import Outcome
from .held_jobs import batches
from .link import RemoteLink

Opener: TypeAlias = Callable[[], AbstractAsyncContextManager[WorkService]]
"""Called in the thread, and gives a service that can be used on that thread's loop."""

_BEATS_PER_LEASE: Final = 6
_LONGEST_TICK: Final = 0.25
_STALLED_AFTER_TICKS: Final = 4


async def run_with_heartbeat(link: RemoteLink, worker: Worker, opener: Opener) -> None:
    """Runs the link, and renews its leases, until it is cancelled."""
    heartbeat = _HeartbeatThread(link, worker, opener)
    async with asyncio.TaskGroup() as group:
        group.create_task(link.run(worker, heartbeat.beat_soon))
        group.create_task(heartbeat.run())


class _HeartbeatThread:
    def __init__(self, link: RemoteLink, worker: Worker, opener: Opener) -> None:
        self._link = link
        self._worker = worker
        self._opener = opener
        self._held = link.held
        self._lease = link.lease
        self._main = asyncio.get_running_loop()
        self._tick = min(_LONGEST_TICK, link.lease / _BEATS_PER_LEASE / 2)
        self._next_beat_at = 0.0
        self._hurried = False
        self._answered = threading.Event()
        self._answered.set()
        self._ticks_unanswered = 0
        self._reconciled = False
        self._timed_out: Outcome | None = None

    def beat_soon(self) -> None:
        self._hurried = True

    async def run(self) -> None:
        """Until it is cancelled, or the thread fails."""
        stop, ended = Future[None](), self._main.create_future()

        def live() -> None:
            fault = None
            try:
                # The thread makes its own loop, because under gevent a loop belongs to its maker.
                asyncio.run(self._live(stop))
            except Exception as error:
                fault = error
            self._on_main(lambda: None if ended.done() else ended.set_result(fault))

        start_thread(live, "callboard-heartbeat")
        try:
            if (fault := await asyncio.shield(ended)) is not None:
                raise fault
        finally:
            if stop.set_running_or_notify_cancel():
                stop.set_result(None)
            await ended

    def _on_main(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._main.call_soon_threadsafe(callback)

    async def _live(self, stop: Future[None]) -> None:
        async with self._opener() as work, asyncio.TaskGroup() as group:
            duties = [group.create_task(self._repeat(duty, work)) for duty in (self._beat, self._watch_loop)]
            await asyncio.wrap_future(stop)
            for duty in duties:
                duty.cancel()

    async def _repeat(self, duty: Callable[[WorkService], Awaitable[None]], work: WorkService) -> None:
        while True:
            await asyncio.sleep(self._tick)
            try:
                # A connection that has gone dead must be given up while there is time to use another.
                async with asyncio.timeout(max(self._lease / 3, 1)):
                    await duty(work)
            except (CallboardError, TimeoutError) as error:
                logger.debug("A heartbeat failed: %r", error)

    async def _beat(self, work: WorkService) -> None:
        now = time.monotonic()
        if now < self._next_beat_at and not self._hurried:
            return
        self._hurried, self._next_beat_at = False, now
        # If a handler blocks the loop past its timeout, the loop may never recover. Let overdue jobs go.
        hung_at = now if self._ticks_unanswered and self._worker.overdue_blocker() is not None else -inf
        keys = [key for key, due_by in self._held.due_by.copy().items() if due_by > hung_at]
        keys += self._held.stragglers.copy().difference(keys)
        if hung_at == now and self._timed_out is not None:  # Reported, but still counted in its limits.
            keys.append((self._timed_out.job_id, self._timed_out.token))
        for batch in batches(keys, len):
            standings = await work.heartbeat([Heartbeat(*key) for key in batch], self._lease)
            if gone := [key for key, standing in zip(batch, standings, strict=True) if standing != "held"]:
                self._on_main(partial(self._link.revoke, self._worker, gone))
        self._next_beat_at = now + self._lease / _BEATS_PER_LEASE

    async def _watch_loop(self, work: WorkService) -> None:
        if self._answered.is_set():
            self._answered.clear()
            self._ticks_unanswered, self._reconciled = 0, False
            return self._on_main(self._answered.set)
        self._ticks_unanswered += 1
        blocker = self._worker.overdue_blocker()
        if not self._reconciled and (blocker is not None or self._ticks_unanswered >= _STALLED_AFTER_TICKS):
            # End the long poll, or it would claim jobs that the blocked loop cannot start.
            try:
                await work.reconcile(self._link.profile.id, self._held.freeze())
            finally:
                self._held.frozen = False
                self._on_main(self._link.resynchronise)
            self._reconciled = True
        if blocker is not None and blocker != self._timed_out:
            await work.report([blocker])
            self._timed_out = blocker
