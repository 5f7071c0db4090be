"""A running attempt's state, and how its handler's calls reach the worker's link."""

import asyncio
import contextlib
import math
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, InvalidStateError
from contextvars import copy_context
from typing import Any

from ...workflow.errors import OutcomeUnknown, Unavailable
from ...workflow.size_limits import Limits
from ...workflow.state.outcome import Outcome
from ...workflow.values.codec import Json
from ..contract.delivery import Delivery, Link
from ..contract.requests import NewJob
from ..tasks.task import Task
from ..telemetry.tracing import AttemptSpan, current
from . import forking
from .context import uncancellable_future


class LinkBridge:
    """Carries handlers' calls, from any thread, to the link on its loop. Create it on the loop."""

    def __init__(self, link: Link, limits: Limits) -> None:
        self.link = link
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self.variables = copy_context()
        """Each attempt, and each call on the link, gets a copy, so that none sees what another set."""
        if (sniffio := sys.modules.get("sniffio")) is not None:
            # Left set, this would tell libraries in a handler's thread that a loop is running there.
            self.variables.run(sniffio.current_async_library_cvar.set, None)
        self.calls: set[asyncio.Task[None]] = set()
        self._guard = threading.Lock()
        self._unanswered: set[Future[list[str]]] = set()
        self._closed = False

    def enqueue(self, tenant: str, jobs: list[NewJob]) -> Future[list[str]]:
        answer: Future[list[str]] = uncancellable_future()
        with self._guard:
            if self._closed:
                raise Unavailable("the job was not enqueued, because the worker has stopped")
            self._unanswered.add(answer)
            self.loop.call_soon_threadsafe(self._begin, tenant, jobs, answer, context=self.variables.copy())
        return answer

    def close(self) -> None:
        with self._guard:
            self._closed = True
        for call in self.calls:
            call.cancel()
        while self._unanswered:
            unknown = OutcomeUnknown("the worker stopped before the job was known to be enqueued")
            self._unanswered.pop().set_exception(unknown)

    def _begin(self, tenant: str, jobs: list[NewJob], answer: Future[list[str]]) -> None:
        if not self._closed:
            keep(self.calls, self._enqueue(tenant, jobs, answer))

    async def _enqueue(self, tenant: str, jobs: list[NewJob], answer: Future[list[str]]) -> None:
        with contextlib.suppress(InvalidStateError):  # `close` has answered it already.
            try:
                answer.set_result(await self.link.enqueue(tenant, jobs))
            except Exception as error:
                answer.set_exception(error)
        self._unanswered.discard(answer)


def keep(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> None:
    """Starts a task that stays in `tasks` until it ends."""
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)


class Execution:
    """One attempt in a worker. It is also the `ContextBackend` of a handler on the loop or in a thread."""

    # Defaults are on the class, so that an attempt pays only for the fields that it sets.
    cancelled = False
    reported = False
    deadline = math.inf
    runner: asyncio.Task[None] | None = None
    """The asyncio task that runs the handler, or that waits for its process."""
    in_thread = False
    span: AttemptSpan | None = None
    verdict: Outcome | None = None
    """Set at a timeout, and reported when the handler has ended or has been waited for long enough."""
    unconfirmed: tuple[Future[list[str]], ...] = ()
    latest_progress: Json | None = None
    _sent_progress: Json | None = None
    _progress_due = False

    def __init__(self, delivery: Delivery, task: Task[..., Any], bridge: LinkBridge) -> None:
        self.delivery = delivery
        self.task = task
        self.bridge = bridge

    @property
    def limits(self) -> Limits:
        return self.bridge.limits

    def on_loop(self) -> bool:
        return threading.get_ident() == self.bridge.loop_thread

    def enqueue(self, jobs: list[NewJob]) -> Future[list[str]]:
        if self.delivery is forking.inherited:
            raise Unavailable("this Context's attempt was forked, so it cannot reach the engine")
        for job in jobs:
            job.trace = job.trace or current() or self.delivery.trace
        return self.bridge.enqueue(self.delivery.tenant, jobs)

    def progress(self, value: Json) -> None:
        """Only the latest value matters, so a tight loop of calls sends one message per loop iteration."""
        self.latest_progress = value
        if not self._progress_due and not self.reported:
            self._progress_due = True
            bridge = self.bridge
            with contextlib.suppress(RuntimeError):  # An abandoned thread can outlive the loop.
                bridge.loop.call_soon_threadsafe(self.send_progress, context=bridge.variables.copy())

    def send_progress(self) -> None:
        self._progress_due = False
        value = self.latest_progress
        if value is not None and value is not self._sent_progress and not self.reported:
            self._sent_progress = value
            self.bridge.link.progress(self.delivery.job_id, self.delivery.token, value)
