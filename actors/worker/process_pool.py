"""Reusable child processes for handlers that compute, or that must be stoppable by force.

Parent and child exchange lines of JSON over a socket pair; `process_main` is the child's side.
A blob follows the line that gives its size, raw.
"""

import asyncio
import dataclasses
import functools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import BytesIO
from typing import Any

import orjson

from ...workflow.errors import CallboardError
from ...workflow.size_limits import MIB
from ...workflow.state.outcome import Outcome
from ..contract.requests import NewJob
from ..streams.capture import placements
from ..tasks.binding import BindingError
from ..telemetry import logs
from . import forking
from .execution import Execution, keep
from .outcomes import ended, summary
from .process_import import address_of

_BOOTSTRAP = f"""import json, sys
descriptor, folder, sys.path[:], sys.argv[:] = json.loads(sys.argv[1])
from {__package__}.process_main import main
main(descriptor, folder)"""
EXIT_SECONDS = 1.0
"""How long an idle process gets to run its exit handlers."""
LIFESPAN_EXIT_SECONDS = 5.0
"""The same, where it may have lifespans to end."""
_KILL_ROUNDS = 20


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Child:
    """Leads a session of its own, so Ctrl-C does not reach it and what it starts is killed with it.

    Not an asyncio subprocess: starting one yields to the loop, so signals could not stay blocked meanwhile.
    """

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    gone = False
    is_new = True

    def __init__(self, arguments: list[str], descriptors: tuple[int, ...]) -> None:
        # The child inherits the mask, and lifts it once it can survive these signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, forking.STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        # Under gevent this is a greenlet, as it must be: its Popen belongs to the thread that made it.
        threading.Thread(target=self._reap, name="callboard-reaper", daemon=True).start()

    def _reap(self) -> None:
        code = self.process.wait()
        with suppress(RuntimeError):  # The loop has closed.
            self._code.get_loop().call_soon_threadsafe(self._code.set_result, code)

    async def wait(self) -> int:
        return await asyncio.shield(self._code)

    def send(self, *message: Any) -> None:
        if not self.writer.is_closing():
            self.writer.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))

    async def receive(self) -> list[Any] | None:
        try:
            return list(orjson.loads(await self.reader.readuntil()))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def send_blob(self, number: int, data: bytes) -> None:
        self.send("blob", number, len(data))
        with suppress(ConnectionError):  # The next `receive` finds that it has gone.
            for start in range(0, len(data), MIB):
                self.writer.write(memoryview(data)[start : start + MIB])
                await self.writer.drain()

    async def receive_blob(self, size: int) -> bytes:
        whole = BytesIO()
        while left := size - whole.tell():
            whole.write(await self.reader.readexactly(min(left, MIB)))
        return whole.getvalue()

    def kill(self) -> None:
        if not self.gone:
            self.gone = True
            kill_tree(self.process.pid)

    async def cause_of_death(self) -> str:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), EXIT_SECONDS)
        self.kill()
        code = await self.wait()
        if code >= 0:
            return f"its process exited with code {code}"
        return f"its process was killed by signal {-code} ({signal.strsignal(-code)})"


class ProcessPool:
    def __init__(self, concurrency: int) -> None:
        self._slots = asyncio.Semaphore(max(1, min(concurrency, usable_cpus())))
        self._idle: list[Child] = []
        self._children: set[Child] = set()
        self._keepers: set[asyncio.Task[None]] = set()
        self._draining = False
        forking.workers.add(self)
        self._closed = False
        self._time_to_exit = EXIT_SECONDS
        # Noted now, since a handler in a thread may change it.
        self._folder = os.curdir
        with suppress(OSError):
            self._folder = os.getcwd()

    async def run(
        self, attempt: Execution, *, starting: Callable[[], None], started: Callable[[], None]
    ) -> Outcome | None:
        """Cancelling this kills the process. None means that the worker began to drain before it started."""
        if os.name != "posix":
            raise BindingError("executor='process' needs Linux, macOS or another POSIX system")
        address = address_of(attempt.task)
        if address["around"]:
            self._time_to_exit = LIFESPAN_EXIT_SECONDS
        async with self._slots:
            if self._draining:
                return None
            starting()
            child = await self._find_child()
            try:
                outcome = await self._exchange(child, attempt, address, started)
            except BaseException:
                child.kill()
                await child.wait()
                raise
            self._idle.append(child)
            return outcome

    def stop_starting(self) -> None:
        """An attempt that has not begun is better handed back than begun during a shutdown."""
        self._draining = True
        self._slots.release()  # Each waiter in turn gets this extra slot, and gives up.

    async def close(self) -> None:
        self._closed = True
        forking.workers.discard(self)
        try:
            for child in self._idle:
                child.send("exit")
            if self._keepers:
                await asyncio.wait(self._keepers, timeout=self._time_to_exit)
        finally:
            for child in self._children:
                child.kill()
        if self._keepers:
            await asyncio.wait(self._keepers)

    async def _find_child(self) -> Child:
        while self._idle:
            if not (child := self._idle.pop()).gone:
                return child
        ready: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        keep(self._keepers, self._keep_child(ready))
        try:
            return await ready
        except asyncio.CancelledError:
            if not ready.cancelled() and ready.exception() is None:
                self._idle.append(ready.result())
            raise

    async def _keep_child(self, ready: "asyncio.Future[Child]") -> None:
        """Owns one process from start to end, so that no cancelled attempt can leave it half made."""
        try:
            with ExitStack() as cleanup:
                child = await spawn(cleanup, self._folder)
                self._children.add(child)
                cleanup.callback(self._children.discard, child)
                if self._closed:
                    child.kill()
                elif ready.done():
                    self._idle.append(child)
                else:
                    ready.set_result(child)
                await child.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)

    async def _exchange(
        self, child: Child, attempt: Execution, address: dict[str, Any], started: Callable[[], None]
    ) -> Outcome:
        delivery = attempt.delivery
        context = delivery.context or {}
        # The values that the parameters name go along; the rest are fetched if the handler reads them.
        named = {each.name: context.get(each.name) for each in attempt.task.declaration.parameters or ()}
        sent = dataclasses.replace(delivery, context=None)
        values = None if delivery.context is None else named
        handlers, child.is_new = placements() if child.is_new else None, False
        child.send("run", address, sent, values, attempt.limits, logs.configured, handlers)
        while True:
            match await child.receive():
                case ["started"]:
                    started()
                case ["progress", value]:
                    attempt.progress(value)
                case ["emit", item]:
                    attempt.emit(item)
                case ["log", at, level, logger, message]:
                    attempt.log((at, level, logger, message))
                case ["value", number, name]:
                    child.send("answer", number, context.get(name))
                case ["values", number]:
                    child.send("answer", number, context.copy())
                case ["enqueue", number, jobs]:
                    await _enqueue_for(child, attempt, number, jobs)
                case ["get", number, name]:
                    try:
                        await child.send_blob(number, await attempt.load(name))
                    except Exception as error:
                        _send_error(child, number, error)
                case ["put", number, size]:
                    try:
                        data = await child.receive_blob(size)
                        child.send("answer", number, await attempt.bridge.blobs().put(delivery.tenant, data))
                    except Exception as error:
                        _send_error(child, number, error)
                case ["storing"]:
                    attempt.deadline = math.inf  # The handler has returned in time.
                case ["outcome", fields]:
                    return Outcome(**fields)
                case _:
                    return ended(delivery, "lost", await child.cause_of_death(), attempt.limits)


async def _enqueue_for(child: Child, attempt: Execution, number: int, jobs: list[dict[str, Any]]) -> None:
    requests = list(map(NewJob.from_fields, jobs))
    try:
        child.send("answer", number, await asyncio.wrap_future(attempt.enqueue(requests)))
    except Exception as error:
        _send_error(child, number, error)


def _send_error(child: Child, number: int, error: Exception) -> None:
    message = str(error) if isinstance(error, CallboardError) else summary(error)
    text = message.encode(errors="backslashreplace").decode()
    child.send("error", number, type(error).__name__, text, getattr(error, "__dict__", {}).get("reason"))


async def spawn(cleanup: ExitStack, folder: str, program: str = _BOOTSTRAP) -> Child:
    ours, theirs = map(cleanup.enter_context, socket.socketpair())
    settings = json.dumps([theirs.fileno(), folder, sys.path, sys.argv], default=str)
    watched, held = os.pipe()
    close_held = functools.partial(os.close, held)
    forking.releases.add(close_held)
    cleanup.callback(close_held)
    cleanup.callback(forking.releases.discard, close_held)
    try:
        child = Child([sys.executable, "-P", "-u", "-c", program, settings], (theirs.fileno(), watched))
        kill_when_closed(watched, child.process.pid)
    finally:
        theirs.close()
        os.close(watched)
    child.reader, child.writer = await asyncio.open_connection(sock=ours.dup(), limit=sys.maxsize)
    cleanup.callback(child.writer.close)
    # Whatever the child started may hold the socket open, and would hide its death.
    cleanup.callback(child.kill)
    return child


def kill_when_closed(watched: int, group: int) -> None:
    """Has Linux kill the group when the pipe's other end closes, as it does however this process dies.

    The child also ends itself when its socket closes, but cannot while a handler holds the GIL.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(watched, fcntl.F_SETOWN, -group)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)


def kill_tree(leader: int) -> None:
    """Kills a session's leader, which may have exited already, and all its descendants.

    Its group is not enough, since `timeout`, shells and browsers make groups and sessions of their own.
    Each process is stopped as it is found, so that none forks or is orphaned before all are known.
    """
    found: set[int] = set()
    sessions = {leader}
    try:
        for _ in range(_KILL_ROUNDS):
            known = len(found)
            for pid, parent, session in _processes():
                if pid not in found and (session in sessions or parent in found):
                    found.add(pid)
                    sessions.add(session)
                    _signal(pid, signal.SIGSTOP)
            if len(found) == known:
                break
    finally:
        for pid in (-leader, *found):
            _signal(pid, signal.SIGKILL)


def _processes() -> list[tuple[int, int, int]]:
    """The pid, parent and session of every process outside our own session, where no handler's can be."""
    import psutil

    listed, ours = [], os.getsid(0)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if (session := os.getsid(pid)) not in (ours, 0):
                listed.append((pid, psutil.Process(pid).ppid(), session))
    return listed


def _signal(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
