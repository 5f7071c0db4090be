"""Threads for blocking handlers. Work goes to them, and results come back, in batches."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from ...persistence.native_threads import new_lock
from ...persistence.native_threads import start_thread as start_thread  # transport/ may not import it there.
from ..telemetry.logs import logger

Item = TypeVar("Item")
Result = TypeVar("Result")

IDLE_SECONDS = 60.0


class ThreadPool(Generic[Item, Result]):
    """Has no fixed size, so no item waits behind one that blocks or hangs.

    Waking a thread costs far more than a short handler does. So they are woken one at a time: a thread that
    takes an item wakes the next if more are waiting, and that one finds work only if the first has blocked.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        work: Callable[[Item], Result],
        done: Callable[[Item, Result], None],
    ) -> None:
        """`work` runs in a thread and must not raise. `done` runs on the loop."""
        self._loop = loop
        self._work = work
        self._done = done
        self._waiting: deque[Item] = deque()
        self._finished: deque[tuple[Item, Result]] = deque()
        self._lock = new_lock()
        self._idle: list[threading.Lock] = []
        self._waking = False
        self._collecting = False
        self._closed = False

    def submit(self, items: list[Item]) -> None:
        self._waiting.extend(items)
        self._wake_thread()

    def collect(self) -> None:
        # Cleared first, so that a result which this pass misses schedules another.
        self._collecting = False
        while self._finished:
            self._done(*self._finished.popleft())

    def close(self) -> None:
        """Idle threads end now and busy ones when their item does. They are daemons, so exit never waits."""
        with self._lock:
            self._closed = True
            self._waiting.clear()
            while self._idle:
                self._idle.pop().release()

    def _wake_thread(self) -> None:
        with self._lock:
            if self._waking or self._closed:
                return
            self._waking = True
            if self._idle:
                self._idle.pop().release()
                return
        try:
            start_thread(self._serve, "callboard-handler")
        except RuntimeError as error:
            self._waking = False
            logger.error("No thread could be started, so handlers must wait for a busy one: %s", error)

    def _serve(self) -> None:
        wakeup = new_lock()
        wakeup.acquire()
        self._waking = False
        while True:
            while self._serve_one():
                pass
            if not self._wait_for_work(wakeup):
                return

    def _serve_one(self) -> bool:
        try:
            item = self._waiting.popleft()
        except IndexError:
            return False
        if self._waiting and not self._waking:
            self._wake_thread()
        self._finished.append((item, self._work(item)))
        if not self._collecting:
            self._collecting = True
            with contextlib.suppress(RuntimeError):  # An abandoned thread can outlive the loop.
                self._loop.call_soon_threadsafe(self.collect)
        return True

    def _wait_for_work(self, wakeup: threading.Lock) -> bool:
        """Waits to be woken. False means that the thread should end."""
        with self._lock:
            if self._closed:
                return False
            if self._waiting:
                return True
            self._idle.append(wakeup)
        if not wakeup.acquire(timeout=IDLE_SECONDS):
            with self._lock:
                if wakeup in self._idle:
                    self._idle.remove(wakeup)
                    return False
            wakeup.acquire()
        self._waking = False
        return True
