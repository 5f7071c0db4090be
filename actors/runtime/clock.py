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
