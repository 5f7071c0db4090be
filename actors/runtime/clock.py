"""Time, as something that a test can replace."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the Unix epoch, for times that are stored. It may step."""

    def monotonic(self) -> float:
        """For lengths of time within one process."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Alarm: ...


class SystemClock:
    now = staticmethod(time.time)
    monotonic = staticmethod(time.monotonic)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Alarm:
        return asyncio.get_running_loop().call_later(delay, callback)


class AlarmClock:
    """Calls back once, some time after it is set. It can be set again, until it has been stopped."""

    def __init__(self, clock: Clock, callback: Callable[[], None]) -> None:
        self._clock = clock
        self._callback = callback
        self._call: Alarm | None = None
        self._stopped = False
        self.is_set = False

    def set(self, delay: float) -> None:
        """Replaces the earlier setting, if that has not rung."""
        if self._call is not None:
            self._call.cancel()
        self.is_set = True
        self._call = None if self._stopped else self._clock.call_later(delay, self._ring)

    def stop(self) -> None:
        self._stopped = True
        self.set(0)

    def _ring(self) -> None:
        self._call, self.is_set = None, False
        self._callback()
