"""`callboard worker --processes`: a parent that restarts its workers, which all die if it does."""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, aclosing, suppress
from typing import Final

from ...actors.contract.service import WorkService
from ...actors.telemetry.logs import logger
from ...actors.worker.process_pool import kill_when_closed
from ...remote_worker import new_worker_id
from ...transport.rpc.connection import Connection
from ...transport.rpc.endpoint import Endpoint
from ...transport.rpc.proxy import RemoteHost
from ...transport.rpc.retry import RepeatingHost
from ...workflow.errors import Unavailable

_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0
_HEALTHY_AFTER: Final = 10.0
_KILLED_AFTER: Final = 5.0
"""Seconds between a forced stop and SIGKILL, which a worker with a blocked loop needs."""
_DETACH_TIMEOUT: Final = 5.0


class WorkerProcesses:
    """Starts and closes like a `RemoteWorker`. Each child runs the code `program`, with `stdin` as input."""

    def __init__(self, endpoint: Endpoint, count: int, program: str, stdin: str) -> None:
        self._endpoint = endpoint
        self._count = count
        self._program = program
        self._stdin = stdin
        self._children: set[asyncio.subprocess.Process] = set()
        self._closing = asyncio.Event()
        self._unclean = 0
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        async with aclosing(Connection(self._endpoint)) as connection:
            await connection.greet()
        self._task = asyncio.create_task(self._supervise())

    async def wait_closed(self) -> None:
        if self._task is not None:
            await asyncio.shield(self._task)
        if self._unclean:
            raise Unavailable(f"{self._unclean} of {self._count} worker processes did not stop cleanly")

    async def close(self, drain_timeout: float | None = None) -> None:
        """The children drain, unless a `drain_timeout` is given: then they hand their jobs back at once."""
        self._closing.set()
        self._signal(signal.SIGTERM)
        if drain_timeout is not None:
            self._signal(signal.SIGQUIT)
            asyncio.get_running_loop().call_later(_KILLED_AFTER, self._signal, signal.SIGKILL)
        if self._task is not None:
            await asyncio.wait([self._task])

    def _signal(self, number: signal.Signals) -> None:
        for process in self._children:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    async def _supervise(self) -> None:
        async with aclosing(Connection(self._endpoint)) as connection:
            remote = RemoteHost(connection)
            work = RepeatingHost(lambda: remote).work
            keepers = [asyncio.create_task(self._keep_one_running(work)) for _ in range(self._count)]
            await asyncio.wait(keepers, return_when=asyncio.FIRST_EXCEPTION)
            if not self._closing.is_set():
                self._closing.set()
                self._signal(signal.SIGTERM)
            for ending in await asyncio.gather(*keepers, return_exceptions=True):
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
                    async with asyncio.timeout(_DETACH_TIMEOUT):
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
                *(sys.executable, "-P", "-c", self._program, id, str(watched), json.dumps(sys.path)),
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
            await process.communicate(self._stdin.encode())
            return await process.wait()
