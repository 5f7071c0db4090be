"""Signals to stop: the first drains, the second forces, and a third kills the process."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

import anyio

from ...actors.telemetry.logs import logger
from ...actors.worker.spawned_tasks import run_despite_exits
from ..exits import Exit
from ..output.terminal import say

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_HANGUP = getattr(signal, "SIGHUP", None)
_RECLAIM_SECONDS = 1.0
_LEFTOVERS_TIMEOUT = 2.0

T = TypeVar("T")
_Call = Callable[[], Awaitable[Any]]


def run_hosting_handlers(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but does not wait for ever for a handler that swallows its cancellation."""
    runner = asyncio.Runner()
    try:
        return run_despite_exits(runner.get_loop(), main)
    finally:
        if leftovers := asyncio.all_tasks(runner.get_loop()):
            for task in leftovers:
                task.cancel()
            _, leftovers = runner.run(asyncio.wait(leftovers, timeout=_LEFTOVERS_TIMEOUT))
        if leftovers:
            say("Leaving behind tasks that ignore their cancellation.")
        else:
            runner.close()


class Shutdown:
    """Handles the stop signals inside its `with` block. Use it on the main thread's loop."""

    def __init__(self, *, supervised: bool = False) -> None:
        """A `supervised` process may get each signal twice, from a service manager and from its parent.

        So only SIGQUIT, which the parent sends for the purpose, forces it.
        """
        self._supervised = supervised
        self.requested = asyncio.Event()
        self.forced = asyncio.Event()
        self.exit_code = Exit.OK
        """The conventional exit code for the first signal that arrived."""
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        # Unlike loop.add_signal_handler, this works on Windows, and while a task is blocking the loop.
        numbers = [*_SIGNALS, signal.SIGQUIT] if self._supervised else [*_SIGNALS]
        # SIGHUP is left alone if `nohup` ignores it or the app handles it.
        if _HANGUP is not None and signal.getsignal(_HANGUP) == signal.SIG_DFL:
            numbers.append(_HANGUP)
        self._before = {number: signal.signal(number, self._receive) for number in numbers}
        self._reclaiming = self._loop.call_later(_RECLAIM_SECONDS, self._reclaim)
        return self

    def __exit__(self, *_: object) -> None:
        self._reclaiming.cancel()
        for number, handler in self._before.items():
            # The second copy of a signal must not spoil a clean exit.
            signal.signal(number, signal.SIG_IGN if self._supervised else handler)

    def _reclaim(self) -> None:
        """Reinstalls the signal handlers, which an async task or a library that it calls may replace."""
        for number in () if self.exit_code is not Exit.OK else _SIGNALS:
            if signal.getsignal(number) != self._receive:
                signal.signal(number, self._receive)
                logger.warning("A task replaced the handler of %s, which has been put back", number.name)
        self._reclaiming = self._loop.call_later(_RECLAIM_SECONDS, self._reclaim)

    def _receive(self, number: int, _: object) -> None:
        first = self.exit_code is Exit.OK
        if first:
            self.exit_code = Exit.INTERRUPTED if number == signal.SIGINT else Exit.TERMINATED
            self._loop.call_soon_threadsafe(self.requested.set)
        if self._supervised:
            if number == signal.SIGQUIT:
                self._loop.call_soon_threadsafe(self.forced.set)
        # SIGHUP comes twice from a closing terminal, and right after SIGTERM from systemd.
        elif not first and number != _HANGUP:
            self._loop.call_soon_threadsafe(self.forced.set)
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_DFL)

    async def until(self, work: _Call) -> None:
        """Does `work`, and cancels it if a signal comes first."""

        async def watch() -> None:
            await self.requested.wait()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await work()
            tasks.cancel_scope.cancel()

    async def drain(self, gently: _Call, at_once: _Call) -> None:
        """Awaits `gently`. Another signal meanwhile starts `at_once`, which must make it return."""

        async def hurry() -> None:
            with anyio.move_on_after(0.3):
                await self.forced.wait()
            if not self.forced.is_set():
                with suppress(OSError):  # The terminal may be what has gone.
                    say("Waiting for running tasks to finish. Press Ctrl-C to stop them now.")
            # If no signal started this drain, the first signal is enough to cut it short.
            await (self.forced if signalled else self.requested).wait()
            await at_once()

        signalled = self.requested.is_set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hurry)
            await gently()
            tasks.cancel_scope.cancel()
