"""`callboard worker --processes`: a parent that keeps its workers alive, and that none of them outlives."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, aclosing, suppress
from typing import Final

import click

from ...actors.contract.service import WorkService
from ...actors.telemetry.worker_log import logger
from ...actors.worker.process_pool import kill_when_closed
from ...remote_worker import new_worker_id
from ...transport.rpc.connection import Connection
from ...transport.rpc.endpoint import Endpoint
from ...transport.rpc.proxy import RemoteHost
from ...transport.rpc.retry import RepeatingHost
from ...workflow.errors import CallboardError, Unavailable
from ..exits import failure_from

_BOOTSTRAP: Final = f"""import json, sys
sys.path[:] = json.loads(sys.argv.pop())
from {__name__} import child
child()"""
_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0
_HEALTHY_AFTER: Final = 10.0
_KILLED_AFTER: Final = 5.0
"""Seconds from a forced stop, for a worker whose loop is blocked."""
_TELLING_TAKES: Final = 5.0


class WorkerProcesses:
    """Starts and closes as a `RemoteWorker` does. `orders` are each child's options, as JSON."""

    def __init__(self, endpoint: Endpoint, count: int, orders: str) -> None:
        self._endpoint = endpoint
        self._count = count
        self._orders = orders
        self._children: set[asyncio.subprocess.Process] = set()
        self._closing = asyncio.Event()
        self._unclean = 0
        self._life: asyncio.Task[None] | None = None

    async def start(self) -> None:
        async with aclosing(Connection(self._endpoint)) as connection:
            await connection.greet()
        self._life = asyncio.create_task(self._live())

    async def wait_closed(self) -> None:
        if self._life is not None:
            await asyncio.shield(self._life)
        if self._unclean:
            raise Unavailable(f"{self._unclean} of {self._count} worker processes did not stop cleanly")

    async def close(self, drain_timeout: float | None = None) -> None:
        """The children drain, unless a `drain_timeout` is given: then they hand their jobs back at once."""
        self._closing.set()
        self._signal(signal.SIGTERM)
        if drain_timeout is not None:
            self._signal(signal.SIGQUIT)
            asyncio.get_running_loop().call_later(_KILLED_AFTER, self._signal, signal.SIGKILL)
        if self._life is not None:
            await asyncio.wait([self._life])

    def _signal(self, number: signal.Signals) -> None:
        for process in self._children:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    async def _live(self) -> None:
        async with aclosing(Connection(self._endpoint)) as connection:
            remote = RemoteHost(connection)
            work = RepeatingHost(lambda: remote).work
            places = [asyncio.create_task(self._keep_one_running(work)) for _ in range(self._count)]
            await asyncio.wait(places, return_when=asyncio.FIRST_EXCEPTION)
            if not self._closing.is_set():
                self._closing.set()
                self._signal(signal.SIGTERM)
            for ending in await asyncio.gather(*places, return_exceptions=True):
                if ending is not None:
                    raise ending

    async def _keep_one_running(self, work: WorkService) -> None:
        pause = _FIRST_PAUSE
        while not self._closing.is_set():
            id, began = new_worker_id(), time.monotonic()
            code = await self._run_one(id)
            if code != 0:
                how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
                logger.warning("Worker %s %s", id, how)
                # If the server cannot be told, the leases run out. If it refuses the token, everything stops.
                with suppress(Unavailable, TimeoutError):
                    async with asyncio.timeout(_TELLING_TAKES):
                        await work.detach(id, died=True)
            if self._closing.is_set():
                # A child that is still loading has no handler for the signal, and no job either.
                self._unclean += code not in (0, -signal.SIGTERM, 128 + signal.SIGTERM)
                return
            healthy = time.monotonic() - began > _HEALTHY_AFTER
            pause = _FIRST_PAUSE if healthy else min(2 * pause, _LONGEST_PAUSE)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), pause)

    async def _run_one(self, id: str) -> int:
        with ExitStack() as cleanup:
            watched, held = os.pipe()
            for descriptor in (watched, held):
                cleanup.callback(os.close, descriptor)
            # In a session of its own, Ctrl-C reaches it only through this process, and so only once.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _BOOTSTRAP, id, str(watched), json.dumps(sys.path)),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=(watched,),
                start_new_session=True,
            )
            kill_when_closed(watched, process.pid)
            self._children.add(process)
            cleanup.callback(self._children.discard, process)
            if self._closing.is_set():
                process.terminate()
            # The token is kept out of the command line and the environment.
            await process.communicate(self._orders.encode())
            return await process.wait()


def child() -> None:
    from .worker import WorkerOptions, run_worker

    _, id, watched = sys.argv
    threading.Thread(target=_die_with_parent, args=(int(watched),), daemon=True).start()
    try:
        try:
            run_worker(WorkerOptions(**json.load(sys.stdin)), id)
        except* CallboardError as errors:
            raise failure_from(errors.exceptions[0]) from None
    except click.ClickException as failure:
        failure.show()
        sys.exit(failure.exit_code)
    except click.exceptions.Exit as exit:
        sys.exit(exit.exit_code)


def _die_with_parent(watched: int) -> None:
    os.read(watched, 1)
    os.killpg(0, signal.SIGKILL)
