"""Every stored deadline in one heap, behind one alarm."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Any, Final, TypeVarTuple

from .clock import AlarmClock, Clock
from .virtual_clock import VirtualClock

Values = TypeVarTuple("Values")

# An alarm counts elapsed time but deadlines are on the wall clock, which jumps when a machine wakes.
_LONGEST_SLEEP: Final = 60.0
_MOST_PER_TURN: Final = 1000

CLOCK_WAS_WRONG: Final = 3600.0
"""A clock that steps back by more seconds than this was wrong before. A smaller step is waited out."""


@dataclass(eq=False, slots=True)
class Timer:
    action: Callable[..., None] | None
    values: tuple[Any, ...]


class Timers:
    def __init__(
        self, clock: Clock, after_firing: Callable[[], None], stepped_back: Callable[[], None] = lambda: None
    ) -> None:
        self._clock = clock
        self._longest_sleep = inf if isinstance(clock, VirtualClock) else _LONGEST_SLEEP
        self._after_firing = after_firing
        self._stepped_back = stepped_back
        self._greatest_offset = -inf
        """The furthest that the wall clock has been ahead of the monotonic one."""
        self._heap: list[tuple[float, int, Timer]] = []
        self._numbers = count()
        self._cancelled = 0
        self._alarm = AlarmClock(clock, self._fire)
        self.stop = self._alarm.stop
        self._alarm_at = inf
        self.running = False

    def start(self) -> None:
        """Fires what came due while the engine was down before anything else can happen."""
        self.running = True
        self._fire(most=len(self._heap))

    def at(self, when: float, action: Callable[[*Values], None], *values: *Values) -> Timer:
        timer = Timer(action, values)
        heappush(self._heap, (when, next(self._numbers), timer))
        if when < self._alarm_at:
            self._arm(when)
        return timer

    def cancel(self, timer: Timer) -> None:
        if timer.action is None:
            return
        timer.action, timer.values = None, ()
        self._cancelled += 1
        if 2 * self._cancelled > len(self._heap):
            self._heap[:] = [entry for entry in self._heap if entry[2].action is not None]
            heapify(self._heap)
            self._cancelled = 0

    def _arm(self, when: float) -> None:
        if self.running:
            self._alarm_at = when
            self._alarm.set(min(max(when - self._clock.now(), 0), self._longest_sleep))

    def _fire(self, most: int = _MOST_PER_TURN) -> None:
        heap, now, fired = self._heap, self._clock.now(), 0
        while heap and heap[0][0] <= now and fired < most:
            timer = heappop(heap)[2]
            action, timer.action = timer.action, None
            if action is None:
                self._cancelled -= 1
            else:
                fired += 1
                action(*timer.values)
        offset = now - self._clock.monotonic()
        if offset < self._greatest_offset - CLOCK_WAS_WRONG:
            self._greatest_offset = offset
            self._stepped_back()
        self._greatest_offset = max(self._greatest_offset, offset)
        self._alarm_at = inf
        if heap:
            self._arm(heap[0][0])
        if fired:
            self._after_firing()
