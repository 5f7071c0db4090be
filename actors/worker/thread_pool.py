"""Threads for blocking handlers, handed work and heard from in batches."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from ...persistence.native_threads import new_lock
from ...persistence.native_threads import start_thread as start_thread
from ..telemetry.logs import logger

Item = TypeVar("Item")
Result = TypeVar("Result")

IDLE_SECONDS = 60.0


class ThreadPool(Generic[Item, Result]):
    """Has no fixed size, so no item waits behind one that blocks or hangs.

    Waking a thread costs far more than a short handler does. So only one is ever being woken: a thread
    that takes an item and sees more calls the next, which finds work left only if the first has blocked.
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
        self._guard = new_lock()
        self._idle: list[threading.Lock] = []
        self._calling = False
        self._collecting = False
        self._closed = False

    def submit(self, items: list[Item]) -> None:
        self._waiting.extend(items)
        self._call_thread()

    def collect(self) -> None:
        # Cleared first, so that a result which this pass misses schedules another.
        self._collecting = False
        while self._finished:
            self._done(*self._finished.popleft())

    def close(self) -> None:
        """Idle threads end now and busy ones when their item does. They are daemons, so exit never waits."""
        with self._guard:
            self._closed = True
            self._waiting.clear()
            while self._idle:
                self._idle.pop().release()

    def _call_thread(self) -> None:
        with self._guard:
            if self._calling or self._closed:
                return
            self._calling = True
            if self._idle:
                self._idle.pop().release()
                return
        try:
            start_thread(self._serve, "callboard-handler")
        except RuntimeError as error:
            self._calling = False
            logger.error("No thread could be started, so handlers must wait for a busy one: %s", error)

    def _serve(self) -> None:
        bell = new_lock()
        bell.acquire()
        self._calling = False
        while True:
            while self._serve_one():
                pass
            if not self._rest(bell):
                return

    def _serve_one(self) -> bool:
        try:
            item = self._waiting.popleft()
        except IndexError:
            return False
        if self._waiting and not self._calling:
            self._call_thread()
        self._finished.append((item, self._work(item)))
        if not self._collecting:
            self._collecting = True
            with contextlib.suppress(RuntimeError):  # An abandoned thread can outlive the loop.
                self._loop.call_soon_threadsafe(self.collect)
        return True

    def _rest(self, bell: threading.Lock) -> bool:
        """Waits to be called. False means that the thread should end."""
        with self._guard:
            if self._closed:
                return False
            if self._waiting:
                return True
            self._idle.append(bell)
        if not bell.acquire(timeout=IDLE_SECONDS):
            with self._guard:
                if bell in self._idle:
                    self._idle.remove(bell)
                    return False
            bell.acquire()
        self._calling = False
        return True
