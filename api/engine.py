"""The engine inside your own program."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from random import Random
from typing import Any

import anyio

from .actors.clock import Clock, SystemClock
from .actors.collector import relaxed_collector
from .actors.leader import Leader, LeaderOptions, lead
from .actors.local_link import LOCAL_PREFIX, LocalLink
from .actors.local_service import LocalService
from .actors.process_import import refuse_during_import
from .actors.requests import WorkerProfile
from .actors.service import DEFAULT_TENANT, Host, Service
from .actors.task import Task
from .actors.worker import Worker
from .app import App
from .operations import Operations
from .persistence.opening import open_store
from .persistence.store import Store
from .schedules import store_schedules
from .workflow.codec import error_text
from .workflow.errors import InvalidInput, StoreError, Unavailable
from .workflow.limits import DEFAULT_LIMITS, Limits
from .workflow.options import Duration, check_integer, check_name, check_queue_name, seconds

log = logging.getLogger("callboard.engine")


class Engine(Operations):
    """Opening it resumes whatever the store has that is unfinished.

    `store` is a file's path, a postgresql:// URL or ":memory:". This process runs up to `concurrency` of the
    app's handlers at once, from `queues` or else from every queue. Closing gives them `drain_timeout` to
    finish, and hands the rest back at no cost. Finished work is kept for `retention`, or else for ever.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        app: App | None = None,
        *,
        concurrency: int = 100,
        queues: Iterable[str] | None = None,
        drain_timeout: Duration = 30,
        default_queue: str = "default",
        retention: Duration | None = None,
        tenant: str = DEFAULT_TENANT,
        limits: Limits = DEFAULT_LIMITS,
        clock: Clock | None = None,
        random: Random | None = None,
        passive: bool = False,
    ) -> None:
        super().__init__(limits)
        if app is not None and not isinstance(app, App):
            raise InvalidInput(f"app must be a callboard.App, not {type(app).__name__}")
        if isinstance(queues, str):
            queues = [queues]
        self._location = store
        self._app = app
        self._concurrency = check_integer(concurrency, "concurrency", 0, 1_000_000)
        self._queues = None if queues is None else tuple(map(check_queue_name, queues))
        self._drain_timeout = seconds(drain_timeout, "drain_timeout")
        self._tenant = check_name(tenant, "the tenant")
        self._options = LeaderOptions(
            limits,
            check_queue_name(default_queue),
            clock or SystemClock(),
            random or Random(),
            passive,
            retention=None if retention is None else seconds(retention, "retention", positive=True),
        )
        self._leader: Leader | None = None
        self._service: Service | None = None
        self._worker: Worker | None = None
        self._life: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._faulted = False
        self._why_closed = "the engine is not open: use `async with Engine(...)`, or `await engine.start()`"

    @property
    def service(self) -> Service:
        if self._service is None:
            raise Unavailable(self._why_closed)
        return self._service

    @property
    def host(self) -> Host:
        """For serving the HTTP API from this engine."""
        if self._leader is None:
            raise Unavailable(self._why_closed)
        return self._leader

    @property
    def is_open(self) -> bool:
        return self._service is not None

    async def wait_closed(self) -> None:
        """Returns once the engine is closed. Raises Unavailable if it stopped by itself."""
        if self._life is not None:
            await asyncio.wait([self._life])
        if self._faulted:
            raise Unavailable(self._why_closed)

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._options.clock.now(), UTC)

    async def start(self) -> None:
        refuse_during_import()
        if self._life is not None:
            raise InvalidInput("this engine is already open")
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        # A task of its own owns all the others, so `start` and `close` may come from different tasks.
        life = self._life = asyncio.create_task(self._live(opened), name="callboard.Engine")
        try:
            await opened
        except BaseException:
            life.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([life])
            self._life = None
            raise

    async def close(self, drain_timeout: Duration | None = None) -> None:
        """Calling it again with a shorter `drain_timeout` cuts the wait short."""
        life = self._life
        if life is None:
            return
        self._closing.set()
        with anyio.CancelScope(shield=True):
            if drain_timeout is not None and self._worker is not None:
                await self._worker.drain(seconds(drain_timeout, "drain_timeout"))
            await asyncio.wait([life])
        self._life = None

    async def _live(self, opened: "asyncio.Future[None]") -> None:
        self._faulted, self._why_closed = False, "the engine is closed"
        try:
            location = self._location
            store = await open_store(location) if isinstance(location, str | os.PathLike) else location
            try:
                with relaxed_collector():
                    await self._lead(store, opened)
            finally:
                self._leader = self._service = self._worker = None
                with anyio.CancelScope(shield=True):
                    await store.close()
        except Exception as fault:
            while isinstance(fault, ExceptionGroup):
                fault = fault.exceptions[0]
            if opened.done():
                self._faulted, self._why_closed = True, error_text(f"the engine stopped: {fault}")
                log.critical("The engine stopped", exc_info=fault)
            else:
                opened.set_exception(fault)

    async def _lead(self, store: Store, opened: "asyncio.Future[None]") -> None:
        epoch = await store.try_lead()
        if epoch is None:
            raise StoreError("another process has this store open")
        tasks: Mapping[str, Task[..., Any]] = self._app.tasks if self._app else {}
        declarations = tuple(task.declaration for task in tasks.values())
        options = replace(self._options, declarations=declarations)
        async with lead(store, epoch, options) as leader, anyio.create_task_group() as group:
            self._leader, self._service = leader, leader.service(self._tenant)
            self._declared = {task.name: task for task in declarations}
            if self._app is not None:
                ours = LocalService(leader.hub, self._tenant)
                ids = await store_schedules(ours, self._app.schedules.values(), self._options.clock.now())
                await ours.own_schedules(self._app.marks, ids)
            if not options.passive:
                leader.start_schedules()
            link = None
            if tasks and self._concurrency and not options.passive:
                id = LOCAL_PREFIX + secrets.token_hex(4)
                profile = WorkerProfile(
                    id, self._queues, declarations, self._concurrency, socket.gethostname(), os.getpid()
                )
                link = LocalLink(leader.hub, profile)
                self._worker = Worker(
                    tasks, link, concurrency=self._concurrency, clock=self._options.clock, limits=self.limits
                )
                group.start_soon(self._worker.run)
                link.connect(self._worker)
            opened.set_result(None)
            await self._closing.wait()
            if link is not None and self._worker is not None:
                link.stop_claiming()
                await self._worker.drain(self._drain_timeout)
            await leader.flush()
