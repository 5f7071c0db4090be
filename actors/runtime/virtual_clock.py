"""A clock that stands still until it is moved."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Final

# Sums of fractions of a second are not exact at this magnitude: ten steps of 0.1 s must still reach 1 s.
_ROUNDING: Final = 1e-5


@dataclass(eq=False, slots=True)
class _Alarm:
    callback: Callable[[], None] | None

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """Implements `Clock`."""

    def __init__(self, now: float) -> None:
        self._now = now
        self._alarms: list[tuple[float, int, _Alarm]] = []
        self._numbers = count()

    def now(self) -> float:
        return self._now

    def monotonic(self) -> float:
        return self._now

    def call_later(self, delay: float, callback: Callable[[], None]) -> _Alarm:
        alarm = _Alarm(callback)
        heappush(self._alarms, (self._now + delay, next(self._numbers), alarm))
        return alarm

    def ring_next(self, until: float) -> bool:
        """Moves to the first alarm and rings it. With none due by `until`, returns False."""
        while self._alarms and self._alarms[0][0] <= until + _ROUNDING:
            when, _, alarm = heappop(self._alarms)
            if alarm.callback is not None:
                self.move_to(when)
                alarm.callback()
                return True
        return False

    def move_to(self, when: float) -> None:
        """Rings nothing, and never goes back."""
        self._now = max(self._now, when)
