"""A thread that makes blocking calls for an event loop, one at a time and in order."""

import asyncio
from _queue import SimpleQueue  # gevent replaces the one in `queue` with one for greenlets.
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..native_threads import new_lock, start_thread

T = TypeVar("T")


class CallThread:
    """Far cheaper for each call than a pool. A call runs to its end even if its caller is cancelled."""

    def __init__(self, name: str) -> None:
        self.busy = new_lock()
        """Held during each call."""
        self._calls: SimpleQueue[tuple[asyncio.Future[Any] | None, Callable[..., Any], Any] | None] = (
            SimpleQueue()
        )
        start_thread(self._serve, name)

    def call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((future, function, arguments))
        return future

    def send(self, function: Callable[..., None], *arguments: Any) -> None:
        """A call whose outcome nobody needs."""
        self._calls.put((None, function, arguments))

    def stop(self) -> None:
        """Ends the thread after the calls already made."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            self._make(*call)
            del call  # An idle thread must not keep a large batch alive.

    def _make(self, future: asyncio.Future[Any] | None, function: Callable[..., Any], arguments: Any) -> None:
        result = failure = None
        try:
            with self.busy:
                result = function(*arguments)
        except Exception as error:
            failure = error
        if future is None:
            return
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            future.get_loop().call_soon_threadsafe(_settle, future, result, failure)


def _settle(future: asyncio.Future[Any], result: Any, failure: Exception | None) -> None:
    if future.cancelled():
        return
    if failure is None:
        future.set_result(result)
    else:
        future.set_exception(failure)
