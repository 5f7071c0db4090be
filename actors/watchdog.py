"""Notices, from a thread of its own, when a task keeps the event loop to itself."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

PATIENCE_SECONDS = 1.0


class Watchdog:
    """Costs an attempt nothing, and speaks while the loop is still blocked. Create it on the loop."""

    def __init__(self, blocked: Callable[[asyncio.Task[Any], str], None]) -> None:
        """`blocked` is called in the watchdog's thread, with the task and the line that it is at."""
        self._blocked = blocked
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="callboard-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        answered = threading.Event()
        answered.set()
        suspect = named = None
        while not self._stopped.wait(PATIENCE_SECONDS) and not self._loop.is_closed():
            task = asyncio.current_task(self._loop)
            if answered.is_set():
                named = None
                if task is not None:
                    answered.clear()
                    with contextlib.suppress(RuntimeError):
                        self._loop.call_soon_threadsafe(answered.set)
            elif task is not None and task is suspect and task is not named:
                named = task
                if frame := sys._current_frames().get(self._loop_thread):
                    self._blocked(task, f"{frame.f_code.co_filename}:{frame.f_lineno}")
                del frame
            suspect = task
