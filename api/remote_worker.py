"""Runs an app's handlers for a server, inside your own program."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from typing import Self

import anyio

from .actors.contract.requests import WorkerProfile
from .actors.contract.service import WorkService
from .actors.runtime.gc_tuning import relaxed_collector
from .actors.telemetry.logs import logger
from .actors.worker.process_import import refuse_during_import
from .app import App
from .cluster.membership import Membership
from .transport.rpc.connection import Connection
from .transport.rpc.endpoint import Endpoint, Verify, check_endpoint
from .transport.rpc.protocol import LONGEST_LEASE
from .transport.rpc.proxy import RemoteHost
from .transport.rpc.retry import RepeatingHost
from .transport.worker.worker import LinkedWorker
from .workflow.errors import InvalidInput
from .workflow.options import Duration, check_integer, check_name, check_queue_name, seconds

_GOODBYE_SECONDS = 2.0


def new_worker_id() -> str:
    return f"worker-{secrets.token_hex(6)}"


@asynccontextmanager
async def open_work(endpoint: Endpoint) -> AsyncIterator[WorkService]:
    """With one try for each call."""
    async with aclosing(Connection(endpoint)) as connection:
        yield RemoteHost(connection).work


class RemoteWorker:
    """Runs up to `concurrency` handlers at once, from `queues` or else from every queue.

    Once open it outlasts any absence of the server. Closing gives handlers `drain_timeout` to finish, and
    hands the rest back at no cost. If the process dies, its jobs run again after `lease`.
    """

    def __init__(
        self,
        url: str,
        token: str,
        app: App,
        *,
        concurrency: int = 100,
        queues: Iterable[str] | None = None,
        drain_timeout: Duration = 30,
        lease: Duration = 30,
        verify: Verify = True,
    ) -> None:
        if not isinstance(app, App):
            raise InvalidInput(f"app must be a callboard.App, not {type(app).__name__}")
        if isinstance(queues, str):
            queues = [queues]
        self.endpoint = check_endpoint(url, token, "worker", verify)
        self.id: str | None = None
        """As `list_workers` shows it. New at each start."""
        self._app = app
        self._concurrency = check_integer(concurrency, "concurrency", 1, 100_000)
        self._queues = None if queues is None else tuple(map(check_queue_name, queues))
        self._drain_timeout = seconds(drain_timeout, "drain_timeout")
        self._lease = seconds(lease, "lease", positive=True, most=LONGEST_LEASE)
        if self._queues == () or not app.tasks:
            raise InvalidInput(f"the worker has no {'queues' if app.tasks else 'tasks'} to work on")
        self._worker: LinkedWorker | None = None
        self._closing = asyncio.Event()
        self._life: asyncio.Task[None] | None = None
        self._attached: asyncio.Future[None]

    async def start(self, id: str | None = None) -> None:
        """Returns once the server has the app's tasks. `id` must be one that no worker has had."""
        refuse_during_import()
        if self._life is not None and not self._life.done():
            raise InvalidInput("this worker is already running")
        self.id = new_worker_id() if id is None else check_name(id, "the worker's id")
        self._closing = asyncio.Event()
        attached = self._attached = asyncio.get_running_loop().create_future()
        life = self._life = asyncio.create_task(self._live(self.id, attached), name="callboard.RemoteWorker")
        try:
            await asyncio.wait([life, attached], return_when=asyncio.FIRST_COMPLETED)
            if life.done():
                life.result()
        except BaseException:
            await self.close(0)
            self._life = None
            raise

    async def wait_closed(self) -> None:
        """Returns once the worker has stopped. Raises if it stopped by itself or left jobs unreported."""
        if (life := self._life) is not None:
            await asyncio.wait([life])
            if not life.cancelled():
                life.result()

    async def close(self, drain_timeout: Duration | None = None) -> None:
        """Calling it again with a shorter `drain_timeout` cuts the wait short."""
        timeout = self._drain_timeout if drain_timeout is None else seconds(drain_timeout, "drain_timeout")
        if (life := self._life) is None:
            return
        self._closing.set()
        with anyio.CancelScope(shield=True):
            if self._worker is None:
                # The server may carry out an attach that is cancelled. One that finishes can be undone.
                await asyncio.wait(
                    [life, self._attached], timeout=_GOODBYE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            if self._worker is None:
                life.cancel()
            else:
                await self._worker.drain(timeout)
            await asyncio.wait([life])

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.close()
        if kind is None:
            await self.wait_closed()

    async def _live(self, id: str, attached: "asyncio.Future[None]") -> None:
        tasks = dict(self._app.tasks)
        declarations = tuple(task.declaration for task in tasks.values())
        profile = WorkerProfile(
            id, self._queues, declarations, self._concurrency, socket.gethostname() or None, os.getpid()
        )
        if self._app.schedules:
            logger.warning("A worker does not store its app's schedules: give the app to the server too")
        async with aclosing(Connection(self.endpoint)) as connection:
            limits = (await connection.greet()).limits
            if self._closing.is_set():
                return
            remote = RemoteHost(connection)
            host = RepeatingHost(lambda: remote)
            work, membership = host.work, Membership(self._app, id, lambda: host, tenant=None)
            await membership.join()
            await work.attach(profile)
            self._worker = LinkedWorker(
                tasks, profile, work, lambda: open_work(self.endpoint), limits=limits, lease=self._lease
            )
            attached.set_result(None)
            keeping = asyncio.create_task(
                membership.keep_until(self._closing), name="callboard.cluster.membership"
            )
            try:
                with relaxed_collector():
                    await self._worker.run()
            finally:
                self._worker = None
                keeping.cancel()
                await asyncio.wait([keeping])
