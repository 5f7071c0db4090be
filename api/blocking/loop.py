"""An event loop in a thread of its own, on which other threads make calls and wait for them."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from ..workflow.errors import OutcomeUnknown, Unavailable

T = TypeVar("T")

# On Windows a wait with no timeout does not notice Ctrl-C.
_LONGEST_WAIT = 1.0


class LoopThread:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._guard = threading.Lock()
        self._stopping = False
        self._stop = asyncio.Event()
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="callboard-loop", daemon=True
        )
        self._thread.start()
        self._loop = started.result()

    async def _serve(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        started.set_result(asyncio.get_running_loop())
        try:
            await self._stop.wait()
        finally:
            with self._guard:
                self._stopping = True

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which has a copy of the object but not its thread."""
        return os.getpid() != self._pid

    def check_caller(self) -> None:
        if self.inherited:
            raise Unavailable("it was opened before this process was forked: open another here")
        if threading.get_ident() == self._thread.ident:
            raise RuntimeError(
                "a blocking call from an `async def` handler would stop the engine's own loop: "
                "use `await asyncio.to_thread(...)`, or make the handler a plain `def`"
            )

    def begin(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        self.check_caller()
        with self._guard:
            if self._stopping:
                raise Unavailable("it is closed")
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Ctrl-C cancels the work, and is raised here."""
        answer = self.begin(work)
        try:
            while not answer.done():
                with suppress(TimeoutError):
                    answer.exception(_LONGEST_WAIT)
            return answer.result()
        except CancelledError:
            raise OutcomeUnknown("it was closed before the call was answered") from None
        finally:
            answer.cancel()

    def stop(self) -> None:
        """Cancels the calls that are under way."""
        with self._guard:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._stop.set)
        # Work that a handler left in the loop's own thread pool could keep it for any length of time.
        self._thread.join(_LONGEST_WAIT)
