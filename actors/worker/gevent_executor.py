"""An executor with real threads, for use under gevent, where the standard one makes greenlets."""

from _queue import SimpleQueue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ...persistence.native_threads import new_lock, start_thread

T = TypeVar("T")


class NativeExecutor(ThreadPoolExecutor):
    """A subclass only because a loop accepts nothing else as its default. Shutting it down never waits."""

    def __init__(self, max_workers: int) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = new_lock()
        self._unstarted = max_workers
        self._spare = 0
        self.started = False

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **keywords)))
        with self._lock:
            if self._spare <= 0 and self._unstarted:
                start_thread(self._serve, "callboard-executor")
                self._unstarted -= 1
                self.started = True
            else:
                self._spare -= 1
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            future, function = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
            del call, future, function
            with self._lock:
                self._spare += 1
        self._calls.put(None)  # For the next thread.
